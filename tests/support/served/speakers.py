"""Speaks through a voice-agent framework's OpenAI or Cartesia plugin, with nothing set but the base URL and a key.

Usage: speakers.py CLIENT BASE_URL TEXT FILE

It writes 24 kHz PCM to FILE, prints any timed words, and runs in its own environment.
"""

import asyncio
import sys
from functools import partial
from pathlib import Path


async def pipecat(url, text):
    from pipecat.frames.frames import ErrorFrame, TTSAudioRawFrame, TTSSpeakFrame
    from pipecat.services.openai.tts import OpenAITTSService
    from pipecat.tests.utils import run_test

    service = OpenAITTSService(base_url=url, api_key="none")
    down, up = await run_test(service, frames_to_send=[TTSSpeakFrame(text)], start_timeout=60)
    assert not [frame for frame in (*down, *up) if isinstance(frame, ErrorFrame)]
    return [(frame.sample_rate, frame.audio) for frame in down if isinstance(frame, TTSAudioRawFrame)]


async def livekit(url, text, **options):
    from livekit.plugins.openai import TTS

    async with TTS(base_url=url, api_key="none", **options) as service, service.synthesize(text) as stream:
        return [(audio.frame.sample_rate, bytes(audio.frame.data)) async for audio in stream]


async def pipecat_socket(url, text):
    from pipecat.frames import frames
    from pipecat.services.cartesia.tts import CartesiaTTSService
    from pipecat.tests.utils import run_test

    settings = CartesiaTTSService.Settings(voice="f786b574-daa5-4673-aa0c-cbe3e8534c02")
    service = CartesiaTTSService(url=f"ws{url[4:]}/tts/websocket", api_key="none", settings=settings)
    pieces = [frames.LLMTextFrame(f"{word} ") for word in text.split()]
    sent = [frames.LLMFullResponseStartFrame(), *pieces, frames.LLMFullResponseEndFrame()]
    down, up = await run_test(service, frames_to_send=sent, start_timeout=60)
    assert not [frame for frame in (*down, *up) if isinstance(frame, frames.ErrorFrame)]
    print(*(frame.text for frame in down if isinstance(frame, frames.TTSTextFrame)))
    return [(frame.sample_rate, frame.audio) for frame in down if isinstance(frame, frames.TTSAudioRawFrame)]


async def livekit_socket(url, text):
    import aiohttp
    from livekit.agents.types import USERDATA_TIMED_TRANSCRIPT
    from livekit.plugins.cartesia import TTS

    async with aiohttp.ClientSession() as http, TTS(base_url=url, api_key="none", http_session=http) as service:
        assert (await service.synthesize("Hello.").collect()).duration > 0.3  # by /tts/bytes
        async with service.stream() as stream:
            for word in text.split():
                stream.push_text(f"{word} ")
            stream.end_input()
            frames = [audio.frame async for audio in stream]
    print(*(word for frame in frames for word in frame.userdata.get(USERDATA_TIMED_TRANSCRIPT, ())))
    return [(frame.sample_rate, bytes(frame.data)) for frame in frames]


if __name__ == "__main__":
    name, url, text, file = sys.argv[1:]
    clients = {"pipecat": pipecat, "livekit": livekit, "livekit_pcm": partial(livekit, response_format="pcm")}
    clients |= {"pipecat_socket": pipecat_socket, "livekit_socket": livekit_socket}
    frames = asyncio.run(clients[name](url, text))
    assert {rate for rate, _ in frames} == {24000}
    Path(file).write_bytes(b"".join(data for _, data in frames))
