"""Prices a fetch of KV from each tier against computing it again, by the speeds that the replicas measure."""

from shardline_core.messages import CacheStats, Tier

# Until a replica has measured them: a tier's speed in tokens a second, and that of prefill.
_FIRST_SPEEDS: dict[Tier, float] = {"host": 100_000.0, "peer": 20_000.0, "store": 10_000.0}
_FIRST_PREFILL_SPEED = 1_000.0
_WEIGHT = 0.25  # of a new measurement


class Prices:
    """Keeps a running mean of each speed. It is one for all replicas, so that noise never breaks a tie between them."""

    def __init__(self) -> None:
        self._measured: dict[str, float] = {}

    def observe(self, stats: CacheStats) -> None:
        speeds = [(tier, each.tokens_per_second) for tier, each in stats.tiers.items()]
        for name, speed in [*speeds, ("prefill", stats.prefill_tokens_per_second)]:
            if speed > 0:
                known = self._measured.get(name, speed)
                self._measured[name] = known + _WEIGHT * (speed - known)

    def speed(self, tier: Tier) -> float:
        """Gives the tokens that a fetch from this tier brings in a second."""
        return self._measured.get(tier, _FIRST_SPEEDS[tier])

    def saving(self, tier: Tier) -> float:
        """Gives the share of a prefill's time that a fetch from this tier saves, which is 0 if the tier is slower."""
        prefill = self._measured.get("prefill", _FIRST_PREFILL_SPEED)
        if tier not in self._measured:  # a guess must not rule out the fetch that would measure it
            prefill = min(prefill, _FIRST_PREFILL_SPEED)
        return max(0.0, 1 - prefill / self.speed(tier))
