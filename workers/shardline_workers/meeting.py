"""How a replica's ranks find each other to form the group that they reduce through."""

from typing import TYPE_CHECKING

from shardline_kernels.board import Board
from shardline_kernels.distributed import DistributedGroup
from shardline_kernels.group import Group
from shardline_workers.spec import ReplicaSpec

if TYPE_CHECKING:  # a GPU needs no C++ extension
    from shardline_kernels.cpu.group import SharedMemory

SHARED = "shared:"  # begins the place of a group that reduces through shared memory


class Meeting:
    """Rank 0 opens one for each group, and keeps it for as long as the group lives. `host` is its node's address."""

    def __init__(self, spec: ReplicaSpec, host: str, spans: bool = False) -> None:
        self._point: Board | SharedMemory | None = None
        self.place = ""
        if spec.weights.tp > 1 and (spans or spec.weights.device == "cuda"):
            self._point = Board(host)
            self.place = self._point.path
        elif spec.weights.tp > 1:
            from shardline_kernels.cpu import group

            self._point = group.SharedMemory(spec.weights.tp)
            self.place = SHARED + self._point.path

    def close(self) -> None:
        if self._point:
            self._point.close()


def open_group(spec: ReplicaSpec, rank: int, place: str, host: str) -> Group | None:
    """None at TP 1. It waits for no other rank and takes no device. `host` is this rank's node's address."""
    if (tp := spec.weights.tp) == 1:
        return None
    if not place.startswith(SHARED):
        return DistributedGroup(place, rank, tp, host, spec.deterministic or spec.weights.device == "cpu")
    from shardline_kernels.cpu.group import SharedGroup

    return SharedGroup(place.removeprefix(SHARED), rank, tp, spec.spin)
