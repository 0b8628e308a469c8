"""Implements a rank's blocking ends of the TCP links that shardline_core/wire.py describes."""

import contextlib
import hmac
import logging
import os
import secrets
import select
import socket
import threading
import time
from collections import deque
from collections.abc import Callable, Iterator
from typing import Any

import msgspec

from shardline_core.wire import GREETING_BYTES, SECRET_BYTES, Address, Decoder, encode, keep_alive
from shardline_workers.engine.tiers.channel import Channel

logger = logging.getLogger(__name__)

GREETING_SECONDS = 10.0
MAX_UNSENT_BYTES = 256 << 20  # a peer that falls further behind loses its link
SPIN_SECONDS = 0.002  # covers rank 0's work between steps; a rank that sleeps is often woken on rank 0's core


def spin_until_readable(descriptor: int) -> None:
    """Busy-waits until data arrives, for at most SPIN_SECONDS, while yielding the core to any runnable thread."""
    poll, end = select.poll(), time.perf_counter() + SPIN_SECONDS
    poll.register(descriptor, select.POLLIN)
    while not poll.poll(0) and time.perf_counter() < end:
        os.sched_yield()


class Link:
    """Sends and receives typed messages over one connection."""

    def __init__(self, connection: socket.socket) -> None:
        connection.settimeout(None)
        connection.setsockopt(socket.IPPROTO_TCP, socket.TCP_NODELAY, 1)
        self._socket = connection
        self._sending = threading.Lock()
        self._unsent: deque[bytes] = deque()  # what `post` has left to a thread
        self._unsent_bytes = 0
        self.spin = False  # whether to busy-wait briefly before each blocking read

    @classmethod
    def connect(cls, address: Address, peer: int) -> "Link":
        connection = socket.create_connection((address.host, address.port), GREETING_SECONDS)
        connection.sendall(address.greeting(peer))
        return cls(connection)

    def send(self, message: object) -> None:
        """Sends one message. Any thread may call it."""
        data = encode(message)
        with self._sending:
            self._socket.sendall(data)

    def post(self, message: object) -> None:
        """Sends one message without waiting, so that a peer which hangs holds up no other. Do not mix it with `send`.

        It never raises, since the link's reader sees any error too.
        """
        data = encode(message)
        with self._sending:
            if not self._unsent:
                with contextlib.suppress(OSError):
                    data = data[self._socket.send(data, socket.MSG_DONTWAIT) :]
                if not data:
                    return
                threading.Thread(target=self._send_unsent, daemon=True).start()
            elif self._unsent_bytes > MAX_UNSENT_BYTES:
                self.close()
                return
            self._unsent.append(data)
            self._unsent_bytes += len(data)

    def _send_unsent(self) -> None:
        with self._sending:
            data = self._unsent[0]
        while data:
            with contextlib.suppress(OSError):
                self._socket.sendall(data)
            with self._sending:
                self._unsent_bytes -= len(self._unsent.popleft())
                data = self._unsent[0] if self._unsent else b""

    def expect_life(self) -> None:
        """Has the link end once its peer's machine has stopped answering."""
        keep_alive(self._socket)

    def messages(self, message_type: Any) -> Iterator[Any]:
        """Yields the messages that arrive, until either end closes the link."""
        decoder: Decoder[Any] = Decoder(message_type)
        try:
            while True:
                if self.spin:
                    spin_until_readable(self._socket.fileno())
                if not (data := self._socket.recv(1 << 16)):
                    return
                yield from decoder.feed(data)
        except OSError:
            pass
        except msgspec.ValidationError as error:
            logger.error("Dropping a link that sent an unknown message. Is its peer another version? %s", error)

    def channel(self) -> Channel:
        """Turns a new link into one that carries KV blocks in place of messages."""
        return Channel(self._socket)

    def close(self) -> None:
        with contextlib.suppress(OSError):
            self._socket.shutdown(socket.SHUT_RDWR)  # wakes a thread that is reading
        self._socket.close()


class Listener:
    """Calls `serve(peer, link)`, on a thread of its own, for each connection that greets it with the secret."""

    def __init__(self, host: str, serve: Callable[[int, Link], None]) -> None:
        self._socket = socket.create_server((host, 0), family=socket.AF_INET6 if ":" in host else socket.AF_INET)
        self._serve = serve
        self.address = Address(host, self._socket.getsockname()[1], secrets.token_bytes(SECRET_BYTES))
        threading.Thread(target=self._accept, daemon=True).start()

    def close(self) -> None:
        self._socket.shutdown(socket.SHUT_RDWR)
        self._socket.close()

    def _accept(self) -> None:
        while self._socket.fileno() >= 0:
            with contextlib.suppress(OSError):
                threading.Thread(target=self._greet, args=[self._socket.accept()[0]], daemon=True).start()

    def _greet(self, connection: socket.socket) -> None:
        connection.settimeout(GREETING_SECONDS)
        greeting = b""
        with contextlib.suppress(OSError):
            while len(greeting) < GREETING_BYTES and (data := connection.recv(GREETING_BYTES - len(greeting))):
                greeting += data
        if len(greeting) == GREETING_BYTES and hmac.compare_digest(greeting[:SECRET_BYTES], self.address.secret):
            self._serve(int.from_bytes(greeting[SECRET_BYTES:]), Link(connection))
        else:
            connection.close()
