"""Reads a save as a checkpoint. A file is opened when it is first read, so a rank touches only those it needs."""

import contextlib
import threading
from dataclasses import replace
from functools import cache, partial

import numpy as np
import torch
from numpy.typing import NDArray
from torch import Tensor

from shardline_core.errors import SetupError
from shardline_core.storage.keys import Key
from shardline_core.storage.store import Store
from shardline_kernels.nibbles import WORD_COLUMNS, Nibbles, from_words
from shardline_kernels.quantized import FP4_LEVELS, FP8, PLANES, Quantized
from shardline_workers.checkpoints.formats.checkpoint import (
    FLOAT_TYPES,
    Checkpoint,
    LazyTensor,
    QuantizedReader,
    Tile,
    as_rows,
    checked_index,
    fill_form,
)
from shardline_workers.checkpoints.formats.grid import block_rows, within
from shardline_workers.checkpoints.formats.manifest import (
    BITS,
    INDEX,
    PACKED_TYPES,
    Manifest,
    Piece,
    StoredTensor,
    VerifiedFile,
)
from shardline_workers.checkpoints.formats.tensorizer_file import TensorizerFile

SCALE_TYPES = [{"scales": dtype} for dtype in FLOAT_TYPES]
PLAIN = [scales | rest for scales in SCALE_TYPES for rest in ({}, {"zeros": "int8"}, {"minimums": "float16"})]
IN_UNITS = {"scales": "int8", "scale_units": "float16"}
K_QUANT = IN_UNITS | {"minimums": "int8", "minimum_units": "float16"}
FORMS = {  # the sets of planes that the kernels accept, by the values' type and the group size
    **{(dtype, group): PLAIN for dtype in ("int4", "int5", "int6", "int8") for group in (32, 64, 128)},
    **{("float8_e4m3fn", group): SCALE_TYPES for group in (32, 64, 128)},
    **{(dtype, 32): [*PLAIN, K_QUANT] for dtype in ("int4", "int5")},
    ("int4", 16): PLAIN,
    ("int2", 16): [K_QUANT],
    ("int3", 16): [IN_UNITS],
    ("int6", 16): [IN_UNITS, {"scales": "float16"}],
}
LEVEL_FORMS = {("int4", 32): [{"scales": "float16"}, IN_UNITS]}  # the same, for any 16 levels
FP4_FORMS = {("int4", 32): [{"scales": "uint8"}], ("int4", 16): [{"scales": "float8_e4m3fn", "scale_units": "float32"}]}


class ShardFile:
    """Reads pieces of tensors from one file of a save, verified and decrypted."""

    def __init__(self, store: Store, name: str, manifest: Manifest, key: Key | None) -> None:
        self._file = VerifiedFile(store, name, manifest.files[name], key)
        self._key = key if manifest.format == "tensorizer" else None  # for the library, which decrypts its own format
        self._tensorizer: TensorizerFile | None = None
        self._opened, self._opening = False, threading.Lock()

    def close(self) -> None:
        if self._tensorizer:
            self._tensorizer.close()

    def cost(self, tensor: StoredTensor, piece: Piece, rows: range) -> int:
        return len(self._file.cover(*_extent(tensor, piece, rows)))

    def read(self, tensor: StoredTensor, piece: Piece, rows: range) -> Tensor:
        self._open()
        if self._tensorizer:
            own = range(*piece.rows)
            data = self._tensorizer.read(piece.key)
            if data.nbytes != len(own) * tensor.row_bytes(piece):
                raise SetupError(f"{self._file.what} is corrupt: {piece.key} is not as its manifest says.")
            return as_rows(data.view(-1).view(torch.uint8).numpy(), tensor.dtype, len(own))[within(rows, own)]
        return as_rows(self._file.read(*_extent(tensor, piece, rows)), tensor.dtype, len(rows))

    def _open(self) -> None:
        with self._opening:
            if not self._opened:
                self._file.check_size()
                self._file.read(0, 1)  # the manifest has all that the header says, but damage there is still damage
                if self._key:
                    self._tensorizer = TensorizerFile(self._file, self._key, verify=False)
                self._opened = True


def saved_checkpoint(store: Store, manifest: Manifest, key: Key | None, cleanup: contextlib.ExitStack) -> Checkpoint:
    """Opens a save as a checkpoint, with a tile for each piece in its manifest."""
    files = {
        name: cleanup.enter_context(contextlib.closing(ShardFile(store, name, manifest, key)))
        for name in manifest.files
    }

    def tile(tensor: StoredTensor, piece: Piece) -> Tile:
        file, step = files[piece.file], block_rows(tensor.row_bytes(piece))
        read, cost = partial(file.read, tensor, piece), partial(file.cost, tensor, piece)
        return Tile(range(*piece.rows), range(*piece.columns), step, read, cost)

    tensors = {
        name: LazyTensor(tensor.dtype, tensor.shape, [tile(tensor, piece) for piece in tensor.pieces])
        for name, tensor in manifest.tensors.items()
    }
    checkpoint = Checkpoint(store.describe(), tensors, manifest.scheme if manifest.scheme.layers else None)
    for name, tensor in manifest.tensors.items():
        if tensor.group and manifest.scheme.imported and name in tensors:
            join_planes(checkpoint, name, tensor.group, tensor.levels)
    return checkpoint


