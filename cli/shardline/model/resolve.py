"""Turns settings into a pinned model."""

import contextlib
import json
import math
import tempfile
from collections import Counter
from dataclasses import dataclass, field
from pathlib import Path
from typing import TYPE_CHECKING, Any

from shardline.settings import ModelSettings
from shardline_workers.errors import SetupError
from shardline_workers.models.architecture import Architecture
from shardline_workers.saves.manifest import MANIFEST, MAX_SIDE_FILE_BYTES
from shardline_workers.spec import Weights
from shardline_workers.storage.disk import writing
from shardline_workers.storage.keys import read_key
from shardline_workers.storage.store import MissingError, Store
from shardline_workers.storage.stores import open_store
from shardline_workers.weights.discovery import Place, check_no_unfinished_save, locate, open_save, pin_weights
from shardline_workers.weights.schemes import parse_scheme
from shardline_workers.weights.side_files import CONFIG, GENERATION_CONFIG, TOKENIZER_FILES, SideFolder, read_side_files
from shardline_workers.weights.source import Dummy, Source, parse_json

if TYPE_CHECKING:
    from shardline_workers.models.config import ModelConfig

SIDE_FILES = (CONFIG, GENERATION_CONFIG, *TOKENIZER_FILES)


@dataclass(frozen=True)
class Model:
    weights: Weights
    end_tokens: tuple[int, ...]
    quantized: bool  # whether the source is a quantized save, which can be held in no other scheme
    files: dict[str, bytes] = field(repr=False)  # the config with its overrides, and the tokenizer: what a save needs
    tokenizer: SideFolder = field(repr=False, compare=False)

    @property
    def tokenizer_folder(self) -> Path:
        """Readable for as long as this model lives, whatever becomes of its source."""
        return self.tokenizer.path


def resolve_model(settings: ModelSettings, tokenizer: str | None = None, replaced: Model | None = None) -> Model:
    """Reads the small files. The ranks read the weights.

    Weights that come with no config take that of the model that they replace, and its tokenizer likewise.
    """
    scheme, dummy = parse_scheme(settings.quantize), settings.load_format == "dummy"
    key = None if settings.key_file is None else read_key(settings.key_file)
    sniff = settings.load_format == "tensorizer"
    place = locate(settings.model, settings.revision, SIDE_FILES, settings.readers, sniff)
    if settings.revision and not place.repository:
        raise SetupError(
            f"--revision {settings.revision} is for hub models, and {place.location.describe()} is a folder."
        )
    with open_store(place.location) as store:
        save = open_save(place, store, key)
        files = dict(save.files) if save else read_side_files(store, SIDE_FILES)
        folder = _side_folder(files, None if save else place)
        config_name = store.describe(CONFIG)
        if settings.model_config:
            files[CONFIG], config_name = _other_config(settings.model_config)
        if CONFIG not in files:
            if not replaced:
                raise _no_config(store)
            files = {name: data for name, data in replaced.files.items() if name not in TOKENIZER_FILES} | files
        source = Dummy() if dummy else save.source if save else pin_weights(place, store, settings.load_format, key)

    from shardline_kernels.backends import BACKENDS  # this imports torch, which a wrong name need not wait for

    if settings.backend not in ("auto", *BACKENDS):
        raise SetupError(f"--backend {settings.backend} is not known. Use one of auto, {', '.join(BACKENDS)}.")
    names = {CONFIG: config_name, GENERATION_CONFIG: place.location.describe(GENERATION_CONFIG)}
    config = _read_config(files, names, settings.hf_overrides)
    files |= _overridden(files, settings.hf_overrides)

    manifest = save.manifest if save and not dummy else None
    dtype: str | None = settings.dtype
    if dtype == "auto":
        dtype = manifest.dtype if manifest else config.dtype
    if manifest and manifest.scheme.layers:
        if scheme.layers and scheme.name != manifest.scheme.name:
            raise SetupError(
                f"{source.describe()} is already quantized to {manifest.scheme.name}, so it cannot be quantized to "
                f"{scheme.name}. Leave --quantize out, or load an unquantized source."
            )
        scheme = manifest.scheme
    if tokenizer:
        theirs, folder = _other_tokenizer(tokenizer)
        files = {name: data for name, data in files.items() if name not in TOKENIZER_FILES} | theirs
    elif replaced and files.keys().isdisjoint(TOKENIZER_FILES):
        if config.architecture.vocab_size != replaced.weights.architecture.vocab_size:
            raise SetupError(
                f"{source.describe()} has no tokenizer, and its vocabulary of {config.architecture.vocab_size} is not "
                f"the served model's {replaced.weights.architecture.vocab_size}. Name its tokenizer."
            )
        files |= {name: data for name, data in replaced.files.items() if name in TOKENIZER_FILES}
        folder = replaced.tokenizer
    weights = Weights(
        architecture=config.architecture,
        source=source,
        dtype=dtype or _stored_dtype(source, config.architecture),
        scheme=scheme,
        tp=settings.tp,
    )
    return Model(weights, config.end_tokens, bool(manifest and manifest.scheme.layers), files, folder)


