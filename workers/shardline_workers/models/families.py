"""The registry of models by `model_type`. A family turns transformers' config into the spec of each layer."""

import math
from collections.abc import Callable
from typing import Any, NamedTuple

from msgspec.structs import replace

from shardline_core.errors import SetupError
from shardline_workers.models.architecture import (
    NO_ROPE,
    Attention,
    LayerInput,
    LayerSpec,
    Mlp,
    MoE,
    Norms,
    QueryScaling,
    Router,
    Swiglu,
)

Config = Any  # transformers' config as one layer sees it, with `head_dim`, `rope` and `activation` worked out

POST_NORMS = Norms(after_mixer="post_attention_layernorm", after_feed_forward="post_feedforward_layernorm")
GEMMA_NORMS = replace(POST_NORMS, before_mixer="input_layernorm", before_feed_forward="pre_feedforward_layernorm")
GLM4_NORMS = Norms("input_layernorm", "post_self_attn_layernorm", "post_attention_layernorm", "post_mlp_layernorm")


class Family(NamedTuple):
    """Registers one `model_type`: how its layers are built, and which of its config keys have no effect."""

    architecture: str  # as in a config's `architectures`
    layer: Callable[[Config, int], LayerSpec]
    no_effect: tuple[
        str, ...
    ] = ()  # keys that transformers ignores, folds into others, or reads only if a switch is on
    fields: Callable[[Config], dict[str, Any]] = lambda _: {}  # of `Architecture`, where they differ from Llama's
    first_release: bool = False  # such a family keeps its weights versions, and only warns of an unknown key
    implied: Callable[[Config], dict[str, Any]] = lambda _: {}  # makers' keys that may only say what the family does
    rope_settings: tuple[str, ...] = ()  # those that it takes besides the scaling's own
    activation_key: str = "hidden_act"
    window_type: str = "sliding_attention"  # the name in `layer_types` of a layer that does not see every position
    per_layer_keys: tuple[str, ...] = ()  # those that `per_layer_config` may set
    # How its tensors of all experts are stored, if not as [experts, outputs, inputs] with the gate's rows first.
    transposed_experts: bool = False
    interleaved_experts: bool = False


def _llama(config: Config, index: int) -> LayerSpec:
    return LayerSpec(_attention(config, **_biases(config)), _mlp(config, bias=config.mlp_bias))


def _mistral(config: Config, index: int) -> LayerSpec:
    return LayerSpec(_attention(config, window=_window(config, index)), _mlp(config))


def _qwen2(config: Config, index: int) -> LayerSpec:
    return LayerSpec(_attention(config, window=_window(config, index), qkv_bias=True), _mlp(config))


def _qwen3(config: Config, index: int) -> LayerSpec:
    return LayerSpec(_attention(config, window=_window(config, index), qk_norm="head", **_biases(config)), _mlp(config))


def _granite(config: Config, index: int) -> LayerSpec:
    return LayerSpec(_granite_attention(config), _mlp(config, bias=config.mlp_bias))


def _phi3(config: Config, index: int) -> LayerSpec:
    return LayerSpec(_attention(config, window=config.sliding_window or 0), _mlp(config))


def _mixtral(config: Config, index: int) -> LayerSpec:
    return LayerSpec(_attention(config, window=config.sliding_window or 0), _moe(config))


def _qwen2_moe(config: Config, index: int) -> LayerSpec:
    attention = _attention(config, window=_window(config, index), qkv_bias=config.qkv_bias)
    return LayerSpec(attention, _qwen_moe(config, index, config.shared_expert_intermediate_size))


def _qwen3_moe(config: Config, index: int) -> LayerSpec:
    attention = _attention(config, window=config.sliding_window or 0, qk_norm="head", **_biases(config))
    return LayerSpec(attention, _qwen_moe(config, index, 0))


def _granite_moe(config: Config, index: int) -> LayerSpec:
    return LayerSpec(_granite_attention(config), _moe(config))


def _smollm3(config: Config, index: int) -> LayerSpec:
    rope = config.rope if config.no_rope_layers[index] else NO_ROPE  # despite the key's name, 1 means RoPE
    attention = _attention(config, rope=rope, window=_window(config, index), **_biases(config))
    return LayerSpec(attention, _mlp(config, bias=config.mlp_bias))


def _olmo2(config: Config, index: int) -> LayerSpec:
    return LayerSpec(_attention(config, qk_norm="projection", **_biases(config)), _mlp(config), POST_NORMS)


def _olmo3(config: Config, index: int) -> LayerSpec:
    attention = _attention(config, window=_window(config, index), qk_norm="projection", **_biases(config))
    return LayerSpec(attention, _mlp(config), POST_NORMS)


