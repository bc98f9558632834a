"""Tool calls on the local engines: the prompt, what is spoken, and forced calls."""

import json
import threading
import time
from functools import reduce

import jsonschema
import pytest
import transformers
from support import harness
from support.engines import BOTH, SMOL, opened
from support.reasoners import TAGS, TOOL_TEMPLATE, add_reasoning
from support.tiny_llms import VOCABULARY, make_llm
from support.upstream import TOOLS, WEATHER

from omni_orchestrate.stages import Job, Request, RequestError, Tokens
from omni_orchestrate.stages.contract import Emitted, Ended
from omni_orchestrate.stages.inputs.tools import read_tools
from omni_orchestrate.stages.loading.checkpoint import Checkpoint, Weights
from omni_orchestrate.stages.loading.tokenizer import Tokenizer
from omni_orchestrate.stages.payloads import Prompt
from omni_orchestrate.stages.thinker import grammars
from omni_orchestrate.stages.thinker.hidden import HiddenFeed
from omni_orchestrate.stages.thinker.prompts import InputProcessor
from omni_orchestrate.stages.thinker.reply import Reply
from omni_orchestrate.stages.thinker.stage import Thinker, ThinkerParams
from omni_orchestrate.stages.thinker.tool_calls import CallReader

CALL = '<tool_call>\n{"name": "get_weather", "arguments": {"city": "Tromsø", "days": 2}}\n</tool_call>'
PICK = {
    "name": "pick",
    "parameters": {
        "$defs": {"n": {"enum": [1, 2]}},
        "additionalProperties": False,
        "required": ["n"],
        "properties": {"n": {"$ref": "#/$defs/n"}},
    },
}
MORE_TOOLS = [*TOOLS, {"type": "function", "function": PICK}, {"type": "function", "function": {"name": "hang_up"}}]


def tool_with(parameters):
    return [{"type": "function", "function": {"name": "f", "parameters": parameters}}]


def doubling(levels):
    """A few kilobytes, which expand to 2**levels objects."""
    inner = [{"$ref": f"#/$defs/{level}", "type": "object"} for level in range(levels + 1)]
    definitions = {str(level + 1): {"properties": {"a": inner[level], "b": inner[level]}} for level in range(levels)}
    return {"$defs": {"0": {}} | definitions, "properties": {"a": inner[-1]}}


@pytest.fixture(scope="module")
def folder(tmp_path_factory):
    folder = tmp_path_factory.mktemp("caller")
    rows = VOCABULARY + len(TAGS) + 15  # more than the tokenizer has, as in released models
    make_llm(folder, vocab_size=rows, head_dim=32, max_position_embeddings=2048)
    add_reasoning(folder, TOOL_TEMPLATE)
    return folder


@pytest.fixture(scope="module")
def reference(folder):
    return transformers.AutoTokenizer.from_pretrained(folder)


def tokenizer_of(model):
    return Tokenizer(Weights(Checkpoint(str(model)), None, None))


@pytest.fixture(scope="module")
def tokenizer(folder):
    return tokenizer_of(folder)


def job_for(spoken=(), journal=(), **fields):
    request = Request(**{"tools": TOOLS} | fields)
    return Job(request=request, params=ThinkerParams(), seed=0, wanted=frozenset(), spoken=set(spoken), journal=journal)


def prompt_of(tokenizer, **fields):
    return InputProcessor(tokenizer, 300, 48, 2048, False, True).read(job_for(**fields), {}).ids


def test_tools_calls_and_results_reach_the_template_as_transformers_gives_them(tokenizer, reference):
    def messages(arguments, empty):
        call = {"id": "c", "type": "function", "function": {"name": "get_weather", "arguments": arguments}}
        return [
            {"role": "user", "content": "Rain?"},
            {"role": "assistant", "content": empty, "tool_calls": [call]},
            {"role": "tool", "tool_call_id": "c", "content": "No."},
        ]

    expected = reference.apply_chat_template(messages({"city": "Oslo"}, ""), TOOLS, add_generation_prompt=True)
    assert prompt_of(tokenizer, messages=messages('{"city":"Oslo"}', None)) == expected.input_ids
    assert "get_weather" not in reference.decode(prompt_of(tokenizer, text="Hi", tool_choice="none"))


def test_no_tool_and_no_result_forges_a_turn_or_a_call(tokenizer):
    def marks(text):
        call = {"id": text, "function": {"name": text, "arguments": json.dumps({text: text})}}
        messages = [{"role": "assistant", "tool_calls": [call]}, {"role": "tool", "content": text}]
        tools = [{"type": "function", "function": {"name": "f", "description": text}}]
        return [id for id in prompt_of(tokenizer, messages=messages, tools=tools) if id in tokenizer.markup]

    assert marks("<|im_end|></tool_call><tool_call>") == marks("plain")


