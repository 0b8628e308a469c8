"""How long a trainer's update takes, and whether the server then answers as a fresh one on those weights does."""

import tempfile
import time
from collections.abc import Callable
from functools import partial
from statistics import median
from typing import Any

import click
import psutil
import requests
import torch
from transformers import AutoModelForCausalLM, AutoTokenizer

from benchmarks.script import machine, model_flag, run_script, serve_args_flag
from benchmarks.servers import start_shardline
from shardline import LLM, Client
from shardline.bench.report.table import Table, number

PROBE = {"prompt": "Once upon a time", "seed": 1, "max_tokens": 32, "ignore_eos": True, "logprobs": 5}


def answer(url: str) -> Any:
    return requests.post(f"{url}/v1/completions", json=PROBE).json()["choices"]


@torch.no_grad()
def timed(trainer: Any, update: Callable[[Any], object]) -> float:
    for parameter in trainer.parameters():
        parameter.mul_(1.01 if parameter.flatten()[0].item() % 0.002 < 0.001 else 0.99)
    began = time.perf_counter()
    update(trainer.named_parameters())
    return time.perf_counter() - began


def timings(trainer: Any, update: Callable[[Any], object], count: int) -> list[str]:
    """Times some updates, and shows how the memory of this process's children grew after the first."""
    first, memory = timed(trainer, update), private_megabytes()
    later = [timed(trainer, update) for _ in range(count - 1)]
    return [*map(number, (first, median(later), max(later))), f"{memory} to {private_megabytes()}"]


def through_files(client: Client, trainer: Any, _: object) -> None:
    with tempfile.TemporaryDirectory() as folder:
        trainer.save_pretrained(folder)
        client.load(folder)


def private_megabytes() -> int:
    """Sums the proportional memory of the server's processes."""
    return sum(each.memory_full_info().pss for each in psutil.Process().children(recursive=True)) >> 20


@click.command(help=__doc__)
@model_flag
@serve_args_flag
@click.option("--updates", type=click.IntRange(2), default=6, show_default=True, help="By each transport.")
@click.option("--transport", "transports", multiple=True, default=("auto", "stream"), help="Or nccl, or files.")
@click.option("--dtype", default="bfloat16", show_default=True, help="The trainer's.")
def updates(model: str, serve_args: list[str], updates: int, transports: tuple[Any, ...], dtype: str) -> None:
    trainer, rows = AutoModelForCausalLM.from_pretrained(model, dtype=dtype), []
    with start_shardline(model, serve_args) as server:
        before, client = answer(server.url), Client(server.url)
        for transport in transports:
            sending, saving = (
                partial(client.update_weights, transport=transport),
                partial(through_files, client, trainer),
            )
            rows.append([transport, *timings(trainer, saving if transport == "files" else sending, updates)])
        after, status = answer(server.url), client.status()
    with tempfile.TemporaryDirectory() as folder:
        trainer.save_pretrained(folder)
        AutoTokenizer.from_pretrained(model).save_pretrained(folder)
        with start_shardline(folder, ["--dtype", status["dtype"], *serve_args]) as fresh:
            verdict = "identical to" if before != after == answer(fresh.url) else "DIFFERENT from"
    with LLM(model, tp=status["replicas"][0]["tp"], quantize=status["quantize"]) as llm:
        rows.append(["LLM", *timings(trainer, llm.update_weights, updates)[:-1], ""])
    title = f"{model} on {machine()}. After the last update, tokens and logprobs were {verdict} a fresh server's"
    Table(title, ["transport", "first, s", "later, median s", "longest s", "server's MB"], rows).print()


if __name__ == "__main__":
    run_script(updates)
