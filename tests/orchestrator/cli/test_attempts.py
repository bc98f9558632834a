"""`run --attempts` makes a row again when it is cut, stuck or rejected."""

import json
import signal
import subprocess
from contextlib import closing, nullcontext
from pathlib import Path
from types import SimpleNamespace
from unittest.mock import patch

import numpy as np
import pytest
import soundfile
from support.running import COMMAND, cli, results_in, until

from omni_orchestrate import Result
from omni_orchestrate.cli.arguments import make_parser
from omni_orchestrate.cli.output_folder import OutputFolder
from omni_orchestrate.cli.run import main
from omni_orchestrate.driver.request_plan import plan_request
from omni_orchestrate.errors import StageError, UsageError
from omni_orchestrate.graph.graph import Graph
from omni_orchestrate.stages import ErrorCode, Verdict
from omni_orchestrate.streams import Collector

STAGES = '''
import time
from pathlib import Path

import numpy as np

from omni_orchestrate import Request
from omni_orchestrate.stages import Audio, ErrorCode, Stage, Verdict
from omni_orchestrate.stages.errors import CodedError

HERE = Path(__file__).parent


class Voice(Stage):
    """Its sound is as long as the request's seed says. It ends as its text says while that seed is 1."""

    outputs = {"audio": Audio}

    def __init__(self, setup):
        with (HERE / "loads.txt").open("a") as file:
            print("loaded", file=file)

    def add(self, job):
        seed, text = job.request.seed, job.request.text
        if text == "wait" and seed != 1 and (HERE / "hold").exists():
            (HERE / "waiting").touch()
            time.sleep(600)
        job.emit("audio", Audio(np.full(100 + seed % 1000, 0.5, np.float32), 8000))
        if seed == 1 and text == "budget":
            job.cut_short(CodedError("too long", code=ErrorCode.SPEECH_CUT))
        else:
            job.finish(text if seed == 1 and text in ("length", "stuck") else "stop")


def judge(audio: Audio, request: Request) -> Verdict:
    if request.text == "bug":
        raise KeyError("a bug")
    is_bad = request.text == "never" or (request.text in ("once", "wait") and request.seed == 1)
    return Verdict(False, float("nan"), "it hums") if is_bad else Verdict(True, 0.9)
'''
GRAPH = """
version: 1
stages:
  voice: {uses: 'own.py:Voice'}
  judge: {uses: 'own.py:judge', inputs: [voice]}
outputs: {audio: voice, verdict: judge}
"""


