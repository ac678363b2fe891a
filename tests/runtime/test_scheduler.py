"""Batching, the prefix cache, cancellation and running out of memory, one pass at a time."""

import gc
import random
import sys
from itertools import pairwise
from types import SimpleNamespace

import numpy as np
import pytest
import torch

from engine.errors import NumericalError, OutOfMemoryError
from engine.runtime.branch import Branch
from engine.runtime.graphs import bucket_sizes
from engine.runtime.job import Job
from engine.tokens import TokenTree
from engine_kernels.layout import MAX_FORKS
from tests.support.models import (
    TOKEN_IDS,
    VOCAB,
    decoder_for,
    forked_prompts,
    job_of,
    scheduler_for,
    tangled_prompts,
    tiny,
    unforked,
)

ROOMY = 1 << 30
both_kinds = pytest.mark.parametrize("family", ["qwen3", "hybrid"])


@pytest.fixture
def family():
    return "hybrid"


@pytest.fixture
def decoder(family, tmp_path):
    return decoder_for(tiny(family), tmp_path)


def tokens(count, seed):
    return random.Random(seed).choices(TOKEN_IDS, k=count)


def asking(state, *seeds):
    return [[*state, seed, *tokens(9, seed)] for seed in seeds or (1, 2)]


def assert_right(job, family, prompts):
    assert np.abs(job.future.result(0) - unforked(tiny(family), prompts)).max() < 1e-3


def finish(scheduler):
    while scheduler.jobs:
        scheduler.step()


def ask(scheduler, family, prompts, **fields):
    job = job_of(prompts)
    vars(job).update(fields)
    scheduler.run(job)
    assert_right(job, family, prompts)
    return job


def record_passes(scheduler):
    passes, launch = [], scheduler.runner.launch
    scheduler.runner.launch = lambda step, *rest: passes.append(step) or launch(step, *rest)
    return passes


@pytest.fixture
def held_bytes():
    """Measures the memory of the branches made during this test."""

    def measure():
        gc.collect()
        branches = [x for x in gc.get_objects() if type(x) is Branch and x.kv is not None]
        storages = (tensor.untyped_storage() for b in branches for tensor in (b.kv, *(b.snapshot or ())))
        return sum({storage.data_ptr(): storage.nbytes() for storage in storages}.values())

    gc.freeze()  # hides all older objects, which take a second to walk
    yield measure
    gc.unfreeze()


@pytest.mark.parametrize("seed", range(20))
def test_the_tree_counts_distinct_tokens(seed):
    prompts = tangled_prompts(seed, count=20)
    prefixes = {tuple(prompt[: end + 1]) for prompt in prompts for end in range(len(prompt))}
    assert job_of(prompts).tokens == TokenTree(prompts).tokens == len(prefixes)


@pytest.mark.parametrize("family", ["qwen3"])
@pytest.mark.parametrize("budget", [50, 1024])
def test_every_distinct_token_is_computed_once_within_the_budget(decoder, budget):
    scheduler, job = scheduler_for(decoder, budget), job_of(tangled_prompts(3, count=30))
    passes = record_passes(scheduler)
    scheduler.run(job)
    assert sum(len(step.tokens) for step in passes) == job.tokens
    assert max(len(step.tokens) for step in passes) <= budget


def test_questions_share_one_recurrent_state(decoder):
    scheduler = scheduler_for(decoder, 300)
    passes = record_passes(scheduler)
    scheduler.run(job_of(forked_prompts(200, [20] * 90)))
    assert max(step.slots for step in passes) <= 4  # empty, the state's, and a question cut at either end


@pytest.mark.slow
def test_a_tree_deeper_than_the_scratch_states_and_the_call_stack(decoder):
    spine = tokens(1020, 0)
    prompts = [spine[:end] for end in range(1, 1021)]
    scheduler = scheduler_for(decoder, 4096)
    passes = record_passes(scheduler)
    logits = scheduler.run(job_of(prompts))
    assert np.abs(logits - tiny("hybrid")(torch.tensor([spine])).logits[0].detach().numpy()).max() < 1e-3
    assert -min(run.target for step in passes for run in step.runs) <= MAX_FORKS


@both_kinds
def test_a_cached_state_answers_the_same_again(decoder, family):
    scheduler, state = scheduler_for(decoder, 100, ROOMY), tokens(150, 0)
    first, second, third = (
        ask(scheduler, family, asking(state, *seeds)) for seeds in ((1, 2), (3, 4), (1, 2))
    )
    assert [job.cached_tokens for job in (first, second, third)] == [0, 150, 150]
    assert scheduler.totals.computed_tokens == 150 + 3 * 20


