"""Sends sequences to one replica's rank 0 over TCP, and applies its reports."""

import asyncio
import logging
import time
from collections.abc import Iterator
from itertools import chain
from typing import TYPE_CHECKING, cast

from msgspec.structs import replace

from shardline_cluster.state import Role
from shardline_core import wire
from shardline_core.errors import ApiError
from shardline_core.messages import PAUSED, CacheStats, Cancel, Command, Load, Output, Paused, Report, Submit
from shardline_router.fleet.autoscaler import Backlog
from shardline_router.fleet.balancer import Balancer, Ticket
from shardline_router.fleet.prefill import Prefill
from shardline_router.metrics.meters import Meter

if TYPE_CHECKING:
    from shardline_router.fleet.dispatch import Dispatcher
    from shardline_router.fleet.request_state import Sequence

logger = logging.getLogger(__name__)

# A replica reads its commands between steps, so a large request is sent in bursts, each about a millisecond's reading.
_BURST_BYTES, _BURST_SECONDS = 64 << 10, 0.005


class Link(asyncio.Protocol):
    """Represents one connection to a replica. The balancer knows the replica for as long as the link is open."""

    def __init__(
        self,
        replica: str,
        role: Role,
        address: wire.Address,
        balancer: Balancer,
        dispatcher: "Dispatcher",
        meter: Meter,
    ) -> None:
        self.replica, self.role, self.address = replica, role, address
        self.meter = meter
        self._balancer = balancer
        self._dispatcher = dispatcher
        self._transport: asyncio.Transport | None = None
        self._decoder = wire.Decoder[Report](Report)
        self._next_id = 0
        self._lexicons: set[tuple[int, bytes]] = (
            set()
        )  # the grammar vocabularies that each epoch's engine has been sent
        self.reported = 0.0  # when the last report came
        self.sequences: dict[int, Sequence] = {}  # by id, the oldest first
        self.prefills: dict[
            int, Prefill
        ] = {}  # the prompts that it reads for other replicas, by ids of the same series
        self._unsent: dict[int, dict[int, Sequence]] = {}  # those that wait for a later burst, by request
        self._latest = self._burst = 0  # the last request to be submitted, and the bytes that were sent of it at once
        self._next_burst: asyncio.TimerHandle | None = None
        self.closed = asyncio.Event()
        self.load, self.cache = Load(), CacheStats()
        self.epoch = PAUSED  # what a new sequence must be tokenized for
        self.held: set[int] = set()  # the epochs that it runs, including retired ones
        self.context: int | None = None  # the longest sequence in that epoch, if the replica has its own
        self.warmed = False  # it has been offered the hottest prefixes

    @property
    def is_open(self) -> bool:
        return self._transport is not None

    @property
    def leaving(self) -> bool:
        """Says whether its replica is being removed, so that it takes nothing new and its end is no crash."""
        return self.replica in self._dispatcher.handovers.leaving

    @property
    def backlog(self) -> Backlog:
        now, interactive = time.monotonic(), [each for each in self.sequences.values() if not each.ticket.background]
        longest = now - next((each.queued for each in interactive if each.queued), now)
        return Backlog(len(interactive), len(self.sequences) - len(interactive), longest)

    @property
    def epochs(self) -> set[int]:
        """Gives the epochs whose sequences it can go on with."""
        return set() if self.epoch == PAUSED else {self.epoch, *self.held}

    async def connect(self) -> None:
        await asyncio.get_running_loop().create_connection(lambda: self, self.address.host, self.address.port)

    def submit(self, sequence: "Sequence", ticket: Ticket) -> None:
        """Gives a sequence its place here, and sends it unless it waits for a prefill replica."""
        sequence.id = self._next_id = self._next_id + 1
        sequence.link, sequence.ticket, sequence.queued = self, ticket, None
        self.sequences[sequence.id] = sequence
        sequence.request.trace.replica = self.replica
        if (sequence.index == 0 and not sequence.generated) or not sequence.request.replica:
            sequence.request.replica = self.replica
        if not sequence.prefill:
            self.start(sequence)

    def start(self, sequence: "Sequence") -> None:
        """Sends a sequence that has its place here, now or in a later burst."""
        request, sequence.queued = sequence.request, time.monotonic()
        if request.number != self._latest:
            self._latest, self._burst = request.number, 0
        if self._burst < _BURST_BYTES:
            self._burst += self._send_sequence(sequence)
        else:
            self._unsent.setdefault(request.number, {})[sequence.id] = sequence
            self._next_burst = self._next_burst or self._schedule_burst()

    def recall(self, sequence: "Sequence") -> None:
        """Cancels a sequence on the replica. Any output of it that is still on its way is ignored."""
        if not sequence.prefill and sequence.id not in self._unsent.get(sequence.request.number, ()):
            self.send(Cancel(sequence.id))
        self._release(sequence)

    def begin_prefill(self, prefill: Prefill, peer: "Link | None") -> None:
        prefill.id = self._next_id = self._next_id + 1
        self.prefills[prefill.id] = prefill
        self.send(prefill.command(peer))

    def end_prefill(self, prefill: Prefill, cancel: bool) -> None:
        del self.prefills[prefill.id]
        self._balancer.release(prefill.ticket)
        if cancel:
            self.send(Cancel(prefill.id))

    def send(self, command: Command) -> int:
        """Returns the command's size in bytes."""
        data = wire.encode(command)
        if self._transport is not None and not self._transport.is_closing():
            self._transport.write(data)
        return len(data)

    def close(self) -> None:
        self.closed.set()
        transport, self._transport = self._transport, None
        if transport is None:
            return
        transport.abort()
        self.epoch = PAUSED
        sequences, prefills = list(self.sequences.values()), list(self.prefills.values())
        sent = [sequence for sequence in sequences if not sequence.prefill]
        for sequence in sequences:
            self._release(sequence)
        for prefill in prefills:
            prefill.end()
        self._balancer.remove(self.replica)
        self._dispatcher.on_lost(self, sequences, sent, prefills)

    def connection_made(self, transport: asyncio.BaseTransport) -> None:
        if self.closed.is_set():
            transport.close()
            return
        wire.keep_alive(transport.get_extra_info("socket"))
        self._transport = cast(asyncio.Transport, transport)
        self._transport.write(self.address.greeting(wire.ROUTER))
        self._balancer.add(self.replica)

    def connection_lost(self, exc: Exception | None) -> None:
        self.close()

    def data_received(self, data: bytes) -> None:
        try:
            for report in self._decoder.feed(data):
                self._apply(report)
        except Exception:
            logger.exception("Cannot follow the reports of replica %s", self.replica)
            self.close()

    def _apply(self, report: Report) -> None:
        # A step begins as the last one is reported, unless the replica was idle, and then nothing has had to wait.
        step_began, self.reported = self.reported, time.monotonic()
        self.load = report.load
        self.meter.see_preemptions(report.load.preemptions)
        self._note_tiers(report)
        for output in chain.from_iterable(map(_token_by_token, report.outputs)):
            if sequence := self.sequences.get(output.id):
                sequence.record(output, self.meter, step_began, self.reported)
                self._deliver(sequence, output)
            elif prefill := self.prefills.get(output.id):
                prefill.receive(output, step_began)
        for prefill in self.prefills.values() if report.stored else ():
            prefill.forward_blocks()
        if report.epoch == PAUSED != self.epoch:
            self._dispatcher.before_pause(self)
        if report.epoch is not None:
            self.epoch, self.context = report.epoch, report.context
        if report.held is not None:
            self.held = set(report.held)
        if report.forced or report.held is not None:
            self._fail_dropped(set() if report.forced else self.held)
        if report.epoch == PAUSED:
            for prefill in {each.prefill: None for each in self.sequences.values() if each.prefill}:
                prefill.end()  # nothing may be sent after the answer, so this replica reads the rest itself
            while self._unsent:
                self._send_next()
            self.send(Paused())
        if report.epoch is not None or report.held is not None:
            self._lexicons.clear()
            self._dispatcher.on_epoch(self)
        self._dispatcher.on_report(self)

    def _note_tiers(self, report: Report) -> None:
        if report.stored or report.evicted:
            self._balancer.observe(self.replica, report.stored, report.evicted)
        if report.host_stored or report.host_evicted:
            self._balancer.observe_host(self.replica, report.host_stored, report.host_evicted)
        if report.store_stored or report.store_evicted:
            self._balancer.observe_store(report.store_stored, report.store_evicted)
        if report.cache:
            self.cache = report.cache
            self.meter.see_tiers(report.cache.tiers)
            self._balancer.prices.observe(report.cache)

    def _fail_dropped(self, kept: set[int]) -> None:
        for prefill in [each for each in self.prefills.values() if each.request.epoch not in kept]:
            prefill.end()
        message = f"An operator forced a change of replica {self.replica} before the reply was complete."
        for request in {each.request for each in self.sequences.values() if each.request.epoch not in kept}:
            request.fail(ApiError(503, "forced_change", f"{message} Send it again."))

    def _deliver(self, sequence: "Sequence", output: Output) -> None:
        if output.finish is not None:
            self._release(sequence)
            del sequence.request.unfinished[sequence.index]
        elif sequence.ticket.prefill_tokens and output.tokens:
            self._balancer.prefilled(sequence.ticket)
        try:
            sequence.request.receive(sequence.index, output)
        except Exception:
            logger.exception("Cannot use an output of replica %s", self.replica, extra=sequence.request.trace.tag)
            error = ApiError(500, "internal_error", "The router could not read the model's output.")
            sequence.request.fail(error)

    def _release(self, sequence: "Sequence") -> None:
        del self.sequences[sequence.id]
        self._unsent.get(sequence.request.number, {}).pop(sequence.id, None)
        self._balancer.release(sequence.ticket)
        sequence.link = sequence.peer = None
        if sequence.prefill:
            sequence.prefill.forget(sequence)

    def _schedule_burst(self) -> asyncio.TimerHandle:
        return asyncio.get_running_loop().call_later(_BURST_SECONDS, self._send_burst)

    def _send_burst(self) -> None:
        size = 0
        while self._unsent and size < _BURST_BYTES:
            size += self._send_next()
        self._next_burst = self._schedule_burst() if self._unsent else None

    def _send_next(self) -> int:
        """Sends one sequence of the request whose turn it is, and returns its size in bytes."""
        waiting = self._unsent.pop(number := next(iter(self._unsent)))
        size = self._send_sequence(waiting.pop(next(iter(waiting)))) if waiting else 0
        if waiting:
            self._unsent[number] = waiting
        return size

    def _send_sequence(self, sequence: "Sequence") -> int:
        request, lexicon = sequence.request, sequence.request.lexicon
        size = self.send(
            Submit(
                sequence.id,
                sequence.prompt,
                sequence.sampling,
                request.tokenized.cache_salt,
                sequence.generated,
                sequence.scored,
                request.adapter,
                lexicon.key if lexicon and (request.epoch, lexicon.key) in self._lexicons else lexicon,
                request.number,
                request.trace.key,
                request.tokenized.priority,
                request.epoch,
                sequence.images,
                request.tokenized.prediction,
                sequence.pool,
                peer=sequence.peer.address if sequence.peer else None,
                background=request.trace.background,
            )
        )
        if lexicon:
            self._lexicons.add((request.epoch, lexicon.key))
        return size


def _token_by_token(output: Output) -> Iterator[Output]:
    """Splits a step with accepted drafts into the outputs of plain steps.

    A stream's chunks then do not depend on speculation, and the tokens after a stop string are never counted.
    """
    for index in range(last := len(output.tokens) - 1 if output.accepted else 0):
        logprobs, cached = output.logprobs[index : index + 1], output.cached_tokens
        yield Output(output.id, [output.tokens[index]], logprobs, cached_tokens=cached, accepted=1)
    if last:
        tokens, logprobs = output.tokens[last:], output.logprobs[last:]
        output = replace(output, tokens=tokens, logprobs=logprobs, accepted=output.accepted - last)
    yield output
