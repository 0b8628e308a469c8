"""Describes a replica to its ranks, and fits that description to a GPU's memory. It does not import torch."""

import msgspec
from msgspec.structs import replace

from shardline_core.cache import StartCache
from shardline_core.errors import SetupError
from shardline_core.hashing import BLOCK_TOKENS
from shardline_core.kv_store.spec import KvStoreSpec
from shardline_core.window import SNAPSHOT, Window
from shardline_workers.checkpoints.weights import Weights
from shardline_workers.kv_cache.spec import CacheBlocks
from shardline_workers.kv_cache.split import CacheSplit
from shardline_workers.lora.adapter import Adapter
from shardline_workers.models.sharding import Shard

GRAPH_SIZES = (1, 2, 4, 8, 16, 24, 32, *range(48, 128, 16), *range(128, 256, 32), *range(256, 513, 64))
MIXED_GRAPH_SIZES = (8, 16, 32, 64, 96, *range(128, 512, 64), *range(512, 1025, 128))
GRAPH_BYTES = 16 << 20  # allowed for what the driver keeps of each graph
SLACK_BYTES = 256 << 20  # allowed for rounding in the allocator, and for steps that fragment it more than the warmup
LEAST_CONTEXT = 1024  # a model with room for less does not count as fitting
MOST_KV_TOKENS = 1 << 24  # a tiny model's cache would otherwise have more blocks than is worth keeping track of


class GpuBudget(msgspec.Struct, frozen=True):
    """Reports how a rank's GPU memory is divided."""

    total_bytes: int
    weight_bytes: int
    kv_bytes: int
    workspace_bytes: int  # activations, graphs, the CUDA context and NCCL


class ReplicaSpec(msgspec.Struct, frozen=True, kw_only=True):
    """Holds all that a rank needs to build its shard and its engine."""

    weights: Weights
    kv_cache_tokens: int  # the cache has the memory of so many tokens in every layer
    max_model_len: int  # at most context_tokens
    cache_split: CacheSplit = CacheSplit()
    max_running: int = 64
    step_tokens: int = 512
    prefill_seconds: float = 0.0  # 0 leaves prefill chunks to step_tokens alone
    backend: str = "auto"
    threads: int = 1  # for each rank
    spin: bool = False  # whether every thread has a core to itself
    adapters: tuple[Adapter, ...] = ()  # no two with one id
    speculate: bool = False
    draft: "ReplicaSpec | None" = None  # a draft model's weights and cache
    start_cache: StartCache = StartCache()
    kv_host_gb: float | None = None  # None is a share of the free memory on a GPU, and none on a CPU
    kv_store: KvStoreSpec | None = None
    # The rest are for a GPU.
    measure_kv: bool = False  # kv_cache_tokens is an estimate, and the cache takes the memory that is found free
    shrink_context: bool = False  # max_model_len is a default, so it shrinks to fit a smaller measured cache
    gpu_memory_utilization: float = 0.9
    enforce_eager: bool = False
    disable_pdl: bool = False
    deterministic: bool = False

    @property
    def version(self) -> str:
        return self.weights.version

    def draft_bytes(self, rank: int) -> int:
        """Counts the memory that a rank needs for any draft model, with its cache. The last stage runs it."""
        if not self.draft or rank >= self.weights.tp:
            return 0
        own = self.draft.weights
        return own.rank_bytes(rank) + own.least_cache_bytes(rank) + self.draft.kv_cache_tokens * own.rank_kv_bytes(rank)

    @property
    def blocks(self) -> CacheBlocks:
        return self.cache_split.blocks(self.kv_cache_tokens)

    @property
    def window(self) -> Window | None:
        """The window behind which sliding or recurrent layers keep nothing, if there is a second pool for them."""
        blocks = self.blocks
        return SNAPSHOT if blocks.states else self.cache_split.window if blocks.window else None

    @property
    def context_tokens(self) -> int:
        """The tokens of context that the cache holds, which are more than `kv_cache_tokens` if layers slide."""
        return self.cache_split.context(self.kv_cache_tokens)

    @property
    def logit_rows(self) -> int:
        """The most rows of logits in a step: one for each sequence, and enough to score prompts efficiently."""
        pooler = self.weights.architecture.pooler
        if pooler and pooler.modes != ("lasttoken",):  # any row may be pooled
            return self.step_tokens
        return min(self.step_tokens, max(self.max_running, 128))

    @property
    def spare_rows(self) -> int:
        """The rows by which a step may outgrow its limits, to hold all of an image or of an encoder's text."""
        model = self.weights.architecture
        return self.max_model_len if model.encoder else model.vision.whole_rows if model.vision else 0

    @property
    def least_chunk(self) -> int:
        """The smallest prefill chunk worth running. Below it, a step's time is that of reading the weights."""
        return 16 if self.weights.device == "cpu" else 512

    @property
    def depth_cost(self) -> float:
        """The cost of attending to one more position, as a fraction of the cost of a token's matmuls."""
        model = Shard(self.weights.architecture)
        integer_speedup = 2 if self.weights.scheme.layers and self.weights.device == "cpu" else 1
        return model.attention_ops / (2 * model.active_layer_weights) * integer_speedup


