"""Reads and writes safetensors files piecewise. The library needs a whole local file, or all tensors in memory."""

import json
import math
import re
import struct
from collections.abc import Iterable
from typing import IO, Annotated

import msgspec
import torch
from msgspec import Meta, Struct
from torch import Tensor

from shardline_core.errors import SetupError, first_line
from shardline_core.storage.file import Readable
from shardline_core.storage.keys import Key
from shardline_workers.checkpoints.formats.checkpoint import Checkpoint, LazyTensor, Tile, as_rows
from shardline_workers.checkpoints.formats.cipher import FileCipher
from shardline_workers.checkpoints.formats.grid import block_rows
from shardline_workers.checkpoints.formats.manifest import ITEM_BYTES, Size
from shardline_workers.checkpoints.refusals import refuse_tensors

FLOAT_CODES = {"BF16": "bfloat16", "F16": "float16", "F32": "float32"}
QUANTIZED_CODES = {"I8": "int8", "I32": "int32", "I64": "int64", "F8_E4M3": "float8_e4m3fn"}
QUANTIZED_CODES |= {"U8": "uint8", "I16": "int16"}
WRITTEN_CODES = {f"torch.{name}": code for code, name in (FLOAT_CODES | QUANTIZED_CODES).items()}
# Older checkpoints store these masks, frequencies and positions, which follow from the config.
DERIVED = re.compile(r".*(\.(attn|attention)\.(masked_)?bias|\.inv_freq|position_ids)")
MAX_HEADER_BYTES = 100_000_000  # the format's own limit


class HeaderEntry(Struct):
    """Describes one tensor in a safetensors header."""

    dtype: str
    shape: Annotated[tuple[Size, ...], Meta(max_length=16)]
    data_offsets: tuple[Size, Size]


def safetensors_checkpoint(what: str, files: Iterable[Readable], quantized: bool = False) -> Checkpoint:
    """Opens safetensors files as one checkpoint. Integer and fp8 tensors are accepted only if `quantized`."""
    checkpoint, homes = Checkpoint(what), dict[str, str]()
    for file in files:
        try:
            tensors = _index(file, FLOAT_CODES | QUANTIZED_CODES if quantized else FLOAT_CODES)
        except (ValueError, RecursionError, msgspec.MsgspecError) as error:
            raise SetupError(
                f"{file.what} is not a whole safetensors file ({first_line(error)}). Download or copy it again."
            ) from error
        for name in tensors:
            if homes.setdefault(name, file.what) != file.what:
                raise SetupError(f"The tensor {name} is in both {homes[name]} and {file.what}.")
        checkpoint.tensors |= tensors
    return checkpoint


def _index(file: Readable, types: dict[str, str]) -> dict[str, LazyTensor]:
    """Parses one file's header, and checks that its tensors fill the file exactly."""
    if (start := file.read(0, min(8, file.size)).tobytes()) == b"version ":
        raise SetupError(f"{file.what} is a Git LFS pointer, not the weights. Run 'git lfs pull' in its repository.")
    length = int.from_bytes(start, "little")
    if length > min(MAX_HEADER_BYTES, file.size - 8):
        raise ValueError("its header is truncated or too long")
    raw = msgspec.json.decode(file.read(8, length).data, type=dict[str, msgspec.Raw])
    entries = {
        name: msgspec.json.decode(text, type=HeaderEntry) for name, text in raw.items() if name != "__metadata__"
    }
    tensors, end = {}, 0
    for name, entry in sorted(entries.items(), key=lambda item: item[1].data_offsets):
        if entry.dtype not in types and DERIVED.fullmatch(name) and entry.data_offsets[0] == end:
            end = entry.data_offsets[1]
            continue
        if entry.dtype not in types:
            refuse_tensors(entries, file.what)
            hint = " A quantized checkpoint needs its quantization_config." * (entry.dtype in QUANTIZED_CODES)
            raise SetupError(f"The tensor {name} is {entry.dtype} in {file.what}. Supported: {', '.join(types)}.{hint}")
        dtype = types[entry.dtype]
        if entry.data_offsets != (end, end + math.prod(entry.shape) * ITEM_BYTES[dtype]):
            raise ValueError(f"the data of {name} does not match its shape")
        tensors[name] = LazyTensor(dtype, entry.shape, [_tile(file, 8 + length + end, dtype, entry.shape or (1,))])
        end = entry.data_offsets[1]
    if (size := 8 + length + end) != file.size:
        raise ValueError(f"it {'is truncated to' if size > file.size else 'has'} {file.size:,} bytes, of {size:,}")
    return tensors


def _tile(file: Readable, offset: int, dtype: str, shape: tuple[int, ...]) -> Tile:
    columns = math.prod(shape[1:])
    row_bytes = columns * ITEM_BYTES[dtype]

    def read(rows: range) -> Tensor:
        return as_rows(file.read(offset + rows.start * row_bytes, len(rows) * row_bytes), dtype, len(rows))

    return Tile(range(shape[0]), range(columns), block_rows(row_bytes), read, lambda rows: len(rows) * row_bytes)


class SafetensorsWriter:
    """Writes a safetensors file one tensor at a time. It keeps `header_bytes` free, and fills them last."""

    def __init__(self, file: IO[bytes], key: Key | None, header_bytes: int) -> None:
        self._file = file
        self._cipher = FileCipher(key) if key else None
        self.salt = self._cipher.salt if self._cipher else ""
        self.tags: dict[int, str] = {}  # of the encrypted blocks, by offset
        self._header: dict[str, object] = {}
        self._start = file.seek(header_bytes + -header_bytes % 64)

    def add(self, key: str, tensor: Tensor, block_bytes: int = 0) -> int:
        """Appends a tensor, and returns the offset of its data. With a key, it is encrypted in blocks of that size."""
        offset, data = self._file.tell(), tensor.view(-1).view(torch.uint8).numpy().data
        if self._cipher:
            for at in range(0, len(data), block_bytes):
                sealed, self.tags[offset + at] = self._cipher.seal(data[at : at + block_bytes], offset + at)
                self._file.write(sealed)
        else:
            self._file.write(data)
        # Ciphertext is labelled U8, so that no other program takes it for weights.
        dtype, shape = ("U8", [len(data)]) if self._cipher else (WRITTEN_CODES[str(tensor.dtype)], list(tensor.shape))
        span = [offset - self._start, offset - self._start + len(data)]
        self._header[key] = {"dtype": dtype, "shape": shape, "data_offsets": span}
        return offset

    def finish(self) -> None:
        header, room = json.dumps(self._header, separators=(",", ":")).encode(), self._start - 8
        assert len(header) <= room
        self._file.seek(0)
        self._file.write(struct.pack("<Q", room) + header.ljust(room))
        self._file.flush()
