"""The GPU's path against the references, on a real card and on a pretended one. The riskiest tests come last."""

import json
import random

import numpy as np
import pytest
import torch
from support import harness, one_codebook, tiny_pocket
from support.harness import hear_windows
from support.omni_reference import REQUESTS, answer
from support.pretend_cuda import pretend_cuda
from support.speech import (
    assert_same_sound,
    audio,
    codec,
    codes,
    decode,
    decoded,
    decoded_as_given,
    forced_logits,
    omni_talker,
    speak,
    spoken,
    think_for,
    tts_talker,
)
from support.tiny_csm import clip
from support.tiny_llms import alone, greedy, make_llm, prefilled, prompt, think, thinker, tokens
from support.tiny_tts import AUDIO_STRIDE, make_tts, recorded_answer
from support.tiny_tts import REQUESTS as TTS_REQUESTS
from support.traffic import extra_waits_under_traffic

from omni_orchestrate.stages import Setup, SetupError
from omni_orchestrate.stages.engine.replay import Replay
from omni_orchestrate.stages.listener.whisper import Whisper, Window
from omni_orchestrate.stages.loading.checkpoint import Checkpoint, Weights
from omni_orchestrate.stages.loading.devices import prepare_device
from omni_orchestrate.stages.options import ModelOptions

CUDA = torch.device("cuda")
EXACT = {"device": "cuda", "dtype": "float32"}
PLAIN, UNCAPTURED = EXACT | {"kernels": "torch"}, EXACT | {"cuda_graphs": False}
SMALL = {"max_batch": 3, "prefill_chunk": 7}  # so that there are few graphs to capture


@pytest.fixture
def pretended():
    with pretend_cuda() as device:
        yield device


@pytest.fixture(
    params=[
        pytest.param("real", marks=pytest.mark.gpu),
        pytest.param("pretended", marks=[pytest.mark.interpreted, pytest.mark.slow]),
    ]
)
def card(request):
    return request.param == "real" or request.getfixturevalue("pretended")


@pytest.fixture(scope="module")
def llm(tmp_path_factory):
    return (folder := tmp_path_factory.mktemp("llm")), make_llm(folder)


@pytest.fixture(scope="module")
def tts(tmp_path_factory):
    return make_tts(tmp_path_factory.mktemp("tts"))


@pytest.fixture(scope="module")
def answers(omni_checkpoint):
    return {name: answer(omni_checkpoint, name) for name in ("text", "penalty", "one spoken token", "both")}


def assert_tts_equals_the_makers(model, names, **options):
    talker, voice = tts_talker(model, **SMALL | options), codec(model, max_batch=2, **options)
    jobs = {name: speak(talker, TTS_REQUESTS["1b7"][name]) for name in names}
    harness.run(talker, *jobs.values())
    for name, job in jobs.items():
        frames, samples = recorded_answer("1b7", name)
        assert codes(job) == frames.tolist(), name
        assert_same_sound(decoded(voice, frames)[::AUDIO_STRIDE], samples)


def test_whisper_hears_a_batch_as_the_cpu_hears_each_window(card, tmp_path):
    config = {"model_type": "whisper", "d_model": 24, "encoder_layers": 1, "decoder_layers": 2}
    (tmp_path / "config.json").write_text(json.dumps(config))
    noise = np.random.default_rng(0).normal(0, 0.1, 40_000).astype(np.float32)
    windows = [Window(samples, pad_seconds=5) for samples in (noise[:1600], noise, noise[:4000])]
    cpu, gpu = (
        Whisper(Weights(Checkpoint(str(tmp_path)), device, torch.float32, random=True))
        for device in (torch.device("cpu"), CUDA)
    )
    for heard, window in zip(hear_windows(gpu, windows), windows, strict=True):
        (expected,) = hear_windows(cpu, [window])
        assert heard.ids and (heard.ids, heard.logprob) == (expected.ids, pytest.approx(expected.logprob, abs=1e-3))


