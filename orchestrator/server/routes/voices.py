"""GET, POST and DELETE on /v1/audio/voices. A reply has the fields of OpenAI, vLLM-Omni and SGLang-Omni together."""

import asyncio
import threading
from typing import Any

from fastapi import APIRouter
from pydantic import Field
from starlette.requests import Request

from ...files.voices import NAME_CHARACTERS, StoredVoice, VoiceFolder
from ...stages import RequestError
from ...stages.inputs.references import TEXT_CHARACTERS
from ..api_errors import ApiError, explain
from ..bodies import form_schema, read_form, validated
from ..caller import request_id
from ..host import Host, HostParam
from ..model import VOICES, ServedModel
from ..schemas import Body
from ..service import Service

CLIP_MIB = 10

_adding = threading.Lock()  # so that two uploads cannot both find one name free

router = APIRouter()


class VoiceForm(Body):
    name: str = Field(max_length=NAME_CHARACTERS)
    ref_text: str | None = Field(None, max_length=TEXT_CHARACTERS, description="The clip's transcript.")
    speaker_description: str | None = None
    consent: str | None = Field(None, description="Kept with the voice, and not checked.")
    overwrite: bool = Field(True, strict=False, description="If false, a name that is taken gets status 409.")


@router.get(VOICES)
async def list_voices(host: HostParam, model: str | None = None) -> dict[str, Any]:
    """The voices of the graph that `model` names, or else of all."""
    models = [service.model for service in await _candidates(host, model)]
    folders = [served.graph.voice_folder for served in models if served.graph.voice_folder]
    stored = {voice.name: voice for folder in folders for voice in await asyncio.to_thread(folder.voices)}
    own = [name for served in models for name in (*served.voices, *served.graph.serve.voices)]
    names = dict.fromkeys([*own, *stored])
    uploaded = {"uploaded_voices": list(map(_described, stored.values()))} if folders else {}
    return {"voices": [{"id": name, "name": name} for name in names], **uploaded}  # Open WebUI reads both keys


@router.post(VOICES, openapi_extra=form_schema(VoiceForm, "audio_sample"))
async def create_voice(host: HostParam, http: Request, model: str | None = None) -> dict[str, Any]:
    """It stores the voice for the graph that `model` names, or else for the first that stores voices."""
    service = (await _storing(host, model))[0]
    await service.loaded()
    served, folder = service.model, _folder(service.model)
    upload, fields = await read_form(http, "audio_sample")
    form = validated(dict(fields), VoiceForm)
    if len(upload) > CLIP_MIB << 20:
        raise ApiError(f"`audio_sample` is larger than {CLIP_MIB} MiB", "audio_sample", status=413)
    if form.name.strip().casefold() in map(str.casefold, [*served.voices, *served.graph.serve.voices]):
        raise ApiError(f"the graph already has a voice called {form.name!r}. Choose another name.", "name")
    _replaces(folder, form)  # a refusal need not wait for the talker
    clip = upload[:]
    trial: dict[str, Any] = {"id": request_id(), "text": "Hello.", "reference": {"audio": clip, "text": form.ref_text}}
    trial |= served.read_aloud() if served.reading else {"outputs": [served.audio]}
    try:
        # So that the talker refuses now what it would refuse later, and has encoded the voice by its first use.
        async with service.run(trial) as events:
            await anext(events, None)
        voice, replaced = await asyncio.to_thread(_add, folder, form, clip)
    except RequestError as error:
        raise explain(error).renamed("reference.audio", "audio_sample") from None
    except OSError as error:
        raise ApiError(f"the voice could not be stored: {error.strerror}", status=507) from None
    return {"success": True, "replaced": replaced, "voice": _described(voice), **_described(voice)}


@router.delete(VOICES + "/{name:path}")
async def delete_voice(host: HostParam, name: str, model: str | None = None) -> dict[str, Any]:
    """It deletes the voice from the graph that `model` names, or else from the first that has it."""
    services = await _storing(host, model)
    if not any(_folder(service.model).remove(name) for service in services):
        raise ApiError(f"there is no stored voice {name[:NAME_CHARACTERS]!r}", "name", status=404)
    return {"success": True, "message": "deleted", "id": name, "object": "audio.voice", "deleted": True}


async def _candidates(host: Host, name: str | None) -> list[Service]:
    """Returns the graph of that name, or else all, with their voices known. Of several, some may have failed."""
    services = [named] if (named := host.named(name)) else host.services
    await asyncio.gather(*map(host.learn_voices, services), return_exceptions=len(services) > 1)
    return services


async def _storing(host: Host, name: str | None) -> list[Service]:
    """Returns the graphs that store voices. If none does, it returns the one that is to refuse."""
    services = await _candidates(host, name)
    cloning = [service for service in services if service.model.takes_reference and service.model.audio]
    return [service for service in cloning if service.model.graph.voice_folder] or (cloning or services)[:1]


def _add(folder: VoiceFolder, form: VoiceForm, clip: bytes) -> tuple[StoredVoice, bool]:
    """Returns the voice, and whether it replaced another."""
    with _adding:
        replaced = _replaces(folder, form)
        voice = folder.add(form.name, clip, form.ref_text, description=form.speaker_description, consent=form.consent)
    return voice, replaced


def _replaces(folder: VoiceFolder, form: VoiceForm) -> bool:
    """True if the name is taken. Raises if it is, and the form forbids overwriting."""
    if (taken := form.name in folder) and not form.overwrite:
        message = f"a voice called {form.name.strip()!r} is already stored, and `overwrite` is false"
        raise ApiError(message, "name", status=409, code="voice_exists")
    return taken


def _folder(model: ServedModel) -> VoiceFolder:
    if not (model.takes_reference and model.audio):
        raise ApiError(f"'{model.name}' cannot clone a voice. Use csm_tts, or qwen3_tts with a Base model.")
    if model.graph.voice_folder is None:
        raise ApiError("uploads are off, because the graph names no `voice_folder`", status=403, code="uploads_off")
    return model.graph.voice_folder


def _described(voice: StoredVoice) -> dict[str, Any]:
    return {
        "id": voice.name,
        "object": "audio.voice",
        "name": voice.name,
        "type": "audio_sample",
        "created_at": voice.created_at,
        "consent": voice.consent,
        "file_size": voice.size,
        "ref_text": voice.text,
        "speaker_description": voice.description,
    }
