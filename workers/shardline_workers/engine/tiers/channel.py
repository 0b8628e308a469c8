"""Carries blocks over a socket, as a typed header and then raw bytes, which no decoder has to copy."""

import contextlib
import socket
import struct
import threading
from typing import Any

import msgspec
import numpy as np

from shardline_core.wire import MAX_MESSAGE_BYTES, encode
from shardline_workers.kv_cache.layout import Bytes

SIZES = struct.Struct("<III")  # the header's bytes, and the payload's rows and columns
MAX_PAYLOAD_BYTES = 1 << 32
NOTHING: Bytes = np.empty((0, 0), np.uint8)


class Channel:
    """Sends and receives a header with a payload of [blocks, bytes]. Any fault is an OSError."""

    def __init__(self, connection: socket.socket) -> None:
        self._socket = connection
        self._calling = threading.Lock()

    def call(self, request: object, reply_type: Any, payload: Bytes = NOTHING) -> tuple[Any, Bytes]:
        """Sends a request and waits for its reply. Threads that call it take turns."""
        with self._calling:
            try:
                self.send(request, payload)
                return self.receive(reply_type)
            except OSError:
                self.close()  # a late reply would be taken for the next request's
                raise

    def send(self, header: object, payload: Bytes = NOTHING) -> None:
        data = encode(header)
        self._socket.sendall(SIZES.pack(len(data), *payload.shape) + data)
        if payload.size:
            self._socket.sendall(np.ascontiguousarray(payload).data)

    def receive(self, header_type: Any) -> tuple[Any, Bytes]:
        size, rows, columns = SIZES.unpack(self._read(SIZES.size).data)
        if size > MAX_MESSAGE_BYTES or rows * columns > MAX_PAYLOAD_BYTES:
            raise ConnectionError("it sent too large a message")
        try:
            header = msgspec.msgpack.decode(self._read(size).data, type=header_type)
        except msgspec.DecodeError as error:
            raise ConnectionError(f"it sent an unknown message: {error}") from None
        return header, self._read(rows * columns).reshape(rows, columns)

    def close(self) -> None:
        with contextlib.suppress(OSError):
            self._socket.shutdown(socket.SHUT_RDWR)  # wakes a thread that is reading
        self._socket.close()

    def _read(self, size: int) -> Bytes:
        data, done = np.empty(size, np.uint8), 0
        while done < size:
            if not (count := self._socket.recv_into(data[done:].data, 0, socket.MSG_WAITALL)):
                raise ConnectionError("it closed the link")
            done += count
        return data
