import math
from unittest.mock import Mock

import pytest
import torch
from safetensors.torch import load_file, save_file

from replicas import LocalReplica
from shardline_core.messages import Cancel, Load
from shardline_workers.rank.endpoint import EngineEndpoint
from tiny import write_model

PROMPT = list(range(10, 50))


@pytest.fixture
def replica(model):
    return LocalReplica(model)


def test_a_stop_token_ends_the_answer_but_not_before_min_tokens(replica):
    sampling = {"max_tokens": 20, "logit_bias": ((7, 100.0),), "stop_tokens": (7,)}
    assert (answer := replica.answer(PROMPT, **sampling)).tokens == [7]
    assert answer.finish == "stop"
    assert replica.answer(PROMPT, min_tokens=5, **sampling).tokens.index(7) == 5


def test_logprobs_are_the_models_own(replica):
    plain = replica.answer(PROMPT, max_tokens=1, temperature=0, logprobs=301).logprobs[0]
    assert plain.chosen == plain.top[0][1]
    assert sum(math.exp(logprob) for _, logprob in plain.top) == pytest.approx(1)
    bent = {"temperature": 0.3, "logit_bias": ((12, 100.0),), "repetition_penalty": 1.5, "logprobs": 2}
    [forced] = replica.answer(PROMPT, max_tokens=1, **bent).logprobs
    assert (forced.chosen, forced.top) == (dict(plain.top)[12], plain.top[:2])


@pytest.mark.parametrize("penalties", [{"presence_penalty": 1.0}, {"frequency_penalty": 0.4}], ids=str)
def test_presence_and_frequency_count_the_answer_only(replica, penalties):
    bias = {10: 4.0, 11: 3.5}  # both are in the prompt
    answer = replica.answer(
        PROMPT, max_tokens=25, temperature=0, logprobs=301, logit_bias=(*bias.items(),), **penalties
    )
    assert len(set(answer.tokens)) < 25
    for i, entry in enumerate(answer.logprobs):
        scores = {}
        for token, logprob in entry.top:
            said = answer.tokens[:i].count(token)
            penalty = penalties.get("presence_penalty", 0) * bool(said) + penalties.get("frequency_penalty", 0) * said
            scores[token] = logprob + bias.get(token, 0) - penalty
        assert answer.tokens[i] == max(scores, key=scores.get)


def test_the_repetition_penalty_counts_the_prompt_too(replica):
    prompt = list(range(200))
    assert set(replica.answer(prompt, max_tokens=15, temperature=0).tokens) & set(prompt)
    said = replica.answer(prompt, max_tokens=15, temperature=0, repetition_penalty=100).tokens
    assert len(set(said) - set(prompt)) == 15


def test_seeds_and_choices_draw_differently(replica):
    keys = [(1, 0), (1, 1), (2, 0), (2**64 - 1, 0)]
    assert len({tuple(replica.answer(PROMPT, max_tokens=8, seed=s, choice=c).tokens) for s, c in keys}) == 4


def test_the_same_logits_draw_anew_at_each_position_and_alike_after_a_preemption(model):
    replica = LocalReplica(model, kv_cache_tokens=64)
    forward = replica.forward
    replica.forward = lambda batch: torch.zeros_like(forward(batch))  # every token is equally likely, everywhere
    alone = replica.answer(PROMPT[:16], max_tokens=40, seed=7).tokens
    assert len(set(alone)) > 30
    assert replica.answer(PROMPT[:20], max_tokens=36, seed=7).tokens == alone[4:]

    replica.submit(range(16), max_tokens=40)
    preempted = replica.answer(PROMPT[:16], max_tokens=40, seed=7)
    assert replica.report.load.preemptions
    assert preempted.tokens == alone


def test_answers_to_one_prompt_share_its_blocks_within_a_step(replica):
    answers = [replica.submit(PROMPT, max_tokens=4, temperature=0, logprobs=0) for _ in range(3)]
    replica.step()
    assert [(answer.cached_tokens, len(answer.tokens)) for answer in answers] == [(0, 1), (32, 1), (32, 1)]
    replica.finish()
    assert answers[0] == answers[1] == answers[2]


def test_a_salt_and_scoring_both_bypass_the_cache(replica):
    replica.answer(PROMPT, max_tokens=1)
    assert replica.answer(PROMPT, max_tokens=1, cache_salt="other").cached_tokens == 0
    scored = replica.answer(PROMPT, max_tokens=0, score_prompt=True)
    assert (scored.cached_tokens, len(scored.prompt_logprobs), scored.tokens) == (0, 39, [])


def test_cancelling_frees_a_running_and_a_waiting_sequence(model):
    replica = LocalReplica(model, max_running=1)
    running, waiting = replica.submit(PROMPT, max_tokens=50), replica.submit(PROMPT, max_tokens=50)
    replica.step()
    assert replica.report.load == Load(1, 1, 0, kv_use=3 / 64)
    for number in (0, 1, 12345):
        replica.engine.handle(Cancel(number))
    replica.step()
    assert (replica.report.load, len(running.tokens), waiting.tokens) == (Load(), 1, [])


@pytest.mark.parametrize("quantize", ["none", "int8"])
def test_logits_that_are_not_finite_fail_that_request_alone(tmp_path, quantize):
    file = write_model(tmp_path) / "model.safetensors"
    tensors = {name: tensor.clone() for name, tensor in load_file(file).items()}
    tensors["model.embed_tokens.weight"][5, 0] = math.nan
    save_file(tensors, file)
    replica = LocalReplica(tmp_path, quantize=quantize, kv_cache_tokens=128)
    sampling = {"max_tokens": 8, "temperature": 0, "logprobs": 1, "logit_bias": ((5, -100.0),)}
    expected = replica.answer(PROMPT[:20], **sampling)

    replica.restart()
    broken, beside = replica.submit([5] * 70, **sampling), replica.submit(PROMPT[:20], **sampling)
    replica.finish()
    assert (broken.finish, broken.tokens) == ("error", [])
    assert "not finite" in broken.error
    assert beside == expected

    replica.restart()
    assert replica.answer([*PROMPT[:16], 5, 9], **sampling).finish == "error"
    assert (after := replica.answer(PROMPT[:20], **sampling)) == expected
    assert after.cached_tokens == 16

    replica.restart()
    replica.answer([5] * 70, **sampling)
    replica.restart()  # so that it is given the blocks that are full of NaN
    assert replica.answer(PROMPT[:20], **sampling) == expected


def test_forbidding_every_token_fails_that_request_alone(replica):
    stuck = replica.submit(PROMPT, max_tokens=3, min_tokens=2, stop_tokens=tuple(range(301)))
    assert replica.answer(PROMPT, max_tokens=3).finish == "length"
    assert "min_tokens" in stuck.error


def test_a_sequence_that_lasts_one_step_is_announced_as_running(tmp_path):
    replica, announced = LocalReplica(write_model(tmp_path), kv_cache_tokens=160), []
    for _ in range(2):
        replica.submit(range(32), max_tokens=1)
    endpoint = EngineEndpoint()
    endpoint.engines[1] = replica.engine
    endpoint.resume(1)
    endpoint.connect(Mock(post=announced.append))
    announced.clear()
    report = endpoint.step()
    assert [(each.load.running, each.load.waiting) for each in (*announced, report)] == [(2, 0), (0, 0)]
    assert announced[0].load.kv_use > 0
