"""These tests run on the GPU if there is one, and otherwise on CPU tensors in Triton's interpreter."""

import os
from dataclasses import replace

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


@pytest.fixture(autouse=True)
def quicker_interpreter(monkeypatch):
    """It redoes each int32 operation in 64 bits, for an assertion that it then skips outside debug mode."""
    if not torch.cuda.is_available():
        from triton.runtime.interpreter import interpreter_builder as builder

        monkeypatch.setattr(builder, "options", replace(builder.options, sanitize_overflow=builder.options.debug))
