"""Checks that a prompt fits a model."""

from ..errors import ErrorCode, RequestError

_LEAST = 1 << 18
_CHARACTERS_PER_TOKEN = 16  # four times the usual


def most_characters(tokens: int) -> int:
    """Returns the length above which a text is not tokenised. That takes a second a megabyte, while others wait."""
    return max(_LEAST, _CHARACTERS_PER_TOKEN * tokens)


def reply_limit(context: int, length: int, asked: int | None, param: str, cache_options: str) -> int:
    """Returns the most tokens that may follow a prompt, and refuses a request that could never fit."""
    room = context - length
    if room < (asked or 1):
        more = f" and `{param}` is {asked}" if asked and room > 0 else ""
        raise RequestError(
            f"the prompt takes {length} positions{more}, but only {context} fit: the least of the model's context, "
            f"the stage's `context`, and its cache ({cache_options})",
            code=ErrorCode.CONTEXT_LENGTH_EXCEEDED,
        )
    return asked or room
