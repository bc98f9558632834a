"""First audio: the talker decodes each stream's frame 0 itself, in the step that completes it."""

import numpy as np
import torch
from msgspec import structs
from torch import Tensor

from ..codec.silence import is_surely_kept
from ..codec.streaming import load_vocoder
from ..contract import Job
from ..layers.uploads import upload
from ..loading.checkpoint import Weights
from ..payloads import Array, Audio
from .stage import TalkerOptions

_GPU_BATCH = 8  # a CPU gains nothing from a batch


class FirstAudio:
    def __init__(self, weights: Weights, options: TalkerOptions) -> None:
        self._batch = min(options.max_batch, 1 if weights.device.type == "cpu" else _GPU_BATCH)
        as_codec = weights.in_dtype(options.first_audio_dtype or options.dtype)
        self._vocoder = load_vocoder(as_codec, structs.replace(options, max_batch=self._batch), 1)

    def launch(self, frames: Tensor, rows: list[int]) -> Tensor:
        """Returns the samples of those rows of a step's frames. They stay on the device."""
        chosen = frames[upload(np.array(rows), frames.device)]
        if not self._vocoder.latent_width:  # a row may have drawn the end code, which is in no codebook
            chosen = chosen.clamp(max=self._vocoder.codebook_size - 1)
        return torch.cat([self._vocoder.decode_first(part) for part in torch.split(chosen, self._batch)])

    def send(self, job: Job, samples: Array) -> None:
        if is_surely_kept(samples):  # or it is left to the codec
            job.emit("first_audio", Audio(samples, self._vocoder.sample_rate))
