"""Runs a blocking call on a thread, and a coroutine that a cancel must not cut short."""

import asyncio
import concurrent.futures
import contextlib
import contextvars
import threading
from collections.abc import Awaitable, Callable
from typing import ParamSpec, TypeVar

from shardline_core.storage.stores import STOP

P = ParamSpec("P")
T = TypeVar("T")


async def off_loop(work: Callable[P, T], *args: P.args, **options: P.kwargs) -> T:
    """Runs `work` on a daemon thread, so that a download or a lost Ray head cannot hold up the server's exit.

    If the wait is cancelled, the stores that `work` has opened stop reading and writing.
    """
    stop = threading.Event()
    future: concurrent.futures.Future[T] = concurrent.futures.Future()
    future.set_running_or_notify_cancel()

    def run() -> None:
        STOP.set(stop)
        try:
            future.set_result(work(*args, **options))
        except BaseException as error:
            future.set_exception(error)

    threading.Thread(target=contextvars.copy_context().run, args=[run], daemon=True).start()
    try:
        return await asyncio.wrap_future(future)
    except asyncio.CancelledError:
        stop.set()
        raise


async def uninterrupted(work: Awaitable[T]) -> T:
    """Awaits `work` to its end, and ignores any cancel that comes meanwhile."""
    task = asyncio.ensure_future(work)
    while not task.done():
        with contextlib.suppress(asyncio.CancelledError):
            await asyncio.wait([task])
    return task.result()
