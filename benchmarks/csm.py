"""CSM in its released shape on random weights, and Mimi on its released ones, each beside transformers in float32.

python benchmarks/csm.py
"""

import sys
import tempfile
import time
from pathlib import Path

import numpy as np
import torch
import transformers

sys.path.insert(0, str(Path(__file__).parents[1] / "tests"))

from support import harness
from support.speech import audio
from support.tiny_csm import clip

from omni_orchestrate import Pipeline, VoiceFolder
from omni_orchestrate.stages import Frames
from omni_orchestrate.stages.codec.stage import Codec

FRAMES, MIMI_FRAMES = 10, 250
TEXT = "The river ran."  # the stand-in tokenizer takes a token for each letter, so this is as long as a sentence


def timed(function):
    began = time.perf_counter()
    return function(), time.perf_counter() - began


def mimi():
    codes = np.random.default_rng(0).integers(0, 2048, (MIMI_FRAMES, 32))
    reference, stage = (
        transformers.MimiModel.from_pretrained("kyutai/mimi"),
        harness.build(Codec, "kyutai/mimi", ["frames"]),
    )

    def streamed(chunks):
        job = harness.start(stage, inputs=["frames"], chunk_frames=chunks)
        stage.receive(job, "frames", Frames(codes))
        stage.end(job, "frames")
        harness.run(stage, job)
        return audio(job)

    def whole():
        return reference.decode(torch.from_numpy(codes.T[None].copy())).audio_values.flatten().clamp(-1, 1).numpy()

    expected, theirs = min((timed(whole) for _ in range(3)), key=lambda pair: pair[1])
    for chunks in ([1, 2, 4, 8, 16, 25], 4, 1):
        sound, ours = min((timed(lambda chunks=chunks: streamed(chunks)) for _ in range(2)), key=lambda pair: pair[1])
        print(
            f"Mimi in chunks of {chunks}: {ours / MIMI_FRAMES * 1000:.1f} ms a frame, {ours / theirs:.2f} x the whole",
            end="",
        )
        print(f" decode of transformers, and within {np.abs(sound - expected).max():.0e} of it", flush=True)


def reference_seconds(config):
    with torch.device("meta"):
        model = transformers.CsmForConditionalGeneration(config)
    model.to_empty(device="cpu").tie_weights()
    noise = torch.randn(1 << 20) / 50
    for tensor in [*model.parameters(), *model.buffers()]:
        for part in tensor.data.view(-1).split(len(noise)):
            part.copy_(noise[: len(part)])
    model.codec_model = transformers.MimiModel(config.codec_config).eval()  # its buffers hold its strides
    model.lm_head.weight[2048:] = model.depth_decoder.codebooks_head.weight[..., 2048:] = 0  # ids that Mimi lacks
    settings = {"do_sample": False, "depth_decoder_do_sample": False, "output_audio": True}
    for streams, frames in [(1, 1), (1, FRAMES), (8, FRAMES)]:
        ids = torch.randint(256, (streams, len(TEXT) + 5))
        began = time.perf_counter()
        sounds = model.generate(ids, attention_mask=torch.ones_like(ids), max_new_tokens=frames, **settings)
        assert [len(sound) for sound in sounds] == [1920 * frames] * streams
        yield time.perf_counter() - began


def request(frames, text=TEXT, **fields):
    return {"text": text, "params": {"talker": {"temperature": 0, "max_frames": frames}}, **fields}


def first_audio(pipeline, **fields):
    """The median, once the voice has been used."""
    times = []
    for number in range(4):
        with pipeline.stream(request(1, TEXT.replace("r", "bcdf"[number]), **fields)) as stream:
            list(stream)
        times.append(stream.result.timings["first_audio"])
    return np.median(times[1:])


def csm(folder):
    (config := transformers.CsmConfig()).save_pretrained(folder)
    _, *theirs = reference_seconds(config)
    VoiceFolder(folder / "voices").add("ann", clip(10), "A transcript of about the right length.")
    settings = {"model": str(folder), "device": "cpu", "voice_folder": str(folder / "voices")}
    settings |= {f"stages.{stage}.weights": "random" for stage in ("talker", "codec")}
    with Pipeline.from_yaml("csm_tts", settings | {"stages.talker.cache_tokens": 2048}, progress=False) as pipeline:
        pipeline.generate(request(1))
        for streams, seconds in zip((1, 8), theirs, strict=True):
            results, ours = timed(lambda streams=streams: pipeline.generate_many([request(FRAMES)] * streams))
            assert [len(result.codes) for result in results] == [FRAMES] * streams
            print(
                f"CSM, {streams} at once: {ours / FRAMES / streams * 1000:.0f} ms a frame, {seconds / ours:.2f} x",
                flush=True,
            )
        own, stored = first_audio(pipeline), first_audio(pipeline, voice="ann")
        print(f"CSM's first audio: {own:.2f} s, and {stored / own:.2f} x that with a stored voice of 10 s")


if __name__ == "__main__":
    with tempfile.TemporaryDirectory() as name, torch.inference_mode():
        mimi()
        csm(Path(name))
