"""Times other tiles for the quantized matmul and for attention, and writes the fastest into a new tiles.json.

A tile is left out if its result differs, if it spills registers, or if its machine code has a wgmma hazard.
"""

import contextlib
import json
import os
from collections.abc import Callable, Iterator, Sequence
from functools import partial
from itertools import product
from typing import Any, NamedTuple
from unittest import mock

import torch
from torch import Tensor
from triton.errors import TritonError

from benchmarks.gpu import results, sass
from benchmarks.gpu.bench_ops import (
    DEVICE,
    DTYPE,
    HEAD_DIM,
    HEADS,
    MATRICES,
    REAL,
    batch_of,
    cache_for,
    copies,
    microseconds,
    ops_over,
    random,
)
from shardline_kernels.cuda.kernels import attention, matmul, tiles
from shardline_kernels.cuda.kernels.launching import Kernel, compile_all
from shardline_kernels.cuda.kernels.tiles import Target, Tile
from shardline_kernels.cuda.ops import CudaOps
from shardline_kernels.ops import Batch

SCHEMES = ("int4-128", "fp8", "int8", "int4-32") if REAL else ("int4-128",)
# By the rows that they are timed on. Each stands for all rows up to the next of ROW_STEPS.
FEW_ROWS = [(64, 2, 3), (64, 2, 6), (64, 4, 4), (128, 4, 4), (128, 4, 6)]
MATMUL_TILES = {rows: [Tile(max(rows, 8), *rest) for rest in FEW_ROWS] for rows in (1, 16, 32)}
MATMUL_TILES[128] = [Tile(32, 128, 4, 4), Tile(64, 64, 4, 3), Tile(64, 128, 8, 4), Tile(128, 128, 8, 3)]
DECODE_TILES = [Tile(16, keys, warps, stages) for keys, warps, stages in product((32, 64), (2, 4), (3, 5))]
PREFILL_TILES = [Tile(rows, keys, rows // 16, stages) for rows, keys, stages in product((64, 128), (64, 128), (3, 5))]
TOLERANCE = 0.01  # of a result's relative error


class Load(NamedTuple):
    """One use of a kernel. Each of its `runs` does the same work over other memory."""

    batch: Batch
    x: Tensor
    runs: Sequence[Callable[[CudaOps, Tensor], Tensor]]


class Search(NamedTuple):
    key: str
    kernel: Kernel
    candidates: Sequence[Tile]  # the present one first
    loads: Sequence[Load]


def time_sweep() -> None:
    target = Target(DTYPE, False, *DEVICE.activate())
    table = json.loads(tiles.SWEPT.read_text())
    for searches in _searches(target):
        _compile(searches)
        for search in searches:
            timings = {tile: _try(search, tile) for tile in dict.fromkeys(search.candidates)}
            results.append("tiles", key=search.key, microseconds={str(tuple(tile)): us for tile, us in timings.items()})
            if timed := {tile: us for tile, us in timings.items() if isinstance(us, float)}:
                best = min(timed, key=timed.__getitem__)
                before = timings[search.candidates[0]]
                results.report("tile", key=search.key, best=tuple(best), best_us=timed[best], before_us=before)
                table.setdefault(tiles.architecture(target.capability), {})[search.key] = best
                # A stand-in's table must not be taken for an A100's.
                file = results.folder() / (tiles.SWEPT.name if REAL else f"stand-in-{tiles.SWEPT.name}")
                file.write_text(json.dumps(table, indent=1, sort_keys=True) + "\n")


def _searches(target: Target) -> Iterator[list[Search]]:
    """In groups that are compiled together, the most useful first."""
    first, *others = SCHEMES
    yield list(_matmul_searches(target, first))
    yield list(_attention_searches(target))
    yield from (list(_matmul_searches(target, scheme)) for scheme in others)


def _matmul_searches(target: Target, scheme: str) -> Iterator[Search]:
    form = copies("out", scheme)[0].parts[0].format
    for rows, candidates in MATMUL_TILES.items() if REAL else [(1, MATMUL_TILES[1][:1])]:
        loads = [
            Load(Batch.alone([0]), random(rows, inputs), [partial(_linear, each) for each in copies(name, scheme)])
            for name, (_, inputs) in MATRICES.items()
        ]
        present = tiles.plan_matmul(target, form, rows, 1, 1).tile
        yield Search(tiles.matmul_key(form, rows), matmul._matmul, [present, *candidates], loads)


def _attention_searches(target: Target) -> Iterator[Search]:
    decodes = [(4, 16_384, 1), (64, 1024, 1)] if REAL else [(1, 2, 1)]
    prefills = [(1, 512, 512), (1, 8192, 1024)] if REAL else [(1, 2, 2)]
    for decode, sizes, candidates in ((True, decodes, DECODE_TILES), (False, prefills, PREFILL_TILES)):
        loads = [
            Load(batch, random(len(batch.tokens), HEADS * HEAD_DIM), [partial(_attention, cache_for(batch))])
            for batch in (batch_of(*size) for size in sizes)
        ]
        present, others = tiles.attention_tile(target, HEAD_DIM, DTYPE, decode), candidates[: None if REAL else 1]
        yield Search(tiles.attention_key(HEAD_DIM, decode), attention._attend, [present, *others], loads)


def _linear(matrix: Any, ops: CudaOps, x: Tensor) -> Tensor:
    return ops.linear(x, matrix)


def _attention(cache: Tensor, ops: CudaOps, x: Tensor) -> Tensor:
    return ops.attention(x, cache, HEAD_DIM**-0.5)


def _compile(searches: Sequence[Search]) -> None:
    meta = torch.device("meta")

    def launch_all() -> None:
        for search in searches:
            for tile, load in product(search.candidates, search.loads):
                load.runs[0](ops_over(load.batch, {search.key: tile}, meta), load.x.to(meta))

    with contextlib.suppress(TritonError, RuntimeError):  # a tile that does not compile fails again as it is tried
        compile_all(launch_all, len(os.sched_getaffinity(0)))


def _try(search: Search, tile: Tile) -> float | str:
    """Its microseconds over all the loads, or why it is left out."""
    total, launch, binaries = 0.0, search.kernel.function.run, []
    for batch, x, runs in search.loads:
        ops, expected = ops_over(batch, {search.key: tile}), runs[0](ops_over(batch), x).float()
        try:
            with mock.patch.object(search.kernel.function, "run", lambda *a, **k: binaries.append(launch(*a, **k))):
                result = runs[0](ops, x)
        except (TritonError, RuntimeError) as error:
            return f"failed: {str(error)[-200:]}"
        if not (result - expected).norm() <= TOLERANCE * expected.norm():
            return "wrong"
        total += microseconds([partial(run, ops, x) for run in runs])
    for binary in filter(None, set(binaries)):  # the interpreter has none
        if sass.resources(binary)["stack"]:
            return "spills"
        if sass.kernel_hazards(binary):
            return "has a wgmma hazard"
    return total
