"""Pins a model's name to files that cannot change under it: a hub commit, or a folder's sizes and times."""

import json
import os
import re
from pathlib import Path
from typing import Any

from msgspec import Struct

from shardline_workers.errors import SetupError
from shardline_workers.weights.hub import HubAccess, OnBytes, Repository

CONFIG = "config.json"
INDEX = "model.safetensors.index.json"
SINGLE_FILE = "model.safetensors"
TOKENIZER_FILES = (
    "tokenizer.json",
    "tokenizer.model",
    "tokenizer_config.json",
    "special_tokens_map.json",
    "added_tokens.json",
    "vocab.json",
    "merges.txt",
    "chat_template.jinja",
)
HUB_ID = re.compile(r"\w[\w.-]*(/\w[\w.-]*)?")


class Folder(Struct, frozen=True, tag=True):
    path: str
    stamps: tuple[tuple[str, int, int], ...]  # each weight file's name, size and time

    @property
    def identity(self) -> object:
        return self.stamps

    def fetch(self, on_bytes: OnBytes) -> list[Path]:
        """The weight files, on the node that calls."""
        folder = Path(self.path)
        if not folder.is_dir():
            raise SetupError(f"The folder {folder} does not exist on this node. Put it on every node, or use a hub id.")
        # Times are left out, because a copy on another node has its own.
        if [stamp[:2] for stamp in _stamps(folder)] != [stamp[:2] for stamp in self.stamps]:
            raise SetupError(f"The weight files in {folder} are not those that the server started with.")
        return [folder / name for name, _, _ in self.stamps]


class HubModel(Struct, frozen=True, tag=True):
    repository: Repository

    @property
    def identity(self) -> object:
        return self.repository.commit

    def fetch(self, on_bytes: OnBytes) -> list[Path]:
        """The weight files, on the node that calls. The hub cache's locks make that one download for each node."""
        if index := self.repository.download(INDEX):
            return self.repository.download_all(_indexed_files(index), on_bytes)
        return self.repository.download_all([SINGLE_FILE], on_bytes)


class Dummy(Struct, frozen=True, tag=True):
    """Random weights."""

    @property
    def identity(self) -> object:
        return "dummy"


Source = Folder | HubModel | Dummy


def locate(name: str, revision: str | None, files: tuple[str, ...]) -> tuple[Path, Repository | None]:
    """The local folder that `name` means. For a hub id, it is pinned, and those of `files` that it has are fetched."""
    path = Path(os.path.expanduser(name))  # noqa: PTH111 (pathlib's raises for an unknown user)
    if name and path.is_dir():
        return path.resolve(), None
    if path.is_file():
        raise SetupError(f"{name} is a file. Give the folder that holds {CONFIG} and the .safetensors files.")
    if "://" in name:
        raise SetupError(f"{name} is a URI, which is not supported yet. Give a hub id or a folder.")
    if not HUB_ID.fullmatch(name):
        raise SetupError(f"The folder {name!r} does not exist.")
    repository, folder = Repository.pin(name, revision, HubAccess.from_environment(), files[0])
    for file in files[1:]:
        repository.download(file)
    return folder, repository


def pin_weights(folder: Path, repository: Repository | None) -> Source:
    return HubModel(repository) if repository else Folder(str(folder), _stamps(folder))


def read_json(path: Path) -> dict[str, Any]:
    try:
        value = json.loads(path.read_bytes())  # as bytes, so that a BOM and UTF-16 are recognized
    except OSError as error:
        raise SetupError(f"{path} cannot be read: {error.strerror}.") from error
    except (ValueError, RecursionError) as error:
        raise SetupError(f"{path} is not valid JSON: {error}.") from error
    if not isinstance(value, dict):
        raise SetupError(f"{path} must hold a JSON object.")
    return value


def _stamps(folder: Path) -> tuple[tuple[str, int, int], ...]:
    if (folder / INDEX).exists():
        names = _indexed_files(folder / INDEX)
    elif (folder / SINGLE_FILE).exists():
        names = [SINGLE_FILE]
    elif not (names := sorted(path.name for path in folder.glob("[!.]*.safetensors"))):
        raise SetupError(f"{folder} has no .safetensors file. Pickled .bin and GGUF files are not supported.")
    if missing := [name for name in names if not (folder / name).is_file()]:
        raise SetupError(f"The weight file {folder / missing[0]} is missing.")
    return tuple((name, (stat := (folder / name).stat()).st_size, stat.st_mtime_ns) for name in names)


def _indexed_files(index: Path) -> list[str]:
    files = read_json(index).get("weight_map")
    if not files or not isinstance(files, dict) or not all(isinstance(f, str) and "/" not in f for f in files.values()):
        raise SetupError(f"{index} must have a weight_map from tensor names to the names of files beside it.")
    return sorted(set(files.values()))
