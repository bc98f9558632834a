"""A vocoder that decodes with state, so that any chunking equals the whole decode. A family gives only its layers."""

import contextlib
import logging
import math
from abc import ABC, abstractmethod
from collections.abc import Sequence
from dataclasses import dataclass, replace
from fractions import Fraction
from functools import cached_property
from typing import Any, NamedTuple

import numpy as np
import torch
from torch import Tensor

from ..engine.replay import Replay
from ..engine.transfers import Readback
from ..errors import RequestError
from ..loading.checkpoint import Weights
from ..options import CODEC_CHUNKS, ModelOptions
from ..payloads import Array
from ..registry import build_family, find_family, require_members
from .building import Chunk, Layer, LayerBuilder, Stopped, Tail

log = logging.getLogger(__name__)

_OF_CODES = ("codebooks", "codebook_size")


@dataclass
class VocoderState:
    """One stream's past: each convolution's input tail and each attention window, end to end."""

    memory: Tensor
    frames: int = 0
    unheard: int = 0  # samples to cut off what comes next, since they are from before the start
    flushed: int = 0  # of `frames`, those that were only padding
    spoiled: bool = False  # its last samples have a NaN
    redone: "VocoderState | None" = None  # in float32, after the last chunk that needed a second try

    def copy(self) -> "VocoderState":
        return replace(self, memory=self.memory.clone())


class _Reach(NamedTuple):
    """How many past frames make a vocoder exact, from a state of zeros."""

    layers: list[int]  # for each layer: it and all later ones
    after_tails: dict[int, Fraction]  # by a tail's place: all that comes after that tail


