"""The matrices and the attention of the back end for older GPUs."""

import pytest
import torch
from torch.utils._python_dispatch import TorchDispatchMode

from batches import make_batch, random
from forms import FORMS, same
from shardline_kernels.cuda import fallback
from shardline_kernels.cuda.device import Device, EmulatedDevice
from shardline_kernels.cuda.fallback import FallbackBackend, FallbackOps
from shardline_kernels.cuda.offloader import WeightOffloader
from shardline_kernels.ops import Batch
from shardline_kernels.reference import ReferenceOps
from tests.kernels.cuda.harness import DEVICE, ON_GPU, assert_near, random_weight

F16 = torch.float16


@pytest.mark.parametrize("scheme", ["int4-32", "int8-32", "fp8-128", *FORMS, "stack"])
@pytest.mark.parametrize("inputs", [256, 301])
def test_every_form_is_multiplied_and_comes_back_as_it_was(scheme, inputs):
    offloader = WeightOffloader((Device if ON_GPU else EmulatedDevice)(0))
    backend, weight = FallbackBackend(offloader, F16, None), random_weight(9, inputs, scheme, F16)
    matrix, x = backend.pack(weight), random(3, inputs).half().float()
    offloader.enter()
    ours = FallbackOps(Batch.alone([0]), offloader, F16).linear(x.to(DEVICE), matrix)
    assert_near(ours, x @ weight.dequantize().half().float().T, F16)
    assert same(backend.unpack(matrix)[0], weight)
    if scheme == "int4-32":
        assert matrix.nbytes < 0.6 * 9 * inputs


def fallback_ops(batch):
    return FallbackOps(batch, WeightOffloader((Device if ON_GPU else EmulatedDevice)(0)), F16)


@pytest.mark.parametrize(
    "scoring",
    [(0,), (1,), (50,), (45, True, 2.0), (9, False, 0.0, random(6)), (9, False, 0.0, None, True)],
    ids=["all", "1", "50", "chunks", "sinks", "bidirectional"],
)
@pytest.mark.parametrize("poisoned", [None, 0, 1], ids=["clean", "key", "value"])
def test_attention_over_runs_of_keys_matches_the_reference(monkeypatch, scoring, poisoned):
    monkeypatch.setattr(fallback, "KEYS_AT_ONCE", 37)
    monkeypatch.setattr(fallback, "SCORES_AT_ONCE", 37 * 6 * 11)
    batch = make_batch([(70, 40, [9, 3, 5, 1, 7, 2, 8]), (99, 1, [6, 10, 11, 12, 13, 14, 4]), (0, 3, [0])])
    batch = batch._replace(horizons=batch.positions.copy())
    batch.horizons[5:30] = 99
    q, cache = random(44, 6 * 8), random(2, 15 * 16, 1, 8).half().repeat(1, 1, 2, 1)
    cache[:, :, 1] *= -0.5 if poisoned is None else 1
    if poisoned is not None:
        cache[poisoned, 2 * 16 + 5, :, 3] = torch.nan  # position 85 of the first sequence
    ours = fallback_ops(batch).attention(q.to(DEVICE), cache.to(DEVICE), 0.3, *scoring).cpu()
    torch.testing.assert_close(ours, ReferenceOps(batch).attention(q, cache, 0.3, *scoring), equal_nan=True)


class LargestTensor(TorchDispatchMode):
    nbytes = 0

    def __torch_dispatch__(self, function, types, args=(), kwargs=None):
        result = function(*args, **kwargs or {})
        if isinstance(result, torch.Tensor) and not function.is_view:
            self.nbytes = max(self.nbytes, result.nbytes)
        return result


@pytest.mark.parametrize("rows", [1, 512])
def test_attention_takes_no_more_memory_for_a_longer_context(rows):
    def largest(length):
        ops = fallback_ops(make_batch([(length - rows, rows, [0] * (length // 16))]))
        q, cache = torch.zeros(rows, 2 * 16, device=DEVICE), torch.zeros(2, 16, 1, 16, dtype=F16, device=DEVICE)
        with LargestTensor() as mode:
            ops.attention(q, cache, 1.0)
        return mode.nbytes

    assert largest(65_536) == largest(8192)
