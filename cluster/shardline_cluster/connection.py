"""Starts a private Ray or joins a cluster, and cleans up after it. Do not import Ray before `connect` has run."""

import contextlib
import ctypes
import logging
import os
import secrets
import site
import socket
import subprocess
import sys
import tempfile
import threading
import warnings
from collections.abc import Callable, Iterator
from functools import partialmethod
from pathlib import Path
from typing import Any
from unittest.mock import patch

import psutil

from shardline_cluster.priority import NICENESS
from shardline_core.errors import SetupError, first_line

OBJECT_STORE_BYTES = 80 << 20  # Ray's minimum; nothing large goes through it
MAX_TEMP_PATH = 20  # Ray's sockets lie some 85 characters further down, and a socket's path has at most 107
LEAVE_SECONDS = 1.5
PR_SET_CHILD_SUBREAPER = 36
# Ray's timers serve a dashboard and a scheduler across nodes, and a private Ray has neither.
QUIET_WHEN_IDLE = {
    "RAY_enable_metrics_collection": "0",
    "RAY_task_events_report_interval_ms": "0",
    "RAY_raylet_report_resources_period_milliseconds": "1000",
    "RAY_raylet_check_gc_period_milliseconds": "1000",
    "RAY_memory_monitor_refresh_ms": "0",
    "RAY_enable_worker_prestart": "0",
}
# A raylet often tries its object store before that listens, and would sleep a second. It still tries for 10 s in all.
QUICK_RETRIES = {
    "RAY_raylet_client_connect_timeout_milliseconds": "20",
    "RAY_raylet_client_num_connect_attempts": "500",
}
RUNTIME_ENV_VARIABLES = {"RAY_RUNTIME_ENV_HOOK", "RAY_JOB_CONFIG_JSON_ENV_VAR"}  # they may give every actor one


@contextlib.contextmanager
def connect(address: str | None, gpus: Callable[[], int] = int) -> Iterator[None]:
    """Joins the cluster at `address`, or starts a private Ray with `gpus()` GPUs.

    That is called once Ray is imported and before any of it starts, so it may wait for other work, and raise.

    Call it on the main thread, as Ray's processes end with the thread that started them.
    Afterwards the process should end by `os._exit`, since Ray's exit handlers may wait on a head that is gone.
    """
    warnings.filterwarnings("ignore", module="ray")
    os.environ["RAY_USAGE_STATS_ENABLED"] = "0"
    os.environ.setdefault(NICENESS, "0")  # a private Ray inherits it
    with _joined(address) if address else _embedded(gpus):
        yield


def private_environment(folder: Path) -> dict[str, str]:
    """Returns the variables that keep a Ray head on loopback, with its files in `folder`."""
    from huggingface_hub import constants

    # Unless HOME holds a cluster config, the head asks cloud metadata addresses where it is running.
    (folder / "ray_bootstrap_config.yaml").write_text("{}")
    return {
        "HOME": str(folder),
        "HF_HOME": constants.HF_HOME,
        "HF_HUB_CACHE": constants.HF_HUB_CACHE,
        "PYTHONUSERBASE": site.getuserbase(),
        "TRITON_HOME": os.environ.get("TRITON_HOME", str(Path.home())),  # so that compiled kernels outlive the server
        "RAY_TMPDIR": str(folder),
        "RAY_ENABLE_UV_RUN_RUNTIME_ENV": "0",  # under `uv run` too, the workers are to run this very Python
        "RAY_USAGE_STATS_ENABLED": "0",
        "RAY_ENABLE_WINDOWS_OR_OSX_CLUSTER": "0",  # "no clusters": on Linux too, it binds everything to loopback
    }


def temporary_folder() -> tempfile.TemporaryDirectory[str]:
    parent = tempfile.gettempdir() if len(tempfile.gettempdir()) <= MAX_TEMP_PATH else "/tmp"
    return tempfile.TemporaryDirectory(prefix="shardline-", dir=parent, ignore_cleanup_errors=True)