def _extent(tensor: StoredTensor, piece: Piece, rows: range) -> tuple[int, int]:
    """Returns the offset and the length in bytes of some rows of a piece."""
    row_bytes = tensor.row_bytes(piece)
    return piece.offset + (rows.start - piece.rows[0]) * row_bytes, len(rows) * row_bytes


def join_planes(checkpoint: Checkpoint, name: str, group: int, levels: tuple[int, ...] = ()) -> None:
    """Joins a quantized matrix with its planes (scales, zero points), which a save stores as tensors beside it."""
    stored = checkpoint.tensors[name]
    suffixes = [each for each in (*PLANES, INDEX) if f"{name}.{each}" in checkpoint.tensors]
    own = Checkpoint(checkpoint.what, {each: checkpoint.tensors.pop(f"{name}.{each}") for each in suffixes})
    own.tensors["values"] = stored
    if (plain := _plain_form(own, group, levels)) is None:
        raise SetupError(f"{checkpoint.what}: the tensor {name} and its scales are in no form that is known.")

    @cache
    def form() -> Quantized:
        if INDEX not in own.tensors:
            return plain
        index = own.read(INDEX, range(1))[0]
        return replace(plain, index=checked_index(index, plain.scales.shape[1], f"{checkpoint.what}: {name}.{INDEX}"))

    def cost(rows: range, columns: range) -> int:
        planes = sum(own.cost(plane, rows, form().span(plane, columns)) for plane in plain.planes)
        return own.cost("values", rows, columns) + planes

    quantized = QuantizedReader(form, lambda rows, columns: _read_quantized(own, form(), rows, columns), cost)
    checkpoint.tensors[name] = replace(stored, quantized=quantized)


def _plain_form(own: Checkpoint, group: int, levels: tuple[int, ...]) -> Quantized | None:
    """Returns a matrix's form without its index, or None if the kernels cannot take it. A manifest is untrusted."""
    values, indexed = own.tensors["values"], INDEX in own.tensors
    planes = {name: own.tensors[name] for name in PLANES if name in own.tensors}
    types, floating = {name: plane.dtype for name, plane in planes.items()}, values.dtype == "float8_e4m3fn"
    forms = FP4_FORMS if levels == FP4_LEVELS else LEVEL_FORMS if levels else FORMS
    if types not in forms.get((values.dtype, group), ()) or len(levels) not in (0, 16):
        return None
    if any(len(tensor.shape) != 2 for tensor in own.tensors.values()):
        return None
    (rows, columns), bits = values.shape, BITS[values.dtype]
    empty = {name: torch.empty(0, plane.shape[1], dtype=getattr(torch, plane.dtype)) for name, plane in planes.items()}
    form = Quantized(torch.empty(0, columns, dtype=FP8 if floating else torch.int8), bits=bits, group=group, **empty)  # type: ignore[arg-type]
    if indexed:
        index = own.tensors[INDEX]
        if (index.dtype, index.shape) != ("int32", (1, columns)) or levels or "scale_units" in planes:
            return None
    counts = {name: form.scales.shape[1] if indexed else len(form.span(name, range(columns))) for name in planes}
    form = replace(form, levels=levels)
    return form if all(plane.shape == (rows, counts[name]) for name, plane in planes.items()) else None


def _read_quantized(own: Checkpoint, form: Quantized, rows: range, columns: range) -> Quantized | Nibbles:
    """Reads a rectangle. Plain int4 that is aligned to whole words stays packed, which is faster."""

    def plane(name: str, span: range) -> Tensor:
        return own.read(name, rows, span)

    def unpack(data: Tensor, span: slice) -> Tensor:
        return torch.from_numpy(from_words(_words(data), form.bits))[:, span]

    values = own.tensors["values"]
    if values.dtype not in PACKED_TYPES:
        return fill_form(form, columns, own.read("values", rows, columns), plane)
    edges = [columns.start, columns.stop, *(tile.columns.start for tile in values.tiles)]
    if form.bits != 4 or form.levels or len(own.tensors) > 2 or any(edge % WORD_COLUMNS for edge in edges):
        return fill_form(form, columns, own.assemble("values", rows, columns, unpack), plane)
    packed = own.assemble("values", rows, columns, lambda data, span: data[:, span.start // 2 : span.stop // 2])
    scales = plane("scales", form.span("scales", columns))
    return Nibbles(_words(packed), len(columns), scales, form.group, columns.start % form.group)


def _words(packed: Tensor) -> NDArray[np.uint32]:
    return packed.numpy().view(np.uint32)
