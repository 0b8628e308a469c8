"""Writes JSON piece by piece, so that a reply of a gigabyte neither fills the router nor stops its event loop."""

import asyncio
import time
from collections.abc import AsyncIterator, Iterable, Iterator, Sequence
from typing import TypeVar

import msgspec

T = TypeVar("T")

_WRITE_BYTES = 256 << 10
_TURN_SECONDS = 0.001
_HOLE = b"\0"  # which JSON cannot hold


class LazyArray:
    """Stands in a reply for an array that is made as it is written, from runs of items or of their JSON."""

    def __init__(self, runs: Iterable[Sequence[object]]) -> None:
        self.runs = runs


def in_runs(items: Sequence[T], size: int) -> Iterator[Sequence[T]]:
    return (items[start : start + size] for start in range(0, len(items), size))


def json_pieces(value: object) -> Iterator[bytes]:
    """Yields the JSON of a value that may hold LazyArrays, at any depth."""
    arrays: list[LazyArray] = []

    def leave_hole(array: LazyArray) -> msgspec.Raw:
        arrays.append(array)
        return msgspec.Raw(_HOLE)

    data = msgspec.json.encode(value, enc_hook=leave_hole)
    first, *rest = data.split(_HOLE) if arrays else [data]
    yield first
    for array, after in zip(arrays, rest, strict=True):
        yield b"["
        for index, run in enumerate(filter(None, array.runs)):
            pieces = json_pieces(run)  # an array of its own, whose brackets must go
            piece = b"," * bool(index) + next(pieces)[1:]
            for following in pieces:
                yield piece
                piece = following
            yield piece[:-1]
        yield b"]" + after


async def paced(pieces: Iterable[bytes]) -> AsyncIterator[bytes]:
    """Joins pieces into writes. Long work takes turns with the other requests, and leaves the ranks half of a core."""
    ready: list[bytes] = []
    size, began = 0, time.thread_time()
    for piece in (whole[at : at + _WRITE_BYTES] for whole in pieces for at in range(0, len(whole), _WRITE_BYTES)):
        if size >= _WRITE_BYTES:
            yield b"".join(ready)
            ready, size = [], 0
        ready.append(piece)
        size += len(piece)
        if time.thread_time() - began > _TURN_SECONDS:
            await asyncio.sleep(_TURN_SECONDS)
            began = time.thread_time()
    if ready:
        yield b"".join(ready)
