"""Lets long work on a thread leave the cores to the ranks. A lower priority would not do, as it holds the GIL."""

import time
from collections.abc import Callable
from contextvars import ContextVar
from typing import TypeVar

T = TypeVar("T")

_FREE_SECONDS = 0.05  # of CPU time, which covers any prompt of ordinary size
_TURN_SECONDS = 0.002
_rested_at: ContextVar[float | None] = ContextVar("rested_at", default=None)  # on the thread's CPU clock


def with_rests(work: Callable[[], T]) -> T:
    """Runs `work` so that `rest` takes effect in it. Call it on a thread, in a context of its own."""
    _rested_at.set(time.thread_time() + _FREE_SECONDS)
    return work()


def rest() -> None:
    """Marks a place where long work sleeps for as long as it has worked. Outside `with_rests` it does nothing."""
    if (since := _rested_at.get()) is not None and (worked := time.thread_time() - since) > _TURN_SECONDS:
        time.sleep(worked)
        _rested_at.set(time.thread_time())
