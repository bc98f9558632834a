"""Every output that holds arrays is saved as a file that NumPy opens."""

import dataclasses
from contextlib import closing
from pathlib import Path

import numpy as np
import torch
from support.running import cli, results_in

from omni_orchestrate import Result
from omni_orchestrate.cli.array_files import Arrays
from omni_orchestrate.cli.output_folder import OutputFolder
from omni_orchestrate.stages import Embedding, Hidden


def test_run_writes_the_codes_and_replaces_no_file_of_the_users(cluster, tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    Path("own.py").write_text(
        "import numpy as np\nfrom omni_orchestrate.stages import Frames\n"
        "def talk(text: str) -> Frames:\n    return Frames(np.arange(6).reshape(3, 2))\n"
    )
    Path("own.yaml").write_text("version: 1\nstages: {talk: {uses: 'own.py:talk'}}\noutputs: {codes: talk}\n")
    Path("in.txt").write_text("One\n")
    Path("000001~codes.npy").write_text("the user's")
    assert "000001~codes.npy is not a result" in cli("run", "own.yaml", "--input", "in.txt", "--out", ".").stderr
    assert cli("run", "own.yaml", "--input", "in.txt").returncode == 0
    assert results_in("out")[0]["outputs"] == {"codes": "000001~codes.npy"}
    assert np.load("out/000001~codes.npy").tolist() == [[0, 1], [2, 3], [4, 5]]


def test_tensors_keep_their_values_and_the_fields_around_them(tmp_path):
    states, vector = torch.randn(3, 2, 4).bfloat16(), np.array([0.5, np.nan], np.float32)
    outputs = {
        "hidden": Hidden(0, [1, 4], states),
        "embedding": Embedding(vector[:1], 7),
        "one": [vector],
        "many": [{"file": vector, "name": "a"}, {"file": vector[:1], "name": None}],
        "length": [8],
    }
    with closing(OutputFolder(tmp_path, exclusive=True)) as folder:
        saved = folder.write(Result(id="a", outputs=outputs))["outputs"]
        failed = folder.write(Result(id="b", error="broken", outputs=outputs))["outputs"]
    assert saved == {
        "hidden": "a~hidden.npz",
        "embedding": {"vector": [0.5], "tokens": 7, "file": "a~embedding.npy"},
        "one": "a~one.npy",
        "many": "a~many.npz",
        "length": [8],
    }
    hidden, many = (np.load(tmp_path / saved[name]) for name in ("hidden", "many"))
    assert torch.equal(torch.from_numpy(hidden["states"]), states.float()) and hidden["layers"].tolist() == [1, 4]
    assert (list(many), many["0.name"], many["1.file"].tolist()) == (["0.file", "0.name", "1.file"], "a", [0.5])
    np.testing.assert_array_equal(np.load(tmp_path / "a~one.npy"), vector, strict=True)
    assert np.load(tmp_path / "a~embedding.npy").tolist() == [0.5]
    assert failed["hidden"] is None and not list(tmp_path.glob("b*"))
    with closing(OutputFolder(tmp_path, exclusive=True)) as folder:
        assert folder.foreign_file("a", [], outputs) is None


def test_a_dataclass_with_slots_is_saved_by_its_fields():
    kind = dataclasses.make_dataclass("Pitch", ["hertz", "step"], slots=True)
    values = Arrays.of(kind(np.arange(3), 0.5)).values
    assert {name: array.tolist() for name, array in values.items()} == {"hertz": [0, 1, 2], "step": 0.5}
