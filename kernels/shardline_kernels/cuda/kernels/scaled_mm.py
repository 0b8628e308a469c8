"""Multiplies FP8 weights by FP8 activations on the FP8 tensor cores of Ada and later GPUs, through `torch._scaled_mm`.

One kernel copies the weights from layout.py's order into the plain one that torch takes, and another quantizes the
activations. No weight is rounded a second time, under either of two recipes:

    rowwise    a scale for each output and each token. It needs a matrix with `row_scales`
    blockwise  a scale for each 128 columns of each output and each token. torch has it only for Hopper

Both operands are padded with zeros as the stored matrix is, to whole strips.
"""

import torch
import triton
import triton.language as tl
from torch import Tensor

from shardline_kernels.cuda.kernels import layout
from shardline_kernels.cuda.kernels.dequantize import (
    CHUNK,
    PANEL,
    RUN,
    STRIP,
    format_string,
    load_codes,
    load_factors,
    panel_sizes,
)
from shardline_kernels.cuda.kernels.launching import Kernel
from shardline_kernels.cuda.kernels.layout import Part
from shardline_kernels.cuda.kernels.precision import to_fp8
from shardline_kernels.cuda.kernels.tiles import Target
from shardline_kernels.quantized import FP8, FP8_LARGEST

LARGEST = tl.constexpr(float(FP8_LARGEST))
STRIPS_AT_ONCE = 32  # of a row of activations


def recipes(part: Part, out: Tensor, target: Target) -> list[str]:
    """Lists the recipes that torch takes for this matmul on this GPU."""
    fits = out.is_contiguous() and out.dtype == target.dtype != torch.float32 and part.outputs % 16 == 0
    if not (part.format.floating and fits and target.capability >= (8, 9)):
        return []
    blockwise = target.hopper and part.format.group == layout.STRIP and len(out) % 4 == 0
    return ["rowwise"] * (part.row_scales is not None) + ["blockwise"] * blockwise


def multiply(recipe: str, part: Part, bias: Tensor | None, out: Tensor, x: Tensor) -> Tensor:
    """Fills and returns out [rows, outputs]."""
    blockwise, columns = recipe == "blockwise", part.strips * layout.STRIP
    codes, weights = (x.new_empty(height, columns, dtype=torch.uint8) for height in (len(x), part.outputs))
    x_scales = x.new_empty(part.strips if blockwise else 1, len(x), dtype=torch.float32)
    scales = x.new_empty(part.strips, part.outputs, dtype=torch.float32) if blockwise else part.row_scales
    assert scales is not None
    _quantize[(len(x),)](x, codes, x_scales, part.inputs, part.offset, part.strips, blockwise, STRIPS_AT_ONCE)
    _unpack[part.strips, triton.cdiv(part.outputs, layout.PANEL)](
        weights, part.data, part.scales, scales, part.outputs, format_string(part.format), blockwise
    )
    if not x.is_meta:
        x_scales = x_scales.T if blockwise else x_scales.view(-1, 1)  # torch checks the stride even of one column
        _scaled_mm(codes.view(FP8), weights.view(FP8).T, x_scales, scales, out, fast=not blockwise)
        if bias is not None:
            out += bias
    return out


def _scaled_mm(a: Tensor, b: Tensor, a_scales: Tensor, b_scales: Tensor, out: Tensor, fast: bool) -> None:
    """Multiplies a [rows, inputs] by b [inputs, outputs]. Each has a scale for all inputs, or one for each strip."""
    if out.is_cuda:
        torch._scaled_mm(a, b, a_scales, b_scales, out_dtype=out.dtype, use_fast_accum=fast, out=out)
    else:  # torch has neither recipe for the interpreter's tensors
        span = len(b) // len(b_scales)
        out.copy_((a.float() * a_scales.repeat_interleave(span, 1)) @ (b.float() * b_scales.repeat_interleave(span, 0)))


@Kernel
@triton.jit
def _quantize(
    x: tl.tensor, codes: tl.tensor, scales: tl.tensor, inputs: tl.tensor, offset: tl.tensor, strips: tl.tensor,
    BLOCKWISE: tl.constexpr, AT_ONCE: tl.constexpr,
) -> None:  # fmt: skip
    """A program takes one row. scales is [strips, rows], or [1, rows]. A scale maps the largest value to LARGEST."""
    row, lanes = tl.program_id(0).to(tl.int64), tl.arange(0, STRIP)[None, :]
    x += row * inputs
    if not BLOCKWISE:
        peak = tl.full((AT_ONCE, STRIP), 0.0, tl.float32)
        for first in range(0, strips, AT_ONCE):
            columns = (first + tl.arange(0, AT_ONCE))[:, None] * STRIP + lanes - offset
            peak = tl.maximum(
                peak, tl.abs(tl.load(x + columns, (columns >= 0) & (columns < inputs), 0.0).to(tl.float32))
            )
        scale = _scale_of(tl.max(peak))
        tl.store(scales + row, scale)
    for first in range(0, strips, AT_ONCE):
        strip = (first + tl.arange(0, AT_ONCE))[:, None]
        columns = strip * STRIP + lanes - offset
        values = tl.load(x + columns, (columns >= 0) & (columns < inputs), 0.0).to(tl.float32)
        if BLOCKWISE:
            scale = _scale_of(tl.max(tl.abs(values), 1, keep_dims=True))
            tl.store(scales + strip * tl.num_programs(0) + row, scale, strip < strips)
        tl.store(codes + (row * strips + strip) * STRIP + lanes, to_fp8(values * (1 / scale)), strip < strips)


@triton.jit
def _scale_of(peak: tl.tensor) -> tl.tensor:
    return tl.maximum(peak, 1e-20) / LARGEST


@Kernel
@triton.jit
def _unpack(
    weights: tl.tensor, words: tl.tensor, stored: tl.tensor, scales: tl.tensor, outputs: tl.tensor,
    FORMAT: tl.constexpr, BLOCKWISE: tl.constexpr,
) -> None:  # fmt: skip
    """A program writes one strip of one panel. It writes scales [strips, outputs], or reads scales [1, outputs]."""
    strips, strip, panel = tl.num_programs(0), tl.program_id(0), tl.program_id(1).to(tl.int64)
    panel_words, panel_scales = panel_sizes(strips, FORMAT)
    lanes, columns = tl.arange(0, PANEL)[:, None], tl.arange(0, RUN)[None, :]
    words += panel * panel_words + lanes * RUN + columns
    stored += panel * panel_scales + lanes
    output = panel * PANEL + lanes
    held = output < outputs
    if BLOCKWISE:
        tl.store(scales + strip * outputs + output, load_factors(stored, strips, strip, 0, FORMAT)[0], held)
    runs = ()
    for run in tl.static_range(STRIP // RUN):  # before any store, after which a word would be loaded again
        if BLOCKWISE:
            codes = (tl.load(words + (2 * strip + run // 2) * CHUNK) >> 8 * (run % 2)).to(tl.uint8)
        else:  # the ratio is a power of two
            ratio = tl.div_rn(
                load_factors(stored, strips, strip, run * RUN, FORMAT)[0], tl.load(scales + output, held, 1.0)
            )
            codes = to_fp8(load_codes(words, strips, strip, run, FORMAT, tl.float16).to(tl.float32) * ratio)
        runs += (codes,)  # type: ignore[assignment]
    for run in tl.static_range(STRIP // RUN):
        tl.store(weights + (output * strips + strip) * STRIP + run * RUN + columns, runs[run], held)
