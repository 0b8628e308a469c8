"""Reads slices of a model's tensors, whatever pieces they are stored in. Any thread may read."""

import math
import zlib
from collections import defaultdict
from collections.abc import Callable
from dataclasses import dataclass, field
from functools import partial

import numpy as np
import torch
from numpy.typing import NDArray
from torch import Tensor

from shardline_kernels.nibbles import WORD_COLUMNS, Nibbles, from_words
from shardline_kernels.quantized import Quantized
from shardline_workers.saves.manifest import SCALES
from shardline_workers.weights.formats.grid import overlap, split, within
from shardline_workers.weights.schemes import Precision, Scheme

Shapes = dict[str, tuple[int, ...]]
FLOAT_TYPES = ("bfloat16", "float16", "float32")


@dataclass(frozen=True)
class Tile:
    """A stored rectangle of a tensor. A vector is one column."""

    rows: range
    columns: range
    step: int  # reading this many rows at a time, from the first, wastes nothing
    read: Callable[[range], Tensor]  # some of its rows, with all of its columns; int4 comes as packed bytes
    cost: Callable[[range], int]  # the bytes that are read for those rows


@dataclass(frozen=True)
class Stored:
    dtype: str
    shape: tuple[int, ...]
    tiles: list[Tile]


@dataclass
class Checkpoint:
    what: str  # its name, for errors
    tensors: dict[str, Stored] = field(default_factory=dict)
    scheme: Scheme | None = None  # if it is quantized

    def runs(self, name: str, rows: range, columns: range) -> list[range]:
        """Cuts the rows into runs that are best read at once."""
        cuts = [
            {cut for tile in strip for cut in tile.rows[:: tile.step]} for strip in self._strips(name, rows, columns)
        ]
        return split(rows, set.intersection(*cuts)) if cuts else []

    def cost(self, name: str, rows: range, columns: range) -> int:
        return sum(tile.cost(overlap(rows, tile.rows)) for strip in self._strips(name, rows, columns) for tile in strip)

    def read(self, name: str, rows: range, columns: range | None = None) -> Tensor:
        """Neither span may be empty. Without `columns`, it takes them all."""
        shape = self.tensors[name].shape
        span = columns or range(math.prod(shape[1:]))
        data = self._assemble(name, rows, span, lambda data, own: data[:, own])
        return data[:, 0] if len(shape) == 1 else data

    def read_quantized(self, name: str, rows: range, columns: range, precision: Precision) -> Quantized | Nibbles:
        scales, offset = (
            self.read(name + SCALES, rows, precision_groups(precision, columns)),
            columns.start % precision.group,
        )
        if precision.bits == 8:
            return Quantized(self.read(name, rows, columns), scales, 8, precision.group, offset)
        edges = [columns.start, columns.stop, *(tile.columns.start for tile in self.tensors[name].tiles)]
        if any(edge % WORD_COLUMNS for edge in edges):
            values = self._assemble(
                name, rows, columns, lambda data, own: torch.from_numpy(from_words(_words(data)))[:, own]
            )
            return Quantized(values, scales, 4, precision.group, offset)
        packed = self._assemble(name, rows, columns, lambda data, own: data[:, own.start // 2 : own.stop // 2])
        return Nibbles(_words(packed), len(columns), scales, precision.group, offset)

    def _assemble(self, name: str, rows: range, columns: range, take: Callable[[Tensor, slice], Tensor]) -> Tensor:
        def part(tile: Tile) -> Tensor:
            return take(tile.read(overlap(rows, tile.rows)), within(overlap(columns, tile.columns), tile.columns))

        return _join([_join(list(map(part, strip)), 0) for strip in self._strips(name, rows, columns)], 1)

    def _strips(self, name: str, rows: range, columns: range) -> list[list[Tile]]:
        """The tiles that the rectangle touches: strips from left to right, each from top to bottom."""
        strips = defaultdict(list)
        touched = (t for t in self.tensors[name].tiles if overlap(rows, t.rows) and overlap(columns, t.columns))
        for tile in sorted(touched, key=lambda tile: (tile.columns.start, tile.rows.start)):
            strips[tile.columns.start].append(tile)
        return list(strips.values())


def precision_groups(precision: Precision, columns: range) -> range:
    return range(columns.start // precision.group, -(-columns.stop // precision.group))


def as_rows(data: NDArray[np.uint8], dtype: str, rows: int) -> Tensor:
    return torch.from_numpy(data).view(torch.uint8 if dtype == "int4" else getattr(torch, dtype)).view(rows, -1)


def _words(packed: Tensor) -> NDArray[np.uint32]:
    return packed.numpy().view(np.uint32)


def _join(parts: list[Tensor], dimension: int) -> Tensor:
    return parts[0] if len(parts) == 1 else torch.cat(parts, dimension)


def dummy_checkpoint(shapes: Shapes) -> Checkpoint:
    """A tensor depends only on its name and shape, so every TP size and replica holds the same model."""
    checkpoint = Checkpoint("The random checkpoint")
    for name, shape in shapes.items():
        width = math.prod(shape[1:])
        read, cost = partial(_random_rows, name, shape), partial(lambda width, rows: 2 * width * len(rows), width)
        tile = Tile(range(shape[0]), range(width), shape[0], read, cost)
        checkpoint.tensors[name] = Stored("bfloat16", shape, [tile])
    return checkpoint


def _random_rows(name: str, shape: tuple[int, ...], rows: range) -> Tensor:
    generator = torch.Generator().manual_seed(zlib.crc32(name.encode()))
    if len(shape) == 1:
        whole = (torch.randn(shape, generator=generator) * 0.02 + name.endswith(".weight"))[:, None]
    else:  # rows are overlapping windows on one run of numbers, which is far quicker to draw than a matrix
        row_step = 37
        numbers = torch.randn(shape[0] * row_step + shape[1], generator=generator) * shape[1] ** -0.5
        whole = numbers.bfloat16().as_strided(shape, (row_step, 1))
    return whole[rows.start : rows.stop]
