"""`run --resume` knows what a folder was made from. Release 45456bc wrote the stored folders."""

import shutil
from contextlib import closing, nullcontext
from pathlib import Path
from types import SimpleNamespace

import pytest
from support.running import TESTS, results_in, toy_graph

from omni_orchestrate import Result
from omni_orchestrate.cli.arguments import make_parser
from omni_orchestrate.cli.graph_argument import load_graph
from omni_orchestrate.cli.output_folder import OutputFolder
from omni_orchestrate.cli.provenance import differences, provenance
from omni_orchestrate.cli.run import main
from omni_orchestrate.errors import UsageError

STORED = TESTS / "fixtures/stored_book"


def digests(*flags, graph="voice_chat"):
    arguments = make_parser().parse_args(["run", graph, *flags])
    return provenance(load_graph(arguments), arguments)


@pytest.mark.parametrize(
    ("flags", "changed"),
    [
        ("--set stages.talker.replicas=2 --set stages.codec.threads=4 --set device=cpu", ""),
        ("--set stages.thinker.memory_gib=2 --set stages.codec.max_chunk=96 --set limits.requests=5", ""),
        ("--set stages.talker.params.speed=1.0 --set stages.thinker.params.temperature=0.0 --concurrency 2", ""),
        ("--set stages.talker.params.speed=1.2", "stage 'talker'"),
        ("--set stages.thinker.quantization=int8 --set stages.codec.gain=2", "stage 'thinker', stage 'codec'"),
        ("--set model=rhasspy/piper-voices/en_US-john-medium", "stage 'talker', stage 'codec'"),
        ("--set outputs.text=null --voice john", "the outputs, --voice"),
    ],
)
def test_only_what_alters_a_result_is_a_change(flags, changed):
    assert differences(digests(), digests(*flags.split())) == changed


def test_a_model_on_disk_may_move_but_not_be_replaced(tmp_path):
    def of(folder, weights):
        (tmp_path / folder).mkdir(exist_ok=True)
        (tmp_path / folder / "voice.onnx").write_bytes(weights)
        return digests("--set", f"model={tmp_path / folder}", graph="piper_tts")

    assert of("here", b"one") == of("there", b"one") != of("there", b"two")


@pytest.fixture
def run(tmp_path, monkeypatch):
    """Runs the command with no Ray, and gives its exit status and the texts that it asked for."""
    monkeypatch.chdir(tmp_path)
    graph, asked = toy_graph(tmp_path, {"upper": {"uses": "upper"}}, {"text": "upper"}), []

    def generate_many(requests):
        asked.extend(request["text"] for request in requests)
        return [Result(id=request["id"], text=request["text"].upper()) for request in requests]

    pipeline = nullcontext(SimpleNamespace(generate_many=generate_many))
    monkeypatch.setattr("omni_orchestrate.cli.run.Pipeline", lambda *_, **__: pipeline)

    def run(flags):
        asked.clear()
        return main(make_parser().parse_args(["run", str(graph), "--concurrency", "1", *flags.split()])), asked

    return run


@pytest.mark.parametrize("change", ["--set stages.upper.params.seed=3", "--voice john"])
def test_another_graph_or_voice_is_refused_unless_all_is_done_again(run, change):
    Path("in.txt").write_text("one\n")
    assert run("--input in.txt") == (0, ["one"])
    Path("in.txt").write_text("one\ntwo\n")
    with pytest.raises(UsageError, match=r"another graph.*(stage 'upper'|--voice).*--redo-changed"):
        run(f"--input in.txt --resume {change}")
    assert run("--input in.txt --resume --set stages.upper.replicas=2") == (0, ["two"])
    assert run(f"--input in.txt --redo-changed {change}") == (0, ["one", "two"])
    assert run(f"--input in.txt --resume {change}") == (0, [])
    first, second = results_in("out")
    assert first["graph"] == second["graph"]


