"""Keeps the file through which `shardline admin` finds a local server's generated key."""

import contextlib
import os
import secrets
import tempfile
from collections.abc import Iterator
from pathlib import Path

from shardline_core.errors import SetupError


def state_folder() -> Path:
    """Returns the folder for what outlives a server, unless --state-dir names another."""
    return Path(os.environ.get("XDG_STATE_HOME") or Path.home() / ".local/state") / "shardline"


def key_path(port: int) -> Path:
    return state_folder() / f"admin-{port}.key"


@contextlib.contextmanager
def generated_key(port: int) -> Iterator[str]:
    """Yields a new key, which is in a file that only this user can read until the block ends."""
    key = secrets.token_urlsafe(32)
    store_key(port, key)
    try:
        yield key
    finally:
        key_path(port).unlink(missing_ok=True)


def store_key(port: int, key: str) -> None:
    path = key_path(port)
    try:
        path.parent.mkdir(mode=0o700, parents=True, exist_ok=True)
        with tempfile.NamedTemporaryFile("w", dir=path.parent, delete=False) as file:  # made with mode 0600
            file.write(key)
        Path(file.name).replace(path)
    except OSError as error:
        raise SetupError(f"The admin key cannot be written to {path}: {error.strerror}. Pass --admin-key.") from error


def stored_key(port: int) -> str | None:
    with contextlib.suppress(OSError):
        return key_path(port).read_text().strip()
    return None
