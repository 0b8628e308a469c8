"""The statistics of `shardline eval`. Intervals are at 95%."""

import math
from collections.abc import Mapping, Sequence
from statistics import NormalDist, fmean, stdev

Z = NormalDist().inv_cdf(0.975)
LEAST_MASS = 1e-6  # what is left of a sum of float32 probabilities is known no better than this

Interval = tuple[float, float]


def wilson(hits: int, count: int) -> Interval:
    """Returns the Wilson score interval of a proportion."""
    centre = (hits + Z**2 / 2) / (count + Z**2)
    reach = Z * math.sqrt(hits * (count - hits) / count + Z**2 / 4) / (count + Z**2)
    return max(centre - reach, 0), min(centre + reach, 1)


def paired_difference(gained: int, lost: int, count: int) -> Interval:
    """Returns Agresti and Min's interval for the difference of two accuracies on the same questions."""
    up, down, total = gained + 0.5, lost + 0.5, count + 2
    centre, reach = (up - down) / total, Z * math.sqrt(up + down - (up - down) ** 2 / total) / total
    return max(centre - reach, -1), min(centre + reach, 1)


def mean_interval(values: Sequence[float]) -> Interval | None:
    if len(values) < 2:
        return None
    centre, reach = fmean(values), Z * stdev(values) / math.sqrt(len(values))
    return centre - reach, centre + reach


def least_divergence(baseline: Mapping[str, float], other: Mapping[str, float], actual: str | None = None) -> float:
    """The least KL(baseline || other), in nats, that the two lists of likeliest tokens allow.

    A token in both lists counts exactly. The rest of the other's mass is shared in proportion to the baseline's, except
    that a token which the other did not list can have no more than the least that it did. `actual` is the text's own
    token, which a server lists however unlikely it is.
    """
    shared = [token for token in baseline if token in other]
    total = sum(math.exp(baseline[token]) * (baseline[token] - other[token]) for token in shared)
    p, q = (1 - sum(math.exp(top[token]) for token in shared) for top in (baseline, other))
    cap = min((logprob for token, logprob in other.items() if token != actual), default=max(other.values()))
    for logprob in sorted((baseline[token] for token in baseline if token not in other), reverse=True):
        if math.exp(logprob) * q <= math.exp(cap) * p:
            break
        total += math.exp(logprob) * (logprob - cap)
        p, q = p - math.exp(logprob), q - math.exp(cap)
    p, q = max(p, LEAST_MASS), max(q, LEAST_MASS)
    return max(total + p * math.log(p / q), 0)
