"""Sampling: picks tokens for a batch, by temperature, top-k, top-p and repetition penalty.

It keeps no generator: a draw is a hash of (seed, position, token), whatever the batch.
"""

from collections.abc import Mapping, Sequence
from dataclasses import dataclass, fields, replace
from typing import Any, NamedTuple

import numpy as np
import torch
from torch import Tensor

from ..layers.uploads import upload
from ..payloads import Array
from .replay import bucket

GREEDY_BELOW = 1e-5
_MASK = (1 << 64) - 1
_GOLDEN, _MIX_1, _MIX_2 = 0x9E3779B97F4A7C15, 0xBF58476D1CE4E5B9, 0x94D049BB133111EB  # SplitMix64's


@dataclass(frozen=True)
class Sampling:
    temperature: float = 0
    top_k: int = 0  # 0 keeps all
    top_p: float = 1
    repetition_penalty: float = 1

    @property
    def greedy(self) -> bool:
        return self.temperature < GREEDY_BELOW

    def overridden(self, values: Mapping[str, Any], prefix: str = "") -> "Sampling":
        """Returns a copy with those of `values` that are set. They are a request's params or a generation config."""
        given = {field.name: values.get(prefix + field.name) for field in fields(self)}
        if not values.get(f"{prefix}do_sample", True):
            given["temperature"] = 0
        changed = replace(self, **{name: value for name, value in given.items() if value is not None})
        return replace(changed, top_k=max(int(changed.top_k), 0))  # a config that was written for vLLM has -1 for all


class SamplingPlan(NamedTuple):
    """The work that a batch needs. It follows from the settings, so the step reads nothing back."""

    random: bool
    candidates: int  # how many of the likeliest tokens must be sorted; 0 when no row cuts any off
    penalised: bool
    nucleus: bool = True  # whether any row has a top-p
    fused: bool = False


FUSED = SamplingPlan(True, 0, True, fused=True)  # Triton's kernel, which serves any settings


def plan(rows: Sequence[Sampling], vocabulary: int) -> SamplingPlan:
    random = [row for row in rows if not row.greedy]
    candidates = 0
    if any(row.top_k or row.top_p < 1 for row in random):
        candidates = min(vocabulary, bucket(max(row.top_k or vocabulary for row in random)))
    penalised, nucleus = any(row.repetition_penalty != 1 for row in rows), any(row.top_p < 1 for row in random)
    return SamplingPlan(bool(random), candidates, penalised, nucleus)


def settings(rows: Sequence[Sampling]) -> Tensor:
    """Returns [rows, 4], as `penalise` and `pick` take them."""
    return torch.tensor(
        [(row.temperature, min(row.top_k or 2**30, 2**30), row.top_p, row.repetition_penalty) for row in rows],
        dtype=torch.float32,
    )


def noise_keys(seeds: Array, positions: Array) -> Array:
    """Returns the input from which each position's draws follow. All three arrays are of int64."""
    keys: Array = _mix(seeds.view(np.uint64), positions.view(np.uint64)).view(np.int64)
    return keys


def _mix(seed: Any, position: Any) -> Any:
    z = (seed + (position + 1) * _GOLDEN) & _MASK
    z = ((z ^ z >> 30) * _MIX_1) & _MASK
    z = ((z ^ z >> 27) * _MIX_2) & _MASK
    return z ^ z >> 31


def _signed(value: int) -> int:
    return value - (1 << 64) if value >> 63 else value


def _uniform(keys: Tensor, ids: Tensor) -> Tensor:
    z = keys[:, None] + (ids + 1) * _signed(_GOLDEN)
    for shift, factor in ((30, _MIX_1), (27, _MIX_2)):
        z = (z ^ (z >> shift) & (_MASK >> shift)) * _signed(factor)
    return ((z >> 41) & ((1 << 23) - 1)).float().add_(0.5).div_(1 << 23)


def _gumbel(keys: Tensor, ids: Tensor) -> Tensor:
    return _uniform(keys, ids).log_().neg_().log_().neg_()


def normal(keys: Tensor, width: int) -> Tensor:
    """Returns [rows, width] of standard Gaussian noise, by the Box-Muller transform."""
    radii, turns = _uniform(keys, torch.arange(2 * width, device=keys.device)).chunk(2, 1)
    return (-2 * radii.log()).sqrt_() * (2 * torch.pi * turns).cos_()


def reset(seen: Tensor, slot: int, ids: Sequence[int]) -> None:
    seen[slot].zero_().index_fill_(0, upload(torch.tensor(ids, dtype=torch.int64), seen.device), True)


def mark(seen: Tensor, slots: Tensor, ids: Tensor) -> None:
    # Not `seen[slots, ids] = True`, which copies that value from the host, as a CUDA graph may not.
    seen.view(-1).index_fill_(0, slots * seen.shape[1] + ids, True)


def penalise(logits: Tensor, seen: Tensor, settings: Tensor) -> Tensor:
    penalty = settings[:, 3:]
    return torch.where(seen, torch.where(logits < 0, logits * penalty, logits / penalty), logits)


def pick(logits: Tensor, plan: SamplingPlan, settings: Tensor, keys: Tensor, draw: int = 0) -> Tensor:
    """Picks one id for each row of logits. `draw` tells apart several draws at one position.

    By the Gumbel-max trick, so that rounding changes a draw only at a near tie, as it does a greedy pick.
    """
    if plan.fused:
        from ..layers.gpu.sampling import draw_ids

        return draw_ids(logits, settings, keys, draw, GREEDY_BELOW)
    logits = logits.float()
    best = logits.argmax(-1)
    if not plan.random:
        return best
    temperature, top_k, top_p = settings[:, 0:1], settings[:, 1:2], settings[:, 2:3]
    vocabulary = logits.shape[1]
    ranks = torch.arange(plan.candidates or vocabulary, device=logits.device)
    scores, ids = logits.topk(plan.candidates) if plan.candidates else (logits, ranks[None])
    scores = scores / temperature.clamp(min=GREEDY_BELOW)
    if plan.candidates:
        scores = scores.masked_fill(ranks >= top_k, -torch.inf)
    if plan.candidates and plan.nucleus:
        shares = scores.softmax(-1)
        scores = scores.masked_fill((shares.cumsum(-1) - shares >= top_p) & (top_p < 1) & (ranks > 0), -torch.inf)
    choice = (scores + _gumbel(keys, ids + draw * vocabulary)).argmax(-1, keepdim=True)
    drawn = ids.gather(1, choice) if plan.candidates else choice
    return torch.where(temperature[:, 0] < GREEDY_BELOW, best, drawn[:, 0])
