"""Estimates the capacity and speed of a model on some GPUs, by the server's own sizing rules and with no I/O."""

from bisect import bisect_left
from collections.abc import Iterator, Sequence
from dataclasses import dataclass

from msgspec import Struct
from msgspec.structs import replace

from shardline.bench.reads import Reads
from shardline.plan.cards import Card
from shardline_cluster.sizing.gpus import LARGEST_TP, GpuCapacity
from shardline_workers.checkpoints.schemes import Precision, Scheme
from shardline_workers.checkpoints.weights import Weights
from shardline_workers.engine.spec import LEAST_CONTEXT, MOST_KV_TOKENS, ReplicaSpec
from shardline_workers.models.stages import allowed_cuts

# For each quantized weight in each step, the reference back end writes a 16-bit copy and reads it. Before that, it
# unpacks a 4-bit one, in passes that move five bytes more.
DEQUANTIZING_BYTES, UNPACKING_BYTES = 4, 5
MOST_PROPOSED_NODES = 16
WORTH_A_STAGE = 1.1  # the gain in users for each GPU. A stage adds a hop to every token, and a node that can fail


class StageLayout(Struct, frozen=True):
    """Describes one pipeline stage of a layout, which is all of it at PP 1."""

    first_layer: int
    layers: int
    rank_weight_bytes: int  # its largest shard


class Layout(Struct, frozen=True, kw_only=True):
    """An entry of --json. Bytes and tokens are one replica's, and `users` and `total_tps` are all the replicas'."""

    tp: int
    pp: int
    scheme: str
    fits: bool
    weight_bytes: int
    kv_tokens: int
    kv_bytes: int  # with any recurrent state
    kv_bytes_per_token: int
    state_bytes_per_sequence: int
    rank_weight_bytes: int  # the largest shard
    rank_workspace_bytes: int  # what its GPU needs beside that and the KV cache
    stages: tuple[StageLayout, ...]
    replicas: int
    gpus: int
    context: int
    users: int
    limited_by: str | None
    single_tps: float | None  # a user who is alone
    user_tps: float | None  # each of `users`
    total_tps: float | None
    gpu: str
    backend: str
    dtype: str
    kv_dtype: str
    estimate: bool = True


