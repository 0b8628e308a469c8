"""Keeps a local folder's files readable on this node after they are deleted, replaced or rewritten.

A hold is a folder of links to the holding process's descriptors. Each file is first kept open, which survives its
deletion, and then copied, which survives a rewrite in place. A copy has no name, so it ends with the process.
"""

import contextlib
import os
import shutil
import socket
import subprocess
import tempfile
import threading
from collections.abc import Iterable, Mapping
from functools import cache
from hashlib import sha256
from pathlib import Path
from typing import IO

COPY_CHUNK_BYTES = 64 << 20


def hold_folder(name: str) -> Path:
    """Returns where a hold's links are. All of a node's Ray workers agree on it, whatever their TMPDIR."""
    server, _, source = name.partition("/")
    return Path(os.environ.get("RAY_TMPDIR") or "/tmp", f"shardline-held-{server}-{_place()}", source)


def held_file(hold: str, name: str) -> Path | None:
    """Returns the link to a file, if one of this user's processes holds it."""
    link = hold_folder(hold) / name
    with contextlib.suppress(OSError):
        if link.parent.parent.lstat().st_uid == os.getuid() and link.exists():
            return link
    return None


def copies_folder() -> str:
    return os.environ.get("TMPDIR") or "/var/tmp"  # /tmp is often in memory


def sweep_on_exit(folder: Path) -> subprocess.Popen[bytes]:
    """Starts a process that deletes the folder once its input closes, and so however this process ends."""
    return subprocess.Popen(
        ["/bin/sh", "-c", 'read line; rm -rf -- "$0"', folder],
        stdin=subprocess.PIPE,
        stdout=subprocess.DEVNULL,
        stderr=subprocess.DEVNULL,
        start_new_session=True,
    )


class Hold:
    """Holds some files of a folder until it is closed. It raises OSError if it cannot."""

    def __init__(self, name: str, paths: Iterable[Path]) -> None:
        self._folder = hold_folder(name)
        self._closed, self._copying = threading.Event(), threading.Lock()
        with contextlib.ExitStack() as on_failure:
            self._files: dict[str, IO[bytes]] = {path.name: on_failure.enter_context(path.open("rb")) for path in paths}
            self._states = {name: _state(file) for name, file in self._files.items()}
            on_failure.callback(shutil.rmtree, self._folder, ignore_errors=True)
            shutil.rmtree(self._folder, ignore_errors=True)  # a killed holder's
            self.link()
            on_failure.pop_all()
        self.size = sum(size for size, _ in self._states.values())
        self._copied: set[str] = set()

    def link(self) -> None:
        """Makes the links that are missing. A cleaner of temporary files may have removed some."""
        self._folder.parent.mkdir(mode=0o700, exist_ok=True)
        self._folder.mkdir(exist_ok=True)
        for name, file in self._files.items():
            if not (self._folder / name).is_symlink():
                (self._folder / name).symlink_to(f"/proc/{os.getpid()}/fd/{file.fileno()}")

    @property
    def intact(self) -> bool:
        """Whether every file is either a copy or unchanged."""
        with contextlib.suppress(OSError):  # NFS does not keep a file that another machine deletes
            return all(name in self._copied or _state(file) == self._states[name] for name, file in self._files.items())
        return False

    def copy(self, times: Mapping[str, int | None]) -> None:
        """Swaps each file for a private copy, which has its modification time or the one in `times`."""
        with self._copying:
            for name, file in self._files.items():
                size, time = self._states[name]
                with tempfile.TemporaryFile(dir=copies_folder()) as copy:
                    done = 0
                    while not self._closed.is_set() and (
                        sent := os.sendfile(copy.fileno(), file.fileno(), done, COPY_CHUNK_BYTES)
                    ):
                        done += sent
                    if self._closed.is_set() or _state(file) != (size, time):
                        return
                    os.utime(copy.fileno(), ns=(time, times.get(name) or time))
                    self._copied.add(name)
                    os.dup2(copy.fileno(), file.fileno(), inheritable=False)  # its link now leads to the copy

    def close(self) -> None:
        self._closed.set()
        shutil.rmtree(self._folder, ignore_errors=True)
        with self._copying:
            for file in self._files.values():
                file.close()


def _state(file: IO[bytes]) -> tuple[int, int]:
    status = os.fstat(file.fileno())
    return status.st_size, status.st_mtime_ns


@cache
def _place() -> str:
    """Tells apart the machines and containers that may share one temporary folder."""
    return sha256(f"{socket.gethostname()} {Path('/proc/self/ns/mnt').readlink()}".encode()).hexdigest()[:8]
