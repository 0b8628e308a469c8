"""These tests run on this machine's GPUs, or on two stand-ins if it has none. They need no Ray and no download."""

import pytest
import torch

from shardline_kernels.gpu import describe_gpu, local_gpu_ids, select_gpu


@pytest.fixture(autouse=True)
def gpu(monkeypatch):
    """The first."""
    if not torch.cuda.is_available():
        monkeypatch.setenv("SHARDLINE_EMULATED_GPUS", "2")
    select_gpu(first := local_gpu_ids()[0])
    return describe_gpu(first)
