"""Opens the kind of store that a location names. A network's library is imported only when it is needed."""

import threading

from shardline_workers.errors import SetupError
from shardline_workers.storage.disk import DiskStore
from shardline_workers.storage.location import Location
from shardline_workers.storage.store import Store, WritableStore


def open_store(location: Location, stop: threading.Event | None = None) -> Store:
    """Once `stop` is set, the store's reads, writes and retries end with CancelledError."""
    if location.is_http:
        from shardline_workers.storage.http import HttpStore

        return HttpStore(location, stop or threading.Event())
    return open_writable(location, stop)


def open_writable(location: Location, stop: threading.Event | None = None) -> WritableStore:
    if location.is_http:
        raise SetupError(f"{location.describe()} cannot be written over HTTP. Name a folder or an s3:// URI.")
    if location.is_local:
        return DiskStore(location, stop or threading.Event())
    from shardline_workers.storage.s3 import S3Store

    return S3Store(location, stop or threading.Event())
