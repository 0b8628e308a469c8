"""Keeps the record of who changed what, and runs each operation from its submission to its outcome."""

import asyncio
import contextlib
import logging
import time
from abc import ABC, abstractmethod
from contextlib import AbstractAsyncContextManager
from dataclasses import dataclass, field
from datetime import UTC, datetime
from typing import Any

import msgspec

from shardline_cluster.control.cancellation import Cancellation
from shardline_cluster.control.desired import Outcome
from shardline_cluster.revision import Revision
from shardline_cluster.service import Service
from shardline_cluster.state import ClusterState, OperationFailed
from shardline_core.admin.commands import Command, Rpc, Submission, TakeOver
from shardline_core.admin.record import CANCELLED, Failure, Operation, Progress
from shardline_core.errors import ApiError, SetupError, quote, without_secrets

logger = logging.getLogger("shardline_router.admin.operations")  # the name that operators' log filters know

MAX_OPEN_OPERATIONS = 32  # running and queued, in one record
KEPT_OPERATIONS = 256  # that have ended
TIMED_OUT = "timed_out"
QUEUED = Progress("queued")
INTERRUPTED = "The supervisor died. Another is putting the replicas back as they were before. Try again."


@dataclass
class Entry:
    """Holds an operation, with what the ledger needs to go on with it."""

    operation: Operation
    submission: Submission
    deployment: str = ""  # the id of the one that it adds or removes
    submitted: float = field(default_factory=time.time)
    status: int | None = None  # for HTTP, once it has ended
    cancelled: ApiError | None = None  # why, from the moment that it is asked for
    undoes: Operation | None = None  # for a rollback, the last change that was open when it was submitted

    @property
    def tag(self) -> dict[str, str]:
        """Gives the `extra` of its log lines."""
        return {**self.submission.tag, "model": self.operation.model}


