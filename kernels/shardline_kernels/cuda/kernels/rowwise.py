"""The ops that treat each row alone. Tensors are contiguous, and arithmetic is in float32.

The only sums are RMSNorm's: one program reduces a row, in an order that the row's width fixes.
"""

import torch
import triton
import triton.language as tl
from torch import Tensor

from shardline_kernels.cuda.kernels.dequantize import (
    PANEL,
    RUN,
    STRIP,
    bits_of,
    format_string,
    load_weights,
    panel_sizes,
)
from shardline_kernels.cuda.kernels.launching import Kernel
from shardline_kernels.cuda.kernels.layout import Part
from shardline_kernels.cuda.kernels.pdl import pdl_trigger, pdl_trigger_and_wait, pdl_wait
from shardline_kernels.cuda.kernels.precision import round_to, tanh
from shardline_kernels.cuda.kernels.tiles import Target
from shardline_kernels.ops import ABSENT, Activation, QkNorms

SPAN = 1024  # columns in a program: 16 bytes for each thread of four warps
ABSENT_LOGIT = tl.constexpr(ABSENT)


def embed(tokens: Tensor, table: Part, first_token: int, dtype: torch.dtype) -> Tensor:
    out = tokens.new_empty(len(tokens), table.inputs, dtype=dtype)
    if not table.outputs:
        return out.zero_()
    if out.numel():
        _embed[len(out), triton.cdiv(table.inputs, SPAN)](
            tokens, table.data, table.scales, out, first_token, table.outputs, table.inputs, table.offset,
            table.strips, format_string(table.format), SPAN,
        )  # fmt: skip
    return out


@Kernel
@triton.jit(do_not_specialize=["first_token", "held", "strips"])
def _embed(
    tokens: tl.tensor, data: tl.tensor, scales: tl.tensor, out: tl.tensor,
    first_token: tl.tensor, held: tl.tensor, width: tl.tensor, offset: tl.tensor, strips: tl.tensor,
    FORMAT: tl.constexpr, SPAN: tl.constexpr,
) -> None:  # fmt: skip
    row, columns = tl.program_id(0).to(tl.int64), tl.program_id(1) * SPAN + tl.arange(0, SPAN)
    index = (tl.load(tokens + row) - first_token).to(tl.int64)
    found = (columns < width) & (index >= 0) & (index < held)
    if bits_of(FORMAT) == 0:
        values = tl.load(data + index * width + columns, found, 0.0).to(tl.float32)
    else:
        index, padded = tl.minimum(tl.maximum(index, 0), held - 1), tl.minimum(columns, width - 1) + offset
        panel, lane, lanes = index // PANEL, index % PANEL, padded % RUN
        panel_words, panel_scales = panel_sizes(strips, FORMAT)
        words, factors = data + panel * panel_words + lane * RUN + lanes, scales + panel * panel_scales + lane
        weights = load_weights(
            words, factors, strips, padded // STRIP, padded % STRIP // RUN, lanes, FORMAT, tl.float32
        )
        values = tl.where(found, weights, 0.0)
    tl.store(out + row * width + columns, round_to(values, out.dtype.element_ty), columns < width)


