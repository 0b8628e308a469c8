"""Fills a skeleton from a checkpoint, with transformers' own conversions of names and layouts."""

import contextlib
import math
import re
from collections import defaultdict
from collections.abc import Iterator
from concurrent.futures import CancelledError
from functools import partial
from typing import Any

import torch
from torch import Tensor
from transformers.conversion_mapping import get_model_conversion_mapping
from transformers.core_model_loading import convert_and_load_state_dict_in_model
from transformers.modeling_utils import LoadStateDictConfig
from transformers.utils import logging as transformers_logging

from shardline_core.errors import SetupError, shorten
from shardline_core.storage.pool import Pool
from shardline_workers.checkpoints.formats.checkpoint import Checkpoint, dummy_checkpoint
from shardline_workers.checkpoints.formats.safetensors_file import DERIVED
from shardline_workers.checkpoints.loader import OnProgress, Progress
from shardline_workers.checkpoints.opening import TRAINING_HEAD, WRAPPERS, _some, read_index
from shardline_workers.checkpoints.sources.pinned import Dummy
from shardline_workers.checkpoints.weights import Weights
from shardline_workers.eager.tensor_parallel import Sharder

LAYER = re.compile(r".*?\.(\d{1,9})\.")


def load_model(weights: Weights, model: Any, unused: list[str], sharder: Sharder, on_progress: OnProgress) -> None:
    """Loads one layer at a time, and cuts it before it reads the next, so that a rank never holds the whole model.

    `unused` has the prefixes of the modules that need no weights: the towers, and other stages' layers.
    """
    progress, dtype = Progress(on_progress), getattr(torch, weights.dtype)
    conversions: Any = get_model_conversion_mapping(model)
    config = LoadStateDictConfig(dtype=dtype, dtype_plan=model._get_dtype_plan(dtype), weight_mapping=conversions)
    missing = {name for name in model.state_dict() if not name.startswith(tuple(unused))}
    _compute_buffers(model)
    with contextlib.ExitStack() as cleanup, Pool(weights.source.concurrency, progress.report) as pool:

        def on_bytes(done: int, total: int) -> None:
            if pool.stop.is_set():
                raise CancelledError
            progress.enter("downloading", done, total)

        if isinstance(source := weights.source, Dummy):
            checkpoint = _random_checkpoint(model)
        else:
            checkpoint = pool.run(
                partial(read_index, source, weights.architecture, cleanup, on_bytes, pool.stop, weights.dtype)
            )
        cleanup.enter_context(_no_progress_bar())
        layers = defaultdict[str, list[str]](list)
        read = [name for name in checkpoint.tensors if not name.startswith(tuple(unused))]
        for name in read:
            layers[layer[0] if (layer := LAYER.match(name)) else ""].append(name)
        progress.enter("loading", 0, sum(checkpoint.cost(name, *_extent(checkpoint, name)) for name in read))
        for names in layers.values():
            tensors = {WRAPPERS.sub("", name): each for name, each in _read(checkpoint, names, pool, progress).items()}
            if isinstance(source, Dummy):
                tensors = {name: each.view(model.get_parameter_or_buffer(name).shape) for name, each in tensors.items()}
            report, _ = pool.run(partial(convert_and_load_state_dict_in_model, model, tensors, config))
            del tensors
            _check_report(checkpoint.what, model, report)
            missing &= report.missing_keys
            sharder.cut(only_loaded=True)
        progress.report()
    model.tie_weights(missing_keys=missing, recompute_mapping=False)
    stored = model.state_dict()
    if lacking := [
        name for name in stored if not name.startswith(tuple(unused)) and (name in missing or stored[name].is_meta)
    ]:
        raise SetupError(f"{checkpoint.what} lacks the tensor {_some(lacking)}, which its config calls for.")


def _compute_buffers(model: Any) -> None:
    """Gives values to what no checkpoint stores, such as RoPE's frequencies. Parameters stay on the meta device."""
    for module in model.modules():
        for name, buffer in module.named_buffers(recurse=False):
            setattr(module, name, torch.zeros_like(buffer, device="cpu"))
    model.initialize_weights()


def _random_checkpoint(model: Any) -> Checkpoint:
    tensors = {name: each for name, each in model.state_dict().items() if each.is_floating_point()}
    tied = model.all_tied_weights_keys
    flat = {name: each.flatten(0, -2) if each.ndim > 1 else each.view(-1) for name, each in tensors.items()}
    return dummy_checkpoint({name: tuple(each.shape) for name, each in flat.items() if name not in tied})


def _extent(checkpoint: Checkpoint, name: str) -> tuple[range, range]:
    rows, *rest = checkpoint.tensors[name].shape or (1,)
    return range(rows), range(math.prod(rest))


def _read(checkpoint: Checkpoint, names: list[str], pool: Pool, progress: Progress) -> dict[str, Tensor]:
    stored = checkpoint.tensors
    tensors = {name: torch.empty(stored[name].shape, dtype=getattr(torch, stored[name].dtype)) for name in names}

    def read(run: tuple[str, range]) -> int:
        name, rows = run
        every_row, columns = _extent(checkpoint, name)
        own = tensors[name].view(len(every_row), len(columns))[rows.start : rows.stop]
        own.copy_(checkpoint.read(name, rows).reshape(own.shape))
        return checkpoint.cost(name, rows, columns)

    runs = ((name, rows) for name in names for rows in checkpoint.runs(name, *_extent(checkpoint, name)))
    for cost in pool.map(read, runs):
        progress.done += cost
    return tensors


def _check_report(what: str, model: Any, report: Any) -> None:
    for name, found, expected in sorted(report.mismatched_keys):
        raise SetupError(
            f"{what}: the tensor {name} has the shape {list(found)}; the config calls for {list(expected)}."
        )
    for name in sorted(report.conversion_errors):
        raise SetupError(f"{what}: the tensors that make up {shorten(name)} are missing, or have the wrong shapes.")
    if extra := [name for name in sorted(report.unexpected_keys) if not _is_unused(name, model)]:
        raise SetupError(f"{what} has the tensor {_some(extra)}, which its config has no place for.")


def _is_unused(name: str, model: Any) -> bool:
    """Tells whether a tensor is derived from the config, or is for training or for multi-token prediction."""
    config, layer = model.config.get_text_config(), LAYER.match(name)
    drafts = getattr(config, "num_nextn_predict_layers", None) or 0
    if drafts and layer and 0 <= int(layer[1]) - config.num_hidden_layers < drafts:
        return True
    ignored = any(re.search(pattern, name) for pattern in model._keys_to_ignore_on_load_unexpected or ())
    return ignored or bool(DERIVED.fullmatch(name) or TRAINING_HEAD.fullmatch(name))


@contextlib.contextmanager
def _no_progress_bar() -> Iterator[None]:
    previous = transformers_logging.set_tqdm_hook(lambda make, args, kwargs: make(*args, **kwargs | {"disable": True}))
    try:
        yield
    finally:
        transformers_logging.set_tqdm_hook(previous)
