"""Keeps a link to every replica, and admits requests onto those that take them."""

import asyncio
import contextlib
import copy
import logging
import time
from collections import Counter
from collections.abc import Iterable

from shardline_cluster.control.publisher import Publication
from shardline_cluster.state import ClusterState, ReplicaState, Role
from shardline_core.errors import ApiError, invalid, overloaded, quote
from shardline_core.messages import PAUSED, Load, Tier, TierStats
from shardline_core.served import ServedModel
from shardline_core.settings import ServeSettings
from shardline_core.wire import Address
from shardline_router.fleet.autoscaler import Backlog, FleetLoad, Pressure
from shardline_router.fleet.balancer import Balancer
from shardline_router.fleet.dispatch import Dispatcher, replica_lost
from shardline_router.fleet.link import Link
from shardline_router.fleet.request_state import RequestState
from shardline_router.fleet.shares import QueuePlaces, Shares
from shardline_router.metrics.meters import Meters
from shardline_router.metrics.trace import current_key
from shardline_router.tallies import Counting

logger = logging.getLogger(__name__)

_CONNECT_SECONDS = 5.0
_RECONNECT_SECONDS = 0.2
_RECHECK_SECONDS = 0.1  # how soon a waiting request sees that sequences have ended and left it room
_HOLD_SECONDS = 3.0  # how long a new request waits for a change, before it is refused
_START_SECONDS = 600.0  # how long a request waits for its model to start on demand
# How long a failed start makes a model unhealthy. It must end, or a load balancer would never send the request that
# tries again.
_DISTRUST_SECONDS = 60.0
_FAILURES_TO_REPORT = 6  # fewer are usual between a rank's death and the supervisor's report of it


