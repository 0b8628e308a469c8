"""Writes one rank's part of a save: all that it holds, except what an earlier rank holds too."""

import contextlib
import os
from collections.abc import Callable, Iterator
from dataclasses import dataclass, field
from itertools import pairwise
from pathlib import Path
from typing import IO

import torch
from msgspec.structs import replace
from torch import Tensor

from shardline_core.storage.keys import Key
from shardline_core.storage.pool import Pool
from shardline_core.storage.store import WritableStore
from shardline_core.storage.stores import open_writable
from shardline_kernels.nibbles import to_words
from shardline_kernels.ops import Backend
from shardline_workers.checkpoints.formats.grid import block_rows, split, within
from shardline_workers.checkpoints.formats.manifest import (
    BITS,
    PACKED_TYPES,
    Format,
    Piece,
    StoredFile,
    StoredTensor,
    sha256,
    stored_name,
)
from shardline_workers.checkpoints.formats.safetensors_file import SafetensorsWriter
from shardline_workers.checkpoints.formats.tensorizer_file import TensorizerWriter
from shardline_workers.checkpoints.loader import OnProgress
from shardline_workers.checkpoints.saves.local_weights import (
    LocalTensor,
    LocalWeight,
    linear_slices,
    own_linears,
    shared_heads,
    vector_slices,
)
from shardline_workers.checkpoints.saves.target import SaveRequest, ShardRecord
from shardline_workers.checkpoints.weights import Weights
from shardline_workers.models.layers import Layers

FILE_BYTES = 2 << 30  # past this a rank begins another file, which bounds the local copy that goes to S3
FILE_TENSORS = 1500  # or past this, since tensorizer's index has a fixed size
ENTRY_BYTES = 120  # the most that a tensor adds to a safetensors header, beside its module's name
SUFFIXES = {"safetensors": ".safetensors", "tensorizer": ".tensors"}


def write_shard(
    request: SaveRequest, weights: Weights, layers: Layers, backend: Backend, on_progress: OnProgress
) -> ShardRecord:
    """Writes this rank's files. It reports the stage "saving", in bytes of the weights that the rank holds."""
    linears = own_linears(layers)
    done, total = 0, sum(linear.matrix.nbytes for linear in linears)
    with shard_writer(request, layers, weights.scheme.imported, lambda: on_progress("saving", done, total)) as writer:
        for linear in linears:
            on_progress("saving", done, total)
            for part in linear_slices(linear, layers.shard, backend):
                writer.add(part if weights.scheme.imported else part._replace(group=0))  # our schemes imply it
            done += linear.matrix.nbytes
    on_progress("saving", total, total)
    heads = {head: table for head, table in shared_heads(layers).items() if table in writer.tensors}
    return ShardRecord(rank=layers.shard.number, files=writer.files, tensors=writer.tensors, shared_heads=heads)


@contextlib.contextmanager
def shard_writer(
    request: SaveRequest, layers: Layers, imported: bool, tick: Callable[[], None]
) -> Iterator["ShardWriter"]:
    """Opens a rank's files, and writes all of its weights but the matrices, which the caller adds."""
    each = 5 if imported else 2  # the most tensors that a matrix has
    entries = [name for linear in own_linears(layers) for name in linear.outputs for _ in range(each + linear.biased)]
    header_bytes = sum(
        len(name) + ENTRY_BYTES for name in [*entries, *layers.tower, *(each.name for each in layers.vectors)]
    )
    with (
        Pool(request.location.readers, tick) as pool,
        pool.run(lambda: open_writable(request.location, pool.stop)) as store,
        contextlib.ExitStack() as open_file,
    ):
        writer = ShardWriter(request, layers.shard.number, store, pool, open_file, header_bytes)
        for part in vector_slices(layers):
            writer.add(part)
        yield writer


def open_writer(
    file: IO[bytes], format: Format, key: Key | None, header_bytes: int
) -> SafetensorsWriter | TensorizerWriter:
    return TensorizerWriter(file, key) if format == "tensorizer" else SafetensorsWriter(file, key, header_bytes)