@pytest.mark.interpreted
def test_the_pretended_device_catches_what_a_card_would(pretended):
    ones = torch.ones(2).to("cuda")
    with pytest.raises(RuntimeError, match="same device"):
        ones + torch.ones(2)
    with pytest.raises(TypeError, match="to numpy"):
        ones.numpy()
    early, event = ones.to("cpu", non_blocking=True), torch.cuda.Event()
    assert early.tolist() != [1, 1]
    event.synchronize()
    assert (early.tolist(), ones.sum().item(), pretended.counts["reads"]) == ([1, 1], 2, 2)


@pytest.mark.interpreted
def test_a_second_gpu_that_would_idle_is_named_with_the_remedy_and_cudnns_attention_is_off(pretended, caplog):
    torch.backends.cuda.enable_cudnn_sdp(True)
    prepare_device(Setup(options=None, name="talker", device="cuda", gpus=1))
    assert (caplog.text, torch.backends.cuda.cudnn_sdp_enabled()) == ("", False)
    prepare_device(Setup(options=None, name="talker", device="cuda", gpus=2))
    assert "'talker' holds 2 GPUs, but the native engine uses only the first. Set `gpus: 1` and `repl" in caplog.text


@pytest.mark.interpreted
def test_by_default_every_step_overlaps_the_last_while_requests_keep_arriving(tmp_path, pretended, monkeypatch):
    talker = tts_talker(make_tts(tmp_path, eos_gain=0), first_audio=True, max_batch=2, prefill_chunk=24, **UNCAPTURED)
    prepare, unread, jobs = talker.model.prepare, [], []
    monkeypatch.setattr(talker.model, "prepare", lambda rows: unread.append(pretended.unread) or prepare(rows))
    for seed, frames in enumerate([7, 2, 2]):
        jobs.append(speak(talker, {"text": "Ha."}, seed=seed, max_frames=frames))
        harness.run(talker, *jobs, steps=3)
    harness.run(talker, *jobs)
    assert [(len(codes(job)), len(harness.pieces(job, "first_audio"))) for job in jobs] == [(7, 1), (2, 1), (2, 1)]
    assert unread == [0, 0, 1, 1, 1, 1, 1]  # only an idle engine sends a first frame before it launches more


def test_triton_on_a_cpu_is_refused_by_name(llm, monkeypatch):
    monkeypatch.delenv("TRITON_INTERPRET", raising=False)
    with pytest.raises(SetupError, match="`kernels: triton` needs a GPU"):
        thinker(llm[0], kernels="triton")


@pytest.mark.slow
@pytest.mark.interpreted
def test_through_the_interpreted_kernels_tts_equals_the_makers(tts):
    talker = tts_talker(tts, kernels="triton", max_batch=1, prefill_chunk=16, overlap=True)
    frames, samples = recorded_answer("1b7", "plain")
    assert codes(spoken(talker, TTS_REQUESTS["1b7"]["plain"], max_frames=3)) == frames[:3].tolist()
    given = decoded(codec(tts, kernels="triton"), frames[:3])[::AUDIO_STRIDE]
    assert_same_sound(given, samples[: len(given)])


@pytest.mark.slow
@pytest.mark.interpreted
def test_through_the_interpreted_kernels_a_mixture_of_experts_equals_transformers(tmp_path):
    windows = {"use_sliding_window": True, "sliding_window": 9}
    reference = make_llm(
        tmp_path, "qwen3_moe", num_experts=4, num_experts_per_tok=2, moe_intermediate_size=24, **windows
    )
    stage = thinker(tmp_path, kernels="triton", max_batch=2, prefill_chunk=12)
    harness.run(stage, *(jobs := [think(stage, prompt(length, length), 3) for length in (3, 18)]))
    assert [tokens(job) for job in jobs] == [greedy(reference, job.request.token_ids, 3) for job in jobs]


def test_the_plain_path_equals_the_makers(tts, card):
    assert_tts_equals_the_makers(tts, ["plain"], **PLAIN)


def test_the_cache_is_sized_from_the_cards_memory_and_too_much_names_the_settings(llm, card):
    assert thinker(llm[0], cache_tokens=None, **UNCAPTURED, **SMALL).engine.context == 512
    with pytest.raises(SetupError, match="Lower `max_batch`"):
        thinker(llm[0], cache_tokens=None, memory_gib=1e-6, **UNCAPTURED, **SMALL)


