"""How background sequences give way in the scheduler. No model runs."""

from itertools import count
from random import Random

import pytest

from shardline_core.hashing import BLOCK_TOKENS
from shardline_core.messages import Sampling, Submit
from shardline_workers.engine.budgets import SLOWDOWN, PrefillBudget
from shardline_workers.engine.encoder_scheduler import EncoderScheduler
from shardline_workers.engine.scheduler import Scheduler
from shardline_workers.engine.sequence import Sequence
from shardline_workers.kv_cache.block_pool import BlockPool


class Replica:
    """A step takes one unit of time, and `token_cost` more for each of its tokens."""

    def __init__(self, places=8, blocks=4096, token_cost=0.0, prefill_seconds=0, kind=Scheduler, **pool):
        self.pool, self.token_cost, self.ids = BlockPool(blocks, **pool), token_cost, count(1)
        self.scheduler = kind(self.pool, PrefillBudget(prefill_seconds, 0), places, 128, 64)

    def send(self, length=4, tokens=1, key="", background=False):
        number = next(self.ids)
        sampling = Sampling(max_tokens=tokens)
        submit = Submit(number, [number] * length, sampling, request=number, key=key, background=background)
        self.scheduler.add(sequence := Sequence(submit, "v"))
        return sequence

    def step(self):
        """Returns the step's sequences and sizes, and its time."""
        chunks = self.scheduler.schedule()
        for sequence, _, end, *_ in chunks:
            if end == len(sequence.tokens):
                self.scheduler.accept(sequence, [sequence.id])
                if sequence.generated == sequence.sampling.max_tokens:
                    self.scheduler.remove(sequence.id)
        sizes = {each.sequence: each.end - each.start for each in chunks}
        self.scheduler.observe(chunks, seconds := 1 + self.token_cost * sum(sizes.values()))
        return sizes, seconds

    def steps_to_first_token(self, sequence):
        steps = []
        while not sequence.generated:
            steps.append([(each is sequence, size) for each, size in self.step()[0].items()])
        return steps


@pytest.mark.parametrize("seed", range(30))
def test_the_steps_up_to_a_first_token_are_those_of_an_idle_replica(seed):
    random = Random(seed)
    shape = {"places": random.choice([1, 3, 16]), "blocks": random.choice([24, 60, 4096])}
    busy = Replica(**shape)
    job = [busy.send(random.randint(1, 300), random.randint(1, 60), random.choice("ab"), True) for _ in range(40)]
    for _ in range(5):
        for _ in range(random.randrange(20)):
            busy.step()
        idle, length = Replica(**shape), random.randint(1, 350)
        expected = idle.steps_to_first_token(idle.send(length))
        assert busy.steps_to_first_token(busy.send(length, key=random.choice("ac"))) == expected
    while not busy.scheduler.idle:
        assert busy.step()[0]
    assert all(each.generated == each.sampling.max_tokens for each in job)
    assert busy.pool.usage == 0


def test_a_stream_is_never_preempted_for_a_job_and_keeps_its_pace():
    replica = Replica(places=32, blocks=64, token_cost=0.1)
    for _ in range(200):
        replica.send(30, 40, background=True)
    for _ in range(20):
        replica.step()
    replica.steps_to_first_token(stream := replica.send(100, 400))
    steps = [replica.step() for _ in range(399)]
    assert all(sizes[stream] == 1 for sizes, _ in steps)
    assert sum(seconds for _, seconds in steps) < 399 * 1.1 * (1 + SLOWDOWN) * 1.02
    assert sum(sum(sizes.values()) - 1 for sizes, _ in steps) > 399 * 3


def test_the_jobs_of_two_keys_share_the_places():
    replica = Replica()
    for key in "ab":
        for _ in range(20):
            replica.send(tokens=99, key=key, background=True)
        for _ in range(3):
            sizes, _ = replica.step()
    assert sorted(each.key for each in sizes) == [*"aaaabbbb"]


def test_a_jobs_own_steps_keep_to_the_prefill_budget_and_are_short_while_clients_come():
    replica = Replica(token_cost=0.2, prefill_seconds=24)
    replica.send(20_000, background=True)
    for _ in range(2):
        assert max(replica.step()[1] for _ in range(8)) <= 1 + 24 / 4  # each step has a fixed cost of 1
        assert 20 < max(replica.step()[1] for _ in range(30)) <= 24
        replica.steps_to_first_token(replica.send())


def test_a_job_waits_while_a_clients_grammar_is_compiled():
    replica = Replica()
    replica.send(background=True)
    replica.scheduler.expecting = True
    assert not replica.step()[0]


def test_an_encoder_gives_a_client_a_step_of_its_own():
    replica = Replica(kind=EncoderScheduler)
    job, text = replica.send(background=True), replica.send()
    for sequence in text, job:
        assert [chunk.sequence for chunk in replica.scheduler.schedule()] == [sequence]
        replica.scheduler.remove(sequence.id)


def test_a_job_leaves_a_clients_conversation_in_the_cache():
    replica = Replica(places=4, blocks=100)
    replica.steps_to_first_token(chat := replica.send(20 * BLOCK_TOKENS + 1))
    for _ in range(200):
        replica.send(5 * BLOCK_TOKENS, 3, background=True)
    while not replica.scheduler.idle:
        replica.step()
    assert len(replica.pool.match(chat.hashes(0, 20))) == 20


def test_a_job_touches_no_more_of_the_cache_than_it_may_keep():
    replica, touched = Replica(places=4, most_demoted=30), set()
    job = [replica.send(5 * BLOCK_TOKENS - 3, 3, background=True) for _ in range(200)]
    while not replica.scheduler.idle:
        touched.update(block for each in replica.step()[0] for block in each.blocks)
    assert len(touched) <= 30 + 4 * 5
    assert len(replica.pool.match(job[-1].hashes(0, 4))) == 4
