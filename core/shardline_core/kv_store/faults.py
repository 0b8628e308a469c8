"""Counts a KV store's faults, and keeps callers away from a store that has just failed."""

import errno
import logging
import threading
import time
from typing import Literal, get_args

log = logging.getLogger("shardline")

Fault = Literal["full", "unreachable", "slow", "damaged"]
FIRST_PAUSE_SECONDS = 1.0
LONGEST_PAUSE_SECONDS = 15.0
LOG_SECONDS = 60.0  # between two warnings of one kind


class Faults:
    def __init__(self) -> None:
        self.counts: dict[str, int] = dict.fromkeys(get_args(Fault), 0)
        self._logged: dict[str, float] = {}
        self._lock = threading.Lock()

    def add(self, kind: Fault, message: object) -> None:
        with self._lock:
            self.counts[kind] += 1
            if time.monotonic() < self._logged.get(kind, -LOG_SECONDS) + LOG_SECONDS:
                return
            self._logged[kind] = time.monotonic()
        log.warning("The KV store failed, so some blocks will be recomputed: %s", message)

    def add_error(self, error: Exception) -> None:
        is_full = getattr(error.__cause__, "errno", None) in (errno.ENOSPC, errno.EDQUOT, errno.EFBIG)
        self.add("full" if is_full else "unreachable", error)


class Backoff:
    """Pauses after a failure, and for twice as long after each further one."""

    def __init__(self) -> None:
        self._pause = self._until = 0.0

    @property
    def is_paused(self) -> bool:
        return time.monotonic() < self._until

    def fail(self) -> None:
        if not self.is_paused:  # calls that were under way together count as one
            self._pause = min(2 * self._pause or FIRST_PAUSE_SECONDS, LONGEST_PAUSE_SECONDS)
            self._until = time.monotonic() + self._pause

    def succeed(self) -> None:
        if not self.is_paused:
            self._pause = 0.0
