"""Chooses launch settings, as pure functions of the shapes and the GPU. No tile is tuned at run time.

tiles.json holds the tiles that `make test-gpu` found fastest, by compute capability. Those in this file serve wherever
it has none. They were chosen from the compiler's output (registers, shared memory, instructions), not from timings.
"""

import json
import math
from collections.abc import Iterable
from dataclasses import dataclass
from functools import cache
from pathlib import Path
from typing import NamedTuple

import torch

from shardline_kernels.cuda.kernels.layout import STRIP, QuantFormat

SWEPT = Path(__file__).with_name("tiles.json")  # {"sm_90": {a key: a Tile's fields}}
ROW_STEPS = (8, 16, 32, 256)  # a matmul changes its tile or its kernel when its rows exceed one of these
FUSED_ROWS = ROW_STEPS[-1]
FIXED_SEGMENT = 16  # steps of a grouped matmul, when deterministic
MAX_SEGMENTS = 16
MIN_SEGMENT = 4  # steps; any shorter, and a program's start and end would cost more than its loop
MAX_SPLIT_TILES = 1024  # each needs a counter
PARTIAL_BYTES = 32 << 20  # the most that a split-K matmul's sums take


@dataclass(frozen=True)
class Target:
    """The GPU and the settings that the kernels are compiled for."""

    dtype: torch.dtype  # of activations: bfloat16, float16, or float32 without TF32
    deterministic: bool  # must be the same as the buckets'
    capability: tuple[int, int]
    processors: int  # streaming multiprocessors
    shared_memory: int  # bytes that one block may opt in to
    driver: int
    pdl: bool = True  # whether programmatic dependent launch is allowed

    @property
    def hopper(self) -> bool:
        """Tells whether it is Hopper, whose wgmma reads an operand from shared memory and so allows larger tiles."""
        return self.capability[0] == 9

    @property
    def use_pdl(self) -> bool:
        """Tells whether kernels overlap, as pdl.py describes. A graph can express that from CUDA 12.3."""
        return self.pdl and self.hopper and self.driver >= 12030

    def swept(self, key: str) -> "Tile | None":
        """Returns the tile that was fastest on a GPU of this kind, if any has been timed."""
        if self.deterministic or self.dtype == torch.float32:
            return None
        return _swept_tiles(self.capability).get(key)


class Tile(NamedTuple):
    """The block that one program computes, and the options that its kernel is compiled with."""

    rows: int
    columns: int  # outputs of a matmul, or keys
    warps: int
    stages: int
    registers: int = 255  # a thread's budget; given none, ptxas spills a few to fit in one more program


class MatmulPlan(NamedTuple):
    """The tile and the split-K of one launch of the fused or the grouped matmul."""

    tile: Tile
    step: int  # inputs in a turn of the loop
    segment_steps: int
    tiles: int
    parts: int  # programs that share a tile: 1, or one for each segment

    @property
    def partials(self) -> int:
        return self.tiles * self.parts * self.tile.rows * self.tile.columns if self.parts > 1 else 1

    @property
    def at_once(self) -> int:
        """Counts the parts whose sums fit in 64 registers of each thread."""
        return 64 * 32 * self.tile.warps // (self.tile.rows * self.tile.columns)


@cache
def _swept_tiles(capability: tuple[int, int]) -> dict[str, Tile]:
    found = json.loads(SWEPT.read_text()).get(architecture(capability), {})
    return {key: Tile(*fields) for key, fields in found.items()}


def architecture(capability: tuple[int, int]) -> str:
    return f"sm_{capability[0]}{capability[1]}"


def matmul_key(format: QuantFormat, rows: int) -> str:
    """Names a matmul in tiles.json, with the spelling that earlier sweeps have written."""
    most = next((step for step in ROW_STEPS if rows <= step), FUSED_ROWS)
    return f"product {' '.join(str(field) for field in format if field != '')}, {most} rows"


def attention_key(width: int, decode: bool) -> str:
    return f"attention {width}, {'decode' if decode else 'prefill'}"


def fuses(target: Target, format: QuantFormat, rows: int) -> bool:
    """Tells whether a matmul always goes to the fused kernel, rather than to cuBLAS or the autotuner."""
    return target.deterministic or (format.bits > 0 and rows <= FUSED_ROWS)


