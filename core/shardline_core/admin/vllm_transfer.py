"""Declares what a trainer says of the weights that it broadcasts by vLLM's NCCL protocol, and how it packs them."""

from collections.abc import Iterator, Sequence
from types import MappingProxyType
from typing import Annotated, Literal, NamedTuple

from msgspec import Meta, field

from shardline_core.body import Shape

ALIGNMENT = 16
ITEM_BYTES = {"float32": 4, "bfloat16": 2, "float16": 2, "int64": 8, "int32": 4, "uint8": 1, "bool": 1}

Extents = Annotated[list[Annotated[int, Meta(ge=0, le=1 << 31)]], Meta(max_length=8)]


class Piece(NamedTuple):
    """Says where a run of one tensor's bytes lies in a broadcast."""

    tensor: int
    first: bool  # it begins its tensor
    start: int
    end: int


class InitInfo(Shape, frozen=True, kw_only=True):
    """Says how to join the trainer's group, in which the trainer is rank 0 and the receiver is rank 1."""

    ignored = ("packed_num_buffers", "metadata")
    unsupported = MappingProxyType({"nccl_unique_id_b64": ()})

    master_address: Annotated[str, Meta(min_length=1, max_length=253)]
    master_port: Annotated[int, Meta(ge=1, le=65535)]
    rank_offset: Annotated[int, Meta(ge=1, le=1)]
    world_size: Annotated[int, Meta(ge=2, le=2)]
    packed: bool = False
    packed_buffer_size_bytes: Annotated[int, Meta(ge=ALIGNMENT, le=1 << 36)] = 1 << 30
    # The packing changed in vLLM 0.35, and nothing that a trainer sends names it. This field came with 0.34.
    use_load_plan: bool | None = None

    def broadcasts(self, sizes: Sequence[int]) -> Iterator[list[Piece]]:
        """Yields the pieces of each broadcast, for tensors with so many bytes.

        Up to vLLM 0.34, a broadcast takes whole tensors until it has passed the buffer's size. Later ones align each
        tensor, and cut it where the buffer is full.
        """
        cuts = self.packed and self.use_load_plan is not None
        step = ALIGNMENT if cuts else 1
        full = self.packed_buffer_size_bytes // step * step + (not cuts) if self.packed else 1
        pieces, start = list[Piece](), 0
        for tensor, size in enumerate(sizes):
            left = size
            while left:
                length = min(left, full - start) if cuts else left
                pieces.append(Piece(tensor, left == size, start, start + length))
                left, start = left - length, -(-(start + length) // step) * step
                if start >= full:
                    yield pieces
                    pieces, start = [], 0
        if pieces:
            yield pieces


class UpdateInfo(Shape, frozen=True, kw_only=True):
    """Lists the tensors that are about to be broadcast. With none, they are those of the last update."""

    ignored = ("packed_num_buffers",)
    unsupported = MappingProxyType({"ipc_handles": (), "ipc_handles_pickled": (), "src": (0,)})

    names: list[str] = field(default_factory=list)
    dtype_names: list[str] = field(default_factory=list)
    shapes: list[Extents] = field(default_factory=list)
    # Before vLLM 0.28, these two came here and not with the InitInfo.
    packed: bool | None = None
    packed_buffer_size_bytes: Annotated[int, Meta(ge=ALIGNMENT, le=1 << 36)] | None = None


# The router sends these to its receiver, one on each line. The answer is a line with a result and an error.
Order = tuple[Literal["join", "start", "receive", "seal"], InitInfo | None, UpdateInfo | None]
