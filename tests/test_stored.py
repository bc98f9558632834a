"""What users have stored must open in every later release.

Release 45456bc wrote the stored voice. Release 57e36a9 wrote or read every other one of these files.
"""

import json
import shutil
from pathlib import Path

import msgspec
import pytest
import yaml
from support.running import TOYS, cli, results_in

from omni_orchestrate import VoiceFolder
from omni_orchestrate.graph.graph import Graph

STORED = Path(__file__).parent / "fixtures/stored_v1"
GRAPHS = sorted(str(path.relative_to(STORED / "graphs")) for path in (STORED / "graphs").rglob("*.yaml"))


def meaning(graph):
    """What a graph file says once it is open, with every default filled in."""
    stages = {
        name: {
            **msgspec.structs.asdict(node.config),
            "inputs": sorted(f"{e.source}.{e.source_port} > {e.target_port}" for e in graph.inputs_of(name)),
            "model": node.model,
            "device": node.device,
            "worker": node.worker,
            "options": msgspec.convert(node.options, node.kind.Options),
            "params": msgspec.convert(node.params({})[0], node.kind.Params),
            "routing": node.params({})[1],
        }
        for name, node in graph.nodes.items()
    }
    outputs = {name: f"{edge.source}.{edge.source_port}" for name, edge in graph.outputs.items()}
    found = {"stage_names": sorted(stages), "stages": stages, "outputs": outputs}
    return json.loads(msgspec.json.encode(found | {"limits": graph.limits, "serve": graph.serve}))


def cut_to(stored, today):
    """`today` without the keys that were added since."""
    if isinstance(stored, dict) and isinstance(today, dict):
        return {key: cut_to(stored[key], today[key]) for key in stored if key in today}
    return today


def types_of(value):
    if isinstance(value, dict):
        return {key: types_of(item) for key, item in value.items()}
    if isinstance(value, list):
        return [types_of(item) for item in value]
    return "number" if type(value) in (int, float) else type(value).__name__


@pytest.mark.parametrize("name", GRAPHS)
def test_a_stored_graph_opens_with_the_same_stages_wiring_and_settings(name):
    stored = yaml.safe_load((STORED / "graphs_opened.yaml").read_text())[name]
    today = meaning(Graph.load(STORED / "graphs" / name))
    # The params that a server allows by default grow with the built-in stages. A graph's own list does not.
    if "params" not in yaml.safe_load((STORED / "graphs" / name).read_text()).get("serve", {}):
        today["serve"]["params"] = [param for param in stored["serve"]["params"] if param in today["serve"]["params"]]
    if name in ("shipped/classify.yaml", "shipped/embed.yaml"):  # a default that CHANGELOG.md changes
        stored["stages"]["pooler"]["params"]["truncate"] = False
    assert (cut_to(stored, today), today["outputs"]) == (stored, stored["outputs"])


def test_a_version_1_graph_resumes_its_stored_output_folder(cluster, tmp_path):
    shutil.copy(TOYS, tmp_path)  # the graph names ../../toys.py
    (folder := tmp_path / "two/deep").mkdir(parents=True)
    graph = shutil.copy(STORED / "graph.yaml", folder)
    out = shutil.copytree(STORED / "stored", tmp_path / "out")
    before = results_in(out)
    (jobs := tmp_path / "jobs.jsonl").write_text((STORED / "jobs.jsonl").read_text().replace("refuse", ""))
    done = cli("run", graph, "--input", jobs, "--out", out, "--resume")
    assert (done.returncode, "2 requests are already done" in done.stderr) == (0, True), done.stderr
    *kept, redone = results_in(out)
    assert (kept, redone["id"], redone["text"]) == (before[:2], "bad", "X")
    for sound in (STORED / "stored").glob("*.wav"):
        assert (out / sound.name).read_bytes() == sound.read_bytes()


@pytest.mark.parametrize(
    ("moment", "left_behind", "last_line_is_whole"),
    [("writing_a_sound", [".partial", ".pending"], True), ("writing_a_line", [".pending"], False)],
)
def test_a_killed_job_resumes_and_keeps_what_was_finished(cluster, tmp_path, moment, left_behind, last_line_is_whole):
    stored = STORED / "killed" / moment
    log = (stored / "results.jsonl").read_bytes()
    assert (sorted(path.suffix for path in stored.glob(".*")), log.endswith(b"\n")) == (left_behind, last_line_is_whole)
    first, failed, third = map(json.loads, log.splitlines()[:3])
    assert failed["error"]

    out = shutil.copytree(stored, tmp_path / "out")
    (jobs := tmp_path / "jobs.jsonl").write_bytes(
        (STORED / "killed/jobs.jsonl").read_bytes().replace("é".encode(), b"o")
    )
    done = cli("run", STORED / "graphs/own.yaml", "--input", jobs, "--out", out, "--resume", "--concurrency", 1)
    assert (done.returncode, "2 requests are already done" in done.stderr) == (0, True), done.stderr

    results = results_in(out)
    assert results[:2] == [first, third]
    assert [(result["id"], result["text"], result["outputs"]) for result in results[2:]] == [
        ("failed", "NO!", {"length": [8]}),
        ("in/flight", "CUT!", {"length": [10]}),
        ("unstarted", "LAST!", {"length": [12]}),
    ]
    assert cut_to(first, types_of(results[-1])) == types_of(first)
    assert {path.name for path in out.iterdir()} == {"results.jsonl", *(result["audio"] for result in results)}
    for sound in stored.glob("[!.]*.wav"):
        assert (out / sound.name).read_bytes() == sound.read_bytes()


def test_a_stored_voice_is_found_by_its_name_with_its_clip_and_details():
    folder = VoiceFolder(STORED / "voices")
    (voice,) = folder.voices()
    assert (voice.name, voice.text, voice.description, voice.consent) == ("Änn / B", "A hum.", "Low", "On file")
    (file,) = (STORED / "voices").iterdir()
    clip = file.read_bytes().partition(b"\n")[2]
    assert clip.startswith(b"RIFF") and folder.reference("äNN / b") == {"audio": clip, "text": "A hum."}


def test_bench_writes_every_stored_key_with_the_same_type(cluster, tmp_path):
    done = cli("bench", "graphs/own.yaml", "--requests", 2, "--text", "hi", "--out", tmp_path, cwd=STORED)
    assert done.returncode == 0, done.stderr
    (written,) = tmp_path.glob("bench-*.json")
    stored, today = (json.loads(path.read_text()) for path in (STORED / "bench.json", written))
    assert today["version"] == stored["version"]
    for report in (stored, today):
        report["requests"] = report["requests"][0]
        report["requests"]["gaps"].clear()  # whether there are any is up to the machine's load
    assert cut_to(stored, types_of(today)) == types_of(stored)