@dataclass
class OpenFile:
    """Tracks the file that is being written."""

    name: str
    writer: SafetensorsWriter | TensorizerWriter
    edges: list[int] = field(default_factory=lambda: [0])  # the offsets at which its blocks begin
    tensors: int = 0


class ShardWriter:
    """Writes a rank's slices to a series of files. Closing `open_file` stores the last, or on an error removes it."""

    def __init__(
        self,
        request: SaveRequest,
        rank: int,
        store: WritableStore,
        pool: Pool,
        open_file: contextlib.ExitStack,
        header_bytes: int,
    ) -> None:
        self.files: dict[str, StoredFile] = {}
        self.tensors: dict[str, StoredTensor] = {}
        self._request, self._rank, self._store, self._pool = request, rank, store, pool
        self._open_file, self._header_bytes = open_file, header_bytes
        self._file: OpenFile | None = None

    def add(self, part: LocalWeight) -> None:
        values = part.values
        if values.copy:
            return
        data = values.data.contiguous()
        if values.dtype in PACKED_TYPES:
            data = torch.from_numpy(to_words(data.numpy(), BITS[values.dtype])).view(torch.uint8)
        step = block_rows(data[0].nbytes)
        self._add(values, data, step, part.group, part.levels)
        # Planes are blocked by the same rows as the values. If two ranks share a group, the earlier writes its scale.
        for plane in part.planes:
            skip = int(plane.split_ends[0])
            if not plane.copy and (columns := plane.columns[skip:]):
                self._add(plane._replace(columns=columns), plane.data[:, skip:].contiguous(), step)

    def _add(self, held: LocalTensor, data: Tensor, step: int, group: int = 0, levels: tuple[int, ...] = ()) -> None:
        # Tensorizer decrypts only whole tensors, so there each block is a tensor of its own.
        apart = self._request.format == "tensorizer" and self._request.key is not None
        runs, row_bytes = split(held.rows, held.rows[::step] if apart else ()), data[0].nbytes
        for rows in runs:
            key = held.name if len(runs) == 1 else f"{held.name}@{rows.start}"
            file, run = self._current(), data[within(rows, held.rows)]
            offset = file.writer.add(key, run if len(held.shape) == 2 else run.view(-1), step * row_bytes)
            end = offset + run.nbytes
            if not file.tensors:  # the file's header is a block of its own; a tensor's goes with its first rows
                file.edges.append(offset)
            file.edges += [*range(offset, end, step * row_bytes)[1:], end]
            file.tensors += 1
            piece = Piece(file.name, key, offset, (rows.start, rows.stop), (held.columns.start, held.columns.stop))
            known = self.tensors.get(held.name, StoredTensor(held.dtype, held.shape, (), group, levels))  # type: ignore[arg-type]
            self.tensors[held.name] = replace(known, pieces=(*known.pieces, piece))

    def _current(self) -> OpenFile:
        if self._file is None or self._file.edges[-1] >= FILE_BYTES or self._file.tensors >= FILE_TENSORS:
            self._open_file.close()
            self._file = self._open_file.enter_context(self._new_file())
        return self._file

    @contextlib.contextmanager
    def _new_file(self) -> Iterator[OpenFile]:
        request = self._request
        name = stored_name(request.id, f"rank-{self._rank:03}.part-{len(self.files):02}{SUFFIXES[request.format]}")
        with self._store.create(name, self._pool) as path:
            with path.open("wb+") as stream:
                writer = open_writer(stream, request.format, request.key, self._header_bytes)
                yield (file := OpenFile(name, writer))
                writer.finish()
            edges = [*file.edges[:-1], path.stat().st_size]
            blocks = tuple(self._pool.map(lambda span: _block(path, *span, writer.tags), pairwise(edges)))
        self.files[name] = StoredFile(blocks, writer.salt)


def _block(path: Path, start: int, stop: int, tags: dict[int, str]) -> tuple[int, str]:
    """Returns a block's length, and its tag if it is encrypted, or else its hash."""
    if start in tags:
        return stop - start, tags[start]
    with path.open("rb", buffering=0) as file:
        return stop - start, sha256(os.pread(file.fileno(), stop - start, start))
