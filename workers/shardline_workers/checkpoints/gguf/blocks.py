"""Turns GGUF's blocks into `Quantized`, with no change to any weight. Each type's block is laid out like this:

Q8_0    a float16 scale, and 32 signed bytes
Q4_0    a scale, and 16 bytes: their low nibbles are the first 16 values, plus 8, and their high nibbles the rest
Q4_1    the same with a float16 minimum after the scale. Q5_0 and Q5_1 have 32 fifth bits before the nibbles
Q4_K    two float16 units, 12 bytes of eight 6-bit scales and minimums, and four runs of 32 bytes of nibbles
Q5_K    the same with 32 bytes before the nibbles, whose bit g is the fifth bit of a value in group g
Q6_K    two runs of 64 bytes of nibbles, two of 32 bytes of 2-bit fields, 16 int8 scales, and their unit
Q2_K    16 bytes that each hold a scale and, in the high nibble, a minimum; two runs of 32 bytes of 2-bit fields; units
Q3_K    32 bytes of third bits as in Q5_K, fields as in Q2_K, 12 bytes of 6-bit scales plus 32, and their unit
IQ4_NL  as Q4_0, but a nibble is a code for one of IQ4_LEVELS
IQ4_XS  a unit, the high two bits of eight scales plus 32, their low nibbles, and eight runs of 16 bytes of such codes
MXFP4   a byte of exponent, and 16 bytes of nibbles as in Q4_0, which are FP4 numbers
"""

from collections.abc import Callable
from functools import partial
from typing import Any, NamedTuple

import numpy as np
import torch
from numpy.typing import NDArray
from torch import Tensor

from shardline_kernels.quantized import BLOCK, FP4_LEVELS, IQ4_LEVELS, Quantized, mx_scales
from shardline_workers.checkpoints.gguf.header import GgmlType

Bytes = NDArray[np.uint8]
Fields = dict[str, NDArray[Any]]  # the fields of `Quantized`, each with a row for each block


class Layout(NamedTuple):
    """Gives a type's form, and the function that splits its blocks, which come as [blocks, bytes of a block]."""

    bits: int
    group: int
    split: Callable[[Bytes], Fields]
    levels: tuple[int, ...] = ()


def decode(kind: GgmlType, rows: Bytes) -> Quantized:
    """Unpacks quantized rows, which come as [rows, bytes of a row]."""
    bits, group, split, levels = LAYOUTS[kind.name]
    blocks = rows.shape[1] // kind.bytes
    fields: dict[str, Any] = {
        name: torch.from_numpy(np.ascontiguousarray(field).reshape(len(rows), blocks * field.shape[1]))
        for name, field in split(rows.reshape(-1, kind.bytes)).items()
    }
    return Quantized(bits=bits, group=group, levels=levels, **fields)


