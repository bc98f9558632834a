"""The prompts of Qwen3-Omni's and Qwen3-TTS's talkers, built up as their input arrives."""

import re
import unicodedata
from dataclasses import dataclass
from itertools import chain, repeat
from typing import Any

import numpy as np
import torch
from torch import Tensor

from ... import Hidden, HiddenAsk, Job, RequestError, Tokens
from ...kit import Array, Prefill, TalkerInput, Tokenizer, choose
from .cloning import ClonedVoice
from .config import SpeechConfig

# On a row's codec side: nothing, a cloned voice's x-vector, and frame n of its clip as `CLIP - n`.
NONE, VECTOR, CLIP = -1, -2, -3
_BLANK_LINES = re.compile(r"\A\s*[\r\n]")


@dataclass
class QwenPrefill(Prefill):
    """Each row is the sum of a text token's projection and a codec embedding."""

    rows: Array  # [length, 2]
    heard: Array | None = None  # the rows whose text side is a thinker's hidden state instead
    states: Tensor | None = None  # those states
    positions: Array | None = None
    voice: ClonedVoice | None = None

    def __len__(self) -> int:
        return len(self.rows)


class QwenInput(TalkerInput[QwenPrefill]):
    def __init__(self, speech: SpeechConfig) -> None:
        self._ids, self._talker = speech.ids, speech.talker
        self._text: list[int] = []
        self._transcript = 0  # of those tokens, a clip's
        self._in_prefill = 1  # how much of the text and its end mark the prefill holds

    @property
    def length(self) -> int:
        return len(self._text) - self._transcript

    def text_for(self, frame: int) -> int | None:
        index = frame + self._in_prefill
        if index < len(self._text):
            return self._text[index]
        if not self.closed:
            return None
        return self._ids.tts_eos_token_id if index == len(self._text) else self._ids.tts_pad_token_id

    def _opening(self, header: list[int], language: int | None, speaker: int | None) -> list[tuple[int, int]]:
        talker = self._talker
        if language is None:
            tags = [talker.codec_nothink_id, talker.codec_think_bos_id, talker.codec_think_eos_id]
        else:
            tags = [talker.codec_think_id, talker.codec_think_bos_id, language, talker.codec_think_eos_id]
        return [
            *((id, NONE) for id in header),
            *((self._ids.tts_pad_token_id, tag) for tag in [*tags, speaker] if tag is not None),
            (self._ids.tts_bos_token_id, talker.codec_pad_id),
        ]


def voices_of(speech: SpeechConfig) -> list[str]:
    names, default = (speech.talker.speaker_id, "ethan") if speech.is_omni else (speech.talker.spk_id, "ryan")
    names = names if speech.kind in (None, "custom_voice") else {}
    return sorted(names, key=lambda name: name != default)


def hidden_ask(speech: SpeechConfig) -> HiddenAsk:
    """Omni's talker reads the thinker's hidden states only where the prompt has a sound or a picture."""
    talker = speech.talker
    media = [talker.audio_token_id, talker.image_token_id, talker.video_token_id]
    return HiddenAsk([talker.accept_hidden_layer], prompt_only=True, if_tokens=media)


class OmniInput(QwenInput):
    def __init__(self, speech: SpeechConfig, job: Job) -> None:
        super().__init__(speech)
        self._ask, self._hidden_is_open = hidden_ask(speech), "hidden" in job.inputs
        self._speaker = speech.talker.speaker_id[choose("voice", job.request.voice, voices_of(speech))]
        self._prompt: Any = None  # the thinker's
        self._header: list[int] = []
        self._states: list[Tensor] = []

    def receive(self, port: str, data: Any) -> None:
        if isinstance(data, Hidden):
            # A thinker of the user's own may send more than was asked for.
            layer = self._ask.layers[0]
            if layer in data.layers and (self._prompt is None or data.start < len(self._prompt.ids)):
                self._states.append(data.states[:, data.layers.index(layer)])
            return
        if data.prompt:
            self._read_prompt(data)
        # The last token is never spoken, be it the end token or the one at the length limit.
        self._text += data.ids[: len(data.ids) - data.last]
        self.closed |= data.last

    def end(self, port: str) -> None:
        self.closed |= port == "tokens"
        self._hidden_is_open &= port != "hidden"

    def _read_prompt(self, first: Tokens) -> None:
        prompt: Any = first.prompt
        ids, opening = prompt.ids, [self._ids.im_start_token_id, self._ids.assistant_token_id]
        start = next((at for at in range(len(ids) - 3, -1, -1) if ids[at : at + 2] == opening), None)
        if start is None:
            raise RequestError("the prompt has no assistant turn to speak. Use `text` or `messages`.")
        self._prompt, self._header, self._text = prompt, ids[start : start + 3], ids[start + 3 :]

    def prefill(self) -> QwenPrefill | None:
        if not self._text:
            return None
        if self._prompt is None:
            raise RequestError("the first piece on `tokens` must hold the thinker's prompt")
        ids = np.array(self._prompt.ids)
        starts = np.maximum.accumulate(np.where(ids == self._ids.im_start_token_id, np.arange(len(ids)), 0))
        user = np.flatnonzero(ids[np.minimum(starts + 1, len(ids) - 1)] == self._ids.user_token_id)
        heard, states = np.flatnonzero(np.isin(ids[user], self._ask.if_tokens or [])), None
        if len(heard):
            if sum(map(len, self._states)) < len(ids):
                if self._hidden_is_open:
                    return None
                raise RequestError("a prompt with a sound or a picture needs the thinker's `hidden` port as an input")
            states = torch.cat(self._states)[user[heard]]
        self._states = []
        rows = [(int(id), NONE) for id in ids[user]] + self._opening(self._header, None, self._speaker)
        rows.append((self._text[0], self._talker.codec_bos_id))
        return QwenPrefill(np.array(rows), heard, states, self._positions(user, len(rows)))

    def _positions(self, user: Array, length: int) -> Array | None:
        """Returns the thinker's positions, counted afresh over the user turns alone."""
        if self._prompt is None or self._prompt.positions is None or not len(user):
            return None
        turns, following = [], 0
        for indices in np.split(user, np.flatnonzero(np.diff(user) > 1) + 1):
            turn = self._prompt.positions[indices]
            turns.append(turn - turn[0, 0] + following)
            following = turns[-1][-1, 0] + 1
        return np.concatenate([*turns, following + np.arange(length - len(user))[:, None].repeat(3, 1)])


