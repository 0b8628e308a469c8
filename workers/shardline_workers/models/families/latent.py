"""Registers the families with latent attention. Kimi K2 is a deepseek_v3 under another `model_type`."""

import math
from typing import Any

from msgspec.structs import replace

from shardline_core.errors import SetupError
from shardline_workers.models.architecture import LayerSpec
from shardline_workers.models.families.family import (
    PARTIAL,
    SIGMOID_ROUTING,
    Config,
    Family,
    read_draft_layers,
    read_mlp,
    read_shared_moe,
    read_sigmoid_moe,
)
from shardline_workers.models.specs.base import check_size
from shardline_workers.models.specs.feed_forward import Mlp, MoE, Router
from shardline_workers.models.specs.latent import MAX_HEAD_DIM, Indexer, LatentAttention


def _deepseek_v2(config: Config, index: int) -> LayerSpec:
    router = Router(gain=config.routed_scaling_factor, gates_shared=False)
    if _one_of(config.topk_method, "topk_method", "greedy", "group_limited_greedy") != "greedy":
        router = replace(router, groups=config.n_group, kept_groups=config.topk_group)
    moe, dense = read_shared_moe(config, router, normalized=False), read_mlp(config, config.mlp_bias)
    moe = replace(moe, shared=moe.shared and replace(moe.shared, bias=config.mlp_bias))
    return LayerSpec(_attention(config, interleaved=True), dense if index < config.first_k_dense_replace else moe)


def _deepseek_v3(config: Config, index: int) -> LayerSpec:
    attention, moe = _attention(config, bool(config.rope_interleave)), read_sigmoid_moe(config)
    return LayerSpec(attention, read_mlp(config) if index < config.first_k_dense_replace else moe)


def _glm4_moe_lite(config: Config, index: int) -> LayerSpec:
    return LayerSpec(_attention(config, config.rope_interleave), _listed_feed_forward(config, index))


def _deepseek_v32(config: Config, index: int) -> LayerSpec:
    return _sparse(config, index, Indexer(config.index_n_heads, config.index_head_dim, interleaved=False))


def _glm_moe_dsa(config: Config, index: int) -> LayerSpec:
    indexer = Indexer(config.index_n_heads, config.index_head_dim, interleaved=True)
    return _sparse(
        config, index, indexer if _listed(config, "indexer_types", index, "full", "shared") == "full" else None
    )


def _minicpm3(config: Config, index: int) -> LayerSpec:
    return LayerSpec(_attention(config, interleaved=False), read_mlp(config, config.mlp_bias))


def _sparse(config: Config, index: int, indexer: Indexer | None) -> LayerSpec:
    attention = replace(_attention(config, interleaved=True), picked=config.index_topk, indexer=indexer)
    return LayerSpec(attention, _listed_feed_forward(config, index))


def _attention(config: Config, interleaved: bool) -> LatentAttention:
    rope, scale = config.rope_parameters, (config.qk_nope_head_dim + config.head_dim) ** -0.5
    if rope.get("mscale_all_dim"):  # YaRN's gain for the dimensions that are not rotated too
        scale *= (1 + 0.1 * rope["mscale_all_dim"] * math.log(max(rope["factor"], 1))) ** 2
    return LatentAttention(
        heads=config.num_attention_heads,
        kv_rank=config.kv_lora_rank,
        query_rank=config.q_lora_rank or 0,
        key_dim=config.qk_nope_head_dim,
        value_dim=config.v_head_dim,
        rope=replace(config.rope, interleaved=interleaved),
        scale=float(scale),
        bias=config.attention_bias,
    )


def _listed_feed_forward(config: Config, index: int) -> Mlp | MoE:
    moe = read_sigmoid_moe(config)
    return moe if _listed(config, "mlp_layer_types", index, "dense", "sparse") == "sparse" else read_mlp(config)


