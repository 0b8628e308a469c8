"""Reads EXL2, whose groups of inputs each have a bit width of their own. A matrix is held at its widest, or at 4 bits.

q_groups     int16 [2 * groups]: each group's bits, and its first row of q_weight
q_weight     int32 [rows, outputs padded to 32]: in a group, each column is one little-endian stream of codes
q_scale      int32 [groups, outputs / 8]: nibbles, the lowest first. A scale is (nibble + 1)^2 * q_scale_max / 256
q_scale_max  [groups]
q_invperm    [inputs]: each input's place among the stored ones

A weight is (code - 2^(bits - 1)) * scale. Each rank reads the whole of a matrix.
"""

from functools import cache
from typing import NamedTuple

import numpy as np
import torch
from numpy.typing import NDArray

from shardline_core.errors import SetupError
from shardline_kernels.quantized import Quantized
from shardline_workers.checkpoints.formats.checkpoint import FLOAT_TYPES, LazyTensor, QuantizedReader, fill_form
from shardline_workers.checkpoints.packed.module import ModuleTensors

SUFFIXES = ("q_weight", "q_groups", "q_scale", "q_scale_max", "q_invperm", "q_perm")  # q_perm says nothing more
BITS = (2, 3, 4, 5, 6, 8)


class Group(NamedTuple):
    """Locates one group of inputs."""

    bits: int
    words: slice  # its rows of q_weight
    inputs: slice  # among the stored ones


def exl2_matrix(module: ModuleTensors, outputs: int) -> LazyTensor:
    """`outputs` is how many the config calls for, so that the padding can be dropped."""
    tensors, inputs = module.tensors, module.inputs
    (height, padded), count = (0, 0, *module.shape("q_weight"))[-2:], (*module.shape("q_scale_max"), 0)[0]
    outputs = outputs if padded == outputs + -outputs % 32 else padded
    module.expect("q_weight", ("int32",), (height, padded))
    module.expect("q_scale_max", FLOAT_TYPES, (count,))
    module.expect("q_groups", ("int16",), (2 * count,))
    module.expect("q_scale", ("int32",), (count, -(-padded // 8)))
    if module.has("q_invperm"):
        module.expect("q_invperm", ("int32", "int16"), (inputs,))

    @cache
    def groups() -> list[Group]:
        listed, found, start = module.whole("q_groups").numpy().view(np.uint16).tolist(), [], 0
        for bits, first, end in zip(listed[0::2], listed[1::2], [*listed[3::2], height], strict=True):
            if bits not in BITS or not first < end <= height or start >= inputs:
                break
            stop = min(start + (end - first) * 32 // bits, inputs)
            found.append(Group(bits, slice(first, end), slice(start, start := stop)))
        if len(found) < count or start < inputs:
            raise SetupError(f"{tensors.what}.q_groups does not cut {inputs} inputs into groups of 2 to 6 or 8 bits.")
        return found

    @cache
    def places() -> NDArray[np.int32]:
        if not module.has("q_invperm"):
            return np.arange(inputs, dtype=np.int32)
        stored = module.whole("q_invperm").numpy()
        found = (stored.view(np.uint16) if stored.itemsize == 2 else stored).astype(np.int32)
        if not np.array_equal(np.sort(found), np.arange(inputs)):
            raise SetupError(f"{tensors.what}.q_invperm is not an order of its {inputs} inputs. Copy it again.")
        return found

    @cache
    def form() -> Quantized:
        index = np.repeat(np.arange(count, dtype=np.int32), [each.inputs.stop - each.inputs.start for each in groups()])
        values, bits = torch.empty(0, inputs, dtype=torch.int8), max(4, *(each.bits for each in groups()))
        return Quantized(values, torch.empty(0, count), bits, 32, index=torch.from_numpy(index[places()]))

    def read(rows: range, columns: range) -> Quantized:
        words = tensors.read("q_weight", range(height), rows).numpy().view(np.uint32)
        stored = np.empty((inputs, len(rows)), np.int8)
        for group in groups():
            stored[group.inputs] = _values(words[group.words], group.bits, len(stored[group.inputs]))
        values = torch.from_numpy(np.ascontiguousarray(stored[places()[columns.start : columns.stop]].T))
        steps = module.fields(module.whole("q_scale"))[:, rows.start : rows.stop].T + np.float32(1)
        scales = torch.from_numpy(np.ascontiguousarray(steps**2)) * module.whole("q_scale_max").float() / 256
        return fill_form(form(), columns, values, lambda *_: scales)

    def cost(rows: range, _: range) -> int:
        return tensors.cost("q_weight", range(height), rows)

    return QuantizedReader(form, read, cost).as_tensor((outputs, inputs), outputs)


def _values(words: NDArray[np.uint32], bits: int, count: int) -> NDArray[np.int32]:
    """Unpacks the first `count` values of each column's stream. A code may lie in two words."""
    word, shift = np.divmod(np.arange(count, dtype=np.uint32) * bits, 32)
    after = words[np.minimum(word + 1, len(words) - 1)] << np.uint32(1) << (31 - shift)[:, None]
    codes: NDArray[np.int32] = ((words[word] >> shift[:, None] | after) & (1 << bits) - 1).view(np.int32)
    return codes - (1 << bits - 1)
