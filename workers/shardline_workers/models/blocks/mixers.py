"""Says what the decoder needs of a mixer's forward pass, and builds the one that a spec describes."""

from collections.abc import Sequence
from typing import Protocol

from torch import Tensor

from shardline_kernels.ops import Ops
from shardline_workers.models import architecture
from shardline_workers.models.blocks.attention import Attention
from shardline_workers.models.blocks.latent_attention import LatentAttention
from shardline_workers.models.blocks.recurrent import GatedDeltaNet, Mamba2, ShortConv
from shardline_workers.models.layers import Layers, Linear
from shardline_workers.models.specs import attention, latent, recurrent


class Mixer(Protocol):
    """Runs a layer's mixer. The decoder applies `output` to the rows that it still needs, and all-reduces them."""

    output: Linear

    def __call__(self, ops: Ops, x: Tensor) -> Tensor:
        """Gives the input of `output`."""


def build_mixer(prefix: str, spec: architecture.Mixer, layers: Layers, earlier: Sequence[Mixer | None]) -> Mixer:
    """Declares a mixer's weights and caches. `earlier` has the mixer of each earlier layer."""
    match spec:
        case attention.Attention():
            source = None if spec.kv_source is None else earlier[spec.kv_source]
            return Attention(prefix, spec, layers, source.kv if isinstance(source, Attention) else None)
        case latent.LatentAttention():
            before = earlier[-1] if earlier else None
            return LatentAttention(prefix, spec, layers, before if isinstance(before, LatentAttention) else None)
        case recurrent.GatedDeltaNet():
            return GatedDeltaNet(prefix, spec, layers)
        case recurrent.Mamba2():
            return Mamba2(prefix, spec, layers)
        case recurrent.ShortConv():
            return ShortConv(prefix, spec, layers)