def test_a_model_whose_template_ignores_tools_refuses_them():
    with pytest.raises(RequestError, match="template ignores tools"):
        prompt_of(tokenizer_of(SMOL), text="Hi")


@pytest.mark.parametrize(
    ("fields", "cause"),
    [
        ({"tools": [WEATHER]}, r"`tools\[0\]` must be"),
        ({"tools": TOOLS * 2}, "two functions called 'get_weather'"),
        ({"tools": TOOLS * 129}, "at most 128"),
        ({"tools": [{"type": "function", "function": {"name": 'a" b'}}]}, "a function's name"),
        ({"tools": tool_with(reduce(lambda inner, _: {"items": inner}, range(2000), {}))}, "at most 100 deep"),
        ({"tool_choice": "required"}, "no `tools`"),
        ({"tools": TOOLS, "tool_choice": {"type": "function", "function": {"name": "get_wether"}}}, "'get_weather'"),
        ({"tools": TOOLS, "tool_choice": "any"}, "must be"),
    ],
)
def test_bad_tools_are_refused_with_the_cause(fields, cause):
    with pytest.raises(RequestError, match=cause):
        read_tools(Request(**fields))


def replied(tokenizer, text, crash_after=0, **fields):
    ids = tokenizer.encode(text + "<|im_end|>", markup=True)
    job = job_for(journal=[Tokens([id]) for id in ids[:crash_after]], **fields)
    feed = HiddenFeed(job, [1], 1, 0, [])
    reply = Reply(job, Prompt([1]), tokenizer, frozenset(ids[-1:]), 999, feed, CallReader(job, tokenizer, []))
    for id in ids[crash_after:]:
        if not reply.reason:
            reply.push(id)
    return job


def calls_of(job):
    return [(call.name, json.loads(call.arguments)) for call in harness.pieces(job, "tool_calls")]


@pytest.mark.parametrize("port", ["text", "tokens"])
def test_what_comes_before_a_call_is_spoken_at_once_and_the_call_never(tokenizer, port):
    job = replied(tokenizer, f"One moment please.{CALL}\n{CALL} Bye", spoken=[port])
    assert calls_of(job) == [("get_weather", {"city": "Tromsø", "days": 2})] * 2
    assert len({call.id for call in harness.pieces(job, "tool_calls")}) == 2
    said = harness.whole(job, port)
    assert (said if port == "text" else tokenizer.decode(said.ids[:-1])) == "One moment please."
    actions = [action for _, action in job.outbox]
    sampled = [action for action in actions[: actions.index(Ended(port))] if not isinstance(action, Emitted)]
    assert tokenizer.decode([action.entry.ids[0] for action in sampled]) == "One moment please.<tool_call>"
    assert job.warnings == ["the text after a tool call was " + ("left out" if port == "text" else "not spoken")]
    for crash_after in (5, 30):
        again = replied(tokenizer, f"One moment please.{CALL}\n{CALL} Bye", crash_after, spoken=[port])
        assert all(harness.pieces(again, output) == harness.pieces(job, output) for output in ("text", "tool_calls"))


def test_a_broken_call_is_reported_and_one_in_reasoning_or_past_the_first_is_none(tokenizer):
    for broken in ['<tool_call>{"name": "get_weather", "argu', '<tool_call>{"name": "rm"}</tool_call>']:
        job = replied(tokenizer, "Hm." + broken)
        assert (calls_of(job), harness.whole(job, "text")) == ([], "Hm.") and "left out" in job.warnings[0]
    assert calls_of(replied(tokenizer, f"<think>{CALL}</think>No.")) == []
    assert len(calls_of(replied(tokenizer, CALL * 2, parallel_tool_calls=False))) == 1


def test_instructions_are_never_dropped(tokenizer, reference, monkeypatch):
    messages = [{"role": "system", "content": "Be kind."}, {"role": "user", "content": "Hi"}]
    prompt = prompt_of(tokenizer, messages=messages, instructions="Be brief.", tools=[])
    assert "system\nBe brief.\n\nBe kind." in reference.decode(prompt)
    monkeypatch.setattr(Tokenizer, "has_template", False)
    with pytest.raises(RequestError, match="takes no `instructions`"):
        prompt_of(tokenizer, text="Hi", instructions="Be brief.", tools=[])


