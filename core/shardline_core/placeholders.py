"""Says which text stands for an image in a prompt, from the image's size alone.

transformers' processors decide this, but importing them imports torch, which a router does without. Each rule repeats
the arithmetic of one processor. Tests compare the two, and a replica refuses an image on which they disagree.
"""

import math
from typing import NamedTuple

from msgspec import Struct

MAX_ASPECT_RATIO = 200  # Qwen's processor refuses more
MAX_TILED_EDGE = 4096  # Idefics3's processor scales an image down to this, whatever its settings say


class Placeholder(NamedTuple):
    """Holds the text that takes the place of an image's marker."""

    text: str
    rows: int  # how many of its tokens the tower's output replaces
    columns: int = 0  # under M-RoPE, those tokens form a grid that is this wide


class Rule(Struct, frozen=True, kw_only=True, tag=True):
    """Holds what all rules have. `expand` takes an upright image's size, and raises ValueError if it is refused."""

    token: int  # the id of the tokens that the tower's output replaces
    marker: str  # what the chat template writes for an image


class GridRule(Rule, frozen=True, kw_only=True):
    """Gives Qwen's placeholder, which has a token for each square of an image at close to its own size."""

    square: int  # in pixels
    min_pixels: int
    max_pixels: int

    def expand(self, width: int, height: int) -> Placeholder:
        if max(width, height) / min(width, height) > MAX_ASPECT_RATIO:
            raise ValueError(f"it is {width} by {height} pixels, and a side may be {MAX_ASPECT_RATIO} times the other")
        sides = [round(side / self.square) for side in (width, height)]
        pixels = math.prod(sides) * self.square**2
        if pixels > self.max_pixels:
            shrink = math.sqrt(width * height / self.max_pixels)
            sides = [max(1, math.floor(side / shrink / self.square)) for side in (width, height)]
        elif pixels < self.min_pixels:
            growth = math.sqrt(self.min_pixels / (width * height))
            sides = [math.ceil(side * growth / self.square) for side in (width, height)]
        return Placeholder(self.marker * math.prod(sides), math.prod(sides), sides[0])


class FixedRule(Rule, frozen=True, kw_only=True):
    """Gives Gemma 3's placeholder, which is the same for every image. The marker opens it."""

    rows: int
    row_text: str
    end_text: str

    def expand(self, width: int, height: int) -> Placeholder:
        return Placeholder(f"\n\n{self.marker}{self.row_text * self.rows}{self.end_text}\n\n", self.rows)


class BudgetRule(Rule, frozen=True, kw_only=True):
    """Gives Gemma 4's placeholder. An image is scaled up or down to fill a budget of squares."""

    square: int  # in pixels
    rows: int  # the budget
    start_text: str
    end_text: str

    def expand(self, width: int, height: int) -> Placeholder:
        scale = math.sqrt(self.rows * self.square**2 / (width * height))
        rows = math.prod(math.floor(scale * side / self.square) for side in (width, height))
        rows = rows or min(max(width, height) // min(width, height), self.rows)  # a strip is one square thick
        return Placeholder(f"{self.start_text}{self.marker * rows}{self.end_text}", rows)


class TileRule(Rule, frozen=True, kw_only=True):
    """Gives SmolVLM's placeholder, which labels each tile of an image and then a small copy of the whole."""

    edge: int  # the longer side is scaled to so many pixels. With 0, there are no tiles
    tile: int  # in pixels
    tile_rows: int
    fence_text: str
    whole_text: str

    def expand(self, width: int, height: int) -> Placeholder:
        across, down = self._tiles(width, height) if width >= height else self._tiles(height, width)[::-1]
        rows, fence = self.marker * self.tile_rows, self.fence_text
        whole = f"{fence}{self.whole_text}{rows}{fence}"
        if across * down <= 1:
            return Placeholder(whole, self.tile_rows)
        lines = ("".join(f"{fence}<row_{y + 1}_col_{x + 1}>{rows}" for x in range(across)) for y in range(down))
        return Placeholder("\n".join([*lines, "", whole]), (across * down + 1) * self.tile_rows)

    def _tiles(self, long: int, short: int) -> tuple[int, int]:
        """Counts the tiles along each side. The shorter one is rounded at each of the processor's resizes."""
        if not self.edge:
            return 0, 0
        long, short = self.edge, int(self.edge / (long / short))
        short = max(1, short + short % 2)
        if long > MAX_TILED_EDGE:
            long, short = MAX_TILED_EDGE, max(1, int(MAX_TILED_EDGE / (long / short)))
        along = math.ceil(long / self.tile)
        return along, math.ceil(int(along * self.tile / (long / short)) / self.tile)


ImageRule = GridRule | FixedRule | BudgetRule | TileRule
