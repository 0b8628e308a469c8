"""The key-value store through which the ranks of a torch.distributed group meet."""

import os
import socket
import tempfile
from datetime import timedelta
from pathlib import Path

from torch._C._distributed_c10d import FileStore, Store, TCPStore

ONE_MACHINE = "127.0.0.1"


class RendezvousStore:
    """Rank 0 hosts the store. On one machine it is a file, because a TCPStore's client asks DNS about every address."""

    def __init__(self, host: str) -> None:
        self._server: TCPStore | None = None
        if host == ONE_MACHINE:
            descriptor, self.path = tempfile.mkstemp(prefix="shardline-group-")
            os.close(descriptor)
            return
        # Left to itself, TCPStore would listen on every interface.
        listener = socket.create_server((host, 0), family=socket.AF_INET6 if ":" in host else socket.AF_INET)
        port = listener.getsockname()[1]
        self._server = TCPStore(host, port, is_master=True, wait_for_workers=False, master_listen_fd=listener.detach())
        self.path = f"{host}:{port}"

    def close(self) -> None:
        self._server = None
        if self.path.startswith("/"):
            Path(self.path).unlink(missing_ok=True)


def connect(path: str, seconds: float) -> Store:
    """Opens a client of the store, whose calls give up after `seconds`."""
    check_open(path)
    if path.startswith("/"):
        store = FileStore(path, -1)
        store.set_timeout(timedelta(seconds=seconds))
        return store
    host, _, port = path.rpartition(":")
    return TCPStore(host, int(port), timeout=timedelta(seconds=seconds), wait_for_workers=False)


def check_open(path: str) -> None:
    """Raises if the store's file is gone. A FileStore would wait for it to come back, whereas a TCPStore raises."""
    if path.startswith("/") and not Path(path).exists():
        raise RuntimeError("rank 0 has closed the group")
