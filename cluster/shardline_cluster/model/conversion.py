"""Writes a save with no server: one rank's shard at a time, so that a large model needs memory for only one."""

import dataclasses
import logging
import os
from collections.abc import Callable

import psutil
from msgspec.structs import replace

from shardline_cluster.model.calibration_text import CalibrationText
from shardline_cluster.model.resolve import Model, resolve_model
from shardline_cluster.sizing.nodes import Share
from shardline_core.errors import SetupError
from shardline_core.settings import ModelSettings
from shardline_core.storage.keys import KeyNeededError, WrongKeyError, read_key
from shardline_core.tokenizer.tokenizer import Tokenizer
from shardline_workers.checkpoints.calibration.cache import CalibrationCache
from shardline_workers.checkpoints.formats.manifest import Format
from shardline_workers.checkpoints.saves.target import (
    Saved,
    SaveRequest,
    ShardRecord,
    abandon_save,
    begin_save,
    finish_save,
)
from shardline_workers.checkpoints.schemes import AUTO
from shardline_workers.checkpoints.sources.side_files import TOKENIZER_FILES
from shardline_workers.checkpoints.weights import Weights

log = logging.getLogger("shardline")

OnProgress = Callable[[str, int, int], None]  # a description of the stage, the work done, and the total


def resolve_source(
    settings: ModelSettings, tokenizer: str | None, target_key_file: str | None, pickles: bool = False
) -> Model:
    """Resolves the model to convert. An encrypted source with no key of its own is tried with the target's."""
    try:
        return resolve_model(settings, tokenizer, pickles=pickles)
    except KeyNeededError as error:
        if target_key_file is None:
            raise SetupError(str(error).replace("--key-file", "--source-key-file")) from None
    try:
        return resolve_model(replace(settings, key_file=target_key_file), tokenizer)
    except WrongKeyError as error:
        raise SetupError(f"{str(error).removesuffix('.')} with --source-key-file.") from None


def convert_model(
    model: Model,
    target: str,
    format: Format,
    key_file: str | None,
    overwrite: bool,
    on_progress: OnProgress = lambda *_: None,
    calibration: tuple[CalibrationText, CalibrationCache] | None = None,
) -> tuple[Saved, str]:
    """Writes the model at `target`. Returns the save, and the name of its weights' scheme or dtype."""
    weights, threads, memory = model.weights, len(os.sched_getaffinity(0)), psutil.virtual_memory().available
    weights.architecture.require_native("be converted")
    if (needed := weights.estimated_bytes // weights.tp) > memory:
        raise SetupError(
            f"A shard takes {needed / 1e9:,.1f} GB, and {memory / 1e9:,.1f} GB of memory is free. "
            "Raise --tp: the save still loads at any TP size."
        )
    request = begin_save(target, format, key_file, overwrite, [weights.source])
    try:
        if not model.files.keys() & TOKENIZER_FILES:
            log.warning("The source has no tokenizer, so serving the save will need --tokenizer")
        if weights.scheme is AUTO:
            from shardline_cluster.model.auto_scheme import with_auto_scheme

            share = Share(threads, threads, False, memory * weights.tp)
            weights = with_auto_scheme(weights, model.tokenizer_folder, share, "auto", None)
        if calibration:
            from shardline_cluster.model.calibration import calibrated_weights

            tokenizer, chosen = Tokenizer.load(model.tokenizer_folder, ()), dataclasses.replace(model, weights=weights)
            weights = calibrated_weights(chosen, tokenizer, *calibration, on_progress)
        records = [_convert_shard(request, weights, rank, threads, on_progress) for rank in range(weights.tp)]
        saved = finish_save(request, weights, model.files, records)
    except BaseException:
        abandon_save(request)
        raise
    scheme = weights.scheme
    return saved, scheme.describe() if scheme.calibrated else scheme.name if scheme.layers else weights.dtype


def convert_adapter(
    settings: ModelSettings, target: str, format: Format, key_file: str | None, overwrite: bool
) -> Saved:
    """Writes a LoRA adapter at `target`. It is not sharded, because an adapter loads at any TP size."""
    import torch

    from shardline_workers.lora.files import find_adapter, read_contents, write_adapter

    if settings.quantize != "none":
        raise SetupError(
            "An adapter is not quantized, though it can serve over a quantized model. Leave --quantize out."
        )
    found = find_adapter(settings.model, settings.revision, settings.key_file)
    try:
        contents = read_contents(found.origin, found.names)
    except KeyNeededError as error:
        raise SetupError(str(error).replace("--key-file", "--source-key-file")) from None
    if settings.dtype != "auto":
        dtype = getattr(torch, settings.dtype)
        contents = contents._replace(tensors={name: each.to(dtype) for name, each in contents.tensors.items()})
    return write_adapter(found, contents, target, format, None if key_file is None else read_key(key_file), overwrite)


def _convert_shard(
    request: SaveRequest, weights: Weights, rank: int, threads: int, on_progress: OnProgress
) -> ShardRecord:
    from shardline_kernels.backends import available_backends, open_backend
    from shardline_workers.checkpoints.loader import load_weights
    from shardline_workers.checkpoints.saves.writer import write_shard
    from shardline_workers.models.decoder import build_model
    from shardline_workers.models.sharding import Shard

    backend = open_backend(available_backends()[0], 1, False)
    layers = build_model(Shard(weights.architecture, rank, weights.tp)).layers

    def show(stage: str, done: int, total: int) -> None:
        on_progress(f"Shard {rank + 1} of {weights.tp}: {stage}", done, total)

    load_weights(weights, layers, backend, threads, show)
    return write_shard(request, weights, layers, backend, show)
