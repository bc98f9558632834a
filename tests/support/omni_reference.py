"""Requests for the tiny Qwen3-Omni, and what transformers answers to each, alone and in float32."""

import base64
import io
import warnings
import wave
from functools import cache
from typing import NamedTuple

import numpy as np
import torch
import transformers
from PIL import Image

from support.tiny_omni import TEMPLATE
from support.videos import makers_patches, sound_track


def sound(seconds, pitch=300):
    time = np.arange(round(16000 * seconds)) / 16000
    with wave.open(file := io.BytesIO(), "wb") as writer:
        writer.setparams((1, 2, 16000, 0, "NONE", ""))
        writer.writeframes((9000 * np.sin(2 * np.pi * pitch * time * (1 + time))).astype("<i2").tobytes())
    return {"type": "input_audio", "input_audio": {"data": base64.b64encode(file.getvalue()).decode(), "format": "wav"}}


def picture(height, width, seed=0):
    pixels = np.random.RandomState(seed).randint(0, 256, (height, width, 3), np.uint8)
    Image.fromarray(pixels).save(file := io.BytesIO(), "PNG")
    url = "data:image/png;base64," + base64.b64encode(file.getvalue()).decode()
    return {"type": "image_url", "image_url": {"url": url}}


def turn(role, *parts):
    content = [{"type": "text", "text": part} if isinstance(part, str) else part for part in parts]
    return {"role": role, "content": content}


def ask(*turns, voice="ethan", max_tokens=8, **talker):
    thinker = {"temperature": 0, "max_tokens": max_tokens}
    params = {"thinker": thinker, "talker": {"temperature": 0, "max_frames": 10, **talker}}
    return {"messages": list(turns), "voice": voice, "params": params}


REQUESTS = {
    "text": ask(turn("user", "Why is the sky blue, 你好?"), voice="Chelsie"),
    "turns": ask(turn("system", "Be brief."), turn("user", "Hi."), turn("assistant", "Hello."), turn("user", "And?")),
    "penalty": ask(turn("user", "Amber."), repetition_penalty=2.0, max_frames=26),
    "one spoken token": ask(turn("user", "North."), max_tokens=2, max_frames=5),
    "sound": ask(turn("user", sound(1.3), "What is it?")),
    "sounds": ask(turn("user", sound(0.4031), "or", sound(9.2077, 500), sound(1.105, 200))),
    "picture": ask(turn("user", picture(64, 96), "What is it?")),
    "both": ask(turn("user", sound(1), picture(96, 64), "and"), voice="aiden"),
    "both, in turns": ask(
        turn("user", picture(64, 128, 1)),
        turn("assistant", "A cat."),
        turn("user", sound(0.5), picture(64, 64, 2), "So?"),
    ),
}


class Answer(NamedTuple):
    tokens: list[int]
    codes: list[list[int]]
    audio: np.ndarray


@cache
def model_of(checkpoint):
    model = transformers.Qwen3OmniMoeForConditionalGeneration.from_pretrained(checkpoint, dtype=torch.float32)
    model.talker.config.audio_config = model.thinker.config.audio_config  # its positions need it, and it is unset
    return model.requires_grad_(False)


