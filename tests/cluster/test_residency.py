"""Which models run when they do not all fit, and how they divide the cores."""

import math
import random
from dataclasses import dataclass, field

import pytest

from shardline_cluster.sizing.budget import Footprint, Need, check_fit, total
from shardline_cluster.sizing.cores import Threads, divide_cores
from shardline_cluster.sizing.nodes import GIB
from shardline_cluster.sizing.residency import LEAST_TURN_SECONDS, TURN_STARTS, Resident, decide
from shardline_core.errors import SetupError

NOTHING, TICK = Footprint(), 0.25


def running(name, size=1, gpus=0, **fields):
    return Resident(id=name, taken=Footprint(size, gpus), wanted=NOTHING, **{"ready_since": 0} | fields)


def asking(name, size=1, gpus=0, since=100):
    return Resident(id=name, taken=NOTHING, wanted=Footprint(size, gpus), wanted_since=since, waiting=1)


def test_the_least_recently_used_idle_model_makes_room():
    models = [running("busy", open=1), running("old", last_used=10), running("new", last_used=90), asking("next")]
    decision = decide(100, Footprint(3), models)
    assert (decision.grant, decision.stop, decision.hold) == ([], {"old": True}, set())


def test_only_models_that_free_what_is_short_are_stopped():
    models = [running("cpu", last_used=1), running("gpu", gpus=1, last_used=90), asking("next", gpus=1)]
    assert decide(100, Footprint(9, 1), models).stop == {"gpu": True}


@pytest.mark.parametrize(
    "fields", [{"on_demand": False}, {"stoppable": False}, {"ready_since": 99, "last_used": 99}, {"waiting": 1}]
)
def test_some_idle_models_keep_their_room(fields):
    assert not decide(100, Footprint(1), [running("kept", **fields), asking("next")]).stop


def test_a_turn_ends_once_the_model_has_been_idle_for_as_long_as_its_start_took():
    models = [running("slow", ready_since=60, start_seconds=30, last_used=75), asking("next")]
    assert [bool(decide(now, Footprint(1), models).stop) for now in (104, 105)] == [False, True]


def test_a_model_that_waits_for_gpus_holds_up_none_on_the_cpu():
    models = [running("busy", gpus=1, open=1), asking("gpu", gpus=1, since=1), asking("cpu", since=2)]
    decision = decide(100, Footprint(9, 1), models)
    assert (decision.grant, decision.hold) == (["cpu"], {"busy"})


def test_a_small_model_does_not_take_the_room_that_a_large_one_waits_for():
    models = [running("busy", 2, open=1), asking("large", 3, since=1), asking("small", since=2)]
    assert not decide(100, Footprint(3), models).grant


def test_an_idle_model_stops_after_its_scale_down_seconds():
    models = [running("idle", last_used=40, idle_seconds=60), running("recent", last_used=41, idle_seconds=60)]
    assert decide(100, Footprint(9), models).stop == {"idle": False}


@dataclass
class Model:
    """Stands for a deployment and the router's requests for it."""

    name: str
    size: Footprint
    start_seconds: float
    rate: float  # of requests, each tick
    ready: float | None = None  # when its replica is or was ready, if it has one
    asked: float = 0.0
    last_used: float = 0.0
    held: bool = False
    starts: int = 0
    waiting: list = field(default_factory=list)  # when each arrived
    open: list = field(default_factory=list)  # when each ends

    def resident(self, now):
        up = self.ready is not None
        return Resident(
            id=self.name,
            taken=self.size * up,
            wanted=self.size * bool(self.waiting and not up),
            wanted_since=self.asked,
            open=len(self.open),
            waiting=len(self.waiting),
            held=self.held,
            last_used=self.last_used,
            ready_since=self.ready if up and self.ready <= now else math.inf,
            start_seconds=self.start_seconds,
        )


