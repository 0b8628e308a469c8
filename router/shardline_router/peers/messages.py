"""Defines the messages between a router and its coordinator."""

from typing import Any

from msgspec import Struct

from shardline_router.fleet.autoscaler import Pressure
from shardline_router.metrics.meters import RouterState
from shardline_router.tallies import Change


class News(Struct, tag=True):
    """Carries changes of counts: a router's own to the coordinator, and all the others' to each router."""

    held: list[Change]  # such as open requests, which end with their router
    spent: list[Change]  # against the keys' rates, which stays spent
    urgent: bool = False


class Ask(Struct, tag=True):
    """Asks for all the news so far. The coordinator gathers every other router's before it answers."""

    id: int
    totals: bool


class Answer(Struct, tag=True):
    """Follows the news that an `Ask` was for."""

    id: int
    totals: bytes = b""  # `Totals` in msgpack, which only a reader of the metrics unpacks
    router: RouterState | None = None  # these three are from a router
    boot_id: str = ""
    pressure: dict[str, Pressure] = {}  # by deployment id, for those that autoscale


class LogLine(Struct, tag=True):
    """Carries a router's log record to the server's one log."""

    attributes: dict[str, Any]


class Stop(Struct, tag=True):
    """Tells a router that the server is stopping."""

    drain: bool


Message = News | Ask | Answer | LogLine | Stop
