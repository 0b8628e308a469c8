"""Holds one rank's shard for a replica that runs without Ray, and replaces it in the steps that a server takes."""

import threading
from collections.abc import Sequence
from multiprocessing.connection import Connection, wait

from torch import Tensor

from shardline_core.errors import SetupError
from shardline_core.wire import Address
from shardline_kernels.gpu import local_gpu_ids, select_gpu
from shardline_kernels.ops import Batch
from shardline_workers.checkpoints.host_memory import trim_heap
from shardline_workers.checkpoints.loader import OnProgress
from shardline_workers.engine.model_runner import BaseRunner
from shardline_workers.engine.spec import ReplicaSpec
from shardline_workers.engine.tiers.copier import RankCopier
from shardline_workers.rank.rendezvous import connect_to_stage, listen_to_stage, open_group
from shardline_workers.rank.runners import runner_class
from shardline_workers.rank.shards import aborting_on_failure

HOST = "127.0.0.1"


class LocalShard:
    """Loads a shard. It is aborted as soon as one of the `lifelines` ends."""

    def __init__(
        self, spec: ReplicaSpec, rank: int, uris: Sequence[str], lifelines: list[Connection], on_progress: OnProgress
    ) -> None:
        if spec.weights.device == "cuda":
            select_gpu(local_gpu_ids()[rank])
        self.runner = _load(spec, rank, uris, on_progress, staged=False)
        self._standby: BaseRunner | None = None
        if lifelines:
            threading.Thread(target=self._abort_when_one_ends, args=[lifelines], daemon=True).start()

    def copier(self, epoch: int = 0) -> RankCopier | None:
        return self.runner.copier

    def listen(self) -> Address | None:
        """Has the shard that was loaded last listen for the pipeline stage before."""
        return listen_to_stage(self._standby or self.runner, HOST)

    def connect(self, addresses: Sequence[Address | None]) -> None:
        connect_to_stage(self._standby or self.runner, addresses)

    def start(self) -> None:
        with aborting_on_failure(self.runner):
            self.runner.start()

    def step(self, batch: Batch) -> Tensor:
        with aborting_on_failure(self.runner):
            return self.runner.step(batch)

    def stage(self, spec: ReplicaSpec, uris: Sequence[str]) -> None:
        """Loads other weights as the standby."""
        self._standby = _load(spec, self.runner.rank, uris, lambda *_: None, staged=True)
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
            if runner:
                runner.abort()


def _load(spec: ReplicaSpec, rank: int, uris: Sequence[str], on_progress: OnProgress, staged: bool) -> BaseRunner:
    shard = spec.weights.shard(rank)
    group = open_group(spec, shard.rank, uris[rank // shard.tp], HOST)
    return runner_class(spec)(spec, group, on_progress, staged, shard.stage)
