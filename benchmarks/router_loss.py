"""Kills one of two routers again and again under load, and counts what each of them loses.

Half of the users keep their connections, and half open one for each request. Every reply is compared with the first
reply to its prompt.
"""

import asyncio
import contextlib
import signal
import statistics
import time
from collections import Counter
from typing import Any

import aiohttp
import click
import psutil
import uvloop

from benchmarks.script import machine, model_flag, run_script, serve_args_flag
from benchmarks.servers import start_shardline
from shardline.bench.report.table import Table
from shardline.client import Client, ClientError

SPARED, VICTIM, NEITHER = "router 1, which is spared", "router 2", "none: the connection broke before a reply"
OUTCOMES = ("whole", "broken", "refused", "different")


async def use(url: str, user: int, counts: Counter[tuple[str, str]]) -> None:
    """Sends one request after another. It asks /live first, so that it knows whose connection it has."""
    body = {"prompt": [100 + user] * 64, "max_tokens": 32, "seed": user, "ignore_eos": True, "stream": True}
    expected = None
    while True:
        async with aiohttp.ClientSession(url, connector=aiohttp.TCPConnector(limit=1)) as http:
            router = NEITHER
            try:
                while router == NEITHER or user % 2:
                    async with http.get("/live") as reply:
                        await reply.read()
                        router = SPARED if reply.headers["X-Shardline-Router"] == "1" else VICTIM
                    async with http.post("/v1/completions", json=body) as reply:
                        events = (await reply.text()).splitlines()
                    text = [line.partition('"choices"')[2] for line in events if line.startswith("data: {")]
                    if reply.status != 200 or "data: [DONE]" not in events:
                        counts[router, "refused"] += 1
                    else:
                        counts[router, "whole" if text == (expected := expected or text) else "different"] += 1
            except aiohttp.ClientError:
                counts[router, "broken"] += 1


async def second_router(client: Client, other_than: int | None) -> dict[str, Any]:
    """Waits until router 2 is up in another process."""
    while True:
        with contextlib.suppress(ClientError):
            router: dict[str, Any] = (await asyncio.to_thread(client.status))["routers"][1]
            if router["up"] and router["pid"] != other_than:
                return router
        await asyncio.sleep(0.1)


async def measure(
    url: str, users: int, kills: int, harm: signal.Signals
) -> tuple[Counter[tuple[str, str]], list[float]]:
    counts, seconds, client = Counter[tuple[str, str]](), [], Client(url)
    victim = await second_router(client, None)
    tasks = [asyncio.create_task(use(url, user, counts)) for user in range(users)]
    for _ in range(kills):
        await asyncio.sleep(3)
        began = time.perf_counter()
        psutil.Process(victim["pid"]).send_signal(harm)
        victim = await second_router(client, victim["pid"])
        seconds.append(time.perf_counter() - began)
    for task in tasks:
        if task.done():
            task.result()
        task.cancel()
    await asyncio.wait(tasks)
    return counts, seconds


@click.command(help=__doc__)
@model_flag
@serve_args_flag
@click.option("--users", type=click.IntRange(2), default=16, show_default=True)
@click.option("--kills", type=click.IntRange(1), default=10, show_default=True)
@click.option("--signal", "name", type=click.Choice(["KILL", "STOP", "TERM"]), default="KILL", show_default=True)
def router_loss(model: str, serve_args: list[str], users: int, kills: int, name: str) -> None:
    with start_shardline(model, ["--routers", "2", *serve_args]) as server:
        counts, seconds = uvloop.run(measure(server.url, users, kills, signal.Signals[f"SIG{name}"]))
    rows = [[router, *(str(counts[router, each]) for each in OUTCOMES)] for router in (SPARED, VICTIM, NEITHER)]
    replaced = f"replaced in {statistics.median(seconds):.1f} s, at most {max(seconds):.1f}"
    Table(f"{model} on {machine()}: {kills} times SIG{name}, {replaced}", ["router", *OUTCOMES], rows).print()


if __name__ == "__main__":
    run_script(router_loss)
