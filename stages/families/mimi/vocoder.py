"""Mimi's decoder, from its own checkpoint or from within CSM's."""

import math

import torch.nn.functional as F
from torch import Tensor

from ...kit import Chunk, Layer, StreamingVocoder, Weights
from .config import MimiConfig
from .parts import TRANSFORMER, dequantiser, quantisers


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
        dequantise = dequantiser(weights, quantisers(weights, config, self.codebooks), config.hidden_size)
        return [dequantise, *self.from_latents(weights, "decoder", config)]

    def from_latents(self, weights: Weights, seanet: str, config: MimiConfig) -> list[Layer]:
        """Returns the layers from one latent a frame to samples. `seanet` is the prefix of the convolutions."""
        self.sample_rate, self.frame_seconds = config.sampling_rate, config.frame_samples / config.sampling_rate
        own, width = weights / seanet / "layers", config.num_filters << len(config.upsampling_ratios)
        layers: list[Layer] = [self.convolution(own / "0.conv", config.hidden_size, width, config.kernel_size)]
        for stride in config.upsampling_ratios:
            index = len(layers)
            widen = self.transposed(own / f"{index + 1}.conv", width, width := width // 2, stride, 2)
            layers += [_elu, widen, self._residual(own / f"{index + 2}.block", config, width)]
        layers += [_elu, self.convolution(own / f"{len(layers) + 1}.conv", width, 1, config.last_kernel_size)]
        transform = self.transformer(
            weights / "decoder_transformer",
            config.transformer,
            TRANSFORMER,
            config.sliding_window,
            config.latent_stride,
        )
        whole = len(layers) - 8  # the last two upsamplings run in tiles, with their units and the last convolution
        columns = config.latent_stride * math.prod(config.upsampling_ratios[:-2])
        return [self._upsample(weights, config), transform, *layers[:whole], *self.in_tiles(layers[whole:], columns)]

    def _upsample(self, weights: Weights, config: MimiConfig) -> Layer:
        """Returns a depthwise transposed convolution."""
        stride, history = config.latent_stride, self.history(1, config.hidden_size)
        kernel = weights.get("upsample.conv.weight", config.hidden_size, 1, 2 * stride)[:, 0].T.contiguous()

        def upsample(x: Tensor, chunk: Chunk) -> Tensor:
            x = history(x, chunk)[:, :, None]
            return (x[:, 1:] * kernel[:stride]).addcmul_(x[:, :-1], kernel[stride:]).flatten(1, 2)

        return upsample

    def _residual(self, weights: Weights, config: MimiConfig, width: int) -> Layer:
        narrow = self.convolution(weights / "1.conv", width, width // config.compress, config.residual_kernel_size)
        widen = self.convolution(weights / "3.conv", width // config.compress, width, 1)
        return lambda x, chunk: widen(F.elu(narrow(F.elu(x), chunk), inplace=True), chunk, x)
