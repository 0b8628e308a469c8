"""Keeps a CPU rank's packed matrices in the start cache, from which all the replicas of a node map the same pages.

A loader asks its arena for the same tensors in the same order each time. So an entry is those tensors' bytes, each
padded to ALIGNMENT, then an `Index` in msgpack, the index's checksum and its length.
"""

import contextlib
import logging
import math
import mmap
import os
import warnings
from collections.abc import Iterator
from pathlib import Path

import msgspec
import torch
from cryptography.hazmat.primitives.ciphers.aead import AESGCM
from msgspec import Struct
from torch import Tensor

from shardline_core.cache import Entry, StartCache
from shardline_core.errors import SetupError
from shardline_core.storage.pool import Pool
from shardline_core.storage.stores import open_store
from shardline_kernels.cpu.layout import Arena
from shardline_workers.checkpoints.host_memory import note_mapping
from shardline_workers.checkpoints.sources.pinned import Dummy, Files, Folder, HubModel, Save, Sent, Source, Tensorized
from shardline_workers.checkpoints.weights import Weights
from shardline_workers.models.layers import Layers

log = logging.getLogger("shardline")

ALIGNMENT = 64
BLOCK_BYTES = 16 << 20  # are written and checked at a time. Writes of whole huge pages let the kernel cache them so
CHECKSUM_BYTES, LENGTH_BYTES = 16, 8
NUMA_NODES = Path("/sys/devices/system/node")


class Index(Struct, frozen=True):
    """Describes an entry's tensors."""

    name: str  # the entry's
    sizes: list[int]
    checksums: list[bytes]  # of each block
    differing: set[str]  # the tied heads that differ from their tables


class StaleEntry(Exception):
    """Reports that an entry holds other tensors than the loader asks for."""


class RecordingArena(Arena):
    """Lists the tensors that it hands out, so that they can be kept once they are filled."""

    def __init__(self) -> None:
        super().__init__()
        self._taken: list[Tensor] = []

    def take(self, shape: tuple[int, ...], dtype: torch.dtype) -> Tensor:
        self._taken.append(flat := super().take((math.prod(shape) * dtype.itemsize,), torch.uint8))
        return flat.view(dtype).view(shape)

    def copy(self, tensor: Tensor) -> Tensor:
        """Copies a bias, which is not kept."""
        return tensor.clone()

    def keep(self, entry: Entry, differing: set[str], pool: Pool) -> None:
        sizes = [each.nbytes for each in self._taken]

        def parts() -> Iterator[bytes | memoryview]:
            checksums = []
            for block in self._blocks():
                checksums.append(pool.run(lambda: _checksum(block)))  # noqa: B023 (it has run before the next)
                yield block
            index = msgspec.msgpack.encode(Index(entry.path.name, sizes, checksums, differing))
            yield index + _checksum(index) + len(index).to_bytes(LENGTH_BYTES, "little")

        entry.write(sum(map(_padded, sizes)), parts())

    def _blocks(self) -> Iterator[memoryview]:
        """Yields the padded tensors in blocks. Each is valid until the next."""
        block, filled = memoryview(bytearray(BLOCK_BYTES)), 0
        for tensor in self._taken:
            for rest in tensor.numpy().data, memoryview(bytes(-tensor.nbytes % ALIGNMENT)):
                while count := min(len(rest), BLOCK_BYTES - filled):
                    block[filled : filled + count], rest, filled = rest[:count], rest[count:], filled + count
                    if filled == BLOCK_BYTES:
                        yield block
                        filled = 0
        if filled:
            yield block[:filled]


class MappedArena(Arena):
    """Hands out an entry's tensors, which are filled already and cannot be written."""

    def __init__(self, mapping: mmap.mmap, index: Index) -> None:
        super().__init__()
        self.differing, self._sizes, self._offset = index.differing, iter(index.sizes), 0
        with warnings.catch_warnings(action="ignore"):  # torch has no read-only tensors
            self._bytes = torch.frombuffer(mapping, dtype=torch.uint8)

    def take(self, shape: tuple[int, ...], dtype: torch.dtype) -> Tensor:
        if (size := math.prod(shape) * dtype.itemsize) != next(self._sizes, None):
            raise StaleEntry
        start, self._offset = self._offset, self._offset + _padded(size)
        return self._bytes[start : start + size].view(dtype).view(shape)

    def copy(self, tensor: Tensor) -> Tensor:
        return tensor.clone()


