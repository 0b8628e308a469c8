"""Registers Qwen's hybrids, and the language models within its vision models. Most of them have M-RoPE."""

from typing import Any

from msgspec.structs import replace

from shardline_core.errors import SetupError, quote
from shardline_workers.models.architecture import LayerSpec, Mixer
from shardline_workers.models.families.family import (
    PARTIAL,
    WINDOWS,
    Config,
    Family,
    read_attention,
    read_biases,
    read_mlp,
    read_qwen_moe,
    read_window,
    require_silu,
)
from shardline_workers.models.specs.attention import Attention
from shardline_workers.models.specs.base import Rope
from shardline_workers.models.specs.feed_forward import Mlp, MoE
from shardline_workers.models.specs.recurrent import GatedDeltaNet

MROPE = ("mrope_section", "mrope_interleaved")  # as in transformers, the family decides whether its axes interleave


def _qwen2_vl(config: Config, index: int) -> LayerSpec:
    sections, pairs = _sections(config, [16, 24, 24]), len(config.rope.frequencies)
    if sum(sections) != pairs:
        raise SetupError(f"The config's mrope_section is {sections}; it must add up to {pairs}, half of a head.")
    rope = replace(config.rope, axes=tuple(axis for axis, size in enumerate(sections) for _ in range(size)))
    attention = read_attention(config, rope=rope, window=read_window(config, index), qkv_bias=True)
    return LayerSpec(attention, read_mlp(config))


def _qwen3_vl(config: Config, index: int) -> LayerSpec:
    return LayerSpec(_attention(config, _interleaved(config, [24, 20, 20])), read_mlp(config))


def _qwen3_vl_moe(config: Config, index: int) -> LayerSpec:
    return replace(_qwen3_vl(config, index), feed_forward=read_qwen_moe(config, index, 0, normalized=True))


def _qwen3_next(config: Config, index: int) -> LayerSpec:
    moe = read_qwen_moe(config, index, config.shared_expert_intermediate_size, config.norm_topk_prob)
    return LayerSpec(_hybrid_mixer(config, index, config.rope), moe)


def _qwen3_5(config: Config, index: int) -> LayerSpec:
    return LayerSpec(_hybrid_mixer(config, index, _interleaved(config, [11, 11, 10])), read_mlp(config))


def _qwen3_5_moe(config: Config, index: int) -> LayerSpec:
    expert = Mlp(config.moe_intermediate_size, config.activation)
    shared = replace(expert, width=config.shared_expert_intermediate_size)
    moe = MoE(expert, config.num_experts, config.num_experts_per_tok, shared)
    return replace(_qwen3_5(config, index), feed_forward=moe)


def _attention(config: Config, rope: Rope) -> Attention:
    return read_attention(config, rope=rope, qk_norm="head", **read_biases(config))


def _hybrid_mixer(config: Config, index: int, rope: Rope) -> Mixer:
    """Reads both kinds, so that a model with only one has all of its keys read."""
    require_silu(config)
    heads = config.linear_num_key_heads, config.linear_num_value_heads
    delta = GatedDeltaNet(
        config.linear_conv_kernel_dim, *heads, config.linear_key_head_dim, config.linear_value_head_dim
    )
    attention = replace(_attention(config, rope), gated=True)
    return delta if config.layer_types[index] == "linear_attention" else attention


def _sections(config: Config, default: list[int]) -> list[int]:
    """Reads how many of a head's pairs rotate by time, by height and by width."""
    sections = config.rope_parameters.get("mrope_section") or default
    if not (isinstance(sections, list) and len(sections) == 3 and all(type(n) is int and n >= 0 for n in sections)):
        raise SetupError(f"The config's mrope_section is {quote(sections)}; it must be three counts.")
    return sections


def _interleaved(config: Config, default: list[int]) -> Rope:
    """The pairs take time, height and width in turn. Once the height or the width has its count, time has its turns."""
    sections, rope = _sections(config, default), config.rope
    pairs = range(len(rope.frequencies))
    axes = tuple(pair % 3 if pair // 3 < sections[pair % 3] else 0 for pair in pairs)
    return Rope(rope.frequencies, rope.gain, rope.long_frequencies, axes=axes)


def _untied(raw: dict[str, Any]) -> dict[str, Any]:
    """The vision model's config decides this, and by default it ties nothing."""
    return {"tie_word_embeddings": False} | raw


def _hybrid_implied(config: Config) -> dict[str, Any]:
    gate = "silu" if getattr(config.parsed, "output_gate_type", None) == "silu" else "swish"
    experts = {"mlp_only_layers": [], "decoder_sparse_step": 1, "norm_topk_prob": True}
    return {"attn_output_gate": True, "output_gate_type": gate} | experts


HYBRID_UNUSED = ("full_attention_interval", "mamba_ssm_dtype", "mtp_num_hidden_layers", "mtp_use_dedicated_embeddings")
QWEN2_VL = Family("Qwen2VLForConditionalGeneration", _qwen2_vl, WINDOWS, rope_settings=MROPE[:1], respell=_untied)
QWEN3_NEXT = Family(
    "Qwen3NextForCausalLM",
    _qwen3_next,
    (*PARTIAL, *HYBRID_UNUSED, "num_nextn_predict_layers"),
    lambda _: {"norm_offset": 1.0},
    implied=_hybrid_implied,
    rope_settings=PARTIAL,
    layer_types=("full_attention", "linear_attention"),
)
QWEN3_5 = QWEN3_NEXT._replace(architecture="Qwen3_5ForCausalLM", layer=_qwen3_5, rope_settings=(*PARTIAL, *MROPE))
FAMILIES = {
    "qwen2_vl_text": QWEN2_VL,
    "qwen2_5_vl_text": QWEN2_VL._replace(architecture="Qwen2_5_VLForConditionalGeneration"),
    "qwen3_vl_text": Family("Qwen3VLForConditionalGeneration", _qwen3_vl, rope_settings=MROPE, respell=_untied),
    "qwen3_vl_moe_text": Family(
        "Qwen3VLMoeForConditionalGeneration",
        _qwen3_vl_moe,
        implied=lambda _: {"norm_topk_prob": True},
        rope_settings=MROPE,
        respell=_untied,
        transposed_experts=None,
    ),
    "qwen3_next": QWEN3_NEXT,
    "qwen3_5_text": QWEN3_5,
    "qwen3_5_moe_text": QWEN3_5._replace(
        architecture="Qwen3_5MoeForCausalLM",
        layer=_qwen3_5_moe,
        no_effect=(*QWEN3_5.no_effect, "intermediate_size"),
        llama_keys=lambda config: {"intermediate_size": config.moe_intermediate_size},
    ),
}
