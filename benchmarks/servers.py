"""Starts servers on loopback, measures them and stops them."""

import contextlib
import os
import socket
import subprocess
import sys
import tempfile
import time
from collections.abc import Iterator, Mapping, Sequence
from dataclasses import dataclass
from http.client import HTTPConnection, HTTPException
from pathlib import Path

import psutil
import uvloop

from benchmarks.script import log
from shardline.bench.prompts import random_prompts
from shardline.bench.remote.endpoint import Endpoint
from shardline.bench.remote.traffic import Run, send
from shardline.bench.settings import RemoteSettings
from shardline.bench.workloads import Workload
from shardline_core.errors import SetupError

HOST = "127.0.0.1"
START_SECONDS = 1800  # it may have a model to download
STOP_SECONDS = 30
ATTEMPTS = 5
VOCAB_SIZE = RemoteSettings().vocab_size


@dataclass(frozen=True)
class Server:
    name: str
    url: str
    process: psutil.Process

    def measure(self, workload: Workload) -> Run:
        """One run on new prompts, as `shardline bench --url` makes it. Every request must complete."""

        async def run() -> Run:
            async with Endpoint(self.url, timeout=3600) as endpoint:
                return await send(endpoint, workload, random_prompts(workload, workload.users or 1, VOCAB_SIZE))

        for _ in range(ATTEMPTS):
            result: Run = uvloop.run(run())
            if failed := [reply for reply in result.replies if reply.outcome != "completed"]:
                raise SetupError(f"{self.name} failed {len(failed)} request(s) of {workload.title}: {failed[0].reason}")
            if result.evenly_streamed or workload.users != 1:  # a total does not depend on the chunks
                return result
            log.info("%s answered with tokens that have no text, and so no time; trying another prompt", self.name)
        raise SetupError(f"{self.name} sends fewer chunks than tokens, so {workload.title} cannot be timed.")


def start_shardline(model: str, flags: Sequence[str]) -> contextlib.AbstractContextManager[Server]:
    """Speculates only if `flags` say so. Replies to random prompts loop, and drafts would flatter every figure."""
    plain = [] if any(flag.startswith("--speculate") for flag in flags) else ["--speculate", "off"]
    return start("Shardline", [str(Path(sys.executable).with_name("shardline")), "serve", model, *plain, *flags], {})


@contextlib.contextmanager
def start(name: str, command: Sequence[str], variables: Mapping[str, str]) -> Iterator[Server]:
    """Any server that takes --host and --port, and answers /health once it is ready."""
    with socket.create_server((HOST, 0)) as probe:
        port = probe.getsockname()[1]
    environment = {key: value for key, value in os.environ.items() if key not in ("SHARDLINE_API_KEY", "LLAMA_API_KEY")}
    with tempfile.TemporaryFile() as output:
        process = subprocess.Popen(
            [*command, "--host", HOST, "--port", str(port)],
            env={**environment, **variables},
            stdin=subprocess.DEVNULL,
            stdout=output,
            stderr=output,
        )
        try:
            deadline = time.monotonic() + START_SECONDS
            while not _healthy(port):
                if process.poll() is not None or time.monotonic() > deadline:
                    output.seek(0)
                    last_lines = output.read().decode(errors="replace").splitlines()[-10:]
                    raise SetupError("\n".join([f"{name} did not start. Its last lines were:", *last_lines]))
                time.sleep(0.2)
            yield Server(name, f"http://{HOST}:{port}", psutil.Process(process.pid))
        finally:
            process.terminate()
            try:
                process.wait(STOP_SECONDS)
            except subprocess.TimeoutExpired:
                process.kill()
                process.wait()


def _healthy(port: int) -> bool:
    try:
        with contextlib.closing(HTTPConnection(HOST, port, timeout=10)) as connection:
            connection.request("GET", "/health")
            return connection.getresponse().status == 200
    except (OSError, HTTPException):
        return False
