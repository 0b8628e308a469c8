"""Copies one rank's part of some blocks between its caches and host memory, while steps run."""

import contextlib
import threading
from collections.abc import Iterable, Iterator, Sequence
from typing import Any

import numpy as np
import torch
from msgspec import Struct

from shardline_kernels.cuda.device import Device, upload
from shardline_workers.engine.tiers.pages import MAIN, SECOND, Pages
from shardline_workers.kv_cache.layout import Bytes, Piece

STEP_SECONDS = 120.0  # as long as any wait on another rank


class RankLayout(Struct, frozen=True):
    """Describes a rank's part of every block."""

    arithmetic: str  # names what decides how this rank rounds: its back end, with its instruction set or its GPU
    pieces: list[list[Piece]]  # by pool
    stage: int = 0


class RankCopier:
    """Reads and writes blocks on the calling thread, which should not be the one that steps.

    On a GPU the bytes pass through pinned memory on a side stream. A copy names the number of steps that must come
    before it, because another rank may be a little behind the one that asks.
    """

    def __init__(self, pages: Iterable[Pages], arithmetic: str, device: Device | None, stage: int = 0) -> None:
        pools: list[list[Pages]] = [[], []]
        for each in pages:
            pools[each.pool].append(each)
        self._layout = RankLayout(arithmetic, [[each.piece for each in pools[pool]] for pool in (MAIN, SECOND)], stage)
        self._sizes = [sum(piece.size for piece in pieces) for pieces in self._layout.pieces]
        # On the host numpy copies, as it starts no threads. Its indexing is the same as torch's.
        self._views: list[list[Any]] = [[x.data if device else x.data.numpy() for x in pool] for pool in pools]
        self._device = device
        self.steps = 0
        self.fed = 0  # on rank 0, the batches that a pipeline's first stage has been given
        self._stepped = threading.Condition()
        self.lock = threading.Lock()  # is held through each copy

    @property
    def launched(self) -> int:
        """Counts, on rank 0, the steps that any rank has been told of."""
        return max(self.steps, self.fed)

    def count_step(self) -> None:
        """Notes that this rank has run a batch, or on a GPU, has queued it."""
        with self._stepped:
            self.steps += 1
            self._stepped.notify_all()

    def close(self) -> None:
        """Waits for any copy, and lets go of the caches."""
        with self.lock, self._stepped:
            self._views = []
            self._stepped.notify_all()

    def describe(self) -> RankLayout:
        return self._layout

    def read(self, pool: int, blocks: Sequence[int], after: int) -> Bytes:
        """Returns [blocks, this rank's bytes]."""
        with self._copying(after):
            host, ids = self._buffer(pool, len(blocks)), self._ids(blocks)
            gathered = torch.empty_like(host, device=self._device.place) if self._device else host.numpy()
            for view, columns in self._pairs(pool, gathered):
                columns[...] = view[ids]
            if isinstance(gathered, torch.Tensor):
                host.copy_(gathered, non_blocking=True)
        return host.numpy()

    def write(self, pool: int, blocks: Sequence[int], data: Iterable[Bytes], after: int) -> None:
        """Fills blocks that no step uses. Any step that is launched after it returns sees them."""
        with self._copying(after):
            host, ids = self._buffer(pool, len(blocks)), self._ids(blocks)
            for row, own in zip(host.numpy(), data, strict=True):
                row[:] = own
            source = host.to(self._device.place, non_blocking=True) if self._device else host.numpy()
            for view, columns in self._pairs(pool, source):
                view[ids] = columns

    @contextlib.contextmanager
    def _copying(self, after: int) -> Iterator[None]:
        with self._stepped:
            in_time = self._stepped.wait_for(lambda: self.steps >= after or not self._views, STEP_SECONDS)
        with self.lock:
            if not (in_time and self._views):
                raise ConnectionError("its shard has stopped")
            try:
                with self._device.beside() if self._device else contextlib.nullcontext():
                    yield
            except (MemoryError, torch.OutOfMemoryError):
                raise ConnectionError("it has no memory to copy blocks through") from None

    def _buffer(self, pool: int, count: int) -> torch.Tensor:
        size = count * self._sizes[pool]
        flat = self._device.staging(size, torch.uint8) if self._device else torch.from_numpy(np.empty(size, np.uint8))
        return flat.view(count, self._sizes[pool])

    def _ids(self, blocks: Sequence[int]) -> Any:
        ids = np.array(blocks, np.int64)
        return upload(self._device, ids) if self._device else ids

    def _pairs(self, pool: int, rows: Any) -> Iterator[tuple[Any, Any]]:
        """Yields each piece's view of the cache, with its columns of `rows` in the same shape."""
        at = 0
        for view, piece in zip(self._views[pool], self._layout.pieces[pool], strict=True):
            if piece.size:
                yield view, rows[:, at : (at := at + piece.size)].reshape(len(rows), *view.shape[1:])
