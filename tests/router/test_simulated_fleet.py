import pytest

from benchmarks import prefixes
from simulator import Simulation, one_cache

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
    assert len(simulation.balancer.index) <= replicas * CACHE // 16
