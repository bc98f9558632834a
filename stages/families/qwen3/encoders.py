"""Qwen3-Omni's audio and vision encoders, from transformers, and the place of their output in a prompt."""

import hashlib
from collections.abc import Callable
from dataclasses import dataclass, replace
from functools import partial
from typing import Any

import numpy as np
import torch
import torch.nn.functional as F
from cachetools import LRUCache
from torch import Tensor

from ...errors import RequestError
from ...inputs.messages import Media
from ...inputs.pictures import decode_image
from ...inputs.sounds import decode_audio
from ...inputs.videos import Video
from ...loading.checkpoint import Weights
from ...payloads import Array, Prompt
from ...thinker.prompts import PromptEmbeds, RawPrompt
from .video import Frames, interleaved, patches_of, sample_frames

_CACHE_BYTES = 256 << 20
_SHORTEST_SOUND = 400  # samples: one window of the spectrogram


_Encoded = tuple[Tensor, Tensor | None]  # the embeddings, and what is added after each of the first layers


@dataclass(frozen=True)
class _Item:
    """A sound, a picture or a video that is ready for its encoder."""

    offsets: Array  # [length, 3]: its positions, counted from its start
    digest: bytes
    encode: Callable[[], _Encoded]

    def __len__(self) -> int:
        return len(self.offsets)


