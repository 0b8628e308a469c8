"""Connects one router to the others, through their coordinator. A lone router has one too, which never links."""

import asyncio
import contextlib
import logging
import os
import secrets
import time
from collections import deque

import msgspec
import psutil
from msgspec.structs import replace

from shardline_core import wire
from shardline_router.api_keys.keyring import Keyring
from shardline_router.deployments import Deployments
from shardline_router.fleet.shares import Shares
from shardline_router.logs import log_attributes
from shardline_router.metrics.meters import RouterState, ServerMeters
from shardline_router.peers.channel import Channel
from shardline_router.peers.hub import ANSWER_SECONDS, GREETING_SECONDS
from shardline_router.peers.messages import Answer, Ask, LogLine, News, Stop
from shardline_router.peers.totals import ModelTotals, Totals
from shardline_router.tallies import Change, Tallies

TURN_SECONDS = 3 * ANSWER_SECONDS  # after which a router decides by what it knows
KEPT_LOG_LINES = 1000  # while there is no link


class Peers:
    """Shares this router's counts, and answers the coordinator. Without a link, it goes by its own counts."""

    def __init__(self, deployments: Deployments, keyring: Keyring, meters: ServerMeters, requests: Shares) -> None:
        self._deployments, self._keyring, self._meters, self._requests = deployments, keyring, meters, requests
        self.tallies = Tallies(self._tell_held)
        self.number, self.node = 0, ""
        self.serving = False
        self.draining, self.stopping = asyncio.Event(), asyncio.Event()  # the coordinator sets these
        self._channel: Channel | None = None
        self._has_linked = False
        self._started, self._boot_id = time.monotonic(), secrets.token_hex(8)
        self._lines: deque[LogLine] = deque(maxlen=KEPT_LOG_LINES)

    @property
    def linked(self) -> bool:
        return self._channel is not None

    async def take_turn(self) -> None:
        """Returns when this router knows all that the others hold, and no other that takes a turn will admit anything.

        The turn lasts until the caller next awaits.
        """
        if self._channel:
            await self._channel.ask(False, TURN_SECONDS)

    async def totals(self) -> Totals:
        """Returns the sum of all the routers' counts, or this one's alone while the coordinator is down."""
        if self._channel and (answer := await self._channel.ask(True, TURN_SECONDS)) and answer.totals:
            return await asyncio.to_thread(msgspec.msgpack.decode, answer.totals, type=Totals)
        return self._own_totals()

    def log(self, line: LogLine) -> None:
        self._lines.append(line)
        while self._channel and self._lines:
            self._channel.send(self._lines.popleft())

    def note_serving(self) -> None:
        self.serving = True
        if self._channel:
            self._channel.send(self._answer(Ask(-1, totals=True)))

    async def follow(self, address: wire.Address) -> None:
        """Keeps up with the other routers until the link to the coordinator ends."""
        try:
            reader, writer = await asyncio.wait_for(
                asyncio.open_connection(address.host, address.port), GREETING_SECONDS
            )
        except OSError:
            return
        writer.write(address.greeting(self.number))
        with contextlib.closing(Channel(reader, writer)) as channel:
            self._channel = channel
            self._keyring.tally.share("", self._tell_spent)
            try:
                channel.tell(self.tallies.own.items())
                await self._read(channel)
            finally:
                self._channel = None
                self.tallies.forget_others()

    async def _read(self, channel: Channel) -> None:
        repeated = self._has_linked  # the first news has all that the keys have spent, which it then knows already
        async for message in channel.messages():
            match message:
                case News(held, spent):
                    self.tallies.hear(held)
                    for (_, name, rate), amount in () if repeated else spent:
                        self._keyring.hear(name, rate, amount)
                    repeated, self._has_linked = False, True
                case Ask():
                    channel.send(self._answer(message))
                case Stop(drain):
                    (self.draining if drain else self.stopping).set()

    def _tell_held(self, change: Change, urgent: bool) -> None:
        if self._channel:
            self._channel.tell([change], urgent=urgent)

    def _tell_spent(self, change: Change, urgent: bool) -> None:
        if self._channel:
            self._channel.tell(spent=[change], urgent=urgent)

    def _answer(self, ask: Ask) -> Answer:
        if not ask.totals:
            return Answer(ask.id)
        fleets = {each.id: each.fleet for each in self._deployments.all}
        pressure = {key: each.pressure() for key, each in fleets.items() if each.state.max_replicas > 1}
        totals = self._own_totals()
        return Answer(ask.id, wire.encode(totals), replace(totals.routers[0], up=self.serving), self._boot_id, pressure)

    def _own_totals(self) -> Totals:
        models = {}
        for each in self._deployments.all:
            fleet, dispatcher = each.fleet, each.fleet.dispatcher
            counts = dispatcher.failovers, dispatcher.handovers.requests, fleet.refusals, len(dispatcher.parked)
            models[each.id] = ModelTotals(fleet.meters, *counts)
        router = RouterState(
            id=self.number,
            pid=os.getpid(),
            node=self.node,
            up=True,
            open_requests=self._requests.own,
            cpu_seconds=time.process_time(),
            memory_bytes=psutil.Process().memory_info().rss,
        )
        tokens = {name: dict(account.tokens) for name, account in self._keyring.accounts.items()}
        return Totals(models, self._meters.unnamed, tokens, time.monotonic() - self._started, self._boot_id, [router])


class ForwardedLog(logging.Handler):
    """Sends a router's log to the coordinator, which writes the server's one log. Any thread may log."""

    def __init__(self, peers: Peers) -> None:
        super().__init__()
        self._peers, self._loop = peers, asyncio.get_running_loop()

    def emit(self, record: logging.LogRecord) -> None:
        self.format(record)  # which turns its arguments and traceback into text
        line = LogLine(log_attributes(record) | {"router": self._peers.number})
        with contextlib.suppress(RuntimeError):  # the loop has closed
            self._loop.call_soon_threadsafe(self._peers.log, line)
