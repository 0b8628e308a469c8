"""A server at its capacity, and then at many times that: what it completes, what it refuses, and its memory.

The clients share the server's cores, so they do as little as they can: they keep their connections, and parse nothing.
"""

import asyncio
import contextlib
import time
from collections import Counter
from urllib.parse import urlsplit

import click
import msgspec
import psutil
import uvloop

from benchmarks.script import machine, model_flag, rounds_flag, run_script, serve_args_flag
from benchmarks.servers import VOCAB_SIZE, Server, start_shardline
from shardline.bench.prompts import random_tokens
from shardline.bench.report.table import Table, number
from shardline.bench.summary import percentile
from shardline.bench.workloads import Workload

WORKLOAD = Workload(1, 64, 32)
MAX_RUNNING = MAX_QUEUE = 16
WHOLE = b'"completion_tokens":%d' % WORKLOAD.output_len


class Clients:
    def __init__(self, url: str) -> None:
        self._address = urlsplit(url).hostname, urlsplit(url).port
        self._idle: list[tuple[asyncio.StreamReader, asyncio.StreamWriter]] = []
        self.outcomes: Counter[str] = Counter()
        self.refusal_milliseconds: list[float] = []

    async def ask(self) -> None:
        [prompt], began = random_tokens(WORKLOAD, 1, VOCAB_SIZE), time.perf_counter()
        body = msgspec.json.encode({"prompt": prompt, "max_tokens": WORKLOAD.output_len, "ignore_eos": True})
        reader, writer = self._idle.pop() if self._idle else await asyncio.open_connection(*self._address)
        writer.write(b"POST /v1/completions HTTP/1.1\r\nHost: a\r\nContent-Length: %d\r\n\r\n%b" % (len(body), body))
        head = await reader.readuntil(b"\r\n\r\n")
        reply = await reader.readexactly(int(head.partition(b"Content-Length: ")[2].split()[0]))
        self._idle.append((reader, writer))
        refused = head.startswith(b"HTTP/1.1 429") and b"Retry-After" in head
        self.outcomes["whole" if WHOLE in reply else "refused" if refused else "other"] += 1
        if refused:
            self.refusal_milliseconds.append(1e3 * (time.perf_counter() - began))


def resident_megabytes(server: Server) -> str:
    total = 0
    for process in (server.process, *server.process.children(recursive=True)):
        with contextlib.suppress(psutil.NoSuchProcess):
            total += process.memory_info().rss
    return f"{total / 1e6:,.0f}"


async def load(server: Server, seconds: float, rate: float | None) -> tuple[float, list[str]]:
    """With no `rate`, users keep the replica and its queue full. The time runs until the last answer."""
    clients, began = Clients(server.url), time.perf_counter()
    processes = [server.process, psutil.Process()]
    used = [sum(process.cpu_times()[:2]) for process in processes]

    async def use() -> None:
        while time.perf_counter() < began + seconds:
            await clients.ask()

    async with asyncio.TaskGroup() as tasks:
        for index in range(int(rate * seconds) if rate else MAX_RUNNING + MAX_QUEUE):
            await asyncio.sleep(began + index / rate - time.perf_counter() if rate else 0)
            tasks.create_task(clients.ask() if rate else use())
    elapsed, outcomes = time.perf_counter() - began, clients.outcomes
    shares = [(sum(each.cpu_times()[:2]) - before) / elapsed for each, before in zip(processes, used, strict=True)]
    row = [f"{rate:.0f}/s" if rate else "as it can", number(speed := outcomes["whole"] / elapsed)]
    row += [str(outcomes[name]) for name in ("whole", "refused", "other")]
    row += [number(percentile(clients.refusal_milliseconds, 99)), *(f"{share:.0%}" for share in shares)]
    return speed, [*row, resident_megabytes(server)]


@click.command(help=__doc__)
@model_flag
@rounds_flag
@serve_args_flag
@click.option("--times", type=click.FloatRange(1), default=10.0, show_default=True, help="Its capacity.")
@click.option("--seconds", type=click.IntRange(1), default=20, show_default=True, help="Of each run.")
def overload(model: str, rounds: int, serve_args: list[str], times: float, seconds: int) -> None:
    flags = ["--max-running", str(MAX_RUNNING), "--max-queue", str(MAX_QUEUE), "--kv-cache-tokens", "8192", *serve_args]
    rows = []
    with start_shardline(model, flags) as server:
        for _ in range(rounds):
            peak, row = uvloop.run(load(server, seconds, None))
            rows += [row, uvloop.run(load(server, seconds, times * peak))[1]]
    columns = ["offered", "whole/s", "whole", "429", "other", "429 p99 ms", "router's CPU", "clients'", "resident MB"]
    Table(f"{model} on {machine()}: {WORKLOAD.title}", columns, rows).print()


if __name__ == "__main__":
    run_script(overload)
