"""Reads and writes tensorizer files through the library, which gets its bytes from our storage layer.

The library has no public way to list shapes or to read a tensor without keeping it, so two private names are used:
`_metadata` and `_bulk_load_uncached`.
"""

import contextlib
import io
import math
import threading
from collections import defaultdict, deque
from collections.abc import Callable, Iterator
from concurrent.futures import CancelledError
from functools import lru_cache, partial
from typing import IO, Any, NamedTuple

from torch import Tensor

from shardline_core.errors import SetupError, first_line
from shardline_core.storage.file import Readable
from shardline_core.storage.keys import Key
from shardline_workers.checkpoints.formats.checkpoint import FLOAT_TYPES, Checkpoint, LazyTensor, Tile
from shardline_workers.checkpoints.formats.grid import BLOCK_BYTES, within
from shardline_workers.checkpoints.formats.manifest import ITEM_BYTES
from shardline_workers.models.architecture import Architecture
from shardline_workers.models.axes import Heads

INDEX_START = 73  # after the magic, the file's header and the index's length
MAX_INDEX_BYTES = 64 << 20
MAX_HEADER_BYTES = 1 << 20  # of one tensor
NUMPY_TYPES = {"<f4": "float32", "<f2": "float16", "|i1": "int8", "|u1": "uint8"}
# What vLLM and transformers keep in a model beside its weights.
NOT_WEIGHTS = ("vllm_tensorized_marker", "inv_freq", "cos_sin_cache", "cos_cached", "sin_cached")
ATTENTION_SCALES = ("q_scale", "k_scale", "v_scale", "prob_scale")
CUT_BY_COLUMN = ("o_proj", "down_proj")
VOCABULARY = ("embed_tokens", "lm_head")
VOCABULARY_PADDING = 64


class IndexEntry(NamedTuple):
    """Describes one tensor in a tensorizer file's index."""

    dtype: str
    shape: tuple[int, ...]
    header: int  # where it starts
    data: range


def import_tensorizer(encrypted: bool) -> Any:
    import tensorizer
    import tensorizer._crypt

    if encrypted and not tensorizer._crypt.available:
        raise SetupError("Encrypted tensorizer files need libsodium on every node: 'apt install libsodium23'.")
    return tensorizer


class RangedStream(io.RawIOBase):
    """Gives the library a file object over ranged reads. It reads ahead, but never past a limit."""

    def __init__(self, file: Readable, start: memoryview) -> None:
        self._file, self._position = file, 0
        self._at, self._held, self._limit = 0, start, len(start)

    def prefetch(self, at: int, limit: int) -> memoryview:
        """Sets the limit, fills the buffer from the offset `at`, and returns the buffer."""
        self._at, self._limit = at, limit
        self._held = self._file.read(at, min(limit - at, BLOCK_BYTES + MAX_HEADER_BYTES)).data
        return self._held

    def release(self) -> None:
        self._held, self._limit = memoryview(b""), 0

    def readable(self) -> bool:
        return True

    def seekable(self) -> bool:
        return True

    def seek(self, offset: int, whence: int = io.SEEK_SET) -> int:
        self._position = offset + (0, self._position, self._file.size)[whence]
        return self._position

    def readinto(self, buffer: Any) -> int:
        out, filled = memoryview(buffer).cast("B"), 0
        if self._position + len(out) > self._limit:  # the library takes no notice of a short read
            raise ValueError("a tensor's header does not match the index")
        while filled < len(out):
            if not 0 <= self._position - self._at < len(self._held):
                self.prefetch(self._position, self._limit)
            run = self._held[self._position - self._at :][: len(out) - filled]
            out[filled : filled + len(run)] = run
            filled, self._position = filled + len(run), self._position + len(run)
        return filled


