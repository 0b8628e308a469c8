"""Decides from a config alone whether the eager runner can serve a model, and measures the model for sizing."""

import inspect
import json
import logging
import re
from collections import Counter
from typing import Any

import numpy as np
import torch
import transformers
from torch import Tensor, nn
from transformers.models.auto import modeling_auto

from shardline_core.errors import SetupError, first_line, quote, shorten
from shardline_kernels.ops import Batch
from shardline_workers.eager.attention import LayerKv, Mask, PagedModel, Unservable
from shardline_workers.eager.pipeline import find_stack, is_chain, recording_calls
from shardline_workers.eager.skeleton import ZeroWeights, build_skeleton, drop_towers, parse_config, use_attention
from shardline_workers.eager.tensor_parallel import EXPERTS, PAIRED, Cut, Sharder, plan_cuts
from shardline_workers.models.architecture import Architecture
from shardline_workers.models.axes import Units
from shardline_workers.models.config import MAX_LAYERS, ModelConfig, apply_overrides, check_generates, model_config
from shardline_workers.models.config_keys import NEUTRAL, OTHER_SPELLINGS, is_neutral
from shardline_workers.models.eager import Eager, EagerKv, EagerPart
from shardline_workers.models.rope import is_by_layer_type

log = logging.getLogger("shardline")

# By model_type. A model that also sees images is served for its text.
CLASSES = modeling_auto.MODEL_FOR_CAUSAL_LM_MAPPING_NAMES, modeling_auto.MODEL_FOR_IMAGE_TEXT_TO_TEXT_MAPPING_NAMES
ATTENTION_LAYERS = {"attention", "full_attention", "sliding_attention", "chunked_attention"}
# Keys that would have transformers fetch code or kernels, or choose how to run the model.
DROPPED = re.compile(r"_.*|auto_map|.*_implementation|(kernel|fusion|distributed|quantization)_config|.*_(tp|ep)_plan")
LAYER_COUNT = re.compile(r"(num|n)_(hidden_)?layers?|decoder_layers|depth")
LENGTHS = ("max_position_embeddings", "max_target_positions", "max_seq_len")
# Two sequences, of which one goes on from a position past the batch's length.
TRACED = Batch.plain(*(np.array(each, np.int32) for each in ([0] * 4, [0, 1, 2, 9], [0, 3, 4], [[0], [1]], [2, 3])))


def read_eager_config(
    written: dict[str, Any], path: str, generation: dict[str, Any], generation_path: str, overrides: dict[str, Any]
) -> ModelConfig:
    """Reads the config files as `read_config` does, or raises Unservable with the cause."""
    whole = _overridden(written, overrides)
    text = whole["text_config"] if isinstance(whole.get("text_config"), dict) else whole
    check_generates(text, architecture_name(whole), path)
    name, config = _model_class(whole), json.dumps(_cleaned(whole), sort_keys=True)
    try:
        parsed = parse_config(name, config)
        known = type(parsed)().to_dict().keys() | written.keys() | OTHER_SPELLINGS if overrides else set()
        dtype = parsed.dtype or parsed.get_text_config().dtype
    except Exception as error:  # its validators raise many kinds
        raise SetupError(f"{path} is not a valid config for {name}: {' '.join(str(error).split())}") from error
    if unknown := overrides.keys() - known:
        raise SetupError(f"--hf-overrides names {min(unknown)!r}, which is not a setting of {name}'s config.")
    _check_layers(getattr(transformers, name), parsed)
    try:
        architecture = _trace(name, config, text)
    except (Unservable, SetupError):
        raise
    except Exception as error:
        raise Unservable(explain(error)) from error
    return model_config(architecture, dtype, (whole, text), path, generation, generation_path, overrides)


def architecture_name(config: dict[str, Any]) -> str:
    names = config.get("architectures")
    return shorten(str(names[0] if names and isinstance(names, list) else config.get("model_type", "the model")))


def explain(error: Exception) -> str:
    """Words an error that a model's code raised in a forward pass."""
    if isinstance(error, AttributeError | TypeError) and re.search(rf"\b{Mask.__name__}\b", str(error)):
        return "it makes its own attention mask"
    return f"transformers' code for it fails ({type(error).__name__}: {first_line(error)[:200]})"


def _overridden(written: dict[str, Any], overrides: dict[str, Any]) -> dict[str, Any]:
    if isinstance(text := written.get("text_config"), dict) and isinstance(overrides.get("text_config"), dict):
        overrides = overrides | {"text_config": apply_overrides(text, overrides["text_config"])}
    return apply_overrides(written, overrides) if overrides else written


