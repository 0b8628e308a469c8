"""int4 values packed two to a byte, as saves store them on every processor.

Four bytes hold eight columns, each as its value plus 8: the low nibbles hold the first four, and the high nibbles the
rest. A row is padded with zeros to a multiple of eight columns.
"""

from dataclasses import dataclass

import numpy as np
import torch
from numpy.typing import NDArray
from torch import Tensor

from shardline_kernels.quantized import Quantized

WORD_COLUMNS = 8
LOW_NIBBLES = np.uint32(0x0F0F0F0F)
ZEROS = np.uint32(0x88888888)  # a word of zeros, which is also what turns two's complement into value + 8
RUN_VALUES = 1 << 19  # converted at a time, so that the steps stay in the cache


@dataclass(frozen=True)
class Nibbles:
    """A 4-bit `Quantized` that is still packed, so that a back end with the same order need not unpack it."""

    words: NDArray[np.uint32]  # [outputs, ceil(inputs / 8)]
    inputs: int
    scales: Tensor
    group: int
    offset: int

    def widen(self) -> Quantized:
        values = torch.from_numpy(from_words(self.words)[:, : self.inputs])
        return Quantized(values, self.scales, 4, self.group, self.offset)


def to_words(values: NDArray[np.int8]) -> NDArray[np.uint32]:
    rows, columns = values.shape
    words = np.empty((rows, -(-columns // WORD_COLUMNS)), np.uint32)
    for run in _runs(rows, columns):
        padded = np.pad(values[run], ((0, 0), (0, -columns % WORD_COLUMNS))) if columns % WORD_COLUMNS else values[run]
        fours = np.ascontiguousarray(padded).view(np.uint32) & LOW_NIBBLES
        words[run] = (fours[:, 0::2] | fours[:, 1::2] << np.uint32(4)) ^ ZEROS
    return words


def from_words(words: NDArray[np.uint32]) -> NDArray[np.int8]:
    """With the padding."""
    rows, count = words.shape
    values = np.empty((rows, count * WORD_COLUMNS), np.int8)
    for run in _runs(*values.shape):
        fours = values[run].view(np.uint32)
        fours[:, 0::2], fours[:, 1::2] = words[run] & LOW_NIBBLES, words[run] >> np.uint32(4) & LOW_NIBBLES
        values[run] -= 8
    return values


def _runs(rows: int, columns: int) -> list[slice]:
    step = max(1, RUN_VALUES // max(columns, 1))
    return [slice(start, start + step) for start in range(0, rows if columns else 0, step)]
