"""Single-stream decode through HTTP, as a share of the memory bandwidth. In bfloat16, transformers is beside it."""

import statistics
import time
from typing import Any

import click
import torch
from transformers import AutoModelForCausalLM
from transformers.generation.streamers import BaseStreamer

from benchmarks.script import cores, log, machine, model_flag, rounds_flag, run_script, serve_args_flag
from benchmarks.servers import VOCAB_SIZE, start_shardline
from shardline.bench.prompts import random_tokens
from shardline.bench.report.table import Table, number
from shardline.bench.workloads import WORKLOADS, Workload
from shardline_cluster.model.resolve import resolve_model
from shardline_core.settings import ModelSettings
from shardline_kernels.peaks import measure_cpu_peaks
from shardline_workers.models.sharding import Shard

SINGLE = WORKLOADS["single"]


class Clock(BaseStreamer):
    """Notes when `generate` hands over the prompt, and then each token."""

    def __init__(self) -> None:
        self.times: list[float] = []

    def put(self, value: object) -> None:
        self.times.append(time.perf_counter())

    def end(self) -> None:
        pass


def generate_speed(model: Any, workload: Workload) -> float:
    """Tokens a second after the first, as `shardline bench` defines decode."""
    clock, prompt, length = Clock(), torch.tensor(random_tokens(workload, 1, VOCAB_SIZE)), workload.output_len
    mask = torch.ones_like(prompt)
    model.generate(
        prompt, attention_mask=mask, min_new_tokens=length, max_new_tokens=length, do_sample=False, streamer=clock
    )
    return (length - 1) / (clock.times[-1] - clock.times[1])


def bytes_per_token(model: str, scheme: str, workload: Workload) -> float:
    """The matrices that a token meets, the output head, and the KV at the answer's mean depth."""
    weights = resolve_model(ModelSettings(model=model, dtype="bfloat16", quantize=scheme)).weights
    sizes = Shard(weights.architecture)
    layers, head = (each.bytes_per_weight if each else 2 for each in (weights.scheme.layers, weights.scheme.vocabulary))
    matrices = sizes.active_layer_weights * layers + sizes.head_weights * head
    return matrices + weights.kv_bytes_per_token * (workload.prompt_len + workload.output_len / 2)


@click.command(help=__doc__)
@model_flag
@rounds_flag
@serve_args_flag
@click.option("--output-len", type=click.IntRange(2), default=SINGLE.output_len, show_default=True)
@click.option("--quantize", default="none", show_default=True, help="Any scheme but auto.")
def bandwidth(model: str, rounds: int, serve_args: list[str], output_len: int, quantize: str) -> None:
    workload = Workload(1, SINGLE.input_len, output_len)
    token_bytes = bytes_per_token(model, quantize, workload)
    torch.set_num_threads(cores())
    reference = AutoModelForCausalLM.from_pretrained(model, dtype=torch.bfloat16) if quantize == "none" else None
    if reference:
        generate_speed(reference, workload.shortened())

    figures = []
    with start_shardline(model, ["--dtype", "bfloat16", "--quantize", quantize, *serve_args]) as server:
        server.measure(workload.shortened())
        for _ in range(rounds):
            read = measure_cpu_peaks("auto", cores()).bytes_per_second
            ours, share = server.measure(workload).decode or 0, 100 * token_bytes / read
            log.info("%.1f GB/s; Shardline %.1f tokens/s", read / 1e9, ours)
            figures.append([read / 1e9, ours, ours * share])
            if reference:
                figures[-1] += [theirs := generate_speed(reference, workload), theirs * share, ours / theirs]

    rows = [[f"round {index}", *map(number, row)] for index, row in enumerate(figures, 1)]
    rows.append(["median", *(number(statistics.median(column)) for column in zip(*figures, strict=True))])
    share_header = "% of\nbandwidth"
    headers = ["", "bandwidth\nGB/s", "Shardline\ntok/s", share_header, "transformers\ntok/s", share_header, "ratio"]
    title = f"{model}, {workload.title}, on {machine()}; a token reads {token_bytes / 1e6:,.0f} MB"
    Table(title, headers[: len(rows[0])], rows).print()


if __name__ == "__main__":
    run_script(bandwidth)
