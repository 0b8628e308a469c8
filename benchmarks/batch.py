"""What a batch job gains from its order, what memory it needs, and how much it delays interactive requests."""

import asyncio
import json
import os
import random
import subprocess
import sys
import tempfile
import time
from collections.abc import Iterable
from itertools import pairwise
from pathlib import Path
from statistics import median
from typing import Any

import aiohttp
import click
import uvloop

from benchmarks.script import machine, model_flag, run_script, serve_args_flag
from benchmarks.servers import VOCAB_SIZE, start_shardline
from shardline.bench.report.table import Table, number
from shardline_core.errors import SetupError
from shardline_router.metrics.trace import BACKGROUND_HEADER

PATH = "/v1/completions"
QUESTION_TOKENS = 12
SETTLE_SECONDS = 3
Body = dict[str, Any]
draw = random.Random(0)


def tokens(count: int) -> list[int]:
    return [draw.randrange(100, VOCAB_SIZE) for _ in range(count)]


def body(prompt: list[int], reply_tokens: int) -> Body:
    return {"prompt": prompt, "max_tokens": reply_tokens, "ignore_eos": True, "temperature": 0}


def write_lines(path: Path, bodies: Iterable[Body]) -> Path:
    with path.open("w") as file:
        file.writelines(json.dumps({"custom_id": str(n), "url": PATH, "body": x}) + "\n" for n, x in enumerate(bodies))
    return path


def run_command(source: Path, flags: list[str]) -> tuple[float, int, list[Body]]:
    """Runs `shardline batch`, and gives its seconds from start to exit, its peak memory in bytes, and its replies."""
    command = [str(Path(sys.executable).with_name("shardline")), "batch", str(source), f"{source}.out", *flags]
    began = time.perf_counter()
    _, status, usage = os.wait4(subprocess.Popen(command).pid, 0)
    seconds = time.perf_counter() - began
    results = [] if status else list(map(json.loads, Path(f"{source}.out").read_text().splitlines()))
    if not results or any(each["error"] for each in results):
        raise SetupError("The batch failed.")
    return seconds, usage.ru_maxrss << 10, [each["response"]["body"] for each in results]


def session_for(url: str) -> aiohttp.ClientSession:
    connector, timeout = aiohttp.TCPConnector(limit=0), aiohttp.ClientTimeout()
    return aiohttp.ClientSession(url, connector=connector, timeout=timeout, raise_for_status=True)


async def send_in_order(url: str, bodies: list[Body], concurrency: int) -> tuple[float, list[Body]]:
    waiting, replies, began = iter(bodies), list[Body](), time.perf_counter()

    async def work() -> None:
        for each in waiting:
            async with session.post(PATH, json=each) as response:
                replies.append(await response.json())

    async with session_for(url) as session:
        await asyncio.gather(*(work() for _ in range(concurrency)))
    return time.perf_counter() - began, replies


@click.group(help=__doc__)
def batch() -> None:
    pass


