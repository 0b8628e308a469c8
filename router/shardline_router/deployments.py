"""Holds what the router keeps for each model, and finds a model by any of its names."""

import asyncio
import contextlib
from collections.abc import Iterator
from typing import Literal

from shardline_cluster.control.publisher import Demand, Listing, Publication, RouterReport
from shardline_core.errors import ApiError, overloaded, quote
from shardline_core.served import ServedModel
from shardline_router.fleet.fleet import Fleet
from shardline_router.fleet.shares import Shares
from shardline_router.metrics.trace import current, current_key, followed_model
from shardline_router.processing.defaults import RequestDefaults
from shardline_router.processing.grammar.checker import GrammarChecker
from shardline_router.tallies import Counting

_NAMES_IN_AN_ERROR = 16

# `idle` has no replica and starts on its next request, whereas `asleep` waits for an operator.
Status = Literal["serving", "starting", "idle", "asleep", "failed", "removing"]


class Deployment:
    """Holds one model's names, defaults, fleet and open requests, none of which it shares with another model."""

    def __init__(self, listing: Listing, published: Publication) -> None:
        self.id, self.settings = listing.id, listing.settings
        self.name, self._own_names = self.settings.model_name, self.settings.model_names
        self.defaults = RequestDefaults(self.settings)
        self.grammars = GrammarChecker(not self.settings.strict_requests)  # its processes each know one vocabulary
        self.fleet = Fleet(self.settings, published)
        self.requests = Shares()  # from when their model is known until their replies have been sent
        self.body_bytes = 0  # of the large bodies that wait for a replica, or to be tokenized
        self._arrivals = 0

    @property
    def shared(self) -> dict[str, Counting]:
        """Names what several routers count together."""
        return {f"{self.id} {name}": each for name, each in (self.fleet.shared | {"requests": self.requests}).items()}

    @property
    def names(self) -> list[str]:
        """Lists the model's names, and then its adapters' names."""
        return [*self._own_names, *self.fleet.model.adapters]

    def has(self, name: str) -> bool:
        return name in self._own_names or name in self.fleet.model.adapters

    def pick(self, name: str, model: ServedModel | None = None) -> ServedModel:
        """Returns the model or the adapter that has this name, in the epoch of `model` or else in the desired one."""
        return (model or self.fleet.model).pick("" if name in self._own_names else name, self.name)

    @contextlib.contextmanager
    def admit(self, limit: int) -> Iterator[None]:
        """Counts one open request for the length of the block, or raises ApiError if its key may not have another."""
        if not self.requests.allows(key := current_key(), 1, limit):
            raise overloaded(f"{limit} requests are open for the model {quote(self.name)}")
        self._arrivals += 1
        self.requests.add(key, 1)
        try:
            yield
        finally:
            self.requests.add(key, -1)
            if self.fleet.published.closed:  # it may have been compiling a grammar when the model was removed
                self.grammars.close()

    @property
    def demand(self) -> Demand:
        waiting = self.fleet.waiting.own
        return Demand(self.requests.own - waiting, waiting, self._arrivals)

    def follow(self, published: Publication) -> RouterReport:
        """Applies what the controller has published, and returns what the controller must know in turn."""
        token = followed_model.set(self.name)  # the tasks that keep its links inherit it, for their log lines
        self.fleet.follow(published)
        followed_model.reset(token)
        if published.closed or not (published.state.replicas or self.requests.total):
            self.grammars.close()  # which only ends its idle processes
        return RouterReport(
            seen=published.revision,
            stranded=frozenset(request.epoch for request in self.fleet.stranded()),
            unlisted_adapters=frozenset(request.adapter for request in self.fleet.on_unlisted_adapters()),
            epochs=self.fleet.open_epochs(),
            handing_over=self.fleet.dispatcher.handovers.unfinished(),
            demand=self.demand,
        )

    @property
    def status(self) -> Status:
        fleet = self.fleet
        if fleet.published.closed:
            return "removing"
        if fleet.state.asleep:
            return "asleep"
        if fleet.any_up:
            return "serving"
        if self.error:
            return "failed"
        return "starting" if fleet.state.replicas or fleet.waiting.total or not fleet.on_demand else "idle"

    @property
    def error(self) -> str | None:
        """Says why the model has no replica up, if that is because of a failure."""
        errors = [self.fleet.start_error, *(each.error for each in self.fleet.state.replicas)]
        return None if self.fleet.any_up else next(filter(None, errors), None)


class Deployments:
    """Lists the models in the order in which they came. Threads may read it while the event loop changes it."""

    def __init__(self) -> None:
        self.all: tuple[Deployment, ...] = ()
        self.several = False  # it stays set, so that the labels of the metrics change only once
        self.used = asyncio.Event()  # a request has arrived for one of them

    def add(self, deployment: Deployment) -> None:
        self.all += (deployment,)
        self.several |= len(self.all) > 1

    def remove(self, deployment: Deployment) -> None:
        self.all = tuple(each for each in self.all if each is not deployment)

    @property
    def listed(self) -> list[Deployment]:
        """Lists those that are not being removed."""
        return [each for each in self.all if not each.fleet.published.closed]

    @property
    def names(self) -> list[str]:
        return [name for each in self.listed for name in each.names]

    def find(self, name: str | None, task: str = "") -> Deployment:
        """Returns the deployment with this name, alias or adapter, or raises a 404 that lists the models.

        With no name, it returns the first that does `task`, or else the first of all.
        """
        listed = self.listed
        if name:
            found = next((each for each in listed if each.has(name)), None)
        else:
            found = min(listed, key=lambda each: bool(task) and each.fleet.model.task != task, default=None)
        if found is None:
            # Every model comes before any alias or adapter, since the list may be cut short.
            names = list(dict.fromkeys([*(each.name for each in listed), *self.names]))
            shown = ", ".join(map(repr, names[:_NAMES_IN_AN_ERROR])) + " and more" * (len(names) > _NAMES_IN_AN_ERROR)
            message = f"The model {quote(name)} does not exist. This server has {shown or 'none'}."
            raise ApiError(404, "model_not_found", message, "model")
        return found

    def for_request(self, name: str | None, task: str = "") -> Deployment:
        """Finds a deployment, and makes it the one that the current request's metrics and log lines name."""
        deployment = self.find(name, task)
        if trace := current.get():
            trace.model = deployment.name
        return deployment
