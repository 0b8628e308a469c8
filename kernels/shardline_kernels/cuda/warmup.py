"""Batches that reach every kernel variant, so that no request waits for the compiler.

Which variant an op launches depends on the model, on whether the batch has prefills or decodes, and on which of
`tiles.ROW_STEPS` its rows exceed. Kernels are not specialized on any other number that varies between batches.
"""

import numpy as np

from shardline_kernels.cuda.tiles import ROW_STEPS
from shardline_kernels.ops import BLOCK_TOKENS, Batch, Limits


def covering_batches(limits: Limits, max_positions: int) -> list[Batch]:
    """Run each through the model once, in `Bucket.around`. They write to block 0, and their results mean nothing."""
    run = min(BLOCK_TOKENS, max_positions)
    sizes = [rows for rows in (1, 2, *(step + 1 for step in ROW_STEPS)) if rows <= limits.tokens]
    return [_batch(rows, min(rows, limits.logit_rows), run) for rows in sizes]


def _batch(rows: int, logit_rows: int, run: int) -> Batch:
    index = np.arange(rows, dtype=np.int32)
    starts = np.append(index[::run], np.int32(rows))
    tables = np.zeros((len(starts) - 1, 1), dtype=np.int32)
    return Batch(np.zeros_like(index), index % run, starts, tables, index[:logit_rows])
