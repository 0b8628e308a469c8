"""The ops that treat each row alone. Tensors are contiguous, and arithmetic is in float32.

The only sums are the norms': one program reduces a row or a group of its columns, in an order that their number fixes.
"""

import numpy as np
import torch
import triton
import triton.language as tl
from numpy.typing import NDArray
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
from shardline_kernels.ops import ABSENT, UNGATED, Activation, QkNorms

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


def embed_images(x: Tensor, rows: Tensor, embeddings: NDArray[np.float32], add: bool) -> None:
    """Stores or adds the host's embeddings [len(rows), hidden] in those rows of x. No graph can hold that copy."""
    staged = torch.empty(embeddings.shape, dtype=torch.float32, pin_memory=x.is_cuda)  # or the copy would wait
    staged.numpy()[...] = embeddings
    values, index = staged.to(x.device, non_blocking=True), rows.long()
    if add:
        values += x.index_select(0, index)
    x.index_copy_(0, index, values.to(x.dtype))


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
    total = _add_to_residual(residual, x, places, inside)
    normed = total * tl.rsqrt(tl.sum(total * total) / WIDTH + eps) * gamma
    tl.store(out + places, round_to(normed, out.dtype.element_ty), inside)


def add_layer_norm(
    x: Tensor | None, residual: Tensor, weight: Tensor, bias: Tensor | None, eps: float, target: Target
) -> Tensor:
    out = torch.empty_like(residual)
    if out.numel():
        span = triton.next_power_of_2(out.shape[1])
        warps = min(max(span // 512, 1), 16)
        _add_layer_norm[(len(out),)](
            residual, x, weight, bias, out, eps, out.shape[1], span, num_warps=warps, launch_pdl=target.use_pdl
        )
    return out


@Kernel
@triton.jit
def _add_layer_norm(
    residual: tl.tensor, x: tl.tensor | None, weight: tl.tensor, bias: tl.tensor | None, out: tl.tensor,
    eps: tl.tensor, WIDTH: tl.constexpr, SPAN: tl.constexpr,
) -> None:  # fmt: skip
    columns = tl.arange(0, SPAN)
    places, inside = tl.program_id(0).to(tl.int64) * WIDTH + columns, columns < WIDTH
    pdl_trigger_and_wait()
    total = _add_to_residual(residual, x, places, inside)
    centered = tl.where(inside, total - tl.sum(total) / WIDTH, 0.0)
    normed = centered * tl.rsqrt(tl.sum(centered * centered) / WIDTH + eps) * tl.load(weight + columns, inside, 0.0)
    if bias is not None:
        normed += tl.load(bias + columns, inside, 0.0)
    tl.store(out + places, round_to(normed, out.dtype.element_ty), inside)


@triton.jit
def _add_to_residual(residual: tl.tensor, x: tl.tensor | None, places: tl.tensor, inside: tl.tensor) -> tl.tensor:
    """Returns the sum as it was stored, in float32."""
    total = tl.load(residual + places, inside, 0.0).to(tl.float32)
    if x is not None:
        kept = round_to(total + tl.load(x + places, inside, 0.0).to(tl.float32), residual.dtype.element_ty)
        tl.store(residual + places, kept, inside)
        total = kept.to(tl.float32)
    return total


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
    """Computes `Ops.act_and_mul`. With float32 `weights` [rows], each row is first multiplied by its own."""
    gated = activation not in UNGATED
    out = gate_up.new_empty(len(gate_up), gate_up.shape[1] // (1 + gated))
    if out.numel():
        named = isinstance(activation, str)
        function = (str(activation).removeprefix("ungated_"), 0.0, 0.0) if named else ("clamped_swiglu", *activation)
        _act_and_mul[len(out), triton.cdiv(out.shape[1], SPAN)](
            gate_up, weights, out, *function, gated, out.shape[1], SPAN, launch_pdl=target.use_pdl
        )
    return out


@Kernel
@triton.jit
def _act_and_mul(
    gate_up: tl.tensor, weights: tl.tensor | None, out: tl.tensor, ACTIVATION: tl.constexpr, ALPHA: tl.constexpr,
    LIMIT: tl.constexpr, GATED: tl.constexpr, WIDTH: tl.constexpr, SPAN: tl.constexpr,
) -> None:  # fmt: skip
    row, columns = tl.program_id(0).to(tl.int64), tl.program_id(1) * SPAN + tl.arange(0, SPAN)
    gates, inside = gate_up + row * (2 * WIDTH if GATED else WIDTH) + columns, columns < WIDTH
    pdl_trigger_and_wait()
    weight = 1.0 if weights is None else tl.load(weights + row)
    gate = tl.load(gates, inside, 0.0).to(tl.float32) * weight
    up = tl.load(gates + WIDTH, inside, 0.0).to(tl.float32) * weight if GATED else 1.0
    if ACTIVATION == "clamped_swiglu":  # unlike a clamp, `where` keeps NaN
        gate = tl.where(gate > LIMIT, LIMIT, gate)
        up = tl.where(up > LIMIT, LIMIT, tl.where(up < -LIMIT, -LIMIT, up)) + 1
        activated = gate / (1 + tl.exp(-ALPHA * gate))
    else:
        activated = activate(gate, ACTIVATION)
    tl.store(out + row * WIDTH + columns, round_to(activated * up, out.dtype.element_ty), inside)


@triton.jit
def activate(x: tl.tensor, ACTIVATION: tl.constexpr) -> tl.tensor:
    """Applies the activation of that name to float32."""
    if ACTIVATION == "silu":
        x /= 1 + tl.exp(-x)
    elif ACTIVATION == "gelu":
        x *= (1 + tl.erf(x * 0.70710678)) / 2
    elif ACTIVATION == "relu":
        x = tl.where(x < 0, 0.0, x)
    elif ACTIVATION == "gelu_tanh":  # (1 + tanh(z)) / 2 is the sigmoid of 2z
        x /= 1 + tl.exp(-1.59576912 * (x + 0.044715 * x * x * x))
    elif ACTIVATION == "relu2":
        x = tl.where(x < 0, 0.0, x * x)
    elif ACTIVATION == "sigmoid":
        x = 1 / (1 + tl.exp(-x))
    else:
        tl.static_assert(ACTIVATION == "identity", "the activation is unknown")
    return x


def gate(x: Tensor, gates: Tensor, first: int, activation: str, target: Target) -> None:
    if x.numel():
        _gate[len(x), triton.cdiv(x.shape[1], SPAN)](
            x, gates, activation, x.shape[1], gates.shape[1], first, SPAN, launch_pdl=target.use_pdl
        )


@Kernel
@triton.jit
def _gate(
    x: tl.tensor, gates: tl.tensor, ACTIVATION: tl.constexpr, WIDTH: tl.constexpr, GATES: tl.constexpr,
    FIRST: tl.constexpr, SPAN: tl.constexpr,
) -> None:  # fmt: skip
    row, columns = tl.program_id(0).to(tl.int64), tl.program_id(1) * SPAN + tl.arange(0, SPAN)
    places, inside = x + row * WIDTH + columns, columns < WIDTH
    pdl_trigger_and_wait()
    factors = activate(tl.load(gates + row * GATES + FIRST + columns, inside, 0.0).to(tl.float32), ACTIVATION)
    tl.store(places, round_to(tl.load(places, inside, 0.0).to(tl.float32) * factors, x.dtype.element_ty), inside)


def group_norm(x: Tensor, weight: Tensor, size: int, eps: float, target: Target) -> None:
    if x.numel():
        span = triton.next_power_of_2(size)
        at_once = max(SPAN // span, 1)  # so that no two warps hold the same number, which one might overwrite
        _group_norm[len(x), triton.cdiv(x.shape[1], at_once * size)](
            x, weight, eps, x.shape[1], size, at_once, span,
            num_warps=min(max(span // 512, 4), 16), launch_pdl=target.use_pdl,
        )  # fmt: skip


@Kernel
@triton.jit
def _group_norm(
    x: tl.tensor, weight: tl.tensor, eps: tl.tensor, WIDTH: tl.constexpr, SIZE: tl.constexpr, AT_ONCE: tl.constexpr,
    SPAN: tl.constexpr,
) -> None:  # fmt: skip
    groups, lanes = tl.program_id(1) * AT_ONCE + tl.arange(0, AT_ONCE)[:, None], tl.arange(0, SPAN)[None, :]
    columns, inside = groups * SIZE + lanes, (groups < WIDTH // SIZE) & (lanes < SIZE)
    places = x + tl.program_id(0).to(tl.int64) * WIDTH + columns
    pdl_trigger()
    gamma = tl.load(weight + columns, inside, 0.0)
    pdl_wait()
    values = tl.load(places, inside, 0.0).to(tl.float32)
    normed = values * tl.rsqrt(tl.sum(values * values, 1, keep_dims=True) / SIZE + eps) * gamma
    tl.store(places, round_to(normed, x.dtype.element_ty), inside)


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
