"""Registers the families whose every mixer is plain attention."""

import math
from typing import Any

from msgspec.structs import replace

from shardline_workers.models.architecture import LayerInput, LayerSpec, Norms
from shardline_workers.models.families.family import (
    PARTIAL,
    SIGMOID_ROUTING,
    WINDOWS,
    Config,
    Family,
    read_attention,
    read_biases,
    read_draft_layers,
    read_granite_attention,
    read_granite_gains,
    read_mlp,
    read_moe,
    read_qwen_moe,
    read_sigmoid_moe,
    read_window,
)
from shardline_workers.models.specs.attention import Attention, QueryScaling
from shardline_workers.models.specs.base import NO_ROPE
from shardline_workers.models.specs.feed_forward import Mlp, MoE, Router, Swiglu

POST_NORMS = Norms(after_mixer="post_attention_layernorm", after_feed_forward="post_feedforward_layernorm")
GEMMA_NORMS = replace(POST_NORMS, before_mixer="input_layernorm", before_feed_forward="pre_feedforward_layernorm")
GLM4_NORMS = Norms("input_layernorm", "post_self_attn_layernorm", "post_attention_layernorm", "post_mlp_layernorm")


def _llama(config: Config, index: int) -> LayerSpec:
    return LayerSpec(read_attention(config, **read_biases(config)), read_mlp(config, bias=config.mlp_bias))


def _mistral(config: Config, index: int) -> LayerSpec:
    return LayerSpec(read_attention(config, window=read_window(config, index)), read_mlp(config))


def _qwen2(config: Config, index: int) -> LayerSpec:
    return LayerSpec(read_attention(config, window=read_window(config, index), qkv_bias=True), read_mlp(config))


def _qwen3(config: Config, index: int) -> LayerSpec:
    return LayerSpec(
        read_attention(config, window=read_window(config, index), qk_norm="head", **read_biases(config)),
        read_mlp(config),
    )


def _granite(config: Config, index: int) -> LayerSpec:
    return LayerSpec(read_granite_attention(config), read_mlp(config, bias=config.mlp_bias))


def _phi3(config: Config, index: int) -> LayerSpec:
    return LayerSpec(read_attention(config, window=config.sliding_window or 0), read_mlp(config))


def _mixtral(config: Config, index: int) -> LayerSpec:
    return LayerSpec(read_attention(config, window=config.sliding_window or 0), read_moe(config))


def _qwen2_moe(config: Config, index: int) -> LayerSpec:
    attention = read_attention(config, window=read_window(config, index), qkv_bias=config.qkv_bias)
    return LayerSpec(
        attention, read_qwen_moe(config, index, config.shared_expert_intermediate_size, config.norm_topk_prob)
    )


def _qwen3_moe(config: Config, index: int) -> LayerSpec:
    attention = read_attention(config, window=config.sliding_window or 0, qk_norm="head", **read_biases(config))
    return LayerSpec(attention, read_qwen_moe(config, index, 0, config.norm_topk_prob))


def _granite_moe(config: Config, index: int) -> LayerSpec:
    return LayerSpec(read_granite_attention(config), read_moe(config))


def _smollm3(config: Config, index: int) -> LayerSpec:
    rope = config.rope if config.no_rope_layers[index] else NO_ROPE  # despite the key's name, 1 means RoPE
    attention = read_attention(config, rope=rope, window=read_window(config, index), **read_biases(config))
    return LayerSpec(attention, read_mlp(config, bias=config.mlp_bias))


def _olmo2(config: Config, index: int) -> LayerSpec:
    return LayerSpec(read_attention(config, qk_norm="projection", **read_biases(config)), read_mlp(config), POST_NORMS)


def _olmo3(config: Config, index: int) -> LayerSpec:
    attention = read_attention(config, window=read_window(config, index), qk_norm="projection", **read_biases(config))
    return LayerSpec(attention, read_mlp(config), POST_NORMS)


