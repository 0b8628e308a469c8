"""Reads slices of a model's tensors, whatever pieces they are stored in. Any thread may read."""

import math
import zlib
from collections import defaultdict
from collections.abc import Callable
from dataclasses import dataclass, field
from functools import partial
from typing import NamedTuple

import numpy as np
import torch
from numpy.typing import NDArray
from torch import Tensor

from shardline_core.errors import SetupError
from shardline_kernels.nibbles import Nibbles
from shardline_kernels.quantized import Quantized
from shardline_workers.checkpoints.formats.grid import overlap, split, within
from shardline_workers.checkpoints.formats.manifest import PACKED_TYPES
from shardline_workers.checkpoints.schemes import Scheme

Shapes = dict[str, tuple[int, ...]]
FLOAT_TYPES = ("bfloat16", "float16", "float32")


@dataclass(frozen=True)
class Tile:
    """Reads one stored rectangle of a tensor. A vector counts as one column."""

    rows: range
    columns: range
    step: int  # reads that are aligned to this many rows waste no bytes
    read: Callable[[range], Tensor]  # reads whole rows of it; values under 8 bits come as packed bytes
    cost: Callable[[range], int]  # the bytes that are read for those rows


class QuantizedReader(NamedTuple):
    """Reads a quantized matrix without dequantizing it. A rectangle is given as its rows and its columns."""

    form: Callable[[], Quantized]  # gives the matrix with no rows. The first call may read the file
    read: Callable[[range, range], Quantized | Nibbles]
    cost: Callable[[range, range], int]

    def as_tensor(self, shape: tuple[int, int], step: int) -> "LazyTensor":
        """Wraps the matrix as a checkpoint's tensor, whose one tile reads as dequantized weights."""
        columns = range(shape[1])

        def read(rows: range) -> Tensor:
            weight = self.read(rows, columns)
            return (weight.widen() if isinstance(weight, Nibbles) else weight).dequantize()

        tile = Tile(range(shape[0]), columns, step, read, lambda rows: self.cost(rows, columns))
        return LazyTensor("quantized", shape, [tile], self)


@dataclass(frozen=True)
class LazyTensor:
    """Describes one tensor of a checkpoint, whose data is read on demand from its tiles."""

    dtype: str
    shape: tuple[int, ...]
    tiles: list[Tile]
    quantized: QuantizedReader | None = None


@dataclass
class Checkpoint:
    """Gives every format one interface: named tensors, of which any rectangle can be read."""

    what: str  # its name, for errors
    tensors: dict[str, LazyTensor] = field(default_factory=dict)
    scheme: Scheme | None = None  # if it is quantized
    unused: dict[str, LazyTensor] = field(default_factory=dict)  # those that text never reads, such as a vision tower's

    def runs(self, name: str, rows: range, columns: range) -> list[range]:
        """Cuts the rows into runs that are best read at once."""
        cuts = [
            {cut for tile in strip for cut in tile.rows[:: tile.step]} for strip in self._strips(name, rows, columns)
        ]
        return split(rows, set.intersection(*cuts)) if cuts else []

    def cost(self, name: str, rows: range, columns: range) -> int:
        """Returns the bytes that reading a rectangle takes from storage."""
        if quantized := self.tensors[name].quantized:
            return quantized.cost(rows, columns)
        return sum(tile.cost(overlap(rows, tile.rows)) for strip in self._strips(name, rows, columns) for tile in strip)

    def read(self, name: str, rows: range, columns: range | None = None) -> Tensor:
        """Reads a rectangle, which may not be empty. Without `columns`, it reads whole rows."""
        shape = self.tensors[name].shape
        span = columns or range(math.prod(shape[1:]))
        data = self.assemble(name, rows, span, lambda data, own: data[:, own])
        return data[:, 0] if len(shape) == 1 else data

    def assemble(self, name: str, rows: range, columns: range, take: Callable[[Tensor, slice], Tensor]) -> Tensor:
        """Joins a rectangle from the tiles that it touches. `take` picks the wanted columns of each."""

        def part(tile: Tile) -> Tensor:
            return take(tile.read(overlap(rows, tile.rows)), within(overlap(columns, tile.columns), tile.columns))

        return _join([_join(list(map(part, strip)), 0) for strip in self._strips(name, rows, columns)], 1)

    def _strips(self, name: str, rows: range, columns: range) -> list[list[Tile]]:
        """Returns the tiles that a rectangle touches, in strips from left to right, each from top to bottom."""
        strips = defaultdict(list)
        touched = (t for t in self.tensors[name].tiles if overlap(rows, t.rows) and overlap(columns, t.columns))
        for tile in sorted(touched, key=lambda tile: (tile.columns.start, tile.rows.start)):
            strips[tile.columns.start].append(tile)
        return list(strips.values())


def fill_form(form: Quantized, columns: range, values: Tensor, plane: Callable[[str, range], Tensor]) -> Quantized:
    """Fills some columns of a form with `values`, and with the planes, such as scales, that `plane` reads."""
    own = form.columns(columns.start, columns.stop)
    return own.with_values(values, lambda name, _: plane(name, form.span(name, columns)))


def checked_index(index: Tensor, groups: int, what: str) -> Tensor:
    """Returns an act-order index (g_idx) as int32, after checking that it names only groups that exist."""
    if index.min() < 0 or index.max() >= groups:
        raise SetupError(f"{what} names groups from {index.min()} to {index.max()}, and there are {groups}.")
    return index.to(torch.int32, copy=True)


def as_rows(data: NDArray[np.uint8], dtype: str, rows: int) -> Tensor:
    return torch.from_numpy(data).view(torch.uint8 if dtype in PACKED_TYPES else getattr(torch, dtype)).view(rows, -1)


def _join(parts: list[Tensor], dimension: int) -> Tensor:
    return parts[0] if len(parts) == 1 else torch.cat(parts, dimension)


def dummy_checkpoint(shapes: Shapes) -> Checkpoint:
    """Makes random weights. A tensor depends only on its name and shape, so all ranks and replicas agree."""
    checkpoint = Checkpoint("The random checkpoint")
    for name, shape in shapes.items():
        width = math.prod(shape[1:])
        read, cost = partial(_random_rows, name, shape), partial(lambda width, rows: 2 * width * len(rows), width)
        tile = Tile(range(shape[0]), range(width), shape[0], read, cost)
        checkpoint.tensors[name] = LazyTensor("bfloat16", shape, [tile])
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
