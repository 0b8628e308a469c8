"""Sizes a replica to hold a list of workloads, or says why it cannot."""

from bisect import bisect_left
from collections.abc import Sequence

from msgspec import structs

from shardline.bench.workloads import Workload
from shardline_cluster.model.resolve import Model
from shardline_cluster.model.specs import device_defaults, replica_spec
from shardline_cluster.sizing.nodes import GIB, Node, fixed_bytes, share_nodes
from shardline_core.errors import SetupError
from shardline_core.hashing import BLOCK_TOKENS
from shardline_core.settings import ModelSettings
from shardline_workers.checkpoints.weights import Weights
from shardline_workers.engine.spec import ReplicaSpec
from shardline_workers.kv_cache.split import CacheSplit


def fit(settings: ModelSettings, model: Model, workloads: Sequence[Workload], node: Node) -> ReplicaSpec:
    """Returns a replica spec with room to run all of any workload's sequences at once, with no preemption."""
    share = share_nodes([node], 1, settings.tp, settings.threads, settings.device, pp=settings.pp)
    users = max(workload.users or 1 for workload in workloads)
    defaults = device_defaults(settings, share)
    settings = structs.replace(
        settings,
        max_running=settings.max_running or max(defaults.max_running, users),
        step_tokens=settings.step_tokens or defaults.step_tokens,
        speculate="off" if settings.speculate == "auto" else settings.speculate,  # replies to random tokens loop
    )
    for workload in workloads:
        _check(settings, model.weights, workload)
        if not share.gpu:
            _check_memory(model.weights, workload, node)
    length = settings.max_model_len or max(map(_length, workloads))
    tokens = settings.kv_cache_tokens or max(length, *map(_cache_tokens, workloads))
    if not settings.kv_cache_tokens and (split := model.weights.cache_split(length)) != CacheSplit():
        tokens = max(tokens, *(_second_pool_tokens(split, each) for each in workloads))
    sized = structs.replace(settings, kv_cache_tokens=tokens, max_model_len=length)
    return replica_spec(sized, model, share)


def _check(settings: ModelSettings, weights: Weights, workload: Workload) -> None:
    users, length, tokens = workload.users or 1, _length(workload), _cache_tokens(workload)
    if length > (positions := weights.architecture.max_positions):
        raise SetupError(f"{workload.title} needs {length} positions, and the model has {positions}. Shorten it.")
    for flag, limit, needed in (
        ("--max-model-len", settings.max_model_len, length),
        ("--kv-cache-tokens", settings.kv_cache_tokens, tokens),
        ("--max-running", settings.max_running, users),
        ("--step-tokens", settings.step_tokens, users),
    ):
        if limit and limit < needed:
            raise SetupError(f"{workload.title} does not fit {flag} {limit}. Use {flag} {needed}.")


def _check_memory(weights: Weights, workload: Workload, node: Node) -> None:
    model_bytes = fixed_bytes(weights)
    if model_bytes + (cache_bytes := _cache_tokens(workload) * weights.kv_bytes_per_token) > node.memory_bytes:
        raise SetupError(
            f"{workload.title} needs {model_bytes / GIB:.1f} GiB for the model and {cache_bytes / GIB:.1f} GiB for "
            f"its KV cache, and {node.memory_bytes / GIB:.1f} GiB are free. Use --quantize or a smaller workload."
        )


def _length(workload: Workload) -> int:
    return workload.prompt_len + workload.output_len


def _second_pool_tokens(split: CacheSplit, workload: Workload) -> int:
    """Returns the cache size at which the sliding or recurrent layers' pool, too, holds every user."""
    return bisect_left(range(1 << 40), workload.users or 1, key=lambda size: split.sequences(size, _length(workload)))


def _cache_tokens(workload: Workload) -> int:
    shared, blocks = workload.shared_len // BLOCK_TOKENS, -(-_length(workload) // BLOCK_TOKENS)
    return (shared + (workload.users or 1) * (blocks - shared)) * BLOCK_TOKENS
