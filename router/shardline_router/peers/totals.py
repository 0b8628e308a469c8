"""Defines what the metrics and the status say of past requests, and sums it over several routers."""

from typing import Any, ClassVar, TypeVar

from msgspec import Struct
from msgspec.structs import replace

from shardline_router.api_keys.account import TokenCounts
from shardline_router.metrics.meters import Meters, RouterState

T = TypeVar("T")


class ModelTotals(Struct):
    """Counts what has happened to one model's requests."""

    meters: Meters
    failovers: int = 0
    handovers: int = 0
    refusals: int = 0
    parked: int = 0  # now, and not so far


class Totals(Struct):
    """Holds one router's counts, or those of all the routers that the server has had."""

    unsummed: ClassVar = ("uptime", "boot_id", "routers")

    models: dict[str, ModelTotals]  # by deployment id
    unnamed: Meters
    tokens: dict[str, dict[str, TokenCounts]]  # by key and model
    uptime: float
    boot_id: str  # it changes when the counts start again
    routers: list[RouterState]

    def of(self, deployment_id: str) -> ModelTotals:
        return self.models.get(deployment_id) or ModelTotals(Meters())

    def departed(self, kept: set[str]) -> "Totals":
        """Returns what still counts, of those deployments, once its router has gone."""
        return replace(self, models={key: replace(each, parked=0) for key, each in self.models.items() if key in kept})


def summed(first: T, second: T) -> T:
    """Adds two values of one shape, number by number. A struct's `unsummed` fields keep the first's values."""
    a: Any = first
    b: Any = second
    total: Any
    if isinstance(a, int | float):
        total = a + b
    elif isinstance(a, list):
        total = list(map(sum, zip(a, b, strict=True)))
    elif isinstance(a, dict):
        total = {**b, **a, **{key: summed(a[key], b[key]) for key in a.keys() & b.keys()}}
    else:
        names = (name for name in a.__struct_fields__ if name not in getattr(a, "unsummed", ()))
        total = replace(a, **{name: summed(getattr(a, name), getattr(b, name)) for name in names})
    return total  # type: ignore[no-any-return]
