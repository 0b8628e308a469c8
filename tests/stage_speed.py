"""Compares PP 2 with TP 2 and with one core, across two network namespaces with a delay between them and a core each.

It needs root and iproute2. The router, the client and the cable's own process run on the same two cores.
"""

import asyncio
import contextlib
import os
import statistics
import time
from collections import defaultdict
from pathlib import Path
from random import Random

import click
import psutil
from huggingface_hub import hf_hub_download

import namespaces
from serving import Server
from shardline.bench.prompts import Prompt
from shardline.bench.remote.endpoint import Endpoint
from shardline.bench.report.table import Table, number
from tiny import SMOL

LAYOUTS = {"one core": (1, 1), "PP 2": (1, 2), "TP 2": (2, 1)}
USERS, PROMPT_TOKENS, ANSWER_TOKENS = 16, 32, 96


def play(server, users, tokens, seed):
    """Returns the first stream's tokens a second after its first, and all users' from start to end."""

    async def run():
        async with Endpoint(server.url, timeout=600) as endpoint:
            random, began = Random(seed), time.perf_counter()
            prompts = [Prompt(random.choices(range(100, 10_000), k=PROMPT_TOKENS), tokens) for _ in range(users)]
            replies = await asyncio.gather(*map(endpoint.complete, prompts))
        assert all(reply.output_tokens == tokens for reply in replies), replies[0].reason
        arrivals = replies[0].arrivals
        return (tokens - 1) / (arrivals[-1] - arrivals[0]), users * tokens / (
            max(each.ended for each in replies) - began
        )

    return asyncio.run(run())


def pin_ranks(server, network):
    cores = dict(zip(map(network.address, "ab"), sorted(os.sched_getaffinity(0)), strict=False))
    for rank in server.status()["replicas"][0]["ranks"]:
        with contextlib.suppress(psutil.NoSuchProcess, ProcessLookupError):  # the last layout's may just have ended
            for thread in psutil.Process(rank["pid"]).threads():
                os.sched_setaffinity(thread.id, {cores[rank["node"]]})


@click.command(help=__doc__)
@click.option("--model", default=SMOL, show_default=True)
@click.option("--quantize", default="none", show_default=True)
@click.option("--delay-ms", default=1.0, show_default=True, help="Each way.")
@click.option("--rounds", default=3, show_default=True)
def measure(model, quantize, delay_ms, rounds):
    flags = ["--ray-address", namespaces.HEAD, "--pp", 2, "--threads", 1, "--quantize", quantize, "--speculate", "off"]
    alone, together = defaultdict(list), defaultdict(list)
    folder = model if Path(model).is_dir() else Path(hf_hub_download(model, "model.safetensors")).parent
    with namespaces.Network() as network:
        network.join("a")
        network.join("b", delay=delay_ms / 1000)
        with Server(folder, *flags, "--kv-cache-tokens", 8192, env=network.env) as server:
            for seed in range(rounds):
                for name, (tp, pp) in LAYOUTS.items():
                    server.admin.reshard(tp, pp=pp)
                    play(server, 1, 4, -1)
                    pin_ranks(server, network)
                    alone[name].append(play(server, 1, 16 if tp > 1 else 64, seed)[0])
                    together[name].append(play(server, USERS, ANSWER_TOKENS, 100 + seed)[1] if tp == 1 else 0)
                    click.echo(f"{name}: {alone[name][-1]:.1f} and {together[name][-1]:.1f} tokens/s", err=True)
    rows = [[name, *(number(statistics.median(each[name]) or None) for each in (alone, together))] for name in LAYOUTS]
    Table(f"{model}, quantize {quantize}: tokens a second", ["layout", "one stream", f"{USERS} users"], rows).print()


if __name__ == "__main__":
    measure()
