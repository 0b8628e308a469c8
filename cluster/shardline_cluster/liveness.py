"""Notices when Ray dies, or it or one of a server's actors is stopped. Import it only once `connect` has run.

The kernel says whether a process is stopped, so a slow one is never blamed. Time is counted in ticks, so a pause of the
watcher itself counts for nothing. The ranks have their own watchdog.
"""

import asyncio
import contextlib
import logging
import os
import re
from typing import NoReturn

import psutil
import ray

from shardline_cluster.blocking import off_loop
from shardline_cluster.replica.process import Process
from shardline_cluster.service import Service, node_address
from shardline_core.errors import SetupError

log = logging.getLogger("shardline")

TICK_SECONDS = 0.5
RESUME_TICKS, KILL_TICKS = 6, 30
ESSENTIAL = ("raylet", "gcs_server")  # the raylet exits when one of its agents does
AGENT = re.compile(r"ray::\w+Agent|.*/ray/.*agent(/main)?\.py")  # its title, or its script until it has one
NODE_SECONDS = 3  # between two looks at the cluster's nodes
RECONNECT_VARIABLE = "RAY_gcs_rpc_server_reconnect_timeout_s"
RECONNECT_SECONDS = 60  # its default. Once the head has been gone so long, Ray ends this process with no clean-up
NODE_LOST = "Ray has lost this node: its raylet, or an agent of that, has died or stopped. Start the server again."


async def keep_running(process: psutil.Process, name: str) -> None:
    """Returns once the process has ended. It resumes one that is stopped, and kills one that stays so."""
    ticks = 0
    with contextlib.suppress(psutil.NoSuchProcess):
        while process.is_running() and (status := process.status()) != psutil.STATUS_ZOMBIE:
            ticks = ticks + 1 if status in (psutil.STATUS_STOPPED, psutil.STATUS_TRACING_STOP) else 0
            with contextlib.suppress(psutil.AccessDenied):
                if ticks == RESUME_TICKS:
                    log.warning("%s (pid %d) is stopped by a signal or a debugger. Resuming it", name, process.pid)
                    process.resume()
                elif ticks == KILL_TICKS:
                    log.error("%s (pid %d) is still stopped. Killing it", name, process.pid)
                    process.kill()
            await asyncio.sleep(TICK_SECONDS)


def holder_here() -> str:
    """Names the part that holds this node's sources."""
    return f"source holder on {node_address()}"


def register_actor(service: Service, part: str) -> None:
    """Records the calling actor's process in the ledger, for `watch_actor`."""
    service.write(f"{part} process", Process.current())


async def watch_actor(service: Service, part: str) -> NoReturn:
    """Keeps one of the service's actors on this node from staying stopped. It does not restart a dead one."""
    while True:
        with contextlib.suppress(psutil.Error, ray.exceptions.RayError):
            if recorded := await off_loop(service.read, f"{part} process"):
                process = psutil.Process(recorded.pid)
                if abs(process.create_time() - recorded.created) < 2:  # or another process has taken its id
                    await keep_running(process, f"The {part}")
        await asyncio.sleep(TICK_SECONDS)


async def watch_embedded_ray() -> NoReturn:
    """Keeps a private Ray's processes from staying stopped, and raises SetupError once Ray cannot go on."""

    async def watch(process: psutil.Process) -> None:
        with contextlib.suppress(psutil.NoSuchProcess):
            if (name := process.name()) in ESSENTIAL:
                await keep_running(process, f"The embedded Ray's {name}")
                raise SetupError(f"The embedded Ray's {name} (pid {process.pid}) has died. Start the server again.")
            if any(map(AGENT.fullmatch, process.cmdline())):
                await keep_running(process, "An agent of the embedded Ray")

    await asyncio.gather(*map(watch, psutil.Process().children(recursive=True)))
    raise SetupError("The embedded Ray has died. Start the server again.")


async def watch_cluster(detached: bool) -> None:
    """Raises SetupError once a joined cluster has lost its head, or this node."""
    answered = asyncio.Event()
    await asyncio.gather(_watch_head(answered, detached), _watch_node(answered))


async def _watch_head(answered: asyncio.Event, detached: bool) -> NoReturn:
    """Gives up on a head before Ray does. A closed port is final, unless the service is detached or Ray is set to wait.

    A head that keeps its state in Redis may return, and no other node can tell whether it does keep it there.

    While the head has `answered` Ray's own calls, a failure is this process's, which may be out of descriptors.
    """
    address, patience = ray.get_runtime_context().gcs_address, os.environ.get(RECONNECT_VARIABLE)
    host, _, port = address.rpartition(":")
    failures = 0
    while True:
        second = asyncio.create_task(asyncio.sleep(1))
        try:
            _, connection = await asyncio.wait_for(asyncio.open_connection(host.strip("[]"), int(port)), 1)
            connection.close()
            failures = 0
        except OSError as error:
            failures = 1 if answered.is_set() else failures + 1
            final = isinstance(error, ConnectionRefusedError) and not (patience or detached)
            if failures > (2 if final else 0.8 * float(patience or RECONNECT_SECONDS)):
                raise SetupError(f"Ray's head at {address} is gone. Start Ray and the server again.") from None
        answered.clear()
        await second


async def _watch_node(answered: asyncio.Event) -> NoReturn:
    this_node = ray.get_runtime_context().get_node_id()
    while True:
        await asyncio.sleep(NODE_SECONDS)
        with contextlib.suppress(ray.exceptions.RayError):  # which `_watch_head` judges
            if any(node["NodeID"] == this_node and not node["Alive"] for node in await off_loop(ray.nodes)):
                raise SetupError(NODE_LOST)
            answered.set()
