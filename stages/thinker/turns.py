"""The turns that a thinker answers, on any engine: a request's text or messages, with what upstream stages sent."""

from dataclasses import replace
from typing import Any

from ..contract import Job
from ..errors import RequestError
from ..inputs.messages import Turn, media_in, read_turns
from ..payloads import join

_NO_WORDS = "..."  # of a turn that is added only so that the roles alternate. Some servers refuse an empty one.


def text_of(job: Job, received: dict[str, list[Any]]) -> str | None:
    """Returns the prompt, if it is one text. `received` holds the pieces that came on each input port."""
    text = join(received["text"] or [""]) if "text" in job.inputs else job.request.text
    if not isinstance(text, str):
        return None
    if not text.strip():
        raise RequestError("`text` is empty")
    return text


def turns_of(job: Job, received: dict[str, list[Any]]) -> list[Turn]:
    text = text_of(job, received)
    turns = read_turns(job.request.messages or []) if text is None else [Turn("user", [text])]
    if text is None and "transcripts" in job.inputs:
        turns = _transcribed(turns, [text for piece in received["transcripts"] for text in piece.texts])
    instructions = job.request.instructions
    if turns[0].role == "system":
        return [Turn("system", [instructions, "\n\n", *turns[0].parts]), *turns[1:]] if instructions else turns
    return [Turn("system", [system]), *turns] if (system := instructions or job.params.system) else turns


def _transcribed(turns: list[Turn], texts: list[str]) -> list[Turn]:
    """Replaces each sound with its transcript."""
    sounds = [item for item in media_in(turns) if item.kind == "audio"]
    if len(sounds) != len(texts):
        raise RequestError(f"`messages` has {len(sounds)} sounds, but {len(texts)} transcripts came")
    said = {sound.field: text for sound, text in zip(sounds, texts, strict=True)}
    result = []
    for turn in turns:
        parts = [part if isinstance(part, str) else said.get(part.field, part) for part in turn.parts]
        if parts != turn.parts and all(isinstance(part, str) for part in parts):
            parts = [" ".join(str(part).strip() for part in parts).strip()]
        result.append(replace(turn, parts=parts))
    return result


def stricter_forms(turns: list[Turn]) -> tuple[list[Turn], list[Turn]]:
    """Returns two forms of the same words, for a chat template or a server that refuses the turns as they are.

    In the first form, one system turn leads, the roles alternate, and the user or a tool speaks first and last.
    The second has the system's words in the user's first turn.
    """
    system = [turn for turn in turns if turn.role == "system"]
    rest = [turn for turn in turns if turn.role != "system"]
    return _merged(system) + _alternating(rest), _alternating([replace(turn, role="user") for turn in system] + rest)


def _alternating(turns: list[Turn]) -> list[Turn]:
    result: list[Turn] = []
    for turn in _merged(turns):
        if not result and turn.role != "user":
            result.append(Turn("user", [_NO_WORDS]))
        elif result and (result[-1].role, turn.role) == ("tool", "user"):
            result.append(Turn("assistant", [_NO_WORDS]))
        result.append(turn)
    return result if result and result[-1].role != "assistant" else [*result, Turn("user", [_NO_WORDS])]


def _merged(turns: list[Turn]) -> list[Turn]:
    """Drops empty turns, and joins neighbours of one role. Each result of a tool stays a turn."""
    result: list[Turn] = []
    for turn in turns:
        if not (turn.role == "tool" or turn.tool_calls or any(not isinstance(p, str) or p.strip() for p in turn.parts)):
            continue
        if result and (last := result[-1]).role == turn.role != "tool":
            last.parts.extend(["\n\n", *turn.parts])
            result[-1] = replace(last, tool_calls=last.tool_calls + turn.tool_calls)
        else:
            result.append(replace(turn, parts=list(turn.parts)))
    return result