@pytest.mark.parametrize("options", [UNCAPTURED, EXACT], ids=["uncaptured", "captured"])
def test_draws_and_hidden_states_under_chunks_preemption_and_shared_prefixes_equal_the_cpus(llm, card, options):
    gpu, cpu = thinker(llm[0], cache_tokens=96, **SMALL | options), thinker(llm[0])
    kinds = [{"temperature": 1.2, "top_p": 0.9, "repetition_penalty": 1.5, "logprobs": 2}, {}, {"temperature": 1}, {}]
    kinds[1]["wanted"] = ["tokens", "hidden"]
    jobs = [think(gpu, prompt(14, seed), 30, seed=seed, **settings) for seed, settings in enumerate(kinds)]
    harness.run(gpu, *jobs)
    assert gpu.engine.scheduler.preemptions
    twins = [alone(cpu, job.request.token_ids, 30, seed=job.seed, **kinds[job.seed]) for job in jobs]
    assert list(map(tokens, jobs)) == list(map(tokens, twins))
    given, expected = (harness.whole(pair[1], "hidden").states for pair in (jobs, twins))
    torch.testing.assert_close(given, expected, atol=1e-4, rtol=0)
    first, again = (alone(gpu, prompt(40, 9)) for _ in range(2))
    assert (prefilled(again), tokens(again)) == (8, tokens(first))


def test_captured_tts_in_float32_equals_the_makers(tts, card):
    assert_tts_equals_the_makers(tts, TTS_REQUESTS["1b7"].keys() - {"long"}, **EXACT)


@pytest.mark.slow
@pytest.mark.interpreted
def test_after_start_up_nothing_is_compiled_or_captured_and_a_frame_is_one_replay_and_one_read(tmp_path, pretended):
    model, chance, counts = make_tts(tmp_path, eos_gain=0), random.Random(0), pretended.counts
    talker = tts_talker(model, device="cuda", first_audio=True, **SMALL)
    voice, jobs = codec(model, device="cuda", max_batch=2), []
    at_start = counts["captures"], set(pretended.compiled)
    for seed in range(6):
        settings = chance.choice([{}, {"temperature": 0}, {"top_k": 0, "top_p": 0.5}, {"predictor_top_k": seed + 1}])
        jobs.append(speak(talker, {"text": "Ha " * (1 + 3 * seed)}, seed=seed, max_frames=2 + seed, **settings))
        harness.run(talker, *jobs, steps=3)
    harness.run(talker, *jobs)
    sounds = [decode(voice, codes(job) * 4, chunk_frames=chance.choice([3, 7, 27])) for job in jobs]
    harness.run(voice, *sounds)
    assert [len(audio(job)) for job in sounds] == [4 * 1920 * (2 + seed) for seed in range(6)]
    assert (counts["captures"], pretended.compiled) == at_start

    for seed in range(2):
        speak(talker, {"text": "Hi."}, seed=seed, max_frames=30)
    harness.run(talker, steps=9)
    counts.clear()
    harness.run(talker, steps=5)
    assert +counts == {"replays": 5, "reads": 5}
    decode(voice, np.zeros((25, 16)))
    counts.clear()
    voice.step()
    assert +counts == {"replays": 1, "reads": 1}


def test_captured_pocket_tts_in_float32_equals_transformers(tmp_path, card):
    model, voice = tiny_pocket.make_pocket(tmp_path), clip(1)
    expected, sound = tiny_pocket.answer(model, "Hi.", voice)
    talker = tts_talker(model, first_audio=True, max_batch=2, prefill_chunk=7, **EXACT)
    job = spoken(talker, {"text": "Hi.", "reference": {"audio": voice}}, temperature=0)
    np.testing.assert_allclose(frames := harness.whole(job, "frames").codes, expected, rtol=0, atol=1e-4)
    assert_same_sound(harness.whole(job, "first_audio").samples, sound[:1920])
    assert_same_sound(decoded_as_given(codec(model, max_batch=1, **EXACT), frames), sound)


