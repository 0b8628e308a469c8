"""Holds a server's deployments: it finds the one that a command is for, and adds and removes them."""

import asyncio
import time
from dataclasses import dataclass

from msgspec.structs import replace

from shardline_cluster.blocking import off_loop, uninterrupted
from shardline_cluster.control.cancellation import Cancellation
from shardline_cluster.control.catalog import CatalogPublisher, logging_about
from shardline_cluster.control.controller import Controller
from shardline_cluster.control.cores import CoreSharing
from shardline_cluster.control.desired import DesiredState, Outcome, Roster, ServerState, listings
from shardline_cluster.control.followers import ABSENT_SECONDS, Follower
from shardline_cluster.control.host import Host
from shardline_cluster.control.operations import OperationQueue
from shardline_cluster.control.packing import Packer
from shardline_cluster.control.planner import check_name
from shardline_cluster.control.publisher import Demand, Listing, Publication, RouterReport
from shardline_cluster.control.record import Entry, OperationRecord
from shardline_cluster.control.startup import limits_of, plan_added
from shardline_cluster.replica.placement import Commons, release_unclaimed
from shardline_cluster.replica.spares import SpareRanks
from shardline_cluster.revision import Revision
from shardline_cluster.service import Service
from shardline_cluster.state import ClusterState, DrainPolicy, OperationFailed
from shardline_core.admin.commands import AddAdapter, AddModel, RemoveModel, Submission, TakeOver
from shardline_core.admin.record import CANCELLED, Operation, Progress
from shardline_core.deployments import MAX_MODELS, added_model
from shardline_core.errors import ApiError, SetupError, invalid, quote
from shardline_core.served import ALIASES
from shardline_core.settings import ServeSettings

NAMES_IN_AN_ERROR = 8
PACKING_SECONDS = 20.0  # how long a new server waits for its stopped models to be packed, which then goes on


@dataclass
class Deployment:
    """Holds one model's controller and operation queue, and the task that supervises its replicas."""

    controller: Controller
    queue: OperationQueue
    task: asyncio.Task[None]
    removal: str = ""  # the id of the operation that is removing it

    @property
    def listing(self) -> Listing:
        return self.controller.tenant.listing


