"""Reads a model's config files. transformers supplies the defaults and the spellings."""

import json
import logging
import re
from dataclasses import dataclass
from functools import cache
from typing import Any

import msgspec
from msgspec.structs import replace

from shardline_core.errors import SetupError, quote, shorten
from shardline_core.sampling import Tuning
from shardline_workers.models.architecture import Architecture, LayerSpec
from shardline_workers.models.config_keys import OTHER_SPELLINGS, TrackedConfig, check_unread
from shardline_workers.models.families import FAMILIES
from shardline_workers.models.families.family import Family
from shardline_workers.models.multimodal import INHERITED, MULTIMODAL, is_multimodal, nested, read_vision, text_config
from shardline_workers.models.rope import is_by_layer_type, read_rope
from shardline_workers.models.specs.base import NO_ROPE, Rope, check_gain, check_size
from shardline_workers.models.specs.pooling import Pooler

log = logging.getLogger("shardline")

DTYPES = ("bfloat16", "float16", "float32")
MAX_HEAD_DIM = 512
MAX_LAYERS = 1024
SIZES = ("hidden_size", "intermediate_size", "num_attention_heads", "num_key_value_heads", "vocab_size")
# Where a config has RoPE settings by layer type, the types whose base the older keys name.
ROPE_BASES = {"rope_theta": "full_attention", "rope_local_base_freq": "sliding_attention"}
# Models that write no text, by how their architecture's name ends.
OTHER_TASKS = {
    r"Reward\w*|ForScore|WithValueHead\w*": "a reward model",
    r"Classification\w*|Classifier|ForRanking": "a classifier, a reranker or a reward model",
    r"ForQuestionAnswering": "a model that marks answers in a text",
    r"ForMaskedLM": "a masked language model",
    r"Embedding\w*|(?<!LMHead)(?<!LM)(?<!Chat)Model": "an embedding model, or a backbone with no language model head",
}
CLASSIFIER = "ForSequenceClassification"
BACKBONE = r"(?!.*(For|Head|Reward|Class)).*(?<!LM)(?<!Chat)Model"  # the name of a model with no head
POOLING_NAMES = re.compile(rf".*({CLASSIFIER}|ForMaskedLM|ForPreTraining)|{BACKBONE}")


class NotNative(SetupError):
    """Refuses a valid config that asks for something that no family has. The eager runner may serve it."""


@dataclass(frozen=True)
class ModelConfig:
    """Holds what a model's config files say."""

    architecture: Architecture
    dtype: str | None  # that of the checkpoint, if the config says
    end_tokens: tuple[int, ...]
    sampling_defaults: dict[str, float]  # by the names of a request's fields
    suppressed_tokens: tuple[int, ...]  # those that the makers never let the model draw


def read_config(
    written: dict[str, Any],
    path: str,
    generation: dict[str, Any],
    generation_path: str,
    overrides: dict[str, Any],
    task: str = "generate",
) -> ModelConfig:
    """Reads a config.json and a generation_config.json, for a task. The paths are for errors."""
    whole = apply_overrides(written := nested(written), overrides)
    raw = text_config(whole) if is_multimodal(whole) else whole
    family = _family(whole, raw, path) if task == "generate" else _pooling_family(whole, raw, path)
    if FAMILIES[family].encoder and (task == "generate" or raw.get("is_decoder")):
        raise NotNative(f"The {family} family serves only encoders, which embed or rerank.")
    config = _parse(family, raw, path)
    known = _parse(family, {}, path).to_dict().keys() | written.keys() | OTHER_SPELLINGS | {*FAMILIES[family].no_effect}
    if is_multimodal(written):
        known, overrides = known | written["text_config"].keys(), _flattened(overrides)
    if unknown := overrides.keys() - known:
        raise SetupError(f"--hf-overrides names {min(unknown)!r}, which is not a setting of a {family} config.")
    architecture = _architecture(family, tracked := TrackedConfig(config), path)
    check_unread(tracked, raw, architecture, FAMILIES[family])
    if task == "generate":
        architecture = replace(architecture, vision=read_vision(whole))
    else:
        architecture = replace(architecture, pooler=_pooler(FAMILIES[family], tracked, first_name(whole), task, path))
    return model_config(architecture, config.dtype, (raw, whole), path, generation, generation_path, overrides)


