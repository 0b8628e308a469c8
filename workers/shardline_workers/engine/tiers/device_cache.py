"""Exports and imports the device's KV blocks by key. Host memory, the store and other replicas all use this pair.

A *key* is a block's hash for the main pool, and its `window_key` for the pool of sliding or recurrent layers.
"""

from collections.abc import Iterator, Sequence
from hashlib import sha256
from itertools import groupby

from shardline_core.hashing import HASH_BYTES
from shardline_core.window import is_window_key, window_key
from shardline_core.wire import encode
from shardline_workers.engine.spec import ReplicaSpec
from shardline_workers.engine.tiers.group import GroupCopier
from shardline_workers.engine.tiers.pages import MAIN, SECOND
from shardline_workers.kv_cache.block_pool import BlockPool
from shardline_workers.kv_cache.layout import Bytes
from shardline_workers.kv_cache.residents import Resident, Residents

FORMAT = 1  # of a block's bytes
# The most in one copy. On a CPU it stays in the processor's cache, and on a GPU it costs some launches for each layer.
BATCH_BYTES, BATCH_BLOCKS = {"cpu": 8 << 20, "cuda": 32 << 20}, 256


def pool_of(key: bytes) -> int:
    return SECOND if is_window_key(key) else MAIN


def key_of(pool: int, block_hash: bytes) -> bytes:
    return window_key(block_hash) if pool == SECOND else block_hash


def hash_of(key: bytes) -> bytes:
    return key[-HASH_BYTES:]


class DeviceCache:
    """Gives other threads the blocks of an engine's pools.

    A key names only the tokens, the weights version, the adapter, the salt and the images. The `space` names all else
    that decides a block's bits, and blocks move only within one space.
    """

    def __init__(self, spec: ReplicaSpec, copier: GroupCopier, pools: Sequence[BlockPool]) -> None:
        self._copier, self.pools = copier, pools
        self._batch_bytes = BATCH_BYTES[spec.weights.device]
        self.residents = [Residents() for _ in pools]
        for pool, residents in zip(pools, self.residents, strict=True):
            pool.residents = residents
        self.sizes = [layout.size for layout in copier.layouts]  # the bytes of a block, by pool
        shapes = [layout.shapes for layout in copier.layouts]
        vision = spec.weights.architecture.vision  # the weights version leaves out how an image becomes rows
        decisive = FORMAT, spec.version, spec.weights.cache_dtype, copier.arithmetic, shapes, vision
        self.space = sha256(encode(decisive)).hexdigest()[:32]

    def batch(self, pool: int) -> int:
        """Counts the blocks that are copied at once."""
        return min(max(self._batch_bytes // max(self.sizes[pool], 1), 1), BATCH_BLOCKS)

    def holds(self, key: bytes) -> bool:
        return self._resident(key) is not None

    def export_blocks(self, keys: Sequence[bytes]) -> Iterator[Bytes | None]:
        """Yields each block's bytes, or None if it is not cached or was evicted during its copy."""
        for pool, run in groupby(keys, pool_of):
            own, batch = list(run), self.batch(pool)
            for start in range(0, len(own), batch):
                yield from self._export(pool, own[start : start + batch])

    def import_blocks(self, pool: int, blocks: Sequence[int], data: Sequence[Bytes]) -> None:
        """Fills blocks that the caller holds. It then publishes them under their keys, on the engine's thread."""
        self._copier.write(pool, blocks, data)

    def _export(self, pool: int, keys: Sequence[bytes]) -> list[Bytes | None]:
        found = {key: resident for key in keys if (resident := self._resident(key))}
        try:
            data = self._copier.read(pool, [each.block for each in found.values()]) if found else ()
        except OSError:  # a rank has stopped, and the replica is about to
            return [None] * len(keys)
        good = {key: row for key, row in zip(found, data, strict=True) if self._resident(key) is found[key]}
        return [good.get(key) for key in keys]

    def _resident(self, key: bytes) -> Resident | None:
        pool = pool_of(key)
        return self.residents[pool].ready.get(hash_of(key)) if pool < len(self.residents) else None
