"""Decodes a batch of windows with Whisper, greedily. On a CPU, no window's result depends on the others."""

import math
from collections import defaultdict
from collections.abc import Generator, Sequence
from dataclasses import dataclass, field, replace
from functools import cache
from typing import Any, Literal, NamedTuple, cast

import numpy as np
import torch
from torch import Tensor
from transformers import WhisperConfig, WhisperFeatureExtractor

from ..errors import SetupError
from ..loading.checkpoint import Weights
from ..payloads import Array
from ..turn_taking.voice_activity import RATE
from .hallucinations import echoed_words, find_repetition
from .whisper_decoder import Batch, WhisperDecoder
from .whisper_encoder import WhisperEncoder
from .whisper_tokens import Task, WhisperTokens
from .word_times import group_words, ordered_places

_LEAST_PEAK = 0.25  # a quieter window is raised to this: Whisper's features follow the level
# The model's own belief that nobody speaks. High, since lost words are worse than invented ones: whisper-base gives
# hiss and hum about 0.9, and speech in loud noise about 0.2.
_NO_SPEECH = 0.8
_DOUBTFUL = 0.6  # above it, even one word of the prompt is taken for an echo
_ECHO_WORDS = 3
_SURE_LANGUAGE = 0.8  # the probability at which a detected language replaces the usual one
_TOKENS_A_SECOND = 40  # nobody speaks this fast, even in a script that takes a token for each byte
_LEAST_PADDING = 3 * RATE  # with less silence after the speech, it does not know where to stop
_REWINDS, _UNHEARD = 2, 3 * RATE  # out of a loop, if so much sound is left after it
_STEPS_A_SLICE = 8  # of the decoder, between yields
_MOST_WINDOWS = 16  # of a batch
_BATCH_BYTES = 512 << 20  # of a batch's keys and values on a CPU. A GPU takes 8 times that.
_KERNELS_HEAD = 64  # the width of a head that the CPU kernels take, which every released Whisper has

Quantization = Literal["auto", "none", "int8"]


class Window(NamedTuple):
    samples: Array
    language: str | None = None  # None detects it
    prompt: str = ""
    task: Task = "transcribe"
    prefix: str = ""  # the text starts with this
    pad_seconds: float | None = None  # it is padded with silence to this length. None: 30, as Whisper was trained
    usual_language: str | None = None  # holds unless another is detected for certain


class Heard(NamedTuple):
    text: str
    language: str | None  # the one given, or else the one detected
    places: list[int]  # for each token, the sample that the decoder attended to most
    words: list[tuple[str, int]] = []  # each with the sample at which it begins
    ids: list[int] = []
    logprob: float = 0  # the mean of the tokens'
    no_speech: float = 0


@dataclass
class _Attempt:
    """One decoding of a window."""

    window: Window
    padded: int  # samples
    languages: list[str] = field(default_factory=list)  # the one in use, and then the next likeliest
    no_speech: float = 0
    opening: list[int] = field(default_factory=list)  # the ids before the text
    forced: int = 0  # ids of the prefix
    most: int = 0  # ids
    ids: list[int] = field(default_factory=list)
    logprobs: list[float] = field(default_factory=list)  # of the ids after the prefix
    attention: list[Array] = field(default_factory=list)  # for each id, over the sound's own positions
    places: list[int] = field(default_factory=list)  # for each id, the sample attended to most, padding included
    loops: int = 0
    banned: list[tuple[int, int]] = field(default_factory=list)  # the index and the id at which each loop began

    def rewind(self, count: int) -> None:
        del self.ids[count:], self.attention[count:], self.places[count:], self.logprobs[count - self.forced :]

    @property
    def logprob(self) -> float:
        return sum(self.logprobs) / max(len(self.logprobs), 1)

    @property
    def is_suspect(self) -> bool:
        return bool(self.loops or find_repetition(self.ids, self.places, len(self.window.samples)))


