"""`Conversation` from Python, on voice_agent with a real thinker."""

import asyncio
import os
import signal

import numpy as np
import pytest
from support.engines import SMOL
from support.questions import RATE, silence, spoken
from support.running import idle, replica, until

from omni_orchestrate import Conversation, Item, OverloadedError, Pipeline, PipelineError, RequestError

pytestmark = pytest.mark.slow

QUESTIONS = ["What is the capital of France?", "How many days are there in a week?"]


@pytest.fixture(scope="module")
def pipeline(cluster):
    settings = {
        "model": SMOL,
        "quantization": "none",
        "context": 256,
        "params.max_tokens": 24,
        "params.ignore_eos": True,
    }
    overrides = {f"stages.thinker.{key}": value for key, value in settings.items()}
    with Pipeline.from_yaml("voice_agent", overrides | {"stages.talker.params.variation": 0}) as pipeline:
        yield pipeline


async def answered(call, on_event=lambda event: None):
    events = []
    async for event in call:
        events.append(event)
        on_event(event)
        if event.type == "response_done":
            return events


async def two_turns(pipeline, kills=()):
    """`kills` has stages, and the event of the first turn at which each is killed."""
    kills, events = list(kills), []

    def kill(event):
        if kills and kills[0][1] == event.type:
            os.kill(replica(pipeline, kills.pop(0)[0]).pid, signal.SIGKILL)

    async with Conversation(pipeline, instructions="Answer at length.") as call:
        for question in QUESTIONS:
            await call.send_audio(np.concatenate([silence(0.4), spoken(question), silence(1)]), RATE)
            events += await answered(call, kill)
        sound = np.concatenate([event.data for event in events if event.type == "audio"])
        text = "".join(event.data for event in events if event.type == "text")
        return [(item.role, item.text) for item in call.history], text, sound


def test_a_call_loses_and_repeats_nothing_although_all_four_stages_are_killed_in_it(pipeline):
    history, text, sound = asyncio.run(two_turns(pipeline))
    assert history[::2] == [("user", question) for question in QUESTIONS] and "Paris" in history[1][1]
    kills = [("listener", "turn_ended"), ("thinker", "text"), ("talker", "audio"), ("codec", "audio")]
    again = asyncio.run(two_turns(pipeline, kills))
    assert again[:2] == (history, text) and [each.restarts for each in pipeline.status()] == [1] * 4
    np.testing.assert_allclose(again[2], sound, atol=1e-4)


def test_text_interrupts_and_a_history_past_the_context_is_shortened(pipeline):
    async def run():
        async with Conversation(pipeline, tools=[{"type": "function", "function": {"name": "f"}}]) as call:
            assert "takes no tools" in (await anext(call)).data
            for n in range(12):
                call.add(Item("user", f"Here is fact number {n} about the sea and the sky."))
                call.add(Item("assistant", "I will remember that for as long as I can."))
            call.send_text("Tell me a story.")
            while (await anext(call)).type != "audio":
                pass
            call.update(speaks=False)
            call.send_text("What is the capital of France?")
            stopped, last = [(await answered(call))[-1].response for _ in range(2)]
            assert (stopped.reason, last.status, last.speaks) == ("turn_detected", "incomplete", False)
            assert len(stopped.items[0].text) < 12 and last.result.prompt_tokens <= 256 - 24

    asyncio.run(run())
    until(lambda: idle(pipeline))


def test_misuse_is_named_and_unread_events_are_bounded(pipeline):
    async def run():
        async with Conversation(pipeline) as call:
            for wrong, says in [
                (lambda: call.update(instruction="a"), "Did you mean 'instructions'"),
                (lambda: call.update(params={"thinker": {"top_p": 7}}), "top_p"),
                (lambda: call.send_tool_result("x", ""), "no tool call"),
            ]:
                with pytest.raises(RequestError, match=says):
                    wrong()
            with pytest.raises(RequestError, match="floats"):
                await call.send_audio(np.zeros(9, np.int16), RATE)
            with pytest.raises(OverloadedError, match="have not been read"):
                for _ in range(5000):
                    call.add(item := Item("user", "a"))
                    call.remove(item.id)
        with pytest.raises(PipelineError, match="closed"):
            call.send_text("Hi")

    asyncio.run(run())
