"""The native engine's batching, cache and replay, on a tiny random Qwen3, against transformers."""

import random

import numpy as np
import pytest
import torch
from support.harness import outcome, pieces, recorded, run, start, whole
from support.tiny_llms import DEPTH, WIDTH, alone, greedy, make_llm, prefilled, prompt, rows, think, thinker, tokens

from omni_orchestrate.stages import Request, RequestError, SetupError
from omni_orchestrate.stages.engine.engine import Engine
from omni_orchestrate.stages.engine.model import Model
from omni_orchestrate.stages.engine.transfers import Borrowed, Readback
from omni_orchestrate.stages.options import EngineOptions
from omni_orchestrate.stages.thinker.model import ThinkerModel

SAMPLED = {"temperature": 1.2, "top_p": 0.95, "repetition_penalty": 1.5}
WATCHED = ("tokens", "hidden", "probe")


@pytest.fixture(scope="module")
def folder(tmp_path_factory):
    return tmp_path_factory.mktemp("qwen3")


@pytest.fixture(scope="module", autouse=True)
def reference(folder):
    return make_llm(folder)


@pytest.fixture(scope="module")
def plain(folder):
    """For solo runs: one slot, and nothing chunked, padded or remembered."""
    return thinker(folder, max_batch=1, prefill_chunk=None, pad_batches=False, prefix_cache=False)


def steps(job):
    return [row.step for row in pieces(job, "probe")]


def assert_hidden_equals_transformers(reference, job, layers, length=None):
    ids = (job.request.token_ids + tokens(job)[:-1])[:length]
    expected = torch.cat(reference(torch.tensor([ids]), output_hidden_states=True).hidden_states)[layers]
    sent = pieces(job, "hidden")
    assert [at for piece in sent for at in range(piece.start, piece.start + len(piece.states))] == [*range(len(ids))]
    assert all(piece.layers == layers for piece in sent)
    torch.testing.assert_close(whole(job, "hidden").states, expected.transpose(0, 1), atol=1e-4, rtol=0)


# Batching


def test_a_step_mixes_prefill_and_decode_and_each_request_keeps_its_slot(folder, reference):
    stage = thinker(folder, prefill_chunk=8)
    early = think(stage, prompt(5), 30)
    run(stage, steps=2)
    late = think(stage, prompt(30, 1), 20)
    run(stage, early, late)
    decoding = {row.step for row in pieces(early, "probe") if not row.is_prefill}
    assert len(decoding & {row.step for row in pieces(late, "probe") if row.is_prefill}) == 4
    assert [len({row.slot for row in pieces(job, "probe")}) for job in (early, late)] == [1, 1]
    assert tokens(early) == greedy(reference, prompt(5), 30)
    assert tokens(late) == greedy(reference, prompt(30, 1), 20)


@pytest.mark.parametrize("chunk", [1, 2, 7, 16, None])
def test_any_prefill_chunk_gives_the_same_draws_and_keeps_to_its_budget(folder, plain, chunk):
    stage = thinker(folder, prefill_chunk=chunk)
    jobs = [think(stage, prompt(length, length), seed=length, **SAMPLED) for length in (1, 17, 33)]
    run(stage, *jobs)
    for job in jobs:
        assert tokens(job) == tokens(alone(plain, job.request.token_ids, seed=job.seed, **SAMPLED))
    chunks = [row for job in jobs for row in pieces(job, "probe") if row.is_prefill]
    assert np.bincount([row.step for row in chunks], [row.span for row in chunks]).max() == (chunk or 51)


def test_outputs_follow_the_batch_when_a_prefill_row_outranks_a_decode_row(folder, reference):
    stage = thinker(folder)
    decoding = think(stage, prompt(9))
    stage.step()
    urgent = think(stage, prompt(12, 1), priority=-1)
    batch = stage.engine.step()
    assert [(row.sequence.job, row.is_prefill) for row in batch] == [(urgent, True), (decoding, False)]
    run(stage, decoding, urgent)
    assert tokens(decoding) == greedy(reference, prompt(9), 8)
    assert tokens(urgent) == greedy(reference, prompt(12, 1), 8)


