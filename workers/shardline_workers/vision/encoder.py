"""Embeds the images that sequences wait for, in slices between steps, and caches the embeddings."""

import logging
import sys
import threading
import weakref
from collections import OrderedDict
from collections.abc import Sequence
from concurrent.futures import CancelledError

import numpy as np

from shardline_core.errors import first_line
from shardline_kernels.ops import Batch
from shardline_workers.models.specs.vision import EMBEDDING_CACHE_BYTES, Vision
from shardline_workers.vision.layout import ImageLayout, PlacedImage
from shardline_workers.vision.tiling import Gate
from shardline_workers.vision.tower import Embeddings, Tower

log = logging.getLogger("shardline")


class TowerRun:
    """Embeds one image on a thread of its own, which works only during `advance`."""

    def __init__(self, tower: Tower, image: PlacedImage, threads: int) -> None:
        self.image = image
        self.result: Embeddings | str | None = None  # a string says why it failed
        self._gate = Gate()
        self._thread = threading.Thread(target=self._embed, args=[tower, threads], name="tower", daemon=True)
        self._thread.start()

    def advance(self, seconds: float) -> None:
        """Returns after `seconds`, or when the result is there. An op that is under way goes on beside the caller."""
        self._gate.open()
        self._thread.join(seconds)
        self._gate.close()

    def cancel(self) -> threading.Thread:
        """Returns its thread, which ends at its next tile."""
        self._gate.cancel()
        return self._thread

    def _embed(self, tower: Tower, threads: int) -> None:
        try:
            rows, wanted = tower.embed(self.image.source.data, self._gate, threads), len(self.image.positions)
            self.result = rows if len(rows) == wanted else f"the vision tower gave {len(rows)} rows for {wanted} tokens"
        except CancelledError:
            pass
        except Exception as error:
            log.warning("An image could not be embedded: %s: %s", type(error).__name__, first_line(error))
            self.result = f"{type(error).__name__}: {first_line(error)}"


def _cancel_all(runs: list[TowerRun]) -> list[threading.Thread]:
    return [run.cancel() for run in runs]


