"""Describes quantized weights independently of any back end's layout."""

from collections.abc import Callable
from dataclasses import dataclass, replace
from functools import cache
from typing import Any

import torch
from torch import Tensor

FP8 = torch.float8_e4m3fn
FP8_LARGEST = 448
BLOCK = 256  # columns that share a unit
PLANES = ("scales", "zeros", "minimums", "scale_units", "minimum_units")
# What the codes of 4-bit tables stand for. FP4's (e2m1) are doubled, to be whole numbers, so its scales are halved.
FP4_LEVELS = (0, 1, 2, 3, 4, 6, 8, 12, 0, -1, -2, -3, -4, -6, -8, -12)
IQ4_LEVELS = (-127, -104, -83, -65, -49, -35, -22, -10, 1, 13, 25, 38, 53, 69, 89, 113)


@dataclass(frozen=True)
class Quantized:
    """A quantized matrix: weight = (value - zero) * scale, or with minimums, (value + 2^(bits - 1)) * scale + minimum.

    A plane holds a number for each `group` columns of a row. Scales and minimums are floats, or else int8 multiples
    of a float16 unit for each BLOCK columns, as in GGUF's K-quants. Those have minimums at 2, 4 and 5 bits, and
    groups of 16 at 2, 3 and 6 bits or else of 32. With no rows, it is a template of its format.

    With `levels`, weight = levels[value + 8] * scale. Its scales are float16, or int8 with units. For FP4_LEVELS they
    are uint8, the exponent bits of a float32 (MXFP4), or FP8 for groups of 16, with float32 units (NVFP4).
    """

    values: Tensor  # [outputs, inputs]: int8, in [-2^(bits - 1), 2^(bits - 1)); or FP8, never NaN
    scales: Tensor  # [outputs, groups]: float16, bfloat16 or float32; int8 with units
    bits: int  # 2, 3, 4, 5, 6 or 8
    group: int  # 32, 64 or 128. It may be 16 under 8 bits, but for 5
    offset: int = 0  # how far into its group, or with units its block, the first column lies, after a cut
    zeros: Tensor | None = None  # int8 [outputs, groups]; never with minimums or units
    minimums: Tensor | None = None  # [outputs, groups]: float16; int8 with units
    scale_units: Tensor | None = None  # float16 [outputs, blocks]
    minimum_units: Tensor | None = None
    index: Tensor | None = None  # int32 [inputs]: each column's group under act-order. Never with units
    levels: tuple[int, ...] = ()  # 16 int8 numbers, at 4 bits. Never with zeros, minimums or an index

    @property
    def shape(self) -> torch.Size:
        return self.values.shape

    @property
    def planes(self) -> dict[str, Tensor]:
        """Returns the planes that are present, by field name."""
        return {name: plane for name in PLANES if (plane := getattr(self, name)) is not None}

    @property
    def nbytes(self) -> int:
        return sum(part.nbytes for part in (self.values, *self.planes.values(), self.index) if part is not None)

    def width(self, plane: str) -> int:
        """Returns how many columns share one of a plane's numbers."""
        return BLOCK if plane.endswith("_units") else self.group

    def span(self, plane: str, columns: range) -> range:
        """Returns the part of a plane that these columns need. With an act-order index, that is all of it."""
        if self.index is not None:
            return range(self.scales.shape[1])
        width = self.width(plane)
        start, stop = columns.start + self.offset % width, columns.stop + self.offset % width
        return range(start // width, -(-stop // width))

    def with_values(self, values: Tensor, plane: Callable[[str, Tensor], Tensor], **others: Any) -> "Quantized":
        """Returns a copy with new values, and with each plane passed through a function."""
        others |= {name: plane(name, old) for name, old in self.planes.items()}
        return replace(self, values=values, **others)

    def columns(self, start: int, stop: int) -> "Quantized":
        def cut(name: str, plane: Tensor) -> Tensor:
            span = self.span(name, range(start, stop))
            return plane[:, span.start : span.stop]

        if self.index is not None:
            return replace(self, values=self.values[:, start:stop], index=self.index[start:stop])
        offset = (start + self.offset) % max(map(self.width, self.planes))
        return self.with_values(self.values[:, start:stop], cut, offset=offset)

    def rows(self, index: slice | Tensor) -> "Quantized":
        def take(_: str, tensor: Tensor) -> Tensor:  # not every device can index fp8
            return tensor.view(torch.int8)[index].view(FP8) if tensor.dtype == FP8 else tensor[index]

        return self.with_values(take("values", self.values), take)

    def to(self, device: torch.device | str) -> "Quantized":
        return self.map(lambda tensor: tensor.to(device))

    def map(self, change: Callable[[Tensor], Tensor]) -> "Quantized":
        """Returns a copy with each tensor passed through a function."""
        index = None if self.index is None else change(self.index)
        return self.with_values(change(self.values), lambda _, plane: change(plane), index=index)

    def dequantize(self) -> Tensor:
        columns = torch.arange(self.shape[1], device=self.values.device)

        def spread(name: str) -> Tensor:
            width = self.width(name)
            places = (columns + self.offset % width) // width if self.index is None else self.index
            plane = self.planes[name]
            return ((plane.int() << 23).view(torch.float32) if plane.dtype == torch.uint8 else plane.float())[:, places]

        def in_units(name: str, units: str) -> Tensor:
            return spread(name) * spread(units) if units in self.planes else spread(name)

        values, scales = self.values.float(), in_units("scales", "scale_units")
        if self.levels:
            values = _table(self.levels, values.device)[self.values.int() + 8]
        if self.minimums is not None:
            return (values + (1 << self.bits - 1)) * scales + in_units("minimums", "minimum_units")
        return (values if self.zeros is None else values - spread("zeros")) * scales


@cache
def _table(levels: tuple[int, ...], device: torch.device) -> Tensor:
    return torch.tensor(levels, dtype=torch.float32, device=device)


def mx_scales(e8m0: Tensor) -> Tensor:
    """Halves MXFP4's scales, which are bytes, to go with FP4_LEVELS. Those under 2^-125 become zero."""
    return e8m0.clamp(min=1) - 1


@dataclass(frozen=True)
class Stack:
    """One matrix whose runs of rows are held in different formats, such as q and k in 4 bits above v in 6."""

    parts: tuple[Tensor | Quantized, ...]  # each has some rows, and all of the columns

    @property
    def shape(self) -> torch.Size:
        return torch.Size((sum(part.shape[0] for part in self.parts), self.parts[0].shape[1]))

    @property
    def nbytes(self) -> int:
        return sum(part.nbytes for part in self.parts)

    def to(self, device: torch.device | str) -> "Stack":
        return Stack(tuple(part.to(device) for part in self.parts))

    def dequantize(self) -> Tensor:
        return torch.cat([part.float() if isinstance(part, Tensor) else part.dequantize() for part in self.parts])
