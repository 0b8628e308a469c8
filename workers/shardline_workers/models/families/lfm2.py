"""Registers LFM2, a hybrid of short convolutions and attention."""

from typing import Any

from msgspec.structs import replace

from shardline_workers.models.architecture import LayerSpec, Norms
from shardline_workers.models.families.family import Config, Family, read_attention, read_mlp
from shardline_workers.models.specs.feed_forward import Mlp, MoE, Router
from shardline_workers.models.specs.recurrent import ShortConv

NORMS = Norms(before_mixer="operator_norm", before_feed_forward="ffn_norm")


def _lfm2(config: Config, index: int) -> LayerSpec:
    width, multiplier, unit = config.intermediate_size, config.block_ffn_dim_multiplier, config.block_multiple_of
    if config.block_auto_adjust_ff_dim:
        width = int(2 * width / 3)
        width = width if multiplier is None else -(-int(multiplier * width) // unit) * unit
    return _layer(config, index, Mlp(width))


def _lfm2_moe(config: Config, index: int) -> LayerSpec:
    router = Router(sigmoid=True, correction=config.use_expert_bias, gain=float(config.routed_scaling_factor))
    moe = MoE(Mlp(config.moe_intermediate_size), config.num_experts, config.num_experts_per_tok)
    moe = replace(moe, normalized=config.norm_topk_prob, routing=router)
    return _layer(config, index, read_mlp(config) if index < config.num_dense_layers else moe)


def _layer(config: Config, index: int, feed_forward: Mlp | MoE) -> LayerSpec:
    conv = ShortConv(config.conv_L_cache, config.hidden_size, config.conv_bias)
    mixer = conv if config.layer_types[index] == "conv" else read_attention(config, qk_norm="head")
    return LayerSpec(mixer, feed_forward, NORMS)


def _implied(config: Config) -> dict[str, Any]:
    return {
        **dict.fromkeys(("block_dim", "conv_dim", "conv_dim_out"), config.hidden_size),
        **dict.fromkeys(("block_use_swiglu", "use_pos_enc"), True),
        "block_norm_eps": config.norm_eps,
        "num_heads": config.num_attention_heads,
        "theta": config.rope_parameters["rope_theta"],
        "hidden_act": "silu",
    }


FOLDED = ("full_attn_idxs", "block_ff_dim", "tie_embedding")
TRAINING = ("block_mlp_init_scale", "block_out_init_scale", "block_use_xavier_init", "conv_use_xavier_init")
TRAINER = ("ffn_te_autocast", "ffn_use_quantized_params", "sequence_parallel_norm_across_tp")  # also after "block_"
LFM2 = Family(
    "Lfm2ForCausalLM",
    _lfm2,
    (*FOLDED, *TRAINING, *TRAINER, *(f"block_{key}" for key in (*TRAINER, "_name_mlp"))),
    implied=_implied,
    layer_types=("full_attention", "conv"),
    llama_keys=lambda config: {"rms_norm_eps": config.norm_eps, "hidden_act": "silu"},
)
FAMILIES = {"lfm2": LFM2, "lfm2_moe": LFM2._replace(architecture="Lfm2MoeForCausalLM", layer=_lfm2_moe)}
