"""Chooses a back end by name."""

from shardline_kernels.cpu import native_is_built
from shardline_kernels.ops import Backend
from shardline_kernels.reference import ReferenceBackend

BACKENDS = ("cpu-avx512-bf16", "cpu-avx512-vnni", "cpu-avx512", "cpu-avx2", "cpu-portable", ReferenceBackend.name)


def available_backends() -> list[str]:
    """What this machine can run, the best first."""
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
