"""Chooses the weights and the cache of the draft model that --speculate names."""

import logging

from msgspec.structs import replace

from shardline_cluster.model.resolve import Model
from shardline_core.hashing import BLOCK_TOKENS
from shardline_core.settings import ModelSettings
from shardline_workers.checkpoints.schemes import AUTO, parse_scheme
from shardline_workers.checkpoints.weights import Weights
from shardline_workers.engine.spec import ReplicaSpec

log = logging.getLogger("shardline")

CACHE_SHARE = 0.5  # of the bytes of the model's own weights, which a draft model's cache may take
CACHE_TOKENS = 4096, 65536  # the least and the most
CATCH_UP_TOKENS = 32  # a draft model's chunk of a prompt takes about as long as so many of the model's tokens


def draft_spec(settings: ModelSettings, model: Model, spec: ReplicaSpec) -> ReplicaSpec | None:
    """Describes the draft model for a replica, whose `spec` has its device and limits but not yet its sizes."""
    if not spec.speculate or not (weights := _draft_weights(settings, model, spec.weights)):
        return None
    weights = replace(weights, architecture=replace(weights.architecture, vision=None), pp=1)  # in the last stage
    least, most = CACHE_TOKENS
    tokens = min(max(int(CACHE_SHARE * spec.weights.estimated_bytes) // weights.kv_bytes_per_token, least), most)
    tokens = min(tokens, settings.kv_cache_tokens or most)
    tokens += -tokens % BLOCK_TOKENS
    split = weights.cache_split(settings.max_model_len)
    chunk = CATCH_UP_TOKENS * spec.weights.estimated_bytes // weights.estimated_bytes
    return replace(
        spec,
        weights=weights,
        kv_cache_tokens=tokens,
        max_model_len=min(split.context(tokens), weights.architecture.max_positions),
        cache_split=split,
        step_tokens=min(spec.step_tokens, max(chunk, spec.least_chunk, spec.max_running)),
        prefill_seconds=0.0,
        speculate=False,
    )


def _draft_weights(settings: ModelSettings, model: Model, served: Weights) -> Weights | None:
    """A draft only has to be quick and close, so another model is held in int8, and the served one in int4."""
    if model.draft:
        own = model.draft.weights
        scheme = own.scheme if model.draft.quantized else parse_scheme("int8")
        dtype = served.dtype if served.device == "cuda" else own.dtype  # a GPU's kernels take one
        return replace(own, scheme=scheme, dtype=dtype, tp=served.tp, device=served.device, kv_dtype=served.kv_dtype)
    if settings.speculate != "self":
        return None
    if model.quantized or served.scheme is AUTO or (served.scheme.layers and served.scheme.layers.bits <= 4):
        log.warning("--speculate self needs unquantized weights, served in over 4 bits. Only seen text gives drafts")
        return None
    return replace(served, scheme=parse_scheme("int4-32"))
