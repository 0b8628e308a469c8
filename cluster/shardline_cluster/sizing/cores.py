"""Divides a node's cores among the models that are busy on it, with no I/O."""

from collections.abc import Mapping
from typing import NamedTuple


class Threads(NamedTuple):
    """Says how many threads a rank runs, and whether each has a core to itself."""

    number: int
    spin: bool


def divide_cores(cores: float, busy: Mapping[str, tuple[int, Threads]]) -> dict[str, Threads]:
    """Returns each busy model's threads for a rank, given its ranks on the node and the threads that it has alone.

    The models get equal parts, and what one has no use for goes to the others.
    """
    if len(busy) < 2:
        return {model: alone for model, (_, alone) in busy.items()}
    numbers, left = {}, cores
    for done, (model, (ranks, alone)) in enumerate(sorted(busy.items(), key=lambda item: item[1][0] * item[1][1][0])):
        numbers[model] = max(1, min(alone.number, int(left / (len(busy) - done) / ranks)))
        left -= numbers[model] * ranks
    return {model: Threads(numbers[model], alone.spin and left >= 0) for model, (_, alone) in busy.items()}
