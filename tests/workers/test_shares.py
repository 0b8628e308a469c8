"""How the scheduler shares places, prefill, KV and time between keys and requests. No model runs."""

from collections import Counter
from itertools import count
from random import Random

import pytest

from shardline_core.messages import Sampling, Submit
from shardline_workers.engine.budgets import PrefillBudget
from shardline_workers.engine.scheduler import Scheduler
from shardline_workers.engine.sequence import Sequence
from shardline_workers.engine.shares import MAX_OVERTAKES
from shardline_workers.kv_cache.block_pool import BlockPool


class Traffic:
    """A step takes one unit of time, and `token_cost` more for each of its tokens."""

    def __init__(self, places=8, blocks=4096, step_tokens=512, token_cost=0.0):
        self.pool, self.token_cost, self.ids = BlockPool(blocks), token_cost, count(1)
        budget = PrefillBudget(1000 if token_cost else 0, 0)
        self.scheduler = Scheduler(self.pool, budget, places, step_tokens, max(places, 64))
        self.computed, self.seconds, self.chunks = Counter(), 0.0, []

    def send(self, length=4, tokens=1, n=1, prompts=1, key="", priority=0, prefix=(), scored=False):
        request, sequences = next(self.ids), []
        for _ in range(prompts):
            prompt = [*prefix, *[next(self.ids)] * length]
            for choice in range(n):
                sampling = Sampling(max_tokens=tokens, score_prompt=scored and not choice)
                submit = Submit(next(self.ids), prompt, sampling, request=request, key=key, priority=priority)
                sequences.append(Sequence(submit, "v"))
                self.scheduler.add(sequences[-1])
        return sequences

    def step(self, steps=1):
        for _ in range(steps):
            self.chunks = self.scheduler.schedule()
            assert bool(self.chunks) != self.scheduler.idle
            for sequence, start, end, *_ in self.chunks:
                self.computed[sequence.key] += end - start
                if end == len(sequence.tokens):
                    self.scheduler.accept(sequence, [sequence.id])
                    if sequence.generated == sequence.sampling.max_tokens:
                        self.scheduler.remove(sequence.id)
            seconds = 1 + self.token_cost * sum(chunk.end - chunk.start for chunk in self.chunks)
            self.scheduler.observe(self.chunks, seconds)
            self.seconds += seconds

    def finish(self, sequences=None, each_step=lambda: None):
        """Returns how many steps it took."""
        sequences = sequences or self.scheduler.sequences
        for steps in range(20_000):
            if not any(map(self.scheduler.holds, sequences)):
                return steps
            each_step()
            self.step()
        pytest.fail("they starve")

    def places(self, *requests):
        return [sum(chunk.sequence in request for chunk in self.chunks) for request in requests]


@pytest.mark.parametrize("key", ["", "other"])
@pytest.mark.parametrize("places", [8, 64])
def test_a_lone_request_has_every_place_until_a_newcomer_takes_one_at_once(key, places):
    traffic = Traffic(places)
    big = traffic.send(tokens=500, n=128, prompts=8, priority=-5)
    traffic.step(2)
    assert traffic.places(big) == [places]
    assert traffic.finish(traffic.send(key=key)) == 1
    traffic.step()
    assert traffic.places(big) == [places]
    assert traffic.scheduler.load.preemptions == 0


@pytest.mark.parametrize("seed", range(20))
def test_places_settle_evenly_between_keys_and_between_a_keys_requests(seed):
    random, traffic, keys = Random(seed), Traffic(places=24), {}
    for _ in range(random.randint(2, 7)):
        key = random.choice("abc")
        keys.setdefault(key, []).append(traffic.send(tokens=900, n=30, key=key, priority=-100 * ord(key)))
        traffic.step(random.randrange(4))
    traffic.step(30)
    shares = [traffic.places(*requests) for requests in keys.values()]
    totals, running = [sum(each) for each in shares], {chunk.sequence for chunk in traffic.chunks}
    assert sum(totals) == 24
    assert all(max(each) - min(each) <= 1 for each in (totals, *shares))
    for _ in range(20):
        traffic.step()
        assert {chunk.sequence for chunk in traffic.chunks} == running


def test_many_urgent_requests_of_one_key_leave_another_its_half():
    traffic = Traffic()
    urgent = [traffic.send(tokens=99, key="a", priority=-9)[0] for _ in range(50)]
    traffic.step()
    other = traffic.send(tokens=99, n=9, key="b", priority=9)
    traffic.step(2)
    assert traffic.places(urgent, other) == [4, 4]


def test_a_lower_priority_goes_sooner_and_has_the_spare_places():
    traffic = Traffic(places=1)
    priorities = [5, 10**12, -3, 0, 200, 100, -3]
    sent = [traffic.send(priority=priority)[0] for priority in priorities]
    order = [traffic.step() or traffic.chunks[0].sequence for _ in sent]
    assert order == sorted(sent, key=lambda each: each.priority)

    traffic = Traffic()
    later = traffic.send(tokens=99, n=20, priority=1)
    traffic.step()
    sooner = traffic.send(tokens=99, n=20)
    traffic.step(2)
    assert traffic.places(sooner, later) == [7, 1]


