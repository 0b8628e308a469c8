"""Computes the geometry of a tensor that is stored in rectangular pieces. A vector counts as one column."""

from collections import defaultdict
from collections.abc import Iterable
from itertools import pairwise

Rectangle = tuple[range, range]  # rows and columns
BLOCK_BYTES = 8 << 20


def overlap(one: range, other: range) -> range:
    start = max(one.start, other.start)
    return range(start, max(start, min(one.stop, other.stop)))


def within(span: range, outer: range) -> slice:
    """Returns a span as a slice that counts from the start of `outer`."""
    return slice(span.start - outer.start, span.stop - outer.start)


def block_rows(row_bytes: int) -> int:
    """Returns how many rows are hashed and read together. As a power of two, it aligns pieces of any width."""
    return 1 << max(0, (BLOCK_BYTES // max(row_bytes, 1)).bit_length() - 1)


def split(rows: range, cuts: Iterable[int]) -> list[range]:
    edges = sorted({rows.start, rows.stop, *(cut for cut in cuts if cut in rows)})
    return [range(*pair) for pair in pairwise(edges)]


def is_tiled(pieces: list[Rectangle], shape: tuple[int, ...]) -> bool:
    """Returns whether the pieces cover the shape exactly once, as strips of columns that are each cut into rows."""
    strips: dict[range, list[range]] = defaultdict(list)
    for rows, columns in pieces:
        strips[columns].append(rows)
    return _covers(strips, (*shape, 1)[1]) and all(_covers(rows, shape[0]) for rows in strips.values())


def _covers(spans: Iterable[range], size: int) -> bool:
    end = 0
    for span in sorted(spans, key=lambda span: span.start):
        if span.start != end or not span:
            return False
        end = span.stop
    return end == size
