"""Resolves settings to a model whose source is pinned to one commit or one set of files."""

import contextlib
import json
import logging
import math
from collections import Counter
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any

from msgspec.structs import replace

from shardline_cluster.model.sources import SIDE_FILES, OpenedSource, find_source, other_tokenizer
from shardline_core.cache import StartCache
from shardline_core.errors import SetupError
from shardline_core.placeholders import ImageRule
from shardline_core.served import Pooling
from shardline_core.settings import SPECULATE_MODES, ModelSettings
from shardline_core.storage.keys import read_key
from shardline_core.storage.stores import open_store
from shardline_workers.checkpoints.schemes import parse_scheme
from shardline_workers.checkpoints.sources.pinned import Dummy, Folder, Gguf, HubModel, Save, Source, parse_json
from shardline_workers.checkpoints.sources.places import locate
from shardline_workers.checkpoints.sources.sentence_files import SentenceFiles
from shardline_workers.checkpoints.sources.side_files import (
    CONFIG,
    GENERATION_CONFIG,
    PROCESSOR_FILES,
    TOKENIZER_FILES,
    SideFolder,
)
from shardline_workers.checkpoints.weights import Weights
from shardline_workers.models.architecture import Architecture
from shardline_workers.models.config import ModelConfig, NotNative, apply_overrides, default_task, read_config
from shardline_workers.models.families import FAMILIES
from shardline_workers.models.sharding import Shard

log = logging.getLogger("shardline")


@dataclass(frozen=True)
class Model:
    """Describes a model whose source is pinned to one commit or one set of files."""

    weights: Weights
    end_tokens: tuple[int, ...]
    quantized: bool  # whether the source is quantized, and so can be held in no other scheme
    files: dict[str, bytes] = field(repr=False)  # the config with its overrides, and the tokenizer: what a save needs
    tokenizer: SideFolder = field(repr=False, compare=False)
    asked_scheme: str = "none"  # the operator's choice, which a quantized source overrides only for itself
    sampling_defaults: dict[str, float] = field(default_factory=dict)
    suppressed_tokens: tuple[int, ...] = ()
    no_images: str = ""  # as ServedModel's
    draft: "Model | None" = None  # the one that --speculate names
    pooling: Pooling | None = None  # None if it generates
    text_tokens: int = 0  # the longest text that its makers give it to pool

    @property
    def images(self) -> ImageRule | None:
        vision = self.weights.architecture.vision
        return vision.rule if vision else None

    @property
    def tokenizer_folder(self) -> Path:
        """Returns a folder that stays readable for as long as this model lives, whatever becomes of its source."""
        return self.tokenizer.path


def resolve_model(
    settings: ModelSettings,
    tokenizer: str | None = None,
    replaced: Model | None = None,
    pickles: bool = False,
    cache: StartCache | None = None,
) -> Model:
    """Pins the source and reads its config and tokenizer files. The ranks read the weights later.

    Weights that come with no config, tokenizer or image processor take those of the `replaced` model. `pickles` permits
    .bin files.
    """
    scheme = parse_scheme(settings.quantize)
    key = None if settings.key_file is None else read_key(settings.key_file)
    place = locate(settings.model, settings.revision, SIDE_FILES, settings.readers, settings.load_format)
    if settings.revision and not place.repository:
        raise SetupError(
            f"--revision {settings.revision} is for hub models, and {place.location.describe()} is a folder."
        )
    with open_store(place.location) as store:
        found = find_source(settings, place, store, key, not tokenizer, replaced.files if replaced else None, pickles)
    source, files, folder, manifest = found.source, found.files, found.tokenizer, found.manifest

    if settings.backend != "auto":
        from shardline_kernels.backends import BACKENDS  # this imports torch, which a wrong name need not wait for

        if settings.backend not in BACKENDS:
            raise SetupError(f"--backend {settings.backend} is not known. Use one of auto, {', '.join(BACKENDS)}.")
    written, generation_path = parse_json(files[CONFIG], found.config_name), place.location.describe(GENERATION_CONFIG)
    generation = parse_json(files.get(GENERATION_CONFIG, b"{}"), generation_path)
    task = _task(settings, SentenceFiles(files, settings.public_model), written, replaced)
    config = (cache or StartCache()).remember(
        "config",
        ModelConfig,
        lambda: (
            *(files[CONFIG], found.config_name, files.get(GENERATION_CONFIG), generation_path),
            *(repr(settings.hf_overrides), settings.model_impl, task),
        ),
        lambda: _read_config(settings, task, written, found.config_name, generation, generation_path),
    )
    if config.architecture.eager:
        _check_eager_source(settings, found)
    files |= _overridden(files, settings.hf_overrides)

    dtype: str | None = settings.dtype
    if dtype == "auto":
        dtype = manifest.dtype if manifest else config.dtype
    if found.packing:
        found = found._replace(scheme=found.packing.scheme(config.architecture))
        if not FAMILIES[config.architecture.family].first_release:  # gpt-oss names no dtype, and is large to download
            dtype = dtype or "bfloat16"
    if found.scheme:
        if scheme.layers and scheme.name != found.scheme.name:
            raise SetupError(
                f"{settings.public_model} is already quantized to "
                f"{found.scheme.name}, so it cannot be quantized to {scheme.name}. Leave --quantize out, or load an "
                "unquantized source."
            )
        scheme = found.scheme
    if tokenizer:
        theirs, folder = other_tokenizer(tokenizer)
        files = {name: data for name, data in files.items() if name not in TOKENIZER_FILES} | theirs
    elif replaced and files.keys().isdisjoint(TOKENIZER_FILES):
        if config.architecture.vocab_size != replaced.weights.architecture.vocab_size:
            raise SetupError(
                f"{source.describe()} has no tokenizer, and its vocabulary of {config.architecture.vocab_size} is not "
                f"the served model's {replaced.weights.architecture.vocab_size}. Name its tokenizer."
            )
        files |= {name: data for name, data in replaced.files.items() if name in TOKENIZER_FILES}
        folder = replaced.tokenizer
    if (
        replaced
        and config.architecture.family == replaced.weights.architecture.family
        and files.keys().isdisjoint(PROCESSOR_FILES)
    ):
        files |= {name: data for name, data in replaced.files.items() if name in PROCESSOR_FILES}
    architecture, no_images = _with_images(config.architecture, source, files, settings.mm_processor_kwargs)
    pooling, text_tokens = None, 0
    if architecture.pooler:
        sentence_files = SentenceFiles(files, settings.public_model)
        architecture, pooling, text_tokens = sentence_files.describe(architecture)
        files |= sentence_files.noting(task)
    elif settings.speculate == "mtp":
        architecture = _with_mtp(architecture, source, required=not replaced)
    weights = Weights(
        architecture=architecture,
        source=source,
        dtype=dtype or _stored_dtype(source, config.architecture),
        scheme=scheme,
        tp=settings.tp,
        pp=settings.pp,
        kv_dtype=_kv_dtype(settings.kv_dtype, architecture),
    )
    return Model(
        weights,
        config.end_tokens,
        bool(found.scheme),
        files,
        folder,
        settings.quantize,
        config.sampling_defaults,
        config.suppressed_tokens,
        no_images,
        None if pooling else _resolve_draft(settings, files, replaced, cache),
        pooling,
        text_tokens,
    )


