"""Reads a GGUF file as a checkpoint, with the model's tensor names and RoPE order, and one matrix for each expert."""

import re
from collections.abc import Iterator, Sequence

import numpy as np
from numpy.typing import NDArray
from torch import Tensor

from shardline_core.errors import SetupError
from shardline_core.storage.file import Readable
from shardline_kernels.quantized import Quantized
from shardline_workers.checkpoints.formats.checkpoint import Checkpoint, LazyTensor, QuantizedReader, Tile, as_rows
from shardline_workers.checkpoints.formats.grid import block_rows
from shardline_workers.checkpoints.gguf.blocks import decode
from shardline_workers.checkpoints.gguf.config import ROPE_TENSORS, scheme_of
from shardline_workers.checkpoints.gguf.families import GGUF_FAMILIES
from shardline_workers.checkpoints.gguf.header import FLOATS, TensorInfo, read_header
from shardline_workers.models.architecture import Architecture, Norms
from shardline_workers.models.axes import Heads

OUTER = {
    "token_embd": "model.embed_tokens",
    "output_norm": "model.norm",
    "output": "lm_head",
    "per_layer_token_embd": "model.embed_tokens_per_layer",
    "per_layer_model_proj": "model.per_layer_model_projection",
    "per_layer_proj_norm": "model.per_layer_projection_norm",
}
IN_LAYER = {
    "attn_output": "self_attn.o_proj",
    **{f"attn_{part}": f"self_attn.{part}_proj" for part in ("q", "k", "v", "qkv")},
    **{f"attn_{part}_norm": f"self_attn.{part}_norm" for part in "qk"},
    **{f"ffn_{part}": f"mlp.{part}_proj" for part in ("gate", "up", "down")},
    **{f"ffn_{part}_shexp": f"mlp.shared_expert.{part}_proj" for part in ("gate", "up", "down")},
    "ffn_gate_inp": "mlp.gate",
    "ffn_gate_inp_shexp": "mlp.shared_expert_gate",
    # Gemma 4's
    "pre_ffw_norm_2": "pre_feedforward_layernorm_2",
    **{f"post_ffw_norm_{number}": f"post_feedforward_layernorm_{number}" for number in (1, 2)},
    "inp_gate": "per_layer_input_gate",
    "proj": "per_layer_projection",
    "post_norm": "post_per_layer_input_norm",
}
VECTORS = {  # a layer's tensors that are no module's weight or bias
    "attn_sinks.weight": "self_attn.sinks",
    "exp_probs_b.bias": "mlp.gate.e_score_correction_bias",
    "layer_output_scale.weight": "layer_scalar",
    "ffn_gate_inp.scale": "router.scale",
    "ffn_down_exps.scale": "router.per_expert_scale",
}
LAYER = re.compile(r"blk\.(\d{1,9})\.(.+)")
EXPERTS = re.compile(r"ffn_(gate|up|down|gate_up)(?:_exps|\.(\d+))")  # all in one tensor, or in old files one each
RUN_BYTES_DIVISOR = 8  # a run grows as it is unpacked, and should still fit the CPU's cache


def gguf_checkpoint(what: str, files: Sequence[Readable], model: Architecture) -> Checkpoint:
    header = read_header(files)
    checkpoint = Checkpoint(what, scheme=scheme_of(header))
    family = GGUF_FAMILIES.get(str(header.metadata.get("general.architecture")))  # --model-config permits others
    permuted, fused_up = (family.permuted, family.fused_up) if family else (False, False)
    for stored_name, whole in header.tensors.items():
        for name, entry in () if stored_name in ROPE_TENSORS else _named(stored_name, whole, fused_up, model):
            interleaved = permuted and re.search(r"\.[qk]_proj\.", name)
            axis = model.output_axis(name.rpartition(".")[0]) if interleaved else None
            head = axis.head_dim if isinstance(axis, Heads) and axis.size == entry.shape[0] else 1
            stored = _stored(entry, head, model.norm_offset if name.endswith("norm.weight") else 0)
            if checkpoint.tensors.setdefault(name, stored) is not stored:
                raise SetupError(f"{what} has the tensor {name} twice: also in {stored_name}.")
    return checkpoint


