"""Fits a pinned model to a replica's share of the machines, or refuses it before anything is loaded."""

import dataclasses
import logging
import os
from typing import NamedTuple

import psutil
from msgspec.structs import replace

from shardline_cluster.model.drafts import draft_spec
from shardline_cluster.model.resolve import Model
from shardline_cluster.sizing.gpus import GpuCapacity
from shardline_cluster.sizing.nodes import Node, Share, size_cache
from shardline_core.errors import SetupError
from shardline_core.hashing import BLOCK_TOKENS
from shardline_core.settings import ModelSettings
from shardline_kernels.gpu import KERNEL_CAPABILITY, Gpu, describe_gpu, local_gpu_ids
from shardline_workers.checkpoints.schemes import AUTO
from shardline_workers.engine.spec import ReplicaSpec
from shardline_workers.models.architecture import Architecture
from shardline_workers.models.families import OVERFLOW_FLOAT16

log = logging.getLogger("shardline")


class Defaults(NamedTuple):
    max_running: int
    step_tokens: int


def local_node(device: str = "cpu", ranks: int = 1) -> Node:
    """Describes this machine without Ray, with the GPUs that a replica would take: the first visible ones."""
    gpus = () if device == "cpu" else tuple(map(describe_gpu, local_gpu_ids()[:ranks]))
    return Node(len(os.sched_getaffinity(0)), psutil.virtual_memory().available, gpus)


def device_defaults(settings: ModelSettings, share: Share) -> Defaults:
    """Returns the default batch limits. The reference back end gains little from large steps, even on a GPU."""
    fast = share.gpu and share.gpu.capability >= KERNEL_CAPABILITY and settings.backend != "reference"
    return Defaults(256, 4096) if fast else Defaults(64, 512)


def replica_spec(settings: ModelSettings, model: Model, share: Share) -> ReplicaSpec:
    """Chooses a replica's back end, quantization scheme, KV cache size and context length."""
    defaults = device_defaults(settings, share)
    if model.weights.architecture.encoder:  # no stream waits for its steps, and each thread needs a band of rows
        defaults = Defaults(256, max(defaults.step_tokens, 1024, 64 * share.threads))
    spec = ReplicaSpec(
        weights=model.weights,
        kv_cache_tokens=0,  # these two are sized last
        max_model_len=0,
        max_running=settings.max_running or defaults.max_running,
        step_tokens=settings.step_tokens or defaults.step_tokens,
        prefill_seconds=settings.prefill_seconds,
        backend=settings.backend,
        threads=share.threads,
        spin=share.spin,
        speculate=settings.speculate != "off" and not model.weights.architecture.eager and not model.pooling,
    )
    if model.weights.architecture.eager:
        spec = _for_eager(spec, settings, bool(share.gpu))
    spec = _on_gpu(spec, settings, share.gpu) if share.gpu else _on_cpu(spec)
    spec = replace(spec, draft=draft_spec(settings, model, spec))
    share = _without_draft(share, spec)
    if model.pooling:
        settings = _pooling_lengths(settings, model, spec)
    if model.weights.architecture.encoder:
        spec = replace(spec, measure_kv=False, shrink_context=False)
    weights, asked = spec.weights, (settings.kv_cache_tokens, settings.max_model_len)
    room = GpuCapacity.of(share.gpu, spec, settings.max_model_len) if share.gpu else None

    def size() -> tuple[int, int]:
        return room.size_cache(weights, *asked) if room else size_cache(weights, share.replica_memory_bytes, *asked)

    split = weights.cache_split(settings.max_model_len)
    if weights.scheme is AUTO:
        from shardline_cluster.model.auto_scheme import with_auto_scheme

        size()  # what cannot fit at its smallest is refused before minutes of measuring
        kv_tokens = settings.kv_cache_tokens or split.tokens_for(settings.max_model_len or 0)
        weights = with_auto_scheme(weights, model.tokenizer_folder, share, settings.backend, kv_tokens, room)
    if model.quantized:
        log.info("The weights are already quantized, as %s", weights.scheme.describe())
    elif weights.scheme.layers:
        log.info("Quantizing to %s", weights.scheme.describe())
    if weights.kv_dtype != "auto":
        log.info("The KV cache is %s", weights.kv_dtype)
    tokens, length = size()
    length = settings.max_model_len or min(length, model.text_tokens or length)
    return replace(spec, weights=weights, kv_cache_tokens=tokens, max_model_len=length, cache_split=split)


def _pooling_lengths(settings: ModelSettings, model: Model, spec: ReplicaSpec) -> ModelSettings:
    """Drops the lengths that mean nothing to a model that pools, as they may be meant for the server's other models.

    An encoder's cache holds one step, in which each sequence may leave a block nearly empty.
    """
    architecture, asked = model.weights.architecture, settings.max_model_len
    if asked and asked > architecture.max_positions:
        log.info(
            "--max-model-len %d is past the model's %d positions, so its own length holds",
            asked,
            architecture.max_positions,
        )
        asked = None
    if not architecture.encoder:
        return replace(settings, max_model_len=asked)
    length = asked or model.text_tokens
    blocks = (spec.step_tokens + length) // BLOCK_TOKENS + min(spec.max_running, spec.step_tokens) + 1
    return replace(settings, max_model_len=length, kv_cache_tokens=blocks * BLOCK_TOKENS)