def reorder_columns(weight: Quantized, order: NDArray[np.intp]) -> Quantized:
    """Puts equal runs of columns in a new order. A run must be whole groups.

    A run that is not whole blocks cannot keep its block's units. They are then multiplied into its scales and minimums,
    and those are rounded to float16: the one case in which a weight changes, by under 0.1% of the largest near it.
    """

    def reordered(_: str, plane: Tensor) -> Tensor:
        return torch.unflatten(plane, 1, (len(order), plane.shape[1] // len(order)))[:, order].flatten(1)

    def product(steps: Tensor | None, units: Tensor | None) -> Any:
        if steps is None or units is None:
            return None
        return (steps * units.float().repeat_interleave(BLOCK // weight.group, 1)).half()

    if weight.scale_units is not None and weight.shape[1] // len(order) % BLOCK:
        values, bits = weight.values, max(weight.bits, 4)  # the kernels take fewer bits only with units
        if weight.minimums is not None:
            values = values - ((1 << bits - 1) - (1 << weight.bits - 1))
        scales, minimums = product(weight.scales, weight.scale_units), product(weight.minimums, weight.minimum_units)
        weight = Quantized(values, scales, bits, weight.group, minimums=minimums, levels=weight.levels)
    return weight.with_values(reordered("values", weight.values), reordered)


def _half(blocks: Bytes, at: int) -> NDArray[np.float16]:
    return blocks[:, at : at + 2].copy().view(np.float16)


def _spread(data: Bytes, run: int, bits: int, shift: int = 0) -> Bytes:
    """Unpacks fields of `bits`. Each run of bytes gives all of its lowest fields, then the next, shifted left."""
    count, runs = len(data), data.shape[1] // run
    words = np.ascontiguousarray(data).view(np.uint64).reshape(count, runs, run // 8)
    out = np.empty((count, runs, 8 // bits, run // 8), np.uint64)
    mask = np.uint64(0x0101010101010101 * ((1 << bits) - 1) << shift)
    for field in range(8 // bits):
        by = field * bits - shift
        np.bitwise_and(words >> np.uint64(by) if by >= 0 else words << np.uint64(-by), mask, out=out[:, :, field])
    return out.view(np.uint8).reshape(count, data.shape[1] * 8 // bits)


def _signed(values: NDArray[Any], bits: int) -> NDArray[np.int8]:
    """Centres unsigned bytes on zero, in place."""
    values -= np.uint8(1 << bits - 1)
    return values.view(np.int8)


def _q8(blocks: Bytes) -> Fields:
    return {"values": blocks[:, 2:].view(np.int8), "scales": _half(blocks, 0)}


def _small(bits: int, minimum: bool, blocks: Bytes) -> Fields:
    """Splits blocks of Q4_0, Q4_1, Q5_0, Q5_1 or IQ4_NL."""
    values = _spread(blocks[:, -16:], 16, 4)
    if bits == 5:
        values |= np.unpackbits(blocks[:, -20:-16], axis=1, bitorder="little") * np.uint8(16)
    fields: Fields = {"values": _signed(values, bits), "scales": _half(blocks, 0)}
    return fields | {"minimums": _half(blocks, 2)} if minimum else fields


def _k_quant(bits: int, blocks: Bytes) -> Fields:
    """Splits blocks of Q4_K or Q5_K.

    Of the 12 bytes of scales, the first four hold scales 0-3 in their low six bits, and the next four hold minimums
    0-3. Their top two bits are the high bits of scales and minimums 4-7, whose low bits are in the last four bytes.
    """
    values = _spread(blocks[:, -128:], 32, 4)
    if bits == 5:
        values |= _spread(blocks[:, 16:48], 32, 1, shift=4)
    scales, minimums, rest = blocks[:, 4:16].copy().view(np.uint32).T

    def eight(first: NDArray[np.uint32], low: NDArray[np.uint32]) -> NDArray[np.int8]:
        return np.stack([first & 0x3F3F3F3F, low & 0x0F0F0F0F | first >> 2 & 0x30303030], 1).view(np.int8)

    return {
        "values": _signed(values, bits),
        "scales": eight(scales, rest),
        "minimums": eight(minimums, rest >> 4),
        "scale_units": _half(blocks, 0),
        "minimum_units": -_half(blocks, 2),  # GGUF subtracts them
    }


def _q6(blocks: Bytes) -> Fields:
    values = _spread(blocks[:, :128], 64, 4)
    values |= _spread(blocks[:, 128:192], 32, 2, shift=4)
    return {"values": _signed(values, 6), "scales": blocks[:, 192:208].view(np.int8), "scale_units": _half(blocks, 208)}


def _q2(blocks: Bytes) -> Fields:
    return {
        "values": _signed(_spread(blocks[:, 16:80], 32, 2), 2),
        "scales": (blocks[:, :16] & 15).view(np.int8),
        "minimums": (blocks[:, :16] >> 4).view(np.int8),
        "scale_units": _half(blocks, 80),
        "minimum_units": -_half(blocks, 82),
    }


def _q3(blocks: Bytes) -> Fields:
    """Splits blocks of Q3_K. The scales' low nibbles are one run of 8 bytes, and their high bits one of 4."""
    values = _spread(blocks[:, 32:96], 32, 2) | _spread(blocks[:, :32], 32, 1, shift=2)
    high = np.concatenate([blocks[:, 104:108] >> at & 3 for at in range(0, 8, 2)], 1)
    scales = _spread(blocks[:, 96:104], 8, 4) | high << 4
    return {"values": _signed(values, 3), "scales": _signed(scales, 6), "scale_units": _half(blocks, 108)}


def _iq4_xs(blocks: Bytes) -> Fields:
    group = np.arange(8, dtype=np.uint8)
    low, high = blocks[:, 4 + group // 2] >> group % 2 * 4 & 15, blocks[:, 2 + group // 4] >> group % 4 * 2 & 3
    values = _signed(_spread(blocks[:, 8:], 16, 4), 4)
    return {"values": values, "scales": _signed(low | high << 4, 6), "scale_units": _half(blocks, 0)}


def _mxfp4(blocks: Bytes) -> Fields:
    scales = mx_scales(torch.from_numpy(blocks[:, :1].copy())).numpy()
    return {"values": _signed(_spread(blocks[:, 1:], 16, 4), 4), "scales": scales}


LAYOUTS = {
    "Q8_0": Layout(8, 32, _q8),
    "Q4_0": Layout(4, 32, partial(_small, 4, False)),
    "Q4_1": Layout(4, 32, partial(_small, 4, True)),
    "Q5_0": Layout(5, 32, partial(_small, 5, False)),
    "Q5_1": Layout(5, 32, partial(_small, 5, True)),
    "Q4_K": Layout(4, 32, partial(_k_quant, 4)),
    "Q5_K": Layout(5, 32, partial(_k_quant, 5)),
    "Q6_K": Layout(6, 16, _q6),
    "Q2_K": Layout(2, 16, _q2),
    "Q3_K": Layout(3, 16, _q3),
    "IQ4_NL": Layout(4, 32, partial(_small, 4, False), IQ4_LEVELS),
    "IQ4_XS": Layout(4, 32, _iq4_xs, IQ4_LEVELS),
    "MXFP4": Layout(4, 32, _mxfp4, FP4_LEVELS),
}
