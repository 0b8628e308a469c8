"""What the router itself costs: a routing decision, the first token, and relaying. A stand-in replica answers at once.

The router has the first core to itself, and the clients and the stand-in take the others.
"""

import asyncio
import gc
import multiprocessing
import os
import secrets
import socket
import time
from collections.abc import Iterator
from typing import Any, cast

import click
import msgspec
import psutil
import uvloop

from benchmarks import prefixes
from benchmarks.script import machine, model_flag, run_script
from benchmarks.servers import HOST
from shardline.bench.report.table import Table, number
from shardline.bench.summary import percentile
from shardline_cluster.control.publisher import Listing, Publication
from shardline_cluster.model.resolve import resolve_model
from shardline_cluster.state import ClusterState, ReplicaState
from shardline_core import wire
from shardline_core.hashing import block_hashes
from shardline_core.messages import Command, Load, Output, Report, Submit
from shardline_core.served import ServedModel
from shardline_core.settings import GC_THRESHOLD, ModelSettings, ServeSettings
from shardline_core.tokenizer.tokenizer import Tokenizer
from shardline_router.fleet.balancer import Balancer
from shardline_router.hosting.sockets import listen
from shardline_router.server import Router

REPLICAS, PROMPT_TOKENS, STREAMS, CONTEXT = 512, 4096, 1000, 8192
SAMPLES = 400
WORDS = range(1000, 1100)  # ids of whole words


