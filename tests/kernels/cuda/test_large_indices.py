"""Tensors past 2^31 elements. In the interpreter they are lazily mapped, and only their ends are touched."""

import math
import mmap
from dataclasses import replace

import pytest
import torch
from triton.runtime.jit import KernelInterface

from batches import make_batch, random
from shardline_kernels.cuda.kernels.dequantize import dequantize
from shardline_kernels.cuda.kernels.layout import DeviceMatrix, new_cache
from shardline_kernels.ops import Batch
from tests.kernels.cuda.harness import DEVICE, ON_GPU, cuda_ops, placed, random_weight

F16 = torch.float16
NO_RESERVE = 0x4000  # mmap.MAP_NORESERVE, from Python 3.13


def huge(*shape, dtype=F16):
    """Zeros, with as many again before them in the interpreter, so that a wrapped index is wrong but harmless."""
    size = math.prod(shape) * dtype.itemsize
    if ON_GPU:
        return torch.zeros(shape, dtype=dtype, device=DEVICE)
    mapping = mmap.mmap(-1, 2 * size, mmap.MAP_PRIVATE | mmap.MAP_ANONYMOUS | NO_RESERVE)
    return torch.frombuffer(mapping, dtype=dtype, offset=size).view(shape)


def test_the_last_blocks_of_a_huge_cache_are_written_and_read():
    blocks, qkv, rope = 2**31 // (2 * 2 * 16 * 64) + 3, random(3, 8 * 64).to(DEVICE, F16), random(18, 64)

    def run(cache):
        last = len(cache) - 1
        ops = cuda_ops(F16, make_batch([(15, 2, [last, last - 1]), (0, 1, [last - 2])]))
        return ops.attention(ops.store_kv(qkv, rope, cache), cache, 0.1), cache[-3:]

    expected = run(new_cache(3, 2, 64, F16, DEVICE).zero_())
    assert all(map(torch.equal, run(huge(blocks, 2, 2, 16, 64)), expected))


def test_the_last_row_of_huge_activations_is_selected():
    x = huge(2**21 + 1, 1024)
    x[-1] = 3
    ops = cuda_ops(F16)
    ops._batch.logit_rows[0] = 2**21  # a batch of so many tokens would take long to build
    assert (ops.select(x) == 3).all()


@pytest.fixture
def last_programs_only(monkeypatch):
    """The interpreter takes milliseconds over each program, so it is given just the last of a long axis."""
    if ON_GPU:
        return
    from triton.runtime.interpreter import interpreter_builder as builder

    def launch(kernel, grid):
        skipped = [size - 1 if size > 64 else 0 for size in (*grid, 1, 1)[:3]]
        index = type(builder).set_grid_idx

        def run(*args, **kwargs):
            with monkeypatch.context() as patch:
                patch.setattr(builder, "set_grid_dim", lambda *_: setattr(builder, "grid_dim", (*grid, 1, 1)[:3]))
                patch.setattr(builder, "set_grid_idx", lambda *at: index(builder, *map(int.__add__, at, skipped)))
                kernel.run(*args, grid=tuple(map(int.__sub__, grid, skipped)), warmup=False, **kwargs)

        return run

    monkeypatch.setattr(KernelInterface, "__getitem__", launch)


@pytest.mark.usefixtures("last_programs_only")
@pytest.mark.parametrize("scheme", ["plain", "int4-32", "int8-32"])
def test_the_last_outputs_of_a_huge_matrix_are_read(scheme):
    [small] = placed(random_weight(128, 256, scheme, F16), F16).parts
    copies = 2**31 // small.data.numel() + 1
    large = replace(small, outputs=128 * copies)
    for name in ("data", "scales"):
        if (part := getattr(small, name)) is not None:
            setattr(large, name, huge(copies * len(part), *part.shape[1:], dtype=part.dtype))
            getattr(large, name)[-len(part) :] = part

    ops, whole, end = (
        cuda_ops(F16, Batch.alone([large.outputs - 1]), True),
        DeviceMatrix([large]),
        DeviceMatrix([small]),
    )
    assert torch.equal(ops.embed(whole, 0), ops.embed(end, large.outputs - 128))
    x = random(1, 256).to(DEVICE, F16)
    torch.testing.assert_close(ops.logits(x, whole)[:, -128:], ops.logits(x, end), atol=1e-4, rtol=1e-4)

    if scheme != "plain":
        slabs = x.new_empty(2, 64, 256)
        for slab, matrix in zip(slabs, (small, large), strict=True):
            dequantize(matrix, len(matrix.data) - 1, slab)
        assert torch.equal(*slabs)


@pytest.mark.usefixtures("last_programs_only")
def test_the_last_row_of_huge_activations_is_multiplied_and_gated():
    ops, matrix = cuda_ops(F16, deterministic=True), placed(random_weight(3, 256, "plain", F16), F16)
    x, last = huge(2**23 + 1, 256), random(1, 256).to(DEVICE, F16)
    x[-1:] = last
    assert torch.equal(ops.linear(x, matrix)[-1:], ops.linear(last, matrix))
    assert torch.equal(ops.act_and_mul(x, "silu")[-1:], ops.act_and_mul(last, "silu"))
