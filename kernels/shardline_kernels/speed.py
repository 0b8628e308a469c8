"""Times a back end's quantized matmuls as decode uses them."""

import time

import torch

from shardline_kernels.ops import Backend, Batch, Limits, Recording
from shardline_kernels.quantized import Quantized

WIDTH = 4096
MATRICES = 12  # together, far larger than a core's share of the cache
TRIES = 7


def int4_speedup(backend: Backend) -> float:
    """Measures how many times faster one token goes through int4-32 weights than through int8 ones."""
    batch = Batch.alone([0])

    def record(bits: int) -> Recording:
        values, scales = torch.ones(WIDTH, WIDTH, dtype=torch.int8), torch.ones(WIDTH, WIDTH // 32, dtype=torch.float16)
        x, matrices = torch.ones(1, WIDTH), [backend.pack(Quantized(values, scales, bits, 32)) for _ in range(MATRICES)]
        return backend.record(lambda ops: [ops.linear(x, matrix) for matrix in matrices][-1], Limits(1, 1))

    def seconds(recording: Recording) -> float:
        began = time.perf_counter()
        recording(batch)
        return time.perf_counter() - began

    wide, narrow = record(8), record(4)
    times = [(seconds(wide), seconds(narrow)) for _ in range(TRIES)]
    return min(pair[0] for pair in times) / min(pair[1] for pair in times)
