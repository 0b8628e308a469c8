"""What one costly request does to another's stream, to /health and to the router's memory, on a real server."""

import json
import re
import socket
import statistics
import sys
import time
from collections.abc import Iterator
from concurrent.futures import ThreadPoolExecutor
from contextlib import closing, contextmanager, suppress
from http.client import HTTPConnection, HTTPException
from itertools import islice, pairwise
from pathlib import Path
from threading import Event, Timer
from typing import NamedTuple

import click
import grpc

from benchmarks.costly import COMPLETIONS, GRPC, Case, Costly
from benchmarks.script import log, machine, model_flag, run_script, serve_args_flag
from benchmarks.servers import HOST, Server, start_shardline
from shardline.bench.report.table import Table
from shardline_cluster.model.resolve import resolve_model
from shardline_core.errors import SetupError
from shardline_core.settings import ModelSettings

MOST_SLOWDOWN, MOST_HEALTH_MS, MOST_GROWTH_MB = 2, 100, 100
USUAL_SECONDS = 0.5
LEAST_SECONDS = 0.25  # a quicker request is judged over this long, since one step is too few to time
POLL_SECONDS = 0.02
QUICK_STRIDE = 4
# It is sent again as it ends, so its context stays short, and it must get a place beside the costly request.
STREAM = {"prompt": "Count: 1, 2,", "max_tokens": 200, "temperature": 0, "ignore_eos": True, "stream": True}


class Result(NamedTuple):
    outcome: str
    seconds: float
    usual_ms: float  # for each of the bystander's tokens
    slowdown: float
    longest_ms: float  # of its waits for a token
    health_ms: float
    growth_mb: float

    @property
    def misses(self) -> bool:
        return self.slowdown > MOST_SLOWDOWN or self.health_ms > MOST_HEALTH_MS or self.growth_mb > MOST_GROWTH_MB

    def cells(self) -> list[str]:
        tenths = (f"{each:.1f}" for each in (self.seconds, self.usual_ms, self.slowdown))
        wholes = (f"{each:.0f}" for each in (self.longest_ms, self.health_ms, self.growth_mb))
        return [self.outcome, *tenths, *wholes, "MISS" * self.misses]


class Bystanders:
    """Records when a stream's tokens come, and how long /health takes."""

    def __init__(self, port: int) -> None:
        self._port, self._done = port, Event()
        self.tokens: list[float] = []
        self.polls: list[tuple[float, float]] = []  # when each began and ended

    @contextmanager
    def running(self) -> Iterator[None]:
        with ThreadPoolExecutor() as pool:
            self._threads = [pool.submit(self._stream), pool.submit(self._poll)]
            try:
                yield
            finally:
                self._done.set()

    def wait_until(self, moment: float) -> None:
        """Returns once both have heard from the server after that moment."""
        while not (self.tokens and self.polls and min(self.tokens[-1], self.polls[-1][1]) > moment):
            for thread in self._threads:
                if thread.done():
                    raise SetupError(f"A bystander failed: {thread.exception()}")
            time.sleep(POLL_SECONDS)

    def waits(self, start: float, end: float) -> list[float]:
        return [after - before for before, after in pairwise(self.tokens) if after > start and before < end]

    def _stream(self) -> None:
        while not self._done.is_set():
            with closing(HTTPConnection(HOST, self._port, timeout=60)) as connection:
                connection.request("POST", COMPLETIONS, json.dumps(STREAM | {"return_token_ids": True}))
                if (response := connection.getresponse()).status != 200:
                    raise SetupError(response.read().decode())
                while (line := response.readline()) and not self._done.is_set():
                    if line.startswith(b"data: {"):
                        self.tokens += [time.perf_counter()] * len(json.loads(line[6:])["choices"][0]["token_ids"])

    def _poll(self) -> None:
        with closing(HTTPConnection(HOST, self._port, timeout=60)) as connection:
            while not self._done.wait(POLL_SECONDS):
                began = time.perf_counter()
                connection.request("GET", "/health")
                connection.getresponse().read()
                self.polls.append((began, time.perf_counter()))


