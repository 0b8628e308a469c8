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
def mended_interpreter(monkeypatch):
    if torch.cuda.is_available():
        return
    import triton
    from triton.runtime import interpreter

    # It redoes each int32 operation in 64 bits, for an assertion that it then skips outside debug mode.
    builder = interpreter.interpreter_builder
    monkeypatch.setattr(builder, "options", replace(builder.options, sanitize_overflow=builder.options.debug))

    if triton.__version__.startswith("3.6."):  # it takes int() of a loop's bound, an array, which numpy 2.4 refuses
        patch = interpreter._patch_lang_tensor

        def patch_index_too(tensor, scope):
            patch(tensor, scope)
            scope.set_attr(tensor, "__index__", lambda self: int(self.handle.data.item()))

        monkeypatch.setattr(interpreter, "_patch_lang_tensor", patch_index_too)
