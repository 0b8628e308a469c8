"""Holds bytes in shared memory that has no name, so it ends with the last process that has it open."""

import fcntl
import os
import re
import secrets
from pathlib import Path
from typing import Self

from shardline_core.errors import SetupError

SEALS = fcntl.F_SEAL_SEAL | fcntl.F_SEAL_SHRINK | fcntl.F_SEAL_GROW | fcntl.F_SEAL_WRITE
HANDLE = re.compile(r"(\d{1,9})/(\d{1,9})/([0-9a-f]{32})")


class MemoryFile:
    """Wraps a memfd. Once it is sealed nobody can change it, and this user's other processes may read it."""

    def __init__(self, descriptor: int, secret: str) -> None:
        self._file, self._secret = os.fdopen(descriptor, "wb", buffering=0), secret

    @classmethod
    def create(cls) -> Self:
        secret = secrets.token_hex(16)
        return cls(os.memfd_create(f"shardline-{secret}", os.MFD_CLOEXEC | os.MFD_ALLOW_SEALING), secret)

    @classmethod
    def open(cls, handle: str) -> Self:
        """Opens another process's by its `handle`. It opens no other kind of file, whatever the handle says."""
        unreachable = SetupError("The shared memory is not a sealed one of this host and user. Send a stream instead.")
        if not (parts := HANDLE.fullmatch(handle)):
            raise unreachable
        path, name = Path(f"/proc/{parts[1]}/fd/{parts[2]}"), Path(f"/memfd:shardline-{parts[3]} (deleted)")
        try:
            if path.readlink() != name:
                raise unreachable
            file = cls(os.open(path, os.O_RDONLY | os.O_NONBLOCK), parts[3])
            if file.path.readlink() != name or fcntl.fcntl(file._file, fcntl.F_GET_SEALS) & SEALS != SEALS:
                file.close()
                raise unreachable
        except OSError:
            raise unreachable from None
        return file

    def __enter__(self) -> Self:
        return self

    def __exit__(self, *_: object) -> None:
        self.close()

    @property
    def path(self) -> Path:
        return Path(f"/proc/{os.getpid()}/fd/{self._file.fileno()}")

    @property
    def handle(self) -> str:
        return f"{os.getpid()}/{self._file.fileno()}/{self._secret}"

    @property
    def size(self) -> int:
        return os.fstat(self._file.fileno()).st_size

    def write(self, data: bytes | memoryview) -> None:
        rest = memoryview(data)
        while rest:
            rest = rest[self._file.write(rest) :]

    def seal(self) -> None:
        fcntl.fcntl(self._file, fcntl.F_ADD_SEALS, SEALS)

    def close(self) -> None:
        self._file.close()
