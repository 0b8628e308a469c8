"""The hit rate and throughput of each routing on real replicas, beside that of one cache of their joint size.

Chat turns are random token ids, so an answer's own tokens are not sent back.
"""

import asyncio
import time
from collections import OrderedDict

import click
import uvloop

from benchmarks import prefixes
from benchmarks.script import machine, model_flag, run_script, serve_args_flag
from benchmarks.servers import start_shardline
from shardline.bench.prompts import Prompt
from shardline.bench.remote.endpoint import Endpoint
from shardline.bench.report.table import Table, number
from shardline.client import Client
from shardline_core.errors import SetupError
from shardline_core.hashing import BLOCK_TOKENS, block_hashes

DOCUMENT_TOKENS, ANSWER_TOKENS, FILL = 1024, 8, 0.7


async def play(url: str, users: prefixes.Users) -> tuple[list[list[int]], int, float]:
    """The prompts in the order sent, how many of their tokens were cached, and the seconds."""
    sent: list[list[int]] = []

    async def use(prompts: list[list[int]]) -> int:
        cached = 0
        for prompt in prompts:
            sent.append(prompt)
            reply = await endpoint.complete(Prompt(prompt, ANSWER_TOKENS))
            if reply.outcome != "completed":
                raise SetupError(f"A request failed: {reply.reason}")
            cached += reply.cached_tokens or 0
        return cached

    async with Endpoint(url) as endpoint:
        began = time.perf_counter()
        return sent, sum(await asyncio.gather(*map(use, users))), time.perf_counter() - began


def one_cache_hits(prompts: list[list[int]], cache_tokens: int) -> int:
    cache: OrderedDict[bytes, None] = OrderedDict()
    hits = 0
    for prompt in prompts:
        hashes = block_hashes(b"", prompt)
        hits += sum(block in cache for block in hashes[: (len(prompt) - 1) // BLOCK_TOKENS]) * BLOCK_TOKENS
        for block in reversed(hashes):  # so a tail goes before its head
            cache[block] = None
            cache.move_to_end(block)
        while len(cache) * BLOCK_TOKENS > cache_tokens:
            cache.popitem(last=False)
    return hits


@click.command(help=__doc__)
@model_flag
@serve_args_flag
@click.option("--replicas", type=click.IntRange(1), default=3, show_default=True)
@click.option("--cache-tokens", type=click.IntRange(2048), default=8192, show_default=True, help="For each replica.")
@click.option("--users", type=click.IntRange(1), default=6, show_default=True, help="Twice as many chat.")
@click.option("--requests", type=click.IntRange(1), default=180, show_default=True, help="About the documents.")
@click.option("--routings", default="prefix,round-robin", show_default=True)
def routing(
    model: str, serve_args: list[str], replicas: int, cache_tokens: int, users: int, requests: int, routings: str
) -> None:
    count = round(FILL * replicas * cache_tokens / DOCUMENT_TOKENS)
    traffic = {
        f"{count} documents": prefixes.documents(count, DOCUMENT_TOKENS, users, requests),
        "chat": prefixes.chats(2 * users, 1),
    }
    rows = []
    for name in routings.split(","):
        flags = ["--replicas", str(replicas), "--kv-cache-tokens", str(cache_tokens), "--routing", name, *serve_args]
        with start_shardline(model, flags) as server:
            for title, each in traffic.items():
                Client(server.url).flush_cache()
                sent, cached, seconds = uvloop.run(play(server.url, each))
                tokens, best = sum(map(len, sent)), one_cache_hits(sent, replicas * cache_tokens)
                rows.append(
                    [title, name, f"{cached / tokens:.1%}", f"{best / tokens:.1%}", number(len(sent) / seconds)]
                )
    columns = ["traffic", "routing", "hit rate", "one cache's", "requests/s"]
    Table(f"{model} on {machine()}: {replicas} replicas, from empty caches", columns, sorted(rows)).print()


if __name__ == "__main__":
    run_script(routing)
