"""Reads a model's config and tokenizer and pins its weights, for any kind of source."""

from pathlib import Path
from typing import NamedTuple

from shardline_core.errors import SetupError
from shardline_core.settings import ModelSettings
from shardline_core.storage.keys import Key
from shardline_core.storage.store import MissingError, Store
from shardline_core.storage.stores import open_store
from shardline_workers.checkpoints.formats.manifest import MANIFEST, MAX_SIDE_FILE_BYTES, Manifest
from shardline_workers.checkpoints.packed.packing import OLD_FILES, Packing, read_packing
from shardline_workers.checkpoints.refusals import refuse_config, refuse_files
from shardline_workers.checkpoints.schemes import Scheme
from shardline_workers.checkpoints.sources.discovery import (
    check_no_unfinished_save,
    open_gguf,
    open_save,
    pin_pickles,
    pin_weights,
    refuse_other_formats,
)
from shardline_workers.checkpoints.sources.pinned import INDEX_SUFFIX, Dummy, Source, is_file_name, parse_json
from shardline_workers.checkpoints.sources.places import Place, listing, locate
from shardline_workers.checkpoints.sources.sentence_files import MODULES, read_module_files
from shardline_workers.checkpoints.sources.side_files import (
    CONFIG,
    GENERATION_CONFIG,
    PROCESSOR_FILES,
    TOKENIZER_FILES,
    SideFolder,
    read_side_files,
)

SIDE_FILES = (CONFIG, GENERATION_CONFIG, *OLD_FILES, *TOKENIZER_FILES, *PROCESSOR_FILES, MODULES)
QUANTIZATION_KEYS = ("quantization_config", "compression_config")


class OpenedSource(NamedTuple):
    """Holds a source's pinned weights, and the config and tokenizer files that came with them."""

    source: Source
    scheme: Scheme | None  # if it is quantized
    files: dict[str, bytes]
    tokenizer: SideFolder
    config_name: str  # for errors
    manifest: Manifest | None = None
    packing: Packing | None = None  # in place of a scheme, which depends on the model's shapes too


def find_source(
    settings: ModelSettings,
    place: Place,
    store: Store,
    key: Key | None,
    own_tokenizer: bool,
    replaced: dict[str, bytes] | None,
    pickles: bool = False,
) -> OpenedSource:
    """Opens a source. One with no config takes it from `replaced`, the side files of the model being served."""
    if place.gguf:
        return _find_gguf(settings, place, store, key, own_tokenizer)
    save, dummy = open_save(place, store, key), settings.load_format == "dummy"
    files = dict(save.files) if save else read_side_files(store, SIDE_FILES)
    folder, config_name = _side_folder(files, None if save else place), store.describe(CONFIG)
    if not save:
        files |= read_module_files(store, place.repository, files)
    if settings.model_config:
        files[CONFIG], config_name = _other_config(settings.model_config)
    own_config = CONFIG in files
    if not own_config:
        if not save and not pickles:
            refuse_other_formats(place, store)
        if replaced is None:
            raise _no_config(place, store)
        files = {name: data for name, data in replaced.items() if name not in (*TOKENIZER_FILES, *OLD_FILES)} | files
    if save and not dummy:
        scheme = save.manifest.scheme if save.manifest.scheme.layers else None
        return OpenedSource(save.source, scheme, files, folder, config_name, save.manifest)
    what = place.repository.name if place.repository else store.describe(place.file)
    packing = _packing(settings, files, config_name, what) if own_config else None
    if pickles and not dummy and (pickled := pin_pickles(place, store, packing)):
        return OpenedSource(pickled, None, files, folder, config_name, packing=packing)
    if not dummy:
        refuse_other_formats(place, store)
    named = _named_weights(files, config_name) if own_config and not settings.model_config else ""
    source = Dummy() if dummy else pin_weights(place, store, settings.load_format, key, packing, named)
    return OpenedSource(source, None, files, folder, config_name, packing=packing)


