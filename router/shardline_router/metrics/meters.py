"""Keeps the router's counts as plain numbers, because prometheus-client would take a lock for each token."""

import asyncio
import contextlib
import time
from bisect import bisect_left
from collections import Counter, defaultdict
from collections.abc import Iterator
from typing import ClassVar

from msgspec import Struct, field

from shardline_core.errors import ApiError
from shardline_core.messages import Tier, TierStats
from shardline_router.metrics.trace import Trace, current

WAIT_BOUNDS = (0.005, 0.01, 0.025, 0.05, 0.1, 0.25, 0.5, 0.75, 1, 1.5, 2.5, 5, 7.5, 10, 20, 40, 80, 160, 320, 640)
GAP_BOUNDS = (0.001, 0.0025, 0.005, 0.0075, 0.01, 0.015, 0.025, 0.05, 0.075, 0.1, 0.15, 0.25, 0.5, 1, 2.5, 5, 10)
# These start at 0, or else `rate` would miss the first of each.
REFUSALS = ("overloaded", "no_replica", "starting", "start_failed", "asleep", "changing", "shutting_down")
TIER_FAULTS = ("damaged", "full", "slow", "unreachable")
TIER_COUNTS = ("read_tokens", "read_bytes", "written_bytes")  # the fields of `TierStats` that only grow


class Histogram(Struct):
    """Counts observations in buckets with the given upper bounds."""

    unsummed: ClassVar = ("bounds",)

    bounds: tuple[float, ...] = WAIT_BOUNDS
    counts: list[int] = []  # not cumulative
    sum: float = 0.0

    def __post_init__(self) -> None:
        self.counts = self.counts or [0] * (len(self.bounds) + 1)

    def observe(self, seconds: float) -> None:
        self.counts[bisect_left(self.bounds, seconds)] += 1
        self.sum += seconds


class Meter(Struct):
    """Holds one replica's totals, across all of its restarts."""

    # The replica reports these to every router, so they are not added up over the routers.
    unsummed: ClassVar = ("preemptions", "tiers", "_reported_tiers", "_reported_preemptions")

    first_token: Histogram = field(default_factory=Histogram)
    token_gap: Histogram = field(default_factory=lambda: Histogram(GAP_BOUNDS))
    queue_wait: Histogram = field(default_factory=Histogram)
    duration: Histogram = field(default_factory=Histogram)
    prompt_tokens: int = 0
    cached_tokens: int = 0
    generated_tokens: int = 0
    accepted_drafts: int = 0
    rejected_drafts: int = 0
    preemptions: int = 0
    failovers: int = 0
    failures: int = 0
    handovers: int = 0
    split_prompts: int = 0
    tiers: dict[tuple[Tier, str], int] = {}  # by tier, and by one of TIER_COUNTS or a kind of fault
    _reported_tiers: dict[tuple[Tier, str], int] = {}
    _reported_preemptions: int = 0

    def see_restart(self) -> None:
        self._reported_tiers = {}

    def see_tiers(self, tiers: dict[Tier, TierStats]) -> None:
        """Adds what a replica's counts for its tiers have grown by. One that has fallen has started again."""
        for tier, stats in tiers.items():
            counts = {name: getattr(stats, name) for name in TIER_COUNTS} | dict.fromkeys(TIER_FAULTS, 0) | stats.faults
            for name, count in counts.items():
                before, self._reported_tiers[tier, name] = self._reported_tiers.get((tier, name), 0), count
                self.tiers[tier, name] = self.tiers.get((tier, name), 0) + count - (before if count >= before else 0)

    def see_preemptions(self, reported: int) -> None:
        """Adds a replica's new preemptions. Its own count starts again at each restart or change."""
        self.preemptions += reported - (self._reported_preemptions if reported >= self._reported_preemptions else 0)
        self._reported_preemptions = reported


class RouterState(Struct, frozen=True, kw_only=True):
    """Describes one router process."""

    id: int
    pid: int | None = None
    node: str = ""
    up: bool = False
    restarts: int = 0
    open_requests: int = 0
    cpu_seconds: float = 0.0
    memory_bytes: int = 0


class Meters(Struct):
    """Holds one model's counts, with a meter for each of its replicas."""

    # A new replica takes the lowest free name, so these are as many as there have ever been at once.
    replicas: dict[str, Meter] = field(default_factory=lambda: defaultdict(Meter))
    requests: dict[tuple[str, int], int] = field(default_factory=Counter)  # by route and status
    key_requests: dict[tuple[str, int], int] = field(default_factory=Counter)  # by their API key's name, and status
    refusals: dict[str, int] = field(default_factory=lambda: dict.fromkeys(REFUSALS, 0))

    def record(self, trace: Trace, seconds: float) -> None:
        self.requests[trace.route, trace.status] += 1
        if trace.key:
            self.key_requests[trace.key, trace.status] += 1
        if trace.replica is None:
            if trace.code in REFUSALS and not trace.route.startswith("/admin/"):
                self.refusals[trace.code] += 1
        elif trace.status == 200 and not trace.background:
            self.replicas[trace.replica].duration.observe(seconds)
        elif trace.status >= 500:
            self.replicas[trace.replica].failures += 1


class ServerMeters:
    """Counts each request under its model as it ends."""

    def __init__(self) -> None:
        self.models: dict[str, Meters] = {}  # by main name
        self.unnamed = Meters()  # for requests that ended before their model was known, or after it was removed

    @contextlib.contextmanager
    def tracing(self, route: str, given_id: object = None, routine: bool = False) -> Iterator[Trace]:
        """Traces and records one request. A probe or a poll is `routine`, and is recorded only if it fails."""
        trace = Trace.begin(route, given_id)
        token = current.set(trace)
        try:
            yield trace
        except (asyncio.CancelledError, GeneratorExit):
            trace.abandon()
            raise
        except Exception as error:
            if isinstance(error, ApiError):
                trace.status, trace.code = error.status, error.code
            elif trace.status == 200:
                trace.status, trace.code = 500, "internal_error"
            raise
        finally:
            with contextlib.suppress(ValueError):  # a generator may be closed by another task
                current.reset(token)
            if not routine or 400 <= trace.status < 499 or trace.status == 500:
                seconds = time.monotonic() - trace.began
                self.models.get(trace.model, self.unnamed).record(trace, seconds)
                trace.log(seconds)
