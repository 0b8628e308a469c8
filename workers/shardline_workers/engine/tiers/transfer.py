"""Fetches some blocks into the device's cache, on a thread of its own and under a deadline."""

import contextlib
import logging
import threading
import time
from collections.abc import Sequence
from itertools import takewhile

from shardline_core.hashing import BLOCK_TOKENS
from shardline_core.window import Window, window_key
from shardline_workers.engine.tiers.device_cache import DeviceCache, hash_of, pool_of
from shardline_workers.engine.tiers.meter import RecomputeCost
from shardline_workers.engine.tiers.pages import MAIN, SECOND
from shardline_workers.engine.tiers.sources import Source
from shardline_workers.kv_cache.layout import Bytes

log = logging.getLogger("shardline")

GRACE_SECONDS = 1.5  # by which a transfer may fall behind what recomputing would have done
STALL_SECONDS = 5.0  # the longest wait for one block, however far ahead of that it is


class Transfer:
    """Fills blocks that it holds with whichever of its keys the sources have, taking each from the first that does.

    The engine's thread makes it, and ends it with `stop` and `publish`. Until then nothing else sees its blocks, so a
    source that is slow, damaged or lost leaves only blocks that are missing.
    """

    def __init__(
        self,
        device: DeviceCache,
        sources: Sequence[Source],
        keys: Sequence[Sequence[bytes]],
        blocks: Sequence[Sequence[int]],
        cost: RecomputeCost,
    ) -> None:
        """`keys` and `blocks` are by pool."""
        self._device, self._sources, self._keys, self._blocks, self._cost = device, sources, keys, blocks, cost
        self.keys = {key for own in keys for key in own}
        self.done = False
        self._first = 0  # the place of its first block in a sequence
        self._arrived: dict[bytes, int] = {}  # each key's block
        self._failed: set[tuple[Source, bytes]] = set()
        self._stopped = self._importing = self._discarded = False
        self._began = self._heard = time.monotonic()
        self._received = 0  # blocks of the main pool
        self._awaited: Source | None = None

    def start(self, ended: threading.Event) -> None:
        threading.Thread(target=self._run, args=[ended], name="kv-fetch", daemon=True).start()

    def check_deadline(self, now: float) -> bool:
        """Returns whether it should end. If that is because a source is late, the source's meter is told."""
        if self.done or self._stopped:
            return True
        earned = self._cost.seconds(self._first, self._first + self._received)
        if now < min(self._began + GRACE_SECONDS + earned, self._heard + STALL_SECONDS):
            return False
        if source := self._awaited:
            source.meter.faults["slow"] += 1
            source.meter.observe(0, 0, now - self._heard, now - self._heard, now)
        return True

    def stop(self, discard: bool = False) -> bool:
        """Lets no further import begin, and returns whether the last has ended, so that `publish` may be called."""
        self._stopped = True  # before `_importing` is read. `_import` does the two in the other order
        self._discarded |= discard
        return not self._importing

    def publish(self) -> list[bytes]:
        """Adds the blocks that have arrived to the prefix cache, releases all that it holds, and returns their keys."""
        arrived = {} if self._discarded else self._arrived
        for key, block in arrived.items():
            self._device.pools[pool_of(key)].publish(block, hash_of(key))
        for own, blocks in zip(self._device.pools, self._blocks, strict=True):
            own.release(blocks)
        return list(arrived)

    def _run(self, ended: threading.Event) -> None:
        try:
            with contextlib.ExitStack() as stack:
                for source in self._sources:
                    self._awaited = source
                    stack.enter_context(contextlib.closing(source)).open(list(self.keys))
                self._fetch()
        except OSError as error:
            log.warning("KV blocks could not be imported, so they will be recomputed: %s", error)
        finally:
            self.done = True
            ended.set()

    def _fetch(self) -> None:
        for pool, (keys, blocks) in enumerate(zip(self._keys, self._blocks, strict=True)):
            done = 0
            while done < len(keys) and not self._stopped:
                done = self._bring(pool, keys, blocks, done) + 1

    def _best(self, key: bytes) -> Source | None:
        return next((each for each in self._sources if each.holds(key) and (each, key) not in self._failed), None)

    def _bring(self, pool: int, keys: Sequence[bytes], blocks: Sequence[int], done: int = 0) -> int:
        """Imports keys from the index `done` on, and returns the index of the first that no source has."""
        while done < len(keys) and not self._stopped and (source := self._best(keys[done])):
            run = [keys[done], *takewhile(lambda key: self._best(key) is source, keys[done + 1 :])]
            count = self._read(source, pool, run, blocks[done:])
            self._failed.update((source, key) for key in run[count : count + 1])
            done += count
        return done

    def _read(self, source: Source, pool: int, keys: Sequence[bytes], blocks: Sequence[int]) -> int:
        """Imports blocks from one source until one is missing, and counts them."""
        self._awaited, began, size = source, time.monotonic(), self._device.sizes[pool]
        rows: list[Bytes] = []
        count, latency = 0, 0.0
        for data in source.read(keys, STALL_SECONDS + self._cost.seconds(self._first, self._first + len(keys))):
            if data is None or len(data) != size or self._stopped:
                break
            self._heard = time.monotonic()
            latency = latency or self._heard - began
            self._received += pool == MAIN
            rows.append(data)
            if len(rows) == self._device.batch(pool):
                count += self._import(pool, keys[count:], blocks[count:], rows)
                rows = []
        count += self._import(pool, keys[count:], blocks[count:], rows)
        if count:
            now, whole = time.monotonic(), count * (pool == MAIN)
            source.meter.observe(whole, count * size, latency, now - began, now)
            source.meter.tokens += whole * BLOCK_TOKENS
            source.meter.read_bytes += count * size
        return count

    def _import(self, pool: int, keys: Sequence[bytes], blocks: Sequence[int], rows: Sequence[Bytes]) -> int:
        self._importing = True
        try:
            if self._stopped or not rows:
                return 0
            self._device.import_blocks(pool, filled := blocks[: len(rows)], rows)
            self._arrived.update(zip(keys, filled, strict=False))
            return len(rows)
        finally:
            self._importing = False


class PrefixTransfer(Transfer):
    """Fetches a sequence's prefix from block `first` on, as far as it goes, and then its last window or snapshot."""

    def __init__(
        self,
        device: DeviceCache,
        sources: Sequence[Source],
        hashes: Sequence[bytes],
        first: int,
        window: Window | None,
        blocks: Sequence[Sequence[int]],
        cost: RecomputeCost,
    ) -> None:
        keys = hashes[first:], list(map(window_key, hashes if window else ()))
        super().__init__(device, sources, keys, blocks, cost)
        self._hashes, self._first, self._window = hashes, first, window

    def _fetch(self) -> None:
        end = self._first + self._bring(MAIN, self._keys[MAIN], self._blocks[MAIN])
        if window := self._window:
            end = window.longest_hit(self._hashes[:end], lambda each: self._best(window_key(each)) is not None)
            self._bring(SECOND, self._keys[SECOND][window.first_block(end) : end], self._blocks[SECOND])
