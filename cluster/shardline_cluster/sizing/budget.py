"""Counts, with no I/O, the memory and GPUs that several models take from the nodes that they share."""

from collections.abc import Iterable, Sequence
from dataclasses import dataclass
from typing import NamedTuple

from msgspec.structs import replace

from shardline_cluster.sizing.nodes import GIB, MODEST_CONTEXT, RANK_OVERHEAD_BYTES, Node, fixed_bytes, size_cache
from shardline_core.errors import SetupError, quote
from shardline_core.hashing import BLOCK_TOKENS
from shardline_workers.engine.spec import ReplicaSpec


@dataclass(frozen=True)
class Footprint:
    """Holds an amount of host memory and a number of GPUs. Models never share a GPU."""

    memory_bytes: int = 0
    gpus: int = 0

    @classmethod
    def of_nodes(cls, nodes: Iterable[Node]) -> "Footprint":
        return total(cls(node.memory_bytes, len(node.gpus)) for node in nodes if node.cores > 0)

    @classmethod
    def of_replica(cls, spec: ReplicaSpec) -> "Footprint":
        """Counts the whole KV cache, though a CPU's takes its pages only as it fills."""
        weights = spec.weights
        if weights.device != "cpu":
            return cls(RANK_OVERHEAD_BYTES * weights.ranks, weights.ranks)
        return cls(fixed_bytes(weights) + _draft_bytes(spec) + spec.kv_cache_tokens * weights.kv_bytes_per_token)

    def __add__(self, other: "Footprint") -> "Footprint":
        return Footprint(self.memory_bytes + other.memory_bytes, self.gpus + other.gpus)

    def __sub__(self, other: "Footprint") -> "Footprint":
        return self + other * -1

    def __mul__(self, count: int) -> "Footprint":
        return Footprint(self.memory_bytes * count, self.gpus * count)

    def __or__(self, other: "Footprint") -> "Footprint":
        """Takes the larger of each amount."""
        return Footprint(max(self.memory_bytes, other.memory_bytes), max(self.gpus, other.gpus))

    def __bool__(self) -> bool:
        return self.memory_bytes > 0 or self.gpus > 0

    def beyond(self, room: "Footprint") -> "Footprint":
        """Returns the part that does not fit in `room`, which may be overdrawn. It is false if all of it fits."""
        return (self - (room | Footprint())) | Footprint()


def total(footprints: Iterable[Footprint]) -> Footprint:
    return sum(footprints, Footprint())


class Need(NamedTuple):
    """Says what a model's replicas take together. One that starts on demand takes it only while it runs."""

    name: str
    footprint: Footprint
    on_demand: bool


def check_fit(needs: Sequence[Need], budget: Footprint) -> None:
    """Raises SetupError unless the models that always run fit together, and each of the others fits beside them."""
    always = [each for each in needs if not each.on_demand]
    for group in [always, *([*always, each] for each in needs if each.on_demand)] if len(needs) > 1 else ():
        taken = total(each.footprint for each in group)
        if not (short := taken.beyond(budget)):
            continue
        if short.gpus:
            parts = [f"{quote(each.name)} takes {each.footprint.gpus}" for each in group if each.footprint.gpus]
            problem = f"{taken.gpus} GPUs at once, and the server has {budget.gpus}"
            advice = "or give the small ones `device: cpu`"
        else:
            parts = [f"{quote(each.name)} takes {each.footprint.memory_bytes / GIB:.1f}" for each in group]
            problem = f"{taken.memory_bytes / GIB:.1f} GiB at once, and the server has {budget.memory_bytes / GIB:.1f}"
            advice = "or use --quantize or a smaller --kv-cache-tokens"
        raise SetupError(
            f"The models need {problem}: {', '.join(parts)}. Let them take turns with --replicas 0:1, {advice}."
        )


def with_fair_cache(spec: ReplicaSpec, memory_bytes: int, max_model_len: int | None) -> ReplicaSpec:
    """Cuts a CPU replica's default KV cache to suit its fair part of the memory, but not below a modest context."""
    weights = spec.weights
    max_model_len = max_model_len and min(max_model_len, spec.max_model_len)  # a pooling model may have taken less
    context = max_model_len or min(weights.architecture.max_positions, MODEST_CONTEXT)
    if weights.device != "cpu" or weights.architecture.encoder:  # whose cache only holds one step
        return spec
    modest = max(spec.cache_split.tokens_for(context), BLOCK_TOKENS)
    least = fixed_bytes(weights) + 2 * modest * weights.kv_bytes_per_token  # a default cache takes half of the room
    tokens, length = size_cache(weights, max(memory_bytes - _draft_bytes(spec), least), None, max_model_len)
    if tokens >= spec.kv_cache_tokens:
        return spec
    return replace(spec, kv_cache_tokens=tokens, max_model_len=min(length, spec.max_model_len))


def _draft_bytes(spec: ReplicaSpec) -> int:
    return sum(map(spec.draft_bytes, range(spec.weights.tp)))
