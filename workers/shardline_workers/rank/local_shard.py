"""Holds one rank's shard for a replica that runs without Ray, and replaces it in the steps that a server takes."""

import threading
from multiprocessing.connection import Connection, wait

from shardline_core.errors import SetupError
from shardline_kernels.gpu import local_gpu_ids, select_gpu
from shardline_workers.checkpoints.host_memory import trim_heap
from shardline_workers.checkpoints.loader import OnProgress
from shardline_workers.engine.model_runner import BaseRunner
from shardline_workers.engine.spec import ReplicaSpec
from shardline_workers.engine.tiers.copier import RankCopier
from shardline_workers.rank.rendezvous import open_group
from shardline_workers.rank.runners import runner_class
from shardline_workers.rank.shards import aborting_on_failure

HOST = "127.0.0.1"


class LocalShard:
    """Loads a shard. Its group is aborted as soon as one of the `lifelines` ends."""

    def __init__(
        self, spec: ReplicaSpec, rank: int, uri: str, lifelines: list[Connection], on_progress: OnProgress
    ) -> None:
        if spec.weights.device == "cuda":
            select_gpu(local_gpu_ids()[rank])
        self.runner = runner_class(spec)(spec, open_group(spec, rank, uri, HOST), on_progress)
        self._standby: BaseRunner | None = None
        if lifelines:
            threading.Thread(target=self._abort_when_one_ends, args=[lifelines], daemon=True).start()

    def copier(self, epoch: int = 0) -> RankCopier | None:
        return self.runner.copier

    def stage(self, spec: ReplicaSpec, uri: str) -> None:
        """Loads other weights as the standby."""
        group = open_group(spec, self.runner.rank, uri, HOST)
        self._standby = runner_class(spec)(spec, group, staged=True)
        for why in self._standby.unusable_adapters.values():
            raise SetupError(why)

    def swap(self) -> None:
        """Swaps with the standby, even if it raises, so a second call undoes it. All ranks call it together."""
        assert self._standby
        with aborting_on_failure(self.runner):
            in_place = self.runner.exchange(self._standby)
        if in_place:
            self.runner.test_step()
            return
        self.runner, self._standby = self._standby, self.runner
        with aborting_on_failure(self.runner):
            self._standby.stop()
            self.runner.start()

    def discard(self) -> None:
        standby, self._standby = self._standby, None
        if standby:
            standby.close()
            # Only transformers' modules may hold cycles, and a collection would walk all of the trainer's objects too.
            architecture = standby.spec.weights.architecture
            del standby
            trim_heap(collect=architecture.model_impl != "shardline" or bool(architecture.vision))

    def close(self) -> None:
        self.discard()
        self.runner.close()

    def _abort_when_one_ends(self, lifelines: list[Connection]) -> None:
        wait(lifelines)
        for runner in self.runner, self._standby:
            if runner and runner.group:
                runner.group.abort()
