"""Keeps the sequences of each open request running on some replica.

A request's prompt, parameters and tokens so far describe it wholly, so a sequence can move at any moment: when its link
is lost, when it is suspected of crashing replicas, and when a replica joins or leaves. Its KV follows it if it can. It
moves in the same way to other weights. A pause takes it off its link, and after a resume it finds its blocks cached.
"""

import asyncio
import logging
from collections import defaultdict
from collections.abc import Collection, Iterable
from typing import TYPE_CHECKING

from msgspec import Struct

from shardline_core.errors import ApiError
from shardline_core.messages import PAUSED
from shardline_core.served import ServedModel
from shardline_router.fleet.balancer import Balancer
from shardline_router.fleet.handovers import Handovers
from shardline_router.fleet.link import Link
from shardline_router.fleet.placer import Placer
from shardline_router.fleet.prefill import Prefill
from shardline_router.fleet.request_state import RequestState, Sequence
from shardline_router.fleet.trial_claims import TrialClaims
from shardline_router.processing.input import TokenizedRequest

if TYPE_CHECKING:
    from shardline_router.fleet.fleet import Fleet

logger = logging.getLogger(__name__)

SUSPECT_CRASHES = 2
TRIAL_TOKENS = 4  # a suspect must get this far past where it was, which covers the step that crashed
SETTLE_SECONDS = 1.0  # from a crash to a trial. Replicas that die of one cause are noticed one by one


class _Trial(Struct):
    """Gives a request that may crash replicas one to itself, until each sequence reaches its goal or ends."""

    request: RequestState
    link: Link
    goals: dict[int, int]

    def cleared(self) -> list[Sequence]:
        return [each for index, each in self.request.unfinished.items() if len(each.generated) >= self.goals[index]]