@batch.command()
@model_flag
@serve_args_flag
@click.option("--prompts", default=2000, show_default=True)
@click.option("--documents", default=20, show_default=True)
@click.option("--document-len", default=512, show_default=True)
@click.option("--reply-len", default=4, show_default=True)
@click.option("--concurrency", default=32, show_default=True)
def order(
    model: str, serve_args: list[str], prompts: int, documents: int, document_len: int, reply_len: int, concurrency: int
) -> None:
    """Shuffled prompts that share documents, on a server whose cache holds five of the prompts."""
    texts = [tokens(document_len) for _ in range(documents)]
    bodies = [body(texts[n % documents] + tokens(QUESTION_TOKENS), reply_len) for n in range(prompts)]
    draw.shuffle(bodies)
    length = -(-(document_len + QUESTION_TOKENS + reply_len) // 16) * 16
    flags = ["--kv-cache-tokens", str(5 * length), "--max-model-len", str(length), "--log-requests", "none"]
    with start_shardline(model, [*flags, *serve_args]) as server, tempfile.TemporaryDirectory() as folder:
        uvloop.run(send_in_order(server.url, [body(tokens(document_len), reply_len)], 1))
        source = write_lines(Path(folder, "in"), (each | {"cache_salt": "its own"} for each in bodies))
        ours, _, replies = run_command(source, ["--url", server.url, "--concurrency", str(concurrency)])
        plain, plain_replies = uvloop.run(send_in_order(server.url, bodies, concurrency))
    rows = []
    for name, seconds, found in ("in the file's order", plain, plain_replies), ("shardline batch", ours, replies):
        cached = sum(each["usage"]["prompt_tokens_details"]["cached_tokens"] for each in found)
        share = cached / sum(each["usage"]["prompt_tokens"] for each in found)
        rows.append([name, number(seconds), f"{share:.0%}", f"{plain / seconds:.1f}x"])
    Table(f"{model} on {machine()}: {prompts:,} prompts", ["", "seconds", "cached", "speed"], rows).print()


@batch.command()
@model_flag
@serve_args_flag
@click.option("--lines", multiple=True, default=[10_000, 100_000], show_default=True)
def memory(model: str, serve_args: list[str], lines: list[int]) -> None:
    """The peak memory of a run in process, by the number of lines."""
    rows = []
    for count in lines:
        with tempfile.TemporaryDirectory() as folder:
            source = write_lines(Path(folder, "in"), (body(tokens(40), 1) for _ in range(count)))
            seconds, peak = run_command(source, ["--model", model, *serve_args])[:2]
        rows.append([f"{count:,}", f"{peak / 1e6:.0f}", number(seconds)])
    Table(f"{model} on {machine()}", ["lines", "peak MB", "seconds"], rows).print()


async def stream(session: aiohttp.ClientSession, asked: Body, arrivals: list[float], background: bool = False) -> None:
    headers, asked = {BACKGROUND_HEADER: str(background)}, asked | {"stream": True, "return_token_ids": True}
    async with session.post(PATH, json=asked, headers=headers) as response:
        async for line in response.content:
            arrivals += [time.perf_counter()] * (b"token_ids" in line)


async def probe(session: aiohttp.ClientSession, count: int, prompt_len: int) -> list[tuple[float, list[float]]]:
    """Sends interactive requests one at a time, and gives when each was sent and when its tokens came."""
    probes = []
    for _ in range(count):
        await asyncio.sleep(draw.uniform(0.2, 0.8))
        probes.append((time.perf_counter(), arrivals := list[float]()))
        await stream(session, body(tokens(prompt_len), 12), arrivals)
    return probes


async def beside_a_job(url: str, source: Path, count: int, prompt_len: int) -> Table:
    async with session_for(url) as session:
        idle = (await probe(session, count + 1, prompt_len))[1:]
        # A background stream gets a token in each of the job's own steps, which shows when those end.
        watching = asyncio.create_task(stream(session, body(tokens(8), 1000), steps := list[float](), True))
        form = aiohttp.FormData({"purpose": "batch", "file": source.open("rb")})
        file = await (await session.post("/v1/files", data=form)).json()
        job = await (await session.post("/v1/batches", json={"input_file_id": file["id"], "endpoint": PATH})).json()

        async def completed() -> int:
            return int((await (await session.get(f"/v1/batches/{job['id']}")).json())["request_counts"]["completed"])

        while not await completed():  # noqa: ASYNC110
            await asyncio.sleep(0.5)
        await asyncio.sleep(SETTLE_SECONDS)
        busy = await probe(session, count, prompt_len)
        if watching.done():
            raise SetupError("The stream that times the job's steps ended early. Use fewer --probes.")
        watching.cancel()
    rows = []
    for name, probes in ("idle", idle), ("beside the job", busy):
        firsts = [arrivals[0] - sent for sent, arrivals in probes]
        gap = median((arrivals[-1] - arrivals[0]) / (len(arrivals) - 1) for _, arrivals in probes)
        rows.append([name, *(number(1000 * each) for each in (median(firsts), max(firsts), gap))])
    own = [b - a for a, b in pairwise(steps) if a > busy[0][0] and not any(x[0] < b and a < x[-1] for _, x in busy)]
    waited_for = [min(b for b in steps if b > sent) - max(a for a in steps if a <= sent) for sent, _ in busy[:-1]]
    lengths = [*own, *waited_for]
    title = f"The job's steps took {1000 * median(lengths):.0f} ms, and at most {1000 * max(lengths):.0f}"
    return Table(title, ["", "first token ms", "at worst", "ms a token"], rows)


@batch.command()
@model_flag
@serve_args_flag
@click.option("--probes", default=20, show_default=True)
@click.option("--prompt-len", default=64, show_default=True)
@click.option("--job-prompt-len", default=64, show_default=True)
def interactive(model: str, serve_args: list[str], probes: int, prompt_len: int, job_prompt_len: int) -> None:
    """An interactive request's latency on an idle server, and on one that a job of /v1/batches fills."""
    with (
        tempfile.TemporaryDirectory() as folder,
        start_shardline(model, ["--state-dir", folder, *serve_args]) as server,
    ):
        bodies = (body(tokens(job_prompt_len), draw.randint(16, 96)) for _ in range(2000))
        source = write_lines(Path(folder, "in"), bodies)
        click.echo(f"{model} on {machine()}")
        uvloop.run(beside_a_job(server.url, source, probes, prompt_len)).print()


if __name__ == "__main__":
    run_script(batch)
