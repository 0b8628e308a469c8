"""The Ray actor around one rank. Only its own process imports torch."""

import os
import time
from typing import Any

import ray

from shardline_cluster.state import Progress, RankState
from shardline_workers.spec import ReplicaSpec
from shardline_workers.wire import Rendezvous

PROGRESS_SECONDS = 0.2


class RankActor:
    """The supervisor calls the methods once each, in this order."""

    def __init__(self, spec: ReplicaSpec, rank: int) -> None:
        from shardline_workers import rank as roles  # here, so that all ranks pay for the import at once

        self._roles = roles
        self._spec = spec
        self._number = rank
        self._node: str = ray.util.get_node_ip_address()

    def open(self, leader: Rendezvous | None) -> Rendezvous:
        roles, spec = self._roles, self._spec
        self._rank = roles.Follower(spec, self._number, leader) if leader else roles.Leader(spec, self._node)
        rendezvous: Rendezvous = self._rank.rendezvous
        return rendezvous

    def load(self, supervisor: Any, replica: str) -> tuple[str, RankState]:
        """Returns the back end's name too."""
        reported = 0.0

        def on_progress(stage: str, done: int, total: int) -> None:
            nonlocal reported
            if time.monotonic() - reported > PROGRESS_SECONDS:
                reported = time.monotonic()
                supervisor.report_progress.remote(replica, self._number, Progress(stage, done, total))

        runner = self._rank.load(on_progress)
        state = RankState(self._number, os.getpid(), self._node, "cpu", self._spec.threads, runner.weight_bytes)
        return runner.backend.name, state

    def join(self) -> None:
        self._rank.join()

    def run(self) -> None:
        """The long call. Its end tells the supervisor that the rank has failed."""
        self._rank.run()
