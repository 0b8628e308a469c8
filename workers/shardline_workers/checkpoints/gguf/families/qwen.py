"""Registers Qwen's hybrids, and the language models within its vision models."""

from shardline_workers.checkpoints.gguf.families.family import (
    Config,
    GgufFamily,
    all_but_every,
    read_biases,
    read_qwen_experts,
    read_shared_width,
)
from shardline_workers.checkpoints.gguf.metadata import MetadataKeys

SECTIONS = "rope.dimension_sections"


def _mrope(keys: MetadataKeys, config: Config) -> Config:
    """A file has a fourth section, which is empty."""
    keys.drop("n_deepstack_layers")  # only images reach them
    if (sections := keys.unread.pop(SECTIONS, None)) is None:
        return {}
    if not isinstance(sections, list) or any(sections[3:]):
        raise keys.refusal(SECTIONS, sections)
    return {"rope_scaling": config.get("rope_scaling", {"rope_type": "default"}) | {"mrope_section": sections[:3]}}


def _qwen3_vl(keys: MetadataKeys, config: Config) -> Config:
    return _mrope(keys, config) | read_biases(keys, config)


def _qwen3_vl_moe(keys: MetadataKeys, config: Config) -> Config:
    return _qwen3_vl(keys, config) | read_qwen_experts(keys, config, True)


def _delta_net(keys: MetadataKeys, config: Config) -> Config:
    """The keys are Mamba's, and mean other things here."""
    by_interval = all_but_every(keys.count("full_attention_interval", 2**31, 4), keys.layers)
    recurrent = keys.each_layer("attention.recurrent_layers", by_interval)
    heads, width = keys.count("ssm.time_step_rank", 2**31), keys.count("ssm.inner_size", 2**31)
    return read_biases(keys, config) | {
        "layer_types": ["linear_attention" if each else "full_attention" for each in recurrent],
        "linear_conv_kernel_dim": keys.take("ssm.conv_kernel"),
        "linear_key_head_dim": keys.take("ssm.state_size"),
        "linear_value_head_dim": width // (heads or 1),
        "linear_num_key_heads": keys.take("ssm.group_count"),
        "linear_num_value_heads": heads,
    }


def _qwen3_next(keys: MetadataKeys, config: Config) -> Config:
    shared = {"shared_expert_intermediate_size": read_shared_width(keys)}
    return _delta_net(keys, config) | read_qwen_experts(keys, config, True) | shared


def _qwen3_5(keys: MetadataKeys, config: Config) -> Config:
    return _delta_net(keys, config) | _mrope(keys, config)


def _qwen3_5_moe(keys: MetadataKeys, config: Config) -> Config:
    return _qwen3_next(keys, config) | _mrope(keys, config)


FAMILIES = {
    "qwen2vl": GgufFamily("qwen2_5_vl_text", _mrope),  # Qwen2-VL's language model is the same
    "qwen3vl": GgufFamily("qwen3_vl_text", _qwen3_vl),
    "qwen3vlmoe": GgufFamily("qwen3_vl_moe_text", _qwen3_vl_moe),
    "qwen3next": GgufFamily("qwen3_next", _qwen3_next, partial_rope=True),
    "qwen35": GgufFamily("qwen3_5_text", _qwen3_5, partial_rope=True, tiled=True),
    "qwen35moe": GgufFamily("qwen3_5_moe_text", _qwen3_5_moe, partial_rope=True, tiled=True),
}