def graph_sizes(spec: ReplicaSpec) -> tuple[int, ...]:
    """Returns the batch sizes for which CUDA graphs are captured. A decode batch is padded to the next one."""
    return () if spec.enforce_eager else _up_to(GRAPH_SIZES, min(spec.max_running, spec.logit_rows))


def mixed_graph_sizes(spec: ReplicaSpec) -> tuple[int, ...]:
    """Returns the token counts of the graphs for steps with prefill. Longer steps hide their launch overhead."""
    return () if spec.enforce_eager else _up_to(MIXED_GRAPH_SIZES, spec.step_tokens)


def _up_to(sizes: tuple[int, ...], limit: int) -> tuple[int, ...]:
    most = min(limit, sizes[-1])
    return (*(size for size in sizes if size < most), most)


def kv_room(spec: ReplicaSpec, free_bytes: int, total_bytes: int, token_bytes: int, rank: int = 0) -> tuple[int, int]:
    """Returns how many tokens of KV fit in the free memory, and the bytes reserved for what was not measured."""
    reserved = SLACK_BYTES + GRAPH_BYTES * len(graph_sizes(spec) + mixed_graph_sizes(spec))
    spare = free_bytes - reserved - int(total_bytes * (1 - spec.gpu_memory_utilization))
    spare -= spec.weights.least_cache_bytes(rank)
    return max(spare, 0) // (max(token_bytes, 1) * BLOCK_TOKENS) * BLOCK_TOKENS, reserved


def fit_to_room(spec: ReplicaSpec, room: int) -> ReplicaSpec:
    """Returns the spec with its final KV cache size and context length, given the tokens that fit on every rank."""
    split = spec.cache_split
    if not spec.measure_kv:
        needed, what, remedy = spec.kv_cache_tokens, f"--kv-cache-tokens {spec.kv_cache_tokens}", "Lower it"
    elif not spec.shrink_context:
        needed, what, remedy = split.tokens_for(spec.max_model_len), f"--max-model-len {spec.max_model_len}", "Lower it"
    else:
        least = min(spec.max_model_len, LEAST_CONTEXT)
        needed, what, remedy = split.tokens_for(least), f"A context of even {least} tokens", "Use a larger --tp"
    if room < needed:
        room = split.context(room) if spec.measure_kv else room
        raise SetupError(
            f"{what} does not fit: beside the weights and the workspace, the GPU has room for {room} tokens of KV. "
            f"{remedy}, raise --gpu-memory-utilization from {spec.gpu_memory_utilization:g}, or use --quantize."
        )
    tokens = min(room, max(MOST_KV_TOKENS, spec.max_model_len)) if spec.measure_kv else needed
    return replace(spec, kv_cache_tokens=tokens, max_model_len=min(spec.max_model_len, split.context(tokens)))
