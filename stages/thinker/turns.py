"""The turns that a thinker answers, on any engine: a request's text or messages, with what upstream stages sent."""

from dataclasses import replace
from typing import Any

from ..contract import Job
from ..errors import RequestError
from ..inputs.messages import Turn, media_in, read_turns
from ..payloads import join


def text_of(job: Job, received: dict[str, list[Any]]) -> str | None:
    """The prompt, if it is one text. `received` holds the pieces that came on each input port."""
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
    if (system := job.request.instructions or job.params.system) and turns[0].role != "system":
        turns = [Turn("system", [system]), *turns]
    return turns


def _transcribed(turns: list[Turn], texts: list[str]) -> list[Turn]:
    """With what was said in place of each sound."""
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
