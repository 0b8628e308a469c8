"""Shares the nodes' cores, memory and GPUs out between replicas, with no I/O."""

import math
from bisect import bisect_left
from dataclasses import dataclass, replace

from shardline_core.errors import SetupError
from shardline_core.hashing import BLOCK_TOKENS
from shardline_kernels.gpu import Gpu
from shardline_workers.checkpoints.weights import Weights
from shardline_workers.models.specs.vision import EMBEDDING_CACHE_BYTES

GIB = 1 << 30
RANK_OVERHEAD_BYTES = 300 << 20  # Python, torch and a step's activations
DEFAULT_KV_BYTES = 4 * GIB  # a CPU cannot keep more context than this busy
MODEST_CONTEXT = 8192
GPU_THREADS = 8  # a rank on a GPU needs more than one only to load and quantize


@dataclass(frozen=True)
class Node:
    cores: float
    memory_bytes: int
    gpus: tuple[Gpu, ...] = ()  # those that are free


@dataclass(frozen=True)
class Share:
    """Holds the cores, threads, memory and GPU that each rank gets."""

    cores: float  # reserved from Ray: a whole number, or a fraction of one
    threads: int
    spin: bool
    replica_memory_bytes: int  # of the host
    gpu: Gpu | None = None  # the least of the ranks' GPUs, or None on the CPU
    spans: bool = False  # a TP group's cores are on several nodes


def share_nodes(
    nodes: list[Node], replicas: int, tp: int, threads: int | None, device: str = "cpu", prefill: int = 0, pp: int = 1
) -> Share:
    """Divides the nodes among the ranks of `replicas`, and of `prefill` further ones.

    `device` is cpu, cuda, or auto, which takes GPUs if any node has one. Each of `pp` stages may have its own node.
    """
    on_gpus = device == "cuda" or (device == "auto" and any(node.gpus for node in nodes))
    nodes = [node for node in nodes if node.cores > 0]
    if not nodes:
        raise SetupError(
            "No node of the Ray cluster has a free CPU. Add one, or give the jobs on it fewer (--threads)."
        )
    if on_gpus and (free := sum(len(node.gpus) for node in nodes)) < (replicas + prefill) * tp * pp:
        raise SetupError(_too_few_gpus(free, replicas, prefill, tp, pp))
    share = (_share_gpus if on_gpus else _share_cores)(nodes, (replicas + prefill) * pp, tp, threads)
    return replace(share, replica_memory_bytes=share.replica_memory_bytes * pp)


