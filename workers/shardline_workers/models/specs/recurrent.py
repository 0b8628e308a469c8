"""Describes the mixers whose cache is a state of fixed size: the gated delta net, Mamba2 and the short convolution.

Heads are sharded as attention's are. The heads that share a key, or a B and a C, stay with it, and ranks that outnumber
those each copy one and split its heads.
"""

from collections.abc import Sequence

from shardline_core.errors import SetupError
from shardline_workers.kv_cache.spec import CacheSpec, RecurrentState
from shardline_workers.models.axes import Axis, Heads, Split
from shardline_workers.models.specs.base import Fused, MixerSpec, Projection, check_size

MAX_TAPS = 16
MAX_HEADS = 4096
MAX_STATE_DIM = 512  # of either side of a head's state


class ConvolvedMixer(MixerSpec, frozen=True):
    """Describes a mixer in which some projections pass through a causal convolution of each channel by itself."""

    taps: int

    @property
    def convolved(self) -> dict[str, Axis]:
        """Gives the channels of each of the convolution's modules, in order."""
        raise NotImplementedError

    def channels(self, rank: int, tp: int) -> int:
        return sum(len(axis.span(rank, tp)) for axis in self.convolved.values())

    def conv_cache(self, rank: int, tp: int) -> RecurrentState:
        return RecurrentState(self.channels(rank, tp) * (self.taps - 1), "conv")

    def workspace_floats(self, rank: int, tp: int) -> int:
        return 5 * self.channels(rank, tp)


class GatedDeltaNet(ConvolvedMixer, frozen=True):
    """Describes the linear attention of Qwen3-Next and Qwen3.5."""

    key_heads: int
    value_heads: int
    key_dim: int
    value_dim: int

    @property
    def key_axis(self) -> Heads:
        return Heads(self.key_heads * self.key_dim, self.key_dim, self.value_heads, self.key_heads, is_kv=True)

    @property
    def value_axis(self) -> Heads:
        return Heads(self.value_heads * self.value_dim, self.value_dim, self.value_heads, self.key_heads, is_kv=False)

    @property
    def head_axis(self) -> Heads:
        return Heads(self.value_heads, 1, self.value_heads, self.key_heads, is_kv=False)

    @property
    def convolved(self) -> dict[str, Axis]:
        return self._parts("conv1d", "qkv")

    @property
    def fused(self) -> dict[str, Fused]:
        """Qwen3.5 stores the first two, and Qwen3-Next all but the first."""
        return {
            "linear_attn.in_proj_qkv": _fused(self._parts("in_proj", "qkv")),
            "linear_attn.conv1d": _fused(self.convolved),
            "linear_attn.in_proj_qkvz": _fused(self._parts("in_proj", "qkvz"), self.key_heads),
            "linear_attn.in_proj_ba": _fused(self._parts("in_proj", "ba"), self.key_heads),
        }

    def projections(self, hidden: Axis) -> list[Projection]:
        return [
            Projection(self._parts("in_proj", "qkvz"), hidden),
            Projection(self._parts("in_proj", "ba"), hidden, precise=True),
            Projection({"linear_attn.out_proj": hidden}, self.value_axis),
        ]

    def caches(self, rank: int, tp: int) -> tuple[CacheSpec, ...]:
        return self.conv_cache(rank, tp), RecurrentState(len(self.value_axis.span(rank, tp)) * self.key_dim)

    def check(self, earlier: Sequence[MixerSpec | None]) -> None:
        check_size("linear_conv_kernel_dim", self.taps, most=MAX_TAPS)
        check_size("linear_key_head_dim", self.key_dim, most=MAX_STATE_DIM)
        check_size("linear_value_head_dim", self.value_dim, most=MAX_STATE_DIM)
        _check_heads("linear_num_value_heads", self.value_heads, "linear_num_key_heads", self.key_heads)

    def _parts(self, module: str, letters: str) -> dict[str, Axis]:
        axes = dict.fromkeys("qk", self.key_axis) | dict.fromkeys("vz", self.value_axis)
        return {f"linear_attn.{module}_{letter}": axes.get(letter, self.head_axis) for letter in letters}


