"""Finds the folder, and perhaps the file, that a model's name stands for."""

import contextlib
import os
import re
import struct
from collections.abc import Iterable
from typing import NamedTuple

from shardline_core.errors import SetupError
from shardline_core.storage.confinement import HUB_SCHEME, ROOTS, check_within, is_within
from shardline_core.storage.keys import Key, KeyNeededError
from shardline_core.storage.location import RANK_FIELD, Location
from shardline_core.storage.store import MissingError, Store
from shardline_core.storage.stores import open_store
from shardline_workers.checkpoints.formats.manifest import MANIFEST
from shardline_workers.checkpoints.gguf.header import MAGIC
from shardline_workers.checkpoints.refusals import PICKLED, refuse_files
from shardline_workers.checkpoints.sources.hub import HubAccess, Repository

HUB_ID = re.compile(r"\w[\w.-]*(/\w[\w.-]*)?")
HUB_PATH = re.compile(r"\w[\w.-]*(/\w[\w.-]*)*")  # an id, and perhaps a subfolder
HUB_FILE = re.compile(r"(\w[\w.-]*/\w[\w.-]*)/(.+)")
FILE_SUFFIXES = (".safetensors", ".tensors", ".json")
TENSORIZER_MAGIC = b"|TZR|"
TENSORIZER_START = len(TENSORIZER_MAGIC) + 5  # the bytes of its magic, version and flags
PART = re.compile(r"(.*)-(\d{5})-of-(\d{5})(\.gguf)", re.IGNORECASE)
NOT_A_MODEL = re.compile(r"(.*[-_./])?(mmproj|imatrix)[-_.].*", re.IGNORECASE)
USUAL = "Q4_K_M"  # what llama.cpp takes from a repository when nothing is named
MAX_PARTS = 1024
MOST_SHOWN = 30


class Place(NamedTuple):
    """Holds the folder, and perhaps the file, that a model's name resolves to."""

    location: Location  # a folder. For a hub model, its folder in the cache
    file: str = ""  # if the name was a file's, or a template with a rank in it
    repository: Repository | None = None
    gguf: bool = False  # whether `file` is a GGUF file


def locate(
    name: str, revision: str | None, files: tuple[str, ...], readers: int = 4, load_format: str = "auto"
) -> Place:
    """Resolves a model's name, and downloads `files` for a hub id. FOLDER:TYPE and HUB_ID:TYPE pick a GGUF file."""
    location = Location.parse(name, readers)
    folder, last = location.split()
    if not location.is_local:
        return _locate_uri(location, load_format)
    if not is_within(HUB_SCHEME + name.partition(":")[0], location.roots) or not HUB_PATH.match(name):
        location.check_allowed()  # first, so that no error tells what is there
    if name and os.path.isdir(location.base):  # noqa: PTH112 (pathlib's raises for a name that is too long)
        return _in_folder(location.resolved(), "", load_format)
    if name and os.path.isfile(location.base):  # noqa: PTH113
        gguf = is_gguf(last) or load_format == "gguf" or _starts_with(folder, last, MAGIC)
        return Place(folder.resolved(), last, gguf=gguf)
    if RANK_FIELD.search(last):
        return Place(folder.resolved(), last)
    base, _, wanted = name.rpartition(":")
    if base and wanted and os.path.isdir((picked := Location.parse(base, readers)).base):  # noqa: PTH112
        return _in_folder(picked.resolved(), wanted, load_format)
    if wanted and HUB_ID.fullmatch(base):
        return _gguf_on_hub(base, revision, wanted, readers)
    if is_gguf(name) and (in_hub := HUB_FILE.fullmatch(name)) and not os.path.isdir(name.partition("/")[0]):  # noqa: PTH112
        return _gguf_on_hub(in_hub[1], revision, in_hub[2], readers)
    if name.endswith((*FILE_SUFFIXES, ".gguf")):  # the ids of hub models that end in .GGUF are tried
        raise SetupError(f"The file {name!r} does not exist.")
    if HUB_ID.fullmatch(name):
        return _locate_on_hub(name, revision, files, readers, load_format)
    if not HUB_PATH.fullmatch(name) or os.path.isdir(name.partition("/")[0]):  # noqa: PTH112
        raise SetupError(f"The folder {name!r} does not exist.")
    try:
        return _locate_on_hub(name, revision, files, readers, load_format)
    except SetupError as error:
        raise SetupError(f"The folder {name!r} does not exist, here or on the hub. {error}") from error


def listing(store: Store) -> list[str]:
    with contextlib.suppress(MissingError):  # S3 may allow reads and refuse a listing
        return store.names()
    return []


def _start_of(store: Store, name: str, length: int) -> bytes:
    start = bytearray(min(store.stat(name).size, length))
    store.read_into(name, 0, memoryview(start))
    return bytes(start)


def check_tensorizer(store: Store, name: str, key: Key | None) -> None:
    """Checks by its first bytes that a file is a tensorizer file, and that `key` suits it."""
    what, start = store.describe(name), _start_of(store, name, TENSORIZER_START)
    if not start.startswith(TENSORIZER_MAGIC) or len(start) < TENSORIZER_START:
        refuse_files([name], what)
        hint = "Copy it again." if name.endswith(".tensors") else f"Nor is it GGUF, or named .safetensors. {PICKLED}"
        raise SetupError(f"{what} is not a tensorizer file. {hint}")
    check_key(what, start, key)


