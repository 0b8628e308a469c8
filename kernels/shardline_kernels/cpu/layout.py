"""Puts matrices and KV caches in the layouts that csrc/isa/products.h and attention.h describe."""

import contextlib
import math
import mmap
from dataclasses import dataclass
from typing import Any

import numpy as np
import torch
from numpy.typing import NDArray
from torch import Tensor
from torch.nn.functional import pad

from shardline_kernels.cpu import _native
from shardline_kernels.cpu._native import GROUP, PANEL, STRIP, Format
from shardline_kernels.nibbles import Nibbles, from_words, to_words
from shardline_kernels.ops import BLOCK_TOKENS, Weight
from shardline_kernels.quantized import Quantized

FLOAT_FORMATS = {torch.float32: Format.f32, torch.float16: Format.f16, torch.bfloat16: Format.bf16}
UNSIGNED = {1: torch.uint8, 2: torch.uint16, 4: torch.uint32}


class Arena:
    """Hands out zeroed memory on huge pages, which a stream of weights crosses with fewer TLB misses.

    A page costs nothing until it is written. A mapping is freed with the last tensor cut from it.
    """

    MAPPING_BYTES = 256 << 20

    def __init__(self) -> None:
        self._free = torch.empty(0, dtype=torch.uint8)

    def take(self, shape: tuple[int, ...], dtype: torch.dtype) -> Tensor:
        size = math.prod(shape) * dtype.itemsize
        if size >= len(self._free):
            mapping = mmap.mmap(-1, max(size + 64, self.MAPPING_BYTES), mmap.MAP_PRIVATE | mmap.MAP_ANONYMOUS)
            with contextlib.suppress(OSError):  # the kernel may be built without them
                mapping.madvise(mmap.MADV_HUGEPAGE)
            self._free = torch.frombuffer(mapping, dtype=torch.uint8)
        taken, self._free = self._free[:size], self._free[size + -size % 64 :]
        return taken.view(dtype).view(shape)

    def copy(self, tensor: Tensor) -> Tensor:
        return self.take(tuple(tensor.shape), tensor.dtype).copy_(tensor)


@dataclass(frozen=True)
class Form:
    """How a matrix's weights are held: as floats of `dtype`, or as integers of `bits` with a scale for each group."""

    dtype: torch.dtype
    bits: int | None = None
    group: int = GROUP
    offset: int = 0

    @property
    def lead(self) -> int:
        """The columns of padding before the first."""
        return self.offset % GROUP


@dataclass(frozen=True)
class PackedMatrix:
    native: _native.Matrix  # points into the tensors below
    outputs: int
    inputs: int
    form: Form
    data: Tensor  # [panels, lanes, PANEL]
    scales: Tensor | None  # [panels, groups, PANEL]
    bias: Tensor | None

    @property
    def nbytes(self) -> int:
        return sum(tensor.nbytes for tensor in (self.data, self.scales, self.bias) if tensor is not None)

    def put(self, first: int, rows: Weight | Nibbles) -> None:
        """Writes the rows from `first` on. Threads may put different rows at once."""
        padding = (self.form.lead, -(self.form.lead + self.inputs) % GROUP)
        if isinstance(rows, Nibbles) and not any(padding):
            lanes: NDArray[Any] = rows.words
        else:
            rows = rows.widen() if isinstance(rows, Nibbles) else rows
            values = _bits(rows.values if isinstance(rows, Quantized) else rows)
            values = np.pad(values, ((0, 0), padding)) if any(padding) else values
            lanes = to_words(values.view(np.int8)) if self.form.bits == 4 else values
        _interleave(lanes, self.data, first)
        if self.scales is not None and not isinstance(rows, Tensor):
            _interleave(_bits(rows.scales), self.scales, first)


@dataclass(frozen=True)
class PagedCache:
    native: _native.Cache
    data: Tensor
    kv_width: int  # of a token's keys, over all heads


