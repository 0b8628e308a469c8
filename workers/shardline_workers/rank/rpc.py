"""Defines the collective RPCs from the supervisor to the ranks, which rank 0 relays. It does not import torch."""

from typing import Any

from msgspec import Struct

from shardline_core.wire import Address
from shardline_workers.checkpoints.saves.target import SaveRequest
from shardline_workers.engine.spec import GpuBudget, ReplicaSpec
from shardline_workers.lora.adapter import Adapter

HEARTBEAT_SECONDS = 1.0


class _Method(Struct, frozen=True, tag=True):
    """Tags an RPC method with its name. Only those in `Method` can be decoded, and so called."""


class OpenRendezvous(_Method, frozen=True):
    """Makes a stage's first rank open a rendezvous for its TP group in the next `StageShard`. Returns its URI."""

    epoch: int
    spec: ReplicaSpec
    spans: bool = False  # the ranks are on several nodes


class StageShard(_Method, frozen=True):
    """Loads an epoch's shard, while steps go on. Returns `Staged`."""

    epoch: int
    spec: ReplicaSpec
    rendezvous_uris: tuple[str, ...]  # of each stage, from the last to the first
    direct: bool  # the device is free, so the weights need not wait in host memory
    order: tuple[int, ...] = ()  # the rank that takes each shard, by `Shard.number`. By default each takes its own


class ListenToStage(_Method, frozen=True):
    """Has a loaded shard listen for the pipeline stage before its own. Returns its `Address`, or in the first, None."""

    epoch: int


class ConnectToStage(_Method, frozen=True):
    """Links a loaded shard to the next pipeline stage."""

    epoch: int
    addresses: tuple[Address | None, ...]  # by `Shard.number`


class Drain(_Method, frozen=True):
    """Makes rank 0 take no new sequence, and answer once the last has ended. With `force`, it ends them."""

    force: bool = False


class StartShard(_Method, frozen=True):
    """Starts a staged CPU shard and runs its test step, while the other shards' steps go on."""

    epoch: int


class Swap(_Method, frozen=True):
    """Makes an epoch's shard, or none, the current one, and starts it if need be. Returns `ShardStatus`."""

    epoch: int | None
    overlap: bool = False  # the other shards run on. Otherwise they stop first, and must have been drained


class ServeRetired(_Method, frozen=True):
    """Makes rank 0 take the sequences of a started epoch that fail over to it. Returns `ShardStatus`."""

    epoch: int
    unusable: dict[str, str] = {}  # as in `ResumeServing`


class ResumeServing(_Method, frozen=True):
    """Makes rank 0 take new sequences, and tell the router the epoch to bind them to."""

    epoch: int
    unusable: dict[str, str] = {}  # why adapters could not be loaded on some rank, by id


class FetchAdapter(_Method, frozen=True):
    """Loads an adapter for the current shard, unless it has it already, while steps go on. Returns `ShardStatus`."""

    adapter: Adapter


class HoldAdapters(_Method, frozen=True):
    """Makes the current shard serve exactly these adapters, with no drain, and free the rest. Returns `ShardStatus`."""

    adapters: tuple[Adapter, ...]
    unusable: dict[str, str]  # as in `ResumeServing`


class Discard(_Method, frozen=True):
    """Frees the shards of all other epochs, and drops their sequences. Returns `ShardStatus`."""

    keep: frozenset[int]


class Tune(_Method, frozen=True):
    """Gives the current shard another share of the cores, which changes no answer. Returns `ShardStatus`."""

    threads: int
    spin: bool


class FlushCache(_Method, frozen=True):
    """Makes rank 0 empty the prefix cache, and answer once host memory and the store are empty too."""


class WriteShard(_Method, frozen=True):
    """Saves the current shard, while steps go on. Returns a `ShardRecord`."""

    request: SaveRequest


