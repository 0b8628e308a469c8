"""Chooses a back end by name. The C++ extension and Triton are imported only by the back ends that need them."""

import torch

from shardline_kernels.cpu import native_is_built
from shardline_kernels.cuda.residence import Residence
from shardline_kernels.distributed import DistributedGroup
from shardline_kernels.ops import Backend
from shardline_kernels.reference import ReferenceBackend

GPU_BACKENDS = ("cuda", ReferenceBackend.name)
BACKENDS = ("cpu-avx512-bf16", "cpu-avx512-vnni", "cpu-avx512", "cpu-avx2", "cpu-portable", *GPU_BACKENDS)


def available_backends() -> list[str]:
    """What this machine's processor can run, the best first."""
    if not native_is_built():
        return [ReferenceBackend.name]
    from shardline_kernels.cpu import _native

    return [*(f"cpu-{name}" for name in _native.instruction_sets()), ReferenceBackend.name]


def open_backend(name: str, threads: int, spin: bool) -> Backend:
    """`spin` lets a waiting thread keep its core for a moment; it only pays when every thread has one."""
    if name == ReferenceBackend.name:
        return ReferenceBackend()
    from shardline_kernels.cpu.backend import CpuBackend

    return CpuBackend(name.removeprefix("cpu-"), threads, spin)


def open_gpu_backend(
    name: str, residence: Residence, dtype: torch.dtype, deterministic: bool, group: DistributedGroup | None
) -> Backend:
    if name == ReferenceBackend.name:
        from shardline_kernels.cuda.fallback import FallbackBackend

        return FallbackBackend(residence, dtype, group)
    from shardline_kernels.cuda.backend import CudaBackend

    return CudaBackend(residence, dtype, deterministic, group)
