"""The stage contract. A stage is a state machine with no I/O: it hears of jobs and input, and is asked for steps."""

import math
import traceback
from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass, field
from enum import Enum
from typing import Any, ClassVar, Literal, NamedTuple

from msgspec import Struct

from .errors import CodedError, ErrorCode, RequestError
from .playback import AHEAD, NEW, Playback
from .request import Request

FinishReason = Literal["stop", "length", "content_filter"]


class Settings(Struct, frozen=True, kw_only=True, forbid_unknown_fields=True):
    """Base of a stage's `Options` (from the graph) and `Params` (from the graph, then from each request)."""


@dataclass(frozen=True, kw_only=True)
class Setup:
    """What a stage is built from."""

    options: Any  # an instance of the stage's `Options`
    other_options: Sequence[Any] = ()  # those of later graphs that share the stage, which differ in `request_options`
    name: str = "stage"
    model: str | None = None
    device: str = "cpu"
    gpus: float = 0
    threads: int = 1
    inputs: frozenset[str] = frozenset()  # the input ports that the graph connects
    outputs: frozenset[str] = frozenset()  # and the output ports
    wake: Callable[[], None] = lambda: None  # any thread may call it, to have the worker ask for a step


class Emitted(Struct, frozen=True):
    port: str
    data: Any


class Ended(NamedTuple):
    port: str


class Recorded(Struct, frozen=True):
    entry: Any


class Failed(NamedTuple):
    message: str
    code: ErrorCode
    param: str | None = None
    exception: str | None = None  # the type of what the stage raised, unless it did so on purpose
    traceback: str | None = None  # of that

    @classmethod
    def of(cls, error: BaseException) -> "Failed":
        if isinstance(error, CodedError):
            return cls(str(error), error.code, error.param)
        name, whole = type(error).__name__, "".join(traceback.format_exception(error))
        return cls(f"{name}: {error}", ErrorCode.STAGE_FAILED, None, name, whole)


class Finished(NamedTuple):
    reason: FinishReason | Literal["error"]
    failure: Failed | None = None  # with "error"


Action = Emitted | Ended | Recorded | Finished | Failed


