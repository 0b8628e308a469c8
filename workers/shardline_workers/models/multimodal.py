"""Finds the language model and the vision tower in the config of a model that also sees or hears."""

import json
import logging
import re
from typing import Any, NamedTuple

from shardline_core.errors import first_line, quote, shorten
from shardline_workers.models.config_keys import NO_EFFECT
from shardline_workers.models.specs.vision import TowerKind, Vision

log = logging.getLogger("shardline")


class Wrapper(NamedTuple):
    """Registers the `model_type` of a config that holds a language model's under `text_config`."""

    architecture: str
    family: str  # the language model's, unless it names another
    tower: TowerKind | None = None  # without one, only its text is served
    no_effect: tuple[str, ...] = ()  # keys that its makers write, at either level, and that no code of the text reads


SMOLVLM_KEYS = (
    *("scale_factor", "pixel_shuffle_factor", "perceiver_config", "use_resampler", "qk_layer_norms"),
    *("neftune_noise_alpha", "use_cache", "use_reentrant_checkpointing"),
)
QWEN_KEYS = ("language_model_only",)
KIMI_KEYS = ("ignore_index", "projection_hidden_size", "projection_layer_norm_eps")
MULTIMODAL = {
    "gemma3": Wrapper("Gemma3ForConditionalGeneration", "gemma3_text", "gemma3"),
    "gemma4": Wrapper("Gemma4ForConditionalGeneration", "gemma4_text", "gemma4"),
    "gemma4_unified": Wrapper("Gemma4UnifiedForConditionalGeneration", "gemma4_unified_text"),
    "idefics3": Wrapper("Idefics3ForConditionalGeneration", "llama", "idefics3", SMOLVLM_KEYS),
    "kimi_k25": Wrapper("KimiK25ForConditionalGeneration", "deepseek_v3", None, KIMI_KEYS),
    "llama4": Wrapper("Llama4ForConditionalGeneration", "llama4_text"),
    "mistral3": Wrapper("Mistral3ForConditionalGeneration", "mistral"),
    "qwen2_vl": Wrapper("Qwen2VLForConditionalGeneration", "qwen2_vl_text", "qwen"),
    "qwen2_5_vl": Wrapper("Qwen2_5_VLForConditionalGeneration", "qwen2_5_vl_text", "qwen"),
    "qwen3_vl": Wrapper("Qwen3VLForConditionalGeneration", "qwen3_vl_text", "qwen"),
    "qwen3_vl_moe": Wrapper("Qwen3VLMoeForConditionalGeneration", "qwen3_vl_moe_text", "qwen"),
    "qwen3_5": Wrapper("Qwen3_5ForConditionalGeneration", "qwen3_5_text", "qwen", QWEN_KEYS),
    "qwen3_5_moe": Wrapper("Qwen3_5MoeForConditionalGeneration", "qwen3_5_moe_text", "qwen", QWEN_KEYS),
    "smolvlm": Wrapper("SmolVLMForConditionalGeneration", "llama", "idefics3", SMOLVLM_KEYS),
}
RESPELLED = {"Kimi_K25ForConditionalGeneration": "KimiK25ForConditionalGeneration"}  # transformers' and its makers'
FLAT = ("qwen2_vl", "qwen2_5_vl")  # their makers' configs have the language model's keys at the top
OUTER_KEYS = {"architectures", "model_type", "text_config", "quantization_config", "compression_config"}
INHERITED = {"dtype", "torch_dtype", "eos_token_id", "tie_word_embeddings"}
OTHER_MEDIA = re.compile(r"vision|image|video|audio|projector|spatial_merge|_token_index$")
# transformers 4 wrote every default into an inner config. These are all off unless set.
OLD_DEFAULTS = {"add_cross_attention", "is_decoder", "pruned_heads", "tf_legacy_loss", "tie_encoder_decoder"}
OLD_DEFAULTS |= {"torchscript", "use_bfloat16"}


def nested(raw: dict[str, Any]) -> dict[str, Any]:
    """Gives a multimodal config its usual form, in which the language model's keys are under `text_config`."""
    if isinstance(names := raw.get("architectures"), list):
        raw = raw | {"architectures": [RESPELLED.get(str(name), name) for name in names]}
    if raw.get("model_type") not in FLAT or raw.get("text_config") is not None:
        return raw
    text = {key: value for key, value in raw.items() if key not in OUTER_KEYS and not OTHER_MEDIA.search(key)}
    return {key: value for key, value in raw.items() if key not in text or key in INHERITED} | {"text_config": text}


