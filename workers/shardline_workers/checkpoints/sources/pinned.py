"""Defines the sources of weights, each pinned so that it cannot change unnoticed. It does not import torch."""

import contextlib
import json
import re
import secrets
import threading
from collections.abc import Iterable
from pathlib import Path
from typing import Any

from msgspec import Struct

from shardline_core.errors import SetupError
from shardline_core.storage.file import PlainFile
from shardline_core.storage.keys import Key
from shardline_core.storage.location import Location
from shardline_core.storage.stamps import Stamps
from shardline_core.storage.store import Store
from shardline_core.storage.stores import open_store
from shardline_workers.checkpoints.formats import manifest as manifests
from shardline_workers.checkpoints.formats.manifest import MANIFEST, MAX_MANIFEST_BYTES, Manifest
from shardline_workers.checkpoints.packed.packing import Packing
from shardline_workers.checkpoints.sources.hub import OnBytes, Repository

INDEX = "model.safetensors.index.json"
INDEX_SUFFIX = ".safetensors.index.json"
SINGLE_FILE = "model.safetensors"
EXL2_FILE = re.compile(r"output(-\d+-of-\d+)?\.safetensors")
MAX_INDEX_BYTES = 64 << 20


class Pinned(Struct, frozen=True, tag=True):
    """Gives every source its defaults. Each also has an `identity` for the weights version.

    A description holds no secrets, so it is safe to log.
    """

    @property
    def concurrency(self) -> int:
        """The number of reads that a rank runs at once."""
        return 1

    def describe(self) -> str:
        raise NotImplementedError

    def check_unchanged(self) -> None:
        """Raises SetupError if the source has changed or gone. It does not read the weights through."""

    def fetch(self, on_bytes: OnBytes) -> list[Path]:
        """Downloads the files that this node keeps in a cache, if any, and returns them."""
        return []


class Located(Pinned, frozen=True):
    """Pins something in a local folder, on S3 or behind an HTTP server."""

    location: Location

    @property
    def identity(self) -> object:
        raise NotImplementedError

    @property
    def concurrency(self) -> int:
        return self.location.readers

    def describe(self) -> str:
        return self.location.describe()

    def file_times(self) -> dict[str, int | None]:
        """Lists the files of a local source, each with the modification time that was pinned, if one was."""
        raise NotImplementedError


class Files(Located, frozen=True):
    """Pins files by their sizes and their modification times or ETags."""

    stamps: Stamps

    @property
    def identity(self) -> object:
        return self.stamps.files

    def describe(self) -> str:
        """Names the file itself if its folder could hold other models beside it."""
        first, *others = self.stamps.files
        return self.location.describe("" if others or first.name == SINGLE_FILE else first.name)

    def check_unchanged(self) -> None:
        with open_store(self.location) as store:
            self.stamps.check(store)

    def file_times(self) -> dict[str, int | None]:
        return {stamp.name: int(stamp.tag) for stamp in self.stamps.files}


class Folder(Files, frozen=True):
    """Pins the safetensors files of a transformers checkpoint, or for `convert` its .bin files."""

    packing: Packing | None = None
    pickled: bool = False


class Gguf(Files, frozen=True):
    """Pins one GGUF file, or the parts of a split one, in order."""


class Tensorized(Files, frozen=True):
    """Pins tensorizer files that another program wrote: one, or one for each of vLLM's ranks."""

    key: Key | None


class Save(Located, frozen=True):
    """Pins one of Shardline's own saves by the digest of its manifest."""

    id: str
    digest: str  # of its manifest, which holds the hashes of all the rest
    key: Key | None

    @property
    def identity(self) -> object:
        return self.digest

    def check_unchanged(self) -> None:
        with open_store(self.location) as store:
            manifests.check_sizes(store, self.read_manifest(store).files)

    def file_times(self) -> dict[str, int | None]:
        with open_store(self.location) as store:
            return dict.fromkeys([MANIFEST, *self.read_manifest(store).files])

    def read_manifest(self, store: Store) -> Manifest:
        """Reads the manifest, and refuses it unless it is the one that was pinned."""
        data = store.read(MANIFEST, MAX_MANIFEST_BYTES)
        if manifests.peek_id(data) in (self.id, None):
            manifest, digest = manifests.decode(data, self.key, store.describe(MANIFEST))
            if digest == self.digest:
                return manifest
        raise SetupError(
            f"{store.describe(MANIFEST)} has changed since the server pinned it. Restore that save, or load it anew."
        )


