"""A folder on this node. Files are read, never mapped: a mapped file that shrinks would kill the process."""

import contextlib
import os
import stat
from collections.abc import Iterator
from pathlib import Path

from shardline_workers.errors import SetupError
from shardline_workers.storage.pool import Pool
from shardline_workers.storage.store import MissingError, Stat, WritableStore


class DiskStore(WritableStore):
    @property
    def folder(self) -> Path:
        return Path(self.location.base)

    def close(self) -> None:
        """It keeps no file open."""

    def stat(self, name: str) -> Stat:
        with self._reading(name):
            status = (self.folder / name).stat()
        if not stat.S_ISREG(status.st_mode):
            raise MissingError(f"{self.describe(name)} is not a regular file.")
        return Stat(status.st_size, str(status.st_mtime_ns), arrived_ns=status.st_ctime_ns)

    def names(self) -> list[str]:
        with self._reading(""):
            return sorted(path.name for path in self.folder.iterdir()) if self.folder.is_dir() else []

    def _read_start(self, name: str, most: int) -> bytes:
        self.stat(name)  # opening a pipe would wait for ever
        with self._reading(name), (self.folder / name).open("rb") as file:
            return file.read(most)

    def _read_into(self, name: str, offset: int, buffer: memoryview, tag: str) -> None:
        with self._reading(name), (self.folder / name).open("rb", buffering=0) as file:
            filled = 0
            while filled < len(buffer) and (count := os.preadv(file.fileno(), [buffer[filled:]], offset + filled)):
                filled += count
            self._check_tag(name, tag, str(os.fstat(file.fileno()).st_mtime_ns))
        if filled < len(buffer):
            raise self._too_short(name, offset + len(buffer))

    def make_folder(self) -> bool:
        with writing(self.describe()):
            if self.folder.is_dir():
                return False
            if self.folder.exists():
                raise SetupError(f"{self.folder} is a file, and a save is a folder. Name another target.")
            self.folder.mkdir(parents=True)
        return True

    def remove_folder(self) -> None:
        with contextlib.suppress(OSError):
            self.folder.rmdir()

    def write(self, name: str, data: bytes, draft: str | None = None) -> None:
        path = self.folder / (draft or name)
        with writing(self.describe(name)):
            path.write_bytes(data)
            _sync(path)
            path.replace(self.folder / name)
            _sync(self.folder)

    @contextlib.contextmanager
    def create(self, name: str, pool: Pool) -> Iterator[Path]:
        path = self.folder / name
        if not self.folder.is_dir():
            raise SetupError(
                f"The folder {self.folder} does not exist on this node. Save to one that all nodes share, or to S3."
            )
        try:
            with writing(str(path)):
                yield path
                pool.run(lambda: _sync(path))
                _sync(self.folder)
        except BaseException:
            with contextlib.suppress(OSError):
                path.unlink()
            raise

    def delete(self, name: str) -> None:
        with writing(self.describe(name)):
            (self.folder / name).unlink(missing_ok=True)

    @contextlib.contextmanager
    def _reading(self, name: str) -> Iterator[None]:
        try:
            yield
        except (FileNotFoundError, NotADirectoryError):
            if self.folder.is_dir():
                raise MissingError(f"{self.describe(name)} is missing.") from None
            raise MissingError(
                f"{self.describe(name)} is missing: the folder does not exist on this node. Every node needs it."
            ) from None
        except OSError as error:
            raise SetupError(f"{self.describe(name)} cannot be read: {error.strerror}.") from error


@contextlib.contextmanager
def writing(what: str, remedy: str = "Make room, or choose another target") -> Iterator[None]:
    try:
        yield
    except OSError as error:
        if error.errno is None:  # not the system's, so perhaps a cancellation
            raise
        raise SetupError(f"{what} cannot be written: {error.strerror}. {remedy}.") from error


def _sync(path: Path) -> None:
    descriptor = os.open(path, os.O_RDONLY)
    try:
        os.fsync(descriptor)
    finally:
        os.close(descriptor)
