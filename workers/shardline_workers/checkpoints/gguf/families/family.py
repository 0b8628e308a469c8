"""Defines how a GGUF architecture is registered, and reads the keys that many architectures spell alike."""

import re
from collections.abc import Callable
from typing import Any, NamedTuple

from shardline_workers.checkpoints.gguf.metadata import MetadataKeys

Config = dict[str, Any]
SOFTMAX, SIGMOID = 1, 2  # as an expert_gating_func


def read_head_dim(keys: MetadataKeys, default: int) -> Any:
    head_dim = keys.take("attention.key_length", default)
    keys.require("attention.value_length", head_dim)
    return head_dim


class GgufFamily(NamedTuple):
    """Registers one `general.architecture`."""

    model_type: str
    own_keys: Callable[[MetadataKeys, Config], Config]  # it gets the config so far, and may take keys out of it
    permuted: bool = False  # the rows of q and k were reordered, so that RoPE pairs rows 2i and 2i + 1
    partial_rope: bool = False
    fused_up: bool = False  # ffn_up holds the gate's rows too
    tiled: bool = False  # a delta net's value heads were reordered, so that head i reads key head i % (key heads)
    head_dim: Callable[[MetadataKeys, int], Any] = read_head_dim  # what RoPE's keys are measured against


def read_biases(keys: MetadataKeys, _: Config) -> Config:
    return {"attention_bias": keys.has(r"attn_(q|qkv)\.bias"), "mlp_bias": keys.has(r"ffn_up\.bias")}


def read_expert_width(keys: MetadataKeys, config: Config) -> Any:
    return keys.take("expert_feed_forward_length", 0) or keys.width("ffn_down_exps", config["intermediate_size"])


def read_experts(keys: MetadataKeys, config: Config) -> Config:
    keys.require("expert_weights_norm", True)
    return {
        "num_experts_per_tok": keys.take("expert_used_count"),
        "num_local_experts": keys.take("expert_count"),
        "intermediate_size": read_expert_width(keys, config),
    }


def read_qwen_experts(keys: MetadataKeys, config: Config, normalized: bool) -> Config:
    dense = (re.fullmatch(r"blk\.(\d{1,9})\.ffn_down\.weight", name) for name in keys.tensors)
    return {
        "num_experts_per_tok": keys.take("expert_used_count"),
        "num_experts": keys.take("expert_count"),
        "moe_intermediate_size": read_expert_width(keys, config),
        "norm_topk_prob": bool(keys.take("expert_weights_norm", normalized)),
        "mlp_only_layers": sorted(int(layer[1]) for layer in dense if layer),
    }


def all_but_every(period: int, layers: int) -> list[int]:
    return [int(not period or (index + 1) % period != 0) for index in range(layers)]


def read_expert_groups(keys: MetadataKeys) -> Config:
    return {
        "n_group": keys.take("expert_group_count", 0) or 1,
        "topk_group": keys.take("expert_group_used_count", 0) or 1,
        "routed_scaling_factor": float(keys.take("expert_weights_scale", 0) or 1),
        "norm_topk_prob": bool(keys.take("expert_weights_norm", False)),
    }


def read_deepseek_experts(keys: MetadataKeys, config: Config) -> Config:
    return read_expert_groups(keys) | {
        "first_k_dense_replace": keys.take("leading_dense_block_count", 0),
        "n_routed_experts": keys.take("expert_count"),
        "n_shared_experts": keys.take("expert_shared_count", 0),
        "num_experts_per_tok": keys.take("expert_used_count"),
        "moe_intermediate_size": read_expert_width(keys, config),
    }


def read_shared_width(keys: MetadataKeys) -> Any:
    return keys.take("expert_shared_feed_forward_length", 0) or keys.width("ffn_down_shexp", 0)


def read_kv_heads(keys: MetadataKeys, config: Config) -> Config:
    """A hybrid lists each layer's KV heads, with none for a layer that has no attention."""
    listed = keys.each_layer("attention.head_count_kv", [config["num_key_value_heads"]])
    if len(counts := set(listed) - {0}) > 1:
        raise keys.refusal("attention.head_count_kv", listed)
    return {"num_key_value_heads": max(counts, default=1)}
