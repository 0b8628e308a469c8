"""Keeps what one start has worked out, for the next. No answer depends on it, so any fault here is only a miss."""

import contextlib
import importlib.metadata
import importlib.util
import logging
import os
import re
import secrets
import shutil
import sys
import threading
from collections.abc import Callable, Iterable
from functools import cache
from hashlib import sha256
from pathlib import Path
from typing import BinaryIO, TypeVar

import msgspec
from msgspec import Struct

from shardline_core.settings import ServeSettings

T = TypeVar("T")

log = logging.getLogger("shardline")

FORMAT = 1
ENTRY = re.compile(r"[a-z]+-v\d+-[0-9a-f]{32}(\.[0-9a-f]{16})?")  # with the suffix, it is still being written
SPARE_BYTES = 1 << 30  # that an entry must leave free on its disk
PACKAGES = ("shardline_core", "shardline_kernels", "shardline_workers", "shardline_cluster")
LIBRARIES = ("torch", "numpy", "transformers", "tokenizers", "sentencepiece", "tiktoken", "mistral_common", "gguf")


class StartCache(Struct, frozen=True):
    """Names a folder of files, each named for all that decides its bytes. The default one is off."""

    place: str = ""  # if empty, each node uses its own user's default
    limit: int = 0  # in bytes
    read_only: bool = False

    @classmethod
    def of(cls, settings: ServeSettings) -> "StartCache":
        """Reads the flags. A private Ray has another HOME, so its ranks are told the folder."""
        place = settings.start_cache or os.environ.get("SHARDLINE_START_CACHE")
        place = place or ("" if settings.ray_address else str(cls().folder))
        return cls(place and str(Path(os.path.expanduser(place)).absolute()), int(settings.start_cache_gb * 1e9))  # noqa: PTH111

    @property
    def folder(self) -> Path:
        return Path(self.place or os.path.expanduser(f"{cache_home()}/start"))  # noqa: PTH111 (pathlib's may raise)

    def entry(self, kind: str, *decisive: object) -> "Entry | None":
        """Names an entry for these values and this build, unless the cache is off or its folder cannot be trusted."""
        if not self.limit or not _make_private(self.folder):
            return None
        digest = sha256(msgspec.msgpack.encode((build_digest(), decisive))).hexdigest()
        return Entry(self.folder / f"{kind}-v{FORMAT}-{digest[:32]}", 0 if self.read_only else self.limit)

    def remember(self, kind: str, shape: type[T], decisive: Callable[[], object], compute: Callable[[], T]) -> T:
        """Returns the result of `compute`, which only `decisive` may decide. Its warnings are logged each time."""
        entry = None
        with contextlib.suppress(OSError, OverflowError, ValueError, RecursionError):  # `compute` may say what is wrong
            entry = self.entry(kind, named := decisive()) if self.limit else None
        if entry is None:
            return compute()
        decode: Callable[[bytes], tuple[T, list[str]]] = msgspec.msgpack.Decoder(tuple[shape, list[str]]).decode  # type: ignore[valid-type]
        with contextlib.suppress(OSError, ValueError), entry.open() as file:
            digest, data = file.read(32), file.read()
            if sha256(entry.path.name.encode() + data).digest() == digest:
                result, warnings = decode(data)
                for warning in warnings:
                    log.warning("%s", warning)
                return result
        entry.discard()
        log.addHandler(recorder := _Warnings())
        try:
            result = compute()
        finally:
            log.removeHandler(recorder)
        with contextlib.suppress(OSError, OverflowError, TypeError, ValueError):
            data = msgspec.msgpack.encode((result, recorder.messages))
            if decode(data)[0] == result and decisive() == named:
                entry.write(32 + len(data), [sha256(entry.path.name.encode() + data).digest(), data])
        return result


