"""Wraps one rank in a Ray actor, and imports torch only in that actor's process."""

import gc

import ray

from shardline_cluster.priority import restore_priority
from shardline_cluster.replica.process import Process
from shardline_core.wire import Address
from shardline_kernels.gpu import select_gpu


class RankActor:
    """Hosts one rank. The supervisor calls `open` and then `run`; every other call goes to rank 0 over TCP."""

    def __init__(self) -> None:
        self._low_priority = not restore_priority()
        self._was_spare = False

    def open(self, rank: int, leader: Address | None) -> tuple[Process, Address, bool]:
        """Returns its process, where rank 0 listens, and whether it is stuck at Ray's low priority."""
        self.prepare()
        from shardline_workers.rank.roles import Follower, Leader

        for gpu in ray.get_gpu_ids():
            select_gpu(str(gpu))
        process = Process.current()
        self._rank: Follower | Leader
        if leader:
            self._rank = Follower(rank, process.node, leader)
        else:
            self._rank = Leader(process.node)
            leader = self._rank.address
        self._rank.was_spare = self._was_spare
        return process, leader, self._low_priority

    def prepare(self) -> None:
        """Imports torch and the engine. It is called ahead of `open`, so that all ranks import at once."""
        gc.disable()
        import shardline_workers.rank.roles  # noqa: F401

        gc.freeze()  # so that a collection does not walk torch between two steps
        gc.enable()

    def warm_up(self) -> None:
        """Does ahead of time what a first load would do for any model. A spare is called with this again and again."""
        if not self._was_spare:
            self._was_spare = True
            self.prepare()
            from shardline_workers.rank.quick_start import import_ahead

            import_ahead()

    def run(self) -> None:
        """Runs the rank. This call ends only when the rank fails, which is how the supervisor learns of it."""
        self._rank.run()
