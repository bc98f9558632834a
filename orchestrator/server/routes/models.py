"""GET /v1/models and /v1/audio/models: what the graph is, and what it takes."""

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
        "takes_reference": capabilities.takes_reference,
        "stores_voices": capabilities.takes_reference and capabilities.graph.voice_folder is not None,
        "speaks": bool(capabilities.audio),
        "word_timestamps": bool(capabilities.words),
        "extra_outputs": capabilities.other_texts,
    }


def speech_models(capabilities: Capabilities) -> dict[str, Any]:
    name = capabilities.name  # Open WebUI reads both keys
    return {"models": [{"id": name, "name": name}] if SPEECH in capabilities.routes else []}
