"""Describes a model that the eager runner serves, as far as sizing and planning need. It imports no torch."""

from msgspec import Struct

from shardline_workers.kv_cache.spec import PagedKv
from shardline_workers.models.axes import Units

LACKS = ("bit-identical answers", "quantization", "saves", "checksums", "LoRA adapters")


class EagerPart(Struct, frozen=True):
    """Counts the weights of some modules that the ranks share in the same way."""

    weights: int
    units: int  # the heads, experts or rows between which they can be cut. With 1, every rank holds them whole
    routed: bool = False  # they are experts, of which a token goes through only some


class EagerKv(Struct, frozen=True):
    """Describes one call of attention in a forward pass."""

    module: str
    heads: int
    kv_heads: int
    width: int  # of a key and a value together
    units: int  # its KV heads if TP cuts it, and otherwise 1
    layer: int = 0

    def cache(self, rank: int, tp: int) -> PagedKv:
        """Gives no window, since every layer of an eager model keeps all of its positions."""
        return PagedKv(Units(self.kv_heads, self.units).span(rank, tp), -(-self.width // 2), 0)

    def attention_ops(self, rank: int, tp: int) -> int:
        return 2 * self.width * len(self.cache(rank, tp).heads) * self.heads // self.kv_heads


class Eager(Struct, frozen=True):
    """Names transformers' class for a model, and holds what a trace of that class found."""

    model_class: str
    config: str  # as JSON
    parts: tuple[EagerPart, ...]  # all but the embedding and the LM head
    kv: tuple[EagerKv, ...]
    expert_share: float = 1.0
    layers: int = 1  # between which it can be cut into pipeline stages
    stack: str = ""  # the module that lists those
    returns_tuple: bool = False  # each of them does, with its hidden state first

    @property
    def can_shard(self) -> bool:
        return any(part.units > 1 for part in self.parts)

    @property
    def lacks(self) -> tuple[str, ...]:
        return LACKS if self.can_shard else (*LACKS, "a TP plan")

    def weights(self, rank: int, tp: int, active: bool = False) -> int:
        """Counts the weights that a rank holds, or those of them that one token goes through."""
        return sum(
            int(
                len(Units(part.weights, part.units).span(rank, tp))
                * (self.expert_share if active and part.routed else 1)
            )
            for part in self.parts
        )
