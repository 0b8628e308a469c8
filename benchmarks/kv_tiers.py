"""What the KV cache's tiers gain after a restart and with many conversations, and what keeping blocks costs."""

import asyncio
import contextlib
import os
import secrets
import statistics
import tempfile
import time
from collections.abc import Iterator
from pathlib import Path
from random import Random
from typing import Any

import click
import requests
import uvloop

from benchmarks.script import machine, model_flag, rounds_flag, run_script, serve_args_flag
from benchmarks.servers import Server, start_shardline
from shardline.bench.prompts import Prompt
from shardline.bench.remote.endpoint import Endpoint
from shardline.bench.report.table import Table, number
from shardline_core.errors import SetupError

TURN_TOKENS, ANSWER_TOKENS = 48, 16
TIERS = ["none", "host", "store"]

store_flag = click.option("--store", help="A folder or s3:// URI. It is a temporary folder by default.")


@contextlib.contextmanager
def store_flags(place: str | None) -> Iterator[list[str]]:
    with tempfile.TemporaryDirectory() as folder:
        yield ["--kv-store", place or folder]


def tier_flags(tier: str, stored: list[str]) -> list[str]:
    return ["--kv-host-gb", "4" if tier == "host" else "0", *(stored if tier == "store" else [])]


def new_text(tokens: int) -> list[int]:
    return Random(secrets.token_hex()).choices(range(100, 10_000), k=tokens)


def play(server: Server, prompts: list[list[int]], users: int, answer_tokens: int) -> tuple[float, int]:
    """Sends the prompts in order, so many at a time. Returns the seconds, and how many tokens were cached."""

    async def run() -> tuple[float, int]:
        async def use() -> int:
            cached = 0
            for prompt in waiting:
                reply = await endpoint.complete(Prompt(prompt, answer_tokens))
                if reply.outcome != "completed":
                    raise SetupError(f"A request failed: {reply.reason}")
                cached += reply.cached_tokens or 0
            return cached

        async with Endpoint(server.url, timeout=3600) as endpoint:
            waiting, began = iter(prompts), time.perf_counter()
            cached = sum(await asyncio.gather(*(use() for _ in range(users))))
            return time.perf_counter() - began, cached

    return uvloop.run(run())


def answer(server: Server, prompt: list[int]) -> Any:
    """Returns the logprobs of a sampled answer."""
    body = {"prompt": prompt, "max_tokens": 8, "seed": 1, "logprobs": 5, "ignore_eos": True}
    return requests.post(f"{server.url}/v1/completions", json=body, timeout=3600).json()["choices"][0]["logprobs"]


def drop_from_page_cache(folder: Path) -> None:
    for path in folder.rglob("*.kv"):
        with path.open("rb") as file:
            os.fsync(file.fileno())
            os.posix_fadvise(file.fileno(), 0, 0, os.POSIX_FADV_DONTNEED)


@click.group(help=__doc__)
def kv_tiers() -> None:
    pass


@kv_tiers.command()
@model_flag
@serve_args_flag
@store_flag
@click.option("--tokens", type=click.IntRange(32), default=4096, show_default=True)
def restart(model: str, serve_args: list[str], store: str | None, tokens: int) -> None:
    """Times a long prompt's first token, cold and as the first request after a restart."""
    prompt, rows, results = new_text(tokens), [], list[tuple[float, Any]]()
    with store_flags(store) as flags:
        for title in ("cold", "after a restart", "and with no page cache"):
            if len(results) == 2:
                if "://" in flags[1]:
                    break
                drop_from_page_cache(Path(flags[1]))
            with start_shardline(model, [*flags, *serve_args]) as server:
                seconds, cached = play(server, [prompt], 1, 1)
                results.append((seconds, answer(server, prompt)))
            (cold, expected), same = results[0], results[-1][1]
            rows.append([title, number(seconds), number(cold / seconds), str(cached), str(same == expected)])
    columns = ["start", "first token, s", "times sooner", "cached tokens", "same bits"]
    Table(f"{model} on {machine()}: a prompt of {tokens:,} tokens", columns, rows).print()