@dataclass(frozen=True)
class Estimator:
    """Estimates layouts of one model on one kind of GPU."""

    spec: ReplicaSpec  # as the server would set a replica up on this kind of GPU
    card: Card
    context: int
    max_model_len: int | None  # the context, if the user gave it
    node_gpus: int
    min_speed: float | None = None

    @property
    def room(self) -> GpuCapacity:
        return GpuCapacity.of(self.card.idle, self.spec, self.max_model_len)

    @property
    def dequantizes(self) -> bool:
        """Tells whether the back end lacks kernels for quantized weights, and so dequantizes them at every step."""
        return self.spec.backend != "cuda"

    def layout(self, scheme: Scheme, tp: int, pp: int = 1, *, gpus: int = 0, users: int = 0) -> Layout:
        """Estimates one scheme at one TP and PP, with as many replicas as `gpus` hold, or else as `users` need."""
        weights = replace(self.spec.weights, scheme=scheme, tp=tp, pp=pp)
        split = weights.cache_split(self.max_model_len)
        needed = split.tokens_for(self.max_model_len or min(weights.architecture.max_positions, LEAST_CONTEXT))
        tokens, ranks = min(self.room.kv_tokens(weights), max(MOST_KV_TOKENS, needed)), range(weights.ranks)
        shards, fits = list(map(weights.rank_bytes, ranks)), tokens >= needed
        pages, state = (sum(map(size, ranks)) for size in (weights.rank_page_bytes, weights.rank_state_bytes))
        decoding = Decoding(weights, shards, self.context, self.dequantizes)
        bandwidth, fullest = self.card.gigabytes_per_second, self.room.fullest_rank(weights)

        def speed(batch: int) -> float | None:
            """Returns one user's tokens a second."""
            return 1e9 * bandwidth / decoding.token_bytes(batch) if fits and bandwidth and batch else None

        limits = {
            "KV": split.sequences(tokens, self.context),
            "--max-running": self.spec.max_running,
            "--step-tokens": self.spec.step_tokens,
        }
        if least := self.min_speed:
            batches = range(1, self.spec.max_running + 1)
            limits["--min-speed"] = bisect_left(batches, True, key=lambda batch: (speed(batch) or 0) < least)
        held = min(limits.values())
        replicas = (-(-users // held) if held else 0) if users else gpus // weights.ranks * fits
        each = speed(-(-users // replicas) if users and replicas else held)
        return Layout(
            tp=tp,
            pp=pp,
            scheme=scheme.name,
            fits=fits,
            weight_bytes=sum(shards),
            kv_tokens=split.context(tokens) * fits,
            kv_bytes=(tokens * pages + split.blocks(tokens).states * state) * fits,
            kv_bytes_per_token=pages,
            state_bytes_per_sequence=state,
            rank_weight_bytes=max(shards),
            rank_workspace_bytes=self.room.fixed_bytes(weights) - max(shards[fullest : fullest + tp]),
            stages=tuple(_stages(weights, shards)),
            replicas=replicas,
            gpus=replicas * weights.ranks,
            context=self.context,
            users=held * replicas,
            limited_by=min(limits, key=limits.__getitem__) if fits else None,
            single_tps=speed(1),
            user_tps=each,
            total_tps=each and each * (users or held * replicas),
            gpu=self.card.name,
            backend=self.spec.backend,
            dtype=weights.dtype,
            kv_dtype=weights.kv_dtype,
        )

    def pipelines(self, scheme: Scheme, *, gpus: int = 0, users: int = 0) -> Iterator[Layout]:
        """Proposes a stage on each node, on more and more nodes, for as long as each GPU then holds more users.

        If none fits, it yields the deepest that the GPUs and the model allow.
        """
        nodes = max(MOST_PROPOSED_NODES, LARGEST_TP // self.node_gpus) if users else gpus // self.node_gpus
        most, density = min(nodes, len(allowed_cuts(self.spec.weights.architecture)) + 1), 0.0
        for pp in range(1, most + 1) if most > 1 else ():
            layout = self.layout(scheme, self.node_gpus, pp, gpus=gpus, users=users)
            before, density = density, layout.users / max(layout.gpus, 1)
            if density < before * WORTH_A_STAGE:
                return
            if pp > 1 and (layout.fits or pp == most):
                yield layout

    def fewest_gpus(self, layouts: Sequence[Layout]) -> Layout:
        """Picks the layout that needs the fewest GPUs, with TP inside a node if any is. If none serves, the last."""
        serving = (each for each in layouts if each.users)
        return min(
            serving, key=lambda each: (each.tp > self.node_gpus, each.gpus, each.pp, each.tp), default=layouts[-1]
        )


class Decoding:
    """Counts the bytes that the GPUs must read, one after another, between two tokens of a user."""

    def __init__(self, weights: Weights, shards: Sequence[int], context: int, dequantizes: bool) -> None:
        self._scheme, self._dequantizes, self._reads = weights.scheme, dequantizes, Reads(weights, sum(shards))
        read, positions = [shards[0] - weights.tower_bytes, *shards[1:]], self._reads.positions(context)
        # For each stage, the share of the weights in its largest shard, and that rank's bytes of cache for a user.
        self._stages = [
            (
                max(read[first : first + weights.tp]) / sum(read),
                positions * weights.rank_page_bytes(first) + 2 * weights.rank_state_bytes(first),
            )
            for first in range(0, weights.ranks, weights.tp)
        ]

    def token_bytes(self, users: int) -> float:
        """A pipeline shares its users among a batch for each stage. All batches then queue for the slowest stage."""
        batches = min(users, len(self._stages))
        rows, scheme, reads = -(-users // batches), self._scheme, self._reads
        read = reads.layer_bytes(rows) * self._traffic(scheme.layers)
        read += reads.head_bytes * self._traffic(scheme.vocabulary)
        stages = [read * share + rows * cache for share, cache in self._stages]
        return max(sum(stages), batches * max(stages))

    def _traffic(self, precision: Precision | None) -> float:
        """Returns the bytes that a step moves for each byte of weights."""
        if not (precision and self._dequantizes):
            return 1
        return 1 + (DEQUANTIZING_BYTES + UNPACKING_BYTES * (precision.bits == 4)) / precision.bytes_per_weight


def _stages(weights: Weights, shards: Sequence[int]) -> Iterator[StageLayout]:
    """Yields the stages in the order that a token passes them, which is the reverse of their ranks'."""
    for first in reversed(range(0, weights.ranks, weights.tp)):
        layers = weights.shard(first).layers
        yield StageLayout(layers.start, len(layers), max(shards[first : first + weights.tp]))
