"""The stage between the two thinkers of relay.yaml."""

from typing import Any

from omni_orchestrate.stages import Hidden, per_piece


@per_piece
def rescale(hidden: Hidden, size: float = 2.5) -> Any:
    """Hidden states are far larger than embeddings, so each position is brought to about an embedding's length."""
    states = hidden.states[:, -1]
    return size * states / states.norm(dim=1, keepdim=True)
