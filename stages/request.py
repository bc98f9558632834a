"""A request, as a caller writes it and as every stage sees it."""

from typing import Any

from msgspec import Struct


class Request(Struct, frozen=True, kw_only=True, forbid_unknown_fields=True):
    """One prompt and its settings. Give exactly one of `text`, `messages`, `token_ids` and `prompt_embeds`."""

    id: str | None = None
    text: str | None = None
    messages: list[dict[str, Any]] | None = None
    token_ids: list[int] | None = None
    prompt_embeds: Any = None
    voice: str | None = None
    language: str | None = None
    instructions: str | None = None
    seed: int | None = None
    outputs: list[str] | None = None
    priority: int = 0  # the lower goes first
    additional_information: dict[str, Any] = {}
    params: dict[str, dict[str, Any]] = {}
