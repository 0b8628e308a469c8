"""Times each kernel beside its counterpart in torch. The autotuner's own timings are in the models' results."""

import os
from collections.abc import Callable, Iterator, Sequence
from functools import partial
from itertools import product
from typing import NamedTuple

import numpy as np
import torch
from torch import Tensor
from torch.nn import functional

from benchmarks.gpu import bench_ops, results
from benchmarks.gpu.bench_ops import (
    DEVICE,
    HEAD_DIM,
    HEADS,
    HIDDEN,
    KV_HEADS,
    MATRICES,
    MLP,
    QKV,
    REAL,
    VOCABULARY,
    batch_of,
    cache_for,
    copies,
    microseconds,
    ops_over,
    packed,
    random,
)
from shardline_kernels.cuda.kernels import sampling
from shardline_kernels.cuda.kernels.launching import compile_all
from shardline_kernels.ops import NO_STATE, Batch, Expert, Experts
from shardline_kernels.quantized import FP8
from shardline_kernels.recurrent import DeltaRule, Ssm

Work = Callable[[], object]

SCHEMES = ("int4-128", "int4-32", "int8", "fp8")
ROWS = (1, 16, 64, 256) if REAL else (1,)
ATTENTIONS = [(1, 16_384, 1), (16, 2048, 1), (256, 2048, 1), (1, 512, 512), (1, 4096, 4096)] if REAL else [(1, 16, 1)]
RECURRENCES = [(1, 1), (16, 1), (256, 1), (1, 512), (1, 4096)] if REAL else [(1, 2)]  # sequences, and the rows of each


class Case(NamedTuple):
    kernel: str
    size: str
    ours: Sequence[Work]  # the same work over different memory, if one's would stay in the L2 cache
    counterparts: dict[str, Sequence[Work]]
    nbytes: int = 0  # that ours must read


def time_kernels() -> None:
    _compile_matmuls()
    failures = 0
    kinds = _matmuls, _attentions, _recurrences, _experts, _rows, _samplings
    for case in (case for cases in kinds for case in cases()):
        figures: dict[str, float | str] = {}
        for name, works in {"ours": case.ours, **case.counterparts}.items():
            try:
                figures[f"{name}_us"] = microseconds(works)
            except (RuntimeError, ValueError) as error:  # torch lacks some of them on some GPUs
                figures[f"{name}_us"] = f"failed: {str(error).partition(chr(10))[0]}"
                failures += name == "ours"
        if case.nbytes and isinstance(ours := figures["ours_us"], float):
            figures["ours_gb_per_second"] = case.nbytes / ours / 1e3
        results.report("kernel", kernel=case.kernel, size=case.size, **figures)
    if failures:
        raise SystemExit(f"{failures} of our kernels failed")


def _compile_matmuls() -> None:
    """Side by side, since they are most of the variants."""
    ops = ops_over(Batch.alone([0]), place=(meta := torch.device("meta")))

    def launch_all() -> None:
        for scheme, rows in product(SCHEMES, ROWS):
            ops.linear(torch.empty(rows, HIDDEN, dtype=bench_ops.DTYPE, device=meta), copies("out", scheme)[0])

    compile_all(launch_all, len(os.sched_getaffinity(0)))


def _matmuls() -> Iterator[Case]:
    ops = ops_over(Batch.alone([0]))
    for name, scheme, rows in product(MATRICES, SCHEMES, ROWS):
        x, matrices = random(rows, MATRICES[name][1]), copies(name, scheme)
        counterparts: dict[str, Sequence[Work]] = {
            "cublas_bfloat16": [partial(torch.mm, x, plain.parts[0].data.T) for plain in copies(name, "none")]
        }
        words = [matrix.parts[0].data for matrix in matrices]  # only their size matters to torch's kernels
        if scheme == "fp8":
            counterparts["scaled_mm"] = [partial(_scaled_mm(x, MATRICES[name][0]), each) for each in words]
        elif scheme.startswith("int4"):
            counterparts["int4pack_mm"] = [
                partial(_int4pack_mm(x, MATRICES[name][0], int(scheme[5:])), each) for each in words
            ]
        ours = [partial(ops.linear, x, matrix) for matrix in matrices]
        yield Case(f"matmul {scheme}", f"{name}, {rows} rows", ours, counterparts, matrices[0].nbytes)


