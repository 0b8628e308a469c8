"""Launches kernels, only compiles them, or prepares Triton's interpreter to run them with no GPU.

A pass over meta tensors reaches the same kernel variants as a real one, and needs neither the GPU's memory nor its
time. That is how weights that are still in host memory get their kernels while other weights serve.
"""

import contextvars
from collections.abc import Callable
from concurrent.futures import ThreadPoolExecutor
from dataclasses import replace
from functools import cache, partial
from typing import Any

import triton
from torch import Tensor


class Kernel:
    """Decorates a `triton.jit` function that the host launches. If its first argument is meta, it only compiles."""

    def __init__(self, function: Any) -> None:
        self.function = function

    def __getitem__(self, grid: tuple[int, ...]) -> Callable[..., None]:
        return partial(self._launch, grid)

    def _launch(self, grid: tuple[int, ...], first: Tensor, *arguments: object, **options: object) -> None:
        if first.is_meta:
            self.function.run(first, *arguments, grid=grid, warmup=True, **options)
        else:
            self.function[grid](first, *arguments, **options)


def compile_all(work: Callable[[], object], threads: int) -> None:
    """Runs `work`, which launches kernels on meta tensors, and compiles them on that many threads."""

    def run() -> None:
        with ThreadPoolExecutor(threads) as pool:
            with triton.AsyncCompileMode(pool) as mode:
                work()
            list(pool.map(_build_launcher, mode.future_kernels.values()))

    contextvars.copy_context().run(run)  # after an error Triton would leave its mode on


def _build_launcher(compiling: Any) -> None:
    """Builds a kernel's launcher now, because Triton 3.6 would run a C compiler at the first launch."""
    kernel = compiling.result()
    triton.runtime.driver.active.launcher_cls(kernel.src, kernel.metadata)


@cache
def patch_interpreter() -> None:
    """Patches Triton's interpreter for the life of the process. It does nothing unless TRITON_INTERPRET is set."""
    if not triton.knobs.runtime.interpret:
        return
    from triton.runtime import interpreter

    # It redoes each int32 operation in 64 bits, for an assertion that it then skips outside debug mode.
    builder = interpreter.interpreter_builder
    builder.options = replace(builder.options, sanitize_overflow=builder.options.debug)

    patch_language, patched = interpreter._patch_lang, set()

    def patch_once(function: Any) -> Any:
        """Patches the language once for each module, where Triton would do so at every call of a jitted function."""
        if function.__module__ not in patched:
            patched.add(function.__module__)
            patch_language(function)
            # Triton 3.6 takes int() of a loop's bound, an array, which numpy 2.4 refuses.
            triton.language.tensor.__index__ = lambda self: int(self.handle.data.item())
        return interpreter._LangPatchScope()

    interpreter._patch_lang = patch_once
