"""Packs matrices and allocates KV caches in the layouts that the kernels read.

A plain matrix is [outputs, inputs] in the activations' dtype, as cuBLAS takes it.

A quantized matrix is padded with zeros: in front by `offset` columns, so that groups start at multiples of their
size, and behind to whole strips of columns and whole pairs of panels. A run is 32 columns, and a panel 64 outputs.

    words   int16 [panels, chunks, 64, 32]   a chunk is 4 KiB, and holds four runs at 4 bits or two at 8
    scales  int32 [panels, words, 64]        each plane in turn, with as many consecutive numbers in a word as fit

Bit field p of word [.., output, c], counted from the low end, is column c of the chunk's run p. So one shift and one
mask turn a chunk into a run's [64, 32] tensor-core operand, and no value moves between threads. An 8-bit field holds
its value's own bits. A narrower value is made unsigned, and its low four bits are its field. Any bits above those
are fields of one or two bits, in further chunks at the end of the panel. At 2 or 3 bits, the first chunks' fields
have the low two bits. The 2-, 3-, 5- and 6-bit formats take an extra trip through shared memory, so they reach less
of the bandwidth.
"""

from collections.abc import Callable
from dataclasses import dataclass, field
from itertools import accumulate
from typing import NamedTuple

import torch
from torch import Tensor
from torch.nn.functional import pad

from shardline_kernels.act_order import ActOrder
from shardline_kernels.gpu import PADDED_SIDE
from shardline_kernels.kv8 import LARGEST_CODES, scale_bytes
from shardline_kernels.ops import BLOCK_TOKENS, Weight
from shardline_kernels.quantized import FP8, Quantized, Stack

PANEL = 64
RUN = 32
STRIP = PADDED_SIDE


class QuantFormat(NamedTuple):
    """A matrix's quantization, as a kernel needs it. Each plane's field has its dtype's name, or "" if it is absent."""

    bits: int = 0  # none if it is plain
    floating: bool = False
    group: int = STRIP
    scales: str = ""
    zeros: str = ""
    minimums: str = ""
    scale_units: str = ""
    minimum_units: str = ""
    levels: str = ""  # the table of a 4-bit code, as 16 bytes in hex

    @property
    def shifted(self) -> bool:
        return bool(self.zeros or self.minimums)

    @property
    def slow_to_decode(self) -> bool:
        """Tells whether decoding takes extra registers, as for values in two parts, and for any table but MXFP4's."""
        return self.bits in (3, 5, 6) or (bool(self.levels) and self.scales != "uint8")

    @classmethod
    def of(cls, weight: Quantized) -> "QuantFormat":
        floating = weight.values.dtype == FP8
        if weight.bits not in ((8,) if floating else (2, 3, 4, 5, 6, 8)) or weight.group not in (16, 32, 64, 128):
            raise ValueError(
                f"the GPU takes 2 to 6 or 8 bits in groups of 16, 32, 64 or 128, "
                f"not {weight.bits} bits of {weight.values.dtype} in groups of {weight.group}"
            )
        types = {name: str(plane.dtype).removeprefix("torch.") for name, plane in weight.planes.items()}
        return cls(weight.bits, floating, weight.group, **types, levels=hex_levels(weight.levels))


def hex_levels(levels: tuple[int, ...]) -> str:
    return bytes(level & 0xFF for level in levels).hex()


