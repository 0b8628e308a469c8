"""Finds the stored jobs that this router can run, and runs them.

Routers that share a state folder are equals. One takes a job by locking its output file, and the kernel frees that lock
the moment the router dies.
"""

import asyncio
import contextlib
import fcntl
import logging
import os
import time
from collections import Counter
from collections.abc import Iterator
from functools import partial
from itertools import islice
from typing import Any, NamedTuple

from shardline_core.errors import ApiError, first_line
from shardline_router import limits
from shardline_router.frontend import Frontend
from shardline_router.pacing import with_rests
from shardline_router.protocols.batches.backend import FrontendBackend
from shardline_router.protocols.batches.lines import Line, Result, describe_error, read_lines, result_of
from shardline_router.protocols.batches.runner import Runner
from shardline_router.protocols.batches.schema import Status
from shardline_router.protocols.batches.store import BatchStore, BatchTables, Job, open_private, storage_full
from shardline_router.protocols.responses.routes import ResponsesRoutes

logger = logging.getLogger(__name__)

POLL_SECONDS = 1.0  # how soon a router sees what another has done
SAVE_SECONDS = 0.2
SWEEP_SECONDS = 600
RETRY_SECONDS = 5.0  # after the state folder has failed
MAX_RUNNING, MAX_RUNNING_PER_KEY = 8, 2  # jobs in one router, each of which holds a window of lines
_LINES_AT_ONCE = 1024
_ERRORS_SHOWN = 20


class _Failed(Exception):
    """Ends a job as failed."""

    def __init__(self, *errors: dict[str, Any]) -> None:
        self.errors = list(errors)


class _Running(NamedTuple):
    task: asyncio.Task[None]
    owner: str
    ending: bool  # it only closes a job that was cancelled or has expired


