"""The one decoder against transformers, its kernels against plain arithmetic, and checkpoints that are wrong."""

import json
import shutil

import numpy as np
import pytest
import torch
import torch.nn.functional as F
import transformers
from safetensors.torch import load_file, save_file
from support import harness
from support.engines import BOTH, opened
from support.tiny_llms import DEPTH, alone, greedy, make_llm, prompt, thinker, tokens

from omni_orchestrate.stages import RequestError, SetupError
from omni_orchestrate.stages.layers import kernels
from omni_orchestrate.stages.loading.checkpoint import Checkpoint, Weights
from omni_orchestrate.stages.thinker.stage import Thinker

EXPERTS = {"kind": "qwen3_moe", "num_experts": 6, "num_experts_per_tok": 2, "moe_intermediate_size": 24}
LLAMA3 = {"rope_type": "llama3", "factor": 8.0, "low_freq_factor": 1.0, "high_freq_factor": 4.0}
MSCALE = {"rope_type": "yarn", "factor": 4.0, "mscale": 2.0, "mscale_all_dim": 0.5, "truncate": False}
SHORT = {"original_max_position_embeddings": 128, "rope_theta": 5000.0}
WINDOW = {"use_sliding_window": True, "sliding_window": 7}
MODELS = {
    "llama": {"kind": "llama"},
    "llama, tied, with biases": {
        "kind": "llama",
        "tie_word_embeddings": True,
        "attention_bias": True,
        "mlp_bias": True,
    },
    "llama3 rope": {"kind": "llama", "rope_parameters": LLAMA3 | SHORT},
    "linear rope": {"kind": "llama", "rope_parameters": {"rope_type": "linear", "factor": 4.0, "rope_theta": 1e4}},
    "qwen2": {"kind": "qwen2"},
    "qwen3 in float32": {"kind": "qwen3", "dtype": torch.float32},
    "yarn rope": {"kind": "qwen3", "rope_parameters": {"rope_type": "yarn", "factor": 4.0} | SHORT},
    "yarn rope with mscale": {"kind": "qwen3", "rope_parameters": MSCALE | SHORT},
    "a window in the upper layers": {"kind": "qwen2", "max_window_layers": 1} | WINDOW,
    "a window in no layer": {"kind": "qwen3", "max_window_layers": DEPTH} | WINDOW,
    "a window with a mixture": EXPERTS | WINDOW,
    "experts one by one": EXPERTS | {"norm_topk_prob": True},
    "fused experts and a dense layer": EXPERTS | {"fused": True, "mlp_only_layers": [1]},
}


def change_config(folder, **changes):
    config = json.loads((folder / "config.json").read_text()) | changes
    (folder / "config.json").write_text(json.dumps({key: value for key, value in config.items() if value is not None}))


@pytest.fixture(scope="module")
def original(tmp_path_factory):
    make_llm(folder := tmp_path_factory.mktemp("qwen3"))
    return folder


@pytest.fixture
def folder(original, tmp_path):
    return shutil.copytree(original, tmp_path / "model")


@pytest.mark.parametrize("name", MODELS)
def test_tokens_and_every_layer_equal_transformers(tmp_path, name):
    reference, ids = make_llm(tmp_path, **MODELS[name]), prompt(40)
    if "experts" in name:
        assert ("model.layers.0.mlp.experts.gate_up_proj" in Checkpoint(str(tmp_path)).files) == ("fused" in name)
    stage = thinker(tmp_path, prefill_chunk=16, hidden_layers=list(range(DEPTH + 1)))
    job = alone(stage, ids, 10, wanted=["tokens", "hidden"])
    assert tokens(job) == greedy(reference, ids, 10)
    states = reference(torch.tensor([ids + tokens(job)[:-1]]), output_hidden_states=True).hidden_states
    torch.testing.assert_close(
        harness.whole(job, "hidden").states, torch.cat(states).transpose(0, 1), atol=1e-4, rtol=0
    )


def test_the_config_spelling_of_transformers_4_is_read(tmp_path):
    reference = make_llm(tmp_path, **MODELS["llama3 rope"])
    scaling = LLAMA3 | {"original_max_position_embeddings": 128}
    change_config(tmp_path, rope_parameters=None, rope_scaling=scaling, rope_theta=5000)
    assert tokens(alone(thinker(tmp_path), prompt(60), 12)) == greedy(reference, prompt(60), 12)


