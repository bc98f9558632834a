"""What the Piper talker sends to the Piper codec."""

from msgspec import Struct

from ...payloads import Array, Word


class Latents(Struct, frozen=True):
    """The latent frames of one clause, which decode with no knowledge of any other."""

    values: Array  # [channels, frames], float32
    voice: str  # another voice's codec would turn them into noise
    pause: float = 0  # seconds of silence that follow
    source: str | None = None  # where the codec finds the voice, unless it is the graph's `model`
    speaker: int = 0
    words: list[Word] = []  # those that begin in it, if they are asked for
