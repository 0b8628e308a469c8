"""The Ray actor around one rank. Only its own process imports torch."""

import gc
import os

import ray

from shardline_kernels.gpu import select_gpu
from shardline_workers.wire import Address


class RankActor:
    """The supervisor calls `open`, then `run`. All else travels through rank 0's link."""

    def open(self, rank: int, leader: Address | None) -> tuple[int, str, Address]:
        """Returns its process id, its node's address, and where rank 0 listens."""
        from shardline_workers.rank import Follower, Leader

        for gpu in ray.get_gpu_ids():
            select_gpu(str(gpu))
        node: str = ray.util.get_node_ip_address()
        self._rank: Follower | Leader
        if leader:
            self._rank = Follower(rank, node, leader)
        else:
            self._rank = Leader(node)
            leader = self._rank.address
        gc.freeze()  # so that a collection does not walk torch between two steps
        return os.getpid(), node, leader

    def prepare(self) -> None:
        """Lets all ranks pay for their imports at once."""
        import shardline_workers.rank  # noqa: F401

    def run(self) -> None:
        """The long call. Its end tells the supervisor that the rank has failed."""
        self._rank.run()
