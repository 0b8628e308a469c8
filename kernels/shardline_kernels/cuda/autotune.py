"""Picks the fastest of several ways to compute an op, by timing them on the GPU during warmup.

A path is also checked against the op's default path, so one that torch refuses on this GPU, or gets wrong, is never
taken. Results are kept in Triton's cache, by GPU model and library versions, so that later starts take the same paths.
"""

import contextlib
import json
from collections.abc import Callable, Iterator, Mapping, Sequence
from functools import partial
from hashlib import sha256
from pathlib import Path
from typing import Any

import torch
import triton
from torch import Tensor

from shardline_kernels.cuda.device import Device

VERSION = 1  # of the cached results. Raise it when a path's code changes its speed
RESULTS = "paths.json"
TRIES = 3
TOLERANCE = 0.08  # of a path's relative error. Rounding activations to FP8 alone gives 0.03

Paths = Mapping[str, Callable[..., Tensor]]  # by name, the default first
Results = dict[str, float | str]  # each path's seconds, or why it cannot be used


class Autotuner:
    """Runs each op by its fastest measured path, or by its default path if it has not been measured."""

    def __init__(self) -> None:
        self.results: dict[str, Results] = {}
        self._device: Device | None = None

    @contextlib.contextmanager
    def measuring(self, device: Device) -> Iterator[None]:
        """Measures new ops within this context.

        That waits for the device, so no capture or request may run meanwhile.
        """
        self._device = device
        try:
            yield
        finally:
            self._device = None

    def run(self, key: str, paths: Paths, *inputs: Tensor, examples: Sequence[Tensor] | None = None) -> Tensor:
        """Calls one path with the inputs. `key` names all that the paths' speed depends on.

        Paths are measured on random tensors like the `examples`, which are the inputs unless they are given.
        """
        if inputs[0].is_meta:  # any of them may be picked later, so all are compiled
            return [path(*inputs) for path in paths.values()][0]  # noqa: RUF015
        if self._device and len(paths) > 1 and key not in self.results:
            self.results[key] = _cached(self._device, key, paths, examples or inputs)
        timed = {name: seconds for name, seconds in self.results.get(key, {}).items() if isinstance(seconds, float)}
        return paths[min(paths, key=lambda name: timed.get(name, torch.inf))](*inputs)


def _cached(device: Device, key: str, paths: Paths, examples: Sequence[Tensor]) -> Results:
    identity = VERSION, device.model, torch.__version__, triton.__version__, key, list(paths)
    cache: Any = triton.runtime.cache.get_cache_manager(sha256(repr(identity).encode()).hexdigest())
    if file := cache.get_file(RESULTS):
        return dict(json.loads(Path(file).read_text()))
    results = _measure(device, paths, [torch.randn_like(example) for example in examples])
    cache.put(json.dumps(results), RESULTS, binary=False)
    return results


def _measure(device: Device, paths: Paths, inputs: Sequence[Tensor]) -> Results:
    results: Results = {}
    expected = next(iter(paths.values()))(*inputs).to(torch.float32, copy=True)
    for name, path in paths.items():
        try:
            error = float((path(*inputs) - expected).norm())
        except torch.OutOfMemoryError:
            raise
        except (RuntimeError, ValueError) as refusal:
            results[name] = f"refused: {refusal}"
            continue
        if error <= TOLERANCE * float(expected.norm()):
            results[name] = min(device.time(partial(path, *inputs)) for _ in range(TRIES))
        else:
            results[name] = f"wrong: its relative error is {error / expected.norm():.3g}"
    return results
