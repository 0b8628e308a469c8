"""Runs one deployment's admin commands one at a time."""

import asyncio
import contextlib
from collections.abc import AsyncIterator
from itertools import takewhile

from shardline_cluster.control.cancellation import Cancellation
from shardline_cluster.control.controller import Controller
from shardline_cluster.control.desired import Outcome
from shardline_cluster.control.record import QUEUED, TIMED_OUT, Entry, OperationRecord
from shardline_cluster.service import Service
from shardline_cluster.state import ClusterState
from shardline_core.admin.commands import (
    AddAdapter,
    LoadModel,
    Quantize,
    Reshard,
    Rollback,
    Rpc,
    Save,
    TakeOver,
    UpdateWeights,
)
from shardline_core.admin.record import CANCELLED, Progress
from shardline_core.errors import ApiError

FORCE_SECONDS = 10.0  # the most that a forced rollback gives each operation ahead of it
ROLLBACK_SECONDS = 600.0  # a rollback's deadline, beyond its drains, unless it has timeout_seconds
CHANGES = {each.route for each in (LoadModel, UpdateWeights, Quantize, Reshard)}


class OperationQueue(OperationRecord):
    """Has a controller perform each operation in its turn."""

    def __init__(self, controller: Controller, service: Service) -> None:
        super().__init__(service, controller.publisher.revision)
        self._controller, self._publisher = controller, controller.publisher
        self._lock = asyncio.Lock()
        self._recovery = asyncio.create_task(self._recover())
        self._resume()

    @property
    def adapters_to_add(self) -> list[str]:
        return [each.operation.parameters["name"] for each in self._open() if each.operation.kind == AddAdapter.route]

    def _start(self, entry: Entry) -> asyncio.Task[None]:
        command, ahead = entry.submission.command, takewhile(lambda each: each is not entry, self._open())
        if isinstance(command, Rollback) and not entry.undoes:
            entry.undoes = next((each.operation for each in reversed([*ahead]) if each.operation.kind in CHANGES), None)
        task = super()._start(entry)
        if isinstance(command, Rollback) and command.force:
            clearing = asyncio.create_task(self._clear_way(entry))
            task.add_done_callback(lambda _: clearing.cancel())
        return task

    async def _clear_way(self, rollback: Entry) -> None:
        """Cancels, in turn, each operation that keeps a forced rollback waiting. A save is users' data, and goes on."""
        reason = ApiError(409, CANCELLED, f"It was cancelled by the forced rollback {rollback.operation.id}.")
        hurried = min(rollback.submission.command.drain_seconds, FORCE_SECONDS)
        for entry in takewhile(lambda each: each is not rollback, self._open()):
            if _skips_queue(entry):
                continue
            if (kind := entry.operation.kind) not in (Save.route, TakeOver.route):
                with contextlib.suppress(TimeoutError):
                    async with asyncio.timeout(hurried if kind in (*CHANGES, Rollback.route) else FORCE_SECONDS):
                        await self._ended(entry)
                self._cancel(entry, reason)
            await self._ended(entry)

    async def _recover(self) -> None:
        async with self._lock:
            await self._controller.recover()

    @contextlib.asynccontextmanager
    async def _turn(self, entry: Entry) -> AsyncIterator[None]:
        async with contextlib.nullcontext() if _skips_queue(entry) else self._lock:
            await self._publisher.revision.until(lambda: self._publisher.has_served)
            yield

    def _time_limit(self, entry: Entry) -> float | None:
        command = entry.submission.command
        if not command.timeout_seconds and isinstance(command, Rollback):
            return ROLLBACK_SECONDS + command.drain_seconds * len(self._describe(entry).replicas)
        return command.timeout_seconds

    def _describe(self, entry: Entry) -> ClusterState:
        return self._publisher.supervisor.describe()

    def _progress(self, entry: Entry) -> Progress | None:
        return None if _skips_queue(entry) else self._describe(entry).progress

    def _outcome_of(self, entry: Entry) -> Outcome | None:
        return self._controller.outcome_of(entry.operation.id)

    async def _perform(self, entry: Entry, cancellation: Cancellation) -> Outcome:
        """Performs the command, unless it is a rollback that was meant for a change which has undone itself."""
        command, change = entry.submission.command, entry.undoes
        if not _skips_queue(entry):
            self._controller.operation_id, self._controller.cancellation = entry.operation.id, cancellation
        if change and change.error and (command.force or change.error.code in (CANCELLED, TIMED_OUT)):
            self._controller.limit_retired(command)
            return [], {"undone": change.id}
        work = self._controller.perform(command)
        # An RPC changes nothing, so it may be interrupted anywhere.
        return await (cancellation.run(work) if isinstance(command, Rpc) else work)

    def _save(self) -> None:
        self._publisher.busy = bool(self._open())
        begun = [
            each.operation for each in self._open() if each.operation.progress != QUEUED and not _skips_queue(each)
        ]
        self._publisher.operation = f"{begun[0].kind} ({begun[0].id})" if begun else ""
        super()._save()


def _skips_queue(entry: Entry) -> bool:
    """Says whether this is `rpc memory`, which runs at once so that an operator can watch a change with it."""
    return isinstance(command := entry.submission.command, Rpc) and command.method == "memory"
