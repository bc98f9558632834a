"""What travels between the built-in stages, besides plain `str`, and how pieces of a stream are cut and joined."""

import re
from collections.abc import Iterable, Sequence
from typing import TYPE_CHECKING, Any

import numpy as np
from msgspec import Struct
from msgspec.structs import replace

if TYPE_CHECKING:
    from torch import Tensor

    Array = np.ndarray[Any, Any]
else:
    # The driver and the Piper stages never pay for importing torch.
    Tensor = Any
    Array = np.ndarray


class Audio(Struct, frozen=True):
    """Consecutive samples of one request: float32, mono, between -1 and 1."""

    samples: Array
    sample_rate: int

    def __post_init__(self) -> None:
        if not isinstance(self.samples, np.ndarray) or self.samples.ndim != 1 or self.samples.dtype.kind != "f":
            raise TypeError("Audio's samples must be a NumPy array of floats with one axis")
        if not 0 < self.sample_rate < 2**31:
            raise ValueError(f"Audio's sample rate cannot be {self.sample_rate}")


class Frames(Struct, frozen=True):
    """Consecutive codec frames of one request."""

    codes: Array  # [frames, codebooks] of int64, or for continuous frames [frames, width] of float32
    # In the first piece alone: frames that these go on from, such as a cloned voice's. They are not made into audio.
    context: Array | None = None


class Prompt(Struct, frozen=True):
    """What a thinker read."""

    ids: list[int]
    positions: Array | None = None  # [length, 3], where a picture makes them differ from 0, 1, 2, ...


class Tokens(Struct, frozen=True):
    """Consecutive generated tokens of one request."""

    ids: list[int]
    last: bool = False  # the reply ends with these
    logprobs: list[dict[int, float]] = []  # for each id, when asked for: its own and the likeliest tokens'
    prompt: Prompt | None = None  # in the first piece alone


class Hidden(Struct, frozen=True):
    """Hidden states of consecutive positions, counted from the start of the prompt."""

    start: int
    layers: list[int]  # numbered as in transformers: 0 is the embedding, and the last is after the final norm
    states: Tensor  # [positions, layers, width]


class HiddenAsk(Struct, frozen=True):
    """The hidden states that a stage wants from a thinker."""

    layers: list[int]
    prompt_only: bool = False
    if_tokens: list[int] | None = None  # none at all, unless the prompt holds one of these ids


class Transcripts(Struct, frozen=True):
    """What was said in each of a request's sounds, in order."""

    texts: list[str]


class Word(Struct, frozen=True, omit_defaults=True):
    """A word as it was written, and when it is said, in seconds from the start of the audio."""

    text: str
    start: float
    end: float
    # Where it stands in the text that was read aloud, as in a slice. None for a word that a listener heard.
    text_start: int | None = None
    text_end: int | None = None


class Words(Struct, frozen=True):
    """Consecutive words of one request."""

    words: list[Word]


class Phrase(Struct, frozen=True):
    """A stretch of speech that Whisper heard at once, in seconds from the start of its sound."""

    text: str
    start: float
    end: float
    words: list[Word]
    tokens: list[int]
    logprob: float  # the mean of its tokens'
    no_speech: float  # the probability that nobody speaks
    language: str | None = None

    def after(self, text: str) -> str:
        """Returns what it adds to a transcript that ends with that text."""
        return join_texts([text[-1:], self.text])[len(text[-1:]) :]


class Transcription(Struct, frozen=True):
    """All that was heard in one sound."""

    phrases: list[Phrase]
    language: str | None
    seconds: float

    @property
    def text(self) -> str:
        return join_texts(phrase.text for phrase in self.phrases)


class ToolCall(Struct, frozen=True, omit_defaults=True, repr_omit_defaults=True):
    """A function that the thinker wants called."""

    id: str
    name: str
    arguments: str  # JSON
    extra_content: dict[str, Any] | None = None  # what a remote thinker wants back with it, such as Gemini's signature


