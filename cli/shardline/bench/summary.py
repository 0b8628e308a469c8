"""Statistics that are None when there is too little to take them from."""

import math
import statistics
from collections.abc import Iterable, Sequence


def mean(values: Iterable[float | None]) -> float | None:
    known = [value for value in values if value is not None]
    return statistics.fmean(known) if known else None


def deviation(values: Iterable[float | None]) -> float | None:
    """The sample standard deviation."""
    known = [value for value in values if value is not None]
    return statistics.stdev(known) if len(known) > 1 else None


def percentile(values: Sequence[float], percent: float) -> float | None:
    """By nearest rank, so it is always a value that was seen."""
    return sorted(values)[math.ceil(len(values) * percent / 100) - 1] if values else None
