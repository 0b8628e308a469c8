"""A request's tokens and logprobs are the same bits, whatever else happens."""

from functools import partial

import pytest

from circumstances import GREEDY, SEEDED, check_every_circumstance, tokens
from replicas import LocalReplica
from shardline_workers.rank import local
from tiny import SMOL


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
