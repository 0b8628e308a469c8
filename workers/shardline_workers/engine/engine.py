"""Rank 0's step: plan, run, sample, report."""

import time
from array import array
from collections.abc import Callable

import numpy as np
from torch import Tensor

from shardline_kernels.ops import Backend, Batch
from shardline_workers.engine.blocks import BlockPool
from shardline_workers.engine.pace import Pace
from shardline_workers.engine.sampler import sample_step
from shardline_workers.engine.scheduler import Chunk, Scheduler
from shardline_workers.engine.sequence import Sequence
from shardline_workers.protocol import Cancel, Command, Output, Report
from shardline_workers.spec import ReplicaSpec


class Engine:
    """`forward` runs a batch on every rank and returns its logits."""

    def __init__(self, spec: ReplicaSpec, backend: Backend, forward: Callable[[Batch], Tensor]) -> None:
        self._version = spec.version
        self._backend = backend
        self._forward = forward
        self._pool = BlockPool(spec.blocks)
        self._pace = Pace(spec.prefill_seconds, spec.depth_cost)
        self._scheduler = Scheduler(self._pool, self._pace, spec.max_running, spec.step_tokens, spec.logit_rows)

    @property
    def idle(self) -> bool:
        return self._scheduler.idle

    def handle(self, command: Command) -> None:
        if isinstance(command, Cancel):
            self._scheduler.remove(command.id)
        else:
            self._scheduler.add(Sequence(command, self._version))

    def reset(self) -> None:
        """For a new router: drops every sequence, and makes the next report list the whole cache."""
        self._scheduler.clear()
        self._pool.report_all()

    def flush_cache(self) -> None:
        self._pool.flush()

    def step(self) -> Report:
        outputs = []
        if chunks := self._scheduler.plan():
            began = time.perf_counter()
            batch = build_batch(chunks)
            outputs = self._apply(chunks, sample_step(self._backend, chunks, self._forward(batch)))
            work = sum(self._pace.work(chunk.start, chunk.end - chunk.start) for chunk in chunks)
            self._pace.observe(len(batch.tokens), work, time.perf_counter() - began)
        stored, evicted = self._pool.take_changes()
        return Report(self._scheduler.load, outputs, stored, evicted)

    def _apply(self, chunks: list[Chunk], outputs: list[Output]) -> list[Output]:
        """Returns the outputs that have news."""
        for (sequence, start, _, _), output in zip(chunks, outputs, strict=True):
            if not sequence.started:
                sequence.started, output.cached_tokens = True, start
            sequence.tokens.extend(output.tokens)
            if output.finish:
                self._scheduler.remove(sequence.id)
        return [output for output in outputs if output != Output(output.id)]


def build_batch(chunks: list[Chunk]) -> Batch:
    tokens, positions, starts, logit_rows = array("i"), array("i"), array("i", [0]), array("i")
    tables = np.zeros((len(chunks), max(len(chunk.sequence.blocks) for chunk in chunks)), dtype=np.int32)
    for table, (sequence, start, end, first_logit) in zip(tables, chunks, strict=True):
        tokens += sequence.tokens[start:end]
        positions.extend(range(start, end))
        starts.append(len(tokens))
        logit_rows.extend(range(len(tokens) - (end - first_logit), len(tokens)))
        table[: len(sequence.blocks)] = sequence.blocks
    return Batch(np.array(tokens), np.array(positions), np.array(starts), tables, np.array(logit_rows))