def test_a_window_is_found_without_layer_types_and_a_null_quantization_config_is_none(tmp_path):
    reference = make_llm(tmp_path, **MODELS["a window in the upper layers"])
    config = json.loads((tmp_path / "config.json").read_text()) | {"layer_types": None, "quantization_config": None}
    (tmp_path / "config.json").write_text(json.dumps(config))
    assert tokens(alone(thinker(tmp_path), prompt(30), 12)) == greedy(reference, prompt(30), 12)


@pytest.mark.parametrize("engine", BOTH)
def test_yarn_raises_the_context_and_a_stored_head_outranks_tying(tmp_path, engine):
    rope = {"rope_type": "yarn", "factor": 4.0} | SHORT
    reference = make_llm(tmp_path, rope_parameters=rope, max_position_embeddings=128, head_dim=32)
    change_config(tmp_path, tie_word_embeddings=True)
    with opened(Thinker, tmp_path, engine=engine, max_batch=2, memory_gib=0.05, context=4096) as stage:
        assert tokens(alone(stage, prompt(300), 8, wanted=["tokens"])) == greedy(reference, prompt(300), 8)
        with pytest.raises(RequestError, match="only 512 fit"):
            alone(stage, prompt(512), wanted=["tokens"])


def test_tied_weights_may_be_stored_as_the_head_alone(tmp_path):
    reference = make_llm(tmp_path, tie_word_embeddings=True)
    tensors = {name: tensor.clone() for name, tensor in load_file(tmp_path / "model.safetensors").items()}
    tensors["lm_head.weight"] = tensors.pop("model.embed_tokens.weight")
    save_file(tensors, tmp_path / "model.safetensors")
    assert tokens(alone(thinker(tmp_path), prompt(20))) == greedy(reference, prompt(20), 8)


def test_smollm2_greedy_tokens_and_text_equal_transformers():
    name, questions = "HuggingFaceTB/SmolLM2-135M-Instruct", ["Why is the sky blue?", "What is 2 + 2? Be brief."]
    stage = thinker(name)
    jobs = [harness.start(stage, question, max_tokens=16) for question in questions]
    harness.run(stage, *jobs)
    tokenizer = transformers.AutoTokenizer.from_pretrained(name)
    reference = transformers.AutoModelForCausalLM.from_pretrained(name, dtype=torch.float32)
    for question, job in zip(questions, jobs, strict=True):
        chat = [{"role": "user", "content": question}]
        inputs = tokenizer.apply_chat_template(chat, add_generation_prompt=True, return_tensors="pt")
        expected = reference.generate(**inputs, do_sample=False, max_new_tokens=16)[0, inputs.input_ids.shape[1] :]
        assert tokens(job) == expected.tolist()
        assert harness.whole(job, "text") == tokenizer.decode(expected, skip_special_tokens=True)


@pytest.mark.parametrize("dtype", ["bfloat16", "float16"])
def test_half_width_hidden_states_stay_near_float32(tmp_path, dtype):
    reference, ids = make_llm(tmp_path, tie_word_embeddings=True), prompt(30)
    job = alone(thinker(tmp_path, dtype=dtype), ids, 6, wanted=["tokens", "hidden"])
    states = harness.whole(job, "hidden").states[:, 0]
    expected = reference.model(torch.tensor([ids + tokens(job)[:-1]])).last_hidden_state[0]
    assert str(states.dtype) == f"torch.{dtype}"
    assert (states.float() - expected).norm() < 0.03 * expected.norm()


@pytest.fixture
def weights(original):
    return Weights(Checkpoint(str(original)), torch.device("cpu"), torch.float32)


def noise(*shape):
    return torch.randn(shape, generator=torch.Generator().manual_seed(sum(shape)))


