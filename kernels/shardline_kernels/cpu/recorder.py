"""Runs a forward pass once with no data, writing each op into a native program over fixed buffers."""

from collections.abc import Sequence

import numpy as np
from numpy.typing import NDArray
from torch import Tensor

from shardline_kernels.cpu import _native
from shardline_kernels.cpu.group import SharedGroup
from shardline_kernels.cpu.latent import LatentRecorder
from shardline_kernels.cpu.layout import PackedMatrix, PagedCache
from shardline_kernels.cpu.recurrent import RecurrentRecorder
from shardline_kernels.ops import (
    UNGATED,
    Activation,
    Batch,
    ClampedSwiglu,
    Experts,
    Forward,
    Group,
    KvColumns,
    Limits,
    LowRank,
    QkNorms,
    TokenRows,
)

KV_PARTS = {"both": 2, "keys": 1, "none": 0}


class Recorder(LatentRecorder, RecurrentRecorder):
    """Implements `Ops` by appending to a program."""

    _windowed = False  # whether the program's attention ops take the window tables, from here on
    received: tuple[NDArray[np.float32], range] | None = None  # the buffer and the columns that a batch must fill

    def embed(self, table: PackedMatrix, first_token: int) -> Tensor:
        out = self._new(table.inputs, selected=False)
        self._program.embed(table.native, first_token, self._rows(out))
        self._held.append(table)
        return out

    def receive(self, columns: range, width: int) -> Tensor:
        """Must be the pass's first op, since its buffer is filled before the program runs."""
        out = self._new(width, selected=False)
        self.received = self._buffers[id(out)], columns
        return out

    def embed_images(self, x: Tensor, level: int) -> None:
        self._program.embed_images(self._rows(x), level)

    def add_norm(self, x: Tensor | None, residual: Tensor, weight: Tensor, eps: float) -> Tensor:
        out = self._like(residual, residual.shape[1])
        added = None if x is None else self._rows(x)
        self._program.add_norm(added, self._rows(residual), weight.numpy(), eps, self._rows(out))
        self._held.append(weight)
        return out

    def add_layer_norm(
        self, x: Tensor | None, residual: Tensor, weight: Tensor, bias: Tensor | None, eps: float
    ) -> Tensor:
        out, added = self._like(residual, residual.shape[1]), None if x is None else self._rows(x)
        shift = None if bias is None else bias.numpy()
        self._program.add_layer_norm(added, self._rows(residual), weight.numpy(), shift, eps, self._rows(out))
        self._held += [weight, bias]
        return out

    def add_table_rows(self, x: Tensor, table: Tensor, column: int) -> None:
        self._program.add_table_rows(self._rows(x), table.numpy(), column)
        self._held.append(table)

    def linear(self, x: Tensor, matrix: PackedMatrix) -> Tensor:
        out = self._like(x, matrix.outputs)
        self._program.linear(self._rows(x), matrix.native, self._rows(out))
        self._held.append(matrix)
        return out

    logits = linear

    def scale(self, x: Tensor, factor: float) -> None:
        self._program.scale(self._rows(x), factor)

    def scale_by_position(self, x: Tensor, factors: Tensor) -> None:
        self._program.scale_by_position(self._rows(x), factors.numpy())
        self._held.append(factors)

    def softcap(self, x: Tensor, cap: float) -> None:
        self._program.softcap(self._rows(x), cap)

    def columns(self, x: Tensor, start: int, stop: int) -> Tensor:
        out = self._like(x, stop - start)
        self._program.copy_columns(self._rows(x), start, stop - start, self._rows(out), 0)
        return out

    def concat(self, left: Tensor, right: Tensor) -> Tensor:
        out = self._like(left, left.shape[1] + right.shape[1])
        for part, to in ((left, 0), (right, left.shape[1])):
            self._program.copy_columns(self._rows(part), 0, part.shape[1], self._rows(out), to)
        return out

    def add(self, x: Tensor, residual: Tensor) -> None:
        self._program.add(self._rows(x), self._rows(residual))

    def qk_squares(self, qkv: Tensor, queries: int, keys: int) -> Tensor:
        out = self._like(qkv, 2)
        self._program.qk_squares(self._rows(qkv), queries, keys, self._rows(out))
        return out

    def qk_norm(self, qkv: Tensor, squares: Tensor, norms: QkNorms, counts: tuple[int, int]) -> None:
        x, sums = self._rows(qkv), self._rows(squares)
        self._program.norm_columns(x, 0, norms.query.numpy(), sums, 0, counts[0], norms.eps)
        self._program.norm_columns(x, len(norms.query), norms.key.numpy(), sums, 1, counts[1], norms.eps)
        self._held.append(norms)

    def store_kv(
        self,
        qkv: Tensor,
        rope: Tensor,
        cache: PagedCache,
        norms: QkNorms | None = None,
        interleaved: bool = False,
        kv: KvColumns = "both",
        windowed: bool = False,
        axes: Tensor | None = None,
    ) -> Tensor:
        q = self._like(qkv, qkv.shape[1] - KV_PARTS[kv] * cache.kv_width)
        query, key = (norms.query.numpy(), norms.key.numpy()) if norms else (None, None)
        eps, value_norm = (norms.eps, norms.values) if norms else (0.0, False)
        tables, by_pair = rope.view(-1, *rope.shape[-2:]).numpy(), [] if axes is None else axes.tolist()
        if tables.shape[1] > 1 and tables.shape[2] == 2 and axes is None and (tables == (1, 0)).all():
            tables = tables[:, :, :0]  # a rotation by zero is not worth its time
        self._use_window_tables(windowed)
        rows, parts = self._rows, KV_PARTS[kv]
        self._program.store_kv(
            rows(qkv), tables, by_pair, cache.native, query, key, eps, value_norm, interleaved, parts, rows(q)
        )
        self._held += [rope, cache, norms]
        return q

    def attention(
        self,
        q: Tensor,
        cache: PagedCache,
        scale: float,
        window: int = 0,
        chunked: bool = False,
        softcap: float = 0.0,
        sinks: Tensor | None = None,
        bidirectional: bool = False,
        ahead: int = 0,
    ) -> Tensor:
        out = self._like(q, q.shape[1])
        scoring = _native.Scoring(scale, window, chunked, softcap, bidirectional, ahead)
        self._use_window_tables(window > 0)
        self._program.attention(self._rows(q), cache.native, scoring, _floats(sinks), self._rows(out))
        self._held.append(cache)
        return out

    def act_and_mul(self, gate_up: Tensor, activation: Activation) -> Tensor:
        out = self._like(gate_up, gate_up.shape[1] // (1 if activation in UNGATED else 2))
        self._program.act_and_mul(self._rows(gate_up), _activation(activation), self._rows(out))
        return out

    def experts(self, x: Tensor, scores: Tensor, moe: Experts, shared: Tensor | None) -> Tensor:
        out = self._like(x, x.shape[1])
        experts, chosen, normalize, activation, (sigmoid, bias, groups, kept, gains, weighs_inputs) = moe
        rule = _native.RouterRule(
            chosen, normalize, sigmoid, _floats(bias), groups, kept, _floats(gains), weighs_inputs
        )
        gate_ups, downs = [each.gate_up.native for each in experts], [each.down.native for each in experts]
        rows, added = self._rows, None if shared is None else self._rows(shared)
        self._program.experts(rows(x), rows(scores), gate_ups, downs, rule, added, _activation(activation), rows(out))
        self._held += experts
        return out

    def adapt(self, x: Tensor, out: Tensor, changes: Sequence[LowRank | None]) -> None:
        downs = [each.down.native if each else _native.NO_MATRIX for each in changes]
        ups = [each.up.native if each else _native.NO_MATRIX for each in changes]
        self._program.adapt(self._rows(x), self._rows(out), downs, ups)
        self._held += changes

    def adapt_embedding(self, x: Tensor, tables: Sequence[TokenRows | None]) -> None:
        self._program.adapt_embedding(self._rows(x), *self._token_rows(tables))

    def adapt_logits(self, x: Tensor, logits: Tensor, heads: Sequence[TokenRows | None], ends: Sequence[int]) -> Tensor:
        out = self._like(x, max(ends))
        self._program.adapt_logits(self._rows(x), self._rows(logits), *self._token_rows(heads), ends, self._rows(out))
        return out

    def select(self, x: Tensor) -> Tensor:
        out = self._new(x.shape[1], selected=True)
        self._program.select(self._rows(x), self._rows(out))
        return out

    def all_reduce(self, x: Tensor, group: Group) -> None:
        if isinstance(group, SharedGroup):
            self._program.all_reduce(group.native, self._rows(x))
        else:
            buffer = self._alias(x)
            self._program.collective(self._rows(x), lambda rows: group.all_reduce(buffer[:rows]))

    def gather(self, x: Tensor, widths: Sequence[int], group: Group) -> Tensor:
        out = self._like(x, sum(widths) if group.rank == 0 else 0)
        if isinstance(group, SharedGroup):
            self._program.gather(group.native, self._rows(x), widths, self._rows(out))
            return out
        part, whole = self._alias(x), self._alias(out)

        def gather(rows: int) -> None:
            whole[:rows] = group.gather(part[:rows], widths)[:, : whole.shape[1]]

        self._program.collective(self._rows(x), gather)
        return out

    def _use_window_tables(self, on: bool) -> None:
        if on != self._windowed:
            self._windowed = on
            self._program.use_window_tables(on)

    def _token_rows(self, by_slot: Sequence[TokenRows | None]) -> tuple[list[_native.Matrix], list[int]]:
        self._held += by_slot
        matrices = [each.matrix.native if each else _native.NO_MATRIX for each in by_slot]
        return matrices, [each.first if each else 0 for each in by_slot]


def _activation(activation: Activation) -> _native.Activation:
    if isinstance(activation, ClampedSwiglu):
        return _native.Activation("clamped_swiglu", True, *activation)
    return _native.Activation(activation, activation not in UNGATED, 0.0, 0.0)


def _floats(vector: Tensor | None) -> list[float]:
    return [] if vector is None else vector.tolist()


class RecordedPass:
    """Replays a forward pass in one native call."""

    def __init__(self, processor: _native.Processor, forward: Forward, limits: Limits) -> None:
        self._program = _native.Program(processor)
        self._recorder = Recorder(self._program, limits)  # owns the buffers
        self._result = forward(self._recorder)
        self._selected = self._recorder.is_selected(self._result)

    def __call__(self, batch: Batch) -> Tensor:
        if received := self._recorder.received:
            rows, columns = received[0][: len(batch.tokens)], received[1]
            rows[:, : columns.start] = rows[:, columns.stop :] = 0
            given = batch.activations
            rows[:, columns.start : columns.stop] = 0 if given is None else given.view(np.float32)
        self._program.run(*batch.arrays)
        return self._result[: len(batch.logit_rows if self._selected else batch.tokens)]

    def profile(self, on: bool) -> dict[str, float]:
        return self._program.profile(on)
