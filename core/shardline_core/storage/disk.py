"""Reads and writes a local folder's files without mmap, since a mapped file that shrinks would kill the process."""

import contextlib
import os
import secrets
import shutil
import stat
from collections.abc import Iterator, Sequence
from functools import cached_property
from pathlib import Path

from shardline_core.errors import SetupError
from shardline_core.storage.holds import held_file
from shardline_core.storage.pool import Pool
from shardline_core.storage.store import Listed, MissingError, Stat, WritableStore

SPARE_BYTES = 1 << 30  # that a cache leaves free on its disk


class DiskStore(WritableStore):
    @cached_property
    def folder(self) -> Path:
        return Path(self.location.base)

    def close(self) -> None:
        """Does nothing, since no file stays open."""

    def stat(self, name: str) -> Stat:
        with self._reading(name):
            status = self._path(name).stat()
        if not stat.S_ISREG(status.st_mode):
            raise MissingError(f"{self.describe(name)} is not a regular file.")
        return Stat(status.st_size, str(status.st_mtime_ns), arrived_ns=status.st_ctime_ns)

    def names(self) -> list[str]:
        with self._reading(""):
            return sorted(path.name for path in self.folder.iterdir()) if self.folder.is_dir() else []

    def _read_start(self, name: str, most: int) -> bytes:
        size = self.stat(name).size  # opening a pipe would wait for ever
        with self._reading(name), self._path(name).open("rb") as file:
            return file.read(most if size >= most else -1)  # a count is allocated in full

    def _read_into(self, name: str, offset: int, buffer: memoryview, tag: str) -> None:
        with self._reading(name), self._path(name).open("rb", buffering=0) as file:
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
        path = self._own_path(draft or name)
        with writing(self.describe(name)):
            if "/" in name:
                path.parent.mkdir(exist_ok=True)
            path.write_bytes(data)
            _sync(path)
            path.replace(self.folder / name)
            _sync(self.folder)

    @contextlib.contextmanager
    def create(self, name: str, pool: Pool) -> Iterator[Path]:
        path = self._own_path(name)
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
            (path := self.folder / name).unlink(missing_ok=True)
        if "/" in name:
            with contextlib.suppress(OSError):  # as on S3, a subfolder goes with its last file
                path.parent.rmdir()

    def make_private_folder(self) -> bool:
        with writing(self.describe(), "Choose another folder"):
            if is_new := not self.folder.is_dir():
                self.folder.parent.mkdir(0o700, parents=True, exist_ok=True)
                self.folder.mkdir(0o700, exist_ok=True)
            status = self.folder.lstat()
            if status.st_uid != os.geteuid():
                raise SetupError(f"{self.folder} belongs to another user. Choose another folder.")
            if status.st_mode & 0o077:
                self.folder.chmod(0o700)
        return is_new

    def put(self, name: str, parts: Sequence[bytes | memoryview]) -> None:
        draft = self._own_path(f"{name}.{secrets.token_hex(8)}.tmp")
        with writing(self.describe(), "Check the folder and its disk"):
            try:
                with open(draft, "xb", opener=lambda path, flags: os.open(path, flags, 0o600)) as file:
                    file.writelines(parts)
                draft.replace(self.folder / name)
            except OSError:
                draft.unlink(missing_ok=True)
                raise

    def touch(self, name: str, now_ns: int) -> None:
        with contextlib.suppress(OSError):
            os.utime(self._own_path(name), ns=(now_ns, now_ns), follow_symlinks=False)

    def listing(self) -> dict[str, Listed]:
        found = {}
        with self._reading(""), os.scandir(self.folder) as entries:
            for entry in entries:
                try:
                    status = entry.stat(follow_symlinks=False)
                except FileNotFoundError:  # another process has just removed it
                    continue
                if stat.S_ISREG(status.st_mode):
                    found[entry.name] = Listed(status.st_size, status.st_mtime_ns)
        return found

    def is_nearly_full(self, size: int) -> bool:
        with self._reading(""):
            usage = shutil.disk_usage(self.folder)
        return usage.free - size < min(SPARE_BYTES, usage.total // 20) and usage.total > 0  # some mounts report 0

    def _path(self, name: str) -> Path:
        return (self.location.hold and held_file(self.location.hold, name)) or self._own_path(name)

    def _own_path(self, name: str) -> Path:
        self.location.check_allowed(name)
        return self.folder / name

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
        if error.errno is None:  # not a system error; a cancellation is an InterruptedError
            raise
        raise SetupError(f"{what} cannot be written: {error.strerror}. {remedy}.") from error


def _sync(path: Path) -> None:
    descriptor = os.open(path, os.O_RDONLY)
    try:
        os.fsync(descriptor)
    finally:
        os.close(descriptor)