def _named(stored: str, entry: TensorInfo, fused_up: bool, model: Architecture) -> Iterator[tuple[str, TensorInfo]]:
    """Yields the model's names for a GGUF tensor. An unknown name stays as it is, so that it can be reported."""
    module, _, last = stored.rpartition(".")
    if not (layer := LAYER.fullmatch(module)):
        yield f"{OUTER[module]}.{last}" if module in OUTER else stored, entry
        return
    parent, own, specs = f"model.layers.{layer[1]}", layer[2], model.layer_specs
    if int(layer[1]) >= len(specs):  # a layer for multi-token prediction is left out
        yield from [(stored, entry)] if int(layer[1]) >= len(specs) + model.draft_layers else ()
        return
    experts, count = EXPERTS.fullmatch(own), model.expert_count(f"{parent}.mlp")
    if vector := VECTORS.get(f"{own}.{last}"):
        yield f"{parent}.{vector}", entry
    elif norm := _norms(specs[int(layer[1])].norms).get(own):
        yield f"{parent}.{norm}.{last}", entry
    elif experts and experts[2]:
        yield f"{parent}.mlp.experts.{experts[2]}.{experts[1]}_proj.{last}", entry
    elif experts and len(entry.shape) == (2 if last == "bias" else 3) and entry.shape[0] == count:
        for index in range(count):
            one = entry._replace(offset=entry.offset + index * entry.nbytes // count, shape=entry.shape[1:])
            yield f"{parent}.mlp.experts.{index}.{experts[1]}_proj.{last}", one
    elif fused_up and own == "ffn_up":
        yield f"{parent}.mlp.gate_up_proj.{last}", entry
    elif own == "ffn_gate_inp_shexp":  # one row, which may be stored as a vector
        yield f"{parent}.{IN_LAYER[own]}.{last}", entry._replace(shape=(1, *entry.shape)[-2:])
    else:
        yield f"{parent}.{IN_LAYER[own]}.{last}" if own in IN_LAYER else stored, entry


def _norms(norms: Norms) -> dict[str, str | None]:
    """Names a layer's norms. In gpt-oss and GLM-4-MoE, post_attention_norm is the one before the feed-forward."""
    return {
        "attn_norm": norms.before_mixer,
        "post_attention_norm": norms.after_mixer or norms.before_feed_forward,
        "ffn_norm": norms.before_feed_forward,
        "post_ffw_norm": norms.after_feed_forward,
    }


def _stored(entry: TensorInfo, head: int, added: float) -> LazyTensor:
    """Describes how to read a tensor. `head` is the head size if its rows are interleaved for RoPE, or else 1.

    `added` is what the converter added to each number, as it does to Gemma's norms.
    """
    height, floats = entry.shape[0], FLOATS.get(entry.type.name)
    row_bytes, width = entry.nbytes // height, entry.size // height
    step = max(1, block_rows(row_bytes * (1 if floats else RUN_BYTES_DIVISOR)) // head) * head

    def raw(rows: range) -> NDArray[np.uint8]:
        start, stop = rows.start - rows.start % head, rows.stop + -rows.stop % head
        data = entry.file.read(entry.offset + start * row_bytes, (stop - start) * row_bytes)
        if head > 1:
            data = data.reshape(-1, head // 2, 2, row_bytes).swapaxes(1, 2)
        return data.reshape(-1, row_bytes)[rows.start - start : rows.stop - start]

    def cost(rows: range, _: range | None = None) -> int:
        return len(rows) * row_bytes

    def form() -> Quantized:
        return decode(entry.type, np.empty((0, row_bytes), np.uint8))

    def read(rows: range, columns: range) -> Quantized:
        return decode(entry.type, raw(rows)).columns(columns.start, columns.stop)

    def numbers(rows: range) -> Tensor:
        data = as_rows(raw(rows), FLOATS[entry.type.name], len(rows))
        return data.float() - added if added else data

    if floats:
        tile = Tile(range(height), range(width), step, numbers, cost)
        return LazyTensor("float32" if added else floats, entry.shape, [tile])
    if len(entry.shape) != 2:
        return LazyTensor(entry.type.name, entry.shape, [])
    return QuantizedReader(form, read, cost).as_tensor((height, width), step)
