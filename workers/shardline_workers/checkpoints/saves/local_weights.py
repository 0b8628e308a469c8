"""Reads back a rank's weights as rectangles of the model's whole tensors, to save them or to checksum them.

A tensor's checksum is the sum of bits[row, column] * R[row] * C[column] modulo 2^64, where R and C are fixed odd
numbers that look random. So the ranks' parts add up to the same whole at any TP size. It notices any one changed value
for certain, and any other accident almost surely. It is no defence against forgery, as a save's hashes are.
"""

from collections.abc import Iterator
from dataclasses import replace
from itertools import chain
from typing import NamedTuple

import numpy as np
import torch
from numpy.typing import NDArray
from torch import Tensor

from shardline_kernels.ops import Backend, Weight
from shardline_kernels.quantized import PLANES, Quantized, Stack
from shardline_workers.checkpoints.formats.grid import split, within
from shardline_workers.checkpoints.formats.manifest import INDEX
from shardline_workers.models.axes import Axis
from shardline_workers.models.layers import Layers, Linear
from shardline_workers.models.sharding import Shard

RUN_VALUES = 1 << 17
UNSIGNED = {1: torch.uint8, 2: torch.uint16, 4: torch.uint32}


class LocalTensor(NamedTuple):
    """Holds the rectangle of one tensor that is on this rank."""

    name: str
    dtype: str  # as the manifest has it
    shape: tuple[int, ...]  # of the whole tensor
    rows: range
    columns: range
    data: Tensor  # [rows, columns]; a narrower integer takes an int8
    copy: bool = False  # whether an earlier rank holds the same rectangle
    split_ends: tuple[bool, bool] = (False, False)  # whether other ranks share a plane's first and last column

    @property
    def region(self) -> str:
        return f"{self.rows.start}:{self.rows.stop},{self.columns.start}:{self.columns.stop}"


class LocalWeight(NamedTuple):
    """Holds one rank's part of a weight or a bias."""

    values: LocalTensor
    planes: tuple[LocalTensor, ...] = ()  # its scales, zero points and act-order index, if it is quantized
    group: int = 0
    levels: tuple[int, ...] = ()


def own_linears(layers: Layers) -> list[Linear]:
    """Lists the rank's matrices, without a head that is the embedding, or an embedding that the last stage has."""
    shard, table, head = layers.shard, layers.vocabulary.table, layers.vocabulary.head
    has_table = shard.holds_table and (shard.is_last or not replace(shard, stage=len(shard.cuts)).holds_table)
    return [table] * has_table + [head] * (shard.holds_head and not shared_heads(layers)) + layers.linears


def shared_heads(layers: Layers) -> dict[str, str]:
    """Maps the names of the head's tensors to the embedding's, if the two are one matrix."""
    table, head = layers.vocabulary.table, layers.vocabulary.head
    shared = layers.shard.holds_head and layers.shard.holds_table and head.matrix is table.matrix
    suffixes = ("", *(f".{name}" for name in (*PLANES, INDEX))) if shared else ()
    return {f"{head.name}.weight{suffix}": f"{table.name}.weight{suffix}" for suffix in suffixes}


def vector_slices(layers: Layers) -> Iterator[LocalWeight]:
    """Yields the weights that no back end holds: the vectors, and any vision tower."""
    for name, data in layers.tower.items():
        yield _vector(name, data.cpu(), layers.shard, Axis(len(data)))
    for vector in layers.vectors:
        if layers.shard.span(vector.axis) and (layers.shard.is_first or not vector.in_every_stage):
            yield _vector(vector.name, vector.weight.cpu(), layers.shard, vector.axis)


def linear_slices(linear: Linear, shard: Shard, backend: Backend) -> Iterator[LocalWeight]:
    """Unpacks a matrix from the back end, and yields each module's bias and weight unless they are empty."""
    weight, bias = backend.unpack(linear.matrix)
    columns, width, first = shard.span(linear.inputs), linear.inputs.size, 0
    for name, axis in linear.outputs.items():
        rows, height, copy = shard.span(axis), axis.size, shard.is_copy(axis)
        own = slice(first, first := first + len(rows))
        if rows and bias is not None:
            yield _vector(f"{name}.bias", bias[own], shard, axis)
        if not rows or not columns:
            continue
        part = _rows_of(weight, own)
        values = part.values if isinstance(part, Quantized) else part
        # A matrix that is cut by column has all the rows on every rank, and none of it is a copy.
        held = LocalTensor(f"{name}.weight", _dtype(values), (height, width), rows, columns, values)
        held = held._replace(copy=copy and not linear.inputs.is_cut)
        if isinstance(part, Quantized):
            dtype = f"int{part.bits}" if part.bits < 8 else held.dtype
            yield LocalWeight(held._replace(dtype=dtype), tuple(_planes(part, held)), part.group, part.levels)
        else:
            yield LocalWeight(held)


