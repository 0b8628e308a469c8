"""Measures a machine's peak memory bandwidth and arithmetic rate, which give a benchmark its roofline."""

import time
from collections.abc import Callable
from dataclasses import dataclass
from functools import partial
from itertools import product

import torch

from shardline_kernels.cuda.device import Device

MEMORY_BYTES = 1 << 30  # larger than any cache
SUSTAIN_SECONDS = 1.0  # a shared machine's bandwidth comes in bursts, which no decode could hold
ROUNDS = 2_000_000


@dataclass(frozen=True)
class Peaks:
    """A machine's best rates of reading memory and of multiplying."""

    bytes_per_second: float
    ops_per_second: dict[str, float]  # by weight format; a multiply-add counts as two


def measure_cpu_peaks(backend: str, threads: int) -> Peaks:
    """Uses the back end's own instructions and thread pool, or the best native one's if it is not native."""
    from shardline_kernels.cpu._native import Format, Processor, instruction_sets  # a GPU needs no C++ extension
    from shardline_kernels.cpu.layout import Arena

    name = backend.removeprefix("cpu-") if backend.startswith("cpu-") else instruction_sets()[0]
    processor = Processor(name, threads, spin=True)
    memory = Arena().take((MEMORY_BYTES,), torch.uint8).fill_(1).numpy()
    reads = [partial(processor.read_memory, memory, *way) for way in product((1, 2, 4, 8), (True, False))]
    fastest = max(reads, key=_best_rate)  # by the number of streams, and whether it prefetches
    began, read = time.perf_counter(), 0
    while (seconds := time.perf_counter() - began) < SUSTAIN_SECONDS:
        read += fastest()
    formats = {"float32": Format.f32, "float16": Format.f16, "bfloat16": Format.bf16}
    formats |= {"int8": Format.int8, "int4": Format.int4}
    arithmetic = {name: _best_rate(partial(processor.multiply_only, kind, ROUNDS)) for name, kind in formats.items()}
    return Peaks(read / seconds, arithmetic)


def measure_gpu_peaks(device: Device, dtype: str) -> Peaks:
    """Times a large copy and a large matmul. Quantized weights are multiplied in `dtype`, so they share its rate."""
    device.activate()
    side, copies = (64, 2) if device.emulated else (8192, 8)  # far larger than the cache
    a, b = torch.randn(2, side, side, dtype=getattr(torch, dtype), device=device.place)  # zeros would run faster
    source = a.repeat(copies, 1)
    target = torch.empty_like(source)

    def repeat(work: Callable[[], object], calls: int = 10) -> int:
        for _ in range(calls):
            work()
        device.download([])()  # waits for the device
        return calls

    device.download([])()
    copy_rate = _best_rate(partial(repeat, lambda: target.copy_(source)), tries=5)
    matmul_rate = _best_rate(partial(repeat, lambda: a @ b), tries=5)
    return Peaks(2 * source.nbytes * copy_rate, {dtype: 2 * side**3 * matmul_rate})  # a copy reads and writes


def _best_rate(work: Callable[[], float], tries: int = 3) -> float:
    """Returns the most units a second, given a function that returns how many units of work it did."""
    rates = []
    for _ in range(tries):
        began = time.perf_counter()
        rates.append(work() / (time.perf_counter() - began))
    return max(rates)