@pytest.mark.parametrize("missing", [(), ("quantized",), ("quantized", "mkldnn")])
@pytest.mark.parametrize(
    "weight",
    [noise(70, 33), noise(70, 33).bfloat16(), (noise(70, 33) * 1e6).bfloat16(), (noise(70, 33) * 1e-7).bfloat16()],
    ids=["float32", "bfloat16", "too large for float16", "too small for float16"],
)
def test_every_linear_kernel_is_as_exact_as_float32(weights, weight, missing, monkeypatch):
    for namespace in missing:  # as in a build of torch that lacks these operators
        monkeypatch.setattr(torch.ops, namespace, object())
    monkeypatch.setattr(kernels, "_works", kernels._works.__wrapped__)
    monkeypatch.setattr(kernels, "_PACK_ELEMENTS", 1000)  # three parts
    bias = weight[:, 0].clone()
    multiply = kernels.linear(weights, weight, bias)
    for x in (noise(1, 33), noise(9, 33), noise(2, 5, 33), noise(33, 4).T):
        expected = F.linear(x.double(), weight.double(), bias.double())
        assert (multiply(x) - expected).abs().max() < 2e-6 * expected.abs().max()


@pytest.mark.parametrize(
    ("pack", "dtype", "operator"),
    [
        (kernels._half_packed, torch.bfloat16, "quantized::linear_dynamic_fp16"),
        (kernels._packed, torch.float32, "mkldnn::_linear_pointwise"),
    ],
)
def test_a_packed_kernel_is_used_where_torch_has_it(weights, pack, dtype, operator):
    if not kernels._works(pack):
        pytest.skip(f"this build of torch has no {operator}")
    multiply = kernels.linear(weights, noise(70, 33).to(dtype))
    with torch.autograd.profiler.profile() as profile:
        multiply(noise(2, 33))
    assert operator in {event.name for event in profile.function_events}


@pytest.mark.parametrize("chosen", [[0, 0, 2, 2, 2, 4], [3], [0, 1, 2, 3, 4]])
def test_grouped_experts_equal_looped_experts_and_the_formula(weights, chosen):
    gate_up, down, x = noise(5, 32, 24) / 5, noise(5, 24, 16) / 4, noise(len(chosen), 24)
    expected = [
        down[e] @ (F.silu(gate_up[e, :16] @ row) * (gate_up[e, 16:] @ row)) for e, row in zip(chosen, x, strict=True)
    ]
    for kind in (kernels.GroupedExperts, kernels.LoopedExperts):
        experts = kind(weights, 5, lambda index: (gate_up[index], down[index]))
        np.testing.assert_allclose(experts(x, torch.tensor(chosen)), torch.stack(expected), atol=1e-5)


def test_a_missing_or_misshapen_tensor_is_named(folder):
    name, tensors = "model.layers.1.self_attn.k_norm.weight", load_file(folder / "model.safetensors")
    tensors = {key: value.clone() for key, value in tensors.items()}
    save_file(tensors | {name: torch.ones(15)}, folder / "model.safetensors")
    with pytest.raises(SetupError, match=rf"{name} has shape \(15,\), but its config implies \(16,\)"):
        thinker(folder)
    del tensors[name]
    save_file(tensors, folder / "model.safetensors")
    with pytest.raises(SetupError, match=f"has no tensor {name}"):
        thinker(folder)


@pytest.mark.parametrize(
    ("file", "content", "message"),
    [
        ("model.safetensors", b"\x10" + bytes(40), "is damaged .* Download it again"),
        ("model.safetensors", None, "has no file model.safetensors"),
        ("model.safetensors.index.json", b'{"metadata": {}}', "has no `weight_map`"),
        ("config.json", b"[1", "is not a JSON object"),
        ("vocab.json", None, "has no tokenizer files"),
    ],
)
def test_a_damaged_or_absent_file_is_named(folder, file, content, message):
    (folder / file).write_bytes(content) if content else (folder / file).unlink()
    with pytest.raises(SetupError, match=message):
        thinker(folder)


@pytest.mark.parametrize(
    ("changes", "message"),
    [
        ({"model_type": "gpt2"}, "'gpt2'. The native thinker runs: llama.*`engine: vllm`.*`engine: openai`"),
        ({"quantization_config": {"bits": 4}}, "is quantised"),
        ({"hidden_size": None}, "missing required field `hidden_size`"),
        ({"hidden_act": "gelu"}, "hidden_act"),
        ({"rope_parameters": {"rope_type": "longrope"}}, "rope scaling 'longrope' is not supported"),
    ],
)
def test_a_model_that_would_run_wrongly_is_refused_at_start_up(folder, changes, message):
    change_config(folder, **changes)
    with pytest.raises(SetupError, match=message):
        thinker(folder)
