"""Mimi's decoder, from its own checkpoint or from within CSM's."""

import torch
import torch.nn.functional as F
from torch import Tensor

from ...kit import Chunk, DecoderConfig, EmbeddingTable, Layer, StreamingVocoder, Weights, linear
from .config import MimiConfig
from .parts import MimiTransformer, codebooks


def locate(weights: Weights) -> tuple[Weights, MimiConfig]:
    if weights.checkpoint.model_type == "mimi":
        return weights, weights.checkpoint.section("", MimiConfig)
    return weights / "codec_model", weights.checkpoint.section("codec_config", MimiConfig)


def _elu(x: Tensor, _: Chunk) -> Tensor:
    return F.elu(x)


class MimiVocoder(StreamingVocoder):
    def build(self, weights: Weights) -> list[Layer]:
        self.codebooks = weights.checkpoint.config.get("num_codebooks", 0)  # CSM's
        weights, config = locate(weights)
        self.codebooks, self.codebook_size = self.codebooks or config.num_quantizers, config.codebook_size
        self.sample_rate, self.frame_seconds = config.sampling_rate, config.frame_samples / config.sampling_rate
        own, width = weights / "decoder.layers", config.num_filters << len(config.upsampling_ratios)
        layers: list[Layer] = [self.convolution(own / "0.conv", config.hidden_size, width, config.kernel_size)]
        for stride in config.upsampling_ratios:
            index = len(layers)
            widen = self.transposed(own / f"{index + 1}.conv", width, width := width // 2, stride, 2)
            layers += [_elu, widen, self._residual(own / f"{index + 2}.block", config, width)]
        layers += [_elu, self.convolution(own / f"{len(layers) + 1}.conv", width, 1, config.last_kernel_size)]
        front = [self._dequantise(weights, config), self._double(weights, config), self._transform(weights, config)]
        first, second = config.upsampling_ratios[:2]
        return front + layers[:7] + self.in_tiles(layers[7:], 2 * first * second)

    def _dequantise(self, weights: Weights, config: MimiConfig) -> Layer:
        groups, first = codebooks(weights, config, self.codebooks), config.num_semantic_quantizers
        table = EmbeddingTable(weights, torch.cat([tables.flatten(0, 1) for _, tables in groups]))
        projections = [
            own.stored("output_proj.weight", config.hidden_size, config.codebook_dim, 1) for own, _ in groups
        ]
        project = linear(weights, torch.cat(projections, 1)[..., 0])
        offsets = torch.arange(self.codebooks, device=weights.device) * self.codebook_size

        def dequantise(codes: Tensor, _: Chunk) -> Tensor:
            rows = table(codes + offsets)
            return project(torch.cat([rows[:, :, :first].sum(2), rows[:, :, first:].sum(2)], -1))

        return dequantise

    def _double(self, weights: Weights, config: MimiConfig) -> Layer:
        """A depthwise transposed convolution, from 12.5 to 25 columns a second."""
        kernel, history = (
            weights.get("upsample.conv.weight", config.hidden_size, 1, 4)[:, 0].T,
            self.history(1, config.hidden_size),
        )

        def double(x: Tensor, chunk: Chunk) -> Tensor:
            x = history(x, chunk)[:, :, None]
            return (x[:, 1:] * kernel[:2] + x[:, :-1] * kernel[2:]).flatten(1, 2)

        return double

    def _transform(self, weights: Weights, config: MimiConfig) -> Layer:
        shared = ("hidden_size", "num_hidden_layers", "num_attention_heads", "num_key_value_heads", "intermediate_size")
        shape = DecoderConfig(head_dim=config.head_width, **{name: getattr(config, name) for name in shared})
        transformer = MimiTransformer(weights / "decoder_transformer", config)
        begin = self.attention(shape, config.sliding_window, columns=2)
        return lambda x, chunk: transformer(x.flatten(0, 1), *begin(x, chunk)).view_as(x)

    def _residual(self, weights: Weights, config: MimiConfig, width: int) -> Layer:
        narrow = self.convolution(weights / "1.conv", width, width // config.compress, config.residual_kernel_size)
        widen = self.convolution(weights / "3.conv", width // config.compress, width, 1)
        return lambda x, chunk: widen(F.elu(narrow(F.elu(x), chunk), inplace=True), chunk, x)
