"""Quantized weights in a form that does not depend on the back end or the processor."""

from dataclasses import dataclass, replace

import torch
from torch import Tensor

from shardline_kernels.cpu import _native


@dataclass(frozen=True)
class Quantized:
    """weight[row, column] = values[row, column] * scales[row, (column + offset) // group]."""

    values: Tensor  # int8 [outputs, inputs]; in [-8, 7] at 4 bits and [-127, 127] at 8
    scales: Tensor  # float16 [outputs, groups]
    bits: int
    group: int
    offset: int = 0  # how far into its group the first column lies, when a cut has split that group

    def columns(self, start: int, stop: int) -> "Quantized":
        first, offset = divmod(start + self.offset, self.group)
        end = -(-(stop + self.offset) // self.group)
        return replace(self, values=self.values[:, start:stop], scales=self.scales[:, first:end], offset=offset)

    def dequantize(self) -> Tensor:
        groups = (torch.arange(self.values.shape[1]) + self.offset) // self.group
        return self.values.float() * self.scales.float()[:, groups]


class Quantizer:
    """Every back end quantizes through this, and every instruction set gives the same values."""

    def __init__(self, threads: int = 1, instruction_set: str | None = None) -> None:
        self._processor = _native.Processor(instruction_set or _native.instruction_sets()[0], threads, spin=False)

    def __call__(self, weight: Tensor, bits: int, group: int, floating: bool = False) -> Quantized:
        rows, columns = weight.shape
        values = torch.empty(rows, columns, dtype=torch.int8)
        scales = torch.empty(rows, -(-columns // group), dtype=torch.float16)
        run = max(1, (1 << 20) // max(columns, 1))  # rows that are widened to float32 at a time
        for part, part_values, part_scales in zip(weight.split(run), values.split(run), scales.split(run), strict=True):
            if part.numel():
                source = part.float().contiguous().numpy()
                self._processor.quantize(
                    source, bits, group, part_values.numpy(), part_scales.view(torch.uint16).numpy()
                )
        return Quantized(values, scales, bits, group)
