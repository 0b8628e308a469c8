"""Programmatic dependent launch (PDL) lets a kernel start before the one ahead of it ends. Only Hopper uses it.

A decode step is hundreds of kernels of a few microseconds each. Launched with `launch_pdl=target.use_pdl`, a kernel
starts once every program of the one before has called `pdl_trigger`. Until it calls `pdl_wait` it may read only what
no kernel writes: weights, and the batch's integers other than its tokens. At least one of its programs must call
that, since the next kernel's wait stands for all the earlier ones, and never inside a loop, whose loads Triton
issues ahead of it.
"""

import triton
import triton.language as tl
from triton.language.extra.cuda import gdc_launch_dependents, gdc_wait
from triton.language.target_info import cuda_capability_geq

from shardline_kernels.cuda.kernels.precision import INTERPRETED

PREFETCH = tl.constexpr(
    "{ .reg .pred p; setp.gt.s32 p, $2, 0; @p cp.async.bulk.prefetch.L2.global [$1], $2; mov.b32 $0, 0; }"
)


@triton.constexpr_function
def has_pdl() -> bool:
    return not INTERPRETED and bool(cuda_capability_geq(9)) and not cuda_capability_geq(10)


@triton.jit
def pdl_trigger() -> None:
    if has_pdl():
        gdc_launch_dependents()


@triton.jit
def pdl_wait() -> None:
    if has_pdl():
        gdc_wait()


@triton.jit
def pdl_wait_if_first() -> None:
    """Ends a program that has no work. The grid's first one waits all the same, in case no other does."""
    if tl.program_id(0) + tl.program_id(1) == 0:
        pdl_wait()


@triton.jit
def pdl_trigger_and_wait() -> None:
    """Begins a short kernel, which has nothing to do before its inputs are ready."""
    pdl_trigger()
    pdl_wait()


@triton.jit
def prefetch(places: tl.tensor, counts: tl.tensor) -> None:
    """Prefetches that many elements at each address into L2. Addresses and sizes must be multiples of 16 bytes."""
    if has_pdl():
        sizes = counts * (places.dtype.element_ty.primitive_bitwidth // 8)
        tl.inline_asm_elementwise(PREFETCH, "=r,l,r", [places.to(tl.int64), sizes], tl.int32, is_pure=False, pack=1)
