"""The Ray actor around one rank. Only its own process imports torch."""

import gc

import ray

from shardline_cluster.replica.process import Process
from shardline_kernels.gpu import select_gpu
from shardline_workers.wire import Address


class RankActor:
    """The supervisor calls `open`, then `run`. All else travels through rank 0's link."""

    def open(self, rank: int, leader: Address | None) -> tuple[Process, Address]:
        """Returns its process, and where rank 0 listens."""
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
        return process, leader

    def prepare(self) -> None:
        """Lets all ranks pay for their imports at once."""
        gc.disable()
        import shardline_workers.rank.roles  # noqa: F401

        gc.freeze()  # so that a collection does not walk torch between two steps
        gc.enable()

    def run(self) -> None:
        """The long call. Its end tells the supervisor that the rank has failed."""
        self._rank.run()
