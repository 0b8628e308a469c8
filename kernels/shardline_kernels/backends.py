"""Chooses a back end by name. The C++ extension and Triton are imported only by the back ends that need them."""

import torch

from shardline_kernels.cpu import native_is_built
from shardline_kernels.cuda.offloader import WeightOffloader
from shardline_kernels.distributed.group import DistributedGroup
from shardline_kernels.ops import Backend
from shardline_kernels.reference import ReferenceBackend

INSTRUCTION_SETS = ("avx512-amx", "avx512-bf16", "avx512-vnni", "avx512", "avx2", "arm-i8mm", "arm-dotprod", "portable")
BACKENDS = (*(f"cpu-{name}" for name in INSTRUCTION_SETS), "cuda", "reference")


def available_backends() -> list[str]:
    """Lists the back ends that this machine's CPU can run, the best first."""
    if not native_is_built():
        return [ReferenceBackend.name]
    from shardline_kernels.cpu import _native

    return [*(f"cpu-{name}" for name in _native.instruction_sets()), ReferenceBackend.name]


def open_backend(name: str, threads: int, spin: bool) -> Backend:
    """Opens a CPU back end. `spin` makes idle threads busy-wait briefly, which pays only if each has a core."""
    if name == ReferenceBackend.name:
        return ReferenceBackend()
    from shardline_kernels.cpu.backend import CpuBackend

    return CpuBackend(name.removeprefix("cpu-"), threads, spin)


def open_gpu_backend(
    name: str,
    offloader: WeightOffloader,
    dtype: torch.dtype,
    deterministic: bool,
    group: DistributedGroup | None,
    pdl: bool = True,
) -> Backend:
    if name == ReferenceBackend.name:
        from shardline_kernels.cuda.fallback import FallbackBackend

        return FallbackBackend(offloader, dtype, group)
    from shardline_kernels.cuda.backend import CudaBackend

    return CudaBackend(offloader, dtype, deterministic, group, pdl)
