"""The errors that a stage raises on purpose, and the wording that such errors share."""

import re
from collections.abc import Iterable
from difflib import get_close_matches

CANNOT_CLONE = "this model cannot clone a `reference` or a stored voice. Use CSM, or a Base model of Qwen3-TTS."
CONTEXT_FULL = "the prompt is longer than the model's context"


class RequestError(ValueError):
    """The request is at fault. It fails alone, with this message and no traceback."""


class SetupError(Exception):
    """The stage cannot start, for a reason that its user can mend. The message says how."""


class Outage(Exception):
    """Something that the stage relies on is down. The request fails alone, and a restart would not help."""


def is_context_full(error: BaseException) -> bool:
    """For the error of a request, as each engine words it after the stage's name."""
    return bool(re.match(rf"[\w-]+: (the prompt takes \d+ positions|{CONTEXT_FULL})", str(error)))


def suggest(name: object, choices: Iterable[str]) -> str:
    """The sentence that follows "there is no NAME": the nearest choice, or all of them."""
    names = list(choices)
    if close := get_close_matches(str(name)[:256].lower(), names, n=1, cutoff=0.7):
        return f"Did you mean '{close[0]}'?"
    return f"Choose from: {', '.join(names)}." if names else "There are none."
