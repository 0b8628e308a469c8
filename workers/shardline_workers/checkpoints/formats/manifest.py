"""Defines a save's manifest, and verifies and decrypts the files that it lists. It does not import torch.

A manifest is untrusted input, and whatever `decode` returns is safe to act on. A file is a series of blocks, so that
any part of it can be read alone. The manifest holds each block's hash, or its AES-GCM tag if it is encrypted, and is
itself authenticated with the key.
"""

import hashlib
import hmac
import json
import re
from bisect import bisect_left, bisect_right
from itertools import accumulate
from typing import Annotated, Any, Literal

import msgspec
import numpy as np
from msgspec import Meta, Struct
from numpy.typing import NDArray

from shardline_core.errors import SetupError
from shardline_core.storage.keys import Key, KeyNeededError, WrongKeyError
from shardline_core.storage.store import Store, WritableStore
from shardline_workers.checkpoints.formats.cipher import TAG_BYTES, FileCipher
from shardline_workers.checkpoints.formats.grid import is_tiled
from shardline_workers.checkpoints.schemes import Precision, Scheme

MANIFEST = "shardline-manifest.json"
FORMAT_VERSION = 3  # the latest; a save is written in the earliest version that can hold it
MAX_MANIFEST_BYTES = 256 << 20
MAX_BLOCK_BYTES = 256 << 20
MAX_SIDE_FILE_BYTES = 128 << 20
SAVE_FILE = re.compile(r"save-([0-9a-f]{16})\.[\w.-]+")  # every file of a save but its manifest; the group is its id
SCALES = ".scales"  # after a quantized weight's name
INDEX = "index"  # the suffix of a weight's act-order index, after a dot
ITEM_BYTES = {"float32": 4, "bfloat16": 2, "float16": 2, "int8": 1, "int32": 4, "int64": 8, "float8_e4m3fn": 1}
ITEM_BYTES |= {"uint8": 1, "int16": 2}
PACKED_TYPES = ("int2", "int3", "int4", "int5", "int6")  # in words, as shardline_kernels/nibbles.py describes
BITS = {"int2": 2, "int3": 3, "int4": 4, "int5": 5, "int6": 6, "int8": 8, "float8_e4m3fn": 8}
PRECISIONS = (Precision(8, 32), Precision(8, 128, floating=True), *(Precision(4, group) for group in (32, 64, 128)))

Format = Literal["safetensors", "tensorizer"]
FloatType = Literal["float32", "bfloat16", "float16"]
Size = Annotated[int, Meta(ge=0, le=2**50)]
Index = Annotated[int, Meta(ge=0, le=2**31)]
FileName = Annotated[str, Meta(pattern=r"\A\w[\w.-]{0,127}\Z")]
TensorName = Annotated[str, Meta(pattern=r"\A[!-~]{1,256}\Z")]
HashOrTag = Annotated[str, Meta(pattern=r"\A([0-9a-f]{32}){1,2}\Z")]
ALIGNMENT = 64


class StoredFile(Struct, frozen=True):
    """Describes a file as consecutive blocks, each with its length and the SHA-256 or the AES-GCM tag of its bytes."""

    blocks: tuple[tuple[Annotated[int, Meta(ge=1, le=MAX_BLOCK_BYTES)], HashOrTag], ...]
    salt: Annotated[str, Meta(pattern=r"\A[0-9a-f]{0,64}\Z")] = ""  # makes an encrypted file's key its own

    @property
    def size(self) -> int:
        return sum(length for length, _ in self.blocks)

    @property
    def has_tags(self) -> bool:
        return any(len(check) == 2 * TAG_BYTES for _, check in self.blocks)


class Piece(Struct, frozen=True):
    """Locates a rectangle of a tensor, which is stored row by row. A vector counts as one column."""

    file: FileName
    key: TensorName  # its name in that file
    offset: Size
    rows: tuple[Index, Index]
    columns: tuple[Index, Index]


