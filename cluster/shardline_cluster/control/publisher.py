"""Carries state from the controller to the routers, and their reports back. It imports no Ray."""

import asyncio
import contextlib
import logging
import time
from collections import Counter
from collections.abc import AsyncIterator, Collection
from typing import TYPE_CHECKING

from msgspec import Struct
from msgspec.structs import astuple

from shardline_cluster.control.followers import LONE, Follower, Followers
from shardline_cluster.state import ClusterState
from shardline_core.served import ServedModel
from shardline_core.settings import ServeSettings

if TYPE_CHECKING:
    from shardline_cluster.supervisor import Supervisor

POLL_SECONDS = 0.1


class Listing(Struct, frozen=True):
    """Names one deployment: a model with its own desired state, operations and replicas."""

    id: str  # it outlasts a change of the model's names, and is never used again
    settings: ServeSettings  # the model's own, with its names and without the server's keys


class Catalog(Struct, frozen=True):
    """Lists the deployments as of one revision, in order. The router then polls each for its `Publication`."""

    revision: int
    deployments: tuple[Listing, ...]
    has_served: bool = False  # the server has announced itself
    logs: tuple[logging.LogRecord, ...] = ()  # one about a deployment has its name as the attribute `model`


class Demand(Struct, frozen=True):
    """Counts a deployment's requests in the router."""

    open: int = 0  # those that were given to a replica and have not ended, even if they wait to fail over
    waiting: int = 0  # those that wait for a replica to start, or for `Publication.held` to end
    total: int = 0  # all that have arrived, so that one which came and went between two reports counts as a use

    @classmethod
    def of_all(cls, demands: Collection["Demand"]) -> "Demand":
        return cls(*map(sum, zip(*map(astuple, demands), strict=True)))


class Publication(Struct, frozen=True, kw_only=True):
    """Holds all that the router needs to know of one deployment, as of one revision."""

    state: ClusterState
    models: tuple[ServedModel, ...]  # one for each epoch that may serve; empty if the router has them already
    revision: int = 0
    has_served: bool = False
    busy: bool = False  # an operation is running or queued
    operation: str = ""  # the one that is running, as "quantize (op-1234abcd)"
    changing: bool = False  # replicas are draining in turn, so a request waits for room instead of being refused
    paused: bool = False  # the router keeps every request, and gives the replicas none
    continue_on: int = 0  # an epoch that a change is going to. Open requests hold up no drain, and move once it serves
    evicting: bool = False  # the requests of adapters that are no longer listed must end now
    held: bool = False  # its replicas are about to stop, so new requests wait in the router and reach none of them
    closed: bool = False  # it is being removed, so it is not listed and new and waiting requests get a 404
    start_error: str = ""  # why it could not start on demand. The requests that wait fail with this


class RouterReport(Struct, frozen=True):
    """Holds what the controller needs to know from the router of one deployment. It is sent with each poll."""

    seen: int = 0  # the revision that the router has applied
    stranded: frozenset[int] = frozenset()  # epochs that streams wait for, though no replica will return to them
    unlisted_adapters: frozenset[str] = frozenset()  # the ids of removed adapters that still have requests
    epochs: dict[int, int] = {}  # how many open requests each has, if it has any or may still be given one
    handing_over: frozenset[str] = frozenset()  # the leaving replicas that sequences still run on or fetch from
    demand: Demand = Demand()  # counted after the publication was applied

    @classmethod
    def of_all(cls, reports: Collection["RouterReport"]) -> "RouterReport":
        """Merges several routers' reports into the one that a lone router would have made."""
        epochs = Counter[int]()
        for each in reports:
            epochs.update(each.epochs)
        return cls(
            seen=min(each.seen for each in reports),
            stranded=frozenset(epoch for each in reports for epoch in each.stranded),
            unlisted_adapters=frozenset(adapter for each in reports for adapter in each.unlisted_adapters),
            epochs=dict(epochs),
            handing_over=frozenset(replica for each in reports for replica in each.handing_over),
            demand=Demand.of_all([each.demand for each in reports]),
        )


class Publisher:
    """Answers the routers' long polls for one deployment."""

    def __init__(self, supervisor: "Supervisor") -> None:
        self.supervisor, self.revision = supervisor, supervisor.revision
        self._routers = Followers[RouterReport]()
        self.has_served = self.busy = self.changing = self._evicting = False
        self.held = self.closed = self.paused = False
        self.continue_on = 0
        self.operation = self.start_error = ""
        self._models: tuple[ServedModel, ...] = ()
        self._models_revision = 0

    async def watch(self, report: RouterReport, router: Follower = LONE) -> Publication:
        """Takes a router's report, and waits for a revision that it has not seen."""
        self._routers.note(router, report.seen, report)
        await self.revision.until(lambda: self.revision.number > report.seen)
        return Publication(
            state=self.supervisor.describe(),
            models=self._models if self._models_revision > report.seen else (),
            revision=self.revision.number,
            has_served=self.has_served,
            busy=self.busy,
            operation=self.operation,
            changing=self.changing,
            paused=self.paused,
            continue_on=self.continue_on,
            evicting=self._evicting,
            held=self.held,
            closed=self.closed,
            start_error=self.start_error,
        )

    async def sync(self) -> RouterReport:
        """Waits until every router has applied the present state, and returns their merged reports from then."""
        self.revision.advance()
        return RouterReport.of_all(await self._routers.until_seen(self.revision.number))

    def list_models(self, *models: ServedModel) -> None:
        self.revision.advance()
        self._models, self._models_revision = models, self.revision.number

    @contextlib.asynccontextmanager
    async def change(self) -> AsyncIterator[None]:
        """Tells the router that replicas may drain. When the block ends, the router fails any stranded streams."""
        self.changing = True
        try:
            await self.sync()
            yield
        finally:
            self.changing = False
            self.revision.advance()

    async def drain(self, seconds: float) -> int:
        """Waits for the open requests to end, and returns how many have not."""
        deadline = time.monotonic() + seconds
        while (left := (await self.sync()).demand.open) and time.monotonic() < deadline:  # noqa: ASYNC110
            await asyncio.sleep(POLL_SECONDS)
        return left

    async def needs_present_weights(self) -> bool:
        """Says whether any open request is to finish on the weights that a change replaces."""
        return not self.continue_on and bool((await self.sync()).demand.open)

    async def await_unused(self, replicas: set[str]) -> None:
        """Waits until the router has moved every sequence, and its blocks, off these leaving replicas."""
        while (await self.sync()).handing_over & replicas:  # noqa: ASYNC110
            await asyncio.sleep(POLL_SECONDS)

    async def drain_adapters(self, seconds: float, force: bool) -> frozenset[str]:
        """Waits for the requests of adapters that are no longer listed, and returns the ids that are still in use."""
        deadline = time.monotonic() + seconds
        while (used := (await self.sync()).unlisted_adapters) and time.monotonic() < deadline:  # noqa: ASYNC110
            await asyncio.sleep(POLL_SECONDS)
        if used and force:
            self._evicting = True
            used, self._evicting = (await self.sync()).unlisted_adapters, False
        return used
