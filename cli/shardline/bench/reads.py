"""Counts the bytes that a step reads from memory, which bound the speed of decoding."""

from shardline_workers.checkpoints.weights import Weights
from shardline_workers.models.sharding import Shard


class Reads:
    """Estimates the bytes that a step reads, given the `weight_bytes` that all the ranks hold together."""

    def __init__(self, weights: Weights, weight_bytes: int) -> None:
        model = Shard(weights.architecture)
        vocabulary, float_bytes = weights.scheme.vocabulary, 4 if weights.dtype == "float32" else 2
        width = vocabulary.bytes_per_weight if vocabulary else float_bytes
        self.head_bytes = model.head_weights * width
        tables = sum(weights.shard(rank).vocabulary_weights for rank in range(weights.ranks))
        layers = weight_bytes - weights.tower_bytes - (tables if weights.pp > 1 else model.vocabulary_weights) * width
        self._layer_bytes = layers - model.derived_weights * float_bytes  # a step does not read their sources
        ranks = [weights.shard(rank) for rank in range(weights.ranks)]
        precise, held = (sum(each.router_weights for each in ranks), sum(each.layer_weights for each in ranks))
        narrow = weights.scheme.layers and weights.scheme.layers.experts
        expert_width = narrow or (layers - precise * float_bytes) / held
        self._idle_bytes = (held - sum(each.active_layer_weights for each in ranks)) * expert_width
        self._expert_share = model.expert_share
        self._caches = {each: each.token_bytes(weights.cache_format) * layers for each, layers in model.caches.items()}
        self._page_bytes = sum(map(weights.rank_page_bytes, range(weights.ranks)))
        self._state_bytes = sum(map(weights.rank_state_bytes, range(weights.ranks)))

    def layer_bytes(self, tokens: int) -> float:
        """Returns the layers' bytes that a step reads, if tokens pick experts uniformly and independently."""
        unread = self._idle_bytes and self._idle_bytes * (1 - self._expert_share) ** (tokens - 1)
        return float(self._layer_bytes - unread)

    def positions(self, context: int, new: int = 1) -> float:
        """Counts the positions that a sequence's last `new` tokens attend to, averaged over the layers by KV size."""
        read = sum(size * cache.positions_read(context, new) for cache, size in self._caches.items())
        return read / max(sum(self._caches.values()), 1)

    def cache_bytes(self, context: int, new: int = 1) -> float:
        """Counts the bytes of cache that a sequence's last `new` tokens read. Recurrent state is written back too."""
        return self._page_bytes * self.positions(context, new) + 2 * self._state_bytes
