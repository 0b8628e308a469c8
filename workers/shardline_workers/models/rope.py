"""Reads a config's rotary settings. transformers supplies the scaling formulas."""

import copy
from typing import Any

from shardline_core.errors import SetupError
from shardline_workers.models.specs.base import Rope

ROPE_SETTINGS = {
    "default": (),
    "linear": ("factor",),
    "dynamic": ("factor",),
    "llama3": ("factor", "low_freq_factor", "high_freq_factor"),
    "yarn": ("factor", "attention_factor", "beta_fast", "beta_slow", "mscale", "mscale_all_dim", "truncate"),
    "longrope": ("factor", "attention_factor", "short_factor", "long_factor"),
    "proportional": ("factor",),
}
ORIGINAL = "original_max_position_embeddings"
ANY_KINDS_SETTINGS = ("rope_type", "type", "rope_theta", "partial_rotary_factor", "finetuned", ORIGINAL)


def is_by_layer_type(settings: object) -> bool:
    """Tells whether RoPE settings hold one set for each name in `layer_types`."""
    return isinstance(settings, dict) and any(isinstance(each, dict) for each in settings.values())


def read_rope(whole: Any, layer_type: str, head_dim: int, extra: tuple[str, ...]) -> tuple[Rope, dict[str, int]]:
    """Returns a kind of layer's RoPE spec, and the lengths for `Architecture`. `extra` names the family's own settings.

    Dynamic scaling starts past the longest sequence.
    """
    config, rope = copy.copy(whole), whole.rope_parameters
    if not isinstance(rope := rope.get(layer_type) if is_by_layer_type(rope) else rope, dict):
        raise SetupError(f"The config's rope_parameters has no settings for its {layer_type} layers.")
    config.head_dim, vars(config)["rope_parameters"] = head_dim, rope  # some configs would insist on settings by type
    if (kind := rope.get("rope_type")) not in ROPE_SETTINGS:
        raise SetupError(f"The RoPE scaling {kind!r} is not supported. Supported: {', '.join(ROPE_SETTINGS)}.")
    known = {*ANY_KINDS_SETTINGS, *ROPE_SETTINGS[kind], *extra}
    if kind == "yarn":  # the names in its authors' code, which vLLM and SGLang read and transformers does not
        known |= {"attn_factor", "extrapolation_factor"} if rope.get("extrapolation_factor") == 1 else {"attn_factor"}
    if unknown := [name for name, value in rope.items() if name not in known and value is not None]:
        raise SetupError(f"The RoPE setting {unknown[0]!r} is not supported with the scaling {kind!r}.")
    part = 1 if kind == "proportional" else rope.get("partial_rotary_factor", 1)  # that kind pads with zeros
    if part != 1 and "partial_rotary_factor" not in extra:
        raise SetupError(f"The config's partial_rotary_factor is {part}; the {config.model_type} family takes only 1.")
    try:
        if not 0 < (rotary_dim := int(head_dim * part)) <= head_dim or rotary_dim % 2:
            raise ValueError(f"they rotate {rotary_dim} of a head's {head_dim} dimensions")
        frequencies, gain = _frequencies(config, rotary_dim, None)
        fields, long = {"max_positions": config.max_position_embeddings}, tuple[float, ...]()
        if kind == "longrope":
            long, _ = _frequencies(config, rotary_dim, rope[ORIGINAL] + 1)
            fields["short_tokens"] = int(rope[ORIGINAL])
        elif kind == "yarn":  # it is often added to a config whose max_position_embeddings stays as it was
            stretched = min(int(rope[ORIGINAL] * (rope["factor"] or 1)), 2**31 - 1)
            fields["max_positions"] = max(config.max_position_embeddings, stretched)
    except (ArithmeticError, KeyError, RuntimeError, TypeError, ValueError) as error:
        raise SetupError(f"The config's RoPE settings {rope} are not valid: {error}") from error
    return Rope(frequencies, gain, long), fields


def _frequencies(config: Any, rotary_dim: int, length: int | None) -> tuple[tuple[float, ...], float]:
    import torch  # a config that is in the start cache needs none

    rope = config.rope_parameters
    frequencies, gain = 1.0 / rope["rope_theta"] ** (torch.arange(0, rotary_dim, 2) / rotary_dim), 1.0
    if rope["rope_type"] != "default":
        from transformers.modeling_rope_utils import ROPE_INIT_FUNCTIONS

        frequencies, gain = ROPE_INIT_FUNCTIONS[rope["rope_type"]](config, seq_len=length)
    if rope.get("attn_factor") is not None and rope.get("attention_factor") is None:
        gain *= rope["attn_factor"]  # it multiplies YaRN's own gain, where attention_factor replaces it
    if rope["rope_type"] == "proportional" and 2 * len(frequencies) != rotary_dim:
        raise ValueError(f"they rotate {2 * len(frequencies)} of a head's {rotary_dim} dimensions")
    if not frequencies.isfinite().all():
        raise ValueError("they give frequencies that are not finite")
    if not 0 < gain < 1e9:
        raise ValueError(f"they multiply queries and keys by {gain}")
    return tuple(frequencies.tolist()), float(gain)
