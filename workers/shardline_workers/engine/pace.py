"""How much prefill fits in a step without holding up the running streams for too long."""

import math


class Pace:
    """Work is counted in tokens at position 0. Attention makes a later token cost 1 + position * `depth_cost`."""

    def __init__(self, seconds: float, depth_cost: float, least_tokens: int = 16) -> None:
        self._least_tokens = least_tokens
        self._seconds = seconds
        self._depth_cost = depth_cost
        self._rate = 0.0  # work a second

    @property
    def allowance(self) -> float:
        """The prefill work for a step that also decodes."""
        return self._seconds * self._rate if self._seconds else math.inf

    def work(self, start: int, count: int) -> float:
        return count * (1 + (start + count / 2) * self._depth_cost)

    def tokens_within(self, work: float, start: int, most: int) -> int:
        """How many tokens, up to `most`, to run from `start` on. Some always run while any work is left."""
        if work <= 0:
            return 0
        return min(most, max(self._least_tokens, int(min(most, work / self.work(start, most) * most))))

    def observe(self, tokens: int, work: float, seconds: float) -> None:
        if tokens >= self._least_tokens:
            rate = work / seconds
            self._rate = min(rate, (rate + self._rate) / 2) if self._rate else rate  # quick to slow down
