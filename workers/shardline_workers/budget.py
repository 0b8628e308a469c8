"""How a rank spends its GPU's memory: which graphs it captures, and what is left for KV. No I/O."""

from shardline_workers.errors import SetupError
from shardline_workers.hashing import BLOCK_TOKENS
from shardline_workers.spec import ReplicaSpec

GRAPH_SIZES = (1, 2, 4, 8, 16, 24, 32, *range(48, 128, 16), *range(128, 256, 32), *range(256, 513, 64))
GRAPH_BYTES = 16 << 20  # allowed for what the driver keeps of each graph
SLACK_BYTES = 256 << 20  # allowed for rounding in the allocator, and for steps that fragment it unlike the rehearsal
MOST_KV_TOKENS = 1 << 24  # a tiny model's cache would otherwise have more blocks than is worth keeping track of


def graph_sizes(spec: ReplicaSpec) -> tuple[int, ...]:
    """A batch of decodes is padded to the next of these. A larger one runs op by op."""
    if spec.enforce_eager:
        return ()
    most = min(spec.max_running, spec.logit_rows, GRAPH_SIZES[-1])
    return (*(size for size in GRAPH_SIZES if size < most), most)


def kv_room(spec: ReplicaSpec, free_bytes: int, total_bytes: int, token_bytes: int) -> tuple[int, int]:
    """The tokens that fit beside all that has been measured, and the bytes that are set aside for what has not."""
    reserved = SLACK_BYTES + GRAPH_BYTES * len(graph_sizes(spec))
    spare = free_bytes - reserved - int(total_bytes * (1 - spec.gpu_memory_utilization))
    return max(spare, 0) // (max(token_bytes, 1) * BLOCK_TOKENS) * BLOCK_TOKENS, reserved


def settle_kv_tokens(spec: ReplicaSpec, room: int) -> int:
    """`room` is the least over the ranks."""
    flag, needed = (
        ("--max-model-len", spec.max_model_len) if spec.measure_kv else ("--kv-cache-tokens", spec.kv_cache_tokens)
    )
    if room < needed:
        raise SetupError(
            f"{flag} {needed} does not fit: beside the weights and the workspace, the GPU has room for {room} tokens "
            f"of KV. Lower it, raise --gpu-memory-utilization from {spec.gpu_memory_utilization:g}, or use --quantize."
        )
    return min(room, max(MOST_KV_TOKENS, needed)) if spec.measure_kv else needed
