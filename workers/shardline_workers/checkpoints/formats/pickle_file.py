"""Reads .bin files through torch's weights-only reader, which builds tensors and runs none of a file's code.

That reader has had flaws, so only `convert` uses it, and only when it is asked to. No server does.
"""

import io
import math
import zipfile
from pathlib import Path

import torch
from torch import Tensor

from shardline_core.errors import SetupError, first_line
from shardline_core.storage.file import Readable
from shardline_workers.checkpoints.formats.checkpoint import Checkpoint, LazyTensor, Tile
from shardline_workers.checkpoints.formats.grid import block_rows


def pickled_checkpoint(what: str, files: dict[Readable, Path | None]) -> Checkpoint:
    """Each file comes with its path if it is local, and is then mapped. Any other is read into memory."""
    checkpoint = Checkpoint(what)
    for file, path in files.items():
        for name, tensor in _load(file, path).items():
            if checkpoint.tensors.setdefault(name, own := _lazy(tensor)) is not own:
                raise SetupError(f"The tensor {name!a:.200} is in both {file.what} and another file.")
    return checkpoint


def _load(file: Readable, path: Path | None) -> dict[str, Tensor]:
    source = path or io.BytesIO(file.read(0, file.size).data)
    try:
        loaded = torch.load(source, "cpu", weights_only=True, mmap=bool(path and zipfile.is_zipfile(path)))
    except Exception as error:  # damage raises many kinds, and torch's own message advises the unsafe reader
        cause = "it holds other objects than tensors" if "eights only" in str(error) else first_line(error)
        raise SetupError(
            f"{file.what} cannot be read as weights ({cause}). Copy it again, or save its state_dict."
        ) from None
    if not isinstance(loaded, dict) or not all(
        isinstance(name, str) and isinstance(each, Tensor) and each.layout == torch.strided and not each.is_meta
        for name, each in loaded.items()
    ):
        raise SetupError(f"{file.what} holds more than tensors by name. Save the model's state_dict alone.")
    return loaded


def _lazy(tensor: Tensor) -> LazyTensor:
    data, width = torch.atleast_1d(tensor.detach()), math.prod(tensor.shape[1:])
    row_bytes = width * tensor.itemsize

    def read(rows: range) -> Tensor:
        own: Tensor = data[rows.start : rows.stop]
        return own.reshape(len(rows), width).contiguous()

    tile = Tile(range(len(data)), range(width), block_rows(row_bytes), read, lambda rows: len(rows) * row_bytes)
    return LazyTensor(str(tensor.dtype).removeprefix("torch."), tuple(tensor.shape), [tile])
