"""Checks and reads the tensors of one quantized module, in any library's layout."""

import numpy as np
import torch
from numpy.typing import NDArray
from torch import Tensor

from shardline_core.errors import SetupError
from shardline_workers.checkpoints.formats.checkpoint import Checkpoint
from shardline_workers.checkpoints.packed.packing import Packing


class ModuleTensors:
    """Holds one module's `tensors`, which are named by suffix, and the input width that the config gives it."""

    bits = 4  # of a packed field

    def __init__(self, tensors: Checkpoint, inputs: int, packing: Packing) -> None:
        self.tensors, self.inputs, self.packing = tensors, inputs, packing

    def has(self, name: str) -> bool:
        return name in self.tensors.tensors

    def whole(self, name: str) -> Tensor:
        return self.tensors.read(name, range((*self.tensors.tensors[name].shape, 1)[0]))

    def shape(self, name: str) -> tuple[int, ...]:
        if not self.has(name):
            raise SetupError(f"{self.tensors.what}.{name} is missing, and a {self.packing.name} matrix needs it.")
        return self.tensors.tensors[name].shape

    def expect(self, name: str, dtypes: tuple[str, ...], *shapes: tuple[int, ...]) -> int:
        """Checks a tensor's dtype and shape, and returns which of `shapes` it has."""
        shape, dtype = self.shape(name), self.tensors.tensors[name].dtype
        if dtype not in dtypes:
            raise SetupError(f"{self.tensors.what}.{name} is {dtype}; it must be {' or '.join(dtypes)}.")
        if shape not in shapes or 0 in shape:
            raise SetupError(
                f"{self.tensors.what}.{name} has the shape {list(shape)}; the config calls for {list(shapes[0])}."
            )
        return shapes.index(shape)

    def fields(self, words: Tensor) -> NDArray[np.uint8]:
        """Unpacks each row of words into a byte for each value, starting from the low bits."""
        octets = words.contiguous().numpy().view(np.uint8)
        if self.bits == 8:
            return octets
        pairs = octets.astype(np.uint16)
        pairs |= pairs << np.uint16(4)
        pairs &= np.uint16(0x0F0F)
        return pairs.view(np.uint8)

    def signed(self, fields: NDArray[np.uint8]) -> Tensor:
        return torch.from_numpy(np.subtract(fields, np.uint8(1 << self.bits - 1), order="C").view(np.int8))
