"""Reads a GGUF file's metadata and tensor list by ranges. gguf and transformers can read only local files."""

import math
import struct
from collections.abc import Sequence
from dataclasses import dataclass
from typing import Any, NamedTuple

import numpy as np

from shardline_core.errors import SetupError
from shardline_core.storage.file import Readable

MAGIC = b"GGUF"
MAX_HEADER_BYTES = 128 << 20
MAX_ITEMS = 1 << 22  # strings, keys and tensors in all
MAX_NESTING = 4
FIRST_READ_BYTES = 1 << 20
NUMBERS = {0: "B", 1: "b", 2: "H", 3: "h", 4: "I", 5: "i", 6: "f", 7: "?", 10: "Q", 11: "q", 12: "d"}
STRING, ARRAY = 8, 9
FLOATS = {"F32": "float32", "F16": "float16", "BF16": "bfloat16"}
TABLE_TYPES = ("IQ4_NL", "IQ4_XS", "MXFP4")
TYPES = (*FLOATS, *TABLE_TYPES, "Q8_0", "Q4_0", "Q4_1", "Q5_0", "Q5_1", "Q2_K", "Q3_K", "Q4_K", "Q5_K", "Q6_K")


class GgmlType(NamedTuple):
    """Describes one of GGML's tensor types."""

    name: str
    weights: int  # in a block
    bytes: int  # of a block


class TensorInfo(NamedTuple):
    """Says where one tensor is in a GGUF file, and gives its type and shape."""

    file: Readable
    offset: int
    type: GgmlType
    shape: tuple[int, ...]  # rows before columns, as torch has it

    @property
    def size(self) -> int:
        return math.prod(self.shape)

    @property
    def nbytes(self) -> int:
        return self.size // self.type.weights * self.type.bytes

    @property
    def can_cut(self) -> bool:
        """Says whether each row is whole blocks, as it is in all but a quantized vector."""
        return len(self.shape) > 1 or self.type.weights == 1

    def rows(self, start: int, stop: int) -> "TensorInfo":
        offset = self.offset + start * self.nbytes // self.shape[0]
        return self._replace(offset=offset, shape=(stop - start, *self.shape[1:]))


@dataclass
class Header:
    """Holds a GGUF file's metadata and its list of tensors."""

    what: str  # its name, for errors
    metadata: dict[str, Any]
    tensors: dict[str, TensorInfo]


def read_header(files: Sequence[Readable]) -> Header:
    """Reads the header of one file, or merges those of a split file's parts, given in order."""
    whole = _read_one(files[0])
    if (count := whole.metadata.get("split.count") or 1) != len(files):
        raise SetupError(
            f"{whole.what} says that it has {count!s:.20} parts, and its name says {len(files)}. "
            "The parts must keep the names that llama-gguf-split gave them."
        )
    for part in map(_read_one, files[1:]):
        if twice := whole.tensors.keys() & part.tensors.keys():
            raise SetupError(f"{part.what} has the tensor {min(twice)!a:.200}, and so has an earlier part.")
        whole.tensors |= part.tensors
    return whole


def _read_one(file: Readable) -> Header:
    cursor = Cursor(file)
    if file.size < len(MAGIC) or cursor.take(len(MAGIC)) != MAGIC:
        raise SetupError(f"{file.what} is not a GGUF file. Download or copy it again.")
    try:
        if (version := cursor.number("I")) not in (2, 3):
            found = "is big-endian" if version and not version & 0xFFFF else f"has GGUF version {version}"
            raise SetupError(f"{file.what} {found}. Supported: versions 2 and 3, little-endian.")
        tensor_count, key_count = cursor.count(), cursor.count()
        metadata = {cursor.text(): cursor.value(cursor.number("I")) for _ in range(key_count)}
        listed = [_listed(cursor) for _ in range(tensor_count)]
        alignment = metadata.get("general.alignment", 32)
        if type(alignment) is not int or alignment < 1:
            raise ValueError(f"its alignment is {alignment!r:.20}")
        start = cursor.at + -cursor.at % alignment
        tensors = {name: entry._replace(offset=start + entry.offset) for name, entry in listed}
        if len(tensors) < len(listed):
            raise ValueError("it lists a tensor twice")
        if (end := max((entry.offset + entry.nbytes for entry in tensors.values()), default=0)) > file.size:
            raise ValueError(f"it is truncated to {file.size:,} bytes, of {end:,}")
    except ValueError as error:
        raise SetupError(f"{file.what} is not a whole GGUF file ({error}). Download or copy it again.") from None
    return Header(file.what, metadata, tensors)


def _listed(cursor: "Cursor") -> tuple[str, TensorInfo]:
    """Reads one item of the tensor list. Its offset still counts from the start of the data."""
    from gguf import GGML_QUANT_SIZES

    name = cursor.text()
    if not 1 <= (dimensions := cursor.number("I")) <= 4:
        raise ValueError(f"{name!a:.200} has {dimensions} dimensions")
    shape = tuple(reversed([cursor.number("Q") for _ in range(dimensions)]))
    code, offset = cursor.number("I"), cursor.number("Q")
    known = (GgmlType(each.name, *sizes) for each, sizes in GGML_QUANT_SIZES.items() if each == code)
    if (kind := next(known, GgmlType(f"of type {code}", 0, 0))).name not in TYPES:
        raise SetupError(
            f"The tensor {name!a:.200} of {cursor.file.what} is {kind.name}, which is not supported. "
            "Use a Q4_0, Q4_K_M, IQ4_XS, Q5_K_M, Q6_K, Q8_0, F16 or BF16 file."
        )
    if 0 in shape or shape[-1] % kind.weights:
        raise ValueError(f"the shape {list(shape)} of {name!a:.200} does not fit {kind.name}")
    return name, TensorInfo(cursor.file, offset, kind, shape)


class Cursor:
    """Reads values in order from the start of a file, and fetches more of it as needed."""

    def __init__(self, file: Readable) -> None:
        self.file, self.at = file, 0
        self._held, self._items = b"", 0

    def take(self, length: int) -> bytes:
        start, self.at = self.at, self.at + length
        if self.at > len(self._held):
            if self.at > self.file.size:
                raise ValueError("its header is truncated")
            if self.at > MAX_HEADER_BYTES:
                raise ValueError(f"its header has over {MAX_HEADER_BYTES:,} bytes")
            end = min(max(self.at, 2 * len(self._held), FIRST_READ_BYTES), self.file.size)
            self._held += self.file.read(len(self._held), end - len(self._held)).tobytes()
        return self._held[start : self.at]

    def number(self, code: str) -> Any:
        return struct.unpack(f"<{code}", self.take(struct.calcsize(f"<{code}")))[0]

    def count(self) -> int:
        count: int = self.number("Q")
        self._items += count
        if self._items > MAX_ITEMS:
            raise ValueError(f"its header has over {MAX_ITEMS:,} items")
        return count

    def text(self) -> str:
        return self.take(int.from_bytes(self.take(8), "little")).decode(errors="replace")

    def value(self, kind: int, depth: int = 0) -> Any:
        if kind in NUMBERS:
            return self.number(NUMBERS[kind])
        if kind == STRING:
            return self.text()
        if kind != ARRAY or depth == MAX_NESTING:
            raise ValueError(f"its metadata has the type {kind}, at depth {depth}")
        kind, count = self.number("I"), self.count()
        if kind in NUMBERS:
            dtype = np.dtype(f"<{NUMBERS[kind]}")
            return np.frombuffer(self.take(count * dtype.itemsize), dtype).tolist()
        return [self.value(kind, depth + 1) for _ in range(count)]
