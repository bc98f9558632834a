"""What Qwen3-TTS Base takes from a clip: an x-vector by ECAPA-TDNN, and with a transcript the clip's own codes."""

from dataclasses import dataclass, replace

import torch
import torch.nn.functional as F
from msgspec import Struct
from torch import Tensor

from ...kit import Array, Reference, Tokenizer, Weights
from ..mimi.config import MimiConfig
from ..mimi.encoder import MimiEncoder
from .vocoder import speech_tokenizer

_WINDOW, _HOP = 1024, 256


class _Config(Struct):
    mel_dim: int = 128
    enc_dim: int = 1024
    enc_channels: tuple[int, ...] = (512, 512, 512, 512, 1536)
    enc_kernel_sizes: tuple[int, ...] = (5, 3, 3, 3, 1)
    enc_dilations: tuple[int, ...] = (1, 2, 3, 4, 1)
    enc_attention_channels: int = 128
    enc_res2net_scale: int = 8
    enc_se_channels: int = 128
    sample_rate: int = 24_000


@dataclass(frozen=True)
class ClonedVoice:
    key: bytes
    vector: Tensor
    transcript: list[int]
    codes: Array | None  # [frames, codebooks]. None without a transcript.


class VoiceEncoder:
    def __init__(self, weights: Weights, tokenizer: Tokenizer, codebooks: int) -> None:
        # Both are slow to import, and most talkers clone no voice.
        from transformers.audio_utils import mel_filter_bank
        from transformers.models.qwen2_5_omni.modeling_qwen2_5_omni import ECAPA_TimeDelayNet

        weights, self._tokenizer = replace(weights, dtype=torch.float32), tokenizer
        has_config = "speaker_encoder_config" in weights.checkpoint.config
        config = weights.checkpoint.section("speaker_encoder_config", _Config) if has_config else _Config()
        self._rate, self._speaker = config.sample_rate, (weights / "speaker_encoder").module(ECAPA_TimeDelayNet, config)
        filters = mel_filter_bank(_WINDOW // 2 + 1, config.mel_dim, 0, self._rate / 2, self._rate, "slaney", "slaney")
        self._filters, self._device = torch.from_numpy(filters.T).float(), weights.device
        codec = speech_tokenizer(weights)
        has_config = "encoder_config" in codec.checkpoint.config
        mimi = codec.checkpoint.section("encoder_config", MimiConfig) if has_config else MimiConfig()
        # The makers' code gives its Mimi no attention window.
        self._mimi = MimiEncoder(codec / "encoder", mimi, codebooks, windowed=False)

    def __call__(self, reference: Reference) -> ClonedVoice:
        samples = torch.from_numpy(reference.samples(self._rate))
        padded = F.pad(samples[None], [(_WINDOW - _HOP) // 2] * 2, "reflect")
        spectrum = torch.stft(
            padded, _WINDOW, _HOP, window=torch.hann_window(_WINDOW), center=False, return_complex=True
        )
        mel = (self._filters @ (torch.view_as_real(spectrum).square().sum(-1) + 1e-9).sqrt()).clamp(min=1e-5).log()
        vector = self._speaker(mel.mT.to(self._device)).flatten()
        if reference.text is None:
            return ClonedVoice(reference.digest, vector, [], None)
        return ClonedVoice(reference.digest, vector, self._tokenizer.encode(reference.text), self._mimi(samples))
