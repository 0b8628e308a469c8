"""The eager runner's throughput through HTTP, against transformers' `generate` run request by request, turn by turn."""

import statistics
import time
from typing import Any

import click
import torch
from transformers import AutoModelForCausalLM

from benchmarks.script import cores, machine, rounds_flag, run_script
from benchmarks.servers import start_shardline
from shardline.bench.prompts import random_prompts
from shardline.bench.report.table import Table, number
from shardline.bench.workloads import WORKLOADS, Workload


def generate_each(model: Any, workload: Workload) -> float:
    """Returns the output tokens a second, prefill included."""
    prompts, length = random_prompts(workload, workload.users or 1, model.config.vocab_size), workload.output_len
    began = time.perf_counter()
    for prompt in prompts:
        tokens = torch.tensor([prompt.content])
        options = {"attention_mask": torch.ones_like(tokens), "do_sample": False, "pad_token_id": 0}
        model.generate(tokens, min_new_tokens=length, max_new_tokens=length, **options)
    return len(prompts) * length / (time.perf_counter() - began)


@click.command(help=__doc__)
@click.option("--model", default="openai-community/gpt2", show_default=True, help="A hub id or a folder.")
@click.option("--dtype", type=click.Choice(["float32", "bfloat16"]), default="float32", show_default=True)
@rounds_flag
def eager(model: str, dtype: str, rounds: int) -> None:
    torch.set_num_threads(cores())
    workload, theirs = WORKLOADS["batch"], AutoModelForCausalLM.from_pretrained(model, dtype=dtype)
    with start_shardline(model, ["--model-impl", "transformers", "--dtype", dtype]) as server:
        server.measure(workload.shortened())
        generate_each(theirs, workload.shortened())
        turns = [(server.measure(workload).total or 0, generate_each(theirs, workload)) for _ in range(rounds)]
    ratios = [ours / other for ours, other in turns]
    row = [number(statistics.median(speeds)) for speeds in zip(*turns, strict=True)]
    row.append(f"{statistics.median(ratios):.1f} ({min(ratios):.1f} to {max(ratios):.1f})")
    title = f"{model} in {dtype}, {workload.title}, on {machine()}; medians of {rounds}"
    Table(title, ["eager runner\ntok/s", "generate\ntok/s", "ratio"], [row]).print()


if __name__ == "__main__":
    run_script(eager)