def test_hooks_run_once_for_the_whole_decode_cohort(folder, monkeypatch):
    stage, calls = thinker(folder), []
    before, after = stage.model.embed_decode, stage.model.sample
    monkeypatch.setattr(stage.model, "embed_decode", lambda *given: calls.append(len(given[1][0])) or before(*given))
    monkeypatch.setattr(stage.model, "sample", lambda *given: calls.append(-len(given[1])) or after(*given))
    run(stage, *(think(stage, prompt(4, seed), 3) for seed in range(3)))
    assert calls == [-3, 3, -3, 3, -3]


def test_a_prefill_tail_of_one_token_is_prefill_and_its_embedding_arrives_bit_for_bit(folder, reference):
    stage, embeds = thinker(folder, prefill_chunk=4), torch.randn(9, WIDTH, generator=torch.Generator().manual_seed(0))
    run(stage, job := start(stage, Request(prompt_embeds=embeds), max_tokens=3, ignore_eos=True))
    assert rows(job) == [(9, 0, 4, True), (9, 4, 4, True), (9, 8, 1, True), (9, 9, 1, False), (9, 10, 1, False)]
    assert pieces(job, "probe")[2].embedding.tobytes() == embeds[8].numpy().tobytes()
    expected = reference.generate(inputs_embeds=embeds[None], do_sample=False, max_new_tokens=3, pad_token_id=0)
    assert tokens(job) == expected[0].tolist()


# Slots and the cache


@pytest.mark.parametrize("overlap", [False, True])
@pytest.mark.parametrize("prefix_cache", [False, True])
def test_a_full_cache_preempts_and_the_request_resumes_to_equal_output(folder, plain, reference, prefix_cache, overlap):
    stage = thinker(folder, cache_tokens=96, prefill_chunk=7, prefix_cache=prefix_cache, overlap=overlap)
    asks = {"hidden": [{"layers": [0, 2]}]}
    jobs = [think(stage, prompt(14, n), 40, seed=n, wanted=WATCHED, asks=asks, **SAMPLED) for n in range(4)]
    run(stage, *jobs)
    assert stage.engine.scheduler.preemptions >= 2
    for job in jobs:
        assert tokens(job) == tokens(alone(plain, job.request.token_ids, 40, seed=job.seed, **SAMPLED))
        assert_hidden_equals_transformers(reference, job, [0, 2])
    assert stage.gauges().cache_use == 0


def test_what_can_never_fit_is_refused_at_once_and_what_just_fits_runs(folder, reference):
    stage = thinker(folder, cache_tokens=32)
    with pytest.raises(RequestError, match=r"the prompt takes 32 positions, but only 32 fit.*`cache_tokens`"):
        think(stage, prompt(32), None)
    with pytest.raises(RequestError, match="20 positions and `max_tokens` is 13"):
        think(stage, prompt(20), 13)
    job = alone(stage, prompt(20), None)
    assert (tokens(job), outcome(job)) == (greedy(reference, prompt(20), 12), "length")


def test_the_cache_takes_what_the_profiling_run_leaves_of_the_budget(folder):
    def cache_bytes(mib, **options):
        stage = thinker(folder, cache_tokens=None, max_batch=16, memory_gib=mib / 1024, **options)
        return stage.engine.scheduler.blocks.count * 16 * DEPTH * 2 * 2 * 16 * 4

    small, large = cache_bytes(4), cache_bytes(8)
    assert 0 < small < 4 << 20
    assert small < large < 8 << 20
    assert cache_bytes(4, prefill_chunk=1024) < small


@pytest.mark.parametrize("options", [{"cache_tokens": None, "memory_gib": 1e-5}, {"cache_tokens": 2**31}])
def test_running_out_of_memory_at_start_up_names_the_settings(folder, options, monkeypatch):
    empty = torch.empty  # some systems would promise the 1.6 TB, so ask for more than any can
    monkeypatch.setattr(torch, "empty", lambda shape, **k: empty([2**55] if np.prod(shape) > 2**36 else shape, **k))
    with pytest.raises(SetupError, match=r"Lower `max_batch`.*`prefill_chunk`.*`memory_gib`"):
        thinker(folder, **options)