def _model_class(config: dict[str, Any]) -> str:
    names, model_type = config.get("architectures"), str(config.get("model_type"))
    name = str(names[0]) if names and isinstance(names, list) else ""
    own = [classes[model_type] for classes in CLASSES if model_type in classes]
    if not name and own:
        return str(own[0])
    for each in (each for classes in CLASSES for each in classes.values() if each.lower() == name.lower()):
        # A model_type that transformers lacks may still name one of its classes, as Kimi K2's names DeepSeek V3's.
        foreign = model_type not in transformers.CONFIG_MAPPING
        if each in own or foreign or getattr(transformers, each).config_class.model_type == model_type:
            return str(each)
    if not name and "model_type" not in config:
        raise Unservable("its config has neither a model_type nor a list of architectures")
    raise Unservable(
        f"transformers {transformers.__version__} has no such causal model of the model_type {quote(model_type)}, and "
        "a checkpoint's own code is never run"
    )


def _cleaned(config: dict[str, Any]) -> dict[str, Any]:
    for key, value in config.items():
        if LAYER_COUNT.fullmatch(key) and isinstance(value, int) and value > MAX_LAYERS:
            raise SetupError(f"The config's {key} is {value}; the limit is {MAX_LAYERS}.")
    kept = {key: value for key, value in config.items() if not DROPPED.fullmatch(key)}
    return {key: _cleaned(value) if isinstance(value, dict) else value for key, value in kept.items()}


def _check_layers(model_class: Any, config: Any) -> None:
    """Refuses what can be seen without building the model."""
    text = config.get_text_config()
    if getattr(config, "is_encoder_decoder", False):
        raise Unservable("it is an encoder-decoder model")
    if others := sorted(set(getattr(text, "layer_types", None) or ()) - ATTENTION_LAYERS):
        kind = "recurrent " * any(re.search("linear|mamba|conv|hybrid|recurrent", each) for each in others)
        raise Unservable(
            f"it has {kind}layers that keep other state than keys and values ({shorten(', '.join(others))})"
        )
    if getattr(text, "alibi", False) or config.model_type in ("bloom", "mpt"):
        raise Unservable("it uses ALiBi")
    if text is config and not model_class._can_set_attn_implementation():  # else it may speak of a tower
        raise Unservable("its layers do not use transformers' attention interface")
    if getattr(text, "attn_temperature_tuning", False):
        raise Unservable("its attn_temperature_tuning does not read the tokens' positions")
    if getattr(text, "recurrent_kv_cache_mode", None) == "last_loop":
        raise Unservable("its recurrent_kv_cache_mode has a loop read the keys and values of another")
    if "position_ids" not in inspect.signature(model_class.forward).parameters:
        raise Unservable("its code cannot be given the tokens' positions")


def _check_keys(model: Any, raw: dict[str, Any], positions: int) -> None:
    """Refuses a key that is known to change the mathematics, if transformers' code for the model never reads it."""
    values = raw | {"max_position_embeddings": positions}
    if not (changing := [name for name in sorted(raw.keys() & NEUTRAL) if not is_neutral(name, values)]):
        return
    classes = {type(each) for each in (*model.modules(), model.config, model.config.get_text_config())}
    files = {inspect.getmodule(each) for each in classes if each.__module__.startswith("transformers.models.")}
    source = "".join(inspect.getsource(file) for file in files if file)
    for name in changing:
        if not re.search(rf"\b{name}\b", source):
            raise Unservable(
                f"transformers ignores its {name} of {json.dumps(raw[name])[:200]}. --hf-overrides "
                f"'{json.dumps({name: NEUTRAL[name]})}' serves it without that, which would change its answers"
            )


def _max_positions(config: Any) -> int:
    positions = next((value for name in LENGTHS if isinstance(value := getattr(config, name, None), int)), 0)
    if not 0 < positions < 2**31:
        raise Unservable("its config gives no max_position_embeddings from 1 to 2^31 - 1")
    ropes = getattr(config, "rope_parameters", None) or {}
    for rope in filter(None, ropes.values()) if is_by_layer_type(ropes) else [ropes]:
        short = rope.get("original_max_position_embeddings") or positions
        if rope.get("rope_type") == "longrope" and short < positions:
            log.warning("The context is %d tokens: past that, transformers' LongRoPE changes a whole batch", short)
            return int(short)
    return positions


