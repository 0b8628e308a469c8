"""Lays out one block's bytes for all of a replica's ranks together, so that they do not depend on the TP size.

A block is its caches' *pieces*, layer after layer. A piece is a table of bytes, and each rank holds a run of its
columns: some KV heads, some channels of a recurrent state, or all of a latent. What several ranks hold is there once.
"""

from collections.abc import Iterator, Sequence

import numpy as np
from msgspec import Struct
from numpy.typing import NDArray

Bytes = NDArray[np.uint8]


class Piece(Struct, frozen=True, array_like=True):
    """Says that a rank holds the columns [start, stop) of each of a piece's rows."""

    rows: int
    start: int
    stop: int

    @property
    def size(self) -> int:
        return self.rows * (self.stop - self.start)


class BlockLayout:
    """Joins the ranks' parts of one pool's blocks, and splits blocks into them. A part is a rank's pieces in order."""

    def __init__(self, ranks: Sequence[Sequence[Piece]]) -> None:
        self._ranks = ranks
        self.shapes = [(pieces[0].rows, max(each.stop for each in pieces)) for pieces in zip(*ranks, strict=True)]
        self.size = sum(rows * columns for rows, columns in self.shapes)

    def join(self, parts: Sequence[Bytes]) -> Bytes:
        """Takes each rank's [blocks, its bytes], and returns [blocks, size]."""
        if len(parts) == 1:
            return parts[0]
        whole = np.empty((len(parts[0]), self.size), np.uint8)
        for rank, part in enumerate(parts):
            for in_whole, in_part in self._pairs(rank, whole, part):
                in_whole[...] = in_part
        return whole

    def part(self, rank: int, whole: Bytes) -> Bytes:
        """Takes [blocks, size], and returns one rank's [blocks, its bytes]."""
        part = np.empty((len(whole), sum(each.size for each in self._ranks[rank])), np.uint8)
        for in_whole, in_part in self._pairs(rank, whole, part):
            in_part[...] = in_whole
        return part

    def _pairs(self, rank: int, whole: Bytes, part: Bytes) -> Iterator[tuple[Bytes, Bytes]]:
        at = own_at = 0
        for (rows, columns), piece in zip(self.shapes, self._ranks[rank], strict=True):
            table = whole[:, at : (at := at + rows * columns)].reshape(len(whole), rows, columns)
            own = table[:, :, piece.start : piece.stop]
            yield own, part[:, own_at : (own_at := own_at + piece.size)].reshape(own.shape)
