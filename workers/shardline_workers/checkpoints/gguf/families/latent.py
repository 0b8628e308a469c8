"""Registers the architectures with latent attention. Kimi K2 and GLM-4.7-Flash are written as deepseek2 too."""

from typing import Any

from shardline_workers.checkpoints.gguf.families.family import (
    SIGMOID,
    SOFTMAX,
    Config,
    GgufFamily,
    read_deepseek_experts,
)
from shardline_workers.checkpoints.gguf.metadata import MetadataKeys


def _rotated_part(keys: MetadataKeys, _: int) -> int:
    return keys.count("rope.dimension_count", 2**31)


def _head_part(keys: MetadataKeys, part: str) -> int:
    """Reads the size of a head's key or value. Newer files give the plain key to the latent itself."""
    plain = keys.count(f"attention.{part}_length", 2**31)
    return keys.count(f"attention.{part}_length_mla", 2**31, 0) or plain


def _attention(keys: MetadataKeys, config: Config) -> Config:
    """A file has a tenth of YaRN's mscale_all_dim, and no mscale. In the published models, the two are equal."""
    rotated, tenth = config.pop("head_dim"), keys.take("rope.scaling.yarn_log_multiplier", 0)
    if tenth and (scaling := config.get("rope_scaling", {})).get("rope_type") == "yarn":
        scaling |= dict.fromkeys(("mscale", "mscale_all_dim"), round(10 * tenth, 6))
    return {
        "num_key_value_heads": config["num_attention_heads"],
        "q_lora_rank": keys.take("attention.q_lora_rank", 0) or None,
        "kv_lora_rank": keys.take("attention.kv_lora_rank"),
        "qk_rope_head_dim": rotated,
        "qk_nope_head_dim": _head_part(keys, "key") - rotated,
        "v_head_dim": _head_part(keys, "value"),
        "attention_bias": keys.has(r"attn_kv_a_mqa\.bias"),
    }


def _deepseek(keys: MetadataKeys, config: Config) -> Config:
    """Only the router tells V3 from V2. The first files of GLM-4.7-Flash do not name its function."""
    if not any(sparse := keys.layers_with("ffn_gate_inp")):
        keys.drop("expert_.*", "leading_dense_block_count")
        return _attention(keys, config) | {"first_k_dense_replace": keys.layers}
    # The converter writes 0 for the dense layers if a config lists their types.
    own = _attention(keys, config) | read_deepseek_experts(keys, config) | {"first_k_dense_replace": sparse.index(True)}
    if keys.has(r"exp_probs_b\.bias"):
        keys.require("expert_gating_func", SIGMOID)
        return own
    keys.require("expert_gating_func", SOFTMAX)
    if own["norm_topk_prob"]:
        raise keys.refusal("expert_weights_norm", True)
    method = "greedy" if own["topk_group"] == own["n_group"] else "group_limited_greedy"
    return own | {"model_type": "deepseek_v2", "topk_method": method, "mlp_bias": keys.has(r"ffn_up(_shexp)?\.bias")}


def _deepseek_v32(keys: MetadataKeys, config: Config) -> Config:
    keys.require("expert_gating_func", SIGMOID)
    own: dict[str, Any] = {
        "mlp_layer_types": ["sparse" if each else "dense" for each in keys.layers_with("ffn_gate_inp")],
        "index_n_heads": keys.take("attention.indexer.head_count"),
        "index_head_dim": keys.take("attention.indexer.key_length"),
        "index_topk": keys.take("attention.indexer.top_k"),
    }
    return _attention(keys, config) | read_deepseek_experts(keys, config) | own


def _glm_dsa(keys: MetadataKeys, config: Config) -> Config:
    indexed = keys.each_layer("attention.indexer.types", list(keys.layers_with("indexer.attn_k")))
    return _deepseek_v32(keys, config) | {"indexer_types": ["full" if each else "shared" for each in indexed]}


FAMILIES = {
    "deepseek2": GgufFamily("deepseek_v3", _deepseek, head_dim=_rotated_part),
    "deepseek32": GgufFamily("deepseek_v32", _deepseek_v32, head_dim=_rotated_part),
    "glm-dsa": GgufFamily("glm_moe_dsa", _glm_dsa, head_dim=_rotated_part),
}