def _task(settings: ModelSettings, files: SentenceFiles, written: dict[str, Any], replaced: Model | None) -> str:
    """Gives the task that --task names, or else the model's own. A model can replace only one of the same task."""
    task: str = settings.task
    if task in ("auto", "pooling"):
        task = files.task or default_task(written | settings.hf_overrides)
        task = "embed" if (task, settings.task) == ("generate", "pooling") else task
    if replaced and task != (served := replaced.weights.architecture.task):
        raise SetupError(
            f"The task of {settings.public_model} is {task}, and the served model's is {served}. "
            "Add it as a model of its own."
        )
    return task


def _resolve_draft(
    settings: ModelSettings, files: dict[str, bytes], replaced: Model | None, cache: StartCache | None
) -> Model | None:
    """Pins the draft model, if --speculate names one. A model that replaces another keeps its draft if that fits."""
    if settings.speculate in SPECULATE_MODES:
        return None
    if replaced:
        if replaced.draft and not _share_tokens(replaced.draft.files, files):
            log.warning("The draft model has another tokenizer than the new model, so it is dropped")
            return None
        return replaced.draft
    own = ModelSettings(model=settings.speculate, task="generate", model_impl="shardline", readers=settings.readers)
    try:
        draft = resolve_model(own, cache=cache)
    except SetupError as error:
        modes = ", ".join(SPECULATE_MODES)
        raise SetupError(
            f"--speculate takes {modes} or a draft model, and cannot use {own.public_model}: {error}"
        ) from error
    if not _share_tokens(draft.files, files):
        raise SetupError(f"The draft model {own.public_model} has another tokenizer than {settings.public_model}.")
    return draft


def _share_tokens(*models: dict[str, bytes]) -> bool:
    """Says whether two models give the same ids to their pieces of text, if both have a tokenizer.json."""
    found = [parse_json(files["tokenizer.json"], "tokenizer.json") for files in models if "tokenizer.json" in files]
    if len(found) < 2:
        return True
    first, second = (each["model"]["vocab"] if isinstance(each.get("model"), dict) else () for each in found)
    if not (isinstance(first, dict) and isinstance(second, dict)):
        return first == second
    return len(first.items() & second.items()) > 0.99 * min(len(first), len(second))


def _with_mtp(model: Architecture, source: Source, required: bool) -> Architecture:
    """Gives a model its checkpoint's MTP head. Weights that replace others may lack one, as a flag cannot change."""
    from shardline_workers.checkpoints.opening import has_mtp
    from shardline_workers.models.families.mtp import WITH_MTP, mtp_layers

    whole = replace(model, mtp_layers=mtp_layers(model))
    if model.eager:
        lack = "the eager runner takes no drafts"
    elif not whole.mtp_layers:
        lack = f"this {model.family} model has none. These families may: {', '.join(WITH_MTP)}"
    elif isinstance(source, Dummy) or has_mtp(source, whole):
        return whole
    elif isinstance(source, Save):
        lack = f"{source.describe()} was saved without one. Convert the original with --keep-mtp"
    else:
        lack = f"{source.describe()} has none"
    problem = f"--speculate mtp needs a head for multi-token prediction, and {lack}."
    if required:
        raise SetupError(problem)
    log.warning("%s Only seen text gives drafts", problem)
    return model


