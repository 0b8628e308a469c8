"""Defines the forward pass of latent attention and its indexer, in the absorbed form that the ops describe."""

from functools import partial
from weakref import WeakKeyDictionary

from torch import Tensor

from shardline_kernels.latent import LatentNorm, Rotation, stack_heads
from shardline_kernels.ops import Ops
from shardline_workers.models.axes import Axis
from shardline_workers.models.layers import LayerCache, Layers, Linear
from shardline_workers.models.specs import latent as specs
from shardline_workers.models.specs.latent import NORM_EPS


class Indexer:
    """Caches each token's key, and picks the positions that it attends to."""

    def __init__(
        self, prefix: str, spec: specs.Indexer, linears: list[Linear], keys: LayerCache, rope: Tensor, layers: Layers
    ) -> None:
        self._spec, self._keys, self._rotation = spec, keys, Rotation(rope, 0, spec.interleaved)
        self._query, self._key_and_weights = linears
        names = (f"{prefix}.self_attn.indexer.k_norm.{each}" for each in ("weight", "bias"))
        self._weight, self._bias = (layers.vector(name, Axis(spec.head_dim)) for name in names)

    def __call__(self, ops: Ops, x: Tensor, compressed_query: Tensor, count: int) -> Tensor:
        """The makers' code also multiplies every score by one positive constant, which changes no pick."""
        spec, cache, both = self._spec, self._keys.cache, self._key_and_weights(ops, x, wide=True)
        ops.store_latent(both, 0, LatentNorm(self._weight.weight, self._bias.weight, NORM_EPS), self._rotation, cache)
        q = self._query(ops, compressed_query)
        ops.rotate_heads(q, spec.heads, self._rotation)
        return ops.pick_positions(q, ops.columns(both, spec.head_dim, spec.head_dim + spec.heads), cache, count)


class LatentAttention:
    """Runs a layer's latent attention up to its output projection. `before` is the previous layer's."""

    def __init__(
        self, prefix: str, spec: specs.LatentAttention, layers: Layers, before: "LatentAttention | None"
    ) -> None:
        shard, name = layers.shard, f"{prefix}.self_attn"
        self._spec, self._heads, self._rope = spec, spec.own_heads(shard.rank, shard.tp), layers.rope(spec.rope)
        linears = [layers.linear(prefix, each) for each in spec.projections(layers.hidden)]
        self._compress, self._query, expand, self.output = linears[:4]
        self._latents, *keys = map(layers.cache, spec.caches(shard.rank, shard.tp))
        self._kv_norm = layers.norm(f"{name}.kv_a_layernorm", NORM_EPS, Axis(spec.kv_rank))
        query_axis = Axis(spec.query_rank)
        self._query_norm = layers.norm(f"{name}.q_a_layernorm", NORM_EPS, query_axis) if spec.query_rank else None
        self._absorb = layers.derive(expand, partial(_key_weights, spec, self._heads))
        self._values = layers.derive(expand, partial(_value_weights, spec, self._heads))
        self._indexer = spec.indexer and Indexer(prefix, spec.indexer, linears[4:], keys[0], self._rope, layers)
        self._count = min(spec.picked, shard.architecture.max_positions)
        # The latest picks of each pass, since one may be compiled on another thread while steps run.
        self._picks: WeakKeyDictionary[Ops, Tensor] = before._picks if before else WeakKeyDictionary()

    def __call__(self, ops: Ops, x: Tensor) -> Tensor:
        spec, heads, cache = self._spec, self._heads, self._latents.cache
        if not heads:
            return ops.columns(x, 0, 0)
        compressed, norm = self._compress(ops, x), LatentNorm(self._kv_norm.factors, None, NORM_EPS)
        ops.store_latent(compressed, spec.query_rank, norm, self._rotation(spec.kv_rank), cache)
        source = self._query_norm(ops, None, ops.columns(compressed, 0, spec.query_rank)) if self._query_norm else x
        if self._indexer:
            self._picks[ops] = self._indexer(ops, x, source, self._count)
        q = self._query(ops, source)
        ops.rotate_heads(q, heads, self._rotation(spec.key_dim))
        absorbed = ops.head_linear(q, self._absorb.matrix, heads, spec.kv_rank)
        mixed = ops.latent_attention(absorbed, q, heads, cache, spec.scale, self._picks[ops] if spec.picked else None)
        return ops.head_linear(mixed, self._values.matrix, heads, spec.value_dim)

    def _rotation(self, first: int) -> Rotation:
        return Rotation(self._rope, first, self._spec.rope.interleaved)


def _key_weights(spec: specs.LatentAttention, heads: int, kv_b: Tensor) -> Tensor:
    return stack_heads(_by_head(spec, heads, kv_b)[:, : spec.key_dim].mT)


def _value_weights(spec: specs.LatentAttention, heads: int, kv_b: Tensor) -> Tensor:
    return stack_heads(_by_head(spec, heads, kv_b)[:, spec.key_dim :])


def _by_head(spec: specs.LatentAttention, heads: int, kv_b: Tensor) -> Tensor:
    return kv_b.reshape(heads, spec.key_dim + spec.value_dim, spec.kv_rank)
