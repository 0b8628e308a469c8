"""Defines the forward passes of the recurrent mixers."""

from functools import cached_property

import torch
from torch import Tensor

from shardline_kernels.ops import Ops, QkNorms
from shardline_kernels.recurrent import DeltaRule, Ssm
from shardline_workers.models.axes import Axis
from shardline_workers.models.layers import LayerCache, Layers
from shardline_workers.models.specs import recurrent as specs


class CausalConv:
    """Holds a mixer's convolution, and runs it on the first columns of its input."""

    def __init__(self, prefix: str, spec: specs.ConvolvedMixer, layers: Layers, bias: bool, state: LayerCache) -> None:
        modules = spec.convolved.items()
        self._weights = [layers.vector(f"{prefix}.{name}.weight", axis, spec.taps) for name, axis in modules]
        self._biases = [layers.vector(f"{prefix}.{name}.bias", axis) for name, axis in modules if bias]
        self._state = state

    def __call__(self, ops: Ops, x: Tensor, silu: bool) -> Tensor:
        return ops.causal_conv(x, *self._joined, silu, self._state.cache)

    @cached_property
    def _joined(self) -> tuple[Tensor, Tensor | None]:
        bias = torch.cat([each.weight for each in self._biases]) if self._biases else None
        return torch.cat([each.weight for each in self._weights]), bias


class GatedDeltaNet:
    """Runs the convolution, the gated delta rule, each head's RMSNorm and then the output gate."""

    def __init__(self, prefix: str, spec: specs.GatedDeltaNet, layers: Layers) -> None:
        self._spec, self._shard, module = spec, layers.shard, f"{prefix}.linear_attn"
        self._qkvz, self._gates, self.output = (layers.linear(prefix, each) for each in spec.projections(layers.hidden))
        conv_state, self._state = map(layers.cache, spec.caches(self._shard.rank, self._shard.tp))
        self._conv = CausalConv(prefix, spec, layers, False, conv_state)
        self._a_log, self._dt_bias = (layers.vector(f"{module}.{x}", spec.head_axis) for x in ("A_log", "dt_bias"))
        self._norm = layers.vector(f"{module}.norm.weight", Axis(spec.value_dim))  # it takes no `norm_offset`

    def __call__(self, ops: Ops, x: Tensor) -> Tensor:
        qkvz, gates = self._qkvz(ops, x), self._gates(ops, x, wide=True)
        out = ops.gated_delta(self._conv(ops, qkvz, silu=True), gates, self._rule, self._state.cache)
        ops.group_norm(out, self._factors, self._spec.value_dim, self._shard.architecture.norm_eps)
        ops.gate(out, qkvz, self._spec.channels(self._shard.rank, self._shard.tp), "silu")
        return out

    @cached_property
    def _rule(self) -> DeltaRule:
        spec = self._spec
        key_heads = len(spec.key_axis.heads(self._shard.rank, self._shard.tp))
        return DeltaRule(key_heads, spec.key_dim, spec.value_dim, _rates(self._a_log.weight), self._dt_bias.weight)

    @cached_property
    def _factors(self) -> Tensor:
        return self._norm.weight.repeat(len(self._a_log.weight))


class Mamba2:
    """Runs the convolution, the selective scan, the output gate and then each group's RMSNorm."""

    def __init__(self, prefix: str, spec: specs.Mamba2, layers: Layers) -> None:
        self._spec, self._layers, shard, module = spec, layers, layers.shard, f"{prefix}.mamba"
        self._xbcz, self._steps, self.output = (layers.linear(prefix, each) for each in spec.projections(layers.hidden))
        conv_state, self._state = map(layers.cache, spec.caches(shard.rank, shard.tp))
        self._conv = CausalConv(prefix, spec, layers, spec.conv_bias, conv_state)
        self._by_head = [layers.vector(f"{module}.{name}", spec.head_axis) for name in ("A_log", "dt_bias", "D")]
        self._norm = layers.vector(f"{module}.norm.weight", spec.inner_axis)
        self._groups = spec.group_axis.heads(shard.rank, shard.tp)
        self._group_size, self._eps = spec.inner_axis.size // spec.groups, shard.architecture.norm_eps

    def __call__(self, ops: Ops, x: Tensor) -> Tensor:
        shard, xbcz, steps = self._layers.shard, self._xbcz(ops, x), self._steps(ops, x, wide=True)
        out = ops.selective_scan(self._conv(ops, xbcz, silu=True), steps, self._ssm, self._state.cache)
        ops.gate(out, xbcz, self._spec.channels(shard.rank, shard.tp), "silu")
        if shard.tp > self._spec.groups:
            self._norm_across_ranks(ops, out)
        else:
            ops.group_norm(out, self._norm.weight, self._group_size, self._eps)
        return out

    def _norm_across_ranks(self, ops: Ops, x: Tensor) -> None:
        """Normalizes a rank's part of its one group. Each all-reduce of `qk_squares` sums the squares of two groups."""
        weight = self._norm.weight
        for first in range(0, self._spec.groups, 2):
            even, odd = (weight if group in self._groups else weight[:0] for group in (first, first + 1))
            squares = self._layers.all_reduce(ops, ops.qk_squares(x, len(even), len(odd)))
            if len(even) or len(odd):
                ops.qk_norm(x, squares, QkNorms(even, odd, self._eps), (self._group_size, self._group_size))

    @cached_property
    def _ssm(self) -> Ssm:
        spec, (a_log, dt_bias, skips) = self._spec, (each.weight for each in self._by_head)
        return Ssm(len(self._groups), spec.head_dim, spec.state_dim, _rates(a_log), dt_bias, skips, spec.step_limits)


class ShortConv:
    """Runs C * conv(B * x)."""

    def __init__(self, prefix: str, spec: specs.ShortConv, layers: Layers) -> None:
        shard = layers.shard
        self._bcx, self.output = (layers.linear(prefix, each) for each in spec.projections(layers.hidden))
        self._conv = CausalConv(prefix, spec, layers, spec.bias, layers.cache(spec.conv_cache(shard.rank, shard.tp)))
        self._width = spec.channels(shard.rank, shard.tp)

    def __call__(self, ops: Ops, x: Tensor) -> Tensor:
        bcx = self._bcx(ops, x)
        gated = ops.columns(bcx, 0, self._width)
        ops.gate(gated, bcx, 2 * self._width, "identity")
        out = self._conv(ops, gated, silu=False)
        ops.gate(out, bcx, self._width, "identity")
        return out


def _rates(a_log: Tensor) -> Tensor:
    """Computes -exp(A_log) in float64, so that it rounds alike whatever instructions a node has."""
    return -a_log.double().exp().float()
