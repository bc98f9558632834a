"""Checks that a family keeps the promises of the stages that run it. It runs them in this process, with no Ray."""

import gc
import weakref
from collections.abc import Callable, Mapping, Sequence
from typing import Any, NamedTuple

import msgspec
import numpy as np

from ..codec.stage import Codec
from ..contract import Emitted, Failed, Job, Recorded, Setup, Stage
from ..payloads import Array, Frames, join, size, split
from ..request import Request
from ..talker.native import NativeTalker

_TOLERANCE = 1e-4  # of a sample
_FRAME_TOLERANCE = 1e-3  # of a continuous frame's value. A batch changes its rounding, and each frame feeds the next.
_FRAMES = 12  # of a request that sets no `max_frames`
_PORTS = frozenset(["frames", "audio"])

Inputs = Mapping[str, Sequence[Any]]


class ConformanceError(AssertionError):
    def __init__(self, failures: dict[str, str]) -> None:
        super().__init__("\n".join(f"{check}: {cause}" for check, cause in failures.items()))
        self.failures = failures  # by the name of the check


class _Case(NamedTuple):
    request: Request
    inputs: Inputs


def check_family(
    model: str, requests: Sequence[str | Mapping[str, Any]], *, inputs: Sequence[Inputs] | None = None, **options: Any
) -> None:
    """Raises `ConformanceError`, which names every check that failed. Give a few requests that differ.

    `options` are the talker's, such as `weights="random"`. For a talker that reads no text, `inputs` has each request's
    pieces by port.
    """
    given = [
        msgspec.convert({"text": request} if isinstance(request, str) else request, Request) for request in requests
    ]
    inputs = inputs or [{"text": [request.text]} for request in given]
    suite = _Suite(str(model), [_Case(*case) for case in zip(given, inputs, strict=True)], options)
    checks: dict[str, Callable[[], None]] = {
        "batched equals alone": suite.batched,
        "streamed equals whole": suite.streamed,
        "resumed equals undisturbed": suite.resumed,
        "eager equals deferred": suite.deferred,
        "aborts leak nothing": suite.aborted,
    }
    failures = {}
    for name, check in checks.items():
        try:
            check()
        except AssertionError as error:
            failures[name] = str(error)
    if failures:
        raise ConformanceError(failures)


