"""The thinker on a real vLLM, against transformers."""

import json

import pytest
import torch
import transformers
from safetensors.torch import save_file
from support import harness
from support.engines import SMOL, opened, state_error, states_of
from support.tiny_llms import WIDTH, greedy, make_llm, prompt, think, tokens

from omni_orchestrate.stages import HiddenAsk, Request, RequestError, SetupError, Tokens
from omni_orchestrate.stages.thinker.stage import Thinker

pytestmark = pytest.mark.vllm

PLAIN, WITH_STATES = ("tokens", "text"), ("tokens", "text", "hidden")
LAYERS = [0, 2, 3]
BLOCK = 32


@pytest.fixture(scope="module")
def folder(tmp_path_factory):
    return tmp_path_factory.mktemp("llm")


@pytest.fixture(scope="module")
def model(folder):
    return make_llm(folder, "llama", head_dim=32)  # the least that vLLM's CPU attention takes


def finished(stage, ids, count=8, wanted=PLAIN, **rest):
    harness.run(stage, job := think(stage, ids, count, wanted=wanted, **rest))
    return job


def write_adapter(out, model):
    """Returns the changes that it makes to the model's weights."""
    rank, generator, tensors, changes = 4, torch.Generator().manual_seed(0), {}, {}
    for name, weight in model.named_parameters():
        if name.endswith(("v_proj.weight", "down_proj.weight")):
            down = 0.2 * torch.randn(rank, weight.shape[1], generator=generator)
            up = 0.2 * torch.randn(weight.shape[0], rank, generator=generator)
            stem = f"base_model.model.{name.removesuffix('.weight')}"
            tensors |= {f"{stem}.lora_A.weight": down, f"{stem}.lora_B.weight": up}
            changes[name] = 2 * up @ down
    save_file(tensors, out / "adapter_model.safetensors")
    config = {"peft_type": "LORA", "r": rank, "lora_alpha": 2 * rank, "target_modules": ["v_proj", "down_proj"]}
    (out / "adapter_config.json").write_text(json.dumps(config))
    return changes