class ImageEncoder:
    """Gives an engine its sequences' embeddings. Only the engine's thread may call it.

    Each running sequence wants one image, which is its next. The cache keeps those, and the most recently used others
    that fit. While the wanted ones fill it, no more are begun, so it exceeds its size by at most the images under way.
    """

    def __init__(self, vision: Vision, tower: Tower | str, threads: int, capacity: int = EMBEDDING_CACHE_BYTES) -> None:
        self.threads = threads
        self.embedded = 0  # how many times the tower has run to its end
        self._filler, self._capacity = vision.filler, capacity
        self._tower = tower  # or a clause that says why there is none
        self._cache: OrderedDict[tuple[str, bytes], Embeddings] = OrderedDict()
        self._wanted: dict[ImageLayout, PlacedImage] = {}  # oldest first
        self._runs: list[TowerRun] = []  # in the order of their turns
        self._ending: list[threading.Thread] = []
        weakref.finalize(self, _cancel_all, self._runs)  # or a paused thread would keep the tower in memory

    @property
    def busy(self) -> bool:
        """Says whether a sequence is waiting for an image, so that `run` should be called."""
        return any(image.key not in self._cache for image in self._wanted.values())

    @property
    def nbytes(self) -> int:
        return sum(rows.nbytes for rows in self._cache.values())

    def reach(self, layout: ImageLayout, position: int) -> int:
        """Asks for a sequence's next image, and says where its chunk from `position` must end until the next `run`."""
        images = layout.after(position)
        if self._wanted.get(layout) is not (images[0] if images else None):
            self.release(layout)
            if images:
                self._wanted[layout] = images[0]
        return next((max(position, each.source.start) for each in images if each.key not in self._cache), sys.maxsize)

    def release(self, layout: ImageLayout) -> None:
        """Forgets what a sequence wanted, and stops the tower's work for it unless another wants the same."""
        if self._wanted.pop(layout, None):
            wanted = {image.key for image in self._wanted.values()}
            self._cancel([run for run in self._runs if run.image.key not in wanted])

    def run(self, seconds: float) -> dict[ImageLayout, str]:
        """Works on one image for at most `seconds`. It releases the sequences whose image failed, and says why."""
        self._ending = [thread for thread in self._ending if thread.is_alive()]
        if self._ending:  # decoding cannot be interrupted, and cancelled runs must not pile up in it
            self._ending[0].join(seconds)
            return {}
        if (image := self._next_image()) is not None:
            if isinstance(self._tower, str):
                return self._fail(image, self._tower)
            self._runs.insert(0, TowerRun(self._tower, image, self.threads))
        if not self._runs:
            return {}
        (run := self._runs.pop(0)).advance(seconds)
        if (result := run.result) is None:
            self._runs.append(run)
        elif isinstance(result, str):
            return self._fail(run.image, result)
        else:
            self._cache[run.image.key], self.embedded = result, self.embedded + 1
            self._evict(self._capacity)
        return {}

    def fill(self, batch: Batch, layouts: Sequence[ImageLayout | None]) -> Batch:
        """Adds what images change to a batch. `layouts` has an entry for each of its sequences."""
        rows, embeddings, ropes, horizons = [], [], None, None
        for index, layout in enumerate(layouts):
            if layout is None:
                continue
            first, last = batch.starts[index : index + 2].tolist()
            end = (start := int(batch.positions[first])) + last - first
            if (own := layout.rope_positions(start, end)) is not None:
                ropes = np.repeat(batch.positions[:, None], 3, axis=1) if ropes is None else ropes
                ropes[first:last] = own
            if (own := layout.horizons(start, end)) is not None:
                horizons = batch.positions.copy() if horizons is None else horizons
                horizons[first:last] = own
            for image in layout.after(start):
                if len(taken := range(*image.positions.searchsorted([start, end]))):
                    self._cache.move_to_end(image.key)
                    rows.append(image.positions[taken.start : taken.stop] + (first - start))
                    embeddings.append(self._cache[image.key][taken.start : taken.stop])
            if layout in self._wanted and self._wanted[layout].source.end <= end:
                self.release(layout)
        batch = batch._replace(rope_positions=ropes, horizons=horizons)
        if not rows:
            return batch
        image_rows, tokens = np.concatenate(rows), batch.tokens.copy()
        if self._filler is not None:
            tokens[image_rows] = self._filler
        return batch._replace(tokens=tokens, image_rows=image_rows, image_embeddings=np.concatenate(embeddings))

    def flush(self) -> None:
        """Empties the cache of all that no sequence wants."""
        self._evict(0)

    def close(self) -> None:
        """Stops the tower, waits for it, and lets go of it."""
        self._cancel(self._runs)
        for thread in self._ending:
            thread.join()
        self._tower = "its replica has stopped"
        self._cache.clear()

    def _next_image(self) -> PlacedImage | None:
        """Picks the oldest image that may begin. One of at most half the size takes turns with those under way."""
        ready = {image.key for image in self._wanted.values() if image.key in self._cache}
        if ready and sum(self._cache[key].nbytes for key in ready) >= self._capacity:
            return None
        most = min((len(run.image.positions) // 2 for run in self._runs), default=sys.maxsize)
        return next(
            (each for each in self._wanted.values() if each.key not in ready and len(each.positions) <= most), None
        )

    def _fail(self, image: PlacedImage, why: str) -> dict[ImageLayout, str]:
        failed = {layout: each for layout, each in self._wanted.items() if each.key == image.key}
        for layout in failed:
            self.release(layout)
        numbers = {layout: len(layout.images) - len(layout.after(each.source.end)) for layout, each in failed.items()}
        return {layout: f"image {number} could not be embedded: {why}" for layout, number in numbers.items()}

    def _cancel(self, runs: list[TowerRun]) -> None:
        self._ending += _cancel_all(runs)
        self._runs[:] = [run for run in self._runs if run not in runs]

    def _evict(self, capacity: int) -> None:
        wanted, size = {image.key for image in self._wanted.values()}, self.nbytes
        for key in [key for key in self._cache if key not in wanted]:
            if size <= capacity:
                break
            size -= self._cache.pop(key).nbytes
