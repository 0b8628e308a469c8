"""Finds out which format of weights a place holds, and pins them as a source."""

import contextlib
import json
import logging
from itertools import count, islice, takewhile
from typing import NamedTuple

from shardline_core.errors import SetupError
from shardline_core.storage.file import PlainFile
from shardline_core.storage.keys import Key
from shardline_core.storage.location import RANK_FIELD, Location
from shardline_core.storage.stamps import Stamps
from shardline_core.storage.store import Store
from shardline_core.storage.stores import open_store
from shardline_workers.checkpoints.formats import manifest as manifests
from shardline_workers.checkpoints.formats.manifest import MANIFEST, MAX_MANIFEST_BYTES, SAVE_FILE, Manifest
from shardline_workers.checkpoints.gguf.config import config_of, scheme_of
from shardline_workers.checkpoints.gguf.header import read_header
from shardline_workers.checkpoints.gguf.tokenizer import generation_config, tokenizer_files
from shardline_workers.checkpoints.packed.packing import Packing
from shardline_workers.checkpoints.refusals import PICKLED, PICKLES, refuse_files
from shardline_workers.checkpoints.schemes import Scheme
from shardline_workers.checkpoints.sources.hub import Repository
from shardline_workers.checkpoints.sources.pinned import (
    INDEX,
    INDEX_SUFFIX,
    SINGLE_FILE,
    Folder,
    Gguf,
    HubModel,
    Save,
    Source,
    Tensorized,
    exl2_files,
    indexed_files,
)
from shardline_workers.checkpoints.sources.places import Place, check_tensorizer, listing, parts_of
from shardline_workers.checkpoints.sources.side_files import CONFIG, GENERATION_CONFIG, TOKENIZER_FILES

log = logging.getLogger("shardline")

VLLM_NAMES = ("model.tensors", "model-rank-%03d.tensors")
PICKLE_FILE, PICKLE_INDEX = "pytorch_model.bin", "pytorch_model.bin.index.json"
MAX_RANK_FILES = 1024


class OpenedSave(NamedTuple):
    """Holds a pinned save, with its manifest and its side files."""

    source: Save
    manifest: Manifest
    files: dict[str, bytes]  # the config and the tokenizer


def open_save(place: Place, store: Store, key: Key | None) -> OpenedSave | None:
    """Reads a save's manifest, config and tokenizer. Returns None if the place is not a save."""
    if SAVE_FILE.fullmatch(place.file):
        raise SetupError(f"{store.describe(place.file)} is one file of a save. Give the folder that holds it.")
    if place.file not in ("", MANIFEST):
        return None
    data = (store.read if place.file else store.read_if_there)(MANIFEST, MAX_MANIFEST_BYTES)
    if data is None:
        return None
    manifest, digest = manifests.decode(data, key, store.describe(MANIFEST))
    manifests.check_sizes(store, manifest.files)
    paths = {manifests.flat_name(name): name for name in TOKENIZER_FILES}
    files = {
        paths.get(name, name): manifests.read_side_file(store, manifest, name, key) for name in manifest.side_files
    }
    return OpenedSave(Save(place.location, manifest.id, digest, key), manifest, files)


def check_no_unfinished_save(store: Store) -> None:
    if any(map(SAVE_FILE.fullmatch, listing(store))):
        raise SetupError(f"{store.describe()} holds an incomplete save: {MANIFEST} is missing. Save it again.")


def refuse_other_formats(place: Place, store: Store) -> None:
    """Refuses unsupported formats by their file names. A file that the user named is judged by content instead."""
    if place.repository:
        refuse_files(place.repository.files or (), place.repository.name)
    elif not place.file:
        refuse_files(names := listing(store), store.describe())
        if "adapter_config.json" in names:
            line = "%s also holds a LoRA adapter, which is not applied. To serve that, add it as an adapter"
            log.warning(line, store.describe())


def pin_weights(
    place: Place, store: Store, load_format: str, key: Key | None, packing: Packing | None, named: str
) -> Source:
    """Finds and pins the weights of a place that is neither a save nor a GGUF file. Its config may name them."""
    if load_format == "gguf":
        raise SetupError(f"{store.describe()} has no .gguf file.")
    file = (place.file if place.file.endswith(INDEX_SUFFIX) or not place.file.endswith(".json") else "") or named
    names = []
    if load_format != "tensorizer" and not place.repository:
        names = exl2_files(listing(store), packing) if packing and packing.layout == "exl2" and not file else []
        names = names or _safetensors_files(store, file, forced=load_format == "safetensors")
    if names or (place.repository and load_format != "tensorizer"):
        if key:
            raise SetupError(f"A key was given, but {store.describe(file)} is not encrypted. Leave the key file out.")
        if place.repository:
            named = named or SINGLE_FILE * place.repository.has(SINGLE_FILE)  # it wins over an index
            return HubModel(place.repository, place.location.readers, packing, named=named)
        return Folder(place.location, Stamps.take(store, names), packing)
    if load_format != "safetensors" and (names := _tensorizer_files(store, file)):
        if packing:
            raise SetupError(f"{store.describe(file)} is {packing.name} in tensorizer's format. Use its safetensors.")
        for name in names:
            check_tensorizer(store, name, key)
        return Tensorized(place.location, Stamps.take(store, names), key)
    check_no_unfinished_save(store)
    suffix = ".tensors" if load_format == "tensorizer" else ".safetensors"
    raise SetupError(f"{store.describe()} has no {suffix} file. {PICKLED}")


