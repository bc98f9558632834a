"""What a conversation keeps, and what its thinker is shown."""

import pytest

from omni_orchestrate import Item, RequestError
from omni_orchestrate.conversation.history import Entry, History, messages
from omni_orchestrate.conversation.speech import Speech
from omni_orchestrate.graph.schema import ConversationOptions
from omni_orchestrate.stages import ToolCall, Word

TEXT = "It costs **$5**.\nThat is all there is to say"


@pytest.mark.parametrize(
    ("timed", "whole", "at", "heard"),
    [
        (4, False, 0.4, ""),
        (4, False, 0.99, "It"),
        (4, False, 1.5, "It costs **$5**."),
        (4, True, 5, TEXT),
        (2, False, 1.2, "It costs"),  # the times lag behind the sound, as an aligner's do
        (2, False, 2.6, "It costs **$5**.\nThat"),
        (0, False, 0.7, "It costs"),
        (0, True, 2.5, "It costs **$5**.\nThat"),
    ],
)
def test_only_words_that_had_ended_were_heard(timed, whole, at, heard):
    for speed in (1, 2):
        speech = Speech(speed)
        speech.text, speech.seconds, speech.is_whole, speech.cut_at = TEXT, 5 / speed, whole, at / speed
        speech.add_words([Word(word, n / 2, (n + 1) / 2) for n, word in enumerate(TEXT.split()[:timed])])
        assert speech.heard() == heard


def test_roles_take_turns_and_a_call_stands_before_its_result_or_not_at_all():
    first, second = (ToolCall(id, "f", "{}") for id in "ab")
    items = [Item("system", "Two."), Item("user", "Hi"), Item("assistant", ""), Item("user", "there")]
    items += [Item("assistant", "Wait."), Item("assistant", tool_call=first), Item("assistant", tool_call=second)]
    items += [Item("user", "Well?"), Item("tool", "Done", tool_call_id="a"), Item("tool", "Stray", tool_call_id="z")]
    call = {"id": "a", "type": "function", "function": {"name": "f", "arguments": "{}"}}
    assert messages([Entry(item) for item in items], "One.", with_tools=True) == [
        {"role": "system", "content": "One.\n\nTwo."},
        {"role": "user", "content": "Hi there"},
        {"role": "assistant", "content": "Wait.", "tool_calls": [call]},
        {"role": "tool", "tool_call_id": "a", "content": "Done"},
        {"role": "user", "content": "Well?"},
    ]
    assert [each["content"] for each in messages([Entry(item) for item in items[4:]], None, with_tools=False)] == [
        "Wait.",
        "Well?",
    ]


@pytest.mark.parametrize(("limits", "kept"), [({"history_items": 5}, 4), ({"history_characters": 100}, 9)])
def test_the_oldest_items_go_at_the_limits_but_not_the_instructions(limits, kept):
    history = History(ConversationOptions(**limits))
    for item in [Item("system", "Be brief."), *(Item("user", f"{n:10}") for n in range(50))]:
        history.add(Entry(item))
    assert [entry.item.text.strip() for entry in history.entries] == ["Be brief.", *map(str, range(50 - kept, 50))]
    assert f"no longer sees {50 - kept} " in history.new_losses()[0] and not history.new_losses()


@pytest.mark.parametrize(("seconds", "kept"), [(1, 32), (100, 6)])
def test_sounds_are_kept_only_within_a_requests_limits(seconds, kept):
    history = History(ConversationOptions())
    for _ in range(40):
        history.add(Entry(Item("user", seconds=seconds), b"sound"))
    assert len(messages(history.entries, None, with_tools=False)[0]["content"]) == kept
    assert sum(bool(entry.sound) for entry in history.entries) == kept


def test_a_result_answers_one_call_so_a_repeated_id_neither_mixes_results_nor_multiplies_one():
    def call():
        return Entry(Item("assistant", tool_call=ToolCall("a", "f", "{}")))

    def results(*entries):
        return [each["content"] for each in messages(entries, None, with_tools=True) if each["role"] == "tool"]

    one, two = (Entry(Item("tool", text, tool_call_id="a")) for text in ("One", "Two"))
    assert results(call(), one, Entry(Item("user", "Again")), call(), two) == ["One", "Two"]
    assert results(*(call() for _ in range(9)), one) == results(*[call()] * 9, one) == results(one, call()) == ["One"]


@pytest.mark.parametrize(
    ("entry", "fits", "limit"),
    [
        (Entry(Item("user", "x" * 100_000)), 5, "history_characters"),
        (Entry(Item("assistant", tool_call=ToolCall("a", "f", "x" * 100_000))), 5, "history_characters"),
        (Entry(Item("user", "x")), 2048, "history_items"),
        (Entry(Item("user", seconds=1), b"sound"), 32, "32 sounds"),
        (Entry(Item("user", seconds=200), b"sound"), 3, "sound_seconds"),
    ],
)
def test_references_to_one_item_have_the_limits_of_a_history(entry, fits, limit):
    history = History(ConversationOptions())
    history.add(entry)
    assert history.resolve([entry.item] * fits) == [entry] * fits
    with pytest.raises(RequestError, match=limit):
        history.resolve([entry.item] * (fits + 1))
