"""Coordinates a save from the server: it claims the target, and commits the manifest once all ranks have written."""

import contextlib
import hashlib
import logging
import secrets
from collections import Counter
from collections.abc import Iterable, Mapping, Sequence
from typing import get_args

from msgspec import Struct
from msgspec.structs import replace

from shardline_core.errors import SetupError
from shardline_core.storage.keys import Key, read_key
from shardline_core.storage.location import Location
from shardline_core.storage.store import MissingError, Store
from shardline_core.storage.stores import open_writable
from shardline_workers.checkpoints.formats import manifest as manifests
from shardline_workers.checkpoints.formats.manifest import (
    MANIFEST,
    MAX_MANIFEST_BYTES,
    SAVE_FILE,
    Format,
    Manifest,
    StoredFile,
    StoredTensor,
    stored_name,
)
from shardline_workers.checkpoints.sources.pinned import Save, Source
from shardline_workers.checkpoints.weights import Weights

log = logging.getLogger("shardline")


class SaveRequest(Struct, frozen=True, kw_only=True):
    """Tells the ranks where and how to write a save."""

    id: str
    location: Location
    format: Format
    key: Key | None
    overwrite: bool
    stale: tuple[str, ...]  # files of earlier saves, finished or not, to delete once this one is whole
    made_folder: bool


class ShardRecord(Struct, frozen=True, kw_only=True):
    """Lists what one rank wrote. Its tensors have their whole shapes, but only this rank's pieces."""

    rank: int
    files: dict[str, StoredFile]
    tensors: dict[str, StoredTensor]
    shared_heads: dict[str, str]  # each output head that this rank holds as its embedding, and that embedding

    def __repr__(self) -> str:
        return f"ShardRecord(rank={self.rank}, files={list(self.files)})"

    @property
    def bytes(self) -> int:
        return sum(file.size for file in self.files.values())


class Saved(Struct, frozen=True, kw_only=True):
    """Describes a finished save to the user."""

    target: str  # safe to log
    bytes: int
    format: Format
    encrypted: bool
    files: int


def begin_save(
    target: str, format: Format, key_file: str | None, overwrite: bool, in_use: Sequence[Source] = ()
) -> SaveRequest:
    """Checks the target and creates its folder. It refuses to overwrite a save that is in `in_use`."""
    if format not in get_args(Format):
        raise SetupError(f"The format {format!r} is not known. Use {' or '.join(get_args(Format))}.")
    location, key = target_location(target), None if key_file is None else read_key(key_file)
    with open_writable(location) as store:
        names = store.names()
        if MANIFEST in names:
            _check_unused(store, in_use)
        if not overwrite and not all(map(SAVE_FILE.fullmatch, names)):  # those alone are what a killed save left
            raise not_empty(location)
        made_folder = store.make_folder()
    return SaveRequest(
        id=secrets.token_hex(8),
        location=location,
        format=format,
        key=key,
        overwrite=overwrite,
        stale=tuple(filter(SAVE_FILE.fullmatch, names)),
        made_folder=made_folder,
    )


def finish_save(
    request: SaveRequest, weights: Weights, files: dict[str, bytes], records: Sequence[ShardRecord]
) -> Saved:
    """Writes the config and tokenizer in `files`, commits the manifest, and deletes earlier saves' files."""
    if (ranks := sorted(record.rank for record in records)) != list(range(weights.ranks)):
        raise SetupError(f"The save has shards from ranks {ranks}, and needs one from each of {weights.ranks}.")
    with open_writable(request.location) as store:
        stored = {name: file for record in records for name, file in record.files.items()}
        files = {manifests.flat_name(name): data for name, data in files.items()}
        for name, data in files.items():
            own_name = stored_name(request.id, name)
            stored[own_name] = manifests.write_side_file(store, own_name, data, request.key)
        manifest = Manifest(
            id=request.id,
            format=request.format,
            tp=weights.tp,
            dtype=weights.dtype,  # type: ignore[arg-type]
            scheme=weights.scheme,
            side_files=tuple(files),
            files=stored,
            tensors=_merge(records),
        )
        data = _encode(manifest, request.key, store.describe(MANIFEST))
        for record in records:
            _check_arrived(store, record)
        if not request.overwrite and store.has(MANIFEST):
            raise not_empty(request.location)
        store.write(MANIFEST, data, draft=stored_name(request.id, MANIFEST))
        try:
            for name in request.stale:
                store.delete(name)
        except SetupError as error:
            log.warning("The save is whole, but files of the one before it remain: %s", error)
    return Saved(
        target=request.location.describe(),
        bytes=manifest.size + len(data),
        format=request.format,
        encrypted=request.key is not None,
        files=len(stored) + 1,
    )


