"""Opens the kind of store that a location names. A network's library is imported only when it is needed."""

import threading
from contextvars import ContextVar

from shardline_core.errors import SetupError
from shardline_core.storage.disk import DiskStore
from shardline_core.storage.location import Location
from shardline_core.storage.store import Store, WritableStore

# Stops the stores that are opened with no `stop` of their own, such as those of an operation's planning.
STOP: ContextVar[threading.Event | None] = ContextVar("stop", default=None)


def open_store(location: Location, stop: threading.Event | None = None) -> Store:
    """Opens a store for reading. Once `stop` is set, its reads, writes and retries raise CancelledError."""
    if location.is_http:
        from shardline_core.storage.http import HttpStore

        return HttpStore(location, stop or STOP.get() or threading.Event())
    return open_writable(location, stop)


def open_writable(location: Location, stop: threading.Event | None = None) -> WritableStore:
    if location.is_http:
        raise SetupError(f"{location.describe()} cannot be written over HTTP. Name a folder or an s3:// URI.")
    stop = stop or STOP.get() or threading.Event()
    if location.is_local:
        return DiskStore(location, stop)
    from shardline_core.storage.s3 import S3Store

    return S3Store(location, stop)