class Fleet:
    """Follows the replicas that the controller publishes for one model, and knows which of them can take a request."""

    def __init__(self, settings: ServeSettings, published: Publication) -> None:
        self._name = settings.model_name
        self.published = published
        state = self.state = published.state
        self.started = asyncio.Event()  # set once every replica has taken sequences at the same time
        if published.has_served:  # it takes over from another router, and need not wait for every replica
            self.started.set()
        self._balancer = Balancer(
            settings.routing,
            max_running=state.max_running,
            max_queue=settings.max_queue,
            cache_tokens=state.kv_cache_tokens,
        )
        self.places = self._balancer.places
        self.background_places = QueuePlaces(state.max_running)  # a queue of their own, so that they crowd nobody out
        self.dispatcher = Dispatcher(self, self._balancer, settings.failover_seconds)
        self.meters = Meters()
        self._failover_seconds = settings.failover_seconds
        self._connectors: dict[str, tuple[Address, asyncio.Task[None]]] = {}  # each task keeps a replica linked
        self._links: dict[str, Link] = {}
        self._models = {model.epoch: model for model in published.models}
        self.waiting = Shares()  # the new requests that no replica can take yet
        self.refusals = 0  # requests refused because the replicas were full
        self.start_error = ""  # why its last start on demand failed, until a replica is up
        self._distrusted_until = 0.0
        self._changed = asyncio.Event()
        self._closed: ApiError | None = None  # what its requests get from then on

    @property
    def model(self) -> ServedModel:
        """Gives the model of the desired state."""
        return self._models[self.state.epoch]

    @property
    def capacity(self) -> int:
        """Gives the most sequences that the replicas can hold, running and queued. With none, it counts one."""
        return self._balancer.capacity * max(1, len(self.state.decoders))

    @property
    def on_demand(self) -> bool:
        return self.state.min_replicas == 0

    @property
    def any_up(self) -> bool:
        return any(map(self.is_up, self.state.replicas))

    @property
    def needs_start(self) -> bool:
        """Says whether a new request must wait for the controller to start a replica for it."""
        return self.published.held or (self.on_demand and not self.any_up)

    @property
    def healthy(self) -> bool:
        """Says whether a replica is up, or would start for a request."""
        would_start = self.on_demand and not (self.start_error and time.monotonic() < self._distrusted_until)
        return not self.state.asleep and (self.any_up or would_start)

    @property
    def shared(self) -> dict[str, Counting]:
        """Names what several routers count together."""
        queues = {"places": self.places, "background": self.background_places}
        return {"load": self._balancer, "waiting": self.waiting, "trials": self.dispatcher.claims, **queues}

    def follow(self, published: Publication) -> None:
        """Applies what the controller has published. Open requests keep the model that they were tokenized for."""
        self.published = published
        self._models = {model.epoch: model for model in published.models} or self._models
        if published.start_error:
            self.start_error, self._distrusted_until = published.start_error, time.monotonic() + _DISTRUST_SECONDS
        self.update(published.state)
        self.dispatcher.set_paused(published.paused)
        if published.continue_on == self.state.epoch:
            self.dispatcher.continue_on(self.model)
        for request in () if published.changing else self.stranded():
            request.fail(replica_lost("Its replica was lost, and no other serves those weights now"))
        message = "An operator forced the removal of its adapter before the reply was complete."
        for request in self.on_unlisted_adapters() if published.evicting else ():
            request.fail(ApiError(503, "forced_change", message))

    def stranded(self) -> list[RequestState]:
        """Returns the requests that wait for an epoch which no replica will return to by itself."""
        asleep = self.state.asleep and not self.published.paused  # paused requests outlast a sleep
        kept = () if asleep else {self.state.epoch, *(each.epoch for each in self.state.retired)}
        return [request for request in self.dispatcher.parked if request.epoch not in kept]

    def open_epochs(self) -> dict[int, int]:
        """Counts the open requests of each epoch that has any, or that may still be given one."""
        return dict.fromkeys(self._models, 0) | Counter(request.epoch for request in self.dispatcher.requests)

    def on_unlisted_adapters(self) -> list[RequestState]:
        listed = {"", *(each.adapter for each in self.model.adapters.values())}
        return [request for request in self.dispatcher.requests if request.adapter not in listed]

    def update(self, state: ClusterState) -> None:
        """Links to the replicas that are new in this state, and drops those that have gone."""
        if self._closed:
            return
        self.state = state
        self._balancer.cache_tokens, self._balancer.window = state.kv_cache_tokens, state.window
        self.dispatcher.placer.lacking = {each.id: each.unusable_adapters for each in state.replicas}
        wanted = {each.id: each.address for each in state.replicas if each.address}
        for replica, (address, _) in list(self._connectors.items()):
            if wanted.get(replica) != address:
                self._drop(replica)
        # Only now, since a replica that has just been removed is no longer listed as leaving.
        self.dispatcher.set_leaving(frozenset(each.id for each in state.replicas if each.leaving))
        for each in state.replicas:
            if each.address and each.id not in self._connectors:
                task = asyncio.create_task(self._keep_linked(each.id, each.role, each.address))
                self._connectors[each.id] = each.address, task
        self.notify()

    async def close(self, reason: ApiError) -> None:
        self._closed = reason
        tasks = [task for _, task in self._connectors.values()]
        for request in self.dispatcher.requests:
            request.fail(copy.copy(reason))
        for replica in list(self._connectors):
            self._drop(replica)
        self.notify()
        await asyncio.gather(*tasks, return_exceptions=True)

    def load(self, replica: str) -> Load | None:
        """Returns the load that a replica last reported, or None if it is not linked."""
        link = self._links.get(replica)
        return link.load if link and link.is_open else None

    def tiers(self, replica: str) -> dict[Tier, TierStats]:
        """Returns what a replica last reported of the tiers behind its KV cache, or nothing if it is not linked."""
        link = self._links.get(replica)
        return link.cache.tiers if link and link.is_open else {}

    def is_up(self, replica: ReplicaState) -> bool:
        return replica.state in ("ready", "draining") and self.load(replica.id) is not None

    def pressure(self) -> Pressure:
        return Pressure({name: link.backlog for name, link in self._links.items() if link.sequences}, self.refusals)

    def measure_load(self, others: Iterable[Pressure] = ()) -> FleetLoad:
        """Sums up the load on the replicas that decode. What the prefill replicas cannot take falls to them too.

        `others` are the other routers'. Only the interactive part of a replica's load is pressure.
        """
        links = [link for link in self._links.values() if link.epoch != PAUSED and link.role == "decode"]
        pressures = [self.pressure(), *others]
        backlogs = [Backlog.of_all(each.replicas.get(link.replica, Backlog()) for each in pressures) for link in links]
        loads = [(link.load, backlog) for link, backlog in zip(links, backlogs, strict=True)]
        running = sum(min(load.running, own.interactive) if own.background else load.running for load, own in loads)
        return FleetLoad(
            replicas=len(self.state.decoders),
            serving=len(links),
            running=running,
            waiting=max(0, sum(each.interactive for each in backlogs) - running),
            queue_seconds=sum(each.queue_seconds for each in backlogs) / max(1, len(links)),
            kv_use=sum(load.kv_use * own.interactive_share for load, own in loads),
            refusals=sum(each.refusals for each in pressures),
        )

    def check_room(self) -> None:
        """Refuses a request before any work is spent on it, if not even one sequence could start or wait."""
        self._check_awake()
        if self.takes(self.model, 1) and not self._balancer.admits(current_key(), 1, self._taking(self.state.epoch)):
            self.refusals += 1
            raise overloaded(f"each replica holds {self._balancer.capacity} sequences, running and queued")

    async def next_model(self, sequences: int) -> ServedModel:
        """Returns the model to tokenize a request for. It waits while no replica is up, and briefly for a change."""
        deadline, held = time.monotonic() + self._failover_seconds, None
        start_deadline = time.monotonic() + _START_SECONDS
        while True:
            self._check_awake()
            if self.needs_start:
                await self._wait_for_start(start_deadline - time.monotonic())
                deadline, held = time.monotonic() + self._failover_seconds, None
                continue
            if self.published.paused:
                await self._wait(None)
                deadline, held = time.monotonic() + self._failover_seconds, None
                continue
            taking = {epoch: replicas for epoch in self._models if (replicas := self._taking(epoch))}
            # The emptiest replicas decide, so that the load stays even while the fleet is partly changed.
            for epoch in sorted(taking, key=self._emptiness, reverse=True) if len(taking) > 1 else taking:
                if self.takes(self._models[epoch], sequences):
                    return self._models[epoch]
            if self.any_up:
                deadline = time.monotonic() + self._failover_seconds
                held = (held or time.monotonic()) if self.published.changing else None
                if held and time.monotonic() - held > _HOLD_SECONDS:
                    raise self._changing()
                await self._wait(_RECHECK_SECONDS if taking or held else None)
            elif (left := deadline - time.monotonic()) > 0:
                held = None
                await self._wait(left)
            else:
                message = f"No replica is ready for the model {quote(self._name)}. Try again later."
                raise ApiError(503, "no_replica", message)

    def takes(self, model: ServedModel, sequences: int) -> bool:
        """Tells whether a request for this model can go to `admit` now, or must wait for a change to go on."""
        if self.needs_start or self.published.paused or model.epoch not in self._models:  # it may be freed any moment
            return False
        replicas, listed = self._taking(model.epoch), self._models[model.epoch].adapters.values()
        if model.adapter and not any(each is model for each in listed):
            return False
        whole = not self.published.changing or len(replicas) == len(self.state.decoders)
        return bool(replicas) and (whole or sequences <= self._balancer.room(replicas))

    def notify(self) -> None:
        """Wakes whatever waits for the replicas, after a link or the state has changed."""
        self._shorten_contexts()
        if self.start_error and self.any_up:
            self.start_error = ""
        if not self.started.is_set():
            links = [self._links.get(each.id) if each.state == "ready" else None for each in self.state.replicas]
            if self.on_demand or (links and all(link and link.epoch != PAUSED for link in links)):
                self.started.set()
        self._changed.set()
        self._changed = asyncio.Event()

    def admit(self, model: ServedModel, count: int) -> None:
        """Raises ApiError unless the replicas that serve this model have room for that many sequences."""
        if self._balancer.admits(current_key(), count, replicas := self._taking(model.epoch)):
            return
        if count > self.capacity:
            raise invalid(
                "n",
                f"The request needs {count} sequences (prompts times n); the server holds at most {self.capacity}, "
                "running and queued. Split the request.",
            )
        self.refusals += 1
        raise overloaded(
            f"each replica holds {self._balancer.capacity} sequences, running and queued. "
            f"There is room for {self._balancer.room(replicas)} and the request needs {count}"
        )

    def _check_awake(self) -> None:
        if self._closed:
            raise copy.copy(self._closed)
        if self.published.closed:
            raise ApiError(404, "model_not_found", f"The model {quote(self._name)} is being removed.", "model")
        if not self.started.is_set():
            message = f"The model {quote(self._name)} is still loading. Try again when /health answers 200."
            raise ApiError(503, "starting", message)
        if self.state.asleep:
            message = f"The model {quote(self._name)} is asleep. An operator can wake it with POST /admin/wake."
            raise ApiError(503, "asleep", message)

    def _changing(self) -> ApiError:
        what = f"The operation {self.published.operation}" if self.published.operation else "A change of the weights"
        stage = f" ({self.state.progress.stage})" if self.state.progress else ""
        return ApiError(503, "changing", f"{what} leaves no replica free for new requests{stage}. Try again shortly.")

    def _taking(self, epoch: int) -> list[str]:
        return self.dispatcher.taking.get(epoch, [])

    def _emptiness(self, epoch: int) -> tuple[float, int]:
        return self._balancer.room(self._taking(epoch)) / len(self._taking(epoch)), epoch

    async def _wait_for_start(self, seconds: float) -> None:
        """Waits for the next change. The controller starts a replica because it hears that this request waits."""
        if self.published.start_error:
            raise ApiError(503, "start_failed", self.published.start_error)
        if seconds <= 0:
            message = f"The model {quote(self._name)} did not start within {_START_SECONDS:g} s. Try again later."
            raise ApiError(503, "no_replica", message)
        await self._wait(seconds)

    async def _wait(self, seconds: float | None) -> None:
        if not self.waiting.allows(key := current_key(), 1, self.capacity):
            raise overloaded(f"{self.capacity} requests wait for a change or a pause to end, or for a replica to start")
        self.waiting.add(key, 1)
        try:
            with contextlib.suppress(TimeoutError):
                async with asyncio.timeout(seconds):
                    await self._changed.wait()
        finally:
            self.waiting.add(key, -1)

    async def _keep_linked(self, replica: str, role: Role, address: Address) -> None:
        failures, meter = 0, self.meters.replicas[replica]
        meter.see_restart()
        while True:
            link = self._links[replica] = Link(replica, role, address, self._balancer, self.dispatcher, meter)
            try:
                async with asyncio.timeout(_CONNECT_SECONDS):
                    await link.connect()
            except OSError as error:
                failures += 1
                if failures == _FAILURES_TO_REPORT:
                    logger.warning(
                        "Cannot reach replica %s at %r; is a firewall in the way? %r", replica, address, error
                    )
                link.close()
            await link.closed.wait()
            await asyncio.sleep(_RECONNECT_SECONDS)

    def _drop(self, replica: str) -> None:
        _, task = self._connectors.pop(replica)
        task.cancel()
        if link := self._links.pop(replica, None):
            link.close()

    def _shorten_contexts(self) -> None:
        """Cuts each model's context to the shortest among its replicas, so that a request fits any."""
        for link in self._links.values():
            if link.context and (model := self._models.get(link.epoch)) and link.context < model.max_model_len:
                logger.info(
                    "The context is %d tokens, which is what replica %s has room for", link.context, link.replica
                )
                self._models[link.epoch] = model.shortened(link.context)
