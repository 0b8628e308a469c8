"""Chooses how to multiply by a matrix.

Plain matrices go to cuBLAS. Quantized ones go to fused.py while the rows are few enough for memory to be the limit;
beyond that, a slab of outputs at a time is dequantized and given to cuBLAS. cuBLAS picks its summation order by the
number of rows, so when deterministic, everything goes to fused.py.
"""

# mypy: allow-untyped-decorators

import torch
import triton
import triton.language as tl
from torch import Tensor

from shardline_kernels.cuda import layout
from shardline_kernels.cuda.kernels import fused
from shardline_kernels.cuda.kernels.codes import PANEL, RUN, STRIP, panel_sizes, to_operand, to_scale
from shardline_kernels.cuda.kernels.precision import narrow
from shardline_kernels.cuda.kernels.tiles import FUSED_ROWS, Target, plan_product
from shardline_kernels.cuda.layout import DeviceMatrix

SLAB_BYTES = 128 << 20  # large, so that each call to cuBLAS fills the GPU several times over


def multiply(x: Tensor, matrix: DeviceMatrix, dtype: torch.dtype, target: Target, counters: Tensor) -> Tensor:
    """[rows, inputs] to [rows, outputs] of `dtype`, which is x's or float32."""
    out = x.new_empty(len(x), matrix.outputs, dtype=dtype)
    if not out.numel():
        return out
    if not matrix.inputs:
        return out.zero_() if matrix.bias is None else out.copy_(matrix.bias)
    bias = matrix.narrow_bias if dtype == x.dtype else matrix.bias
    if target.deterministic or (matrix.format != "plain" and len(x) <= FUSED_ROWS):
        _multiply_fused(x, matrix, out, target, counters)
    elif matrix.format == "plain":
        _multiply_dense(x, matrix.data, bias, out)
    else:
        _multiply_slabs(x, matrix, bias, out)
    return out


def _multiply_dense(x: Tensor, weight: Tensor, bias: Tensor | None, out: Tensor) -> None:
    """`out` may be some columns of a wider tensor, which cuBLAS writes in place."""
    if out.dtype == x.dtype and bias is not None:
        torch.addmm(bias, x, weight.T, out=out)
        return
    if out.dtype == x.dtype:
        torch.mm(x, weight.T, out=out)
    elif x.is_cuda:
        torch.mm(x, weight.T, out_dtype=out.dtype, out=out)
    else:  # torch has no out_dtype for the interpreter's tensors
        torch.mm(x.float(), weight.T.float(), out=out)
    if bias is not None:
        out += bias


def _multiply_fused(x: Tensor, matrix: DeviceMatrix, out: Tensor, target: Target, counters: Tensor) -> None:
    plan = plan_product(target, matrix.format, len(x), matrix.outputs, matrix.offset + matrix.inputs)
    tile, cells = plan.tile, plan.tile.rows * plan.tile.columns
    partials = x.new_empty(plan.tiles * plan.parts * cells if plan.parts > 1 else 1, dtype=torch.float32)
    at_once = 64 * 32 * tile.warps // cells  # parts that fit in 64 registers of each thread
    fused.product[plan.tiles, plan.parts](
        x, matrix.data, matrix.scales, matrix.bias, out, partials, counters, len(x), matrix.outputs, matrix.inputs,
        matrix.offset, plan.steps, plan.segment_steps, matrix.format, matrix.group, plan.step, tile.rows, tile.columns,
        tile.stages, at_once, num_warps=tile.warps, maxnreg=tile.registers,
    )  # fmt: skip


def _multiply_slabs(x: Tensor, matrix: DeviceMatrix, bias: Tensor | None, out: Tensor) -> None:
    panels = triton.cdiv(matrix.outputs, layout.PANEL)
    most = max(SLAB_BYTES // (layout.PANEL * matrix.inputs * x.itemsize), 1)
    slab = x.new_empty(triton.cdiv(panels, triton.cdiv(panels, most)) * layout.PANEL, matrix.inputs)
    for start in range(0, matrix.outputs, len(slab)):
        stop = min(start + len(slab), matrix.outputs)
        dequantize(matrix, start // layout.PANEL, slab[: stop - start + -stop % layout.PANEL])
        _multiply_dense(x, slab[: stop - start], None if bias is None else bias[start:stop], out[:, start:stop])


def dequantize(matrix: DeviceMatrix, first_panel: int, slab: Tensor) -> None:
    """Fills `slab` [whole panels of outputs, inputs]."""
    _dequantize[matrix.strips, len(slab) // layout.PANEL](
        matrix.data, matrix.scales, slab, first_panel, matrix.inputs, matrix.offset, matrix.format, matrix.group
    )


@triton.jit(do_not_specialize=["first_panel"])
def _dequantize(
    words: tl.tensor, scales: tl.tensor, slab: tl.tensor, first_panel: tl.tensor, inputs: tl.tensor,
    offset: tl.tensor, FORMAT: tl.constexpr, GROUP: tl.constexpr,
) -> None:  # fmt: skip
    """A program writes one strip of one panel. Each weight is its code times its scale, rounded once."""
    RUNS: tl.constexpr = STRIP // RUN
    FIELDS: tl.constexpr = 4 if FORMAT == "int4" else 2
    strip, panel = tl.program_id(0), tl.program_id(1).to(tl.int64)
    panel_words, panel_pairs = panel_sizes(tl.num_programs(0), FORMAT, GROUP)
    lanes, columns = tl.arange(0, PANEL)[:, None], tl.arange(0, RUN)[None, :]
    words += (first_panel + panel) * panel_words + strip * (RUNS // FIELDS * PANEL * RUN) + lanes * RUN + columns
    scales += (first_panel + panel) * panel_pairs + lanes
    slab += (panel * PANEL + lanes) * inputs
    for run in tl.static_range(RUNS):
        group = strip * (STRIP // GROUP) + run * RUN // GROUP
        if run % FIELDS == 0:
            chunk = tl.load(words + run // FIELDS * (PANEL * RUN))
        if run * RUN % (2 * GROUP) == 0:
            pairs = tl.load(scales + (group >> 1) * PANEL)
        weights = to_operand(chunk, run % FIELDS, FORMAT, slab.dtype.element_ty).to(tl.float32) * to_scale(pairs, group)
        column = strip * STRIP + run * RUN - offset + columns
        tl.store(slab + column, narrow(weights, slab.dtype.element_ty), (column >= 0) & (column < inputs))
