"""`Conversation`: the asyncio shell of the state machine. It feeds the machine events, and carries out its actions."""

import asyncio
import contextlib
import math
import re
from collections.abc import Coroutine, Sequence
from dataclasses import replace
from functools import partial
from typing import Any, Self

import numpy as np

from ..audio.encoding import wav_file
from ..driver.load_wait import waiting_for
from ..errors import OverloadedError, PipelineError
from ..graph.capabilities import TRANSCRIPTIONS
from ..graph.schema import NO_AGENT, SAID_CHARACTERS
from ..graph.tools import Call, Ending
from ..pipeline import GraphHandle
from ..results import Result
from ..stages import RequestError, SetupError
from ..stages.payloads import Array
from ..stages.turn_taking import smart_turn
from ..stages.turn_taking.echo import EchoDetector
from ..stages.turn_taking.turns import TurnDetector
from .agent import AgentMachine, LineState, ToolRun
from .answer import Answer, AnswerState, Output
from .captions import Captions
from .events import ConversationEvent, Item, Outbox, Response, new_id
from .history import Entry, History
from .machine import Abort, Action, DropAudio, Start
from .requests import NO_TOOLS, Requests, RunRequest
from .settings import ConversationSettings
from .speech import CallClock
from .tools import Outcome, ToolJournal, ToolRunner

_MOST_UNREAD = 4096  # events. With more waiting, methods raise.
_PAUSES_AT = 32  # unread events, from which backpressure pauses an answer's request
_TRANSCRIPTIONS = 4  # at a time. More sound waits.
_STALL_SECONDS = 3  # with no sound at all, after which a turn ends if an answer waits for it
_CALL_ID = re.compile(r"[!-~]{1,128}")  # it goes into a header
_CANNOT_SAY = "this graph cannot speak given words, since its talker does not read the thinker's text"
_KEY = re.compile(r"[0-9*#A-D]")


