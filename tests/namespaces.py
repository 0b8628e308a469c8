"""A Ray cluster whose nodes are network namespaces on one bridge, with no route out. It needs root and iproute2."""

import contextlib
import ctypes
import os
import secrets
import shutil
import subprocess
import sys
from pathlib import Path

import psutil

from delay import delayed_cable
from forking import forked_workers
from serving import command_of
from shardline_cluster.connection import QUIET_WHEN_IDLE, private_environment, temporary_folder

AVAILABLE = os.geteuid() == 0 and bool(shutil.which("ip"))
CLONE_NEWNET = 0x40000000
HEAD, REDIS = "10.77.0.1:6379", "127.0.0.1:6380"
# Ray gives a silent node about a minute.
IMPATIENT = {"RAY_health_check_period_ms": "1000", "RAY_health_check_timeout_ms": "3000"}


def ip(*arguments):
    return subprocess.run(["ip", *arguments], check=True, capture_output=True, text=True).stdout


@contextlib.contextmanager
def loopback_only():
    """Moves this thread, and all that it starts, into a new network that has nothing but loopback."""
    with Path("/proc/thread-self/ns/net").open() as outside:
        assert ctypes.CDLL(None).unshare(CLONE_NEWNET) == 0
        try:
            ip("link", "set", "lo", "up")
            yield
        finally:
            _enter(outside)


class Network:
    """While it is entered, this thread and all that it starts are on the head's node, which offers no CPU.

    Given the path of redis-server, the head keeps its state there, and can be restarted.
    """

    def __init__(self, redis=None):
        self._redis = redis

    def __enter__(self):
        self._prefix, self._nodes = f"shardline-{secrets.token_hex(3)}-", []
        with contextlib.ExitStack() as self._stack:
            self._folder = Path(self._stack.enter_context(temporary_folder()))
            self.env = private_environment(self._folder) | QUIET_WHEN_IDLE | IMPATIENT
            self.env |= {"RAY_ENABLE_WINDOWS_OR_OSX_CLUSTER": "1", "RAY_AUTH_MODE": "token"}
            self.env |= {"RAY_AUTH_TOKEN": secrets.token_hex()}
            self._forking = self._stack.enter_context(forked_workers(self._folder, os.environ | self.env))
            self._head = self._add_namespace("head")
            ip("-n", self._head, "link", "add", "bridge0", "up", "type", "bridge")
            ip("-n", self._head, "address", "add", "10.77.0.1/24", "dev", "bridge0")
            self._stack.callback(_enter, self._stack.enter_context(Path("/proc/thread-self/ns/net").open()))
            with Path("/run/netns", self._head).open() as namespace:
                _enter(namespace)
            if self._redis:
                self._start_redis()
            self._start_head()
            self._stack = self._stack.pop_all()
        return self

    def __exit__(self, *_):
        self._stack.close()

    def address(self, node):
        return f"10.77.0.{self._nodes.index(node) + 1}"

    def join(self, node, cores=1, delay=0.0):
        """What a test puts in `packages(node)` comes first on that node's import path. `delay` is in seconds."""
        namespace = self._add_namespace(node)
        if delay:
            self._stack.enter_context(delayed_cable([node, "far"], delay))
            ip("-n", self._head, "link", "set", "dev", "far", "netns", namespace, "name", "eth0")
        else:
            ip(
                "-n",
                self._head,
                "link",
                "add",
                "name",
                node,
                "type",
                "veth",
                "peer",
                "name",
                "eth0",
                "netns",
                namespace,
            )
        ip("-n", self._head, "link", "set", "dev", node, "master", "bridge0", "up")
        ip("-n", namespace, "address", "add", f"{self.address(node)}/24", "dev", "eth0")
        ip("-n", namespace, "link", "set", "eth0", "up")
        self._start_ray(node, f"--address={HEAD}", f"--num-cpus={cores}").check_returncode()

    def packages(self, node):
        (folder := self._folder / f"packages-{node}").mkdir(exist_ok=True)
        return folder

    def hide(self, node, folder):
        """That node finds it empty. `ip netns exec` gave its processes mounts of their own."""
        [raylet] = [pid for pid in self.pids(node) if command_of(pid).split(" ")[0].endswith("/raylet")]
        assert Path(f"/proc/{raylet}/ns/mnt").readlink() != Path("/proc/self/ns/mnt").readlink()
        subprocess.run(["nsenter", "--mount", f"--target={raylet}", "mount", "-t", "tmpfs", "none", folder], check=True)

    def cut(self, node):
        """Its packets vanish, and nobody is told."""
        ip("-n", self._head, "link", "set", "dev", node, "nomaster")

    def pids(self, node):
        """Only what was started here can be in its namespace."""
        listed = map(int, ip("netns", "pids", self._prefix + node).split())  # on the head, `ip` lists itself too
        return set(filter(psutil.pid_exists, listed)) - {os.getpid()}

    @contextlib.contextmanager
    def head_down(self):
        """Kills all that runs on the head, as the loss of its machine would, and starts a new head after the block."""
        self.kill("head", spared={self._redis_server.pid})
        (self._folder / "ray/ray_current_cluster").unlink()  # or Ray would take the workers for a running head
        try:
            yield
        finally:
            self._start_head()

    def kill(self, node, spared=frozenset()):
        while pids := self.pids(node) - spared:
            for pid in pids:
                with contextlib.suppress(psutil.NoSuchProcess):
                    psutil.Process(pid).kill()

    def _add_namespace(self, node):
        ip("netns", "add", namespace := self._prefix + node)
        self._stack.callback(ip, "netns", "delete", namespace)
        self._stack.callback(self.kill, node)
        self._nodes.append(node)
        ip("-n", namespace, "link", "set", "lo", "up")
        return namespace

    def _start_redis(self):
        host, port = REDIS.split(":")
        flags = ["--bind", host, "--port", port, "--save", "", "--dir", self._folder]
        self._redis_server = subprocess.Popen([self._redis, *flags], stdout=subprocess.DEVNULL)
        self._stack.callback(self._redis_server.wait)
        self._stack.callback(self._redis_server.kill)

    def _start_head(self):
        flags = ["--head", "--port=6379", "--include-dashboard=false", "--num-cpus=0"]
        self._start_ray("head", *flags, **({"RAY_REDIS_ADDRESS": REDIS} if self._redis else {})).check_returncode()

    def _start_ray(self, node, *flags, **variables):
        command = [sys.executable, "-m", "ray.scripts.scripts", "start", f"--node-ip-address={self.address(node)}"]
        command += ["--object-store-memory=83886080", "--disable-usage-stats", "--include-log-monitor=false", *flags]
        path = ":".join(
            filter(None, [str(self.packages(node)), self._forking["PYTHONPATH"], os.environ.get("PYTHONPATH")])
        )
        env = os.environ | self.env | self._forking | {"PYTHONPATH": path} | variables
        return subprocess.run(["ip", "netns", "exec", self._prefix + node, *command], env=env)


def _enter(namespace):
    assert ctypes.CDLL(None).setns(namespace.fileno(), CLONE_NEWNET) == 0
