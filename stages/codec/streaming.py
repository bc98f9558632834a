"""A vocoder that decodes with state, so that any chunking equals the whole decode. A family gives only its layers.

Signals are [batch, time, channels], the order that the packed kernels take.
"""

import math
from abc import ABC, abstractmethod
from collections.abc import Callable, Sequence
from dataclasses import dataclass, replace
from typing import Protocol

import torch
from torch import Tensor

from ..engine.replay import Replay
from ..engine.transfers import Readback
from ..layers.attention import attend
from ..layers.config import DecoderConfig
from ..layers.decoder import Attend, Decoder, Variant
from ..layers.kernels import convolution, linear
from ..layers.pointwise import pointwise_for
from ..loading.checkpoint import Weights
from ..loading.devices import cpu_has_bfloat16
from ..options import CODEC_CHUNKS, ModelOptions
from ..payloads import Array

# sin(πt)² in t², t⁴ and t⁶, for t within ±0.5. It errs by under 0.0009, less than bfloat16 does, in half the time.
_SQUARED_SINE = (9.801758, -30.766729, 30.291116)
_TILE_FRAMES = 2  # see `in_tiles`


@dataclass
class VocoderState:
    """One stream's past: each convolution's input tail and each attention window, end to end."""

    memory: Tensor
    frames: int = 0

    def copy(self) -> "VocoderState":
        return VocoderState(self.memory.clone(), self.frames)


@dataclass(frozen=True)
class Chunk:
    """What a layer knows of the streams that it is decoding."""

    memory: Tensor  # [batch, size], updated in place
    frames: Tensor  # [batch]: how many came before


Layer = Callable[[Tensor, Chunk], Tensor]


class Convolution(Protocol):
    """A layer that can add a residual to its output."""

    def __call__(self, x: Tensor, chunk: Chunk, residual: Tensor | None = None, /) -> Tensor: ...


