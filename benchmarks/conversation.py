"""A spoken question's delay, from the end of its sound to the first audible sample of the answer, beside two rivals.

python benchmarks/conversation.py [--pipecat PYTHON] [--speech-to-speech PYTHON] [--only NAME ...]

Every side runs whisper-tiny, SmolLM2-360M-Instruct and the same Piper voice. docs/production/performance.md says how
to set up the rivals' environments.
"""

import argparse
import asyncio
import base64
import contextlib
import itertools
import json
import secrets
import shutil
import socket
import subprocess
import sys
import tempfile
import time
from pathlib import Path

import numpy as np
from huggingface_hub import hf_hub_download
from websockets.frames import Frame, Opcode
from websockets.sync.client import connect

sys.path.insert(0, str(Path(__file__).parents[1] / "tests"))

from support.calling import calling, message, of_type, sound_of, text_of
from support.questions import QUESTIONS, RATE, VOICES, pcm, silence, spoken
from support.serving import Server

RIVALS = Path(__file__).with_name("rivals")
WHISPER, LLM, MAX_TOKENS = "openai/whisper-tiny", "HuggingFaceTB/SmolLM2-360M-Instruct", 40
INSTRUCTIONS = "You are a helpful voice assistant. Answer in one or two short sentences."
ROOM, AUDIBLE = 0.001, 0.01  # levels: -60 and -40 dBFS
AUDIO = "response.output_audio.delta"


def in_a_room(*parts):
    """With new noise every time, so that no cache knows the sound."""
    sound = np.concatenate([silence(1), *parts])
    return sound + np.random.default_rng().normal(0, ROOM, len(sound))


@contextlib.asynccontextmanager
async def new_call(url, is_ours, history=(), **input):
    async with calling(url) as call:
        if is_ours:  # its own instructions, so that no earlier call has put the question into the prefix cache
            await call.update(
                instructions=f"Call {secrets.randbelow(10**4):04}. {INSTRUCTIONS}", audio={"input": input}
            )
            for role, text in history:
                await call.send("conversation.item.create", item=message(text, role))
            await asyncio.sleep(2.5 if history else 0)  # as the last answer would take to play
        else:
            await call.send("session.update", session={"type": "realtime", "instructions": INSTRUCTIONS})
        yield call
    await asyncio.sleep(0 if is_ours else 0.7)  # a rival takes one caller at a time, and is slow to let go


async def ask(url, is_ours, question, history=(), **input):
    """The delay, and the answer."""
    async with new_call(url, is_ours, history, **input) as call:
        end = await call.play(in_a_room(spoken(question)))
        async with call.quiet(ROOM):
            events = await call.until(AUDIO) + await call.until("response.done")
    first, loud = of_type(events, AUDIO)[0], np.flatnonzero(np.abs(sound_of(events)) > AUDIBLE)
    return first["at"] + loud[0] / RATE - end, text_of(events)


async def delays(name, url, is_ours, questions, history=(), **input):
    await ask(url, is_ours, "Good morning, how are you?", **input)
    seconds, answers = zip(*[await ask(url, is_ours, each, history, **input) for each in questions], strict=True)
    print(f"{name}: median {np.median(seconds):.3f} s, from {min(seconds):.3f} to {max(seconds):.3f}", flush=True)
    return seconds, answers


async def early_ends(name, url, is_ours, questions, **input):
    count = 0
    for question in questions:
        before, after = question.split(" / ")
        async with new_call(url, is_ours, **input) as call:
            end = await call.play(in_a_room(spoken(before + ","), silence(0.4), spoken(after)))
            count += any(event["at"] < end for event in of_type(call.events, "speech_stopped"))
            async with call.quiet(ROOM):
                while (await call.next("response.done"))["at"] < end + 0.2:
                    pass
    print(f"{name}: a pause of 400 ms ended {count} of {len(questions)} turns", flush=True)


