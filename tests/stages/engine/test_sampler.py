"""The sampler's draws, and the native thinker's params and input checks."""

import json
import shutil

import numpy as np
import pytest
import torch
from scipy import stats
from support.harness import outcome, pieces, run, start, whole
from support.noise import noise_key
from support.speech import assert_drawn_from
from support.tiny_llms import VOCABULARY, WIDTH, alone, greedy, make_llm, prompt, think, thinker, tokens
from transformers import AutoTokenizer, TemperatureLogitsWarper, TopKLogitsWarper, TopPLogitsWarper

from omni_orchestrate.stages import Request, RequestError
from omni_orchestrate.stages.engine import sampler
from omni_orchestrate.stages.engine.sampler import Sampling

LOGITS = torch.randn(1, 40, generator=torch.Generator().manual_seed(0)) * 1.5


@pytest.fixture(scope="module")
def folder(tmp_path_factory):
    return tmp_path_factory.mktemp("qwen3")


@pytest.fixture(scope="module")
def reference(folder):
    return make_llm(folder)


@pytest.fixture(scope="module")
def stage(folder, reference):
    return thinker(folder, max_batch=8)


def draws(sampling, keys, draw=0):
    plan, settings = sampler.plan([sampling], 40), sampler.settings([sampling] * len(keys))
    return sampler.pick(LOGITS.expand(len(keys), -1), plan, settings, torch.tensor(keys), draw).numpy()


@pytest.mark.parametrize("sampling", [Sampling(1), Sampling(0.6, 5), Sampling(1.5, 0, 0.7), Sampling(2, 12, 0.8)])
def test_draws_follow_transformers_distribution_over_seeds_and_over_positions(sampling):
    scores = TemperatureLogitsWarper(float(sampling.temperature))(None, LOGITS)
    scores = TopPLogitsWarper(sampling.top_p)(None, TopKLogitsWarper(sampling.top_k or 40)(None, scores))
    assert_drawn_from(draws(sampling, [noise_key(seed, 0) for seed in range(10_000)]), scores[0])
    assert_drawn_from(draws(sampling, [noise_key(7, position) for position in range(10_000)]), scores[0])


def test_a_generation_configs_top_k_of_minus_one_keeps_every_token():
    sampling = Sampling(1, 5).overridden({"top_k": -1})
    assert_drawn_from(draws(sampling, [noise_key(seed, 0) for seed in range(10_000)]), LOGITS[0])


def test_draws_are_independent_across_positions_seeds_and_codebooks():
    def at(position, draw=0, first_seed=0):
        return draws(Sampling(2, 5), [noise_key(first_seed + seed, position) for seed in range(5000)], draw)

    for other in (at(1), at(0, draw=1), at(0, first_seed=1)):
        assert stats.chi2_contingency(stats.contingency.crosstab(at(0), other).count).pvalue > 1e-3


def test_greedy_and_random_rows_share_a_batch_each_with_its_own_settings(stage, reference):
    ids, hot = prompt(12), {"temperature": 5}
    exact = [{}, hot | {"top_k": 1}, hot | {"top_p": 1e-6}, {"repetition_penalty": 0.2}]
    random = [hot, hot | {"top_k": 3}, hot | {"top_p": 0.5}, hot | {"seed": 1}]
    jobs = [think(stage, ids, 20, **settings) for settings in exact + random]
    run(stage, *jobs)
    assert {row.batch_size for job in jobs for row in pieces(job, "probe")} == {8}
    assert [tokens(job) for job in jobs[:3]] == [greedy(reference, ids, 20)] * 3
    assert tokens(jobs[3]) == greedy(reference, ids, 20, repetition_penalty=0.2)
    assert [tokens(job) for job in jobs[4:]] == [tokens(alone(stage, ids, 20, **settings)) for settings in random]
    assert len({tuple(tokens(job)) for job in jobs}) == 6


def test_log_probabilities_equal_transformers_and_each_row_gets_its_own_count(stage, reference):
    ids = prompt(9)
    three, own, none = jobs = [think(stage, ids, 5, logprobs=count, temperature=3) for count in (3, 0, None)]
    run(stage, *jobs)
    expected = reference(torch.tensor([ids + tokens(three)[:-1]])).logits[0, -5:].log_softmax(-1)
    for token, given, row in zip(tokens(three), whole(three, "tokens").logprobs, expected, strict=True):
        assert given == pytest.approx({id: row[id].item() for id in [token, *row.topk(3).indices.tolist()]}, abs=1e-4)
    assert [list(row) for row in whole(own, "tokens").logprobs] == [[token] for token in tokens(own)]
    assert whole(none, "tokens").logprobs == []