class TestWithoutHiddenStates:
    @pytest.fixture(scope="class")
    @staticmethod
    def adapted(tmp_path_factory, folder, model):
        """An adapter's folder, and transformers' model with that adapter merged in."""
        out = tmp_path_factory.mktemp("adapter")
        merged = transformers.AutoModelForCausalLM.from_pretrained(folder, dtype=torch.float32).requires_grad_(False)
        for name, change in write_adapter(out, model).items():
            merged.get_parameter(name).add_(change)
        return out, merged

    @pytest.fixture(scope="class")
    @staticmethod
    def stage(folder, adapted):
        options = {"max_batch": 3, "memory_gib": 0.01, "engine_args": {"block_size": BLOCK}}
        with opened(Thinker, folder, PLAIN, engine="vllm", loras={"pirate": str(adapted[0])}, **options) as stage:
            yield stage

    def test_extraction_is_off_and_engine_args_pass_through(self, stage):
        config = stage.engine.llm.vllm_config
        assert (config.speculative_config, config.kv_transfer_config) == (None, None)
        assert config.cache_config.block_size == BLOCK

    def test_more_requests_than_slots_get_transformers_greedy_tokens(self, stage, model):
        prompts = [prompt(length, length) for length in (1, 7, 40, 300, 33)]
        harness.run(stage, *(jobs := [think(stage, ids, 12, wanted=PLAIN) for ids in prompts]))
        assert [tokens(job) for job in jobs] == [greedy(model, ids, 12) for ids in prompts]
        assert {harness.outcome(job) for job in jobs} == {"length"}

    def test_an_adapter_changes_the_request_that_names_it_and_no_other(self, stage, model, adapted):
        ids = prompt(2 * BLOCK + 5)  # long enough that a prefix could be shared by mistake
        jobs = [think(stage, ids, 12, wanted=PLAIN, lora=lora) for lora in (None, "pirate", None)]
        harness.run(stage, *jobs)
        plain, changed = greedy(model, ids, 12), greedy(adapted[1], ids, 12)
        assert plain != changed
        assert [tokens(job) for job in [*jobs, finished(stage, ids, 12)]] == [plain, changed, plain, plain]

    @pytest.mark.parametrize(
        ("fields", "params", "cause"),
        [
            ({"text": "Hi"}, {"lora": "pirat"}, "no adapter 'pirat'. Did you mean 'pirate'"),
            ({"token_ids": [1] * 512}, {}, "takes 512 positions, but only 512 fit"),
            ({"token_ids": [1] * 500}, {"max_tokens": 13}, "`max_tokens` is 13"),
            ({"token_ids": [1, 285]}, {}, r"`token_ids\[1\]` is 285"),
            ({"prompt_embeds": torch.zeros(3, WIDTH + 1)}, {}, rf"shape \(length, {WIDTH}\)"),
        ],
    )
    def test_bad_input_fails_alone(self, stage, model, fields, params, cause):
        neighbour = think(stage, prompt(9), wanted=PLAIN)
        with pytest.raises(RequestError, match=cause):
            harness.start(stage, Request(**fields), wanted=PLAIN, **params)
        harness.run(stage, neighbour)
        assert tokens(neighbour) == greedy(model, prompt(9), 8)

    def test_without_max_tokens_the_reply_fills_the_context(self, stage, model):
        job = finished(stage, prompt(505), None)
        assert (tokens(job), harness.outcome(job)) == (greedy(model, prompt(505), 7), "length")

    def test_a_stop_token_ends_the_reply_and_frees_the_engine(self, stage, model):
        expected = greedy(model, prompt(9), 8)
        job = finished(stage, prompt(9), 100, stop_token_ids=[expected[3]])
        assert (tokens(job), harness.outcome(job)) == (expected[: expected.index(expected[3]) + 1], "stop")
        assert stage.gauges().cache_use == 0

    def test_penalty_and_logprobs_are_transformers(self, stage, model):
        ids = prompt(20)
        whole = harness.whole(finished(stage, ids, repetition_penalty=1.5, logprobs=3), "tokens")
        assert whole.ids == greedy(model, ids, 8, repetition_penalty=1.5)
        expected = model(torch.tensor([ids + whole.ids])).logits[0, len(ids) - 1 : -1].log_softmax(-1)
        for token, given, row in zip(whole.ids, whole.logprobs, expected, strict=True):
            assert given == pytest.approx(
                {id: row[id].item() for id in [token, *row.topk(3).indices.tolist()]}, abs=1e-4
            )

    def test_a_seed_repeats_its_draws_whatever_the_neighbours(self, stage):
        settings = {"temperature": 1, "top_k": 10**12, "top_p": 0.95, "wanted": PLAIN}
        alone = finished(stage, prompt(9), 16, seed=2**63 - 1, **settings)
        harness.run(stage, *(jobs := [think(stage, prompt(9), 16, seed=seed, **settings) for seed in (1, 2**63 - 1)]))
        assert tokens(jobs[0]) != tokens(jobs[1]) == tokens(alone)

    def test_priority_orders_admission_and_then_arrival_does(self, stage):
        jobs = [think(stage, prompt(5), 4, wanted=PLAIN, priority=priority) for priority in (1, 1, 1, 0, -1)]
        stage.step()
        assert [bool(tokens(job)) for job in jobs] == [True, False, False, True, True]
        assert (stage.gauges().batch_size, stage.gauges().queued) == (3, 2)
        harness.run(stage, *jobs)

    def test_a_salt_keeps_cached_prefixes_apart(self, stage):
        hits = []
        for salt in (None, "", "a", "a", None):
            before = stage.engine.meter.prefix_hits
            finished(stage, prompt(BLOCK + 3, 77), 1, cache_salt=salt)
            hits.append(stage.engine.meter.prefix_hits - before)
        assert hits == [0, 0, 0, BLOCK, BLOCK]