def _scaled_mm(x: Tensor, outputs: int) -> Callable[[Tensor], Tensor]:
    """With activations that are already FP8."""
    codes, scales = x.to(FP8), (x.new_ones(len(x), 1).float(), x.new_ones(1, outputs).float())
    return lambda words: torch._scaled_mm(codes, words.view(FP8).view(outputs, -1).T, *scales, out_dtype=x.dtype)


def _int4pack_mm(x: Tensor, outputs: int, group: int) -> Callable[[Tensor], Tensor]:
    scales = random(x.shape[1] // group, outputs, 2)
    return lambda words: torch._weight_int4pack_mm(
        x, words.view(torch.int32).view(outputs // 8, -1, 32, 4), group, scales
    )


def _attentions() -> Iterator[Case]:
    """SDPA reads keys that lie in one piece."""
    for sequences, context, rows in ATTENTIONS:
        batch = batch_of(sequences, context, rows)
        q, queries = random(sequences * rows, HEADS * HEAD_DIM), random(sequences, HEADS, rows, HEAD_DIM)
        caches = [
            cache_for(batch) for _ in range(1 + bench_ops.UNCACHED_BYTES // cache_for(batch).nbytes * (rows == 1))
        ]
        sdpa = partial(functional.scaled_dot_product_attention, queries, is_causal=rows > 1, enable_gqa=True)
        theirs = [partial(sdpa, *cache.view(2, sequences, KV_HEADS, context, HEAD_DIM)) for cache in caches]
        ours = [partial(ops_over(batch).attention, q, cache, HEAD_DIM**-0.5) for cache in caches]
        yield Case("attention", f"{sequences} x {rows} of {context} tokens", ours, {"sdpa": theirs}, caches[0].nbytes)


def _recurrences() -> Iterator[Case]:
    """In Qwen3.5-35B-A3B's and Nemotron 3 Nano's sizes. torch has no such kernels. The bytes are the state's."""
    heads, dim = (32, 128) if REAL else (2, 4)
    rates, channels = -torch.ones(2 * heads, device=DEVICE.place), 2 * heads * dim
    rule = DeltaRule(heads // 2, dim, dim, rates[:heads], rates[:heads])
    ssm = Ssm(max(heads // 4, 1), dim // 2, dim, rates, rates, rates, (0.0, torch.inf))
    weight = random(channels, 4, dtype=torch.float32)
    for sequences, rows in RECURRENCES:
        slots, targets = np.arange(sequences, dtype=np.int32), np.full((sequences, rows), NO_STATE, np.int32)
        targets[:, -1] = slots
        ops = ops_over(batch_of(sequences, rows, rows)._replace(state_sources=slots, state_targets=targets.ravel()))
        x, xbc = (random(targets.size, width) for width in (channels, (heads + 2 * ssm.groups) * dim))
        gates = random(targets.size, 2 * heads, dtype=torch.float32)
        for kernel, width, op in [
            ("causal_conv", 3 * channels, partial(ops.causal_conv, x, weight, None, True)),
            ("gated_delta", rule.state_width, partial(ops.gated_delta, x, gates, rule)),
            ("selective_scan", ssm.state_width, partial(ops.selective_scan, xbc, gates, ssm)),
        ]:
            count = 1 + min(bench_ops.UNCACHED_BYTES // (4 * sequences * width), 100) * (rows == 1)
            states = random(count, sequences, width, dtype=torch.float32)
            ours = [partial(op, state) for state in states]
            yield Case(kernel, f"{sequences} x {rows} rows", ours, {}, 2 * states[0].nbytes)


def _experts() -> Iterator[Case]:
    """In Qwen3-30B-A3B's sizes. torch is given tokens that are already sorted, and sums nothing."""
    count, chosen, hidden, width = (128, 8, 2048, 768) if REAL else (2, 1, 32, 32)
    experts = [Expert(packed(2 * width, hidden, "none"), packed(hidden, width, "none")) for _ in range(count)]
    gate_up, down = random(count, 2 * width, hidden).mT, random(count, hidden, width).mT

    def grouped_mm(pairs: Tensor, ends: Tensor) -> Tensor:
        return torch._grouped_mm(_gated_silu(torch._grouped_mm(pairs, gate_up, ends)), down, ends)

    ops = ops_over(Batch.alone([0]))
    for rows in (*ROWS, *[4096] * REAL):
        scores = random(rows, count, dtype=torch.float32)
        ends = scores.topk(chosen).indices.flatten().bincount(minlength=count).cumsum(0).int()
        ours = partial(ops.experts, random(rows, hidden), scores, Experts(experts, chosen, True, "silu"), None)
        yield Case(
            "experts",
            f"{rows} rows",
            [ours],
            {"grouped_mm": [partial(grouped_mm, random(rows * chosen, hidden), ends)]},
        )


def _rows() -> Iterator[Case]:
    gains, table = random(HIDDEN, dtype=torch.float32), packed(VOCABULARY, HIDDEN, "none")
    for rows in (*ROWS[::2], *[4096] * REAL):
        ops, cache = ops_over(batch := batch_of(1, rows, rows)), cache_for(batch)
        x, residual, gate_up, qkv = (random(rows, width) for width in (HIDDEN, HIDDEN, 2 * MLP, QKV))
        rope, tokens = random(rows, HEAD_DIM, dtype=torch.float32), torch.arange(rows, device=DEVICE.place)
        for kernel, ours, theirs in [
            ("embed", partial(ops.embed, table, 0), partial(functional.embedding, tokens, table.parts[0].data)),
            ("add_norm", partial(ops.add_norm, x, residual, gains, 1e-5), partial(_add_norm, x, residual, gains.to(x))),
            ("gated_silu", partial(ops.act_and_mul, gate_up, "silu"), partial(_gated_silu, gate_up)),
            ("store_kv", partial(ops.store_kv, qkv, rope, cache), partial(_store_kv, qkv, rope.to(x), cache, tokens)),
        ]:
            yield Case(kernel, f"{rows} rows", [ours], {"torch": [theirs]})


def _samplings() -> Iterator[Case]:
    for rows in ROWS[::2]:
        logits = 3 * random(rows, VOCABULARY, dtype=torch.float32)
        keys = torch.arange(rows, dtype=torch.int32, device=DEVICE.place)[:, None].repeat(1, 3)
        for kernel, top_p in (("draw", 1.0), ("draw with top_p", 0.9)):
            settings = logits.new_tensor([1.0, top_p, 0.0, -torch.inf]).repeat(rows, 1)
            ours = partial(sampling.sample, logits, keys, settings, keys.new_empty(rows))
            yield Case(kernel, f"{rows} rows", [ours], {"torch": [partial(_draw, logits, top_p)]})
        yield Case(
            "summarize",
            f"{rows} rows",
            [partial(sampling.softmax_stats, logits)],
            {"torch": [partial(logits.logsumexp, 1)]},
        )


def _add_norm(x: Tensor, residual: Tensor, gains: Tensor) -> Tensor:
    return functional.rms_norm(residual.add_(x), gains.shape, gains, 1e-5)


def _gated_silu(gate_up: Tensor) -> Tensor:
    gate, up = gate_up.chunk(2, -1)
    return functional.silu(gate) * up


def _store_kv(qkv: Tensor, rope: Tensor, cache: Tensor, slots: Tensor) -> Tensor:
    heads, (cos, sin) = qkv.view(len(qkv), -1, HEAD_DIM), rope[:, None].chunk(2, -1)
    low, high = heads[:, :-KV_HEADS].chunk(2, -1)
    rotated = torch.cat([low * cos - high * sin, high * cos + low * sin], -1)
    cache.view(-1, 2 * KV_HEADS, HEAD_DIM).index_copy_(
        0, slots, torch.cat([rotated[:, HEADS:], heads[:, -KV_HEADS:]], 1)
    )
    return rotated[:, :HEADS]


def _draw(logits: Tensor, top_p: float) -> Tensor:
    chances = logits.softmax(-1)
    if top_p < 1:
        chances = chances.sort(descending=True).values
        chances = chances.masked_fill(chances.cumsum(-1) - chances > top_p, 0)
    return (chances / torch.empty_like(chances).exponential_()).argmax(-1)
