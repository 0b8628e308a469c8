"""Flattens a step's chunks into the arrays that every rank's forward pass takes."""

from array import array
from collections.abc import Mapping

import numpy as np

from shardline_kernels.ops import NO_STATE, Batch
from shardline_workers.engine.scheduler import Chunk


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


def _with_states(batch: Batch, chunks: list[Chunk]) -> Batch:
    sources, targets = (np.full(count, NO_STATE, np.int32) for count in (len(chunks), len(batch.tokens)))
    for index, (chunk, first_row) in enumerate(zip(chunks, batch.starts.tolist(), strict=False)):
        assert chunk.state
        if chunk.state.source is not None:
            sources[index] = chunk.state.source
        for position, slot in chunk.state.targets.items():
            targets[first_row + position - 1 - chunk.start] = slot
    return batch._replace(state_sources=sources, state_targets=targets)