async def interruptions(url, questions):
    seconds = []
    for question in questions:
        async with new_call(url, True) as call:
            await call.write("Describe the seasons in detail.", instructions="Answer at length.")
            await call.until(AUDIO)
            await call.play(in_a_room(spoken(question)[:RATE])[RATE * 9 // 10 :])
            response = (await call.next("response.done"))["response"]
            assert response["status"] == "cancelled"
            seconds.append(of_type(call.events, "response.done")[0]["sent"] - 0.1)
    print(f"an interruption ended the answer after {np.median(seconds):.3f} s of its sound, at most {max(seconds):.3f}")


def sit_silently(url, sessions):
    """Each sends 20 ms at a time. The frames are made beforehand, since this process shares the server's cores."""
    audio = [base64.b64encode(pcm(piece)).decode() for piece in np.split(silence(2, level=ROOM), 100)]
    events = [json.dumps({"type": "input_audio_buffer.append", "audio": each}).encode() for each in audio]
    frames = [Frame(Opcode.TEXT, event).serialize(mask=True) for event in events]
    callers = [
        connect(url.replace("http", "ws") + "/v1/realtime", proxy=None, ping_interval=None) for _ in range(sessions)
    ]
    due = time.monotonic()
    for frame in itertools.cycle(frames):
        for first in range(5):  # in five groups, so that their pieces do not all come together
            for caller in callers[first::5]:
                caller.socket.sendall(frame)
            time.sleep(max(0, (due := due + 0.004) - time.monotonic()))


async def ours(folder, questions, turn_model, in_full):
    settings = [f"stages.thinker.params.max_tokens={MAX_TOKENS}", f"conversation.turn_model={turn_model}"]
    settings += [] if in_full else ["stages.thinker.quantization=none", "stages.listener.pad_seconds=null"]
    with Server(folder, "voice_agent", *(f"--set={each}" for each in settings)) as server:
        url, some = server.url, questions[: len(questions) // 2]
        seconds, answers = await delays("voice_agent" if in_full else "voice_agent, exact", url, True, questions)
        if not in_full:
            return
        first = np.median(seconds[: len(some)])
        exchanges = list(zip(questions, answers, strict=True))[-9:]
        history = [
            each for asked, said in exchanges for each in [("user", asked.replace("/ ", "")), ("assistant", said)]
        ]
        print(f"  {np.median((await delays('turn 10', url, True, some, history))[0]) / first:.2f} x turn 1")
        with running(sys.executable, __file__, "--sit", url):
            await asyncio.sleep(5)
            crowded, _ = await delays("beside 50 silent sessions", url, True, some)
            assert server.process.poll() is None and server.metric("omni_sessions") >= 50
        print(f"  {np.median(crowded) / first:.2f} x alone")
        semantic = {"turn_detection": {"type": "semantic_vad"}}
        await delays("semantic_vad", url, True, questions, **semantic)
        await early_ends("server_vad", url, True, questions)
        await early_ends("semantic_vad", url, True, questions, **semantic)
        await interruptions(url, some)
        assert "silence alone" not in server.log, "Smart Turn was not loaded. Give --turn-model."


@contextlib.contextmanager
def running(*command, port=None):
    with tempfile.TemporaryFile() as log, subprocess.Popen(list(map(str, command)), stdout=log, stderr=log) as process:
        try:
            while port and socket.socket().connect_ex(("127.0.0.1", port)):
                assert process.poll() is None
                time.sleep(0.5)
            yield
        except BaseException:
            log.seek(0)
            print(log.read()[-4000:].decode(errors="replace"))
            raise
        finally:
            process.terminate()
            with contextlib.suppress(subprocess.TimeoutExpired):
                process.wait(10)
            process.kill()


def free_port():
    with socket.create_server(("127.0.0.1", 0)) as free:
        return free.getsockname()[1]


async def rival(name, port, questions):
    await delays(name, f"http://127.0.0.1:{port}", False, questions)
    await early_ends(name, f"http://127.0.0.1:{port}", False, questions)


async def pipecat(folder, questions, python):
    converter = [
        Path(python).with_name("ct2-transformers-converter"),
        "--model",
        WHISPER,
        "--copy_files",
        "tokenizer.json",
    ]
    subprocess.run([*converter, "--output_dir", folder / "whisper"], check=True, capture_output=True)
    for ending in (".onnx", ".onnx.json"):
        shutil.copy(hf_hub_download("rhasspy/piper-voices", VOICES["ljspeech"] + ending), folder)
    llm, port = free_port(), free_port()
    serving = [Path(sys.executable).with_name("transformers"), "serve", LLM, "--device=cpu", "--dtype=float32"]
    cascade = [port, folder / "whisper", f"http://127.0.0.1:{llm}/v1", LLM, folder, INSTRUCTIONS, MAX_TOKENS]
    with (
        running(*serving, "--host=127.0.0.1", f"--port={llm}", port=llm),
        running(python, RIVALS / "pipecat_cascade.py", *cascade, port=port),
    ):
        await rival("pipecat", port, questions)


async def speech_to_speech(folder, questions, python, turn_model):
    with Server(folder, "piper_tts") as voice:
        options = {
            "device": "cpu",
            "torch_num_threads": 2,
            "host": "127.0.0.1",
            "port": (port := free_port()),
            "stt": "whisper",
            "stt_model_name": WHISPER,
            "stt_torch_dtype": "float32",
            "language": "en",
            "llm_backend": "transformers",
            "model_name": LLM,
            "llm_torch_dtype": "float32",
            "llm_gen_max_new_tokens": MAX_TOKENS,
            "init_chat_prompt": INSTRUCTIONS,
            "stream_batch_sentences": 1,
            "tts": "openai",
            "openai_tts_base_url": f"{voice.url}/v1",
            "openai_tts_voice": "alloy",
            "smart_turn_model_path": turn_model,
            "speculative_reopen_ms": 500,
        }
        arguments = [each for name, value in options.items() for each in (f"--{name}", value)]
        with running(python, RIVALS / "speech_to_speech_offline.py", "serve", *arguments, port=port):
            await rival("speech-to-speech", port, questions)


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--pipecat", metavar="PYTHON")
    parser.add_argument("--speech-to-speech", metavar="PYTHON")
    parser.add_argument("--turn-model", metavar="FILE", help="smart-turn-v3.2-cpu.onnx")
    parser.add_argument("--questions", type=int, default=len(QUESTIONS))
    parser.add_argument("--only", nargs="+", choices=["ours", "exact", "pipecat", "speech-to-speech"])
    parser.add_argument("--sit", help=argparse.SUPPRESS)
    given = parser.parse_args()
    if given.sit:
        return sit_silently(given.sit, 50)
    questions = QUESTIONS[: given.questions]
    turn_model = given.turn_model or hf_hub_download("pipecat-ai/smart-turn-v3", "smart-turn-v3.2-cpu.onnx")
    sides = {"ours": (ours, turn_model, True), "exact": (ours, turn_model, False)}
    sides |= {"pipecat": (pipecat, given.pipecat)} if given.pipecat else {}
    sides |= (
        {"speech-to-speech": (speech_to_speech, given.speech_to_speech, turn_model)} if given.speech_to_speech else {}
    )
    for name in given.only or sides:
        side, *arguments = sides[name]
        with tempfile.TemporaryDirectory() as folder:
            asyncio.run(side(Path(folder), questions, *arguments))


if __name__ == "__main__":
    main()