def model_config(
    architecture: Architecture,
    dtype: object,
    configs: tuple[dict[str, Any], ...],
    path: str,
    generation: dict[str, Any],
    generation_path: str,
    overrides: dict[str, Any],
) -> ModelConfig:
    """Adds what every runner reads alike: the end tokens, the sampling defaults and the suppressed tokens."""
    ends = {token for config in configs for token in _token_ids(config, "eos_token_id", path)}
    if "eos_token_id" not in overrides:
        ends |= _token_ids(generation, "eos_token_id", generation_path)
    name = str(dtype).removeprefix("torch.")
    sampling = _sampling_defaults(generation, generation_path)
    listed = _token_ids(generation, "suppress_tokens", generation_path)
    suppressed = tuple(sorted(token for token in listed if 0 <= token < architecture.vocab_size))
    return ModelConfig(architecture, name if name in DTYPES else None, tuple(sorted(ends)), sampling, suppressed)


def apply_overrides(written: dict[str, Any], overrides: dict[str, Any]) -> dict[str, Any]:
    """Applies --hf-overrides. In a multimodal config, the language model's keys may be given with no `text_config`."""
    if not is_multimodal(written := nested(written)):
        return _overridden(written, overrides)
    overrides, text = _flattened(overrides), written["text_config"]
    inner = {key: value for key, value in overrides.items() if key in text or key in INHERITED or key not in written}
    outer = {key: value for key, value in overrides.items() if key in INHERITED or key in written}
    return _overridden(written, outer) | {"text_config": _overridden(text, inner)}


def _flattened(overrides: dict[str, Any]) -> dict[str, Any]:
    if not isinstance(text := overrides.get("text_config", {}), dict):
        raise SetupError(f"--hf-overrides gives text_config as {quote(text)}; it must be an object.")
    return {key: value for key, value in overrides.items() if key != "text_config"} | text


def _overridden(written: dict[str, Any], overrides: dict[str, Any]) -> dict[str, Any]:
    """An override wins even if the file uses another transformers version's spelling."""
    raw, overrides = dict(written), dict(overrides)
    if is_by_layer_type(overrides.get("rope_parameters")):
        raw |= {"rope_scaling": None, "rope_parameters": overrides.pop("rope_parameters")}
    if is_by_layer_type(raw.get("rope_parameters")):
        raw["rope_parameters"] = _overridden_ropes(raw["rope_parameters"], raw.pop("rope_scaling", None), overrides)
    else:
        if isinstance(rope := raw.pop("rope_scaling", None) or raw.pop("rope_parameters", None), dict):
            raw["rope_scaling"] = rope = dict(rope)
            if "rope_theta" in rope:
                raw["rope_theta"] = rope.pop("rope_theta")
            if rope.get("type") == "su":  # Phi-3's first name for it, which transformers 5.22 cannot read
                rope["type"] = "longrope"
        raw.pop("rope_parameters", None)
    if "torch_dtype" in raw:
        raw.setdefault("dtype", raw.pop("torch_dtype"))
    renamed = {"rope_parameters": "rope_scaling", "torch_dtype": "dtype"}
    return raw | {renamed.get(key, key): value for key, value in overrides.items()}


def _overridden_ropes(by_type: dict[str, Any], scaling: object, overrides: dict[str, Any]) -> dict[str, Any]:
    """Moves the overrides that use the older keys into settings by layer type. A scaling is the full layers'."""
    ropes = {kind: dict(each) for kind, each in by_type.items() if isinstance(each, dict)}
    full = ropes.setdefault("full_attention", {})
    full |= scaling if isinstance(scaling, dict) else {}
    for key in ("rope_scaling", "rope_parameters"):
        if isinstance(given := overrides.get(key, ...), dict | None):
            kept = {name: full[name] for name in ("rope_theta", "partial_rotary_factor") if name in full}
            ropes["full_attention"] = kept | (given or {"rope_type": "default"})
            del overrides[key]
    for key, kind in ROPE_BASES.items():
        if key in overrides:
            ropes.setdefault(kind, {})["rope_theta"] = overrides.pop(key)
    return ropes


def first_name(config: dict[str, Any]) -> str:
    """Gives a config's architecture, or its `model_type` if it names none."""
    names = config.get("architectures")
    return shorten(str(names[0] if names and isinstance(names, list) else names or config.get("model_type")))


def default_task(config: dict[str, Any]) -> str:
    """Gives the task that a config implies by itself."""
    name, family = first_name(config), FAMILIES.get(str(config.get("model_type")))
    if POOLING_NAMES.fullmatch(name):
        return "rerank" if name.endswith(CLASSIFIER) else "embed"
    bare = family and family.encoder and not (config.get("architectures") or config.get("is_decoder"))
    return "embed" if bare else "generate"