def decision_seconds() -> Iterator[float]:
    """Hashing included. Each replica holds four documents, and some part of a system prompt that all begin with."""
    balancer = Balancer("prefix", max_running=256, max_queue=1024, cache_tokens=4 * PROMPT_TOKENS)
    [texts] = prefixes.documents(4 * REPLICAS, PROMPT_TOKENS - prefixes.QUESTION_TOKENS, 1, 4 * REPLICAS)
    texts = [texts[0][:512] + text[512:] for text in texts]
    for index, text in enumerate(texts):
        if index < REPLICAS:
            balancer.add(f"r{index}")
        balancer.observe(f"r{index % REPLICAS}", block_hashes(b"", text)[: 16 + index % 512], [])
    names = [f"r{index}" for index in range(REPLICAS)]
    for text in texts[:: len(texts) // SAMPLES]:
        began = time.perf_counter()
        balancer.place(block_hashes(b"", text), len(text), 1, names)
        yield time.perf_counter() - began


class StandIn(asyncio.Protocol):
    """Finishes a sequence of one token as it comes. The others get a token with each `step`."""

    def __init__(self) -> None:
        self._decoder, self._greeting = wire.Decoder[Command](Command), wire.GREETING_BYTES
        self.running: list[int] = []
        self.linked = asyncio.Event()

    def connection_made(self, transport: asyncio.BaseTransport) -> None:
        self._transport = cast(asyncio.Transport, transport)
        self._transport.write(wire.encode(Report(Load(), epoch=1)))
        self.linked.set()

    def data_received(self, data: bytes) -> None:
        data, self._greeting = data[self._greeting :], max(0, self._greeting - len(data))
        for command in self._decoder.feed(data):
            if isinstance(command, Submit) and command.sampling.max_tokens == 1:
                self._transport.write(wire.encode(Report(Load(), [Output(command.id, [WORDS[0]], finish="length")])))
            elif isinstance(command, Submit):
                self.running.append(command.id)

    def step(self, number: int) -> None:
        outputs = [Output(each, [WORDS[(each + number) % len(WORDS)]]) for each in self.running]
        self._transport.write(wire.encode(Report(Load(), outputs)))


class Reader(asyncio.Protocol):
    """A client that only counts events, so that one core can be a thousand of them."""

    def __init__(self) -> None:
        self.events = 0
        self.heard = asyncio.Event()

    def connection_made(self, transport: asyncio.BaseTransport) -> None:
        self.transport = cast(asyncio.Transport, transport)

    def data_received(self, data: bytes) -> None:
        if events := data.count(b"data: {"):
            self.events += events
            self.heard.set()

    def ask(self, request: bytes) -> None:
        self.heard.clear()
        self.transport.write(request)


def stream_request(route: str, body: dict[str, Any]) -> bytes:
    data = msgspec.json.encode(body | {"stream": True})
    return f"POST /v1/{route} HTTP/1.1\r\nHost: a\r\nContent-Length: {len(data)}\r\n\r\n".encode() + data


def chat_request() -> bytes:
    return stream_request("chat/completions", {"messages": [{"role": "user", "content": "Hi"}]})


def route(
    model: str,
    listener: socket.socket,
    address: wire.Address,
    core: int,
    routers: int = 1,
    number: int = 0,
    hubs: Any = None,
) -> None:
    """Runs a router. Number 0 of several is their coordinator, which passes its hub's address through a queue."""
    os.sched_setaffinity(0, {core})
    pinned = resolve_model(ModelSettings(model=model))
    sizes: dict[str, Any] = {"epoch": 1, "vocab_size": pinned.weights.architecture.vocab_size, "max_model_len": CONTEXT}
    served = ServedModel(version="v", tokenizer=Tokenizer.load(pinned.tokenizer_folder, []), **sizes)
    replicas = (ReplicaState(id="r0", state="ready", version="v", tp=1, address=address),)
    state = ClusterState(
        version="v", quantize="", dtype="", kv_cache_tokens=1 << 20, max_running=STREAMS, replicas=replicas, **sizes
    )

    async def serve() -> None:
        published = Publication(state=state, models=(served,))
        settings = ServeSettings(model=model, admin_key="-", routers=routers)
        router = Router(settings, cast(Any, None), number)
        router.add(Listing("0", settings), published)
        await router.start([listener])
        gc.set_threshold(GC_THRESHOLD)  # as `shardline serve` does
        gc.freeze()
        if router.hub:
            hub, _ = await router.coordinate(HOST)
            for _ in range(routers + 1):
                hubs.put(hub)
        await (router.peers.follow(hubs.get()) if routers > 1 else asyncio.Event().wait())

    uvloop.run(serve())


async def measure(model: str, rate: int, seconds: int) -> list[list[str]]:
    loop, replica, cores = asyncio.get_running_loop(), StandIn(), sorted(os.sched_getaffinity(0))
    server = await loop.create_server(lambda: replica, HOST, 0)
    address = wire.Address(HOST, server.sockets[0].getsockname()[1], secrets.token_bytes(wire.SECRET_BYTES))
    [listener] = listen(HOST, 0, loopback_only=True)
    child = multiprocessing.get_context("spawn").Process(target=route, args=(model, listener, address, cores[0]))
    child.start()
    try:
        os.sched_setaffinity(0, cores[1:] or cores)
        await replica.linked.wait()
        await asyncio.sleep(0.5)
        readers = [(await loop.create_connection(Reader, *listener.getsockname()))[1] for _ in range(STREAMS)]
        rows = await first_tokens(readers[0])
        for reader in readers:
            reader.events = 0
            reader.ask(chat_request())
        while len(replica.running) < STREAMS:  # noqa: ASYNC110
            await asyncio.sleep(0.01)
        return [*rows, await relay(replica, readers, psutil.Process(child.pid), rate, seconds)]
    finally:
        child.kill()


async def first_tokens(reader: Reader) -> list[list[str]]:
    rows = []
    for title, path, key, value in [
        ("a chat of 100 words", "chat/completions", "messages", [{"role": "user", "content": "word " * 100}]),
        ("4,096 token ids", "completions", "prompt", list(range(PROMPT_TOKENS))),
        ("a text of 4,096 tokens", "completions", "prompt", " word" * PROMPT_TOKENS),
    ]:
        times = []
        for _ in range(SAMPLES):
            await asyncio.sleep(0.002)
            began = time.perf_counter()
            reader.ask(stream_request(path, {"max_tokens": 1, key: value}))
            await reader.heard.wait()
            times.append(time.perf_counter() - began)
        rows.append([f"Request to first token, {title}", _milliseconds(times)])
    return rows


async def relay(replica: StandIn, readers: list[Reader], router: psutil.Process, rate: int, seconds: int) -> list[str]:
    steps, used, began = seconds * rate // STREAMS, sum(router.cpu_times()[:2]), time.perf_counter()
    for step in range(steps):
        await asyncio.sleep(began + step * STREAMS / rate - time.perf_counter())
        replica.step(step)
    sent = time.perf_counter()
    while any(reader.events <= steps for reader in readers):  # noqa: ASYNC110 (a chat's first event has no token)
        await asyncio.sleep(0.001)
    ended, used = time.perf_counter(), sum(router.cpu_times()[:2]) - used
    figures = f"{used / (ended - began):.0%} of a core; the last came {(ended - sent) * 1e3:.0f} ms after it was sent"
    return [f"Relaying {rate:,} tokens/s over {STREAMS:,} chat streams", figures]


def _milliseconds(seconds: list[float]) -> str:
    median, worst = (number(percentile([1e3 * each for each in seconds], share)) for share in (50, 99))
    return f"{median} ms; p99 {worst}"


@click.command(help=__doc__)
@model_flag
@click.option("--rate", type=click.IntRange(STREAMS), default=20_000, show_default=True, help="Tokens a second.")
@click.option("--seconds", type=click.IntRange(1), default=10, show_default=True)
def router(model: str, rate: int, seconds: int) -> None:
    title, decisions = f"The router on {machine()}", list(decision_seconds())
    rows = [[f"Routing {PROMPT_TOKENS:,} tokens among {REPLICAS} replicas", _milliseconds(decisions)]]
    Table(title, ["", ""], rows + uvloop.run(measure(model, rate, seconds))).print()


if __name__ == "__main__":
    run_script(router)
