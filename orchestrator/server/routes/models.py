"""GET /v1/models, /v1/audio/models and /v1/audio/voices: what the graph is, and what it takes."""

from typing import Any

from ..capabilities import REALTIME, SPEECH, Capabilities


def describe(capabilities: Capabilities, created: int) -> dict[str, Any]:
    return {
        "id": capabilities.name,
        "object": "model",
        "created": created,
        "owned_by": "omni-orchestrate",
        "routes": capabilities.routes,
        "voices": capabilities.voices,
        "takes_messages": capabilities.takes_messages,
        "takes_sound": capabilities.takes_sound,
        "takes_calls": REALTIME in capabilities.routes and capabilities.answers and capabilities.takes_sound,
        "takes_tools": capabilities.takes_tools,
        "speaks": bool(capabilities.audio),
        "word_timestamps": bool(capabilities.words),
        "extra_outputs": capabilities.other_texts,
    }


def speech_models(capabilities: Capabilities) -> dict[str, Any]:
    return {"models": _menu([capabilities.name] if SPEECH in capabilities.routes else [])}


def voices(capabilities: Capabilities) -> dict[str, Any]:
    return {"voices": _menu([*capabilities.voices, *capabilities.graph.serve.voices])}


def _menu(names: list[str]) -> list[dict[str, str]]:
    """Open WebUI reads both keys."""
    return [{"id": name, "name": name} for name in dict.fromkeys(names)]