@dataclass(eq=False)
class Part:
    """Consecutive outputs of a matrix, which share a format."""

    format: QuantFormat
    outputs: int
    inputs: int
    data: Tensor  # the plain weight, or the words
    scales: Tensor | None = None
    offset: int = 0
    sources: Tensor | None = None  # with act-order: the activations' column that each input takes, or -1
    template: Quantized | None = None  # what was packed, with no rows
    act_order: ActOrder | None = None
    row_scales: Tensor | None = None  # float32 [1, outputs], if FP8 whose rows can each take one scale with no rounding

    @property
    def strips(self) -> int:
        return -(-(self.offset + self.inputs) // STRIP)


@dataclass(eq=False)
class DeviceMatrix:
    """A weight and its bias, on the host or on the device. Only a `Stack` has several parts."""

    parts: list[Part]
    bias: Tensor | None = None  # float32
    cast_bias: Tensor | None = None  # in the activations' dtype, for cuBLAS
    stacked: bool = False
    firsts: list[int] = field(init=False)  # each part's first output
    outputs: int = field(init=False)

    def __post_init__(self) -> None:
        *self.firsts, self.outputs = accumulate((part.outputs for part in self.parts), initial=0)

    @property
    def nbytes(self) -> int:
        return sum(tensor.nbytes for _, _, tensor in self._tensors())

    def replace_tensors(self, change: Callable[[Tensor], Tensor]) -> None:
        """Passes each tensor through `change`, in place. Graphs captured over the old addresses must be discarded."""
        for owner, name, tensor in self._tensors():
            setattr(owner, name, change(tensor))

    def _tensors(self) -> list[tuple[object, str, Tensor]]:
        places: list[tuple[object, str]] = [(self, "bias"), (self, "cast_bias")]
        places += [(part, name) for part in self.parts for name in ("data", "scales", "sources", "row_scales")]
        return [(owner, name, tensor) for owner, name in places if (tensor := getattr(owner, name)) is not None]


def pack(weight: Weight, bias: Tensor | None, dtype: torch.dtype) -> DeviceMatrix:
    """Repacks on the weight's device, for activations of `dtype`. The result is in host memory, and is a copy."""
    biases = [None if bias is None else bias.to("cpu", width, copy=True) for width in (torch.float32, dtype)]
    parts = [_pack(part, dtype) for part in (weight.parts if isinstance(weight, Stack) else [weight])]
    return DeviceMatrix(parts, biases[0], biases[1], isinstance(weight, Stack))


def unpack(matrix: DeviceMatrix) -> tuple[Weight, Tensor | None]:
    """Returns what `pack` was given, on the host: a plain weight in the activations' dtype, and a float32 bias."""
    parts = tuple(map(_unpack, matrix.parts))
    return Stack(parts) if matrix.stacked else parts[0], None if matrix.bias is None else matrix.bias.cpu()


def _pack(weight: Tensor | Quantized, dtype: torch.dtype) -> Part:
    if isinstance(weight, Tensor):
        data = weight.to("cpu", dtype, copy=True, memory_format=torch.contiguous_format)
        return Part(QuantFormat(), data.shape[0], data.shape[1], data)
    if act_order := None if weight.index is None else ActOrder.of(weight):
        weight = act_order.apply(weight.to("cpu"))
    format, (outputs, inputs), offset = QuantFormat.of(weight), weight.shape, weight.offset
    extra_rows = -outputs % PADDED_SIDE
    codes = pad(weight.values.view(torch.int8), (offset, -(offset + inputs) % STRIP, 0, extra_rows))
    if format.bits == 8:
        words = _to_chunks(codes.view(torch.uint8), 8)
    else:
        codes = (codes + (1 << format.bits - 1)).view(torch.uint8)
        low = low_bits(format.bits)
        words = _to_chunks(codes if format.bits == low else codes & (1 << low) - 1, low)
        if format.bits > low:
            words = torch.cat([words, _to_chunks(codes >> low, format.bits - low)], dim=1)

    planes = []
    for name, plane in weight.planes.items():
        width, each = weight.width(name), 4 // plane.itemsize
        count, before = -(-codes.shape[1] // (width * each)), offset // width
        plane = plane.view(torch.uint8) if plane.dtype == FP8 else plane
        plane = pad(plane, (before, count * each - before - plane.shape[1], 0, extra_rows))
        planes.append(plane.flatten().contiguous().view(torch.int32).view(len(words), PANEL, count).transpose(1, 2))
    scales, template = torch.cat(planes, dim=1).contiguous().cpu(), weight.rows(torch.arange(0)).to("cpu")
    sources, row_scales = act_order.sources if act_order else None, _row_scales(weight) if format.floating else None
    return Part(format, outputs, inputs, words.cpu(), scales, offset, sources, template, act_order, row_scales)


def low_bits(bits: int) -> int:
    """Returns how many of a value's bits are in a panel's first chunks."""
    return 8 if bits == 8 else 4 if bits >= 4 else 2


def _row_scales(weight: Quantized) -> Tensor | None:
    """Returns each row's largest scale, if all of its other scales are that one divided by powers of two."""
    if not weight.scales.numel() or weight.group < RUN:
        return None
    scales = weight.scales.float()
    largest = scales.abs().amax(1, keepdim=True).clamp(min=torch.finfo(torch.float32).tiny)
    mantissas = (scales / largest).frexp().mantissa.abs()
    return largest.view(1, -1).cpu() if ((mantissas == 0.5) | (mantissas == 0)).all() else None


def _unpack(part: Part) -> Tensor | Quantized:
    data, template, bits = part.data.cpu(), part.template, part.format.bits
    if template is None or part.scales is None:
        return data
    columns, scales = part.strips * STRIP, part.scales.cpu()
    low = low_bits(bits)
    chunks = -(-part.strips * low // 4)
    codes = _from_chunks(data[:, :chunks], low)[:, :columns]
    if bits > low:
        codes |= _from_chunks(data[:, chunks:], bits - low)[:, :columns] << low
    values = codes.view(torch.int8)[: part.outputs, part.offset : part.offset + part.inputs]
    values = (values if bits == 8 else values - (1 << bits - 1)).contiguous().view(template.values.dtype)

    counts = [-(-columns * plane.itemsize // (4 * template.width(name))) for name, plane in template.planes.items()]
    words = dict(zip(template.planes, scales.split(counts, dim=1), strict=True))

    def plane(name: str, like: Tensor) -> Tensor:
        rows, before = words[name].transpose(1, 2).flatten(0, 1), part.offset // template.width(name)
        flat: Tensor = rows.flatten().contiguous().view(like.dtype)
        numbers = flat.view(len(rows), rows.shape[1] * 4 // like.itemsize)
        return numbers[: part.outputs, before : before + like.shape[1]].contiguous()

    weight = template.with_values(values, plane)
    return part.act_order.undo(weight) if part.act_order else weight


def _to_chunks(codes: Tensor, bits: int) -> Tensor:
    """Packs uint8 codes [whole panels of outputs, whole runs of columns] into words."""
    each = 8 // bits
    if short := -codes.shape[1] % (2 * each * RUN):
        codes = pad(codes, (0, short))
    runs = codes.reshape(len(codes) // PANEL, PANEL, codes.shape[1] // (2 * each * RUN), 2, each, RUN)
    halves = runs[..., 0, :]
    for place in range(1, each):
        halves = halves | runs[..., place, :] << place * bits
    words: Tensor = halves[..., 1, :].to(torch.int16) << 8 | halves[..., 0, :]
    return words.transpose(1, 2).contiguous()


def _from_chunks(words: Tensor, bits: int) -> Tensor:
    fields = [(words >> shift & (1 << bits) - 1).to(torch.uint8) for shift in range(0, 16, bits)]
    return torch.stack(fields, dim=3).transpose(1, 2).flatten(2).flatten(0, 1)


def new_cache(blocks: int, kv_heads: int, head_dim: int, dtype: torch.dtype, device: torch.device | str) -> Tensor:
    """Allocates [blocks, kv_heads, 2, BLOCK_TOKENS, head_dim]: keys, then values. No unwritten slot is ever read.

    An 8-bit cache is wider by its scales, as kv8.py describes.
    """
    if dtype not in (torch.bfloat16, torch.float16, torch.float32, *LARGEST_CODES):
        raise ValueError(f"the GPU's KV cache is bfloat16, float16, float32, int8 or fp8, not {dtype}")
    if head_dim % 2 or not 0 < head_dim <= 512:
        raise ValueError(f"the GPU's attention takes an even head size of at most 512, not {head_dim}")
    return torch.empty(blocks, kv_heads, 2, BLOCK_TOKENS, head_dim + scale_bytes(dtype), dtype=dtype, device=device)
