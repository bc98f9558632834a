"""Scores each 20 ms of sound for each letter, with a wav2vec2 model from transformers."""

import unicodedata
from typing import Any

import numpy as np
import torch
from transformers import Wav2Vec2ForCTC
from transformers.utils.logging import disable_progress_bar

from ..contract import Setup
from ..errors import SetupError
from ..loading.checkpoint import Checkpoint
from ..loading.devices import prepare_device
from ..loading.hub import library_source
from ..payloads import Array
from .alignment import FRAME

_REACH = 400  # samples that one frame's features see


class Wav2Vec2:
    def __init__(self, setup: Setup) -> None:
        assert setup.model
        checkpoint = Checkpoint(setup.model)
        self._letters: dict[str, int] = {letter.upper(): id for letter, id in checkpoint.json("vocab.json").items()}
        if "Wav2Vec2ForCTC" not in checkpoint.config.get("architectures", ()) or not {"A", "|"} <= set(self._letters):
            raise SetupError(
                f"model '{setup.model}' is not a Wav2Vec2ForCTC with English letters and '|' in its vocab.json, which "
                "the aligner needs. Give the stage its own `model`, such as facebook/wav2vec2-base-960h."
            )
        self.blank, self.space = int(checkpoint.config["pad_token_id"]), self._letters["|"]
        self._device = prepare_device(setup)
        name, revision = library_source(checkpoint.model)
        disable_progress_bar()  # type: ignore[no-untyped-call]
        settings: dict[str, Any] = {"mask_time_prob": 0, "use_kernels": False}  # or it may fetch code from the hub
        model: Any = Wav2Vec2ForCTC.from_pretrained(name, revision=revision or "main", **settings)
        self._model = model.eval().to(self._device)
        self.score(np.zeros(10 * FRAME, np.float32))

    def spell(self, said: str) -> list[int]:
        """Returns the ids of the text's letters, with a space between words. It may be empty."""
        words = unicodedata.normalize("NFKD", said).upper().replace("-", " ").replace("|", " ").split()
        spelled = ([self._letters[letter] for letter in word if letter in self._letters] for word in words)
        return [id for word in spelled if word for id in (self.space, *word)][1:]

    @torch.inference_mode()
    def score(self, samples: Array) -> Array:
        """Returns log-probabilities, [frames, letters], with one frame for each whole `FRAME` of samples."""
        samples = np.pad((samples - samples.mean()) / np.sqrt(samples.var() + 1e-7), (0, _REACH - FRAME))
        logits = self._model(torch.from_numpy(samples)[None].to(self._device)).logits[0]
        scores: Array = logits.float().log_softmax(-1).cpu().numpy()
        return scores
