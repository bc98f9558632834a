"""A pipecat cascade for benchmarks/conversation.py, behind just enough of the Realtime protocol to be timed.

Usage: pipecat_cascade.py PORT WHISPER_FOLDER LLM_URL LLM VOICE_FOLDER INSTRUCTIONS MAX_TOKENS
"""

import asyncio
import base64
import json
import sys
from pathlib import Path

import numpy as np
from pipecat.audio.vad.silero import SileroVADAnalyzer
from pipecat.frames import frames
from pipecat.pipeline.pipeline import Pipeline
from pipecat.pipeline.worker import PipelineParams, PipelineWorker
from pipecat.processors.aggregators.llm_context import LLMContext
from pipecat.processors.aggregators.llm_response_universal import LLMContextAggregatorPair, LLMUserAggregatorParams
from pipecat.processors.frame_processor import FrameProcessor
from pipecat.services.openai.llm import OpenAILLMService
from pipecat.services.piper.tts import PiperTTSService
from pipecat.services.whisper.stt import WhisperSTTService
from pipecat.workers.runner import WorkerRunner
from soxr import ResampleStream
from websockets.asyncio.server import serve


class Sink(FrameProcessor):
    socket = None

    async def process_frame(self, frame, direction):
        await super().process_frame(frame, direction)
        if isinstance(frame, frames.TTSAudioRawFrame):
            await self.send("response.output_audio.delta", delta=base64.b64encode(frame.audio).decode())
        elif isinstance(frame, frames.UserStoppedSpeakingFrame):
            await self.send("input_audio_buffer.speech_stopped")
        elif isinstance(frame, frames.LLMFullResponseEndFrame):
            await self.send("response.done")
        await self.push_frame(frame, direction)

    async def send(self, type, **fields):
        if self.socket and self.socket.close_code is None:
            await self.socket.send(json.dumps({"type": type, **fields}))


async def main(port, whisper, llm_url, llm, voices, instructions, max_tokens):
    stt = WhisperSTTService(device="cpu", compute_type="int8", settings=WhisperSTTService.Settings(model=whisper))
    settings = OpenAILLMService.Settings(model=llm, temperature=0, max_tokens=int(max_tokens))
    thinker = OpenAILLMService(base_url=llm_url, api_key="none", settings=settings)
    tts = PiperTTSService(settings=PiperTTSService.Settings(voice="en_US-ljspeech-medium"), download_dir=Path(voices))
    context, sink = LLMContext(), Sink()
    pair = LLMContextAggregatorPair(context, user_params=LLMUserAggregatorParams(vad_analyzer=SileroVADAnalyzer()))
    params = PipelineParams(audio_in_sample_rate=16000, audio_out_sample_rate=24000)
    stages = [stt, pair.user(), thinker, tts, sink, pair.assistant()]
    worker = PipelineWorker(Pipeline(stages), params=params, enable_rtvi=False, idle_timeout_secs=None)

    async def call(socket):
        sink.socket, resampler = socket, ResampleStream(24000, 16000, 1, "int16", "QQ")
        context.set_messages([{"role": "system", "content": instructions}])
        await sink.send("session.created", session={})
        async for message in socket:
            if audio := json.loads(message).get("audio"):
                samples = resampler.resample_chunk(np.frombuffer(base64.b64decode(audio), "<i2"))
                await worker.queue_frame(frames.InputAudioRawFrame(samples.tobytes(), 16000, 1))

    runner = WorkerRunner()
    await runner.add_workers(worker)
    async with serve(call, "127.0.0.1", int(port)):
        await runner.run()


asyncio.run(main(*sys.argv[1:]))
