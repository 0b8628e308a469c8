"""Accounts for every key of a config: it is read, or is listed as having no effect, or is refused."""

import json
import logging
import re
from typing import Any

from shardline_core.errors import SetupError
from shardline_workers.models.architecture import Architecture
from shardline_workers.models.families.family import Family

log = logging.getLogger("shardline")

# Keys that change the mathematics, and the value of each that does not. A family that does not read one refuses others.
NEUTRAL: dict[str, Any] = {
    **dict.fromkeys(("attention_bias", "mlp_bias", "qkv_bias", "lm_head_bias", "qk_layernorm", "use_qk_norm"), False),
    **dict.fromkeys(("rope_interleaved", "use_bidirectional_attention", "alibi", "use_sliding_window"), False),
    **dict.fromkeys(("embedding_multiplier", "residual_multiplier", "logits_scaling", "logit_scale"), 1),
    **dict.fromkeys(("partial_rotary_factor", "routed_scaling_factor"), 1),
    **dict.fromkeys(("attn_logit_softcapping", "final_logit_softcapping", "clip_qkv", "attention_multiplier"), None),
    **dict.fromkeys(("dual_chunk_attention_config", "query_pre_attn_scalar", "attention_chunk_size"), None),
    **dict.fromkeys(("sliding_window", "no_rope_layers", "per_layer_config"), None),
    **dict.fromkeys(("shared_expert_intermediate_size", "shared_intermediate_size"), 0),
    "is_causal": True,
    "add_cross_attention": False,
    "pruned_heads": {},
}
# Keys that transformers reads but does not keep under these names.
OTHER_SPELLINGS = {"rope_theta", "rope_scaling", "torch_dtype", "head_dim", "num_experts", "quantization_config"}
# Keys that are about training, tokens or other tools, in any family.
NO_EFFECT = re.compile(
    r"_.*|.*_(token_id|dropout|pdrop|version)|unsloth.*|transformers\.js_config|auto_map|name_or_path|is_llama_config"
    r"|transformers_weights|tf_legacy_loss|torchscript|use_bfloat16|tie_encoder_decoder|is_decoder|finetuning_task"
    r"|task_specific_params|tokenizer_class|prefix|model_name"
    r"|sentence_transformers|sbert_ce_default_activation_function|is_matryoshka|matryoshka_dimensions"
    r"|initializer_range|pretraining_tp|gradient_checkpointing|output_router_logits|router_(aux_loss_coef|jitter_noise)"
)


class TrackedConfig:
    """Wraps transformers' config, and notes which keys are read."""

    def __init__(self, config: Any) -> None:
        self.parsed = config
        self.read: set[str] = set()

    def __getattr__(self, name: str) -> Any:
        self.read |= {name, self.parsed.attribute_map.get(name, name)}
        return getattr(self.parsed, name)


def check_unread(config: TrackedConfig, raw: dict[str, Any], model: Architecture, own: Family) -> None:
    """Refuses a key that nothing has read, whether the file has it or transformers has given it a default.

    In a family of the first release, a key that is not known to change the mathematics only draws a warning.
    """
    from transformers import GenerationConfig, PreTrainedConfig

    family, values = config.parsed.model_type, config.parsed.to_dict() | raw
    generic = PreTrainedConfig().to_dict().keys() | GenerationConfig().to_dict().keys()
    implied = _implied(model) | own.implied(config)
    for name in sorted(values.keys() - config.read - OTHER_SPELLINGS - generic - set(own.no_effect)):
        if NO_EFFECT.fullmatch(name) or values[name] == implied.get(name) or is_neutral(name, values):
            continue
        shown, value = ascii(name[:200])[1:-1], json.dumps(values[name])[:200]
        if own.first_release and name not in NEUTRAL:
            log.warning("The config's %s is %s, which the %s family does not read", shown, value, family)
            continue
        override = json.dumps({name[:200]: NEUTRAL.get(name)})
        effect = "would change its answers" if name in NEUTRAL else "changes its answers if its maker's code reads it"
        raise SetupError(
            f"The config's {shown} is {value}, which is not supported in the {family} family. "
            f"--hf-overrides '{override}' serves the model without it, which {effect}."
        )


def _implied(model: Architecture) -> dict[str, Any]:
    """Returns keys that makers add to say what the family does anyway, each with the value that says so."""
    if not model.attentions:
        return {}
    attention = model.attentions[0]
    return {
        **dict.fromkeys(("use_qk_norm", "qk_layernorm", "qk_norm"), attention.qk_norm is not None),
        **dict.fromkeys(("attention_bias", "qkv_bias"), attention.qkv_bias),
        "use_sliding_window": any(each.window for each in model.attentions),
        "query_pre_attn_scalar": None if attention.scale else attention.head_dim,
        "rotary_dim": 2 * len(attention.rope.frequencies),
    }


def is_neutral(name: str, values: dict[str, Any]) -> bool:
    value = values[name]
    if name in ("sliding_window", "attention_chunk_size") and isinstance(value, int):
        off = name == "sliding_window" and values.get("use_sliding_window") is False
        return off or not 0 < value < values["max_position_embeddings"]
    if name == "layer_types" and value:
        return set(value) == {"full_attention"}
    return value in (None, NEUTRAL.get(name))
