"""Decides from measured speeds whether fetching blocks beats recomputing them. It does no I/O."""

from collections import Counter

from shardline_core.hashing import BLOCK_TOKENS
from shardline_workers.engine.budgets import PrefillBudget
from shardline_workers.engine.spec import ReplicaSpec
from shardline_workers.models.sharding import Shard

MEMORY_SECONDS = 15.0  # after which a source that was too slow is tried again
DECAY = 0.7  # the weight that earlier fetches keep at each new one
# A fetch may take this much longer than the prefill would, because it takes nothing from the other sequences' steps.
SLACK_SECONDS = {"cpu": 0.1, "cuda": 0.005}
NOMINAL_FLOPS = {"cpu": 5e10, "cuda": 2e14}  # of a thread or a GPU, until a prefill has been measured


class FetchMeter:
    """Counts what one source has given, and learns its latency and its bandwidth."""

    def __init__(self) -> None:
        self.tokens = self.read_bytes = self.served_bytes = 0
        self.faults = Counter[str]()
        self._latency = self._bytes = self._seconds = self._blocks = self._busy = 0.0
        self._measured = -MEMORY_SECONDS

    @property
    def tokens_per_second(self) -> float:
        return self._busy and self._blocks * BLOCK_TOKENS / self._busy

    def observe(self, blocks: int, size: int, latency: float, seconds: float, now: float) -> None:
        """Takes a fetch of `size` bytes that took `seconds` in all, and `latency` until its first block."""
        kept = DECAY if now < self._measured + MEMORY_SECONDS else 0.0
        self._latency = kept * self._latency + (1 - kept) * latency
        self._bytes, self._seconds = kept * self._bytes + size, kept * self._seconds + seconds - latency
        self._blocks, self._busy = kept * self._blocks + blocks, kept * self._busy + seconds
        self._measured = now

    def seconds(self, size: int, now: float) -> float:
        """Estimates a fetch's time. It gives 0 if it has no recent measurement, so that one is made."""
        if now >= self._measured + MEMORY_SECONDS:
            return 0.0
        return self._latency + (self._bytes and size * self._seconds / self._bytes)


class RecomputeCost:
    """Estimates the time of a prefill, from the speed that the scheduler measures."""

    def __init__(self, spec: ReplicaSpec, budget: PrefillBudget) -> None:
        weights, self._budget = spec.weights, budget
        flops = NOMINAL_FLOPS[weights.device] * weights.ranks * (spec.threads if weights.device == "cpu" else 1)
        self._nominal = flops / (2 * Shard(weights.architecture).active_layer_weights)
        self._slack = SLACK_SECONDS[weights.device]

    def seconds(self, first: int, end: int) -> float:
        """Gives the time for a sequence's blocks [first, end)."""
        work = self._budget.work(first * BLOCK_TOKENS, (end - first) * BLOCK_TOKENS)
        return work / (self._budget.rate or self._nominal)

    def exceeds(self, fetch_seconds: float, first: int, end: int) -> bool:
        """Says whether a fetch of those blocks pays. It always does until a prefill has been measured."""
        return not self._budget.rate or fetch_seconds < self.seconds(first, end) + self._slack
