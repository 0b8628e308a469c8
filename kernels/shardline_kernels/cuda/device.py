"""Wraps every call that a rank makes into CUDA's runtime, and emulates them on a machine with no GPU.

All work but copies of KV blocks goes to the default stream, and so runs in the order in which it was queued.
"""

import contextlib
import ctypes
import time
from collections.abc import Callable, Iterator, Sequence
from typing import Any, NamedTuple

import torch
from numpy.typing import NDArray
from torch import Tensor

from shardline_kernels.gpu import EMULATED_BYTES, EMULATED_NAME, emulated_gpus, selected_gpu
from shardline_kernels.ops import Limits

Arrays = list[NDArray[Any]]

CYCLES_PER_SECOND = 2e9  # about a GPU's fastest clock


class Properties(NamedTuple):
    """The facts about a GPU that decide the kernels' tiles and launches."""

    capability: tuple[int, int]
    processors: int
    shared_memory: int  # bytes that one block may opt in to
    driver: int  # the CUDA version that it has, such as 12030 for 12.3


class Device:
    """A rank's GPU. Making one does not touch the hardware."""

    emulated = False

    def __init__(self, index: int) -> None:
        self.name = f"cuda:{index}"
        self.place = torch.device("cuda", index)  # where its tensors live
        self._graphs: list[torch.cuda.CUDAGraph] = []
        self._stream: torch.cuda.Stream | None = None
        self._side_stream: torch.cuda.Stream | None = None

    @property
    def model(self) -> str:
        """Returns the GPU's name, such as NVIDIA H100 80GB HBM3."""
        return torch.cuda.get_device_name(self.place)

    def activate(self) -> Properties:
        """Makes it the calling thread's device."""
        torch.cuda.set_device(self.place)
        found: Any = torch.cuda.get_device_properties(self.place)  # its stub lacks the last field
        ctypes.CDLL("libcuda.so.1").cuDriverGetVersion(ctypes.byref(driver := ctypes.c_int()))
        sizes = found.multi_processor_count, found.shared_memory_per_block_optin
        return Properties((found.major, found.minor), *sizes, driver.value)

    def memory(self) -> tuple[int, int]:
        """Returns the free and total bytes, as the driver counts them. What torch has cached is not free."""
        torch.cuda.synchronize(self.place)
        return torch.cuda.mem_get_info(self.place)

    def warmup_limits(self, limits: Limits) -> Limits:
        """Returns the largest step to run in warmup, which compiles kernels and measures memory."""
        return limits

    def staging(self, size: int, dtype: torch.dtype) -> Tensor:
        """Allocates pinned memory for one non-blocking copy to the device."""
        # torch caches pinned blocks, and hands one out again only after the events of its copies have passed.
        return torch.empty(size, dtype=dtype, pin_memory=True)

    def download(self, tensors: Sequence[Tensor]) -> Callable[[], Arrays]:
        """Queues copies to the host. The result waits for them, and for nothing that was queued later."""
        copies = [tensor.to("cpu", non_blocking=True) for tensor in tensors]  # torch pins these
        done = torch.cuda.Event()
        done.record()

        def wait() -> Arrays:
            done.synchronize()
            return [copy.numpy() for copy in copies]

        return wait

    @contextlib.contextmanager
    def beside(self) -> Iterator[None]:
        """Queues this thread's work on a side stream, after all that steps have queued so far, and waits for it."""
        with torch.cuda.device(self.place):
            stream = self._side_stream = self._side_stream or torch.cuda.Stream(self.place)
            stream.wait_stream(torch.cuda.default_stream(self.place))
            try:
                with torch.cuda.stream(stream):
                    yield
            finally:
                done = torch.cuda.Event(blocking=True)  # so that the wait does not spin on a core
                done.record(stream)
                done.synchronize()

    def capture(self, work: Callable[[], None]) -> Callable[[], None]:
        """Captures what `work` queues in a CUDA graph, and returns the function that replays it.

        All graphs share one memory pool, which is safe because none leaves a result there.
        """
        stream = self._stream = self._stream or torch.cuda.Stream(self.place)
        stream.wait_stream(torch.cuda.current_stream())
        with torch.cuda.stream(stream):
            work()  # loads the kernels and gives cuBLAS its workspace for this stream, which a capture must not do
        graph, pool = torch.cuda.CUDAGraph(), self._graphs[0].pool() if self._graphs else None
        self._graphs.append(graph)
        # It synchronizes first. thread_local lets NCCL's watchdog thread query its events meanwhile.
        with torch.cuda.graph(graph, pool, stream, capture_error_mode="thread_local"):
            work()
        return graph.replay

    def time(self, work: Callable[[], object]) -> float:
        """Returns the device's seconds for what `work` queues, without the host's. It may run `work` twice."""
        began = time.perf_counter()
        work()
        # The device idles for twice as long as that took to queue, so that it then finds all of the work waiting.
        torch.cuda._sleep(int(2 * min(time.perf_counter() - began, 0.1) * CYCLES_PER_SECOND))
        start, end = torch.cuda.Event(enable_timing=True), torch.cuda.Event(enable_timing=True)
        start.record()
        work()
        end.record()
        end.synchronize()
        return float(start.elapsed_time(end)) / 1e3

    def trim(self) -> None:
        """Waits for all work, and gives the driver whatever memory no tensor or graph holds."""
        torch.cuda.synchronize(self.place)
        torch.cuda.empty_cache()

    def release(self) -> None:
        """Waits for all work, destroys the graphs, and gives the driver whatever memory no tensor holds."""
        torch.cuda.synchronize(self.place)
        while self._graphs:
            self._graphs.pop().reset()  # also if a traceback still refers to it
        torch._C._cuda_clearCublasWorkspaces()  # only now, since the graphs used them
        torch.cuda.empty_cache()


