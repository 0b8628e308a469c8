"""Decides, with no I/O, where a replica's ranks go and which form a stage, so that TP stays inside a node."""

from collections import Counter, defaultdict
from collections.abc import Hashable, Sequence
from typing import TypeVar

Place = TypeVar("Place", bound=Hashable)


def plan_growth(places: Sequence[Place], count: int, tp: int) -> list[tuple[Place | None, int]]:
    """Says where to start ranks beside those in `places`, until there are `count`, and how many in each place.

    They first complete the stages that have begun. The others are whole stages, which may go anywhere.
    """
    missing = count - len(places)
    groups: list[tuple[Place | None, int]] = []
    for place, held in Counter(places).items():
        if added := min(-held % tp, missing):
            groups.append((place, added))
            missing -= added
    return groups + [(None, min(tp, left)) for left in range(missing, 0, -tp)]


def form_stages(nodes: Sequence[str], tp: int) -> list[tuple[int, ...]]:
    """Groups the ranks on these nodes into stages, of which as few as possible span nodes. Rank 0 leads the first."""
    by_node = defaultdict[str, list[int]](list)
    for rank, node in enumerate(nodes):
        by_node[node].append(rank)
    whole = [rank for own in by_node.values() for rank in own[: len(own) - len(own) % tp]]
    ranks = whole + [rank for own in by_node.values() for rank in own[len(own) - len(own) % tp :]]
    return sorted(tuple(sorted(ranks[first : first + tp])) for first in range(0, len(ranks), tp))
