"""Identifies a model's weights, and estimates their size. It does not import torch."""

from functools import cached_property
from hashlib import sha256

import msgspec

from shardline_workers.checkpoints.schemes import INT8, Precision, Scheme
from shardline_workers.checkpoints.sources.pinned import Source
from shardline_workers.kv_cache.spec import CacheFormat
from shardline_workers.kv_cache.split import LEAST_SLOTS, CacheSplit, state_bytes, token_bytes
from shardline_workers.models.architecture import Architecture
from shardline_workers.models.identity import identity
from shardline_workers.models.sharding import Shard
from shardline_workers.models.stages import StepShape, balance_stages

USUAL_ROWS = {"cpu": 8, "cuda": 128}  # of a step, for balancing pipeline stages


class Weights(msgspec.Struct, frozen=True, kw_only=True, dict=True):
    """Names a model's weights and their form. Replicas with equal `Weights` give the same answers."""

    architecture: Architecture
    source: Source
    dtype: str
    scheme: Scheme
    tp: int
    device: str = "cpu"  # or cuda
    kv_dtype: str = "auto"  # or int8 or fp8
    pp: int = 1  # it changes no answer, so it is no part of the version

    @property
    def ranks(self) -> int:
        return self.tp * self.pp

    @cached_property
    def cuts(self) -> tuple[int, ...]:
        """The first layer of each pipeline stage after the first. It raises SetupError if `pp` is too large."""
        step = StepShape(USUAL_ROWS[self.device], self._width(self.scheme.layers), self._width(self.scheme.vocabulary))
        return balance_stages(self.architecture, self.pp, step) if self.pp > 1 else ()

    def shard(self, rank: int) -> Shard:
        """Describes a rank's part of the model. Ranks are numbered as `Shard.number` says."""
        return Shard(self.architecture, rank % self.tp, self.tp, self.pp - 1 - rank // self.tp, self.cuts)

    @property
    def version(self) -> str:
        """The weights version, which keys the prefix cache and which clients see as `system_fingerprint`."""
        kv_dtype = () if self.kv_dtype == "auto" else (self.kv_dtype,)
        hashed = (self.source.identity, identity(self.architecture), self.dtype, self.scheme, self.tp, *kv_dtype)
        return sha256(msgspec.msgpack.encode(hashed)).hexdigest()[:16]

    @property
    def cache_dtype(self) -> str:
        """The type of caches that are not quantized. A CPU keeps a bfloat16 model's in float16, which is finer."""
        return "float16" if (self.device, self.dtype) == ("cpu", "bfloat16") else self.dtype

    @property
    def cache_format(self) -> CacheFormat:
        return CacheFormat(self.device, self._float_bytes, self.kv_dtype != "auto")

    @property
    def estimated_bytes(self) -> int:
        """The estimated size of the weights over all ranks, including copies of KV heads."""
        return sum(map(self.rank_bytes, range(self.ranks)))

    def rank_bytes(self, rank: int) -> int:
        whole, own, scheme, width = Shard(self.architecture), self.shard(rank), self.scheme, self._width
        layers = whole.layer_weights * width(scheme.layers)
        layers += sum(scheme.wider.values()) * (INT8.bytes_per_weight - width(scheme.layers))
        layers = layers * own.layer_weights / whole.layer_weights + own.router_weights * self._float_bytes
        return int(layers + own.vocabulary_weights * width(scheme.vocabulary)) + self.tower_bytes * (rank == 0)

    @property
    def tower_bytes(self) -> int:
        """The size of any vision tower, which rank 0 holds."""
        return vision.weights * self._float_bytes if (vision := self.architecture.vision) else 0

    @property
    def kv_bytes_per_token(self) -> int:
        """The memory for each token of the cache over all ranks, including copies of KV heads."""
        return sum(map(self.rank_kv_bytes, range(self.ranks)))

    def rank_kv_bytes(self, rank: int) -> int:
        """Counts the memory that a rank needs for each token of the cache, with its share of recurrent state."""
        state = self.rank_state_bytes(rank)
        return self.rank_page_bytes(rank) + (state and -(-state // self.cache_split(None).slot_tokens))

    def rank_page_bytes(self, rank: int) -> int:
        """Counts the bytes that a rank's attention layers store for one token."""
        return token_bytes(self.shard(rank).caches, self.cache_format)

    def rank_state_bytes(self, rank: int) -> int:
        """Counts the bytes of a rank's recurrent state for one sequence."""
        return state_bytes(self.shard(rank).caches)

    def least_cache_bytes(self, rank: int) -> int:
        """Counts the bytes that a rank's cache has besides those for its tokens."""
        return LEAST_SLOTS * self.rank_state_bytes(rank)

    def cache_split(self, max_model_len: int | None) -> CacheSplit:
        """Plans how the kinds of layer share the KV cache, given the --max-model-len that was asked for."""
        ranks = [self.shard(rank).caches for rank in range(self.ranks)]
        longest, vision = max_model_len or self.architecture.max_positions, self.architecture.vision
        return CacheSplit.of(ranks, self.cache_format, longest, vision.whole_rows if vision else 0)

    def _width(self, precision: Precision | None) -> float:
        return precision.bytes_per_weight if precision else self._float_bytes

    @property
    def _float_bytes(self) -> int:
        return 4 if self.dtype == "float32" else 2
