"""Measures what this machine's memory and cores can do at best, with the kernels' own instructions and threads."""

import time
from collections.abc import Callable
from functools import partial
from itertools import product

import torch

from shardline_kernels.ceilings import Ceilings
from shardline_kernels.cpu import _native
from shardline_kernels.cpu._native import Format
from shardline_kernels.cpu.layout import Arena

FORMATS = {
    "float32": Format.f32,
    "float16": Format.f16,
    "bfloat16": Format.bf16,
    "int8": Format.int8,
    "int4": Format.int4,
}
MEMORY_BYTES = 1 << 30  # larger than any cache
SUSTAIN_SECONDS = 1.0  # a shared machine's bandwidth comes in bursts, which no decode could hold
ROUNDS = 2_000_000


def measure_ceilings(backend: str, threads: int) -> Ceilings:
    """A back end that is not native is held against the best that is."""
    name = backend.removeprefix("cpu-") if backend.startswith("cpu-") else _native.instruction_sets()[0]
    processor = _native.Processor(name, threads, spin=True)
    memory = Arena().take((MEMORY_BYTES,), torch.uint8).fill_(1).numpy()
    reads = [partial(processor.read_memory, memory, *way) for way in product((1, 2, 4, 8), (True, False))]
    fastest = max(reads, key=_best_rate)  # by the number of streams, and whether it prefetches
    began, read = time.perf_counter(), 0
    while (seconds := time.perf_counter() - began) < SUSTAIN_SECONDS:
        read += fastest()
    arithmetic = {name: _best_rate(partial(processor.multiply_only, kind, ROUNDS)) for name, kind in FORMATS.items()}
    return Ceilings(read / seconds, arithmetic)


def _best_rate(work: Callable[[], float]) -> float:
    rates = []
    for _ in range(3):
        began = time.perf_counter()
        rates.append(work() / (time.perf_counter() - began))
    return max(rates)