class _Suite:
    def __init__(self, model: str, cases: list[_Case], options: dict[str, Any]) -> None:
        self._model, self._cases = model, cases
        self._options = {"max_batch": max(2, len(cases)), "cache_tokens": 4096} | options
        self._talker = self._build(NativeTalker, mtp="eager")
        self._codec = self._build(Codec)
        self._jobs = self._each_alone(self._talker)
        self._frames = [_output(job) for job in self._jobs]
        if min(map(size, self._frames)) < 2:
            raise ValueError("each request must make at least two frames, or the checks would show nothing")
        self._sounds = [_output(_run(self._codec, self._decode(frames, 64))[0]).samples for frames in self._frames]

    def batched(self) -> None:
        jobs = []
        for number in range(len(self._cases)):  # each joins a step later, so that prefill and decode share steps
            jobs.append(self._speak(self._talker, number))
            self._talker.step()
        self._same_frames(_run(self._talker, *jobs))
        self._same_sounds(_run(self._codec, *(self._decode(frames, 2) for frames in self._frames)))

    def streamed(self) -> None:
        for chunks in (1, [3, 1, 5]):
            self._same_sounds([_run(self._codec, self._decode(frames, chunks))[0] for frames in self._frames])
        self._same_frames(self._each_alone(self._talker, cut=True))

    def resumed(self) -> None:
        fresh = self._build(NativeTalker, mtp="eager", prefill_chunk=7)
        journals = [[action.entry for _, action in job.outbox if isinstance(action, Recorded)] for job in self._jobs]
        for share in (0.5, 1):
            cuts = [journal[: int(len(journal) * share)] for journal in journals]
            jobs = [_run(fresh, self._speak(fresh, number, journal=cut))[0] for number, cut in enumerate(cuts)]
            self._same_frames(jobs)
        heard = [sound[: len(sound) * 7 // 8] for sound in self._sounds]
        jobs = [self._decode(frames, 2, len(sound)) for frames, sound in zip(self._frames, heard, strict=True)]
        self._same_sounds(_run(self._codec, *jobs), heard)

    def deferred(self) -> None:
        self._same_frames(self._each_alone(self._build(NativeTalker, mtp="deferred")))

    def aborted(self) -> None:
        held = [
            self._abort(stage, number, number + 1)
            for stage in (self._talker, self._codec)
            for number in range(len(self._cases))
        ]
        self._talker.step()
        gc.collect()
        if any(job() for job in held):
            raise AssertionError("a job is still held after it was aborted")
        if self._talker.gauges().cache_use:
            raise AssertionError("blocks of the KV cache are still held")
        self._same_frames(self._each_alone(self._talker))

    def _each_alone(self, talker: Stage, *, cut: bool = False) -> list[Job]:
        return [_run(talker, self._speak(talker, number, cut=cut))[0] for number in range(len(self._cases))]

    def _abort(self, stage: Stage, number: int, steps: int) -> weakref.ref[Job]:
        job = self._decode(self._frames[number], 1) if stage is self._codec else self._speak(stage, number)
        for _ in range(steps):
            stage.step()
        job.done = True
        stage.remove(job)
        return weakref.ref(job)

    def _build(self, kind: type[Stage], **more: Any) -> Stage:
        options = {key: value for key, value in (self._options | more).items() if key in kind.Options.__struct_fields__}
        ports = frozenset(["frames"] if kind is Codec else self._cases[0].inputs)
        return kind(Setup(options=msgspec.convert(options, kind.Options), model=self._model, inputs=ports))

    def _speak(self, talker: Stage, number: int, *, cut: bool = False, journal: Sequence[Any] = ()) -> Job:
        request, inputs = self._cases[number]
        if cut:
            inputs = {port: [part for piece in pieces for part in _halves(piece)] for port, pieces in inputs.items()}
        return _start(
            talker, request, {"max_frames": _FRAMES} | request.params.get("talker", {}), inputs, number, journal
        )

    def _decode(self, frames: Frames, chunks: int | list[int], sample: int = 0) -> Job:
        params = {"chunk_frames": chunks, "keep_leading_silence": True}
        return _start(self._codec, Request(), params, {"frames": [frames]}, 0, (), sample)

    def _same_frames(self, jobs: Sequence[Job]) -> None:
        for number, (job, expected) in enumerate(zip(jobs, self._frames, strict=True)):
            given = _output(job)
            if given.codes.shape != expected.codes.shape:
                raise AssertionError(f"request {number} got {size(given)} frames, and not {size(expected)}")
            if not np.allclose(given.codes, expected.codes, rtol=0, atol=_FRAME_TOLERANCE):
                raise AssertionError(f"request {number} got other frames")
            if not np.array_equal(given.context, expected.context):
                raise AssertionError(f"request {number} got another context")

    def _same_sounds(self, jobs: Sequence[Job], heard: Sequence[Array] = ()) -> None:
        for number, (job, expected) in enumerate(zip(jobs, self._sounds, strict=True)):
            given = np.concatenate([*heard[number : number + 1], _output(job).samples])
            if given.shape != expected.shape:
                raise AssertionError(f"request {number} got {len(given)} samples, and not {len(expected)}")
            if (error := np.abs(given - expected).max()) > _TOLERANCE:
                raise AssertionError(f"the audio of request {number} is off by {error:.2g}")


def _halves(piece: Any) -> list[Any]:
    return list(split(piece, half)) if (half := size(piece) // 2) else [piece]


def _start(
    stage: Stage, request: Request, params: Any, inputs: Inputs, seed: int, journal: Sequence[Any], sample: int = 0
) -> Job:
    job = Job(
        request=request,
        params=msgspec.convert(params, stage.Params),
        seed=seed,
        wanted=_PORTS,
        inputs=frozenset(inputs),
        journal=journal,
        output_starts={"audio": sample},
    )
    stage.add(job)
    for port, pieces in inputs.items():
        for piece in pieces:
            if not job.done:
                stage.receive(job, port, piece)
        if not job.done:
            stage.end(job, port)
    return job


def _run(stage: Stage, *jobs: Job) -> Sequence[Job]:
    while stage.step():
        pass
    for job in jobs:
        stage.remove(job)
        if failure := next((action for _, action in job.outbox if isinstance(action, Failed)), None):
            raise AssertionError(failure.traceback or failure.message)
        if not job.done:
            raise AssertionError("a job waits for ever, although all of its input has come")
    return jobs


def _output(job: Job) -> Any:
    """Returns all of a talker's `Frames`, or of a codec's `Audio`."""
    return join([action.data for _, action in job.outbox if isinstance(action, Emitted) and action.port in _PORTS])