def test_a_request_is_overtaken_only_so_often():
    traffic = Traffic(places=1)
    assert traffic.finish(traffic.send(priority=10**9), lambda: traffic.send(priority=-1)) == MAX_OVERTAKES + 1


@pytest.mark.parametrize("key", ["", "other"])
def test_short_prompts_pass_a_long_one_and_leave_it_about_half_of_the_prefill(key):
    traffic = Traffic(places=64, step_tokens=100)
    long = traffic.send(6000)
    traffic.step()
    assert traffic.finish(traffic.send(20, key=key)) == 1
    assert traffic.finish(long, lambda: [traffic.send(20, key=key) for _ in range(6)]) < 140


def test_a_long_conversation_that_is_cached_counts_as_short():
    traffic = Traffic(step_tokens=100)
    traffic.finish(traffic.send(prefix=range(3000)))
    for _ in range(20):
        traffic.send(2000)
    traffic.step()
    assert traffic.finish(traffic.send(prefix=range(3000))) == 1


def test_keys_prefill_equally_however_many_prompts_they_send():
    traffic = Traffic(places=64, step_tokens=100)
    for _ in range(30):
        traffic.send(300, key="many")
    traffic.step(5)
    traffic.send(5000, key="one")
    traffic.computed.clear()
    traffic.step(40)
    assert abs(traffic.computed["many"] - traffic.computed["one"]) <= 200


def test_requests_that_come_together_compute_their_prefix_once_and_so_do_the_siblings_of_a_scored_prompt():
    traffic = Traffic(places=64, step_tokens=100)
    for length in (30, 10, 20):
        traffic.send(length, prefix=range(1600))
    traffic.send(1601, n=128, scored=True, key="scored")
    traffic.finish()
    assert traffic.computed == {"": 1660, "scored": 1601 + 127}


@pytest.mark.parametrize("key", ["", "other"])
def test_the_request_that_fills_the_cache_gives_up_blocks_to_a_newcomer_and_as_that_grows(key):
    traffic = Traffic(places=64, blocks=40)
    traffic.send(150, tokens=400, prompts=8)
    traffic.step(3)
    assert traffic.pool.free == 0
    assert traffic.finish(traffic.send(20, tokens=100, key=key)) == 100


def test_a_prompt_that_waits_for_the_whole_cache_lets_short_ones_by_but_not_for_ever():
    traffic = Traffic(blocks=40)
    traffic.send(tokens=60)
    traffic.step()
    huge = traffic.send(630)
    assert traffic.finish(traffic.send()) == 1
    assert traffic.finish(huge, lambda: traffic.send(tokens=5)) < 70


@pytest.mark.parametrize("seed", range(25))
def test_no_request_starves_under_endless_mixed_traffic_and_every_block_comes_back(seed):
    random = Random(seed)
    blocks = random.choice([16, 40, 400])
    traffic = Traffic(random.choice([1, 3, 12]), blocks, random.choice([16, 100]), random.choice([0, 0.2]))

    def send():
        shape = random.choice([1, 17, 60, 200]), random.choice([1, 5, 40]), random.choice([1, 1, 6])
        options = {"key": random.choice("aab"), "priority": random.randint(-1, 1), "scored": random.random() < 0.2}
        return traffic.send(*shape, prompts=random.choice([1, 1, 2]), **options)

    def flood():
        if traffic.scheduler.load.waiting < 20:
            send()

    traffic.finish([sequence for _ in range(6) for sequence in send()], flood)
    traffic.finish()
    assert traffic.pool.free == blocks


@pytest.mark.parametrize("token_cost", [0.02, 0.2, 1])
@pytest.mark.parametrize(
    "costly",
    [{"tokens": 300, "n": 128}, {"length": 48, "n": 128, "prompts": 12}, {"length": 12000, "scored": True}],
    ids=["many choices", "many prompts", "scoring"],
)
def test_a_stream_keeps_over_half_its_speed_beside_a_heavy_request_that_also_advances(token_cost, costly):
    traffic = Traffic(places=64, token_cost=token_cost)
    stream = traffic.send(tokens=301, key="stream")
    traffic.step()
    traffic.send(**costly)
    traffic.seconds, usual = 0, 1 + token_cost
    assert traffic.finish(stream) == 300
    assert 1.3 < traffic.seconds / 300 / usual < 1.8
    traffic.step(20)
    assert sum(chunk.end - chunk.start for chunk in traffic.chunks) >= 63  # alone, it is not held back


def test_a_heavy_request_is_not_held_back_where_its_rows_are_nearly_free():
    traffic = Traffic(places=64, token_cost=0.001)
    traffic.send(tokens=99)
    heavy = traffic.send(tokens=99, n=128)
    traffic.step(20)
    assert traffic.places(heavy) == [63]
