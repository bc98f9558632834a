"""What a stage of your own is written against. The names in `__all__` are public; the submodules are not."""

from .contract import Gauges, Job, Role, Settings, Setup, Stage
from .errors import ErrorCode, RequestError, SetupError
from .functions import per_piece, resumable, role
from .payloads import (
    Audio,
    Embedding,
    Frames,
    Hidden,
    HiddenAsk,
    Probe,
    Scores,
    Tokens,
    ToolCall,
    Transcripts,
    Verdict,
    Word,
    Words,
)
from .request import Request

__all__ = [
    "Audio",
    "Embedding",
    "ErrorCode",
    "Frames",
    "Gauges",
    "Hidden",
    "HiddenAsk",
    "Job",
    "Probe",
    "Request",
    "RequestError",
    "Role",
    "Scores",
    "Settings",
    "Setup",
    "SetupError",
    "Stage",
    "Tokens",
    "ToolCall",
    "Transcripts",
    "Verdict",
    "Word",
    "Words",
    "per_piece",
    "resumable",
    "role",
]
