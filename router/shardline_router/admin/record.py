"""An operation as the admin routes give it and the client reads it. It imports nothing heavy, for the client's sake."""

from typing import Any, Literal

from msgspec import Struct

USER_HEADER = "X-Shardline-User"


class Stage(Struct, frozen=True):
    """`total` is 0 when it is not known."""

    stage: str
    done: int = 0
    total: int = 0


class Failure(Struct, frozen=True):
    message: str
    code: str
    type: str = "operation_error"
    param: str | None = None


class Operation(Struct, kw_only=True):
    id: str
    kind: str  # its route
    parameters: dict[str, Any]
    user: str | None  # as the client says; the admin key is all that is checked
    address: str | None
    created: str
    state: Literal["running", "done", "failed"] = "running"
    progress: Stage | None = None  # while running
    seconds: float | None = None  # once it has ended, not counting the queue
    previous_version: str | None = None
    version: str | None = None
    summary: dict[str, Any] = {}
    results: list[dict[str, Any]] = []  # by replica and rank
    error: Failure | None = None
