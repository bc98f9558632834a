"""Rounded weights: the rounding against plain arithmetic, and the compiled decoder against transformers."""

import errno
import subprocess
import sys
import tempfile

import psutil
import pytest
import torch
import torch.nn.functional as F
from support import harness
from support.engines import state_error, states_of
from support.tiny_llms import DEPTH, alone, greedy, make_llm, prefilled, prompt, think, thinker, tokens

from omni_orchestrate.stages import SetupError
from omni_orchestrate.stages.engine import kv_cache
from omni_orchestrate.stages.layers import onnx_graph
from omni_orchestrate.stages.layers.rounding import rotation, round_to_int4, round_to_int8
from omni_orchestrate.stages.loading.checkpoint import Checkpoint, Weights

LAYERS = list(range(DEPTH + 1))
STATES = ["tokens", "hidden", "probe"]


def noise(*shape):
    return torch.randn(shape, generator=torch.Generator().manual_seed(sum(shape)))


def restored(weight, bits):
    """What the rounded weight stands for, read as ONNX Runtime documents its format."""
    if bits == 8:
        levels, scales = round_to_int8(weight)
        left, right = rotation(weight.shape[1])
        return (left.T @ (levels * scales).T.reshape(-1, len(left), len(right)) @ right.T).flatten(1)
    pairs, scales = round_to_int4(weight)
    levels = torch.stack([pairs & 15, pairs >> 4], -1).flatten(-2)
    return ((levels.float() - 8) * scales[..., None]).flatten(1)[:, : weight.shape[1]]


def unrounded(graph, x, weight, bias, bits):
    product = graph.node("MatMul", x, graph.constant(weight.T))
    return product if bias is None else graph.node("Add", product, graph.constant(bias))


@pytest.fixture(scope="module")
def llm(tmp_path_factory):
    return (folder := tmp_path_factory.mktemp("qwen3")), make_llm(folder)


@pytest.mark.parametrize("columns", [5, 96, 192, 1024])
def test_int4_errs_little_in_every_group_however_large_its_neighbours(columns):
    weight, most = noise(300, columns), 0.095
    weight[0], weight[1], weight[2, :128] = 0, weight[1].abs(), weight[2, :128] * 1e4
    error = restored(weight, 4) - weight
    assert not error[0].any()
    assert error[3:].norm() < most * weight[3:].norm()
    assert error[1].norm() < 2 * most * weight[1].norm()
    assert error[2, 128:].norm() <= 2 * most * weight[2, 128:].norm()


@pytest.mark.parametrize("columns", [5, 96, 192, 1024])
def test_int8_errs_little_in_every_row_however_large_its_neighbours(columns):
    weight = noise(300, columns)
    weight[0], weight[1], weight[2] = 0, weight[1].abs(), weight[2] * 1e4
    error = restored(weight, 8) - weight
    assert not error[0].any()
    assert error[3:].norm() < 0.011 * weight[3:].norm()
    assert (error[1:].norm(dim=1) < 0.016 * weight[1:].norm(dim=1)).all()


@pytest.mark.parametrize("columns", [1, 5, 97, 960, 1024])
def test_an_int8_product_errs_little_with_outliers_constants_and_waves(columns):
    """Noise errs by 1.3%. A constant errs by up to twice that, because its rotation has longer tails."""
    rows = noise(40, columns)
    rows[0, 0], rows[1], rows[2], rows[3] = 1e4, 3, torch.arange(columns).cos(), rows[3].abs()
    plain = noise(300, columns)
    for x, weight in ((rows, plain), (plain, rows)):
        expected = x @ weight.T
        error, axis = onnx_graph.rounded_linear(weight, None, 8)(x) - expected, int(x is rows)
        assert (error.norm(dim=axis) / expected.norm(dim=axis)).max() < 0.03


def test_int8_does_not_saturate_where_the_input_matches_the_weight():
    """Its largest levels then meet, which would overflow the 16 bits that AVX2 adds them in."""
    left, right = rotation(256)
    weight = (left.T @ noise(20, 16, 16).sign() @ right.T).flatten(1)
    assert torch.allclose(onnx_graph.rounded_linear(weight, None, 8)(weight).diag(), torch.tensor(256.0), rtol=0.01)


def test_int8_keeps_a_row_of_zeros_and_a_row_that_overflowed_to_themselves():
    weight, x = noise(70, 200), noise(3, 200)
    weight[0], x[0], x[1, 5] = 0, 0, torch.nan
    y = onnx_graph.rounded_linear(weight, None, 8)(x)
    assert (y[0].any(), y[1].isnan().all(), y[2, 0]) == (False, True, 0)
    assert state_error(y[2:], x[2:] @ weight.T) < 0.02


@pytest.mark.parametrize("bits", [8, 4])
def test_no_scale_spans_two_rows_of_a_batch(bits):
    weight, bias, x = noise(70, 200), noise(70), noise(5, 200)
    multiply = onnx_graph.rounded_linear(weight, bias, bits)
    assert state_error(multiply(x), F.linear(x, restored(weight, bits), bias)) < 0.01
    loud = torch.cat([x[:1], x[1:] * 1e6])
    assert torch.equal(multiply(loud)[0], multiply(x)[0])