def _ministral3(config: Config, index: int) -> LayerSpec:
    rope, scaling = config.rope_parameters, None
    if beta := rope.get("llama_4_scaling_beta"):
        scaling = QueryScaling(float(beta), rope["original_max_position_embeddings"])
    return LayerSpec(read_attention(config, window=config.sliding_window or 0, query_scaling=scaling), read_mlp(config))


def _gemma(config: Config, index: int) -> LayerSpec:
    return LayerSpec(read_attention(config, **read_biases(config)), read_mlp(config))


def _gemma2(config: Config, index: int) -> LayerSpec:
    attention = _gemma_attention(config, index, softcap=float(config.attn_logit_softcapping or 0))
    return LayerSpec(attention, read_mlp(config), GEMMA_NORMS)


def _gemma3(config: Config, index: int) -> LayerSpec:
    return LayerSpec(_gemma_attention(config, index, qk_norm="head"), read_mlp(config), GEMMA_NORMS)


def _gemma4(config: Config, index: int) -> LayerSpec:
    kinds, own_kv = config.layer_types, config.num_hidden_layers - config.num_kv_shared_layers
    alike = [earlier for earlier in range(own_kv) if kinds[earlier] == kinds[index]]
    if not alike or own_kv > len(kinds):
        raise ValueError(f"with num_kv_shared_layers {config.num_kv_shared_layers}, layer {index} has no KV to read")
    shares = index >= own_kv
    attention = replace(
        read_attention(config, window=read_window(config, index), scale=1.0, qk_norm="head", **read_biases(config)),
        value_norm=True,
        keys_as_values=config.attention_k_eq_v and kinds[index] == "full_attention",
        kv_source=alike[-1] if shares else None,
    )
    dense = Mlp(config.intermediate_size * (2 if config.use_double_wide_mlp and shares else 1), config.activation)
    block: Mlp | MoE = dense
    if getattr(config, "enable_moe_block", False):
        expert = Mlp(config.moe_intermediate_size, config.activation)
        block = MoE(expert, config.num_experts, config.top_k_experts, beside=dense)
    width = getattr(config, "hidden_size_per_layer_input", 0)
    inputs = LayerInput(width, config.vocab_size_per_layer_input, config.activation) if width else None
    return LayerSpec(attention, block, GEMMA_NORMS, inputs, scaled=True)


def _gpt_oss(config: Config, index: int) -> LayerSpec:
    attention = read_attention(config, window=read_window(config, index), sinks=True, **read_biases(config))
    swiglu = Swiglu(float(getattr(config, "swiglu_alpha", 1.702)), float(getattr(config, "swiglu_limit", 7)))
    expert = Mlp(config.intermediate_size, swiglu, bias=True)
    return LayerSpec(attention, replace(read_moe(config), expert=expert, routing=Router(bias=True)))


def _glm(config: Config, index: int) -> LayerSpec:
    rope = replace(config.rope, interleaved=True)
    return LayerSpec(read_attention(config, rope=rope, qkv_bias=config.attention_bias), read_mlp(config))


def _glm4(config: Config, index: int) -> LayerSpec:
    return replace(_glm(config, index), norms=GLM4_NORMS)


def _glm4_moe(config: Config, index: int) -> LayerSpec:
    attention = read_attention(config, qkv_bias=config.attention_bias, qk_norm="head" if config.use_qk_norm else None)
    moe = read_sigmoid_moe(config)
    return LayerSpec(attention, read_mlp(config) if index < config.first_k_dense_replace else moe)


def _minimax_m2(config: Config, index: int) -> LayerSpec:
    moe = replace(read_moe(config), routing=Router(sigmoid=True, correction=True))
    return LayerSpec(read_attention(config, qk_norm="projection"), moe)


