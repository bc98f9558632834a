"""The talker of Qwen3-Omni and Qwen3-TTS."""

import numpy as np
import torch
import torch.nn.functional as F
from torch import Tensor

from ... import Job, RequestError, Setup, SetupError
from ...kit import (
    CodePredictor,
    EmbeddingTable,
    Kernel,
    TalkerFamily,
    Tokenizer,
    Variant,
    Weights,
    load_decoder,
    load_linear,
    read_references,
    upload,
)
from .cloning import ClonedVoice, VoiceEncoder
from .config import FRAME_SECONDS, SpeechConfig
from .talker_input import CLIP, NONE, VECTOR, OmniInput, QwenInput, QwenPrefill, TtsInput, hidden_ask, voices_of

_SPECIAL_IDS = 1024  # at the top of the talker's vocabulary


class QwenTalker(TalkerFamily[QwenPrefill]):
    frame_seconds = FRAME_SECONDS

    def __init__(self, weights: Weights, setup: Setup) -> None:
        self._speech = speech = SpeechConfig(weights.checkpoint)
        if setup.inputs not in ([{"tokens"}, {"tokens", "hidden"}] if speech.is_omni else [{"text"}]):
            wiring = "[thinker.tokens, thinker.hidden]" if speech.is_omni else "[request.text], or another stage's text"
            raise SetupError(f"the talker of model '{setup.model}' needs `inputs: {wiring}`")
        self._tokenizer = None if speech.is_omni else Tokenizer(weights)
        self.ignores_instructions = weights.checkpoint.config.get("tts_model_size") == "0b6" or speech.kind == "base"

        talker, predictor = (part / "talker" for part in weights.for_talker(setup.options))
        width, size = speech.decoder.hidden_size, speech.decoder.vocab_size
        # The largest tensor comes first, while there is room for its pages in the file beside its copy.
        self._text_embedding = EmbeddingTable(weights, weights.stored(speech.text_table, *speech.text_shape))
        self._embedding = EmbeddingTable(weights, talker.stored("model.codec_embedding.weight", size, width))
        # The predictor comes before the decoder for the same reason: it reads all of its heads at once.
        self.predictor = _predictor(predictor / "code_predictor", speech, self._embedding, setup.options.max_batch)
        self.decoder = load_decoder(talker / "model", speech.decoder, Variant())
        self._project_text = _projection(talker / "text_projection", speech)
        self._project_hidden = _projection(talker / "hidden_projection", speech) if speech.is_omni else None
        self._head = load_linear(talker, width, {"codec_head": size})
        self._voice_encoder, self.takes_reference = None, speech.kind == "base"
        if self._tokenizer and self.takes_reference:
            self._voice_encoder = VoiceEncoder(weights, self._tokenizer, self.predictor.codebooks)

        self.sampling, self.predictor_sampling = speech.sampling, speech.predictor_sampling
        self.end_code, self.special_codes = speech.talker.codec_eos_token_id, range(size - _SPECIAL_IDS, size)
        self.fewest_frames, self.voices = speech.fewest_frames, voices_of(speech)
        self.asks = {"hidden": hidden_ask(speech)} if speech.is_omni else {}

    def new_input(self, job: Job) -> QwenInput:
        if self._tokenizer:
            return TtsInput(self._speech, job, self._tokenizer, not self.ignores_instructions, self._cloned(job))
        return OmniInput(self._speech, job)

    def _cloned(self, job: Job) -> ClonedVoice | None:
        if self._voice_encoder is None:
            return None
        if len(clips := read_references(job.request)) != 1:
            raise RequestError("a Base model has no voice of its own. Give one `reference` clip, or a stored `voice`.")
        return self.encoded(clips[0], self._voice_encoder)

    def example_prefill(self, length: int) -> QwenPrefill:
        return QwenPrefill(np.zeros((length, 2), np.int64))

    def embed_prefill(self, prefill: QwenPrefill, start: int, end: int) -> Tensor:
        rows = prefill.rows[start:end]
        x = self.embed_text(torch.tensor(rows[:, 0]))
        if prefill.heard is not None and prefill.states is not None and self._project_hidden:
            inside = np.flatnonzero((prefill.heard >= start) & (prefill.heard < end))
            if len(inside):
                states = upload(prefill.states[inside], x.device).to(x.dtype)
                x[upload(prefill.heard[inside] - start, x.device)] = self._project_hidden(states)
        coded = np.flatnonzero(rows[:, 1] > NONE)
        x[upload(coded, x.device)] += self._embedding(torch.from_numpy(rows[coded, 1]))
        if voice := prefill.voice:
            x[upload(np.flatnonzero(rows[:, 1] == VECTOR), x.device)] += upload(voice.vector, x.device).to(x.dtype)
            if voice.codes is not None and len(clip := np.flatnonzero(rows[:, 1] <= CLIP)):
                x[upload(clip, x.device)] += self.predictor.embed(torch.from_numpy(voice.codes[CLIP - rows[clip, 1]]))
        return x

    def embed_text(self, ids: Tensor) -> Tensor:
        return self._project_text(self._text_embedding(ids))

    def logits(self, hidden: Tensor) -> Tensor:
        return self._head(hidden)


def _predictor(weights: Weights, speech: SpeechConfig, first: EmbeddingTable, max_batch: int) -> CodePredictor:
    config, outer, rest = speech.predictor, speech.decoder.hidden_size, range(speech.talker.num_code_groups - 1)
    tables = (weights.stored(f"model.codec_embedding.{group}.weight", config.vocab_size, outer) for group in rest)
    narrowing = {}
    if config.hidden_size != outer:
        narrowing["narrow"] = load_linear(weights, outer, {"small_to_mtp_projection": config.hidden_size}, bias=True)
    return CodePredictor(
        weights / "model",
        config,
        Variant(),
        max_batch,
        embeddings=[first, *(EmbeddingTable(weights, table) for table in tables)],
        heads=[weights.stored(f"lm_head.{group}.weight", config.vocab_size, config.hidden_size) for group in rest],
        **narrowing,
    )


def _projection(weights: Weights, speech: SpeechConfig) -> Kernel:
    first = load_linear(weights, speech.text_shape[1], {"linear_fc1": speech.projection_width}, bias=True)
    second = load_linear(weights, speech.projection_width, {"linear_fc2": speech.decoder.hidden_size}, bias=True)
    return lambda x: second(F.silu(first(x)))
