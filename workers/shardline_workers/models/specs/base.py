"""Defines what the specs of all blocks are made of, and what a mixer's spec must say.

Defaults are Llama's, and are left out of the weights version, so a new field changes no existing model's version.
"""

import math
from collections.abc import Sequence
from typing import NamedTuple

from msgspec import Struct

from shardline_core.errors import SetupError
from shardline_workers.kv_cache.spec import CacheSpec
from shardline_workers.models.axes import Axis


class Spec(Struct, frozen=True, tag=True):
    """Makes every spec hashable, so that layers that are alike count as one kind."""


class Projection(NamedTuple):
    """Describes the stacked matrices of one matmul. Names follow the layer's, and {} is an expert's index."""

    outputs: dict[str, Axis]
    inputs: Axis
    bias: bool = False
    copies: int = 1  # one for each expert
    active: int = 1  # the copies that one token goes through
    precise: bool = False  # it is tiny and rounding it would hurt, so no scheme quantizes it
    partial: bool = False  # its input is a rank's partial sum, so only one rank adds its bias


class Fused(NamedTuple):
    """Describes a module that makers store whole, and whose rows the model holds as several, to shard each alone."""

    parts: dict[str, int]  # each one's name and rows, in the stored order
    runs: int = 1  # each part is cut into so many equal runs, and the parts' runs take turns

    @property
    def size(self) -> int:
        return sum(self.parts.values())

    def rows(self) -> dict[str, list[int]]:
        """Lists the stored rows of each part."""
        period, first, found = self.size // self.runs, 0, {}
        for name, size in self.parts.items():
            own = range(first, first := first + size // self.runs)
            found[name] = [run * period + row for run in range(self.runs) for row in own]
        return found


class Rope(Spec, frozen=True):
    """Describes a rotary position embedding."""

    frequencies: tuple[float, ...]  # one for each pair of a head's dimensions that rotates, with any scaling applied
    gain: float = 1.0  # multiplies the cosines and sines
    long_frequencies: tuple[float, ...] = ()  # LongRoPE's, for a sequence longer than `Architecture.short_tokens`
    interleaved: bool = False  # a pair is two neighbours, and not one dimension from each half
    axes: tuple[int, ...] = ()  # M-RoPE's: whether each pair rotates by a token's time (0), height (1) or width (2)


NO_ROPE = Rope((0.0,))  # a rotation by zero changes nothing


class MixerSpec(Spec, frozen=True):
    """Describes the block through which a token sees earlier ones. `architecture.Mixer` lists its kinds."""

    def projections(self, hidden: Axis) -> list[Projection]:
        raise NotImplementedError

    def caches(self, rank: int, tp: int) -> tuple[CacheSpec, ...]:
        """Lists the caches that the layer allocates on a rank."""
        raise NotImplementedError

    def check(self, earlier: Sequence["MixerSpec | None"]) -> None:
        """Refuses sizes that cannot be served, by the names of the config's keys. It is given the earlier mixers."""
        raise NotImplementedError

    def workspace_floats(self, rank: int, tp: int) -> int:
        """Estimates, on the safe side, the activations of one token on a rank."""
        raise NotImplementedError

    def derived_weights(self, rank: int, tp: int) -> int:
        """Counts the floats that a rank computes from its matrices at load, and holds besides them."""
        return 0

    def attention_ops(self, rank: int, tp: int) -> int:
        """Counts a rank's arithmetic for one token to attend to one position."""
        return 0

    def borrows_from(self, layer: int) -> int:
        """Given its own layer, names the earliest whose KV or picks it reads. No pipeline stage begins between."""
        return layer

    @property
    def fused(self) -> dict[str, Fused]:
        """Describes the modules that a checkpoint may store fused, by their names in the layer."""
        return {}

    @property
    def ropes(self) -> dict[Rope, int]:
        """Gives each RoPE table that the layer reads, with at least its floats for one position."""
        return {}


def check_size(name: str, value: object, least: int = 1, most: int = 2**31 - 1) -> None:
    if not isinstance(value, int) or not least <= value <= most:
        limit = "2^31 - 1" if most == 2**31 - 1 else most
        raise SetupError(f"The config's {name} is {value}; it must be from {least} to {limit}.")


def check_gain(name: str, gain: float | None) -> None:
    if gain is not None and not (math.isfinite(gain) and 1e-9 < gain < 1e9):
        raise SetupError(f"The config's {name} must be between 1e-9 and 1e9.")
