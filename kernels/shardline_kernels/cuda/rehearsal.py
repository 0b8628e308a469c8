"""The step that takes the most memory, which is run once before the KV cache gets what is left."""

import numpy as np
from torch import Tensor

from shardline_kernels.ops import BLOCK_TOKENS, Batch, Limits
from shardline_kernels.sampling import Choice, Draw, Penalties, Query, Sampler


def largest_batch(limits: Limits) -> Batch:
    """Its sequences end at the last position. Every block of theirs is block 0, so its result means nothing."""
    rows, run = np.arange(limits.tokens, dtype=np.int32), min(limits.tokens, limits.positions)
    starts = np.append(rows[::run], np.int32(limits.tokens))
    tables = np.zeros((len(starts) - 1, -(-limits.positions // BLOCK_TOKENS)), dtype=np.int32)
    return Batch(np.zeros_like(rows), rows % run + (limits.positions - run), starts, tables, rows[: limits.logit_rows])


def rehearse_sampling(sampler: Sampler, logits: Tensor) -> None:
    """Asks for everything in every row, which also compiles the sampler's kernels."""
    draw, penalties = Draw(1.0, 50, 0.9, 0.0, 0), Penalties(np.zeros(2, dtype=np.int32), 1, 1.1, 0.1, 0.1)
    rows = range(len(logits))
    sampler(
        logits, [Choice(row, draw, [(0, 1.0)], penalties, [0]) for row in rows], [Query(row, 0, 20) for row in rows]
    )()
