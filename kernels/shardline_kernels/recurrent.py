"""Declares the ops of recurrent layers, whose cache is one state for each sequence.

A state cache is float32 [slots, width], from `Backend.new_state`, and its layout within a slot is the back end's own.
A sequence starts from the slot in the batch's `state_sources`, and the state that follows a row is written to that
row's slot in `state_targets`. So one step can keep a snapshot in the middle of a chunk, and going on from a snapshot
needs no copy. A sequence's last row may name its own source; no other target of a batch is a source or named twice.

Every back end advances the state one token after another, so a token's bits do not depend on where its chunk began.
"""

from collections.abc import Callable
from typing import Any, NamedTuple, Protocol

from torch import Tensor


class DeltaRule(NamedTuple):
    """Holds this rank's part of a gated delta net. Value head v reads key head v // (value heads / key_heads)."""

    key_heads: int
    key_dim: int
    value_dim: int
    rates: Tensor  # float32 [value heads]: -exp(A_log)
    step_bias: Tensor  # float32 [value heads]: dt_bias

    @property
    def state_width(self) -> int:
        return len(self.rates) * self.key_dim * self.value_dim

    def map(self, change: Callable[[Tensor], Tensor]) -> "DeltaRule":
        return self._replace(rates=change(self.rates), step_bias=change(self.step_bias))


class Ssm(NamedTuple):
    """Holds this rank's part of a Mamba2 layer. Head h reads the B and C of group h // (heads / groups)."""

    groups: int
    head_dim: int
    state_dim: int
    rates: Tensor  # float32 [heads]: -exp(A_log)
    step_bias: Tensor  # float32 [heads]: dt_bias
    skips: Tensor  # float32 [heads]: D
    step_limits: tuple[float, float]

    @property
    def state_width(self) -> int:
        return len(self.rates) * self.head_dim * self.state_dim

    def map(self, change: Callable[[Tensor], Tensor]) -> "Ssm":
        return self._replace(rates=change(self.rates), step_bias=change(self.step_bias), skips=change(self.skips))


class RecurrentOps(Protocol):
    """The ops that recurrent layers add to `Ops`. A rank may hold no heads, and then their results have no columns."""

    def causal_conv(self, x: Tensor, weight: Tensor, bias: Tensor | None, silu: bool, state: Any) -> Tensor:
        """Convolves each of x's first `channels` columns over its sequence, and gives [rows, channels].

        weight is float32 [channels, taps], whose last tap meets the row itself, and bias is float32 [channels].
        The state is channels * (taps - 1) wide, and holds the earlier inputs.
        """

    def gated_delta(self, qkv: Tensor, gates: Tensor, rule: DeltaRule, state: Any) -> Tensor:
        """Runs the gated delta rule on qkv [rows, q | k | v], and gives [rows, value heads * value_dim].

        gates is float32 [rows, b | a], with one of each for every value head. Each head of q and k is divided by
        sqrt(its squares + 1e-6), and q by sqrt(key_dim) too. Then with a head's state S [key_dim, value_dim]:
        S *= exp(rate * softplus(a + step_bias)); S += outer(k, sigmoid(b) * (v - k @ S)); the result is q @ S.
        """

    def selective_scan(self, xbc: Tensor, steps: Tensor, ssm: Ssm, state: Any) -> Tensor:
        """Runs Mamba2's recurrence on xbc [rows, x | B | C], and gives [rows, heads * head_dim].

        The last `heads` columns of steps are the time steps. With dt = clamp(softplus(step + step_bias), step_limits)
        and a head's state S [head_dim, state_dim]: S = S * exp(rate * dt) + outer(dt * x, B); the result is
        S @ C + skip * x.
        """

    def gate(self, x: Tensor, gates: Tensor, first: int, activation: str) -> None:
        """Multiplies x in place by the activation of as many columns of gates, from column `first` on.

        The activation is "silu", "sigmoid" or "identity".
        """

    def group_norm(self, x: Tensor, weight: Tensor, size: int, eps: float) -> None:
        """Gives each run of `size` columns an RMSNorm of its own, in place. weight is float32, and as wide as x."""