class OmniEncoders:
    def __init__(self, weights: Weights) -> None:
        from transformers import Qwen2VLImageProcessorPil, WhisperFeatureExtractor, logging
        from transformers.models.qwen3_omni_moe import configuration_qwen3_omni_moe as configs
        from transformers.models.qwen3_omni_moe import modeling_qwen3_omni_moe as modeling

        logging.set_verbosity_error()  # type: ignore[no-untyped-call]
        config, self._weights = weights.checkpoint.config["thinker_config"], weights
        self._placeholders = {config[f"{kind}_token_id"]: kind for kind in ("audio", "image", "video")}
        self._config = config
        audio_config = configs.Qwen3OmniMoeAudioEncoderConfig(**config["audio_config"])
        vision_config = configs.Qwen3OmniMoeVisionEncoderConfig(**config["vision_config"])
        self._audio = (weights / "thinker.audio_tower").module(modeling.Qwen3OmniMoeAudioEncoder, audio_config)
        self._vision = (weights / "thinker.visual").module(modeling.Qwen3OmniMoeVisionEncoder, vision_config)
        self._window, self._merge = 2 * audio_config.n_window, vision_config.spatial_merge_size
        settings = {"feature_size": audio_config.num_mel_bins, "patch_size": vision_config.patch_size}
        settings |= weights.checkpoint.json("preprocessor_config.json", required=not weights.random)
        self._spectrogram: Any = WhisperFeatureExtractor.from_dict(dict(settings))
        self._patches: Any = Qwen2VLImageProcessorPil.from_dict(dict(settings))
        self._cache: LRUCache[bytes, PromptEmbeds] = LRUCache(_CACHE_BYTES, _bytes)
        self.encoded = 0  # items so far

    def expand(self, raw: RawPrompt, check_length: Callable[[int], object]) -> tuple[Prompt, list[PromptEmbeds]]:
        marks = [index for index, id in enumerate(raw.ids) if id in self._placeholders]
        if [self._placeholders[raw.ids[index]] for index in marks] != [item.kind for item in raw.media]:
            raise RequestError(
                "the chat template does not give each sound, picture and video in `messages` one placeholder"
            )
        videos = {media.field: Video(media) for media in raw.media if media.kind == "video"}
        audible = [
            media
            for media in raw.media
            if media.kind == "audio" or (media.kind == "video" and raw.hears_videos and videos[media.field].has_sound)
        ]
        heard, seen = self._sounds(audible, check_length), {}
        check_length(length := len(raw.ids) - len(marks) + sum(map(len, heard.values())))
        for media in raw.media:  # checked as it grows: one picture's patches can take hundreds of megabytes
            if media.kind == "video":
                seen[media.field] = self._video(media, videos[media.field], lambda more: check_length(length + more))
            elif media.kind == "image":
                seen[media.field] = self._picture(media)
            check_length(length := length + len(seen.get(media.field, ())))

        by_mark, layout = dict(zip(marks, raw.media, strict=True)), _Layout()
        for index, id in enumerate(raw.ids):
            if (given := by_mark.get(index)) is None:
                layout.add_text(id)
            elif given.field in seen and given.field in heard:
                self._add_with_sound(layout, seen[given.field], heard[given.field])
            else:
                item = seen.get(given.field) or heard[given.field]
                positions = layout.following + item.offsets
                layout.add([id] * len(item), positions, positions.max() + 1, self._encode(item))
        return Prompt(layout.ids, np.concatenate(layout.positions) if seen else None), layout.inserts

    def _add_with_sound(self, layout: "_Layout", video: _Item, sound: _Item) -> None:
        config = self._config
        layout.add_text(config["audio_start_token_id"])
        positions = [layout.following + item.offsets for item in (video, sound)]
        order, following = interleaved(*positions)
        seen, heard = self._encode(video), self._encode(sound)
        deep = None if seen.additions is None else F.pad(seen.additions, (0, 0, 0, len(sound)))[:, order]
        mixed = PromptEmbeds(0, torch.cat([seen.embeds, heard.embeds])[order], seen.digest + heard.digest, deep)
        ids = np.where(order < len(video), config["video_token_id"], config["audio_token_id"]).tolist()
        layout.add(ids, np.concatenate(positions)[order], following, mixed)
        layout.add_text(config["audio_end_token_id"])

    def _sounds(self, media: list[Media], check_length: Callable[[int], object]) -> dict[str, _Item]:
        """Pads one request's sounds together, as the reference code does, although that changes their last frames."""
        rate, hop, clips = self._spectrogram.sampling_rate, self._spectrogram.hop_length, []
        for item in media:
            clips.append(decode_audio(item, rate))
            if len(clips[-1]) < _SHORTEST_SOUND:
                raise RequestError(f"`{item.field}` is shorter than {1000 * _SHORTEST_SOUND // rate} ms")
            check_length(sum(self._sound_length(len(clip) // hop) for clip in clips))
        longest, spectrograms, items = max(map(len, clips), default=0), list[Tensor](), {}
        for item, clip in zip(media, clips, strict=True):
            # Two windows of silence do all that more would, so a short sound costs little beside a long one.
            padded = np.pad(clip, (0, min(longest - len(clip), 2 * _SHORTEST_SOUND)))
            batch = self._spectrogram([padded], sampling_rate=rate, padding=True, truncation=False, return_tensors="pt")
            spectrograms.append(values := batch["input_features"][0, :, : -(-len(clip) // hop)].contiguous())
            offsets = np.arange(self._sound_length(values.shape[1]), dtype=np.float32)[:, None].repeat(3, 1)
            digest = _digest(values, min(longest // hop, self._window))
            items[item.field] = _Item(offsets, digest, partial(self._encode_sound, values, spectrograms))
        return items

    def _sound_length(self, frames: int) -> int:
        windows, rest = divmod(frames, self._window)
        return windows * -(-self._window // 8) + -(-rest // 8)

    def _picture(self, media: Media) -> _Item:
        image = decode_image(media)
        try:
            batch = self._patches([image], return_tensors="pt")
        except ValueError as error:
            raise RequestError(f"`{media.field}` cannot be used: {error}") from None
        _, rows, columns = (size // self._merge for size in batch["image_grid_thw"][0].tolist())
        values = batch["pixel_values"].contiguous()
        offsets = np.indices((1, rows, columns), np.float32).reshape(3, -1).T
        return _Item(offsets, _digest(values, rows), partial(self._encode_picture, values, rows, columns))

    def _video(self, media: Media, video: Video, check_length: Callable[[int], object]) -> _Item:
        frames = sample_frames(media, video, self._patches.patch_size * self._merge, check_length)
        offsets = frames.offsets(self._config["position_id_per_seconds"])
        return _Item(offsets, frames.digest, partial(self._encode_video, frames))

    def _encode(self, item: _Item) -> PromptEmbeds:
        if item.digest in self._cache:
            return self._cache[item.digest]
        self.encoded += 1
        embeds, additions = item.encode()
        if _bytes(insert := PromptEmbeds(0, embeds, item.digest, additions)) <= _CACHE_BYTES:
            self._cache[item.digest] = insert
        return insert

    def _encode_sound(self, values: Tensor, neighbours: list[Tensor]) -> _Encoded:
        clips, longest = [values], max(neighbours, key=lambda other: other.shape[1])
        if values.shape[1] < min(longest.shape[1], self._window):  # it is padded to its neighbour's window
            clips.append(longest[:, : self._window])
        lengths = torch.tensor([clip.shape[1] for clip in clips], device=self._weights.device)
        output = self._audio(self._weights.place(torch.cat(clips, 1)), feature_lens=lengths)
        return output.last_hidden_state[: self._sound_length(values.shape[1])], None

    def _encode_picture(self, patches: Tensor, rows: int, columns: int) -> _Encoded:
        grid = torch.tensor([[1, rows * self._merge, columns * self._merge]], device=self._weights.device)
        output = self._vision(self._weights.place(patches), grid_thw=grid)
        return output.pooler_output, torch.stack(output.deepstack_features) if output.deepstack_features else None

    def _encode_video(self, frames: Frames) -> _Encoded:
        """Encodes one pair of frames at a time, to bound memory. The encoder attends only within a pair anyway."""
        processor, parts = self._patches, []
        mean, spread = (torch.tensor(values)[:, None, None] for values in (processor.image_mean, processor.image_std))
        for pair in torch.split(frames.pixels, 2):
            patches = patches_of((pair * processor.rescale_factor - mean) / spread, processor.patch_size, self._merge)
            parts.append(self._encode_picture(patches, *frames.grid[1:]))
        embeds, additions = zip(*parts, strict=True)
        return torch.cat(embeds), None if additions[0] is None else torch.cat(additions, 1)


class _Layout:
    """A prompt as it grows. Its positions are float32, as the makers' are."""

    def __init__(self) -> None:
        self.ids: list[int] = []
        self.positions: list[Array] = []
        self.inserts: list[PromptEmbeds] = []
        self.following = np.float32(0)

    def add_text(self, id: int) -> None:
        self.add([id], np.full((1, 3), self.following), self.following + np.float32(1))

    def add(self, ids: list[int], positions: Array, following: np.float32, insert: PromptEmbeds | None = None) -> None:
        self.inserts += [replace(insert, start=len(self.ids))] if insert else []
        self.ids += ids
        self.positions.append(positions)
        self.following = np.float32(following)


def _digest(values: Tensor, shape: int) -> bytes:
    return hashlib.sha256(f"{shape}/".encode() + values.numpy().tobytes()).digest()


def _bytes(insert: PromptEmbeds) -> int:
    return insert.embeds.nbytes + (0 if insert.additions is None else insert.additions.nbytes)