class Dispatcher:
    """Says which links may take which sequences, and fails them over.

    A sequence that is on no link is *parked*. It fails once no link has served its epoch for `failover_seconds`.
    """

    def __init__(self, fleet: "Fleet", balancer: Balancer, failover_seconds: float) -> None:
        self._balancer = balancer
        self._failover_seconds = failover_seconds
        self._fleet = fleet
        self._links: dict[str, Link] = {}  # those that have reported an epoch or a pause
        self.parked: dict[RequestState, asyncio.TimerHandle] = {}  # the oldest first
        self._trial: _Trial | None = None
        self.claims = TrialClaims(self)
        self._settling: asyncio.TimerHandle | None = None
        self.taking: dict[int, list[str]] = {}  # by epoch, the replicas that take new sequences
        self._running: dict[int, list[str]] = {}  # by epoch, those that can go on with its sequences
        self.placer = Placer(balancer, self._links)
        self.handovers = Handovers(self.placer, balancer.prices, self._links)
        self.failovers = 0
        self._paused = False

    @property
    def requests(self) -> set[RequestState]:
        return {*self.parked, *(each.request for link in self._links.values() for each in link.sequences.values())}

    def start(self, tokenized: TokenizedRequest) -> RequestState:
        request = RequestState(tokenized, self)
        self.placer.place_new(request, self.taking[request.epoch])
        return request

    def set_leaving(self, replicas: frozenset[str]) -> None:
        """Moves the sequences off the replicas that are now to be removed."""
        if replicas != self.handovers.leaving:
            self.handovers.set_leaving(replicas)
            self.review()

    def end(self, request: RequestState, index: int | None = None) -> None:
        """Frees one of a request's sequences, or all. Every sequence needs it, even one that has finished."""
        if index is None and request.unfinished:
            request.trace.abandon()  # unless an error turns out to be the cause
        for each in request.sequences if index is None else [request.sequences[index]]:
            request.unfinished.pop(each.index, None)
            self._recall(each)
        if index is None:
            request.sequences.clear()  # breaks the reference cycle, so that memory is freed now
        if not request.unfinished:
            self._unpark(request)
            if self._trial and self._trial.request is request:
                asyncio.get_running_loop().call_soon(self.on_report, self._trial.link)

    def set_paused(self, paused: bool) -> None:
        """Parks every request until the operator resumes, or sends them all back to the replicas."""
        if paused != self._paused:
            self._paused, self._trial = paused, None
            for request in sorted(self.requests, key=lambda request: request.number):
                self._unpark(request)  # so that the time for which it may be parked begins again
                self._withdraw(request.unfinished.values())
            self.review()

    def continue_on(self, model: ServedModel) -> None:
        """Moves the requests of other epochs to this model, whose replicas compute their KV again."""
        for request in sorted(self.requests, key=lambda request: request.number):
            if (
                request.epoch != model.epoch
                and (view := request.tokenized.model.successor(model))
                and request.fits(view)
            ):
                self._withdraw(request.unfinished.values())
                request.switch(view)
                self._trial = None
        self.review()

    def before_pause(self, link: Link) -> None:
        """Prepares for a link to drain. If its sequences are to continue under new weights, it need not finish them.

        Otherwise an epoch's last link gets all that is parked for the epoch, since it may never be served again.
        """
        if self._fleet.published.continue_on:
            self._trial = None
            self._withdraw(link.sequences.values())
        elif not self._paused and not set(self.taking.get(link.epoch, ())) - {link.replica}:
            if self._trial and self._trial.link is link:
                self._trial = None
            for request in [request for request in self.parked if request.epoch == link.epoch]:
                self._resume(request, [link.replica])

    def on_epoch(self, link: Link) -> None:
        self._links[link.replica] = link
        self.review()
        if link.replica in self.taking.get(link.epoch, ()):
            self.placer.share_queues(link, self.taking[link.epoch])
        if link.epoch != PAUSED and not link.warmed:
            self.placer.warm_up(link)

    def on_report(self, link: Link) -> None:
        """Advances the trial on this link, if there is one, and ends it once every sequence has passed."""
        if (trial := self._trial) is None or trial.link is not link:
            return
        if len(cleared := trial.cleared()) == len(trial.request.unfinished):
            trial.request.crashes, self._trial = 0, None
            self.review()
            return
        for sequence in cleared:  # the request may have more sequences than a replica runs at once
            self._recall(sequence)
            self._park(trial.request)

    def on_lost(self, link: Link, sequences: list[Sequence], sent: list[Sequence], prefills: list[Prefill]) -> None:
        """Parks the requests of a lost link for failover, or fails those that cannot be tried again.

        The replica had only been `sent` some of the sequences. Its `prefills` have already gone on at their decoders.
        """
        if self._links.get(link.replica) is link:
            del self._links[link.replica]
        tried = None
        if self._trial and self._trial.link is link:
            tried, self._trial = self._trial.request, None
        requests = dict.fromkeys(sequence.request for sequence in sequences)
        present = set() if link.leaving else self._maybe_running(sent)
        if requests:
            logger.warning("Replica %s has gone with %d request(s) open", link.replica, len(requests))
        for request in requests:
            request.crashes += request in present
            if request is tried and request in present:
                request.fail(_crashes_replicas(link.replica))
            elif not self._failover_seconds:
                request.fail(replica_lost(f"Replica {link.replica} was lost"))
            else:
                self._count_failover(link, request)
                self._park(request)
        for request in dict.fromkeys(prefill.request for prefill in prefills):
            self._count_failover(link, request)
        if not link.leaving:
            if self._settling:
                self._settling.cancel()
            self._settling = asyncio.get_running_loop().call_later(SETTLE_SECONDS, self._settle)
        self.review()

    def _count_failover(self, link: Link, request: RequestState) -> None:
        self.failovers += 1
        link.meter.failovers += 1
        request.trace.failovers += 1
        what = "Failing over from replica %s after %d token(s)"
        logger.warning(what, link.replica, request.trace.completion_tokens, extra=request.trace.tag)

    def _settle(self) -> None:
        self._settling = None
        self.review()

    def _maybe_running(self, sequences: list[Sequence]) -> set[RequestState]:
        """Returns the requests that may have been in the replica's last step: those begun, and each key's next few."""
        begun = {sequence.request for sequence in sequences if sequence.started}
        queued = defaultdict(list)
        for request in dict.fromkeys(sequence.request for sequence in sequences if sequence.request not in begun):
            queued[request.trace.key].append(request)
        for requests in queued.values():
            requests.sort(key=lambda request: (request.trace.background, request.tokenized.priority))
            begun.update(requests[: self._balancer.max_running])
        return begun

    def review(self) -> None:
        """Works out which replicas take which epoch, and finds a place for whatever is parked."""
        self._list_takers()
        if self._paused:
            self.claims.release()
        else:
            self._place_parked()
        self._fleet.notify()

    def _place_parked(self) -> None:
        for replica in self.claims.taken & self._links.keys():
            if not (self._trial and self._trial.link.replica == replica):
                self._withdraw(self._links[replica].sequences.values())
        suspects = (each for each in self.parked if each.crashes >= SUSPECT_CRASHES and each.epoch in self._running)
        if self._trial is None and self._settling is None and (suspect := next(suspects, None)):
            self._try_alone(suspect)
        elif self._trial is None:
            self.claims.release()
        for request in list(self.parked):
            if request.crashes < SUSPECT_CRASHES and request.epoch in self._running:
                self._resume(request, self._running[request.epoch])
        for link in self._links.values():
            if (link.leaving or link.role == "prefill") and not (self._trial and self._trial.link is link):
                self.handovers.empty(link, self._running)

    def _resume(self, request: RequestState, among: Collection[str]) -> None:
        self._unpark(request)
        self.placer.place([sequence for sequence in request.unfinished.values() if not sequence.link], among)

    def _list_takers(self) -> None:
        """Lists the replicas for each kind of work. A prefill replica decodes only what no other replica can."""
        on_trial = self.claims.taken | ({self._trial.link.replica} if self._trial else set())
        links = [
            each
            for each in self._links.values()
            if not (each.epoch == PAUSED or each.leaving or each.replica in on_trial)
        ]
        taking, running = _by_epoch(link for link in links if link.role == "decode")
        self.placer.readers, as_last_resort = _by_epoch(link for link in links if link.role == "prefill")
        self.taking, self._running = taking or self.placer.readers, as_last_resort | running

    def _try_alone(self, request: RequestState) -> None:
        emptiest = sorted(self._running[request.epoch], key=lambda name: len(self._links[name].sequences))
        if (replica := self.claims.grant(emptiest)) is None:
            return
        link = self._links[replica]
        what = "A request that was present at two crashes is tried alone on replica %s"
        logger.warning(what, link.replica, extra=request.trace.tag)
        self._withdraw([*link.sequences.values(), *request.unfinished.values()])
        self._resume(request, [link.replica])
        goals = {index: len(each.generated) + TRIAL_TOKENS for index, each in request.unfinished.items()}
        self._trial = _Trial(request, link, goals)
        self._list_takers()

    def _recall(self, sequence: Sequence) -> None:
        if sequence.link:
            sequence.link.recall(sequence)

    def _withdraw(self, sequences: Iterable[Sequence]) -> None:
        for sequence in list(sequences):
            self._recall(sequence)
            self._park(sequence.request)

    def _park(self, request: RequestState) -> None:
        if request not in self.parked:
            self.parked[request] = asyncio.get_running_loop().call_later(self._failover_seconds, self._give_up, request)

    def _give_up(self, request: RequestState) -> None:
        kept = self._paused or self._fleet.published.continue_on
        if kept or any(request.epoch in link.epochs for link in self._links.values()):  # or it waits for trials to end
            seconds = max(self._failover_seconds, SETTLE_SECONDS) if kept else self._failover_seconds
            self.parked[request] = asyncio.get_running_loop().call_later(seconds, self._give_up, request)
        else:
            what = f"Its replica was lost, and no other took the request within {self._failover_seconds:g} s"
            request.fail(replica_lost(what))

    def _unpark(self, request: RequestState) -> None:
        if timer := self.parked.pop(request, None):
            timer.cancel()


def _by_epoch(links: Iterable[Link]) -> tuple[dict[int, list[str]], dict[int, list[str]]]:
    """Lists, by epoch, the replicas that take its new sequences, and those that can go on with its old ones."""
    taking, running = defaultdict(list), defaultdict(list)
    for link in links:
        taking[link.epoch].append(link.replica)
        for epoch in link.epochs:
            running[epoch].append(link.replica)
    return dict(taking), dict(running)


def replica_lost(what: str) -> ApiError:
    return ApiError(503, "replica_lost", f"{what}, so the reply is not complete. Send it again.")


def _crashes_replicas(replica: str) -> ApiError:
    message = f"The request was present at two crashes, and then replica {replica} crashed while running it alone."
    return ApiError(500, "request_crashes_replicas", f"{message} It was not tried again.")
