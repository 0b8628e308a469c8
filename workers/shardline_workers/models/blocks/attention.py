"""Defines the forward pass of a layer's attention."""

import torch
from torch import Tensor

from shardline_kernels.ops import KvColumns, Ops, QkNorms
from shardline_workers.models.axes import Axis, Heads
from shardline_workers.models.layers import LayerCache, Layers
from shardline_workers.models.specs import attention as specs


class Attention:
    """Runs a layer's QKV projection, RoPE and paged attention. `shared` is the KV of its `kv_source`, if it has one."""

    def __init__(self, prefix: str, spec: specs.Attention, layers: Layers, shared: LayerCache | None) -> None:
        self._spec, self._layers, shard = spec, layers, layers.shard
        self._qkv, self.output = (layers.linear(prefix, each) for each in spec.projections(layers.hidden))
        self._rope, self.kv = layers.rope(spec.rope), shared or layers.cache(spec.cache(shard.rank, shard.tp))
        self._columns: KvColumns = "none" if shared else "keys" if spec.keys_as_values else "both"
        self._eps, self._ones = shard.architecture.norm_eps, torch.ones(spec.head_dim)
        axes = {"q": spec.query_axis, "k": spec.kv_axis} if spec.qk_norm == "projection" else {}
        self._norms = {
            each: layers.norm(f"{prefix}.self_attn.{each}_norm", self._eps, axes.get(each, Axis(spec.head_dim)))
            for each in ("q" if shared else "qk")
            if spec.qk_norm in ("head", "projection")
        }
        each_head = Heads(spec.heads, 1, spec.heads, spec.kv_heads, is_kv=False)
        self._sinks = layers.vector(f"{prefix}.self_attn.sinks", each_head) if spec.sinks else None
        self._query_factors = layers.query_factors(spec.query_scaling) if spec.query_scaling else None
        vision = shard.architecture.vision
        self._axes = torch.tensor(spec.rope.axes, dtype=torch.int32) if vision and spec.rope.axes else None
        self._bidirectional = vision.is_bidirectional(spec.window > 0) if vision else spec.bidirectional

    def __call__(self, ops: Ops, x: Tensor) -> Tensor:
        projected, shard = self._qkv(ops, x), self._layers.shard
        if not self._spec.gated:
            return self._attend(ops, projected)
        *others, _ = self._qkv.outputs.values()
        first_gate = sum(len(shard.span(axis)) for axis in others)
        out = self._attend(ops, ops.columns(projected, 0, first_gate))
        ops.gate(out, projected, first_gate, "sigmoid")
        return out

    def _attend(self, ops: Ops, qkv: Tensor) -> Tensor:
        spec, cache = self._spec, self.kv.cache
        query, key = (self._norms[each].factors if each in self._norms else self._ones for each in "qk")
        norms = QkNorms(query, key, self._eps, spec.value_norm)
        if spec.qk_norm == "projection":
            self._norm_across_ranks(ops, qkv, norms)
        head_norms = norms if spec.qk_norm in ("head", "weightless") else None
        q = ops.store_kv(
            qkv, self._rope, cache, head_norms, spec.rope.interleaved, self._columns, spec.window > 0, self._axes
        )
        if self._query_factors is not None:
            ops.scale_by_position(q, self._query_factors)
        scale, sinks = spec.scale or spec.head_dim**-0.5, self._sinks.weight if self._sinks else None
        ahead = max(spec.window - 1, 0) if spec.bidirectional else 0
        return ops.attention(
            q, cache, scale, spec.window, spec.chunked, spec.softcap, sinks, self._bidirectional, ahead
        )

    def _norm_across_ranks(self, ops: Ops, qkv: Tensor, norms: QkNorms) -> None:
        """All-reduces the sums of squares. A KV head that several ranks hold is counted by the first of them."""
        spec = self._spec
        keys = 0 if self._layers.shard.is_copy(spec.kv_axis) else len(norms.key)
        squares = self._layers.all_reduce(ops, ops.qk_squares(qkv, len(norms.query), keys))
        ops.qk_norm(qkv, squares, norms, (spec.query_axis.size, spec.kv_axis.size))