class Jobs:
    """Keeps a task for each job that this router holds. A job waits while no router has its model and its key."""

    def __init__(self, frontend: Frontend, responses: ResponsesRoutes, store: BatchStore) -> None:
        self._frontend, self._responses, self._store = frontend, responses, store
        self._running: dict[str, _Running] = {}
        self._follower: asyncio.Task[None] | None = None
        self.changed = asyncio.Event()  # set it to have the jobs reviewed at once

    def start(self) -> None:
        self._follower = asyncio.create_task(self._follow())

    async def stop(self) -> None:
        """Stores the results so far, and leaves the jobs for another router."""
        tasks = [*filter(None, [self._follower]), *(each.task for each in self._running.values())]
        for task in tasks:
            task.cancel()
        await asyncio.gather(*tasks, return_exceptions=True)

    async def _follow(self) -> None:
        next_sweep = 0.0
        while True:
            self.changed.clear()
            with contextlib.suppress(ApiError):  # the database has logged why
                if self._store.database.exists:
                    self._review(await self._store.call(BatchTables.open_jobs))
                    if time.monotonic() >= next_sweep:
                        next_sweep = time.monotonic() + SWEEP_SECONDS
                        await self._store.call(BatchTables.sweep)
            with contextlib.suppress(TimeoutError):
                async with asyncio.timeout(POLL_SECONDS):
                    await self.changed.wait()

    def _review(self, jobs: list[Job]) -> None:
        """Stops the tasks that should not go on, and takes free jobs, beginning with the keys that have the fewest."""
        held = Counter(each.owner for each in self._running.values())
        for job in sorted(jobs, key=lambda job: held[job.owner]):
            ending = job.batch.status == "cancelling" or job.batch.expires_at <= time.time()
            if running := self._running.get(job.batch.id):
                if not running.ending and not running.task.cancelling() and (ending or not self._can_run(job)):
                    running.task.cancel()
            elif ending:
                if sum(each.ending for each in self._running.values()) < MAX_RUNNING:
                    self._take(job, ending)
            elif held[job.owner] < MAX_RUNNING_PER_KEY and held.total() < MAX_RUNNING and self._can_run(job):
                held[job.owner] += self._take(job, ending)

    def _can_run(self, job: Job) -> bool:
        """Tells whether a job is for this server, since servers of other models and keys may share the folder."""
        keyring = self._frontend.keyring
        served = any(each.has(job.batch.model) for each in self._frontend.deployments.listed)
        return served and keyring.has(job.key) and keyring.owner(job.key) == job.owner

    def _take(self, job: Job, ending: bool) -> bool:
        with contextlib.ExitStack() as lock:
            try:
                lock.callback(os.close, descriptor := open_private(self._store.folder / f"{job.batch.id}.output"))
                fcntl.flock(descriptor, fcntl.LOCK_EX | fcntl.LOCK_NB)
            except BlockingIOError:
                return False
            except OSError as error:
                raise self._store.database.unavailable(error) from None
            task = asyncio.create_task(self._run(job.batch.id, ending))
            self._running[job.batch.id] = _Running(task, job.owner, ending)
            task.add_done_callback(partial(self._release, job.batch.id, lock.pop_all()))
            return True

    def _release(self, batch_id: str, lock: contextlib.ExitStack, _: object) -> None:
        lock.close()
        del self._running[batch_id]
        self.changed.set()

    async def _run(self, batch_id: str, ending: bool) -> None:
        try:
            job = await self._store.call(BatchTables.job, batch_id)  # another router may have had it meanwhile
            if job.batch.is_open:
                if not ending:
                    so_far = job.batch.request_counts
                    logger.info(
                        "Running the batch %s, with %d line(s) done", batch_id, so_far.completed + so_far.failed
                    )
                batch = await self._store.call(BatchTables.end, batch_id, *await self._outcome(job, ending))
                counts, line = batch.request_counts, "The batch %s has ended as %s: %d of %d line(s) done, %d failed"
                logger.info(line, batch_id, batch.status, counts.completed, counts.total, counts.failed)
        except Exception as error:  # such as a full disk. The job stays open, and is tried again
            logger.warning("The batch %s cannot go on for now: %s", batch_id, first_line(error))
            await asyncio.sleep(RETRY_SECONDS)

    async def _outcome(self, job: Job, ending: bool) -> tuple[Status, list[dict[str, Any]]]:
        try:
            if job.batch.status == "cancelling":
                return "cancelled", []
            if job.batch.status == "validating":
                await self._validate(job)
            await (self._expire(job) if ending else self._run_lines(job))
        except _Failed as failure:
            return "failed", failure.errors
        except FileNotFoundError:
            return "failed", [{"code": "file_not_found", "message": "The input file is gone from the server's disk."}]
        return "expired" if ending else "completed", []

    async def _validate(self, job: Job) -> None:
        """Counts the lines. A job fails only if it has too many, or none that is a request."""
        lines, total, usable, errors = self._lines(job), 0, False, list[dict[str, Any]]()
        while some := await _next_lines(lines):
            if some[-1].number > limits.MAX_BATCH_LINES:
                message = f"The file has more than {limits.MAX_BATCH_LINES} lines. Split it."
                raise _Failed({"code": "too_many_lines", "message": message})
            total, usable = total + len(some), usable or not all(each.error for each in some)
            errors = errors or [describe_error(each.number, each.error) for each in some[:_ERRORS_SHOWN] if each.error]
        if not usable:
            raise _Failed(*errors or [{"code": "empty_file", "message": "The file has no lines."}])
        await self._store.call(BatchTables.begin, job.batch.id, total)

    async def _run_lines(self, job: Job) -> None:
        results: list[Result] = []

        def keep(result: Result) -> None:
            if result.failed and not self._can_run(job):  # or every line would fail, until the next review
                raise LookupError("its model or its key has been removed")
            results.append(result)

        runner = Runner(FrontendBackend(self._frontend, self._responses, job.key), keep)
        running = asyncio.create_task(runner.run(await self._lines_left(job)))
        try:
            while not (await asyncio.wait([running], timeout=SAVE_SECONDS))[0]:
                if not await self._save(job, results):
                    raise _Failed({"code": (error := storage_full()).code, "message": error.message})
            running.result()
        finally:
            running.cancel()
            await asyncio.wait([running])
            await self._save(job, results)

    async def _save(self, job: Job, results: list[Result]) -> bool:
        """Stores and forgets the results so far, and returns whether there is room for more."""
        has_room = not (some := results[:]) or await self._store.call(BatchTables.append, job.batch.id, some)
        del results[: len(some)]
        return has_room

    async def _expire(self, job: Job) -> None:
        expired = ApiError(408, "batch_expired", "The batch expired before this request had run.")
        lines = await self._lines_left(job)
        while some := await _next_lines(lines):
            if not await self._save(job, [result_of(line, line.error or expired) for line in some]):
                return

    async def _lines_left(self, job: Job) -> Iterator[Line]:
        done = await self._store.call(BatchTables.done_lines, job.batch.id)
        return (line for line in self._lines(job) if not done[line.number])

    def _lines(self, job: Job) -> Iterator[Line]:
        with (self._store.folder / job.input).open("rb") as file:
            yield from read_lines(file, job.batch.endpoint)


async def _next_lines(lines: Iterator[Line]) -> list[Line]:
    """Reads some lines on a thread, and keeps only what says which they are."""

    def read() -> list[Line]:
        return [Line(x.number, x.size, x.id, x.custom_id, error=x.error) for x in islice(lines, _LINES_AT_ONCE)]

    return await asyncio.to_thread(with_rests, read)
