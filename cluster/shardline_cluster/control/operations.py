"""Runs admin commands one at a time, and keeps the record of who changed what."""

import asyncio
import contextlib
import logging
import time
from dataclasses import dataclass
from datetime import UTC, datetime
from itertools import takewhile
from typing import Any

import msgspec

from shardline_cluster.control.cancellation import Cancellation
from shardline_cluster.control.controller import Controller
from shardline_cluster.control.desired import Outcome
from shardline_cluster.service import Service
from shardline_cluster.state import OperationFailed
from shardline_core.admin.commands import (
    Command,
    LoadModel,
    Quantize,
    Reshard,
    Rollback,
    Rpc,
    Save,
    Submission,
    TakeOver,
)
from shardline_core.admin.record import CANCELLED, Failure, Operation, Progress
from shardline_core.errors import ApiError, SetupError, quote, without_secrets

logger = logging.getLogger("shardline_router.admin.operations")  # the name that operators' log filters know

MAX_OPEN_OPERATIONS = 32  # running and queued
KEPT_OPERATIONS = 256  # that have ended
FORCE_SECONDS = 10.0  # the most that a forced rollback gives each operation ahead of it
ROLLBACK_SECONDS = 600.0  # a rollback's deadline, beyond its drains, unless it has timeout_seconds
CHANGES = {each.route for each in (LoadModel, Quantize, Reshard)}
TIMED_OUT = "timed_out"
QUEUED = Progress("queued")
INTERRUPTED = "The supervisor died. Another is starting the replicas as they were before. Try again."


@dataclass
class _Entry:
    operation: Operation
    submission: Submission
    status: int | None = None  # for HTTP, once it has ended
    cancelled: ApiError | None = None  # why, from the moment that it is asked for
    undoes: Operation | None = None  # for a rollback, the last change that was open when it was submitted

    @property
    def skips_queue(self) -> bool:
        """Says whether this is `rpc memory`, which runs at once so that an operator can watch a change with it."""
        return isinstance(command := self.submission.command, Rpc) and command.method == "memory"