def _rows_of(weight: Weight, rows: slice) -> Tensor | Quantized:
    """Returns some rows of a weight. If it is a stack, they must lie in one of its parts."""
    start, stop = rows.start, rows.stop
    for part in weight.parts if isinstance(weight, Stack) else (weight,):
        if start < part.shape[0]:
            break
        start, stop = start - part.shape[0], stop - part.shape[0]
    return part.rows(slice(start, stop)) if isinstance(part, Quantized) else part[start:stop]


def _planes(weight: Quantized, values: LocalTensor) -> Iterator[LocalTensor]:
    (height, width), columns = values.shape, values.columns
    for name, data in weight.planes.items():
        held = values._replace(name=f"{values.name}.{name}", dtype=_dtype(data), data=data)
        if weight.index is not None:  # any column may be in any group, so every rank has them all
            count = data.shape[1]
            yield held._replace(shape=(height, count), columns=range(count), copy=held.copy or columns[0] > 0)
            continue
        group = weight.width(name)
        groups = range(columns.start // group, -(-columns.stop // group))
        split_ends = (columns.start % group != 0, columns.stop % group != 0 and columns.stop < width)
        yield held._replace(shape=(height, -(-width // group)), columns=groups, split_ends=split_ends)
    if weight.index is not None:
        copy = values.copy or values.rows.start > 0
        yield LocalTensor(f"{values.name}.{INDEX}", "int32", (1, width), range(1), columns, weight.index[None], copy)


def _vector(name: str, data: Tensor, shard: Shard, axis: Axis) -> LocalWeight:
    shape, rows, data = (axis.size, *data.shape[1:]), shard.span(axis), data.view(len(data), -1)
    return LocalWeight(LocalTensor(name, _dtype(data), shape, rows, range(data.shape[1]), data, shard.is_copy(axis)))


def _dtype(data: Tensor) -> str:
    return str(data.dtype).removeprefix("torch.")


def checksum(layers: Layers, backend: Backend) -> dict[str, int]:
    """Returns a sum for each rectangle of each tensor. Ranks that hold copies of one report it under one key."""
    linears = (linear_slices(linear, layers.shard, backend) for linear in own_linears(layers))
    heads = {table: head for head, table in shared_heads(layers).items()}
    sums = {}
    for part in chain(vector_slices(layers), chain.from_iterable(linears)):
        for held in _rectangles(part):
            total = _sum(held)
            for name in {held.name, heads.get(held.name, held.name)}:
                sums[f"{name} {held.dtype} {'x'.join(map(str, held.shape))}@{held.region}"] = total
    return sums


def _rectangles(part: LocalWeight) -> Iterator[LocalTensor]:
    """Yields the rectangles to sum. A column of scales that two ranks share is one of its own, named alike by both."""
    yield part.values
    for scales in part.planes:
        groups, split_ends = scales.columns, scales.split_ends
        cuts = [cut for cut, shared in zip((groups.start + 1, groups.stop - 1), split_ends, strict=True) if shared]
        for columns in split(groups, cuts):
            yield scales._replace(columns=columns, data=scales.data[:, within(columns, groups)])


def _sum(held: LocalTensor) -> int:
    bits = held.data.view(UNSIGNED[held.data.itemsize]).numpy()
    across, step = _factors(held.columns, 1 << 32), max(1, RUN_VALUES // len(held.columns))
    rows = [np.einsum("rc,c->r", bits[at : at + step].astype(np.uint64), across) for at in range(0, len(bits), step)]
    return int(np.concatenate(rows) @ _factors(held.rows, 0))


def _factors(span: range, base: int) -> NDArray[np.uint64]:
    """Returns SplitMix64 of each index, made odd."""
    x: NDArray[np.uint64] = np.arange(span.start + base + 1, span.stop + base + 1, dtype=np.uint64)
    x *= np.uint64(0x9E3779B97F4A7C15)
    x = (x ^ x >> np.uint64(30)) * np.uint64(0xBF58476D1CE4E5B9)
    x = (x ^ x >> np.uint64(27)) * np.uint64(0x94D049BB133111EB)
    x ^= x >> np.uint64(31)
    x |= np.uint64(1)
    return x