@pytest.mark.usefixtures("model")
def test_a_sampled_reply_to_a_prompt_that_is_split_follows_its_seed(folder):
    with opened(Thinker, folder, engine="vllm", max_batch=4, prefill_chunk=24, context=256, memory_gib=0.01) as stage:
        replies = []
        for salt, seed in enumerate((1, 1, 2)):
            harness.run(stage, job := think(stage, prompt(70, 9), 10, temperature=2, seed=seed, cache_salt=str(salt)))
            replies.append(tokens(job))
        assert replies[0] == replies[1] != replies[2]
        with pytest.raises(RequestError, match="vLLM refuses the params: temperature"):
            think(stage, prompt(5), temperature=5)


class TestHiddenStates:
    @pytest.fixture(scope="class")
    @staticmethod
    def stage(folder, model):
        cache = {"block_size": BLOCK, "num_gpu_blocks_override": 13}  # four long requests cannot fit at once
        options = {"max_batch": 4, "prefill_chunk": 24, "context": 256, "memory_gib": 0.01, "engine_args": cache}
        with opened(Thinker, folder, WITH_STATES, engine="vllm", hidden_layers=LAYERS, **options) as stage:
            yield stage

    def check(self, job, model, ids, count, layers=LAYERS):
        """The tokens are greedy, and each position but the last token's came once, in order, and right."""
        assert tokens(job) == greedy(model, ids, count)
        self.check_states(job, states_of(model, (ids + tokens(job))[:-1], layers))

    def check_states(self, job, expected):
        pieces = harness.pieces(job, "hidden")
        starts = [at for piece in pieces for at in range(piece.start, piece.start + len(piece.states))]
        assert starts == list(range(len(expected)))
        assert state_error(harness.whole(job, "hidden").states, expected) < 1e-4

    def test_four_at_once_match_transformers_under_chunked_prefill(self, stage, model):
        prompts = [prompt(length, length) for length in (1, 24, 25, 70)]
        harness.run(stage, *(jobs := [think(stage, ids, 10, wanted=WITH_STATES) for ids in prompts]))
        for job, ids in zip(jobs, prompts, strict=True):
            self.check(job, model, ids, 10)
        assert max(len(piece.states) for piece in harness.pieces(jobs[-1], "hidden")) <= 24

    def test_they_stream_while_the_reply_is_made(self, stage):
        job = think(stage, prompt(5), 50, wanted=WITH_STATES)
        harness.run(stage, job, steps=4)
        assert not job.done
        assert len(harness.whole(job, "hidden").states) == 5 + len(tokens(job)) - 1
        stage.remove(job)

    def test_a_prefix_hit_still_gives_the_cached_positions(self, stage, model):
        shared = prompt(2 * BLOCK, 100)
        finished(stage, [*shared, 1], 2)  # it reads no hidden states itself
        before, prompts = stage.engine.meter.prefix_hits, [shared + prompt(3, seed) for seed in range(4)]
        harness.run(stage, *(jobs := [think(stage, ids, 6, wanted=WITH_STATES) for ids in prompts]))
        assert stage.engine.meter.prefix_hits - before == 4 * len(shared)
        for job, ids in zip(jobs, prompts, strict=True):
            self.check(job, model, ids, 6)

    def test_preemption_loses_and_repeats_nothing(self, stage, model):
        before, prompts = stage.engine.meter.preemptions, [prompt(60, seed) for seed in range(200, 204)]
        jobs = [think(stage, ids, 80, wanted=WITH_STATES, priority=-index) for index, ids in enumerate(prompts)]
        harness.run(stage, *jobs)
        assert stage.engine.meter.preemptions > before
        for job, ids in zip(jobs, prompts, strict=True):
            self.check(job, model, ids, 80)

    @pytest.mark.parametrize("steps", [0, 1, 9])
    def test_an_abort_frees_its_blocks_and_spares_the_others(self, stage, model, steps):
        prompts = [prompt(30, 10 * steps + seed) for seed in range(300, 304)]
        aborted, *others = jobs = [think(stage, ids, 20, wanted=WITH_STATES) for ids in prompts]
        harness.run(stage, *jobs, steps=steps)
        stage.remove(aborted)
        sent = len(aborted.outbox)
        harness.run(stage, *others)
        assert (len(aborted.outbox), harness.outcome(aborted), stage.gauges().cache_use) == (sent, None, 0)
        for job, ids in zip(others, prompts[1:], strict=True):
            self.check(job, model, ids, 20)

    def test_aborting_the_only_request_empties_the_cache(self, stage):
        harness.run(stage, job := think(stage, prompt(40), 100, wanted=WITH_STATES), steps=4)
        assert stage.gauges().cache_use > 0
        stage.remove(job)
        assert (stage.gauges().cache_use, stage.step()) == (0, False)

    def test_only_what_was_asked_for_is_sent(self, stage, model):
        ids = prompt(30, 400)
        asks = [HiddenAsk([-1]), HiddenAsk([2], prompt_only=True), HiddenAsk([2], if_tokens=[284])]
        last, early, none = jobs = [think(stage, ids, wanted=WITH_STATES, asks={"hidden": [ask]}) for ask in asks]
        harness.run(stage, *jobs, unread := think(stage, ids, wanted=PLAIN))
        self.check(last, model, ids, 8, [3])
        self.check_states(early, states_of(model, ids, [2]))
        assert harness.pieces(none, "hidden") == harness.pieces(unread, "hidden") == []

    def test_a_layer_that_is_not_kept_is_refused_with_the_option(self, stage):
        with pytest.raises(RequestError, match=r"layers \[1\].*`extract_layers`"):
            think(stage, [1], wanted=WITH_STATES, asks={"hidden": [HiddenAsk([1])]})

    def test_a_steps_rows_share_one_copy_that_later_steps_leave_alone(self, stage):
        jobs = [think(stage, prompt(5, seed), 4, wanted=WITH_STATES) for seed in (500, 501)]
        stage.step()
        first, second = (harness.pieces(job, "hidden")[0].states for job in jobs)
        assert first.untyped_storage().data_ptr() == second.untyped_storage().data_ptr()
        before = first.clone()
        harness.run(stage, *jobs)
        finished(stage, prompt(250, 502), 2)
        assert torch.equal(first, before)

    @pytest.mark.parametrize("done", [1, 5, 9, 10])
    @pytest.mark.parametrize("as_embeds", [False, True])
    def test_a_journal_resumes_to_the_same_tokens_text_and_states(self, stage, model, done, as_embeds):
        ids = prompt(246, 600)  # the reply ends at the very end of the context
        embeds = model.get_input_embeddings()(torch.tensor(ids))
        request = Request(prompt_embeds=embeds) if as_embeds else Request(token_ids=ids)
        harness.run(stage, first := harness.start(stage, request, wanted=WITH_STATES, ignore_eos=True))
        journal = harness.recorded(first)[:done]
        harness.run(stage, again := harness.start(stage, request, wanted=WITH_STATES, ignore_eos=True, journal=journal))
        self.check(again, model, ids, 10)
        assert harness.whole(again, "text") == harness.whole(first, "text")
        assert (harness.recorded(again), harness.outcome(again)) == (harness.recorded(first), "length")

    def test_prompt_embeds_put_no_word_and_no_end_under_the_repetition_penalty(self, stage, monkeypatch):
        prompts, render = [], stage.engine.render
        monkeypatch.setattr(stage.engine, "render", lambda given: prompts.append(given) or render(given))
        request = Request(prompt_embeds=torch.ones(3, stage.engine.config.get_hidden_size()))
        harness.run(stage, job := harness.start(stage, request, wanted=PLAIN, max_tokens=2, repetition_penalty=2))
        (seen,) = set(prompts[0]["prompt_token_ids"])
        assert job.done and stage._tokenizer.decode([seen]) == "" and seen not in stage._ends

    def test_a_journal_is_continued_and_not_sampled_again(self, stage, model):
        job = finished(stage, prompt(9), 8, WITH_STATES, journal=[Tokens([7]), Tokens([8])])
        assert tokens(job) == [7, 8, *greedy(model, [*prompt(9), 7, 8], 6)]

    def test_a_step_that_fails_ends_the_replica(self, stage, monkeypatch):
        job = think(stage, prompt(5), wanted=PLAIN)
        with monkeypatch.context() as patch, pytest.raises(SystemExit, match="ZeroDivisionError"):
            patch.setattr(stage.engine.llm, "step", lambda: 1 / 0)
            stage.step()
        stage.remove(job)