class TtsInput(QwenInput):
    def __init__(
        self,
        speech: SpeechConfig,
        job: Job,
        tokenizer: Tokenizer,
        follows_instructions: bool,
        cloned: ClonedVoice | None = None,
    ) -> None:
        super().__init__(speech)
        request, talker = job.request, speech.talker
        self._tokenizer, self._pending = tokenizer, ""
        self._whole = job.params.text_mode == "whole" and not job.text_in_pieces
        self._cloned, voice = cloned, ""
        if cloned:
            self._text, self._transcript, self.context = list(cloned.transcript), len(cloned.transcript), cloned.codes
        elif speech.kind != "voice_design":
            voice = choose("voice", request.voice, voices_of(speech))
        elif request.voice:
            raise RequestError("a VoiceDesign model has no named voices. Describe one in `instructions`.")
        language = choose("language", request.language, ["auto", *talker.codec_language_id])
        if language in ("auto", "chinese") and isinstance(dialect := talker.spk_is_dialect.get(voice), str):
            language = dialect
        header = tokenizer.encode("<|im_start|>assistant\n", markup=True)
        if request.instructions and follows_instructions:
            start, end = (tokenizer.encode(text, markup=True) for text in ("<|im_start|>", "<|im_end|>\n"))
            header = start + tokenizer.encode(f"user\n{request.instructions}") + end + header
        self._rows = self._opening(
            header, talker.codec_language_id.get(language), VECTOR if cloned else talker.spk_id.get(voice)
        )

    def receive(self, port: str, data: Any) -> None:
        known, self._pending = len(self._pending), self._pending + data
        if not self.length:  # blank lines would join the header's newline, in one token
            known, self._pending = 0, _BLANK_LINES.sub("", self._pending)
        cuts = (at for at in range(len(self._pending) - 1, max(known - 1, 0), -1) if _is_border(self._pending, at))
        if cut := next(cuts, 0):
            self._text += self._tokenizer.encode(self._pending[:cut])
            self._pending = self._pending[cut:]

    def end(self, port: str) -> None:
        if self.length or self._pending.strip():
            self._text += self._tokenizer.encode(self._pending)
        self.closed = True

    def prefill(self) -> QwenPrefill | None:
        """Returns the prefill once there is enough text. Its codec ids are the start code, and then a clip's frames."""
        ids, talker, clip = self._ids, self._talker, range(0 if self.context is None else len(self.context))
        sound = [talker.codec_bos_id, *(CLIP - frame for frame in clip)]
        if not self.length or not (self.closed or (not self._whole and len(self._text) >= len(sound))):
            return None
        if self._whole:
            self._in_prefill = len(self._text) + 1
            rows = [(id, talker.codec_pad_id) for id in [*self._text, ids.tts_eos_token_id]]
            rows += [(ids.tts_pad_token_id, code) for code in sound]
        else:
            self._in_prefill = len(sound)
            text = chain(self._text, [ids.tts_eos_token_id], repeat(ids.tts_pad_token_id))
            rows = list(zip(text, sound, strict=False))
        prefill = QwenPrefill(np.array([*self._rows, *rows]), voice=self._cloned)
        if self._cloned:
            prefill.shared_length = min(len(self._rows) + self._transcript, len(prefill))
            prefill.shared_key = self._cloned.key + prefill.rows[: prefill.shared_length].tobytes()
        return prefill


def _is_border(text: str, at: int) -> bool:
    """Returns True if Qwen's tokenizer splits here whatever follows: before a word's space, or after its letters."""
    before, after = text[at - 1], text[at]
    if after == " ":
        return not before.isspace()
    # Added tokens such as <tool_call> hold underscores, and the tokenizer's NFC turns some letters into two signs.
    return unicodedata.category(after)[0] == "P" and after != "_" and unicodedata.normalize("NFC", before).isalpha()
