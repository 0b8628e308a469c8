"""What the supervisor publishes. Importing it imports neither Ray nor torch."""

from typing import Literal

from msgspec import Struct

from shardline_workers.wire import Address


class RankState(Struct, frozen=True):
    rank: int
    pid: int
    node: str
    device: str
    threads: int
    weight_bytes: int


class Progress(Struct, frozen=True):
    """How far a starting replica is. `total` is 0 when it is not known."""

    stage: str
    done: int = 0
    total: int = 0


class ReplicaState(Struct, frozen=True, kw_only=True):
    id: str  # stays the same across restarts
    state: Literal["starting", "ready", "failed"]
    version: str
    tp: int
    backend: str = ""
    ranks: tuple[RankState, ...] = ()
    address: Address | None = None  # set while ready; a restart brings a new one
    progress: Progress | None = None  # set while starting
    error: str | None = None  # why it last failed
    restarts: int = 0


class ClusterState(Struct, frozen=True, kw_only=True):
    version: str
    quantize: str
    dtype: str
    vocab_size: int
    max_model_len: int
    kv_cache_tokens: int  # for each replica
    max_running: int  # for each replica
    replicas: tuple[ReplicaState, ...]