def _ministral3(config: Config, index: int) -> LayerSpec:
    rope, scaling = config.rope_parameters, None
    if beta := rope.get("llama_4_scaling_beta"):
        scaling = QueryScaling(float(beta), rope["original_max_position_embeddings"])
    return LayerSpec(_attention(config, window=config.sliding_window or 0, query_scaling=scaling), _mlp(config))


def _gemma(config: Config, index: int) -> LayerSpec:
    return LayerSpec(_attention(config, **_biases(config)), _mlp(config))


def _gemma2(config: Config, index: int) -> LayerSpec:
    attention = _gemma_attention(config, index, softcap=float(config.attn_logit_softcapping or 0))
    return LayerSpec(attention, _mlp(config), GEMMA_NORMS)


def _gemma3(config: Config, index: int) -> LayerSpec:
    return LayerSpec(_gemma_attention(config, index, qk_norm="head"), _mlp(config), GEMMA_NORMS)


def _gemma4(config: Config, index: int) -> LayerSpec:
    kinds, own_kv = config.layer_types, config.num_hidden_layers - config.num_kv_shared_layers
    alike = [earlier for earlier in range(own_kv) if kinds[earlier] == kinds[index]]
    if not alike or own_kv > len(kinds):
        raise ValueError(f"with num_kv_shared_layers {config.num_kv_shared_layers}, layer {index} has no KV to read")
    shares = index >= own_kv
    attention = replace(
        _attention(config, window=_window(config, index), scale=1.0, qk_norm="head", **_biases(config)),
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
    attention = _attention(config, window=_window(config, index), sinks=True, **_biases(config))
    swiglu = Swiglu(float(getattr(config, "swiglu_alpha", 1.702)), float(getattr(config, "swiglu_limit", 7)))
    expert = Mlp(config.intermediate_size, swiglu, bias=True)
    return LayerSpec(attention, replace(_moe(config), expert=expert, routing=Router(bias=True)))


def _glm(config: Config, index: int) -> LayerSpec:
    rope = replace(config.rope, interleaved=True)
    return LayerSpec(_attention(config, rope=rope, qkv_bias=config.attention_bias), _mlp(config))


def _glm4(config: Config, index: int) -> LayerSpec:
    return replace(_glm(config, index), norms=GLM4_NORMS)


def _glm4_moe(config: Config, index: int) -> LayerSpec:
    attention = _attention(config, qkv_bias=config.attention_bias, qk_norm="head" if config.use_qk_norm else None)
    expert = Mlp(config.moe_intermediate_size, config.activation)
    shared = replace(expert, width=expert.width * config.n_shared_experts) if config.n_shared_experts else None
    groups = {"groups": config.n_group, "kept_groups": config.topk_group}
    router = Router(sigmoid=True, correction=True, gain=config.routed_scaling_factor, gates_shared=False, **groups)
    moe = MoE(expert, config.n_routed_experts, config.num_experts_per_tok, shared, config.norm_topk_prob, router)
    return LayerSpec(attention, _mlp(config) if index < config.first_k_dense_replace else moe)


def _minimax_m2(config: Config, index: int) -> LayerSpec:
    moe = replace(_moe(config), routing=Router(sigmoid=True, correction=True))
    return LayerSpec(_attention(config, qk_norm="projection"), moe)


def _llama4(config: Config, index: int) -> LayerSpec:
    chunk = config.attention_chunk_size if config.layer_types[index] == "chunked_attention" else 0
    attention = _attention(config, rope=NO_ROPE, window=chunk, chunked=bool(chunk), **_biases(config))
    if config.no_rope_layers[index]:  # despite the key's name, 1 means RoPE
        # Its norm follows the rotation, and ours precedes it. They differ only in that the norm cancels RoPE's gain.
        rope = replace(config.rope, interleaved=True, gain=1.0 if config.use_qk_norm else config.rope.gain)
        attention = replace(attention, rope=rope, qk_norm="weightless" if config.use_qk_norm else None)
    elif config.attn_temperature_tuning:
        attention = replace(attention, query_scaling=QueryScaling(config.attn_scale, config.floor_scale, 1))
    router = Router(sigmoid=True, weighs_inputs=True, gates_shared=False)
    moe = replace(_moe(config), shared=_mlp(config), normalized=False, routing=router)
    dense = Mlp(config.intermediate_size_mlp, config.activation)
    return LayerSpec(attention, moe if index in config.moe_layers else dense)


def _attention(config: Config, **changes: Any) -> Attention:
    plain = Attention(config.num_attention_heads, config.num_key_value_heads, config.head_dim, config.rope)
    return replace(plain, **changes)


def _biases(config: Config) -> dict[str, bool]:
    return {"qkv_bias": config.attention_bias, "output_bias": config.attention_bias}


def _window(config: Config, index: int) -> int:
    window, kinds = config.sliding_window or 0, getattr(config, "layer_types", None)
    if kinds and len(kinds) != config.num_hidden_layers:
        raise SetupError(f"The config's layer_types has {len(kinds)} entries, for {config.num_hidden_layers} layers.")
    return window if not kinds or kinds[index] == "sliding_attention" else 0


def _mlp(config: Config, bias: bool = False) -> Mlp:
    return Mlp(config.intermediate_size, config.activation, bias)


def _moe(config: Config) -> MoE:
    return MoE(_mlp(config), config.num_local_experts, config.num_experts_per_tok)


def _qwen_moe(config: Config, index: int, shared_width: int) -> Mlp | MoE:
    expert = Mlp(config.moe_intermediate_size, config.activation)
    shared = Mlp(shared_width, config.activation) if shared_width else None
    moe = MoE(expert, config.num_experts, config.num_experts_per_tok, shared, config.norm_topk_prob)
    dense = (index in config.mlp_only_layers, (index + 1) % config.decoder_sparse_step, not moe.count)
    return _mlp(config) if any(dense) else moe


def _granite_attention(config: Config) -> Attention:
    return _attention(config, scale=float(config.attention_multiplier), **_biases(config))


def _granite_gains(config: Config) -> dict[str, Any]:
    return {
        "embedding_gain": float(config.embedding_multiplier),
        "residual_gain": float(config.residual_multiplier),
        "logit_gain": 1 / config.logits_scaling,
    }


def _gemma_attention(config: Config, index: int, **changes: Any) -> Attention:
    scale = 1 / math.sqrt(config.query_pre_attn_scalar)
    return _attention(config, window=_window(config, index), scale=scale, **_biases(config), **changes)


def _gemma_fields(config: Config) -> dict[str, Any]:
    return {"embedding_gain": config.hidden_size**0.5, "norm_offset": 1.0}


def _gemma2_fields(config: Config) -> dict[str, Any]:
    return _gemma_fields(config) | {"logit_softcap": float(config.final_logit_softcapping or 0)}


def _gemma4_fields(config: Config) -> dict[str, Any]:
    return _gemma2_fields(config) | {"norm_offset": 0.0}


def _gemma_implied(config: Config) -> dict[str, Any]:
    return {"hidden_act": config.hidden_activation, "sliding_window_size": config.sliding_window}


def _glm4_moe_fields(config: Config) -> dict[str, Any]:
    return {"draft_layers": int(getattr(config, "num_nextn_predict_layers", 1) or 0)}


def _glm4_moe_implied(config: Config) -> dict[str, Any]:
    routing = {"scoring_func": "sigmoid", "topk_method": "noaux_tc", "decoder_sparse_step": 1}
    return routing | {"add_qk_norm": config.use_qk_norm}


def _minimax_implied(config: Config) -> dict[str, Any]:
    betas = (f"layernorm_{block}_beta" for block in ("full_attention", "linear_attention", "mlp"))
    routing = {"scoring_func": "sigmoid", "use_routing_bias": True}
    attention = {"qk_norm_type": "per_layer", "attn_type_list": [1] * config.num_hidden_layers}
    return routing | attention | dict.fromkeys(betas, 1)


WINDOWS = ("use_sliding_window", "max_window_layers")
PARTIAL = ("partial_rotary_factor",)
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
    "llama": Family("LlamaForCausalLM", _llama, first_release=True),
    "mistral": Family("MistralForCausalLM", _mistral, first_release=True),
    "qwen2": Family("Qwen2ForCausalLM", _qwen2, (*WINDOWS, "use_mrope"), first_release=True),
    "qwen3": Family("Qwen3ForCausalLM", _qwen3, WINDOWS, first_release=True),
    "granite": Family("GraniteForCausalLM", _granite, (), _granite_gains, first_release=True),
    "phi3": Family("Phi3ForCausalLM", _phi3, (*PHI3_ROPE, "layer_types"), first_release=True, rope_settings=PARTIAL),
    "mixtral": Family("MixtralForCausalLM", _mixtral, ("layer_types",), first_release=True),
    "qwen2_moe": Family("Qwen2MoeForCausalLM", _qwen2_moe, WINDOWS, first_release=True),
    "qwen3_moe": Family("Qwen3MoeForCausalLM", _qwen3_moe, (*WINDOWS, "layer_types"), first_release=True),
    "granitemoe": Family("GraniteMoeForCausalLM", _granite_moe, (), _granite_gains, first_release=True),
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
        _glm4_moe_fields,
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
        window_type="chunked_attention",
        transposed_experts=True,
    ),
}
# Real checkpoints of these have activations past 65,504. A CPU's are float32 whatever the weights' dtype.
OVERFLOW_FLOAT16 = ("gemma2", "gemma3_text", "glm4")
