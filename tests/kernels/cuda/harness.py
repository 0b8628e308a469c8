"""Runs single CUDA ops, on the GPU or in the interpreter."""

import numpy as np
import pytest
import torch

from forms import FORMS, random_quantized, random_stack
from shardline_kernels.cuda.autotune import Autotuner
from shardline_kernels.cuda.device import Device
from shardline_kernels.cuda.kernels.batch import Bucket, DeviceBatch, fill
from shardline_kernels.cuda.kernels.layout import pack
from shardline_kernels.cuda.kernels.tiles import MAX_SPLIT_TILES, Target
from shardline_kernels.cuda.ops import CudaOps, PassResources
from shardline_kernels.ops import Batch
from shardline_kernels.quantized import Quantized
from shardline_kernels.reference import ReferenceOps

ON_GPU = torch.cuda.is_available()
DEVICE = "cuda" if ON_GPU else "cpu"
DTYPES = [torch.bfloat16, torch.float16, torch.float32]
SCHEMES = ["int4-32", "int4-64", "int4-128", "int8-32", "fp8-128"]
# Shared, so that a kernel that leaves one set spoils later tests.
COUNTERS = torch.zeros(MAX_SPLIT_TILES, dtype=torch.int32, device=DEVICE)

checked = [
    pytest.mark.usefixtures("poisoned_allocations"),
    pytest.mark.filterwarnings("ignore::RuntimeWarning"),  # the interpreter's numpy, on NaN
    pytest.mark.filterwarnings("ignore:.*[Dd]eterministic"),
]


def on_gpu(*cases):
    """Cases that are too large for the interpreter."""
    return list(cases) if ON_GPU else []


def target(dtype, deterministic=False):
    return Target(dtype, deterministic, *Device(0).activate() if ON_GPU else ((9, 0), 132, 232_448, 13000))


class Insisting(Autotuner):
    """Takes the named path wherever it is offered, and notes what was."""

    def __init__(self, path):
        super().__init__()
        self.path, self.offered = path, set()

    def run(self, key, paths, *inputs, examples=None):
        self.offered |= paths.keys()
        return paths.get(self.path, next(iter(paths.values())))(*inputs)


def cuda_ops(dtype, batch=None, deterministic=False, bucket=None, autotuner=None):
    batch = batch or Batch.alone([0])
    bucket = bucket or Bucket.for_batch(batch, deterministic)
    host = np.full(bucket.size, 1 << 30, dtype=np.int32)  # as a block or a row, far out of bounds
    fill(host, batch, bucket)
    view = DeviceBatch.view(torch.from_numpy(host).to(DEVICE), bucket, batch)
    resources = PassResources(
        target(dtype, deterministic), lambda tensor: tensor.to(DEVICE), torch.device(DEVICE), autotuner
    )
    resources.counters = COUNTERS
    return CudaOps(view, resources)


class RoundingOps(ReferenceOps):
    """For ops of several stages. Rounding between them is no error of a kernel's, and later stages magnify it."""

    def __init__(self, batch, dtype):
        super().__init__(batch)
        self._dtype = dtype

    def linear(self, x, matrix):
        return super().linear(x, matrix).to(self._dtype).float()

    def act_and_mul(self, gate_up, activation):
        return super().act_and_mul(gate_up, activation).to(self._dtype).float()


def random_weight(outputs, inputs, scheme, dtype):
    """Every code is as likely as any other, and scales vary in size and sign."""
    generator = torch.Generator().manual_seed(outputs * 100_003 + inputs)
    if scheme == "plain":
        return (torch.randn(outputs, inputs, generator=generator) / 8).to(dtype)
    if scheme == "stack":
        return random_stack(inputs, dtype or torch.bfloat16)
    if scheme in FORMS:
        return random_quantized(scheme, outputs, inputs)
    name, group = scheme.split("-")
    low, high = {"int4": (-8, 8), "int8": (-127, 128), "fp8": (-128, 127)}[name]
    values = torch.randint(low, high, (outputs, inputs), generator=generator, dtype=torch.int8)
    if name == "fp8":
        values = values.masked_fill(values == -1, 0).view(torch.float8_e4m3fn)  # 0xFF is NaN, as is 0x7F
    scales = torch.randn(outputs, -(-inputs // int(group)), generator=generator) / (4 * high)
    return Quantized(values, scales.half(), 4 if name == "int4" else 8, int(group))


def placed(weight, dtype, bias=None):
    matrix = pack(weight, bias, dtype)
    matrix.replace_tensors(lambda tensor: tensor.to(DEVICE))
    return matrix


def assert_near(ours, expected, dtype, roundings=1):
    """Each element is within some roundings to `dtype` of itself and its row's typical size, beside float32's error."""
    assert ours.shape == expected.shape
    size = expected.abs() + expected.square().mean(-1, keepdim=True).sqrt()
    allowed = size * (roundings * torch.finfo(dtype).eps / 2 + 2e-5)
    error = (ours.cpu().float() - expected).abs()
    assert (error <= allowed).all(), f"errors reach {(error / allowed).nan_to_num(torch.inf).max():.3g} times the limit"