def test_warm_up_and_a_slots_last_holder_leave_no_trace(folder, reference):
    stage, expected = (
        thinker(folder, max_batch=1, cache_tokens=48),
        greedy(reference, [0] * 20, 12, repetition_penalty=3.0),
    )
    first = alone(stage, [0] * 20, 12, repetition_penalty=3)  # the prompt that warms up
    assert (tokens(first), steps(first)[0], prefilled(first)) == (expected, 1, 20)
    poison = start(stage, Request(prompt_embeds=torch.full((40, WIDTH), 3e38)), wanted=["hidden"], max_tokens=8)
    run(stage, poison)
    alone(stage, expected, 30, seed=1, **SAMPLED)
    assert tokens(alone(stage, [0] * 20, 12, repetition_penalty=3)) == expected


def test_removing_a_request_frees_it_and_removing_it_again_does_nothing(folder, reference):
    stage = thinker(folder, max_batch=1)
    running, waiting, last = (think(stage, prompt(20, seed)) for seed in range(3))
    (row,) = stage.engine.step()
    for job in (waiting, running, running):
        stage.remove(job)
    stage.engine.scheduler.remove(row.sequence)
    stage.engine.scheduler.remove(stage.model.example(3))
    run(stage, last)
    assert (len(tokens(running)), tokens(waiting), stage.gauges().cache_use) == (1, [], 0)
    assert tokens(last) == greedy(reference, prompt(20, 2), 8)


def test_a_model_that_lacks_a_hook_fails_at_start_up_by_name():
    class Forgetful(Model):
        example, embed_prefill = ThinkerModel.example, ThinkerModel.embed_prefill
        prepare, sample, accept = ThinkerModel.prepare, ThinkerModel.sample, ThinkerModel.accept

    with pytest.raises(TypeError, match=r"Forgetful .*embed_decode"):
        Engine(Forgetful(), EngineOptions(), None)


def test_more_stalled_requests_than_slots_block_no_one(folder, reference):
    stage, stalled = thinker(folder, max_batch=2), []
    for seed in range(5):
        stalled.append(think(stage, prompt(6, seed)))
        run(stage, steps=2)
        stalled[-1].paused = True
    assert not stage.step()
    assert tokens(alone(stage, prompt(9, 9))) == greedy(reference, prompt(9, 9), 8)
    for job in stalled:
        assert len(tokens(job)) == 2
        job.paused = False
    run(stage, *stalled)
    assert [tokens(job) for job in stalled] == [greedy(reference, prompt(6, seed), 8) for seed in range(5)]


def test_priority_and_then_arrival_order_admission(folder):
    stage = thinker(folder, max_batch=1)
    jobs = [think(stage, prompt(4, n), 2, priority=priority) for n, priority in enumerate([1, 0, -5, 0, 1])]
    assert stage.gauges().queued == 5
    run(stage, *jobs)
    assert [steps(job)[0] for job in jobs] == [7, 3, 1, 5, 9]


@pytest.mark.parametrize(
    ("priorities", "paused", "victim"), [([0, 0, 0], None, 2), ([1, 0, 0], None, 0), ([0, -1, 0], 1, 1)]
)
def test_the_stalled_and_then_the_least_urgent_and_latest_is_preempted(folder, priorities, paused, victim):
    stage = thinker(folder, cache_tokens=48, prefix_cache=False)
    jobs = [think(stage, prompt(n, n), 10, priority=each) for n, each in zip([4, 5, 14], priorities, strict=True)]
    stage.step()
    if paused is not None:
        jobs[paused].paused = True
    run(stage, steps=3)  # the last of these needs a fourth block
    assert [sequence.job for sequence in stage.engine.scheduler.waiting] == [jobs[victim]]


