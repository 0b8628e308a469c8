"""Holds a server's local sources on one node, within a limit on disk use. Import it only once Ray is connected."""

import os
import secrets
import shutil
import threading
import time
from collections.abc import Sequence
from concurrent.futures import Future, ThreadPoolExecutor, wait
from pathlib import Path
from typing import NamedTuple
from urllib.parse import urlsplit

import psutil
from ray.exceptions import RayError

from shardline_cluster.liveness import holder_here, register_actor
from shardline_cluster.service import CONTROLLER, Service
from shardline_core.errors import SetupError
from shardline_core.storage.holds import Hold, copies_folder, hold_folder, sweep_on_exit
from shardline_core.storage.location import Location
from shardline_workers.checkpoints.sources.pinned import Located, Sent

LOOK_SECONDS = 1.0  # for the end of the server
SMALL_BYTES = 10**9  # copies up to this size are not logged, and may together go to a folder that is in memory


class HoldReport(NamedTuple):
    """Describes a node's sources, by the names of their holds."""

    lost: dict[str, str]  # why a source can no longer be read
    uncopied: dict[str, str]  # why a source would not survive a rewrite in place
    copied: dict[str, str]  # the size and the place of a large copy


class Holder:
    """Holds the sources that it was last given, and releases all others."""

    def __init__(self, copy_limit: int) -> None:
        self._copy_limit = copy_limit
        self._holds: dict[str, Hold] = {}
        self._copies: dict[str, Future[None]] = {}
        self._copier = ThreadPoolExecutor(1)
        self._copy_began = 0.0  # the latest
        self._server: Location | None = None

    def serve(self, host: str) -> Location:
        """Says where the ranks of other nodes can read the updates that it holds."""
        self._server = self._server or _serve(host, 0, f"Bearer {secrets.token_hex(16)}")
        return self._server

    def _serve_again(self, remote: Location | None) -> None:
        """Takes the address of a holder that has died, as the ranks know no other."""
        if remote and not self._server:
            parts = urlsplit(remote.base)
            self._server = _serve(parts.hostname or "", parts.port or 0, remote.authorization)

    def hold(self, sources: Sequence[Located], seconds: float = 0) -> HoldReport:
        """Opens and copies the sources that are not held. It waits for a copy until that has run for `seconds`."""
        wanted, report = {source.location.hold: source for source in sources}, HoldReport({}, {}, {})
        for name in [name for name, hold in self._holds.items() if name not in wanted or not hold.intact]:
            self._holds.pop(name).close()
            self._copies.pop(name, None)
        for name, source in wanted.items():
            try:
                if name not in self._holds:
                    self._holds[name] = _open(source)
                self._holds[name].link()
                if isinstance(source, Sent):  # its memory is sealed, so it needs no copy
                    self._serve_again(source.remote)
                    continue
                if name not in self._copies:
                    self._check_room(self._holds[name].size)
                    self._copies[name] = self._copier.submit(self._holds[name].copy, source.file_times())
                    self._copy_began = time.monotonic()
                elif self._copies[name].done():
                    self._copies[name].result()
                if (size := self._holds[name].size) > SMALL_BYTES:
                    report.copied[name] = f"{size / 1e9:.1f} GB in {copies_folder()}"
            except SetupError as error:
                report.lost[name] = str(error)
            except OSError as error:
                report.uncopied[name] = error.strerror or str(error)
        wait(self._copies.values(), max(0, self._copy_began + seconds - time.monotonic()))
        return report

    def _check_room(self, size: int) -> None:
        if (total := size + sum(self._holds[name].size for name in self._copies)) > self._copy_limit:
            raise OSError(f"the copies would exceed SHARDLINE_STORAGE_COPY_GB, {self._copy_limit / 1e9:g}")
        if total > SMALL_BYTES and _in_memory(copies_folder()):
            raise OSError(f"{copies_folder()} is in memory, and TMPDIR can name a folder on a disk")
        unwritten = sum(self._holds[name].size for name, copy in self._copies.items() if not copy.done())
        if size + unwritten > shutil.disk_usage(copies_folder()).free // 2:
            raise OSError(f"it would take over half of the free space in {copies_folder()}, which TMPDIR can move")


class HolderActor(Holder):
    """Runs a holder as a Ray actor that outlives any one controller, and exits when its server has ended."""

    def __init__(self, service: Service, server_id: str, copy_limit: int) -> None:
        super().__init__(copy_limit)
        register_actor(service, holder_here())
        self._sweeper = sweep_on_exit(hold_folder(server_id))
        threading.Thread(target=self._exit_with, args=[service, server_id], daemon=True).start()

    def _exit_with(self, service: Service, server_id: str) -> None:
        try:
            while _lives(service, server_id):
                time.sleep(LOOK_SECONDS)
        finally:
            self.exit()

    def exit(self) -> None:
        """Ends this process. Ray's own ways to end an actor would also kill the child that removes the links."""
        os._exit(0)


def _serve(host: str, port: int, authorization: str) -> Location:
    from shardline_cluster.control.update_server import serve_updates  # aiohttp is slow to import

    return serve_updates(host, port, authorization)


def _lives(service: Service, server_id: str) -> bool:
    """A controller that Ray is restarting keeps its name. A server that replaces this one has another id."""
    try:
        return service.has(CONTROLLER) and service.read("server_id") == server_id
    except (RayError, TimeoutError):  # a slow head must not cost the only copy. Ray ends this process if it is gone
        return True


def _in_memory(folder: str) -> bool:
    mounts = {Path(each.mountpoint): each.fstype for each in psutil.disk_partitions(all=True)}
    path = Path(folder).resolve()
    return next((mounts[each] for each in (path, *path.parents) if each in mounts), "") in ("tmpfs", "ramfs")


def _open(source: Located) -> Hold:
    source.check_unchanged()  # first, for an error that names the fault, and since opening a pipe would never return
    hold = Hold(source.location.hold, [Path(source.location.base, name) for name in source.file_times()])
    try:
        source.check_unchanged()  # this reads the files that were opened
    except SetupError:
        hold.close()
        raise
    return hold
