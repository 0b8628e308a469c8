"""Registers LFM2."""

from shardline_workers.checkpoints.gguf.families.family import (
    SIGMOID,
    Config,
    GgufFamily,
    read_expert_width,
    read_kv_heads,
)
from shardline_workers.checkpoints.gguf.metadata import MetadataKeys


def _layers(keys: MetadataKeys, config: Config) -> Config:
    return read_kv_heads(keys, config) | {
        "layer_types": ["conv" if each else "full_attention" for each in keys.layers_with("shortconv.conv")],
        "norm_eps": config.pop("rms_norm_eps"),
        "intermediate_size": keys.width("ffn_down", config["intermediate_size"]),
        "conv_L_cache": keys.take("shortconv.l_cache"),
        "conv_bias": keys.has(r"shortconv\.conv\.bias"),
    }


def _lfm2(keys: MetadataKeys, config: Config) -> Config:
    return _layers(keys, config) | {"block_auto_adjust_ff_dim": False}


def _lfm2_moe(keys: MetadataKeys, config: Config) -> Config:
    keys.require("expert_gating_func", SIGMOID)
    return _layers(keys, config) | {
        "num_dense_layers": keys.take("leading_dense_block_count", 0),
        "num_experts": keys.take("expert_count"),
        "num_experts_per_tok": keys.take("expert_used_count"),
        "moe_intermediate_size": read_expert_width(keys, config),
        "use_expert_bias": keys.has(r"exp_probs_b\.bias"),
        "norm_topk_prob": bool(keys.take("expert_weights_norm", True)),
        "routed_scaling_factor": float(keys.take("expert_weights_scale", 0) or 1),
    }


FAMILIES = {"lfm2": GgufFamily("lfm2", _lfm2), "lfm2moe": GgufFamily("lfm2_moe", _lfm2_moe)}
