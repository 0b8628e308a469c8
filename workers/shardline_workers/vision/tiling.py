"""Cuts the costly ops of transformers' code into tiles, so that a tower can pause and gives the same bits every time.

torch divides an op among its threads by their number, which changes the order of its sums. Here a tile's shape depends
only on the op's, and one thread computes it.
"""

import threading
from collections import deque
from collections.abc import Callable, Iterable
from concurrent.futures import CancelledError, ThreadPoolExecutor
from itertools import product
from typing import Any, TypeVar

import torch
from torch import Tensor
from torch.nn import functional
from torch.overrides import TorchFunctionMode

Tile = TypeVar("Tile")

ROWS = 256
COLUMNS = 512
ROWWISE = (functional.gelu, functional.silu, functional.layer_norm)
PACED = (functional.linear, functional.scaled_dot_product_attention)


class Gate:
    """Lets one thread pause, resume or cancel the work of others. It starts closed."""

    def __init__(self) -> None:
        self._open, self._cancelled = threading.Event(), False

    @property
    def is_open(self) -> bool:
        return self._open.is_set() and not self._cancelled

    def open(self) -> None:
        self._open.set()

    def close(self) -> None:
        self._open.clear()

    def cancel(self) -> None:
        self._cancelled = True
        self._open.set()

    def enter(self) -> None:
        """Waits until the gate is open, or raises CancelledError."""
        self._open.wait()
        if self._cancelled:
            raise CancelledError


def use_one_thread() -> None:
    """Keeps torch from dividing the calling thread's ops."""
    torch.get_num_threads()  # or this thread's first op would copy the process's number over its own
    torch.set_num_threads(1)


class PacedOps(TorchFunctionMode):
    """Passes a gate before each costly op of the calling thread, on a GPU, where no op is long enough to cut."""

    def __init__(self, gate: Gate) -> None:
        self._gate = gate

    def __torch_function__(self, func: Callable[..., Any], types: object, args: Any = (), kwargs: Any = None) -> Any:
        if func is torch.conv3d and args[0].shape[2:] == args[1].shape[2:]:  # Qwen's patches, where torch's is slow
            return self._run(functional.linear, args[0].flatten(1), args[1].flatten(1), args[2])[..., None, None, None]
        return self._run(func, *args, **kwargs or {})

    def _run(self, func: Callable[..., Any], /, *args: Any, **kwargs: Any) -> Any:
        if func in PACED:
            if args[0].is_cuda:
                torch.cuda.current_stream(args[0].device).synchronize()
            self._gate.enter()
        return func(*args, **kwargs)


class TiledOps(PacedOps):
    """Runs the calling thread's costly ops tile by tile, in float32, with the help of so many of a pool's threads."""

    def __init__(self, gate: Gate, pool: ThreadPoolExecutor, helpers: int) -> None:
        super().__init__(gate)
        self._pool, self._helpers = pool, helpers

    def _run(self, func: Callable[..., Any], /, *args: Any, **kwargs: Any) -> Any:
        if func is functional.linear:
            return self._linear(*args, **kwargs)
        if func is functional.scaled_dot_product_attention:
            return self._attention(*args, **kwargs)
        if func in ROWWISE:
            return self._rowwise(args[0], lambda rows: func(rows, *args[1:], **kwargs))
        return func(*args, **kwargs)

    def _map(self, work: Callable[[Tile], object], tiles: Iterable[Tile]) -> None:
        """Only the calling thread waits at the gate. Python could not exit while one of the pool's did."""
        left = deque(tiles)

        def take_tiles() -> None:
            while self._gate.is_open:
                try:
                    tile = left.popleft()
                except IndexError:
                    return
                work(tile)

        while left:
            self._gate.enter()
            helping = [self._pool.submit(take_tiles) for _ in range(min(self._helpers, len(left) - 1))]
            take_tiles()
            for each in helping:
                each.result()

    def _rowwise(self, x: Tensor, work: Callable[[Tensor], Tensor]) -> Tensor:
        rows = x.reshape(-1, x.shape[-1])
        out = rows.new_empty(rows.shape)
        self._map(lambda own: out[own].copy_(work(rows[own])), _spans(len(rows), ROWS))
        return out.view(x.shape)

    def _linear(self, x: Tensor, weight: Tensor, bias: Tensor | None = None) -> Tensor:
        rows = x.reshape(-1, x.shape[-1])
        out = rows.new_empty(len(rows), len(weight))

        def work(tile: tuple[slice, slice]) -> None:
            columns, own = tile
            out[own, columns] = functional.linear(
                rows[own], weight[columns].float(), None if bias is None else bias[columns]
            )

        self._map(work, product(_spans(len(weight), COLUMNS), _spans(len(rows), ROWS)))
        return out.view(*x.shape[:-1], len(weight))

    def _attention(self, q: Tensor, k: Tensor, v: Tensor, attn_mask: Tensor | None = None, **options: Any) -> Tensor:
        """q is [batch, heads, positions, head_dim]. No tower's attention is causal."""
        attend, (_, heads, length, _) = functional.scaled_dot_product_attention, q.shape
        if length <= ROWS:  # such as one of Qwen2.5-VL's windows
            self._gate.enter()
            return attend(q, k, v, attn_mask, **options)
        out, group = torch.empty_like(q), heads // k.shape[1]
        masks = None if attn_mask is None else attn_mask.expand(*q.shape[:3], k.shape[2])

        def work(tile: tuple[int, slice]) -> None:
            head, own = tile
            queries, kv = (slice(None), slice(head, head + 1), own), slice(head // group, head // group + 1)
            out[queries] = attend(q[queries], k[:, kv], v[:, kv], None if masks is None else masks[queries], **options)

        self._map(work, product(range(heads), _spans(length, ROWS)))
        return out


def _spans(size: int, step: int) -> list[slice]:
    return [slice(start, start + step) for start in range(0, size, step)]