class TensorizerFile:
    """Reads single tensors of a tensorizer file, from any thread. `verify` checks the library's own hashes."""

    def __init__(self, file: Readable, key: Key | None, verify: bool) -> None:
        self.what = file.what
        self._file, self._key, self._verify = file, key, verify
        self._library = import_tensorizer(encrypted=key is not None)
        self._idle: deque[tuple[Any, RangedStream]] = deque()
        length = int.from_bytes(file.read(0, min(INDEX_START, file.size))[-8:].tobytes(), "little")
        if length > min(MAX_INDEX_BYTES, file.size - INDEX_START):
            raise SetupError(f"{self.what} is truncated or corrupt: its index does not fit in it. Copy it again.")
        self._prologue = file.read(0, INDEX_START + length).data
        with self._reader("its index") as (reader, _):
            self._paths = {".".join(map(str, path)): path for path in reader._metadata}
            self.entries = {name: _entry(reader._metadata[path]) for name, path in self._paths.items()}
        for name, entry in self.entries.items():
            if entry.data.stop > file.size:
                raise SetupError(f"{self.what} is truncated: it ends before the end of {name}. Copy it again.")

    def close(self) -> None:
        while self._idle:
            self._idle.pop()[0].close()

    def read(self, name: str) -> Tensor:
        with self._reader(name) as (reader, stream):
            entry = self.entries[name]
            header_bytes = entry.data.start - entry.header
            # The library would allocate whatever a damaged header asks for.
            if not 8 <= header_bytes <= MAX_HEADER_BYTES:
                raise ValueError("its header's length is wrong")
            if int.from_bytes(stream.prefetch(entry.header, entry.data.stop)[:8], "little") != header_bytes:
                raise ValueError("its header does not match the index")
            [loaded] = reader._bulk_load_uncached([self._paths[name]])
            tensor: Tensor = loaded.parameter.detach()
            if (str(tensor.dtype), tensor.shape) != (f"torch.{entry.dtype}", entry.shape):
                raise ValueError("its type or shape does not match the index")
            if self._verify and not loaded.header.hashes:
                raise ValueError("it has no hash")
            return tensor

    @contextlib.contextmanager
    def _reader(self, subject: str) -> Iterator[tuple[Any, RangedStream]]:
        """Lends a deserializer that no other thread is using, and turns its errors into ones that name the file."""
        try:
            try:
                reader, stream = self._idle.pop()
            except IndexError:
                reader, stream = self._new_reader()
            try:
                yield reader, stream
            finally:
                stream.release()
                self._idle.append((reader, stream))
        except (SetupError, CancelledError):
            raise
        except self._library.CryptographyError:
            raise SetupError(
                f"Wrong key for {self.what}, or it is corrupt: {subject} cannot be decrypted. Check the key file."
            ) from None
        except Exception as error:  # its parser raises many kinds
            reason = "it fails its hash check" if "HashMismatch" in type(error).__name__ else first_line(error)[:200]
            raise SetupError(f"{self.what} is corrupt at {subject}: {reason}. Copy it again.") from None

    def _new_reader(self) -> tuple[Any, RangedStream]:
        stream = RangedStream(self._file, self._prologue)
        encryption = self._library.DecryptionParams.from_key(self._key.secret) if self._key else None
        reader = self._library.TensorDeserializer(
            stream, device="cpu", lazy_load=True, num_readers=1, verify_hash=self._verify, encryption=encryption
        )
        return reader, stream


def _entry(listed: Any) -> IndexEntry:
    numpy_type, _, torch_type = listed.dtype.partition("\0")
    dtype = torch_type.removeprefix("torch.") or NUMPY_TYPES.get(numpy_type, numpy_type)
    data = range(listed.data_offset, listed.data_offset + listed.data_length)
    return IndexEntry(dtype, tuple(listed.shape), listed.offset, data)


class TensorizerWriter:
    """Writes a tensorizer file one tensor at a time, with the same methods as `SafetensorsWriter`."""

    def __init__(self, file: IO[bytes], key: Key | None) -> None:
        tensorizer = import_tensorizer(encrypted=key is not None)
        self._file, self._encrypted, self._count = file, key is not None, 0
        self.salt, self.tags = "", dict[int, str]()  # the library does its own encryption
        self._kind = tensorizer.TensorType.STATE_DICT
        encryption = tensorizer.EncryptionParams(key.secret) if key else None
        self._serializer = tensorizer.TensorSerializer(file, encryption=encryption)

    def add(self, key: str, tensor: Tensor, block_bytes: int = 0) -> int:
        # The library encrypts in place, and the tensor may be one that is serving.
        self._serializer.write_tensor(self._count, key, self._kind, tensor.clone() if self._encrypted else tensor)
        self._count += 1
        return self._file.tell() - tensor.nbytes

    def finish(self) -> None:
        self._serializer.close()


class Portion(NamedTuple):
    """Says where some rows of a tensor in one of vLLM's rank files belong in one of the model's tensors."""

    name: str
    stored_rows: range
    first_row: int = 0
    first_column: int = 0


