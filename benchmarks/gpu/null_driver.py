"""A GPU that does nothing, so that what is left of a step is the host's work. It needs a process with no interpreter.

Triton compiles, specializes and looks up kernels as it does for a real GPU, and only the last call into the driver is
left out. Tensors are in host memory, and their values mean nothing.
"""

import contextlib
import os
from collections.abc import Callable, Iterator, Sequence
from typing import Any
from unittest import mock

import numpy as np
import torch
import triton
from torch import Tensor
from triton.backends.compiler import GPUTarget

from shardline_kernels.cuda.device import Arrays, EmulatedDevice, Properties
from shardline_kernels.ops import Limits

CUDA_VERSION = 13000
GPUS = {  # by compute capability: A100, A10, L40S, H100, B200 and RTX 5090
    number: Properties(divmod(number, 10), processors, shared_memory, CUDA_VERSION)
    for number, processors, shared_memory in [
        (80, 108, 166_912),
        (86, 84, 101_376),
        (89, 142, 101_376),
        (90, 132, 232_448),
        (100, 148, 232_448),
        (120, 170, 101_376),
    ]
}


class NullDriver:
    """As much of Triton's driver as compiling and launching need. It counts launches."""

    def __init__(self, gpu: int) -> None:
        self.gpu, self.launches, self.utils = gpu, 0, self

    def get_current_device(self) -> int:
        return self.gpu

    def get_current_stream(self, device: int) -> int:
        return 0

    def get_current_target(self) -> GPUTarget:
        return GPUTarget("cuda", self.gpu, 32)

    def get_device_properties(self, device: int) -> dict[str, int]:
        return {"max_shared_mem": GPUS[self.gpu].shared_memory}

    def load_binary(self, *_: object) -> tuple[int, ...]:
        """A module, a function, its registers, its spills and the most threads that it takes."""
        return 1, 1, 0, 0, 1024

    def unload_module(self, module: int) -> None:
        pass

    def launcher_cls(self, *_: object) -> Callable[..., None]:
        return self._launch

    def _launch(self, *_: object) -> None:
        self.launches += 1


class NullDevice(EmulatedDevice):
    """A graph's replay is one launch."""

    model = "No GPU"

    def __init__(self, driver: NullDriver) -> None:
        super().__init__(0)
        self._driver = driver

    def activate(self) -> Properties:
        return GPUS[self._driver.gpu]

    def warmup_limits(self, limits: Limits) -> Limits:
        return limits

    def staging(self, size: int, dtype: torch.dtype) -> Tensor:
        return torch.empty(size, dtype=dtype)

    def download(self, tensors: Sequence[Tensor]) -> Callable[[], Arrays]:
        """All ones, which a sampler reads as finite logits and as token 1."""
        arrays: list[Any] = [np.ones_like(tensor.numpy()) for tensor in tensors]
        return lambda: arrays

    def capture(self, work: Callable[[], None]) -> Callable[[], None]:
        work()
        return self._driver.launcher_cls()


@contextlib.contextmanager
def null_gpu(gpu: int = 90) -> Iterator[NullDriver]:
    """Runners that are made meanwhile get the null device."""
    driver = NullDriver(gpu)
    triton.runtime.driver.set_active(driver)
    with (
        mock.patch.dict(os.environ, SHARDLINE_EMULATED_GPUS="1"),  # for planning. It is too late for the interpreter
        mock.patch("shardline_workers.engine.model_runner.open_device", lambda: NullDevice(driver)),
        mock.patch("shardline_kernels.cuda.linear._multiply_dense", lambda *_: driver.launcher_cls()()),
        mock.patch("shardline_kernels.cuda.kernels.scaled_mm._scaled_mm", lambda *_, fast: driver.launcher_cls()()),
        mock.patch.object(Tensor, "isfinite", lambda logits: torch.ones_like(logits, dtype=torch.bool)),
    ):
        yield driver