def is_multimodal(raw: dict[str, Any]) -> bool:
    return str(raw.get("model_type")) in MULTIMODAL and isinstance(raw.get("text_config"), dict)


def text_config(raw: dict[str, Any]) -> dict[str, Any]:
    """Returns the language model's config, with what the outer one says about it."""
    wrapper, inner = MULTIMODAL[raw["model_type"]], raw["text_config"]
    unread = {"architectures", *wrapper.no_effect}
    text = {key: value for key, value in inner.items() if key not in unread and (value or key not in OLD_DEFAULTS)}
    if text.get("model_type") in (None, raw["model_type"], "kimi_k2"):
        text["model_type"] = wrapper.family
    for name in sorted(raw.keys() - OUTER_KEYS - INHERITED - unread):
        if raw[name] not in (None, text.get(name)) and not (OTHER_MEDIA.search(name) or NO_EFFECT.fullmatch(name)):
            shown = ascii(shorten(name))[1:-1]
            log.warning("The config's %s is %s, which is not read outside text_config", shown, quote(raw[name]))
    if dtype := raw.get("dtype") or raw.get("torch_dtype"):
        text["dtype"] = dtype
    if raw.get("tie_word_embeddings"):  # where the two disagree, a head that the checkpoint stores is still used
        text["tie_word_embeddings"] = True
    elif wrapper.tower == "qwen":  # only the outer config has a default
        text.setdefault("tie_word_embeddings", False)
    return text


def read_vision(raw: dict[str, Any]) -> Vision | None:
    """Describes a config's vision tower, if it has one that can be served. A faulty one leaves the text servable."""
    kind = MULTIMODAL[raw["model_type"]].tower if is_multimodal(raw) else None
    if kind is None or not raw.get("vision_config"):
        return None
    kept = {key: value for key, value in raw.items() if key not in ("quantization_config", "compression_config")}
    written = json.dumps(kept | {"audio_config": None} if "audio_config" in kept else kept)
    try:
        config = parse_config(written)
        levels = _count_levels(config)
        weights = _count_weights(kind, config, levels)
    except Exception as error:  # transformers' validators raise many kinds
        log.warning("The model will take no images, as its vision_config is not valid: %s", first_line(error))
        return None
    if kind == "gemma3":
        return Vision(kind=kind, config=written, weights=weights, bidirectional="all")
    if kind == "gemma4":
        text = config.text_config
        layers: Any = "sliding" if text.use_bidirectional_attention == "vision" else "none"
        return Vision(kind=kind, config=written, weights=weights, bidirectional=layers, filler=text.pad_token_id)
    return Vision(kind=kind, config=written, weights=weights, levels=levels)


def parse_config(written: str) -> Any:
    """Returns transformers' form of `Vision.config`."""
    from transformers import CONFIG_MAPPING

    raw = json.loads(written)
    return CONFIG_MAPPING[raw["model_type"]](**raw)


def _count_levels(config: Any) -> int:
    """Counts a tower's outputs. DeepStack taps only layers that exist, and Qwen3.5's configs keep its key, unread."""
    if not config.model_type.startswith("qwen3_vl"):
        return 1
    tower = config.vision_config
    return 1 + len({index for index in tower.deepstack_visual_indexes if 0 <= index < tower.depth})


def _count_weights(kind: TowerKind, config: Any, levels: int) -> int:
    """Counts a tower's large matrices, since importing its code to count exactly takes seconds."""
    tower, hidden = config.vision_config, config.text_config.hidden_size
    width = getattr(tower, "embed_dim", tower.hidden_size)
    inner = getattr(tower, "intermediate_size", None) or width * tower.mlp_ratio
    gated = config.model_type in ("qwen2_5_vl", "gemma4")
    depth = tower.depth if kind == "qwen" else tower.num_hidden_layers
    layers = depth * width * (4 * width + (3 if gated else 2) * inner)
    if kind == "qwen":
        merged = width * tower.spatial_merge_size**2
        return int(layers + levels * merged * (merged + hidden))
    positions = 2 * tower.position_embedding_size if kind == "gemma4" else (tower.image_size // tower.patch_size) ** 2
    return int(layers + width * (positions + hidden * getattr(config, "scale_factor", 1) ** 2))
