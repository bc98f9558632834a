"""Makes a stage of a function, a generator or a callable class, plain or async, from its signature."""

import inspect
from collections import deque
from collections.abc import AsyncGenerator, AsyncIterable, AsyncIterator, Callable, Generator, Iterable, Iterator
from copy import copy
from dataclasses import dataclass, field
from functools import partial
from types import UnionType
from typing import Any, ClassVar, TypeVar, Union, get_args, get_origin, get_type_hints
from weakref import WeakKeyDictionary, WeakSet

import msgspec
import numpy as np
from msgspec.structs import asdict

from .background import END, WAIT, Background, Pump
from .contract import Gauges, Job, Role, Settings, Setup, Stage
from .job_queue import JobQueue
from .payloads import Audio, Frames, Tokens, join
from .request import Request

F = TypeVar("F", bound=Callable[..., Any])

_PORT_NAMES: dict[Any, str] = {str: "text", Audio: "audio", Frames: "frames", Tokens: "tokens"}
_ASYNC_STREAMS = (AsyncIterator, AsyncIterable, AsyncGenerator)
_STREAMS = (Iterator, Iterable, Generator, *_ASYNC_STREAMS)
_FROM_SETUP = ("model", "device", "threads")  # keys that every stage has, which `__init__` may take by name
_PER_PIECE: WeakSet[Callable[..., Any]] = WeakSet()
_RESUMABLE: WeakSet[Callable[..., Any]] = WeakSet()
_ROLES: WeakKeyDictionary[Callable[..., Any], Role] = WeakKeyDictionary()


def per_piece(function: F) -> F:
    """Call the function for each piece of its one input as it arrives, and not once for the whole."""
    _PER_PIECE.add(function)
    return function


def resumable(function: F) -> F:
    """Promise that the same input gives the same output, so that its requests may start again after a crash."""
    _RESUMABLE.add(function)
    return function


def role(chosen: Role) -> Callable[[F], F]:
    """Say what the function does for a request, as a `Stage` does with its attribute `role`."""
    if not isinstance(chosen, Role):
        raise TypeError(f"@role takes one of {', '.join(map(str, Role))}, as in @role(Role.ANSWERS)")

    def mark(function: F) -> F:
        if inspect.isclass(function) and issubclass(function, Stage):
            function.role = chosen
        _ROLES[function] = chosen
        return function

    return mark


@dataclass
class _Call:
    pieces: dict[str, list[Any]]
    open_ports: set[str]
    running: Iterator[Any] | Pump | None = None
    called: bool = False


@dataclass
class _Signature:
    inputs: dict[str, Any] = field(default_factory=dict)
    optional: set[str] = field(default_factory=set)
    settings: list[Any] = field(default_factory=list)  # as `msgspec.defstruct` takes fields
    request_name: str | None = None


class FunctionStage(Stage):
    """Runs one job in each step, so that a piece is sent before the next job's is computed."""

    target: ClassVar[Any]
    signature: ClassVar[_Signature]
    piecewise: ClassVar[bool]
    is_async: ClassVar[bool]
    streams: ClassVar[bool]  # its return type promises pieces, so a list that it returns is not one piece
    from_setup: ClassVar[list[str]]

    def __init__(self, setup: Setup) -> None:
        target = type(self).target
        given = {"model": setup.model, "device": setup.device, "threads": setup.threads}
        known = {name: given[name] for name in self.from_setup if given[name] is not None}
        self.function: Any = target(**asdict(setup.options), **known) if inspect.isclass(target) else target
        self.calls: dict[Job, _Call] = {}
        self.queue = JobQueue()
        self._chosen: Job | None = None
        self._wake, self._background = setup.wake, Background() if self.is_async else None
        self._woken: deque[Job] = deque()  # whose async calls have a result

    def add(self, job: Job) -> None:
        self.calls[job] = _Call({port: [] for port in self.inputs}, set(job.inputs))
        self._offer(job)

    def wants_input(self, job: Job) -> bool:
        return not (self.piecewise and any(self.calls[job].pieces.values()))

    def has_work(self, job: Job) -> bool:
        return self.calls[job].running is not None or not self.wants_input(job)

    def receive(self, job: Job, port: str, data: Any) -> None:
        self.calls[job].pieces[port].append(data)
        self._offer(job)

    def end(self, job: Job, port: str) -> None:
        self.calls[job].open_ports.remove(port)
        self._offer(job)

    def remove(self, job: Job) -> None:
        self.queue.forget(job)
        if job is self._chosen:
            self._chosen = None
        call = self.calls.pop(job, None)
        if call and isinstance(call.running, Generator):
            call.running.close()
        elif call and isinstance(call.running, Pump):
            call.running.cancel()

    def close(self) -> None:
        if self._background:
            self._background.close()

    def gauges(self) -> Gauges:
        return Gauges(queued=max(0, self.queue.runnable() - (self._chosen is None)))

    def next_job(self) -> Job | None:
        """Returns the job that the next step will serve."""
        while self._woken:
            if (job := self._woken.popleft()) in self.calls:
                self._offer(job)
        self._chosen = self._chosen or self.queue.take()
        return self._chosen

    def step(self) -> bool:
        job, self._chosen = self.next_job(), None
        if job is None:
            return False
        try:
            self._advance(job, self.calls[job])
        except Exception as error:
            job.fail(error)
        self._offer(job)
        return True

    def _offer(self, job: Job) -> None:
        call = self.calls[job]
        if isinstance(call.running, Pump) and not call.running:  # it has nothing yet, and will wake us
            return
        if job is not self._chosen and (call.running is not None or not call.open_ports or not self.wants_input(job)):
            self.queue.offer(job)

    def _advance(self, job: Job, call: _Call) -> None:
        if call.running is None:
            if self.piecewise and any(call.pieces.values()):
                arguments = {port: pieces.pop(0) for port, pieces in call.pieces.items()}
            elif not self.piecewise and not call.called:
                arguments = {port: self._whole(port, call.pieces[port]) for port in job.inputs}
                arguments |= dict.fromkeys(self.inputs.keys() - job.inputs)
            else:
                job.finish()
                return
            if self.signature.request_name:
                arguments[self.signature.request_name] = job.request
            function, call.called = partial(self.function, **arguments, **asdict(job.params)), True
            if self._background:
                call.running = Pump(self._background, self._pieces(function), partial(self._on_result, job))
            elif self._is_stream(result := function()):
                call.running = iter(result)
            else:
                self._emit(job, result)
                return
        piece = call.running.take() if isinstance(call.running, Pump) else next(call.running, END)
        if piece is END:
            call.running = None
        elif piece is not WAIT:
            self._emit(job, piece)

    def _is_stream(self, result: Any) -> bool:
        return isinstance(result, Iterable if self.streams else Iterator)

    async def _pieces(self, function: Callable[[], Any]) -> AsyncGenerator[Any]:
        if inspect.isawaitable(result := function()):
            result = await result
        if isinstance(result, AsyncIterable):
            try:
                async for piece in result:
                    yield piece
            finally:
                if inspect.isasyncgen(result):
                    await result.aclose()
        else:
            for piece in result if self._is_stream(result) else [result]:
                yield piece

    def _on_result(self, job: Job) -> None:
        self._woken.append(job)
        self._wake()

    def _emit(self, job: Job, piece: Any) -> None:
        if piece is not None:
            job.emit(next(iter(self.outputs)), piece)

    def _whole(self, port: str, pieces: list[Any]) -> Any:
        if not pieces:
            empty = {str: "", Tokens: Tokens([], last=True), Frames: Frames(np.zeros((0, 0), np.int64))}
            return empty.get(self.inputs[port])
        whole = pieces[0] if len(pieces) == 1 else join(pieces)
        if len(pieces) > 1 and isinstance(whole, list):
            raise TypeError(f"'{port}' got {len(pieces)} pieces that cannot be joined. Mark the function @per_piece.")
        return whole


