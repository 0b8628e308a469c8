"""Runs the coordinator's side of the links: it relays the routers' counts, gives turns, and sums their totals."""

import asyncio
import contextlib
import hmac
import logging
import secrets
from collections.abc import Coroutine
from dataclasses import dataclass, field
from functools import reduce
from typing import Any

import msgspec
from msgspec.structs import replace

from shardline_core import wire
from shardline_router.api_keys.keyring import Keyring
from shardline_router.fleet.autoscaler import Pressure
from shardline_router.metrics.meters import RouterState
from shardline_router.peers.channel import Channel
from shardline_router.peers.messages import Answer, Ask, LogLine, News, Stop
from shardline_router.peers.totals import Totals, summed
from shardline_router.tallies import Sums

ANSWER_SECONDS = 1.0  # for a router to answer, after which the others go on with what it last said
BEAT_SECONDS = 1.0
GREETING_SECONDS = 10.0


@dataclass
class Member:
    """Holds what the coordinator knows of one router. Its replacement inherits it."""

    channel: Channel | None = None
    held: Sums = field(default_factory=Sums)
    latest: Answer | None = None  # of those with totals
    fresh: bool = True  # its link has yet to bring totals, so it may be of another process than `latest`
    restarts: int = -1
    silent_beats: int = 0  # counted, and not timed, so that a pause of the coordinator itself blames nobody

    @property
    def serving(self) -> bool:
        return bool(self.channel and not self.fresh and self.latest and self.latest.router and self.latest.router.up)