class Checksum(_Method, frozen=True):
    """Returns this rank's part of each tensor's checksum, computed while steps go on."""


class Holdings(_Method, frozen=True):
    """Returns `Held` to a restarted supervisor, once the calls that the last one left running have ended."""


class Memory(_Method, frozen=True):
    """Returns `MemoryUse`."""


Method = (
    OpenRendezvous
    | StageShard
    | ListenToStage
    | ConnectToStage
    | Drain
    | StartShard
    | Swap
    | ServeRetired
    | ResumeServing
    | FetchAdapter
    | HoldAdapters
    | Discard
    | Tune
    | FlushCache
    | WriteShard
    | Checksum
    | Holdings
    | Memory
)


class ShardStatus(Struct, frozen=True):
    """Describes a rank's current shard."""

    weight_bytes: int = 0  # of all its shards
    device: str = "cpu"
    backend: str = ""
    threads: int = 0
    kv_cache_tokens: int = 0
    budget: GpuBudget | None = None
    unusable: dict[str, str] = {}  # why adapters could not be loaded with it, by id
    window_cache_tokens: int = 0
    in_place: bool = False  # it took its weights in place, and so has the KV cache and the recording of earlier ones
    stage: int | None = None
    layers: tuple[int, int] = (0, 0)  # that stage's first and last


class Staged(Struct, frozen=True):
    """Reports what loading a shard took."""

    status: ShardStatus
    read_bytes: int
    seconds: float
    peak_bytes: int  # the process's peak private memory during the load
    growth_bytes: int  # how far the peak was above the level before the load
    unusable: dict[str, str] = {}  # why adapters could not be loaded with the new shard, by id
    in_place: bool = False  # the running shard can take these weights, and so keep its KV cache and its recording


class Held(Struct, frozen=True):
    """Lists a rank's shards by their epochs."""

    status: ShardStatus
    epochs: list[int]
    running: list[int]
    current: int | None
    adapters: list[str]  # the ids of those that the current shard serves


class MemoryUse(Struct, frozen=True):
    """Reports a rank's use of memory and CPU time."""

    weight_bytes: int
    private_bytes: int
    available_bytes: int  # on its node
    cpu_seconds: float  # that its process has used so far
    kv_bytes: int  # of the caches, filled or not


class Step(Struct, frozen=True, tag=True):
    """Carries a batch from rank 0 to other ranks."""

    epoch: int
    batch: bytes


class Call(Struct, frozen=True, tag=True):
    """Asks some ranks to run a method. Each of them answers with exactly one `Reply`."""

    id: int  # never used twice
    ranks: tuple[int, ...]
    method: Method


class Abort(Struct, frozen=True, tag=True):
    """Stops a call that runs in the background. That call then changes nothing, and is still answered."""

    id: int | None  # None stops every call


class Reply(Struct, frozen=True, tag=True):
    """Carries one rank's result or error."""

    id: int
    rank: int
    result: Any = None
    error: str | None = None
    secondary: bool = False  # the error only follows from an abort or from another rank's
    refused: bool = False  # the error is a SetupError


class CallProgress(Struct, frozen=True, tag=True):
    """Reports how far a rank is with a call. `total` is 0 when it is not known."""

    id: int
    rank: int
    stage: str
    done: int
    total: int


class Heartbeat(Struct, frozen=True, tag=True):
    """Shows that a rank is alive. Heartbeats come from a thread of their own, so they go on when a step hangs."""

    rank: int
    step_seconds: float = 0.0  # how long its current step has been running
    rounds: int = 0  # the collectives that it has begun, from `Group.rounds`
    working: bool = False  # during a step, whether any of its threads has a core or is waiting for one
    stage: int = 0  # of the pipeline that ran its latest batch
    awaits_stage: bool = False  # it is waiting for activations


Order = Call | Abort  # what the supervisor sends to the ranks
Answer = Reply | CallProgress | Heartbeat  # what the ranks send back
