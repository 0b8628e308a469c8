"""What streams see when one of two routers, or the controller, is killed, and whether their texts change."""

import time
from collections.abc import Iterator
from concurrent.futures import ThreadPoolExecutor
from itertools import pairwise
from typing import Any

import click
import psutil

from benchmarks.script import machine, model_flag, run_script, serve_args_flag
from benchmarks.servers import VOCAB_SIZE, start_shardline
from shardline.bench.prompts import random_prompts
from shardline.bench.report.table import Table, number
from shardline.bench.workloads import Workload
from shardline.client import Client

STREAMS = 16
WORKLOAD = Workload(STREAMS, 64, 96)
TOKENS_BEFORE = 48  # in every stream, before the kill


class Stream(Client):
    """Reads one stream, and counts the connections that it takes."""

    def __init__(self, url: str, prompt: object, seed: int) -> None:
        super().__init__(url)
        self._body = {"prompt": prompt, "seed": seed, "max_tokens": WORKLOAD.output_len, "ignore_eos": True}
        self.arrivals: list[float] = []
        self.connections = 0

    def read(self) -> list[Any]:
        choices = []
        for chunk in self.stream("/v1/completions", logprobs=0, **self._body):
            self.arrivals.append(time.perf_counter())
            choices += chunk["choices"]
        return choices

    def longest_wait(self, since: float) -> float:
        return max(end - start for start, end in pairwise(self.arrivals) if end > since)

    def _lines(self, *arguments: Any, **options: Any) -> Iterator[bytes]:
        self.connections += 1
        return super()._lines(*arguments, **options)


def run(client: Client, prompts: list[Any], victim: psutil.Process | None) -> tuple[list[Any], list[str]]:
    """Returns the answers, and how many streams resumed and how long they and the others waited for a token."""
    client.flush_cache()
    streams = [Stream(client.url, prompt, seed) for seed, prompt in enumerate(prompts)]
    with ThreadPoolExecutor(len(streams)) as pool:
        reading = [pool.submit(each.read) for each in streams]
        while not any(each.done() for each in reading) and any(len(each.arrivals) < TOKENS_BEFORE for each in streams):
            time.sleep(0.01)
        since = time.perf_counter()
        if victim:
            victim.kill()
    resumed, others = ([each for each in streams if (each.connections > 1) == broke] for broke in (True, False))
    waits = [number(max(each.longest_wait(since) for each in part)) if part else "" for part in (resumed, others)]
    return [each.result() for each in reading], [str(len(resumed)), *waits]


def victim_of(client: Client, name: str) -> psutil.Process:
    while not all(each["up"] for each in client.status()["routers"]):
        time.sleep(0.1)
    routers = {f"router {each['id']}": psutil.Process(each["pid"]) for each in client.status()["routers"]}
    if name in routers:
        return routers[name]
    [raylet] = {each.parent() for each in routers.values()}
    assert raylet
    return next(each for each in raylet.children() if each.name().startswith("ray::Controller"))


@click.command(help=__doc__)
@model_flag
@serve_args_flag
def resuming(model: str, serve_args: list[str]) -> None:
    prompts = [each.content for each in random_prompts(WORKLOAD, STREAMS, VOCAB_SIZE)]
    with start_shardline(model, ["--routers", "2", *serve_args]) as server:
        client = Client(server.url)
        expected, row = run(client, prompts, None)
        rows = [["nothing", *row, ""]]
        for name in ("router 1", "router 2", "the controller") * 2:
            answers, row = run(client, prompts, victim_of(client, name))
            rows.append([name, *row, "identical" if answers == expected else "DIFFERENT"])
    headings = ["killed", "streams resumed", "their longest wait s", "the others' s", "tokens and logprobs"]
    Table(f"{model} on {machine()}: {len(prompts)} streams of Client on two routers", headings, rows).print()


if __name__ == "__main__":
    run_script(resuming)