def blank(outputs: int, inputs: int, form: Form, bias: Tensor | None, arena: Arena) -> PackedMatrix:
    """A matrix whose rows are yet to be put, so that a loader need never hold it in another layout as well."""
    if form.bits and form.dtype != torch.int8:
        raise ValueError(f"the CPU's quantized weights are integers, not {form.dtype}")
    format_ = {8: Format.int8, 4: Format.int4}[form.bits] if form.bits else FLOAT_FORMATS[form.dtype]
    panels, groups = (outputs + -outputs % STRIP) // PANEL, -(-(form.lead + inputs) // GROUP)
    row_bytes = GROUP * (form.bits or 8 * form.dtype.itemsize) // 8  # in one group
    lane = torch.uint16 if format_ is Format.f16 else torch.uint32

    scale_groups = -(-(form.offset + inputs) // form.group)
    scales = arena.take((panels, scale_groups, PANEL), torch.float16) if form.bits else None
    data = arena.take((panels, groups * row_bytes // lane.itemsize, PANEL), lane)
    bias = None if bias is None else arena.copy(pad(bias.float(), (0, -outputs % STRIP)))
    native = _native.Matrix(
        format_,
        _bits(data).reshape(-1).view(np.uint8).reshape(panels, groups, row_bytes * PANEL),
        None if scales is None else _bits(scales),
        None if bias is None else bias.numpy(),
        outputs,
        inputs,
        form.group,
        form.offset,
    )
    return PackedMatrix(native, outputs, inputs, form, data, scales, bias)


def pack(weight: Weight, bias: Tensor | None, arena: Arena) -> PackedMatrix:
    values = weight if isinstance(weight, Tensor) else weight.values
    form = Form(values.dtype, *(() if isinstance(weight, Tensor) else (weight.bits, weight.group, weight.offset)))
    matrix = blank(values.shape[0], values.shape[1], form, bias, arena)
    if values.numel():
        matrix.put(0, weight)
    return matrix


def unpack(matrix: PackedMatrix) -> tuple[Weight, Tensor | None]:
    """A copy of exactly what was packed."""
    form, lanes = matrix.form, _rows(matrix.data, matrix.outputs)
    padded = torch.from_numpy(from_words(lanes) if form.bits == 4 else lanes)
    padded = padded.view(form.dtype) if padded.numel() else torch.empty(matrix.outputs, form.lead + matrix.inputs)
    values = padded[:, form.lead : form.lead + matrix.inputs].to(form.dtype)
    bias = None if matrix.bias is None else matrix.bias[: matrix.outputs].clone()
    if matrix.scales is None or form.bits is None:
        return values, bias
    scales = torch.from_numpy(_rows(matrix.scales, matrix.outputs).view(np.float16))
    return Quantized(values, scales, form.bits, form.group, form.offset), bias


def _bits(tensor: Tensor) -> NDArray[Any]:
    """The same memory, for NumPy, whose copies start no threads of their own beside a step's."""
    return tensor.detach().view(UNSIGNED[tensor.itemsize]).numpy()


def _interleave(rows: NDArray[Any], panels: Tensor, first: int) -> None:
    """Writes the rows' bytes into [panels, lanes, PANEL]."""
    dense = rows if rows.strides[1] == rows.itemsize else rows.copy()
    _native.interleave(dense.view(np.uint8), _bits(panels), first)


def _rows(panels: Tensor, outputs: int) -> NDArray[Any]:
    """[panels, n, PANEL] to a new [outputs, n]."""
    return _bits(panels).transpose(0, 2, 1).copy().reshape(len(panels) * PANEL, panels.shape[1])[:outputs]


def new_cache(blocks: int, kv_heads: int, head_dim: int, dtype: torch.dtype, arena: Arena) -> PagedCache:
    if dtype not in (torch.float32, torch.float16):
        raise ValueError(f"the CPU's KV cache is float32 or float16, not {dtype}")
    data = arena.take((kv_heads, blocks, 2, BLOCK_TOKENS, head_dim + -head_dim % PANEL), dtype)
    return PagedCache(_native.Cache(data.numpy(), head_dim), data, kv_heads * head_dim)
