"""Formats a plan: its table, the `serve` command for a layout, and the notes on what the estimates leave out."""

import json
import shlex
from collections.abc import Iterator, Sequence

from shardline.bench.report.table import Table, number
from shardline.plan.layouts import Estimator, Layout
from shardline.plan.verdict import MIB
from shardline_cluster.model.specs import describe_runner
from shardline_cluster.sizing.nodes import GIB
from shardline_core.settings import ModelSettings
from shardline_workers.checkpoints.schemes import SCHEMES
from shardline_workers.kv_cache.spec import PagedLatent
from shardline_workers.models.sharding import Shard

PASSED_ON = ("revision", "model_impl", "dtype", "kv_dtype", "max_running", "step_tokens", "gpu_memory_utilization")
TURING = (7, 5)
NEWEST_COMPILED = (9, 0)


def table(model: str, estimator: Estimator, layouts: Sequence[Layout], count: int, users: int | None) -> Table:
    sizes, card, spec = Shard(estimator.spec.weights.architecture), estimator.card, estimator.spec
    others = sizes.vocabulary_weights + sizes.router_weights - sizes.derived_weights
    weights = f"{number((sizes.layer_weights + others) / 1e9)} billion weights"
    if sizes.expert_share < 1:
        weights += f", {number((sizes.active_layer_weights + others) / 1e9)} active"
    bandwidth = f"{card.gigabytes_per_second:,.0f} GB/s" if card.gigabytes_per_second else "no --gpu-bandwidth"
    title = (
        f"Estimates for {model} ({weights}), "
        + (f"for {users:,} user(s) on {card.name}" if users else f"on {count:,} x {card.name}")
        + f"\nEach GPU: {card.mebibytes / 1024:.1f} GiB, of which {estimator.room.usable_bytes / GIB:.1f} are usable; "
        f"{bandwidth}; the {spec.backend} back end in {spec.weights.dtype}"
        + f", with {spec.weights.kv_dtype} KV"
        * (spec.weights.kv_dtype != "auto")
    )
    staged = any(layout.pp > 1 for layout in layouts)
    headers = ["scheme", "TP", *["PP"] * staged, "weights\nGiB", "largest\nshard GiB", "fits", "replicas", "GPUs"]
    headers += ["KV tokens\na replica", f"users at\n{estimator.context:,}", "limited by"]
    headers += ["tok/s\nalone", "tok/s\nper user", "total\ntok/s"]
    return Table(title, headers, [_row(layout, staged) for layout in layouts])


def _row(layout: Layout, staged: bool) -> list[str]:
    cells = [layout.scheme, str(layout.tp), *[str(layout.pp)] * staged]
    cells += [number(layout.weight_bytes / GIB), number(layout.rank_weight_bytes / GIB)]
    if not layout.fits:
        return [*cells, "no"]
    counts = (f"{each:,}" for each in (layout.replicas, layout.gpus, layout.kv_tokens, layout.users))
    speeds = map(number, (layout.single_tps, layout.user_tps, layout.total_tps))
    return [*cells, "yes", *counts, layout.limited_by or "", *speeds]


def describe_stages(layout: Layout) -> str:
    return "\n".join(
        f"Stage {index}: layers {stage.first_layer} to {stage.first_layer + stage.layers - 1} on {layout.tp} GPU(s), "
        f"with {number(stage.rank_weight_bytes / GIB)} GiB of weights on each"
        for index, stage in enumerate(layout.stages, 1)
    )


def serve_command(
    settings: ModelSettings, layout: Layout, quantize: bool, max_model_len: int | None, node_gpus: int
) -> str:
    model = "MODEL" if settings.model_config else settings.public_model
    flags: dict[str, object] = {"tp": layout.tp, "pp": layout.pp, "replicas": layout.replicas}
    flags = {name: value for name, value in flags.items() if value != 1}
    flags |= {
        "quantize": layout.scheme if quantize and layout.scheme != "none" else None,
        "max_model_len": max_model_len,
    }
    usual = ModelSettings()
    flags |= {name: value for name in PASSED_ON if (value := getattr(settings, name)) != getattr(usual, name)}
    flags["hf_overrides"] = settings.hf_overrides and json.dumps(settings.hf_overrides)
    flags["ray_address"] = layout.gpus > node_gpus and "auto"
    words = (word for name, value in flags.items() if value for word in ("--" + name.replace("_", "-"), str(value)))
    return shlex.join(["shardline", "serve", model, *words])


def notes(estimator: Estimator, layouts: Sequence[Layout]) -> Iterator[str]:
    card, spec, fitting = estimator.card, estimator.spec, [layout for layout in layouts if layout.fits]
    yield (
        "These are estimates. A speed is the most that memory bandwidth allows with every context full. Arithmetic, "
        "prefill and the traffic between GPUs all lower it: measure with `shardline bench --find-capacity`."
    )
    if tight := [each for each in layouts if not each.fits and each.rank_weight_bytes < estimator.room.usable_bytes]:
        first = tight[0]
        stages = f" and PP {first.pp}" * (first.pp > 1)
        yield (
            f"The weights of {first.scheme} at TP {first.tp}{stages} fit, but not with the KV cache and "
            f"{first.rank_workspace_bytes / GIB:.1f} GiB of workspace on each GPU. A lower --step-tokens or "
            "--max-running needs less workspace, and a higher --gpu-memory-utilization gives more room."
        )
    if spec.weights.architecture.eager:
        yield f"{describe_runner(spec.weights.architecture)}. It runs op by op, and will be well below these speeds."
    elif estimator.dequantizes:
        yield (
            f"The {card.name} is too old for the CUDA kernels. Plain torch serves in {spec.weights.dtype}, op by op, "
            "with no graphs and with one attention call for each user, so it will be well below these speeds."
        )
        names = {layout.scheme for layout in fitting}
        if names - {"none"}:
            yield "There, quantizing saves memory and costs speed: each step widens every matrix. The speeds count it."
        if names - {scheme.name for scheme in SCHEMES}:
            yield (
                "Zero points and GGUF's K-quants take several times as long to widen, and a weight of 5 or 6 bits "
                "takes a whole byte. Neither is counted."
            )
    caches = Shard(spec.weights.architecture).caches
    if any(isinstance(cache, PagedLatent) for cache in caches) and any(layout.tp > 1 for layout in fitting):
        yield (
            "Every rank holds the whole of latent attention's cache for its layers, so TP does not divide it as it "
            "does the weights. PP does."
        )
    if fitting and (state := fitting[0].state_bytes_per_sequence):
        yield (
            f"Each user, and each cached snapshot, also takes {number(state / MIB)} MiB of recurrent state. That has "
            "a pool of its own beside the KV tokens, and `limited by` calls either pool KV."
        )
    if card.capability < TURING:
        yield f"The {card.name} needs torch's CUDA 12.6 build. Those for later CUDA versions hold no code for it."
    if card.capability > NEWEST_COMPILED:
        yield "The CUDA kernels have not been compiled for so new a GPU."
    if any(layout.limited_by == "--max-running" for layout in fitting):
        yield f"A replica runs {spec.max_running} users at once, and its KV cache would hold more. See --max-running."
    if any(layout.tp > estimator.node_gpus for layout in fitting):
        yield (
            f"A TP size above {estimator.node_gpus} (--gpus-per-node) spans nodes, and is much slower than its speeds "
            "say: every layer then waits for the network twice. A pipeline does so once for each stage."
        )
