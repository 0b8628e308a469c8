"""Works out, with no I/O, whether a replica fits its GPUs before anything is loaded.

These are estimates, on the safe side. Each rank measures its own memory as it starts.
"""

from dataclasses import dataclass

from msgspec.structs import replace

from shardline_cluster.sizing.nodes import GIB, MODEST_CONTEXT, check_lengths, longest_context
from shardline_core.errors import SetupError
from shardline_core.hashing import BLOCK_TOKENS
from shardline_kernels.gpu import KERNEL_CAPABILITY, PADDED_SIDE, Gpu
from shardline_workers.checkpoints.schemes import parse_scheme
from shardline_workers.checkpoints.weights import Weights
from shardline_workers.engine.spec import LEAST_CONTEXT, ReplicaSpec

RUNTIME_BYTES = 896 << 20  # graphs, kernels, cuBLAS's workspaces and the allocator's slack
NCCL_BYTES = 512 << 20
LOGIT_COPIES = 6  # in graphs, gathers and the sampler
LARGEST_TP = 64
SMALLER_SCHEMES = ("int8", "int4-32", "int4-128")


@dataclass(frozen=True)
class GpuCapacity:
    """Estimates what fits on one rank's GPU, given the largest step that it must run."""

    gpu: Gpu
    utilization: float
    step_tokens: int
    logit_rows: int
    context: int | None = None  # if one was asked for

    @classmethod
    def of(cls, gpu: Gpu, spec: ReplicaSpec, context: int | None) -> "GpuCapacity":
        return cls(gpu, spec.gpu_memory_utilization, spec.step_tokens, spec.logit_rows, context)

    @property
    def usable_bytes(self) -> int:
        return max(self.gpu.free_bytes - int(self.gpu.total_bytes * (1 - self.utilization)), 0)

    def fullest_rank(self, weights: Weights) -> int:
        """Returns the rank with room for the least KV. Within a stage, none needs more than the first."""
        firsts = range(0, weights.ranks, weights.tp)
        return min(firsts, key=lambda rank: self._room(weights, rank)) if weights.pp > 1 else 0

    def fixed_bytes(self, weights: Weights, rank: int | None = None) -> int:
        """Returns the bytes that a stage's first rank, or else the fullest, needs before its KV cache."""
        model, tp, rank = weights.architecture, weights.tp, self.fullest_rank(weights) if rank is None else rank
        own = weights.shard(rank)
        context = self.context or weights.cache_split(None).context(self.usable_bytes // _token_bytes(weights, rank))
        rows = self.step_tokens + (min(context, model.max_positions) if model.encoder else 0)
        floats = own.workspace_floats(rows, context)
        floats += (
            LOGIT_COPIES * self.logit_rows * (model.vocab_size if model.has_lm_head else model.hidden) * own.is_last
        )
        padding = padding_bytes(weights, rank) * (self.gpu.capability >= KERNEL_CAPABILITY)
        held = _largest_shard(weights, rank) + padding + weights.least_cache_bytes(rank)
        return held + 4 * floats + RUNTIME_BYTES + NCCL_BYTES * (tp > 1)

    def kv_tokens(self, weights: Weights) -> int:
        tokens = max(self._room(weights, self.fullest_rank(weights)), 0)
        return tokens - tokens % BLOCK_TOKENS

    def spare_weight_bytes(self, weights: Weights, kv_tokens: int | None) -> int:
        """Returns how much a replica's weights could grow, beside a KV cache of `kv_tokens` or of a modest context."""
        tokens, rank = kv_tokens or min(weights.architecture.max_positions, MODEST_CONTEXT), self.fullest_rank(weights)
        spare = self.usable_bytes - self.fixed_bytes(weights, rank) - tokens * weights.rank_kv_bytes(rank)
        return spare * weights.estimated_bytes // _largest_shard(weights, rank)

    def size_cache(self, weights: Weights, tokens: int | None, max_model_len: int | None) -> tuple[int, int]:
        """Returns a replica's KV cache size and longest sequence, in tokens. Either may have been asked for."""
        check_lengths(weights, tokens, max_model_len)
        positions, room = weights.architecture.max_positions, self.kv_tokens(weights)
        split, asked = weights.cache_split(max_model_len), tokens or max_model_len or min(positions, LEAST_CONTEXT)
        needed = tokens or split.tokens_for(asked)
        if room >= needed:
            return tokens or room, max_model_len or min(positions, split.context(tokens or room))

        flag = "--kv-cache-tokens" if tokens else "--max-model-len"
        most = room if tokens else longest_context(weights, room)
        lower = [f"{flag} {most}"] if (tokens or max_model_len) and room else []
        advice = " or ".join([*lower, *self._remedies(weights, needed)])
        rank, which = self.fullest_rank(weights), f" and --pp {weights.pp}, a" if weights.pp > 1 else ", each"
        raise SetupError(
            f"At --tp {weights.tp}{which} GPU needs {self.fixed_bytes(weights) / GIB:.1f} GiB for weights and "
            f"workspace and {needed * weights.rank_kv_bytes(rank) / GIB:.1f} GiB for {asked} tokens of KV. The "
            f"{self.gpu.name} has {self.usable_bytes / GIB:.1f} GiB under --gpu-memory-utilization "
            f"{self.utilization:g}. "
            + (f"It fits with {advice}." if advice else "Free its memory, or use a smaller model or a larger GPU.")
        )

    def _room(self, weights: Weights, rank: int) -> int:
        return (self.usable_bytes - self.fixed_bytes(weights, rank)) // _token_bytes(weights, rank)

    def _remedies(self, weights: Weights, tokens: int) -> list[str]:
        """Suggests the smallest --tp that fits, and the most precise --quantize that fits at a lower TP size."""
        sizes, names = range(weights.tp, LARGEST_TP + 1), (weights.scheme.name, *SMALLER_SCHEMES)
        fixed = weights.scheme.imported or weights.architecture.eager
        schemes = [weights.scheme, *map(parse_scheme, () if fixed else SMALLER_SCHEMES)]
        remedies: list[str] = []
        for tp in sizes:
            fitting = [self.kv_tokens(replace(weights, tp=tp, scheme=scheme)) >= tokens for scheme in schemes]
            if fitting[0]:
                return [f"--tp {tp}", *remedies]
            if any(fitting) and not remedies:
                remedies = [f"--tp {tp} " * (tp > weights.tp) + f"--quantize {names[fitting.index(True)]}"]
        return remedies


def padding_bytes(weights: Weights, rank: int = 0) -> int:
    """Returns the padding that the kernels add to a rank's quantized matrices."""
    own, scheme = weights.shard(rank), weights.scheme

    def padding(rows: int, columns: int, count: int) -> int:
        return count * ((rows + -rows % PADDED_SIDE) * (columns + -columns % PADDED_SIDE) - rows * columns)

    layers = sum(padding(*shape) for shape in own.layer_shapes)
    padded = ((layers, scheme.layers), (padding(*own.vocabulary_shape), scheme.vocabulary))
    return int(sum(count * precision.bytes_per_weight for count, precision in padded if precision))


def _largest_shard(weights: Weights, first: int) -> int:
    return max(map(weights.rank_bytes, range(first, first + weights.tp)))


def _token_bytes(weights: Weights, rank: int) -> int:
    """A stage may have no layer with a cache."""
    return max(weights.rank_kv_bytes(rank), 1)
