"""Identifies a model's weights, and estimates their size. It does not import torch."""

from hashlib import sha256

import msgspec

from shardline_workers.checkpoints.schemes import INT8, Precision, Scheme
from shardline_workers.checkpoints.sources.pinned import Source
from shardline_workers.kv_cache.split import CacheSplit
from shardline_workers.models.architecture import Architecture
from shardline_workers.models.identity import identity
from shardline_workers.models.sharding import Shard


class Weights(msgspec.Struct, frozen=True, kw_only=True):
    """Names a model's weights and their form. Replicas with equal `Weights` give the same answers."""

    architecture: Architecture
    source: Source
    dtype: str
    scheme: Scheme
    tp: int
    device: str = "cpu"  # or cuda

    @property
    def version(self) -> str:
        """The weights version, which keys the prefix cache and which clients see as `system_fingerprint`."""
        hashed = (self.source.identity, identity(self.architecture), self.dtype, self.scheme, self.tp)
        return sha256(msgspec.msgpack.encode(hashed)).hexdigest()[:16]

    @property
    def cache_dtype(self) -> str:
        """On the CPU a bfloat16 model's KV is kept in float16, which has three more bits of precision."""
        return "float16" if (self.device, self.dtype) == ("cpu", "bfloat16") else self.dtype

    @property
    def estimated_bytes(self) -> int:
        """The estimated size of the weights over all ranks, including copies of KV heads."""
        return sum(map(self.rank_bytes, range(self.tp)))

    def rank_bytes(self, rank: int) -> int:
        def width(precision: Precision | None) -> float:
            return precision.bytes_per_weight if precision else self._float_bytes

        whole, own, scheme = Shard(self.architecture), Shard(self.architecture, rank, self.tp), self.scheme
        layers = whole.layer_weights * width(scheme.layers)
        layers += sum(scheme.wider.values()) * (INT8.bytes_per_weight - width(scheme.layers))
        layers = layers * own.layer_weights / whole.layer_weights + own.router_weights * self._float_bytes
        return int(layers + own.vocabulary_weights * width(scheme.vocabulary))

    @property
    def kv_bytes_per_token(self) -> int:
        """The bytes of KV for one token over all ranks, including copies of KV heads."""
        return sum(map(self.rank_kv_bytes, range(self.tp)))

    def rank_kv_bytes(self, rank: int) -> int:
        """Counts the bytes that a rank caches for one token."""
        caches = Shard(self.architecture, rank, self.tp).caches
        return sum(cache.token_values(self.device) * layers for cache, layers in caches.items()) * self._float_bytes

    def cache_split(self, max_model_len: int | None) -> CacheSplit:
        """Plans how full and sliding layers share the KV cache, given the --max-model-len that was asked for."""
        ranks = [Shard(self.architecture, rank, self.tp).caches for rank in range(self.tp)]
        return CacheSplit.of(ranks, self.device, max_model_len or self.architecture.max_positions)

    @property
    def _float_bytes(self) -> int:
        return 4 if self.dtype == "float32" else 2
