"""The pause that open streams see when each rank in turn is killed or stopped, and whether their texts change."""

import asyncio
import signal
import time
from itertools import pairwise, product
from typing import Any

import aiohttp
import click
import msgspec
import psutil
import uvloop

from benchmarks.script import machine, model_flag, run_script, serve_args_flag
from benchmarks.servers import VOCAB_SIZE, start_shardline
from shardline.bench.prompts import random_prompts
from shardline.bench.report.table import Table, number
from shardline.bench.workloads import Workload
from shardline.client import Client

WORKLOAD = Workload(8, 128, 48)
TOKENS_BEFORE = 8  # in every stream, before the signal


class Stream:
    def __init__(self, prompt: object, seed: int) -> None:
        self._body = {"prompt": prompt, "seed": seed, "max_tokens": WORKLOAD.output_len, "ignore_eos": True}
        self.arrivals: list[float] = []
        self.choices: list[Any] = []

    async def read(self, session: aiohttp.ClientSession, salt: str) -> None:
        body = self._body | {"stream": True, "logprobs": 0, "cache_salt": salt}
        async with session.post("/v1/completions", json=body, raise_for_status=True) as response:
            async for line in response.content:
                if line.startswith(b"data: {"):
                    self.arrivals.append(time.perf_counter())
                    self.choices += msgspec.json.decode(line[6:]).get("choices", ["an error"])


async def run(url: str, prompts: list[Any], victim: psutil.Process | None, sent: int) -> tuple[list[Any], float]:
    """The answers, and the longest wait for a token from the signal on. No prompt is cached anywhere."""
    streams = [Stream(prompt, seed) for seed, prompt in enumerate(prompts)]
    async with aiohttp.ClientSession(url) as session:
        reading = asyncio.gather(*(stream.read(session, str(time.time())) for stream in streams))
        while not reading.done() and any(len(stream.arrivals) < TOKENS_BEFORE for stream in streams):
            await asyncio.wait([reading], timeout=0.01)
        since = time.perf_counter()
        if victim:
            victim.send_signal(sent)
        await reading
    waits = [end - start for stream in streams for start, end in pairwise(stream.arrivals) if end > since]
    return [stream.choices for stream in streams], max(waits)


@click.command(help=__doc__)
@model_flag
@serve_args_flag
def failover(model: str, serve_args: list[str]) -> None:
    prompts, rows = [each.content for each in random_prompts(WORKLOAD, 8, VOCAB_SIZE)], []
    with start_shardline(model, ["--replicas", "2", "--tp", "2", *serve_args]) as server:
        client = Client(server.url)
        expected, usual = uvloop.run(run(server.url, prompts, None, 0))
        for sent, (replica, rank) in product((signal.SIGKILL, signal.SIGSTOP), product((0, 1), (0, 1))):
            before, began = client.status()["replicas"][replica], time.perf_counter()
            answers, wait = uvloop.run(run(server.url, prompts, psutil.Process(before["ranks"][rank]["pid"]), sent))
            while (now := client.status()["replicas"][replica])["restarts"] == before["restarts"] or not (
                now["state"] == "ready" and now["linked"]
            ):
                time.sleep(0.1)
            same = "identical" if answers == expected else "DIFFERENT"
            rows.append([f"{sent.name} r{replica} rank {rank}", number(wait - usual), same])
            rows[-1].append(number(time.perf_counter() - began))
    title = f"{model} on {machine()}: 8 streams on 2 replicas at TP 2, whose longest wait is usually {usual:.2f} s"
    Table(title, ["", "added pause s", "tokens and logprobs", "from the requests until it is back s"], rows).print()


if __name__ == "__main__":
    run_script(failover)