@pytest.fixture(autouse=True)
def folder(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    Path("own.py").write_text(STAGES)
    Path("own.yaml").write_text(GRAPH)


def write_rows(*rows):
    Path("in.jsonl").write_text("".join(json.dumps(row) + "\n" for row in rows))


def by_id(out="out"):
    return {record["id"]: record for record in results_in(out)}


def reasons(record):
    return [attempt["reason"] for attempt in record["attempts"]]


def files(out="out"):
    return {str(path.relative_to(out)): path.read_bytes() for path in Path(out).rglob("*.wav*")}


def test_each_bad_ending_is_made_again_and_a_row_that_never_passes_keeps_its_audio_apart(cluster):
    texts = ["good", "length", "budget", "stuck", "once", "never", "bug"]
    write_rows(*({"id": text, "text": text, "seed": 1, "outputs": ["audio"]} for text in texts))
    done = cli("run", "own.yaml", "--input", "in.jsonl", "--attempts", 3, "--trace", "trace.json")
    records = by_id()
    assert (done.returncode, Path("loads.txt").read_text()) == (1, "loaded\n")
    assert {id: reasons(record) for id, record in records.items()} == {
        "good": ["passed"],
        "length": ["cut", "passed"],
        "budget": ["cut", "passed"],
        "stuck": ["stuck", "passed"],
        "once": ["rejected", "passed"],
        "never": ["rejected"] * 3,
        "bug": ["error"],
    }
    never, rejection = records["never"], "stage 'judge' rejected it: it hums"
    assert records["once"]["attempts"] == [
        {"seed": 1, "reason": "rejected", "stage": "judge", "score": None, "error": rejection},
        {"seed": records["once"]["seed"], "reason": "passed", "stage": None, "score": 0.9, "error": None},
    ]
    assert len({attempt["seed"] for attempt in never["attempts"]}) == 3
    assert [never[key] for key in ("error_code", "ended_by", "audio")] == ["rejected", "judge", None]
    assert set(files()) == {"failed/never.wav", *(f"{text}.wav" for text in texts[:5])}
    for record in (records[text] for text in texts[:6]):
        sound = soundfile.info(Path("out", record["audio"] or record["failed_audio"]))
        assert sound.frames == 100 + record["attempts"][-1]["seed"] % 1000
    assert f"in.jsonl:6: {rejection} (its audio is out/failed/never.wav)" in done.stderr
    traced = [event["args"]["name"] for event in json.loads(Path("trace.json").read_text()) if "name" in event["args"]]
    assert [traced.count(id) for id in texts] == [len(records[id]["attempts"]) for id in texts]


@pytest.mark.slow
def test_a_run_that_is_killed_between_attempts_resumes_to_the_same_results(cluster):
    write_rows({"text": "never"}, {"text": "good"}, {"text": "wait", "seed": 1}, {"text": "stuck", "seed": 1})
    command = ["run", "own.yaml", "--input", "in.jsonl", "--attempts", "2", "--concurrency", "1"]
    assert cli(*command, "--out", "whole").returncode == 1
    Path("hold").touch()
    with subprocess.Popen([*COMMAND, *command], stdout=subprocess.DEVNULL) as job:
        until(Path("waiting").exists)
        job.send_signal(signal.SIGKILL)
    Path("hold").unlink()
    assert (list(by_id()), cli(*command, "--resume").returncode) == (["000001", "000002"], 1)
    untimed = [{id: record | {"timings": None} for id, record in by_id(out).items()} for out in ("out", "whole")]
    assert (untimed[0], files(), len(results_in("out"))) == (untimed[1], files("whole"), 4)


def sound(id="a", **fields):
    audio, outputs = np.zeros(80, np.float32), fields.pop("outputs", {})
    outputs = outputs | {"audio": audio}
    return Result(id=id, audio=audio, sample_rate=8000, outputs=outputs, sample_rates={"audio": 8000}, **fields)


@pytest.fixture
def run(monkeypatch):
    """Runs the command with no Ray, and returns its exit status and its requests. Each ending is an attempt's."""

    def run(flags, *endings):
        asked = []

        def generate_many(requests):
            (request,), ending = requests, endings[len(asked)]
            asked.append(request)
            verdicts = [Verdict(True), Verdict(ending != "rejected")]  # as a stage that checks each sentence gives
            result = sound(request["id"], seed=request.get("seed"), verdict=verdicts[1], outputs={"verdict": verdicts})
            if ending in ("length", "content_filter"):
                result.finish_reason, result.ended_by = ending, "voice"
            return [result]

        pipeline = nullcontext(SimpleNamespace(generate_many=generate_many))
        monkeypatch.setattr("omni_orchestrate.cli.run.Pipeline", lambda *_, **__: pipeline)
        arguments = ["run", "own.yaml", "--input", "in.jsonl", "--concurrency", "1", *flags.split()]
        return main(make_parser().parse_args(arguments)), asked

    return run


def test_with_no_flag_a_rejected_row_fails_and_one_at_its_users_limit_does_not(run):
    write_rows({"id": "a", "text": "x"}, {"id": "b", "text": "x"})
    status, asked = run("", "rejected", "length")
    rejected, cut = results_in("out")
    assert (status, ["seed" in request for request in asked]) == (1, [False, False])
    assert (reasons(rejected), rejected["error"]) == (["rejected"], "stage 'judge' rejected it")
    assert (cut["finish_reason"], cut["error"], set(files())) == ("length", None, {"failed/a.wav", "b.wav"})


@pytest.mark.parametrize(("passed", "chosen"), [([True] * 3, "c"), ([False] * 3, "a"), ([True, False, False], "b")])
def test_of_several_verdicts_a_result_has_the_first_that_did_not_pass_or_else_the_last(passed, chosen):
    graph = Graph.load("own.yaml", {"outputs": dict.fromkeys("abc", "judge")})
    collector = Collector([edge for edge in plan_request(graph, "x").edges if edge.payload is Verdict])
    for name, has_passed in zip("abc", passed, strict=True):
        collector.push(name, Verdict(has_passed, reason=name), lambda: None)
    collector.finish(result := Result(id="x"), None)
    assert result.verdict.reason == chosen


def test_a_filtered_reply_is_not_made_again(run):
    write_rows({"text": "x"})
    assert run("--attempts 2", "content_filter")[0] == 0


def test_more_attempts_go_on_with_the_same_seeds_and_clear_the_failed_audio(run):
    write_rows({"id": "a", "text": "x"})
    status, before = run("--attempts 2", "rejected", "length")
    assert (status, by_id()["a"]["error_code"], set(files())) == (1, "speech_cut", {"failed/a.wav"})
    status, after = run("--attempts 5 --resume", "rejected", "length", "stop")
    assert (status, after[:2], len(results_in("out"))) == (0, before, 1)
    assert {path.name for path in Path("out").iterdir()} == {"a.wav", "results.jsonl"}
    assert run("--resume") == (0, [])


def test_seeds_are_the_same_in_every_release_and_neighbouring_rows_share_none(run):
    write_rows({"text": "x", "seed": 1}, {"text": "x", "seed": 2}, {"id": "a", "text": "x"})
    _, asked = run("--attempts 2", *["rejected"] * 6)
    # The first 31 bits of `printf 1/2 | sha256sum`, and so of 2/2 and a/1.
    assert [request["seed"] for request in asked[:5]] == [1, 0xD939926F >> 1, 2, 0x58C0E747 >> 1, 0x773232AB >> 1]


@pytest.mark.parametrize(("flags", "params"), [("--set stages.voice.params.seed=7", {}), ("", {"voice": {"seed": 7}})])
def test_a_stage_with_a_seed_of_its_own_gets_another_too(run, flags, params):
    write_rows({"id": "a", "text": "x", "params": params})
    _, asked = run(f"--attempts 3 {flags}", "rejected", "rejected", "stop")
    seeds = [request["params"]["voice"]["seed"] for request in asked[1:]]
    assert (asked[0]["params"], len({7, *seeds})) == (params, 3)
    recorded = [attempt.get("stage_seeds") for attempt in by_id()["a"]["attempts"]]
    assert recorded == [None, *({"voice": seed} for seed in seeds)]


def test_a_users_own_file_among_the_failed_is_never_replaced_or_removed(run):
    write_rows({"id": "a", "text": "x"})
    Path("out/failed").mkdir(parents=True)
    Path("out/failed/a.wav").write_text("a recording")
    with pytest.raises(UsageError, match=r"failed/a\.wav is not a result of this job"):
        run("--resume")
    Path("out/failed/a.wav").rename("out/failed/b.wav")
    assert [run("--resume", ending)[0] for ending in ("rejected", "stop")] == [1, 0]
    assert files()["failed/b.wav"] == b"a recording" and set(files()) == {"a.wav", "failed/b.wav"}


def test_failed_audio_whose_line_was_never_written_is_cleared():
    stuck = sound().fail(StageError("voice", "is stuck", code=ErrorCode.SPEECH_STUCK))
    with (
        closing(OutputFolder(Path("out"), exclusive=True)) as folder,
        patch.object(folder, "_append", side_effect=KeyboardInterrupt),
        pytest.raises(KeyboardInterrupt),
    ):
        folder.write(stuck)
    assert "failed/a.wav" in files()
    with closing(OutputFolder(Path("out"), exclusive=True)) as folder:
        assert folder.foreign_file("a", ["audio"]) is None
        folder.forget_unfinished()
    assert not list(Path("out").iterdir())


def test_a_stages_seed_is_that_of_the_first_release():
    plan = plan_request(Graph.load("own.yaml"), {"text": "x", "seed": 1})
    assert plan.stages["voice"].seed == 0xA6B121E5B8548583 >> 1  # the first 63 bits of `printf 1/voice | sha256sum`