def _share_gpus(nodes: list[Node], replicas: int, tp: int, threads: int | None) -> Share:
    """Sizes every rank for the smallest free GPU, since a rank may land on any of them."""
    gpus, ranks = [gpu for node in nodes for gpu in node.gpus], replicas * tp
    hosts = [(node, min(len(node.gpus), ranks)) for node in nodes if node.gpus]
    cores = _reservable(min(node.cores / count for node, count in hosts))
    threads = threads or max(1, min(int(cores), GPU_THREADS))
    least = min(gpus, key=lambda gpu: (gpu.capability, gpu.total_bytes))
    gpu = replace(
        least,
        total_bytes=min(gpu.total_bytes for gpu in gpus),
        free_bytes=min(gpu.free_bytes for gpu in gpus),
        runs_torch=all(gpu.runs_torch for gpu in gpus),
    )
    memory = tp * min(node.memory_bytes // count for node, count in hosts)
    return Share(min(cores, threads), threads, threads <= cores, memory, gpu)


def _too_few_gpus(free: int, replicas: int, prefill: int, tp: int, pp: int) -> str:
    if not free:
        return (
            "--device cuda needs a GPU, and none is free. Check that nvidia-smi shows one, that torch is a CUDA build "
            "and that no other job holds it, or use --device cpu."
        )
    if pp > 1:
        count = replicas + prefill
        return (
            f"{count} replica(s) at --tp {tp} and --pp {pp} need {count * tp * pp} GPUs; the cluster has {free} free. "
            "Lower one of the three."
        )
    if prefill:
        return (
            f"--replicas {replicas} and --prefill-replicas {prefill} at --tp {tp} need {(replicas + prefill) * tp} "
            f"GPUs; the cluster has {free} free. Lower one of the three."
        )
    if replicas == 1:
        return f"--tp {tp} needs {tp} GPUs; the cluster has {free} free. Use --tp {free}."
    advice = f"--replicas {free // tp}" if free >= tp else f"--replicas 1 --tp {free}"
    return f"--replicas {replicas} at --tp {tp} needs {replicas * tp} GPUs; the cluster has {free} free. Use {advice}."


def _reservable(cores: float) -> float:
    """Rounds cores down to what Ray can reserve. A fraction must divide one core evenly, as Ray packs it in one."""
    return math.floor(cores) if cores >= 1 else math.floor(1e4 / math.ceil(1 / cores)) / 1e4


def _share_cores(nodes: list[Node], replicas: int, tp: int, threads: int | None) -> Share:
    """Keeps a replica on one node, unless its ranks would oversubscribe the cores there and would not on several."""
    wanted, packed, spread = threads or 1, _equal_share(nodes, replicas, tp), _equal_share(nodes, replicas * tp, 1)
    spans = packed[0] < wanted <= spread[0]
    cores, memory = (spread[0], spread[1] * tp) if spans else packed
    threads = threads or max(1, int(cores))
    return Share(min(cores, threads), threads, threads <= cores, memory, spans=spans)


def _equal_share(nodes: list[Node], groups: int, ranks: int) -> tuple[float, int]:
    """Returns the most cores per rank with which each group of ranks fits on one node, and a group's memory."""
    shares = {_reservable(node.cores / (ranks * count)) for node in nodes for count in range(1, groups + 1)}

    def capacity(node: Node, cores: float) -> int:
        return min(groups, int(node.cores / (cores * ranks) + 1e-9))

    cores = max(share for share in shares if share and sum(capacity(node, share) for node in nodes) >= groups)
    return cores, min(node.memory_bytes // count for node in nodes if (count := capacity(node, cores)))


def reshare(share: Share, reserved: int, tp: int, threads: int | None) -> Share:
    """Divides a replica's cores, reserved as one `share` for each of `reserved` ranks, among `tp` ranks."""
    cores = share.cores / math.ceil(tp / reserved) if share.spans else share.cores * reserved / tp
    threads = threads or max(1, int(cores))
    return replace(share, threads=threads, spin=threads <= cores)


def spare_weight_bytes(weights: Weights, memory_bytes: int, kv_tokens: int | None) -> int:
    """Returns how much the weights could grow, beside a KV cache of `kv_tokens` or of a modest context."""
    kv_tokens = kv_tokens or min(weights.architecture.max_positions, MODEST_CONTEXT)
    return memory_bytes - fixed_bytes(weights) - kv_tokens * weights.kv_bytes_per_token


def check_lengths(weights: Weights, tokens: int | None, max_model_len: int | None) -> None:
    positions = weights.architecture.max_positions
    if max_model_len and max_model_len > positions:
        raise SetupError(f"--max-model-len {max_model_len} is past the model's limit of {positions} positions.")
    if max_model_len and tokens and max_model_len > weights.cache_split(max_model_len).context(tokens):
        raise SetupError(
            f"--max-model-len {max_model_len} does not fit --kv-cache-tokens {tokens}. Change one of them."
        )


def size_cache(weights: Weights, memory_bytes: int, tokens: int | None, max_model_len: int | None) -> tuple[int, int]:
    """Returns a replica's KV cache size and longest sequence, in tokens. Either may have been asked for."""
    check_lengths(weights, tokens, max_model_len)
    positions, per_token = weights.architecture.max_positions, weights.kv_bytes_per_token
    needed, split = fixed_bytes(weights), weights.cache_split(max_model_len)
    room = (memory_bytes - needed) // per_token
    if room < BLOCK_TOKENS:
        raise SetupError(
            f"A replica needs {needed / GIB:.1f} GiB before its KV cache, and has {memory_bytes / GIB:.1f} GiB. "
            f"Use {'a smaller model' if weights.architecture.eager else '--quantize'}, or fewer replicas or ranks."
        )
    if (asked := tokens or split.tokens_for(max_model_len or 1)) > room:
        flag = f"--kv-cache-tokens {tokens}" if tokens else f"--max-model-len {max_model_len}"
        most = room if tokens else longest_context(weights, room)
        raise SetupError(f"{flag} needs {asked * per_token / GIB:.1f} GiB for each replica. At most {most} fit.")
    if not tokens:
        tokens = max(min(room // 2, DEFAULT_KV_BYTES // per_token, 64 * positions), asked)
        tokens += -tokens % BLOCK_TOKENS
    return tokens, max_model_len or min(positions, split.context(tokens))


def longest_context(weights: Weights, tokens: int) -> int:
    """Returns the largest --max-model-len that fits a KV cache of that size. The flag itself shapes the split."""
    lengths = range(1, weights.cache_split(None).context(tokens) + 1)
    return bisect_left(lengths, True, key=lambda length: weights.cache_split(length).context(tokens) < length)


def fixed_bytes(weights: Weights) -> int:
    """Returns the bytes that a replica needs before its KV cache."""
    ranks = sum(RANK_OVERHEAD_BYTES + weights.least_cache_bytes(rank) for rank in range(weights.ranks))
    return weights.estimated_bytes + ranks + EMBEDDING_CACHE_BYTES * bool(weights.tower_bytes)
