"""Quantizes float weights, natively where the C++ extension is built and otherwise in torch."""

import torch
from torch import Tensor
from torch.nn.functional import pad

from shardline_kernels.cpu import native_is_built
from shardline_kernels.quantized import FP8, FP8_LARGEST, Quantized

RUN_GROUPS = 1 << 15  # groups that are widened to float32 at a time


class Quantizer:
    """Quantizes weights for every back end. Every instruction set gives the same values, and so does "torch"."""

    def __init__(self, threads: int = 1, instruction_set: str | None = None) -> None:
        self._processor = None
        if instruction_set != "torch" and native_is_built():
            from shardline_kernels.cpu import _native

            self._processor = _native.Processor(instruction_set or _native.instruction_sets()[0], threads, spin=False)

    def __call__(self, weight: Tensor, bits: int, group: int, floating: bool = False) -> Quantized:
        rows, columns = weight.shape
        values = torch.empty(rows, columns, dtype=FP8 if floating else torch.int8)
        scales = torch.empty(rows, -(-columns // group), dtype=torch.float16)
        run = max(1, RUN_GROUPS // max(scales.shape[1], 1))
        for part, part_values, part_scales in zip(weight.split(run), values.split(run), scales.split(run), strict=True):
            if not part.numel():
                continue
            source = part.float().contiguous()
            if self._processor and not floating:
                halves = part_scales.view(torch.uint16).numpy()
                self._processor.quantize(source.numpy(), bits, group, part_values.numpy(), halves)
            else:
                _quantize(source, bits, group, part_values, part_scales)
        return Quantized(values, scales, bits, group)


def _quantize(weight: Tensor, bits: int, group: int, values: Tensor, scales: Tensor) -> None:
    """Mirrors csrc/isa/quantize.h in torch, operation for operation, and also handles FP8."""
    groups = pad(weight, (0, -weight.shape[1] % group)).view(-1, group)
    largest = FP8_LARGEST if values.dtype == FP8 else 2 ** (bits - 1) - 1
    scale = groups.abs().amax(1) / largest if bits == 8 else _search_int4_scale(groups)
    if values.dtype == FP8:
        # Floats are as precise under any scale. With powers of two, a row can take one scale with no more rounding,
        # which the fastest FP8 matmul needs.
        scale = scale.log2().ceil().clamp(min=-24).exp2()  # float16's least
    scales.copy_(scale.view_as(scales))
    scaled = groups * _reciprocal(scales.float().view(-1, 1))
    scaled.clamp_(-largest if bits == 8 else -8, largest).nan_to_num_(0)
    values.copy_((scaled if values.dtype == FP8 else scaled.round_()).view(len(weight), -1)[:, : weight.shape[1]])


def _search_int4_scale(groups: Tensor) -> Tensor:
    """Tries several roundings of each group, and returns the least-squares scale of the best one."""
    peak = groups.gather(1, groups.abs().argmax(1, keepdim=True))[:, 0]
    factors = _reciprocal(peak) * -(8 + torch.arange(-4, 7)[:, None] * 0.25)
    cross, norm, rounded = torch.zeros_like(factors), torch.zeros_like(factors), torch.empty_like(factors)
    for column in groups.T.contiguous():
        torch.mul(column, factors, out=rounded).round_().clamp_(-8, 7)
        norm.addcmul_(rounded, rounded)  # exact, fused or not
        cross += rounded.mul_(column)
    candidates = cross * _reciprocal(norm)
    gain, best = (candidates * cross).nan_to_num_(0).max(0, keepdim=True)
    return torch.where(gain > 0, candidates.gather(0, best), peak / -8)[0]


def _reciprocal(x: Tensor) -> Tensor:
    return torch.where(x != 0, x.reciprocal(), 0)