class Hub:
    """Links the routers, whose numbers run from 1. Number 0 is the coordinator's own, which takes no clients."""

    def __init__(self, routers: int, keyring: Keyring) -> None:
        self._keyring = keyring
        self.members = [Member() for _ in range(routers + 1)]
        self._departed: Totals | None = None  # of the routers that have been replaced
        self._waiting: dict[Channel, list[int]] = {}  # the asks for a turn, by router
        self._asked = asyncio.Event()
        self._stop: Stop | None = None
        self._tasks: set[asyncio.Task[Any]] = set()

    async def start(self, host: str) -> wire.Address:
        self._server = await asyncio.start_server(self._serve, host, 0)
        self.address = wire.Address(
            host, self._server.sockets[0].getsockname()[1], secrets.token_bytes(wire.SECRET_BYTES)
        )
        self._spawn(self._give_turns())
        self._spawn(self._beat())
        return self.address

    def routers(self) -> list[RouterState]:
        states = []
        for number, member in enumerate(self.members[1:], 1):
            state = (member.latest and member.latest.router) or RouterState(id=number)
            up, restarts = member.serving and member.silent_beats <= 1, max(0, member.restarts)
            states.append(replace(state, up=up, restarts=restarts, open_requests=state.open_requests * up))
        return states

    def pressure(self, deployment_id: str) -> list[Pressure]:
        """Returns what the routers last said of a model's queues."""
        said = (each.latest.pressure for each in self.members[1:] if each.channel and each.latest)
        return [each[deployment_id] for each in said if deployment_id in each]

    def stop(self, drain: bool) -> None:
        """Tells the routers to stop, and any that links later. Each closes its link once it has."""
        self._stop = Stop(drain)
        for channel in filter(None, (each.channel for each in self.members[1:])):
            channel.send(self._stop)

    def close(self) -> None:
        self._server.close()
        for task in self._tasks:
            task.cancel()
        for channel in filter(None, (each.channel for each in self.members)):
            channel.close()

    def _spawn(self, work: Coroutine[Any, Any, None]) -> None:
        self._tasks.add(task := asyncio.create_task(work))
        task.add_done_callback(self._tasks.discard)

    async def _serve(self, reader: asyncio.StreamReader, writer: asyncio.StreamWriter) -> None:
        with contextlib.closing(writer), contextlib.suppress(OSError, asyncio.IncompleteReadError):
            greeting = await asyncio.wait_for(reader.readexactly(wire.GREETING_BYTES), GREETING_SECONDS)
            number = int.from_bytes(greeting[wire.SECRET_BYTES :])
            if hmac.compare_digest(greeting, self.address.greeting(number)) and number < len(self.members):
                await self._follow(self.members[number], Channel(reader, writer))

    async def _follow(self, member: Member, channel: Channel) -> None:
        self._unlink(member)
        member.channel, member.fresh = channel, True
        others = (change for each in self.members for change in each.held.items())
        channel.send(News(list(others), self._keyring.levels()))
        channel.send(self._stop if self._stop and member is not self.members[0] else Ask(-1, totals=True))
        try:
            async for message in channel.messages():
                if member.channel is not channel:
                    return
                member.silent_beats = 0
                match message:
                    case News(held):
                        member.held.add(held)
                        self._relay(member, message)
                    case Ask(number, totals=False):
                        self._waiting.setdefault(channel, []).append(number)
                        self._asked.set()
                    case Ask(number):
                        self._spawn(self._answer_with_totals(channel, number))
                    case Answer() if message.totals:
                        self._note_totals(member, message)
                    case LogLine(attributes):
                        logging.getLogger(attributes["name"]).handle(logging.makeLogRecord(attributes))
        finally:
            if member.channel is channel:
                self._unlink(member)

    def _unlink(self, member: Member) -> None:
        """Takes back all that a router held. If it still lives, it will tell that again."""
        if member.channel:
            member.channel.close()
        held, member.held, member.channel, member.silent_beats = member.held, Sums(), None, 0
        self._relay(member, News(held.undone(), []))

    def _relay(self, source: Member, news: News) -> None:
        for each in self.members:
            if each.channel and each is not source:
                each.channel.tell(news.held, news.spent, news.urgent)

    def _note_totals(self, member: Member, answer: Answer) -> None:
        """Keeps a router's totals. Those of the one that it replaces stay in the sum, so that no counter falls."""
        if not member.latest or member.latest.boot_id != answer.boot_id:
            member.restarts += 1
            if member.latest and (own := self.members[0].latest):
                old = reduce(summed, filter(None, [self._departed, _decode(member.latest.totals)]))
                self._departed = old.departed(set(_decode(own.totals).models))
        member.latest, member.fresh = answer, False

    async def _ask_all(self, totals: bool, but: Channel | None = None) -> None:
        channels = (each.channel for each in self.members if each.channel and each.channel is not but)
        await asyncio.gather(*(each.ask(totals, ANSWER_SECONDS) for each in channels))

    async def _give_turns(self) -> None:
        """Lets one router at a time admit its waiting requests, knowing all that the others have admitted or ended.

        A turn needs no end. The next one begins with a question to that router, which answers it after it has acted.
        """
        while await self._asked.wait():
            self._asked.clear()
            while self._waiting:
                numbers = self._waiting.pop(channel := next(iter(self._waiting)))
                await self._ask_all(totals=False, but=channel)
                for number in numbers:
                    channel.send(Answer(number))

    async def _beat(self) -> None:
        while True:
            for member in self.members:
                member.silent_beats += 1
            await asyncio.gather(self._ask_all(totals=True), asyncio.sleep(BEAT_SECONDS))

    async def _answer_with_totals(self, channel: Channel, number: int) -> None:
        await self._ask_all(totals=True)
        latest = [(each.latest.totals, bool(each.channel)) for each in self.members if each.latest]
        known = bool(self.members[0].latest)  # as it is from just after the start
        totals = await asyncio.to_thread(_sum_up, latest, self._departed, self.routers()) if known else b""
        channel.send(Answer(number, totals))


def _sum_up(latest: list[tuple[bytes, bool]], departed: Totals | None, routers: list[RouterState]) -> bytes:
    """Sums the routers' totals. The coordinator's come first, so it alone gives the fields that are not summed."""
    decoded = ((_decode(data), linked) for data, linked in latest)
    parts = [own if linked else own.departed(set(own.models)) for own, linked in decoded]
    return wire.encode(replace(reduce(summed, filter(None, [*parts, departed])), routers=routers))


def _decode(data: bytes) -> Totals:
    return msgspec.msgpack.decode(data, type=Totals)