@kv_tiers.command()
@model_flag
@serve_args_flag
@store_flag
@rounds_flag
@click.option("--tokens", type=click.IntRange(32), default=256, show_default=True, help="In each of 4 prompts.")
@click.option("--tier", type=click.Choice(["host", "store"]), default="store", show_default=True)
def cost(model: str, serve_args: list[str], store: str | None, rounds: int, tokens: int, tier: str) -> None:
    """Times new prompts on two servers in turn, of which one keeps every block in a tier.

    Host memory gets a block only as its eviction comes near, so give it a small --kv-cache-tokens.
    """
    with (
        store_flags(store) as stored,
        start_shardline(model, [*tier_flags("none", stored), *serve_args]) as plain,
        start_shardline(model, [*tier_flags(tier, stored), *serve_args]) as keeping,
    ):
        seconds: dict[str, list[float]] = {plain.url: [], keeping.url: []}
        for turn in range(rounds + 1):  # the first is a warmup
            prompts = [new_text(tokens) for _ in range(4)]
            for server in (plain, keeping) if turn % 2 else (keeping, plain):
                seconds[server.url].append(play(server, prompts, 4, ANSWER_TOKENS)[0])
                time.sleep(0.2)  # so that its last writes do not slow the other
    without, kept = seconds[plain.url][1:], seconds[keeping.url][1:]
    slower = [after / before - 1 for before, after in zip(without, kept, strict=True)]
    row = [number(statistics.median(without)), number(statistics.median(kept)), f"{statistics.median(slower):+.1%}"]
    columns = ["no tier, s", f"{tier}, s", "median slowdown", "range"]
    title = f"{model} on {machine()}: {rounds} rounds of 4 prompts of {tokens} tokens at once"
    Table(title, columns, [[*row, f"{min(slower):+.1%} to {max(slower):+.1%}"]]).print()


@kv_tiers.command()
@model_flag
@serve_args_flag
@store_flag
@click.option("--cache-tokens", type=click.IntRange(1024), default=4096, show_default=True)
@click.option("--conversations", "count", type=click.IntRange(8), default=16, show_default=True)
@click.option("--turns", type=click.IntRange(2), default=6, show_default=True)
@click.option("--tier", "tiers", type=click.Choice(TIERS), multiple=True, default=TIERS, show_default=True)
def conversations(
    model: str, serve_args: list[str], store: str | None, cache_tokens: int, count: int, turns: int, tiers: list[str]
) -> None:
    """Takes turns, two at a time, in conversations that grow to four times the cache."""
    length, rows = 4 * cache_tokens // count - ANSWER_TOKENS, []
    if length <= turns * TURN_TOKENS:
        raise SetupError(f"{turns} turns do not fit in {length} tokens. Raise --cache-tokens.")
    texts = [new_text(length) for _ in range(count)]
    prompts = [text[: length - left * TURN_TOKENS] for left in reversed(range(turns)) for text in texts]
    for tier in tiers:
        with store_flags(store) as stored:
            flags = ["--kv-cache-tokens", str(cache_tokens), *tier_flags(tier, stored), *serve_args]
            with start_shardline(model, flags) as server:
                first, _ = play(server, prompts[:count], 2, ANSWER_TOKENS)
                later, cached = play(server, prompts[count:], 2, ANSWER_TOKENS)
        rates = [number((len(prompts) - count) / later), number(len(prompts) / (first + later))]
        rows.append([tier, f"{cached / sum(map(len, prompts[count:])):.1%}", *rates])
    columns = ["tier", "hit rate of later turns", "later turns/s", "all turns/s"]
    Table(f"{model} on {machine()}: {count} conversations of {turns} turns and {length} tokens", columns, rows).print()


if __name__ == "__main__":
    run_script(kv_tiers)
