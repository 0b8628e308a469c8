"""Measures what several models on one server cost: the wake of a sleeping one, and a busy one's speed beside idle ones.

The time to read the weights is that of reading the checkpoint's files from start to end into new memory. Both it and
the wakes find those files in the page cache, which is the stricter case.
"""

import contextlib
import json
import statistics
import tempfile
import time
import urllib.request
from collections.abc import Iterator
from pathlib import Path
from typing import Any

import click
from huggingface_hub import snapshot_download

from benchmarks.script import log, machine, model_flag, rounds_flag, run_script, serve_args_flag
from benchmarks.servers import Server, start_shardline
from shardline.bench.report.table import Table

ADMIN_KEY = "for-this-benchmark"
SMALL = "HuggingFaceTB/SmolLM2-135M-Instruct"
QUIET_SHARE = 0.15  # of one core, under which the server has nothing left to do


def call(server: Server, route: str, body: dict[str, Any] | None = None) -> Any:
    headers = {"Authorization": f"Bearer {ADMIN_KEY}", "Content-Type": "application/json"}
    data = json.dumps(body).encode() if body else None
    with urllib.request.urlopen(urllib.request.Request(server.url + route, data, headers)) as reply:
        return json.load(reply)


def time_reply(server: Server, model: str, tokens: int) -> float:
    body = {"model": model, "prompt": "The capital of France is", "max_tokens": tokens, "ignore_eos": True}
    began = time.perf_counter()
    call(server, "/v1/completions", body)
    return time.perf_counter() - began


def time_read(model: str) -> float:
    folder = model if Path(model).is_dir() else snapshot_download(model, allow_patterns=["*.safetensors"])
    began = time.perf_counter()
    for file in Path(folder).glob("*.safetensors"):
        file.read_bytes()
    return time.perf_counter() - began


def await_quiet(server: Server) -> None:
    """Waits until the server's processes use next to no CPU, as they do once the next spare rank is warm."""

    def used() -> float:
        return sum(sum(each.cpu_times()[:2]) for each in [server.process, *server.process.children(recursive=True)])

    while True:
        before = used()
        time.sleep(1.5)
        if used() - before < 1.5 * QUIET_SHARE:
            return


@click.group(help=__doc__)
def deployments() -> None:
    pass


@deployments.command(help="Times a sleeping model's first token. The start cache is a new folder.")
@model_flag
@rounds_flag
@serve_args_flag
def wake(model: str, rounds: int, serve_args: list[str]) -> None:
    time_read(model)
    read, wakes = statistics.median(time_read(model) for _ in range(3)), []
    flags = ["--replicas", "0:1", "--scale-down-seconds", "1", "--admin-key", ADMIN_KEY, *serve_args]
    with tempfile.TemporaryDirectory() as cache, start_shardline(model, ["--start-cache", cache, *flags]) as server:
        for _ in range(1 + rounds):
            while call(server, "/admin/status")["replicas"]:
                time.sleep(0.2)
            await_quiet(server)
            wakes.append(time_reply(server, model, 1))
            log.info("The first token took %.2f s", wakes[-1])
    rows = {
        "reading the weights": read,
        "the goal: 1.5 times that, plus a second": 1.5 * read + 1,
        "the first wake": wakes[0],
        f"later wakes, the median of {rounds}": statistics.median(wakes[1:]),
    }
    Table(f"{model} on {machine()}", ["", "seconds"], [[name, f"{each:.2f}"] for name, each in rows.items()]).print()


@deployments.command(help="Compares a model's decode speed alone and beside two idle ones, in alternating rounds.")
@model_flag
@rounds_flag
@serve_args_flag
@click.option("--tokens", type=click.IntRange(1), default=64, show_default=True, help="In each reply.")
def share(model: str, rounds: int, serve_args: list[str], tokens: int) -> None:
    flags, idle = ["--admin-key", ADMIN_KEY, *serve_args], ["idle-1", "idle-2"]
    with (
        start_shardline(f"busy={model}", flags) as alone,
        start_shardline(f"busy={model}", [*(f"{name}={SMALL}" for name in idle), *flags]) as shared,
    ):
        servers = {"alone": alone, "beside two idle models": shared}
        for server, name in [(alone, "busy"), *((shared, name) for name in ("busy", *idle))]:
            time_reply(server, name, 8)
        speeds: dict[str, list[float]] = {name: [] for name in servers}
        for _ in range(rounds):
            for name, server in servers.items():
                others = [each for each in servers.values() if each is not server]
                with paused(others[0]):
                    speeds[name].append(tokens / time_reply(server, "busy", tokens))
    ratios = {name: [a / b for a, b in zip(each, speeds["alone"], strict=True)] for name, each in speeds.items()}
    rows = [
        [name, f"{statistics.median(speeds[name]):.1f}", f"{statistics.median(ratios[name]):.0%}"] for name in servers
    ]
    Table(f"{model} on {machine()}, medians of {rounds}", ["", "tokens/s", "of alone"], rows).print()


@contextlib.contextmanager
def paused(server: Server) -> Iterator[None]:
    """Stops a server's processes, so that their idle work does not count against the other server."""
    family = [server.process, *server.process.children(recursive=True)]
    try:
        for process in family:
            process.suspend()
        yield
    finally:
        for process in reversed(family):
            process.resume()
        time.sleep(0.5)


if __name__ == "__main__":
    run_script(deployments)
