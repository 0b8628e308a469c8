"""What every kind of storage offers: the files of one folder. Any thread may use a store."""

import random
import threading
from abc import ABC, abstractmethod
from collections.abc import Callable
from concurrent.futures import CancelledError
from contextlib import AbstractContextManager
from pathlib import Path
from typing import NamedTuple, Protocol, Self, TypeVar

from shardline_workers.errors import SetupError
from shardline_workers.storage.location import Location
from shardline_workers.storage.pool import Pool

Result = TypeVar("Result")

FIRST_PAUSE_SECONDS = 0.25
LONGEST_PAUSE_SECONDS = 8.0
PASSING_STATUSES = (408, 429, 500, 502, 503, 504)
SIP_BYTES = 256 << 10  # read from a network between two looks at the stop flag


class MissingError(SetupError):
    """A file is not there. Stores that hide which files exist say the same by refusing access."""


class PassingError(Exception):
    """Another attempt may succeed. The message says what happened, and holds no URL."""


class Stat(NamedTuple):
    size: int
    tag: str  # changes when the file does: its time or its ETag. Empty if the server gives neither
    trusted: bool = False  # whether the tag stands for the content, on every node
    arrived_ns: int | None = None  # when a file on this node's disk last changed in any way


class Stream(Protocol):
    def read(self, size: int, /) -> bytes: ...


class Store(ABC):
    def __init__(self, location: Location, stop: threading.Event) -> None:
        self.location = location
        self.describe = location.describe
        self._stop = stop
        self._readers = threading.Semaphore(location.readers)

    def __enter__(self) -> Self:
        return self

    def __exit__(self, *_: object) -> None:
        self.close()

    @abstractmethod
    def close(self) -> None: ...

    @abstractmethod
    def stat(self, name: str) -> Stat: ...

    @abstractmethod
    def names(self) -> list[str]:
        """What is directly in the folder; nothing, if it cannot be listed."""

    @abstractmethod
    def _read_start(self, name: str, most: int) -> bytes: ...

    @abstractmethod
    def _read_into(self, name: str, offset: int, buffer: memoryview, tag: str) -> None: ...

    def has(self, name: str) -> bool:
        try:
            self.stat(name)
        except MissingError:
            return False
        return True

    def read(self, name: str, limit: int) -> bytes:
        """A whole small file."""
        data = self._read_start(name, limit + 1)
        if len(data) > limit:
            raise SetupError(f"{self.describe(name)} is larger than the {limit:,} bytes that such a file may have.")
        return data

    def read_if_there(self, name: str, limit: int) -> bytes | None:
        try:
            return self.read(name, limit)
        except MissingError:
            return None

    def read_into(self, name: str, offset: int, buffer: memoryview, tag: str = "") -> None:
        """Fills the buffer. Given a tag, it refuses a file that no longer has it."""
        with self._readers:
            self._check_stop()
            if len(buffer):
                self._read_into(name, offset, buffer, tag)

    def _check_stop(self) -> None:
        if self._stop.is_set():
            raise CancelledError

    def _check_tag(self, name: str, expected: str, found: str) -> None:
        if expected and found and found != expected:
            raise SetupError(f"{self.describe(name)} changed while it was being read. Load it again.")

    def _too_short(self, name: str, end: int) -> SetupError:
        return SetupError(f"{self.describe(name)} is truncated: it ends before byte {end:,}. Copy it again.")

    def _drain(self, stream: Stream, buffer: memoryview) -> None:
        filled = 0
        while filled < len(buffer):
            self._check_stop()
            if not (sip := stream.read(min(SIP_BYTES, len(buffer) - filled))):
                raise PassingError("the connection was cut")
            buffer[filled : filled + len(sip)] = sip
            filled += len(sip)

    def _persist(self, name: str, verb: str, attempt: Callable[[], Result]) -> Result:
        attempts, reason = self.location.patience.attempts, ""
        for number in range(attempts):
            if number:
                pause = min(FIRST_PAUSE_SECONDS * 2 ** (number - 1), LONGEST_PAUSE_SECONDS)
                self._stop.wait(pause * random.uniform(0.75, 1.25))
            self._check_stop()
            try:
                return attempt()
            except PassingError as error:
                reason = str(error)
        raise SetupError(
            f"{self.describe(name)} could not be {verb} in {attempts} attempt{'s' * (attempts > 1)}: {reason}. "
            "Check that the storage is up and that every node can reach it."
        )


class WritableStore(Store):
    @abstractmethod
    def make_folder(self) -> bool:
        """Returns whether it was not there before."""

    @abstractmethod
    def remove_folder(self) -> None:
        """Only if it is empty."""

    @abstractmethod
    def write(self, name: str, data: bytes, draft: str | None = None) -> None:
        """Writes a small file durably. Given a spare name for a draft, it appears whole or not at all."""

    @abstractmethod
    def create(self, name: str, pool: Pool) -> AbstractContextManager[Path]:
        """A local path at which to write a large file. It is stored durably on leaving, or removed on an error."""

    @abstractmethod
    def delete(self, name: str) -> None: ...


def network_reason(error: BaseException) -> str:
    """Why a connection failed. The libraries' own messages quote the URL, signature included."""
    chain: list[BaseException] = []
    link: BaseException | None = error
    while link and link not in chain:
        chain.append(link)
        link = link.__cause__ or link.__context__
    if any("Timeout" in type(each).__name__ for each in chain):
        return "the server did not answer in time"
    causes = [each.strerror for each in chain if isinstance(each, OSError) and isinstance(each.strerror, str)]
    return causes[-1] if causes else "the connection was cut"
