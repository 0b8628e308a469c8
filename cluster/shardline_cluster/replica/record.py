"""Defines what the ledger keeps of a running replica, so that a restarted controller can adopt it."""

from msgspec import Struct

from shardline_cluster.replica.process import Process
from shardline_cluster.state import ReplicaState


class ReplicaRecord(Struct, frozen=True):
    """Says where a replica's ranks are. It may be out of date, so what they hold is asked of the ranks themselves."""

    state: ReplicaState  # published until they have answered, so that no router drops its link
    processes: tuple[Process, ...]
    group_ids: tuple[str, ...]  # of the placement groups that it keeps