def test_started_again_from_any_point_of_its_journal_a_request_gives_equal_output(plain, reference):
    settings = {"seed": 3, "logprobs": 1, "wanted": ("text", *WATCHED), **SAMPLED}
    original = alone(plain, prompt(11), 9, **settings)
    for cut in range(10):
        again = alone(plain, prompt(11), 9, journal=recorded(original)[:cut], **settings)
        assert (tokens(again), whole(again, "text")) == (tokens(original), whole(original, "text"))
        assert (len(recorded(again)), len(whole(again, "tokens").logprobs), outcome(again)) == (9, 9, "length")
        assert_hidden_equals_transformers(reference, again, [DEPTH])
    other = alone(plain, prompt(11), 9, journal=recorded(original)[:5], **settings | {"seed": 4})
    assert tokens(other)[:5] == tokens(original)[:5]  # it did not sample these again
    assert tokens(other) != tokens(original)


@pytest.mark.parametrize("seed", range(4))
def test_random_arrivals_pauses_and_aborts_change_no_output_and_leak_nothing(folder, plain, seed):
    chance, live, jobs = random.Random(seed), [], []
    stage = thinker(folder, max_batch=3, cache_tokens=112, prefill_chunk=chance.choice([5, 20]), overlap=seed > 1)
    for _ in range(150):
        if chance.random() < 0.12:
            ids = prompt(chance.randrange(1, 50), chance.randrange(2))  # prefixes of one another
            live.append(think(stage, ids, 16, seed=len(jobs), priority=chance.randrange(3), **SAMPLED))
            jobs.append(live[-1])
        for job in list(live):
            job.paused ^= chance.random() < 0.1
            if job.done or chance.random() < 0.005:
                stage.remove(job)
                live.remove(job)
        stage.step()
    for job in live:
        job.paused = False
    run(stage, *live)
    assert all(job.done for job in live)
    assert stage.engine.scheduler.preemptions
    assert stage.gauges().cache_use == 0
    for job in filter(outcome, jobs):
        assert tokens(job) == tokens(alone(plain, job.request.token_ids, 16, seed=job.seed, **SAMPLED))


# The prefix cache


def test_a_shared_prefix_is_computed_once_and_gives_equal_output(folder, reference):
    stage, shared = thinker(folder), prompt(48)
    assert prefilled(alone(stage, shared + prompt(5, 1))) == 53
    prompts = [shared + prompt(7, 2), shared, shared[:20] + prompt(30, 3), [7, *shared[1:]]]
    jobs = [think(stage, ids) for ids in prompts]
    run(stage, *jobs)
    assert [prefilled(job) for job in jobs] == [7, 16, 34, 48]
    assert [tokens(job) for job in jobs] == [greedy(reference, ids, 8) for ids in prompts]


def test_the_next_turn_reuses_the_last_reply(folder, reference):
    stage = thinker(folder)
    ids = prompt(10) + tokens(alone(stage, prompt(10), 30)) + prompt(4, 1)
    job = alone(stage, ids)
    assert (prefilled(job), tokens(job)) == (12, greedy(reference, ids, 8))


def test_cache_salt_and_different_embeddings_keep_prefixes_apart(folder):
    stage = thinker(folder)
    salts = [None, "a", "b", "None", "a", None]
    assert [prefilled(alone(stage, prompt(35), 1, cache_salt=salt)) for salt in salts] == [35, 35, 35, 35, 3, 3]
    for value, expected in [(1.0, 35), (2.0, 35), (1.0, 3)]:
        job = start(stage, Request(prompt_embeds=torch.full((35, WIDTH), value)), wanted=["probe"], max_tokens=1)
        run(stage, job)
        assert prefilled(job) == expected


def test_the_longest_idle_prefix_is_evicted_and_from_its_end(folder, reference):
    stage = thinker(folder, cache_tokens=96)
    jobs = [alone(stage, prompt(35, seed), 2) for seed in (0, 1, 0, 2, 1)]
    assert [prefilled(job) for job in jobs] == [35, 35, 3, 35, 19]
    assert tokens(jobs[-1]) == greedy(reference, prompt(35, 1), 2)


