"""Defines what the supervisor is asked for and what it reports. Importing it imports neither Ray nor torch."""

import re
from collections.abc import Sequence
from typing import Literal, NamedTuple

from msgspec import Struct

from shardline_core.admin.record import Progress
from shardline_core.window import Window
from shardline_core.wire import Address
from shardline_workers.engine.spec import GpuBudget, ReplicaSpec


class EpochSpec(Struct, frozen=True):
    """Says what every replica should serve. Epochs count from 1, and even a rollback takes a new one."""

    epoch: int
    spec: ReplicaSpec


class DrainPolicy(Struct, frozen=True):
    """Gives the open requests `seconds` to finish, after which `force` ends them.

    Without it they run on beside the new weights if both fit, and otherwise the change fails.
    """

    seconds: float
    force: bool


MAX_REPLICAS = 4096

# A replica that decodes also reads the prompts that no prefill replica takes.
Role = Literal["decode", "prefill"]


class ReplicaLimits(NamedTuple):
    """Bounds the number of replicas. With `least` 0, the model starts on demand."""

    least: int
    most: int
    prefill: int = 0  # further replicas that only read long prompts. They run whenever any of the others does

    @classmethod
    def parse(cls, text: str | int, prefill: int = 0) -> "ReplicaLimits":
        """Parses N or MIN:MAX, or raises ValueError."""
        match = re.fullmatch(r"\s*([0-9]{1,9})\s*(?::\s*([0-9]{1,9})\s*)?", str(text))
        if not match or not max(1, int(match[1])) <= int(match[2] or match[1]) <= MAX_REPLICAS:
            raise ValueError(f"it must be a number from 1 to {MAX_REPLICAS}, or a range such as 1:4 or 0:1")
        return cls(int(match[1]), int(match[2] or match[1]), prefill)

    def clamp(self, count: int) -> int:
        return max(self.least, min(count, self.most))

    def by_role(self, count: int) -> dict[Role, int]:
        """Says how many replicas of each role run when so many decode."""
        return {"decode": count, "prefill": count and self.prefill}

    def with_prefill(self, count: int) -> int:
        """Counts all the replicas that run when so many decode."""
        return count and count + self.prefill

    def spare_ranks(self, spec: ReplicaSpec) -> int:
        """Counts the CPU ranks that a model must be able to start at once.

        Requests wait for a model that starts on demand. Streams wait for a lone replica's restart, which is all that
        they wait for if there is a KV store.
        """
        urgent = not self.least or (spec.kv_store and self.with_prefill(self.least) == 1)
        return spec.weights.ranks * self.with_prefill(1) if urgent and spec.weights.device == "cpu" else 0

    @property
    def largest(self) -> int:
        """Counts the most replicas that may run at once, of both roles."""
        return self.with_prefill(self.most)


class NodeFault(Struct, frozen=True):
    """Says why no rank is placed on a node."""

    node_id: str
    address: str
    hostname: str
    cause: str

    def __str__(self) -> str:
        return f"Node {self.address} ({self.hostname}, Ray id {self.node_id[:8]}): {self.cause}"


class RankState(Struct, frozen=True):
    rank: int
    pid: int
    node: str
    device: str
    threads: int
    weight_bytes: int
    budget: GpuBudget | None = None  # on a GPU
    stage: int | None = None  # of the pipeline, unless it has no part of the current weights
    layers: tuple[int, int] = (0, 0)  # that stage's first and last


class ReplicaState(Struct, frozen=True, kw_only=True):
    id: str  # stays the same across restarts
    state: Literal["starting", "ready", "draining", "asleep", "failed"]
    version: str
    tp: int
    pp: int = 1
    role: Role = "decode"
    backend: str = ""
    kv_cache_tokens: int = 0  # of context
    window_cache_tokens: int = 0  # what its sliding layers hold, if they free the KV behind their window
    ranks: tuple[RankState, ...] = ()
    nodes: int = 0  # how many its ranks are on
    address: Address | None = None  # set once rank 0 listens; a restart brings a new one
    progress: Progress | None = None  # set while starting
    error: str | None = None  # why it last failed
    restarts: int = 0
    unusable_adapters: dict[str, str] = {}  # why it could not load them as it started, by id
    leaving: bool = False  # it is handing its sequences over, to be removed
    retired: tuple[str, ...] = ()  # the versions that it also runs, for the requests that began on them


class RetiredState(Struct, frozen=True):
    """Describes weights that take no new requests, and are kept until their open ones have ended."""

    epoch: int
    version: str
    requests: int


class ClusterState(Struct, frozen=True, kw_only=True):
    """Describes the replicas and the weights that they should serve, as the supervisor sees them."""

    epoch: int
    version: str
    quantize: str
    calibrated: bool = False
    dtype: str
    kv_dtype: str = "auto"
    vocab_size: int
    max_model_len: int
    kv_cache_tokens: int  # for each replica
    max_running: int  # for each replica
    replicas: tuple[ReplicaState, ...]
    window: Window | None = None  # behind which sliding layers free their KV
    source: str = ""  # of the weights. A load changes it, and leaves the name in the API as it was
    model_impl: str = "shardline"  # the runner, as --model-impl names it
    lacks: tuple[str, ...] = ()  # what that runner cannot do for this model
    min_replicas: int = 1
    max_replicas: int = 1  # autoscaling is on if this is more
    prefill_replicas: int = 0  # which those two do not count
    asleep: bool = False
    progress: Progress | None = None  # of the operation under way
    retired: tuple[RetiredState, ...] = ()
    node_faults: tuple[NodeFault, ...] = ()
    source_faults: tuple[str, ...] = ()  # why a source could not restart a replica or be rolled back to

    @property
    def limits(self) -> ReplicaLimits:
        return ReplicaLimits(self.min_replicas, self.max_replicas, self.prefill_replicas)

    @property
    def decoders(self) -> list[ReplicaState]:
        """Lists the replicas that --replicas counts."""
        return [each for each in self.replicas if each.role == "decode"]


class OperationFailed(Exception):
    """Reports that an operation failed and changed nothing. `results` holds the replies of any ranks that it called."""

    def __init__(
        self, message: str, conflict: bool = False, results: Sequence[dict[str, object]] = (), refused: bool = False
    ) -> None:
        super().__init__(message)
        self.message = message
        self.conflict = conflict  # the cluster is in no state for it
        self.results = results
        self.refused = refused  # a rank found a fault in the source that the command named