def _inputs(checkpoint, messages, hears_videos):
    """The processor's work, from its parts: the whole of it needs torchvision."""
    sounds, pictures, videos, chat = [], [], [], []
    tracks = []  # of the sounds, the indices of those that are videos'
    for message in messages:
        chat.append({"role": message["role"], "content": []})
        for part in message["content"]:
            if part["type"] == "input_audio":
                with wave.open(io.BytesIO(base64.b64decode(part["input_audio"]["data"]))) as file:
                    sounds.append(np.frombuffer(file.readframes(file.getnframes()), "<i2") / np.float32(32768))
            elif part["type"] == "image_url":
                pictures.append(Image.open(io.BytesIO(base64.b64decode(part["image_url"]["url"].split(",")[1]))))
            elif part["type"] == "video_url":
                videos.append(
                    makers_patches(checkpoint, data := base64.b64decode(part["video_url"]["url"].split(",")[1]))
                )
                if hears_videos:
                    tracks.append(len(sounds))
                    sounds.append(sound_track(data))
            kind = {"input_audio": "audio", "image_url": "image", "video_url": "video"}.get(part["type"])
            chat[-1]["content"].append({"type": kind} if kind else part)
    tokenizer = transformers.AutoTokenizer.from_pretrained(checkpoint)
    text = tokenizer.apply_chat_template(chat, chat_template=TEMPLATE, tokenize=False, add_generation_prompt=True)
    inputs, lengths = {}, {}
    if sounds:
        features = transformers.WhisperFeatureExtractor.from_pretrained(checkpoint)(
            sounds, sampling_rate=16000, padding=True, truncation=False, return_attention_mask=True, return_tensors="pt"
        )
        inputs = {"input_features": features.input_features, "feature_attention_mask": features.attention_mask}
        frames = features.attention_mask.sum(1).tolist()
        lengths["<|audio_pad|>"] = [count // 100 * 13 + -(-(count % 100) // 8) for count in frames]
    if pictures:
        inputs |= transformers.Qwen2VLImageProcessorPil.from_pretrained(checkpoint)(pictures, return_tensors="pt").data
        lengths["<|image_pad|>"] = (inputs["image_grid_thw"].prod(1) // 4).tolist()
    mixes = []
    if videos:
        patches, grids, seconds = zip(*videos, strict=True)
        inputs |= {"pixel_values_videos": torch.cat(patches), "video_grid_thw": torch.tensor(grids)}
        inputs |= {"video_second_per_grid": torch.tensor(seconds), "use_audio_in_video": hears_videos}
        inputs["talker_use_audio_in_video"] = hears_videos  # or its talker takes the video's positions for a sound's
        heard = [lengths["<|audio_pad|>"].pop(at) for at in reversed(tracks)][::-1] or [0] * len(videos)
        for (pairs, rows, columns), pair_seconds, count in zip(grids, seconds, heard, strict=True):
            times = [(pair * pair_seconds * 13, 0, "<|video_pad|>") for pair in range(pairs)] * (rows * columns // 4)
            mix = "".join(mark for *_, mark in sorted(times + [(at, 1, "<|audio_pad|>") for at in range(count)]))
            mixes.append(f"<|audio_start|>{mix}<|audio_end|>" if count else mix)
    for mark, counts in lengths.items():
        first, *rest = text.split(mark)
        text = first + "".join(mark * count + piece for count, piece in zip(counts, rest, strict=True))
    first, *rest = text.split("<|video_pad|>")
    ids = torch.tensor([tokenizer.encode(first + "".join(map("".join, zip(mixes, rest, strict=True))))])
    return {"input_ids": ids, "attention_mask": torch.ones_like(ids), **inputs}


def generate(checkpoint, request, hears_videos=False, **settings):
    model, inputs, params = (
        model_of(checkpoint),
        _inputs(checkpoint, request["messages"], hears_videos),
        request["params"],
    )
    seen = []
    hook = model.code2wav.register_forward_pre_hook(lambda _, arguments: seen.append(arguments[0]))
    defaults = {
        "speaker": request["voice"],
        "thinker_do_sample": False,
        "thinker_max_new_tokens": params["thinker"]["max_tokens"],
        "thinker_eos_token_id": model.config.im_end_token_id,
        "talker_do_sample": False,
        "talker_max_new_tokens": params["talker"]["max_frames"] + 1,
        "talker_repetition_penalty": params["talker"].get("repetition_penalty", 1.05),
    }
    with hook, warnings.catch_warnings(action="ignore"):
        sequences, audio = model.generate(**inputs, **defaults | settings)
    (codes,) = seen
    return Answer(sequences[0, inputs["input_ids"].shape[1] :].tolist(), codes[0].T.tolist(), audio.flatten().numpy())


@cache
def answer(checkpoint, name):
    return generate(checkpoint, REQUESTS[name])


def whole_decode(checkpoint, frames):
    return model_of(checkpoint).code2wav(torch.tensor(frames).T[None]).flatten().numpy()
