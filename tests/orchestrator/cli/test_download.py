"""`download`, against a mock of the hub on loopback."""

import contextlib
import json

import pytest
from support.mock_hub import FIRST, NAME, MockHub
from support.running import cli
from support.tiny_llms import make_llm

from omni_orchestrate.cli.entry import main
from omni_orchestrate.graph.registry import find_stage


def test_it_takes_several_graphs_each_with_its_own_overrides(tmp_path, capsys, monkeypatch):
    monkeypatch.setattr("signal.signal", lambda *_: None)
    asked = []
    monkeypatch.setattr(find_stage("pooler", tmp_path), "download", lambda model, options: not asked.append(model))
    assert main(["download", "embed", "classify", "--set", "embed:model=a/b", "--set", "classify:model=c/d"]) == 0
    assert (asked, capsys.readouterr().out) == (
        ["a/b", "c/d"],
        "embed pooler: a/b is here\nclassify pooler: c/d is here\n",
    )


@pytest.mark.slow
def test_a_downloaded_graph_starts_with_no_network(tmp_path):
    make_llm(model := tmp_path / "model", "llama")
    for unread in ("pytorch_model.bin", "tf_model.h5"):
        (model / unread).write_text("other weights")
    graph = tmp_path / "graph.yaml"
    graph.write_text("stages: {thinker: {uses: thinker, model: !env MODEL}}\noutputs: {text: thinker.text}")
    with contextlib.closing(MockHub({FIRST: model})) as hub:
        env = {"HF_ENDPOINT": hub.url, "HF_HUB_CACHE": str(tmp_path / "cache"), "MODEL": NAME}
        assert cli("download", graph, env=env).stdout == f"thinker: {NAME} is here\n"
        missing = cli("download", graph, env=env | {"MODEL": "tiny/other"})
    assert (missing.returncode, "tiny/other" in missing.stderr, "Traceback" in missing.stderr) == (1, True, False)
    assert not {"pytorch_model.bin", "tf_model.h5"} & {file for _, file in hub.requests}
    arguments = ["--text", "Hello", "--out", tmp_path, "--set", "stages.thinker.params.max_tokens=2"]
    ran = cli("run", graph, *arguments, env=env | {"HF_HUB_OFFLINE": "1"})
    assert json.loads(ran.stdout)["finish_reason"] == "length", ran.stderr
