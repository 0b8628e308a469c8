import pytest

from benchmarks import prefixes
from simulator import Simulation, fresh_prompts, one_cache

CACHE = 8192


@pytest.mark.parametrize(
    ("replicas", "traffic"),
    [
        pytest.param(3, lambda: prefixes.documents(16, 1024, users=1, requests=200), id="one-user"),
        pytest.param(3, lambda: prefixes.documents(16, 1024, users=6, requests=400), id="documents"),
        pytest.param(16, lambda: prefixes.documents(89, 1024, users=48, requests=1200, skew=1), id="skewed"),
        pytest.param(3, lambda: prefixes.chats(users=12, conversations=3), id="chat"),
    ],
)
def test_prefix_routing_comes_near_one_cache_and_beats_round_robin(replicas, traffic):
    users, simulation = traffic(), Simulation("prefix", replicas, CACHE)
    prefix, blind = simulation.run(users), Simulation("round-robin", replicas, CACHE, peers=False).run(users)
    assert prefix.hit_rate >= 0.95 * one_cache(users, replicas, CACHE).hit_rate
    assert prefix.requests_per_second > 1.3 * blind.requests_per_second
    assert len(simulation.balancers[0].index) <= replicas * CACHE // 16


def test_four_routers_come_near_one_and_are_left_with_no_trace_of_each_others_load():
    users = prefixes.documents(89, 1024, users=48, requests=600, skew=1)
    four = Simulation("prefix", 16, CACHE, routers=4)
    assert four.run(users).hit_rate >= 0.97 * Simulation("prefix", 16, CACHE).run(users).hit_rate
    assert {(each.room(), len(each.index)) for each in four.balancers} == {(16 * 1088, len(four.balancers[0].index))}


@pytest.mark.parametrize("tier", ["host", "store"])
def test_a_tier_keeps_the_hits_of_chats_that_overflow_the_caches(tier):
    users = prefixes.chats(users=12, conversations=1)
    roomy, tight, tiered = (
        Simulation("prefix", 2, cache, **tiers).run(users, think_seconds=1).hit_rate
        for cache, tiers in [(CACHE * 4, {}), (2048, {}), (2048, {tier: CACHE * 4})]
    )
    assert tight < 0.8 * roomy and tiered > 0.97 * roomy


def test_prefill_replicas_keep_long_prompts_out_of_the_gaps_between_tokens():
    users = fresh_prompts(users=8, requests=4, tokens=2048)
    whole, split = (Simulation("prefix", 4 - n, CACHE, prefill=n).run(users, 32, 0.2) for n in (0, 2))
    assert max(split.longest_gaps) < max(whole.longest_gaps) / 5
