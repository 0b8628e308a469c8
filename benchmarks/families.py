"""How fast one stream decodes and prefills in other families, as shares of Llama's rates, in alternating runs.

The weights are random, in the shapes of real models. Decode is counted in the bytes of weights that it reads, and
prefill in the operations of the layers' matrices. So attention and recurrences take time, and add to neither count.
"""

import contextlib
import json
import statistics
import tempfile
from collections.abc import Mapping, Sequence
from concurrent.futures import ProcessPoolExecutor
from functools import cache
from math import prod
from multiprocessing import get_context
from pathlib import Path
from typing import Literal, NamedTuple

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
DECODE, PREFILL = Workload(1, 16, 24), Workload(1, 256, 1)
SIZES = ("num_hidden_layers", "hidden_size", "intermediate_size", "num_attention_heads", "num_key_value_heads")
QWEN = {"vocab_size": 248320, "head_dim": 256, "linear_num_key_heads": 16, "linear_num_value_heads": 16}
GRANITE = {
    "vocab_size": 100352,
    "layer_types": ["attention" if layer % 10 == 5 else "mamba" for layer in range(40)],
    "mamba_n_heads": 48,
    "mamba_d_head": 64,
    "mamba_d_state": 128,
    "num_local_experts": 0,
    "num_experts_per_tok": 0,
    "shared_intermediate_size": 4096,
}
DENSE: dict[str, tuple[str, str, tuple[int, ...], Mapping[str, object]]] = {
    # The title, the model_type, those sizes, and any other key that is not transformers' default.
    "llama": ("Llama 3.2 1B", "llama", (16, 2048, 8192, 32, 8), {"vocab_size": 128256}),
    "gemma": ("Gemma 3 1B", "gemma3_text", (26, 1152, 6912, 4, 1), {"vocab_size": 262144, "sliding_window": 512}),
    "qwen": ("Qwen3.5 0.8B", "qwen3_5_text", (24, 1024, 3584, 8, 2), QWEN),
    "granite": ("Granite 4.0-H 1B", "granitemoehybrid", (40, 1536, 4096, 12, 4), GRANITE),
}
OTHERS = ("gemma", "qwen", "granite", "gpt-oss")
GPT_OSS_LAYERS, GPT_OSS_VOCABULARY = 24, 201088


def write_config(folder: Path, **config: object) -> Path:
    folder.mkdir()
    (folder / "config.json").write_text(json.dumps(config | {"dtype": "bfloat16"}))
    return folder


def write_dense(folder: Path, family: str) -> Path:
    _, kind, sizes, rest = DENSE[family]
    keys = dict(zip(SIZES, sizes, strict=True)) | dict(rest)
    return write_config(folder, model_type=kind, tie_word_embeddings=True, **keys)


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
    return LocalReplica(fit(settings, resolve_model(settings), [DECODE, PREFILL], local_node("cpu")))


class Rate(NamedTuple):
    """Holds one run's speed in a phase, and the bytes or the operations that a token counts for."""

    work: float
    speed: float


def measure(folder: Path, load_format: LoadFormat, quantize: str) -> tuple[Rate, Rate]:
    """Times one decode and one prefill. A process loads its model once."""
    replica = load(folder, load_format, quantize)
    reads, model = Reads(replica.spec.weights, replica.weight_bytes), Shard(replica.spec.weights.architecture)
    decode = Rate(reads.layer_bytes(1) + reads.head_bytes, time_workload(replica, DECODE).decode.speed or 0)
    return decode, Rate(2 * model.active_layer_weights, time_workload(replica, PREFILL).prefill.speed or 0)


def summarize(rates: Sequence[Rate], llamas: Sequence[Rate]) -> list[str]:
    """Gives a table's cells for one model's rounds. Each round is compared with Llama's run in that round."""
    work, speed = rates[0].work, statistics.median(rate.speed for rate in rates)
    ratios = [prod(rate) / prod(llama) for rate, llama in zip(rates, llamas, strict=True)]
    share = f"{statistics.median(ratios):.0%} ({min(ratios):.0%} to {max(ratios):.0%})"
    return [number(work / 1e6), number(speed), number(speed * work / 1e9), share]


@click.command(help=__doc__)
@click.argument("others", nargs=-1, type=click.Choice(OTHERS))
@rounds_flag
@click.option("--quantize", default="none", show_default=True, help="Any scheme but auto, for all but gpt-oss.")
@click.option("--layers", type=click.IntRange(1, GPT_OSS_LAYERS), default=3, show_default=True, help="Of gpt-oss.")
def families(others: tuple[str, ...], rounds: int, quantize: str, layers: int) -> None:
    with tempfile.TemporaryDirectory() as scratch, contextlib.ExitStack() as stack:
        models: dict[str, tuple[Path, LoadFormat, str]] = {}
        for family in dict.fromkeys(("llama", *(others or OTHERS))):
            folder = Path(scratch, family)
            if family in DENSE:
                models[f"{DENSE[family][0]}, {quantize}"] = (write_dense(folder, family), "dummy", quantize)
            else:
                models[f"{layers} layers of gpt-oss-20b"] = (write_gpt_oss(folder, layers), "auto", "none")
        pools = {model: stack.enter_context(ProcessPoolExecutor(1, get_context("spawn"))) for model in models.values()}
        _, *turns = [[pool.submit(measure, *own).result() for own, pool in pools.items()] for _ in range(rounds + 1)]
    phases = [("Decode", DECODE, "MB", "GB/s"), ("Prefill", PREFILL, "MOP", "GOP/s")]
    for phase, (title, workload, unit, rate) in enumerate(phases):
        by_model = [[turn[index][phase] for turn in turns] for index in range(len(models))]
        rows = [[name, *summarize(rates, by_model[0])] for name, rates in zip(models, by_model, strict=True)]
        headers = ["", f"{unit} a\ntoken", "tok/s", rate, "share of\nLlama's"]
        Table(f"{title} of {workload.title}, on {machine()}; medians of {rounds}", headers, rows).print()


if __name__ == "__main__":
    run_script(families)
