"""Flattens a step's chunks into the arrays that every rank's forward pass takes."""

from array import array
from collections.abc import Mapping

import numpy as np

from shardline_kernels.ops import NO_STATE, Batch
from shardline_workers.engine.scheduler import Chunk
from shardline_workers.models.specs.pooling import Encoder


def build_batch(chunks: list[Chunk], slots: Mapping[str, int]) -> Batch:
    """Makes a step's batch. `slots` has each LoRA adapter's slot, by its id."""
    tokens, positions, starts, logit_rows = array("i"), array("i"), array("i", [0]), array("i")
    tables = np.zeros((len(chunks), max(len(chunk.sequence.blocks) for chunk in chunks)), dtype=np.int32)
    for table, (sequence, start, end, first_logit, _) in zip(tables, chunks, strict=True):
        tokens += sequence.inputs(start, end)
        positions.extend(range(start, end))
        starts.append(len(tokens))
        logit_rows.extend(range(len(tokens) - (end - first_logit), len(tokens)))
        table[: len(sequence.blocks)] = sequence.blocks
    adapters = np.array([slots[chunk.sequence.adapter] for chunk in chunks], dtype=np.int32)
    rotations = np.array([chunk.sequence.long for chunk in chunks], dtype=np.int32)
    windows = None
    if chunks[0].sequence.window.blocks:
        windows = np.zeros_like(tables)
        for table, chunk in zip(windows, chunks, strict=True):
            table[: len(chunk.sequence.window.blocks)] = chunk.sequence.window.blocks
    rows = np.array(logit_rows)
    batch = Batch(np.array(tokens), np.array(positions), np.array(starts), tables, rows, adapters, rotations, windows)
    return _with_states(batch, chunks) if chunks[0].state else batch


def for_encoder(batch: Batch, chunks: list[Chunk], encoder: Encoder) -> Batch:
    """Lets each token of a batch of whole sequences see to its sequence's end, and gives its position and its type."""
    lengths, positions = np.diff(batch.starts), batch.positions
    seconds = [(chunk.sequence.pool and chunk.sequence.pool.second) or chunk.end for chunk in chunks]
    types = (positions >= np.repeat(seconds, lengths)) & (encoder.token_types > 1)
    if (padding := encoder.padding_token) is not None:
        counted = batch.tokens != padding
        before = np.cumsum(counted) - counted
        positions = (before - np.repeat(before[batch.starts[:-1]], lengths) + 1) * counted + padding
    rows = np.column_stack([positions, types]).astype(np.int32)
    return batch._replace(horizons=np.repeat(lengths - 1, lengths), table_rows=rows)


def _with_states(batch: Batch, chunks: list[Chunk]) -> Batch:
    sources, targets = (np.full(count, NO_STATE, np.int32) for count in (len(chunks), len(batch.tokens)))
    for index, (chunk, first_row) in enumerate(zip(chunks, batch.starts.tolist(), strict=False)):
        assert chunk.state
        if chunk.state.source is not None:
            sources[index] = chunk.state.source
        for position, slot in chunk.state.targets.items():
            targets[first_row + position - 1 - chunk.start] = slot
    return batch._replace(state_sources=sources, state_targets=targets)