@dataclass(eq=False, kw_only=True)
class Job:
    """One attempt at one request, in one stage. It is hashable, so it can key the stage's own state."""

    request: Request
    params: Any  # an instance of the stage's `Params`
    seed: int  # this stage's own, below 2**63
    wanted: frozenset[str]  # the output ports that someone reads; pieces for the others are dropped
    inputs: frozenset[str] = frozenset()  # the input ports on which something will arrive, or at least end
    asks: Mapping[str, Sequence[Any]] = field(default_factory=dict)  # by port: each reader's ask as a dict, or None
    spoken: frozenset[str] = frozenset()  # the output ports that reach a talker, also through other stages
    from_request: frozenset[str] = frozenset()  # the input ports that carry the request's own `text`
    text_in_pieces: bool = False  # the caller feeds the request's `text` as it comes
    timed: bool = False  # some port of the request carries `Words`
    journal: Sequence[Any] = ()  # what earlier attempts recorded
    # For a stage that `seeks`. By port, the units that this attempt leaves out: characters, samples, frames or pieces.
    output_starts: Mapping[str, int] = field(default_factory=dict)
    input_starts: Mapping[str, int] = field(default_factory=dict)
    paused: bool = False  # backpressure: a reader is behind, so leave this job out of steps
    done: bool = False
    resumes: bool = False  # in `remove`: a failure elsewhere ended this attempt, and another will follow
    prompt_tokens: int | None = None  # a stage may set this, for the result
    reply_tokens: int | None = None  # and this, if its journal is not `Tokens`
    warnings: list[str] = field(default_factory=list)  # for the result: what the stage left out, before it finishes
    # Seconds of audio that its output so far stands for. `Audio` is counted; a stage before the codec may set it.
    made: float = 0
    # By port, for each reader in `asks`: a function from a piece to what that reader gets of it, or to None.
    views: dict[str, Sequence[Callable[[Any], Any]]] = field(default_factory=dict)
    # The worker's, not the stage's:
    playback: Playback | None = None
    outbox: list[tuple["Job", Action]] = field(default_factory=list, repr=False)
    batch: set["Job"] = field(default_factory=set, repr=False)

    @property
    def slack(self) -> float:
        """Seconds until its player would run dry if this stage made no more. Infinite if nobody is playing it."""
        return self.playback.slack(self.made) if self.playback else math.inf

    @property
    def urgency(self) -> tuple[int, float]:
        """Serve the least first: by the request's priority, then by slack."""
        if self.playback is None:
            return self.request.priority, AHEAD
        return self.request.priority, min(max(self.slack, 0 if self.playback.delivered else NEW), AHEAD)

    def count_step(self) -> None:
        """Say that the current step works on this job, for its timeline.

        Without it, a step counts for the jobs that it emits for. If there are none, it counts with the next step.
        """
        self.batch.add(self)

    def emit(self, port: str, data: Any) -> None:
        """Send a piece on an output port. Its arrays must not be written to afterwards."""
        if not self.done:
            self.outbox.append((self, Emitted(port, data)))

    def end(self, port: str) -> None:
        """End one output port before the others. Emit no more on it."""
        if not self.done:
            self.outbox.append((self, Ended(port)))

    def record(self, entry: Any) -> None:
        """Add to the journal what could not be computed again. Call it before emitting what follows from it."""
        if not self.done:
            self.outbox.append((self, Recorded(entry)))

    def finish(self, reason: FinishReason | Literal["stuck"] = "stop") -> None:
        """End every output port. The stage hears no more of this job, except for `remove`.

        "length" is for a limit that the caller or the graph set. For one of the stage's own, call `cut_short`.
        "stuck" is for speech that goes nowhere. It cuts the job short, with the code `speech_stuck`.
        """
        if reason == "stuck":
            self.cut_short(CodedError("the speech was stuck. Try another seed.", code=ErrorCode.SPEECH_STUCK))
        else:
            self._end(Finished(reason))

    def cut_short(self, error: BaseException) -> None:
        """Ends the job as `finish` does, so that later stages complete it. The request then fails with `error`."""
        self._end(Finished("error", Failed.of(error)))

    def fail(self, error: BaseException | str) -> None:
        """Fail this request and no other. A plain message counts as a `RequestError`."""
        self._end(Failed.of(RequestError(error) if isinstance(error, str) else error))

    def _end(self, action: Action) -> None:
        if not self.done:
            self.done = True
            self.outbox.append((self, action))


class Gauges(Struct, frozen=True):
    """What a stage that batches can say of itself, for `Pipeline.status` and the metrics."""

    batch_size: int = 1  # of its last step
    queued: int = 0  # jobs that could run, but have no slot
    cache_use: float = 0  # from 0 to 1


class Role(Enum):
    """What a stage does for a request. The server works out a graph's routes from its stages' roles and its outputs."""

    ANSWERS = "answers"  # it takes chat's sampling fields, and the speech routes skip it
    REWRITES = "rewrites"  # it prepares a text for a talker, so the speech routes run it
    READS_ALOUD = "reads aloud"  # it says the text that it is given
    LISTENS = "listens"  # it transcribes the request's sounds
    POOLS = "pools"  # it gives an embedding or scores for a whole text


