"""The Python that forks, until its standard input closes.

That is a socket with orders for commands. Given the number of a listening socket, it forks a cluster's workers instead.
"""

import atexit
import ctypes
import fcntl
import gc
import importlib
import json
import os
import runpy
import select
import signal
import socket
import sys
import threading
import traceback
from pathlib import Path

import psutil

LIBRARIES = (
    *("torch", "transformers.models.llama.configuration_llama", "transformers.models.auto.tokenization_auto"),
    *("aiohttp.web", "click", "msgspec", "prometheus_client", "rich.progress", "rich.table"),
)
SITE = Path(__file__).with_name("site")
ORDER_BYTES = 1 << 20


def preload(*names):
    gc.disable()
    for name in names:
        importlib.import_module(name)
    gc.freeze()
    gc.enable()


def close(*descriptors):
    for descriptor in descriptors:
        os.close(descriptor)


def pretend_about_memory():
    """While the file `free-memory` lies beside the forker's socket, a worker sees that many bytes free."""
    real, file = psutil.virtual_memory, Path(os.environ["WORKER_FORKER"]).with_name("free-memory")
    psutil.virtual_memory = lambda: real()._replace(available=int(file.read_text())) if file.exists() else real()


def become(command, env, cwd, streams):
    for number, stream in enumerate(streams):
        os.dup2(stream, number)
    close(*streams)
    os.chdir(cwd)
    os.environ.clear()
    os.environ.update(env)
    sys.argv = command


def fork_commands():
    """Returns only in a fork of a fork, which is an orphan by the time that its id is sent."""
    with socket.socket(fileno=os.dup(0)) as link:
        while True:
            order, streams, *_ = socket.recv_fds(link, ORDER_BYTES, 3)
            if not order:
                os._exit(0)
            reading, writing = os.pipe()
            if not (parent := os.fork()):
                if not (orphan := os.fork()):
                    break
                os.write(writing, str(orphan).encode())
                os._exit(0)
            close(writing)
            os.waitpid(parent, 0)
            link.send(os.read(reading, 32))
            close(reading, *streams)
    close(reading, writing)
    os.setsid()
    become(*json.loads(order), streams)


def fork_workers(listener, lifeline, one_node):
    """Takes the orders of site/sitecustomize.py until `lifeline` closes. Returns only in a worker."""
    os.setpgid(0, 0)
    signal.signal(signal.SIGCHLD, signal.SIG_IGN)
    while lifeline not in select.select([listener, lifeline], [], [])[0]:
        with listener.accept()[0] as link:
            order, streams, *_ = socket.recv_fds(link, ORDER_BYTES, 3)
            if not order:
                continue
            command, env, cwd, path, stand_in = json.loads(order)
            if one_node and "ray" not in sys.modules:
                os.environ.update(env)
                preload("ray")
            if os.fork():
                close(*streams)
                continue
            close(listener.detach(), lifeline)
            signal.signal(signal.SIGCHLD, signal.SIG_DFL)
            die_with(link.detach())
            if one_node:
                os.setpgid(0, os.getpgid(stand_in))
            else:
                join_namespaces(stand_in)
            sys.path[:] = path
            become(command, env, cwd, streams)
            return pretend_about_memory()
    os._exit(0)


def fork_own_workers():
    """Returns in the server, and in each worker that a new child of the server forks."""
    listener = socket.socket(socket.AF_UNIX, socket.SOCK_SEQPACKET)
    listener.bind(os.environ["WORKER_FORKER"])
    listener.listen()
    lifeline, held_by_server = os.pipe()
    if os.fork():
        close(listener.detach(), lifeline)
        os.environ["PYTHONPATH"] = os.pathsep.join(filter(None, [str(SITE), os.environ.get("PYTHONPATH")]))
    else:
        close(held_by_server)
        fork_workers(listener, lifeline, one_node=True)


def join_namespaces(pid):
    for kind in ("net", "mnt"):
        with Path(f"/proc/{pid}/ns/{kind}").open() as namespace:
            assert ctypes.CDLL(None).setns(namespace.fileno(), 0) == 0


def die_with(link):
    """The kernel kills this process when the other end closes."""
    fcntl.fcntl(link, fcntl.F_SETOWN, os.getpid())
    fcntl.fcntl(link, fcntl.F_SETSIG, signal.SIGKILL)
    fcntl.fcntl(link, fcntl.F_SETFL, os.O_ASYNC)


def run():
    """Ends as Python does, but for the second that it takes to free the libraries."""
    try:
        runpy.run_path(sys.argv[0], run_name="__main__")
        code = 0
    except SystemExit as stop:
        code = stop.code or 0
    except BaseException:
        code = traceback.format_exc().rstrip()
    if not isinstance(code, int):
        print(code, file=sys.stderr)
    threading._shutdown()
    atexit._run_exitfuncs()
    sys.stdout.flush()
    os._exit(code if isinstance(code, int) else 1)


if __name__ == "__main__":
    preload(*LIBRARIES)
    if sys.argv[1:]:
        fork_workers(socket.socket(fileno=int(sys.argv[1])), os.dup(0), one_node=False)
    else:
        fork_commands()
        if "WORKER_FORKER" in os.environ:
            fork_own_workers()
    run()