def find_entry(cache: StartCache, weights: Weights, layers: Layers, backend: str) -> Entry | None:
    """Names the entry for a rank's layers, unless such weights are never kept. The source must have been opened."""
    source = weights.source
    if weights.estimated_bytes > cache.limit:  # or the ranks would evict each other's
        return None
    try:
        if not (files := _file_states(source)):
            return None
        packing = source.packing if isinstance(source, Folder | HubModel) else None
        version = msgspec.structs.replace(weights, kv_dtype="auto").version  # any KV cache goes with these matrices
        model = version, msgspec.msgpack.encode(weights.architecture), packing, files
        matrices = [linear.name for linear in layers.linears]
        return cache.entry("weights", model, layers.shard.rank, matrices, backend, _numa_nodes())
    except (OSError, SetupError, ValueError):
        return None


def map_entry(entry: Entry, tp: int, pool: Pool) -> MappedArena | None:
    """Maps an entry and checks all of its bytes. One that is damaged is removed."""
    try:
        with entry.open() as file:
            mapping = mmap.mmap(file.fileno(), 0, access=mmap.ACCESS_READ)
        with contextlib.suppress(OSError):  # the kernel may be built without them
            mapping.madvise(mmap.MADV_HUGEPAGE)
        index = _checked_index(memoryview(mapping), entry.path.name, pool)
    except OSError:
        return None
    except ValueError:
        log.warning("%s is damaged, so the weights are packed again", entry.path)
        entry.discard()
        return None
    note_mapping(mapping, tp)
    return MappedArena(mapping, index)


def _checked_index(data: memoryview, name: str, pool: Pool) -> Index:
    end = len(data) - CHECKSUM_BYTES - LENGTH_BYTES
    start = end - int.from_bytes(data[-LENGTH_BYTES:], "little")
    if start < 0 or _checksum(data[start:end]) != data[end:-LENGTH_BYTES]:
        raise ValueError
    index = msgspec.msgpack.decode(data[start:end], type=Index)
    blocks = (data[first : min(first + BLOCK_BYTES, start)] for first in range(0, start, BLOCK_BYTES))
    if index.name != name or list(pool.map(_checksum, blocks)) != index.checksums:
        raise ValueError
    return index


def _file_states(source: Source) -> list[tuple[int, ...]]:
    """Describes a source's files so that any write to one shows. It lists none that are encrypted, remote or sent."""
    if isinstance(source, Dummy | Sent) or (isinstance(source, Save | Tensorized) and source.key):
        return []
    if isinstance(source, HubModel):
        paths = source.fetch(lambda *_: None)
    elif not source.location.is_local:
        return []
    elif isinstance(source, Save):
        with open_store(source.location) as store:
            paths = [Path(source.location.base, name) for name in source.read_manifest(store).files]
    else:
        paths = [Path(source.location.base, stamp.name) for stamp in source.stamps.files]
    states = [path.stat() for path in paths]
    if isinstance(source, Files) and any(state.st_ctime_ns > source.stamps.taken_ns for state in states):
        return []  # the rank may be reading a held copy of what was there before
    return [(state.st_ino, state.st_size, state.st_mtime_ns, state.st_ctime_ns) for state in states]


def _numa_nodes() -> list[str]:
    """Lists the nodes that this rank runs on. A file's pages lie on one, so ranks on different nodes do not share."""
    cores = {f"cpu{core}" for core in os.sched_getaffinity(0)}
    return sorted({each.parent.name for each in NUMA_NODES.glob("node[0-9]*/cpu[0-9]*") if each.name in cores})


def _checksum(data: bytes | memoryview) -> bytes:
    """Computes GMAC with a fixed key, as a 128-bit checksum that keeps up with the memory. It finds only accidents."""
    return AESGCM(bytes(16)).encrypt(bytes(12), b"", data)


def _padded(size: int) -> int:
    return size + -size % ALIGNMENT