def abandon_save(request: SaveRequest) -> None:
    """Removes what the save has written, as far as the storage allows. A save that is already whole is kept."""
    location = replace(request.location, retry=replace(request.location.retry, attempts=1))
    with contextlib.suppress(SetupError), open_writable(location) as store:
        names = store.names()
        if MANIFEST in names and _current_id(store) == request.id:
            return
        for name in names:
            if name.startswith(stored_name(request.id, "")):
                store.delete(name)
        if request.made_folder:
            store.remove_folder()


def target_location(target: str) -> Location:
    if not target.strip():
        raise SetupError("The target is empty. Name a folder or an s3:// URI.")
    return Location.parse(target).resolved()


def not_empty(location: Location) -> SetupError:
    return SetupError(f"{location.describe()} is not empty. Name another target, or pass overwrite.")


def _current_id(store: Store) -> str | None:
    return manifests.peek_id(store.read(MANIFEST, MAX_MANIFEST_BYTES))


def _check_unused(store: Store, in_use: Sequence[Source]) -> None:
    for source in in_use:
        # An HTTP server may be serving this very folder, and only the id can tell.
        if isinstance(source, Save) and (
            source.location.base == store.location.base or (source.location.is_http and source.id == _current_id(store))
        ):
            raise SetupError(
                f"{store.describe()} holds the save that the weights are loaded from, so it cannot be overwritten. "
                "Name another target."
            )


def _check_arrived(store: Store, record: ShardRecord) -> None:
    for name, file in record.files.items():
        try:
            manifests.VerifiedFile(store, name, file).check_size()
        except MissingError:
            raise SetupError(
                f"Rank {record.rank} wrote {store.describe(name)}, but it is not there on the server's node. "
                "Save to a folder that all nodes share, or to S3."
            ) from None


def _merge(records: Sequence[ShardRecord]) -> dict[str, StoredTensor]:
    """Joins the ranks' pieces. A tied head is stored only if it differs from the embedding on some rank."""
    written = {name for record in records for name in record.tensors}
    merged: dict[str, StoredTensor] = {}
    for record in sorted(records, key=lambda record: record.rank):
        shared = {head: record.tensors[table] for head, table in record.shared_heads.items() if head in written}
        for name, tensor in (record.tensors | shared).items():
            merged[name] = replace(tensor, pieces=merged[name].pieces + tensor.pieces) if name in merged else tensor
    return merged


def _encode(manifest: Manifest, key: Key | None, what: str) -> bytes:
    """Encodes the manifest and decodes it again, so that a save that could not be opened is never committed."""
    data = manifests.encode(manifest, key)
    if len(data) > MAX_MANIFEST_BYTES:
        raise SetupError(
            f"{what} would have {len(data):,} bytes; the limit is {MAX_MANIFEST_BYTES:,}. Lower the TP size."
        )
    manifests.decode(data, key, what)
    return data


def combine_checksums(ranks: Iterable[Mapping[str, int]]) -> str:
    """Adds the ranks' sums into one checksum. Equal copies count once, and a copy that differs counts again."""
    totals: Counter[str] = Counter()
    for key, value in {item for sums in ranks for item in sums.items()}:
        totals[key.rpartition("@")[0]] += value
    lines = "".join(f"{tensor} {total % 2**64}\n" for tensor, total in sorted(totals.items()))
    return hashlib.sha256(lines.encode()).hexdigest()
