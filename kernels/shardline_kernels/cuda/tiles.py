"""Launch settings, as pure functions of shapes and the GPU. Nothing is tuned at run time.

They were chosen from the compiler's output (registers, shared memory, instructions), not from timings on a GPU.
"""

from dataclasses import dataclass
from typing import NamedTuple

import torch

from shardline_kernels.cuda.layout import STRIP

ROW_STEPS = (8, 16, 32, 256)  # a product changes its tile or its kernel when its rows exceed one of these
FUSED_ROWS = ROW_STEPS[-1]
MOST_SEGMENTS = 16


@dataclass(frozen=True)
class Target:
    """What the kernels are built for."""

    dtype: torch.dtype  # of activations: bfloat16, float16, or float32 without TF32
    deterministic: bool  # must be the same as the buckets'
    capability: tuple[int, int]
    processors: int  # streaming multiprocessors
    shared_memory: int  # bytes that one block may opt in to

    @property
    def roomy(self) -> bool:
        """Data-centre GPUs give a block 163 KiB or more, and the others 99 KiB."""
        return self.shared_memory >= 160 << 10


class Tile(NamedTuple):
    rows: int
    columns: int  # outputs of a product, or keys
    warps: int
    stages: int


def product_tile(target: Target, format_: str, rows: int) -> tuple[Tile, int]:
    """The tile, and about how many of its programs a processor's registers and shared memory hold at once."""
    if target.dtype == torch.float32:
        return Tile(16, 64, 4, 2), 2
    if format_ == "plain":
        return Tile(64, 128, 8, 4), 1
    if target.deterministic or rows > 32:
        return Tile(64, 128, 8, 3), 1
    # Two warps, because with four Hopper would use wgmma, and wait for it before scaling each group.
    tile = Tile(8 if rows <= 8 else 16 if rows <= 16 else 32, 64, 2, 4)
    stage = STRIP * (tile.columns * (4 if format_ == "int4" else 8) // 8 + 2 * tile.rows) + 8 * tile.columns
    return tile, min(target.shared_memory // ((tile.stages - 1) * stage + 1024), {8: 8, 16: 6, 32: 4}[tile.rows])


def segment_count(room: int, tiles: int, steps: int) -> int:
    """Into how many segments to cut the inputs: as many as keep to one wave of `room` programs."""
    return max(min(room // tiles, steps // 2, MOST_SEGMENTS), 1)


def attention_tile(target: Target, width: int, cache_dtype: torch.dtype, decode: bool) -> Tile:
    if torch.float32 in (target.dtype, cache_dtype):
        return Tile(16, 32 if width <= 128 else 16, 4, 1)
    keys = 64 if width <= 128 else 32
    if target.deterministic:
        return Tile(64, keys // 2, 4, 5)
    if decode:
        return Tile(16, keys, 4, 5)
    return Tile(128, keys, 8, 5)
