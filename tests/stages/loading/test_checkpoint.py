"""What reading a checkpoint costs, counted in calls."""

import json
from pathlib import Path
from unittest import mock

import pytest
import torch
from safetensors.torch import save_file

from omni_orchestrate.stages import SetupError
from omni_orchestrate.stages.loading import shard
from omni_orchestrate.stages.loading.checkpoint import Checkpoint, Weights


def test_each_shard_is_opened_once_and_its_pages_leave_with_each_tensor(tmp_path):
    dtypes = [torch.bfloat16, torch.float32, torch.float16, torch.int64, torch.bool]
    tensors = {f"t{rows}": torch.arange(rows * 99).view(rows, 99).to(dtypes[rows % 5]) for rows in range(40)}
    tensors["scalar"] = torch.tensor(2.5)
    files = {name: f"{index % 2}.safetensors" for index, name in enumerate(tensors)}
    for file in set(files.values()):
        save_file({name: tensors[name] for name in tensors if files[name] == file}, tmp_path / file, {"format": "pt"})
    (tmp_path / "model.safetensors.index.json").write_text(json.dumps({"weight_map": files}))
    (tmp_path / "config.json").write_text("{}")
    with mock.patch.object(shard, "safe_open", wraps=shard.safe_open) as opened:
        source = Checkpoint(str(tmp_path))
        torch.testing.assert_close({name: source.read(name) for name in tensors}, tensors)
    assert opened.call_count == 2
    assert str(tmp_path) not in Path("/proc/self/maps").read_text()


def test_a_tensor_that_cannot_be_read_is_named_with_the_cause(tmp_path):
    save_file({"narrow": torch.ones(4).to(torch.float8_e4m3fn)}, tmp_path / "0.safetensors")
    files = dict.fromkeys(["narrow", "lost"], "0.safetensors")
    (tmp_path / "model.safetensors.index.json").write_text(json.dumps({"weight_map": files}))
    (tmp_path / "config.json").write_text("{}")
    for name, cause in {
        "narrow": "only plain weights",
        "lost": "no tensor lost in 0",
        "other": "no tensor other",
    }.items():
        with pytest.raises(SetupError, match=cause):
            Checkpoint(str(tmp_path)).read(name)


def test_a_large_random_matrix_has_the_scale_and_the_rank_of_a_drawn_one(tmp_path):
    (tmp_path / "config.json").write_text("{}")
    weights = Weights(Checkpoint(str(tmp_path)), torch.device("cpu"), torch.float32, random=True)
    matrix = weights.get("a", 256, 1024)
    strengths = torch.linalg.svdvals(matrix)  # of a drawn one: from 0.5 to 1.5
    assert 0.4 < strengths.min() < strengths.max() < 1.6
    assert torch.equal(matrix, weights.get("a", 256, 1024))
    assert not torch.equal(matrix, weights.get("b", 256, 1024))
