"""Frames messages on a TCP stream, which opens with a fixed-size greeting and goes on in msgpack."""

import socket
from collections.abc import Iterator
from typing import Any, Generic, TypeVar

import msgpack
import msgspec

T = TypeVar("T")

ROUTER, SUPERVISOR = 0, 0xFFFFFFFF  # peer numbers; ranks greet rank 0 with their own
REPLICA = 0xFFFFFFFE  # another replica, which asks for KV blocks
COPIES = 1 << 16  # is added to a rank's number on its second link, which carries its part of KV blocks
SECRET_BYTES = 32
GREETING_BYTES = SECRET_BYTES + 4
MAX_MESSAGE_BYTES = 1 << 30
DEAD_SECONDS = 20  # a link is dead once the other end's kernel has been silent this long


class Address(msgspec.Struct, frozen=True):
    """Says where a replica's rank 0 listens, with the secret that it admits peers by."""

    host: str
    port: int
    secret: bytes

    def __repr__(self) -> str:
        return f"Address({self.host}:{self.port})"

    def greeting(self, peer: int) -> bytes:
        return self.secret + peer.to_bytes(GREETING_BYTES - SECRET_BYTES)


def keep_alive(connection: socket.socket) -> None:
    """Has the kernel end a connection whose other end has been silent for DEAD_SECONDS."""
    connection.setsockopt(socket.SOL_SOCKET, socket.SO_KEEPALIVE, 1)
    for option in (socket.TCP_KEEPIDLE, socket.TCP_KEEPINTVL):
        connection.setsockopt(socket.IPPROTO_TCP, option, DEAD_SECONDS // 4)
    connection.setsockopt(socket.IPPROTO_TCP, socket.TCP_USER_TIMEOUT, DEAD_SECONDS * 1000)


def encode(message: object) -> bytes:
    return msgspec.msgpack.encode(message)


class Decoder(Generic[T]):
    """Turns the bytes of a stream, however they were split, into messages of one type or union."""

    def __init__(self, message_type: Any) -> None:
        self._type = message_type
        self._unpacker = msgpack.Unpacker(max_buffer_size=MAX_MESSAGE_BYTES)

    def feed(self, data: bytes) -> Iterator[T]:
        self._unpacker.feed(data)
        for value in self._unpacker:
            yield msgspec.convert(value, self._type)
