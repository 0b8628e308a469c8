"""What a back end keeps on its GPU, and moves off it while another shard serves."""

from typing import Protocol, TypeVar

import torch
from torch import Tensor

from shardline_kernels.cuda.device import Device, Properties


class Movable(Protocol):
    def move_to(self, device: torch.device | str) -> None: ...


Held = TypeVar("Held", bound=Movable)


class Residence:
    properties: Properties  # once entered

    def __init__(self, device: Device) -> None:
        self.device = device
        self._entered = False
        self._matrices: list[Movable] = []
        self._copies: dict[Tensor, Tensor] = {}

    def hold(self, matrix: Held) -> Held:
        """It is on the device between `enter` and `leave`."""
        self._matrices.append(matrix)
        if self._entered:
            matrix.move_to(self.device.place)
        return matrix

    def copy_of(self, tensor: Tensor) -> Tensor:
        """A host tensor's copy on the device, which keeps its address until `leave`."""
        if tensor not in self._copies:
            self._copies[tensor] = tensor.to(self.device.place, copy=True)
        return self._copies[tensor]

    def enter(self) -> None:
        self.properties = self.device.activate()
        self._entered = True
        for matrix in self._matrices:
            matrix.move_to(self.device.place)

    def leave(self, keep: bool) -> None:
        """Returns the memory to the driver. With `keep` the matrices go to host memory, and otherwise are lost."""
        if not self._entered:
            return
        self.device.release()  # no graph or queued kernel may outlive the addresses that it reads
        self._entered = False
        self._copies.clear()
        for matrix in self._matrices:
            matrix.move_to("cpu" if keep else "meta")
        self.device.release()
