"""Reads a GGUF file as a checkpoint, and undoes what llama.cpp's converter does to the tensors' numbers and order."""

import re
from collections.abc import Callable, Sequence
from typing import NamedTuple

import numpy as np
import torch
from numpy.typing import NDArray
from torch import Tensor

from shardline_core.errors import SetupError
from shardline_core.storage.file import Readable
from shardline_kernels.quantized import Quantized
from shardline_workers.checkpoints.formats.checkpoint import Checkpoint, LazyTensor, QuantizedReader, Tile, as_rows
from shardline_workers.checkpoints.formats.grid import block_rows
from shardline_workers.checkpoints.gguf.blocks import LAYOUTS, decode, reorder_columns
from shardline_workers.checkpoints.gguf.config import ROPE_TENSORS, scheme_of
from shardline_workers.checkpoints.gguf.families import GGUF_FAMILIES
from shardline_workers.checkpoints.gguf.families.family import GgufFamily
from shardline_workers.checkpoints.gguf.header import FLOATS, TensorInfo, read_header
from shardline_workers.checkpoints.gguf.names import model_tensors
from shardline_workers.models.architecture import Architecture
from shardline_workers.models.specs.attention import Attention
from shardline_workers.models.specs.recurrent import GatedDeltaNet

RUN_BYTES_DIVISOR = 8  # a run grows as it is unpacked, and should still fit the CPU's cache
GAP_BYTES = 1 << 16  # rows that lie closer than this are read together
PLAIN = GgufFamily("", lambda *_: {})  # for an unknown architecture, which --model-config permits
TILED_ROWS = re.compile(r"linear_attn\.(?:(in_proj_(?:qkv|z)|conv1d)\.weight|in_proj_[ab]\.weight|A_log|dt_bias)")

Order = NDArray[np.intp]


class Undoing(NamedTuple):
    """Says what turns a stored tensor back into the model's."""

    rows: Order | None = None  # the stored place of each of the model's rows
    columns: Order | None = None  # and of each of its runs of columns, which are equally wide
    numbers: Callable[[Tensor], Tensor] | None = None


def gguf_checkpoint(what: str, files: Sequence[Readable], model: Architecture) -> Checkpoint:
    header = read_header(files)
    checkpoint, kind = Checkpoint(what, scheme=scheme_of(header)), str(header.metadata.get("general.architecture"))
    family, listed = GGUF_FAMILIES.get(kind, PLAIN), header.metadata.get(f"{kind}.nextn_predict_layers")
    drafts, entries = listed if isinstance(listed, int) else model.draft_layers, dict[str, TensorInfo]()
    for stored, whole in header.tensors.items():
        named = model_tensors(stored, whole, model, drafts, family.fused_up)
        for name, entry in () if stored in ROPE_TENSORS else named:
            if entries.setdefault(name, entry) is not entry:
                raise SetupError(f"{what} has the tensor {name} twice: also in {stored}.")
    for name in [name for name in entries if name.endswith(".k_b_proj.weight")]:
        values, joined = name.replace(".k_b_", ".v_b_"), name.replace(".k_b_", ".kv_b_")
        if values in entries and joined not in entries:
            checkpoint.tensors[joined] = _joined_heads(entries.pop(name), entries.pop(values), f"{what}: {name}")
    for name, entry in entries.items():
        checkpoint.tensors[name] = _stored(entry, _undoing(name, entry, family, model))
    return checkpoint


