"""Defines the forward passes of the dense MLP and the mixtures of experts."""

from functools import cached_property

import torch
from torch import Tensor

from shardline_kernels.ops import Activation, ClampedSwiglu, Expert, Experts, Ops, RouterRule
from shardline_workers.models.axes import Axis
from shardline_workers.models.layers import Layers
from shardline_workers.models.specs import feed_forward as specs


class Mlp:
    """Runs an MLP, and gives this rank's partial sum."""

    def __init__(self, prefix: str, spec: specs.Mlp, layers: Layers, name: str = "") -> None:
        self._gate_up, self._down = (layers.linear(prefix, each) for each in spec.projections(layers.hidden, name))
        self._activation = _activation(spec)

    def __call__(self, ops: Ops, x: Tensor) -> Tensor:
        return self._down(ops, ops.act_and_mul(self._gate_up(ops, x), self._activation))


class MoE:
    """Runs a layer's router, its routed experts and any shared expert, and gives this rank's partial sum."""

    def __init__(self, prefix: str, spec: specs.MoE, layers: Layers) -> None:
        *_, gate_up, down = spec.projections(layers.hidden)
        self._spec, self._router = spec, layers.linear(prefix, spec.router(layers.hidden))
        self._shared = Mlp(prefix, spec.shared, layers, "mlp.shared_expert") if spec.shared else None
        self._latent = [layers.linear(prefix, each) for each in spec.latent_projections(layers.hidden)]
        self._experts = [
            [layers.linear(prefix, each, index) for each in (gate_up, down)] for index in range(spec.count)
        ]
        layers.stacks += map(list, zip(*self._experts, strict=True))
        each, correction = Axis(spec.count), f"{prefix}.mlp.gate.e_score_correction_bias"
        self._correction = layers.vector(correction, each) if spec.routing.correction else None
        self._gains = layers.vector(f"{prefix}.router.per_expert_scale", each) if spec.beside else None

    def __call__(self, ops: Ops, x: Tensor, router_input: Tensor | None = None) -> Tensor:
        spec, matrices = self._spec, [Expert(gate_up.matrix, down.matrix) for gate_up, down in self._experts]
        shared = self._shared(ops, x) if self._shared else None
        experts = Experts(matrices, spec.chosen, spec.normalized, _activation(spec.expert), self._rule)
        scores = self._router(ops, x if router_input is None else router_input, wide=True)
        if not self._latent:
            return ops.experts(x, scores, experts, shared)
        into, back = self._latent
        out = back(ops, ops.experts(into(ops, x), scores, experts, None))
        if shared is not None:
            ops.add(shared, out)
        return out

    @cached_property
    def _rule(self) -> RouterRule:
        spec, bias = self._spec.routing, self._correction.weight if self._correction else None
        gains = self._gains.weight if self._gains else None
        if spec.gain != 1:
            gains = spec.gain * (torch.ones(self._spec.count) if gains is None else gains)
        return RouterRule(spec.sigmoid, bias, spec.groups, spec.kept_groups, gains, spec.weighs_inputs)


class MlpBesideMoE:
    """Runs Gemma 4's dense MLP and its experts side by side. Each result is all-reduced and normalized by itself."""

    def __init__(self, prefix: str, dense: specs.Mlp, spec: specs.MoE, eps: float, layers: Layers) -> None:
        self._layers, hidden = layers, layers.hidden
        self._dense, self._experts = Mlp(prefix, dense, layers), MoE(prefix, spec, layers)
        self._after_dense = layers.norm(f"{prefix}.post_feedforward_layernorm_1", eps, hidden)
        self._before_router = layers.norm(f"{prefix}.router", eps, hidden, hidden.size**-0.5, tensor="scale")
        self._before_experts = layers.norm(f"{prefix}.pre_feedforward_layernorm_2", eps, hidden)
        self._after_experts = layers.norm(f"{prefix}.post_feedforward_layernorm_2", eps, hidden)

    def __call__(self, ops: Ops, x: Tensor, residual: Tensor) -> Tensor:
        """x is the dense MLP's input. The router and the experts read the residual."""
        out = self._after_dense(ops, None, self._layers.all_reduce(ops, self._dense(ops, x)))
        routed = self._experts(ops, self._before_experts(ops, None, residual), self._before_router(ops, None, residual))
        ops.add(self._after_experts(ops, None, self._layers.all_reduce(ops, routed)), out)
        return out


def _activation(spec: specs.Mlp) -> Activation:
    own = spec.activation
    return own if isinstance(own, str) else ClampedSwiglu(own.alpha, own.limit)
