"""Starts a private Ray or joins a cluster, and leaves nothing behind. Ray must not be imported before this runs."""

import contextlib
import logging
import os
import secrets
import socket
import tempfile
import warnings
from collections.abc import Iterator
from pathlib import Path
from unittest.mock import patch

import psutil

from shardline_workers.errors import SetupError, first_line

OBJECT_STORE_BYTES = 80 << 20  # Ray's minimum; nothing large goes through it
MAX_TEMP_PATH = 20  # Ray's sockets lie some 85 characters further down, and a socket's path has at most 107


@contextlib.contextmanager
def connect(address: str | None) -> Iterator[None]:
    """Must run on the main thread, as Ray's processes end with the thread that started them."""
    warnings.filterwarnings("ignore", module="ray")
    os.environ["RAY_USAGE_STATS_ENABLED"] = "0"
    with _joined(address) if address else _embedded():
        yield


def private_environment(folder: Path) -> dict[str, str]:
    """The variables that keep a Ray head on loopback, with its files in `folder`."""
    from huggingface_hub import constants

    # Unless HOME holds a cluster config, the head asks cloud metadata addresses where it is running.
    (folder / "ray_bootstrap_config.yaml").write_text("{}")
    return {
        "HOME": str(folder),
        "HF_HOME": constants.HF_HOME,
        "HF_HUB_CACHE": constants.HF_HUB_CACHE,
        "RAY_TMPDIR": str(folder),
        "RAY_USAGE_STATS_ENABLED": "0",
        "RAY_ENABLE_WINDOWS_OR_OSX_CLUSTER": "0",  # "no clusters": on Linux too, it binds everything to loopback
    }


def temporary_folder() -> tempfile.TemporaryDirectory[str]:
    parent = tempfile.gettempdir() if len(tempfile.gettempdir()) <= MAX_TEMP_PATH else "/tmp"
    return tempfile.TemporaryDirectory(prefix="shardline-", dir=parent, ignore_cleanup_errors=True)


@contextlib.contextmanager
def _embedded() -> Iterator[None]:
    earlier = set(psutil.Process().children(recursive=True))
    token = {"RAY_AUTH_MODE": "token", "RAY_AUTH_TOKEN": secrets.token_hex(32)}  # keeps other local users out
    with temporary_folder() as folder, patch.dict(os.environ, token):
        try:
            with patch.dict(os.environ, private_environment(Path(folder))):
                import ray

                ray.init(
                    address="local",
                    num_cpus=_cores(),
                    num_gpus=0,
                    include_dashboard=False,
                    object_store_memory=OBJECT_STORE_BYTES,
                    log_to_driver=False,
                    logging_level=logging.ERROR,
                )
            yield
        finally:
            _stop_embedded(earlier)


def _stop_embedded(earlier: set[psutil.Process]) -> None:
    """Ray's own shutdown leaves its agents running for a minute, and misses a start that was interrupted."""
    started = set(psutil.Process().children(recursive=True)) - earlier
    try:
        import ray

        ray.shutdown()
    finally:
        for process in started:
            with contextlib.suppress(psutil.NoSuchProcess):
                process.kill()


def _cores() -> int:
    """The cores that this process may use, by its affinity and its container's quota."""
    from ray._private.utils import get_num_cpus

    return max(1, min(len(os.sched_getaffinity(0)), int(get_num_cpus())))


@contextlib.contextmanager
def _joined(address: str) -> Iterator[None]:
    if address != "auto":
        _check_reachable(address)
    import ray

    try:
        ray.init(address=address, log_to_driver=False, logging_level=logging.ERROR)
    except Exception as error:  # a refused token, another version of Ray, no cluster to find
        raise SetupError(f"Could not join the Ray cluster at {address}: {first_line(error)}") from error
    try:
        yield
    finally:
        ray.shutdown()


def _check_reachable(address: str) -> None:
    """Ray itself retries a dead address for many minutes."""
    host, _, port = address.rpartition(":")
    if "://" in address or not host or not port.isdecimal() or int(port) > 65535:
        raise SetupError(f"--ray-address {address} must be the head's HOST:PORT, or auto.")
    try:
        socket.create_connection((host.strip("[]"), int(port)), timeout=10).close()
    except OSError as error:
        raise SetupError(f"No Ray cluster answers at {address}: {error.strerror or error}.") from error