def test_stop_tokens_and_strings_end_the_reply_and_stay_out_of_its_text(stage, folder):
    decode, hot = AutoTokenizer.from_pretrained(folder).decode, {"temperature": 5}
    free = alone(stage, prompt(5), 80, **hot)
    ids, text = tokens(free), whole(free, "text")
    assert text == decode(ids, skip_special_tokens=True)
    end = ids.index(ids[20])
    job = alone(stage, prompt(5), 80, stop_token_ids=[ids[20]], **hot)
    assert (tokens(job), outcome(job)) == (ids[: end + 1], "stop")
    assert whole(job, "text") == decode(ids[:end], skip_special_tokens=True)
    stop = next(text[at : at + 2] for at in range(10, 70) if text[at : at + 2].isascii())
    job = alone(stage, prompt(5), 80, stop=["never said", stop], **hot)
    assert (whole(job, "text"), outcome(job)) == (text[: text.index(stop)], "stop")


@pytest.mark.parametrize("file", ["generation_config.json", "config.json", "tokenizer_config.json"])
def test_end_tokens_come_from_the_generation_config_the_config_and_the_tokenizer(stage, folder, tmp_path, file):
    ids = tokens(alone(stage, prompt(5), 3))
    word = AutoTokenizer.from_pretrained(folder).convert_ids_to_tokens(ids[-1])
    path = shutil.copytree(folder, tmp_path / "model") / file
    end = {"eos_token": word} if "tokenizer" in file else {"eos_token_id": [284, ids[-1]]}
    path.write_text(json.dumps(json.loads(path.read_text()) | end))
    job = alone(thinker(path.parent), prompt(5), ignore_eos=False)
    assert (tokens(job), outcome(job)) == (ids[: ids.index(ids[-1]) + 1], "stop")


def test_sampling_defaults_come_from_the_generation_config_and_params_override_them(stage, folder, tmp_path):
    defaults = {"temperature": 3.0, "top_k": 20, "top_p": 0.9, "repetition_penalty": 1.4}
    copy = shutil.copytree(folder, tmp_path / "model")
    (copy / "generation_config.json").write_text(json.dumps({"do_sample": True, **defaults}))
    sampling = thinker(copy)
    assert tokens(alone(sampling, prompt(5))) == tokens(alone(stage, prompt(5), **defaults))
    assert tokens(alone(sampling, prompt(5), top_k=0)) == tokens(alone(stage, prompt(5), **defaults | {"top_k": 0}))
    assert tokens(alone(sampling, prompt(5))) != tokens(alone(stage, prompt(5)))


@pytest.mark.parametrize(
    ("fields", "params", "message"),
    [
        ({"token_ids": [1, VOCABULARY]}, {}, r"`token_ids\[1\]` is 285, but ids run from 0 to 284"),
        ({"token_ids": []}, {}, "`token_ids` is empty"),
        ({"prompt_embeds": np.zeros((3, WIDTH + 1), np.float32)}, {}, r"`prompt_embeds` .*\(length, 48\)"),
        ({"prompt_embeds": torch.full((3, WIDTH), torch.nan)}, {}, "`prompt_embeds` holds NaN"),
        ({"messages": []}, {}, "`messages` is empty"),
        ({"messages": [{"role": "usr", "content": "x"}]}, {}, r"`messages\[0\].role` .* Did you mean 'user'"),
        ({"messages": [{"role": "user", "content": 3}]}, {}, r"`messages\[0\].content` must be text"),
        ({"messages": [{"role": "user", "content": [{"type": "video_url"}]}]}, {}, "needs `video_url`"),
        ({"text": "x" * 600}, {}, "only 512 fit"),
        ({"text": "x"}, {"lora": "poet"}, "`lora` needs `engine: vllm`"),
    ],
)
def test_bad_input_fails_that_request_only_with_the_field_and_the_cause(stage, reference, fields, params, message):
    good = think(stage, prompt(7), 4)
    stage.step()
    with pytest.raises(RequestError, match=message):
        start(stage, Request(**fields), **params)
    run(stage, good)
    assert tokens(good) == greedy(reference, prompt(7), 4)


def test_a_generation_config_without_sampling_is_greedy_for_its_own_prefix_alone():
    config = {"temperature": 0.7, "depth_temperature": 0.5, "depth_do_sample": False}
    assert sampler.Sampling(1).overridden(config).temperature == 0.7
    assert sampler.Sampling(1).overridden(config, "depth_").greedy