def _llama4(config: Config, index: int) -> LayerSpec:
    chunk = config.attention_chunk_size if config.layer_types[index] == "chunked_attention" else 0
    attention = read_attention(config, rope=NO_ROPE, window=chunk, chunked=bool(chunk), **read_biases(config))
    if config.no_rope_layers[index]:  # despite the key's name, 1 means RoPE
        # Its norm follows the rotation, and ours precedes it. They differ only in that the norm cancels RoPE's gain.
        rope = replace(config.rope, interleaved=True, gain=1.0 if config.use_qk_norm else config.rope.gain)
        attention = replace(attention, rope=rope, qk_norm="weightless" if config.use_qk_norm else None)
    elif config.attn_temperature_tuning:
        attention = replace(attention, query_scaling=QueryScaling(config.attn_scale, config.floor_scale, 1))
    router = Router(sigmoid=True, weighs_inputs=True, gates_shared=False)
    moe = replace(read_moe(config), shared=read_mlp(config), normalized=False, routing=router)
    dense = Mlp(config.intermediate_size_mlp, config.activation)
    return LayerSpec(attention, moe if index in config.moe_layers else dense)


def _gemma_attention(config: Config, index: int, **changes: Any) -> Attention:
    scale = 1 / math.sqrt(config.query_pre_attn_scalar)
    return read_attention(config, window=read_window(config, index), scale=scale, **read_biases(config), **changes)


def _gemma_fields(config: Config) -> dict[str, Any]:
    return {"embedding_gain": config.hidden_size**0.5, "norm_offset": 1.0}


def _gemma2_fields(config: Config) -> dict[str, Any]:
    return _gemma_fields(config) | {"logit_softcap": float(config.final_logit_softcapping or 0)}


def _gemma4_fields(config: Config) -> dict[str, Any]:
    return _gemma2_fields(config) | {"norm_offset": 0.0}


def _gemma_implied(config: Config) -> dict[str, Any]:
    return {"hidden_act": config.hidden_activation, "sliding_window_size": config.sliding_window}


def _glm4_moe_implied(config: Config) -> dict[str, Any]:
    return SIGMOID_ROUTING | {"decoder_sparse_step": 1, "add_qk_norm": config.use_qk_norm}


def _llama4_respelled(raw: dict[str, Any]) -> dict[str, Any]:
    """Its first configs have 4 for this switch, and transformers wants a bool."""
    tuning = raw.get("attn_temperature_tuning")
    return raw | {"attn_temperature_tuning": bool(tuning)} if type(tuning) is int else raw


def _minimax_implied(config: Config) -> dict[str, Any]:
    betas = (f"layernorm_{block}_beta" for block in ("full_attention", "linear_attention", "mlp"))
    routing = {"scoring_func": "sigmoid", "use_routing_bias": True}
    attention = {"qk_norm_type": "per_layer", "attn_type_list": [1] * config.num_hidden_layers}
    return routing | attention | dict.fromkeys(betas, 1)


