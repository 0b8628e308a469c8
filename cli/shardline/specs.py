"""Fits a pinned model to a replica's share of the machines."""

import logging

from msgspec.structs import replace

from shardline.resolve import Model
from shardline.settings import ModelSettings
from shardline_cluster.sizing import Share, size_cache
from shardline_workers.errors import SetupError
from shardline_workers.spec import ReplicaSpec
from shardline_workers.weights.schemes import AUTO

log = logging.getLogger("shardline")


def replica_spec(settings: ModelSettings, model: Model, share: Share) -> ReplicaSpec:
    weights = replace(model.weights, device="cuda" if share.gpu else "cpu")
    if not share.gpu and weights.scheme.layers and weights.scheme.layers.floating:
        raise SetupError("--quantize fp8 needs a GPU, and this replica runs on the CPU. Use int8.")
    if weights.scheme is AUTO:
        from shardline.calibrate import calibrate

        kv_tokens = settings.kv_cache_tokens or settings.max_model_len
        weights = calibrate(weights, model.tokenizer_folder, share, settings.backend, kv_tokens)
    if weights.scheme.layers:
        log.info("Quantizing to %s", weights.scheme.describe())
    tokens, length = size_cache(weights, share.replica_memory_bytes, settings.kv_cache_tokens, settings.max_model_len)
    return ReplicaSpec(
        weights=weights,
        kv_cache_tokens=tokens,
        max_model_len=length,
        max_running=settings.max_running,
        step_tokens=settings.step_tokens,
        prefill_seconds=settings.prefill_seconds,
        backend=settings.backend,
        threads=share.threads,
        spin=share.spin,
    )
