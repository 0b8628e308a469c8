"""How long running streams wait for a token while a long prompt arrives, and what an idle server costs."""

import asyncio
import contextlib
import time
from itertools import pairwise

import click
import psutil
import uvloop
from msgspec import Struct

from benchmarks.script import machine, model_flag, rounds_flag, run_script, serve_args_flag
from benchmarks.servers import VOCAB_SIZE, Server, start_shardline
from shardline.bench.prompts import random_prompts
from shardline.bench.remote.endpoint import Endpoint, Reply
from shardline.bench.report.table import Table, number
from shardline.bench.summary import percentile
from shardline.bench.workloads import Workload
from shardline_core.errors import SetupError

STREAM_PROMPT_TOKENS = 32
SETTLE_SECONDS = 2


class Disturbance(Struct, frozen=True):
    waits: list[float]  # for a token, in any stream, while the prompt was being read
    first_token_seconds: float  # of the long prompt


async def disturb(url: str, streams: Workload, prompt_tokens: int) -> Disturbance:
    prompts = random_prompts(streams, streams.users or 1, VOCAB_SIZE)
    long_prompt = random_prompts(Workload(1, prompt_tokens, 1), 1, VOCAB_SIZE)[0]
    replies = [Reply() for _ in prompts]
    async with Endpoint(url) as endpoint:
        tasks = [asyncio.create_task(endpoint.complete(p, reply=r)) for p, r in zip(prompts, replies, strict=True)]

        async def until_each_has_a_token() -> None:
            since = time.perf_counter()
            while not all(reply.arrivals and reply.arrivals[-1] > since for reply in replies):
                ended, _ = await asyncio.wait(tasks, timeout=0.05)
                for task in ended:
                    raise SetupError(f"A stream ended early: {task.result().reason or 'raise --stream-len'}.")

        try:
            await until_each_has_a_token()
            long = await endpoint.complete(long_prompt)
            if long.outcome != "completed":
                raise SetupError(f"The long prompt failed: {long.reason}")
            await until_each_has_a_token()  # which ends the last wait
        finally:
            for task in tasks:
                task.cancel()
            await asyncio.wait(tasks)
    gaps = (gap for reply in replies for gap in pairwise(reply.arrivals))
    waits = [end - start for start, end in gaps if end > long.sent and start < long.ended]
    return Disturbance(waits, long.arrivals[0] - long.sent)


def cpu_seconds(server: Server) -> dict[psutil.Process, float]:
    seconds = {}
    for process in (server.process, *server.process.children(recursive=True)):
        with contextlib.suppress(psutil.NoSuchProcess):
            times = process.cpu_times()
            seconds[process] = times.user + times.system + times.children_user + times.children_system
    return seconds


def idle_table(server: Server, seconds: float) -> Table:
    time.sleep(SETTLE_SECONDS)
    before = cpu_seconds(server)
    time.sleep(seconds)
    shares = {process: (now - before.get(process, 0)) / seconds for process, now in cpu_seconds(server).items()}
    busy = sorted(filter(shares.get, shares), key=lambda process: -shares[process])
    rows = [[process.name(), f"{shares[process]:.1%}"] for process in busy]
    rows.append([f"all {len(shares)} processes", f"{sum(shares.values()):.1%}"])
    return Table(f"Idle for {seconds:g} s", ["process", "of a core"], rows)


@click.command(help=__doc__)
@model_flag
@rounds_flag
@serve_args_flag
@click.option("--streams", type=click.IntRange(1), default=8, show_default=True)
@click.option("--stream-len", type=click.IntRange(2), default=2048, show_default=True, help="Must outlast the prompt.")
@click.option("--prompt-len", type=click.IntRange(1), default=4096, show_default=True)
@click.option("--idle-seconds", type=click.IntRange(1), default=20, show_default=True)
def interference(
    model: str, rounds: int, serve_args: list[str], streams: int, stream_len: int, prompt_len: int, idle_seconds: int
) -> None:
    workload, rows = Workload(streams, STREAM_PROMPT_TOKENS, stream_len), []
    with start_shardline(model, serve_args) as server:
        server.measure(workload.shortened())
        for index in range(1, rounds + 1):
            result = uvloop.run(disturb(server.url, workload, prompt_len))
            figures = max(result.waits), percentile(result.waits, 50), result.first_token_seconds
            rows.append([f"round {index}", *map(number, (*figures, prompt_len / result.first_token_seconds))])
        title = f"{model} on {machine()}: {streams} streams while a prompt of {prompt_len:,} tokens arrives"
        Table(title, ["", "longest wait s", "median wait s", "its first token s", "its prefill tok/s"], rows).print()
        idle_table(server, idle_seconds).print()


if __name__ == "__main__":
    run_script(interference)
