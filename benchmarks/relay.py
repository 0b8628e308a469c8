"""How many tokens a second one router can relay, and several on a core each. A stand-in replica keeps them full.

Each token is an event of its own, as under a real replica: a router gets its next step once it has begun to write the
last. The stand-in's steps are encoded beforehand, and the clients read in bulk, so both leave the cores to the routers.
"""

import contextlib
import multiprocessing
import os
import secrets
import select
import selectors
import socket
import statistics
import time
from collections.abc import Iterator
from itertools import cycle

import click

from benchmarks.router import CONTEXT, STREAMS, WORDS, chat_request, route
from benchmarks.script import machine, model_flag, run_script
from benchmarks.servers import HOST
from shardline.bench.report.table import Table
from shardline_core import wire
from shardline_core.messages import Command, Load, Output, Report, Submit
from shardline_router.hosting.sockets import listen

READ_STEPS = 100  # after which the clients empty their sockets


class Streams:
    """Holds one router's streams: its link to the stand-in, and its clients."""

    def __init__(self, listener: socket.socket, links: list[socket.socket], count: int) -> None:
        self.clients = [socket.create_connection(listener.getsockname()) for _ in range(count)]
        for client in self.clients:
            client.sendall(chat_request())
        with selectors.DefaultSelector() as selector:
            for link in links:
                selector.register(link, selectors.EVENT_READ, link)
            self._link: socket.socket = selector.select()[0][0].data
        decoder, ids = wire.Decoder[Command](Command), list[int]()
        while len(ids) < count:
            ids += [each.id for each in decoder.feed(self._link.recv(1 << 20)) if isinstance(each, Submit)]
        words = [[Output(each, [WORDS[(each + step) % len(WORDS)]]) for each in ids] for step in range(len(WORDS))]
        self._steps, self._sent = cycle([wire.encode(Report(Load(), outputs)) for outputs in words]), 0

    def fileno(self) -> int:
        return self.clients[0].fileno()

    def step(self) -> int:
        """Sends the next step, and returns the events that it has read meanwhile."""
        self._sent += 1
        events = self.read(self.clients[: 1 if self._sent % READ_STEPS else None])
        self._link.sendall(next(self._steps))
        return events

    def read(self, clients: list[socket.socket]) -> int:
        events = 0
        for client in clients:
            with contextlib.suppress(BlockingIOError):
                events += client.recv(1 << 18, socket.MSG_DONTWAIT).count(b"data: {")
        return events


@contextlib.contextmanager
def streaming(model: str, routers: int) -> Iterator[list[Streams]]:
    """Starts the routers, with a coordinator if there are several, and opens the streams."""
    context, cores = multiprocessing.get_context("spawn"), sorted(os.sched_getaffinity(0))
    with contextlib.ExitStack() as stack:
        replica, hubs = stack.enter_context(socket.create_server((HOST, 0))), context.Queue()
        address = wire.Address(HOST, replica.getsockname()[1], secrets.token_bytes(wire.SECRET_BYTES))
        listeners, links = [], []
        for number in range(routers + (routers > 1)):
            listeners.append(stack.enter_context(listen(HOST, 0, loopback_only=True)[0]))
            arguments = model, listeners[-1], address, cores[(number - 1) % len(cores)], routers, number, hubs
            (child := context.Process(target=route, args=arguments)).start()
            stack.callback(child.kill)
        for _ in listeners:
            links.append(link := stack.enter_context(replica.accept()[0]))
            link.recv(wire.GREETING_BYTES, socket.MSG_WAITALL)
            link.sendall(wire.encode(Report(Load(), epoch=1)))
        time.sleep(1)
        streams = [Streams(listener, links, STREAMS // routers) for listener in listeners[-routers:]]
        for client in (client for each in streams for client in each.clients):
            stack.enter_context(client)
        yield streams


def tokens_per_second(streams: list[Streams], seconds: float) -> float:
    """Counts the events that clients get, from a first step until the routers have written the last."""
    for each in streams:
        each.read(each.clients)
    poll, by_descriptor = select.poll(), {each.fileno(): each for each in streams}
    for each in streams:
        poll.register(each, select.POLLIN)
    began = time.perf_counter()
    events = sum(each.step() for each in streams)
    while time.perf_counter() < began + seconds:
        events += sum(by_descriptor[descriptor].step() for descriptor, _ in poll.poll(1000))
    events += sum(each.read(each.clients) for each in streams)
    elapsed = time.perf_counter() - began
    time.sleep(0.2)  # for the steps under way, which are not counted
    return events / elapsed


@click.command(help=__doc__)
@model_flag
@click.option("--routers", type=click.IntRange(2), default=2, show_default=True)
@click.option("--seconds", type=click.FloatRange(0.5, CONTEXT / 1000), default=4.0, show_default=True, help="Of a run.")
@click.option("--runs", type=click.IntRange(1, 5), default=5, show_default=True, help="Of each, in turns.")
def relay(model: str, routers: int, seconds: float, runs: int) -> None:
    with streaming(model, 1) as one, streaming(model, routers) as several:
        for streams in one, several:
            tokens_per_second(streams, 0.5)
        pairs = [(tokens_per_second(one, seconds), tokens_per_second(several, seconds)) for _ in range(runs)]
    rows = [[str(run), f"{a:,.0f}", f"{b:,.0f}", f"{b / a:.2f}"] for run, (a, b) in enumerate(pairs, 1)]
    medians = [f"{statistics.median(rates):,.0f}" for rates in zip(*pairs, strict=True)]
    rows.append(["median", *medians, f"{statistics.median(b / a for a, b in pairs):.2f}"])
    title = f"Tokens a second over {STREAMS:,} chat streams, on {machine()}"
    Table(title, ["run", "1 router", f"{routers} routers", "ratio"], rows).print()


if __name__ == "__main__":
    run_script(relay)
