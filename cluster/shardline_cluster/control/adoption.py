"""Keeps a deployment's replicas in the ledger, and has a restarted supervisor adopt them while they serve."""

import asyncio

from shardline_cluster.blocking import off_loop
from shardline_cluster.control.desired import DesiredState
from shardline_cluster.replica.record import ReplicaRecord
from shardline_cluster.service import Service
from shardline_cluster.supervisor import Supervisor

SAVE_SECONDS = 0.1  # between two looks at the replicas. One that a controller's death leaves unrecorded is restarted


class Adoption:
    """Reads the last controller's records of the replicas, and keeps them up to date for the next."""

    def __init__(self, supervisor: Supervisor, service: Service) -> None:
        self._supervisor, self._service = supervisor, service
        self._saved: list[ReplicaRecord] = service.read("replicas") or []
        self._turn = asyncio.Lock()

    @property
    def records(self) -> list[ReplicaRecord]:
        return [record for monitor in self._supervisor.monitors if (record := monitor.record())]

    def begin(self, state: DesiredState) -> None:
        """Adopts the recorded replicas. A model that runs on demand starts and stops them between two commits."""
        recorded = sum(record.state.role == "decode" for record in self._saved)
        count = state.replicas if state.limits.least else state.limits.clamp(recorded)
        self._supervisor.adopt(self._saved, count, state.pending.desired if state.pending else None)

    async def run(self) -> None:
        revision, seen = self._supervisor.revision, 0

        def has_changed() -> bool:
            return revision.number > seen

        while True:
            await revision.until(has_changed)
            seen = revision.number
            await self.save()
            await asyncio.sleep(SAVE_SECONDS)

    async def save(self) -> None:
        async with self._turn:
            if self._saved != (records := self.records):
                await off_loop(self._service.write, "replicas", records)
                self._saved = records
