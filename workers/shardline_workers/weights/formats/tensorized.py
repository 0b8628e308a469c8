"""Others' tensorizer files as a checkpoint: a serialized transformers model, or vLLM's ranks with fused projections."""

import math
import threading
from collections import defaultdict
from collections.abc import Callable
from functools import lru_cache, partial
from typing import NamedTuple

from torch import Tensor

from shardline_workers.errors import SetupError
from shardline_workers.models.architecture import Architecture
from shardline_workers.saves.manifest import ITEM_BYTES
from shardline_workers.weights.formats.checkpoint import FLOAT_TYPES, Checkpoint, Stored, Tile
from shardline_workers.weights.formats.grid import within
from shardline_workers.weights.formats.tensorizer_file import Entry, TensorizerFile

# What vLLM and transformers keep in a model beside its weights.
NOT_WEIGHTS = ("vllm_tensorized_marker", "inv_freq", "cos_sin_cache", "cos_cached", "sin_cached")
ATTENTION_SCALES = ("q_scale", "k_scale", "v_scale", "prob_scale")
CUT_BY_COLUMN = ("o_proj", "down_proj")
VOCABULARY = ("embed_tokens", "lm_head")
VOCABULARY_PADDING = 64


class Portion(NamedTuple):
    """Some rows of what one rank's file stores, and where they lie in one of the model's tensors."""

    name: str
    stored_rows: range
    first_row: int = 0
    first_column: int = 0


def tensorized_checkpoint(what: str, files: list[TensorizerFile], model: Architecture) -> Checkpoint:
    """`files` are in rank order."""
    checkpoint, tiles = Checkpoint(what), defaultdict[str, list[Tile]](list)
    locks, recent = defaultdict[str, threading.Lock](threading.Lock), lru_cache(2 * len(files))(TensorizerFile.read)

    def read_fused(file: TensorizerFile, name: str) -> Tensor:
        with locks[f"{file.what} {name}"]:  # its portions are asked for at about the same time, and it is read once
            return recent(file, name)

    for stored, entry in _weights(files).items():
        for rank, file in enumerate(files):
            portions = _portions(stored, entry, model, rank, files)
            load = partial(read_fused, file, stored) if "qkv_proj" in stored or "gate_up" in stored else None
            for portion in portions:
                tiles[portion.name].append(tile := _tile(portion, entry, load or partial(file.read, stored)))
                shape = (
                    (tile.rows.stop, tile.columns.stop) if len(entry.shape) == 2 else (tile.rows.stop, *entry.shape[1:])
                )
                checkpoint.tensors[portion.name] = Stored(entry.dtype, shape, tiles[portion.name])
    return checkpoint


def _weights(files: list[TensorizerFile]) -> dict[str, Entry]:
    """The first file's, which every other must have too."""
    first = files[0]
    weights = {
        name: entry for name, entry in first.entries.items() if not name.endswith(NOT_WEIGHTS + ATTENTION_SCALES)
    }
    for name, entry in weights.items():
        if entry.dtype not in FLOAT_TYPES:
            raise SetupError(
                f"The tensor {name} is {entry.dtype} in {first.what}. Supported: {', '.join(FLOAT_TYPES)}."
            )
        for file in files:
            own = file.entries.get(name)
            if own is None or (own.dtype, own.shape) != (entry.dtype, entry.shape):
                raise SetupError(f"The tensor {name} of {first.what} is missing or has another shape in {file.what}.")
            if not own.shape or not own.data or len(own.data) != math.prod(own.shape) * ITEM_BYTES[own.dtype]:
                raise SetupError(f"The tensor {name} in {file.what} has no data for its shape {list(own.shape)}.")
    return weights


def _portions(name: str, entry: Entry, model: Architecture, rank: int, files: list[TensorizerFile]) -> list[Portion]:
    """vLLM cuts evenly, pads the vocabulary, and copies a KV head when ranks outnumber them."""
    tp, height = len(files), entry.shape[0]
    module, _, kind = name.rpartition(".")
    layer = module.rpartition(".")[2]
    if layer == "qkv_proj":
        queries, kv = model.heads // tp * model.head_dim, max(1, model.kv_heads // tp) * model.head_dim
        copies = max(1, tp // model.kv_heads)
        if height != queries + 2 * kv or model.heads % tp:
            raise SetupError(
                f"The tensor {name} has {height} rows in {files[rank].what}, which does not fit the config at TP {tp}. "
                "Check --model-config, and that every rank's file is there."
            )
        q, k, v = (name.replace(layer, f"{letter}_proj") for letter in "qkv")
        portions = [
            Portion(q, range(queries), rank * queries),
            Portion(k, range(queries, queries + kv), rank // copies * kv),
            Portion(v, range(queries + kv, height), rank // copies * kv),
        ]
        return portions[:1] if rank % copies else portions
    if layer == "gate_up_proj":
        half = height // 2
        return [
            Portion(name.replace(layer, "gate_proj"), range(half), rank * half),
            Portion(name.replace(layer, "up_proj"), range(half, height), rank * half),
        ]
    if layer in VOCABULARY:
        padded = height * tp == model.vocab_size + -model.vocab_size % VOCABULARY_PADDING
        rows = range(min(height, model.vocab_size - rank * height) if padded else height)
        return [Portion(name, rows, rank * height)] if rows else []
    if layer in CUT_BY_COLUMN and kind == "weight":
        return [Portion(name, range(height), 0, rank * entry.shape[-1])]
    return [] if rank else [Portion(name, range(height))]


def _tile(portion: Portion, entry: Entry, load: Callable[[], Tensor]) -> Tile:
    """The file's hash covers a whole tensor, so no less can be read."""
    width = math.prod(entry.shape[1:])
    own = range(portion.first_row, portion.first_row + len(portion.stored_rows))
    size = len(own) * width * ITEM_BYTES[entry.dtype]

    def read(rows: range) -> Tensor:
        return load().view(-1, width)[portion.stored_rows.start :][within(rows, own)]

    return Tile(own, range(portion.first_column, portion.first_column + width), max(len(own), 1), read, lambda _: size)
