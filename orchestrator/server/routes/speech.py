"""POST /v1/audio/speech."""

import asyncio
import math
from typing import Any

import msgspec
from msgspec.structs import replace

from ...audio_encoding import MEDIA_TYPES, AudioEncoder
from ...results import Event
from ...stages import Word
from ...stages.errors import CANNOT_CLONE
from ..api_errors import ApiError
from ..caller import request_id
from ..capabilities import SPEECH, Capabilities, check_rate
from ..response import JSON, SSE, GraphResponse, Pieces, event
from ..schemas import SpeechBody, voice_name
from ..service import Service

# Clients want `usage`, but not every voice has tokens. This is the rate of Qwen's codecs.
_TOKENS_PER_SECOND = 12.5


def speak(service: Service, body: SpeechBody) -> GraphResponse:
    capabilities = service.capabilities
    capabilities.require(SPEECH)
    check_input(capabilities, body.input, "input")
    check_rate(body.response_format, body.rate, "sample_rate")
    id = request_id()
    request = {
        "id": id,
        "text": body.input,
        **_voice(capabilities, body),
        "language": body.language,
        "instructions": body.instructions or None,
        "seed": body.unsigned_seed,
        "outputs": [capabilities.audio, *capabilities.timed(body.word_timestamps)],
        "params": capabilities.params(body.params),
    }
    if body.stream_format == "sse":
        return GraphResponse(service, id, _events(service, request, body), SSE)
    if body.word_timestamps:
        return GraphResponse(service, id, _with_words(service, request, body), JSON)
    warnings: list[str] = []
    pieces, media_type = _audio(service, request, body, warnings), MEDIA_TYPES[body.response_format]
    return GraphResponse(service, id, pieces, media_type, whole=not body.stream, warnings=warnings)


def _voice(capabilities: Capabilities, body: SpeechBody) -> dict[str, Any]:
    clips = [{"audio": each.audio_path, "text": each.text, "speaker": each.speaker} for each in body.references]
    if body.ref_audio:
        clips.append({"audio": body.ref_audio, "text": None if body.x_vector_only_mode else body.ref_text})
    if not (clips and capabilities.takes_reference):
        if clips:
            raise ApiError(CANNOT_CLONE, "ref_audio")
        return {"voice": capabilities.voice(voice_name(body.voice), "voice")}
    # Clients must send some voice, so beside a clip an unknown one is only a label.
    return {"voice": capabilities.own_voice(voice_name(body.voice)), "reference": clips if len(clips) > 1 else clips[0]}


def check_input(capabilities: Capabilities, text: str, field: str) -> None:
    if len(text) > (limit := capabilities.graph.serve.speech_characters):
        raise ApiError(f"`{field}` is longer than {limit} characters, the graph's `serve.speech_characters`", field)
    if not text.strip():
        raise ApiError(f"`{field}` is blank", field)


async def _audio(service: Service, request: dict[str, Any], body: SpeechBody, warnings: list[str]) -> Pieces:
    encoder = AudioEncoder(body.response_format, body.rate, body.speed, whole=not body.stream)
    async with service.run(request, body.speed, played=body.stream) as run:
        async for piece in run:
            yield await _encode(encoder, piece)
    warnings += run.result.warnings
    yield await asyncio.to_thread(encoder.end)


async def _events(service: Service, request: dict[str, Any], body: SpeechBody) -> Pieces:
    def framed(audio: bytes) -> bytes:
        return audio and event({"type": "speech.audio.delta", "audio": audio})

    encoder = AudioEncoder(body.response_format, body.rate, body.speed, whole=not body.stream)
    async with service.run(request, body.speed, played=body.stream) as run:
        async for piece in run:
            if piece.sample_rate:
                yield framed(await _encode(encoder, piece))
            else:
                yield event({"type": "speech.words.delta", "words": at_speed(piece.data, body.speed)})
    yield framed(await asyncio.to_thread(encoder.end))
    read, made = len(body.input), math.ceil(encoder.samples / body.rate * _TOKENS_PER_SECOND)
    usage = {"input_tokens": read, "output_tokens": made, "total_tokens": read + made}
    warnings = {"warnings": run.result.warnings} if run.result.warnings else {}
    yield event({"type": "speech.audio.done", "usage": usage, **warnings})


async def _with_words(service: Service, request: dict[str, Any], body: SpeechBody) -> Pieces:
    encoder, words = AudioEncoder(body.response_format, body.rate, body.speed, whole=True), []
    async with service.run(request, body.speed, played=False) as run:
        async for piece in run:
            if piece.sample_rate:
                await _encode(encoder, piece)
            else:
                words += at_speed(piece.data, body.speed)
    audio = await asyncio.to_thread(encoder.end)
    duration = round(encoder.samples / body.rate, 4)
    yield msgspec.json.encode({"audio": audio, "duration": duration, "words": words, "warnings": run.result.warnings})


async def _encode(encoder: AudioEncoder, piece: Event) -> bytes:
    assert piece.sample_rate
    return await encoder.apush(piece.data, piece.sample_rate)


def at_speed(words: list[Word], speed: float) -> list[Word]:
    return [replace(word, start=round(word.start / speed, 3), end=round(word.end / speed, 3)) for word in words]
