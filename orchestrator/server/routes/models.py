"""GET /v1/models and /v1/audio/models: what each graph is, and what it takes."""

from typing import Any

from fastapi import APIRouter

from ...graph.capabilities import CHAT, SPEECH
from ..host import HostParam

router = APIRouter()


@router.get("/v1/models")
async def list_models(host: HostParam) -> dict[str, Any]:
    return {"object": "list", "data": [await get_model(host, service.model.name) for service in host.services]}


@router.get("/v1/models/{name:path}")
async def get_model(host: HostParam, name: str) -> dict[str, Any]:
    """A name that no graph has stands for the first."""
    model = (host.named(name) or host.services[0]).model
    chats = CHAT in model.routes and model.answers
    may_clone = model.takes_reference or bool(model.never_loaded(model.speakers))
    return {
        "id": model.name,
        "object": "model",
        "created": model.created,
        "owned_by": "omni-orchestrate",
        "routes": model.routes,
        "voices": model.voices,
        "takes_messages": model.takes_messages,
        "takes_sound": model.surely_takes_sound,
        "takes_calls": model.takes_calls,
        "takes_tools": model.surely_takes_tools,
        "takes_reference": model.takes_reference,
        "stores_voices": may_clone and model.graph.voice_folder is not None,
        "speaks": bool(model.audio),
        "word_timestamps": bool(model.words),
        "extra_outputs": model.other_texts,
        # Open WebUI reads this. Without it, it offers its own tools in every chat, and every graph as a chat model.
        "info": {"meta": {"hidden": not chats, "capabilities": {"builtin_tools": model.surely_takes_tools}}},
    }


@router.get("/v1/audio/models")
async def list_speech_models(host: HostParam) -> dict[str, Any]:
    names = [service.model.name for service in host.services if SPEECH in service.model.routes]
    return {"models": [{"id": name, "name": name} for name in names]}  # Open WebUI reads both keys
