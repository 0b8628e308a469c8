"""Records the ops of recurrent layers. csrc/isa/recurrent.h describes the layout of their states."""

from dataclasses import dataclass

import torch
from torch import Tensor

from shardline_kernels.cpu import _native
from shardline_kernels.cpu.buffers import BufferRecorder
from shardline_kernels.cpu.layout import Arena
from shardline_kernels.recurrent import DeltaRule, Ssm


@dataclass(frozen=True)
class StateCache:
    """One recurrent op's states, as float32 [slots, width]. A slot takes no memory until it is a target."""

    native: _native.State
    data: Tensor

    @classmethod
    def allocate(cls, slots: int, width: int, arena: Arena) -> "StateCache":
        data = arena.take((slots, width), torch.float32)
        return cls(_native.State(data.numpy()), data)

    @property
    def nbytes(self) -> int:
        return self.data.nbytes


class RecurrentRecorder(BufferRecorder):
    """Implements `RecurrentOps` by appending to a program."""

    def causal_conv(self, x: Tensor, weight: Tensor, bias: Tensor | None, silu: bool, state: StateCache) -> Tensor:
        out, by_tap = self._like(x, len(weight)), weight.T.contiguous()
        offsets = None if bias is None else bias.numpy()
        self._program.causal_conv(self._rows(x), by_tap.numpy(), offsets, silu, state.native, self._rows(out))
        self._held += [by_tap, bias, state]
        return out

    def gated_delta(self, qkv: Tensor, gates: Tensor, rule: DeltaRule, state: StateCache) -> Tensor:
        out = self._like(qkv, len(rule.rates) * rule.value_dim)
        rates, step_bias = rule.rates.tolist(), rule.step_bias.tolist()
        native = _native.DeltaRule(rule.key_heads, rule.key_dim, rule.value_dim, rates, step_bias)
        self._program.gated_delta(self._rows(qkv), self._rows(gates), native, state.native, self._rows(out))
        self._held.append(state)
        return out

    def selective_scan(self, xbc: Tensor, steps: Tensor, ssm: Ssm, state: StateCache) -> Tensor:
        out = self._like(xbc, len(ssm.rates) * ssm.head_dim)
        rates, step_bias, skips = ssm.rates.tolist(), ssm.step_bias.tolist(), ssm.skips.tolist()
        native = _native.Ssm(ssm.groups, ssm.head_dim, ssm.state_dim, rates, step_bias, skips, ssm.step_limits)
        self._program.selective_scan(self._rows(xbc), self._rows(steps), native, state.native, self._rows(out))
        self._held.append(state)
        return out

    def gate(self, x: Tensor, gates: Tensor, first: int, activation: str) -> None:
        self._program.gate(self._rows(x), self._rows(gates), first, activation)

    def group_norm(self, x: Tensor, weight: Tensor, size: int, eps: float) -> None:
        self._program.group_norm(self._rows(x), weight.numpy(), size, eps)
        self._held.append(weight)
