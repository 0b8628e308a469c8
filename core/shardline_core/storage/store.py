"""Defines the thread-safe interface through which every kind of storage offers the files of one folder."""

import contextlib
import random
import threading
from abc import ABC, abstractmethod
from collections.abc import Callable, Iterator, Sequence
from concurrent.futures import CancelledError
from contextlib import AbstractContextManager
from pathlib import Path
from typing import NamedTuple, Protocol, Self, TypeVar

from shardline_core.errors import SetupError
from shardline_core.storage.location import Location
from shardline_core.storage.pool import TICK_SECONDS, Pool

Result = TypeVar("Result")

FIRST_PAUSE_SECONDS = 0.25
LONGEST_PAUSE_SECONDS = 8.0
TRANSIENT_STATUSES = (408, 429, 500, 502, 503, 504)
CHUNK_BYTES = 256 << 10  # read from the network between two checks of the stop flag


class MissingError(SetupError):
    """Reports that a file is missing, or that access is denied, which is how some stores report a missing file."""


class TransientError(Exception):
    """Reports a failure that a retry may cure, in a message that holds no URL."""


class Stat(NamedTuple):
    size: int
    tag: str  # changes when the file does: its time or its ETag. Empty if the server gives neither
    trusted: bool = False  # whether the tag stands for the content, on every node
    arrived_ns: int | None = None  # when a file on this node's disk last changed in any way


class Listed(NamedTuple):
    size: int
    touched_ns: int  # when it was last written or touched


class Stream(Protocol):
    def read(self, size: int, /) -> bytes: ...


class Interruptible(Protocol):
    def shutdown(self) -> None: ...


class Store(ABC):
    def __init__(self, location: Location, stop: threading.Event) -> None:
        location.check_allowed()
        self.location = location
        self.describe = location.describe
        self._stop = stop
        self._readers = threading.Semaphore(location.readers)
        self._responses: set[Interruptible] = set()  # whose bodies are being read
        self._watching, self._watcher = threading.Lock(), False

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
        """Lists the folder's direct children. Returns nothing if the store cannot list."""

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
        """Reads a whole file of at most `limit` bytes."""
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
        """Fills the buffer from `offset`, and fails if `tag` is given and is no longer the file's ETag or time."""
        with self._readers:
            self._check_stop()
            if len(buffer):
                self._read_into(name, offset, buffer, tag)

    def _check_stop(self) -> None:
        if self._stop.is_set():
            raise CancelledError

    @contextlib.contextmanager
    def _stoppable(self, response: Interruptible) -> Iterator[None]:
        """Has a stop cut the connection, since a read of a body that trickles in neither returns nor times out."""
        with self._watching:
            self._responses.add(response)
            if not self._watcher:
                self._watcher = True
                threading.Thread(target=self._cut_when_stopped, daemon=True).start()
        try:
            yield
        finally:
            with self._watching:
                self._responses.remove(response)
            self._check_stop()  # a cut body may look whole

    def _cut_when_stopped(self) -> None:
        while True:
            stopped = self._stop.wait(TICK_SECONDS)
            with self._watching:
                for response in self._responses if stopped else ():
                    with contextlib.suppress(ValueError, RuntimeError, OSError):  # it has just ended
                        response.shutdown()
                if stopped or not self._responses:
                    self._watcher = False
                    return

    def _check_tag(self, name: str, expected: str, found: str) -> None:
        if expected and found and found != expected:
            raise SetupError(f"{self.describe(name)} changed while it was being read. Load it again.")

    def _too_short(self, name: str, end: int) -> SetupError:
        return SetupError(f"{self.describe(name)} is truncated: it ends before byte {end:,}. Copy it again.")

    def _fill(self, stream: Stream, buffer: memoryview) -> None:
        filled = 0
        while filled < len(buffer):
            self._check_stop()
            if not (chunk := stream.read(min(CHUNK_BYTES, len(buffer) - filled))):
                raise TransientError("the connection was cut")
            buffer[filled : filled + len(chunk)] = chunk
            filled += len(chunk)

    def _retry(self, name: str, verb: str, attempt: Callable[[], Result]) -> Result:
        """Retries with backoff. botocore's and urllib3's retries miss a cut body, and cannot be cancelled."""
        attempts, reason = self.location.retry.attempts, ""
        for number in range(attempts):
            if number:
                pause = min(FIRST_PAUSE_SECONDS * 2 ** (number - 1), LONGEST_PAUSE_SECONDS)
                self._stop.wait(pause * random.uniform(0.75, 1.25))
            self._check_stop()
            try:
                return attempt()
            except TransientError as error:
                reason = str(error)
        raise SetupError(
            f"{self.describe(name)} could not be {verb} in {attempts} attempt{'s' * (attempts > 1)}: {reason}. "
            "Check that the storage is up and that every node can reach it."
        )


class WritableStore(Store):
    @abstractmethod
    def make_folder(self) -> bool:
        """Creates the folder, and returns whether it is new."""

    @abstractmethod
    def remove_folder(self) -> None:
        """Removes the folder if it is empty."""

    @abstractmethod
    def write(self, name: str, data: bytes, draft: str | None = None) -> None:
        """Writes a small file durably. Given a temporary name in `draft`, the write is atomic."""

    @abstractmethod
    def create(self, name: str, pool: Pool) -> AbstractContextManager[Path]:
        """Yields a local path to write a large file at. It is stored durably on exit, or removed on an error."""

    @abstractmethod
    def delete(self, name: str) -> None: ...

    @abstractmethod
    def make_private_folder(self) -> bool:
        """Creates a folder that only this user can enter, and returns whether it is new. Refuses another user's."""

    @abstractmethod
    def put(self, name: str, parts: Sequence[bytes | memoryview]) -> None:
        """Writes a private file atomically, but not durably. A kill may leave a draft named NAME.HEX.tmp."""

    @abstractmethod
    def touch(self, name: str, now_ns: int) -> None:
        """Marks a file as just used, if it is there. S3 goes by its own clock."""

    @abstractmethod
    def listing(self) -> dict[str, Listed]:
        """Lists the folder's own regular files."""

    def is_nearly_full(self, size: int) -> bool:
        """Says whether `size` more bytes would take the room that the disk's other users need."""
        return False


def network_reason(error: BaseException) -> str:
    """Says why a connection failed. The libraries' own messages quote the URL, with any signature."""
    chain: list[BaseException] = []
    link: BaseException | None = error
    while link and link not in chain:
        chain.append(link)
        link = link.__cause__ or link.__context__
    if any("Timeout" in type(each).__name__ for each in chain):
        return "the server did not answer in time"
    causes = [each.strerror for each in chain if isinstance(each, OSError) and isinstance(each.strerror, str)]
    return causes[-1] if causes else "the connection was cut"
