"""Qwen3-Omni's sounds and pictures, prepared so that vLLM's encoders see what the makers' own code would."""

from typing import Any

import numpy as np
import torch
from PIL import Image
from transformers import Qwen2VLImageProcessorPil, WhisperFeatureExtractor

from ..chat import MEDIA_ITEMS, Media
from ..errors import RequestError
from ..media import decode_audio, decode_image
from ..models.checkpoint import Checkpoint
from ..payloads import Array, Prompt
from ..thinking.prompts import Draft
from .engine import Engine

_SHORTEST_SOUND = 400  # samples: one window of the spectrogram

ARGUMENTS = {"limit_mm_per_prompt": {"audio": MEDIA_ITEMS, "image": MEDIA_ITEMS, "video": 0}, "enable_mm_embeds": True}


class OmniMedia:
    def __init__(self, checkpoint: Checkpoint) -> None:
        config = checkpoint.config["thinker_config"]
        self._placeholders = {config["audio_token_id"]: "audio", config["image_token_id"]: "image"}
        settings = checkpoint.json("preprocessor_config.json", required=True)
        self._spectrogram: Any = WhisperFeatureExtractor.from_dict(dict(settings))
        self._patches: Any = Qwen2VLImageProcessorPil.from_dict(dict(settings))

    def render(self, engine: Engine, draft: Draft, prompt: dict[str, Any]) -> tuple[dict[str, Any], Prompt]:
        """`prompt` holds the draft's ids, and then any tokens that an earlier attempt sampled."""
        if [self._placeholders[id] for id in draft.ids if id in self._placeholders] != [m.kind for m in draft.media]:
            raise RequestError("the text in `messages` holds the model's own placeholder for a sound or a picture")
        data: dict[str, Any] = {}
        if sounds := [item for item in draft.media if item.kind == "audio"]:
            data["audio"] = self._features(sounds)
        if pictures := [self._resized(item) for item in draft.media if item.kind == "image"]:
            data["image"] = pictures
        rendered = engine.render(prompt | {"multi_modal_data": data})
        earlier = len(prompt["prompt_token_ids"]) - len(draft.ids)
        ids = rendered["prompt_token_ids"][: -earlier or None]
        positions = self._positions(len(ids), rendered["mm_placeholders"]["image"], pictures) if pictures else None
        return rendered, Prompt(ids, positions)

    def _features(self, sounds: list[Media]) -> dict[str, torch.Tensor]:
        """Given samples, vLLM would pad them first, which adds a frame to most sounds."""
        rate = self._spectrogram.sampling_rate
        clips = [decode_audio(item, rate) for item in sounds]
        for item, clip in zip(sounds, clips, strict=True):
            if len(clip) < _SHORTEST_SOUND:
                raise RequestError(f"`{item.field}` is shorter than {1000 * _SHORTEST_SOUND // rate} ms")
        batch = self._spectrogram(
            clips, sampling_rate=rate, padding=True, truncation=False, return_attention_mask=True, return_tensors="pt"
        )
        mask = batch["attention_mask"].bool()
        features = batch["input_features"].transpose(1, 2)[mask].T.contiguous()
        return {"input_audio_features": features, "audio_feature_lengths": mask.sum(1)}

    def _resized(self, picture: Media) -> Image.Image:
        """At its final size, so that its grid is known here, and no other library's resampling touches it."""
        image = decode_image(picture)
        try:
            _, rows, columns = self._patches([image])["image_grid_thw"][0].tolist()
        except ValueError as error:
            raise RequestError(f"`{picture.field}` cannot be used: {error}") from None
        patch = self._patches.patch_size
        return image.resize((columns * patch, rows * patch), self._patches.resample)

    def _positions(self, length: int, places: list[Any], pictures: list[Image.Image]) -> Array:
        """A picture's positions count its rows and columns, and the text goes on from the highest."""
        side = self._patches.patch_size * self._patches.merge_size
        positions = np.arange(length)[:, None].repeat(3, 1)
        for place, picture in zip(places, pictures, strict=True):
            grid = np.indices((1, picture.height // side, picture.width // side)).reshape(3, -1).T
            if len(grid) != place.length:
                raise RequestError(f"vLLM gives a picture {place.length} positions, not the {len(grid)} expected")
            end = place.offset + place.length
            positions[place.offset : end] = positions[place.offset, 0] + grid
            positions[end:] -= len(grid) - grid.max() - 1
        return positions
