"""Copies whole blocks to and from all of a replica's ranks, which may be in other processes and on other nodes."""

import contextlib
from collections.abc import Iterable, Sequence
from concurrent.futures import ThreadPoolExecutor
from typing import Literal, Protocol

import numpy as np
from msgspec import Struct

from shardline_workers.engine.tiers.channel import NOTHING, Channel
from shardline_workers.engine.tiers.copier import RankCopier, RankLayout
from shardline_workers.engine.tiers.pages import MAIN, SECOND
from shardline_workers.kv_cache.layout import BlockLayout, Bytes, Piece


class Copy(Struct, frozen=True):
    """Asks a follower to call its `RankCopier`. It has a link of its own, so that no batch waits behind blocks."""

    action: Literal["describe", "read", "write"]
    epoch: int
    pool: int = MAIN
    blocks: list[int] = []
    after: int = 0


class Copied(Struct, frozen=True):
    layout: RankLayout | None = None
    error: str = ""


class Copiers(Protocol):
    """Finds a rank's copier for an epoch."""

    def copier(self, epoch: int, /) -> RankCopier | None: ...


def serve_copies(channel: Channel, copiers: Copiers) -> None:
    """Answers rank 0 until the link closes."""
    with contextlib.suppress(OSError), contextlib.closing(channel):
        while True:
            request, payload = channel.receive(Copy)
            channel.send(*_answer(request, payload, copiers.copier(request.epoch)))


def _answer(request: Copy, payload: Bytes, copier: RankCopier | None) -> tuple[Copied, Bytes]:
    if copier is None:
        return Copied(error="its shard has stopped"), NOTHING
    try:
        match request.action:
            case "describe":
                return Copied(copier.describe()), NOTHING
            case "read":
                return Copied(), copier.read(request.pool, request.blocks, request.after)
            case "write":
                copier.write(request.pool, request.blocks, payload, request.after)
                return Copied(), NOTHING
    except ConnectionError as error:
        return Copied(error=str(error)), NOTHING


class RemoteCopier:
    """Stands in for the `RankCopier` of a rank in another process."""

    def __init__(self, channel: Channel, epoch: int = 0) -> None:
        self._channel, self._epoch = channel, epoch

    def describe(self) -> RankLayout:
        layout = self._call(Copy("describe", self._epoch))[0].layout
        assert layout
        return layout

    def read(self, pool: int, blocks: Sequence[int], after: int) -> Bytes:
        return self._call(Copy("read", self._epoch, pool, list(blocks), after))[1]

    def write(self, pool: int, blocks: Sequence[int], data: Iterable[Bytes], after: int) -> None:
        self._call(Copy("write", self._epoch, pool, list(blocks), after), np.asarray(data))

    def _call(self, request: Copy, payload: Bytes = NOTHING) -> tuple[Copied, Bytes]:
        reply, data = self._channel.call(request, Copied, payload)
        if reply.error:
            raise ConnectionError(reply.error)
        return reply, data


class GroupCopier:
    """Reads and writes whole blocks by their place in a pool. Any thread may call it, and a fault is an OSError."""

    def __init__(self, own: RankCopier, others: Sequence[RankCopier | RemoteCopier] = ()) -> None:
        self._own, self._others = own, others
        ranks = [own.describe(), *(each.describe() for each in others)]
        last = [each.arithmetic for each in ranks if each.stage == ranks[0].stage]
        alike = all(each.arithmetic == last[rank % len(last)] for rank, each in enumerate(ranks))
        self.arithmetic = last if alike else [each.arithmetic for each in ranks]  # so that any PP shares its blocks
        self.layouts = [BlockLayout(_among_all_stages(ranks, pool)) for pool in (MAIN, SECOND)]
        self._threads = ThreadPoolExecutor(max(len(others), 1), "kv-ranks")

    def read(self, pool: int, blocks: Sequence[int]) -> Bytes:
        """Returns [blocks, the layout's size], as they are after every step that has been launched."""
        after = self._own.launched
        others = [self._threads.submit(each.read, pool, blocks, after) for each in self._others]
        return self.layouts[pool].join([self._own.read(pool, blocks, after), *(each.result() for each in others)])

    def write(self, pool: int, blocks: Sequence[int], data: Sequence[Bytes]) -> None:
        """Fills the blocks on every rank. Even if it raises, no rank is still writing."""
        after, layout = self._own.launched, self.layouts[pool]
        if not self._others:
            self._own.write(pool, blocks, data, after)
            return
        whole = np.stack(data)
        others = [
            self._threads.submit(each.write, pool, blocks, layout.part(rank, whole), after)
            for rank, each in enumerate(self._others, 1)
        ]
        try:
            self._own.write(pool, blocks, layout.part(0, whole), after)
        finally:
            faults = [each.exception() for each in others]
        for fault in filter(None, faults):
            raise fault


def _among_all_stages(ranks: Sequence[RankLayout], pool: int) -> list[list[Piece]]:
    """Lists all of a block's pieces for each rank, which holds no columns of another stage's."""
    stages = sorted({each.stage: each.pieces[pool] for each in ranks}.items())
    return [
        [
            piece if stage == rank.stage else Piece(piece.rows, 0, 0)
            for stage, pieces in stages
            for piece in (rank.pieces[pool] if stage == rank.stage else pieces)
        ]
        for rank in ranks
    ]
