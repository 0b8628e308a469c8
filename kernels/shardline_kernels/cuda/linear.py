"""Chooses the kernel for a linear layer.

Plain matrices go to cuBLAS. Quantized ones go to the fused kernel (kernels/matmul.py) while the rows are few enough for
memory to be the limit. Beyond that the autotuner picks among it, cuBLAS on one dequantized slab at a time, and the FP8
matmuls. cuBLAS picks its summation order by the number of rows, so deterministic mode uses only the fused kernel.
"""

from functools import partial

import torch
import triton
from torch import Tensor

from shardline_kernels.cuda.autotune import Autotuner
from shardline_kernels.cuda.kernels import layout, matmul, rowwise, scaled_mm
from shardline_kernels.cuda.kernels.dequantize import (
    dequantize,
    format_string,
)
from shardline_kernels.cuda.kernels.layout import DeviceMatrix, Part
from shardline_kernels.cuda.kernels.tiles import Target, fuses

SLAB_BYTES = 128 << 20  # large, so that each call to cuBLAS fills the GPU several times over


def linear(
    x: Tensor, matrix: DeviceMatrix, dtype: torch.dtype, target: Target, counters: Tensor, autotuner: Autotuner
) -> Tensor:
    """Maps x [rows, inputs] to [rows, outputs] of `dtype`, which is x's or float32."""
    whole = x.new_empty(len(x), matrix.outputs, dtype=dtype)
    for first, part in zip(matrix.firsts, matrix.parts, strict=True):
        own = slice(first, first + part.outputs)
        out = whole[:, own] if matrix.stacked else whole
        if not out.numel():
            continue
        bias, cast_bias = (None if each is None else each[own] for each in (matrix.bias, matrix.cast_bias))
        cublas_bias = cast_bias if dtype == x.dtype else bias
        taken = x if part.sources is None else rowwise.rearrange(x, part.sources, target)
        if not part.inputs:
            out.zero_() if bias is None or x.is_meta else out.copy_(bias)
        elif fuses(target, part.format, len(x)):
            matmul.multiply(part, bias, out, target, counters, taken)
        elif not part.format.bits:
            _multiply_dense(taken, part.data, cublas_bias, out)
        else:
            paths = {
                "dequantized": partial(_multiply_slabs, part, cublas_bias, out),
                "fused": partial(matmul.multiply, part, bias, out, target, counters),
            }
            for recipe in scaled_mm.recipes(part, out, target):
                paths[f"fp8-{recipe}"] = partial(scaled_mm.multiply, recipe, part, bias, out)
            shape = f"{triton.next_power_of_2(len(x))}x{part.outputs}x{part.inputs}"
            autotuner.run(f"matmul {shape} {format_string(part.format)} {x.dtype} to {dtype}", paths, taken)
    return whole


def _multiply_dense(x: Tensor, weight: Tensor, bias: Tensor | None, out: Tensor) -> None:
    """Multiplies through cuBLAS. `out` may be some columns of a wider tensor, which it writes in place."""
    if x.is_meta:  # there is nothing to compile
        return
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


def _multiply_slabs(part: Part, bias: Tensor | None, out: Tensor, x: Tensor) -> Tensor:
    """Dequantizes one slab of outputs at a time, and multiplies by it through cuBLAS."""
    panels = triton.cdiv(part.outputs, layout.PANEL)
    most = max(SLAB_BYTES // (layout.PANEL * part.inputs * x.itemsize), 1)
    slab = x.new_empty(triton.cdiv(panels, triton.cdiv(panels, most)) * layout.PANEL, part.inputs)
    for start in range(0, part.outputs, len(slab)):
        stop = min(start + len(slab), part.outputs)
        dequantize(part, start // layout.PANEL, slab[: stop - start + -stop % layout.PANEL])
        _multiply_dense(x, slab[: stop - start], None if bias is None else bias[start:stop], out[:, start:stop])
    return out
