"""Estimates the capacity and speed of a model on some GPUs, by the server's own sizing rules and with no I/O."""

from bisect import bisect_left
from collections.abc import Sequence
from dataclasses import dataclass

from msgspec import Struct
from msgspec.structs import replace

from shardline.bench.reads import Reads
from shardline.plan.cards import Card
from shardline_cluster.sizing.gpus import GpuCapacity
from shardline_workers.checkpoints.schemes import Precision, Scheme
from shardline_workers.engine.spec import LEAST_CONTEXT, MOST_KV_TOKENS, ReplicaSpec

# For each quantized weight in each step, the reference back end writes a 16-bit copy and reads it. Before that, it
# unpacks a 4-bit one, in passes that move five bytes more.
DEQUANTIZING_BYTES, UNPACKING_BYTES = 4, 5


class Layout(Struct, frozen=True, kw_only=True):
    """An entry of --json. Bytes and tokens are one replica's, and `users` and `total_tps` are all the replicas'."""

    tp: int
    scheme: str
    fits: bool
    weight_bytes: int
    kv_tokens: int
    kv_bytes: int  # with any recurrent state
    kv_bytes_per_token: int
    state_bytes_per_sequence: int
    rank_weight_bytes: int  # the largest shard
    rank_workspace_bytes: int  # what its GPU needs beside that and the KV cache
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
    min_speed: float | None = None

    @property
    def room(self) -> GpuCapacity:
        return GpuCapacity.of(self.card.idle, self.spec, self.max_model_len)

    @property
    def dequantizes(self) -> bool:
        """Tells whether the back end lacks kernels for quantized weights, and so dequantizes them at every step."""
        return self.spec.backend != "cuda"

    def layout(self, scheme: Scheme, tp: int, *, gpus: int = 0, users: int = 0) -> Layout:
        """Estimates one scheme at one TP size, with as many replicas as `gpus` hold, or else as `users` need."""
        weights = replace(self.spec.weights, scheme=scheme, tp=tp)
        split = weights.cache_split(self.max_model_len)
        needed = split.tokens_for(self.max_model_len or min(weights.architecture.max_positions, LEAST_CONTEXT))
        tokens = min(self.room.kv_tokens(weights), max(MOST_KV_TOKENS, needed))
        shards = [weights.rank_bytes(rank) for rank in range(tp)]
        reads, fits, bandwidth = Reads(weights, sum(shards)), tokens >= needed, self.card.gigabytes_per_second
        kv_read = reads.positions(self.context) * weights.rank_page_bytes(0) + 2 * weights.rank_state_bytes(0)
        pages, state = (sum(map(size, range(tp))) for size in (weights.rank_page_bytes, weights.rank_state_bytes))
        largest_share = max(shards[0] - weights.tower_bytes, *shards[1:], 0) / (sum(shards) - weights.tower_bytes)

        def traffic(precision: Precision | None) -> float:
            """Returns the bytes that a step moves for each byte of weights."""
            if not (precision and self.dequantizes):
                return 1
            return 1 + (DEQUANTIZING_BYTES + UNPACKING_BYTES * (precision.bits == 4)) / precision.bytes_per_weight

        def speed(batch: int) -> float | None:
            """Returns one user's tokens a second. Each step waits for the rank that has most to read."""
            read = reads.layer_bytes(batch) * traffic(scheme.layers) + reads.head_bytes * traffic(scheme.vocabulary)
            read = read * largest_share + batch * kv_read
            return 1e9 * bandwidth / read if fits and bandwidth and batch else None

        limits = {
            "KV": split.sequences(tokens, self.context),
            "--max-running": self.spec.max_running,
            "--step-tokens": self.spec.step_tokens,
        }
        if least := self.min_speed:
            batches = range(1, self.spec.max_running + 1)
            limits["--min-speed"] = bisect_left(batches, True, key=lambda batch: (speed(batch) or 0) < least)
        held = min(limits.values())
        replicas = (-(-users // held) if held else 0) if users else gpus // tp * fits
        each = speed(-(-users // replicas) if users and replicas else held)
        return Layout(
            tp=tp,
            scheme=scheme.name,
            fits=fits,
            weight_bytes=sum(shards),
            kv_tokens=split.context(tokens) * fits,
            kv_bytes=(tokens * pages + split.blocks(tokens).states * state) * fits,
            kv_bytes_per_token=pages,
            state_bytes_per_sequence=state,
            rank_weight_bytes=max(shards),
            rank_workspace_bytes=self.room.fixed_bytes(weights) - max(shards),
            replicas=replicas,
            gpus=replicas * tp,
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

    def fewest_gpus(self, scheme: Scheme, sizes: Sequence[int], users: int) -> Layout:
        """Picks the TP size that needs the fewest GPUs, the smallest on a tie. If none serves a user, the largest."""
        layouts = [self.layout(scheme, tp, users=users) for tp in sorted(sizes)]
        return min((each for each in layouts if each.users), key=lambda each: each.gpus, default=layouts[-1])