def other_tokenizer(name: str) -> tuple[dict[str, bytes], SideFolder]:
    place = locate(name, None, ("tokenizer_config.json", CONFIG, *TOKENIZER_FILES))
    with open_store(place.location) as store:
        if place.gguf:
            save, files = None, open_gguf(store, place.file, place.repository, config=False, tokenizer=True).files
        else:
            save = open_save(place, store, None)
            files = save.files if save else read_side_files(store, (CONFIG, *TOKENIZER_FILES))
    if not (own := {name: data for name, data in files.items() if name in TOKENIZER_FILES}):
        raise SetupError(
            f"{place.location.describe()} has no tokenizer.json. Pass --tokenizer with a hub id or folder that has one."
        )
    return own, _side_folder(files, None if save or place.gguf else place)


def _find_gguf(
    settings: ModelSettings, place: Place, store: Store, key: Key | None, own_tokenizer: bool
) -> OpenedSource:
    """Opens a GGUF source. Files beside it may belong to another model, so none is read."""
    what, load_format = store.describe(place.file), settings.load_format
    if key:
        raise SetupError(f"A key was given, but {what} is not encrypted. Leave the key file out.")
    if load_format in ("safetensors", "tensorizer"):
        raise SetupError(f"{what} is a GGUF file. Leave --load-format {load_format} out.")
    source, scheme, files, what = open_gguf(
        store, place.file, place.repository, not settings.model_config, own_tokenizer
    )
    folder = _side_folder({name: data for name, data in files.items() if name in TOKENIZER_FILES}, None)
    if settings.model_config:
        files[CONFIG], what = _other_config(settings.model_config)
    return OpenedSource(Dummy() if load_format == "dummy" else source, scheme, files, folder, what)


def _packing(settings: ModelSettings, files: dict[str, bytes], config_name: str, what: str) -> Packing | None:
    config = parse_json(files[CONFIG], config_name) | settings.hf_overrides
    refuse_config(config, what)
    overridden = not settings.hf_overrides.keys().isdisjoint(QUANTIZATION_KEYS)
    old = {name: parse_json(files[name], f"{name} of {what}") for name in OLD_FILES if name in files and not overridden}
    return read_packing(config, old, what)


def _named_weights(files: dict[str, bytes], config_name: str) -> str:
    """Returns the file or index that the config tells transformers to load, if it names one."""
    name = parse_json(files[CONFIG], config_name).get("transformers_weights") or ""
    if name and not (is_file_name(name) and name.endswith((".safetensors", INDEX_SUFFIX))):
        raise SetupError(
            f"{config_name}: transformers_weights is {name!a:.80}. Name a safetensors file or index beside it."
        )
    return str(name)


def _side_folder(files: dict[str, bytes], place: Place | None) -> SideFolder:
    """Under --admin-paths, transformers gets only a copy, since it would follow any link in the original."""
    in_place = place and place.location.is_local and not place.location.roots
    return SideFolder(dict(files), Path(place.location.base) if place and in_place else None)


def _no_config(place: Place, store: Store) -> SetupError:
    check_no_unfinished_save(store)
    refuse_files([name for name in [place.file or store.location.split()[1]] if name], store.describe(place.file))
    reason = ""
    try:
        store.stat(CONFIG)
    except MissingError as error:  # a server's refusal says more than that the file is missing
        reason = "" if store.location.is_local else f" {error}"
    beside = f", beside {place.file}," if place.file else ""
    if steps := [name.rstrip("/") for name in listing(store) if name.startswith("checkpoint-")]:
        reason += f" It holds a trainer's checkpoints, such as {store.describe(max(steps, key=lambda s: (len(s), s)))}."
    if place.file.lower().endswith((".yaml", ".yml")):
        reason += f" For a file of settings, use --config {place.file}."
    return SetupError(
        f"{store.describe()}{beside} has no {CONFIG} and no {MANIFEST}. "
        f"Give a model's folder, or name a config with --model-config.{reason}"
    )


def _other_config(name: str) -> tuple[bytes, str]:
    place = locate(name, None, (CONFIG,), load_format="safetensors")
    with open_store(place.location) as store:
        if place.gguf:
            opened = open_gguf(store, place.file, place.repository, config=True, tokenizer=False)
            return opened.files[CONFIG], opened.what
        if (save := open_save(place, store, None)) and CONFIG in save.files:
            return save.files[CONFIG], store.describe(CONFIG)
        return store.read(place.file or CONFIG, MAX_SIDE_FILE_BYTES), store.describe(place.file or CONFIG)
