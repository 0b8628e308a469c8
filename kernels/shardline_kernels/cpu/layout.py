"""Puts matrices and KV caches in the layouts that csrc/isa/products.h and attention.h describe."""

import contextlib
import math
import mmap
from dataclasses import dataclass

import torch
from torch import Tensor
from torch.nn.functional import pad

from shardline_kernels.cpu import _native
from shardline_kernels.cpu._native import GROUP, PANEL, STRIP, Format
from shardline_kernels.ops import BLOCK_TOKENS, Weight
from shardline_kernels.quantized import Quantized

FLOAT_FORMATS = {torch.float32: Format.f32, torch.float16: Format.f16, torch.bfloat16: Format.bf16}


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
class PackedMatrix:
    native: _native.Matrix
    outputs: int
    inputs: int
    held: tuple[Tensor, ...]  # what `native` points into

    @property
    def nbytes(self) -> int:
        return sum(tensor.nbytes for tensor in self.held)


@dataclass(frozen=True)
class PagedCache:
    native: _native.Cache
    data: Tensor
    kv_width: int  # of a token's keys, over all heads


def pack(weight: Weight, bias: Tensor | None, arena: Arena) -> PackedMatrix:
    values, group, offset = (
        (weight, GROUP, 0) if isinstance(weight, Tensor) else (weight.values, weight.group, weight.offset)
    )
    outputs, inputs = values.shape
    lead, extra_rows = offset % GROUP, -outputs % STRIP
    padding = (lead, -(lead + inputs) % GROUP, 0, extra_rows)
    values = pad(values, padding) if any(padding) else values.contiguous()
    panels, groups = len(values) // PANEL, values.shape[1] // GROUP

    scales = None
    if isinstance(weight, Quantized):
        format_ = Format.int8 if weight.bits == 8 else Format.int4
        scales = _interleave(pad(weight.scales, (0, 0, 0, extra_rows)), arena)
    else:
        format_ = FLOAT_FORMATS[weight.dtype]
    lanes = values if format_ is Format.f16 or not values.numel() else values.view(torch.int32)
    if format_ is Format.int4 and values.numel():
        nibbles = (lanes & 0x0F0F0F0F) ^ 0x08080808  # two's complement to value + 8
        lanes = nibbles[:, 0::2] | nibbles[:, 1::2] << 4
    data = _interleave(lanes, arena)
    bias = None if bias is None else arena.copy(pad(bias.float(), (0, extra_rows)))

    native = _native.Matrix(
        format_,
        data.view(torch.uint8).numpy().reshape(panels, groups, data.nbytes // max(panels * groups, 1)),
        None if scales is None else scales.view(torch.uint16).numpy(),
        None if bias is None else bias.numpy(),
        outputs,
        inputs,
        group,
        offset,
    )
    return PackedMatrix(native, outputs, inputs, tuple(part for part in (data, scales, bias) if part is not None))


def _interleave(rows: Tensor, arena: Arena) -> Tensor:
    """[outputs, n] to [panels, n, PANEL]."""
    return arena.copy(rows.reshape(len(rows) // PANEL, PANEL, rows.shape[1]).transpose(1, 2))


def new_cache(blocks: int, kv_heads: int, head_dim: int, dtype: torch.dtype, arena: Arena) -> PagedCache:
    if dtype not in (torch.float32, torch.float16):
        raise ValueError(f"the CPU's KV cache is float32 or float16, not {dtype}")
    data = arena.take((kv_heads, blocks, 2, BLOCK_TOKENS, head_dim + -head_dim % PANEL), dtype)
    return PagedCache(_native.Cache(data.numpy(), head_dim), data, kv_heads * head_dim)
