"""Which stages of several graphs are loaded once, and what the others are called."""

import argparse

import pytest
from support.serving import GRAPHS

from omni_orchestrate import GraphError
from omni_orchestrate.cli.graph_argument import load_graph, load_graphs
from omni_orchestrate.cluster.placement import Machine, check_fit, place
from omni_orchestrate.driver.request_plan import plan_request
from omni_orchestrate.errors import UsageError
from omni_orchestrate.graph.combined import CombinedGraph
from omni_orchestrate.graph.graph import Graph


def combine(*sources, overrides=()):
    return CombinedGraph(load_graphs(argparse.Namespace(graph=list(map(str, sources)), set=list(overrides))))


def pair(first, second, changes):
    return CombinedGraph({"one": Graph.load(first), "two": Graph.load(second, changes)})


def test_shipped_graphs_share_a_voice_and_clashing_names_get_the_graphs():
    combined = combine("voice_agent", "piper_tts", "kokoro_tts")
    assert list(combined.nodes) == ["listener", "thinker", "talker", "codec", "kokoro_tts-talker", "kokoro_tts-codec"]
    assert combined.names["piper_tts"] == {"talker": "talker", "codec": "codec"}
    assert combined.sharing("kokoro_tts-codec") == ["kokoro_tts-talker", "kokoro_tts-codec"]
    assert combined.sharing("talker") == ["talker"] and combined.nodes["talker"].config.threads == 1


@pytest.mark.parametrize("order", [("voice_agent", "transcribe"), ("transcribe", "voice_agent")])
def test_the_agent_and_transcribe_share_a_listener_and_each_request_brings_its_graphs_padding(order):
    combined, padding = combine(*order), {"voice_agent": 15, "transcribe": None}
    assert list(combined.nodes) == ["listener", "thinker", "talker", "codec"]
    listener = combined.nodes["listener"]
    loaded_for = [options.get("pad_seconds") for options in (listener.options, *listener.other_options)]
    assert loaded_for == [padding[name] for name in order]
    content = [{"type": "input_audio", "input_audio": {"data": b"RIFF", "format": "wav"}}]
    for name in order:
        plan = plan_request(Graph.load(name), {"messages": [{"role": "user", "content": content}]})
        assert plan.stages["listener"].params.get("pad_seconds") == padding[name]


def test_a_thinker_is_shared_with_and_without_a_listener():
    assert list(combine("voice_chat", "speech_to_speech").nodes) == ["thinker", "talker", "codec", "listener"]


@pytest.mark.parametrize(
    ("key", "value", "is_shared"),
    [
        ("params.speed", 2, True),
        ("threads", 2, True),
        ("device", "cpu", True),  # with no `gpus`, so is `auto`
        ("lexicon", {}, True),  # the default
        ("lexicon", {"a": "b"}, False),
        ("model", "rhasspy/piper-voices/en_US-amy-low", False),
        ("model", "rhasspy/piper-voices/en_US-ljspeech-medium@v1.0.0", False),
        ("uses", "kokoro_talker", False),
        ("replicas", 2, False),
        ("cpus", 1, False),
        ("labels", {"zone": "a"}, False),
        ("worker", "apart", False),
    ],
)
def test_a_stage_is_shared_only_if_it_is_loaded_and_placed_alike(key, value, is_shared):
    changes = {f"stages.talker.{key}": value} | ({"stages.codec.uses": "kokoro_codec"} if key == "uses" else {})
    assert (pair("piper_tts", "piper_tts", changes).names["two"]["talker"] == "talker") is is_shared


def test_an_output_that_a_model_may_refuse_cannot_fail_the_graph_that_does_not_read_it():
    assert len(pair("embed", "embed", {"outputs.scores": "pooler.scores"}).nodes) == 2
    assert len(pair("voice_chat", "voice_chat", {"outputs.tokens": "thinker.tokens"}).nodes) == 3


def test_a_worker_is_shared_whole_or_not_at_all():
    assert len(pair("kokoro_tts", "kokoro_tts", {}).nodes) == 2
    assert len(pair("kokoro_tts", "kokoro_tts", {"stages.codec.dtype": "float32"}).nodes) == 4


def test_two_equal_stages_of_one_graph_stay_two():
    twice = {"stages.again": {"uses": f"{GRAPHS}/toys.py:Singer"}, "outputs.again": "again.audio"}
    names = pair(GRAPHS / "singer.yaml", GRAPHS / "singer.yaml", twice).names["two"]
    assert names == {"singer": "singer", "again": "again"}


def test_a_new_name_takes_neither_a_stages_nor_a_workers():
    changes = {"stages.talker.cpus": 1, "stages.codec.worker": "two-talker"}
    combined = pair("piper_tts", "piper_tts", changes)
    assert len({node.worker for node in combined.nodes.values()}) == 4
    assert all(combined.sharing(stage) == [stage] for stage in combined.nodes)


def test_a_request_keeps_its_graphs_params_seeds_and_limits():
    graphs = {"one": Graph.load("voice_chat"), "two": Graph.load("kokoro_tts", {"limits.request_seconds": 3})}
    combined, alone = CombinedGraph(graphs), plan_request(graphs["two"], {"text": "Hi", "seed": 1})
    plan = alone.renamed(combined.names["two"])
    assert plan.stages["two-talker"] == alone.stages["talker"] and plan.outputs_after("two-talker") == {"audio"}
    assert (plan.limits.request_seconds, combined.limits.request_seconds) == (3, None)


def test_a_setting_of_the_whole_server_comes_from_any_graph_and_may_not_clash():
    assert combine("piper_tts", "embed", overrides=["embed:limits.requests=7"]).limits.requests == 7
    assert combine("piper_tts", "embed", overrides=["serve.body_mib=3"]).serve.body_mib == 3
    with pytest.raises(GraphError, match=r"embed.yaml: override limits.requests: .* 'piper_tts' sets it to 5"):
        combine("piper_tts", "embed", overrides=["piper_tts:limits.requests=5", "embed:limits.requests=7"])


def test_graphs_that_do_not_fit_together_are_refused_at_the_right_file():
    combined = combine("piper_tts", "kokoro_tts", overrides=["stages.talker.cpus=2"])
    with pytest.raises(GraphError, match=r"^kokoro_tts.yaml: override stages.talker.cpus: stage 'kokoro_tts-talker'"):
        check_fit(combined, place(combined, has_gpus=False), [Machine({"CPU": 3})])


def test_a_repeated_name_and_an_override_for_no_graph_are_refused():
    with pytest.raises(UsageError, match="two graphs are called 'Embed'"):
        combine("embed", "classify", overrides=["classify:serve.name=Embed"])
    with pytest.raises(UsageError, match=r"no graph 'embd'\. Did you mean 'embed'"):
        combine("embed", "classify", overrides=["embd:limits.requests=1"])


def test_an_override_that_fits_only_one_graph_says_how_to_name_it_and_run_takes_that_form_too():
    with pytest.raises(GraphError, match=r"no stage 'talker'.*\n.*GRAPH:PATH=VALUE"):
        combine("piper_tts", "embed", overrides=["stages.talker.threads=1"])
    assert load_graph(argparse.Namespace(graph="embed", set=["embed:limits.requests=3"])).limits.requests == 3
