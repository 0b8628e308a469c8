"""The ops that treat each row alone. Tensors are contiguous, and arithmetic is in float32.

The only sum is RMSNorm's: one program reduces a row, in an order that the row's width fixes.
"""

# mypy: allow-untyped-decorators

import torch
import triton
import triton.language as tl
from torch import Tensor

from shardline_kernels.cuda.kernels.codes import PANEL, RUN, panel_sizes, to_float32, to_scale
from shardline_kernels.cuda.kernels.precision import narrow
from shardline_kernels.cuda.layout import DeviceMatrix

SPAN = 1024  # columns in a program: 16 bytes for each thread of four warps


def embed(tokens: Tensor, table: DeviceMatrix, first_token: int, dtype: torch.dtype) -> Tensor:
    out = tokens.new_empty(len(tokens), table.inputs, dtype=dtype)
    if not table.outputs:
        return out.zero_()
    if out.numel():
        _embed[len(out), triton.cdiv(table.inputs, SPAN)](
            tokens, table.data, table.scales, out, first_token, table.outputs, table.inputs, table.offset,
            table.strips, table.format, table.group, SPAN,
        )  # fmt: skip
    return out


@triton.jit(do_not_specialize=["first_token", "held", "strips"])
def _embed(
    tokens: tl.tensor, data: tl.tensor, scales: tl.tensor, out: tl.tensor,
    first_token: tl.tensor, held: tl.tensor, width: tl.tensor, offset: tl.tensor, strips: tl.tensor,
    FORMAT: tl.constexpr, GROUP: tl.constexpr, SPAN: tl.constexpr,
) -> None:  # fmt: skip
    row, columns = tl.program_id(0).to(tl.int64), tl.program_id(1) * SPAN + tl.arange(0, SPAN)
    index = (tl.load(tokens + row) - first_token).to(tl.int64)
    found = (columns < width) & (index >= 0) & (index < held)
    if FORMAT == "plain":
        values = tl.load(data + index * width + columns, found, 0.0).to(tl.float32)
    else:
        FIELDS: tl.constexpr = 4 if FORMAT == "int4" else 2
        panel, lane, padded = index // PANEL, index % PANEL, columns + offset
        panel_words, panel_pairs = panel_sizes(strips, FORMAT, GROUP)
        chunk, group = padded // (RUN * FIELDS), padded // GROUP
        words = tl.load(data + panel * panel_words + (chunk * PANEL + lane) * RUN + padded % RUN, found, 0)
        pairs = tl.load(scales + panel * panel_pairs + group // 2 * PANEL + lane, found, 0)
        values = tl.where(found, to_float32(words, padded // RUN % FIELDS, FORMAT) * to_scale(pairs, group), 0.0)
    tl.store(out + row * width + columns, narrow(values, out.dtype.element_ty), columns < width)


def add_norm(x: Tensor | None, residual: Tensor, weight: Tensor, eps: float) -> Tensor:
    out = torch.empty_like(residual)
    if out.numel():
        span = triton.next_power_of_2(out.shape[1])
        _add_norm[(len(out),)](
            x, residual, weight, out, eps, out.shape[1], span, num_warps=min(max(span // 512, 1), 16)
        )
    return out


@triton.jit
def _add_norm(
    x: tl.tensor | None, residual: tl.tensor, weight: tl.tensor, out: tl.tensor, eps: tl.tensor,
    WIDTH: tl.constexpr, SPAN: tl.constexpr,
) -> None:  # fmt: skip
    columns = tl.arange(0, SPAN)
    places, inside = tl.program_id(0).to(tl.int64) * WIDTH + columns, columns < WIDTH
    gains = tl.load(weight + columns, inside, 0.0)
    total = tl.load(residual + places, inside, 0.0).to(tl.float32)
    if x is not None:
        kept = narrow(total + tl.load(x + places, inside, 0.0).to(tl.float32), out.dtype.element_ty)
        tl.store(residual + places, kept, inside)
        total = kept.to(tl.float32)
    normed = total * tl.rsqrt(tl.sum(total * total) / WIDTH + eps) * gains
    tl.store(out + places, narrow(normed, out.dtype.element_ty), inside)


def gated_silu(gate_up: Tensor) -> Tensor:
    out = gate_up.new_empty(len(gate_up), gate_up.shape[1] // 2)
    if out.numel():
        _gated_silu[len(out), triton.cdiv(out.shape[1], SPAN)](gate_up, out, out.shape[1], SPAN)
    return out


@triton.jit
def _gated_silu(gate_up: tl.tensor, out: tl.tensor, WIDTH: tl.constexpr, SPAN: tl.constexpr) -> None:
    row, columns = tl.program_id(0).to(tl.int64), tl.program_id(1) * SPAN + tl.arange(0, SPAN)
    gates, inside = gate_up + row * 2 * WIDTH + columns, columns < WIDTH
    gate, up = tl.load(gates, inside, 0.0).to(tl.float32), tl.load(gates + WIDTH, inside, 0.0).to(tl.float32)
    tl.store(out + row * WIDTH + columns, narrow(gate / (1 + tl.exp(-gate)) * up, out.dtype.element_ty), inside)


def select(x: Tensor, rows: Tensor) -> Tensor:
    out = x.new_empty(len(rows), x.shape[1])
    if out.numel():
        _select[len(out), triton.cdiv(out.shape[1], SPAN)](x, rows, out, out.shape[1], SPAN)
    return out


@triton.jit
def _select(x: tl.tensor, rows: tl.tensor, out: tl.tensor, WIDTH: tl.constexpr, SPAN: tl.constexpr) -> None:
    row, columns = tl.program_id(0).to(tl.int64), tl.program_id(1) * SPAN + tl.arange(0, SPAN)
    values = tl.load(x + tl.load(rows + row).to(tl.int64) * WIDTH + columns, columns < WIDTH)
    tl.store(out + row * WIDTH + columns, values, columns < WIDTH)
