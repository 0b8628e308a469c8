"""Describes what one layer caches on one rank, for allocation, sizing and planning. It imports no torch."""

from typing import TYPE_CHECKING, NamedTuple

if TYPE_CHECKING:
    import torch

    from shardline_kernels.ops import Backend, Cache

SCALE_BYTES, LATENT_SCALE_BYTES = 4, 16  # as in shardline_kernels/kv8.py, which imports torch


class CacheFormat(NamedTuple):
    """Says how a replica stores the numbers in its pages."""

    device: str
    float_bytes: int
    quantized: bool = False  # --kv-dtype is int8 or fp8

    def vector_bytes(self, width: int, scale_bytes: int) -> int:
        """Counts one vector's bytes. With no `scale_bytes` it is always floats. The CPU pads it to a multiple of 16."""
        padded = width + (-width % 16 if self.device == "cpu" else 0)
        return padded + scale_bytes if self.quantized and scale_bytes else padded * self.float_bytes


class CacheBlocks(NamedTuple):
    """Counts the blocks of each pool. Layers of one kind share a pool, and a sequence has a block table for each."""

    full: int
    window: int = 0  # 0 if sliding layers have no pool of their own, and so keep every position
    states: int = 0  # the slots of the recurrent layers' state


class PagedKv(NamedTuple):
    """Describes a layer whose cache is pages of keys and values."""

    heads: range  # the layer's KV heads that this rank holds
    head_dim: int
    window: int  # the positions that a token attends to; 0 is all of them
    chunked: bool = False  # a token sees back only to the last multiple of `window`

    @property
    def quantizable(self) -> bool:
        """Tells whether --kv-dtype applies to it."""
        return True

    def token_bytes(self, format: CacheFormat) -> int:
        """Counts the bytes that are stored for one token."""
        return 2 * len(self.heads) * format.vector_bytes(self.head_dim, SCALE_BYTES)

    def positions_read(self, context: int, new: int) -> int:
        """Counts the positions that the last `new` tokens of a sequence attend to."""
        return min(context, (self.window or context) + new - 1)

    def allocate(self, backend: "Backend", blocks: CacheBlocks, dtype: "torch.dtype") -> "Cache":
        count = blocks.window if self.window and blocks.window else blocks.full
        return backend.new_cache(count, len(self.heads), self.head_dim, dtype)


class PagedLatent(NamedTuple):
    """Describes a layer whose cache is pages of one vector for each token, of which every rank holds the whole."""

    width: int
    picked: int = 0  # the positions that a token's indexer picks; 0 is all of them
    quantizable: bool = False  # only attention's own vectors are, and not an indexer's keys or hidden states

    def token_bytes(self, format: CacheFormat) -> int:
        return format.vector_bytes(self.width, LATENT_SCALE_BYTES * self.quantizable)

    def positions_read(self, context: int, new: int) -> int:
        return min(context, self.picked * new or context)

    def allocate(self, backend: "Backend", blocks: CacheBlocks, dtype: "torch.dtype") -> "Cache":
        return backend.new_latent_cache(blocks.full, self.width, dtype)


class RecurrentState(NamedTuple):
    """Describes the state of one recurrent op, whose size does not depend on the sequence's length."""

    width: int  # the float32 numbers that this rank holds for one sequence
    name: str = "state"  # keeps it unequal to another kind of spec with the same width

    @property
    def quantizable(self) -> bool:
        """A state is rewritten at every token, so its rounding errors would add up."""
        return False

    def token_bytes(self, format: CacheFormat) -> int:
        return 0

    def positions_read(self, context: int, new: int) -> int:
        return 0

    def allocate(self, backend: "Backend", blocks: CacheBlocks, dtype: "torch.dtype") -> "Cache":
        return backend.new_state(blocks.states, self.width)


CacheSpec = PagedKv | PagedLatent | RecurrentState
