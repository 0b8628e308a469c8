"""The autoscaler against a fleet whose replicas each run eight sequences, and take 20 s to start."""

import random
from itertools import pairwise

import pytest

from shardline_router.fleet.autoscaler import Autoscaler, FleetLoad


def history(users, slots=8, kv_each=0.01, most=16):
    """The number of replicas in each second, with that many users."""
    autoscaler, ready_at, counts = Autoscaler(max_running=64, calm_seconds=60), [0], []
    for now, sequences in enumerate(users):
        serving = sum(moment <= now for moment in ready_at)
        running = min(sequences, slots * serving)
        queue_seconds = 10 * (sequences - running) / max(running, 1)
        reading = FleetLoad(len(ready_at), serving, running, sequences - running, queue_seconds, running * kv_each)
        wanted = min(most, autoscaler.decide(now, reading))
        ready_at = (ready_at + [now + 20] * wanted)[:wanted]
        counts.append(wanted)
    return counts


def changes(counts):
    return [after - before for before, after in pairwise(counts) if after != before]


def test_it_grows_to_the_load_without_overshooting_and_shrinks_only_after_a_calm():
    counts = history([60] * 200 + [2] * 200)
    assert changes(counts) == [1, 2, 4, -7]
    assert (counts[255], counts[-1]) == (8, 1)


def test_a_burst_of_two_seconds_adds_nothing():
    assert set(history(([100] * 2 + [1] * 8) * 30)) == {1}


def test_refusals_add_a_replica_though_the_queue_is_too_short_to_show_a_wait():
    autoscaler = Autoscaler(max_running=4, calm_seconds=60)
    assert [autoscaler.decide(now, FleetLoad(1, 1, 4, 0, 0, 0.1, refusals=now + 1)) for now in range(4)] == [1, 1, 1, 2]


def test_a_cache_that_is_nearly_full_adds_a_replica_though_nothing_waits():
    assert changes(history([8] * 300, kv_each=0.12)) == [1]


@pytest.mark.parametrize("mean", [4, 8, 9, 12, 16, 17, 25, 40])
def test_a_steady_load_with_noise_does_not_flap(mean):
    noise = random.Random(mean)
    counts = history([round(mean * noise.uniform(0.7, 1.3)) for _ in range(3600)])
    assert all(step > 0 for step in changes(counts))


def test_a_load_that_keeps_coming_back_teaches_it_to_stay():
    counts = history(([30] * 60 + [0] * 90) * 12)
    assert sum(step < 0 for step in changes(counts)) == 1