def _without_none(kind: Any) -> Any:
    """Returns T for `T | None`, and any other type as it is."""
    others = [member for member in get_args(kind) if member is not type(None)]
    return others[0] if get_origin(kind) in (Union, UnionType) and len(others) == 1 else kind


def _read(function: Callable[..., Any], *, method: bool, all_settings: bool = False) -> _Signature:
    hints, signature = get_type_hints(function, include_extras=True), _Signature()
    for name, parameter in list(inspect.signature(function).parameters.items())[method:]:
        kind = hints.get(name, Any)
        has_default = parameter.default is not parameter.empty
        if parameter.kind not in (parameter.POSITIONAL_OR_KEYWORD, parameter.KEYWORD_ONLY):
            raise TypeError(f"its parameter '{name}' must be one that can be passed by name")
        if kind is Request:
            signature.request_name = name
        elif all_settings or has_default or parameter.kind is parameter.KEYWORD_ONLY:
            default = msgspec.field(default_factory=partial(copy, parameter.default))
            signature.settings.append((name, kind, default) if has_default else (name, kind))
        elif get_origin(kind) in _STREAMS:
            raise TypeError(f"'{name}' cannot be an iterator. Mark the function @per_piece, or subclass Stage")
        else:
            signature.inputs[name] = _without_none(kind)
            if signature.inputs[name] is not kind:
                signature.optional.add(name)
    return signature


def as_stage(target: Any) -> type[Stage]:
    """Returns the `Stage` for what a graph's `uses` names. Raises TypeError, with the cause, if it cannot be one."""
    is_class = inspect.isclass(target)
    if is_class and issubclass(target, Stage):
        stage: type[Stage] = target
        return stage
    function = inspect.getattr_static(target, "__call__", None) if is_class else target
    if not inspect.isfunction(function):
        raise TypeError("it must be a function, a class with __call__, or a subclass of Stage")
    signature = _read(function, method=is_class)
    options = []
    if is_class and inspect.isfunction(target.__init__):
        options = _read(target.__init__, method=True, all_settings=True).settings
    from_setup = [option for option in options if option[0] in _FROM_SETUP]
    options = [option for option in options if option[0] not in _FROM_SETUP]
    piecewise = target in _PER_PIECE or function in _PER_PIECE
    if piecewise and len(signature.inputs) != 1:
        raise TypeError("@per_piece needs exactly one input")
    returns = _without_none(get_type_hints(function).get("return", Any))  # None stands for no piece
    is_async = inspect.iscoroutinefunction(function) or inspect.isasyncgenfunction(function)
    if (stream := get_origin(returns)) in _STREAMS:
        returns = _without_none((*get_args(returns), Any)[0])
    members = {
        "target": target,
        "signature": signature,
        "piecewise": piecewise,
        "is_async": is_async or stream in _ASYNC_STREAMS,
        "streams": stream in _STREAMS,
        "from_setup": [name for name, *_ in from_setup],
        "needs_model": any(name == "model" and not default for name, _, *default in from_setup),
        "resumable": target in _RESUMABLE or function in _RESUMABLE,
        "role": _ROLES.get(target) or _ROLES.get(function),
        "inputs": signature.inputs,
        "optional": frozenset(signature.optional),
        "outputs": {_PORT_NAMES.get(returns, "out"): returns},
        "Options": msgspec.defstruct("Options", options, bases=(Settings,), kw_only=True),
        "Params": msgspec.defstruct("Params", signature.settings, bases=(Settings,), kw_only=True),
    }
    return type(target.__name__, (FunctionStage,), members)
