"""Defines an operation as the admin routes report it. It imports nothing heavy, because the client imports it."""

from collections.abc import Sequence
from typing import Any, Literal

from msgspec import Struct

USER_HEADER = "X-Shardline-User"
CANCELLED = "cancelled"  # an error code and not a state, because released clients refuse a state that they do not know


class Progress(Struct, frozen=True):
    """Says how far a stage has come. `total` is 0 when it is not known."""

    stage: str
    done: int = 0
    total: int = 0

    @classmethod
    def of_all(cls, parts: Sequence["Progress"]) -> "Progress":
        """Sums the parts that are downloading, if any are, or else those in the first part's stage."""
        stage = min(parts, key=lambda part: part.stage != "downloading" or part.done == part.total).stage
        alike = [part for part in parts if part.stage == stage]
        return cls(stage, sum(part.done for part in alike), sum(part.total for part in alike))


class Failure(Struct, frozen=True):
    """Says why a request or an operation failed."""

    message: str
    code: str
    type: str = "operation_error"
    param: str | None = None


class Operation(Struct, kw_only=True):
    """Records one admin command, from its submission to its outcome."""

    id: str
    kind: str  # its route
    model: str = ""  # the main name of the model that it is for
    parameters: dict[str, Any]
    user: str | None  # as the client says; the admin key is all that is checked
    address: str | None
    created: str
    state: Literal["running", "done", "failed"] = "running"
    progress: Progress | None = None  # while running
    seconds: float | None = None  # once it has ended, not counting the queue
    previous_version: str | None = None
    version: str | None = None
    summary: dict[str, Any] = {}
    results: list[dict[str, Any]] = []  # by replica and rank
    error: Failure | None = None