def _undoing(name: str, entry: TensorInfo, family: GgufFamily, model: Architecture) -> Undoing:
    """A tensor whose shape is not the model's keeps its order, and is reported later."""
    layer, own = model.locate(name)
    mixer, height, undoing = layer and layer.mixer, entry.shape[0], Undoing()
    if name.endswith(".A_log"):
        undoing = Undoing(numbers=lambda rates: rates.neg().log())
    elif name.endswith("norm.weight") and model.norm_offset and own != "linear_attn.norm.weight":
        undoing = Undoing(numbers=lambda factors: factors - model.norm_offset)
    if family.permuted and isinstance(mixer, Attention) and own.startswith(("self_attn.q_proj.", "self_attn.k_proj.")):
        fits = height in (mixer.query_axis.size, mixer.kv_axis.size)
        return Undoing(np.arange(height).reshape(-1, mixer.head_dim // 2, 2).swapaxes(1, 2).ravel() if fits else None)
    if not (family.tiled and isinstance(mixer, GatedDeltaNet) and mixer.key_heads < mixer.value_heads):
        return undoing
    heads = np.arange(mixer.value_heads).reshape(-1, mixer.key_heads).T.ravel()
    if own == "linear_attn.out_proj.weight" and entry.shape[1:] == (mixer.value_axis.size,):
        return Undoing(columns=heads)
    if tiled := TILED_ROWS.fullmatch(own):  # the values' rows come last
        each = mixer.value_dim if tiled[1] else 1
        if (first := height - len(heads) * each) >= 0:
            values = (heads[:, None] * each + np.arange(each)).ravel()
            return undoing._replace(rows=np.concatenate([np.arange(first), first + values]))
    return undoing


def _stored(entry: TensorInfo, undoing: Undoing) -> LazyTensor:
    """Describes how to read a tensor."""
    height, floats, order = entry.shape[0], FLOATS.get(entry.type.name), undoing.columns
    row_bytes, width = entry.nbytes // height, entry.size // height
    step = block_rows(row_bytes * (1 if floats else RUN_BYTES_DIVISOR))

    def cost(rows: range, _: range | None = None) -> int:
        return len(rows) * row_bytes

    def blocks(raw: NDArray[np.uint8]) -> Quantized:
        return decode(entry.type, raw) if order is None else reorder_columns(decode(entry.type, raw), order)

    def read(rows: range, columns: range) -> Quantized:
        return blocks(_raw(entry, rows, undoing.rows)).columns(columns.start, columns.stop)

    def numbers(rows: range) -> Tensor:
        data = _numbers(entry, _raw(entry, rows, undoing.rows))
        data = data if order is None else data.unflatten(1, (len(order), -1))[:, order].flatten(1)
        return undoing.numbers(data.float()) if undoing.numbers else data

    if not floats and len(entry.shape) != 2:
        return LazyTensor(entry.type.name, entry.shape, [])
    if floats or (order is not None and width // len(order) % LAYOUTS[entry.type.name].group):  # it would cut groups
        tile = Tile(range(height), range(width), step, numbers, cost)
        return LazyTensor(floats if floats and not undoing.numbers else "float32", entry.shape, [tile])
    reader = QuantizedReader(lambda: blocks(np.empty((0, row_bytes), np.uint8)), read, cost)
    return reader.as_tensor((height, width), step)


def _joined_heads(keys: TensorInfo, values: TensorInfo, what: str) -> LazyTensor:
    """Makes kv_b_proj of the keys' [heads, rank, key_dim] and the values' [heads, value_dim, rank].

    The two are quantized along different axes, so the result is floats, as which the model multiplies it anyway.
    """
    if len(keys.shape) != 3 or len(values.shape) != 3 or keys.shape[:2] != values.shape[::2]:
        raise SetupError(f"{what} has the shape {list(keys.shape)}, and v_b_proj beside it {list(values.shape)}.")
    (heads, rank, _), head_rows = keys.shape, keys.shape[2] + values.shape[1]

    def own(entry: TensorInfo, span: range) -> Tensor:
        rows = _raw(entry, span, None).reshape(len(span) * entry.shape[1], -1)
        return _numbers(entry, rows).float().reshape(len(span), *entry.shape[1:])

    def read(rows: range) -> Tensor:
        span = range(rows.start // head_rows, -(-rows.stop // head_rows))
        whole = torch.cat([own(keys, span).mT, own(values, span)], 1).flatten(0, 1)
        return whole[rows.start % head_rows :][: len(rows)]

    def cost(rows: range) -> int:
        return (keys.nbytes + values.nbytes) * len(rows) // (heads * head_rows)

    step = head_rows * block_rows(RUN_BYTES_DIVISOR * head_rows * rank)
    tile = Tile(range(heads * head_rows), range(rank), step, read, cost)
    return LazyTensor("float32", (heads * head_rows, rank), [tile])


def _numbers(entry: TensorInfo, raw: NDArray[np.uint8]) -> Tensor:
    floats = FLOATS.get(entry.type.name)
    return as_rows(raw, floats, len(raw)) if floats else decode(entry.type, raw).dequantize()


def _raw(entry: TensorInfo, rows: range, order: Order | None) -> NDArray[np.uint8]:
    """Reads some of the model's rows, as [rows, bytes of a row]."""
    row_bytes = entry.nbytes // entry.shape[0]

    def run(start: int, stop: int) -> NDArray[np.uint8]:
        return entry.file.read(entry.offset + start * row_bytes, (stop - start) * row_bytes).reshape(-1, row_bytes)

    if order is None:
        return run(rows.start, rows.stop)
    places, out = order[rows.start : rows.stop], np.empty((len(rows), row_bytes), np.uint8)
    ascending = places.argsort()
    for near in np.split(ascending, 1 + np.flatnonzero((np.diff(places[ascending]) - 1) * row_bytes > GAP_BYTES)):
        first = int(places[near[0]])
        out[near] = run(first, int(places[near[-1]]) + 1)[places[near] - first]
    return out