class Whisper:
    def __init__(self, weights: Weights, quantization: Quantization = "none") -> None:
        checkpoint = weights.checkpoint
        if checkpoint.model_type != "whisper":
            raise SetupError(
                f"model '{checkpoint.model}' is of type {checkpoint.model_type}, and the listener needs a Whisper "
                "model. Give the stage its own `model`, such as openai/whisper-base."
            )
        config = WhisperConfig.from_dict(checkpoint.config)
        self._weights = weights = _quantized(weights, config, quantization)
        settings = checkpoint.json("preprocessor_config.json", required=not weights.random)
        settings = {"feature_size": config.num_mel_bins} | settings | {"dither": 0.0}  # dither is random
        self._spectrogram = cast(Any, WhisperFeatureExtractor.from_dict(settings))
        if self._spectrogram.sampling_rate != RATE:
            raise SetupError(f"model '{checkpoint.model}' does not take sound at {RATE:,} Hz, as the listener needs")
        self.window_samples: int = self._spectrogram.n_samples
        self._stride = self.window_samples // config.max_source_positions
        self.tokens = WhisperTokens(weights, config)
        self._encoder = WhisperEncoder(weights / "model" / "encoder", config)
        self._load_decoder = cache(
            lambda bits: WhisperDecoder(replace(weights, bits=bits) / "model" / "decoder", config)
        )

        on_cpu, element = weights.device.type == "cpu", 2 if weights.bits else weights.dtype.itemsize
        window_bytes = 2 * config.decoder_layers * config.max_source_positions * config.d_model * element
        self.batch_size = min(_MOST_WINDOWS, max(1, _BATCH_BYTES * (1 if on_cpu else 8) // window_bytes))
        if on_cpu and not weights.bits and not self._decoder(None).is_batch_invariant(self.batch_size):
            self.batch_size = 1
        self._tells_silence = True  # whisper-large-v3-turbo does not: its no-speech probability is always near 0
        # Each decoder's last batch of one window, by its length, so that a turn need not make its own.
        self._spare: defaultdict[WhisperDecoder, dict[tuple[int, ...], Batch]] = defaultdict(dict)

    def warm_up(self, pad_seconds: float | None = None) -> None:
        """Loads and runs what windows with that padding need."""
        self._decoder(pad_seconds)
        if self._weights.device.type != "meta":
            silence = Window(np.zeros(RATE // 10, np.float32), pad_seconds=pad_seconds)
            for _ in self._attempt([attempt := _Attempt(silence, self._padded(silence))]):
                pass
            self._tells_silence = attempt.no_speech > 0.01

    def hearing(self, windows: Sequence[Window]) -> Generator[None, None, list[Heard]]:
        """Yields between slices of work, of which none takes longer than one window. Several may be under way."""
        attempts = [_Attempt(window, self._padded(window)) for window in windows]
        yield from self._attempt(attempts)
        again = {index: second for index, first in enumerate(attempts) if (second := self._another_way(first))}
        if again:
            yield
            yield from self._attempt(list(again.values()))
        for index, second in again.items():
            attempts[index] = self._better(attempts[index], second)
        return [self._result(attempt) for attempt in attempts]

    def _decoder(self, pad_seconds: float | None) -> WhisperDecoder:
        # Two thirds of int8's error arise in the decoder. Only a window that also shortens its padding accepts them.
        return self._load_decoder(16 if self._weights.bits and pad_seconds is None else self._weights.bits)

    def _padded(self, window: Window) -> int:
        least = round(window.pad_seconds * RATE) if window.pad_seconds else self.window_samples
        wanted = max(least, len(window.samples) + _LEAST_PADDING)
        return min(self.window_samples, wanted // self._stride * self._stride)

    def _another_way(self, first: _Attempt) -> _Attempt | None:
        """Returns a second attempt at a window whose text loops or echoes the prompt, if anything can be changed."""
        window = first.window._replace(prompt="")
        if not first.is_suspect:
            echoed = echoed_words(self.tokens.decode(first.ids[first.forced :]), first.window.prompt)
            is_echo = echoed >= (1 if first.no_speech > _DOUBTFUL else _ECHO_WORDS)
            return _Attempt(window, first.padded) if is_echo else None
        if first.loops and len(first.languages) > 1 and not window.prefix:
            window = window._replace(language=first.languages[1])
        elif not first.window.prompt and first.padded == self.window_samples:
            return None
        return _Attempt(window, self.window_samples)

    def _better(self, first: _Attempt, second: _Attempt) -> _Attempt:
        if first.is_suspect:
            # Another language may avoid the loop by translating, which the model is less sure of.
            is_worse = second.languages[0] != first.languages[0] and second.logprob < first.logprob
            return first if second.is_suspect or is_worse or not second.ids else second
        # The words of the prompt were really said if about as much is heard without it.
        with_prompt, without = (sum(map(str.isalnum, self.tokens.decode(one.ids))) for one in (first, second))
        return first if first.no_speech <= _DOUBTFUL and 2 * without >= with_prompt else second

    def _attempt(self, attempts: list[_Attempt]) -> Generator[None, None, None]:
        by_decoder = defaultdict[WhisperDecoder, list[_Attempt]](list)
        for attempt in attempts:
            by_decoder[self._decoder(attempt.window.pad_seconds)].append(attempt)
        for decoder, own in by_decoder.items():
            for start in range(0, len(own), self.batch_size):
                if own[start] is not attempts[0]:
                    yield
                yield from self._decode(decoder, own[start : start + self.batch_size])

    @torch.inference_mode()
    def _decode(self, decoder: WhisperDecoder, attempts: list[_Attempt]) -> Generator[None, None, None]:
        lengths = tuple(attempt.padded // self._stride for attempt in attempts)
        batch = self._spare[decoder].pop(lengths, None) or decoder.batch(list(lengths))
        for row, attempt in enumerate(attempts):
            batch.put(row, self._encoder(self._features(attempt)))
            yield
        # Without the prompt, which would sway both the language and the belief that someone speaks.
        rows = list(range(len(attempts)))
        logits = decoder.head(batch.step(rows, [0] * len(rows), [[self.tokens.start]] * len(rows))[0])
        for attempt, own in zip(attempts, logits.float().cpu(), strict=True):
            attempt.no_speech = float(own.softmax(0)[self.tokens.no_speech])
            attempt.languages = self._languages(attempt.window, own)
        running = {row: one for row, one in enumerate(attempts) if one.no_speech <= _NO_SPEECH or one.window.prefix}
        for row, attempt in running.items():
            self._prefill(decoder, batch, row, attempt)
            if attempt.window.prompt:
                yield
        steps = 0
        while running := {row: attempt for row, attempt in running.items() if self._goes_on(attempt)}:
            if (steps := steps + 1) % _STEPS_A_SLICE == 0:
                yield
            running = self._step(decoder, batch, running)
        if len(attempts) == 1:
            self._spare[decoder] = {lengths: batch}

    def _features(self, attempt: _Attempt) -> Tensor:
        samples = attempt.window.samples
        samples = samples * max(1, _LEAST_PEAK / max(float(np.abs(samples).max(initial=0)), 1e-5))
        features = self._spectrogram(samples, sampling_rate=RATE, max_length=attempt.padded, return_tensors="pt")
        return self._weights.place(features["input_features"][0].T)

    def _languages(self, window: Window, logits: Tensor) -> list[str]:
        known = self.tokens.languages
        if window.language or not known:
            return [window.language or "en"]
        shares = dict(zip(known, logits[list(known.values())].softmax(0).tolist(), strict=True))
        likeliest = sorted(shares, key=shares.__getitem__, reverse=True)[:2]
        if window.usual_language and shares[likeliest[0]] < _SURE_LANGUAGE:
            return list(dict.fromkeys([window.usual_language, *likeliest]))
        return likeliest

    def _prefill(self, decoder: WhisperDecoder, batch: Batch, row: int, attempt: _Attempt) -> None:
        """Feeds all that comes before the first new token, except for the last id, which the first step feeds."""
        window, longest = attempt.window, decoder.longest
        attempt.opening = opening = self.tokens.opening(window.prompt, attempt.languages[0], window.task)
        attempt.ids = self.tokens.encode(window.prefix)[: longest - len(opening)]
        attempt.forced = len(attempt.ids)
        attempt.most = min(longest - len(opening), attempt.forced + 8 + _TOKENS_A_SECOND * len(window.samples) // RATE)
        ids = (opening + attempt.ids)[:-1]
        for attention in batch.step([row], [0], [ids])[1][len(opening) - 1 :].float().cpu().numpy():
            self._attended(attempt, attention)

    def _step(self, decoder: WhisperDecoder, batch: Batch, running: dict[int, _Attempt]) -> dict[int, _Attempt]:
        """Gives each row its next id, and returns those that have not ended."""
        attempts = running.values()
        positions = [len(attempt.opening) + len(attempt.ids) - 1 for attempt in attempts]
        fed = [attempt.ids[-1:] or attempt.opening[-1:] for attempt in attempts]
        hidden, attention = batch.step(list(running), positions, fed)
        logprobs = self.tokens.allowed(decoder.head(hidden), [not attempt.ids for attempt in attempts])
        for own, attempt in zip(logprobs, attempts, strict=True):
            for index, id in attempt.banned:
                if index == len(attempt.ids):
                    own[id] = -torch.inf
        best, ids = (part.tolist() for part in logprobs.max(1))
        for attempt, id, logprob, attended in zip(attempts, ids, best, attention.float().cpu().numpy(), strict=True):
            if id != self.tokens.end:
                attempt.ids.append(id)
                attempt.logprobs.append(logprob)
                self._attended(attempt, attended)
        return {row: running[row] for row, id in zip(running, ids, strict=True) if id != self.tokens.end}

    def _attended(self, attempt: _Attempt, attention: Array) -> None:
        attempt.attention.append(attention[: len(attempt.window.samples) // self._stride + 1].copy())
        attempt.places.append(int(attention.argmax()) * self._stride)

    def _goes_on(self, attempt: _Attempt) -> bool:
        """Cuts a loop off. If sound is left after it, the decoding goes on from there with another token."""
        samples = len(attempt.window.samples)
        repetition = find_repetition(attempt.ids, attempt.places, samples)
        if len(attempt.ids) < attempt.most and not (repetition and repetition.is_certain):
            return True
        attempt.loops += 1
        if not repetition or (kept := max(repetition.kept, attempt.forced)) == len(attempt.ids):
            return False
        attempt.banned.append((kept, attempt.ids[kept]))
        attempt.rewind(kept)
        return attempt.loops <= _REWINDS and samples - min(attempt.places[-3:]) > _UNHEARD

    def _result(self, attempt: _Attempt) -> Heard:
        window, ids, decode = attempt.window, attempt.ids, self.tokens.decode
        text = decode(ids).strip()
        # Over noise, a model that cannot tell silence guesses one token, such as "you". A real word gets a full stop.
        is_guess = not self._tells_silence and len(ids) == 1 and attempt.logprob < math.log(0.5)
        if is_guess or not (attempt.forced or any(map(str.isalnum, text))):
            return Heard("", window.language, [])
        attention = np.stack(attempt.attention)
        starts = ordered_places(attention)
        words = [(word, starts[first] * self._stride) for word, first in group_words(ids, decode)]
        places = (attention.argmax(1) * self._stride).tolist()
        return Heard(text, attempt.languages[0], places, words, ids, attempt.logprob, attempt.no_speech)


def _quantized(weights: Weights, config: WhisperConfig, quantization: Quantization) -> Weights:
    heads = {config.encoder_attention_heads, config.decoder_attention_heads}
    fits = heads == {config.d_model / _KERNELS_HEAD}
    if quantization == "auto":
        quantization = "int8" if fits and weights.device.type == "cpu" and weights.dtype == torch.float32 else "none"
    if quantization == "int8" and not fits:
        raise SetupError(
            f"`quantization: int8` needs attention heads of width {_KERNELS_HEAD}, which model "
            f"'{weights.checkpoint.model}' does not have. Set `quantization: none`."
        )
    return weights.quantized(quantization)