def _without_draft(share: Share, spec: ReplicaSpec) -> Share:
    """Takes a draft model's memory out of what the model and its cache may use."""
    if share.gpu:
        gpu = dataclasses.replace(share.gpu, free_bytes=share.gpu.free_bytes - spec.draft_bytes(0))
        return dataclasses.replace(share, gpu=gpu)
    taken = sum(map(spec.draft_bytes, range(spec.weights.tp)))
    return dataclasses.replace(share, replica_memory_bytes=share.replica_memory_bytes - taken)


def _for_eager(spec: ReplicaSpec, settings: ModelSettings, on_gpu: bool) -> ReplicaSpec:
    """Refuses what the eager runner lacks, and says that it serves. Its back end only samples."""
    weights, model = spec.weights, spec.weights.architecture
    assert model.eager
    if weights.scheme.layers:
        model.require_native(f"be quantized to {weights.scheme.name}")
    if settings.deterministic:
        model.require_native("be --deterministic")
    log.info("%s", describe_runner(model))
    if weights.tp > 1 and not model.eager.can_shard:
        log.warning("With no TP plan, each of the %d ranks runs the whole model. --tp 1 is faster", weights.tp)
    if not on_gpu and (settings.dtype, weights.dtype) == ("auto", "float16"):
        log.info("Serving in float32, as torch's float16 is slow on most CPUs. --dtype float16 takes half the memory")
        spec = replace(spec, weights=replace(weights, dtype="float32"))
    return replace(spec, backend="reference" if on_gpu and spec.backend in ("auto", "cuda") else spec.backend)


def describe_runner(model: Architecture) -> str:
    if not model.eager:
        return f"Shardline's own kernels run the {model.family} family"
    return (
        f"The eager runner serves transformers' {model.eager.model_class}. It is slower than Shardline's own model "
        f"families, and lacks {', '.join(model.lacks[:-1])} and {model.lacks[-1]}"
    )


def _on_cpu(spec: ReplicaSpec) -> ReplicaSpec:
    if (layers := spec.weights.scheme.layers) and layers.floating and not spec.weights.scheme.imported:
        raise SetupError("--quantize fp8 needs a GPU, and this replica runs on the CPU. Use int8.")
    if spec.weights.kv_dtype == "fp8":
        raise SetupError("--kv-dtype fp8 needs a GPU, and this replica runs on the CPU. Use --kv-dtype int8.")
    if spec.backend == "cuda":
        raise SetupError("--backend cuda needs a GPU, and this replica runs on the CPU. Leave --backend out.")
    return spec


def _on_gpu(spec: ReplicaSpec, settings: ModelSettings, gpu: Gpu) -> ReplicaSpec:
    weights, backend = replace(spec.weights, device="cuda"), "cuda" if spec.backend == "auto" else spec.backend
    described = f"The {gpu.name} has compute capability {gpu.capability[0]}.{gpu.capability[1]}"
    if backend not in ("cuda", "reference"):
        raise SetupError(f"--backend {backend} runs on the CPU, and this replica runs on a GPU. Add --device cpu.")
    if not gpu.runs_torch:
        raise SetupError(
            f"{described}, and the installed torch has no code for it. Install a build that has, or use --device cpu."
        )
    overflows = weights.architecture.family in OVERFLOW_FLOAT16
    if overflows and settings.dtype == "float16":
        raise SetupError(
            f"On a GPU, {weights.architecture.family}'s activations overflow --dtype float16. Leave --dtype out."
        )
    if overflows and weights.dtype == "float16":  # the checkpoint's own
        weights = replace(weights, dtype="bfloat16")
    if gpu.capability < KERNEL_CAPABILITY:
        if settings.dtype == "bfloat16":
            raise SetupError(f"{described}, and --dtype bfloat16 needs 8.0. Use --dtype float16.")
        if spec.backend == "cuda":
            raise SetupError(f"{described}, and --backend cuda needs 8.0. Leave --backend out.")
        wide = settings.dtype == "float32" or (overflows and settings.dtype == "auto")
        weights, backend = replace(weights, dtype="float32" if wide else "float16"), "reference"
        log.warning(
            "%s, and the kernels need 8.0. The slower reference back end serves, in %s", described, weights.dtype
        )
    if settings.deterministic and backend != "cuda":
        raise SetupError(
            "--deterministic needs the cuda back end, and this replica runs on the reference. Leave it out."
        )
    return replace(
        spec,
        weights=weights,
        backend=backend,
        measure_kv=not settings.kv_cache_tokens,
        shrink_context=not (settings.kv_cache_tokens or settings.max_model_len),
        gpu_memory_utilization=settings.gpu_memory_utilization,
        enforce_eager=settings.enforce_eager or backend != "cuda",
        disable_pdl=settings.disable_pdl,
        deterministic=settings.deterministic,
    )
