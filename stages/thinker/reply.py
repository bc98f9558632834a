"""Turns sampled tokens into a job's journal and its output ports."""

from typing import NamedTuple

from msgspec.structs import replace

from ..contract import FinishReason, Job
from ..loading.tokenizer import Tokenizer
from ..payloads import Prompt, Tokens, ToolCall, join
from .hidden import HiddenFeed
from .reasoning import ONLY_REASONING, ReasoningFilter
from .tool_calls import CallReader


class _Step(NamedTuple):
    tokens: list[Tokens]
    last: bool  # of the port `tokens`
    text: str
    begins_call: bool  # the reply's first
    calls: list[ToolCall]


class Reply:
    """A job's reply. Its output depends only on the tokens, so rebuilding it from the journal repeats it exactly."""

    def __init__(
        self,
        job: Job,
        prompt: Prompt,
        tokenizer: Tokenizer,
        ends: frozenset[int],
        limit: int,
        feed: HiddenFeed,
        calls: CallReader | None = None,
    ) -> None:
        self.job, self._tokenizer, self.limit, self.feed, self.calls = job, tokenizer, limit, feed, calls
        params, job.prompt_tokens = job.params, len(prompt.ids) or None
        self._ends = frozenset(params.stop_token_ids) | (frozenset() if params.ignore_eos else ends)
        self._stops = [params.stop] if isinstance(params.stop, str) else params.stop
        self.tokens: list[int] = []
        self.reason: FinishReason | None = None
        self._readable: list[int] = []  # the tokens that make the text
        self._context = self._decoded = 0  # into those: a token's text can depend on the ones before it
        self._held = ""  # may be the start of a stop string
        self._unrecorded: list[tuple[Tokens, _Step]] = []
        self._ended: frozenset[str] = frozenset()  # the ports that reach a talker, once a tool call has begun
        if calls and calls.opening and "tokens" in job.spoken:
            cut = slice(-len(calls.opening))
            prompt = Prompt(prompt.ids[cut], None if prompt.positions is None else prompt.positions[cut])
        self._filter = ReasoningFilter(tokenizer, prompt) if job.spoken & {"text", "tokens"} else None
        job.emit(
            "tokens", Tokens([], prompt=self._filter.prompt if self._filter and "tokens" in job.spoken else prompt)
        )
        earlier = join(job.journal) if job.journal else Tokens([])
        for n, id in enumerate(earlier.ids):  # in the pieces of the first attempt, since a reader may work by piece
            self._emit(self._advance(Tokens([id], logprobs=earlier.logprobs[n : n + 1])))

    @property
    def inputs(self) -> int:
        """Returns how many positions are known to have a hidden state. The last token is no input yet."""
        return self.feed.prompt_length + len(self.tokens) - 1

    def finish_if_over(self) -> bool:
        """Finishes the job if the reply has ended, and all of its hidden states have been sent."""
        if self.reason is None or self.feed.wants(self.inputs):
            return False
        self.job.finish(self.reason)
        return True

    def push(self, token: int, logprobs: dict[int, float] | None = None) -> None:
        sampled = Tokens([token], logprobs=[] if logprobs is None else [logprobs])
        self._unrecorded.append((sampled, self._advance(sampled)))
        # A forced call is one entry, since vLLM cannot take up a grammar in its middle.
        if self.reason or not (self.calls and self.calls.grammar):
            steps, self._unrecorded = self._unrecorded, []
            self.job.record(replace(join([sampled for sampled, _ in steps]), last=self.reason is not None))
            for _, step in steps:
                self._emit(step)

    def _emit(self, step: _Step) -> None:
        if "tokens" not in self._ended and (step.tokens or step.last):
            self.job.emit("tokens", replace(join(step.tokens or [Tokens([])]), last=step.last))
        if step.text and "text" not in self._ended:
            self.job.emit("text", step.text)
        if self._ended and step.text.strip():
            warning = f"the text after a tool call was {'left out' if 'text' in self._ended else 'not spoken'}"
            self.job.warnings += [] if warning in self.job.warnings else [warning]
        if step.begins_call:  # so that a talker says all that came before it, and waits for no more
            self._ended = self.job.spoken & {"text", "tokens"}
            for port in sorted(self._ended):
                self.job.end(port)
        for call in step.calls:
            self.job.emit("tool_calls", call)

    def _advance(self, sampled: Tokens) -> _Step:
        """Returns what one token adds to each port. Talkers get no reasoning, and `text` gets no tool call."""
        (token,), spoken, calls = sampled.ids, self.job.spoken, self.calls
        self.tokens.append(token)
        end = [sampled] if token in self._ends else []
        had_begun = bool(calls and calls.has_begun and len(self.tokens) > 1)
        in_call = bool(calls and not end and calls.takes(token))
        begins_call = in_call and not had_begun
        if end or (calls and calls.is_over):
            self.reason = "stop"
        elif len(self.tokens) >= self.limit:
            self.reason = "length"
        whole = answer = [] if end or in_call else [sampled]
        if self._filter:
            answer = self._filter.push(sampled) if whole else []
            answer += self._filter.flush() if self.reason or begins_call else []
            if self.reason and self._filter.only_reasoned and not (calls and calls.has_begun):
                self.job.warnings.append(ONLY_REASONING)
        self._readable += (id for piece in (answer if "text" in spoken else whole) for id in piece.ids)
        text = self._until_stop(self._new_text(), begins_call)
        # To a talker, the tag that opens a call stands for the end token, which it does not say.
        closing = "tokens" in spoken and begins_call
        tokens = answer + ([sampled] if end or closing else []) if "tokens" in spoken else [sampled]
        made = calls.finished(token, reply_ends=self.reason is not None) if calls else []
        return _Step(tokens, closing or self.reason is not None, text, begins_call, made)

    def _until_stop(self, new: str, flush: bool) -> str:
        text = self._held + new
        if found := [at for stop in self._stops if (at := text.find(stop)) >= 0]:
            self.reason = "stop"
            return text[: min(found)]
        starts = (n for stop in self._stops for n in range(1, len(stop)) if text.endswith(stop[:n]))
        keep = len(text) - (0 if self.reason or flush else max(starts, default=0))
        self._held = text[keep:]
        return text[:keep]

    def _new_text(self) -> str:
        before = self._tokenizer.decode(self._readable[self._context : self._decoded])
        now = self._tokenizer.decode(self._readable[self._context :])
        if not self.reason and (len(now) <= len(before) or now.endswith("\ufffd")):  # part of a character
            return ""
        self._context, self._decoded = self._decoded, len(self._readable)
        return now[len(before) :]