@both_kinds
def test_a_growing_conversation_resumes_at_its_mark(decoder, family):
    scheduler, conversation, closing = scheduler_for(decoder, 256, ROOMY), tokens(800, 0), [96, 95, 94]
    passes = record_passes(scheduler)
    for turn in range(1, 8):
        job = ask(scheduler, family, asking(conversation[: 100 * turn] + closing), cache_points=[100 * turn])
        assert job.cached_tokens == 100 * (turn - 1)
    assert sum(run.past for run in passes[-1].runs) == 1


@both_kinds
def test_an_unmarked_fork_is_found(decoder, family):
    scheduler, paragraph = scheduler_for(decoder, 1024, ROOMY), tokens(90, 0)
    states = [[*paragraph, i, *tokens(70, i)] for i in (1, 2, 3, 1)]
    cached = [ask(scheduler, family, asking(state)).cached_tokens for state in states]
    # Keys and values can be cut anywhere. A snapshot exists only once a second request has shown where.
    assert cached == [0, 0 if family == "hybrid" else 90, 90, 161]


def test_scopes_share_nothing(decoder):
    scheduler, prompts = scheduler_for(decoder, 1024, ROOMY), asking(tokens(100, 0))
    cached = [ask(scheduler, "hybrid", prompts, scope=scope, preamble=10).cached_tokens for scope in "aba"]
    assert cached == [0, 0, 100]
    together = [job_of(asking(tokens(100, 1)), scope) for scope in "cd"]
    for job in together:
        scheduler.admit(job)
    assert [job.cached_tokens for job in together] == [0, 0]


def test_the_least_recently_used_state_leaves_first(decoder):
    scheduler = scheduler_for(decoder, 1024, ROOMY)
    ask(scheduler, "hybrid", asking(tokens(100, 0)))
    scheduler.cache.budget = 2 * scheduler.cache.bytes
    cached = [ask(scheduler, "hybrid", asking(tokens(100, seed))).cached_tokens for seed in (1, 0, 2, 0, 1)]
    assert cached == [0, 100, 0, 100, 0]


@both_kinds
@pytest.mark.parametrize("seed", range(4))
@pytest.mark.parametrize("ahead", [False, True])
def test_any_traffic_gets_right_answers_in_bounded_memory(decoder, family, seed, ahead, held_bytes):
    rng = random.Random(seed)
    scheduler = scheduler_for(decoder, rng.choice([40, 150, 600]), [0, 200_000, 600_000, ROOMY][seed])
    if ahead:  # as on a GPU, a pass is collected only after the next is launched
        scheduler.runner = SimpleNamespace(runs_ahead=True, launch=scheduler.runner.launch)
    states, jobs = [tokens(140, seed)], {}
    for _ in range(25):
        state = rng.choice(states)
        if rng.random() < 0.6:
            state = state[: rng.choice([len(state), rng.randrange(len(state))])][:300]
            states.append(state := state + tokens(rng.choice([1, 30, 70]), rng.random()))
        prompts = asking(state, *rng.sample(TOKEN_IDS, rng.randint(1, 3)))
        job = job_of(prompts, rng.choice("aab"))
        job.cache_points, job.preamble = [rng.randrange(len(state))], min(5, len(state))
        scheduler.admit(job)
        jobs[job] = prompts
        if rng.random() < 0.2:
            rng.choice(list(jobs)).future.cancel()
        for _ in range(rng.choice([0, 0, 1, 4])):
            scheduler.step()
            assert scheduler.cache.bytes <= scheduler.cache.budget
    finish(scheduler)
    scheduler.step()
    for job in [job for job in jobs if not job.future.cancelled()]:
        assert_right(job, family, jobs[job])
    assert scheduler.totals.cached_tokens > 0
    del job, jobs
    assert held_bytes() <= scheduler.cache.bytes


def test_only_the_tree_changes_a_branch(decoder, monkeypatch):
    changed = set()

    def record(branch, name, value):
        caller = sys._getframe(1)
        if caller.f_code.co_name not in ("__init__", "__post_init__"):
            changed.add((caller.f_globals["__name__"], name))
        object.__setattr__(branch, name, value)

    monkeypatch.setattr(Branch, "__setattr__", record)
    scheduler, shared = scheduler_for(decoder, 64, ROOMY), tokens(90, 0)
    for seed in (1, 2):
        scheduler.admit(job_of(asking([*shared, seed, *tokens(70, seed)])))
    finish(scheduler)
    fields = "tokens", "parent", "key", "done", "kv", "snapshot"
    assert changed == {("engine.runtime.tree", field) for field in fields}


@both_kinds
@pytest.mark.parametrize("questions", [2, 1])
def test_waiting_jobs_join_one_pass_and_share_their_state(decoder, family, questions):
    scheduler, state = scheduler_for(decoder), tokens(100, 0)
    requests = [asking(state, *range(10 * i, 10 * i + questions)) for i in range(4)] + [asking(tokens(30, 1))]
    jobs = [job_of(prompts) for prompts in requests]
    for job in jobs:
        scheduler.admit(job)
    scheduler.step()
    for job, prompts in zip(jobs, requests, strict=True):
        assert_right(job, family, prompts)
    assert scheduler.totals.computed_tokens == 100 + 4 * questions * 10 + 50