class OperationQueue:
    """Keeps the operations in the ledger. After a restart the queued ones run, and one that was cut short fails."""

    def __init__(self, controller: Controller, service: Service) -> None:
        self._controller, self._publisher, self._service = controller, controller.publisher, service
        self._entries: dict[str, _Entry] = service.read("operations") or {}
        self._turn = asyncio.Lock()
        self._recovery = asyncio.create_task(self._recover())
        self._runs: dict[str, tuple[asyncio.Task[None], Cancellation]] = {}  # by operation id
        for entry in self._open():
            if entry.operation.progress == QUEUED:
                self._start(entry)
            elif outcome := controller.outcome_of(entry.operation.id):
                entry.operation.results, entry.operation.summary = outcome
                self._end(entry, None)
            else:
                self._end(entry, entry.cancelled or OperationFailed(INTERRUPTED))

    def submit(self, submission: Submission) -> Operation:
        """Queues a command. Ray sends a call again after a restart, so an id that is known adds nothing."""
        if submission.id not in self._entries:
            # A new router is never refused, because the open operations cannot end without one.
            if len(self._open()) >= MAX_OPEN_OPERATIONS and not isinstance(submission.command, TakeOver):
                raise ApiError(429, "overloaded", f"{MAX_OPEN_OPERATIONS} operations are open, which is the limit.")
            given = msgspec.to_builtins(submission.command)
            operation = Operation(
                id=submission.id,
                kind=submission.command.route,
                parameters={name: _scrub(value) for name, value in given.items() if value not in (None, {}, [])},
                user=submission.user,
                address=submission.address,
                created=datetime.now(UTC).isoformat(timespec="seconds"),
                progress=QUEUED,
            )
            changes = [each.operation for each in self._open() if each.operation.kind in CHANGES]
            entry = self._entries[operation.id] = _Entry(operation, submission)
            if changes and isinstance(submission.command, Rollback):
                entry.undoes = changes[-1]
            self._start(entry)
        return self.find(submission.id)

    def cancel(self, operation_id: str, user: str | None, address: str | None) -> Operation:
        """Ends a queued operation, or has a running one begin to roll back. A second call changes nothing."""
        entry = self._entries[self.find(operation_id).id]
        if entry.status and not entry.cancelled:
            raise ApiError(409, "conflict", f"{operation_id} has already ended: it is {entry.operation.state}.")
        self._cancel(entry, ApiError(409, CANCELLED, f"It was cancelled by {_who(user, address)}."))
        return msgspec.structs.replace(entry.operation)

    def find(self, operation_id: str) -> Operation:
        """Returns a copy of the record, since the operation goes on while Ray sends the reply."""
        if operation_id not in self._entries:
            message = f"There is no operation {quote(operation_id)}. The last {KEPT_OPERATIONS} are kept."
            raise ApiError(404, "operation_not_found", message)
        entry = self._entries[operation_id]
        if (operation := entry.operation).progress not in (None, QUEUED) and not entry.skips_queue:
            operation.progress = self._publisher.supervisor.describe().progress or operation.progress
        return msgspec.structs.replace(operation)

    def all(self) -> list[Operation]:
        return list(map(self.find, self._entries))

    async def wait(self, operation_id: str) -> tuple[Operation, int]:
        """Returns the operation and its HTTP status once it has ended."""
        entry = self._entries[self.find(operation_id).id]
        await self._ended(entry)
        assert entry.status
        return entry.operation, entry.status

    def _open(self) -> list[_Entry]:
        return [entry for entry in self._entries.values() if not entry.status]

    def _start(self, entry: _Entry) -> None:
        self._save()
        cancellation, command = Cancellation(), entry.submission.command
        task = asyncio.create_task(self._run(entry, cancellation))
        self._runs[entry.operation.id] = task, cancellation
        task.add_done_callback(lambda _: self._runs.pop(entry.operation.id))
        if isinstance(command, Rollback) and command.force:
            clearing = asyncio.create_task(self._clear_way(entry))
            task.add_done_callback(lambda _: clearing.cancel())

    def _cancel(self, entry: _Entry, reason: ApiError) -> None:
        if entry.status or entry.cancelled:
            return
        entry.cancelled = reason
        task, cancellation = self._runs[entry.operation.id]
        if entry.operation.progress == QUEUED:
            task.cancel()
            self._end(entry, reason)
        else:
            logger.info("%s is rolling back: %r", entry.operation.id, reason.message, extra=entry.submission.tag)
            cancellation.request(reason)
            self._save()

    async def _clear_way(self, rollback: _Entry) -> None:
        """Cancels, in turn, each operation that keeps a forced rollback waiting. A save is users' data, and goes on."""
        reason = ApiError(409, CANCELLED, f"It was cancelled by the forced rollback {rollback.operation.id}.")
        hurried = min(rollback.submission.command.drain_seconds, FORCE_SECONDS)
        for entry in takewhile(lambda each: each is not rollback, self._open()):
            if entry.skips_queue:
                continue
            if (kind := entry.operation.kind) not in (Save.route, TakeOver.route):
                with contextlib.suppress(TimeoutError):
                    async with asyncio.timeout(hurried if kind in (*CHANGES, Rollback.route) else FORCE_SECONDS):
                        await self._ended(entry)
                self._cancel(entry, reason)
            await self._ended(entry)

    async def _ended(self, entry: _Entry) -> None:
        await self._publisher.revision.until(lambda: entry.status)

    def _set_deadline(self, entry: _Entry) -> asyncio.TimerHandle | None:
        command = entry.submission.command
        seconds = command.timeout_seconds
        if not seconds and isinstance(command, Rollback):
            seconds = ROLLBACK_SECONDS + command.drain_seconds * len(self._publisher.supervisor.describe().replicas)
        if not seconds:
            return None
        reason = ApiError(409, TIMED_OUT, f"It had not ended after {seconds:g} s. Raise timeout_seconds.")
        return asyncio.get_running_loop().call_later(seconds, self._cancel, entry, reason)

    async def _recover(self) -> None:
        async with self._turn:
            await self._controller.recover()

    async def _run(self, entry: _Entry, cancellation: Cancellation) -> None:
        """Waits for the operation's turn, has the controller perform it, and records the outcome."""
        operation, command = entry.operation, entry.submission.command
        async with contextlib.nullcontext() if entry.skips_queue else self._turn:
            await self._publisher.revision.until(lambda: self._publisher.has_served)
            if not entry.skips_queue:
                self._controller.operation_id, self._controller.cancellation = operation.id, cancellation
            began, failure = time.monotonic(), None
            operation.progress = Progress("checking")
            operation.previous_version = self._publisher.supervisor.describe().version
            self._save()
            asked = {key: value for key, value in operation.parameters.items() if key not in Command.__struct_fields__}
            who = _who(operation.user, operation.address)
            what = f"{operation.kind} {asked!r}" if asked else operation.kind
            logger.info("%s: %s asks for %s", operation.id, who, what, extra=entry.submission.tag)
            deadline, work = self._set_deadline(entry), self._perform(entry)
            try:  # an RPC changes nothing, so it may be interrupted anywhere
                outcome = await (cancellation.run(work) if isinstance(command, Rpc) else work)
                operation.results, operation.summary = outcome
            except Exception as error:
                failure = error
            if deadline:
                deadline.cancel()
            operation.seconds = time.monotonic() - began
            self._end(entry, failure)

    async def _perform(self, entry: _Entry) -> Outcome:
        """Performs the command, unless it is a rollback that was meant for a change which has undone itself."""
        command, change = entry.submission.command, entry.undoes
        if change and change.error and (command.force or change.error.code in (CANCELLED, TIMED_OUT)):
            self._controller.limit_retired(command)
            return [], {"undone": change.id}
        return await self._controller.perform(command)

    def _end(self, entry: _Entry, failure: Exception | None) -> None:
        operation, tag = entry.operation, entry.submission.tag
        # The record outlives the operation, and the command's URLs may hold passwords or signatures.
        entry.submission = msgspec.structs.replace(entry.submission, command=Command())
        operation.seconds = operation.seconds or 0.0
        operation.progress, operation.version = None, self._publisher.supervisor.describe().version
        if failure is None:
            entry.status, operation.state = 200, "done"
            line = "%s is done in %.1f s; the version is %s"
            logger.info(line, operation.id, operation.seconds, operation.version, extra=tag)
        else:
            error = _explain(failure, tag)
            entry.status, operation.state = error.status, "failed"
            operation.error = Failure(_scrub(error.message), error.code)
            operation.results = list(failure.results) if isinstance(failure, OperationFailed) else []
            level = logging.WARNING if error.code == CANCELLED else logging.ERROR
            logger.log(level, "%s failed, and changed nothing: %r", operation.id, operation.error.message, extra=tag)
        # RPCs are counted apart, so that polling does not push the changes out of the record.
        is_rpc = operation.kind == Rpc.route
        alike = [each for each in self.all() if each.state != "running" and (each.kind == Rpc.route) == is_rpc]
        for old in alike[:-KEPT_OPERATIONS]:
            del self._entries[old.id]
        self._save()

    def _save(self) -> None:
        self._service.write("operations", self._entries)
        self._publisher.busy = bool(self._open())
        begun = [each.operation for each in self._open() if each.operation.progress != QUEUED and not each.skips_queue]
        self._publisher.operation = f"{begun[0].kind} ({begun[0].id})" if begun else ""
        self._publisher.revision.advance()


def _who(user: str | None, address: str | None) -> str:
    return " at ".join(filter(None, [user and repr(user), address])) or "an operator"


def _explain(failure: Exception, tag: dict[str, str]) -> ApiError:
    if isinstance(failure, ApiError):
        return failure
    if isinstance(failure, SetupError) or (isinstance(failure, OperationFailed) and failure.refused):
        return ApiError(400, "refused", str(failure))
    if isinstance(failure, OperationFailed):
        return ApiError(*((409, "conflict") if failure.conflict else (500, "operation_failed")), failure.message)
    logger.error("An operation failed unexpectedly", exc_info=failure, extra=tag)
    return ApiError(500, "internal_error", "The operation failed unexpectedly. The router's log has the cause.")


def _scrub(value: Any) -> Any:
    return without_secrets(value) if isinstance(value, str) else value