def check_key(what: str, start: bytes, key: Key | None) -> None:
    """Checks that a key is given exactly if a file's first bytes show it to be an encrypted tensorizer file."""
    is_tensorizer = start.startswith(TENSORIZER_MAGIC) and len(start) >= TENSORIZER_START
    version, flags = struct.unpack_from("<IB", start, len(TENSORIZER_MAGIC)) if is_tensorizer else (0, 0)
    if (encrypted := version == 3 or (version > 3 and flags & 1)) and not key:
        raise KeyNeededError(what)
    if key and not encrypted:
        raise SetupError(f"A key was given, but {what} is not encrypted. Leave the key file out.")


def _starts_with(folder: Location, name: str, magic: bytes) -> bool:
    with contextlib.suppress(SetupError), open_store(folder) as store:
        return bool(name) and _start_of(store, name, len(magic)) == magic
    return False


def _locate_uri(location: Location, load_format: str) -> Place:
    folder, last = location.split()
    if is_gguf(last) or (load_format == "gguf" and _starts_with(folder, last, MAGIC)):
        return Place(folder, last, gguf=True)
    if last.endswith(FILE_SUFFIXES) or RANK_FIELD.search(last):
        return Place(folder, last)
    if load_format == "tensorizer" and _starts_with(folder, last, TENSORIZER_MAGIC):
        return Place(folder, last)
    return _in_folder(location, "", load_format)


def _takes_gguf(names: list[str], load_format: str) -> bool:
    """Returns whether to look for a GGUF file. Other formats win unless --load-format is gguf."""
    others = (name for name in names if "/" not in name and name.endswith((".safetensors", ".tensors", MANIFEST)))
    return load_format == "gguf" or (load_format in ("auto", "dummy") and not any(others))


def _in_folder(location: Location, wanted: str, load_format: str) -> Place:
    with open_store(location) as store:
        names = listing(store)
    file = choose(names, wanted, location.describe()) if wanted or _takes_gguf(names, load_format) else None
    return Place(location, file or "", gguf=bool(file))


def _locate_on_hub(name: str, revision: str | None, files: tuple[str, ...], readers: int, load_format: str) -> Place:
    check_within(HUB_SCHEME + name, ROOTS.get())
    access = HubAccess.from_environment()
    try:
        repository, first = Repository.pin(name, revision, access, files[0], instead=MANIFEST)
    except SetupError:
        if listed := Repository.listed(name, revision, access):
            if file := choose(listed.names(), "", name, usual=True):
                return Place(listed.location(readers), file, listed, gguf=True)
            refuse_files(listed.names(), name)
        raise
    if first.name == MANIFEST:
        return Place(repository.location(readers), "", repository)
    names = repository.names()
    if _takes_gguf(names, load_format) and (file := choose(names, "", name, usual=True)):
        return Place(repository.location(readers), file, repository, gguf=True)
    for file in files[1:]:
        repository.download(file)
    return Place(Location(str(first.parent), readers=readers), "", repository)


def _gguf_on_hub(name: str, revision: str | None, wanted: str, readers: int) -> Place:
    access, file = HubAccess.from_environment(), wanted if is_gguf(wanted) else ""
    check_within(HUB_SCHEME + name, ROOTS.get())
    if ".." in wanted.split("/"):
        raise SetupError(f"{wanted!r} is not the name of a file in {name}.")
    if not (repository := Repository.listed(name, revision, access, file)):
        if access.offline:
            raise SetupError(f"{name} is not in this node's hub cache, and HF_HUB_OFFLINE is set.")
        raise SetupError(
            f"{name} is not a folder, and {access.endpoint} cannot be reached or lists no such model at revision "
            f"{revision or 'main'}. If it is private or gated, request access on its page and set HF_TOKEN. "
            f"With a mirror that lists no files, name the file: {name}/FILE.gguf."
        )
    unlisted = file and repository.files is None and not repository.cache_only
    chosen = file if unlisted else choose(repository.names(), wanted, name)
    return Place(repository.location(readers), chosen or "", repository, gguf=True)


def is_gguf(name: str) -> bool:
    return name.lower().endswith(".gguf")


def parts_of(name: str) -> tuple[str, ...]:
    """Returns the names of all the parts of a split file, given any one of them."""
    if not (part := PART.fullmatch(name)) or not 1 <= int(part[3]) <= MAX_PARTS:
        return (name,)
    return tuple(f"{part[1]}-{number:05}-of-{part[3]}{part[4]}" for number in range(1, int(part[3]) + 1))


def choose(names: Iterable[str], wanted: str, what: str, usual: bool = False) -> str | None:
    """Picks a file by name, by a type such as Q4_K_M, or by default. Returns None if none is wanted or present."""
    names = [name for name in names if is_gguf(name) and not name.startswith(".")]
    if wanted in names:
        return wanted
    models = sorted({parts_of(name)[0] for name in names if not NOT_A_MODEL.fullmatch(name)})
    if not wanted and len(models) <= 1:
        return next(iter(models), None)
    tag = re.escape(re.sub(r"(?i)\.gguf\Z", "", wanted) or USUAL)
    for pattern in (rf"(.*[-_./])?{tag}(-\d{{5}}-of-\d{{5}})?\.gguf", rf"(.*[-./])?{tag}[-./].*"):
        matches = [name for name in models if re.fullmatch(pattern, name, re.IGNORECASE)]
        if len({PART.sub(r"\1\4", name) for name in matches}) == 1 and (wanted or usual):  # whole and split are one
            return matches[-1]
        if matches:
            break
    if not models:
        raise SetupError(f"{what} has no GGUF file, so :{wanted} picks nothing.")
    shown = matches if wanted and matches else models
    listed = ", ".join(shown[:MOST_SHOWN]) + ", ..." * (len(shown) > MOST_SHOWN)
    found = f"no GGUF file for {wanted}" if wanted and not matches else f"{len(shown)} GGUF files"
    raise SetupError(f"{what} has {found}. Name one as {what}:TYPE or {what}/FILE, from: {listed}.")
