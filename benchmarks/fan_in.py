"""What every router pays for a large fleet, however many routers there are: its reports, and the index of its blocks.

Real links read made-up reports from sockets. The figures are CPU time and memory, so the machine need not be idle.
"""

import gc
import random
import socket
import time
from collections import deque
from collections.abc import Callable
from types import SimpleNamespace
from typing import Any, cast

import click
import psutil

from benchmarks.script import machine, run_script
from shardline.bench.report.table import Table, number
from shardline_core import wire
from shardline_core.hashing import BLOCK_TOKENS, HASH_BYTES
from shardline_core.messages import Load, Report
from shardline_router.fleet.balancer import Balancer
from shardline_router.fleet.link import Link
from shardline_router.metrics.meters import Meter

STEPS, STEP_BLOCKS, PROMPT_BLOCKS = 100, 32, 256


class Fleet:
    """Stands in for replicas with full caches, each with a link to one router."""

    def __init__(self, replicas: int, blocks: int) -> None:
        self.balancer = Balancer("prefix", max_running=256, max_queue=1024, cache_tokens=blocks * BLOCK_TOKENS)
        dispatcher, address = cast(Any, SimpleNamespace(on_report=id)), wire.Address("", 0, b"")
        self.links = [Link(f"r{i}", "decode", address, self.balancer, dispatcher, Meter()) for i in range(replicas)]
        self._sockets, self._random = [socket.socketpair() for _ in self.links], random.Random(0)
        self._oldest: list[deque[bytes]] = []

    def hashes(self, count: int) -> list[bytes]:
        return [self._random.randbytes(HASH_BYTES) for _ in range(count)]

    def connect(self, blocks: int) -> float:
        """Returns the seconds that the router takes to hear of every cached block."""
        seconds = 0.0
        for link in self.links:
            self.balancer.add(link.replica)
            self._oldest.append(deque((stored := self.hashes(blocks))[: STEPS * STEP_BLOCKS]))
            seconds += cpu_seconds(link.data_received, wire.encode(Report(Load(), stored=stored)))
        return seconds

    def step(self, blocks: int) -> float:
        """Has each replica replace so many blocks, and returns the router's seconds for one report."""
        for (sending, _), oldest in zip(self._sockets, self._oldest, strict=True):
            evicted = [oldest.popleft() for _ in range(blocks)]
            sending.sendall(wire.encode(Report(Load(running=1), stored=self.hashes(blocks), evicted=evicted)))
        return cpu_seconds(self._read) / len(self.links)

    def expect(self) -> float:
        """Returns the router's seconds to hear that another has placed a prompt, and later that it has been read."""
        coming = b"".join(self.hashes(PROMPT_BLOCKS))
        return sum(cpu_seconds(self.balancer.hear, "r0", coming, amount) for amount in (1, -1))

    def _read(self) -> None:
        for (_, receiving), link in zip(self._sockets, self.links, strict=True):
            link.data_received(receiving.recv(1 << 16))


def cpu_seconds(work: Callable[..., object], *arguments: object) -> float:
    began = time.process_time()
    work(*arguments)
    return time.process_time() - began


@click.command(help=__doc__)
@click.option("--replicas", type=click.IntRange(1, 4096), default=125, show_default=True)
@click.option("--blocks", type=click.IntRange(STEPS * STEP_BLOCKS), default=80_000, show_default=True, help="In each.")
def fan_in(replicas: int, blocks: int) -> None:
    fleet, process = Fleet(replicas, blocks), psutil.Process()
    before, connecting = process.memory_info().rss, fleet.connect(blocks)
    grown = process.memory_info().rss - before
    bare, full = (sum(fleet.step(count) for _ in range(STEPS)) / STEPS for count in (0, STEP_BLOCKS))
    expecting = sum(fleet.expect() for _ in range(STEPS)) / STEPS
    figures = {
        "A report with no news, in microseconds": 1e6 * bare,
        "A block that replaces another, in microseconds": 1e6 * (full - bare) / STEP_BLOCKS,
        "A block of a prompt that another router placed, in microseconds": 1e6 * expecting / PROMPT_BLOCKS,
        "A block in the index, in bytes": grown / (replicas * blocks),
        "Hearing of all blocks, in seconds": connecting,
        "A full garbage collection, in seconds": cpu_seconds(gc.collect),
    }
    title = f"A router with {replicas:,} replicas of {blocks:,} blocks, on {machine()}"
    Table(title, ["", ""], [[name, number(value)] for name, value in figures.items()]).print()


if __name__ == "__main__":
    run_script(fan_in)