def _pooling_family(whole: dict[str, Any], text: dict[str, Any], path: str) -> str:
    """Finds the family of a model that is to embed or rerank. Its head says nothing of that, so `model_type` does."""
    family = FAMILIES.get(model_type := str(whole.get("model_type")))
    if family and family.encoder:
        return model_type
    if text.get("is_causal") is False or text.get("use_bidirectional_attention") in (True, "all"):
        raise SetupError(f"{path} describes a decoder that reads text in both directions, which is not supported.")
    bare = whole | {"architectures": None} if POOLING_NAMES.fullmatch(first_name(whole)) else whole
    try:
        return _family(bare, bare if text is whole else text, path)
    except NotNative:
        encoders = ", ".join(name for name, each in FAMILIES.items() if each.encoder)
        raise NotNative(
            f"The architecture {first_name(whole)} cannot embed or rerank. These can: {encoders}, and the decoders of "
            "Shardline's own families."
        ) from None


def _pooler(family: Family, config: TrackedConfig, name: str, task: str, path: str) -> Pooler:
    """Describes the pooling that a config implies. sentence-transformers' files may then say more."""
    if task == "rerank" and name.endswith(CLASSIFIER):
        if config.num_labels != 1:
            raise SetupError(
                f"{path} describes a classifier with {config.num_labels} labels, and a reranker has one. "
                "With --task embed, it serves without its head."
            )
        return family.classifier(config)
    return Pooler("rerank" if task == "rerank" else "embed", ("mean",) if family.encoder else ("lasttoken",))


def _family(whole: dict[str, Any], text: dict[str, Any], path: str) -> str:
    """Finds the family of a config, or of the `text` config within it."""
    names, model_type, name = whole.get("architectures"), whole.get("model_type"), first_name(whole)
    families = {each.architecture: family for family, each in FAMILIES.items() if not each.encoder}
    wrappers = [each.architecture for each in MULTIMODAL.values()]
    check_generates(text, name, path)
    if text is not whole and (not names or name in (*families, *wrappers)):
        names, name = None, shorten(str(text["model_type"]))
    elif (name, model_type) in [(each.architecture, each.family) for each in MULTIMODAL.values()]:
        return str(model_type)  # a trainer saved the language model alone, and kept the whole one's name
    if alike := [family for family, each in FAMILIES.items() if name in each.other_names]:
        return alike[0]
    if not names and name in FAMILIES:
        return name
    if name in wrappers:
        raise SetupError(f"{path} describes a {name}, and lacks its model_type or its text_config.")
    if name not in families:
        raise NotNative(
            f"The architecture {name} is not supported. Supported: {', '.join(dict.fromkeys([*families, *wrappers]))}."
        )
    return families[name]


def check_generates(raw: dict[str, Any], name: str, path: str) -> None:
    if other := _other_kind(raw, name):
        raise SetupError(f"{path} describes {other}, which cannot generate text. Serve another model, or set --task.")


def _other_kind(raw: dict[str, Any], name: str) -> str | None:
    """Says what a config describes, if that is not a model that generates text."""
    if "_diffusers_version" in raw:
        return "a diffusers pipeline or a part of one"
    if raw.get("is_causal") is False or raw.get("use_bidirectional_attention") in (True, "all"):
        key = "is_causal is false" if raw.get("is_causal") is False else "use_bidirectional_attention is on"
        return f"an embedding model or another that reads text in both directions ({key})"
    return next((f"{kind} ({name})" for end, kind in OTHER_TASKS.items() if re.search(f"({end})$", name)), None)


def _parse(family: str, raw: dict[str, Any], path: str) -> Any:
    from transformers import CONFIG_MAPPING

    if isinstance(layers := raw.get("num_hidden_layers"), int) and layers > MAX_LAYERS:  # it lists their types
        raise SetupError(f"The config's num_hidden_layers is {layers}; the limit is {MAX_LAYERS}.")
    try:
        return CONFIG_MAPPING[family](**json.loads(json.dumps(FAMILIES[family].respell(raw))))  # it edits its input
    except Exception as error:  # its validators raise many kinds
        raise SetupError(f"{path} is not a valid {family} config: {' '.join(str(error).split())}") from error