class StoredTensor(Struct, frozen=True, omit_defaults=True):
    """Describes a whole tensor, and lists the pieces that the ranks wrote of it."""

    dtype: FloatType | Literal["int32", "uint8", "int8", "int6", "int5", "int4", "int3", "int2", "float8_e4m3fn"]
    shape: Annotated[tuple[Annotated[int, Meta(ge=1, le=2**31)], ...], Meta(min_length=1, max_length=2)]
    pieces: tuple[Piece, ...]
    group: Index = 0  # of a quantized matrix, under an imported scheme
    levels: tuple[Annotated[int, Meta(ge=-128, le=127)], ...] = ()  # what its 4-bit codes stand for, if not themselves

    def row_bytes(self, piece: Piece) -> int:
        columns = piece.columns[1] - piece.columns[0]
        if self.dtype not in PACKED_TYPES:
            return columns * ITEM_BYTES[self.dtype]
        return 4 * (-(-columns // 8) if self.dtype == "int4" else -(-columns // 32) * BITS[self.dtype])


class Manifest(Struct, frozen=True, kw_only=True):
    """Lists a save's files and tensors."""

    id: Annotated[str, Meta(pattern=r"\A[0-9a-f]{16}\Z")]
    format: Format
    tp: Index
    dtype: FloatType
    scheme: Scheme
    side_files: Annotated[tuple[FileName, ...], Meta(max_length=64)]  # the config and the tokenizer
    files: dict[FileName, StoredFile]
    tensors: dict[TensorName, StoredTensor]

    @property
    def size(self) -> int:
        return sum(file.size for file in self.files.values())

    @property
    def format_version(self) -> int:
        """Version 2 adds tables of levels, values of 2 and 3 bits, and act-order at 5 and 6 bits; 3 adds AES-GCM."""
        if any(file.has_tags for file in self.files.values()):
            return 3
        for name, tensor in self.tensors.items():
            reordered = tensor.dtype in ("int5", "int6") and f"{name}.{INDEX}" in self.tensors
            if tensor.levels or tensor.dtype in ("int2", "int3") or reordered:
                return 2
        return 1


def stored_name(save_id: str, name: str) -> str:
    """Returns a file's name within a save. The id in it keeps one save from overwriting another's files."""
    return f"save-{save_id}.{name}"


def flat_name(name: str) -> str:
    """Returns the name that a save lists a side file under, since a save has no subfolders."""
    return name.replace("/", ".")


def encode(manifest: Manifest, key: Key | None) -> bytes:
    document: dict[str, Any] = {"format_version": manifest.format_version, **msgspec.to_builtins(manifest)}
    if key:
        document["key_check"] = _key_check(key, manifest.id)
    return json.dumps(document | {"digest": _digest(document, key)}, separators=(",", ":")).encode() + b"\n"


def decode(data: bytes, key: Key | None, what: str) -> tuple[Manifest, str]:
    """Verifies and parses a manifest, and returns it with its digest. `what` names the file in errors."""
    try:
        document = json.loads(data)  # as bytes, so that a BOM and UTF-16 are recognized
        if not isinstance(document, dict) or type(version := document.get("format_version")) is not int:
            raise ValueError("it has no format_version")
        if not 1 <= version <= FORMAT_VERSION:
            raise SetupError(
                f"{what} has format version {version}, and this release reads versions 1 to {FORMAT_VERSION}."
                + " Upgrade Shardline." * (version > FORMAT_VERSION)
            )
        _check_key(document, key, what)
        digest = str(document.pop("digest", ""))
        if not hmac.compare_digest(digest.encode(), _digest(document, key).encode()):
            raise ValueError("it does not match its own hash")
        manifest = msgspec.convert(document, Manifest)
        _check(manifest)
    except (ValueError, RecursionError, msgspec.ValidationError) as error:
        reason = " ".join(str(error).split())[:300]
        raise SetupError(f"{what} is corrupt: {reason}. Copy the save again.") from None
    return manifest, digest


def peek_id(data: bytes) -> str | None:
    """Returns the id of the save that a manifest belongs to, without verifying it or needing a key."""
    try:
        return str(json.loads(data)["id"])
    except (ValueError, RecursionError, LookupError, TypeError):
        return None


def _key_check(key: Key, save_id: object) -> str:
    return key.derive(f"check {save_id}").hex()[:32]


def _check_key(document: dict[str, Any], key: Key | None, what: str) -> None:
    if key is None and "key_check" in document:
        raise KeyNeededError(f"The save of {what}")
    if key and "key_check" not in document:  # or anyone who can write to the store could swap the weights
        raise SetupError(f"A key was given, but the save of {what} is not encrypted. Leave the key file out.")
    if key and document["key_check"] != _key_check(key, document.get("id")):
        raise WrongKeyError(f"Wrong key: the save of {what} was encrypted with another. Name its key file.")


def _digest(document: dict[str, Any], key: Key | None) -> str:
    """Hashes the values and not the text, so that a change of line endings or indentation does no harm."""
    text = json.dumps(document, sort_keys=True, separators=(",", ":")).encode()
    return (hmac.digest(key.derive("manifest"), text, "sha256") if key else hashlib.sha256(text).digest()).hex()


def _is_estimate(precision: Precision) -> bool:
    return precision.bits in (4, 8) and precision.group in (16, 32, 64, 128) and 0 < (precision.average or 0) <= 4


def _check(manifest: Manifest) -> None:
    """Raises ValueError unless the manifest's files, scheme and pieces are consistent with each other."""
    sizes, scheme = {name: file.size for name, file in manifest.files.items()}, manifest.scheme
    if strays := [name for name in sizes if not name.startswith(stored_name(manifest.id, ""))]:
        raise ValueError(f"the file {strays[0]} is not named for this save")
    side_sizes = [sizes.get(stored_name(manifest.id, name), -1) for name in manifest.side_files]
    if -1 in side_sizes or sum(side_sizes) > MAX_SIDE_FILE_BYTES:
        raise ValueError(f"its config and tokenizer are not listed, or have over {MAX_SIDE_FILE_BYTES:,} bytes")
    known = _is_estimate if scheme.imported else PRECISIONS.__contains__
    precisions = filter(None, (scheme.layers, scheme.vocabulary))
    if not all(map(known, precisions)) or not re.fullmatch(r"[\w.-]{1,32}", scheme.name):
        raise ValueError("its scheme is not known")
    whole = scheme.layers and not scheme.wider if scheme.imported else bool(scheme.layers) == bool(scheme.vocabulary)
    if not whole or any(not 0 < size < 2**50 for size in scheme.wider.values()):
        raise ValueError("its scheme is not valid")
    for name, tensor in manifest.tensors.items():
        if not is_tiled([(range(*piece.rows), range(*piece.columns)) for piece in tensor.pieces], tensor.shape):
            raise ValueError(f"the pieces of {name} do not make up its shape {list(tensor.shape)}")
        for piece in tensor.pieces:
            if piece.offset + len(range(*piece.rows)) * tensor.row_bytes(piece) > sizes.get(piece.file, 0):
                raise ValueError(f"a piece of {name} lies outside {piece.file}")


class VerifiedFile:
    """Reads ranges of a save's file, and checks each block before returning any of it. Given the key, it decrypts."""

    def __init__(self, store: Store, name: str, stored: StoredFile, key: Key | None = None) -> None:
        self.what = store.describe(name)
        self._store, self._name, self._blocks = store, name, stored.blocks
        self._cipher = FileCipher(key, stored.salt) if key and stored.salt else None  # tensorizer's files have no salt
        self._has_tags = stored.has_tags
        self._edges = [0, *accumulate(length for length, _ in stored.blocks)]
        self.size = self._edges[-1]

    def check_size(self) -> None:
        if (size := self._store.stat(self._name).size) != self.size:
            fault = "truncated" if size < self.size else "corrupt"
            raise SetupError(
                f"{self.what} is {fault}: it has {size:,} bytes, and its manifest says {self.size:,}. Copy it again."
            )

    def cover(self, offset: int, length: int) -> range:
        """Returns the whole blocks' byte range that must be read to verify this range."""
        return range(self._edges[bisect_right(self._edges, offset) - 1], self._edges[self._block_end(offset + length)])

    def read(self, offset: int, length: int) -> NDArray[np.uint8]:
        cover = self.cover(offset, length)
        lead = offset - cover.start
        stored = _aligned(len(cover), lead)
        self._store.read_into(self._name, cover.start, stored.data)
        plain = _aligned(len(cover) + TAG_BYTES, lead) if self._has_tags else stored
        for block in range(self._block_end(cover.start), self._block_end(cover.stop)):
            (start, stop), check = self._edges[block : block + 2], self._blocks[block][1]
            span = slice(start - cover.start, stop - cover.start)
            if self._cipher and len(check) == 2 * TAG_BYTES:
                is_whole = self._cipher.open_into(stored[span].data, start, check, plain[span.start :].data)
            else:
                is_whole = sha256(stored[span].data) == check
                if plain is not stored:  # a safetensors header
                    plain[span] = stored[span]
            if not is_whole:
                raise SetupError(
                    f"{self.what} is corrupt: bytes {start:,} to {stop:,} do not match their hash in the manifest. "
                    "Copy it again."
                )
        data = plain[lead : lead + length]
        return self._cipher.decrypt_ctr(data.data, offset) if self._cipher and not self._has_tags else data

    def _block_end(self, position: int) -> int:
        return bisect_left(self._edges, position)


def _aligned(size: int, at: int) -> NDArray[np.uint8]:
    """Allocates bytes, of which the one at `at` is aligned."""
    spare = np.empty(size + ALIGNMENT, np.uint8)
    return spare[-(spare.ctypes.data + at) % ALIGNMENT :][:size]


def sha256(data: bytes | memoryview) -> str:
    return hashlib.sha256(data).hexdigest()


def check_sizes(store: Store, files: dict[str, StoredFile]) -> None:
    for name, file in files.items():
        VerifiedFile(store, name, file).check_size()


def read_side_file(store: Store, manifest: Manifest, name: str, key: Key | None) -> bytes:
    stored = manifest.files[name := stored_name(manifest.id, name)]
    return VerifiedFile(store, name, stored, key).read(0, stored.size).tobytes()


def write_side_file(store: WritableStore, name: str, data: bytes, key: Key | None) -> StoredFile:
    cipher = FileCipher(key) if key else None
    data, check = cipher.seal(data, 0) if cipher else (data, sha256(data))
    store.write(name, data)
    return StoredFile(((len(data), check),) if data else (), cipher.salt if cipher else "")
