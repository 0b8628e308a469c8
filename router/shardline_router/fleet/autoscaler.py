"""Decides how many replicas there should be. It does no I/O, and is told the time."""

import math
from collections import deque
from typing import NamedTuple

QUEUE_SECONDS = 2.0  # a longer wait to start is pressure
KV_SHARE = 0.9  # and so is a fuller cache
PRESSURE_SECONDS = 3.0  # for which it must last
CALM_QUEUE_SECONDS = 0.5
CALM_SHARE = 0.6  # of the load that made pressure, which is the most that fewer replicas may be left with
LONGEST_CALM = 8  # times the usual wait before a step down


class Reading(NamedTuple):
    replicas: int
    serving: int  # the next four are of these
    running: int
    waiting: int
    queue_seconds: float  # the mean of each one's longest wait
    kv_use: float  # the sum of their shares
    refusals: int = 0  # so far


class Autoscaler:
    """It goes up quickly and down slowly, with a wide band between. A step down that it regrets slows the next."""

    def __init__(self, max_running: int, calm_seconds: float) -> None:
        self._usual_calm = self._calm = calm_seconds
        self._knee = float(max_running)  # the sequences that a replica ran when it was last under pressure
        self._pressed_since: float | None = None
        self._needs: deque[tuple[float, int]] = deque()  # when, and how many replicas would have done
        self._last_down = -math.inf
        self._refusals = 0

    def decide(self, now: float, reading: Reading) -> int:
        """The caller keeps it within its limits. It is called about once a second."""
        replicas, serving = reading.replicas, reading.serving
        refusing, self._refusals = reading.refusals > self._refusals, reading.refusals  # a short queue hides its wait
        full = reading.queue_seconds > QUEUE_SECONDS or reading.kv_use > KV_SHARE * serving
        pressed = serving > 0 and (refusing or full)
        if pressed:
            self._knee = max(1.0, reading.running / serving)
        if not pressed or serving < replicas or self._pressed_since is None:  # one that is starting may be enough
            self._pressed_since = now if pressed else None
        if self._pressed_since is not None and now - self._pressed_since >= PRESSURE_SECONDS:
            return self._up(now, reading)

        if self._needs and now - self._needs[-1][0] > self._calm / 2 + PRESSURE_SECONDS:  # it has not been watching
            self._needs.clear()
        self._needs.append((now, self._need(reading) if serving and not pressed else replicas))
        if now - self._needs[0][0] < self._calm:
            return replicas
        wanted = min(replicas, max(need for _, need in self._needs))
        self._needs.popleft()
        if wanted < replicas:
            self._last_down = now
            self._needs.clear()
        return wanted

    def _up(self, now: float, reading: Reading) -> int:
        """To what would run every sequence at once, but by no more than double."""
        too_soon = now - self._last_down < 2 * self._calm
        self._calm = min(2 * self._calm, LONGEST_CALM * self._usual_calm) if too_soon else self._usual_calm
        self._pressed_since = None
        self._needs.clear()
        enough = math.ceil((reading.running + reading.waiting) / self._knee)
        return max(reading.replicas + 1, min(enough, 2 * reading.replicas))

    def _need(self, reading: Reading) -> int:
        if reading.queue_seconds > CALM_QUEUE_SECONDS:
            return reading.replicas
        by_sequences = (reading.running + reading.waiting) / max(1.0, CALM_SHARE * self._knee)
        return max(1, math.ceil(by_sequences), math.ceil(reading.kv_use / (CALM_SHARE * KV_SHARE)))