def add_norm(x: Tensor | None, residual: Tensor, weight: Tensor, eps: float, target: Target) -> Tensor:
    out = torch.empty_like(residual)
    if out.numel():
        span = triton.next_power_of_2(out.shape[1])
        warps = min(max(span // 512, 1), 16)
        _add_norm[(len(out),)](
            residual, x, weight, out, eps, out.shape[1], span, num_warps=warps, launch_pdl=target.use_pdl
        )
    return out


@Kernel
@triton.jit
def _add_norm(
    residual: tl.tensor, x: tl.tensor | None, weight: tl.tensor, out: tl.tensor, eps: tl.tensor,
    WIDTH: tl.constexpr, SPAN: tl.constexpr,
) -> None:  # fmt: skip
    columns = tl.arange(0, SPAN)
    places, inside = tl.program_id(0).to(tl.int64) * WIDTH + columns, columns < WIDTH
    pdl_trigger()
    gamma = tl.load(weight + columns, inside, 0.0)
    pdl_wait()
    total = tl.load(residual + places, inside, 0.0).to(tl.float32)
    if x is not None:
        kept = round_to(total + tl.load(x + places, inside, 0.0).to(tl.float32), out.dtype.element_ty)
        tl.store(residual + places, kept, inside)
        total = kept.to(tl.float32)
    normed = total * tl.rsqrt(tl.sum(total * total) / WIDTH + eps) * gamma
    tl.store(out + places, round_to(normed, out.dtype.element_ty), inside)


def qk_squares(qkv: Tensor, queries: int, keys: int) -> Tensor:
    out = qkv.new_empty(len(qkv), 2, dtype=torch.float32)
    if not qkv.numel():
        return out.zero_()
    _qk_squares[len(out), 2](qkv, out, qkv.shape[1], queries, keys, triton.next_power_of_2(max(queries, keys)))
    return out


@Kernel
@triton.jit
def _qk_squares(
    qkv: tl.tensor, out: tl.tensor, WIDTH: tl.constexpr, QUERIES: tl.constexpr, KEYS: tl.constexpr, SPAN: tl.constexpr
) -> None:
    row, half, columns = tl.program_id(0).to(tl.int64), tl.program_id(1), tl.arange(0, SPAN)
    x = tl.load(qkv + row * WIDTH + half * QUERIES + columns, columns < tl.where(half == 0, QUERIES, KEYS), 0.0)
    tl.store(out + 2 * row + half, tl.sum(x.to(tl.float32) * x.to(tl.float32)))


def qk_norm(qkv: Tensor, squares: Tensor, norms: QkNorms, counts: tuple[int, int]) -> None:
    if qkv.numel():
        queries, keys = len(norms.query), len(norms.key)
        grid = len(qkv), triton.cdiv(queries + keys, SPAN)
        _qk_norm[grid](qkv, squares, *norms[:3], qkv.shape[1], queries, keys, *counts, SPAN)


@Kernel
@triton.jit
def _qk_norm(
    qkv: tl.tensor, squares: tl.tensor, query_norm: tl.tensor, key_norm: tl.tensor, eps: tl.tensor,
    WIDTH: tl.constexpr, QUERIES: tl.constexpr, KEYS: tl.constexpr, ALL_QUERIES: tl.constexpr, ALL_KEYS: tl.constexpr,
    SPAN: tl.constexpr,
) -> None:  # fmt: skip
    row, columns = tl.program_id(0).to(tl.int64), tl.program_id(1) * SPAN + tl.arange(0, SPAN)
    places, inside, query = qkv + row * WIDTH + columns, columns < QUERIES + KEYS, columns < QUERIES
    gamma = tl.load(query_norm + columns, query, 0.0) + tl.load(key_norm + columns - QUERIES, inside & ~query, 0.0)
    mean = tl.where(query, tl.load(squares + 2 * row) / ALL_QUERIES, tl.load(squares + 2 * row + 1) / ALL_KEYS)
    normed = tl.load(places, inside, 0.0).to(tl.float32) * tl.rsqrt(mean + eps) * gamma
    tl.store(places, round_to(normed, qkv.dtype.element_ty), inside)


def act_and_mul(gate_up: Tensor, activation: Activation, target: Target, weights: Tensor | None = None) -> Tensor:
    """Computes activation(gate) * up. With float32 `weights` [rows], each row is first multiplied by its own."""
    out = gate_up.new_empty(len(gate_up), gate_up.shape[1] // 2)
    if out.numel():
        function = (activation, 0.0, 0.0) if isinstance(activation, str) else ("clamped_swiglu", *activation)
        _act_and_mul[len(out), triton.cdiv(out.shape[1], SPAN)](
            gate_up, weights, out, *function, out.shape[1], SPAN, launch_pdl=target.use_pdl
        )
    return out


@Kernel
@triton.jit
def _act_and_mul(
    gate_up: tl.tensor, weights: tl.tensor | None, out: tl.tensor, ACTIVATION: tl.constexpr, ALPHA: tl.constexpr,
    LIMIT: tl.constexpr, WIDTH: tl.constexpr, SPAN: tl.constexpr,
) -> None:  # fmt: skip
    row, columns = tl.program_id(0).to(tl.int64), tl.program_id(1) * SPAN + tl.arange(0, SPAN)
    gates, inside = gate_up + row * 2 * WIDTH + columns, columns < WIDTH
    pdl_trigger_and_wait()
    gate, up = tl.load(gates, inside, 0.0).to(tl.float32), tl.load(gates + WIDTH, inside, 0.0).to(tl.float32)
    if weights is not None:
        weight = tl.load(weights + row)
        gate, up = gate * weight, up * weight
    if ACTIVATION == "silu":
        activated = gate / (1 + tl.exp(-gate))
    elif ACTIVATION == "gelu_tanh":  # (1 + tanh(z)) / 2 is the sigmoid of 2z
        activated = gate / (1 + tl.exp(-1.59576912 * (gate + 0.044715 * gate * gate * gate)))
    elif ACTIVATION == "clamped_swiglu":  # unlike a clamp, `where` keeps NaN
        gate = tl.where(gate > LIMIT, LIMIT, gate)
        up = tl.where(up > LIMIT, LIMIT, tl.where(up < -LIMIT, -LIMIT, up)) + 1
        activated = gate / (1 + tl.exp(-ALPHA * gate))
    tl.store(out + row * WIDTH + columns, round_to(activated * up, out.dtype.element_ty), inside)


def softcap(logits: Tensor, cap: float) -> None:
    if logits.numel():
        _softcap[len(logits), triton.cdiv(logits.shape[1], SPAN)](logits, float(cap), logits.shape[1], SPAN)


@Kernel
@triton.jit
def _softcap(logits: tl.tensor, cap: tl.tensor, width: tl.tensor, SPAN: tl.constexpr) -> None:
    row, columns = tl.program_id(0).to(tl.int64), tl.program_id(1) * SPAN + tl.arange(0, SPAN)
    places, inside = logits + row * width + columns, columns < width
    x = tl.load(places, inside, 0.0)
    tl.store(places, tl.where(x == ABSENT_LOGIT, x, cap * tanh(x / cap)), inside)


def select(x: Tensor, rows: Tensor) -> Tensor:
    out = x.new_empty(len(rows), x.shape[1])
    if out.numel():
        _select[len(out), triton.cdiv(out.shape[1], SPAN)](x, rows, out, out.shape[1], SPAN)
    return out


@Kernel
@triton.jit
def _select(x: tl.tensor, rows: tl.tensor, out: tl.tensor, WIDTH: tl.constexpr, SPAN: tl.constexpr) -> None:
    row, columns = tl.program_id(0).to(tl.int64), tl.program_id(1) * SPAN + tl.arange(0, SPAN)
    values = tl.load(x + tl.load(rows + row).to(tl.int64) * WIDTH + columns, columns < WIDTH)
    tl.store(out + row * WIDTH + columns, values, columns < WIDTH)


def rearrange(x: Tensor, sources: Tensor, target: Target, picks: Tensor | None = None, width: int = 0) -> Tensor:
    """Returns x[:, sources], with zeros for -1, which is act-order's permutation of the activations.

    With `picks`, the result has a row of `width` for each pair, and sources is grouped_matmul.py's table of them.
    """
    out = x.new_empty((len(x), len(sources)) if picks is None else (len(picks), width))
    if out.numel():
        _rearrange[len(out), triton.cdiv(out.shape[1], SPAN)](
            x, sources, picks, out, x.shape[1], out.shape[1], len(out) // len(x), SPAN, launch_pdl=target.use_pdl
        )
    return out


@Kernel
@triton.jit
def _rearrange(
    x: tl.tensor, sources: tl.tensor, picks: tl.tensor | None, out: tl.tensor, x_width: tl.tensor, width: tl.tensor,
    sharing: tl.tensor, SPAN: tl.constexpr,
) -> None:  # fmt: skip
    row, columns = tl.program_id(0).to(tl.int64), tl.program_id(1) * SPAN + tl.arange(0, SPAN)
    pdl_trigger_and_wait()
    if picks is None:
        source = tl.load(sources + columns, columns < width, -1)
    else:
        entry = sources + 2 * tl.load(picks + row)
        source = tl.load(tl.load(entry).to(tl.pointer_type(tl.int32)) + columns, columns < tl.load(entry + 1), -1)
    values = tl.load(x + row // sharing * x_width + source, source >= 0, 0.0)
    tl.store(out + row * width + columns, values, columns < width)