def tensorized_checkpoint(what: str, files: list[TensorizerFile], model: Architecture) -> Checkpoint:
    """Opens a serialized transformers model, or vLLM's rank files in rank order, as one unsharded checkpoint."""
    checkpoint, tiles = Checkpoint(what), defaultdict[str, list[Tile]](list)
    locks, recent = defaultdict[str, threading.Lock](threading.Lock), lru_cache(2 * len(files))(TensorizerFile.read)

    def read_fused(file: TensorizerFile, name: str) -> Tensor:
        with locks[f"{file.what} {name}"]:  # its portions are asked for at about the same time, and it is read once
            return recent(file, name)

    for stored, entry in _weights(files).items():
        for rank, file in enumerate(files):
            portions = _portions(stored, entry, model, rank, files)
            load = partial(read_fused, file, stored) if "qkv_proj" in stored or "gate_up" in stored else None
            for portion in portions:
                tiles[portion.name].append(tile := _tile(portion, entry, load or partial(file.read, stored)))
                shape = (
                    (tile.rows.stop, tile.columns.stop) if len(entry.shape) == 2 else (tile.rows.stop, *entry.shape[1:])
                )
                checkpoint.tensors[portion.name] = LazyTensor(entry.dtype, shape, tiles[portion.name])
    return checkpoint


def _weights(files: list[TensorizerFile]) -> dict[str, IndexEntry]:
    """Lists the weights in the first file, and checks that every other file has them with the same shapes."""
    first = files[0]
    weights = {
        name: entry for name, entry in first.entries.items() if not name.endswith(NOT_WEIGHTS + ATTENTION_SCALES)
    }
    for name, entry in weights.items():
        if entry.dtype not in FLOAT_TYPES:
            raise SetupError(
                f"The tensor {name} is {entry.dtype} in {first.what}. Supported: {', '.join(FLOAT_TYPES)}."
            )
        for file in files:
            own = file.entries.get(name)
            if own is None or (own.dtype, own.shape) != (entry.dtype, entry.shape):
                raise SetupError(f"The tensor {name} of {first.what} is missing or has another shape in {file.what}.")
            if not own.shape or not own.data or len(own.data) != math.prod(own.shape) * ITEM_BYTES[own.dtype]:
                raise SetupError(f"The tensor {name} in {file.what} has no data for its shape {list(own.shape)}.")
    return weights


def _portions(
    name: str, entry: IndexEntry, model: Architecture, rank: int, files: list[TensorizerFile]
) -> list[Portion]:
    """Undoes vLLM's sharding, which fuses projections, pads the vocabulary and copies KV heads."""
    tp, height = len(files), entry.shape[0]
    module, _, kind = name.rpartition(".")
    layer = module.rpartition(".")[2]
    if layer == "qkv_proj" and isinstance(axis := model.output_axis(module.replace(layer, "q_proj")), Heads):
        queries, kv = axis.size // tp, max(1, axis.kv_heads // tp) * axis.head_dim
        copies = max(1, tp // axis.kv_heads)
        if height != queries + 2 * kv or axis.queries % tp:
            raise SetupError(
                f"The tensor {name} has {height} rows in {files[rank].what}, which does not fit the config at TP {tp}. "
                "Check --model-config, and that every rank's file is there."
            )
        q, k, v = (name.replace(layer, f"{letter}_proj") for letter in "qkv")
        portions = [
            Portion(q, range(queries), rank * queries),
            Portion(k, range(queries, queries + kv), rank // copies * kv),
            Portion(v, range(queries + kv, height), rank // copies * kv),
        ]
        return portions[:1] if rank % copies else portions
    if layer == "gate_up_proj":
        half = height // 2
        return [
            Portion(name.replace(layer, "gate_proj"), range(half), rank * half),
            Portion(name.replace(layer, "up_proj"), range(half, height), rank * half),
        ]
    if layer in VOCABULARY:
        padded = height * tp == model.vocab_size + -model.vocab_size % VOCABULARY_PADDING
        rows = range(min(height, model.vocab_size - rank * height) if padded else height)
        return [Portion(name, rows, rank * height)] if rows else []
    if layer in CUT_BY_COLUMN and kind == "weight":
        return [Portion(name, range(height), 0, rank * entry.shape[-1])]
    return [] if rank else [Portion(name, range(height))]


def _tile(portion: Portion, entry: IndexEntry, load: Callable[[], Tensor]) -> Tile:
    """Makes a tile that is always read whole, because the file's hash covers the whole tensor."""
    width = math.prod(entry.shape[1:])
    own = range(portion.first_row, portion.first_row + len(portion.stored_rows))
    size = len(own) * width * ITEM_BYTES[entry.dtype]

    def read(rows: range) -> Tensor:
        return load().view(-1, width)[portion.stored_rows.start :][within(rows, own)]

    return Tile(own, range(portion.first_column, portion.first_column + width), max(len(own), 1), read, lambda _: size)
