"""Decodes clients' image files in a process of its own, so that one that exhausts time or memory ends only it.

A thread would not do, since Pillow holds the GIL for long on a large WebP, and a decoder's crash would end the router.
Its standard input is a socket. It reads a `REQUEST` and a file, and answers with a line of JSON: numbers, or a fault.
"""

import json
import os
import resource
import signal
import socket

from shardline_core.images import ImageError, check_image, count_pixels
from shardline_router.images.checker import REQUEST
from shardline_router.limits import IMAGE_MEMORY_BYTES, IMAGE_SECONDS

_NICENESS = 5  # the ranks may share its cores


def _answer(whole: bool, data: bytes) -> tuple[int, ...] | str:
    signal.setitimer(signal.ITIMER_PROF, IMAGE_SECONDS)  # counts CPU time, and its signal ends the process
    try:
        return check_image(data) if whole else (count_pixels(data),)
    except ImageError as error:
        return str(error)


def _serve(connection: socket.socket) -> None:
    with connection.makefile("rb") as stream:
        while header := stream.read(REQUEST.size):
            whole, size = REQUEST.unpack(header)
            connection.sendall(json.dumps(_answer(whole, stream.read(size))).encode() + b"\n")


if __name__ == "__main__":
    os.nice(_NICENESS)
    resource.setrlimit(resource.RLIMIT_CORE, (0, 0))
    resource.setrlimit(resource.RLIMIT_DATA, (IMAGE_MEMORY_BYTES, IMAGE_MEMORY_BYTES))
    _serve(socket.socket(fileno=0))