class TestReleasedWeights:
    LAYERS = (1, 15, 30)

    @pytest.fixture(scope="class")
    @staticmethod
    def smol():
        return transformers.AutoModelForCausalLM.from_pretrained(SMOL, dtype=torch.float32).requires_grad_(False)

    @pytest.fixture(scope="class")
    @classmethod
    def stage(cls):
        options = {"hidden_layers": cls.LAYERS, "memory_gib": 0.25, "prefill_chunk": 32}
        with opened(Thinker, SMOL, WITH_STATES, engine="vllm", **options) as stage:
            yield stage

    def test_four_questions_get_transformers_tokens_and_states(self, stage, smol):
        questions = ["Why is the sky blue?", "Hi", "Count to ten.", "What is the capital of France?"]
        jobs = [harness.start(stage, text, wanted=WITH_STATES, max_tokens=8) for text in questions]
        harness.run(stage, *jobs)
        for job in jobs:
            reply = harness.whole(job, "tokens")
            assert reply.ids == greedy(smol, reply.prompt.ids, 8)
            expected = states_of(smol, (reply.prompt.ids + reply.ids)[:-1], self.LAYERS)
            assert state_error(harness.whole(job, "hidden").states, expected) < 1e-4

    @pytest.mark.parametrize("count", [8, 9])
    def test_a_token_that_repeats_has_all_its_states(self, stage, smol, count):
        """Its drafts are taken, two tokens to a step. One count ends on a draft, and the other does not."""
        comma = 28
        ids = [504, 2365, 6354, 16438, *[comma] * 20]
        job = think(stage, ids, count, wanted=WITH_STATES)
        harness.run(stage, job, steps=5)
        assert (tokens(job), job.done) == ([comma] * count, True)
        expected = states_of(smol, ids + [comma] * (count - 1), self.LAYERS)
        assert state_error(harness.whole(job, "hidden").states, expected) < 1e-4


@pytest.mark.parametrize(
    ("options", "cause"),
    [
        ({"engine_args": {"max_num_seq": 2}}, "no argument 'max_num_seq'. Did you mean 'max_num_seqs'"),
        ({"engine_args": {"async_scheduling": True}}, "`engine_args.async_scheduling` cannot be True"),
        ({"engine_args": {"max_num_seqs": "many"}}, "vLLM 0.3"),
        ({"hidden_layers": [9]}, "`hidden_layers`: there is no hidden layer 9"),
        ({"loras": {"pirate": "/no/such/folder"}}, "`loras.pirate` is not a PEFT adapter"),
        ({"device": "cuda", "gpus": 1}, "this build of vLLM does not run on"),
    ],
)
def test_what_vllm_cannot_start_with_is_named(folder, model, options, cause):
    with pytest.raises(SetupError, match=cause):
        opened(Thinker, folder, WITH_STATES, engine="vllm", **options)
