"""Qwen3-TTS's first audio with a stored voice, beside a built-in one, on random weights in the 0.6B shape.

python benchmarks/cloning.py [--graph qwen3_tts_cpu]
"""

import argparse
import json
import sys
import tempfile
from pathlib import Path

sys.path.insert(0, str(Path(__file__).parents[1] / "tests"))

from csm import first_audio
from support.released import released_tts
from support.tiny_csm import clip

from omni_orchestrate import Pipeline, VoiceFolder

# The stand-in tokenizer takes a token for each letter, so these are as long as the transcripts of their clips.
VOICES = {"no transcript": (10, None), "3 s": (3, "Ten tokens"), "10 s": (10, "Thirty tokens, or just about.")}


def main(folder, graph):
    model = released_tts(folder / "model")
    for name, (seconds, text) in VOICES.items():
        VoiceFolder(folder / "voices").add(name, clip(seconds), text)
    settings = {"model": str(model), "device": "cpu", "voice_folder": str(folder / "voices")}
    settings |= {f"stages.{stage}.weights": "random" for stage in ("talker", "codec")} | {
        "stages.talker.cache_tokens": 2048
    }
    with Pipeline.from_yaml(graph, settings, progress=False) as pipeline:
        print(f"a built-in voice: {(own := first_audio(pipeline)):.2f} s", flush=True)
    config = model / "config.json"
    config.write_text(json.dumps(json.loads(config.read_text()) | {"tts_model_type": "base"}))
    with Pipeline.from_yaml(graph, settings, progress=False) as pipeline:
        for name in VOICES:
            print(f"a stored voice, {name}: {first_audio(pipeline, voice=name) / own:.2f} x", flush=True)


if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("--graph", choices=["qwen3_tts", "qwen3_tts_cpu"], default="qwen3_tts")
    with tempfile.TemporaryDirectory() as name:
        main(Path(name), parser.parse_args().graph)