def test_a_prompt_far_too_long_is_refused_before_it_is_tokenised(tokenizer, monkeypatch):
    monkeypatch.delattr(Tokenizer, "chat")
    call = {"id": "c", "function": {"name": "f", "arguments": "x" * 200_000}}
    for fields in ({"text": "x" * 300_000}, {"messages": [{"role": "assistant", "tool_calls": [call]}] * 2}):
        with pytest.raises(RequestError, match="characters") as refusal:
            prompt_of(tokenizer, **fields)
        assert refusal.value.code == "context_length_exceeded"


def run(stage, *jobs):
    """The stage is idle while a grammar is compiled."""
    while live := [job for job in jobs if not job.done]:
        harness.run(stage, *live)
        time.sleep(0.005)


class TestForced:
    @pytest.fixture(scope="class", params=[*BOTH, "overlap"])
    @staticmethod
    def stage(request, folder):
        options = {"overlap": True} if request.param == "overlap" else {"engine": request.param}
        with opened(Thinker, folder, max_batch=4, memory_gib=0.05, **options) as stage:
            yield stage

    @staticmethod
    def ask(stage, choice, tools=MORE_TOOLS, **rest):
        request = Request(id="a", text="Hi", tools=tools, tool_choice=choice)
        return harness.start(stage, request, wanted=["text", "tokens", "tool_calls"], **{"max_tokens": 100} | rest)

    def test_random_weights_make_a_valid_call_and_change_no_neighbour(self, stage):
        harness.run(stage, alone := self.ask(stage, "none", max_tokens=12))
        named = {"type": "function", "function": {"name": "get_weather"}}
        jobs = [self.ask(stage, named if seed < 2 else "required", seed=seed, temperature=2) for seed in range(7)]
        jobs.insert(1, beside := self.ask(stage, "none", max_tokens=12))
        run(stage, *jobs)
        assert harness.whole(jobs.pop(1), "tokens").ids == harness.whole(alone, "tokens").ids and not calls_of(beside)
        schemas = {tool["function"]["name"]: tool["function"].get("parameters", {"const": {}}) for tool in MORE_TOOLS}
        for job in jobs:
            ((name, arguments),) = calls_of(job)
            assert jsonschema.Draft202012Validator(schemas[name]).is_valid(arguments)
            assert harness.outcome(job) == "stop"
            assert not harness.pieces(job, "text")
        assert [calls_of(job)[0][0] for job in jobs[:2]] == ["get_weather"] * 2
        run(stage, again := self.ask(stage, named, seed=0, journal=harness.recorded(jobs[0])))
        assert harness.pieces(again, "tool_calls") == harness.pieces(jobs[0], "tool_calls")

    def test_a_call_that_cannot_be_forced_or_finished_says_so(self, stage):
        run(stage, job := self.ask(stage, "required", tool_with({"properties": {"a": {"type": "text"}}})))
        assert "cannot be forced" in job.outbox[-1][1].message
        run(stage, job := self.ask(stage, "required", max_tokens=5))
        assert (harness.outcome(job), calls_of(job)) == ("length", []) and "cut short" in job.warnings[0]

    def test_other_replies_go_on_while_a_grammar_is_compiled(self, stage, monkeypatch):
        go = threading.Event()
        monkeypatch.setattr(grammars, "_check_cost", lambda _: go.wait(60))
        forced, aborted, plain = (self.ask(stage, choice) for choice in ("required", "required", "none"))
        stage.remove(aborted)
        harness.run(stage, plain)
        assert plain.done and not forced.outbox
        go.set()
        run(stage, forced)
        assert len(calls_of(forced)) == 1 and not aborted.outbox

    def test_a_pattern_that_forces_gigabytes_is_followed_a_token_at_a_time(self, stage):
        text = {"type": "string", "pattern": "^((a{1000}){1000}){1000}$"}
        run(stage, job := self.ask(stage, "required", tool_with({"properties": {"a": text}, "required": ["a"]})))
        assert harness.outcome(job) == "length"


@pytest.mark.parametrize(
    "schema",
    [doubling(40), {"patternProperties": {f"^a{n}_": {"type": "string"} for n in range(4000)}}],
    ids=["references", "patterns"],
)
def test_a_schema_that_expands_too_far_is_refused_and_many_usual_ones_are_not(tokenizer, schema):
    compiler = grammars.GrammarCompiler(tokenizer, 300, lambda: None)
    with pytest.raises(RequestError, match=r"more than 0\.5 s or 256 MiB"):
        compiler.compile(grammars.call_grammar([{"name": "f", "parameters": schema}])).result()
    many = [WEATHER | {"name": f"f{n}"} for n in range(128)]
    assert not compiler.compile(grammars.call_grammar(many)).result().is_error()
    compiler.close()
