"""`Conversation`: sound and text in, events out. It decides when to answer, and when to stop."""

import asyncio
from collections.abc import Sequence
from contextlib import AbstractAsyncContextManager
from typing import Any, Self

from ..errors import OverloadedError, PipelineError
from ..pipeline import Pipeline
from ..stages import RequestError, SetupError
from ..stages.payloads import Array
from . import turn_model
from .answer import Answer, Surroundings, cut_off
from .events import ConversationEvent, EventType, Item, Outbox
from .hearing import Hearing
from .history import Entry, History, messages
from .requests import NO_TOOLS, Requests, Running
from .settings import ConversationSettings, TurnDetection
from .speech import InputClock
from .turns import Mark, Turns

_UNREAD = 4096  # events
_ASIDES = 4  # responses at a time that stay out of the history
_SETTLE_SECONDS = 0.05  # before the thinker reads a changed history, since changes come in bursts


class Busy(RequestError):
    pass


class Conversation:
    """One caller's conversation with a pipeline. Use it from one event loop. Iterate over it for its events.

    A method that raises `RequestError` has changed nothing, and the conversation goes on.
    """

    def __init__(self, pipeline: Pipeline, **settings: Any) -> None:
        """`settings` are those of `update`."""
        self._pipeline, self._requests = pipeline, Requests(pipeline, self._start)
        self._limits = self._requests.graph.conversation
        self._outbox, self._history = Outbox(), History(self._limits)
        self._turns = Turns(self._limits, self._has_finished)
        self._around = Surroundings(self._requests, self._history, self._outbox, self._on_end)
        self._clock = InputClock()
        self._settings = ConversationSettings()
        self._answers: list[Answer] = []
        self._last_said: Entry | None = None
        self._speaking = Item("user")  # the turn that is being spoken, or the next
        self._guess: Entry | None = None  # that turn up to a pause, which may be its end
        self._draft: Answer | None = None  # to that guess
        self._owed = False  # a turn has ended, and its answer has not begun
        self._hearing = Hearing(self._requests)
        self._warming: asyncio.Task[None] | None = None
        self._warned: set[str] = set()
        self._listening = asyncio.Lock()
        self.update(**settings)

    @property
    def history(self) -> list[Item]:
        return [entry.item for entry in self._history.entries]

    def update(self, **settings: Any) -> None:
        """Change settings, such as `instructions`, `voice`, `tools` or `turn_detection`, from the next answer on."""
        self._settings = self._checked(settings)
        detection = self._settings.turn_detection
        if detection and detection.type == "semantic_vad" and self._requests.takes_sound:
            turn_model.load(self._limits.turn_model)
        self._on_change()

    async def send_audio(self, samples: Array, sample_rate: int) -> None:
        """The next piece of the speaker's sound: mono floats between -1 and 1. Send silence too."""
        self._check_open()
        samples = self._hearing.checked(samples, sample_rate)
        self._clock.advance(len(samples) / sample_rate)
        async with self._listening:
            detection = self._settings.turn_detection
            async for mark in self._turns.push(samples, sample_rate, detection):
                assert detection
                await self._hearing.room()
                self._on_mark(mark, detection)

    def send_text(self, text: str) -> None:
        """A written turn. It interrupts an answer, and is answered."""
        self._check_open()
        self._require_answers()
        self._history.check(Entry(item := Item("user", text)))
        self._interrupt()
        self.add(item)
        self.respond()

    def send_tool_result(self, call_id: str, output: str) -> None:
        """The answer goes on once every call of the last response has its result."""
        items = self.history
        if not any(item.tool_call and item.tool_call.id == call_id for item in items):
            raise RequestError(f"the conversation has no tool call {call_id[:64]!r}")
        self.add(Item("tool", output, tool_call_id=call_id))
        last = max((index for index, item in enumerate(items) if item.role == "user"), default=0)
        calls = {item.tool_call.id for item in items[last:] if item.tool_call}
        self._owed |= call_id in calls and calls <= {item.tool_call_id for item in self.history}
        self._answer_if_owed()

    async def commit(self) -> None:
        """End the turn with the sound so far, as for push-to-talk. It starts no answer."""
        self._check_open()
        async with self._listening:
            await self._hearing.room()
            sound = self._turns.take_all()
            self._drop_guess()
            self._end_turn(self._hearing.spoken(self._speaking, *sound, self._settings))

    def clear(self) -> None:
        """Drop the sound of the turn so far."""
        self._turns.clear()
        self._drop_guess()
        self._speaking = Item("user")

    def add(self, item: Item, *, index: int | None = None, audio: tuple[Array, int] | None = None) -> None:
        """Put an item into the history, by default at its end. `audio` is a user's samples and their rate."""
        self._check_open()
        self._history.check(entry := Entry(item))
        if index is not None and not 0 <= index <= len(self._history.entries):
            raise RequestError(f"`index` must be from 0 to {len(self._history.entries)}")
        if audio:
            entry = self._hearing.recorded(item, *audio, self._settings)
        self._tell("item_added", self._history.add(entry, index), entry.item)
        self._report_hearing(entry)
        self._on_change()

    def remove(self, item_id: str) -> None:
        self._history.entries.remove(self._history.find(item_id))
        self._on_change()

    def truncate(self, item_id: str, seconds: float) -> None:
        """The listener heard only so much of an answer. The history keeps the words that had been said by then."""
        entry = self._history.find(item_id)
        if entry.item.role != "assistant" or entry.item.tool_call:
            raise RequestError(f"item {item_id[:64]!r} is not an answer")
        if entry.speech and entry.item.seconds is not None:
            entry.speech.cut_at = max(seconds, 0)
            self._on_cut(entry)

    def respond(
        self, *, metadata: Any = None, items: Sequence[Item] | None = None, aside: bool = False, **settings: Any
    ) -> str:
        """Begin an answer, and return its id. `items` stand in for the history. An `aside` does not enter it."""
        self._require_answers()
        own = self._checked(settings)
        if not aside and self._answering:
            raise Busy(f"the conversation already has an active response, {self._answering.response.id}")
        if aside and sum(not each.response.in_history for each in self._answers) >= _ASIDES:
            raise RequestError(f"{_ASIDES} responses are already running outside the conversation")
        entries = self._history.entries if items is None else self._history.resolve(items)
        if not aside:
            self._drop_draft()
        return self._release(Answer(self._around, entries, own, metadata=metadata, in_history=not aside))

    def cancel(self, response_id: str | None = None) -> bool:
        """Stop an answer in every stage. False if none was running."""
        named = (each for each in self._answers if each.response.id == response_id)
        if answer := next(named, None) if response_id else self._answering:
            self._owed = False
            answer.cancel("client_cancelled")
        return answer is not None

    def close(self) -> None:
        """Stop all of its work. Iteration ends after the events that are waiting."""
        self._outbox.close()
        self._drop_draft()
        for answer in self._answers:
            answer.drop()
        self._hearing.close()
        self._stop_warming()

    def __aiter__(self) -> Self:
        return self

    async def __anext__(self) -> ConversationEvent:
        event: ConversationEvent | None = await self._outbox.take()
        if event is None:
            raise StopAsyncIteration
        return event

    async def __aenter__(self) -> Self:
        return self

    async def __aexit__(self, *_: object) -> None:
        self.close()

    # Turns

    def _on_mark(self, mark: Mark, detection: TurnDetection) -> None:
        match mark.kind:
            case "started":
                self._tell("speech_started", mark.seconds, self._speaking)
                if detection.interrupt_response:
                    self._interrupt()
            case "paused":
                guess = self._guess = self._turn_so_far()
                if detection.create_response and guess.hearing:
                    guess.hearing.add_done_callback(lambda _: self._begin_draft(guess))
                elif detection.create_response:
                    self._begin_draft(guess)
            case "resumed":
                self._drop_guess()
            case "ended":
                self._tell("speech_stopped", mark.seconds, self._speaking)
                self._owed |= detection.create_response and self._requests.names.answers
                self._end_turn(self._guess or self._turn_so_far())

    def _end_turn(self, entry: Entry) -> None:
        self._guess, self._speaking = None, Item("user")
        self._tell("turn_ended", self._history.add(entry), entry.item)
        self._report_hearing(entry)
        if not entry.hearing:
            self._answer_if_owed()

    def _turn_so_far(self) -> Entry:
        return self._hearing.spoken(self._speaking, *self._turns.sound(), self._settings)

    def _report_hearing(self, entry: Entry) -> None:
        def report(hearing: asyncio.Task[None]) -> None:
            if not hearing.cancelled():
                self._tell(
                    "transcript_failed" if entry.failure else "transcript", entry.failure or entry.item.text, entry.item
                )
                self._answer_if_owed()

        if entry.hearing and entry.hearing.done():
            report(entry.hearing)
        elif entry.hearing:
            entry.hearing.add_done_callback(report)

    async def _has_finished(self, samples: Array) -> bool | None:
        try:
            return await turn_model.has_finished(self._limits.turn_model, samples)
        except SetupError as error:
            self._warn(
                "turns", f"`semantic_vad` ends turns by silence alone, for want of `conversation.turn_model`: {error}"
            )
            return None

    # Answers

    @property
    def _answering(self) -> Answer | None:
        return next((each for each in self._answers if each.response.in_history), None)

    @property
    def _is_idle(self) -> bool:
        """Nobody speaks, on either side, and the end of a turn is ours to find."""
        said = self._last_said and self._last_said.speech
        is_answering = self._answers or (said and said.is_playing(self._clock))
        return self._turns.is_quiet and self._settings.turn_detection is not None and not is_answering

    def _awaits_answer(self, entries: Sequence[Entry]) -> bool:
        """Not after a cough, unless that cut off an answer before any of it was heard."""
        said = messages(entries, None, with_tools=self._requests.takes_tools)
        return bool(said) and said[-1]["role"] in ("user", "tool") and not self._outbox.is_closed

    def _begin_draft(self, guess: Entry) -> None:
        entries = [*self._history.entries, guess]
        is_free = guess is self._guess and not self._answering and self._requests.names.answers
        if is_free and self._awaits_answer(entries):
            self._stop_warming()
            self._draft = Answer(self._around, entries, self._settings)

    def _answer_if_owed(self) -> None:
        is_pending = any(entry.hearing and not entry.hearing.done() for entry in self._history.entries)
        if not self._owed or self._answering or is_pending or (self._turns.is_speaking and self._guess):
            return
        draft, self._draft, self._owed = self._draft, None, False
        if draft or self._awaits_answer(self._history.entries):
            self._release(draft or Answer(self._around, self._history.entries, self._settings))

    def _release(self, answer: Answer) -> str:
        self._stop_warming()
        self._owed &= not answer.response.in_history
        self._answers.append(answer)
        answer.release()
        return answer.response.id

    def _on_end(self, answer: Answer) -> None:
        self._answers.remove(answer)
        if answer.response.in_history:
            self._last_said = answer.message if answer.response.speaks else None
            self._on_change()
            self._answer_if_owed()

    def _interrupt(self) -> None:
        self._owed = False
        self._drop_draft()
        if self._answering:
            self._answering.cancel("turn_detected")
        elif (said := self._last_said) and said.speech and said.speech.is_playing(self._clock):
            cut_off(said, self._outbox)
            self._on_cut(said)

    def _on_cut(self, entry: Entry) -> None:
        if entry.speech and entry.item.status != "in_progress":  # or else its answer does this as it ends
            self._tell("truncated", entry.speech.cut_at, entry.update(text=entry.speech.heard()))
            self._on_change()

    def _on_change(self) -> None:
        """A draft has read another history, and the prefix cache has yet to read this one."""
        self._drop_draft()
        self._stop_warming()
        if not (self._answering or self._outbox.is_closed):
            self._warming = asyncio.create_task(self._warm())

    async def _warm(self) -> None:
        await asyncio.sleep(_SETTLE_SECONDS)
        await self._requests.warm(self._history.entries, self._settings)

    def _stop_warming(self) -> None:
        if self._warming:
            self._warming.cancel()

    def _drop_draft(self) -> None:
        if self._draft:
            self._draft.drop()
        self._draft = None

    def _drop_guess(self) -> None:
        if self._guess and self._guess.hearing:
            self._guess.hearing.cancel()
        if self._guess:
            self._drop_draft()
        self._guess = None

    # Checks and plumbing

    def _start(self, request: dict[str, Any], speed: float) -> AbstractAsyncContextManager[Running]:
        return self._pipeline.astream(request, playback_speed=speed)

    def _checked(self, changes: dict[str, Any]) -> ConversationSettings:
        self._check_open()
        self._requests.check(settings := self._settings.changed(changes))
        if settings.tools and not self._requests.takes_tools:
            self._warn("tools", NO_TOOLS)
        return settings

    def _check_open(self) -> None:
        if self._outbox.is_closed:
            raise PipelineError("the conversation is closed")
        if len(self._outbox) >= _UNREAD:
            raise OverloadedError(f"{_UNREAD} events of the conversation have not been read")

    def _require_answers(self) -> None:
        if not self._requests.names.answers:
            raise RequestError("this graph only transcribes. For answers, use a graph such as voice_agent.")

    def _warn(self, subject: str, warning: str) -> None:
        if subject not in self._warned:
            self._warned.add(subject)
            self._tell("warning", warning)

    def _tell(self, type: EventType, data: Any, item: Item | None = None) -> None:
        self._outbox.put(ConversationEvent(type, data, item))