PHI3_ROPE = (*PARTIAL, "original_max_position_embeddings")
MINIMAX_UNUSED = ("use_mtp", "mtp_transformer_layers", "num_mtp_modules", "mlp_intermediate_size", "shared_moe_mode")
LLAMA4_FOLDED = ("no_rope_layer_interval", "interleave_moe_layer_step", "for_llm_compressor")
LLAMA4_SWITCHED = ("attention_chunk_size", "use_qk_norm", "attn_temperature_tuning", "attn_scale", "floor_scale")
GEMMA4_FOLDED = ("global_head_dim", "num_global_key_value_heads", "use_bidirectional_attention")
GEMMA4_SWITCHED = ("vocab_size_per_layer_input", "top_k_experts", "moe_intermediate_size")
GEMMA2 = Family(
    "Gemma2ForCausalLM", _gemma2, (), _gemma2_fields, implied=_gemma_implied, activation_key="hidden_activation"
)
GEMMA4 = Family(
    "Gemma4ForCausalLM",
    _gemma4,
    (*GEMMA4_FOLDED, *GEMMA4_SWITCHED),
    _gemma4_fields,
    activation_key="hidden_activation",
    per_layer_keys=("head_dim", "num_key_value_heads"),
)
FAMILIES = {
    "llama": Family("LlamaForCausalLM", _llama, first_release=True, other_names=("XverseForCausalLM",)),
    "mistral": Family("MistralForCausalLM", _mistral, first_release=True),
    "qwen2": Family(
        "Qwen2ForCausalLM",
        _qwen2,
        (*WINDOWS, "use_mrope", "num_nextn_predict_layers"),
        first_release=True,
        other_names=("MiMoForCausalLM",),
    ),
    "qwen3": Family("Qwen3ForCausalLM", _qwen3, WINDOWS, first_release=True),
    "granite": Family("GraniteForCausalLM", _granite, (), read_granite_gains, first_release=True),
    "phi3": Family("Phi3ForCausalLM", _phi3, (*PHI3_ROPE, "layer_types"), first_release=True, rope_settings=PARTIAL),
    "mixtral": Family("MixtralForCausalLM", _mixtral, ("layer_types",), first_release=True),
    "qwen2_moe": Family("Qwen2MoeForCausalLM", _qwen2_moe, WINDOWS, first_release=True),
    "qwen3_moe": Family("Qwen3MoeForCausalLM", _qwen3_moe, (*WINDOWS, "layer_types"), first_release=True),
    "granitemoe": Family("GraniteMoeForCausalLM", _granite_moe, (), read_granite_gains, first_release=True),
    "smollm3": Family("SmolLM3ForCausalLM", _smollm3, (*WINDOWS, "no_rope_layer_interval")),
    "olmo2": Family("Olmo2ForCausalLM", _olmo2),
    "olmo3": Family("Olmo3ForCausalLM", _olmo3),
    "ministral3": Family(
        "Ministral3ForCausalLM", _ministral3, rope_settings=("llama_4_scaling_beta", "max_position_embeddings")
    ),
    "gemma": Family(
        "GemmaForCausalLM", _gemma, (), _gemma_fields, implied=lambda c: {"hidden_activation": c.hidden_act}
    ),
    "gemma2": GEMMA2,
    "gemma3_text": GEMMA2._replace(
        architecture="Gemma3ForCausalLM", layer=_gemma3, no_effect=("sliding_window_pattern", "rope_local_base_freq")
    ),
    "gemma4_text": GEMMA4,
    "gemma4_unified_text": GEMMA4._replace(architecture="Gemma4UnifiedForCausalLM"),
    "gpt_oss": Family(
        "GptOssForCausalLM",
        _gpt_oss,
        ("initial_context_length",),
        implied=lambda config: {"experts_per_token": config.num_experts_per_tok},
        transposed_experts=True,
        interleaved_experts=True,
    ),
    "glm": Family("GlmForCausalLM", _glm, PARTIAL, rope_settings=PARTIAL),
    "glm4": Family("Glm4ForCausalLM", _glm4, PARTIAL, rope_settings=PARTIAL),
    "glm4_moe": Family(
        "Glm4MoeForCausalLM",
        _glm4_moe,
        (*PARTIAL, "num_mtp_layers", "moe_router_dtype"),
        read_draft_layers,
        implied=_glm4_moe_implied,
        rope_settings=PARTIAL,
    ),
    "minimax_m2": Family(
        "MiniMaxM2ForCausalLM",
        _minimax_m2,
        (*PARTIAL, *MINIMAX_UNUSED),
        implied=_minimax_implied,
        rope_settings=PARTIAL,
    ),
    "llama4_text": Family(
        "Llama4ForCausalLM",
        _llama4,
        (*LLAMA4_FOLDED, *LLAMA4_SWITCHED),
        implied=lambda config: {"nope_layer_interval": config.no_rope_layer_interval},
        layer_types=("full_attention", "chunked_attention"),
        respell=_llama4_respelled,
        transposed_experts=True,
    ),
}