def pin_pickles(place: Place, store: Store, packing: Packing | None) -> Folder | None:
    """Pins a place's .bin files, unless it has safetensors or none of them. A hub model's are downloaded."""
    repository = place.repository
    has = repository.has if repository else store.has
    if place.file and not place.file.endswith(".json"):
        names = [place.file] if PICKLES.fullmatch(place.file) else []
    elif place.file.endswith(PICKLE_INDEX.removeprefix("pytorch_model")):
        names = indexed_files(store, place.file)
    elif has(SINGLE_FILE) or has(INDEX):
        names = []
    elif has(PICKLE_FILE):
        names = [PICKLE_FILE]
    else:
        if repository:
            repository.download(PICKLE_INDEX)
        names = indexed_files(store, PICKLE_INDEX)
    if repository and names:
        log.info("Downloading the .bin files of %s", repository.name)
        repository.download_all(names, lambda *_: None)
    return Folder(place.location, Stamps.take(store, names), packing, pickled=True) if names else None


def _safetensors_files(store: Store, file: str, forced: bool) -> list[str]:
    if file.endswith(INDEX_SUFFIX):
        store.stat(file)
        return indexed_files(store, file)
    if file:
        return [file] if forced or file.endswith(".safetensors") else []
    if not store.has(SINGLE_FILE):
        return indexed_files(store) or _listed(store, ".safetensors")
    if store.has(INDEX):  # saving to a folder again leaves the other layout behind
        line = "%s has both %s and an index. As in transformers, the one file is read. For the shards, name %s"
        log.warning(line, store.describe(), SINGLE_FILE, INDEX)
    return [SINGLE_FILE]


def _tensorizer_files(store: Store, file: str) -> list[str]:
    if file:
        return _ranks_files(store, file) or [_for_rank(file, 0)]
    for template in VLLM_NAMES:
        if names := _ranks_files(store, template):
            return names
    if len(names := _listed(store, ".tensors")) > 1:
        raise SetupError(
            f"{store.describe()} has {len(names)} .tensors files. Name one, or a template such as {VLLM_NAMES[1]}."
        )
    return names


def _ranks_files(store: Store, template: str) -> list[str]:
    """Returns the files that exist for a template such as model-rank-%03d.tensors, in rank order."""
    names = (_for_rank(template, rank) for rank in count())
    return list(takewhile(store.has, islice(names, MAX_RANK_FILES if RANK_FIELD.search(template) else 1)))


def _for_rank(template: str, rank: int) -> str:
    return RANK_FIELD.sub(lambda field: field[0] % rank, template)


def _listed(store: Store, suffix: str) -> list[str]:
    return [
        name for name in listing(store) if name.endswith(suffix) and name[0] != "." and not SAVE_FILE.fullmatch(name)
    ]


class OpenedGguf(NamedTuple):
    """Holds a pinned GGUF file, with the side files that were built from its header."""

    source: Gguf | HubModel
    scheme: Scheme | None
    files: dict[str, bytes]
    what: str


def open_gguf(store: Store, name: str, repository: Repository | None, config: bool, tokenizer: bool) -> OpenedGguf:
    """Pins a GGUF file, and builds its config and tokenizer if asked. It reads only the header, even from the hub."""
    names, readers = parts_of(name), store.location.readers
    with contextlib.ExitStack() as cleanup:
        if repository:
            source: Gguf | HubModel = HubModel(repository, readers, gguf=names)
            folder = repository.cached_folder(names)
            location = Location(str(folder), readers=readers) if folder else repository.location(readers)
            store = cleanup.enter_context(open_store(location))
        else:
            source = Gguf(store.location, Stamps.take(store, names))
        files = [PlainFile(store, each, store.stat(each)) for each in names]
        if repository:
            for each, file in zip(names, files, strict=True):
                file.what = f"{repository.id}/{each}"
        header = read_header(files)
        settings = {CONFIG: config_of(header)} if config else {}
    if generation := generation_config(header):
        settings[GENERATION_CONFIG] = generation
    small = {name: json.dumps(content, indent=2).encode() for name, content in settings.items()}
    return OpenedGguf(source, scheme_of(header), small | (tokenizer_files(header) if tokenizer else {}), header.what)
