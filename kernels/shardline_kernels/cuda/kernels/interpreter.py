"""Repairs to Triton's interpreter, which runs the kernels on a machine with no GPU. They last for the process."""

from dataclasses import replace
from functools import cache
from typing import Any

import triton


@cache
def mend_interpreter() -> None:
    """Does nothing unless TRITON_INTERPRET is set."""
    if not triton.knobs.runtime.interpret:
        return
    from triton.runtime import interpreter

    # It redoes each int32 operation in 64 bits, for an assertion that it then skips outside debug mode.
    builder = interpreter.interpreter_builder
    builder.options = replace(builder.options, sanitize_overflow=builder.options.debug)

    patch_language, patched = interpreter._patch_lang, set()

    def patch_once(function: Any) -> Any:
        """It would patch the whole language at every call of a kernel or of a function within one."""
        if function.__module__ not in patched:
            patched.add(function.__module__)
            patch_language(function)
            # Triton 3.6 takes int() of a loop's bound, an array, which numpy 2.4 refuses.
            triton.language.tensor.__index__ = lambda self: int(self.handle.data.item())
        return interpreter._LangPatchScope()

    interpreter._patch_lang = patch_once
