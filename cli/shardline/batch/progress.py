"""Counts a run's results, and says how far it is."""

import json
import logging
import time
from collections import deque
from datetime import timedelta

from shardline.commands.progress import Bars
from shardline_core.errors import shorten
from shardline_router.protocols.batches.lines import Result

log = logging.getLogger("shardline")

LOG_SECONDS = 10  # between two lines of progress, where there is no terminal for a bar
_RECENT_SECONDS = 120  # the time left goes by the speed over this long
_FIRST_ESTIMATE_SECONDS = 2
_ERRORS_SHOWN = 5


class Progress:
    def __init__(self, bars: Bars, total: int, done: int, failed: int) -> None:
        self._bars, self.total, self.done, self.failed = bars, total, done, failed
        self._errors_shown = 0
        self._logged = time.monotonic() - LOG_SECONDS
        self._recent = deque[tuple[float, int]]()

    def add(self, result: Result) -> None:
        self.done, self.failed = self.done + 1, self.failed + result.failed
        if result.failed and self._errors_shown < _ERRORS_SHOWN:
            self._errors_shown += 1
            self._bars.show({})
            log.warning("%s", shorten(json.loads(result.data)["error"]["message"], 400))

    def show(self) -> None:
        self._recent.append((now := time.monotonic(), self.done))
        while now - self._recent[0][0] > _RECENT_SECONDS and len(self._recent) > 2:
            self._recent.popleft()
        (then, before), text = self._recent[0], self.counts
        if timed := self.done > before and now - then >= _FIRST_ESTIMATE_SECONDS:
            rate = (self.done - before) / (now - then)
            text += f", {rate:,.1f} lines/s, {timedelta(seconds=round((self.total - self.done) / rate))} left"
        if self._bars.visible:
            self._bars.show_stage(text, self.done, self.total)
        elif timed and now - self._logged >= LOG_SECONDS:
            self._logged = now
            log.info("%s", text)

    @property
    def counts(self) -> str:
        return f"{self.done:,} of {self.total:,} lines" + f" ({self.failed:,} failed)" * bool(self.failed)
