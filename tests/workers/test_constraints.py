"""Grammars, which run beside the engine's steps, and the other rules on which tokens may be drawn."""

import threading
import time
from random import Random

import pytest

from guided import END, GRAMMAR, LEXICON
from overlapping import overlap
from replicas import LocalReplica
from shardline_core.grammars import Matchers
from shardline_core.messages import Cancel, Sampling, Submit
from shardline_workers.engine import grammar_workers
from shardline_workers.engine.token_rules import BadWords

AMBIGUOUS = '%llguidance {"no_forcing": true}\nstart: x+\nx: A | x x\nA: /[abc]/'


@pytest.fixture(scope="module")
def loaded(model):
    return LocalReplica(model)


@pytest.fixture(params=["waiting", "overlapping"])
def replica(loaded, request):
    loaded.answers.clear()
    loaded.restart() if request.param == "waiting" else overlap(loaded)
    return loaded


def submit(replica, number, grammar=GRAMMAR, request=None, generated=(), **sampling):
    sampling = Sampling(**{"max_tokens": 40, "stop_tokens": (END,), "grammar": grammar, "logprobs": 1} | sampling)
    submit = Submit(number, [1, 2], sampling, generated=list(generated), lexicon=LEXICON, request=request or number)
    replica.engine.handle(submit)
    return replica.answers[number]


def step_until(replica, condition):
    deadline = time.monotonic() + 60
    while not condition():
        assert time.monotonic() < deadline
        replica.step()


@pytest.mark.parametrize("stalled", ["compile", "replay", "mask"])
def test_a_stalled_grammar_holds_up_no_other_request_and_then_gives_its_usual_answers(replica, monkeypatch, stalled):
    expected = [submit(replica, 100 + choice, choice=choice) for choice in range(5)]
    replica.finish()
    entered, go, method = threading.Event(), threading.Event(), "compile" if stalled == "compile" else "consume"
    real, skipped = getattr(Matchers, method), 2 if stalled == "replay" else 0

    def stall_once(*args):
        if not entered.is_set():
            entered.set()
            assert go.wait(60)
        return real(*args)

    monkeypatch.setattr(Matchers, method, stall_once)
    late = [submit(replica, 200 + n, request=7, choice=n, generated=expected[n].tokens[:skipped]) for n in range(5)]
    step_until(replica, entered.is_set)
    cheap, free = submit(replica, 300), replica.submit([3], max_tokens=20)
    step_until(replica, lambda: cheap.finish and free.finish)
    assert cheap == expected[0]
    assert not any(answer.tokens for answer in late)
    replica.engine.handle(Cancel(204))
    go.set()
    replica.finish()
    for answer, usual in zip(late[:4], expected, strict=False):
        assert (answer.tokens, answer.logprobs) == (usual.tokens[skipped:], usual.logprobs[skipped:])
        assert answer.finish == "stop"
    assert (late[4].tokens, replica.report.load.kv_use) == ([], 0)


def test_masks_are_budgeted_by_cpu_time_and_a_request_that_stays_over_it_fails_alone(replica, monkeypatch):
    spent, real = threading.local(), Matchers.consume

    def consume(matchers, matcher, token, release_gil):
        spent.seconds = getattr(spent, "seconds", 0) + (0.1 if token == 7 else 0)
        real(matchers, matcher, token, release_gil)

    monkeypatch.setattr(Matchers, "consume", consume)
    monkeypatch.setattr(grammar_workers.time, "thread_time", lambda: getattr(spent, "seconds", 0))
    monkeypatch.setattr(grammar_workers, "REST", 0)
    costly = '%llguidance {"no_forcing": true}\nstart: /x+/'  # token 7
    brief = submit(replica, 100, costly, max_tokens=8, stop_tokens=())
    many = [submit(replica, 200 + n, costly, request=7, choice=n, stop_tokens=()) for n in range(6)]
    cheap = submit(replica, 300)
    replica.finish()
    assert (brief.tokens, brief.finish, cheap.finish) == ([7] * 8, "length", "stop")
    assert all("less ambiguous" in answer.error for answer in many)
    assert sum(len(answer.tokens) for answer in many) == 13  # each is 75 ms over


def test_a_grammar_that_ends_at_max_tokens_has_stopped(replica):
    answer = submit(replica, 100, '%llguidance {"no_forcing": true}\nstart: "xxx"', max_tokens=3)
    replica.finish()
    assert (answer.tokens, answer.finish) == ([7, 7, 7], "stop")


def test_only_allowed_tokens_are_drawn_and_they_combine_with_every_other_rule(replica):
    def drawn(**sampling):
        return set(replica.answer([1], max_tokens=60, temperature=2, **sampling).tokens)

    assert drawn(allowed_tokens=(300, 0, 64, 64)) == {0, 64, 300}
    assert drawn(allowed_tokens=(3, 4, 5), bad_words=((4,),), stop_tokens=(5,), min_tokens=60) == {3}
    assert drawn(allowed_tokens=(3,), logit_bias=((9, 100.0),)) == {3}
    assert drawn(allowed_tokens=tuple(range(301))) == drawn()
    guided = submit(replica, 100, AMBIGUOUS, allowed_tokens=(1, 2, 7, 200), max_tokens=30, temperature=2)
    disjoint = submit(replica, 101, AMBIGUOUS, allowed_tokens=(7,))
    banned = submit(replica, 102, None, allowed_tokens=(7,), bad_words=((7,),))
    replica.finish()
    assert set(guided.tokens) == {1, 2}
    assert "allowed_token_ids" in disjoint.error and "allowed_token_ids" in banned.error


@pytest.mark.parametrize("seed", range(5))
def test_the_banned_tokens_are_those_that_would_complete_a_bad_word(seed):
    random = Random(seed)
    words = [tuple(random.choices(range(4), k=random.randint(1, 5))) for _ in range(12)]
    for _ in range(100):
        last = random.choices(range(4), k=random.randint(0, 6))
        expected = {token for token in range(4) for word in words if (*last, token)[-len(word) :] == word}
        assert set(BadWords(words).banned(last)) == expected


@pytest.mark.parametrize("seed", range(3))
def test_answers_are_the_same_however_keys_priorities_and_throttling_order_them(model, loaded, seed):
    random, shared = Random(seed), LocalReplica(model, max_running=4, kv_cache_tokens=160, prefill_seconds=0.4)
    loaded.restart()
    loaded.answers.clear()
    if seed % 2:
        overlap(shared)
    number = 0
    for request in range(14):
        prompt = random.choices(range(8), k=random.choice([2, 17, 70]))
        fields = {"request": request, "key": random.choice("ab"), "priority": random.randint(0, 2), "lexicon": LEXICON}
        options = random.choice([{}, {"grammar": GRAMMAR, "stop_tokens": (END,)}, {"score_prompt": True}])
        for choice in range(random.choice([1, 1, 8])):
            sampling = Sampling(max_tokens=random.choice([1, 30]), seed=request, choice=choice, logprobs=1, **options)
            shared.engine.handle(Submit(number := number + 1, prompt, sampling, **fields))
            loaded.engine.handle(Submit(number, prompt, sampling, lexicon=LEXICON))
        for _ in range(random.randrange(12)):
            shared.step()
    shared.finish()
    loaded.finish()
    assert shared.answers == loaded.answers
    assert len(shared.answers) == number and shared.report.load.preemptions
