"""One connection to one replica's rank 0, and the sequences that run over it."""

import asyncio
import logging
from collections.abc import Callable
from typing import Protocol, cast

from msgspec import Struct

from shardline_router.errors import ApiError
from shardline_router.fleet.balancer import Balancer, Ticket
from shardline_workers import wire
from shardline_workers.protocol import PAUSED, Cancel, Load, Output, Paused, Report, Sampling, Submit

logger = logging.getLogger(__name__)


class Listener(Protocol):
    """Hears of a request's sequences, until each finishes or is cancelled."""

    def receive(self, index: int, output: Output) -> None: ...

    def fail(self, error: ApiError) -> None: ...


class Sequence(Struct, eq=False):
    link: "Link"
    id: int  # on the link
    index: int  # in its request
    listener: Listener
    ticket: Ticket

    def cancel(self) -> None:
        """Does nothing to a sequence that has ended."""
        self.link.cancel(self.id)


class Link(asyncio.Protocol):
    """While it is open, the balancer knows its replica. `on_change` is called whenever `epoch` is set."""

    def __init__(self, replica: str, address: wire.Address, balancer: Balancer, on_change: Callable[[], None]) -> None:
        self._on_change = on_change
        self._replica = replica
        self._address = address
        self._balancer = balancer
        self._transport: asyncio.Transport | None = None
        self._decoder = wire.Decoder[Report](Report)
        self._sequences: dict[int, Sequence] = {}
        self._next_id = 0
        self.closed = asyncio.Event()
        self.load = Load()
        self.epoch = PAUSED  # what a new sequence must be bound to

    @property
    def is_open(self) -> bool:
        return self._transport is not None

    def submit(
        self, prompt: list[int], sampling: Sampling, cache_salt: str, *, ticket: Ticket, listener: Listener, index: int
    ) -> Sequence:
        self._next_id += 1
        sequence = self._sequences[self._next_id] = Sequence(self, self._next_id, index, listener, ticket)
        self._send(wire.encode(Submit(sequence.id, prompt, sampling, cache_salt)))
        return sequence

    def cancel(self, sequence_id: int) -> None:
        if sequence := self._sequences.pop(sequence_id, None):
            self._balancer.release(sequence.ticket)
            self._send(wire.encode(Cancel(sequence_id)))

    def close(self, error: ApiError) -> None:
        """Ends the link, and fails its sequences with `error`."""
        self.closed.set()
        transport, self._transport = self._transport, None
        if transport is None:
            return
        transport.abort()
        self.epoch = PAUSED
        self._fail_all(error)
        self._balancer.remove(self._replica)
        self._on_change()

    def connection_made(self, transport: asyncio.BaseTransport) -> None:
        if self.closed.is_set():
            transport.close()
            return
        self._transport = cast(asyncio.Transport, transport)
        self._send(self._address.greeting(wire.ROUTER))
        self._balancer.add(self._replica)

    def connection_lost(self, exc: Exception | None) -> None:
        if self.is_open:
            logger.info("The link to replica %s closed with %d sequences open", self._replica, len(self._sequences))
        self.close(replica_lost(self._replica))

    def data_received(self, data: bytes) -> None:
        try:
            for report in self._decoder.feed(data):
                self._apply(report)
        except Exception:
            logger.exception("Cannot follow the reports of replica %s", self._replica)
            self.close(replica_lost(self._replica))

    def _apply(self, report: Report) -> None:
        self.load = report.load
        if report.stored or report.evicted:
            self._balancer.observe(self._replica, report.stored, report.evicted)
        for output in report.outputs:
            sequence = self._sequences.get(output.id)
            if sequence is None:
                continue
            if output.finish is not None:
                del self._sequences[output.id]
                self._balancer.release(sequence.ticket)
            elif sequence.ticket.prefill_tokens and output.tokens:
                self._balancer.prefilled(sequence.ticket)
            try:
                sequence.listener.receive(sequence.index, output)
            except Exception:
                logger.exception("Cannot use an output of replica %s", self._replica)
                sequence.listener.fail(ApiError(500, "internal_error", "The router could not read the model's output."))
        if report.forced:
            self._fail_all(_forced_out(self._replica))
        if report.epoch is not None:
            self.epoch = report.epoch
            if report.epoch == PAUSED:
                self._send(wire.encode(Paused()))
            self._on_change()

    def _fail_all(self, error: ApiError) -> None:
        while self._sequences:
            _, sequence = self._sequences.popitem()
            self._balancer.release(sequence.ticket)
            sequence.listener.fail(error)

    def _send(self, data: bytes) -> None:
        if self._transport is not None and not self._transport.is_closing():
            self._transport.write(data)


def replica_lost(replica: str) -> ApiError:
    return ApiError(503, "replica_lost", f"Replica {replica} was lost before the reply was complete. Send it again.")


def _forced_out(replica: str) -> ApiError:
    message = f"An operator forced a change of replica {replica} before the reply was complete. Send it again."
    return ApiError(503, "forced_change", message)