class OperationRecord(ABC):
    """Keeps operations in the ledger. A subclass says when each may run, and performs it."""

    def __init__(self, service: Service, revision: Revision) -> None:
        self._service, self._revision = service, revision
        self.entries: dict[str, Entry] = service.read("operations") or {}  # by operation id
        self._runs: dict[str, tuple[asyncio.Task[None], Cancellation]] = {}

    def submit(self, submission: Submission, deployment: str = "") -> Operation:
        """Queues a command. Ray sends a call again after a restart, so an id that is known adds nothing."""
        if submission.id not in self.entries:
            # A new router is never refused, because the open operations cannot end without one.
            if len(self._open()) >= MAX_OPEN_OPERATIONS and not isinstance(submission.command, TakeOver):
                raise ApiError(429, "overloaded", f"{MAX_OPEN_OPERATIONS} operations are open, which is the limit.")
            given = msgspec.to_builtins(submission.command)
            given.pop("memory", None)  # an update's handle, which means nothing to an operator
            operation = Operation(
                id=submission.id,
                kind=submission.command.route,
                model=given.pop("model") or "",
                parameters={name: _scrub(value) for name, value in given.items() if value not in (None, {}, [])},
                user=submission.user,
                address=submission.address,
                created=datetime.now(UTC).isoformat(timespec="seconds"),
                progress=QUEUED,
            )
            entry = self.entries[operation.id] = Entry(operation, submission, deployment)
            self._start(entry)
        return self.find(submission.id)

    def adopt(self, other: "OperationRecord") -> None:
        """Takes over the ended operations of a record that is going away."""
        self.entries = dict(sorted((self.entries | other.entries).items(), key=lambda item: item[1].submitted))

    def cancel_all(self, reason: ApiError) -> None:
        for entry in self._open():
            self._cancel(entry, reason)

    def cancel(self, operation_id: str, user: str | None, address: str | None) -> Operation:
        """Ends a queued operation, or has a running one begin to roll back. A second call changes nothing."""
        entry = self.entries[self.find(operation_id).id]
        if entry.status and not entry.cancelled:
            raise ApiError(409, "conflict", f"{operation_id} has already ended: it is {entry.operation.state}.")
        self._cancel(entry, ApiError(409, CANCELLED, f"It was cancelled by {_who(user, address)}."))
        return msgspec.structs.replace(entry.operation)

    def find(self, operation_id: str) -> Operation:
        """Returns a copy of the record, since the operation goes on while Ray sends the reply."""
        if operation_id not in self.entries:
            message = f"There is no operation {quote(operation_id)}. The last {KEPT_OPERATIONS} are kept."
            raise ApiError(404, "operation_not_found", message)
        entry = self.entries[operation_id]
        if (operation := entry.operation).progress not in (None, QUEUED):
            operation.progress = self._progress(entry) or operation.progress
        return msgspec.structs.replace(operation)

    def all(self) -> list[Operation]:
        return list(map(self.find, self.entries))

    async def wait(self, operation_id: str) -> tuple[Operation, int]:
        """Returns the operation and its HTTP status once it has ended."""
        entry = self.entries[self.find(operation_id).id]
        await self._ended(entry)
        assert entry.status
        return entry.operation, entry.status

    @abstractmethod
    async def _perform(self, entry: Entry, cancellation: Cancellation) -> Outcome: ...

    @abstractmethod
    def _describe(self, entry: Entry) -> ClusterState | None:
        """Describes the deployment that an operation is for, if that exists."""

    @abstractmethod
    def _progress(self, entry: Entry) -> Progress | None: ...

    @abstractmethod
    def _outcome_of(self, entry: Entry) -> Outcome | None:
        """Returns an interrupted operation's outcome, if it had taken effect before the last controller died."""

    def _turn(self, entry: Entry) -> AbstractAsyncContextManager[None]:
        """Waits until an operation may begin, and keeps others waiting while it runs."""
        return contextlib.nullcontext()

    def _time_limit(self, entry: Entry) -> float | None:
        return entry.submission.command.timeout_seconds

    def _open(self) -> list[Entry]:
        return [entry for entry in self.entries.values() if not entry.status]

    def _resume(self) -> None:
        """Goes on after a restart: the queued operations run, and one that was cut short fails."""
        for entry in self._open():
            if entry.operation.progress == QUEUED and not entry.deployment:
                self._start(entry)
            elif outcome := self._outcome_of(entry):
                entry.operation.results, entry.operation.summary = outcome
                self._end(entry, None)
            else:
                self._end(entry, entry.cancelled or OperationFailed(INTERRUPTED))

    def _start(self, entry: Entry) -> asyncio.Task[None]:
        self._save()
        cancellation = Cancellation()
        task = asyncio.create_task(self._run(entry, cancellation))
        self._runs[entry.operation.id] = task, cancellation
        task.add_done_callback(lambda _: self._runs.pop(entry.operation.id))
        return task

    def _cancel(self, entry: Entry, reason: ApiError) -> None:
        if entry.status or entry.cancelled:
            return
        entry.cancelled = reason
        task, cancellation = self._runs[entry.operation.id]
        if entry.operation.progress == QUEUED:
            task.cancel()
            self._end(entry, reason)
        else:
            logger.info("%s is rolling back: %r", entry.operation.id, reason.message, extra=entry.tag)
            cancellation.request(reason)
            self._save()

    async def _ended(self, entry: Entry) -> None:
        await self._revision.until(lambda: entry.status)

    def _set_deadline(self, entry: Entry) -> asyncio.TimerHandle | None:
        if not (seconds := self._time_limit(entry)):
            return None
        reason = ApiError(409, TIMED_OUT, f"It had not ended after {seconds:g} s. Raise timeout_seconds.")
        return asyncio.get_running_loop().call_later(seconds, self._cancel, entry, reason)

    def _version(self, entry: Entry) -> str | None:
        return state.version if (state := self._describe(entry)) else None

    async def _run(self, entry: Entry, cancellation: Cancellation) -> None:
        """Waits for the operation's turn, performs it, and records the outcome."""
        operation = entry.operation
        async with self._turn(entry):
            began, failure = time.monotonic(), None
            operation.progress, operation.previous_version = Progress("checking"), self._version(entry)
            self._save()
            asked = {key: value for key, value in operation.parameters.items() if key not in Command.__struct_fields__}
            who = _who(operation.user, operation.address)
            what = f"{operation.kind} {asked!r}" if asked else operation.kind
            logger.info("%s: %s asks for %s", operation.id, who, what, extra=entry.tag)
            deadline = self._set_deadline(entry)
            try:
                operation.results, operation.summary = await self._perform(entry, cancellation)
            except Exception as error:
                failure = error
            if deadline:
                deadline.cancel()
            operation.seconds = time.monotonic() - began
            self._end(entry, failure)

    def _end(self, entry: Entry, failure: Exception | None) -> None:
        operation, tag = entry.operation, entry.tag
        # The record outlives the operation, and the command's URLs may hold passwords or signatures.
        entry.submission = msgspec.structs.replace(entry.submission, command=Command())
        operation.seconds = operation.seconds or 0.0
        operation.progress, operation.version = None, self._version(entry)
        if failure is None:
            entry.status, operation.state = 200, "done"
            version = f"; the version is {operation.version}" if operation.version else ""
            logger.info("%s is done in %.1f s%s", operation.id, operation.seconds, version, extra=tag)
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
            del self.entries[old.id]
        self._save()

    def _save(self) -> None:
        self._service.write("operations", self.entries)
        self._revision.advance()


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
    if isinstance(value, dict):
        return {name: _scrub(each) for name, each in value.items()}
    if isinstance(value, list):
        return list(map(_scrub, value))
    return without_secrets(value) if isinstance(value, str) else value
