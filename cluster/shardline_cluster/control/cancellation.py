"""Lets an operation be cancelled in the steps that can be undone, and in no others."""

import asyncio
import copy
from collections.abc import Coroutine
from typing import Any, TypeVar

from shardline_core.errors import ApiError

T = TypeVar("T")


class Cancellation:
    """Cancels one operation. Only the steps that go through `run` are interrupted, so its clean-up never is."""

    def __init__(self) -> None:
        self._reason: ApiError | None = None
        self._step: asyncio.Task[Any] | None = None

    def request(self, reason: ApiError) -> None:
        """Interrupts the step that is running, or else the next. Call it only once."""
        self._reason = reason
        if self._step:
            self._step.cancel()

    async def run(self, step: Coroutine[Any, Any, T]) -> T:
        """Runs a step, and raises the reason if it is cancelled.

        A cancelled step undoes its work before it ends. One that has already taken effect returns as usual.
        """
        task = asyncio.create_task(step)
        self._step = task
        if self._reason:
            task.cancel()
        try:
            return await task
        except asyncio.CancelledError:
            if self._reason:
                raise copy.copy(self._reason) from None  # the record keeps the reason, and must not keep these frames
            raise
