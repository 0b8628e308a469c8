"""Runs the real `shardline` command."""

import contextlib
import json
import os
import re
import signal
import subprocess
import sys
import tempfile
import time
import urllib.error
import urllib.request
from pathlib import Path

import openai
import psutil

from forking import Forker
from shardline import Client

SHARDLINE = str(Path(sys.executable).with_name("shardline"))
FORKER = Forker()


def wait_until(condition, seconds=120):
    deadline = time.monotonic() + seconds
    while not (result := condition()):
        assert time.monotonic() < deadline, f"the condition did not hold within {seconds} s"
        time.sleep(0.02)
    return result


def alive(process):
    try:
        return process.is_running() and process.status() != psutil.STATUS_ZOMBIE
    except psutil.NoSuchProcess:
        return False


def command_of(pid):
    with contextlib.suppress(psutil.Error):
        return " ".join(psutil.Process(pid).cmdline())
    return ""


def has_torch(process):
    return "libtorch" in Path(f"/proc/{process.pid}/maps").read_text()


def niceness(process):
    """Of all its threads."""
    return {os.getpriority(os.PRIO_PROCESS, thread.id) for thread in process.threads()}


def start(command, env, cwd, stdin, stdout, stderr, fresh=False):
    """In a session of its own, so that a test can signal its group as a terminal does."""
    if command[0] == SHARDLINE and not fresh and FORKER.suits(env):
        return FORKER.start(command, env, cwd, [stdin, stdout, stderr])
    return psutil.Popen(command, env=env, cwd=cwd, stdin=stdin, stdout=stdout, stderr=stderr, start_new_session=True)


def shardline(*arguments, env=None, cwd=None, input="", fresh=False):
    """Runs it to its end. With `fresh`, it imports its libraries itself."""
    command = [SHARDLINE, *map(str, arguments)]
    with contextlib.ExitStack() as stack:
        stdin, *outputs = (stack.enter_context(tempfile.TemporaryFile("w+")) for _ in range(3))
        stdin.write(input)
        stdin.seek(0)
        process = start(command, os.environ | (env or {}), cwd or Path.cwd(), stdin, *outputs, fresh)
        try:
            code = process.wait(240)
        finally:
            if process.poll() is None:
                process.kill()
        for output in outputs:
            output.seek(0)
        return subprocess.CompletedProcess(command, code, *(output.read() for output in outputs))


class Server:
    """`shardline serve` on a free port, as a context manager.

    A `fresh` one imports its libraries itself. Its ranks do too, as they do without `fork_ranks`.
    """

    def __init__(
        self, model, *flags, api_key=None, env=None, command=(SHARDLINE,), wait=True, fresh=False, fork_ranks=True
    ):
        self.model, self.api_key = str(model), api_key
        self._folder = tempfile.TemporaryDirectory()
        self._log = Path(self._folder.name) / "log"
        self.env = {"XDG_STATE_HOME": self._folder.name, **({"SHARDLINE_API_KEY": api_key} if api_key else {})}
        command = [*command, "serve", self.model, "--port", "0", *map(str, flags)]
        with self._log.open("w") as log, Path(os.devnull).open() as nothing:
            env = os.environ | self.env | (env or {})
            env |= {"WORKER_FORKER": f"{self._folder.name}/forker"} if fork_ranks else {}
            self.process = start(command, env, self._folder.name, nothing, log, log, fresh)
        if wait:
            with contextlib.ExitStack() as on_failure:
                on_failure.push(self)
                self._connect()
                on_failure.pop_all()

    def _connect(self):
        self.url = self.wait_for_log(r'Serving .* at (http://[^\s"]+)')[1]
        self.key_file = Path(self.wait_for_log(r'admin key is in ([^\s"]+)')[1])
        self.admin_key = self.key_file.read_text()
        self.admin = Client(self.url, admin_key=self.admin_key)
        self.connect_client()

    def connect_client(self):
        self.client = openai.OpenAI(base_url=f"{self.url}/v1", api_key=self.api_key or "none", max_retries=0)

    @property
    def log(self):
        return self._log.read_text()

    def wait_for_log(self, pattern):
        wait_until(lambda: re.search(pattern, self.log) or self.process.poll() is not None, 300)
        match = re.search(pattern, self.log)
        assert match, self.log
        return match

    def status(self):
        return self.admin.status()

    def ranks(self, replica=0):
        return [psutil.Process(rank["pid"]) for rank in self.status()["replicas"][replica]["ranks"]]

    def controller(self):
        """Of a server on a private Ray."""
        [found] = [each for each in filter(alive, self.family()) if "ray::ControllerActor" in command_of(each.pid)]
        return found

    def wait_until_ready(self):
        wait_until(lambda: all(each["state"] == "ready" and each["linked"] for each in self.status()["replicas"]))

    def health(self):
        try:
            with urllib.request.urlopen(f"{self.url}/health") as response:
                return response.status
        except urllib.error.HTTPError as error:
            assert json.load(error)
            return error.code

    def family(self):
        return [self.process, *self.process.children(recursive=True)]

    def __enter__(self):
        return self

    def __exit__(self, failure, *_):
        if failure:
            print(self.log)
        if self.process.poll() is None:
            family = self.family()
            self.process.send_signal(signal.SIGINT)
            with contextlib.suppress(psutil.TimeoutExpired):
                self.process.wait(20)
            for process in filter(alive, family):
                with contextlib.suppress(psutil.NoSuchProcess):
                    process.kill()
        self._folder.cleanup()
