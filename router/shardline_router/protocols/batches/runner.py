"""Runs a batch's lines, in an order that keeps shared prefixes in the cache."""

import asyncio
import json
import random
from collections.abc import Callable, Iterator
from functools import partial
from itertools import count
from typing import Protocol

import msgspec

from shardline_router.pacing import rest, with_rests
from shardline_router.protocols.batches.lines import RESPONSES, Answer, Line, Result, result_of

WINDOW_LINES = 8192
WINDOW_CHARACTERS = 64 << 20  # in a window, and again in the lines that are running
RETRIED = (429, 502, 503, 504)  # these say nothing about the line
_FIRST_PAUSE_SECONDS, _LONGEST_PAUSE_SECONDS = 0.05, 5.0
# What a prompt is made of, in the order in which templates write it. The first two divide the cache.
_PREFIX_FIELDS = ("model", "cache_salt", "tools", "instructions", "instruction", "messages", "prompt", "input", "query")


class Backend(Protocol):
    """Answers the bodies of a batch, in this process or over HTTP."""

    @property
    def concurrency(self) -> int: ...

    async def send(self, url: str, body: bytes) -> Answer: ...


class Runner:
    """Keeps a backend full, and hands over each line's result as it ends."""

    def __init__(self, backend: Backend, write: Callable[[Result], None], window: int = WINDOW_LINES) -> None:
        self._backend, self._write, self._window = backend, write, window
        self._running = self._characters = 0
        self._ended = asyncio.Event()

    async def run(self, lines: Iterator[Line]) -> None:
        """Reads a window of lines at a time, on a thread, and sends them sorted by their prompts.

        Sorting puts prompts that share a prefix side by side. Every other window goes backwards, so that it begins
        with the prefixes that the last one has left in the cache.
        """
        try:
            async with asyncio.TaskGroup() as tasks:
                for turn in count():
                    read = partial(_next_window, lines, self._window, backwards=turn % 2 == 1)
                    if not (window := await asyncio.to_thread(with_rests, read)):
                        break
                    while window:
                        while self._running >= self._backend.concurrency or self._characters > WINDOW_CHARACTERS:
                            self._ended.clear()
                            await self._ended.wait()
                        self._running, self._characters = self._running + 1, self._characters + window[-1].size
                        tasks.create_task(self._run_line(window.pop()))
        except ExceptionGroup as failures:
            raise failures.exceptions[0] from None

    async def _run_line(self, line: Line) -> None:
        self._write(result_of(line, line.error or await self._answer(line)))
        self._running, self._characters = self._running - 1, self._characters - line.size
        self._ended.set()

    async def _answer(self, line: Line) -> Answer:
        """Sends a line until the server takes it. A backend that has lost hope raises."""
        stores = {"store": False} if line.url == RESPONSES else {}  # a job would push out the key's conversations
        body = json.dumps(stores | line.body, ensure_ascii=False, separators=(",", ":")).encode()  # it keeps a NaN
        pause = _FIRST_PAUSE_SECONDS
        while (answer := await self._backend.send(line.url, body)).status in RETRIED:
            await asyncio.sleep(max(pause, answer.retry_seconds) * random.uniform(1, 1.5))
            pause = min(2 * pause, _LONGEST_PAUSE_SECONDS)
        return answer


def _next_window(lines: Iterator[Line], most: int, backwards: bool) -> list[Line]:
    """Returns the next lines, with the first to run at the end."""
    window, characters = [], 0
    for line in lines:
        window.append(line)
        if len(window) >= most or (characters := characters + line.size) >= WINDOW_CHARACTERS:
            break
    return sorted(window, key=_place, reverse=not backwards)


def _place(line: Line) -> tuple[bytes, int]:
    """Sorts bad lines first, and equal prompts in the file's order."""
    rest()
    prompt = [line.url, *map(line.body.get, _PREFIX_FIELDS)]
    return b"" if line.error else msgspec.json.encode(prompt, order="sorted"), line.number
