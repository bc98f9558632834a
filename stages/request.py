"""A request, as a caller writes it and as every stage sees it."""

import hashlib
from collections.abc import AsyncIterable, Iterable
from typing import TYPE_CHECKING, Any

from msgspec import Struct

if TYPE_CHECKING:
    Text = str | Iterable[str] | AsyncIterable[str]
else:
    Text = str  # pieces never reach a stage this way: they arrive on the port that reads `request.text`


class Request(Struct, frozen=True, kw_only=True, forbid_unknown_fields=True):
    """One prompt and its settings. Give exactly one of `text`, `messages`, `token_ids` and `prompt_embeds`."""

    id: str | None = None
    text: Text | None = None
    messages: list[dict[str, Any]] | None = None
    token_ids: list[int] | None = None
    prompt_embeds: Any = None
    tools: list[dict[str, Any]] = []
    tool_choice: str | dict[str, Any] | None = None
    parallel_tool_calls: bool = True
    voice: str | None = None
    reference: dict[str, Any] | list[dict[str, Any]] | None = None
    language: str | None = None
    instructions: str | None = None
    seed: int | None = None
    outputs: list[str] | None = None
    enter_at: str | None = None  # the stage that gets the prompt. The stages before it do not run.
    priority: int = 0  # the lower goes first
    cache_salt: str | None = None
    additional_information: dict[str, Any] = {}
    params: dict[str, dict[str, Any]] = {}


def derive_seed(source: int | str, purpose: int | str, bits: int = 63) -> int:
    """Returns a seed that follows from these two. Stored results depend on it, so it must never change."""
    digest = hashlib.sha256(f"{source}/{purpose}".encode(errors="surrogatepass")).digest()
    return int.from_bytes(digest) >> (256 - bits)
