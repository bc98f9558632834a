"""The CPU kernels on other machines: with another instruction set, a read-only home, or threads that do not come."""

import os
import subprocess
import sys
from pathlib import Path

import pytest

from omni_orchestrate.stages.layers.cpu import instruction_sets

FEATURES = {
    "Avx512Vnni": "+avx512vnni,+avx512bw",
    "AvxVnni": "+avxvnni,+avx2,+fma",
    "Avx2": "+avx2,+fma",
    "Portable": "",
}
EMBED = """
import torch
from omni_orchestrate.stages.layers.cpu import pointwise
torch.set_num_threads(4)
assert pointwise.Embedding(table := torch.eye(300))(torch.arange(300)).equal(table)
print(pointwise._embed._code.cache_hits)
"""
pytestmark = pytest.mark.slow


def python(*arguments, **environment):
    inherited = {name: value for name, value in os.environ.items() if name != "XDG_CACHE_HOME"}
    done = subprocess.run([sys.executable, *arguments], env=inherited | environment, capture_output=True, text=True)
    assert done.returncode == 0, done.stdout + done.stderr
    return done


@pytest.mark.parametrize("name", [name for name in FEATURES if name != type(instruction_sets.TARGET).__name__])
def test_every_instruction_set_that_this_cpu_has_passes_the_kernels_tests(name):
    if not set(filter(None, FEATURES[name].split(","))) <= set(instruction_sets.FEATURES.split(",")):
        pytest.skip("this CPU lacks it")
    cpu = {"NUMBA_CPU_NAME": "generic", "NUMBA_CPU_FEATURES": FEATURES[name]}
    assert f".{name} " in python("-c", f"import {instruction_sets.__name__} as i; print(i.TARGET)", **cpu).stdout
    python("-m", "pytest", Path(__file__).with_name("test_cpu_kernels.py"), **cpu)


def test_a_second_start_compiles_nothing_also_under_a_home_that_cannot_be_written(tmp_path):
    (tmp_path / "file").touch()  # root may write anywhere, but not below a file
    for home, folder in (
        (tmp_path, ".cache/omni-orchestrate/kernels"),
        (tmp_path / "file", f"omni-kernels-{os.getuid()}"),
    ):
        assert [python("-c", EMBED, HOME=str(home), TMPDIR=str(tmp_path)).stdout for _ in range(2)] == ["0\n", "1\n"]
        assert list((tmp_path / folder).rglob("*.nbc"))


def test_a_folder_that_others_can_write_is_not_used(tmp_path):
    (tmp_path / "file").touch()
    (shared := tmp_path / f"omni-kernels-{os.getuid()}").mkdir()
    shared.chmod(0o777)
    done = python("-c", EMBED, HOME=str(tmp_path / "file"), TMPDIR=str(tmp_path))
    assert ("Set XDG_CACHE_HOME" in done.stderr, list(shared.iterdir())) == (True, [])


def test_one_thread_does_the_work_of_those_that_do_not_come():
    python("-c", EMBED, OMP_THREAD_LIMIT="1")
