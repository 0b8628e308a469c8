"""Measures what a GPU's memory and tensor cores can do at best: a large copy, and a large product."""

import time
from collections.abc import Callable

import torch

from shardline_kernels.ceilings import Ceilings
from shardline_kernels.cuda.device import Device


def measure_gpu_ceilings(device: Device, dtype: str) -> Ceilings:
    """Quantized weights are widened before they are multiplied, so one rate holds for every format."""
    device.activate()
    side, copies = (64, 2) if device.emulated else (8192, 8)  # far larger than the cache
    a, b = torch.randn(2, side, side, dtype=getattr(torch, dtype), device=device.place)  # zeros would run faster
    source = a.repeat(copies, 1)
    target = torch.empty_like(source)

    def least_seconds(work: Callable[[], object]) -> float:
        times = []
        for _ in range(5):
            device.download([])()
            began = time.perf_counter()
            for _ in range(10):
                work()
            device.download([])()
            times.append((time.perf_counter() - began) / 10)
        return min(times)

    bandwidth = 2 * source.nbytes / least_seconds(lambda: target.copy_(source))  # read and written
    return Ceilings(bandwidth, {dtype: 2 * side**3 / least_seconds(lambda: a @ b)})