def test_a_folder_that_is_half_made_again_is_never_taken_for_whole(run):
    Path("in.txt").write_text("one\ntwo\n")
    Path("half.txt").write_text("one\n")
    run("--input in.txt")
    run("--input half.txt --redo-changed --set stages.upper.params.seed=3")
    assert run("--input in.txt --resume --set stages.upper.params.seed=3") == (1, [])
    assert "by another graph" in results_in("out")[-1]["error"]


def test_a_result_that_is_cut_short_as_another_graphs_replaces_it_is_not_done(tmp_path):
    with closing(OutputFolder(tmp_path, exclusive=True, subtitles="srt")) as folder:
        folder.write(Result(id="a"), request="same", graph={"talker": "old"})
    with closing(OutputFolder(tmp_path, exclusive=True, subtitles="srt")) as folder:
        folder._append = lambda _: (_ for _ in ()).throw(KeyboardInterrupt)
        with pytest.raises(KeyboardInterrupt):
            folder.write(Result(id="a"), request="same", graph={"talker": "new"})
    with closing(OutputFolder(tmp_path, exclusive=True)) as folder:
        assert not folder.done


def test_a_stored_folder_of_passages_resumes_with_its_ids(run, capsys):
    shutil.copy(STORED / "book.md", ".")
    before = results_in(shutil.copytree(STORED / "markdown", "out"))
    assert run("--input book.md --resume") == (0, ["Unconfirmed."])
    assert results_in("out")[:4] == before and "2 of them are now read differently" in capsys.readouterr().err
    assert run("--input book.md --redo-changed") == (0, ["The tide turned.", "1984. That was the year we left."])
    texts = [record["text"][:8] for record in sorted(results_in("out"), key=lambda record: f"{record['id']}.wav")]
    assert texts == ["THE CROS", "THE TIDE", "UNCONFIR", "1984. TH", "THE BOAT"]
    assert run("--input book.md --resume") == (0, [])


def test_a_stored_folder_of_passages_keeps_its_ids_after_all_are_made_again(run):
    shutil.copy(STORED / "book.md", ".")
    shutil.copytree(STORED / "markdown", "out")
    status, asked = run("--input book.md --redo-changed --voice john")
    assert (status, len(asked)) == (0, 5)
    assert run("--input book.md --resume --voice john") == (0, [])
    run("--input book.md --redo-changed --voice amy")
    assert [record["id"] for record in results_in("out")] == ["000001", "000002", "000002_001", "000003", "000004"]


def test_a_stored_folder_of_a_lone_listener_resumes(tmp_path, monkeypatch):
    monkeypatch.chdir(shutil.copytree(TESTS / "fixtures/stored_listener", tmp_path / "job"))
    monkeypatch.setattr("omni_orchestrate.cli.run.Pipeline", None)  # nothing is left to do
    before, command = results_in("heard"), "run listen.yaml --input files.csv --out heard --resume"
    assert (main(make_parser().parse_args(command.split())), results_in("heard")) == (0, before)


def test_a_stored_folder_of_lines_resumes_as_text_alone(run):
    shutil.copy(STORED / "book.md", ".")
    before = results_in(shutil.copytree(STORED / "text", "out"))
    with pytest.raises(UsageError, match="--format text"):
        run("--input book.md --resume")
    assert run("--input book.md --resume --format text") == (0, [])
    assert results_in("out") == before


def test_a_ray_job_may_not_write_to_rays_copy_of_its_folder(run, tmp_path, monkeypatch):
    (copy := tmp_path / "session/runtime_resources/working_dir_files/_ray_pkg_1").mkdir(parents=True)
    monkeypatch.chdir(copy)
    for flags, named in (("", "--out out"), (f"--out {tmp_path}/kept --trace t.json", "--trace t.json")):
        with pytest.raises(UsageError, match=f"{named} is in Ray's copy"):
            run(f"--text one {flags}")
    assert run(f"--text one --out {tmp_path}/kept") == (0, ["one"]) and not list(copy.iterdir())
