"""Runs a rank's calls, and answers each exactly once."""

import contextlib
import logging
import threading
import time
from collections.abc import Callable

from shardline_workers.errors import SetupError, first_line
from shardline_workers.rpc.messages import Advance, Answer, Reply

logger = logging.getLogger(__name__)

ADVANCE_SECONDS = 0.2


class Aborted(Exception):
    pass


class Job:
    """What a call that runs beside the steps knows of itself."""

    def __init__(self, advance: Callable[[str, int, int], None]) -> None:
        self._advance = advance
        self._reported = 0.0
        self.aborted = threading.Event()

    def check(self) -> None:
        if self.aborted.is_set():
            raise Aborted

    def on_progress(self, stage: str, done: int, total: int) -> None:
        self.check()
        if done == total or time.monotonic() - self._reported > ADVANCE_SECONDS:
            self._reported = time.monotonic()
            self._advance(stage, done, total)


class Executor:
    def __init__(self, rank: int, send: Callable[[Answer], None]) -> None:
        self._rank = rank
        self._send = send
        self._jobs: dict[int, Job] = {}

    def run(self, call_id: int, work: Callable[[], object]) -> None:
        """On this thread, so between two steps."""
        try:
            reply = Reply(call_id, self._rank, work())
        except Aborted:
            reply = Reply(call_id, self._rank, error="the call was aborted", secondary=True)
        except SetupError as error:
            reply = Reply(call_id, self._rank, error=str(error))
        except Exception as error:
            logger.exception("A call failed")
            cause = f"{type(error).__name__}: {first_line(error)}"
            reply = Reply(call_id, self._rank, error=cause, secondary=isinstance(error, ConnectionError))
        self._jobs.pop(call_id, None)
        self._answer(reply)

    def spawn(self, call_id: int, work: Callable[[Job], object]) -> None:
        """On a thread of its own."""
        job = self._jobs[call_id] = Job(lambda *progress: self._answer(Advance(call_id, self._rank, *progress)))
        threading.Thread(target=self.run, args=[call_id, lambda: work(job)], daemon=True).start()

    def abort(self, call_id: int) -> None:
        if job := self._jobs.get(call_id):
            job.aborted.set()

    def _answer(self, answer: Answer) -> None:
        with contextlib.suppress(OSError):  # the link's reader sees the same
            self._send(answer)
