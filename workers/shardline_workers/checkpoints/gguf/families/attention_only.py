"""Registers the GGUF architectures whose every layer has plain attention."""

from shardline_core.errors import SetupError
from shardline_workers.checkpoints.gguf.families.family import (
    SIGMOID,
    Config,
    GgufFamily,
    all_but_every,
    read_biases,
    read_deepseek_experts,
    read_expert_width,
    read_experts,
    read_qwen_experts,
    read_shared_width,
)
from shardline_workers.checkpoints.gguf.metadata import MetadataKeys

LAYER_TABLE = "per_layer_token_embd.weight"
WINDOW, PATTERN = "attention.sliding_window", "attention.sliding_window_pattern"


def _llama(keys: MetadataKeys, config: Config) -> Config:
    """Mistral and Mixtral are written as llama too."""
    window = _window(keys, config)
    if keys.unread.get("expert_count"):
        return window | read_experts(keys, config) | {"model_type": "mixtral"}
    return window | ({"model_type": "mistral"} if window["sliding_window"] else read_biases(keys, config))


def _window(keys: MetadataKeys, _: Config) -> Config:
    return {"sliding_window": keys.take(WINDOW, 0) or None}


def _qwen2_moe(keys: MetadataKeys, config: Config) -> Config:
    own = {"shared_expert_intermediate_size": read_shared_width(keys), "qkv_bias": keys.has(r"attn_q\.bias")}
    return own | read_qwen_experts(keys, config, False)


def _rotating_layers(keys: MetadataKeys, period: int) -> list[int]:
    """Returns `no_rope_layers`, in which 1 means RoPE."""
    return keys.each_layer("attention.rope_pattern", all_but_every(period, keys.layers))


def _sliding_layers(keys: MetadataKeys, period: int, window: int = 0) -> Config:
    """Reads which layers slide. A file lists them, or gives the period of the full layers, or says nothing."""
    if not isinstance(keys.unread.get(PATTERN), list):
        period = keys.count(PATTERN, 2**31, period)
    slides, window = keys.each_layer(PATTERN, all_but_every(period, keys.layers)), keys.take(WINDOW, window)
    kinds = ["sliding_attention" if each and window else "full_attention" for each in slides]
    return {"layer_types": kinds} | ({"sliding_window": window} if window else {})


def _two_ropes(keys: MetadataKeys, config: Config, sliding_base: float) -> Config:
    """Gives the full layers the file's base and scaling, and the sliding layers a base of their own."""
    full = {"rope_type": "default", "rope_theta": config.pop("rope_theta")} | config.pop("rope_scaling", {})
    sliding = {"rope_type": "default", "rope_theta": keys.take("rope.freq_base_swa", sliding_base)}
    return {"rope_parameters": {"full_attention": full, "sliding_attention": sliding}}


def _olmo(keys: MetadataKeys, config: Config) -> Config:
    """OLMo 3 is written as olmo2, with a window."""
    if not keys.unread.get(WINDOW):
        return read_biases(keys, config)
    own = _sliding_layers(keys, 4) | _two_ropes(keys, config, config["rope_theta"])
    return own | read_biases(keys, config) | {"model_type": "olmo3"}


def _mistral3(keys: MetadataKeys, config: Config) -> Config:
    """Mistral Small 3 is written as mistral3 too, and has no YaRN."""
    if (scaling := config.get("rope_scaling", {})).get("rope_type") != "yarn":
        return {"model_type": "mistral", "sliding_window": None}
    if divisor := keys.take("rope.scaling.yarn_log_multiplier", 0):
        scaling |= {"mscale": 1.0, "mscale_all_dim": divisor}
    return {"rope_scaling": scaling | {"llama_4_scaling_beta": keys.take("attention.temperature_scale", 0.0)}}


def _gemma_scale(keys: MetadataKeys, config: Config, layers_of_27b: int) -> Config:
    """A file does not give the scale of attention, which goes by the head size in all but the 27B models."""
    by_width = keys.layers == layers_of_27b and config["num_attention_heads"]
    scalar = config["hidden_size"] // config["num_attention_heads"] if by_width else config["head_dim"]
    return {"query_pre_attn_scalar": scalar}


def _softcap(keys: MetadataKeys, name: str, default: float = 0) -> Config:
    return {name: float(keys.take(name, default)) or None}


def _gemma2(keys: MetadataKeys, config: Config) -> Config:
    keys.require("rope.freq_base_swa", config["rope_theta"])
    caps = _softcap(keys, "attn_logit_softcapping", 50) | _softcap(keys, "final_logit_softcapping", 30)
    return caps | _sliding_layers(keys, 2, 4096) | _gemma_scale(keys, config, 46)


def _gemma3(keys: MetadataKeys, config: Config) -> Config:
    own = _sliding_layers(keys, 6) | _two_ropes(keys, config, 10000.0)
    return own | _softcap(keys, "final_logit_softcapping") | _gemma_scale(keys, config, 62)