class Mamba2(ConvolvedMixer, frozen=True):
    """Describes a Mamba2 layer. The heads of a group share a B, a C and an RMSNorm."""

    heads: int
    groups: int
    head_dim: int
    state_dim: int
    step_limits: tuple[float, float]
    bias: bool = False
    conv_bias: bool = True

    @property
    def inner_axis(self) -> Heads:
        return Heads(self.heads * self.head_dim, self.head_dim, self.heads, self.groups, is_kv=False)

    @property
    def group_axis(self) -> Heads:
        return Heads(self.groups * self.state_dim, self.state_dim, self.heads, self.groups, is_kv=True)

    @property
    def head_axis(self) -> Heads:
        return Heads(self.heads, 1, self.heads, self.groups, is_kv=False)

    @property
    def convolved(self) -> dict[str, Axis]:
        return self._parts("conv1d", "x", "B", "C")

    @property
    def fused(self) -> dict[str, Fused]:
        projection = self._parts("in_proj", "z", "x", "B", "C", "dt")
        return {"mamba.in_proj": _fused(projection), "mamba.conv1d": _fused(self.convolved)}

    def projections(self, hidden: Axis) -> list[Projection]:
        return [
            Projection(self._parts("in_proj", "x", "B", "C", "z"), hidden, self.bias),
            Projection(self._parts("in_proj", "dt"), hidden, self.bias, precise=True),
            Projection({"mamba.out_proj": hidden}, self.inner_axis, self.bias),
        ]

    def caches(self, rank: int, tp: int) -> tuple[CacheSpec, ...]:
        return self.conv_cache(rank, tp), RecurrentState(len(self.inner_axis.span(rank, tp)) * self.state_dim)

    def check(self, earlier: Sequence[MixerSpec | None]) -> None:
        check_size("mamba_d_conv or conv_kernel", self.taps, most=MAX_TAPS)
        check_size("mamba_d_head or mamba_head_dim", self.head_dim, most=MAX_STATE_DIM)
        check_size("mamba_d_state or ssm_state_size", self.state_dim, most=MAX_STATE_DIM)
        _check_heads("mamba_n_heads or mamba_num_heads", self.heads, "mamba_n_groups or n_groups", self.groups)
        if not 0 <= self.step_limits[0] <= self.step_limits[1]:
            raise SetupError(f"The config's time_step_limit is {list(self.step_limits)}; it must rise from 0 up.")

    def _parts(self, module: str, *names: str) -> dict[str, Axis]:
        axes = {"B": self.group_axis, "C": self.group_axis, "dt": self.head_axis}
        return {f"mamba.{module}_{name}": axes.get(name, self.inner_axis) for name in names}


class ShortConv(ConvolvedMixer, frozen=True):
    """Describes LFM2's gated convolution, C * conv(B * x)."""

    width: int
    bias: bool = False

    @property
    def convolved(self) -> dict[str, Axis]:
        return {"conv.conv": Split(self.width)}

    @property
    def fused(self) -> dict[str, Fused]:
        return {"conv.in_proj": _fused(self._parts)}

    def projections(self, hidden: Axis) -> list[Projection]:
        output = Projection({"conv.out_proj": hidden}, Split(self.width), self.bias)
        return [Projection(self._parts, hidden, self.bias), output]

    def caches(self, rank: int, tp: int) -> tuple[CacheSpec, ...]:
        return (self.conv_cache(rank, tp),)

    def check(self, earlier: Sequence[MixerSpec | None]) -> None:
        check_size("conv_L_cache", self.taps, most=MAX_TAPS)

    @property
    def _parts(self) -> dict[str, Axis]:
        return {f"conv.in_proj_{name}": Split(self.width) for name in "BCx"}


def _fused(parts: dict[str, Axis], runs: int = 1) -> Fused:
    return Fused({name: axis.size for name, axis in parts.items()}, runs)


def _check_heads(heads_key: str, heads: int, groups_key: str, groups: int) -> None:
    check_size(heads_key, heads, most=MAX_HEADS)
    check_size(groups_key, groups)
    if heads % groups:
        raise SetupError(f"The config's {heads_key}, {heads}, is not a multiple of its {groups_key}, {groups}.")
