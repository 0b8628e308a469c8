"""These tests run on the GPU if there is one, and otherwise on CPU tensors in Triton's interpreter."""

import os

import pytest
import torch

if not torch.cuda.is_available():
    os.environ["TRITON_INTERPRET"] = "1"  # read when a kernel is defined, Triton's own included


@pytest.fixture
def poisoned_allocations():
    """In this mode torch.empty gives NaN, which shows any element that a kernel reads or returns unwritten."""
    before = torch.get_deterministic_debug_mode()
    torch.set_deterministic_debug_mode("warn")
    yield
    torch.set_deterministic_debug_mode(before)
