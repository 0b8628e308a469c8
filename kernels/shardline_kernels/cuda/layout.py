"""The layouts of matrices and KV caches on a GPU.

A plain matrix is [outputs, inputs] in the activations' dtype, as cuBLAS takes it.

A quantized matrix is padded with zeros: in front by `offset` columns, so that groups start at multiples of their
size, and behind to whole strips of columns and whole pairs of panels. A run is 32 columns, and a panel 64 outputs.

    words   int16 [panels, chunks, 64, 32]   a chunk is 4 KiB, and holds four runs at 4 bits or two at 8
    scales  int32 [panels, pairs, 64]        the float16 scales of two consecutive groups, the first in the low half

Bit field p of word [.., output, c], counted from the low end, is column c of the chunk's run p. So one shift and one
mask turn a chunk into a run's [64, 32] tensor-core operand, and no value moves between threads. A 4-bit field holds
the value plus 8, and an 8-bit field holds its own bits.
"""

from dataclasses import dataclass

import torch
from torch import Tensor
from torch.nn.functional import pad

from shardline_kernels.ops import BLOCK_TOKENS, Weight
from shardline_kernels.quantized import Quantized

PANEL = 64
RUN = 32
STRIP = 128
FORMATS = {(torch.int8, 4): "int4", (torch.int8, 8): "int8", (torch.float8_e4m3fn, 8): "fp8"}


@dataclass(eq=False)
class DeviceMatrix:
    """A weight and its bias, wherever `move_to` last put them."""

    format: str  # plain, int4, int8 or fp8
    outputs: int
    inputs: int
    data: Tensor  # the plain weight, or the words
    scales: Tensor | None
    bias: Tensor | None  # float32
    narrow_bias: Tensor | None  # in the activations' dtype, for cuBLAS
    group: int = STRIP
    offset: int = 0

    @property
    def nbytes(self) -> int:
        return sum(part.nbytes for part in (self.data, self.scales, self.bias, self.narrow_bias) if part is not None)

    @property
    def strips(self) -> int:
        return -(-(self.offset + self.inputs) // STRIP)

    def move_to(self, device: torch.device | str) -> None:
        """In place. Graphs that were captured over the old addresses must be discarded."""
        self.data = self.data.to(device)
        self.scales, self.bias, self.narrow_bias = (
            None if part is None else part.to(device) for part in (self.scales, self.bias, self.narrow_bias)
        )


def pack(weight: Weight, bias: Tensor | None, dtype: torch.dtype) -> DeviceMatrix:
    """Repacks on the weight's device, for activations of `dtype`. The result is in host memory, and is a copy."""
    biases = [None if bias is None else bias.to("cpu", width, copy=True) for width in (torch.float32, dtype)]
    if isinstance(weight, Tensor):
        data = weight.to("cpu", dtype, copy=True, memory_format=torch.contiguous_format)
        return DeviceMatrix("plain", data.shape[0], data.shape[1], data, None, biases[0], biases[1])

    format_ = FORMATS.get((weight.values.dtype, weight.bits))
    if format_ is None or weight.group not in (32, 64, 128):
        raise ValueError(
            f"the GPU takes int4, int8 or fp8 in groups of 32, 64 or 128, "
            f"not {weight.bits} bits of {weight.values.dtype} in groups of {weight.group}"
        )
    outputs, inputs = weight.values.shape
    extra_rows = -outputs % (2 * PANEL)
    codes = pad(weight.values.view(torch.int8), (weight.offset, -(weight.offset + inputs) % STRIP, 0, extra_rows))
    panels, columns = len(codes) // PANEL, codes.shape[1]
    if weight.bits == 4:
        runs = (codes + 8).view(torch.uint8).reshape(panels, PANEL, columns // STRIP, 4, RUN)
        low, high = runs[..., 0, :] | runs[..., 1, :] << 4, runs[..., 2, :] | runs[..., 3, :] << 4
    else:
        low, high = codes.view(torch.uint8).reshape(panels, PANEL, columns // (2 * RUN), 2, RUN).unbind(3)
    words = (high.to(torch.int16) << 8 | low).transpose(1, 2).contiguous()

    pairs = -(-columns // (2 * weight.group))
    scales = pad(weight.scales, (0, 2 * pairs - weight.scales.shape[1], 0, extra_rows))
    scales = scales.reshape(panels, PANEL, pairs, 2).transpose(1, 2).flatten().contiguous()
    paired = scales.view(torch.int32).view(panels, pairs, PANEL)
    return DeviceMatrix(
        format_, outputs, inputs, words.cpu(), paired.cpu(), biases[0], biases[1], weight.group, weight.offset
    )


def unpack(matrix: DeviceMatrix) -> tuple[Weight, Tensor | None]:
    """What `pack` was given, in host memory: a plain weight in the activations' dtype, and the bias in float32."""
    bias = None if matrix.bias is None else matrix.bias.cpu()
    data = matrix.data.cpu()
    if matrix.scales is None:
        return data, bias
    dtype, bits = next(key for key, name in FORMATS.items() if name == matrix.format)
    fields = [(data >> shift & (1 << bits) - 1).to(torch.uint8) for shift in range(0, 16, bits)]
    codes = torch.stack(fields, dim=3).transpose(1, 2).flatten(2).flatten(0, 1).view(torch.int8)
    codes = codes[: matrix.outputs, matrix.offset : matrix.offset + matrix.inputs]
    values = (codes - 8 if bits == 4 else codes).contiguous().view(dtype)

    scales = matrix.scales.cpu().flatten().view(torch.float16).view(*matrix.scales.shape, 2)
    groups = -(-(matrix.offset + matrix.inputs) // matrix.group)
    scales = scales.transpose(1, 2).flatten(2).flatten(0, 1)[: matrix.outputs, :groups].contiguous()
    return Quantized(values, scales, bits, matrix.group, matrix.offset), bias


def new_cache(blocks: int, kv_heads: int, head_dim: int, dtype: torch.dtype, device: torch.device | str) -> Tensor:
    """[blocks, kv_heads, 2, BLOCK_TOKENS, head_dim]: keys, then values. No slot is read before it is written."""
    if dtype not in (torch.bfloat16, torch.float16, torch.float32):
        raise ValueError(f"the GPU's KV cache is bfloat16, float16 or float32, not {dtype}")
    if head_dim % 2 or not 0 < head_dim <= 256:
        raise ValueError(f"the GPU's attention takes an even head size of at most 256, not {head_dim}")
    return torch.empty(blocks, kv_heads, 2, BLOCK_TOKENS, head_dim, dtype=dtype, device=device)
