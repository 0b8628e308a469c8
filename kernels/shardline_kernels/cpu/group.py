"""Joins the TP ranks on one host through shared memory."""

import mmap
import os
from collections.abc import Sequence

import numpy as np
from torch import Tensor

from shardline_kernels.cpu import _native
from shardline_kernels.ops import PEER_TIMEOUT_SECONDS


class SharedMemory:
    """A group's memory. It has no name in any file system, so nothing outlives the ranks, however they end."""

    def __init__(self, size: int) -> None:
        self._fd = os.memfd_create("shardline-group")
        os.ftruncate(self._fd, _native.Group.bytes(size))
        self.path = f"/proc/{os.getpid()}/fd/{self._fd}"

    def close(self) -> None:
        os.close(self._fd)


class SharedGroup:
    """Runs csrc/group.h's collectives. A wait raises ConnectionError after `timeout` seconds, or on an abort."""

    def __init__(self, path: str, rank: int, size: int, spin: bool, timeout: float = PEER_TIMEOUT_SECONDS) -> None:
        fd = os.open(path, os.O_RDWR)
        try:
            memory = np.frombuffer(mmap.mmap(fd, 0), dtype=np.uint8)
        finally:
            os.close(fd)
        self.rank = rank
        self.native = _native.Group(memory, rank, size, timeout, spin)

    @property
    def rounds(self) -> int:
        return self.native.rounds

    def all_reduce(self, x: Tensor) -> None:
        self.native.all_reduce(x.numpy())

    def gather(self, x: Tensor, widths: Sequence[int]) -> Tensor:
        out = x.new_empty(len(x), sum(widths))
        self.native.gather(x.numpy(), widths, out.numpy())
        return out

    def abort(self) -> None:
        self.native.abort()