def test_a_captured_talker_of_one_codebook_and_its_codec_that_looks_ahead_equal_plain_torch(monkeypatch, card):
    one_codebook.install(monkeypatch)
    expected, options = one_codebook.greedy("Hi.", 6), EXACT | {"weights": "random", "max_batch": 1}
    talker = tts_talker(one_codebook.MODEL, prefill_chunk=2, **options)
    assert codes(spoken(talker, {"text": "Hi."}, temperature=0, max_frames=6)) == expected
    sound = decoded_as_given(codec(one_codebook.MODEL, **options), np.array(expected))
    assert_same_sound(sound, one_codebook.decode_whole(np.array(expected)))


@pytest.mark.parametrize("mtp", ["eager", "deferred"])
def test_captured_omni_in_float32_equals_transformers(omni_checkpoint, answers, card, mtp):
    writer = thinker(omni_checkpoint, **EXACT, **SMALL)
    talker = omni_talker(omni_checkpoint, mtp=mtp, first_audio=True, **EXACT, **SMALL | {"max_batch": 2})
    thoughts = {name: think_for(writer, talker, REQUESTS[name]) for name in answers}
    harness.run(writer, *thoughts.values())
    jobs = {name: speak(talker, REQUESTS[name], thought) for name, thought in thoughts.items()}
    harness.run(talker, *jobs.values())
    for name, expected in answers.items():
        assert (tokens(thoughts[name]), codes(jobs[name])) == (expected.tokens, expected.codes), name
        assert_same_sound(harness.whole(jobs[name], "first_audio").samples, expected.audio[:1365])


def test_omni_in_bfloat16_stays_near_float32(omni_checkpoint, answers, card, monkeypatch):
    request, expected, states, logits = REQUESTS["both"], answers["both"], [], []
    for device in ("cpu", "cuda"):
        options = {"device": device, "cuda_graphs": False, "max_batch": 1}  # a graph would not call the forced picks
        writer, talker = thinker(omni_checkpoint, **options), omni_talker(omni_checkpoint, overlap=False, **options)
        harness.run(writer, thought := think_for(writer, talker, request))
        states.append((thought, harness.whole(thought, "hidden").states[:, 0].float()))

        def work(talker=talker):
            spoken(talker, request, states[0][0], max_frames=len(expected.codes))

        logits.append(forced_logits(monkeypatch, expected.codes, work))
    for exact, given in ([state for _, state in states], logits):
        assert ((given - exact).norm(dim=1) / exact.norm(dim=1)).median() < 0.04
    sound = decoded(codec(omni_checkpoint, device="cuda", max_batch=1), expected.codes)
    assert np.linalg.norm(sound - np.asarray(expected.audio)) < 0.1 * np.linalg.norm(sound)


def test_a_step_changes_its_state_once_a_call_and_a_replay_runs_no_python(card):
    total, runs = torch.zeros(1, device=CUDA), []
    step = Replay(
        lambda _, x: [runs.append(1) or total.add_(x) + 0], [torch.tensor(0.0)], CUDA, ModelOptions(max_batch=1)
    )
    step.prepare(["captured"])
    assert [step("captured", torch.tensor([value]))[0].view.item() for value in (1.0, 2.0, 4.0)] == [1, 3, 7]
    assert len(runs) == 2  # the warm-up, and the capture
    assert (step("other", torch.ones(1))[0].view.item(), len(runs), len(step.graphs)) == (8, 3, 1)


def test_a_failed_capture_ends_the_start_with_its_reason_and_the_option(card):
    step = Replay(lambda _, x: [x * x.sum().item()], [torch.tensor(0.0)], CUDA, ModelOptions(max_batch=1))
    with pytest.raises(SetupError, match=r"(?s)cannot be captured .* not permitted .*`cuda_graphs: false`"):
        step.prepare([None])


@pytest.mark.slow
@pytest.mark.interpreted
def test_with_prefill_and_first_audio_a_step_still_waits_for_the_gpu_only_once(tmp_path):
    assert extra_waits_under_traffic(tmp_path) == 0