@contextlib.contextmanager
def _embedded(gpus: Callable[[], int]) -> Iterator[None]:
    ctypes.CDLL(None).prctl(PR_SET_CHILD_SUBREAPER, 1, 0, 0, 0)  # so that Ray's orphans stay ours to find
    token = {"RAY_AUTH_MODE": "token", "RAY_AUTH_TOKEN": secrets.token_hex(32)}  # keeps other local users out
    with temporary_folder() as folder, patch.dict(os.environ, token), _sweeper(folder) as sweeper:
        # In a process group of their own, Ray's processes miss a signal to ours, and can serve while the router drains.
        in_its_group = partialmethod(subprocess.Popen.__init__, process_group=sweeper.pid)
        earlier = set(psutil.Process().children(recursive=True))
        try:
            with (
                patch.dict(os.environ, private_environment(Path(folder)) | QUIET_WHEN_IDLE | QUICK_RETRIES),
                patch.object(subprocess.Popen, "__init__", in_its_group),
            ):
                _start_embedded(earlier, gpus)
            yield
        finally:
            _stop_embedded(earlier)


def _sweeper(folder: str) -> subprocess.Popen[bytes]:
    """Starts the leader of a new process group. Once this process ends, it kills the group and deletes `folder`."""
    script = 'read line; rm -rf -- "$0"; kill -s KILL 0'
    return subprocess.Popen(
        ["/bin/sh", "-c", script, folder],
        stdin=subprocess.PIPE,
        stdout=subprocess.DEVNULL,
        stderr=subprocess.DEVNULL,
        process_group=0,
    )


def _start_embedded(earlier: set[psutil.Process], count_gpus: Callable[[], int]) -> None:
    """Starts Ray, and tries twice: on a starved machine Ray gives up on its own agents until their files are cached."""
    from shardline_cluster.ray_compat import cpu_quota, without_unused_services

    gpus = count_gpus()
    options = {
        "num_cpus": max(1, min(len(os.sched_getaffinity(0)), int(cpu_quota()))),
        "num_gpus": gpus,
        "include_dashboard": False,
        "object_store_memory": OBJECT_STORE_BYTES,
    }
    with without_unused_services(runtime_envs=bool(gpus or os.environ.keys() & RUNTIME_ENV_VARIABLES)):
        try:
            _init("local", options)
        except SetupError:
            _stop_embedded(earlier)
            _init("local", options)


def _stop_embedded(earlier: set[psutil.Process]) -> None:
    """Kills Ray's processes. Its own shutdown leaves agents for a minute, and misses an interrupted start."""
    _leave()
    for _ in range(2):  # one may have forked meanwhile
        started = set(psutil.Process().children(recursive=True)) - earlier
        for process in started:
            with contextlib.suppress(psutil.NoSuchProcess):
                process.kill()
        psutil.wait_procs(started, timeout=0.5)


def _init(address: str, options: dict[str, Any]) -> None:
    import ray

    from shardline_cluster.ray_compat import silence_worker_errors

    silence_worker_errors()
    # Ray puts the current folder on its workers' import path, where a model's folder could supply code.
    try:
        with contextlib.chdir(Path(__file__).parent):
            ray.init(address=address, log_to_driver=False, logging_level=logging.ERROR, **options)
    except Exception as error:  # it raises plain Exceptions too
        what = "The embedded Ray did not start" if address == "local" else f"Could not join Ray at {address}"
        raise SetupError(f"{what}: {first_line(error)}") from error


def _leave() -> None:
    """Disconnects from Ray within a time limit, because its shutdown waits long for a head that is gone."""
    if shutdown := getattr(sys.modules.get("ray"), "shutdown", None):
        thread = threading.Thread(target=shutdown, daemon=True)
        thread.start()
        thread.join(LEAVE_SECONDS)


@contextlib.contextmanager
def _joined(address: str) -> Iterator[None]:
    if address == "auto":
        from shardline_cluster.ray_compat import find_local_cluster

        try:
            address = find_local_cluster()
        except ConnectionError:
            raise SetupError("No Ray runs on this machine. Run this on a node of the cluster, or start one.") from None
    _check_reachable(address)
    try:
        _init(address, {})
        yield
    finally:
        _leave()


def _check_reachable(address: str) -> None:
    """Refuses a dead address at once, where Ray would retry it for many minutes."""
    host, _, port = address.rpartition(":")
    if "://" in address or not host or not port.isdecimal() or int(port) > 65535:
        raise SetupError(f"--ray-address {address} must be the head's HOST:PORT, or auto.")
    try:
        socket.create_connection((host.strip("[]"), int(port)), timeout=10).close()
    except OSError as error:
        raise SetupError(f"No Ray cluster answers at {address}: {error.strerror or error}.") from error
