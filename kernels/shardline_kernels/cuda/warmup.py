"""Builds the dummy batches of a rank's warmup. They use only KV block 0, and their results mean nothing."""

import numpy as np
from torch import Tensor

from shardline_kernels.cuda.kernels.batch import LONG_PROMPT, SHORT_RUN, sdpa_tokens
from shardline_kernels.cuda.kernels.tiles import FUSED_ROWS, ROW_STEPS
from shardline_kernels.ops import BLOCK_TOKENS, Batch, Limits
from shardline_kernels.sampling import Choice, Penalties, Query, Sampler, SampleSpec


def covering_batches(limits: Limits) -> list[Batch]:
    """Returns batches that reach every kernel variant, so that no request waits for the compiler.

    Which variant an op launches depends on the model, on whether the batch has prefills or decodes, and on which of
    ROW_STEPS its rows exceed. Kernels are not specialized on any other number that varies between batches.
    """
    sizes = [rows for rows in (1, *(step + 1 for step in ROW_STEPS)) if rows <= limits.tokens]
    return [_batch(rows, limits.logit_rows, min(2 * SHORT_RUN, limits.positions)) for rows in sizes]


def tuning_batches(limits: Limits) -> list[Batch]:
    """Returns batches, the largest first, that reach every autotuned choice and every length that SDPA takes."""
    powers = (1 << bits for bits in range(FUSED_ROWS.bit_length(), limits.tokens.bit_length()))
    lengths = map(sdpa_tokens, range(LONG_PROMPT, min(limits.tokens, limits.positions) + 1))
    sizes = sorted({*powers, *lengths, limits.tokens}, reverse=True)
    return [_batch(rows, limits.logit_rows, min(rows, limits.positions)) for rows in sizes if rows > FUSED_ROWS]


def largest_batch(limits: Limits) -> Batch:
    """Returns the step that takes the most memory, which runs before the KV cache gets what is left."""
    return _batch(limits.tokens, limits.logit_rows, limits.positions)


def warm_up_sampler(sampler: Sampler, logits: Tensor) -> None:
    """Uses every sampling feature in every row, which also compiles the sampler's kernels."""
    spec, penalties = SampleSpec(1.0, 50, 0.9, 0.0, 0), Penalties(np.zeros(2, dtype=np.int32), 1, 1.1, 0.1, 0.1)
    rows, mask = range(len(logits)), np.full(-(-logits.shape[1] // 32), -1, dtype=np.int32)
    sampler(
        logits,
        [Choice(row, spec, [(0, 1.0)], penalties, [0], mask) for row in rows],
        [Query(row, 0, 20) for row in rows],
    )()


def _batch(tokens: int, logit_rows: int, length: int) -> Batch:
    """Puts the tokens in as few sequences as hold them. All but the last sequence end at `length`."""
    rows, run = np.arange(tokens, dtype=np.int32), min(tokens, length)
    starts = np.append(rows[::run], np.int32(tokens))
    tables = np.zeros((len(starts) - 1, -(-length // BLOCK_TOKENS)), dtype=np.int32)
    return Batch.plain(np.zeros_like(rows), rows % run + (length - run), starts, tables, rows[:logit_rows])