def _listed(config: Config, key: str, index: int, *names: str) -> str:
    """Reads a layer's entry in a list that has one of `names` for each layer."""
    if len(entries := getattr(config, key)) <= index:
        raise ValueError(f"{key} has {len(entries)} entries, for {config.num_hidden_layers} layers")
    return _one_of(entries[index], key, *names)


def _one_of(value: str, key: str, *names: str) -> str:
    if value not in names:
        raise ValueError(f"{key} has {value!r:.60}, and takes only {' or '.join(names)}")
    return value


def _minicpm3_gains(config: Config) -> dict[str, Any]:
    return {
        "embedding_gain": float(config.scale_emb),
        "residual_gain": config.scale_depth / math.sqrt(config.num_hidden_layers),
        "logit_gain": config.dim_model_base / config.hidden_size,
    }


def _rotated_part(config: Config) -> dict[str, Any]:
    """Only the rotated part of a head takes RoPE's frequencies, whatever a maker means by `head_dim`."""
    check_size("qk_nope_head_dim", config.qk_nope_head_dim, most=MAX_HEAD_DIM)
    check_size("qk_rope_head_dim", rotary_dim := config.qk_rope_head_dim, most=MAX_HEAD_DIM)
    if rotary_dim % 2:
        raise SetupError(f"The config's qk_rope_head_dim is {rotary_dim}; it must be even.")
    return {"head_dim": rotary_dim}


ALL_SPARSE = {"moe_layer_freq": 1}  # every layer after the dense ones has experts
UNUSED = (*PARTIAL, "qk_head_dim", "ep_size", "aux_loss_alpha", "seq_aux", "num_mtp_layers", "moe_router_dtype")
LISTED = (*UNUSED, "first_k_dense_replace")  # transformers reads `mlp_layer_types` in its place
INDEXER_SCHEDULE = ("index_topk_freq", "index_skip_topk_offset", "index_topk_pattern", "index_share_for_mtp_iteration")
DEEPSEEK_V3 = Family(
    "DeepseekV3ForCausalLM",
    _deepseek_v3,
    UNUSED,
    read_draft_layers,
    implied=lambda _: SIGMOID_ROUTING | ALL_SPARSE,
    llama_keys=_rotated_part,
    layer_types=("full_attention",),
)
DEEPSEEK_V32 = DEEPSEEK_V3._replace(
    architecture="DeepseekV32ForCausalLM",
    layer=_deepseek_v32,
    no_effect=(*LISTED, "layer_types"),
    implied=lambda _: SIGMOID_ROUTING | ALL_SPARSE | {"rope_interleave": True, "indexer_rope_interleave": False},
    layer_types=("indexed_attention", "deepseek_sparse_attention"),
)
FAMILIES = {
    "deepseek_v2": DEEPSEEK_V3._replace(
        architecture="DeepseekV2ForCausalLM",
        layer=_deepseek_v2,
        no_effect=(*UNUSED, "n_group", "topk_group", "norm_topk_prob"),
        fields=lambda _: {},
        implied=lambda _: ALL_SPARSE | {"scoring_func": "softmax", "rope_interleave": True},
    ),
    "deepseek_v3": DEEPSEEK_V3._replace(other_names=("kimi_k2",)),
    "glm4_moe_lite": DEEPSEEK_V3._replace(
        architecture="Glm4MoeLiteForCausalLM", layer=_glm4_moe_lite, no_effect=LISTED
    ),
    "deepseek_v32": DEEPSEEK_V32,
    "glm_moe_dsa": DEEPSEEK_V32._replace(
        architecture="GlmMoeDsaForCausalLM",
        layer=_glm_moe_dsa,
        no_effect=(*DEEPSEEK_V32.no_effect, *INDEXER_SCHEDULE),
        implied=lambda _: SIGMOID_ROUTING | ALL_SPARSE | {"rope_interleave": True, "indexer_rope_interleave": True},
    ),
    "minicpm3": DEEPSEEK_V3._replace(
        architecture="MiniCPM3ForCausalLM", layer=_minicpm3, fields=_minicpm3_gains, implied=lambda _: {}
    ),
}
