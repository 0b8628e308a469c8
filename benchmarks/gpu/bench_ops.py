"""Single ops in Llama-3-8B's sizes, for timing them outside a model."""

from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass, field, replace
from functools import cache

import numpy as np
import torch
from torch import Tensor

from benchmarks.gpu.shapes import random_weight
from shardline_kernels.cuda.device import open_device
from shardline_kernels.cuda.kernels import layout
from shardline_kernels.cuda.kernels.batch import Bucket, DeviceBatch, fill
from shardline_kernels.cuda.kernels.launching import patch_interpreter
from shardline_kernels.cuda.kernels.tiles import Target, Tile
from shardline_kernels.cuda.ops import CudaOps, PassResources
from shardline_kernels.gpu import emulated_gpus
from shardline_kernels.ops import BLOCK_TOKENS, Batch
from shardline_workers.checkpoints.schemes import parse_scheme

REAL = not emulated_gpus()
DEVICE, DTYPE = open_device(), torch.bfloat16
HIDDEN, MLP, HEADS, KV_HEADS, HEAD_DIM, VOCABULARY = (
    (4096, 14336, 32, 8, 128, 128_256) if REAL else (128, 128, 4, 2, 32, 64)
)
QKV = (HEADS + 2 * KV_HEADS) * HEAD_DIM
MATRICES = {"qkv": (QKV, HIDDEN), "out": (HIDDEN, HIDDEN), "gate_up": (2 * MLP, HIDDEN), "down": (HIDDEN, MLP)}
UNCACHED_BYTES = 150 << 20 if REAL else 0  # three times an H100's L2 cache


@dataclass(frozen=True)
class SweepTarget(Target):
    """A target that takes the sweep's candidate tiles, if there are any, in place of those in tiles.json."""

    tiles: Mapping[str, Tile] | None = field(default=None, kw_only=True)

    def swept(self, key: str) -> Tile | None:
        return super().swept(key) if self.tiles is None else self.tiles.get(key)


def random(*shape: int, dtype: torch.dtype = DTYPE) -> Tensor:
    return torch.randn(*shape, dtype=dtype, device=DEVICE.place)


def batch_of(sequences: int, context: int, rows: int) -> Batch:
    """The last `rows` tokens of each sequence, with logits for its very last."""
    starts = np.arange(sequences + 1, dtype=np.int32) * rows
    positions = np.tile(np.arange(context - rows, context, dtype=np.int32), sequences)
    tables = np.arange(sequences * -(-context // BLOCK_TOKENS), dtype=np.int32).reshape(sequences, -1)
    return Batch.plain(positions % VOCABULARY, positions, starts, tables, starts[1:] - 1)


def cache_for(batch: Batch) -> Tensor:
    return layout.new_cache(batch.tables.size, KV_HEADS, HEAD_DIM, DTYPE, DEVICE.place).normal_()


def ops_over(batch: Batch, tiles: Mapping[str, Tile] | None = None, place: torch.device = DEVICE.place) -> CudaOps:
    patch_interpreter()
    bucket = Bucket.for_batch(batch, False)
    fill(host := np.zeros(bucket.size, dtype=np.int32), batch, bucket)
    target = SweepTarget(DTYPE, False, *DEVICE.activate(), tiles=tiles)
    return CudaOps(
        DeviceBatch.view(torch.from_numpy(host).to(place), bucket), PassResources(target, lambda x: x, place)
    )


def packed(outputs: int, inputs: int, scheme: str) -> layout.DeviceMatrix:
    matrix = layout.pack(random_weight(outputs, inputs, parse_scheme(scheme).layers, DTYPE, DEVICE.place), None, DTYPE)
    matrix.replace_tensors(lambda tensor: tensor.to(DEVICE.place))
    return matrix


@cache
def copies(name: str, scheme: str) -> list[layout.DeviceMatrix]:
    """Enough of one matrix that none is still in the L2 cache when its turn comes again."""
    first = packed(*MATRICES[name], scheme)
    others = [layout.DeviceMatrix([replace(first.parts[0])]) for _ in range(UNCACHED_BYTES // first.nbytes)]
    for other in others:
        other.replace_tensors(Tensor.clone)
    return [first, *others]


def microseconds(works: Sequence[Callable[[], object]]) -> float:
    """The GPU's time for one of them, on average, when they run in turn."""
    turns = -(-8 // len(works)) if REAL else 1

    def run() -> None:
        for work in list(works) * turns:
            work()

    run()
    return 1e6 * min(DEVICE.time(run) for _ in range(2 if REAL else 1)) / (turns * len(works))
