"""CSM's talker: a Llama reads turns of text and of frames, and a small one predicts each frame's other codes."""

import hashlib
from collections.abc import Sequence
from dataclasses import dataclass
from typing import Any, Literal

import numpy as np
import torch
from msgspec import Struct
from msgspec.structs import replace as changed
from torch import Tensor

from ... import Job, RequestError, Setup, SetupError
from ...kit import (
    Array,
    CodePredictor,
    DecoderConfig,
    EmbeddingTable,
    Prefill,
    Reference,
    Sampling,
    TalkerFamily,
    TalkerInput,
    Tokenizer,
    Variant,
    Weights,
    choose,
    linear,
    load_decoder,
    load_linear,
    read_references,
    upload,
)
from ..mimi.encoder import MimiEncoder
from ..mimi.vocoder import locate

_LLAMA = Variant(qk_norm=False)
_SPEAKERS = tuple(map(str, range(4)))
_SOUND = -1  # in place of a text token


class _Config(Struct):
    num_codebooks: int = 32
    text_vocab_size: int = 128_256
    bos_token_id: int = 128_000
    codebook_eos_token_id: int = 0


@dataclass
class CsmPrefill(Prefill):
    rows: Array  # [length, 1 + codebooks]: a text token, or else `_SOUND` and a frame
    shared_key: bytes = b""
    shared_length: int = 0

    def __len__(self) -> int:
        return len(self.rows)


class CsmInput(TalkerInput[CsmPrefill]):
    """Builds the prompt from the earlier turns and the whole text. CSM cannot begin until the text has ended."""

    def __init__(self, talker: "CsmTalker", job: Job) -> None:
        self._talker, self._speaker = talker, choose("voice", job.request.voice, _SPEAKERS)
        self._pieces: list[str] = []
        self._turns = [rows for reference in read_references(job.request) for rows in self._clip(reference)]
        self._length = 0

    def _clip(self, clip: Reference) -> list[Array]:
        if clip.text is None:
            raise RequestError("CSM needs each clip's transcript. Give the `reference` its `text`.")
        speaker = choose("speaker", clip.speaker or self._speaker, _SPEAKERS)
        return [self._talker.text_rows(speaker, clip.text), self._talker.sound_rows(clip)]

    @property
    def length(self) -> int:
        return self._length

    def receive(self, port: str, data: Any) -> None:
        self._pieces.append(data)

    def end(self, port: str) -> None:
        self.closed = True
        if text := "".join(self._pieces).strip():
            self._turns.append(self._talker.text_rows(self._speaker, text))
            self._length = len(self._turns[-1])

    def prefill(self) -> CsmPrefill | None:
        if not self._length:
            return None
        rows = np.concatenate(self._turns)
        shared = len(rows) - self._length
        return CsmPrefill(rows, hashlib.sha256(rows[:shared].tobytes()).digest(), shared)


class CsmTalker(TalkerFamily[CsmPrefill]):
    voices = _SPEAKERS
    takes_reference = ignores_instructions = True

    def __init__(self, weights: Weights, setup: Setup) -> None:
        if setup.inputs != {"text"}:
            raise SetupError(
                f"the talker of model '{setup.model}' needs `inputs: [request.text]`, or another stage's text"
            )
        checkpoint, (codec, mimi) = weights.checkpoint, locate(weights)
        self._config = config = checkpoint.section("", _Config)
        backbone, depth = (checkpoint.section(path, DecoderConfig) for path in ("", "depth_decoder_config"))
        books, stored, width = config.num_codebooks, backbone.vocab_size, backbone.hidden_size
        size = mimi.codebook_size  # the heads have a few more rows, for ids that Mimi cannot decode
        self._tokenizer, self._rate = Tokenizer(weights), mimi.sampling_rate
        self.frame_seconds = mimi.frame_samples / mimi.sampling_rate

        talker, predictor = weights.for_talker(setup.options)
        self._text = EmbeddingTable(weights, weights.stored("embed_text_tokens.weight", config.text_vocab_size, width))
        self.decoder = load_decoder(talker / "backbone_model", changed(backbone, vocab_size=size), _LLAMA)
        self._head = linear(talker, weights.stored("lm_head.weight", stored, width)[:size])
        tied = "backbone_model.embed_tokens.embed_audio_tokens.weight"
        table = weights.stored(
            tied if weights.has(tied) else "depth_decoder.model.embed_tokens.weight", books * stored, width
        )
        heads = weights.stored("depth_decoder.codebooks_head.weight", books - 1, depth.hidden_size, stored)
        predictor /= "depth_decoder.model"
        self.predictor = CodePredictor(
            predictor,
            changed(depth, vocab_size=size),
            _LLAMA,
            setup.options.max_batch,
            embeddings=[EmbeddingTable(weights, rows[:size]) for rows in torch.split(table, stored)],
            heads=[head.T[:size] for head in heads],
            narrow=load_linear(predictor, width, {"inputs_embeds_projector": depth.hidden_size}),
        )
        self._encoder = MimiEncoder(codec, mimi, books)

        generation, usual = checkpoint.generation, Sampling(temperature=0.9, top_k=50)
        self.sampling = usual.overridden(generation)
        self.predictor_sampling = usual.overridden(generation, "depth_decoder_")

    def text_rows(self, speaker: str, text: str) -> Array:
        start = self._config.bos_token_id
        ids = [start, *self._tokenizer.encode(f"[{speaker}]{text}"), self._tokenizer.end_token or start + 1]
        return np.pad(np.array(ids)[:, None], ((0, 0), (0, self._config.num_codebooks)))

    def sound_rows(self, clip: Reference) -> Array:
        codes = self.encoded(clip, lambda clip: self._encoder(torch.from_numpy(clip.samples(self._rate))))
        ended = np.pad(codes, ((0, 1), (0, 0)), constant_values=self._config.codebook_eos_token_id)
        return np.pad(ended, ((0, 0), (1, 0)), constant_values=_SOUND)

    def new_input(self, job: Job) -> CsmInput:
        return CsmInput(self, job)

    def example_prefill(self, length: int) -> CsmPrefill:
        return CsmPrefill(np.zeros((length, 1 + self._config.num_codebooks), np.int64))

    def embed_prefill(self, prefill: CsmPrefill, start: int, end: int) -> Tensor:
        rows = prefill.rows[start:end]
        x = self._text(torch.from_numpy(rows[:, 0].clip(0)))
        if len(sounds := np.flatnonzero(rows[:, 0] == _SOUND)):
            x[upload(sounds, x.device)] = self.predictor.embed(torch.from_numpy(rows[sounds, 1:]))
        return x

    def logits(self, hidden: Tensor) -> Tensor:
        return self._head(hidden)

    def ending(self, frame: Sequence[int]) -> Literal["before", "after"] | None:
        """Ends the speech as transformers does: the last codebook only decides whether the final frame is heard."""
        end = self._config.codebook_eos_token_id
        if any(code != end for code in frame[:-1]):
            return None
        return "before" if frame[-1] == end else "after"
