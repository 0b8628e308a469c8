"""Times Llama-3-8B's shape on one GPU, on dummy weights, beside transformers and the GPU's measured ceilings."""

import math
import tempfile
import time
from collections.abc import Sequence
from typing import Any

import torch
from rich.console import Console
from rich.table import Table
from transformers import AutoModelForCausalLM, LlamaConfig

from shardline.bench.local.fit import fit, this_node
from shardline.bench.local.replica import LocalReplica
from shardline.bench.local.results import summarize
from shardline.bench.local.run import measure
from shardline.bench.workloads import Workload
from shardline.model.resolve import resolve_model
from shardline.settings import ModelSettings
from shardline_kernels.ceilings import Ceilings
from shardline_kernels.cuda.ceilings import measure_gpu_ceilings
from shardline_kernels.cuda.device import Device, open_device
from shardline_workers.errors import SetupError

LLAMA_3_8B: dict[str, Any] = {
    "architectures": ["LlamaForCausalLM"],
    "dtype": "bfloat16",
    "vocab_size": 128_256,
    "hidden_size": 4096,
    "intermediate_size": 14336,
    "num_hidden_layers": 32,
    "num_attention_heads": 32,
    "num_key_value_heads": 8,
    "max_position_embeddings": 8192,
}
WORKLOADS = [*(Workload(users, 128, 64, name="decode") for users in (1, 16, 64)), Workload(1, 4096, 1, name="prefill")]

# What stand-ins for a GPU run instead. It exercises this file, and its figures mean nothing.
TOY = LLAMA_3_8B | {"vocab_size": 128, "hidden_size": 32, "intermediate_size": 32, "num_hidden_layers": 1}
TOY |= {"num_attention_heads": 1, "num_key_value_heads": 1}
TOY_WORKLOADS = [Workload(2, 1, 2, name="decode"), Workload(1, 2, 1, name="prefill")]


def report(schemes: Sequence[str]) -> None:
    device, [gpu] = open_device(), this_node("cuda").gpus
    shape, workloads, runs = (TOY, TOY_WORKLOADS, 1) if device.emulated else (LLAMA_3_8B, WORKLOADS, 3)
    config = LlamaConfig(**shape | {"dtype": "bfloat16" if gpu.capability >= (8, 0) else "float16"})
    dtype, console = str(config.dtype).removeprefix("torch."), Console(width=120)
    ceilings = measure_gpu_ceilings(device, dtype)
    title = (
        f"{gpu.name}, {'a toy model' if device.emulated else 'the shape of Llama-3-8B'} in {dtype}. Measured: "
        f"{ceilings.bytes_per_second / 1e9:,.0f} GB/s and {ceilings.ops_per_second[dtype] / 1e12:,.0f} Tflop/s"
    )
    table = Table("engine", "workload", "tokens/s", "share of the ceiling", "against the first", title=title)
    first: list[float] = []
    for name in (*schemes, "transformers"):
        console.print(f"Timing {name}")
        device.release()
        try:
            if name == "transformers":
                results = time_transformers(config, device, workloads, runs)
            else:
                results = time_shardline(config, name, ceilings, workloads, runs)
        except (SetupError, torch.OutOfMemoryError) as error:  # a small GPU still times the schemes that fit
            console.print(f"Left out: {error}", markup=False)
            continue
        first = first or [speed for speed, _ in results]
        for workload, (speed, share), base in zip(workloads, results, first, strict=True):
            table.add_row(name, workload.title, f"{speed:,.1f}", share, f"{speed / base:.2f}x")
    console.print(table)


def time_shardline(
    config: LlamaConfig, scheme: str, ceilings: Ceilings, workloads: Sequence[Workload], runs: int
) -> list[tuple[float, str]]:
    """Through the engine, so scheduling and sampling count."""
    with tempfile.TemporaryDirectory() as folder:
        config.save_pretrained(folder)
        node = this_node("cuda")
        threads = math.isqrt(int(node.cores))  # with no C++ extension, each of the loader's runs a team of torch's
        settings = ModelSettings(
            model=folder, load_format="dummy", device="cuda", quantize=scheme, max_running=64, threads=threads
        )
        spec = fit(settings, resolve_model(settings), workloads, node)
    with LocalReplica(spec) as replica:
        rows = [summarize("", "", replica, ceilings, measure(replica, each, runs, False)) for each in workloads]
    return [
        (row.decode_tps, f"{row.decode_bandwidth_share:.0%} of bandwidth")
        if row.decode_tps
        else (row.prefill_tps or 0, f"{row.prefill_arithmetic_share:.0%} of matmul peak")
        for row in rows
    ]


@torch.inference_mode()
def time_transformers(
    config: LlamaConfig, device: Device, workloads: Sequence[Workload], runs: int
) -> list[tuple[float, str]]:
    """Its default attention and cache, decoding greedily with no wait between tokens."""
    with device.place:
        model: Any = AutoModelForCausalLM.from_config(config, dtype=config.dtype).eval()

    def now() -> float:
        device.download([])()
        return time.perf_counter()

    def speed(workload: Workload) -> float:
        users, steps = workload.users or 1, workload.output_len - 1
        tokens = torch.randint(config.vocab_size, (users, workload.prompt_len), device=device.place)
        began = now()
        out = model(tokens, use_cache=True, logits_to_keep=1)
        prefilled = now()
        for _ in range(steps):
            out = model(out.logits.argmax(-1), past_key_values=out.past_key_values, use_cache=True)
        return users * steps / (now() - prefilled) if steps else tokens.numel() / (prefilled - began)

    speeds = [[speed(workload) for _ in range(runs + 1)][1:] for workload in workloads]  # the first warms up
    return [(sum(each) / runs, "") for each in speeds]
