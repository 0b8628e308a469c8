"""Hands out the fixed buffers that a native program runs over."""

import weakref
from collections import defaultdict

import numpy as np
import torch
from numpy.typing import NDArray
from torch import Tensor

from shardline_kernels.cpu import _native
from shardline_kernels.cpu.layout import Arena
from shardline_kernels.ops import Limits


class BufferRecorder:
    """Holds what every part of the recorder shares: the program, and its buffers.

    A buffer is reused once its tensor is dropped, so layers share them.
    """

    def __init__(self, program: _native.Program, limits: Limits) -> None:
        self._program = program
        self._limits = limits
        self._arena = Arena()
        self._spare: defaultdict[tuple[int, bool], list[NDArray[np.float32]]] = defaultdict(list)
        self._selected: set[int] = set()  # the id of each live tensor that has a row for each logit row
        self._buffers: dict[int, NDArray[np.float32]] = {}  # by the id of the tensor that last had each
        self._held: list[object] = []  # whatever the program points into

    def is_selected(self, x: Tensor) -> bool:
        return id(x) in self._selected

    def _rows(self, x: Tensor) -> _native.Rows:
        return _native.Rows(x.numpy(), self.is_selected(x))

    def _alias(self, x: Tensor) -> Tensor:
        """Returns x's memory without keeping x alive, which would stop its buffer from being reused."""
        return torch.from_numpy(self._buffers[id(x)])

    def _like(self, x: Tensor, width: int) -> Tensor:
        return self._new(width, self.is_selected(x))

    def _new(self, width: int, selected: bool) -> Tensor:
        spare = self._spare[width, selected]
        rows = self._limits.logit_rows if selected else self._limits.tokens
        buffer = spare.pop() if spare else self._arena.take((rows, width), torch.float32).numpy()
        out = torch.from_numpy(buffer)
        self._buffers[id(out)] = buffer
        weakref.finalize(out, spare.append, buffer)
        if selected:
            self._selected.add(id(out))
            weakref.finalize(out, self._selected.discard, id(out))
        return out
