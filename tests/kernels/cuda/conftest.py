"""These tests run on the GPU if there is one, and otherwise on CPU tensors in Triton's interpreter."""

import pytest
import torch

from shardline_kernels.cuda.kernels.launching import patch_interpreter

patch_interpreter()


@pytest.fixture
def poisoned_allocations():
    """In this mode torch.empty gives NaN, which shows any element that a kernel reads or returns unwritten."""
    before = torch.get_deterministic_debug_mode()
    torch.set_deterministic_debug_mode("warn")
    yield
    torch.set_deterministic_debug_mode(before)
