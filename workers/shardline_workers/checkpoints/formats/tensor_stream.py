"""Writes and reads a trainer's tensors as safetensors files laid end to end.

A sender can thus pass on each tensor as it gets it, and one ordinary safetensors file is a valid stream too.
"""

import json
from collections.abc import Iterable, Iterator, Mapping
from dataclasses import dataclass, replace
from typing import Any

import msgspec
import numpy as np
import torch
from numpy.typing import NDArray
from torch import Tensor

from shardline_core.errors import SetupError, quote, shorten
from shardline_core.storage.file import Readable
from shardline_workers.checkpoints.formats.checkpoint import FLOAT_TYPES, Checkpoint, LazyTensor, Tile
from shardline_workers.checkpoints.formats.safetensors_file import (
    DERIVED,
    MAX_HEADER_BYTES,
    WRITTEN_CODES,
    HeaderEntry,
    safetensors_checkpoint,
)

NamedTensors = Mapping[str, Any] | Iterable[tuple[str, Any]]

PIECE_BYTES = 8 << 20
READ_AHEAD_BYTES = 1024  # enough for one tensor's header
MOST_FILES = 1 << 20
FLOAT16_LIMIT = 65520.0  # the least value that rounds to infinity


def float_tensors(named: NamedTensors) -> Iterator[tuple[str, Tensor]]:
    """Yields a trainer's tensors whole, dense and in a dtype that a checkpoint may have, on their own devices."""
    if not isinstance(named, Iterable) or isinstance(named, str | bytes | Tensor):
        raise SetupError(f"Pass names and tensors, as named_parameters() gives them; got a {type(named).__name__}.")
    for pair in named.items() if isinstance(named, Mapping) else named:
        if not (isinstance(pair, tuple | list) and len(pair) == 2 and isinstance(pair[0], str)):
            raise SetupError("Each item must be a name and a tensor, as named_parameters() gives them.")
        name, given = pair
        if not DERIVED.fullmatch(name):
            yield name, _float_tensor(name, given)


def _float_tensor(name: str, given: object) -> Tensor:
    tensor = torch.tensor(given) if isinstance(given, np.ndarray) and given.dtype.kind == "f" else given
    if not isinstance(tensor, Tensor) or not tensor.is_floating_point():
        kind = getattr(tensor, "dtype", type(tensor).__name__)
        raise SetupError(f"The tensor {quote(name)} must be one of floats; got {kind}.")
    if tensor.is_meta:
        raise SetupError(f"The tensor {quote(name)} is on the meta device, so it has no values.")
    dense: Tensor = tensor.detach()
    if gather := getattr(dense, "full_tensor", None):  # a DTensor, as under FSDP
        dense = gather()
    dense = dense if str(dense.dtype).removeprefix("torch.") in FLOAT_TYPES else dense.float()
    return dense.to_dense().contiguous()


def file_header(name: str, tensor: Tensor) -> bytes:
    """Returns the start of a safetensors file that holds only this tensor."""
    entry = {"dtype": WRITTEN_CODES[str(tensor.dtype)], "shape": tensor.shape, "data_offsets": [0, tensor.nbytes]}
    header = json.dumps({name: entry}).encode()
    return len(header).to_bytes(8, "little") + header


def byte_runs(tensor: Tensor, most: int) -> tuple[Tensor, ...]:
    return tensor.view(-1).view(torch.uint8).split(most) if tensor.numel() else ()


def stream_pieces(named: NamedTensors) -> Iterator[bytes | memoryview]:
    """Yields the stream. A piece may be the trainer's own memory, so it is valid only until the next."""
    for name, tensor in float_tensors(named):
        yield file_header(name, tensor)
        yield from (piece.cpu().numpy().data for piece in byte_runs(tensor, PIECE_BYTES))


def stream_checkpoint(what: str, stream: Readable, dtype: str) -> Checkpoint:
    """Opens a stream. A read fails if it meets a value that is not finite, or would not be in `dtype`."""
    checkpoint = Checkpoint(what)
    for file in _files(what, stream):
        for name, tensor in safetensors_checkpoint(what, [file]).tensors.items():
            if name in checkpoint.tensors:
                raise SetupError(f"{what} has the tensor {shorten(name)} twice.")
            checkpoint.tensors[name] = _checked(f"{what}: the tensor {shorten(name)}", tensor, dtype)
    return checkpoint


@dataclass
class _File:
    """Reads one file of a stream, whose header it has read already."""

    what: str
    size: int
    stream: Readable
    start: int
    head: NDArray[np.uint8]

    def read(self, offset: int, length: int) -> NDArray[np.uint8]:
        if offset + length <= len(self.head):
            return self.head[offset : offset + length].copy()
        return self.stream.read(self.start + offset, length)


def _files(what: str, stream: Readable) -> Iterator[_File]:
    start = 0
    for _ in range(MOST_FILES):
        if not (left := stream.size - start):
            return
        malformed = SetupError(f"{what} is not whole safetensors files: the one at byte {start:,} is cut or damaged.")
        head = stream.read(start, min(left, READ_AHEAD_BYTES))
        end = 8 + int.from_bytes(head[:8].tobytes(), "little")
        if end > min(left, MAX_HEADER_BYTES):
            raise malformed
        head = head[:end] if end <= len(head) else stream.read(start, end)
        try:
            raw = msgspec.json.decode(head[8:].data, type=dict[str, msgspec.Raw])
            entries = [msgspec.json.decode(raw[name], type=HeaderEntry) for name in raw.keys() - {"__metadata__"}]
        except (ValueError, RecursionError, msgspec.MsgspecError):
            raise malformed from None
        if (size := end + max((entry.data_offsets[1] for entry in entries), default=0)) > left:
            raise malformed
        yield _File(what, size, stream, start, head)
        start += size
    raise SetupError(f"{what} has over {MOST_FILES:,} files, which is the limit.")


def _checked(what: str, tensor: LazyTensor, dtype: str) -> LazyTensor:
    """Checks each run of rows as it is read. Floats of one sign order as their bits do, with NaN past infinity."""
    stored = getattr(torch, tensor.dtype)
    bits, sign = 8 * stored.itemsize, 1 << 8 * stored.itemsize - 1
    limit = torch.tensor([FLOAT16_LIMIT if dtype == "float16" else float("inf")], dtype=stored)
    least_refused = int(limit.view(getattr(torch, f"int{bits}")))

    def checking(tile: Tile) -> Tile:
        def read(rows: range) -> Tensor:
            values = (data := tile.read(rows)).view(getattr(torch, f"int{bits}")).numpy()
            positive, negative = int(values.max(initial=0)), int(values.view(f"uint{bits}").max(initial=0)) - sign
            if max(positive, negative) >= least_refused:
                cause = f"too large for {dtype}" if data.isfinite().all() else "not finite"
                raise SetupError(f"{what} has a value that is {cause}.")
            return data

        return replace(tile, read=read)

    return replace(tensor, tiles=list(map(checking, tensor.tiles)))
