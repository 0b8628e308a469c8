"""Registers Granite, whose fourth generation has Mamba2 layers, and Nemotron-H. A layer's tensors tell its kind."""

from typing import Any

from shardline_workers.checkpoints.gguf.families.family import (
    SIGMOID,
    Config,
    GgufFamily,
    read_biases,
    read_expert_groups,
    read_expert_width,
    read_experts,
    read_head_dim,
    read_kv_heads,
    read_shared_width,
)
from shardline_workers.checkpoints.gguf.metadata import MetadataKeys

ROTATES = "rope.scaling.finetuned"  # for Granite, false means that there is no RoPE
NEMOTRON_BLOCKS = {"ssm_in": "mamba", "attn_output": "attention", "ffn_gate_inp": "moe"}


def _granite_gains(keys: MetadataKeys, config: Config) -> Config:
    return read_biases(keys, config) | {
        "attention_multiplier": keys.take("attention.scale", 0) or max(config["head_dim"], 1) ** -0.5,
        "embedding_multiplier": keys.take("embedding_scale", 0) or 1.0,
        "residual_multiplier": keys.take("residual_scale", 0) or 1.0,
        "logits_scaling": keys.take("logit_scale", 0) or 1.0,
    }


def _granite(keys: MetadataKeys, config: Config) -> Config:
    """A Granite 4 with no Mamba2 layer is written as granite or granitemoe, with all of its keys."""
    if "ssm.inner_size" in keys.unread:
        return _granite_hybrid(keys, config) | {"model_type": "granitemoehybrid"}
    keys.require(ROTATES, True)
    return _granite_gains(keys, config) | (read_experts(keys, config) if keys.kind == "granitemoe" else {})


def _granite_hybrid(keys: MetadataKeys, config: Config) -> Config:
    heads, width, hidden = _count(keys, "time_step_rank"), _count(keys, "inner_size"), config["hidden_size"]
    if keys.unread.get("expert_count"):
        experts = read_experts(keys, config) | {"shared_intermediate_size": read_shared_width(keys)}
    else:
        keys.drop("expert_shared_feed_forward_length", "expert_used_count")
        experts = {"num_local_experts": 0, "shared_intermediate_size": keys.width("ffn_down", 0)}
    own = {
        "layer_types": ["mamba" if each else "attention" for each in keys.layers_with("ssm_in")],
        "position_embedding_type": "rope" if keys.take(ROTATES, True) else "nope",
        "mamba_n_heads": heads,
        "mamba_d_head": width // (heads or 1),
        "mamba_expand": width // (hidden or 1),
        "mamba_n_groups": _count(keys, "group_count"),
        "mamba_d_state": _count(keys, "state_size"),
        "mamba_d_conv": _count(keys, "conv_kernel"),
        "mamba_proj_bias": keys.has(r"ssm_in\.bias"),
        "mamba_conv_bias": keys.has(r"ssm_conv1d\.bias"),
    }
    return _granite_gains(keys, config) | read_kv_heads(keys, config) | experts | own


def _nemotron_head_dim(keys: MetadataKeys, default: int) -> Any:
    keys.drop(r"rope\..*")  # it has no RoPE, and the converter writes sizes that are not its heads'
    return read_head_dim(keys, default)


def _nemotron(keys: MetadataKeys, config: Config) -> Config:
    heads, width = _count(keys, "time_step_rank"), _count(keys, "inner_size")
    layers = {kind: keys.layers_with(module) for module, kind in NEMOTRON_BLOCKS.items()}
    kinds = [next((kind for kind in layers if layers[kind][index]), "mlp") for index in range(keys.layers)]
    keys.drop("feed_forward_length")
    del config["rope_theta"]
    own = {
        "layers_block_type": kinds,
        "layer_norm_epsilon": config.pop("rms_norm_eps"),
        "intermediate_size": keys.width("ffn_down", config["hidden_size"]),
        "mlp_bias": keys.has(r"ffn_up(_shexp)?\.bias"),
        "mamba_num_heads": heads,
        "mamba_head_dim": width // (heads or 1),
        "n_groups": _count(keys, "group_count"),
        "ssm_state_size": _count(keys, "state_size"),
        "conv_kernel": _count(keys, "conv_kernel"),
        "use_bias": keys.has(r"ssm_in\.bias"),
        "use_conv_bias": keys.has(r"ssm_conv1d\.bias"),
    }
    if "moe" not in kinds:  # transformers gives every config experts, and the converter may write their keys
        keys.drop("expert_.*", "moe_latent_size")
        return own | read_kv_heads(keys, config)
    keys.require("expert_gating_func", SIGMOID)
    keys.require("expert_shared_count", 1)
    experts = {
        "n_routed_experts": keys.take("expert_count"),
        "num_experts_per_tok": keys.take("expert_used_count"),
        "moe_intermediate_size": read_expert_width(keys, config),
        "moe_shared_expert_intermediate_size": read_shared_width(keys),
        "moe_latent_size": keys.take("moe_latent_size", 0) or None,
    }
    return own | read_kv_heads(keys, config) | experts | read_expert_groups(keys)


def _count(keys: MetadataKeys, name: str) -> int:
    return keys.count(f"ssm.{name}", 2**31)


NEMOTRON = GgufFamily("nemotron_h", _nemotron, permuted=True, head_dim=_nemotron_head_dim)
FAMILIES = {
    "granite": GgufFamily("granite", _granite, permuted=True),
    "granitemoe": GgufFamily("granitemoe", _granite, permuted=True),
    "granitehybrid": GgufFamily("granitemoehybrid", _granite_hybrid, permuted=True),
    "nemotron_h": NEMOTRON,
    "nemotron_h_moe": NEMOTRON,
}
