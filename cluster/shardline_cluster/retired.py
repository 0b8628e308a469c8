"""Keeps weights that a change has replaced running, until the requests that began on them have ended."""

import asyncio
import contextlib
import logging
import math
import time
from dataclasses import dataclass

from shardline_cluster.blocking import uninterrupted
from shardline_cluster.replica.replica import FAULTS, Replica
from shardline_cluster.replica_set import ReplicaSet
from shardline_cluster.rolling_update import fits_beside
from shardline_cluster.state import DrainPolicy, EpochSpec, OperationFailed, RetiredState

log = logging.getLogger("shardline")


@dataclass
class _Retired:
    weights: EpochSpec
    requests: int = 0
    deadline: float = math.inf  # at which a forced change ends its requests
    reloading: asyncio.Task[None] | None = None


class RetiredEpochs:
    """Tracks the epochs that take no new requests, and still have open ones.

    Every replica that ran such an epoch keeps it until its last request anywhere has ended, so that a request can fail
    over at once. If no replica is left with it, one loads it again.
    """

    def __init__(self, replicas: ReplicaSet) -> None:
        self._set = replicas
        self._epochs: dict[int, _Retired] = {}
        self._reviewing = asyncio.Lock()

    @property
    def weights(self) -> list[EpochSpec]:
        return [each.weights for each in self._epochs.values()]

    def describe(self) -> tuple[RetiredState, ...]:
        epochs = self._epochs.items()
        return tuple(RetiredState(epoch, each.weights.spec.version, each.requests) for epoch, each in epochs)

    def add(self, *weights: EpochSpec) -> None:
        """Retires those that are not the desired ones."""
        for each in weights:
            if each.epoch != self._set.desired.epoch:
                self._epochs.setdefault(each.epoch, _Retired(each))
        self._set.revision.advance()

    def limit(self, draining: DrainPolicy) -> None:
        """Gives the retired epochs' requests a deadline, if the change is forced."""
        for each in self._epochs.values() if draining.force else ():
            each.deadline = min(each.deadline, time.monotonic() + draining.seconds)

    async def drain(self, draining: DrainPolicy) -> None:
        """Waits until all retired weights are freed. The current ones serve meanwhile."""
        with contextlib.suppress(TimeoutError):
            async with asyncio.timeout(draining.seconds):
                await self._set.revision.until(lambda: not self._epochs)
        if self._epochs and not draining.force:
            raise OperationFailed(
                f"Requests on earlier weights were still running after drain_seconds, {draining.seconds:g} s, and the "
                "change needs their memory. Allow them longer, or end them with force.",
                conflict=True,
            )
        self.limit(DrainPolicy(0, force=True))  # only now, so that a change that is cancelled leaves no deadline
        await self._set.revision.until(lambda: not self._epochs)
        async with self._reviewing:
            pass

    async def review(self, in_use: dict[int, int]) -> None:
        """Frees the epochs that the router has no use for, and reloads those that no replica runs.

        `in_use` counts the open requests of each epoch that has any, or that may yet be given one.
        """
        async with self._reviewing:
            for epoch, each in list(self._epochs.items()):
                each.requests = in_use.get(epoch, 0)
                if epoch not in in_use or self._set.asleep or time.monotonic() >= each.deadline:
                    del self._epochs[epoch]
                    if each.reloading:
                        each.reloading.cancel()
                elif not each.reloading and not any(epoch in replica.running for replica in self._set.live()):
                    self._reload_somewhere(each)
            holders = [replica for replica in self._set.live() if replica.retired.keys() - self._epochs.keys()]
            self._set.revision.advance()
            await asyncio.gather(*map(self._free, holders))

    def _reload_somewhere(self, retired: _Retired) -> None:
        if serving := [replica for replica in self._set.live() if replica.accepting]:
            replica = max(serving, key=lambda replica: replica.started)  # the latest to start has the least to do
            retired.reloading = asyncio.create_task(self._reload(retired, replica))

    async def _reload(self, retired: _Retired, replica: Replica) -> None:
        """Gives the epoch up if it cannot be loaded, unless that is because this replica was lost too."""
        weights = retired.weights
        try:
            if not await fits_beside([replica], weights):
                raise OperationFailed("its node has too little memory free")
            await replica.start_retired(weights)
        except (OperationFailed, *FAULTS) as fault:
            if not replica.ranks.failure.done():
                line = "Replica %s could not load version %s again for its open requests: %s"
                log.error(line, replica.id, weights.spec.version, fault)
                retired.deadline = 0
        finally:
            await uninterrupted(self._free(replica))
            retired.reloading = None

    async def _free(self, replica: Replica) -> None:
        try:
            await replica.free(replica.retired.keys() - self._epochs.keys(), self._set.desired)
        except FAULTS as fault:
            replica.ranks.fail(f"it could not free its retired weights: {fault}")