def _side_folder(files: dict[str, bytes], place: Place | None) -> SideFolder:
    return SideFolder(dict(files), Path(place.location.base) if place and place.location.is_local else None)


def _no_config(store: Store) -> SetupError:
    check_no_unfinished_save(store)
    reason = ""
    try:
        store.stat(CONFIG)
    except MissingError as error:  # a server's refusal says more than that the file is missing
        reason = "" if store.location.is_local else f" {error}"
    return SetupError(
        f"{store.describe()} has no {CONFIG} and no {MANIFEST}. "
        f"Give a model's folder, or name a config with --model-config.{reason}"
    )


def _other_config(name: str) -> tuple[bytes, str]:
    place = locate(name, None, (CONFIG,))
    with open_store(place.location) as store:
        if (save := open_save(place, store, None)) and CONFIG in save.files:
            return save.files[CONFIG], store.describe(CONFIG)
        return store.read(place.file or CONFIG, MAX_SIDE_FILE_BYTES), store.describe(place.file or CONFIG)


def _other_tokenizer(name: str) -> tuple[dict[str, bytes], SideFolder]:
    place = locate(name, None, ("tokenizer_config.json", CONFIG, *TOKENIZER_FILES))
    with open_store(place.location) as store:
        save = open_save(place, store, None)
        files = save.files if save else read_side_files(store, (CONFIG, *TOKENIZER_FILES))
    if not (own := {name: data for name, data in files.items() if name in TOKENIZER_FILES}):
        raise SetupError(
            f"{place.location.describe()} has no tokenizer.json. Pass --tokenizer with a hub id or folder that has one."
        )
    return own, _side_folder(files, None if save else place)


def _read_config(files: dict[str, bytes], names: dict[str, str], overrides: dict[str, Any]) -> "ModelConfig":
    """`names` are where the files came from, for errors."""
    from shardline_workers.models.config import read_config

    copy = f"A copy of the config in {tempfile.gettempdir()}"
    with writing(copy, "Make room, or set TMPDIR"), tempfile.TemporaryDirectory(prefix="shardline-") as folder:
        for name in names.keys() & files.keys():
            Path(folder, name).write_bytes(files[name])
        try:
            return read_config(Path(folder, CONFIG), Path(folder, GENERATION_CONFIG), overrides)
        except SetupError as error:
            message = str(error)
            for name, origin in names.items():
                message = message.replace(str(Path(folder, name)), origin)
            raise SetupError(message) from error


def _overridden(files: dict[str, bytes], overrides: dict[str, Any]) -> dict[str, bytes]:
    """The config files that the overrides change."""
    from shardline_workers.models.config import apply_overrides

    changed = {CONFIG: apply_overrides(parse_json(files[CONFIG], CONFIG), overrides)} if overrides else {}
    if "eos_token_id" in overrides and GENERATION_CONFIG in files:
        generation = parse_json(files[GENERATION_CONFIG], GENERATION_CONFIG)
        changed[GENERATION_CONFIG] = generation | {"eos_token_id": overrides["eos_token_id"]}
    return {name: json.dumps(value, indent=2).encode() for name, value in changed.items()}


def _stored_dtype(source: Source, architecture: Architecture) -> str:
    """For the rare config that does not say. It takes the weight files, so a hub model's are fetched here."""
    from shardline_workers.weights.opening import read_index

    counts: Counter[str] = Counter()
    if not isinstance(source, Dummy):
        with contextlib.ExitStack() as cleanup:
            for tensor in read_index(source, architecture, cleanup).tensors.values():
                counts[tensor.dtype] += math.prod(tensor.shape)
    return max(counts, key=counts.__getitem__, default="bfloat16")
