"""A request's tokens and logprobs are the same bits, whatever else happens."""

from functools import partial
from random import Random

import pytest
from msgspec.structs import replace

from replicas import LocalReplica
from shardline_workers.rank import local
from tiny import SMOL

GREEDY = {"temperature": 0, "logprobs": 3}
SEEDED = {"temperature": 0.9, "top_p": 0.95, "seed": 5, "logprobs": 3, "frequency_penalty": 0.3}
SEEDED |= {"repetition_penalty": 1.1}


def tokens(count, seed):
    return Random(seed).choices(range(3, 300), k=count)


def check_every_circumstance(replica, prompt, sampling, expected):
    cached = (len(prompt) - 1) // 16 * 16
    replica.restart()
    alone, again = replica.answer(prompt, **sampling), replica.answer(prompt, **sampling)
    assert (alone.cached_tokens, again.cached_tokens) == (0, cached)
    assert alone == again == expected

    replica.restart()
    others = [replica.submit(tokens(3 + i, i), max_tokens=6 + i, seed=i) for i in range(6)]
    replica.step()
    crowded = replica.submit(prompt, **sampling)
    others += [replica.submit(tokens(3 + i, i), max_tokens=6 + i, seed=i) for i in range(6, 12)]
    most = 0
    while not replica.engine.idle:
        replica.step()
        most = max(most, replica.report.load.running)
    assert most >= 8
    assert [other.finish for other in others] == ["length"] * 12
    assert crowded == expected

    # An older sequence grows until it has taken every block, so ours loses its KV and must recompute it.
    room = -(-(len(prompt) + sampling["max_tokens"]) // 16) * 16
    replica.restart(replace(replica.spec, kv_cache_tokens=room))
    replica.submit(tokens(4, 99), max_tokens=min(room - 4, 50))
    preempted = replica.submit(prompt, **sampling)
    replica.step()
    while not replica.engine.idle and not replica.report.load.preemptions:
        replica.step()
    assert replica.report.load.preemptions
    assert 0 < len(preempted.tokens) < sampling["max_tokens"]
    replica.finish()
    assert preempted == expected


@pytest.mark.parametrize("tp", [1, 2])
@pytest.mark.parametrize("quantize", ["none", "int8", "int4-32", "int4-128"])
@pytest.mark.parametrize("sampling", [GREEDY, SEEDED], ids=["greedy", "seeded"])
def test_a_small_model_across_chunk_sizes_and_threads(model, tp, quantize, sampling):
    flags, prompt = {"dtype": "bfloat16", "quantize": quantize, "tp": tp}, tokens(298, 0)
    sampling = sampling | {"max_tokens": 36}
    expected = LocalReplica(model, **flags).answer(prompt, **sampling)
    for step_tokens, threads in [(512, 2), (61, 3), (100, 1)]:
        replica = LocalReplica(model, step_tokens=step_tokens, threads=threads, **flags)
        check_every_circumstance(replica, prompt, sampling, expected)
    assert LocalReplica(model, step_tokens=1, **flags).answer(prompt, **sampling) == expected


@pytest.mark.parametrize(("tp", "quantize"), [(1, "int8"), (2, "none")])  # tests/e2e has int8 at TP 2
def test_a_real_model(tp, quantize):
    flags, prompt = {"quantize": quantize, "tp": tp}, tokens(28, 0)
    first, second = LocalReplica(SMOL, **flags), LocalReplica(SMOL, step_tokens=23, threads=2, **flags)
    for sampling in (GREEDY | {"max_tokens": 16}, SEEDED | {"max_tokens": 16}):
        check_every_circumstance(second, prompt, sampling, first.answer(prompt, **sampling))


def test_a_scored_prompt_is_the_same_in_chunks_and_agrees_with_decoding(model):
    replica = LocalReplica(model, quantize="int8")
    answer = replica.answer(tokens(200, 0), max_tokens=20, logprobs=0)
    whole = tokens(200, 0) + answer.tokens
    assert replica.score(whole)[199:] == [entry.chosen for entry in answer.logprobs]
    assert LocalReplica(model, quantize="int8", step_tokens=7).score(whole) == replica.score(whole)


def test_an_answer_goes_on_from_any_step_on_another_replica(model):
    first, second = LocalReplica(model, step_tokens=16), LocalReplica(model, threads=2)
    prompt, sampling = tokens(40, 0), SEEDED | {"max_tokens": 6, "score_prompt": True, "min_tokens": 4}
    expected = first.answer(prompt, **sampling)
    for steps in range(8):
        first.restart()
        answer = first.submit(prompt, **sampling)
        for _ in range(steps):
            first.step()
        second.resume(prompt, answer, **sampling)
        assert answer == expected


def test_ranks_on_several_nodes_and_another_share_of_the_cores_change_no_bit(model, monkeypatch):
    prompt, sampling = tokens(70, 0), SEEDED | {"max_tokens": 8, "score_prompt": True}
    together = LocalReplica(model, tp=3)
    expected = together.answer(prompt, **sampling)
    monkeypatch.setattr(local, "Rendezvous", partial(local.Rendezvous, spans=True))
    assert LocalReplica(model, tp=3, step_tokens=32).answer(prompt, **sampling) == expected
    for threads in (3, 1):
        for runner in together.runners:
            runner.tune(threads, spin=False)
        assert together.answer(prompt, **sampling) == expected
