"""What users have stored must open in every later release."""

import shutil
from pathlib import Path

from running import cli, results_in

STORED = Path(__file__).parent / "fixtures/stored_v1"


def test_a_version_1_graph_resumes_its_stored_output_folder(cluster, tmp_path):
    out = shutil.copytree(STORED / "stored", tmp_path / "out")
    before = results_in(out)
    (jobs := tmp_path / "jobs.jsonl").write_text((STORED / "jobs.jsonl").read_text().replace("refuse", ""))
    done = cli("run", STORED / "graph.yaml", "--input", jobs, "--out", out, "--resume")
    assert (done.returncode, "2 requests are already done" in done.stderr) == (0, True), done.stderr
    *kept, redone = results_in(out)
    assert (kept, redone["id"], redone["text"]) == (before[:2], "bad", "X")
    for sound in (STORED / "stored").glob("*.wav"):
        assert (out / sound.name).read_bytes() == sound.read_bytes()