def test_a_cached_prefix_still_gives_every_hidden_state(folder, reference):
    stage = thinker(folder)
    alone(stage, prompt(40))
    assert_hidden_equals_transformers(reference, alone(stage, prompt(40), wanted=WATCHED), [DEPTH])
    job = think(stage, prompt(40, 1), wanted=WATCHED)
    run(stage, steps=2)
    job.paused = True
    run(stage, *(think(stage, prompt(3, seed)) for seed in range(4)))  # they take its slot
    job.paused = False
    run(stage, job)
    assert prefilled(job) == 40 + 10
    assert_hidden_equals_transformers(reference, job, [DEPTH])


# Hidden states


def test_hidden_states_flow_while_it_generates_and_only_as_asked(folder, reference):
    stage, ids = thinker(folder, prefill_chunk=7), prompt(10)
    asks = [
        [{"layers": [0]}, {"layers": [-1]}],
        [{"layers": [1], "prompt_only": True, "if_tokens": [ids[3]]}],
        [{"layers": [2], "if_tokens": [280]}],
    ]
    both, prompt_only, unmet = jobs = [think(stage, ids, wanted=WATCHED, asks={"hidden": ask}) for ask in asks]
    run(stage, steps=4)
    assert (len(whole(both, "hidden").states), both.done) == (12, False)
    run(stage, *jobs)
    assert_hidden_equals_transformers(reference, both, [0, DEPTH])
    assert_hidden_equals_transformers(reference, prompt_only, [1], len(ids))
    assert pieces(unmet, "hidden") == pieces(alone(stage, ids), "hidden") == []
    last = pieces(both, "hidden")[-1].states  # its step captured these two layers and no other
    assert last.untyped_storage().nbytes() == 3 * 2 * WIDTH * 4


def test_a_steps_published_rows_share_one_copy_that_later_steps_leave_alone(folder):
    stage = thinker(folder)
    jobs = [think(stage, prompt(3, seed), wanted=WATCHED) for seed in range(3)]
    run(stage, steps=2)
    published = [pieces(job, "hidden")[-1].states for job in jobs]
    copies = [states.clone() for states in published]
    assert len({states.untyped_storage().data_ptr() for states in published}) == 1
    run(stage, *jobs)
    assert all(map(torch.equal, published, copies))


def test_only_a_borrowed_tensor_is_copied():
    source = torch.ones(3)
    copy, same = Readback([Borrowed(source), source]).wait()
    assert same is source
    source.zero_()
    assert copy.tolist() == [1, 1, 1]


def test_a_short_history_reads_nothing_that_its_slot_or_the_cache_held_before(folder, reference):
    stage = thinker(folder, max_batch=2, prefix_cache=False)
    run(stage, *[think(stage, prompt(70, seed), 2) for seed in range(2)])
    with torch.inference_mode():
        stage.engine._runner.kv_cache._data.fill_(torch.nan)
    run(stage, *(jobs := [think(stage, prompt(length), 6) for length in (3, 40)]))
    assert [tokens(job) for job in jobs] == [greedy(reference, job.request.token_ids, 6) for job in jobs]


# Replay


def test_padded_buckets_on_static_buffers_equal_the_unpadded_path_for_seeded_requests(folder, plain, monkeypatch):
    stage, calls = thinker(folder, max_batch=12), []
    step = stage.engine._runner._decode

    def spy(variant, *inputs, function=step._function):
        calls.append((len(inputs[0]), tuple(tensor.data_ptr() for tensor in inputs)))
        return function(variant, *inputs)

    monkeypatch.setattr(step, "_function", spy)
    jobs = [think(stage, prompt(10 + n, n), 2 + n, seed=n, **SAMPLED) for n in range(11)]
    run(stage, *jobs)
    assert [size for size, _ in calls] == [12, 12, 12, 8, 8, 6, 6, 4, 3, 2, 1]
    assert len({addresses for _, addresses in calls}) == 1
    for n, job in enumerate(jobs):
        assert tokens(job) == tokens(alone(plain, prompt(10 + n, n), 2 + n, seed=n, **SAMPLED))
