"""Gives a checkpoint's tensors the model's names, and cuts those that are fused or stacked into its matrices."""

import math
import re
from bisect import bisect_left
from collections.abc import Iterator, Mapping, Sequence
from dataclasses import replace

import torch
from torch import Tensor

from shardline_core.errors import SetupError
from shardline_kernels.nibbles import Nibbles
from shardline_kernels.quantized import Quantized
from shardline_workers.checkpoints.formats.checkpoint import Checkpoint, LazyTensor, QuantizedReader, Tile
from shardline_workers.checkpoints.formats.names import model_name
from shardline_workers.models.architecture import Architecture
from shardline_workers.models.families import FAMILIES
from shardline_workers.models.families.family import Family
from shardline_workers.models.specs.feed_forward import MoE

STACKED = re.compile(r"(.*\.experts)\.((?:gate_)?up_proj|down_proj)(_bias)?")
STACKED_SUFFIXES = {  # what follows the name of a quantized stack, and that tensor's suffix in one module
    "": "weight",
    "_blocks": "weight",  # gpt-oss's, which are never transposed
    "_scales": "weight_scale",
    "_scale": "weight_scale",
    "_scale_inv": "weight_scale_inv",
    **{f"_{name}": name for name in ("weight_scale", "weight_scale_2", "input_scale", "activation_scale")},
}
STACKED_PART = re.compile(rf"(.*\.experts)\.((?:gate_)?up_proj|down_proj)({'|'.join(STACKED_SUFFIXES)})")

CONVOLUTION = re.compile(r".*\.(conv1d|conv)\.weight")  # torch stores one as [channels, 1, taps]