class Deployments(OperationRecord):
    """Runs the deployments in the ledger. Its own operations are the adds and removals, which wait for no other."""

    def __init__(self, service: Service) -> None:
        super().__init__(service, Revision())
        self._server: ServerState = service.read("server")
        self._roster: Roster = service.read("deployments")
        self.catalog = CatalogPublisher(bool(service.read("has_served")))
        self._host = Host(self._server, Commons(SpareRanks(service.label), several=len(self._roster) > 1))
        self._packer = Packer(self._host)
        self._all: dict[str, Deployment] = {}  # by id, with those that are being added
        self._adding: dict[str, Listing] = {}  # whose names are taken, from the submission on
        self._planning: dict[str, Progress] = {}
        self._demands: dict[int, tuple[float, dict[str, Demand]]] = {}  # by router, with when it reported them
        self._failures: asyncio.Queue[BaseException] = asyncio.Queue()

    def start(self) -> None:
        """Starts every deployment, and cleans up after an add or a removal that a controller's death cut short."""
        for listing in listings(self._server.settings, self._roster):
            self._open_deployment(listing, self.catalog.has_served)
        adopted = [record for each in self._listed for record in each.controller.adoption.records]
        release_unclaimed(self._service.label, adopted)
        self._publish()
        for entry in self._open():
            if entry.deployment not in self._roster:
                self._service.of_deployment(entry.deployment).forget()
        self._resume()

    async def run(self) -> None:
        """Ends only by raising."""

        async def watch() -> None:
            raise await self._failures.get()

        cores = CoreSharing(self._host, max(node.cores for node in self._server.nodes))
        await asyncio.gather(watch(), self._host.run(), cores.run(), self._packer.run())

    def adopt_settings(self) -> None:
        """Takes up the settings of a new router, since --replace may have given the models other names."""
        self._server = self._service.read("server")
        for listing in listings(self._server.settings, self._roster):
            self._all[listing.id].controller.tenant.listing = listing
        self._publish()

    async def watch(self, deployment_id: str, report: RouterReport, router: Follower) -> Publication | None:
        """Answers a router's long poll for one deployment, with None once that has been removed."""
        if deployment_id not in self._roster:
            return None
        published = await self._all[deployment_id].controller.publisher.watch(report, router)
        return published if deployment_id in self._roster else None

    def note_demand(self, demands: dict[str, Demand], router: Follower) -> None:
        """Gives each model the sum of what the routers have lately reported."""
        self._demands[router.number] = (now := time.monotonic()), demands
        recent = [each for at, each in self._demands.values() if now - at < ABSENT_SECONDS]
        for key in demands.keys() & self._host.tenants.keys():
            self._host.tenants[key].note(Demand.of_all([each[key] for each in recent if key in each]))
        self._host.review_soon()

    async def note_serving(self) -> None:
        """Records that every replica has served once. Operations wait until then."""
        controllers = [each.controller for each in self._listed]
        await asyncio.gather(*(each.keeper.hold() for each in controllers))
        if not self.catalog.has_served:
            await asyncio.gather(self._host.commons.spares.until_warm(), self._packer.until_idle(PACKING_SECONDS))
        await off_loop(self._service.write, "has_served", True)
        self.catalog.has_served = True
        self.catalog.revision.advance()
        for each in controllers:
            each.publisher.has_served = True
            each.publisher.revision.advance()

    def route(self, submission: Submission) -> Operation:
        """Queues a command with the model that it is for. It raises ApiError to refuse it at once."""
        if known := self._record_of(submission.id):  # Ray sends a call again after a restart
            return known.find(submission.id)
        command = submission.command
        if isinstance(command, AddModel):
            listing = Listing(submission.id, self._settings_of(command))
            operation = self.submit(_for_model(submission, listing), listing.id)
            self._adding[listing.id] = listing
            return operation
        deployment = self.named(command.name if isinstance(command, RemoveModel) else command.model)
        if deployment.removal and isinstance(command, TakeOver):
            return self.find(deployment.removal)
        if deployment.removal:
            raise ApiError(
                409, "conflict", f"The model {quote(deployment.listing.settings.model_name)} is being removed."
            )
        if isinstance(command, RemoveModel):
            if all(each.removal or each is deployment for each in self._listed):
                raise ApiError(409, "conflict", "A server keeps at least one model. Add another first, or stop it.")
            operation = self.submit(_for_model(submission, deployment.listing), deployment.listing.id)
            deployment.removal = operation.id
            return operation
        if isinstance(command, AddAdapter) and command.name in self._names(but=deployment):
            raise invalid("name", f"{quote(command.name)} names another model or its adapter. Choose another name.")
        with logging_about(deployment.listing):
            return deployment.queue.submit(_for_model(submission, deployment.listing))

    def record_of(self, operation_id: str) -> OperationRecord:
        """Returns the record that has an operation. If none has, this one will say so."""
        return self._record_of(operation_id) or self

    def every_operation(self) -> list[Operation]:
        found = [
            (entry.submitted, record.find(key)) for record in self._records for key, entry in record.entries.items()
        ]
        return [operation for _, operation in sorted(found, key=lambda pair: pair[0])]

    def named(self, name: str | None) -> Deployment:
        """Returns the deployment with that name or alias, or with None the first."""
        for each in self._listed:
            if name is None or name in each.listing.settings.model_names:
                return each
        if any(name in each.settings.model_names for each in self._adding.values()):
            raise ApiError(409, "conflict", f"The model {quote(name)} is still being added.", "model")
        names = [quote(each.listing.settings.model_name) for each in self._listed]
        listed = ", ".join(names[:NAMES_IN_AN_ERROR]) + " and more" * (len(names) > NAMES_IN_AN_ERROR)
        message = f"The model {quote(name)} does not exist. This server has {listed}."
        raise ApiError(404, "model_not_found", message, "model")

    def with_id(self, deployment_id: str) -> Deployment | None:
        return self._all.get(deployment_id)

    @property
    def _listed(self) -> list[Deployment]:
        return [self._all[key] for key in self._roster]

    @property
    def _records(self) -> list[OperationRecord]:
        return [self, *(each.queue for each in self._all.values())]

    def _record_of(self, operation_id: str) -> OperationRecord | None:
        return next((each for each in self._records if operation_id in each.entries), None)

    def _names(self, but: Deployment | None = None) -> set[str]:
        """Gives every name that a request may use, or soon will, apart from those of one deployment."""
        names = {name for each in self._adding.values() for name in each.settings.model_names}
        for each in self._all.values():
            if each is not but:
                names |= {*each.listing.settings.model_names, *each.controller.adapters, *each.queue.adapters_to_add}
        return names

    def _settings_of(self, command: AddModel) -> ServeSettings:
        """Returns the settings of a model to add, or raises ApiError."""
        if len(self._roster.keys() | self._adding.keys()) >= MAX_MODELS:
            raise ApiError(409, "conflict", f"There are {MAX_MODELS} models, which is the limit. Remove one first.")
        body = {"name": command.name, "source": command.source, "settings": command.settings}
        settings = added_model(self._server.settings, body)
        for name in settings.model_names:
            try:
                check_name(name, "A model")
            except SetupError as error:
                raise invalid("name", str(error)) from None
            if name in ALIASES or name in self._names():
                raise ApiError(409, "conflict", f"The name {quote(name)} is taken. Choose another.", "name")
        return settings

    def _open_deployment(self, listing: Listing, has_served: bool) -> Deployment:
        ledger = self._service.of_deployment(listing.id)
        with logging_about(listing):
            controller = Controller(ledger, listing, self._host, has_served)
            task = asyncio.create_task(controller.run())
            task.add_done_callback(self._note_failure)
            deployment = self._all[listing.id] = Deployment(controller, OperationQueue(controller, ledger), task)
        return deployment

    async def _close_deployment(self, deployment_id: str) -> None:
        """Ends a deployment's replicas and deletes its state. The record keeps its operations."""
        if deployment := self._all.pop(deployment_id, None):
            self.adopt(deployment.queue)
            deployment.task.cancel()
            await deployment.controller.close()
        await off_loop(self._service.of_deployment(deployment_id).forget)

    def _note_failure(self, task: asyncio.Task[None]) -> None:
        if not task.cancelled() and (error := task.exception()):
            self._failures.put_nowait(error)

    def _publish(self) -> None:
        self.catalog.list(*(each.listing for each in self._listed))

    def _set_roster(self, roster: Roster) -> None:
        """Makes an add or a removal take effect. It blocks, so that two at once are written in order."""
        self._service.write("deployments", roster)
        self._roster = roster
        self._publish()

    def _describe(self, entry: Entry) -> ClusterState | None:
        deployment = self._all.get(entry.deployment)
        return deployment.controller.supervisor.describe() if deployment else None

    def _progress(self, entry: Entry) -> Progress | None:
        if not (state := self._describe(entry)):
            return self._planning.get(entry.deployment)
        return next(filter(None, [*(each.progress for each in state.replicas), state.progress]), None)

    def _outcome_of(self, entry: Entry) -> Outcome | None:
        took_effect = isinstance(entry.submission.command, AddModel) == (entry.deployment in self._roster)
        return ([], {}) if took_effect else None

    def _end(self, entry: Entry, failure: Exception | None) -> None:
        self._adding.pop(entry.deployment, None)
        self._planning.pop(entry.deployment, None)
        if deployment := self._all.get(entry.deployment):
            deployment.removal = ""
        super()._end(entry, failure)

    async def _perform(self, entry: Entry, cancellation: Cancellation) -> Outcome:
        command = entry.submission.command
        await cancellation.run(self.catalog.revision.until(lambda: self.catalog.has_served))
        draining = DrainPolicy(command.drain_seconds, command.force)
        if isinstance(command, AddModel):
            with logging_about(listing := self._adding[entry.deployment]):
                return await self._add(listing, draining, cancellation)
        with logging_about((deployment := self._all[entry.deployment]).listing):
            return await self._remove(deployment, entry.operation.id, draining, cancellation)

    async def _add(self, listing: Listing, draining: DrainPolicy, cancellation: Cancellation) -> Outcome:
        """Plans a model and starts its replicas. The router hears of it only once they are ready."""
        server, limits = self._server, limits_of(listing.settings)

        def on_progress(stage: str, done: int, total: int) -> None:
            if listing.id in self._adding:  # the thread may outlive a cancel
                self._planning[listing.id] = Progress(stage, done, total)

        fair_bytes = self._host.fair_bytes(listing.id, limits)
        planning = off_loop(plan_added, server.settings, listing.settings, server.nodes, fair_bytes, on_progress)
        planner, plan = await cancellation.run(planning)
        for name in plan.adapters.keys() & self._names():
            raise SetupError(f"The adapter {quote(name)} has the name of another model or adapter. Rename it.")
        try:
            state = await off_loop(DesiredState.first, self._service, planner, plan)
            state.replicas = 0  # until there is room for them
            await off_loop(state.write, self._service.of_deployment(listing.id))
            controller = self._open_deployment(listing, has_served=True).controller
            await cancellation.run(controller.start_added(draining))
        except BaseException:
            await uninterrupted(self._close_deployment(listing.id))
            raise
        self._set_roster(self._roster | {listing.id: listing.settings})
        await controller.publisher.sync()
        return [], {"replicas": limits.least}

    async def _remove(
        self, deployment: Deployment, operation_id: str, draining: DrainPolicy, cancellation: Cancellation
    ) -> Outcome:
        """Waits for a model's operations and then for its requests. With force, it cancels and cuts off."""
        publisher, key = deployment.controller.publisher, deployment.listing.id
        if draining.force:
            deployment.queue.cancel_all(ApiError(409, CANCELLED, f"It was cancelled by the removal {operation_id}."))
        await cancellation.run(publisher.revision.until(lambda: not publisher.busy))
        publisher.closed = True
        try:
            if (left := await cancellation.run(publisher.drain(draining.seconds))) and not draining.force:
                raise OperationFailed(
                    f"{left} request(s) were still running after drain_seconds, {draining.seconds:g} s. Allow them "
                    "longer, or end them with force.",
                    conflict=True,
                )
        except BaseException:
            publisher.closed = False
            await uninterrupted(publisher.sync())
            raise
        self._set_roster({other: own for other, own in self._roster.items() if other != key})
        publisher.revision.advance()
        await self.catalog.sync()
        await self._close_deployment(key)
        return [], {}


def _for_model(submission: Submission, listing: Listing) -> Submission:
    return replace(submission, command=replace(submission.command, model=listing.settings.model_name))
