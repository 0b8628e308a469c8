"""Implements `Ops` over a DeviceBatch. No op waits for the device or reads a value, so a pass can be captured.

Over a batch of meta tensors the ops only compile their kernels.
"""

from collections.abc import Callable, Sequence
from functools import partial

import torch
import triton
from torch import Tensor

from shardline_kernels.cuda.autotune import Autotuner
from shardline_kernels.cuda.kernels import attention, grouped_matmul, lora, recurrent, rotary, rowwise
from shardline_kernels.cuda.kernels import moe as moe_kernels
from shardline_kernels.cuda.kernels.batch import DeviceBatch
from shardline_kernels.cuda.kernels.grouped_matmul import MatrixTable, Routing
from shardline_kernels.cuda.kernels.layout import DeviceMatrix, QuantFormat
from shardline_kernels.cuda.kernels.tiles import FUSED_ROWS, MAX_SPLIT_TILES, Target, grouped_rows
from shardline_kernels.cuda.latent import CudaLatentOps
from shardline_kernels.cuda.linear import linear
from shardline_kernels.ops import Activation, Experts, Group, KvColumns, LowRank, QkNorms, TokenRows
from shardline_kernels.recurrent import DeltaRule, Ssm

ZEROS = 1 << 15  # int32s that are cleared at a time: enough for all of a decode step's counts

Matrices = tuple[DeviceMatrix | None, ...]


class PassResources:
    """Holds what all of a recording's passes share. Each item is made at first use, which must not be in a capture.

    `on_device` maps a host tensor, such as a norm's weight or the rope table, to its copy on the device.
    """

    def __init__(
        self,
        target: Target,
        on_device: Callable[[Tensor], Tensor],
        place: torch.device,
        autotuner: Autotuner | None = None,
    ) -> None:
        self.target, self.on_device, self._place, self.autotuner = target, on_device, place, autotuner or Autotuner()
        # Split-K matmuls count their finished parts here, and reset the counters to zero.
        self.counters = torch.zeros(MAX_SPLIT_TILES, dtype=torch.int32, device=place)
        self._tables: dict[tuple[Matrices, tuple[range, ...] | None], MatrixTable] = {}
        self._integers: dict[tuple[int, ...], Tensor] = {}

    def table(self, matrices: Matrices, spans: tuple[range, ...] | None = None) -> MatrixTable:
        if not (table := self._tables.get((matrices, spans))):
            whole = [range(matrix.outputs if matrix else 0) for matrix in matrices]
            table = self._tables[matrices, spans] = MatrixTable(matrices, spans or whole, self._place)
        return table

    def integers(self, values: tuple[int, ...]) -> Tensor:
        if values not in self._integers:
            self._integers[values] = torch.tensor(values, dtype=torch.int32).to(self._place)
        return self._integers[values]


