"""Runs the ops of recurrent layers in plain torch, one token after another, for the reference back end."""

from collections.abc import Callable
from itertools import pairwise

import torch
from torch import Tensor
from torch.nn import functional

from shardline_kernels.ops import NO_STATE, Batch
from shardline_kernels.recurrent import DeltaRule, Ssm

GATE_ACTIVATIONS: dict[str, Callable[[Tensor], Tensor]] = {
    "silu": functional.silu,
    "sigmoid": torch.sigmoid,
    "identity": lambda x: x,
}

Advance = Callable[[int, Tensor], tuple[Tensor, Tensor]]  # from a row and the state before it, to its result and state


class RecurrentReference:
    """Implements `RecurrentOps` over one batch, in float32. A state cache is [slots, width].

    The ops are differentiable, for `--quantize auto`, so those that work in place read a copy.
    """

    def __init__(self, batch: Batch) -> None:
        self._sequences = [range(*run) for run in pairwise(batch.starts.tolist())]
        sources, targets = batch.state_sources, batch.state_targets
        self._sources: list[int] = [NO_STATE] * len(self._sequences) if sources is None else sources.tolist()
        self._targets: list[int] = [NO_STATE] * len(batch.tokens) if targets is None else targets.tolist()

    def causal_conv(self, x: Tensor, weight: Tensor, bias: Tensor | None, silu: bool, state: Tensor) -> Tensor:
        channels, taps = weight.shape
        inputs = x[:, None, :channels].float()

        def advance(row: int, earlier: Tensor) -> tuple[Tensor, Tensor]:
            window = torch.cat([earlier, inputs[row]])
            return (window * weight.T).sum(0), window[1:]

        out = self._scan(advance, state, (taps - 1, channels), channels)
        out = out if bias is None else out + bias
        return (functional.silu(out) if silu else out).to(x.dtype)

    def gated_delta(self, qkv: Tensor, gates: Tensor, rule: DeltaRule, state: Tensor) -> Tensor:
        heads, keys = len(rule.rates), rule.key_heads * rule.key_dim
        if not heads:
            return qkv.new_empty(len(qkv), 0)
        q, k, v = qkv.float().split([keys, keys, heads * rule.value_dim], 1)
        q, k = (_by_head(each, rule.key_dim, heads) for each in (q, k))
        q, k = (each * torch.rsqrt(each.square().sum(-1, keepdim=True) + 1e-6) for each in (q, k))
        q, v = q * rule.key_dim**-0.5, _by_head(v, rule.value_dim, heads)
        b, a = gates.float().split(heads, 1)
        strengths = b.sigmoid()[:, :, None, None]
        decays = (rule.rates * functional.softplus(a + rule.step_bias)).exp()[:, :, None, None]

        def advance(row: int, memory: Tensor) -> tuple[Tensor, Tensor]:
            memory = memory * decays[row]
            memory = memory + k[row].mT * (strengths[row] * (v[row] - k[row] @ memory))
            return q[row] @ memory, memory

        return self._scan(advance, state, (heads, rule.key_dim, rule.value_dim), heads * rule.value_dim).to(qkv.dtype)

    def selective_scan(self, xbc: Tensor, steps: Tensor, ssm: Ssm, state: Tensor) -> Tensor:
        heads, shared = len(ssm.rates), ssm.groups * ssm.state_dim
        if not heads:
            return xbc.new_empty(len(xbc), 0)
        x, b, c = xbc.float().split([heads * ssm.head_dim, shared, shared], 1)
        x, b, c = _by_head(x, ssm.head_dim, heads), _by_head(b, ssm.state_dim, heads), _by_head(c, ssm.state_dim, heads)
        dt = functional.softplus(steps[:, -heads:].float() + ssm.step_bias).clamp(*ssm.step_limits)
        decays, inputs = (ssm.rates * dt).exp()[:, :, None, None], dt[:, :, None, None] * x

        def advance(row: int, memory: Tensor) -> tuple[Tensor, Tensor]:
            memory = memory * decays[row] + inputs[row].mT * b[row]
            return memory @ c[row].mT, memory

        out = self._scan(advance, state, (heads, ssm.head_dim, ssm.state_dim), heads * ssm.head_dim)
        return (out + (ssm.skips[:, None, None] * x).flatten(1)).to(xbc.dtype)

    def gate(self, x: Tensor, gates: Tensor, first: int, activation: str) -> None:
        x.copy_(x.clone() * GATE_ACTIVATIONS[activation](gates[:, first : first + x.shape[1]].float()))

    def group_norm(self, x: Tensor, weight: Tensor, size: int, eps: float) -> None:
        if x.numel():
            runs = x.to(torch.float32, copy=True).reshape(len(x), -1, size)
            x.copy_((runs * torch.rsqrt(runs.square().mean(-1, keepdim=True) + eps)).flatten(1) * weight)

    def _scan(self, advance: Advance, state: Tensor, shape: tuple[int, ...], width: int) -> Tensor:
        """Advances each sequence from its source, keeps the states that have a target, and gives [rows, width]."""
        results = [state.new_empty(0)]
        for rows, source in zip(self._sequences, self._sources, strict=True):
            current = state.new_zeros(shape) if source == NO_STATE else state[source].view(shape)
            for row in rows:
                result, current = advance(row, current)
                results.append(result.flatten())
                if self._targets[row] != NO_STATE:
                    state[self._targets[row]] = current.flatten()
        return torch.cat(results).view(len(self._targets), width)


def _by_head(x: Tensor, dim: int, heads: int) -> Tensor:
    """Gives each head its run of x's columns, which neighbours may share, as [rows, heads, 1, dim]."""
    runs = x.shape[1] // dim
    return x.reshape(len(x), runs, 1, dim).repeat_interleave(heads // runs, 1)
