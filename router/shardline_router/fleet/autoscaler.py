"""Decides how many replicas there should be. It does no I/O, and is told the time."""

import math
from collections import deque
from collections.abc import Iterable
from typing import NamedTuple

QUEUE_SECONDS = 2.0  # a longer queue wait counts as pressure
KV_SHARE = 0.9  # a fuller KV cache counts as pressure
PRESSURE_SECONDS = 3.0  # how long pressure must last before a scale-up
CALM_QUEUE_SECONDS = 0.5
CALM_SHARE = 0.6  # a scale-down may leave replicas with at most this share of the load that caused pressure
LONGEST_CALM = 8  # the wait before a scale-down grows to at most this many times the usual one


class Backlog(NamedTuple):
    """Counts the sequences that one router, or all, have on a replica."""

    interactive: int = 0
    background: int = 0
    queue_seconds: float = 0.0  # the longest wait of an interactive one that has yet to run

    @classmethod
    def of_all(cls, backlogs: Iterable["Backlog"]) -> "Backlog":
        interactive, background, seconds = zip(*backlogs, strict=True)
        return cls(sum(interactive), sum(background), max(seconds))

    @property
    def interactive_share(self) -> float:
        return 1 - self.background / max(1, self.interactive + self.background)


class Pressure(NamedTuple):
    """Holds what only one router knows of a fleet's load."""

    replicas: dict[str, Backlog]
    refusals: int


class FleetLoad(NamedTuple):
    """Sums up the load on the fleet at one moment."""

    replicas: int
    serving: int  # the replicas that take sequences; the next four fields cover only these
    running: int
    waiting: int
    queue_seconds: float  # the mean of each one's longest wait
    kv_use: float  # the sum of their shares
    refusals: int = 0  # so far


class Autoscaler:
    """Scales up quickly and down slowly. A scale-down that is soon undone makes the next one wait longer."""

    def __init__(self, max_running: int, calm_seconds: float) -> None:
        self._usual_calm = self._calm = calm_seconds
        self._full_load = float(max_running)  # the sequences that a replica ran when it was last under pressure
        self._pressure_since: float | None = None
        self._needs: deque[tuple[float, int]] = deque()  # when, and how many replicas would have done
        self._last_down = -math.inf
        self._refusals = 0

    def decide(self, now: float, load: FleetLoad) -> int:
        """Returns the wanted number of replicas, before any limits. It is called about once a second."""
        replicas, serving = load.replicas, load.serving
        refusing, self._refusals = load.refusals > self._refusals, load.refusals  # a short queue hides its wait
        full = load.queue_seconds > QUEUE_SECONDS or load.kv_use > KV_SHARE * serving
        pressed = serving > 0 and (refusing or full)
        if pressed:
            self._full_load = max(1.0, load.running / serving)
        if not pressed or serving < replicas or self._pressure_since is None:  # one that is starting may be enough
            self._pressure_since = now if pressed else None
        if self._pressure_since is not None and now - self._pressure_since >= PRESSURE_SECONDS:
            return self._up(now, load)

        if self._needs and now - self._needs[-1][0] > self._calm / 2 + PRESSURE_SECONDS:  # it has not been watching
            self._needs.clear()
        self._needs.append((now, self._need(load) if serving and not pressed else replicas))
        if now - self._needs[0][0] < self._calm:
            return replicas
        wanted = min(replicas, max(need for _, need in self._needs))
        self._needs.popleft()
        if wanted < replicas:
            self._last_down = now
            self._needs.clear()
        return wanted

    def _up(self, now: float, load: FleetLoad) -> int:
        """Scales to the number that would run every sequence at once, but at most doubles the fleet."""
        too_soon = now - self._last_down < 2 * self._calm
        self._calm = min(2 * self._calm, LONGEST_CALM * self._usual_calm) if too_soon else self._usual_calm
        self._pressure_since = None
        self._needs.clear()
        enough = math.ceil((load.running + load.waiting) / self._full_load)
        return max(load.replicas + 1, min(enough, 2 * load.replicas))

    def _need(self, load: FleetLoad) -> int:
        """Returns the fewest replicas that would carry this load comfortably."""
        if load.queue_seconds > CALM_QUEUE_SECONDS:
            return load.replicas
        by_sequences = (load.running + load.waiting) / max(1.0, CALM_SHARE * self._full_load)
        return max(1, math.ceil(by_sequences), math.ceil(load.kv_use / (CALM_SHARE * KV_SHARE)))