def _architecture(family: str, config: TrackedConfig, path: str) -> Architecture:
    own = FAMILIES[family]
    per_layer = _per_layer_settings(config, own)
    vars(config).update(own.llama_keys(config))
    for name in (*SIZES, "max_position_embeddings"):
        check_size(name, getattr(config, name))
    check_size("num_hidden_layers", config.num_hidden_layers, most=MAX_LAYERS)
    head_dim = getattr(config, "head_dim", None)
    head_dim = config.hidden_size // config.num_attention_heads if head_dim is None else head_dim
    _check_supported(config, own)
    config.read.add("rope_parameters")
    shared = {"head_dim": head_dim, "num_key_value_heads": config.num_key_value_heads}
    shared["activation"] = own.activations[getattr(config, own.activation_key)]
    kinds, lengths = getattr(config.parsed, "layer_types", None), dict[str, int]()
    if config.rope_parameters is None:
        lengths["max_positions"] = config.max_position_embeddings

    @cache
    def rope(layer_type: str, head_dim: int) -> Rope:
        spec, found = read_rope(config.parsed, layer_type, head_dim, own.rope_settings)
        lengths.update({name: max(length, lengths.get(name, 0)) for name, length in found.items()})
        return spec

    def layer(index: int) -> LayerSpec:
        vars(config).update(shared | per_layer.get(index, {}))
        _check_head_dim(config.head_dim)
        layer_type = kinds[index] if kinds and is_by_layer_type(config.rope_parameters) else "full_attention"
        vars(config).update(rope=NO_ROPE if config.rope_parameters is None else rope(layer_type, config.head_dim))
        return own.layer(config, index)

    try:
        specs, fields = tuple(map(layer, range(config.num_hidden_layers))), own.fields(config)
    except (ArithmeticError, LookupError, TypeError, ValueError) as error:
        raise SetupError(f"{path} is not a valid {family} config: {error}") from error
    model = Architecture(
        family=family,
        layer_specs=specs,
        hidden=config.hidden_size,
        intermediate=config.intermediate_size,
        vocab_size=config.vocab_size,
        norm_eps=config.rms_norm_eps,
        tied_embeddings=config.tie_word_embeddings,
        mtp_layers=(),
        eager=None,
        vision=None,
        encoder=fields.pop("encoder", None),
        pooler=None,
        **lengths | fields,
    )
    _check_model(model)
    return model


def _per_layer_settings(config: TrackedConfig, family: Family) -> dict[int, dict[str, Any]]:
    """Takes `per_layer_config` out of the config, since transformers hides the keys that it sets while it is there."""
    layers = config.parsed.to_dict().get("per_layer_config") or {}
    if others := {key for each in layers.values() for key in each} - set(family.per_layer_keys):
        raise SetupError(f"The config's per_layer_config sets {quote(min(others))}, which must be alike in all layers.")
    if layers:
        config.parsed.per_layer_config = None
    config.read.add("per_layer_config")
    return {int(index): each for index, each in layers.items()}


def _check_supported(config: TrackedConfig, family: Family) -> None:
    if not 0 <= config.rms_norm_eps < 1:
        raise SetupError(f"The config's rms_norm_eps is {config.rms_norm_eps}; it must be from 0 to 1.")
    if (activation := getattr(config, key := family.activation_key)) not in (known := family.activations):
        raise NotNative(f"The config's {key} {activation!r} is not supported. Supported: {', '.join(known)}.")
    kinds = family.layer_types
    if others := [kind for kind in getattr(config.parsed, "layer_types", None) or () if kind not in kinds]:
        raise SetupError(f"The config's layer_types has {others[0]!r}. Supported: {', '.join(kinds)}.")


def _check_head_dim(head_dim: int) -> None:
    check_size("head_dim", head_dim)
    if head_dim % 2 or head_dim > MAX_HEAD_DIM:
        raise SetupError(f"The config's head_dim is {head_dim}; it must be even and at most {MAX_HEAD_DIM}.")


def _check_model(model: Architecture) -> None:
    check_gain("embedding_multiplier", model.embedding_gain)
    check_gain("residual_multiplier", model.residual_gain)
    check_gain("logits_scaling", model.logit_gain)
    check_gain("final_logit_softcapping", model.logit_softcap or None)
    mixers = [spec.mixer for spec in model.layer_specs]
    if not any(mixers):
        raise SetupError("The config's layers are all feed-forwards, so no token would see another.")
    for index, spec in enumerate(model.layer_specs):
        if spec.mixer:
            spec.mixer.check(mixers[:index])
        if inputs := spec.layer_input:
            check_size("hidden_size_per_layer_input", inputs.width, most=2**16)
            check_size("vocab_size_per_layer_input", inputs.vocab_size, least=model.vocab_size)
        if spec.feed_forward:
            spec.feed_forward.check()


def _token_ids(settings: dict[str, Any], key: str, path: str) -> set[int]:
    value = settings.get(key)
    tokens = [] if value is None else value if isinstance(value, list) else [value]
    if not all(isinstance(token, int) for token in tokens):
        raise SetupError(f"{key} in {path} is {value!r}; it must be a token id or a list of them.")
    return set(tokens)


def _sampling_defaults(generation: dict[str, Any], path: str) -> dict[str, float]:
    """Leaves out a value that no request could have. Most servers never use these, so it is no reason to refuse."""
    defaults: dict[str, float] = {}
    for name in Tuning.__struct_fields__:
        try:
            defaults |= msgspec.convert({name: generation.get(name)}, Tuning, strict=False).given()
        except msgspec.ValidationError:
            log.warning(
                "%s in %s is %s, and is ignored: a request could not ask for it", name, path, quote(generation[name])
            )
    return defaults
