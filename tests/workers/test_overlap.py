"""An engine that plans each step before it has the last one's tokens, as on a GPU, against one that waits.

Both run the native CPU kernels, whose results do not depend on the batch, so their answers must be the same bits.
"""

from random import Random

import pytest

from guided import GRAMMAR, LEXICON, check_guided_answers
from overlapping import overlap
from replicas import LocalReplica
from shardline_core.hashing import block_hashes, root_hash
from shardline_core.messages import Cancel, Load, Sampling, Submit
from tiny import write_model


@pytest.fixture(scope="module")
def waiting(model):
    return LocalReplica(model)


@pytest.fixture(scope="module")
def replica(model):
    return LocalReplica(model)


def random_request(random, earlier):
    """Prompts often continue an earlier answer, so a block published under a wrong hash would be read."""
    prompt = random.choice(earlier)[:50] if earlier and random.random() < 0.5 else []
    prompt += random.choices(range(8), k=random.choice([1, 2, 14, 15, 16]))
    sampling = {
        "max_tokens": random.choice([0, 1, 2, 3, 17, 30]),
        "temperature": random.choice([0, 1]),
        "seed": random.getrandbits(64),
        "logit_bias": tuple((token, 8.0) for token in range(8)),
        "stop_tokens": random.choice([(), (), (1,), (2, 3), tuple(range(301))]),
        "min_tokens": random.choice([0, 0, 2]),
        "logprobs": random.choice([None, 0, 2]),
        "score_prompt": random.random() < 0.2,
    }
    return prompt, sampling | random.choice([{}, {"frequency_penalty": 0.7}, {"repetition_penalty": 1.4}])


@pytest.mark.parametrize("seed", range(8))
def test_answers_and_cached_blocks_are_those_of_an_engine_that_waits(waiting, replica, seed):
    random, cached, texts, requests = Random(seed), set(), [], {}
    step_tokens = random.choice([7, 40])
    device = overlap(replica, kv_cache_tokens=96, max_running=random.choice([3, 8]), step_tokens=step_tokens)

    def step():
        replica.step()
        cached.update(replica.report.stored)
        cached.difference_update(replica.report.evicted)

    cancelled = {}
    for _ in range(60):
        prompt, sampling = random_request(random, texts)
        expected, answer = waiting.answer(prompt, **sampling), replica.submit(prompt, **sampling)
        texts.append(prompt + expected.tokens)
        requests[max(replica.answers)] = answer, expected
        for _ in range(random.randrange(8)):
            step()
        if random.random() < 0.3 and not requests[number := random.choice(list(requests)[-4:])][0].finish:
            replica.engine.handle(Cancel(number))
            cancelled[number] = len(requests[number][0].tokens)
    while not replica.engine.idle:
        step()

    for number, (answer, expected) in requests.items():
        if number in cancelled:
            assert (answer.tokens, answer.finish) == (expected.tokens[: cancelled[number]], None)
        else:
            assert answer == expected
    assert cancelled and device.fed and replica.report.load.preemptions
    assert replica.engine.load.kv_use == 0
    assert cached <= {each for text in texts for each in block_hashes(root_hash(replica.spec.version, ""), text)}


@pytest.mark.parametrize("window", [1, 16, 21])
def test_a_step_in_flight_keeps_the_blocks_that_its_window_and_the_next_turn_need(tmp_path, window):
    write_model(tmp_path, family="gemma3_text", sliding_window=window)
    waiting, replica = LocalReplica(tmp_path), LocalReplica(tmp_path)
    overlap(replica, kv_cache_tokens=256)
    prompt = list(range(100))
    for count in (12, 16, 17, 31):
        asked = {"max_tokens": count, "logprobs": 0, "seed": count}
        answer = replica.answer(prompt, **asked)
        assert answer == waiting.answer(prompt, **asked)
        assert answer.cached_tokens == (0 if count == 12 else (len(prompt) - 1) // 16 * 16)
        prompt += answer.tokens


def test_a_block_that_ends_in_a_fed_token_is_cached_and_no_step_runs_past_max_tokens(replica):
    device = overlap(replica)
    first = replica.answer(range(14), max_tokens=3)
    assert device.fed == 2
    assert replica.answer([*range(14), *first.tokens], max_tokens=1).cached_tokens == 16


def test_a_step_in_flight_keeps_the_engine_busy_and_is_not_credited_to_a_new_request_with_its_id(waiting, replica):
    overlap(replica)
    engine = replica.engine
    engine.handle(Submit(1, [5, 6], Sampling(max_tokens=9)))
    assert engine.step().outputs == []
    engine.reset()
    assert not engine.idle
    engine.handle(Submit(1, [7, 8, 9], Sampling(max_tokens=1)))
    assert engine.step().outputs == []
    report = engine.step()
    assert [output.tokens for output in report.outputs] == [waiting.answer([7, 8, 9], max_tokens=1).tokens]
    assert (report.load, engine.idle) == (Load(), True)


def test_grammars_and_bad_words_wait_for_the_last_token_and_give_the_same_answers(waiting, replica):
    device = overlap(replica, kv_cache_tokens=96)
    assert check_guided_answers(replica) == check_guided_answers(waiting)
    assert device.fed and replica.report.load.preemptions


def test_a_sequence_whose_grammar_is_being_compiled_counts_as_waiting_and_can_be_cancelled(waiting):
    engine = waiting.engine
    engine.handle(Submit(-1, [5], Sampling(max_tokens=9, grammar=GRAMMAR), lexicon=LEXICON))
    assert (engine.idle, engine.report().load.waiting) == (False, 1)
    engine.handle(Cancel(-1))
    assert engine.idle and engine.step().outputs == []
