"""The codec's network of Qwen3-Omni and Qwen3-TTS."""

import math
from dataclasses import replace

import torch
import torch.nn.functional as F
from msgspec import Struct
from msgspec.structs import replace as changed
from torch import Tensor

from ...kit import (
    Checkpoint,
    Chunk,
    DecoderConfig,
    EmbeddingTable,
    Layer,
    StreamingVocoder,
    Variant,
    Weights,
    load_linear,
)
from ..mimi.parts import dequantiser, read_table
from .config import FRAME_SECONDS, OMNI, check_checkpoint

_SAMPLE_RATE = 24_000
_VARIANT = Variant(qk_norm=False, layer_scale=True)


class _Config(Struct):
    codebook_size: int
    num_quantizers: int
    decoder_dim: int
    sliding_window: int
    upsample_rates: list[int]
    upsampling_ratios: list[int]
    rms_norm_eps: float = 1e-5
    latent_dim: int = 0  # this and the next: Qwen3-TTS only
    codebook_dim: int = 0


class QwenVocoder(StreamingVocoder):
    frame_seconds = FRAME_SECONDS

    def build(self, weights: Weights) -> list[Layer]:
        self._is_omni = check_checkpoint(weights.checkpoint) == OMNI
        section = "code2wav_config" if self._is_omni else "decoder_config"
        weights = weights / "code2wav" if self._is_omni else speech_tokenizer(weights) / "decoder"
        config = weights.checkpoint.section(section, _Config)
        shape = changed(weights.checkpoint.section(section, DecoderConfig), rms_norm_eps=config.rms_norm_eps)
        self.codebooks, self.codebook_size = config.num_quantizers, config.codebook_size
        self.sample_rate = int(weights.checkpoint.config.get("output_sample_rate", _SAMPLE_RATE))
        # The back is loaded first, while there is room to rearrange its large tensors.
        back = self._back(weights, config, shape.hidden_size if self._is_omni else config.latent_dim)
        self.late, self.lead = self.lead, 0
        return self._front(weights, config, shape) + back

    def _front(self, weights: Weights, config: _Config, shape: DecoderConfig) -> list[Layer]:
        """Returns the layers from codes to one latent a frame."""
        size, books, inner = config.codebook_size, config.num_quantizers, weights / "pre_transformer"
        transform = self.transformer(inner, shape, _VARIANT, config.sliding_window)
        if self._is_omni:
            table = EmbeddingTable(weights, weights.stored("code_embedding.weight", books * size, shape.hidden_size))
            offsets = torch.arange(books, device=weights.device) * size
            return [lambda codes, _: table(codes + offsets).mean(2), transform]

        both, layout = [], ("embedding_sum", size, config.codebook_dim // 2)
        for own, count in ((weights / "quantizer.rvq_first", 1), (weights / "quantizer.rvq_rest", books - 1)):
            both.append((own, [read_table(own / f"vq.layers.{n}._codebook", *layout) for n in range(count)]))
        dequantise = dequantiser(weights, both, config.codebook_dim)
        narrow = load_linear(inner, config.latent_dim, {"input_proj": shape.hidden_size}, bias=True)
        widen = load_linear(inner, shape.hidden_size, {"output_proj": config.latent_dim}, bias=True)
        convolve = self.convolution(weights / "pre_conv.conv", config.codebook_dim, config.latent_dim, 3)
        return [dequantise, convolve, lambda x, chunk: widen(transform(narrow(x), chunk))]

    def _back(self, weights: Weights, config: _Config, width: int) -> list[Layer]:
        """Returns the layers from latents to samples."""
        layers = []
        for index, rate in enumerate(config.upsampling_ratios):
            block = weights / "upsample" / index
            layers += [self._up(block / 0, width, width, rate, 1), self._convnext(block / 1, width)]
        layers.append(self.convolution(weights / "decoder.0.conv", width, width := config.decoder_dim, 7))
        blocks: list[list[Layer]] = []
        for index, rate in enumerate(config.upsample_rates, 1):
            block = weights / f"decoder.{index}.block"
            blocks.append([self._up(block / 1, width, width := width // 2, rate, 2, snake=block / 0)])
            blocks[-1] += [self._residual(block / unit, width, dilation) for unit, dilation in enumerate((1, 3, 9), 2)]
        last, long = len(config.upsample_rates) + 1, [layer for block in blocks[1:] for layer in block]
        long.append(
            self.convolution(weights / f"decoder.{last + 1}.conv", width, 1, 7, snake=weights / "decoder" / last)
        )
        return layers + blocks[0] + self.in_tiles(long, math.prod(config.upsampling_ratios) * config.upsample_rates[0])

    def _up(
        self, weights: Weights, inputs: int, outputs: int, rate: int, taps: int, snake: Weights | None = None
    ) -> Layer:
        layer = self.transposed(weights / "conv", inputs, outputs, rate, taps, snake=snake)
        self.lead = (self.lead + self._is_omni * (taps - 1)) * rate  # Omni trims it on both sides
        return layer

    def _convnext(self, weights: Weights, width: int) -> Layer:
        history = self.history(6, width)
        kernel, bias = weights.get("dwconv.conv.weight", width, 1, 7), weights.get("dwconv.conv.bias", width)
        norm, gamma = (weights.get("norm.weight", width), weights.get("norm.bias", width)), weights.get("gamma", width)
        widen = load_linear(weights, width, {"pwconv1": 4 * width}, bias=True)
        narrow = load_linear(weights, 4 * width, {"pwconv2": width}, bias=True)

        def block(x: Tensor, chunk: Chunk) -> Tensor:
            mixed = F.conv1d(history(x, chunk).mT, kernel, bias, groups=width).mT
            return x.addcmul(narrow(F.gelu(widen(F.layer_norm(mixed, (width,), *norm, 1e-6)))), gamma)

        return block

    def _residual(self, weights: Weights, width: int, dilation: int) -> Layer:
        convolve = self.convolution(weights / "conv1.conv", width, width, 7, dilation, snake=weights / "act1")
        mix = self.convolution(weights / "conv2.conv", width, width, 1, snake=weights / "act2")
        return lambda x, chunk: mix(convolve(x, chunk), chunk, x)


def speech_tokenizer(weights: Weights) -> Weights:
    """Returns the weights of Qwen3-TTS's codec, which has a checkpoint of its own."""
    return replace(weights, checkpoint=Checkpoint(weights.checkpoint.model, "speech_tokenizer/"))
