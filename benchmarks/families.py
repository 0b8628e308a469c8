"""The bytes of weights a second that one stream's decode reads in Llama, Gemma 3 and gpt-oss, turn by turn.

The weights are random, in the shapes of Llama 3.2 1B, Gemma 3 1B and some layers of gpt-oss-20b.
"""

import contextlib
import json
import statistics
import tempfile
from concurrent.futures import ProcessPoolExecutor
from functools import cache
from multiprocessing import get_context
from pathlib import Path
from typing import Literal

import click
import torch
from safetensors.torch import save_file

from benchmarks.script import machine, rounds_flag, run_script
from shardline.bench.local.fit import fit
from shardline.bench.local.timing import time_workload
from shardline.bench.reads import Reads
from shardline.bench.report.table import Table, number
from shardline.bench.workloads import Workload
from shardline_cluster.model.resolve import resolve_model
from shardline_cluster.model.specs import local_node
from shardline_core.settings import ModelSettings
from shardline_workers.models.decoder import build_model
from shardline_workers.models.sharding import Shard
from shardline_workers.rank.local import LocalReplica

LoadFormat = Literal["auto", "dummy"]
WORKLOAD = Workload(1, 16, 24)
SIZES = ("num_hidden_layers", "hidden_size", "intermediate_size", "num_attention_heads", "num_key_value_heads")
DENSE = {  # the model_type, those sizes, and any other key that is not transformers' default
    "Llama 3.2 1B": ("llama", (16, 2048, 8192, 32, 8), {"vocab_size": 128256, "tie_word_embeddings": True}),
    "Gemma 3 1B": ("gemma3_text", (26, 1152, 6912, 4, 1), {"vocab_size": 262144, "sliding_window": 512}),
}
GPT_OSS_LAYERS, GPT_OSS_VOCABULARY = 24, 201088


def write_config(folder: Path, **config: object) -> Path:
    folder.mkdir()
    (folder / "config.json").write_text(json.dumps(config | {"dtype": "bfloat16"}))
    return folder


def write_gpt_oss(folder: Path, layers: int) -> Path:
    """Writes experts in MXFP4, and the rest in bfloat16. The head is cut in proportion, or it would dominate."""
    sizes = {"num_hidden_layers": layers, "vocab_size": GPT_OSS_VOCABULARY * layers // GPT_OSS_LAYERS}
    write_config(
        folder, model_type="gpt_oss", num_local_experts=32, quantization_config={"quant_method": "mxfp4"}, **sizes
    )
    architecture = resolve_model(ModelSettings(model=str(folder), load_format="dummy")).weights.architecture
    model = build_model(Shard(architecture)).layers
    torch.manual_seed(0)
    tensors = {vector.name: torch.ones(vector.axis.size) for vector in model.vectors}
    for linear in (model.vocabulary.table, model.vocabulary.head, *model.linears):
        for name, axis in linear.outputs.items():
            rows, columns = axis.size, linear.inputs.size
            if linear.routed:
                tensors[f"{name}.weight"] = torch.randint(-(2**63), 2**63 - 1, (rows, columns // 16)).view(torch.uint8)
                tensors[f"{name}.weight_scale"] = torch.full((rows, columns // 32), 120, dtype=torch.uint8)
            else:
                tensors[f"{name}.weight"] = torch.empty(rows, columns, dtype=torch.bfloat16).uniform_(-0.03, 0.03)
            tensors |= {f"{name}.bias": torch.zeros(rows)} if linear.biased else {}
    save_file(tensors, folder / "model.safetensors")
    return folder


@cache
def load(folder: Path, load_format: LoadFormat, quantize: str) -> LocalReplica:
    settings = ModelSettings(model=str(folder), load_format=load_format, quantize=quantize, device="cpu")
    return LocalReplica(fit(settings, resolve_model(settings), [WORKLOAD], local_node("cpu")))


def decode(folder: Path, load_format: LoadFormat, quantize: str) -> tuple[float, float]:
    """Returns the bytes of weights that a token reads, and the tokens a second. A process loads its model once."""
    replica = load(folder, load_format, quantize)
    reads = Reads(replica.spec.weights, replica.weight_bytes)
    return reads.layer_bytes(1) + reads.head_bytes, time_workload(replica, WORKLOAD).decode.speed or 0


@click.command(help=__doc__)
@rounds_flag
@click.option("--quantize", default="none", show_default=True, help="Any scheme but auto, for Llama and Gemma.")
@click.option("--layers", type=click.IntRange(1, GPT_OSS_LAYERS), default=3, show_default=True, help="Of gpt-oss.")
def families(rounds: int, quantize: str, layers: int) -> None:
    with tempfile.TemporaryDirectory() as scratch, contextlib.ExitStack() as stack:
        models: dict[str, tuple[Path, LoadFormat, str]] = {}
        for name, (kind, sizes, rest) in DENSE.items():
            folder = write_config(Path(scratch, kind), model_type=kind, **dict(zip(SIZES, sizes, strict=True)), **rest)
            models[f"{name}, {quantize}"] = (folder, "dummy", quantize)
        models[f"{layers} layers of gpt-oss-20b"] = (write_gpt_oss(Path(scratch, "gpt_oss"), layers), "auto", "none")
        processes = {model: ProcessPoolExecutor(1, get_context("spawn")) for model in models.values()}
        for process in processes.values():
            stack.enter_context(process)
        _, *turns = [[each.submit(decode, *own).result() for own, each in processes.items()] for _ in range(rounds + 1)]
    rows = []
    for index, name in enumerate(models):
        size, speed = turns[0][index][0], statistics.median(turn[index][1] for turn in turns)
        ratios = [size * turn[index][1] / (turn[0][0] * turn[0][1]) for turn in turns]
        share = f"{statistics.median(ratios):.0%} ({min(ratios):.0%} to {max(ratios):.0%})"
        rows.append([name, number(size / 1e6), number(speed), number(speed * size / 1e9), share])
    headers = ["", "MB a\ntoken", "tok/s", "GB/s", "share of\nLlama's"]
    Table(f"{WORKLOAD.title}, on {machine()}; medians of {rounds}", headers, rows).print()


if __name__ == "__main__":
    run_script(families)
