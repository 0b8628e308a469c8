"""Gives a GGUF file's tensors the names that transformers has for them, and cuts apart those that llama.cpp joins."""

import re
from collections.abc import Iterator

from shardline_workers.checkpoints.gguf.header import TensorInfo
from shardline_workers.models.architecture import Architecture, LayerSpec, Norms
from shardline_workers.models.specs.attention import Attention
from shardline_workers.models.specs.feed_forward import Mlp
from shardline_workers.models.specs.recurrent import GatedDeltaNet, Mamba2

Named = tuple[str, TensorInfo]

OUTER = {
    "token_embd": "model.embed_tokens",
    "output_norm": "model.norm",
    "token_embd_norm": "model.norm",  # LFM2's
    "output": "lm_head",
    "per_layer_token_embd": "model.embed_tokens_per_layer",
    "per_layer_model_proj": "model.per_layer_model_projection",
    "per_layer_proj_norm": "model.per_layer_projection_norm",
}
MTP = {
    **{f"nextn.{part}": f"mtp.{part}" for part in ("enorm", "hnorm", "eh_proj")},
    "nextn.shared_head_norm": "mtp.norm",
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
    # Latent attention's. k_b_proj and v_b_proj are then joined into kv_b_proj
    **{f"attn_{part}": f"self_attn.{part}_proj" for part in ("q_a", "q_b", "kv_b", "k_b", "v_b")},
    **{f"attn_{part}_a_norm": f"self_attn.{part}_a_layernorm" for part in ("q", "kv")},
    "attn_kv_a_mqa": "self_attn.kv_a_proj_with_mqa",
    "indexer.attn_q_b": "self_attn.indexer.wq_b",
    "indexer.attn_k": "self_attn.indexer.wk",
    "indexer.k_norm": "self_attn.indexer.k_norm",
    "indexer.proj": "self_attn.indexer.weights_proj",
    # Nemotron-H's
    "ffn_latent_down": "mlp.fc1_latent_proj",
    "ffn_latent_up": "mlp.fc2_latent_proj",
    # LFM2's
    **{f"shortconv.{part}": f"conv.{part}" for part in ("conv", "in_proj", "out_proj")},
}
IN_RECURRENT = {  # the modules of a delta net or of Mamba2, and then their vectors
    "attn_qkv": "in_proj_qkv",
    "attn_gate": "in_proj_z",
    "ssm_beta": "in_proj_b",
    "ssm_alpha": "in_proj_a",
    "ssm_ba": "in_proj_ba",
    "ssm_conv1d": "conv1d",
    "ssm_norm": "norm",
    "ssm_out": "out_proj",
    "ssm_a": "A_log",
    "ssm_d": "D",
    "ssm_dt.bias": "dt_bias",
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


def model_tensors(stored: str, entry: TensorInfo, model: Architecture, drafts: int, fused_up: bool) -> Iterator[Named]:
    """Yields the model's tensors that a GGUF tensor holds. An unknown name stays, so that it can be reported.

    The `drafts` blocks after the model's own are for multi-token prediction. The first is the model's MTP head, if
    that is to be held, and the rest are left out.
    """
    count = len(model.layer_specs)
    if not (layer := LAYER.fullmatch(stored)):
        module, _, last = stored.rpartition(".")
        yield f"{OUTER[module]}.{last}" if module in OUTER else stored, entry
    elif (index := int(layer[1])) >= count + drafts:
        yield stored, entry
    elif index < count:
        yield from _layer_tensors(f"model.layers.{layer[1]}", layer[2], entry, model, fused_up) or [(stored, entry)]
    elif index == count and model.mtp_layers:
        module, _, last = layer[2].rpartition(".")
        own = 0 if module.startswith("attn_") else len(model.mtp_layers) - 1  # Nemotron-H's two layers share a block
        outer = [(f"{MTP[module]}.{last}", entry)] if module in MTP else []
        yield from outer or _layer_tensors(f"mtp.layers.{own}", layer[2], entry, model, fused_up)


def _layer_tensors(parent: str, name: str, entry: TensorInfo, model: Architecture, fused_up: bool) -> list[Named]:
    spec, experts = model.locate(f"{parent}.")[0], model.expert_count(f"{parent}.")
    assert spec
    return [
        (f"{parent}.{found}", each)
        for own, part in _unfused(name, entry, spec)
        for found, each in _recurrent(own, part, spec) or _in_layer(own, part, spec, experts, fused_up)
    ]


def _unfused(name: str, entry: TensorInfo, spec: LayerSpec) -> list[Named]:
    """Cuts a tensor that holds the rows of several, which keep GGUF's names. The first takes all that is left over."""
    (module, _, last), mixer = name.rpartition("."), spec.mixer
    if isinstance(mixer, Attention) and module == "attn_qkv":
        first, others = "attn_q", dict.fromkeys(("attn_k", "attn_v"), mixer.kv_axis.size)
    elif isinstance(mixer, GatedDeltaNet) and module == "attn_qkv_gate":
        first, others = "attn_qkv", {"attn_gate": mixer.value_axis.size}
    elif isinstance(mixer, GatedDeltaNet) and module == "ssm_beta_alpha":
        first, others = "ssm_beta", {"ssm_alpha": mixer.value_heads}
    else:
        return [(name, entry)]
    if (left := entry.shape[0] - sum(others.values())) <= 0 or not entry.can_cut:
        return [(name, entry)]
    parts, start = [], 0
    for part, rows in ({first: left} | others).items():
        parts.append((f"{part}.{last}", entry.rows(start, start := start + rows)))
    return parts


def _recurrent(name: str, entry: TensorInfo, spec: LayerSpec) -> list[Named]:
    if not isinstance(spec.mixer, GatedDeltaNet | Mamba2):
        return []
    block, whole = ("mamba", "in_proj") if isinstance(spec.mixer, Mamba2) else ("linear_attn", "in_proj_qkvz")
    names, (module, _, last) = IN_RECURRENT | {"ssm_in": whole}, name.rpartition(".")
    if name in names or module == "ssm_norm":  # Mamba2's vectors are stored with two dimensions
        entry = entry._replace(shape=(entry.size,))
    own = names.get(name) or (module in names and f"{names[module]}.{last}")
    return [(f"{block}.{own}", entry)] if own else []


def _in_layer(name: str, entry: TensorInfo, spec: LayerSpec, count: int, fused_up: bool) -> list[Named]:
    """Names a tensor within its layer, which has `count` experts."""
    module, _, last = name.rpartition(".")
    experts = EXPERTS.fullmatch(module)
    if vector := VECTORS.get(name):
        return [(vector, entry)]
    if norm := _norms(spec.norms).get(module):
        return [(f"{norm}.{last}", entry)]
    if experts and experts[2]:
        return [(f"mlp.experts.{experts[2]}.{experts[1]}_proj.{last}", entry)]
    if experts and len(entry.shape) == (2 if last == "bias" else 3) and entry.shape[0] == count:
        each = (entry.rows(index, index + 1)._replace(shape=entry.shape[1:]) for index in range(count))
        return [(f"mlp.experts.{index}.{experts[1]}_proj.{last}", one) for index, one in enumerate(each)]
    if module not in IN_LAYER:
        return []
    own = "mlp.gate_up_proj" if fused_up and module == "ffn_up" else IN_LAYER[module]
    if isinstance(spec.feed_forward, Mlp) and module in ("ffn_gate", "ffn_up", "ffn_down"):
        own = spec.feed_forward.module + own.removeprefix("mlp")
    if module == "ffn_gate_inp_shexp":  # one row, which may be stored as a vector
        entry = entry._replace(shape=(1, *entry.shape)[-2:])
    return [(f"{own}.{last}", entry)]


def _norms(norms: Norms) -> dict[str, str | None]:
    """Names a layer's norms. In gpt-oss and GLM-4-MoE, post_attention_norm is the one before the feed-forward."""
    return {
        "attn_norm": norms.before_mixer or norms.before_feed_forward,  # a layer of Nemotron-H may have no mixer
        "post_attention_norm": norms.after_mixer or norms.before_feed_forward,
        "ffn_norm": norms.before_feed_forward,
        "post_ffw_norm": norms.after_feed_forward,
    }
