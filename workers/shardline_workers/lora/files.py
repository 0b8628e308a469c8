"""Finds, reads and writes the files of a PEFT adapter. They are small, so they are read whole."""

import contextlib
import threading
from functools import cached_property
from hashlib import sha256
from typing import NamedTuple

import numpy as np
from numpy.typing import NDArray
from torch import Tensor

from shardline_core.errors import SetupError
from shardline_core.storage.keys import Key, read_key
from shardline_core.storage.location import Location
from shardline_core.storage.pool import Pool
from shardline_core.storage.store import MissingError, Store, WritableStore
from shardline_core.storage.stores import open_store, open_writable
from shardline_workers.checkpoints.formats.manifest import Format
from shardline_workers.checkpoints.formats.safetensors_file import safetensors_checkpoint
from shardline_workers.checkpoints.formats.tensorizer_file import TensorizerFile
from shardline_workers.checkpoints.host_memory import available_bytes
from shardline_workers.checkpoints.saves.target import Saved, not_empty, target_location
from shardline_workers.checkpoints.saves.writer import ENTRY_BYTES, SUFFIXES, open_writer
from shardline_workers.checkpoints.sources.hub import OnBytes
from shardline_workers.checkpoints.sources.places import TENSORIZER_MAGIC, check_key, locate
from shardline_workers.checkpoints.sources.side_files import CONFIG as MODEL_CONFIG
from shardline_workers.checkpoints.sources.side_files import TOKENIZER_FILES, read_side_files
from shardline_workers.lora.adapter import CONFIG, MAX_ADAPTER_BYTES, Adapter, LoraConfig, Origin, read_lora_config
from shardline_workers.models.layers import HEAD, TABLE

WEIGHTS, NEW_EMBEDDINGS = "adapter_model", "new_embeddings"  # the second is vLLM's
VLLM_ADDED = {"input_embeddings": TABLE, "output_embeddings": HEAD}  # the tensors of that second file
TENSOR_FILES = tuple(stem + suffix for stem in (WEIGHTS, NEW_EMBEDDINGS) for suffix in SUFFIXES.values())
UNFINISHED = "shardline-unfinished"  # marks a folder whose files are only what a killed conversion left
MAX_CONFIG_BYTES = 16 << 20
READ_BYTES = 32 << 20
COPIES = 3  # a file may be in memory three times at once: as bytes, as tensors and packed


class AdapterContents(NamedTuple):
    """Holds an adapter's config and tensors, and the hashes of the files that they came from."""

    what: str  # its name, for errors
    config: LoraConfig
    config_text: bytes
    tensors: dict[str, Tensor]
    hashes: dict[str, str]


class FoundAdapter(NamedTuple):
    """Lists an adapter's files before they are read."""

    origin: Origin
    names: list[str]  # the config first
    tokenizer: dict[str, bytes]  # the tokenizer's files, if the adapter has any


class MemoryFile:
    """Holds a whole file in memory, and reads ranges of it as a stored file would."""

    def __init__(self, what: str, size: int) -> None:
        self.what, self.size, self.data = what, size, np.empty(size, np.uint8)

    def read(self, offset: int, length: int) -> NDArray[np.uint8]:
        return self.data[offset : offset + length].copy()  # the copy is aligned

    @cached_property
    def hash(self) -> str:
        return sha256(self.data.data).hexdigest()


def find_adapter(name: str, revision: str | None = None, key_file: str | None = None) -> FoundAdapter:
    """Finds an adapter's files. `name` is a hub id, or the path or URI of its folder or of one of its files."""
    place = locate(name, revision, (CONFIG, *TENSOR_FILES, *TOKENIZER_FILES))
    if revision and not place.repository:
        raise SetupError(f"A revision is for the hub, and {place.location.describe()} is a folder.")
    with open_store(place.location) as store:
        try:
            store.stat(CONFIG)
        except MissingError as error:
            reason = " PEFT saves a named adapter in a subfolder." if place.location.is_local else f" {error}"
            raise SetupError(f"{store.describe()} has no {CONFIG}, so it is not a PEFT adapter.{reason}") from None
        weights = [place.file] if place.file not in ("", CONFIG) else _first(store, WEIGHTS)
        if not weights:
            raise SetupError(
                f"{store.describe()} has no {TENSOR_FILES[0]} and no {TENSOR_FILES[1]}. A pickled {WEIGHTS}.bin is "
                "never read: save the adapter with safe_serialization=True."
            )
        origin = Origin(place.location, place.repository, None if key_file is None else read_key(key_file))
        names = [CONFIG, *weights, *_first(store, NEW_EMBEDDINGS)]
        return FoundAdapter(origin, names, read_side_files(store, TOKENIZER_FILES))


def is_adapter(name: str, revision: str | None) -> bool:
    """Returns whether a name stands for an adapter rather than a model."""
    with contextlib.suppress(SetupError):
        place = locate(name, revision, (CONFIG,))
        with open_store(place.location) as store:
            return (
                store.has(CONFIG) and not store.has(MODEL_CONFIG)
                if not place.file
                else place.file in (CONFIG, *TENSOR_FILES)
            )
    return False


def read_contents(origin: Origin, names: list[str]) -> AdapterContents:
    """Reads an adapter for the first time, and hashes its files."""
    return _parse(origin, _read_files(origin, names, lambda *_: None, None))


def read_pinned(
    adapter: Adapter, on_bytes: OnBytes = lambda *_: None, stop: threading.Event | None = None
) -> AdapterContents:
    """Reads an adapter again, and refuses it if a file no longer has the hash that was pinned."""
    files = _read_files(adapter.origin, list(adapter.hashes), on_bytes, stop)
    for name, file in files.items():
        if file.hash != adapter.hashes[name]:
            raise SetupError(f"{file.what} has changed since the adapter was added. Restore it, or add it anew.")
    return _parse(adapter.origin, files)


