"""Joins the ranks' checksums. Importing it does not import torch."""

import hashlib
from collections import Counter
from collections.abc import Iterable, Mapping


def combine_checksums(ranks: Iterable[Mapping[str, int]]) -> str:
    """The checksum of one replica's whole weights. Equal copies count once; a copy that has changed counts again."""
    totals: Counter[str] = Counter()
    for key, value in {item for sums in ranks for item in sums.items()}:
        totals[key.rpartition("@")[0]] += value
    lines = "".join(f"{tensor} {total % 2**64}\n" for tensor, total in sorted(totals.items()))
    return hashlib.sha256(lines.encode()).hexdigest()
