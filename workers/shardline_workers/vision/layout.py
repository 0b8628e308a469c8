"""Says where a sequence's images lie, and what that changes for its positions and chunks. It imports no torch."""

from bisect import bisect_right
from typing import NamedTuple

import numpy as np
from numpy.typing import NDArray

from shardline_core.messages import PromptImage, Submit
from shardline_workers.models.specs.vision import Vision

Indices = NDArray[np.int32]


class PlacedImage(NamedTuple):
    """Holds an image of a prompt, with the positions that its rows of embeddings take."""

    key: tuple[str, bytes]  # names its embeddings. With the cache salt in it, no timing tells of another's images
    source: PromptImage
    positions: Indices  # ascending


class ImageLayout:
    """Describes a request's images. It raises ValueError, with a clause, if they do not match the prompt."""

    def __init__(self, request: Submit, vision: Vision | None) -> None:
        if vision is None or vision.rule is None:
            raise ValueError("its model takes no images")
        self.images: list[PlacedImage] = []
        self._bidirectional = vision.bidirectional != "none"
        self._ends = [image.end for image in request.images]
        self._grids: list[tuple[int, int, int]] = []  # the start, rows and columns of each image, under M-RoPE
        for number, (image, earliest) in enumerate(zip(request.images, [0, *self._ends], strict=False), 1):
            _, rows, columns = vision.rule.expand(image.width, image.height)
            own = np.flatnonzero(np.array(request.prompt[image.start : image.end]) == vision.rule.token) + image.start
            gaps = image.end - image.start > rows and (columns or self._bidirectional)
            if len(own) != rows or gaps or not earliest <= own[0] == image.start or own[-1] != image.end - 1:
                raise ValueError(f"its prompt does not hold the {rows} placeholder tokens of image {number}")
            self.images.append(PlacedImage((request.cache_salt, image.hash), image, own.astype(np.int32)))
            self._grids += [(image.start, rows, columns)] if columns else []

    def after(self, position: int) -> list[PlacedImage]:
        """Lists the images that have a row at this position or a later one."""
        return self.images[bisect_right(self._ends, position) :]

    def chunk_end(self, start: int, end: int) -> int:
        """Moves a chunk's end out of an image whose rows see each other.

        The chunk stops before that image, unless it starts there. Then it grows, by less than `Vision.whole_rows`.
        """
        if not self._bidirectional or end == start or not (later := self.after(end)):
            return end
        image = later[0].source
        return min(end, image.start) if start < image.start else image.end

    def horizons(self, start: int, end: int) -> Indices | None:
        """Gives the last position that each of [start, end) sees, or None if each sees only up to itself."""
        crossed = [each.source for each in self.after(start) if each.source.start < end]
        if not self._bidirectional or not crossed:
            return None
        horizons = np.arange(start, end, dtype=np.int32)
        for image in crossed:
            horizons[max(image.start - start, 0) : image.end - start] = image.end - 1
        return horizons

    def rope_positions(self, start: int, end: int) -> Indices | None:
        """Gives the time, height and width of each of [start, end), or None if all three are its position.

        An image's rows share one time. The text after it goes on from the greatest of their heights and widths.
        """
        if not self._grids or end <= self._grids[0][0]:
            return None
        own = np.arange(start, end, dtype=np.int32)
        result, skipped = np.repeat(own[:, None], 3, axis=1), 0
        for first, rows, columns in self._grids:
            inside = slice(max(first - start, 0), max(first + rows - start, 0))
            if len(cells := own[inside] - first):
                result[inside] = first - skipped + np.stack([0 * cells, *np.divmod(cells, columns)], axis=1)
            skipped += (saved := rows - max(columns, rows // columns))
            result[inside.stop :] -= saved
        return result
