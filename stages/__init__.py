"""What a stage of your own is written against. The names in `__all__` are public; the submodules are not."""

from .contract import Job, Settings, Setup, Stage
from .errors import RequestError, SetupError
from .functions import per_piece
from .payloads import Audio, Frames, Hidden, HiddenAsk, Probe, Tokens
from .request import Request

__all__ = [
    "Audio",
    "Frames",
    "Hidden",
    "HiddenAsk",
    "Job",
    "Probe",
    "Request",
    "RequestError",
    "Settings",
    "Setup",
    "SetupError",
    "Stage",
    "Tokens",
    "per_piece",
]
