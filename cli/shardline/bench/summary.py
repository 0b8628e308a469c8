"""Summary statistics that are None when there are too few values."""

import math
import statistics
from collections.abc import Iterable, Sequence


def mean(values: Iterable[float | None]) -> float | None:
    known = [value for value in values if value is not None]
    return statistics.fmean(known) if known else None


def deviation(values: Iterable[float | None]) -> float | None:
    """Returns the sample standard deviation."""
    known = [value for value in values if value is not None]
    return statistics.stdev(known) if len(known) > 1 else None


def percentile(values: Sequence[float], percent: float) -> float | None:
    """Returns the nearest-rank percentile, which is always one of the values."""
    return sorted(values)[math.ceil(len(values) * percent / 100) - 1] if values else None
