"""The messages between the supervisor and the ranks. Rank 0 relays them both ways."""

from typing import Any

from msgspec import Struct

from shardline_workers.rpc.methods import Method

PULSE_SECONDS = 1.0


class Call(Struct, frozen=True, tag=True):
    id: int  # never used twice
    ranks: tuple[int, ...]
    method: Method


class Abort(Struct, frozen=True, tag=True):
    """Stops a call that runs beside the steps. It then changes nothing, and is still answered."""

    id: int


class Reply(Struct, frozen=True, tag=True):
    id: int
    rank: int
    result: Any = None
    error: str | None = None
    secondary: bool = False  # the error only follows from an abort or from another rank's


class Advance(Struct, frozen=True, tag=True):
    """How far a rank is with a call. `total` is 0 when it is not known."""

    id: int
    rank: int
    stage: str
    done: int
    total: int


class Pulse(Struct, frozen=True, tag=True):
    """Each rank sends these from a thread of its own, so they go on when a step hangs."""

    rank: int
    step_seconds: float = 0.0  # how long its step under way has run
    rounds: int = 0  # as `Group.rounds`
    working: bool = False  # during a step, whether any of its threads has a core or is waiting for one


Order = Call | Abort
Answer = Reply | Advance | Pulse
