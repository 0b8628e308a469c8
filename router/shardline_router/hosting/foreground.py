"""Runs `shardline serve` in the foreground: this process is the router or the routers' coordinator.

All that it starts ends with it.
"""

import asyncio
import contextlib
import ctypes
import logging
import multiprocessing
import signal
import threading
from collections.abc import Iterator
from concurrent.futures import BrokenExecutor, Executor, ProcessPoolExecutor
from pathlib import Path
from typing import TYPE_CHECKING

import uvloop
from msgspec.structs import replace

from shardline_cluster.connection import LEAVE_SECONDS, connect
from shardline_cluster.control.startup import find_nodes, first_states, pin_models
from shardline_core.admin.key_file import generated_key, key_path
from shardline_core.errors import SetupError
from shardline_core.settings import ServeSettings
from shardline_kernels.gpu import count_gpus, emulated_gpus
from shardline_router.hosting.launch import passed_environment
from shardline_router.hosting.replica_log import ProgressBars
from shardline_router.hosting.sockets import Sockets, take_ports

if TYPE_CHECKING:
    from shardline_cluster.service import Service
    from shardline_router.hosting.session import Session

log = logging.getLogger("shardline")

STOP_SIGNALS = (signal.SIGINT, signal.SIGTERM, signal.SIGHUP)
PR_SET_PDEATHSIG = 1


def serve(settings: ServeSettings, bars: ProgressBars | None) -> None:
    signals = [
        number for number in STOP_SIGNALS if number != signal.SIGHUP or signal.getsignal(number) != signal.SIG_IGN
    ]
    _handle(signals, signal.default_int_handler)
    sockets = take_ports(settings)
    with contextlib.ExitStack() as stack:
        with _child_for_torch() as child:
            pinning = child.submit(pin_models, settings)

            def gpus() -> int:
                pinning.result()  # a wrong model is refused before Ray starts
                on_cpus = all(each.device == "cpu" for each in settings.deployments)
                return 0 if on_cpus else child.submit(_count_gpus).result()

            if settings.ray_address:
                pinning.result()
            with contextlib.suppress(OSError):  # a killed server's, which `Client` would prefer to its variable
                key_path(sockets.port).unlink()
            admin_key = settings.admin_key or stack.enter_context(generated_key(sockets.port))
            stack.enter_context(connect(settings.ray_address, gpus))
            stack.callback(_handle, signals, signal.SIG_IGN)  # the clean-up that follows must not be cut short
            _handle(signals, signal.default_int_handler)  # Ray has put in its own
            nodes = find_nodes(settings, pinned := pinning.result())
            first = child.submit(first_states, settings, pinned, nodes).result()
        from shardline_cluster.replica.early import start_early_ranks
        from shardline_cluster.service import Service

        service = Service.of_this_job()
        _held = start_early_ranks(service.label, first.early_ranks)
        from shardline_cluster.control.desired import write_first_state
        from shardline_router.hosting.coordinator import open_session

        if not settings.admin_key:
            log.info("The admin key is in %s", key_path(sockets.port))
        write_first_state(service, first)
        if settings.ray_address:
            stack.callback(_remove, service)
            stack.callback(_handle, signals, signal.SIG_IGN)  # nor must that removal
        session = open_session(replace(settings, admin_key=admin_key), service, str(Path.cwd()), passed_environment())
        with contextlib.suppress(asyncio.CancelledError):
            uvloop.run(_until_signalled(session, sockets, bars, signals))


@contextlib.contextmanager
def _child_for_torch() -> Iterator[Executor]:
    """Gives a forked child for the start-up work that imports torch, which the router must stay without.

    The controller could do that work, but a wrong model would then be refused only after Ray has started.
    """
    child = ProcessPoolExecutor(1, multiprocessing.get_context("fork"), _end_with_parent)
    try:
        yield child
    except SetupError:
        child.shutdown()  # it is idle, and exiting while its thread still runs can print a traceback
        raise
    except BrokenExecutor:
        raise SetupError("The process that reads the model was killed. Has the machine run out of memory?") from None
    finally:
        child.shutdown(wait=False)


def _count_gpus() -> int:
    """Asks torch only where a GPU's driver is installed, since its import takes seconds."""
    try:
        ctypes.CDLL("libcuda.so.1")
    except OSError:
        if not emulated_gpus() and not Path("/dev/kfd").exists():  # AMD's
            return 0
    return count_gpus()


def _end_with_parent() -> None:
    _handle(list(STOP_SIGNALS), signal.SIG_IGN)
    ctypes.CDLL(None).prctl(PR_SET_PDEATHSIG, signal.SIGKILL, 0, 0, 0)


def _remove(service: "Service") -> None:
    """Deletes the ledger from a cluster that outlives this process, without waiting long for a head that is gone."""
    (removal := threading.Thread(target=service.remove, daemon=True)).start()
    removal.join(LEAVE_SECONDS)


async def _until_signalled(
    session: "Session", sockets: Sockets, bars: ProgressBars | None, signals: list[signal.Signals]
) -> None:
    """Runs the session. A first SIGTERM drains it, and any other stop signal cancels it."""
    task, loop = asyncio.current_task(), asyncio.get_running_loop()
    assert task
    for number in signals:
        loop.add_signal_handler(number, task.cancel)

    def drain() -> None:
        loop.add_signal_handler(signal.SIGTERM, task.cancel)
        session.draining.set()

    loop.add_signal_handler(signal.SIGTERM, drain)
    await session.run(sockets, bars)


def _handle(signals: list[signal.Signals], handler: "signal._HANDLER") -> None:
    for number in signals:
        signal.signal(number, handler)
