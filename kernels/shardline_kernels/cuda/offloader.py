"""Tracks the weights that a back end keeps on its GPU, and offloads them to the host while another shard serves."""

import threading
from collections.abc import Callable, Sequence
from typing import Protocol, TypeVar
from weakref import WeakKeyDictionary

import torch
from torch import Tensor

from shardline_kernels.cuda.device import Device

ALIGNMENT = 256  # bytes, of each tensor in a stack


class Movable(Protocol):
    """A matrix whose tensors the offloader can move."""

    def replace_tensors(self, change: Callable[[Tensor], Tensor]) -> None:
        """Passes each of its tensors through `change`, always in the same order."""


Held = TypeVar("Held", bound=Movable)


class WeightOffloader:
    """Keeps its matrices on the device between `enter` and `leave`, and on the host otherwise."""

    def __init__(self, device: Device) -> None:
        self.device = device
        self._entered = False
        self._loading = False
        self._matrices: WeakKeyDictionary[Movable, object] = WeakKeyDictionary()  # each one's stack, or None
        self._lock = threading.Lock()
        self._copies: dict[Tensor, Tensor] = {}

    def hold(self, matrix: Held) -> Held:
        """Registers a matrix, from any thread. It moves to the device now during a load, or at `enter` or `settle`."""
        with self._lock:
            self._matrices[matrix] = None
        if self._loading:
            matrix.replace_tensors(lambda tensor: tensor.to(self.device.place))
        return matrix

    def stack(self, matrices: Sequence[Movable]) -> None:
        """Makes these matrices share one allocation on the device, in this order.

        torch rounds an allocation of a few megabytes up by as much as a tenth, and a model can have 10,000 of them.
        """
        stack = object()
        with self._lock:
            for matrix in matrices:
                del self._matrices[matrix]
                self._matrices[matrix] = stack
        if self._loading:
            _gather(matrices, self.device.place)

    def copy_of(self, tensor: Tensor) -> Tensor:
        """Returns a host tensor's contiguous copy on the device, which keeps its address until `leave`."""
        if tensor not in self._copies:
            self._copies[tensor] = tensor.to(self.device.place, copy=True).contiguous()
        return self._copies[tensor]

    def enter(self) -> None:
        self.device.activate()
        self._entered = self._loading = True
        self._move_in()

    def settle(self) -> None:
        """Ends the load before a recording. Later matrices wait on the host, so that their copies delay no step."""
        self._loading = False
        self._move_in()

    def leave(self, keep: bool) -> None:
        """Returns the memory to the driver. With `keep` the matrices go to host memory, and otherwise are lost."""
        if not self._entered:
            return
        self.device.release()  # no graph or queued kernel may outlive the addresses that it reads
        self._entered = self._loading = False
        self._copies.clear()
        for matrix, _ in self._held():
            matrix.replace_tensors(lambda tensor: tensor.to("cpu" if keep else "meta"))
        self.device.release()

    def _held(self) -> list[tuple[Movable, object]]:
        with self._lock:
            return list(self._matrices.items())

    def _move_in(self) -> None:
        stacks: dict[object, list[Movable]] = {}
        for matrix, stack in self._held():
            stacks.setdefault(stack, []).append(matrix)
        for matrix in stacks.pop(None, []):
            matrix.replace_tensors(lambda tensor: tensor.to(self.device.place))
        for matrices in stacks.values():
            _gather(matrices, self.device.place)


def _gather(matrices: Sequence[Movable], place: torch.device) -> None:
    """Copies their tensors into one allocation, unless they are in one there already."""
    tensors: list[Tensor] = []

    def note(tensor: Tensor) -> Tensor:
        tensors.append(tensor)
        return tensor

    for matrix in matrices:
        matrix.replace_tensors(note)
    first = tensors[0].untyped_storage()
    if first.device == place and all(tensor.untyped_storage() is first for tensor in tensors):
        return
    sizes = [tensor.nbytes + -tensor.nbytes % ALIGNMENT for tensor in tensors]
    slots = iter(torch.empty(sum(sizes), dtype=torch.uint8, device=place).split(sizes))
    for matrix in matrices:
        matrix.replace_tensors(lambda old: next(slots)[: old.nbytes].view(old.dtype).view(old.shape).copy_(old))