def _first(store: Store, stem: str) -> list[str]:
    return next(([stem + suffix] for suffix in SUFFIXES.values() if store.has(stem + suffix)), [])


def _read_files(
    origin: Origin, names: list[str], on_bytes: OnBytes, stop: threading.Event | None
) -> dict[str, MemoryFile]:
    """Downloads the files into memory, unless they are over the size limit or would not fit."""
    location = origin.location
    if origin.repository:
        location = Location(str(origin.repository.download_all(names, on_bytes)[0].parent))
    with open_store(location, stop) as store:
        stats = {name: store.stat(name) for name in names}
        done, total = 0, sum(stat.size for stat in stats.values())
        if stats[CONFIG].size > MAX_CONFIG_BYTES:
            raise SetupError(f"{store.describe(CONFIG)} has over {MAX_CONFIG_BYTES:,} bytes.")
        if total > (limit := min(MAX_ADAPTER_BYTES, available_bytes() // COPIES)):
            reason = "the limit is" if limit == MAX_ADAPTER_BYTES else "this node has the free memory for"
            raise SetupError(f"The adapter {origin.describe()} has {total:,} bytes; {reason} {limit:,}.")
        files = {name: MemoryFile(store.describe(name), stat.size) for name, stat in stats.items()}
        for name, file in files.items():
            for offset in range(0, file.size, READ_BYTES):
                store.read_into(name, offset, (run := file.data[offset : offset + READ_BYTES]).data, stats[name].tag)
                on_bytes(done := done + len(run), total)
    return files


def _parse(origin: Origin, files: dict[str, MemoryFile]) -> AdapterContents:
    text = files[CONFIG].data.tobytes()
    config, tensors = read_lora_config(text, files[CONFIG].what), dict[str, Tensor]()
    for file in (file for name, file in files.items() if name != CONFIG):
        tensors |= _tensors(file, origin)
    hashes = {name: file.hash for name, file in files.items()}
    return AdapterContents(f"The adapter {origin.describe()}", config, text, tensors, hashes)


def _tensors(file: MemoryFile, origin: Origin) -> dict[str, Tensor]:
    """Reads every tensor of a safetensors or tensorizer file."""
    start = file.data[:64].tobytes()
    if start.startswith(b"PK"):
        raise SetupError(f"{file.what} is pickled, and is never read. Save it with safe_serialization=True.")
    check_key(file.what, start, origin.key)
    if start.startswith(TENSORIZER_MAGIC):
        with contextlib.closing(TensorizerFile(file, origin.key, True)) as opened:
            return {name: opened.read(name) for name in opened.entries}
    checkpoint = safetensors_checkpoint(file.what, [file])
    for name, stored in checkpoint.tensors.items():
        if not stored.shape or 0 in stored.shape:
            raise SetupError(f"{file.what}: the tensor {name[:200]!a} has the shape {list(stored.shape)}.")
    return {name: checkpoint.read(name, range(stored.shape[0])) for name, stored in checkpoint.tensors.items()}


def write_adapter(
    found: FoundAdapter, contents: AdapterContents, target: str, format: Format, key: Key | None, overwrite: bool
) -> Saved:
    """Writes a PEFT folder. The config is removed first and written last, so a folder that has one is complete."""
    if key and format != "tensorizer":
        raise SetupError("An adapter can be encrypted only with --format tensorizer.")
    location, groups = target_location(target), dict[str, dict[str, Tensor]]()
    if location.describe() == found.origin.location.describe():
        raise SetupError(f"{location.describe()} is the source, which a failure would lose. Name another target.")
    for name, tensor in contents.tensors.items():
        groups.setdefault((NEW_EMBEDDINGS if name in VLLM_ADDED else WEIGHTS) + SUFFIXES[format], {})[name] = tensor
    small = found.tokenizer | {CONFIG: contents.config_text}
    with open_writable(location) as store, contextlib.ExitStack() as on_failure:
        if (there := store.names()) and not overwrite and (UNFINISHED not in there or CONFIG in there):
            raise not_empty(location)
        if store.make_folder():
            on_failure.callback(store.remove_folder)
        on_failure.callback(_delete_quietly, store, UNFINISHED)
        store.write(UNFINISHED, b"")
        for name in (CONFIG, *TENSOR_FILES, *TOKENIZER_FILES) if CONFIG in there or UNFINISHED in there else ():
            store.delete(name)
        for name in [*groups, *small]:
            on_failure.callback(_delete_quietly, store, name)
            if name in small:
                store.write(name, small[name])
            else:
                _write_tensors(store, name, groups[name], format, key)
        size = sum(store.stat(name).size for name in [*groups, *small])
        store.delete(UNFINISHED)
        on_failure.pop_all()
    return Saved(target=location.describe(), bytes=size, format=format, encrypted=bool(key), files=len(groups | small))


def _write_tensors(
    store: WritableStore, name: str, tensors: dict[str, Tensor], format: Format, key: Key | None
) -> None:
    with Pool(store.location.readers, lambda: None) as pool, store.create(name, pool) as path, path.open("w+b") as file:
        writer = open_writer(file, format, key, header_bytes=sum(6 * len(each) + ENTRY_BYTES + 8 for each in tensors))
        for each, tensor in sorted(tensors.items(), key=lambda item: -item[1].itemsize):  # widest first, for alignment
            writer.add(each, tensor.contiguous())
        writer.finish()


def _delete_quietly(store: WritableStore, name: str) -> None:
    with contextlib.suppress(SetupError):
        store.delete(name)