class Embedding(Struct, frozen=True):
    """One vector for a whole text."""

    vector: Array  # float32
    tokens: int = 0  # in the text


class Scores(Struct, frozen=True):
    """A classifier's probability for each label."""

    scores: dict[str, float]


class Verdict(Struct, frozen=True):
    """Whether a stage that checks a request's output accepts it."""

    passed: bool
    score: float | None = None  # higher is better
    reason: str = ""  # why it did not pass, for people to read


class Probe(Struct, frozen=True):
    """One row of one engine step."""

    step: int
    batch_size: int
    slot: int
    prompt_length: int
    computed: int  # before this step
    span: int
    is_prefill: bool
    embedding: Array  # the model's input at the last position of the span
    codes: Sequence[int | float] | None = None  # the frame that left in this step


# Chinese and Japanese, with their punctuation. Korean has spaces.
_UNSPACED = re.compile(r"[\u2e80-\u312f\u31c0-\u9fff\uf900-\ufaff\uff00-\uff9f\U00020000-\U0003ffff]")


def is_unspaced(character: str) -> bool:
    """Returns whether the character is of a script that has no spaces."""
    return bool(_UNSPACED.match(character))


def join_texts(texts: Iterable[str]) -> str:
    """Joins words or phrases with spaces, except next to Chinese or Japanese."""
    parts: list[str] = []
    for text in filter(None, texts):
        parts.append(text if not parts or is_unspaced(parts[-1][-1]) or is_unspaced(text[0]) else f" {text}")
    return "".join(parts)


DIVISIBLE = (str, Audio, Frames, Tokens, Hidden)  # a piece of any other type is one unit


def size(piece: object) -> int:
    """Returns a piece's length in characters, samples, frames, tokens or positions, or else 1."""
    match piece:
        case str():
            return len(piece)
        case Audio():
            return len(piece.samples)
        case Frames():
            return len(piece.codes)
        case Tokens():
            return len(piece.ids)
        case Hidden():
            return len(piece.states)
    return 1


def split(piece: Any, count: int) -> tuple[Any, Any]:
    """Returns the first `count` units of a piece and the rest, where 0 <= count < size(piece)."""
    match piece:
        case Audio(samples, rate):
            return Audio(samples[:count], rate), Audio(samples[count:], rate)
        case Frames(codes, context):
            return Frames(codes[:count], context), Frames(codes[count:])
        case Tokens(ids, last, logprobs, prompt):
            return Tokens(ids[:count], False, logprobs[:count], prompt), Tokens(ids[count:], last, logprobs[count:])
        case Hidden(start, layers, states):
            return Hidden(start, layers, states[:count]), Hidden(start + count, layers, states[count:])
    return piece[:count], piece[count:]


def join(pieces: Sequence[Any]) -> Any:
    """Returns one piece that holds them all or, for a type that cannot be joined, their list."""
    if len({type(piece) for piece in pieces}) != 1:
        return list(pieces)
    match first := pieces[0]:
        case str():
            return "".join(pieces)
        case Audio():
            if len(rates := {piece.sample_rate for piece in pieces}) > 1:
                raise ValueError(f"the pieces of one sound have different rates: {sorted(rates)}")
            return replace(first, samples=np.concatenate([piece.samples for piece in pieces], dtype=np.float32))
        case Frames():
            return Frames(np.concatenate([piece.codes for piece in pieces]), first.context)
        case Tokens():
            ids = [token for piece in pieces for token in piece.ids]
            logprobs = [row for piece in pieces for row in piece.logprobs]
            return replace(first, ids=ids, logprobs=logprobs, last=pieces[-1].last)
        case Hidden():
            states = first.states.new_empty((sum(map(size, pieces)), *first.states.shape[1:]))
            for piece in pieces:
                states[piece.start - first.start :][: size(piece)] = piece.states
            return replace(first, states=states)
        case Words():
            return Words([word for piece in pieces for word in piece.words])
        case Embedding() | Scores() | Verdict() if len(pieces) == 1:
            return first
    return list(pieces)
