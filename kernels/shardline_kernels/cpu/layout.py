"""Puts matrices and KV caches in the layouts that csrc/isa/formats.h, attention.h and latent.h describe."""

import contextlib
import math
import mmap
from collections.abc import Sequence
from dataclasses import dataclass
from typing import Any

import numpy as np
import torch
from numpy.typing import NDArray
from torch import Tensor
from torch.nn.functional import pad

from shardline_kernels.act_order import ActOrder
from shardline_kernels.cpu import _native
from shardline_kernels.cpu._native import GROUP, PANEL, STRIP, Format, Item
from shardline_kernels.kv8 import scale_bytes
from shardline_kernels.nibbles import Nibbles, from_words, to_words
from shardline_kernels.ops import BLOCK_TOKENS, Weight
from shardline_kernels.quantized import FP8, Quantized, Stack

FLOAT_FORMATS = {torch.float32: Format.f32, torch.float16: Format.f16, torch.bfloat16: Format.bf16}
PLAIN_FORMATS = {4: Format.int4, 8: Format.int8}
GENERAL_FORMATS = {  # by bits, and the columns that are scaled together
    (4, 32): Format.any_int4,
    (4, 16): Format.any_int4_halves,
    (5, 32): Format.any_int5,
    (6, 16): Format.any_int6,
    (8, 32): Format.any_int8,
}
K_FORMATS = {2: Format.k2, 3: Format.k3, 4: Format.k4, 5: Format.k5, 6: Format.k6}
LEVEL_FORMATS = {
    torch.float16: Format.levels,
    torch.int8: Format.k_levels,
    torch.uint8: Format.mxfp4,
    FP8: Format.nvfp4,
}
ITEMS = {torch.int8: Item.i8, torch.float16: Item.f16, torch.bfloat16: Item.bf16, torch.float32: Item.f32}
ITEMS |= {torch.uint8: Item.exponent, FP8: Item.fp8}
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
class Panels:
    """A matrix in one format, with each PANEL rows interleaved."""

    native: _native.Matrix  # it points into the tensors below
    outputs: int
    inputs: int
    template: Tensor | Quantized  # the weight as it is held, with no rows
    data: Tensor  # [panels, lanes, PANEL]
    planes: dict[str, Tensor]  # each [panels, count, PANEL]
    bias: Tensor | None
    act_order: ActOrder | None

    @property
    def nbytes(self) -> int:
        held = (self.data, *self.planes.values(), self.bias, self.act_order and self.act_order.sources)
        return sum(tensor.nbytes for tensor in held if isinstance(tensor, Tensor))

    def put(self, first: int, rows: Tensor | Quantized | Nibbles) -> None:
        """Writes the rows from `first` on. Threads may put different rows at once."""
        lead, columns = _lead(self.template), self.template.shape[1]
        padding = (lead, -(lead + columns) % GROUP)
        if isinstance(rows, Nibbles) and not any(padding):
            _interleave(rows.words, self.data, first)
            _interleave(_bits(rows.scales), self.planes["scales"], first)
            return
        rows = rows.widen() if isinstance(rows, Nibbles) else rows
        if isinstance(rows, Tensor):
            _interleave(_padded(_bits(rows), padding), self.data, first)
            return
        rows = self.act_order.apply(rows) if self.act_order else rows
        values = _padded(_bits(rows.values), padding)
        _interleave(to_words(values.view(np.int8), rows.bits) if rows.bits < 8 else values, self.data, first)
        for name, plane in rows.planes.items():
            before = lead // rows.width(name)
            after = self.planes[name].shape[1] - before - plane.shape[1]
            _interleave(_padded(_bits(plane), (before, after)), self.planes[name], first)

    def unpack(self) -> tuple[Weight, Tensor | None]:
        template, lead, lanes = self.template, _lead(self.template), _rows(self.data, self.outputs)
        bias = None if self.bias is None else self.bias[: self.outputs].clone()
        if isinstance(template, Tensor):
            return _columns(lanes, template, lead), bias

        def plane(name: str, like: Tensor) -> Tensor:
            return _columns(_rows(self.planes[name], self.outputs), like, lead // template.width(name))

        values = from_words(lanes, template.bits) if template.bits < 8 else lanes
        weight = template.with_values(_columns(values, template.values, lead), plane)
        return self.act_order.undo(weight) if self.act_order else weight, bias


@dataclass(frozen=True)
class PackedStack:
    """A `Stack`, with each part in panels of its own format."""

    native: _native.Matrix
    outputs: int
    inputs: int
    parts: tuple[Panels, ...]

    @property
    def nbytes(self) -> int:
        return sum(part.nbytes for part in self.parts)

    def unpack(self) -> tuple[Weight, Tensor | None]:
        weights, biases = zip(*(part.unpack() for part in self.parts), strict=True)
        return Stack(weights), None if biases[0] is None else torch.cat(biases)


PackedMatrix = Panels | PackedStack


@dataclass(frozen=True)
class PagedCache:
    """One layer's KV cache, as [kv_heads, blocks, 2, BLOCK_TOKENS, padded head_dim], and wider by any scales."""

    native: _native.Cache
    data: Tensor
    kv_width: int  # of a token's keys, over all heads

    @property
    def nbytes(self) -> int:
        return self.data.nbytes


@dataclass(frozen=True)
class LatentCache:
    """One layer's cache of a vector for each token, as [blocks, BLOCK_TOKENS, padded width and any scales]."""

    native: "_native.LatentCache"
    data: Tensor

    @property
    def nbytes(self) -> int:
        return self.data.nbytes


def blank(outputs: int, template: Tensor | Quantized, bias: Tensor | None, arena: Arena) -> Panels:
    """Allocates a matrix for `put` to fill, so that a loader need never hold it in another layout as well.

    `template` is a weight in the same format, with any number of rows.
    """
    inputs, act_order = template.shape[1], None
    template = template[torch.arange(0)] if isinstance(template, Tensor) else template.rows(torch.arange(0))
    if isinstance(template, Quantized) and template.index is not None:
        act_order = ActOrder.of(template)
        template = act_order.apply(template)
    format_, lead = _format(template), _lead(template)
    panels, groups = (outputs + -outputs % STRIP) // PANEL, -(-(lead + template.shape[1]) // GROUP)
    row_bytes = GROUP * (8 * template.itemsize if isinstance(template, Tensor) else template.bits) // 8  # in one group
    lane = torch.uint16 if format_ in (Format.f16, Format.fp8) else torch.uint32

    planes, natives = {}, {}
    if isinstance(template, Quantized):
        part = _part(template)
        for name, like in template.planes.items():
            width = template.width(name)
            start = max(template.offset % width - lead, 0)  # how far into its group the padding begins
            planes[name] = arena.take((panels, -(-(start + groups * GROUP) // width), PANEL), like.dtype)
            shift = (width // part).bit_length() - 1
            natives[name] = _native.Plane(_bits(planes[name]), ITEMS[like.dtype], start // part, shift)
    data = arena.take((panels, groups * row_bytes // lane.itemsize, PANEL), lane)
    bias = None if bias is None else arena.copy(pad(bias.float(), (0, -outputs % STRIP)))
    native = _native.Matrix(
        format_,
        _bits(data).reshape(-1).view(np.uint8).reshape(panels, groups, row_bytes * PANEL),
        None if bias is None else bias.numpy(),
        outputs,
        inputs,
        lead,
        natives,
        act_order.sources.numpy() if act_order else None,
        template.levels if isinstance(template, Quantized) else (),
    )
    return Panels(native, outputs, inputs, template, data, planes, bias, act_order)


def stack(parts: Sequence[Panels]) -> PackedStack:
    native = _native.Stack([part.native for part in parts])
    return PackedStack(native, sum(part.outputs for part in parts), parts[0].inputs, tuple(parts))


def pack(weight: Weight, bias: Tensor | None, arena: Arena) -> PackedMatrix:
    parts = weight.parts if isinstance(weight, Stack) else (weight,)
    biases = [None] * len(parts) if bias is None else bias.split([part.shape[0] for part in parts])
    packed = [blank(part.shape[0], part, own, arena) for part, own in zip(parts, biases, strict=True)]
    for part, panels in zip(parts, packed, strict=True):
        if panels.data.numel():
            panels.put(0, part)
    return stack(packed) if isinstance(weight, Stack) else packed[0]


def _format(template: Tensor | Quantized) -> Format:
    """Picks the native format. The plain ones are the fastest, and the general ones take any planes."""
    if isinstance(template, Tensor):
        return FLOAT_FORMATS[template.dtype]
    if template.values.dtype == FP8:
        return Format.fp8
    if template.levels:
        return LEVEL_FORMATS[template.scales.dtype]
    if template.scale_units is not None:
        return K_FORMATS[template.bits]
    if (
        len(template.planes) == 1
        and template.scales.dtype == torch.float16
        and template.group >= GROUP
        and template.bits in (4, 8)
    ):
        return PLAIN_FORMATS[template.bits]
    return GENERAL_FORMATS[template.bits, _part(template)]


def _part(template: Quantized) -> int:
    """Returns how many columns a kernel sums before it scales them. At 6 bits, a whole GROUP's sum could overflow."""
    return GROUP // 2 if template.bits == 6 else min(template.group, GROUP)


def _lead(template: Tensor | Quantized) -> int:
    """Returns how many columns of padding come before the first real one."""
    return 0 if isinstance(template, Tensor) else template.offset % GROUP


def _padded(rows: NDArray[Any], padding: tuple[int, int]) -> NDArray[Any]:
    return np.pad(rows, ((0, 0), padding)) if any(padding) else rows


def _columns(rows: NDArray[Any], like: Tensor, first: int) -> Tensor:
    """Views the rows' bytes in the dtype of `like`, and takes as many columns from `first` on as it has."""
    if not rows.size:
        return like.new_zeros(len(rows), like.shape[1])
    return torch.from_numpy(rows).view(like.dtype)[:, first : first + like.shape[1]]


def _bits(tensor: Tensor) -> NDArray[Any]:
    """Views a tensor in NumPy, whose copies start no threads to compete with a running step."""
    return tensor.detach().view(UNSIGNED[tensor.itemsize]).numpy()


def _interleave(rows: NDArray[Any], panels: Tensor, first: int) -> None:
    """Writes the rows' bytes into [panels, lanes, PANEL]."""
    if not rows.size:
        return
    dense = rows if rows.strides[1] == rows.itemsize else rows.copy()
    _native.interleave(dense.view(np.uint8), _bits(panels), first)


def _rows(panels: Tensor, outputs: int) -> NDArray[Any]:
    """Copies [panels, n, PANEL] into a new [outputs, n]."""
    return _bits(panels).transpose(0, 2, 1).copy().reshape(len(panels) * PANEL, panels.shape[1])[:outputs]


def new_cache(blocks: int, kv_heads: int, head_dim: int, dtype: torch.dtype, arena: Arena) -> PagedCache:
    data = _pages((kv_heads, blocks, 2), head_dim, scale_bytes(dtype), dtype, arena)
    return PagedCache(_native.Cache(data.numpy(), head_dim), data, kv_heads * head_dim)


def new_latent_cache(blocks: int, width: int, dtype: torch.dtype, arena: Arena) -> LatentCache:
    data = _pages((blocks,), width, scale_bytes(dtype, latent=True), dtype, arena)
    return LatentCache(_native.LatentCache(data.numpy(), width), data)


def _pages(shape: tuple[int, ...], width: int, scales: int, dtype: torch.dtype, arena: Arena) -> Tensor:
    if dtype not in (torch.float32, torch.float16, torch.int8):
        raise ValueError(f"the CPU's KV cache is float32, float16 or int8, not {dtype}")
    return arena.take((*shape, BLOCK_TOKENS, width + -width % PANEL + scales), dtype)