def _trace(name: str, config: str, raw: dict[str, Any]) -> Architecture:
    """Runs a few tokens through the model with no weights, to find its attention and see that it can be paged."""
    model, towers = build_skeleton(name, config, torch.float32)
    drop_towers(model, towers)
    text, names = model.config.get_text_config(), {module: name for name, module in model.named_modules()}
    positions = _max_positions(text)
    _check_keys(model, raw, positions)
    if any(isinstance(module, nn.Conv1d) for module in names):
        raise Unservable("it has convolutions over its tokens, which keep other state than keys and values")
    if any(hasattr(module, "create_position_ids_from_input_ids") for module in names):
        raise Unservable("it counts positions in its own way, which depends on its padding token")
    use_attention(model)
    layers = list(model.get_submodule(stack)) if (stack := find_stack(model)) else []
    with recording_calls(layers) as calls:
        caches, logits = _run(model)

    table, head = model.get_input_embeddings().weight, getattr(model.get_output_embeddings(), "weight", None)
    vocab_size, hidden, tied = min(len(table), logits.shape[1]), table.shape[1], head is None or head is table
    if not vocab_size:
        raise Unservable("its vocabulary is empty")
    widths = [each.out_features for each in names if isinstance(each, nn.Linear) and each.weight is not head]
    layer_weights = sum(each.numel() for each in model.parameters()) - vocab_size * hidden * (2 - tied)
    units, parts = _measure_cuts(model, [(names[cache.module], cache) for cache in caches])
    parts[1, False] += layer_weights - parts.total()
    experts, chosen = max(count * routed for count, routed in parts), getattr(text, "num_experts_per_tok", None)
    layer_of = {module: index for index, layer in enumerate(layers) for module in layer.modules()}
    if not (is_chain(layers, calls, hidden) and all(cache.module in layer_of for cache in caches)):
        layers, layer_of = [], {}
    eager = Eager(
        model_class=name,
        config=config,
        parts=tuple(EagerPart(weights, *kind) for kind, weights in parts.items()),
        kv=tuple(
            EagerKv(
                names[module], heads, k.shape[1], k.shape[2] + v.shape[2], units[names[module]], layer_of.get(module, 0)
            )
            for module, heads, k, v in caches
        ),
        expert_share=min(chosen / experts, 1.0) if experts and isinstance(chosen, int) else 1.0,
        layers=len(layers) or 1,
        stack=stack or "",
        returns_tuple=bool(layers) and isinstance(calls[0].result, tuple),
    )
    return Architecture(
        family=model.config.model_type,
        layer_specs=(),
        hidden=hidden,
        intermediate=max([4 * hidden, *widths]),
        vocab_size=vocab_size,
        max_positions=positions,
        norm_eps=0.0,
        tied_embeddings=tied,
        eager=eager,
    )


def _run(model: Any) -> tuple[list[LayerKv], Tensor]:
    paged = PagedModel(model, len(TRACED.tables), torch.device("cpu"))
    with ZeroWeights():
        logits = paged(TRACED)
    if not paged.caches:
        raise Unservable("its layers do not use transformers' attention interface")
    if logits.ndim != 2:
        raise Unservable("it predicts several tokens at each position")
    return paged.caches, logits


def _measure_cuts(model: Any, caches: list[tuple[str, LayerKv]]) -> tuple[dict[str, int], Counter[tuple[int, bool]]]:
    """Returns the units of each attention module, and the weights that are cut, by their units and by being experts.

    It cuts the model in two and runs it. If that fails, as with a parameter for each head, attention stays whole.
    """
    kv_heads = {name: cache.keys.shape[1] for name, cache in caches}
    cuts, whole = plan_cuts(model, kv_heads), plan_cuts(model, dict.fromkeys(kv_heads, 1))
    modules = {name: model.get_submodule(name) for name in cuts}
    sizes = {
        name: sum(getattr(each, own).numel() for own, _ in cuts[name].axes(each)) for name, each in modules.items()
    }
    if cuts != whole:
        Sharder(model, cuts, 0, 2, lambda x: x).cut()
        if not _cuts_whole_heads(model, caches, _attention_units(cuts, kv_heads)):
            cuts = whole
    parts = Counter[tuple[int, bool]]()
    for name, cut in cuts.items():
        parts[cut.units.count, cut.style == EXPERTS] += sizes[name]
    return _attention_units(cuts, kv_heads), parts


def _attention_units(cuts: dict[str, Cut], kv_heads: dict[str, int]) -> dict[str, int]:
    blocks = {name.rpartition(".")[0] for name, cut in cuts.items() if cut.style in PAIRED}
    return {name: count if name in blocks else 1 for name, count in kv_heads.items()}


def _cuts_whole_heads(half: Any, caches: list[tuple[str, LayerKv]], units: dict[str, int]) -> bool:
    """Tells whether the first of two ranks attends with just its share of the heads, each of its full size."""
    try:
        own, _ = _run(half)
    except (RuntimeError, ValueError, IndexError):
        return False

    def shapes(cache: LayerKv, count: int = 1) -> tuple[int, ...]:
        heads = (len(Units(each, count).span(0, 2)) for each in (cache.heads, cache.keys.shape[1]))
        return *heads, cache.keys.shape[2], cache.values.shape[2]

    return list(map(shapes, own)) == [shapes(cache, units[name]) for name, cache in caches]