@pytest.mark.parametrize(
    ("bits", "model"),
    [
        (8, {"kind": "qwen3", "rope_parameters": {"rope_type": "yarn", "factor": 4.0, "rope_theta": 5e3}}),
        (4, {"kind": "qwen2", "use_sliding_window": True, "sliding_window": 7, "max_window_layers": 1}),
        (4, {"kind": "llama", "attention_bias": True, "mlp_bias": True}),
    ],
)
def test_but_for_its_rounding_the_compiled_decoder_equals_transformers(tmp_path, monkeypatch, bits, model):
    monkeypatch.setattr(onnx_graph.OnnxGraph, "linear", unrounded)
    monkeypatch.setattr(kv_cache, "_MOST_SCORES", 200)  # so that a prefill chunk takes several runs
    reference = make_llm(tmp_path, **model)
    stage = thinker(tmp_path, quantization=f"int{bits}", prefill_chunk=24, hidden_layers=LAYERS)
    prompts = [prompt(length, length) for length in (40, 3, 17)]  # three rows, so that one is padding
    jobs = [think(stage, ids, 10, wanted=STATES) for ids in prompts]
    harness.run(stage, *jobs)
    for ids, job in zip(prompts, jobs, strict=True):
        assert tokens(job) == greedy(reference, ids, 10)
        expected = states_of(reference, ids + tokens(job)[:-1], LAYERS)
        assert state_error(harness.whole(job, "hidden").states, expected) < 1e-4


def test_int8_stays_near_float32_through_preemption_and_the_prefix_cache(llm):
    folder, reference = llm
    stage = thinker(folder, quantization="int8", cache_tokens=96)
    prompts = [prompt(30, seed) for seed in range(3)]
    jobs = [think(stage, ids, 30, wanted=STATES) for ids in prompts]
    harness.run(stage, *jobs)
    assert max(map(prefilled, jobs)) > 30
    for ids, job in zip(prompts, jobs, strict=True):
        expected = states_of(reference, ids + tokens(job)[:-1], [-1])
        assert 0 < state_error(harness.whole(job, "hidden").states, expected) < 0.06
    first, again = (alone(stage, prompt(40)) for _ in range(2))
    assert (prefilled(again), tokens(again)) == (8, tokens(first))


def test_what_cannot_be_rounded_is_refused_by_name(llm, tmp_path):
    with pytest.raises(
        SetupError, match="`quantization: int8` computes in float32, so it cannot have `dtype: bfloat16`"
    ):
        thinker(llm[0], quantization="int8", dtype="bfloat16")
    with pytest.raises(SetupError, match="`quantization: int4` runs only on a CPU, but the stage is on cuda"):
        Weights(Checkpoint(str(llm[0])), torch.device("cuda"), torch.float32).rounded("int4")
    make_llm(tmp_path, "qwen3_moe", num_experts=4, num_experts_per_tok=2, moe_intermediate_size=24)
    with pytest.raises(SetupError, match=r"`quantization` cannot round .* a mixture of experts"):
        thinker(tmp_path, quantization="int8")


@pytest.mark.skipif(sys.platform != "linux", reason="it reads the process's mappings")
@pytest.mark.parametrize(("bits", "scales"), [(8, 2048), (4, 2048 * 32)])
def test_a_session_holds_only_its_scales_of_the_temporary_folders_room(tmp_path, monkeypatch, bits, scales):
    monkeypatch.setattr(tempfile, "tempdir", str(tmp_path))
    weight = noise(2048, 1024)
    with onnx_graph.building() as graph:
        session = graph.session({"x": (onnx_graph.FLOAT, [1, 1, 1024])}, [graph.linear("x", weight, None, bits)])
        sizes = {str(file): file.stat().st_size for file in tmp_path.glob("*/*")}
    session.run(None, {"x": noise(1, 1, 1024).numpy()})
    held = {mapping.path for mapping in psutil.Process().memory_maps()} & sizes.keys()
    assert sum(sizes[path] for path in held) <= 4 * scales < sum(sizes.values()) / 4


def test_a_full_disk_is_named():
    with pytest.raises(SetupError, match=r"needs room .* Set TMPDIR"), onnx_graph.building():
        raise OSError(errno.ENOSPC, "No space left on device")


@pytest.mark.slow
def test_the_files_of_a_killed_load_are_removed_by_the_next_and_a_live_ones_are_not(tmp_path, monkeypatch):
    monkeypatch.setenv("TMPDIR", str(tmp_path))
    monkeypatch.setattr(tempfile, "tempdir", str(tmp_path))
    script = f"from {onnx_graph.__name__} import building\nwith building(): input('loading\\n')"
    with subprocess.Popen([sys.executable, "-c", script], stdin=subprocess.PIPE, stdout=subprocess.PIPE) as loader:
        assert loader.stdout.readline() == b"loading\n"
        onnx_graph.rounded_linear(noise(4, 32), None, 8)
        assert len(list(tmp_path.glob("omni-*"))) == 1
        loader.kill()
    onnx_graph.rounded_linear(noise(4, 32), None, 8)
    assert not list(tmp_path.glob("omni-*"))
