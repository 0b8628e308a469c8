"""Packs values of 2 to 6 bits into 32-bit words, in the layout that saves use on every processor.

A value is stored plus 2^(bits - 1). A word's four bytes hold the low four bits of eight columns: the low nibbles those
of the first four, and the high nibbles those of the rest. At 5 or 6 bits, each 32 columns are four such words and
then one or two of their high bits. There, column 4q + j has a field in byte j, and the fields go by q from the low end.
At 2 or 3 bits, each 32 columns are two words of such fields, with the low two bits, and at 3 one more of the high bit.
A row is padded with zeros to a multiple of 8 columns, or of 32.
"""

from dataclasses import dataclass
from typing import NamedTuple

import numpy as np
import torch
from numpy.typing import NDArray
from torch import Tensor

from shardline_kernels.quantized import Quantized

WORD_COLUMNS = 8
EACH_BYTE = 0x01010101
LOW_NIBBLES = np.uint32(0x0F * EACH_BYTE)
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


def row_words(columns: int, bits: int) -> int:
    return -(-columns // WORD_COLUMNS) if bits == 4 else -(-columns // 32) * bits


def to_words(values: NDArray[np.int8], bits: int = 4) -> NDArray[np.uint32]:
    rows, columns = values.shape
    words = np.empty((rows, row_words(columns, bits)), np.uint32)
    padding = words.shape[1] * 32 // bits - columns
    for run in _runs(rows, columns):
        padded = np.pad(values[run], ((0, 0), (0, padding))) if padding else values[run]
        fours = np.ascontiguousarray(padded).view(np.uint32) ^ np.uint32(EACH_BYTE << bits - 1)
        groups = words[run].reshape(-1, 1 if bits == 4 else bits)
        if bits >= 4:
            low = fours & LOW_NIBBLES
            groups[:, :4] = (low[:, 0::2] | low[:, 1::2] << np.uint32(4)).reshape(len(groups), -1)
        groups[:, 4 * (bits >= 4) :] = 0
        for field in _small_fields(bits):
            groups[:, field.word] |= (fours.reshape(-1)[field.quad :: 8] >> field.first_bit & field.mask) << field.shift
    return words


def from_words(words: NDArray[np.uint32], bits: int = 4) -> NDArray[np.int8]:
    """Unpacks the words into int8 values, including each row's padding."""
    values = np.empty((len(words), words.shape[1] * 32 // bits), np.int8)
    for run in _runs(*values.shape):
        fours, groups = values[run].view(np.uint32).reshape(-1), words[run].reshape(-1, 1 if bits == 4 else bits)
        nibbles = groups[:, :4].reshape(-1) if bits >= 4 else np.uint32(0)
        fours[0::2], fours[1::2] = nibbles & LOW_NIBBLES, nibbles >> np.uint32(4) & LOW_NIBBLES
        for field in _small_fields(bits):
            fours[field.quad :: 8] |= (groups[:, field.word] >> field.shift & field.mask) << field.first_bit
        values[run] -= 1 << bits - 1
    return values


class Field(NamedTuple):
    """Places one or two bits of four columns among the words of their 32 columns."""

    quad: int  # which four columns
    first_bit: int  # of their values
    mask: int
    word: int
    shift: int


def _small_fields(bits: int) -> list[Field]:
    """Lists the fields other than nibbles."""
    spans = [(4, bits - 4)] if bits >= 4 else [(0, 2), (2, bits - 2)]
    return [
        Field(quad, first, ((1 << width) - 1) * EACH_BYTE, first + quad * width // 8, quad * width % 8)
        for first, width in spans
        for quad in range(8 if width else 0)
    ]


def _runs(rows: int, columns: int) -> list[slice]:
    step = max(1, RUN_VALUES // max(columns, 1))
    return [slice(start, start + step) for start in range(0, rows if columns else 0, step)]