def test_a_short_job_overtakes_a_long_one_which_is_never_starved(decoder):
    scheduler, long = scheduler_for(decoder, 64), job_of(asking(tokens(600, 0)))
    scheduler.admit(long)
    scheduler.step()
    waits = []
    while not long.future.done():
        scheduler.admit(short := job_of(asking(tokens(20, len(waits) + 1))))
        waits.append(0)
        while not short.future.done():
            scheduler.step()
            waits[-1] += 1
        assert len(waits) < 40
    assert waits[0] == 1 and max(waits) == 2


def test_cancelled_work_stops_unless_another_job_needs_it(decoder):
    scheduler, state = scheduler_for(decoder, 64), tokens(300, 0)
    abandoned, sharing, alone = (
        job_of(p) for p in (asking(state), asking(state, 3, 4), asking(tokens(900, 1)))
    )
    for job in (abandoned, sharing, alone):
        scheduler.admit(job)
    scheduler.step()
    abandoned.future.cancel()
    alone.future.cancel()
    finish(scheduler)
    assert_right(sharing, "hybrid", asking(state, 3, 4))
    assert scheduler.totals.computed_tokens == 320


@pytest.mark.parametrize("error", [torch.OutOfMemoryError("CUDA"), RuntimeError("can't allocate memory")])
def test_out_of_memory_retries_smaller_and_fails_only_what_cannot_fit(decoder, error):
    scheduler, forward = scheduler_for(decoder, 1024, ROOMY), decoder.forward
    ask(scheduler, "hybrid", asking(tokens(100, 0)))

    def cramped(layout, *rest):
        if len(layout.tokens) > 40 or layout.positions.max() > 200:
            raise error
        return forward(layout, *rest)

    decoder.forward = cramped
    requests = [asking(tokens(length, length)) for length in (150, 400, 30)]
    fits, too_big, small = jobs = [job_of(prompts) for prompts in requests]
    for job in jobs:
        scheduler.admit(job)
    finish(scheduler)
    assert_right(fits, "hybrid", requests[0])
    assert_right(small, "hybrid", requests[2])
    assert isinstance(too_big.future.exception(), OutOfMemoryError)
    decoder.forward = forward
    assert ask(scheduler, "hybrid", asking(tokens(100, 0))).cached_tokens == 0  # it was evicted


@both_kinds
def test_a_logit_that_is_not_finite_fails_only_its_job(decoder, family):
    embedding = decoder.weights.embedding.clone()
    embedding[0] = float("inf")
    object.__setattr__(decoder.weights, "embedding", embedding)
    scheduler = scheduler_for(decoder)
    poisoned, healthy = job_of([[5, 0, 6]]), Job([1, 2, 3], TokenTree([[4]]), range(VOCAB))
    scheduler.admit(poisoned)
    scheduler.admit(healthy)
    scheduler.step()
    assert isinstance(poisoned.future.exception(0), NumericalError)
    assert_right(healthy, family, [[1, 2, 3, 4]])


@pytest.mark.parametrize("budget", [1, 16, 100, 4096, 5000])
def test_buckets_cover_the_budget_with_little_padding(budget):
    sizes = bucket_sizes(budget)
    assert sizes[-1] >= budget
    assert all(larger - size <= max(16, size / 32) for size, larger in pairwise(sizes))


def test_out_of_memory_fails_the_job_that_holds_the_memory(decoder):
    scheduler, forward = scheduler_for(decoder, 100), decoder.forward
    long = job_of(asking(tokens(980, 0)))
    scheduler.admit(long)
    for _ in range(7):
        scheduler.step()

    def full(layout, *rest):
        if not long.future.done():
            raise torch.OutOfMemoryError
        return forward(layout, *rest)

    decoder.forward = full
    ask(scheduler, "hybrid", asking(tokens(20, 1)))
    assert isinstance(long.future.exception(0), OutOfMemoryError)


@pytest.mark.parametrize("family", ["qwen3"])
def test_jobs_that_resume_inside_a_cached_branch_copy_none_of_it(decoder, held_bytes):
    scheduler, state = scheduler_for(decoder, 1024, ROOMY), tokens(500, 0)
    ask(scheduler, "qwen3", asking(state))
    before = held_bytes()
    jobs = [job_of(asking(state[:400], seed)) for seed in range(10) if seed != state[400]]
    for job in jobs:
        scheduler.admit(job)
    assert {job.cached_tokens for job in jobs} == {400} and held_bytes() == before > 0