class Stage:
    """Subclass this to keep state or to batch. A plain function or generator needs no class.

    An exception from `add`, `receive` or `end` fails that job. One from `step` fails all of the stage's jobs.
    """

    inputs: ClassVar[Mapping[str, Any]] = {}  # port name to payload type
    outputs: ClassVar[Mapping[str, Any]] = {}
    optional: ClassVar[frozenset[str]] = frozenset()  # inputs that a graph may leave unconnected
    on_request: ClassVar[frozenset[str]] = frozenset()  # outputs that a graph and a request get only by naming them
    Options: ClassVar[type[Settings]] = Settings
    Params: ClassVar[type[Settings]] = Settings
    role: ClassVar[Role | None] = None
    needs_model: ClassVar[bool] = False
    # Options for a stage that has at least so many GiB of a GPU. The graph's own go over them.
    gpu_defaults: ClassVar[Mapping[float, Mapping[str, Any]]] = {}
    reads_prompt: ClassVar[bool] = True  # False spares it `messages` and `prompt_embeds`, which can be large
    # True promises that the same request, seed, input and journal give the same output again.
    resumable: ClassVar[bool] = False
    movable: ClassVar[bool] = True  # False if resuming cuts a job short, so that only a crash may cause it
    path_options: ClassVar[frozenset[str]] = frozenset()  # those that name a path, which starts at the graph's folder
    # Options that are params too. A request brings its graph's values, so graphs that differ in them share the stage.
    request_options: ClassVar[frozenset[str]] = frozenset()
    journal_entry: ClassVar[Any] = Any  # the type that `Job.record` takes
    # True promises that each output port starts at `Job.output_starts`, however the input is cut into pieces.
    seeks: ClassVar[bool] = False
    replay_cost: ClassVar[float] = 1  # the time that it takes to catch up, as a share of the time that it first took

    def __init__(self, setup: Setup) -> None:
        """Load the model. This runs in the stage's own process, so import heavy libraries here."""

    @classmethod
    def load(cls, setup: Setup) -> "Stage":
        """Override this to choose among implementations of the same ports."""
        return cls(setup)

    @staticmethod
    def pin_model(model: str) -> str:
        """Returns what `Setup.model` will be in every replica. It is called once, in the caller's process."""
        return model

    @staticmethod
    def download(model: str, options: Any) -> bool:
        """Fetch all that it would as it loads, and return True. `omni-orchestrate download` calls it."""
        return False

    @classmethod
    def loads_alone(cls, options: Any) -> bool:
        """Returns True if it measures its whole GPU's memory as it loads. That card's stages then load in turn."""
        return False

    @classmethod
    def shortcuts(cls, options: Any) -> Sequence["Shortcut"]:
        return ()

    @classmethod
    def takes(cls, request: Request) -> bool:
        """Returns False to skip the stage for this request, which leaves its readers' inputs out of `Job.inputs`."""
        return True

    @classmethod
    def unneeded_input(cls, journal: Sequence[Any], output_starts: Mapping[str, int]) -> Mapping[str, int]:
        """Returns, by input port, the first units that a stage which `seeks` can do without. The driver calls it."""
        return {}

    def asks(self) -> Mapping[str, Any]:
        """Returns what this stage wants of each input port's source, such as a `HiddenAsk`."""
        return {}

    def voices(self) -> Sequence[str]:
        """Returns the names that it takes as a request's `voice`, its default first."""
        return ()

    def takes_sound(self) -> bool:
        """Returns False if it would refuse a sound in `messages`. It counts only where no input is connected."""
        return True

    def takes_reference(self) -> bool:
        """Returns True if it speaks in the voice of a request's `reference`."""
        return False

    def takes_tools(self) -> bool:
        """Returns False if it would refuse a request's `tools`. It counts only where it has an output of `ToolCall`."""
        return True

    def gauges(self) -> Gauges:
        """Returns its load. The worker asks about twice a second while the stage works."""
        return Gauges()

    def add(self, job: Job) -> None:
        """Takes a new job. Raise `RequestError` to refuse it."""

    def wants_input(self, job: Job) -> bool:
        """Returns False to hold back the job's input, and in time its source. It is for a stage with one input."""
        return True

    def has_work(self, job: Job) -> bool:
        """True if the job could run without more input. Its timeline then counts its wait as time in the queue.

        It is asked only while an input is open, after a piece of it or a step for the job.
        """
        return False

    def receive(self, job: Job, port: str, data: Any) -> None:
        """Takes the next piece on an input port."""

    def end(self, job: Job, port: str) -> None:
        """Nothing more will come on this input port."""

    def step(self) -> bool:
        """Do one short batch of work for jobs that are not paused. False means that there was none to do."""
        return False

    def remove(self, job: Job) -> None:
        """Forget the job: it finished, failed or was aborted. Called once for each, even if `add` raised."""

    def close(self) -> None:
        """Frees what the stage holds, when the pipeline shuts down."""


class Shortcut(NamedTuple):
    """`port` carries the start of what a `reader` stage makes from the port `through`, straight to the caller."""

    port: str
    through: str
    reader: type[Stage]
    # The options that this stage needs to do as the reader does, from the reader's and whether it may get a GPU.
    follow: Callable[[Any, bool], Mapping[str, Any]] | None = None
