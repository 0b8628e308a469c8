"""Asks the router which retired epochs still have requests, and keeps those epochs in the ledger."""

import asyncio

from shardline_cluster.blocking import off_loop
from shardline_cluster.control.publisher import Publisher
from shardline_cluster.service import Service
from shardline_cluster.state import EpochSpec
from shardline_cluster.supervisor import Supervisor

POLL_SECONDS = 0.25


class Retirement:
    """Lets requests finish on retired weights after their operation has ended, even if the controller restarts."""

    def __init__(self, supervisor: Supervisor, publisher: Publisher, service: Service) -> None:
        self._supervisor, self._retired = supervisor, supervisor.retired
        self._publisher, self._service = publisher, service
        self._saved: list[EpochSpec] = service.read("retired") or []
        self._retired.add(*self._saved)
        self._turn = asyncio.Lock()

    async def run(self) -> None:
        await self._supervisor.until_adopted()
        while True:
            await self._publisher.revision.until(lambda: self._retired.weights)
            await asyncio.sleep(POLL_SECONDS)
            await self.free_unused()

    async def free_unused(self) -> None:
        async with self._turn:
            if self._retired.weights:
                await self._retired.review((await self._publisher.sync()).epochs)
            if self._saved != self._retired.weights:
                self._saved = self._retired.weights
                await off_loop(self._service.write, "retired", self._saved)