def fused_parts(module: str, model: Architecture, rows: int) -> Mapping[str, Sequence[int]]:
    """Returns the modules that are fused in a module of that many rows, each with its rows. Most are not fused.

    The parts of a mixer's module have the rows that the config gives them, whatever `rows` is.
    """
    if fused := model.fused.get(module):
        return fused.rows()
    parent, _, last = module.rpartition(".")
    q, k = (model.output_axis(f"{parent}.{each}_proj") if last == "qkv_proj" else None for each in "qk")
    if q and k and rows >= (values := q.size + k.size):
        cuts = {"q_proj": range(q.size), "k_proj": range(q.size, values), "v_proj": range(values, rows)}
    elif last == "gate_up_proj":
        cuts = {"gate_proj": range(rows // 2), "up_proj": range(rows // 2, rows)}
    else:
        return {module: range(rows)}
    return {f"{parent}.{name}": span for name, span in cuts.items()}


def normalize_tensors(checkpoint: Checkpoint, model: Architecture) -> None:
    """Renames, unstacks and splits a checkpoint's tensors. One that does not fit is left, to be reported by name."""
    tensors: dict[str, LazyTensor] = {}
    for stored_name, stored in checkpoint.tensors.items():
        for whole_name, whole in _unstacked(model_name(stored_name), stored, model):
            module, _, kind = whole_name.rpartition(".")
            if CONVOLUTION.fullmatch(whole_name) and len(whole.shape) == 3 and whole.shape[1] == 1:
                whole = replace(whole, shape=whole.shape[::2])
            if (fused := model.fused.get(module)) and kind in ("weight", "bias") and whole.shape[:1] != (fused.size,):
                raise SetupError(
                    f"{checkpoint.what}: the tensor {stored_name} has the shape {list(stored.shape)}; "
                    f"the config calls for {fused.size} rows."
                )
            parts = fused_parts(module, model, whole.shape[0]) if kind in ("weight", "bias") and whole.shape else {}
            views = {f"{name}.{kind}": _rows(whole, rows) for name, rows in parts.items()} if len(parts) > 1 else {}
            for name, view in (views or {whole_name: whole}).items():
                if tensors.setdefault(name, view) is not view:
                    raise SetupError(f"{checkpoint.what} has the tensor {name} twice: also in {stored_name}.")
    checkpoint.tensors = tensors


def unstack_quantized(checkpoint: Checkpoint, model: Architecture) -> None:
    """Gives each expert of a quantized stack the tensors of a module of its own. Biases stay stacked."""
    tensors = checkpoint.tensors
    parts = {name: part for name in tensors if (part := STACKED_PART.fullmatch(model_name(name)))}
    quantized = {part.group(1, 2) for part in parts.values() if part[3]}
    stored_as = {part.group(1, 2): _stored_as(part, tensors[key], model) for key, part in parts.items() if not part[3]}
    for key, part in ((key, each) for key, each in parts.items() if each.group(1, 2) in quantized):
        stored, count = tensors[key], model.expert_count(part[0])
        shared = math.prod(stored.shape) == 1 and len(stored.shape) < 2  # one scale for all the experts
        if not count or not (shared or (stored.shape[0] == count and 0 not in stored.shape)):
            continue
        del tensors[key]
        if len(stored.shape) == 4:
            stored = replace(stored, shape=(*stored.shape[:2], math.prod(stored.shape[2:])))
        family = stored_as.get(part.group(1, 2), FAMILIES[model.family])
        own = family._replace(transposed_experts=False) if part[3] in ("_blocks", "_scales") else family
        if len(stored.shape) == 1 and not shared:
            stored = replace(stored, shape=(count, 1))
        for index in range(count):
            name = f"{part[1]}.{index}.{part[2]}.{STACKED_SUFFIXES[part[3]]}"
            view = stored if shared else _expert(stored, index, own, part[2] == "gate_up_proj")
            if name in tensors:
                raise SetupError(f"{checkpoint.what} has the tensor {name} twice: also in {key}.")
            tensors[name] = view


def _unstacked(name: str, stored: LazyTensor, model: Architecture) -> Iterator[tuple[str, LazyTensor]]:
    """Yields each expert of a tensor that holds all of their weights or biases, or any other tensor as it is."""
    stack = STACKED.fullmatch(name)
    if not (stack and len(stored.shape) == (2 if stack[3] else 3) and 0 < stored.shape[0] == model.expert_count(name)):
        yield name, stored
        return
    family = _stored_as(stack, stored, model)
    for index in range(stored.shape[0]):
        own = _expert(stored, index, family, stack[2] == "gate_up_proj")
        yield f"{stack[1]}.{index}.{stack[2]}.{'bias' if stack[3] else 'weight'}", own


def _stored_as(name: re.Match[str], stack: LazyTensor, model: Architecture) -> Family:
    """Returns the model's family, having settled whether this stack is transposed. A square one is taken not to be."""
    family, (layer, _) = FAMILIES[model.family], model.locate(name[0])
    if family.transposed_experts is not None or not (layer and isinstance(moe := layer.feed_forward, MoE)):
        return family
    rows = model.hidden if name[2] == "down_proj" else 2 * moe.expert.width
    return family._replace(transposed_experts=stack.shape[1:2] != (rows,))


def _expert(stack: LazyTensor, index: int, family: Family, is_gate_up: bool) -> LazyTensor:
    """Returns one expert of a stack as a tensor of its own, which is read whole."""
    [whole] = [tile for tile in stack.tiles if index in tile.rows]
    transposed, own = family.transposed_experts and len(stack.shape) == 3, range(index, index + 1)
    shape = stack.shape[:0:-1] if transposed else stack.shape[1:]

    def read(rows: range) -> Tensor:
        data = whole.read(own).view(stack.shape[1], -1)
        data = data.T if transposed else data
        if not (is_gate_up and family.interleaved_experts):
            return data[rows.start : rows.stop].contiguous()
        gate, up = data[0::2], data[1::2]
        ups = slice(max(rows.start - len(gate), 0), max(rows.stop - len(gate), 0))
        return torch.cat([gate[rows.start : rows.stop], up[ups]]).contiguous()

    def cost(rows: range) -> int:
        return whole.cost(own) * len(rows) // shape[0]

    tile = Tile(range(shape[0]), range((*shape, 1)[1]), max(shape[0], 1), read, cost)
    return replace(stack, shape=shape, tiles=[tile])


def _rows(stored: LazyTensor, rows: Sequence[int]) -> LazyTensor:
    """Returns a view of some rows of a tensor. They ascend, in one run or in equal runs that are evenly spaced."""
    run = next((count for count, row in enumerate(rows) if row != rows[0] + count), 0)

    def span(own: range) -> range:
        return range(rows[own.start], rows[own.stop - 1] + 1) if own else own

    def picked(data: Tensor, own: range) -> Tensor:
        return data if len(data) == len(own) else data[torch.tensor(rows[own.start : own.stop]) - rows[own.start]]

    def cut(tile: Tile) -> Tile:
        return replace(
            tile,
            rows=range(bisect_left(rows, tile.rows.start), bisect_left(rows, tile.rows.stop)),
            step=run * max(1, tile.step // (rows[run] - rows[0])) if run else tile.step,
            read=lambda own: picked(tile.read(span(own)), own),
            cost=lambda own: tile.cost(span(own)),
        )

    def view(whole: QuantizedReader) -> QuantizedReader:
        def read(own: range, columns: range) -> Quantized | Nibbles:
            weight = whole.read(span(own), columns)
            if len(span(own)) == len(own):
                return weight
            wide = weight.widen() if isinstance(weight, Nibbles) else weight
            return wide.with_values(picked(wide.values, own), lambda _, plane: picked(plane, own))

        return QuantizedReader(whole.form, read, lambda own, columns: whole.cost(span(own), columns))

    tiles = [tile for tile in map(cut, stored.tiles) if tile.rows]
    quantized = stored.quantized and view(stored.quantized)
    return replace(stored, shape=(len(rows), *stored.shape[1:]), tiles=tiles, quantized=quantized)
