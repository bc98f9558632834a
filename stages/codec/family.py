"""Finds the vocoder of a checkpoint's family."""

from ..loading.checkpoint import Weights
from ..options import ModelOptions
from ..registry import build_family, find_family
from .streaming import StreamingVocoder


def load_vocoder(weights: Weights, options: ModelOptions, longest_chunk: int) -> StreamingVocoder:
    kind = find_family("codec", weights.checkpoint.model, weights.checkpoint.model_type)
    vocoder: StreamingVocoder = build_family(kind, weights, options, longest_chunk)
    return vocoder
