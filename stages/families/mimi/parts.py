"""What Mimi's encoder and decoder share. Qwen3-TTS's codec has the same kind of quantisers."""

import torch
from torch import Tensor

from ...kit import Chunk, EmbeddingTable, Layer, Variant, Weights, linear
from .config import MimiConfig

TRANSFORMER = Variant(qk_norm=False, layer_scale=True, layer_norm=True, gated=False, final_norm=False)

Quantiser = tuple[Weights, list[Tensor]]  # with a table of [size, width] for each of its codebooks


def read_table(book: Weights, sums: str, size: int, width: int) -> Tensor:
    """Returns a codebook's vectors. It stores the sum of each code's cluster, and their count."""
    return book.stored(sums, size, width).float() / book.stored("cluster_usage", size).float().clamp(min=1e-5)[:, None]


def quantisers(weights: Weights, config: MimiConfig, count: int) -> list[Quantiser]:
    """Returns Mimi's semantic and then its acoustic quantiser, with `count` codebooks in all."""
    counts = {"semantic": config.num_semantic_quantizers, "acoustic": count - config.num_semantic_quantizers}
    groups = [(weights / f"quantizer.{name}_residual_vector_quantizer", books) for name, books in counts.items()]
    layout = "embed_sum", config.codebook_size, config.codebook_dim
    return [(own, [read_table(own / f"layers.{n}.codebook", *layout) for n in range(books)]) for own, books in groups]


def dequantiser(weights: Weights, both: list[Quantiser], outputs: int) -> Layer:
    """Returns a layer from codes to latents. Each of the two quantisers sums its vectors, and projects the sum."""
    (_, first), (_, rest) = both
    (size, width), split = first[0].shape, len(first)
    table = EmbeddingTable(weights, torch.cat(first + rest))
    projections = [own.stored("output_proj.weight", outputs, width, 1) for own, _ in both]
    project = linear(weights, torch.cat(projections, 1)[..., 0])
    offsets = torch.arange(split + len(rest), device=weights.device) * size

    def dequantise(codes: Tensor, _: Chunk) -> Tensor:
        rows = table(codes + offsets)
        return project(torch.cat([rows[:, :, :split].sum(2), rows[:, :, split:].sum(2)], -1))

    return dequantise
