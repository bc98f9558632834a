"""The input processor. It turns a request and the inputs from upstream stages into a prompt's ids and tensors."""

import contextlib
from dataclasses import dataclass, field
from typing import Any

import msgspec
import numpy as np
import torch
from torch import Tensor

from ..contract import Job
from ..errors import ErrorCode, RequestError
from ..inputs.lengths import most_characters
from ..inputs.messages import Media, Turn, media_in
from ..inputs.tools import read_tools
from ..loading.tokenizer import Tokenizer
from .tool_calls import CallReader
from .turns import stricter_forms, text_of, turns_of


@dataclass(frozen=True)
class RawPrompt:
    """A prompt in which each sound or picture is still one placeholder."""

    ids: list[int] = field(default_factory=list)
    media: list[Media] = field(default_factory=list)
    embeds: Tensor | None = None  # [length, width], in place of ids
    calls: CallReader | None = None  # if it offers tools
    hears_videos: bool = True


@dataclass(frozen=True)
class PromptEmbeds:
    """Consecutive prompt positions whose input is given, and not looked up."""

    start: int
    embeds: Tensor  # [length, width]
    digest: bytes
    additions: Tensor | None = None  # [layers, length, width]

    def overlap(self, start: int, end: int) -> tuple[slice, slice] | None:
        """Returns the positions that it shares with a span: within the span, and within itself."""
        low, high = max(start, self.start), min(end, self.start + len(self.embeds))
        return (slice(low - start, high - start), slice(low - self.start, high - self.start)) if low < high else None


@dataclass(frozen=True)
class InputProcessor:
    tokenizer: Tokenizer
    vocabulary: int
    width: int
    context: int
    takes_media: bool
    has_thinking_switch: bool

    def read(self, job: Job, received: dict[str, list[Any]]) -> RawPrompt:
        """`received` holds the pieces that came on each input port. Raises `RequestError`."""
        request = job.request
        if "text" in job.inputs:
            return self._from_words(job, received)
        if "hidden" in job.inputs:  # another reader's layers may come too, but the last is always the one asked for
            return self._from_pieces("hidden", [piece.states[:, -1] for piece in received["hidden"]])
        if "prompt_embeds" in job.inputs:
            return self._from_pieces("prompt_embeds", received["prompt_embeds"])
        if request.prompt_embeds is not None:
            return RawPrompt(embeds=self._checked_embeds(request.prompt_embeds))
        if request.token_ids is not None:
            return RawPrompt(self._checked_ids(request.token_ids))
        return self._from_words(job, received)

    def _from_pieces(self, port: str, pieces: list[Any]) -> RawPrompt:
        if not pieces:
            raise RequestError(f"nothing came on the input `{port}`, so there is no prompt")
        return RawPrompt(embeds=torch.cat([self._checked_embeds(piece, f"the input `{port}`") for piece in pieces]))

    def _from_words(self, job: Job, received: dict[str, list[Any]]) -> RawPrompt:
        tools, tokenizer = read_tools(job.request), self.tokenizer
        if tools.offered and tokenizer.why_no_tools:
            raise RequestError(f"`tools`: {tokenizer.why_no_tools}. Use a model such as Qwen3, or `engine: openai`.")
        if not tokenizer.has_template:
            if (text := text_of(job, received)) is None:
                raise RequestError("the model has no chat template, so it takes `text` or `token_ids`, not `messages`")
            if job.request.instructions:
                raise RequestError("the model has no chat template, so it takes no `instructions`. Put them in `text`.")
            if job.params.system:
                job.warnings.append("`system` was left out, since the model has no chat template")
            self._check_length(len(text))
            return RawPrompt(tokenizer.complete(text))
        turns = turns_of(job, received)
        self._check_length(sum(turn.characters for turn in turns))
        if (media := media_in(turns)) and not self.takes_media:
            graph = "speech_to_speech or qwen3_omni" if media[0].kind == "audio" else "qwen3_omni"
            raise RequestError(f"`{media[0].field}`: this model takes no {media[0].kind}. Use the graph {graph}.")
        thinking = job.params.thinking
        if tools.forced or (thinking is None and job.spoken & {"text", "tokens"}):
            thinking = False
        ids, media = self._chat(turns, thinking if self.has_thinking_switch else None, tools.offered)
        calls = CallReader(job, tokenizer, tools.forced) if tools.offered else None
        return RawPrompt(
            ids + (calls.opening if calls else []), media, calls=calls, hears_videos=job.params.use_audio_in_video
        )

    def _chat(self, turns: list[Turn], thinking: bool | None, tools: list[Any]) -> tuple[list[int], list[Media]]:
        """Returns the ids and the media, for the first form of the messages that the chat template accepts."""

        def render(form: list[Turn]) -> tuple[list[int], list[Media]]:
            return self.tokenizer.chat([_message(turn) for turn in form], thinking, tools), media_in(form)

        try:
            return render(turns)
        except RequestError:
            for form in stricter_forms(turns):
                with contextlib.suppress(RequestError):
                    return render(form)
            raise

    def _check_length(self, characters: int) -> None:
        if characters > (most := most_characters(self.context)):
            raise RequestError(
                f"the prompt has {characters:,} characters, but a context of {self.context} positions takes {most:,}",
                code=ErrorCode.CONTEXT_LENGTH_EXCEEDED,
            )

    def _checked_ids(self, ids: list[int]) -> list[int]:
        if not ids:
            raise RequestError("`token_ids` is empty")
        for index, id in enumerate(ids):
            if not 0 <= id < self.vocabulary:
                raise RequestError(f"`token_ids[{index}]` is {id}, but ids run from 0 to {self.vocabulary - 1}")
        return list(ids)

    def _checked_embeds(self, given: Any, field: str = "`prompt_embeds`") -> Tensor:
        wanted = f"{field} must be a floating-point tensor of shape (length, {self.width})"
        try:
            embeds = given if isinstance(given, Tensor) else torch.tensor(np.asarray(given))
        except (TypeError, ValueError):
            raise RequestError(f"{wanted}, not a {type(given).__name__}") from None
        if embeds.ndim != 2 or embeds.shape[1] != self.width or not len(embeds) or not embeds.is_floating_point():
            raise RequestError(f"{wanted}, not {embeds.dtype} {tuple(embeds.shape)}")
        if not embeds.float().isfinite().all():
            raise RequestError(f"{field} holds NaN or infinity")
        return embeds.detach()


def _message(turn: Turn) -> dict[str, Any]:
    message = turn.message(lambda media: {"type": media.kind})
    for call in message.get("tool_calls", ()):
        with contextlib.suppress(msgspec.DecodeError, RecursionError):  # templates write an object as JSON
            call["function"]["arguments"] = msgspec.json.decode(call["function"]["arguments"])
    return message
