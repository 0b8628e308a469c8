"""Reads slices of a model's tensors, from safetensors files or from a seeded generator."""

import math
import zlib
from collections import Counter
from pathlib import Path
from typing import Protocol

import torch
from safetensors import SafetensorError, safe_open
from torch import Tensor

from shardline_workers.errors import SetupError

Shapes = dict[str, tuple[int, ...]]
FLOAT_TYPES = {"BF16": "bfloat16", "F16": "float16", "F32": "float32"}


class Checkpoint(Protocol):
    shapes: Shapes

    def read(self, name: str, *spans: range) -> Tensor:
        """The result may be a view of a file."""


class SafetensorsCheckpoint:
    def __init__(self, paths: list[Path]) -> None:
        self.shapes: Shapes = {}
        self.dtypes: Counter[str] = Counter()  # elements of each
        self._paths: dict[str, Path] = {}
        for path in paths:
            try:
                self._index(path)
            except (SafetensorError, OSError) as error:
                raise SetupError(
                    f"{path} is not a whole safetensors file ({error}). Download or copy it again."
                ) from error

    def _index(self, path: Path) -> None:
        with safe_open(path, "pt") as file:
            for name in file.keys():  # noqa: SIM118 (not a dict)
                tensor = file.get_slice(name)
                if name in self._paths:
                    raise SetupError(f"The tensor {name} is in both {self._paths[name]} and {path}.")
                if tensor.get_dtype() not in FLOAT_TYPES:
                    raise SetupError(f"The tensor {name} is {tensor.get_dtype()}. Supported: {', '.join(FLOAT_TYPES)}.")
                self.shapes[name], self._paths[name] = tuple(tensor.get_shape()), path
                self.dtypes[FLOAT_TYPES[tensor.get_dtype()]] += math.prod(self.shapes[name])

    def read(self, name: str, *spans: range) -> Tensor:
        # Mapped anew each time, so that the pages of tensors already loaded do not stay in this process.
        with safe_open(self._paths[name], "pt") as file:
            tensor: Tensor = file.get_tensor(name)
        return tensor[tuple(slice(span.start, span.stop) for span in spans)]


class DummyCheckpoint:
    """A tensor depends only on its name and shape, so every TP size and replica holds the same model."""

    ROW_STEP = 37

    def __init__(self, shapes: Shapes) -> None:
        self.shapes = shapes

    def read(self, name: str, *spans: range) -> Tensor:
        generator = torch.Generator().manual_seed(zlib.crc32(name.encode()))
        if len(spans) == 1:
            whole = torch.randn(self.shapes[name], generator=generator) * 0.02 + name.endswith(".weight")
        else:  # rows are overlapping windows on one run of numbers, which is far quicker to draw than a matrix
            rows, columns = self.shapes[name]
            numbers = torch.randn(rows * self.ROW_STEP + columns, generator=generator) * columns**-0.5
            whole = numbers.bfloat16().as_strided((rows, columns), (self.ROW_STEP, 1))
        return whole[tuple(slice(span.start, span.stop) for span in spans)]