class Conversation:
    """One caller's conversation with a pipeline. Use it from one event loop. Iterate over it for its events.

    A method that raises `RequestError` has changed nothing, and the conversation goes on.
    """

    def __init__(
        self,
        pipeline: GraphHandle,
        *,
        run_request: RunRequest | None = None,
        call_id: str | None = None,
        caller: str | None = None,
        called: str | None = None,
        history: Sequence[Item] | None = None,
        journal: ToolJournal | None = None,
        **settings: Any,
    ) -> None:
        """`settings` are those of `update`. `run_request(request, speed)` replaces `pipeline.astream`.

        With a `history`, it goes on with an earlier call, and does not greet.
        """
        self.call_id = new_id("call") if call_id is None else call_id
        if not _CALL_ID.fullmatch(self.call_id):
            raise RequestError("`call_id` must have 1 to 128 ASCII characters, and no space")
        self._graph, self._requests = pipeline.capabilities, Requests(pipeline, run_request, self.call_id)
        self._tools = ToolRunner(self._graph.graph.tools, Call(self.call_id, caller, called), journal)
        self._limits = self._graph.graph.conversation
        self._clock, self._outbox = CallClock(), Outbox()
        self._machine = AgentMachine(self._graph, self._clock)
        self._echo = EchoDetector()
        self._turns = TurnDetector(
            self._limits.pause_ms,
            self._limits.sound_seconds,
            self._has_finished,
            lambda: self._machine.least_pause,
            self._is_echo,
        )
        self._captions = Captions(self._requests, self._turns, self._outbox.put)
        self._turns_lock = asyncio.Lock()
        self._tasks: dict[object, asyncio.Task[None]] = {}  # by what each works on
        self._warned: set[str] = set()
        self._timer: asyncio.TimerHandle | None = None
        # The settings come first, since a call that goes on may owe an answer.
        opening = self._machine.on_settings(self._checked_settings(settings)) + self._machine.on_open(history)
        stages = self._graph.stages_for(None if self._machine.settings.answers else TRANSCRIPTIONS)
        self._hold = pipeline.hold(stages)  # so that no stage on demand is unloaded in a pause
        if self._hold.is_loading:
            self._machine.loaded_at = math.inf
            self._start(self._hold, self._wait_for_load())
        self._apply(opening)

    @property
    def history(self) -> list[Item]:
        return [entry.item for entry in self._machine.history.entries]

    @property
    def is_idle(self) -> bool:
        """True if neither side speaks, no answer is on its way, and the live microphone's sound has all been read."""
        detects = self._machine.settings.turn_detection is not None
        return detects and self._turns.is_quiet and self._clock.has_caught_up and self._machine.is_idle

    @property
    def is_between_turns(self) -> bool:
        """True if nobody speaks, all has played, no answer is due, and no tool of the graph's is running."""
        is_uncommitted = self._machine.settings.turn_detection is None and self._turns.held_seconds > 0
        is_ending = self._machine.line in (LineState.ENDING, LineState.ENDED)
        return self._machine.is_between_turns and not (is_uncommitted or is_ending)

    def item(self, item_id: str) -> Item:
        return self._machine.history.find(item_id).item

    def update(self, **settings: Any) -> None:
        """Change settings, such as `instructions`, `voice`, `tools` or `turn_detection`, from the next answer on."""
        self._apply(self._machine.on_settings(self._checked_settings(settings)))
        self._begin()

    async def send_audio(self, samples: Array, sample_rate: int) -> None:
        """Take the next piece of the caller's sound: mono floats between -1 and 1. Send silence too."""
        self._check_open()
        samples = self._checked_sound(samples, sample_rate)
        self._clock.on_sound(len(samples) / sample_rate)
        self._begin()
        async with self._turns_lock:
            async for mark in self._turns.push(samples, sample_rate, self._machine.settings.turn_detection):
                self._apply(self._machine.on_mark(mark))
                await self._wait_for_listener()
                await self._wait_for_dictation()
            if self._machine.wants_speech:
                self._apply(self._machine.on_speech(self._turns.latest()))
            self._captions.on_sound(self._machine.turn.item, self._machine.settings)
            self._abort(self._turns)
            self._watch_for_stall()

    def send_text(self, text: str) -> None:
        """Add a written turn. It interrupts an answer, and is answered."""
        self._check_open()
        self._require_answers()
        self._apply(self._machine.on_text(text))
        self._begin()

    def send_digit(self, digit: str) -> None:
        """Take a key of a telephone's keypad. The keys become one written turn at #, or 2 s after the last."""
        self._check_open()
        self._require_answers()
        if not (isinstance(digit, str) and _KEY.fullmatch(digit)):
            raise RequestError("a key is one of 0 to 9, *, # and A to D")
        self._begin()
        self._apply(self._machine.on_key(digit))

    def say(self, text: str, *, protected: bool = False) -> str:
        """Speak exactly these words, with no thinker, and return the response's id. Nothing stops `protected` ones."""
        self._check_open()
        self._require_answers()
        if not (isinstance(text, str) and text.strip() and len(text) <= SAID_CHARACTERS):
            raise RequestError(f"`say` takes a text of 1 to {SAID_CHARACTERS:,} characters")
        if self._graph.audio and self._machine.settings.speaks and not self._graph.says_text:
            raise RequestError(_CANNOT_SAY)
        self._apply(self._machine.on_say(response := Response(), text, protected))
        self._begin()
        return response.id

    def end(self, ending: Ending) -> None:
        """End the call as a tool asked to in an earlier process: say the last words, then hang up or transfer."""
        self._apply(self._machine.on_end(ending))

    def played(self, item_id: str, seconds: float) -> None:
        """Say how much of an answer has been played by now, which corrects the conversation's own estimate."""
        self._apply(self._machine.on_played(item_id, seconds))

    def send_tool_result(self, call_id: str, output: str) -> None:
        """Add a tool's result. It is answered once all the calls that were made with it have theirs."""
        self._check_open()
        self._apply(self._machine.on_tool_result(call_id, output))

    async def commit(self) -> None:
        """End the turn with the sound so far, as for push-to-talk. It starts no answer."""
        self._check_open()
        async with self._turns_lock:
            await self._wait_for_listener()
            self._apply(self._machine.on_mark(self._turns.commit()))

    def clear(self) -> None:
        """Drop the sound of the turn so far."""
        self._captions.close()
        self._apply(self._machine.on_mark(self._turns.clear()))

    def add(self, item: Item, *, index: int | None = None, audio: tuple[Array, int] | None = None) -> None:
        """Put an item into the history, by default at its end. `audio` is a user's samples and their rate."""
        self._check_open()
        self._apply(self._machine.on_add(self._with_sound(item, *audio) if audio else Entry(item), index))

    def remove(self, item_id: str) -> None:
        self._apply(self._machine.on_remove(item_id))

    def truncate(self, item_id: str, seconds: float) -> None:
        """Say how much of an answer the caller heard. The history keeps the words that had been said by then."""
        self._apply(self._machine.on_truncate(item_id, seconds))

    def respond(
        self, *, metadata: Any = None, items: Sequence[Item] | None = None, aside: bool = False, **settings: Any
    ) -> str:
        """Ask for an answer, and return its id. `items` stand in for the history. An `aside` does not enter it."""
        self._require_answers()
        response = Response(metadata=metadata, in_history=not aside)
        self._apply(self._machine.on_request(response, self._checked_settings(settings), items))
        self._begin()
        return response.id

    def cancel(self, response_id: str | None = None) -> bool:
        """Stop an answer in every stage. Returns False if there was none."""
        if answer := self._machine.active(response_id):
            self._apply(self._machine.on_cancel(answer))
        return answer is not None

    def add_marker(self, data: Any) -> None:
        """Put an event of the type `marker` after those that are waiting."""
        self._outbox.put(ConversationEvent("marker", data))

    async def drain(self, unread: int) -> None:
        """Wait until fewer than so many events are unread."""
        await self._outbox.room(unread)

    def close(self) -> None:
        """Stop all of its work. Iteration ends after the events that are waiting."""
        self._outbox.close()
        self._set_timer()
        self._captions.close()
        for work in list(self._tasks):
            self._abort(work)
        self._hold.release()

    def __aiter__(self) -> Self:
        return self

    async def __anext__(self) -> ConversationEvent:
        event: ConversationEvent | None = await self._outbox.take()
        if event is None:
            raise StopAsyncIteration
        if event.type == "audio" and (response := event.response):
            plays_at = self._machine.on_audio_taken(response, len(event.data))
            if plays_at is not None and self._machine.holds_floor:
                self._echo.play(event.data, response.sample_rate, plays_at, self._clock.now())
        return event

    async def __aenter__(self) -> Self:
        return self

    async def __aexit__(self, *_: object) -> None:
        self.close()

    def _apply(self, actions: list[Action]) -> None:
        for action in () if self._outbox.is_closed else actions:
            match action:
                case ConversationEvent():
                    self._captions.before(action)
                    self._outbox.put(action)
                case Start(Entry(sound=bytes(sound)) as entry):
                    self._start(entry, self._transcribe(entry, sound))
                case Start(Answer() as answer):
                    self._start(answer, self._generate(answer))
                case Start(History() as history):
                    self._start(history, self._requests.warm(history.entries, self._machine.settings))
                case Start(ToolRun() as run):
                    self._tools.start(run.call, partial(self._on_tool_done, run))
                case Abort(work):
                    self._abort(work)
                case DropAudio():
                    self._outbox.withdraw(action.matches)
                    self._echo.stop(self._clock.now())
        self._watch_for_stall()
        self._set_timer()

    def _begin(self) -> None:
        if self._machine.line is LineState.OPENING:
            self._apply(self._machine.on_ready())

    def _set_timer(self) -> None:
        if self._timer:
            self._timer.cancel()
        if not self._outbox.is_closed and (seconds := self._machine.wakes_in):
            self._timer = asyncio.get_running_loop().call_later(seconds, lambda: self._apply(self._machine.on_tick()))

    def _on_tool_done(self, run: ToolRun, outcome: Outcome) -> None:
        self._apply(self._machine.on_tool_done(run, outcome))

    def _start(self, work: object, coroutine: Coroutine[Any, Any, None]) -> None:
        self._abort(work)
        self._tasks[work] = asyncio.create_task(coroutine)
        self._tasks[work].add_done_callback(lambda task: self._tasks.get(work) is task and self._tasks.pop(work))

    def _abort(self, work: object) -> None:
        if task := self._tasks.pop(work, None):
            task.cancel()

    async def _wait_for_load(self) -> None:
        with contextlib.suppress(PipelineError):  # the answers that wait report it
            await self._hold.loaded()
        self._machine.loaded_at = self._clock.now()
        self._set_timer()

    async def _transcribe(self, entry: Entry, sound: bytes) -> None:
        try:
            text, failure = await self._captions.transcribe(entry.item.id, sound, self._machine.settings), None
        except Exception as error:  # the call goes on
            text, failure = "", error
        self._apply(self._machine.on_transcript(entry, text, failure))

    async def _generate(self, answer: Answer) -> None:
        async def take(output: Output) -> None:
            await self._outbox.until(lambda: answer.state is AnswerState.RUNNING and len(self._outbox) < _PAUSES_AT)
            self._apply(self._machine.on_output(answer, output))

        try:
            if self._hold.is_loading:  # what the request may ask for is known only afterwards
                with waiting_for(self._hold.unloaded):
                    await self._hold.loaded()
            outcome: Result | Exception = await self._requests.generate(answer, take)
        except Exception as error:  # the call goes on
            outcome = error
        await self._outbox.until(lambda: answer.state is AnswerState.RUNNING)
        self._apply(self._machine.on_finish(answer, outcome))

    def _watch_for_stall(self) -> None:
        """Keeps an answer from waiting for ever on a microphone that was muted in mid-word."""

        async def end_turn() -> None:
            await asyncio.sleep(_STALL_SECONDS)
            async with self._turns_lock:
                if self._machine.waits_for_caller:
                    self._apply(self._machine.on_mark(self._turns.end()))

        if self._machine.waits_for_caller and self._turns not in self._tasks and not self._outbox.is_closed:
            self._start(self._turns, end_turn())

    @property
    def _transcriptions(self) -> list[asyncio.Task[None]]:
        return [task for work, task in self._tasks.items() if isinstance(work, Entry)]

    async def _wait_for_listener(self) -> None:
        while len(self._transcriptions) >= _TRANSCRIPTIONS:
            await asyncio.wait(self._transcriptions, return_when=asyncio.FIRST_COMPLETED)

    async def _wait_for_dictation(self) -> None:
        """Holds back a recording's silence until the words before it are known. A live caller's takes its own time."""
        task = self._tasks.get(self._machine.turn)
        if task and self._machine.least_pause and not self._clock.has_caught_up:
            await asyncio.wait([task], timeout=_STALL_SECONDS)

    def _is_echo(self, window: Array, seconds: float) -> bool:
        return self._echo.is_echo(window, seconds, self._clock.sound_time)

    async def _has_finished(self, samples: Array) -> bool | None:
        try:
            return await smart_turn.has_finished(self._limits.turn_model, samples)
        except SetupError as error:
            self._warn("turns", f"`semantic_vad` ends turns by silence alone. Check `conversation.turn_model`: {error}")
            return None

    def _with_sound(self, item: Item, samples: Array, sample_rate: int) -> Entry:
        seconds, longest = len(self._checked_sound(samples, sample_rate)) / sample_rate, self._limits.sound_seconds
        if item.role != "user" or not 0 < seconds <= longest:
            raise RequestError(f"only a user's item may have sound, of up to {longest:g} s")
        if len(self._transcriptions) >= 8 * _TRANSCRIPTIONS:  # a client may replay a history at once
            raise RequestError(f"{len(self._transcriptions)} sounds are still being transcribed")
        return Entry(replace(item, seconds=seconds), wav_file(samples.astype(np.float32), sample_rate))

    def _checked_sound(self, samples: Array, sample_rate: int) -> Array:
        if not self._graph.takes_speech:
            raise RequestError("this graph takes no sound. Send text, or use a graph such as voice_agent.")
        if not isinstance(samples, np.ndarray) or samples.ndim != 1 or samples.dtype.kind != "f":
            raise RequestError("the samples must be a NumPy array of floats with one axis. Divide int16 by 32768.")
        if not (isinstance(sample_rate, int) and 8000 <= sample_rate <= 192_000 and np.isfinite(samples).all()):
            raise RequestError("the samples must be finite, and their rate a whole number from 8,000 to 192,000")
        return samples.astype(np.float32, copy=False)

    def _checked_settings(self, changes: dict[str, Any]) -> ConversationSettings:
        self._check_open()
        self._requests.check(settings := self._machine.settings.changed(changes))
        if (settings.tools or self._graph.graph.tools) and not self._graph.takes_tools:
            self._warn("tools", NO_TOOLS)
        if self._graph.graph.agent is not NO_AGENT and self._graph.audio and not self._graph.says_text:
            self._warn("say", f"The lines of `agent` come as text alone: {_CANNOT_SAY}")
        if settings.turn_detection and settings.turn_detection.type == "semantic_vad" and self._graph.takes_speech:
            smart_turn.load(self._limits.turn_model)
        return settings

    def _check_open(self) -> None:
        if self._outbox.is_closed:
            raise PipelineError("the conversation is closed")
        if len(self._outbox) >= _MOST_UNREAD:
            raise OverloadedError(f"{_MOST_UNREAD} events of the conversation have not been read")

    def _require_answers(self) -> None:
        if not self._graph.answers:
            raise RequestError("this graph only transcribes. For answers, use a graph such as voice_agent.")
        if not self._machine.settings.answers:
            raise RequestError("this conversation only transcribes, since `answers` is false")

    def _warn(self, subject: str, warning: str) -> None:
        if subject not in self._warned:
            self._warned.add(subject)
            self._outbox.put(ConversationEvent("warning", warning))