class Entry(Struct, frozen=True):
    """Locates one file, which is never changed once it has its name. Its reader must check its bytes."""

    path: Path
    limit: int  # of the folder, or 0 if nothing is to be written

    def open(self) -> BinaryIO:
        """Opens the file, and marks it as just used."""
        with contextlib.suppress(OSError):  # the folder may be read-only
            os.utime(self.path)
        return self.path.open("rb")

    def discard(self) -> None:
        with contextlib.suppress(OSError):
            self.path.unlink()

    def write(self, size: int, parts: Iterable[bytes | memoryview]) -> None:
        """Writes the file if there is room, unless another process does so first. It raises no OSError."""
        if size > self.limit or os.path.exists(self.path):  # noqa: PTH110 (pathlib's may raise)
            return
        draft = Entry(self.path.with_suffix(f".{secrets.token_hex(8)}"), self.limit)
        try:
            trim(self.path, ENTRY, self.limit - size)
            if shutil.disk_usage(self.path.parent).free < size + SPARE_BYTES:
                log.info("The disk of %s is nearly full, so nothing is kept there", self.path.parent)
                return
            with open(draft.path, "xb", opener=lambda path, flags: os.open(path, flags, 0o400)) as file:
                for part in parts:
                    file.write(part)
            if not self.path.exists():  # or else others may have mapped that one, and this process should share it
                draft.path.replace(self.path)
            trim(self.path, ENTRY, self.limit)
        except OSError as error:
            log.info("Nothing is kept in %s for the next start: %s", self.path.parent, error.strerror)
        finally:
            draft.discard()


def cache_home() -> str:
    """Returns the folder under which Shardline's caches are by default. It may begin with a tilde."""
    return f"{os.environ.get('XDG_CACHE_HOME') or '~/.cache'}/shardline"


def trim(kept: Path, pattern: re.Pattern[str], limit: int) -> list[Path]:
    """Removes the least recently used entries beside `kept` until all fit the limit, and returns them.

    An entry is a file or a flat folder whose name matches. Other processes may be trimming too.
    """
    found, removed = {}, []
    for path in kept.parent.iterdir():
        with contextlib.suppress(OSError):
            if pattern.fullmatch(path.name):
                files = path.iterdir() if path.is_dir() else [path]
                found[path] = path.stat().st_mtime_ns, sum(file.stat().st_size for file in files)
    total = sum(size for _, size in found.values())
    for path in sorted(found.keys() - {kept}, key=found.__getitem__):
        if total <= limit:
            break
        with contextlib.suppress(FileNotFoundError):
            (shutil.rmtree if path.is_dir() else os.unlink)(path)
        total -= found[path][1]
        removed.append(path)
    return removed


def _make_private(folder: Path) -> bool:
    """Makes the folder, and says whether only this user can write to it. A chat template in it would be run."""
    try:
        folder.mkdir(0o700, parents=True, exist_ok=True)
        status = folder.stat()
    except (OSError, ValueError) as error:
        _say_once(logging.INFO, f"The start cache {folder} cannot be used: {getattr(error, 'strerror', error)}")
        return False
    if not (private := status.st_uid == os.geteuid() and not status.st_mode & 0o022):
        _say_once(logging.WARNING, f"The start cache {folder} is not used, since another user could write to it")
    return private


@cache
def _say_once(level: int, message: str) -> None:
    log.log(level, "%s", message)


@cache
def build_digest() -> bytes:
    """Hashes Shardline's own code, the versions of the libraries that read a model, and the processor's features."""
    digest = sha256(sys.version.encode())
    for package in PACKAGES:
        for folder in getattr(importlib.util.find_spec(package), "submodule_search_locations", ()):
            for path in sorted(Path(folder).rglob("*.py")):
                digest.update(sha256(path.read_bytes()).digest())
    with contextlib.suppress(ImportError):
        if (native := importlib.util.find_spec("shardline_kernels.cpu._native")) and native.origin:
            digest.update(Path(native.origin).read_bytes())
    for library in LIBRARIES:
        with contextlib.suppress(importlib.metadata.PackageNotFoundError):
            digest.update(f"{library} {importlib.metadata.version(library)}".encode())
    with contextlib.suppress(OSError), Path("/proc/cpuinfo").open("rb") as lines:  # torch's rounding depends on them
        digest.update(next((line for line in lines if line.startswith((b"flags", b"Features"))), b""))
    digest.update(os.environb.get(b"ATEN_CPU_CAPABILITY", b""))
    return digest.digest()


class _Warnings(logging.Handler):
    """Records the warnings of the thread that made it."""

    def __init__(self) -> None:
        super().__init__(logging.WARNING)
        self.messages: list[str] = []
        self._thread = threading.get_ident()
        self._alone = not log.hasHandlers()

    def emit(self, record: logging.LogRecord) -> None:
        if record.thread == self._thread:
            self.messages.append(record.getMessage())
        if self._alone and logging.lastResort:  # which prints only while no handler is set
            logging.lastResort.handle(record)