def _with_images(
    model: Architecture, source: Source, files: dict[str, bytes], changes: dict[str, Any]
) -> tuple[Architecture, str]:
    """Gives a model's `vision` its processor, or drops it and says why. A hub model's tower is taken on trust."""
    if model.vision is None:
        return (
            model,
            "the eager runner serves only text" if model.eager and "vision_config" in model.eager.config else "",
        )
    if isinstance(source, Gguf) or (isinstance(source, HubModel) and source.gguf):
        return replace(model, vision=None), "a GGUF file holds no vision tower"
    from shardline_workers.checkpoints.opening import unused_tensors  # these import torch
    from shardline_workers.checkpoints.tower import tower_tensors
    from shardline_workers.vision.processor import adjust_processor, with_processor

    try:
        vision = with_processor(model.vision, files)
    except ValueError as error:
        return replace(model, vision=None), str(error)
    if not isinstance(source, Dummy | HubModel) and not tower_tensors(unused_tensors(source, model)):
        return replace(model, vision=None), "its checkpoint has no vision tower, or one that is quantized"
    return replace(model, vision=adjust_processor(vision, changes, files)), ""


def _read_config(
    settings: ModelSettings,
    task: str,
    written: dict[str, Any],
    path: str,
    generation: dict[str, Any],
    generation_path: str,
) -> ModelConfig:
    """Reads the config for the first runner that --model-impl allows and that can serve it."""
    arguments, not_native = (written, path, generation, generation_path, settings.hf_overrides), ""
    if task != "generate":
        if settings.model_impl == "transformers":
            raise SetupError(f"The eager runner cannot {task}. Leave --model-impl out for {settings.public_model}.")
        return read_config(*arguments, task)
    if settings.model_impl != "transformers":
        try:
            return read_config(*arguments)
        except NotNative as error:
            if settings.model_impl == "shardline":
                raise SetupError(f"{error} Without --model-impl shardline, the eager runner may serve it.") from None
            not_native = f" {error}"
    from shardline_workers.eager.attention import Unservable  # transformers' modelling code takes seconds to import
    from shardline_workers.eager.config import architecture_name, read_eager_config

    try:
        return read_eager_config(*arguments)
    except Unservable as cause:
        name = architecture_name(written | settings.hf_overrides)
        raise SetupError(f"The eager runner cannot serve {name}: {cause}.{not_native}") from cause


def _check_eager_source(settings: ModelSettings, found: OpenedSource) -> None:
    source, quantized = found.source, found.packing or found.scheme
    if quantized or not (isinstance(source, Dummy | Folder) or (isinstance(source, HubModel) and not source.gguf)):
        kind = f"quantized to {quantized.name}" if quantized else "in another format"
        raise SetupError(
            f"{settings.public_model} needs the eager runner, which reads only unquantized safetensors checkpoints, "
            f"and this one is {kind}. Serve the model's original checkpoint."
        )


def _overridden(files: dict[str, bytes], overrides: dict[str, Any]) -> dict[str, bytes]:
    """Returns the config files that --hf-overrides changes, with the changes applied."""
    changed = {CONFIG: apply_overrides(parse_json(files[CONFIG], CONFIG), overrides)} if overrides else {}
    if "eos_token_id" in overrides and GENERATION_CONFIG in files:
        generation = parse_json(files[GENERATION_CONFIG], GENERATION_CONFIG)
        changed[GENERATION_CONFIG] = generation | {"eos_token_id": overrides["eos_token_id"]}
    return {name: json.dumps(value, indent=2).encode() for name, value in changed.items()}


def _kv_dtype(asked: str, model: Architecture) -> str:
    """Drops a --kv-dtype that has nothing to apply to, as it may be meant for the server's other models."""
    if asked == "auto" or (not model.encoder and any(cache.quantizable for cache in Shard(model).caches)):
        return asked
    log.info("--kv-dtype %s has no effect on this %s model, which keeps no KV between steps", asked, model.family)
    return "auto"


def _stored_dtype(source: Source, architecture: Architecture) -> str:
    """Finds the commonest dtype in the weight files, for a config that names none. It downloads a hub model's."""
    from shardline_workers.checkpoints.formats.checkpoint import FLOAT_TYPES
    from shardline_workers.checkpoints.opening import read_index

    counts: Counter[str] = Counter()
    if not isinstance(source, Dummy):
        with contextlib.ExitStack() as cleanup:
            for tensor in read_index(source, architecture, cleanup).tensors.values():
                counts[tensor.dtype] += math.prod(tensor.shape) * (tensor.dtype in FLOAT_TYPES)
    return max(counts, key=counts.__getitem__, default="bfloat16")
