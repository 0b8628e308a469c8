"""Runs reads and writes on threads, while the caller stays free to report progress and to cancel."""

import threading
from collections import deque
from collections.abc import Callable, Iterable, Iterator
from concurrent.futures import Future, ThreadPoolExecutor, wait
from typing import Any, Self, TypeVar

Item = TypeVar("Item")
Result = TypeVar("Result")

TICK_SECONDS = 0.1
GRACE_SECONDS = 1.0  # for tasks to notice a stop. One that waits on a silent server ends at its own timeout


class Pool:
    """Runs tasks on threads, calls `tick` while the caller waits, and sets `stop` when its `with` block ends."""

    def __init__(self, workers: int, tick: Callable[[], None] = lambda: None) -> None:
        self.stop = threading.Event()
        self._workers = workers
        self._tick = tick
        self._executor = ThreadPoolExecutor(workers, thread_name_prefix="storage")
        self._unfinished: set[Future[Any]] = set()

    def __enter__(self) -> Self:
        return self

    def __exit__(self, *_: object) -> None:
        self.stop.set()
        self._executor.shutdown(wait=False, cancel_futures=True)
        if not wait([future for future in self._unfinished if not future.cancelled()], GRACE_SECONDS).not_done:
            self._executor.shutdown()
        self._unfinished.clear()

    def run(self, function: Callable[[], Result]) -> Result:
        [result] = self.map(lambda _: function(), [None])
        return result

    def map(self, function: Callable[[Item], Result], items: Iterable[Item]) -> Iterator[Result]:
        """Yields results in order, with a bounded number of items submitted ahead."""
        ahead: deque[Future[Result]] = deque()
        for item in items:
            ahead.append(self._executor.submit(function, item))
            self._unfinished.add(ahead[-1])
            if len(ahead) >= 4 * self._workers:
                yield self._result(ahead.popleft())
        while ahead:
            yield self._result(ahead.popleft())

    def _result(self, future: Future[Result]) -> Result:
        self._tick()
        while wait([future], TICK_SECONDS).not_done:
            self._tick()
        self._unfinished.remove(future)
        try:
            return future.result()
        finally:
            del future  # its error's traceback holds this frame, and the cycle would keep a failed load's memory
