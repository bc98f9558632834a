"""A conversation's items in order, within their limits, and as a request's `messages`."""

import asyncio
from collections import defaultdict
from collections.abc import Sequence
from dataclasses import dataclass, replace
from typing import Any

from ..graph.schema import ConversationOptions
from ..stages import RequestError
from ..stages.inputs.messages import MEDIA_ITEMS, call_field
from .events import Item
from .speech import Speech

_CHARACTERS = "characters, `conversation.history_characters`"


class NoSuchItem(RequestError):
    pass


@dataclass(eq=False)
class Entry:
    item: Item
    sound: bytes | None = None  # a WAV file of the user's speech, while a thinker may need it
    hearing: asyncio.Task[None] | None = None  # its transcription
    failure: Exception | None = None  # of that
    speech: Speech | None = None
    is_forgotten: bool = False  # it no longer fits the model's context

    def update(self, **changes: Any) -> Item:
        self.item = replace(self.item, **changes)
        return self.item

    @property
    def characters(self) -> int:
        item, call = self.item, self.item.tool_call
        return len(self.speech.text if self.speech else item.text or "") + (len(call.arguments) if call else 0)


class History:
    def __init__(self, limits: ConversationOptions) -> None:
        self._limits = limits
        self.entries: list[Entry] = []
        self._evicted = self._reported = 0  # counts of entries

    def find(self, id: str) -> Entry:
        if entry := next((each for each in reversed(self.entries) if each.item.id == id), None):
            return entry
        raise NoSuchItem(f"the conversation has no item {id[:64]!r}")

    def check(self, entry: Entry) -> None:
        if entry.characters > (most := self._limits.history_characters):
            raise RequestError(f"the item has more than {most:,} {_CHARACTERS}")
        if any(each.item.id == entry.item.id for each in self.entries):
            raise RequestError(f"the conversation already has an item {entry.item.id[:64]!r}")

    def resolve(self, items: Sequence[Item]) -> list[Entry]:
        """Entries that stand in for the history, and so have its limits. An item may name one entry many times."""
        known, limits = {entry.item.id: entry for entry in self.entries}, self._limits
        entries = [known.get(item.id) or Entry(item) for item in items]
        seconds = [entry.item.seconds or 0 for entry in entries if entry.sound]
        for amount, most, what in (
            (len(entries), limits.history_items, "items, `conversation.history_items`"),
            (sum(each.characters for each in entries), limits.history_characters, _CHARACTERS),
            (len(seconds), MEDIA_ITEMS, "sounds"),
            (sum(seconds) if seconds[1:] else 0, limits.sound_seconds, "s of sound, `conversation.sound_seconds`"),
        ):
            if amount > most:
                raise RequestError(f"the response's input has more than {most:,.0f} {what}")
        return entries

    def new_losses(self) -> list[str]:
        """A warning, if more items have gone out of the model's sight since the last call."""
        lost = self._evicted + sum(entry.is_forgotten for entry in self.entries)
        before, self._reported = self._reported, lost
        return [f"the model no longer sees {lost} of the conversation's items, which did not fit"] * (lost > before)

    def add(self, entry: Entry, index: int | None = None) -> str | None:
        """At the end by default. Returns the id of the item before it."""
        index = len(self.entries) if index is None else index
        previous = self.entries[index - 1].item.id if index else None
        self.entries.insert(index, entry)
        limits = self._limits
        characters = sum(each.characters for each in self.entries)
        # The oldest go first, and instructions last.
        for old in sorted(self.entries, key=lambda each: each.item.role == "system"):
            if len(self.entries) <= limits.history_items and characters <= limits.history_characters:
                break
            if old is not entry:
                self.entries.remove(old)
                self._evicted += 1
                characters -= old.characters
        seconds = 0.0
        for count, each in enumerate(each for each in reversed(self.entries) if each.sound):
            seconds += each.item.seconds or 0
            if count and (count >= MEDIA_ITEMS or seconds > limits.sound_seconds):
                each.sound, each.is_forgotten = None, each.is_forgotten or not (each.hearing or each.item.text)
        return previous


class Forgetting:
    """Makes a prompt fit the model's context, a try at a time."""

    def __init__(self, entries: Sequence[Entry]) -> None:
        self._left = [each for each in entries if not each.is_forgotten and each.item.role != "system"]
        self._gone: list[Entry] = []

    def forget_more(self) -> bool:
        """Half of the turns, so that the prefix cache holds for many more. With only one left, it undoes it all."""
        starts = [at for at, each in enumerate(self._left) if at and each.item.role == "user" and _content(each)]
        cut = starts[(len(starts) - 1) // 2] if starts else 0
        self._gone, self._left = self._gone + self._left[:cut], self._left[cut:]
        for each in self._gone:
            each.is_forgotten = bool(starts)
        return bool(starts)

    def forget_last(self) -> None:
        """It is too long by itself, so it must not cost the next answer the turns before it."""
        for each in self._left:
            each.is_forgotten = True


def messages(entries: Sequence[Entry], instructions: str | None, *, with_tools: bool) -> list[dict[str, Any]]:
    """Neighbours of one role become one message, since many chat templates insist that the roles take turns."""
    kept = [each for each in entries if not each.is_forgotten]
    results = _results(kept) if with_tools else {}
    made: list[dict[str, Any]] = [{"role": "system", "content": [instructions]}] if instructions else []
    answers: defaultdict[int, list[dict[str, Any]]] = defaultdict(list)  # by message, those that answer its calls
    for entry in kept:
        role, call = entry.item.role, entry.item.tool_call
        # Servers refuse a call that has no result, as when the speaker has interrupted it.
        call = call if entry in results else None
        if not (content := _content(entry) if role != "tool" else []) and not call:
            continue
        if not made or made[-1]["role"] != role or (content and "tool_calls" in made[-1]):
            made.append({"role": role, "content": []})
        made[-1]["content"] += content
        if call:
            made[-1].setdefault("tool_calls", []).append(call_field(call))
            answers[len(made) - 1].append({"role": "tool", "tool_call_id": call.id, "content": results.pop(entry)})
    return [each for index, message in enumerate(made) for each in (_joined(message), *answers[index])]


def _results(entries: Sequence[Entry]) -> dict[Entry, str]:
    """By call. A result answers one call: the last before it with its id, since some servers use an id again."""
    calls = {each.item.tool_call.id: each for each in reversed(entries) if each.item.tool_call}  # or else the first
    results = {}
    for entry in entries:
        if call := entry.item.tool_call:
            calls[call.id] = entry
        elif entry.item.role == "tool" and entry.item.tool_call_id in calls:
            results[calls[entry.item.tool_call_id]] = entry.item.text or ""
    return results


def _content(entry: Entry) -> list[str | bytes]:
    text = entry.item.text
    if entry.sound and text != "" and entry.failure is None:
        return [entry.sound] if entry.hearing or not text else [text, entry.sound]
    return [text] if text and text.strip() else []


def _joined(message: dict[str, Any]) -> dict[str, Any]:
    parts = message["content"]
    if all(isinstance(part, str) for part in parts):
        content: Any = ("\n\n" if message["role"] == "system" else " ").join(parts)
    else:
        content = [sound_part(part) if isinstance(part, bytes) else {"type": "text", "text": part} for part in parts]
    return message | {"content": content}


def sound_part(file: bytes) -> dict[str, Any]:
    return {"type": "input_audio", "input_audio": {"data": file}}
