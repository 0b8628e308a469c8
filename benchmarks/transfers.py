"""What streams see when their KV has to move: in a failover, in a scale-down, and with a prefill replica."""

import statistics
import tempfile
import threading
import time
from collections.abc import Callable
from itertools import pairwise
from random import Random
from typing import Any

import click
import msgspec
import psutil
import requests

from benchmarks.script import log, machine, model_flag, run_script, serve_args_flag
from benchmarks.servers import start_shardline
from shardline.bench.report.table import Table, number
from shardline.client import Client
from shardline_core.errors import SetupError

ADMIN_KEY = "a-key-for-the-benchmark"
TOKENS_BEFORE, TOKENS_AFTER = 16, 32  # that every stream has before the event, and gets after it
ANSWER_TOKENS = 2000  # more than any stream is read for
LAYOUTS = ("--replicas 1", "--prefill-replicas 1", "--prefill-seconds 0.02", "--replicas 2")

tokens_flag = click.option("--tokens", default=4096, show_default=True, help="In each long prompt.")


class Stream:
    """Reads a seeded answer on a thread, until the server stops. Streams with one seed should get the same answer."""

    def __init__(self, url: str, seed: int, tokens: int) -> None:
        prompt = Random(seed).choices(range(100, 10_000), k=tokens)
        body = {"prompt": prompt, "seed": seed, "max_tokens": ANSWER_TOKENS, "ignore_eos": True}
        self.sent, self.replica, self.closed = time.perf_counter(), "", False
        self.arrivals: list[float] = []
        self.choices: list[Any] = []
        self._reading = threading.Thread(target=self._read, args=(url, body), daemon=True)
        self._reading.start()

    def wait_for(self, tokens: int) -> None:
        while len(self.choices) < tokens:
            if not self._reading.is_alive():
                raise SetupError(f"A stream ended after {len(self.choices)} tokens.")
            time.sleep(0.01)

    def close(self) -> None:
        self.closed = True
        self._reading.join()

    def gaps(self, since: float, until: float = float("inf")) -> list[float]:
        return [end - start for start, end in pairwise(self.arrivals) if end > since and start < until]

    def _read(self, url: str, body: dict[str, Any]) -> None:
        with requests.post(f"{url}/v1/completions", json=body | {"stream": True, "logprobs": 0}, stream=True) as reply:
            self.replica = reply.headers["X-Shardline-Replica"]
            for line in reply.iter_lines(chunk_size=None):
                if self.closed:
                    return
                if line.startswith(b"data: {"):
                    self.arrivals.append(time.perf_counter())
                    self.choices += msgspec.json.decode(line[6:])["choices"]


def disturb(model: str, flags: list[str], tokens: int, streams: int, event: Callable[[Client], object]) -> list[str]:
    """Has `event` take the last replica from under its streams, and then asks for the same answers undisturbed."""
    with start_shardline(model, ["--routing", "round-robin", "--admin-key", ADMIN_KEY, *flags]) as server:
        client = Client(server.url, admin_key=ADMIN_KEY)
        replicas = client.status()["replicas"]
        everyone = [Stream(server.url, seed, tokens) for seed in range(streams * len(replicas))]
        wait_for_all(everyone, TOKENS_BEFORE)
        began, goal = time.perf_counter(), max(len(each.choices) for each in everyone) + TOKENS_AFTER
        event(client)
        seconds = time.perf_counter() - began
        wait_for_all(everyone, goal, close=True)
        failovers = client.status()["failovers"]
        moved = {seed: stream for seed, stream in enumerate(everyone) if stream.replica == replicas[-1]["id"]}
        wait_for_all(again := [Stream(server.url, seed, tokens) for seed in moved], goal, close=True)
    same = all(one.choices[:goal] == other.choices[:goal] for one, other in zip(moved.values(), again, strict=True))
    pause = max(max(stream.gaps(began)) for stream in moved.values())
    return [str(len(moved)), number(seconds), number(pause), str(failovers), "identical" if same else "DIFFERENT"]


def wait_for_all(streams: list[Stream], tokens: int, close: bool = False) -> None:
    for stream in streams:
        stream.wait_for(tokens)
    for stream in streams if close else ():
        stream.close()


def show_disturbance(title: str, row: list[str]) -> None:
    columns = ["streams moved", "the command took s", "their longest pause s", "failovers", "tokens and logprobs"]
    Table(f"{title}, on {machine()}", columns, [row]).print()


@click.group(help=__doc__)
def transfers() -> None:
    pass


@transfers.command(help="Kills the replica of a deep stream, on a server with a KV store.")
@model_flag
@serve_args_flag
@tokens_flag
@click.option("--replicas", default=2, show_default=True, help="With 1, the stream waits for its replica to restart.")
def failover(model: str, serve_args: list[str], tokens: int, replicas: int) -> None:
    def kill(client: Client) -> None:
        psutil.Process(client.status()["replicas"][-1]["ranks"][0]["pid"]).kill()

    with tempfile.TemporaryDirectory() as store:
        row = disturb(model, ["--replicas", str(replicas), "--kv-store", store, *serve_args], tokens, 1, kill)
    show_disturbance(f"{model}: SIGKILL under a stream {tokens:,} tokens deep", row)


@transfers.command(help="Scales from two replicas to one under deep streams, on a server with no KV store.")
@model_flag
@serve_args_flag
@tokens_flag
@click.option("--streams", default=2, show_default=True, help="On each replica.")
def scale_down(model: str, serve_args: list[str], tokens: int, streams: int) -> None:
    row = disturb(model, ["--replicas", "2", *serve_args], tokens, streams, lambda client: client.scale(1))
    show_disturbance(f"{model}: a scale-down under streams {tokens:,} tokens deep", row)


@transfers.command(help="Sends a long prompt beside running streams, with and without a prefill replica.")
@model_flag
@serve_args_flag
@tokens_flag
@click.option("--streams", default=4, show_default=True)
@click.option("--layout", "layouts", multiple=True, default=LAYOUTS, show_default=True, help="The flags of one server.")
def split(model: str, serve_args: list[str], tokens: int, streams: int, layouts: tuple[str, ...]) -> None:
    rows, answers = [], []
    for layout in layouts:
        with start_shardline(model, [*layout.split(), *serve_args]) as server:
            running = [Stream(server.url, seed, 32) for seed in range(1, streams + 1)]
            wait_for_all(running, TOKENS_BEFORE)
            wait_for_all([long := Stream(server.url, 0, tokens), *running], TOKENS_BEFORE, close=True)
        answers.append([stream.choices[:TOKENS_BEFORE] for stream in (*running, long)])
        gaps, wait = [each.gaps(long.sent, long.arrivals[0]) for each in running], long.arrivals[0] - long.sent
        cells = [1e3 * max(map(max, gaps)), 1e3 * max(map(statistics.median, gaps)), sum(map(len, gaps)) / wait, wait]
        rows.append([layout, *map(number, cells), "identical" if answers[-1] == answers[0] else "DIFFERENT"])
        log.info(", ".join(rows[-1]))
    title = f"{model} on {machine()}: {streams} streams, while a prompt of {tokens:,} tokens is read"
    columns = ["", "longest gap ms", "slowest stream's median ms", "their tokens/s", "its first token s", "answers"]
    Table(title, columns, rows).print()


if __name__ == "__main__":
    run_script(transfers)
