"""A server at its capacity, and then at many times that: what it completes, what it refuses, and its memory."""

import asyncio
import contextlib
import time
from collections import Counter
from itertools import count

import click
import psutil
import uvloop

from benchmarks.script import machine, model_flag, run_script, serve_args_flag
from benchmarks.servers import VOCAB_SIZE, Server, start_shardline
from shardline.bench.prompts import random_prompts
from shardline.bench.remote.endpoint import Endpoint, Reply
from shardline.bench.report.table import Table, number
from shardline.bench.summary import percentile
from shardline.bench.workloads import Workload

WORKLOAD = Workload(1, 64, 32)
MAX_RUNNING = MAX_QUEUE = 32


def resident_megabytes(server: Server) -> str:
    total = 0
    for process in (server.process, *server.process.children(recursive=True)):
        with contextlib.suppress(psutil.NoSuchProcess):
            total += process.memory_info().rss
    return f"{total / 1e6:,.0f}"


async def load(server: Server, seconds: float, rate: float | None) -> tuple[float, list[str]]:
    """With no `rate`, users keep the replica full, and its queue half so. The first third is for it to fill."""
    replies: list[Reply] = []
    began = time.perf_counter()

    async def ask() -> None:
        replies.append(reply := Reply())
        await endpoint.complete(random_prompts(WORKLOAD, 1, VOCAB_SIZE)[0], reply=reply)

    async def use() -> None:
        while time.perf_counter() < began + seconds:
            await ask()

    async def arrive(rate: float) -> None:
        for index in count():
            await asyncio.sleep(began + index / rate - time.perf_counter())
            if index / rate > seconds:
                return
            tasks.create_task(ask())

    async with Endpoint(server.url) as endpoint, asyncio.TaskGroup() as tasks:
        for work in [arrive(rate)] if rate else [use() for _ in range(MAX_RUNNING + MAX_QUEUE // 2)]:
            tasks.create_task(work)
        memory = []
        for _ in range(3):
            await asyncio.sleep(seconds / 3)
            memory.append(resident_megabytes(server))
    completed = [reply for reply in replies if reply.outcome == "completed"]
    tokens = sum(began + seconds / 3 < moment < began + seconds for reply in completed for moment in reply.arrivals)
    speed, outcomes = tokens / WORKLOAD.output_len / (seconds * 2 / 3), Counter(reply.outcome for reply in replies)
    refusals = [reply.ended - reply.sent for reply in replies if reply.outcome == "refused"]
    counts = [outcomes.pop("completed", 0), outcomes.pop("refused", 0), outcomes.total()]
    quickness = number(percentile([1e3 * each for each in refusals], 99))
    return speed, [number(speed), *map(str, counts), quickness, " ".join(memory)]


@click.command(help=__doc__)
@model_flag
@serve_args_flag
@click.option("--times", type=click.FloatRange(1), default=10.0, show_default=True, help="Its capacity.")
@click.option("--seconds", type=click.IntRange(3), default=45, show_default=True, help="Of each.")
def overload(model: str, serve_args: list[str], times: float, seconds: int) -> None:
    flags = ["--max-running", str(MAX_RUNNING), "--max-queue", str(MAX_QUEUE), "--kv-cache-tokens", "8192", *serve_args]
    with start_shardline(model, flags) as server:
        peak, row = uvloop.run(load(server, seconds, None))
        rows = [["full", *row], [f"{times * peak:.0f}/s", *uvloop.run(load(server, seconds, times * peak))[1]]]
        rows.append(["full again", *uvloop.run(load(server, seconds, None))[1]])
    columns = ["offered", "completed/s", "whole", "refused", "other", "refusal p99 ms", "resident MB, by thirds"]
    Table(f"{model} on {machine()}: {WORKLOAD.title}", columns, rows).print()


if __name__ == "__main__":
    run_script(overload)