def simulate(draw, models, budget, seconds, longest_request):
    """Returns the longest wait of any request, served or not."""
    longest = 0
    for now in (tick * TICK for tick in range(int(seconds / TICK))):
        for each in models:
            each.open = [end for end in each.open if end > now]
            if draw.random() < each.rate:
                each.asked = each.asked if each.waiting else now
                each.waiting.append(now)
            longest = max(longest, now - each.waiting[0] if each.waiting else 0)
            if each.ready is not None and each.ready <= now and not each.held:
                each.open += [now + draw.uniform(0, longest_request) for _ in each.waiting]
                each.waiting = []
            each.last_used = now if each.open or each.waiting else each.last_used
        decision = decide(now, budget, [each.resident(now) for each in models])
        for each in models:
            each.held = each.name in decision.hold
            if each.name in decision.stop:
                assert not each.open
                turn = max(LEAST_TURN_SECONDS, TURN_STARTS * each.start_seconds)
                assert now >= min(each.ready + turn, each.last_used + LEAST_TURN_SECONDS)
                each.ready, each.asked = None, now
            if each.name in decision.grant:
                each.ready, each.starts = now + each.start_seconds, each.starts + 1
        assert not total(each.size for each in models if each.ready is not None).beyond(budget)
    return longest


@pytest.mark.parametrize("seed", range(25))
def test_random_traffic_never_overdraws_the_budget_cuts_a_request_or_starves_a_model(seed):
    draw = random.Random(seed)
    budget = Footprint(draw.randint(4, 8), draw.randint(1, 2))
    sizes = [Footprint(draw.randint(1, 4), draw.randint(0, budget.gpus)) for _ in range(draw.randint(2, 5))]
    models = [Model(f"m{n}", size, draw.uniform(0.3, 2), draw.choice([0.02, 0.2, 1])) for n, size in enumerate(sizes)]
    one_turn = 2 + TURN_STARTS * 2 + 3 + 3 * TICK  # a start, the turn, and the last requests
    assert simulate(draw, models, budget, 200, longest_request=3) < (len(models) + 1) * one_turn


@pytest.mark.parametrize("longest_request", [0.1, 3])
def test_two_models_that_do_not_fit_together_take_turns_of_many_requests(longest_request):
    models = [Model(name, Footprint(2), start_seconds=2, rate=0.5) for name in "ab"]
    assert simulate(random.Random(0), models, Footprint(3), 300, longest_request) < 20
    assert all(10 <= each.starts <= 15 for each in models)  # for about 600 requests each


def test_models_that_could_never_run_are_refused_with_what_each_takes():
    chat, other = Need("chat", Footprint(5 * GIB), False), Need("other", Footprint(4 * GIB), True)
    check_fit([chat, other, other], Footprint(9 * GIB))
    with pytest.raises(
        SetupError, match=r"9\.0 GiB at once, and the server has 8\.0: 'chat' takes 5\.0, 'other' takes 4"
    ):
        check_fit([chat, other], Footprint(8 * GIB))
    with pytest.raises(SetupError, match=r"2 GPUs at once, and the server has 1.*--replicas 0:1"):
        check_fit([Need(name, Footprint(1, 1), False) for name in "ab"], Footprint(GIB, 1))


@pytest.mark.parametrize(
    ("cores", "busy", "expected"),
    [
        (8, [(1, 8)], [(8, True)]),
        (8, [(1, 8), (1, 8)], [(4, True), (4, True)]),
        (8, [(1, 8), (2, 4)], [(4, True), (2, True)]),
        (8, [(1, 8), (1, 1)], [(7, True), (1, True)]),  # the second has --threads 1
        (2, [(1, 2)] * 3, [(1, False)] * 3),
    ],
)
def test_busy_models_share_the_cores(cores, busy, expected):
    given = {str(index): (ranks, Threads(threads, True)) for index, (ranks, threads) in enumerate(busy)}
    assert list(divide_cores(cores, given).values()) == expected