class CudaOps(CudaLatentOps):
    """Runs the ops for one batch. Results are contiguous, in the target's dtype, and on the batch's device."""

    def __init__(self, batch: DeviceBatch, resources: PassResources) -> None:
        self._batch, self._resources, self._slots = batch, resources, batch.adapters
        self._target, self._on_device, self._autotuner = resources.target, resources.on_device, resources.autotuner
        self._adapted: Routing | None = None
        self._zeros, self._windowed = batch.slots[:0], batch.windowed()

    def embed(self, table: DeviceMatrix, first_token: int) -> Tensor:
        [part] = table.parts
        return rowwise.embed(self._batch.tokens, part, first_token, self._target.dtype)

    def receive(self, columns: range, width: int) -> Tensor:
        tokens, activations = self._batch.tokens, self._batch.activations
        out = tokens.new_zeros(len(tokens), width, dtype=self._target.dtype)
        if activations is not None:
            out[: len(activations), columns.start : columns.stop] = activations.view(out.dtype)
        return out

    def embed_images(self, x: Tensor, level: int) -> None:
        rows, embeddings, hidden = self._batch.image_rows, self._batch.image_embeddings, x.shape[1]
        if len(rows) and embeddings is not None:
            rowwise.embed_images(x, rows, embeddings[:, level * hidden : (level + 1) * hidden], add=level > 0)

    def add_norm(self, x: Tensor | None, residual: Tensor, weight: Tensor, eps: float) -> Tensor:
        return rowwise.add_norm(x, residual, self._on_device(weight), eps, self._target)

    def add_layer_norm(
        self, x: Tensor | None, residual: Tensor, weight: Tensor, bias: Tensor | None, eps: float
    ) -> Tensor:
        return rowwise.add_layer_norm(
            x, residual, self._on_device(weight), self._any_on_device(bias), eps, self._target
        )

    def add_table_rows(self, x: Tensor, table: Tensor, column: int) -> None:
        if not x.is_meta:
            x += self._on_device(table).index_select(0, self._batch.table_rows[column::2])

    def linear(self, x: Tensor, matrix: DeviceMatrix) -> Tensor:
        return linear(x, matrix, x.dtype, self._target, self._resources.counters, self._autotuner)

    def logits(self, x: Tensor, matrix: DeviceMatrix) -> Tensor:
        return linear(x, matrix, torch.float32, self._target, self._resources.counters, self._autotuner)

    def scale(self, x: Tensor, factor: float) -> None:
        x *= factor

    def scale_by_position(self, x: Tensor, factors: Tensor) -> None:
        if not x.is_meta:
            x *= self._on_device(factors).index_select(0, self._batch.positions)[:, None]

    def softcap(self, x: Tensor, cap: float) -> None:
        rowwise.softcap(x, cap)

    def columns(self, x: Tensor, start: int, stop: int) -> Tensor:
        return x[:, start:stop].clone(memory_format=torch.contiguous_format)

    def concat(self, left: Tensor, right: Tensor) -> Tensor:
        return torch.cat([left, right], dim=1)

    def add(self, x: Tensor, residual: Tensor) -> None:
        residual += x

    def qk_squares(self, qkv: Tensor, queries: int, keys: int) -> Tensor:
        return rowwise.qk_squares(qkv, queries, keys)

    def qk_norm(self, qkv: Tensor, squares: Tensor, norms: QkNorms, counts: tuple[int, int]) -> None:
        rowwise.qk_norm(qkv, squares, norms.map(self._on_device), counts)

    def store_kv(
        self,
        qkv: Tensor,
        rope: Tensor,
        cache: Tensor,
        norms: QkNorms | None = None,
        interleaved: bool = False,
        kv: KvColumns = "both",
        windowed: bool = False,
        axes: Tensor | None = None,
    ) -> Tensor:
        norms, batch = norms and norms.map(self._on_device), self._windowed if windowed else self._batch
        rope, axes = self._on_device(rope), self._any_on_device(axes)
        return rotary.store_kv(qkv, rope, cache, norms, interleaved, kv, axes, batch, self._target)

    def attention(
        self,
        q: Tensor,
        cache: Tensor,
        scale: float,
        window: int = 0,
        chunked: bool = False,
        softcap: float = 0.0,
        sinks: Tensor | None = None,
        bidirectional: bool = False,
        ahead: int = 0,
    ) -> Tensor:
        scoring = attention.Scoring(scale, window, chunked, softcap, self._any_on_device(sinks), bidirectional)
        batch = self._windowed if window else self._batch
        if ahead:
            batch = batch._replace(lookaheads=batch.lookaheads.clamp(max=ahead))
        paged = partial(attention.attend, scoring=scoring, batch=batch, target=self._target)
        if not (others := attention.sdpa_paths(q, cache, scoring, batch, self._target)):
            return paged(q, cache)
        # One choice holds for all lengths, so the warmup takes the chosen path through each. It reads only block 0.
        key = f"attention {q.shape[1]}x{cache.shape[1]}x{cache.shape[-1]} {q.dtype}"
        return self._autotuner.run(key, {"paged": paged, **others}, q, cache, examples=(q, cache[:1]))

    def causal_conv(self, x: Tensor, weight: Tensor, bias: Tensor | None, silu: bool, state: Tensor) -> Tensor:
        weight, bias = self._on_device(weight), self._any_on_device(bias)
        return recurrent.causal_conv(x, weight, bias, silu, state, self._batch, self._target)

    def gated_delta(self, qkv: Tensor, gates: Tensor, rule: DeltaRule, state: Tensor) -> Tensor:
        return recurrent.gated_delta(qkv, gates, rule.map(self._on_device), state, self._batch, self._target)

    def selective_scan(self, xbc: Tensor, steps: Tensor, ssm: Ssm, state: Tensor) -> Tensor:
        return recurrent.selective_scan(xbc, steps, ssm.map(self._on_device), state, self._batch, self._target)

    def gate(self, x: Tensor, gates: Tensor, first: int, activation: str) -> None:
        rowwise.gate(x, gates, first, activation, self._target)

    def group_norm(self, x: Tensor, weight: Tensor, size: int, eps: float) -> None:
        rowwise.group_norm(x, self._on_device(weight), size, eps, self._target)

    def act_and_mul(self, gate_up: Tensor, activation: Activation) -> Tensor:
        return rowwise.act_and_mul(gate_up, activation, self._target)

    def experts(self, x: Tensor, scores: Tensor, moe: Experts, shared: Tensor | None) -> Tensor:
        experts, chosen, normalize, activation, rule = moe
        rule = rule._replace(bias=self._any_on_device(rule.bias), gains=self._any_on_device(rule.gains))
        gate_up, down = (self._resources.table(matrices) for matrices in zip(*experts, strict=True))
        if not len(x):
            return torch.empty_like(x)

        def run(by_torch: bool, x: Tensor, scores: Tensor, shared: Tensor | None = None) -> Tensor:
            picks = self._slots.new_empty(len(x) * chosen)
            formats = [parts.format for parts in gate_up.part_sets + down.part_sets]
            routing = self._new_routing(picks, formats, len(x), len(experts), chosen / len(experts))
            weights = moe_kernels.route(scores, routing, normalize, rule, self._target)
            before, after = (weights, None) if rule.weighs_inputs else (None, weights)
            if by_torch:
                results = moe_kernels.multiply_sorted(x, gate_up, down, routing, activation, before, self._target)
            else:
                inner = self._multiply(x, gate_up, routing, x.new_empty(len(weights), gate_up.outputs))
                inner = rowwise.act_and_mul(inner, activation, self._target, before)
                results = self._multiply(inner, down, routing, x.new_empty(len(weights), down.outputs))
            return moe_kernels.combine(results, after, scores, shared, scores.shape[1] > len(experts), self._target)

        if len(x) <= FUSED_ROWS or x.is_meta or not moe_kernels.suits_torch(gate_up, down, self._target):
            return run(False, x, scores, shared)
        key = f"experts {triton.next_power_of_2(len(x))}x{gate_up.outputs}x{down.outputs}, {chosen} of {len(experts)}"
        paths = {"grouped": partial(run, False), "grouped_mm": partial(run, True)}
        return self._autotuner.run(key, paths, x, scores, *([] if shared is None else [shared]))

    def adapt(self, x: Tensor, out: Tensor, changes: Sequence[LowRank | None]) -> None:
        down, up = (self._resources.table(tuple(change and change[half] for change in changes)) for half in (0, 1))
        if out.numel():
            routing = self._by_adapter(len(changes))
            inner = self._multiply(x, down, routing, x.new_empty(len(x), down.outputs + -down.outputs % 16))
            self._multiply(inner, up, routing, out, add=True)

    def adapt_embedding(self, x: Tensor, tables: Sequence[TokenRows | None]) -> None:
        lora.replace_rows(x, self._batch.tokens, self._slots, self._token_table(tables, [1 << 31] * len(tables)))

    def adapt_logits(self, x: Tensor, logits: Tensor, heads: Sequence[TokenRows | None], ends: Sequence[int]) -> Tensor:
        table, limits = self._token_table(heads, ends), self._resources.integers(tuple(ends))
        out = logits.new_empty(len(x), max(ends))
        if out.numel():
            lora.pad_logits(logits, self._slots, limits, out)
            self._multiply(x, table, self._by_adapter(len(heads)), out)
        return out

    def select(self, x: Tensor) -> Tensor:
        self._slots, self._adapted = self._batch.logit_adapters, None
        return rowwise.select(x, self._batch.logit_rows)

    def all_reduce(self, x: Tensor, group: Group) -> None:
        if not x.is_meta:
            group.all_reduce(x)

    def gather(self, x: Tensor, widths: Sequence[int], group: Group) -> Tensor:
        return x.new_empty(len(x), sum(widths)) if x.is_meta else group.gather(x, widths)

    def _any_on_device(self, tensor: Tensor | None) -> Tensor | None:
        return None if tensor is None else self._on_device(tensor)

    def _multiply(self, x: Tensor, table: MatrixTable, routing: Routing, out: Tensor, add: bool = False) -> Tensor:
        grouped_matmul.multiply(x, table, routing, out, add, self._target, self._resources.counters)
        return out

    def _token_table(self, tables: Sequence[TokenRows | None], ends: Sequence[int]) -> MatrixTable:
        spans = (
            range(table.first, min(table.first + table.matrix.outputs, end)) if table else range(0)
            for table, end in zip(tables, ends, strict=True)
        )
        return self._resources.table(tuple(table and table.matrix for table in tables), tuple(spans))

    def _by_adapter(self, slots: int) -> Routing:
        """Groups the rows by LoRA slot, once for all layers."""
        if not self._adapted or len(self._adapted.members) != slots:
            self._adapted = self._new_routing(self._slots, (), len(self._slots), slots, 1)
            lora.group_rows(self._adapted)
        return self._adapted

    def _new_routing(
        self, picks: Tensor, formats: Sequence[QuantFormat], rows: int, owners: int, share: float
    ) -> Routing:
        """Allocates an empty routing, with tiles sized for owners that each take that `share` of the rows."""
        tile_rows = grouped_rows(self._target, formats, rows, share)
        size = 1 + owners + Routing.max_jobs(len(picks), owners, tile_rows)
        if len(self._zeros) < size:
            self._zeros = picks.new_zeros(max(size, ZEROS))
        counts, self._zeros = self._zeros[:size], self._zeros[size + -size % 4 :]
        return Routing(picks, counts, picks.new_empty(owners, rows), tile_rows)