class StreamingVocoder(LayerBuilder, ABC):
    codebooks: int
    codebook_size: int
    latent_width = 0  # the values of a continuous frame, in place of those two
    sample_rate: int
    frame_seconds: float
    late = 0  # the samples to cut from a stream's start: see `lead`

    @abstractmethod
    def build(self, weights: Weights) -> list[Layer]:
        """Returns the layers from [batch, frames, width] to [batch, samples, 1], and sets the attributes above."""

    def __init__(self, weights: Weights, options: ModelOptions, longest_chunk: int) -> None:
        super().__init__(weights)
        self._layers, self._longest_chunk = self.build(weights), longest_chunk
        require_members(self, "sample_rate", "frame_seconds", *(() if self.latent_width else _OF_CODES))
        width = self.latent_width or self.codebooks
        dtype, filler = (np.float32, math.nan) if self.latent_width else (np.int64, -1)
        self.frame_samples = round(self.frame_seconds * self.sample_rate)
        self.look_ahead, self.late = -(-self.lag // self.frame_samples), self.late + self.lag
        self.flush: Array = np.full((self.look_ahead, width), filler, dtype)  # decode it after the last frame
        self._inside = self._reserve(self.look_ahead)
        codes = torch.from_numpy(np.zeros((longest_chunk, width), dtype))
        padding = [codes, torch.tensor(0), torch.zeros(self._size, dtype=weights.dtype)]
        self._replay = Replay(self._step, padding, weights.device, options)
        # A GPU plans and captures each length of chunk, so there any other length is split into these.
        self._lengths = [length for length in CODEC_CHUNKS[::-1] if length <= longest_chunk and weights.triton]
        self._replay.prepare(self._lengths)
        if weights.device.type != "meta":
            self._run([self.new_state()], codes[None, :1].numpy())

    def new_state(self) -> VocoderState:
        memory = torch.zeros(self._size, dtype=self._weights.dtype, device=self._weights.device)
        return VocoderState(memory, unheard=self.late)

    def checked(self, frames: Array) -> Array:
        """Returns a request's frames, as `decode` takes them. Raises `RequestError`."""
        width, (kinds, name) = self.flush.shape[1], ("f", "floats") if self.latent_width else ("iu", "integers")
        if frames.ndim != 2 or frames.shape[1] != width or frames.dtype.kind not in kinds:
            raise RequestError(f"frames must be {name} of shape (frames, {width}), not {frames.dtype} {frames.shape}")
        if self.latent_width and not np.isfinite(frames).all():
            raise RequestError("a frame holds NaN or infinity")
        frames = frames.astype(self.flush.dtype, copy=False)
        # For the one frame that usually comes, NumPy's `min` and `max` are slower than Python's.
        codes = [] if self.latent_width else frames.ravel().tolist()
        if codes and not 0 <= min(codes) <= max(codes) < self.codebook_size:
            raise RequestError(f"codes must be from 0 to {self.codebook_size - 1}")
        return frames

    @torch.inference_mode()
    def decode(self, states: list[VocoderState], codes: Array) -> list[Array]:
        """Decodes [streams, frames, width] more frames, and advances each state. Returns the samples, if any.

        A chunk that has a NaN in 16 bits is decoded again in float32. If one remains, its state is `spoiled`.
        """
        sounds = self._untrimmed(states, codes)
        must_trim = self.late or any(state.unheard for state in states)
        return list(map(self._trimmed, sounds, states, codes)) if must_trim else sounds

    def _untrimmed(self, states: list[VocoderState], codes: Array) -> list[Array]:
        samples, earlier = self._run(states, codes)
        if math.isnan(samples.sum()):
            for row in np.flatnonzero(np.isnan(samples).any(1)).tolist():
                if (again := self._second_try(states[row], earlier[row], codes[row])) is not None:
                    samples[row] = again
                states[row].spoiled = bool(np.isnan(samples[row]).any())
        return list(samples)

    @torch.inference_mode()
    def _run(self, states: list[VocoderState], codes: Array) -> tuple[Array, Tensor]:
        """Returns the samples, in which an overflow is NaN and not full scale, and the states' earlier memories."""
        memory = earlier = torch.stack([state.memory for state in states])
        before, parts, done = [state.frames for state in states], [], 0
        while left := codes.shape[1] - done:
            frames = next((length for length in self._lengths if length <= left), left)
            chunk = torch.from_numpy(codes[:, done : done + frames].copy())
            (audio,) = self._replay(frames, chunk, torch.tensor(before) + done, memory)
            memory, done = self._replay.inputs[2][: len(states)], done + frames
            parts.append(audio.view.clone())
        for state, after in zip(states, memory, strict=True):
            state.memory.copy_(after)
            state.frames += done
        (samples,) = Readback([torch.cat(parts, 1)]).wait()
        return samples.numpy(), earlier

    def _second_try(self, state: VocoderState, earlier: Tensor, codes: Array) -> Array | None:
        """Decodes a state's last chunk again in float32, from its `earlier` memory. None if that cannot be done."""
        if self._weights.dtype == torch.float32:
            return None
        start = state.frames - len(codes)
        if state.redone and state.redone.frames == start:  # its values may not fit 16 bits
            earlier = state.redone.memory
        try:
            state.redone = VocoderState(earlier.to(torch.float32, copy=True), start)
            samples: Array = self._in_float32._run([state.redone], codes[None])[0][0]
        except torch.OutOfMemoryError:
            return None
        state.memory.copy_(state.redone.memory)
        return samples

    @cached_property
    def _in_float32(self) -> "StreamingVocoder":
        """A float32 copy, loaded when first needed. It runs in plain torch, so nothing is compiled or captured."""
        log.warning("a chunk had a NaN in 16 bits, so it is decoded again. If that is common, set `dtype: float32`.")
        weights = replace(self._weights, dtype=torch.float32, triton=False)
        return type(self)(weights, ModelOptions(max_batch=1, kernels="torch"), self._longest_chunk)

    def seek(self, sample: int, context: int) -> tuple[VocoderState, int]:
        """Returns a state for a stream whose audio starts at `sample`, after `context` frames of a cloned voice.

        Leave out the stream's first `state.frames` frames, give the returned count to `prime`, and `decode` the rest.
        """
        frame, within = context + sample // self.frame_samples, sample % self.frame_samples
        state, count = self.new_state(), min(frame, self._reach.layers[0] + self.look_ahead)
        state.frames, state.unheard = frame - count, self.late + within
        return state, count

    @torch.inference_mode()
    def prime(self, state: VocoderState, codes: Array, left: int) -> None:
        """Moves a state on by [frames, width] frames with no audio. They are the first of `left` that it still needs.

        On a CPU a layer runs on only the frames that it needs, which are few for the costly last layers.
        """
        if self._weights.device.type != "cpu" or self._weights.triton:  # its captured graphs have all the layers
            self._untrimmed([state], codes[None])
        else:
            earlier = state.memory.clone()
            with contextlib.suppress(Stopped):
                self._prime_layers(state, codes, left - len(codes))
            state.frames += len(codes)
            if not state.memory.isfinite().all():
                self._second_try(state, earlier, codes)

    def _prime_layers(self, state: VocoderState, codes: Array, later: int) -> None:
        """Runs each layer on those of the frames that it needs, given that `later` more will follow."""
        x, chunk = self._begin(torch.from_numpy(codes[None]), torch.tensor([state.frames]), state.memory[None])
        stop_after = [place for place, needed in self._reach.after_tails.items() if later and needed <= later]
        chunk, frames = replace(chunk, stop_after=stop_after), len(codes)
        for layer, needed in zip(self._layers, self._reach.layers, strict=True):
            if needed <= later:
                return
            if (early := frames + later - needed) > 0:
                inside = None if chunk.inside is None else chunk.inside[:, early:]
                x = x[:, x.shape[1] // frames * early :]
                chunk, frames = replace(chunk, frames=chunk.frames + early, inside=inside), frames - early
            x = layer(x, chunk)

    @cached_property
    @torch.inference_mode()
    def _reach(self) -> _Reach:
        """Decodes one frame, to see which tails each layer keeps, and how many columns a frame has there."""
        codes, before, memory = (buffer.new_zeros(1, *buffer.shape[1:]) for buffer in self._replay.inputs)
        x, chunk = self._begin(codes[:, :1], before + 1, memory)
        traces: list[list[Tail]] = [[] for _ in self._layers]
        for layer, trace in zip(self._layers, traces, strict=True):
            x = layer(x, replace(chunk, trace=trace))
        reach, frames = _Reach([], {}), Fraction(0)
        for trace in reversed(traces):
            for place, keep, columns in reversed(trace):
                reach.after_tails[place] = frames
                frames = Fraction(math.ceil(frames * columns) + keep, columns)
            reach.layers.insert(0, math.ceil(frames))
        return reach

    def _trimmed(self, samples: Array, state: VocoderState, frames: Array) -> Array:
        """Returns the samples without those from before the stream's start, or after its end."""
        start, state.unheard = state.unheard, max(0, state.unheard - len(samples))
        state.flushed += int(np.count_nonzero(self._is_flush(frames)))
        return samples[start : len(samples) - max(0, state.flushed * self.frame_samples - self.lag)]

    def _is_flush(self, frames: Any) -> Any:
        first = frames[..., 0]
        return first != first if self.latent_width else first < 0

    def decode_first(self, codes: Tensor) -> Tensor:
        """Returns the samples of new streams' first frames, [streams, codebooks]. Both stay on the device."""
        before, memory = (buffer.new_zeros(len(codes), *buffer.shape[1:]) for buffer in self._replay.inputs[1:])
        (audio,) = self._replay(1, codes[:, None], before, memory)
        return audio.view[:, self.late :].clone()

    def _step(self, frames: int, codes: Tensor, before: Tensor, memory: Tensor) -> Sequence[Tensor]:
        x, chunk = self._begin(codes[:, :frames], before, memory)
        for layer in self._layers:
            x = layer(x, chunk)
        return [x[..., 0].float().nan_to_num(math.nan, math.nan, math.nan).clamp_(-1, 1)]

    def _begin(self, x: Tensor, before: Tensor, memory: Tensor) -> tuple[Tensor, Chunk]:
        """Returns the arguments of the first layer."""
        frames, chunk = x.shape[1], Chunk(memory, before)
        if self.lag:
            is_flush, tail = self._is_flush(x), self._inside(x, chunk)
            inside = torch.cat([tail != 0, ~is_flush], 1)
            tail.copy_(inside[:, frames:])
            x, chunk = x.masked_fill(is_flush[..., None], 0), Chunk(memory, before, inside)
        if self.latent_width:
            x = x.to(memory.dtype, memory_format=torch.contiguous_format)
        return x, chunk


def load_vocoder(weights: Weights, options: ModelOptions, longest_chunk: int) -> StreamingVocoder:
    """Returns the vocoder of the checkpoint's family."""
    kind = find_family("codec", weights.checkpoint.model, weights.checkpoint.model_type)
    vocoder: StreamingVocoder = build_family(kind, weights, options, longest_chunk)
    return vocoder
