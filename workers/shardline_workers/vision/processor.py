"""Reads a model's processor files into transformers' image processor, and into the router's placeholder rule."""

import json
import logging
from collections.abc import Mapping
from importlib import import_module
from typing import Any

from msgspec.structs import replace

from shardline_core.errors import SetupError, first_line, quote
from shardline_core.images import MAX_PIXELS
from shardline_core.placeholders import BudgetRule, FixedRule, GridRule, ImageRule, TileRule
from shardline_workers.models.multimodal import parse_config
from shardline_workers.models.specs.vision import Vision

log = logging.getLogger("shardline")

# The default forms need torchvision, and resize a little differently. Naming these gives every node the same pixels.
PROCESSORS = {
    "qwen": ("qwen2_vl", "Qwen2VLImageProcessorPil"),
    "gemma3": ("gemma3", "Gemma3ImageProcessorPil"),
    "gemma4": ("gemma4", "Gemma4ImageProcessorPil"),
    "idefics3": ("idefics3", "Idefics3ImageProcessorPil"),
}
FIXED_SETTINGS = {"do_resize": True, "do_pan_and_scan": False}  # which the rules take for granted
# What --mm-processor-kwargs may change. A processor's other settings belong to its tower's weights.
ADJUSTABLE = {
    "qwen": ("max_pixels", "min_pixels", "size"),
    "gemma3": (),
    "gemma4": ("max_soft_tokens",),
    "idefics3": ("size", "do_image_splitting"),
}
PIXEL_LIMITS = {"min_pixels": "shortest_edge", "max_pixels": "longest_edge"}  # Qwen's older names for those of `size`


def with_processor(vision: Vision, files: Mapping[str, bytes]) -> Vision:
    """Completes a spec from a model's side files. It raises ValueError, with a clause, if they will not do."""
    try:
        settings = json.loads(files.get("processor_config.json", b"{}")).get("image_processor")
        settings = settings or json.loads(files.get("preprocessor_config.json", b"null"))
        if settings is not None:
            return _with_settings(vision, settings | FIXED_SETTINGS, files)
    except Exception as error:  # transformers raises many kinds
        raise ValueError(f"its image processor's settings are not valid ({first_line(error)})") from error
    raise ValueError("its checkpoint has no preprocessor_config.json")


def adjust_processor(vision: Vision, changes: Mapping[str, Any], files: Mapping[str, bytes]) -> Vision:
    """Applies --mm-processor-kwargs to a completed spec. Another family's are skipped, as they outlast a live load."""
    _check_changes(changes)
    own = {name: value for name, value in changes.items() if name in ADJUSTABLE[vision.kind]}
    if others := sorted(changes.keys() - own.keys()):
        log.warning("Ignoring --mm-processor-kwargs' %s: this model's processor has no such setting", ", ".join(others))
    if not own:
        return vision
    settings = {name: value for name, value in json.loads(vision.processor).items() if name not in PIXEL_LIMITS}
    asked = own.pop("size", {}) | {new: own.pop(old) for old, new in PIXEL_LIMITS.items() if old in own}
    if asked or vision.kind == "qwen":  # whose older names have just been dropped
        own["size"] = size = dict(open_processor(vision).size) | asked
        if size.get("shortest_edge", 0) > size["longest_edge"]:
            if "shortest_edge" in asked:
                raise SetupError(f"--mm-processor-kwargs puts the least size above the greatest: {json.dumps(size)}.")
            size["shortest_edge"] = size["longest_edge"]
    try:
        return _with_settings(vision, settings | own, files)
    except Exception as error:  # transformers raises many kinds
        raise SetupError(f"--mm-processor-kwargs does not suit the model's processor: {first_line(error)}") from error


def _check_changes(changes: Mapping[str, Any]) -> None:
    def is_count(value: object) -> bool:
        return type(value) is int and 0 < value <= MAX_PIXELS

    known, count = sorted({name for own in ADJUSTABLE.values() for name in own}), f"from 1 to {MAX_PIXELS}"
    for name, value in changes.items():
        if name not in known:
            raise SetupError(f"--mm-processor-kwargs has {quote(name)}, and takes only {', '.join(known)}.")
        if name == "size":
            edges = PIXEL_LIMITS.values()
            valid = isinstance(value, dict) and all(edge in edges and is_count(each) for edge, each in value.items())
            wanted = f"an object whose {' and '.join(edges)} are {count}"
        elif name == "do_image_splitting":
            valid, wanted = isinstance(value, bool), "true or false"
        else:
            valid, wanted = is_count(value), f"a whole number {count}"
        if not valid:
            raise SetupError(f"--mm-processor-kwargs gives {name} as {quote(value)}; it must be {wanted}.")


def _with_settings(vision: Vision, settings: dict[str, Any], files: Mapping[str, bytes]) -> Vision:
    vision = replace(vision, processor=json.dumps(settings))
    rule = _read_rule(vision, json.loads(files.get("tokenizer_config.json", b"{}")))
    if rule.expand(640, 480).rows < 1:
        raise ValueError("an image would have no tokens")
    return replace(vision, rule=rule)


def open_processor(vision: Vision) -> Any:
    model, name = PROCESSORS[vision.kind]
    module = import_module(f"transformers.models.{model}.image_processing_pil_{model}")
    return getattr(module, name).from_dict(json.loads(vision.processor))


def _read_rule(vision: Vision, tokenizer: dict[str, Any]) -> ImageRule:
    config, processor = parse_config(vision.config), open_processor(vision)
    groups = (tokenizer.get("extra_special_tokens"), tokenizer.get("model_specific_special_tokens"), tokenizer)
    names = {name: text for group in groups if isinstance(group, dict) for name, text in group.items()}

    def text(name: str, default: str) -> str:
        found = names.get(name) or default
        return str(found["content"] if isinstance(found, dict) else found)

    token = int(config.image_token_id)
    match vision.kind:
        case "qwen":
            return GridRule(
                token=token,
                marker=text("image_token", "<|image_pad|>"),
                square=int(processor.patch_size * processor.merge_size),
                min_pixels=int(processor.size.shortest_edge),
                max_pixels=int(processor.size.longest_edge),
            )
        case "gemma3":
            return FixedRule(
                token=token,
                marker=text("boi_token", "<start_of_image>"),
                rows=int(config.mm_tokens_per_image),
                row_text=text("image_token", "<image_soft_token>"),
                end_text=text("eoi_token", "<end_of_image>"),
            )
        case "gemma4":
            return BudgetRule(
                token=token,
                marker=text("image_token", "<|image|>"),
                square=int(processor.patch_size * processor.pooling_kernel_size),
                rows=int(processor.max_soft_tokens),
                start_text=text("boi_token", "<|image>"),
                end_text=text("eoi_token", "<image|>"),
            )
        case "idefics3":
            tile = int(processor.max_image_size["longest_edge"])
            return TileRule(
                token=token,
                marker=text("image_token", "<image>"),
                edge=int(processor.size.longest_edge) if processor.do_image_splitting else 0,
                tile=tile,
                tile_rows=int(tile // config.vision_config.patch_size // config.scale_factor) ** 2,
                fence_text=text("fake_image_token", "<fake_token_around_image>"),
                whole_text=text("global_image_token", "<global-img>"),
            )
