"""Sends collective RPCs to a replica's rank 0, which relays them to the other ranks. It needs no Ray."""

import asyncio
import contextlib
import time
from collections.abc import Callable, Iterable
from itertools import count
from typing import cast

from shardline_cluster.revision import ProgressTracker
from shardline_core import wire
from shardline_core.admin.record import Progress
from shardline_workers.rank.rpc import Abort, Answer, Call, CallProgress, Heartbeat, Method, Reply, WriteShard

ABORT_SECONDS = 10.0  # how long the other ranks get to stop, once one has failed


class RpcFailed(Exception):
    """Reports that a rank failed an RPC. The message names it and the cause, and `replies` has every rank's reply."""

    def __init__(self, replies: list[Reply]) -> None:
        cause = min((reply for reply in replies if reply.error), key=lambda reply: reply.secondary)
        super().__init__(f"rank {cause.rank}: {cause.error}")
        self.replies = replies
        self.refused = cause.refused


class RpcClient(asyncio.Protocol):
    """Holds the connection to rank 0. RPC ids are never reused, so a late reply matches no call and is dropped."""

    def __init__(self, address: wire.Address, on_closed: Callable[[], None]) -> None:
        self._address = address
        self._on_closed = on_closed
        self._decoder = wire.Decoder[Answer](Answer)
        self._ids = count(time.time_ns())  # above those of any supervisor that the ranks had before
        self._calls: dict[int, asyncio.Queue[Reply | CallProgress]] = {}
        self._transport: asyncio.Transport | None = None
        self.lost: dict[int, str] = {}  # ranks that can no longer answer, and why
        self.heartbeats: dict[int, Heartbeat] = {}  # each rank's last, until a watcher takes them

    async def connect(self) -> None:
        await asyncio.get_running_loop().create_connection(lambda: self, self._address.host, self._address.port)

    def close(self) -> None:
        if self._transport:
            self._transport.abort()

    def lose(self, rank: int, cause: str) -> None:
        """Fails the open and future calls to a rank that has died."""
        self.lost[rank] = cause
        for call_id, answers in self._calls.items():
            answers.put_nowait(Reply(call_id, rank, error=cause))

    async def call(
        self, method: Method, ranks: Iterable[int], seconds: float, progress: ProgressTracker | None = None
    ) -> list[Reply]:
        """Sends `method` to `Leader` in shardline_workers.rank, and returns every rank's reply or raises RpcFailed.

        It times out `seconds` after the last sign of progress.
        """
        call = Call(next(self._ids), tuple(ranks), method)
        replies = {rank: Reply(call.id, rank, error=self.lost[rank]) for rank in call.ranks if rank in self.lost}
        if not replies:
            self._calls[call.id] = asyncio.Queue()
            self._send(call)
            try:
                with contextlib.suppress(TimeoutError):
                    await self._collect(call, replies, seconds, progress)
            except asyncio.CancelledError:
                if isinstance(method, WriteShard):  # its caller deletes the files, so no rank may still be writing
                    self._send(Abort(call.id))
                    with contextlib.suppress(TimeoutError):
                        await asyncio.wait_for(self._collect(call, replies, ABORT_SECONDS, None), ABORT_SECONDS)
                raise
            finally:
                del self._calls[call.id]
                if len(replies) < len(call.ranks):
                    self._send(Abort(call.id))
        failed = any(reply.error for reply in replies.values())
        silence = "it gave no answer" if failed else f"it gave no answer to {type(method).__name__} in {seconds:g} s"
        ordered = [replies.get(rank, Reply(call.id, rank, error=silence, secondary=failed)) for rank in call.ranks]
        if any(reply.error for reply in ordered):
            raise RpcFailed(ordered)
        return ordered

    async def _collect(
        self, call: Call, replies: dict[int, Reply], seconds: float, progress: ProgressTracker | None
    ) -> None:
        while len(replies) < len(call.ranks):
            async with asyncio.timeout(seconds):
                answer = await self._calls[call.id].get()
            if isinstance(answer, CallProgress):
                if progress:
                    progress.set_part((self, answer.rank), Progress(answer.stage, answer.done, answer.total))
            elif answer.rank in call.ranks:
                replies.setdefault(answer.rank, answer)
                if answer.error:
                    self._send(Abort(call.id))
                    seconds = min(seconds, ABORT_SECONDS)

    def connection_made(self, transport: asyncio.BaseTransport) -> None:
        self._transport = cast(asyncio.Transport, transport)
        self._transport.write(self._address.greeting(wire.SUPERVISOR))

    def connection_lost(self, exc: Exception | None) -> None:
        self._transport = None
        self._on_closed()

    def data_received(self, data: bytes) -> None:
        for answer in self._decoder.feed(data):
            if isinstance(answer, Heartbeat):
                self.heartbeats[answer.rank] = answer
            elif answer.id in self._calls:
                self._calls[answer.id].put_nowait(answer)

    def _send(self, order: Call | Abort) -> None:
        if self._transport and not self._transport.is_closing():
            self._transport.write(wire.encode(order))