class StreamingVocoder(ABC):
    codebooks: int
    codebook_size: int
    sample_rate: int
    frame_seconds: float
    # For a signal that starts late, as when transposed convolutions are trimmed on both sides. A first chunk is as long
    # as any other, with `lead` columns blanked before each convolution that is built next, and `late` samples cut off.
    lead = late = 0

    @abstractmethod
    def build(self, weights: Weights) -> list[Layer]:
        """From codes, [batch, frames, codebooks], to samples, [batch, samples, 1]. It sets the attributes above."""

    def __init__(self, weights: Weights, options: ModelOptions, longest_chunk: int) -> None:
        if weights.device.type == "cpu" and weights.dtype == torch.bfloat16 and cpu_has_bfloat16():
            weights = replace(weights, dtype=torch.float32, bfloat16_products=True)  # as fast, and less noisy
        self._weights, self._size = weights, 0
        self._layers = self.build(weights)
        codes = torch.zeros(longest_chunk, self.codebooks, dtype=torch.int64)
        padding = [codes, torch.tensor(0), torch.zeros(self._size, dtype=weights.dtype)]
        self._replay = Replay(self._step, padding, weights.device, options)
        # A GPU plans and captures each length of chunk, so there any other length is split into these.
        self._lengths = [each for each in CODEC_CHUNKS[::-1] if each <= longest_chunk and weights.triton]
        self._replay.prepare(self._lengths)
        if weights.device.type != "meta":
            self.decode([self.new_state()], codes[None, :1].numpy())

    def new_state(self) -> VocoderState:
        return VocoderState(torch.zeros(self._size, dtype=self._weights.dtype, device=self._weights.device))

    @torch.inference_mode()
    def decode(self, states: list[VocoderState], codes: Array) -> list[Array]:
        """The samples that [streams, frames, codebooks] more codes settle. It moves each state on.

        A sample that overflowed is NaN, and not full scale.
        """
        before, memory = [state.frames for state in states], torch.stack([state.memory for state in states])
        parts, done = [], 0
        while left := codes.shape[1] - done:
            frames = next((each for each in self._lengths if each <= left), left)
            chunk = torch.from_numpy(codes[:, done : done + frames].copy())
            (audio,) = self._replay(frames, chunk, torch.tensor(before) + done, memory)
            memory, done = self._replay.inputs[2][: len(states)], done + frames
            parts.append(audio.view.clone())
        for state, after in zip(states, memory, strict=True):
            state.memory.copy_(after)
            state.frames += done
        (samples,) = Readback([torch.cat(parts, 1)]).wait()
        return [row[0 if count else self.late :] for row, count in zip(samples.numpy(), before, strict=True)]

    def _step(self, frames: int, codes: Tensor, before: Tensor, memory: Tensor) -> Sequence[Tensor]:
        x, chunk = codes[:, :frames], Chunk(memory, before)
        for layer in self._layers:
            x = layer(x, chunk)
        return [x[..., 0].float().nan_to_num(math.nan, math.nan, math.nan).clamp_(-1, 1)]

    def history(self, keep: int, *shape: int) -> Layer:
        """A layer that puts the last `keep` columns of earlier chunks before its input. They are zero at first."""
        tail_of, lead = self._reserve(keep, *shape), self.lead

        def extend(x: Tensor, chunk: Chunk) -> Tensor:
            x = torch.cat([tail := tail_of(chunk), x], 1)
            if lead:
                _blank(x[:, keep:], lead, chunk)
            tail.copy_(x[:, -keep:])
            return x

        return extend

    def convolution(
        self, weights: Weights, inputs: int, outputs: int, taps: int, dilation: int = 1, *, snake: Weights | None = None
    ) -> Convolution:
        """A causal `Conv1d`, from its `weight` and `bias`. With `snake`, the Snake of those weights comes before it."""
        weight = weights.stored("weight", outputs, inputs, taps).transpose(1, 2)
        return self._taps(weights, weight, weights.stored("bias", outputs), dilation, snake)

    def transposed(
        self, weights: Weights, inputs: int, outputs: int, stride: int, taps: int, *, snake: Weights | None = None
    ) -> Layer:
        """A `ConvTranspose1d` with a kernel of `taps * stride`, trimmed on the right."""
        weight = weights.stored("weight", inputs, outputs, taps * stride).view(inputs, outputs, taps, stride)
        weight = torch.stack(weight.permute(3, 1, 2, 0).unbind(2)[::-1], 2).contiguous().flatten(0, 1)
        convolve = self._taps(weights, weight, weights.stored("bias", outputs).repeat(stride), 1, snake)
        return lambda x, chunk: convolve(x, chunk).reshape(len(x), -1, outputs)

    def attention(
        self, config: DecoderConfig, window: int, columns: int = 1
    ) -> Callable[[Tensor, Chunk], tuple[Tensor, Attend]]:
        """Causal attention over `window` columns, of which a frame has `columns`. For an input, it gives each column's
        position, and a function from (layer, queries, keys and values) to the mixed values, a row for each column."""
        position = (2 * config.num_key_value_heads, config.head_dim)
        histories = [self.history(window - 1, *position) for _ in range(config.num_hidden_layers)]

        def begin(x: Tensor, chunk: Chunk) -> tuple[Tensor, Attend]:
            shape = x.shape[:2]
            keys = chunk.frames[:, None] * columns + torch.arange(1 - window, shape[1], device=x.device)
            now = keys[:, window - 1 :]
            gaps = now[:, :, None] - keys[:, None]
            mask = ((gaps >= 0) & (gaps < window) & (keys[:, None] >= 0))[:, None]

            def windowed(layer: int, queries: Tensor, keys_values: Tensor) -> Tensor:
                history = histories[layer](torch.unflatten(keys_values, 0, shape), chunk)
                return attend(torch.unflatten(queries, 0, shape), history, mask)

            return now.flatten(), windowed

        return begin

    def transformer(self, weights: Weights, config: DecoderConfig, variant: Variant, window: int) -> Layer:
        """Llama's layers, with one column for each frame."""
        decoder, begin = Decoder(weights, config, variant), self.attention(config, window)

        def transform(x: Tensor, chunk: Chunk) -> Tensor:
            positions, windowed = begin(x, chunk)
            return decoder(x.flatten(0, 1), decoder.rotary(positions[:, None].expand(-1, 3)), windowed)[0].view_as(x)

        return transform

    def snake(self, weights: Weights, width: int) -> Layer:
        """x + sin(αx)² / β, from the logarithms `alpha` and `beta`."""  # noqa: RUF002
        snake = pointwise_for(weights).snake
        if weights.triton:  # its arithmetic is float32
            weights = replace(weights, dtype=torch.float32)
        frequency, depth = _snake_factors(weights, width)
        if not weights.bfloat16_products:
            return lambda x, _: snake(x, frequency, depth)
        turns, (first, second, third) = frequency / math.pi, (depth * term for term in _SQUARED_SINE)

        def bend(x: Tensor, _: Chunk) -> Tensor:
            phase = x * turns
            series = phase.round()
            square = phase.sub_(series).square_()
            torch.addcmul(second, square, third, out=series)
            torch.addcmul(first, square, series, out=series)
            return torch.addcmul(x, square, series, out=series)

        return bend

    def in_tiles(self, layers: list[Layer], columns: int) -> list[Layer]:
        """For the last layers, which have long signals and few weights. A frame has `columns` before them.

        On a CPU, a few frames of one stream then go through all of them while they are in its cache.
        """

        def run(x: Tensor, chunk: Chunk) -> Tensor:
            tiles = []
            for row in range(len(x)):
                for index, tile in enumerate(torch.split(x[row : row + 1], _TILE_FRAMES * columns, 1)):
                    here = Chunk(chunk.memory[row : row + 1], chunk.frames[row : row + 1] + index * _TILE_FRAMES)
                    for layer in layers:
                        tile = layer(tile, here)
                    tiles.append(tile)
            return torch.cat(tiles, 1).view(len(x), -1, 1)

        return [run] if self._weights.device.type == "cpu" else layers

    def _reserve(self, keep: int, *shape: int) -> Callable[[Chunk], Tensor]:
        """Makes room for `keep` columns in each stream's memory. The function gives them as [batch, keep, *shape]."""
        start = self._size
        self._size = end = start + keep * math.prod(shape)
        return lambda chunk: chunk.memory[:, start:end].view(-1, keep, *shape)

    def _taps(
        self, weights: Weights, weight: Tensor, bias: Tensor, dilation: int, snake: Weights | None
    ) -> Convolution:
        """`weight` is [outputs, taps, inputs], oldest tap first."""
        if weights.bits:
            return self._fused_taps(weight, bias, dilation, snake)
        _, taps, inputs = weight.shape
        before = [self.snake(snake, inputs)] if snake else []
        before += [self.history((taps - 1) * dilation, inputs)] if taps > 1 else []
        multiply = convolution(weights, weight, bias, dilation) if taps > 1 else linear(weights, weight[:, 0], bias)

        def convolve(x: Tensor, chunk: Chunk, residual: Tensor | None = None) -> Tensor:
            for layer in before:
                x = layer(x, chunk)
            return multiply(x) if residual is None else multiply(x).add_(residual)

        return convolve

    def _fused_taps(self, weight: Tensor, bias: Tensor, dilation: int, snake: Weights | None) -> Convolution:
        """On the CPU kernels. The tail is kept from before the Snake, which leaves its first zeros as they are."""
        from ..layers.cpu import linear as cpu

        (_, taps, inputs), lead = weight.shape, self.lead
        fused = cpu.Convolution(weight, bias, dilation, _snake_factors(snake, inputs) if snake else None)
        tail_of = self._reserve((taps - 1) * dilation, inputs)

        def convolve(x: Tensor, chunk: Chunk, residual: Tensor | None = None) -> Tensor:
            if lead and taps > 1 and not chunk.frames.all():
                _blank(x := x.clone(), lead, chunk)
            return fused(x, tail_of(chunk) if taps > 1 else None, residual)

        return convolve


def _snake_factors(weights: Weights, width: int) -> tuple[Tensor, Tensor]:
    """The frequency and the depth."""
    return weights.get("alpha", width).exp(), 1 / (weights.get("beta", width).exp() + 1e-9)


def _blank(x: Tensor, columns: int, chunk: Chunk) -> None:
    """Zeroes the first columns of the streams that begin with this chunk."""
    x[:, :columns].masked_fill_((chunk.frames == 0)[:, None, None], 0)
