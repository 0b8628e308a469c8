"""How long new requests wait while one replica is quantized under a long stream, and whether the stream changes."""

import asyncio
import time
from itertools import pairwise
from statistics import median
from typing import Any

import aiohttp
import click
import msgspec
import uvloop

from benchmarks.script import machine, model_flag, run_script, serve_args_flag
from benchmarks.servers import start_shardline
from shardline.bench.report.table import Table, number
from shardline.client import Client

STREAM = {"prompt": "Once upon a time", "seed": 1, "max_tokens": 2000, "ignore_eos": True, "logprobs": 0}
PROBE = {"prompt": "The capital of France is", "max_tokens": 1}
PROBE_SECONDS = 0.1  # between two new requests
TOKENS_BEFORE = 100  # before the change, and again after it while new requests are timed


async def run(url: str, change: bool) -> tuple[list[Any], list[str]]:
    """Returns the stream's chunks, and the run's row of the table."""
    chunks: list[Any] = []
    arrivals: list[float] = []
    waits: list[float] = []

    async def read() -> None:
        async with session.post("/v1/completions", json=STREAM | {"stream": True}) as response:
            async for line in response.content:
                if line.startswith(b"data: {"):
                    chunk = msgspec.json.decode(line[6:])
                    chunks.append((chunk["system_fingerprint"], chunk["choices"]))
                    arrivals.append(time.perf_counter())

    async def probe() -> None:
        began = time.perf_counter()
        async with session.post("/v1/completions", json=PROBE) as response:
            await response.read()
        waits.append(time.perf_counter() - began)
        await asyncio.sleep(PROBE_SECONDS)

    async with aiohttp.ClientSession(url, raise_for_status=True, timeout=aiohttp.ClientTimeout()) as session:
        reading, seconds = asyncio.create_task(read()), ""
        while len(chunks) < TOKENS_BEFORE and not reading.done():
            await probe()
        if change:
            quantizing = asyncio.create_task(asyncio.to_thread(Client(url).quantize, "int8"))
            while not quantizing.done():
                await probe()
            seconds = f"{quantizing.result().seconds:.1f}, at token {len(chunks)}"
        until = len(chunks) + TOKENS_BEFORE
        while len(chunks) < until and not reading.done():
            await probe()
        await reading
    pause = max(end - start for start, end in pairwise(arrivals))
    return chunks, [seconds, number(median(waits)), number(max(waits)), number(pause)]


@click.command(help=__doc__)
@model_flag
@serve_args_flag
def swap(model: str, serve_args: list[str]) -> None:
    with start_shardline(model, serve_args) as server:
        expected, calm = uvloop.run(run(server.url, change=False))
        chunks, changed = uvloop.run(run(server.url, change=True))
    rows = [["no change", *calm, ""], ["quantize int8", *changed, "identical" if chunks == expected else "DIFFERENT"]]
    columns = ["", "done after s", "new request, median s", "longest s", "stream's longest pause s", "its logprobs"]
    Table(f"{model} on {machine()}: one replica with a stream of {STREAM['max_tokens']} tokens", columns, rows).print()


if __name__ == "__main__":
    run_script(swap)
