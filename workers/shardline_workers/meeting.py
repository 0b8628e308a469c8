"""How a replica's ranks find each other to form the group that they reduce through."""

from shardline_kernels.group import Group, SharedMemory
from shardline_workers.spec import ReplicaSpec


class Meeting:
    """Rank 0 opens one for each group, and keeps it for as long as the group lives. `host` is its node's address."""

    def __init__(self, spec: ReplicaSpec, host: str) -> None:
        self._memory = SharedMemory(spec.weights.tp)
        self.place = self._memory.path

    def close(self) -> None:
        self._memory.close()


def open_group(spec: ReplicaSpec, rank: int, place: str, host: str) -> Group | None:
    """None at TP 1. It waits for no other rank and takes no device. `host` is this rank's node's address."""
    return Group(place, rank, spec.weights.tp, spec.spin) if spec.weights.tp > 1 else None
