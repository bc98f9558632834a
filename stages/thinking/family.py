"""Where each family of language model keeps its parts, and the defaults that its checkpoint gives."""

from dataclasses import dataclass, replace
from typing import Any

from msgspec.structs import asdict

from ..engine.sampler import Sampling
from ..errors import SetupError
from ..models.checkpoint import Checkpoint
from ..models.decoder import Variant

OMNI = "qwen3_omni_moe"


@dataclass(frozen=True)
class Family:
    variant: Variant
    section: str = ""  # of config.json
    prefix: str = ""  # of the tensors' names


_FAMILIES = {
    "llama": Family(Variant(qk_norm=False)),
    "qwen2": Family(Variant(qk_norm=False, qkv_bias=True)),
    "qwen3": Family(Variant()),
    "qwen3_moe": Family(Variant()),
    OMNI: Family(Variant(), "thinker_config.text_config", "thinker"),
}


def family_of(checkpoint: Checkpoint) -> Family:
    if checkpoint.model_type not in _FAMILIES:
        raise SetupError(
            f"model '{checkpoint.model}' is of type '{checkpoint.model_type}'. "
            f"The native thinker runs: {', '.join(_FAMILIES)}."
        )
    return _FAMILIES[checkpoint.model_type]


def end_tokens(checkpoint: Checkpoint, of_tokenizer: int | None) -> frozenset[int]:
    if checkpoint.model_type == OMNI:
        return frozenset([checkpoint.config["im_end_token_id"]])
    ends = [checkpoint.generation.get("eos_token_id"), checkpoint.config.get("eos_token_id"), of_tokenizer]
    return frozenset(id for end in ends if end is not None for id in (end if isinstance(end, list) else [end]))


def sampling_for(checkpoint: Checkpoint, params: Any) -> Sampling:
    """A request's params over the generation config, which is greedy unless it says `do_sample`."""
    generation = checkpoint.generation
    defaults = Sampling(temperature=1).overridden(generation)
    return (defaults if generation.get("do_sample") else replace(defaults, temperature=0)).overridden(asdict(params))
