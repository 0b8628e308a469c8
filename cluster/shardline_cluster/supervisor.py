"""The Ray actor that owns the ranks. It keeps every replica running, and publishes their state."""

import asyncio
import time
from typing import Any

import ray
from msgspec.structs import replace

from shardline_cluster.replica import Replica, ReplicaFailed
from shardline_cluster.state import ClusterState, Progress, ReplicaState
from shardline_workers.spec import ReplicaSpec

LONGEST_BACKOFF_SECONDS = 60.0  # a replica that lived this long is restarted at once


class Supervisor:
    def __init__(self, spec: ReplicaSpec, replicas: int, cores_per_rank: float) -> None:
        self._spec = spec
        self._cores = cores_per_rank
        self._states = {
            name: ReplicaState(id=name, state="starting", version=spec.version, tp=spec.weights.tp)
            for name in (f"r{index}" for index in range(replicas))
        }
        self._progress: dict[str, dict[int, Progress]] = {name: {} for name in self._states}
        self._revision = 0
        self._changed = asyncio.Event()

    async def run(self) -> None:
        """Does not return."""
        handle = ray.get_runtime_context().current_actor
        await asyncio.gather(*(self._keep_running(name, handle) for name in self._states))

    async def watch(self, seen: int) -> tuple[int, ClusterState]:
        """Waits for a revision after `seen`."""
        while self._revision <= seen:
            await self._changed.wait()
        spec = self._spec
        return self._revision, ClusterState(
            version=spec.version,
            quantize=spec.weights.scheme.name,
            dtype=spec.weights.dtype,
            vocab_size=spec.weights.architecture.vocab_size,
            max_model_len=spec.max_model_len,
            kv_cache_tokens=spec.kv_cache_tokens,
            max_running=spec.max_running,
            replicas=tuple(self._states.values()),
        )

    async def report_progress(self, name: str, rank: int, progress: Progress) -> None:
        """Ranks share a download between them file by file, and each loads a shard of its own."""
        if self._states[name].state == "starting":
            self._progress[name][rank] = progress
            alike = [other for other in self._progress[name].values() if other.stage == progress.stage]
            self._update(
                name, progress=Progress(progress.stage, sum(p.done for p in alike), sum(p.total for p in alike))
            )

    async def _keep_running(self, name: str, handle: Any) -> None:
        backoff = 0.0
        while True:
            began = time.monotonic()
            self._progress[name].clear()
            replica = Replica(name, self._spec, self._cores)
            try:
                address, backend, ranks = await replica.start(handle)
                self._update(name, state="ready", address=address, backend=backend, ranks=ranks, progress=None)
                await replica.run()
            except ReplicaFailed as failure:
                self._update(name, state="failed", address=None, ranks=(), progress=None, error=str(failure))
            finally:
                replica.end()
            lasted = time.monotonic() - began > LONGEST_BACKOFF_SECONDS
            backoff = 0.0 if lasted else min(2 * backoff + 0.5, LONGEST_BACKOFF_SECONDS)
            await asyncio.sleep(backoff)
            self._update(name, state="starting", restarts=self._states[name].restarts + 1)

    def _update(self, name: str, **changes: object) -> None:
        self._states[name] = replace(self._states[name], **changes)
        self._revision += 1
        self._changed.set()
        self._changed = asyncio.Event()
