"""Turns the measured time of steps into limits on the tokens of the next, so that running streams keep their pace."""

import math

SLOWDOWN = 0.6  # the share of their usual step's time that one heavy request may add for the other streams
PROBE_STEPS = 32  # how often it sits a step out, so that the usual time is measured again


class PrefillBudget:
    """Limits a step's prefill so that running streams wait at most `seconds`, going by recent steps' speed.

    Work is counted in tokens at position 0. Attention makes a later token cost 1 + position * `depth_cost`.
    """

    def __init__(self, seconds: float, depth_cost: float, least_tokens: int = 16) -> None:
        self.least_tokens = least_tokens
        self._seconds = seconds
        self._depth_cost = depth_cost
        self.rate = 0.0  # work per second

    @property
    def unlimited(self) -> bool:
        return not self._seconds

    @property
    def allowance(self) -> float:
        """The prefill work that a step may do if it also decodes."""
        return self._seconds * self.rate if self._seconds else math.inf

    def chunk_seconds(self, step_tokens: int) -> float:
        """Estimates how long streams wait for the longest chunk of a prompt, or gives 0 if that is not known yet."""
        return self.rate and min(self._seconds or math.inf, step_tokens / self.rate)

    def work(self, start: int, count: int) -> float:
        return count * (1 + (start + count / 2) * self._depth_cost)

    def tokens_within(self, work: float, start: int, most: int) -> int:
        """Returns how many tokens from `start` on fit in `work`, up to `most`. Some fit while any work is left."""
        if work <= 0:
            return 0
        return min(most, max(self.least_tokens, int(min(most, work / self.work(start, most) * most))))

    def observe(self, tokens: int, work: float, seconds: float) -> None:
        """Updates the measured speed. It falls at once and rises gradually, and tiny steps are ignored."""
        if tokens >= self.least_tokens:
            rate = work / seconds
            self.rate = min(rate, (rate + self.rate) / 2) if self.rate else rate


class Throttle:
    """Limits the tokens that one heavy request has in a step, so that it slows other streams by at most `SLOWDOWN`.

    It goes by time alone, so it covers whatever makes those tokens costly, and does not bind where rows are nearly
    free. If even one token is too much, the request sits out steps until the others have made up the time.
    """

    def __init__(self) -> None:
        self._usual = 0.0  # seconds for a step without the request
        self._tokens = 2.0
        self._debt = 0.0  # seconds that it has taken beyond its share
        self._steps = PROBE_STEPS  # since the last one without it

    @property
    def allowance(self) -> int:
        return 0 if self._steps >= PROBE_STEPS or self._debt > SLOWDOWN * self._usual else int(self._tokens)

    def observe(self, tokens: int, seconds: float) -> None:
        """Takes the time of a step that held the others' decodes, and `tokens` of the heavy request's."""
        if not tokens:
            self._usual = min(seconds, (seconds + self._usual) / 2) if self._usual else seconds
            self._steps = 0
        elif self._usual:
            fitting = tokens * SLOWDOWN * self._usual / max(seconds - self._usual, 1e-9)
            self._tokens = max(1, (self._tokens + min(fitting, max(2 * tokens + 1, self._tokens))) / 2)
            self._steps += 1
        if self._usual:
            self._debt = max(0, self._debt + seconds - (1 + SLOWDOWN) * self._usual)

    def excuse(self) -> None:
        """Lets the request into the next step, as another's prefill has hidden what the last one cost."""
        self._debt, self._steps = 0, min(self._steps, PROBE_STEPS - 1)
