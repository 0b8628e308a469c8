"""Recurrent state is only a cache: it is batched, snapshotted, preempted and lost like KV, and no bit changes."""

from functools import cache
from random import Random

import pytest
from msgspec.structs import replace

from circumstances import GREEDY, SEEDED, check_every_circumstance, tokens
from guided import check_guided_answers
from overlapping import overlap
from replicas import LocalReplica
from shardline_workers.kv_cache.split import LEAST_SLOTS
from tiny import HYBRIDS, write_model


@pytest.fixture(scope="module")
def written(tmp_path_factory):
    return cache(lambda family: write_model(tmp_path_factory.mktemp(family), family=family))


@pytest.mark.parametrize(("number", "family"), list(enumerate(HYBRIDS)))
def test_an_answer_has_the_same_bits_in_every_circumstance(written, number, family):
    flags = {"dtype": "bfloat16", "quantize": ["none", "int8", "int4-32"][number % 3], "tp": 1 + number // 3}
    prompt, sampling = tokens(150, 0), [SEEDED, GREEDY][number % 2] | {"max_tokens": 36}
    first = LocalReplica(written(family), step_tokens=1, speculate="off", **flags)
    expected = first.answer(prompt, **sampling)
    replica = LocalReplica(written(family), step_tokens=61, threads=2, kv_cache_tokens=4096, **flags)
    check_every_circumstance(replica, prompt, sampling, expected)

    first.restart()
    begun = first.submit(prompt, **sampling)
    while len(begun.tokens) < 20:
        first.step()
    replica.restart()
    replica.resume(prompt, begun, **sampling)
    assert begun == expected


@pytest.mark.parametrize("family", ["qwen3_5_text", "nemotron_h", "lfm2"])
def test_later_turns_and_a_shared_system_prompt_recompute_few_tokens_and_change_no_bit(written, family):
    replica, random = LocalReplica(written(family), kv_cache_tokens=4096), Random(0)

    def ask(prompt, shared):
        answer = replica.answer(prompt, max_tokens=random.randint(30, 70), logprobs=1)
        assert shared - answer.cached_tokens <= 48
        assert answer == replica.answer(
            prompt, cache_salt=str(random.random()), max_tokens=len(answer.tokens), logprobs=1
        )
        return answer.tokens

    system = tokens(201, 0)
    for number in range(3):
        reply = ask(prompt := system + tokens(90, 1 + number), len(system) * (number == 2))
    prompt += reply + tokens(20, 5)
    reply = ask(prompt, len(prompt) - 20)
    ask(prompt[:-4] + reply[25:] + tokens(20, 6), len(prompt) - 4)  # the template has dropped the reply's thoughts


def test_a_system_prompt_is_reused_though_its_first_two_questions_began_alike(written):
    replica, system, opening = LocalReplica(written("lfm2"), kv_cache_tokens=4096), tokens(201, 0), tokens(12, 9)
    for number in (1, 2):
        replica.answer(system + opening + tokens(90, number), max_tokens=1)
    assert len(system) - replica.answer(system + tokens(90, 3), max_tokens=1).cached_tokens <= 48


def test_a_model_with_no_attention_layer_is_served(tmp_path):
    model = write_model(tmp_path, family="granitemoehybrid", layer_types=["mamba"] * 3)
    replica, prompt = LocalReplica(model), tokens(100, 0)
    first, again = (replica.answer(prompt, max_tokens=20, logprobs=0) for _ in range(2))
    assert (first, again.cached_tokens) == (again, 96)


def test_more_requests_than_slots_take_turns(written):
    replica = LocalReplica(written("qwen3_5_text"))
    prompts = [tokens(20 + number, number) for number in range(20)]
    expected = [replica.answer(prompt, max_tokens=20, logprobs=0) for prompt in prompts]
    replica.restart(spec := replace(replica.spec, cache_split=replica.spec.cache_split._replace(slot_tokens=4096)))
    answers = [replica.submit(prompt, max_tokens=20, logprobs=0) for prompt in prompts]
    replica.finish()
    assert (spec.blocks.states, answers) == (LEAST_SLOTS, expected)


def test_an_engine_that_plans_ahead_goes_back_a_token_when_a_mask_is_late(written, monkeypatch):
    replica = LocalReplica(written("qwen3_5_text"))
    expected = check_guided_answers(replica)
    monkeypatch.setattr("shardline_workers.engine.grammar_workers.GrammarWorkers.wait_for_masks", lambda *_: None)
    replica.answers.clear()
    overlap(replica)
    assert check_guided_answers(replica) == expected