def send_http(port: int, case: Case, body: bytes, seconds: float) -> str:
    """Sends a request and throws its reply away, or leaves after `seconds`."""
    with closing(HTTPConnection(HOST, port)) as connection:
        connection.connect()
        (timer := Timer(seconds, connection.sock.shutdown, [socket.SHUT_RDWR])).start()
        with suppress(OSError, HTTPException):
            connection.request(
                "POST", case.path, body, {"Transfer-Encoding": "chunked"} if case.one_byte_chunks else {}
            )
            response, size = connection.getresponse(), 0
            while data := response.read(1 << 18):
                size += len(data)
            timer.cancel()
            return f"{response.status}, {size / 1e6:.0f} MB" if size > 1e6 else str(response.status)
        timer.cancel()
        return "left"


def send_grpc(port: int, body: bytes, seconds: float) -> str:
    with grpc.insecure_channel(f"{HOST}:{port}", [("grpc.enable_http_proxy", 0)]) as channel:
        infer = channel.unary_unary(f"/inference.GRPCInferenceService/{GRPC}")
        codes = [call.code() for call in [infer.future(body, timeout=seconds) for _ in range(2)]]
        return str(codes[0].name).lower()


def measure(server: Server, grpc_port: int, case: Case, seconds: float) -> Result:
    port, body, router = int(server.url.rpartition(":")[2]), case.body(), Path(f"/proc/{server.process.pid}")
    if case.one_byte_chunks:
        body = b"".join(b"1\r\n%c\r\n" % byte for byte in body) + b"0\r\n\r\n"

    def peak_mb() -> float:
        return int(re.findall(r"VmHWM:\s*(\d+)", (router / "status").read_text())[0]) * 1024 / 1e6

    with (bystanders := Bystanders(port)).running():
        bystanders.wait_until(0)
        bystanders.wait_until(bystanders.tokens[0] + USUAL_SECONDS)
        (router / "clear_refs").write_text("5")  # which resets the peak to the present size
        before, began = peak_mb(), time.perf_counter()
        outcome = send_grpc(grpc_port, body, seconds) if case.path == GRPC else send_http(port, case, body, seconds)
        took = time.perf_counter() - began
        bystanders.wait_until(ended := began + max(took + POLL_SECONDS, LEAST_SECONDS))
    usual, waits = statistics.mean(bystanders.waits(0, began)), bystanders.waits(began, ended)
    health = max(end - start for start, end in bystanders.polls if end > began)
    growth = peak_mb() - before
    while server.process.cpu_percent(0.1) > 30:  # a thread finishes with a body even if its client has left
        pass
    return Result(outcome, took, usual * 1e3, statistics.mean(waits) / usual, max(waits) * 1e3, health * 1e3, growth)


@click.command(help=__doc__)
@model_flag
@serve_args_flag
@click.option("--seconds", type=click.FloatRange(0.1), default=5.0, show_default=True, help="Until a client leaves.")
@click.option("--search", type=click.IntRange(0), default=40, show_default=True, help="Random requests to add.")
@click.option("--seed", default=0, show_default=True, help="Of the search.")
@click.option("--only", default="", help="Run the requests whose names hold this text.")
@click.option("--quick", is_flag=True, help="Run a few of the known requests, in under a minute.")
def neighbours(
    model: str, serve_args: list[str], seconds: float, search: int, seed: int, only: str, quick: bool
) -> None:
    with socket.create_server((HOST, 0)) as probe:
        grpc_port = probe.getsockname()[1]
    vocabulary, results = resolve_model(ModelSettings(model=model)).weights.architecture.vocab_size, []
    with start_shardline(model, ["--grpc-port", str(grpc_port), *serve_args]) as server:
        with closing(HTTPConnection(server.url.removeprefix("http://"))) as connection:
            connection.request("GET", "/v1/models")
            costly = Costly(vocabulary, json.load(connection.getresponse())["data"][0]["max_model_len"])
        cases = costly.named()[::QUICK_STRIDE] if quick else [*costly.named(), *islice(costly.search(seed), search)]
        for case in (case for case in cases if only in case.name):
            results.append((case.name, result := measure(server, grpc_port, case, seconds)))
            log.info("%s: %s", case.name, " | ".join(result.cells()))
    columns = ["beside", "reply", "s", "usual ms", "times usual", "longest ms", "/health ms", "router MB", ""]
    Table(f"{model} on {machine()}", columns, [[name, *result.cells()] for name, result in results]).print()
    sys.exit(any(result.misses for _, result in results))


if __name__ == "__main__":
    run_script(neighbours)