class EmulatedDevice(Device):
    """Emulates a GPU with CPU tensors. As with a graph, a replay sees nothing of a step but its fixed buffers."""

    emulated = True
    model = EMULATED_NAME

    def __init__(self, index: int) -> None:
        super().__init__(index)
        self.place, self._releases = torch.device("cpu"), 0

    def activate(self) -> Properties:
        return Properties((8, 0), 2, 166_912, 0)

    def memory(self) -> tuple[int, int]:
        return EMULATED_BYTES // 2, EMULATED_BYTES

    def warmup_limits(self, limits: Limits) -> Limits:
        return Limits(1, 1, 1)  # the interpreter is slow, and compiles nothing

    def staging(self, size: int, dtype: torch.dtype) -> Tensor:
        return torch.full((size * dtype.itemsize,), 0x7F, dtype=torch.uint8).view(dtype)  # reused memory is not zeros

    def download(self, tensors: Sequence[Tensor]) -> Callable[[], Arrays]:
        copies = [tensor.clone().numpy() for tensor in tensors]
        return lambda: copies

    @contextlib.contextmanager
    def beside(self) -> Iterator[None]:
        yield

    def capture(self, work: Callable[[], None]) -> Callable[[], None]:
        releases = self._releases

        def replay() -> None:
            if releases != self._releases:
                raise RuntimeError("a graph was replayed after the device had released it")
            work()

        return replay

    def time(self, work: Callable[[], object]) -> float:
        began = time.perf_counter()
        work()
        return time.perf_counter() - began

    def trim(self) -> None:
        pass

    def release(self) -> None:
        self._releases += 1


def open_device() -> Device:
    """Returns the GPU that this process has selected."""
    return (EmulatedDevice if emulated_gpus() else Device)(selected_gpu())


def upload(device: Device, array: NDArray[Any]) -> Tensor:
    """Copies an array to the device through pinned memory. Any other copy would wait for all queued work."""
    source = torch.from_numpy(array)
    staged = device.staging(array.size, source.dtype).view(source.shape)
    staged.numpy()[...] = array
    return staged.to(device.place, non_blocking=True)