class HubModel(Pinned, frozen=True):
    """Pins a model on the Hugging Face hub by its commit."""

    repository: Repository
    readers: int = 4
    packing: Packing | None = None
    gguf: tuple[str, ...] = ()  # the chosen file's parts
    named: str = ""  # the safetensors file or index to read, if that is known

    @property
    def identity(self) -> object:
        within = tuple(map(self.repository.path, self.gguf)) or self.repository.folder
        return (self.repository.commit, within) if within else self.repository.commit

    @property
    def concurrency(self) -> int:
        return self.readers

    def describe(self) -> str:
        return "/".join([self.repository.describe(), *self.gguf[:1]])

    def weight_files(self) -> list[str]:
        """Returns the names of the weight files. It downloads only the index."""
        if self.gguf:
            return list(self.gguf)
        if self.named.endswith(".safetensors"):
            return [self.named]
        if exl2 := exl2_files(self.repository.names(), self.packing):
            return exl2
        if index := self.repository.require(self.named) if self.named else self.repository.download(INDEX):
            with open_store(Location(str(index.parent))) as store:
                return indexed_files(store, index.name)
        listed = [name for name in self.repository.names() if name.endswith(".safetensors") and "/" not in name]
        # AutoGPTQ gives its one file a name of its own.
        return listed if self.packing and listed and SINGLE_FILE not in listed else [SINGLE_FILE]

    def indexed_tensors(self) -> list[str]:
        """Returns the names of the tensors, or none if the weight files have no index. It downloads only that."""
        if self.gguf or self.named.endswith(".safetensors"):
            return []
        index = self.repository.download(self.named or INDEX)
        names = parse_json(index.read_bytes(), f"{self.describe()}/{index.name}").get("weight_map") if index else None
        return list(names) if isinstance(names, dict) else []

    def fetch(self, on_bytes: OnBytes) -> list[Path]:
        """Downloads the weights. The hub cache's locks let a node's ranks share one download."""
        return self.repository.download_all(self.weight_files(), on_bytes)


class Dummy(Pinned, frozen=True):
    """Stands for random weights, as `--load-format dummy` asks."""

    @property
    def identity(self) -> object:
        return "dummy"

    def describe(self) -> str:
        return "random weights"


class Sent(Files, frozen=True):
    """Pins the tensors that a trainer sent, which stay in shared memory on the node that received them."""

    id: str
    base: "Source"  # the model that was last loaded. It has the tensors that a trainer does not hold as parameters
    remote: Location | None = None  # where other nodes read them

    @classmethod
    def pin(cls, memory: Path, base: "Source") -> "Sent":
        """Pins a `MemoryFile` by its path."""
        location = Location(str(memory.parent))
        with open_store(location) as store:
            stamps = Stamps.take(store, [memory.name])
        base = base.original if isinstance(base, Calibrated) else base
        return cls(location, stamps, secrets.token_hex(16), base.base if isinstance(base, Sent) else base)

    @property
    def identity(self) -> object:
        return self.id

    @property
    def path(self) -> Path:
        return Path(self.location.base, self.stamps.files[0].name)

    @property
    def concurrency(self) -> int:
        return self.remote.readers if self.remote else 1

    def describe(self) -> str:
        return f"update {self.id[:8]} of {self.base.describe()}"

    def check_unchanged(self) -> None:
        with contextlib.ExitStack() as cleanup:
            self.open(cleanup)

    def open(self, cleanup: contextlib.ExitStack, stop: threading.Event | None = None) -> PlainFile:
        """Opens the memory itself if it is on this node, and otherwise its holder's stream."""
        name, cause = self.stamps.files[0].name, "the process that held it has ended."
        with contextlib.suppress(SetupError):
            store = cleanup.enter_context(open_store(self.location, stop))
            return PlainFile(store, name, self.stamps.check(store)[name])
        if self.remote:
            try:
                store = cleanup.enter_context(open_store(self.remote, stop))
                return PlainFile(store, name, store.stat(name))
            except SetupError as error:
                cause = str(error)
        raise SetupError(f"The {self.describe()} cannot be read: {cause} Send the weights again, or load a source.")


class Calibrated(Save, frozen=True):
    """Pins the cached save that holds the result of calibrating another source."""

    original: Folder | Gguf | Tensorized | Save | HubModel | Dummy | Sent

    def describe(self) -> str:
        return self.original.describe()


Source = Folder | Gguf | Tensorized | Save | Calibrated | HubModel | Dummy | Sent


def parse_json(data: bytes, what: str) -> dict[str, Any]:
    try:
        value = json.loads(data)  # as bytes, so that a BOM and UTF-16 are recognized
    except (ValueError, RecursionError) as error:
        raise SetupError(f"{what} is not valid JSON: {error}.") from error
    if not isinstance(value, dict):
        raise SetupError(f"{what} must hold a JSON object.")
    return value


def is_file_name(name: object) -> bool:
    """Says whether a name that was read from a file stays within that file's folder."""
    return isinstance(name, str) and name.isprintable() and "/" not in name and bool(name.strip("."))


def exl2_files(names: Iterable[str], packing: Packing | None) -> list[str]:
    """Picks the files that ExLlamaV2 wrote. An index beside them is often the original model's."""
    return sorted(filter(EXL2_FILE.fullmatch, names)) if packing and packing.layout == "exl2" else []


def indexed_files(store: Store, name: str = INDEX) -> list[str]:
    """Returns the files that a folder's safetensors index names, or none if it has no index."""
    if (index := store.read_if_there(name, MAX_INDEX_BYTES)) is None:
        return []
    files = parse_json(index, what := store.describe(name)).get("weight_map")
    if not files or not isinstance(files, dict) or not all(map(is_file_name, files.values())):
        raise SetupError(f"{what} must have a weight_map from tensor names to the names of files beside it.")
    return sorted(set(files.values()))