def _gemma4(keys: MetadataKeys, config: Config) -> Config:
    """The file's plain keys describe the full layers' heads, and the config's describe the sliding layers'."""
    own = _sliding_layers(keys, 6) | _two_ropes(keys, config, 10000.0) | _softcap(keys, "final_logit_softcapping")
    full = [index for index, kind in enumerate(own["layer_types"]) if kind == "full_attention"]
    if keys.layers - 1 not in full:  # transformers would make it one
        raise SetupError(f"The last layer of {keys.what} is not one of full attention, as Gemma 4's must be.")
    head_dim = keys.take("attention.key_length_swa")
    keys.require("attention.value_length_swa", head_dim)
    keys.require("rope.dimension_count_swa", head_dim)
    kv_heads = keys.each_layer("attention.head_count_kv", [config["num_key_value_heads"]] * keys.layers)
    layers = {
        str(index): {"head_dim": config["head_dim"] if index in full else head_dim, "num_key_value_heads": heads}
        for index, heads in enumerate(kv_heads)
    }
    shared, width = keys.count("attention.shared_kv_layers", keys.layers, 0), config["intermediate_size"]
    widths = keys.each_layer("feed_forward_length", alike := [width] * keys.layers)
    if widths not in (alike, alike[shared:] + [2 * width] * shared):
        raise keys.refusal("feed_forward_length", widths)
    own["rope_parameters"]["full_attention"] = _proportional(keys, own["rope_parameters"]["full_attention"])
    own |= {
        "head_dim": head_dim,
        "per_layer_config": layers,
        "attention_k_eq_v": f"blk.{full[0]}.attn_v.weight" not in keys.tensors,
        "num_kv_shared_layers": shared,
        "use_double_wide_mlp": widths != alike,
        "hidden_size_per_layer_input": keys.take("embedding_length_per_layer_input", 0),
        "vocab_size_per_layer_input": keys.tensors[LAYER_TABLE].shape[0] if LAYER_TABLE in keys.tensors else 0,
    }
    experts = {
        "num_experts": keys.take("expert_count", 0),
        "top_k_experts": keys.take("expert_used_count", 0),
        "moe_intermediate_size": read_expert_width(keys, config),
    }
    return own | experts | {"enable_moe_block": True} if keys.has(r"ffn_gate_inp\.weight") else own


def _proportional(keys: MetadataKeys, rope: Config) -> Config:
    """Gemma 4's full layers rotate only their first pairs. A file divides the other frequencies by 1e30."""
    if not (factors := rope.get("short_factor")):
        return rope
    rotating = factors.count(1)
    if not all(factor > 1e20 for factor in factors[rotating:]):
        raise SetupError(f"{keys.what}: the tensor rope_freqs.weight must hold ones, and then only 1e30.")
    share = min((rotating + 1e-6) / len(factors), 1.0)  # transformers multiplies back and rounds down
    return {"rope_type": "proportional", "rope_theta": rope["rope_theta"], "partial_rotary_factor": share}


def _gpt_oss(keys: MetadataKeys, config: Config) -> Config:
    keys.require("rope.freq_base_swa", config["rope_theta"])
    scaling = config.get("rope_scaling", {"rope_type": "default"})
    if scaling["rope_type"] == "yarn":
        scaling.setdefault("truncate", False)  # as the model was trained. The first files do not say
    return _sliding_layers(keys, 2) | read_experts(keys, config) | read_biases(keys, config) | {"rope_scaling": scaling}


def _glm4_moe(keys: MetadataKeys, config: Config) -> Config:
    keys.require("expert_gating_func", SIGMOID)
    own = read_biases(keys, config) | {"use_qk_norm": keys.has(r"attn_q_norm\.weight")}
    return own | read_deepseek_experts(keys, config) | {"num_nextn_predict_layers": keys.draft_layers}


def _minimax_m2(keys: MetadataKeys, config: Config) -> Config:
    keys.require("expert_gating_func", SIGMOID)
    return read_experts(keys, config)


def _llama4(keys: MetadataKeys, config: Config) -> Config:
    chunk, step = keys.take(WINDOW, 8192), keys.count("interleave_moe_layer_step", 2**31)
    experts = keys.take("expert_count", 0)
    return {
        "attention_chunk_size": chunk or None,
        "no_rope_layers": _rotating_layers(keys, 4 if chunk else 0),
        "use_qk_norm": experts != 128,  # Maverick has none
        "moe_layers": list(range(step - 1, keys.layers, step)) if step and experts else [],
        "num_local_experts": experts,
        "num_experts_per_tok": keys.take("expert_used_count", 0),
        "intermediate_size": read_expert_width(keys, config),
        "intermediate_size_mlp": config["intermediate_size"],
    }


def _qwen3_moe(keys: MetadataKeys, config: Config) -> Config:
    return read_biases(keys, config) | read_qwen_experts(keys, config, True)


def _smollm3(keys: MetadataKeys, config: Config) -> Config:
    return read_biases(keys, config) | {"no_rope_layers": _rotating_layers(keys, 4)}


FAMILIES = {
    "llama": GgufFamily("llama", _llama, permuted=True),
    "qwen2": GgufFamily("qwen2", lambda *_: {}),
    "qwen3": GgufFamily("qwen3", read_biases),
    "phi3": GgufFamily("phi3", _window, partial_rope=True, fused_up=True),
    "qwen2moe": GgufFamily("qwen2_moe", _qwen2_moe),
    "qwen3moe": GgufFamily("qwen3_moe", _qwen3_moe),
    "smollm3": GgufFamily("smollm3", _smollm3, permuted=True),
    "olmo2": GgufFamily("olmo2", _olmo),
    "mistral3": GgufFamily("ministral3", _mistral3, permuted=True),
    "gemma": GgufFamily("gemma", read_biases),
    "gemma2": GgufFamily("gemma2", _gemma2),
    "gemma3": GgufFamily("gemma3_text", _gemma3),
    "gemma4": GgufFamily("gemma4_text", _gemma4),
    "gpt-oss": GgufFamily("gpt_oss", _gpt_oss),
    "chatglm": GgufFamily("glm", read_biases, partial_rope=True, fused_up=True),
    "glm4": GgufFamily("glm4", read_biases, partial_rope=True, fused_up=True),
    "glm4moe": GgufFamily("glm4_moe", _glm4_moe, partial_rope=True),
    "minimax-m2": GgufFamily("minimax_m2", _minimax_m2, partial_rope=True),
    "llama4": GgufFamily("llama4_text", _llama4),
}
