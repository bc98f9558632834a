"""Stages of your own. Run them with: omni-orchestrate run examples/shout.yaml --text Hello."""

from collections.abc import Iterator

from omni_orchestrate.stages import Audio, Role, per_piece, role


def shout(text: str) -> str:
    """A function is called once, with its whole input."""
    return text.upper()


@role(Role.REWRITES)
def chant(text: str, times: int = 2) -> Iterator[str]:
    """A generator streams what it yields. A parameter with a default is a param, which a request may set."""
    for _ in range(times):
        yield f"{text} "


class Volume:
    """A class is built once, from its options in the graph."""

    def __init__(self, gain: float = 1.0) -> None:
        self.gain = gain

    @per_piece
    def __call__(self, audio: Audio) -> Audio:
        return Audio((audio.samples * self.gain).clip(-1, 1), audio.sample_rate)
