"""Finds the language model in the config of a model that also sees or hears. Only its text is served."""

import logging
import re
from typing import Any, NamedTuple

from shardline_core.errors import quote, shorten
from shardline_workers.models.config_keys import NO_EFFECT

log = logging.getLogger("shardline")


class Wrapper(NamedTuple):
    """Registers the `model_type` of a config that holds a language model's under `text_config`."""

    architecture: str
    family: str  # the language model's, unless it names another


MULTIMODAL = {
    "gemma3": Wrapper("Gemma3ForConditionalGeneration", "gemma3_text"),
    "gemma4": Wrapper("Gemma4ForConditionalGeneration", "gemma4_text"),
    "gemma4_unified": Wrapper("Gemma4UnifiedForConditionalGeneration", "gemma4_unified_text"),
    "llama4": Wrapper("Llama4ForConditionalGeneration", "llama4_text"),
    "mistral3": Wrapper("Mistral3ForConditionalGeneration", "mistral"),
}
OUTER_KEYS = {"architectures", "model_type", "text_config", "quantization_config", "compression_config"}
INHERITED = {"dtype", "torch_dtype", "eos_token_id", "tie_word_embeddings"}
OTHER_MEDIA = re.compile(r"vision|image|video|audio|projector|spatial_merge|_token_index$")


def is_multimodal(raw: dict[str, Any]) -> bool:
    return str(raw.get("model_type")) in MULTIMODAL and isinstance(raw.get("text_config"), dict)


def text_config(raw: dict[str, Any]) -> dict[str, Any]:
    """Returns the language model's config, with what the outer one says about it."""
    text: dict[str, Any] = {"model_type": MULTIMODAL[raw["model_type"]].family} | raw["text_config"]
    text.pop("architectures", None)
    for name in sorted(raw.keys() - OUTER_KEYS - INHERITED):
        if raw[name] not in (None, text.get(name)) and not (OTHER_MEDIA.search(name) or NO_EFFECT.fullmatch(name)):
            shown = ascii(shorten(name))[1:-1]
            log.warning("The config's %s is %s, which is not read outside text_config", shown, quote(raw[name]))
    if dtype := raw.get("dtype") or raw.get("torch_dtype"):
        text["dtype"] = dtype
    if raw.get("tie_word_embeddings"):  # where the two disagree, a head that the checkpoint stores is still used
        text["tie_word_embeddings"] = True
    return text