def plan_matmul(target: Target, format: QuantFormat, rows: int, outputs: int, columns: int) -> MatmulPlan:
    """Plans a fused matmul. `columns` is the matrix's inputs plus its offset."""
    tile = target.swept(matmul_key(format, rows)) or _matmul_tile(target, format, rows)
    return _plan(target, format, tile, -(-rows // tile.rows), outputs, columns)


def grouped_rows(target: Target, formats: Iterable[QuantFormat], rows: int, share: float) -> int:
    """Returns a tile's rows, if an owner can expect that share of the batch. It changes only at ROW_STEPS."""
    most = next((step for step in ROW_STEPS if rows <= step), 1 << 20)
    tile_rows = _matmul_tile(target, QuantFormat(bits=4), min(math.ceil(2 * most * share), most)).rows
    for format in formats:  # these would spill registers in a taller tile
        if format.shifted or format.slow_to_decode:
            tile_rows = min(tile_rows, 16 if format.shifted and format.group < 32 else 32)
    return tile_rows


def plan_grouped(
    target: Target, format: QuantFormat, tile_rows: int, jobs: int, outputs: int, columns: int
) -> MatmulPlan:
    """Plans a grouped matmul. When deterministic, an owner's segments must not depend on the other owners' sizes."""
    tile = _matmul_tile(target, format, tile_rows)._replace(rows=tile_rows)
    # Each row's sums have an address of their own, and two warps have no registers for many.
    if format.shifted and tile.warps == 2 and tile_rows * STRIP // format.group >= 64:
        tile = Tile(tile_rows, 64, 4, 3)
    return _plan(target, format, tile, jobs, outputs, columns, FIXED_SEGMENT if target.deterministic else 0)


def _plan(
    target: Target, format: QuantFormat, tile: Tile, down: int, outputs: int, columns: int, fixed: int = 0
) -> MatmulPlan:
    """Cuts the inputs into as many segments as keep to one wave of programs. There are `down` tiles of rows."""
    activation_bytes = target.dtype.itemsize
    step = STRIP if format.bits else 128 // activation_bytes
    weight_bytes = (STRIP // 2 if format.bits == 4 else STRIP) + 8 * bool(format.bits)  # of an output, scales included
    shared = max(tile.stages - 1, 1) * (tile.columns * weight_bytes + tile.rows * step * activation_bytes) + 1024
    resident = max(min(target.shared_memory // shared, (1 << 16) // (32 * tile.warps * tile.registers)), 1)
    wave = min(resident * target.processors, 2 * MAX_SPLIT_TILES, PARTIAL_BYTES // (4 * tile.rows * tile.columns))

    steps, across = max(-(-columns // step), 1), -(-outputs // tile.columns)
    tiles = across * down
    # When deterministic, the segments are those of a single row, and the batch decides only who adds them up.
    segments = min(wave // (across if target.deterministic else tiles), steps // MIN_SEGMENT, MAX_SEGMENTS)
    segment_steps = fixed or -(-steps // max(segments, 1))
    parts = -(-steps // segment_steps)
    fits = 2 * tiles <= wave and 4 * tiles * parts * tile.rows * tile.columns <= PARTIAL_BYTES
    return MatmulPlan(tile, step, segment_steps, tiles, parts if fits else 1)


def _matmul_tile(target: Target, format: QuantFormat, rows: int) -> Tile:
    if target.dtype == torch.float32:
        return Tile(16, 64, 4, 2)
    if not format.bits and (target.deterministic or rows > 32):
        return Tile(64, 128, 8, 4, 128 if target.hopper else 255)
    large = target.deterministic or rows > 32
    if large and target.hopper:
        return Tile(32 if format.slow_to_decode else 64, 128, 8, 3)  # those would spill registers at 64 rows
    # These formats would spill registers in the tiles below.
    if (large or rows > 16) and (format.slow_to_decode or format.minimums or (format.zeros and format.group <= 32)):
        return Tile(32, 64, 4, 3)
    if large:
        return Tile(32, 128, 4, 3)
    # Two warps, because with four Hopper would use wgmma, and wait for it before scaling each group.
    tile = Tile(8, 64, 2, 4, 128) if rows <= 8 else Tile(16, 64, 2, 4, 168) if rows <= 16 else Tile(32, 64, 2, 4)
    return tile._replace(registers=255) if format.shifted or format.slow_to_decode else tile


def attention_tile(target: Target, width: int, cache_dtype: torch.dtype, decode: bool) -> Tile:
    """Picks attention's tile. Five stages are two tiles in flight, since half of them go to the block table."""
    if torch.float32 in (target.dtype, cache_dtype):
        return Tile(16, 16, 4, 1)
    coded = cache_dtype.itemsize == 1  # widening the codes takes registers, and the sweep times only 16-bit caches
    if not coded and (swept := target.swept(attention_key(width, decode))):
        return swept
    if width > 256:
        return _widest_attention_tile(target, decode)
    hopper, keys = target.hopper, 64 if width <= 128 else 32
    if target.deterministic:  # one tile serves both phases, and its registers hold two states
        return Tile(16, keys, 4, 5) if width > 128 else Tile(64, 32, 4, 5) if hopper else Tile(32, keys, 4, 5)
    if decode:  # sm_120 would spill in a bidirectional layer, and its shared memory holds only one program anyway
        return Tile(16, keys, 4, 5, 168 if width <= 128 and target.capability[0] != 12 and not coded else 255)
    if target.capability[0] == 12:  # it would spill registers with 64 keys
        keys = 32
    return Tile(128, keys, 8, 5) if hopper or width <= 128 else Tile(32, keys, 4, 5)


def _widest_attention_tile(target: Target, decode: bool) -> Tile:
    """Picks the tile for a head of 512, where each key and its value take 2 KiB of shared memory."""
    stages = 5 if target.capability[0] in (9, 10) else 3
    if target.deterministic or (decode and stages == 5):
        return Tile(16, 32, 8, stages)
    if decode:
        return Tile(16, 16, 4, 5)
    return Tile(64, 32, 8, 3) if target.hopper else Tile(32, 32, 8, stages)
