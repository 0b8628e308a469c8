"""Lets a replica's ranks find each other and form their TP groups, and link their pipeline stages."""

from collections.abc import Sequence
from typing import TYPE_CHECKING

from shardline_core.wire import Address
from shardline_kernels.distributed.group import DistributedGroup
from shardline_kernels.distributed.store import RendezvousStore
from shardline_kernels.ops import Group
from shardline_workers.engine.model_runner import BaseRunner
from shardline_workers.engine.spec import ReplicaSpec
from shardline_workers.rank.links import Link, Listener

if TYPE_CHECKING:  # a GPU needs no C++ extension
    from shardline_kernels.cpu.group import SharedMemory

SHARED = "shared:"  # begins the URI of a group that all-reduces through shared memory


class Rendezvous:
    """Opens the store or the shared memory at which a TP group forms. Its first rank keeps it while it lives."""

    def __init__(self, spec: ReplicaSpec, host: str, spans: bool = False) -> None:
        self._store: RendezvousStore | SharedMemory | None = None
        self.uri = ""
        if spec.weights.tp > 1 and (spans or spec.weights.device == "cuda"):
            self._store = RendezvousStore(host)
            self.uri = self._store.path
        elif spec.weights.tp > 1:
            from shardline_kernels.cpu import group

            self._store = group.SharedMemory(spec.weights.tp)
            self.uri = SHARED + self._store.path

    def close(self) -> None:
        if self._store:
            self._store.close()


def open_group(spec: ReplicaSpec, rank: int, uri: str, host: str) -> Group | None:
    """Returns this rank's end of the TP group, or None at TP 1. It waits for no other rank and uses no GPU."""
    if (tp := spec.weights.tp) == 1:
        return None
    if not uri.startswith(SHARED):
        return DistributedGroup(uri, rank, tp, host, spec.deterministic or spec.weights.device == "cpu")
    from shardline_kernels.cpu.group import SharedGroup

    return SharedGroup(uri.removeprefix(SHARED), rank, tp, spec.spin)


def listen_to_stage(runner: BaseRunner, host: str) -> Address | None:
    """Returns where the stage before a rank's own must connect, if there is one."""
    if not (links := runner.links) or runner.shard.is_first:
        return None
    listener = Listener(host, lambda _, link: links.read_from(link.channel()))
    links.resources.callback(listener.close)
    return listener.address


def connect_to_stage(runner: BaseRunner, addresses: Sequence[Address | None]) -> None:
    """Links a rank to the next stage, if there is one. `addresses` has what `listen_to_stage` gave on every rank."""
    if runner.links and not runner.shard.is_last and (address := addresses[runner.rank - runner.shard.tp]):
        runner.links.send_to(Link.connect(address, runner.rank).channel())
