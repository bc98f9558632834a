"""A graph's `serve` key."""

from .stages import Settings


class ServeOptions(Settings, frozen=True):
    pass
