"""Takes a trainer's tensors into shared memory on the router's host, from which the ranks load them."""

import asyncio
import contextlib
import re
import socket
import subprocess

from aiohttp import web
from aiohttp.http import HttpProcessingError

from shardline_core.errors import ApiError, SetupError, invalid, quote
from shardline_core.storage.memory_file import MemoryFile
from shardline_router.children import start_child
from shardline_router.limits import BODY_SECONDS
from shardline_router.protocols.forwarding import local_address
from shardline_router.protocols.json_reader import malformed
from shardline_router.protocols.replies import json_response
from shardline_workers.checkpoints.host_memory import require_room

_RECEIVER = "shardline_workers.rank.weight_transfer"
_DEVICE = re.compile(r"cpu|[0-9a-f-]{36}")
_RUN_BYTES = 4 << 20  # are written at a time, off the event loop


async def receive_weights(request: web.Request, handle: str | None) -> MemoryFile:
    """Opens the sender's own memory if it gave a `handle`, and otherwise copies the request's body."""
    if handle is not None:
        try:
            return MemoryFile.open(handle)
        except SetupError as error:
            raise ApiError(422, "memory_unreachable", str(error), "memory") from None
    if request.headers.get("Content-Encoding", "identity").strip().lower() != "identity":
        raise ApiError(415, "unsupported_encoding", "Send the weights with no Content-Encoding.")
    with contextlib.ExitStack() as on_failure:
        memory = on_failure.enter_context(MemoryFile.create())
        while run := await _next_run(request):
            try:
                await asyncio.to_thread(_append, memory, run)
            except SetupError as error:
                raise ApiError(413, "body_too_large", str(error)) from None
        if not memory.size:
            raise invalid(None, "The request's body is empty. Send the weights in it, as safetensors.")
        memory.seal()
        on_failure.pop_all()
    return memory


async def _next_run(request: web.Request) -> list[bytes]:
    run, size = [], 0
    try:
        async with asyncio.timeout(BODY_SECONDS):
            while size < _RUN_BYTES and (chunk := await request.content.readany()):
                run.append(chunk)
                size += len(chunk)
    except (web.RequestPayloadError, HttpProcessingError):
        raise malformed("was cut short or wrongly framed") from None
    except TimeoutError:
        raise ApiError(408, "body_timeout", f"The weights stopped arriving for {BODY_SECONDS} s.") from None
    return run


def _append(memory: MemoryFile, run: list[bytes]) -> None:
    require_room(memory.size)
    for chunk in run:
        memory.write(chunk)


class BroadcastReceiver:
    """Keeps the one child process to which a trainer may broadcast its tensors."""

    def __init__(self) -> None:
        self._child: tuple[socket.socket, subprocess.Popen[bytes]] | None = None
        self._store = ""
        self._turn = asyncio.Lock()

    async def open(self, request: web.Request) -> web.Response:
        """Answers with a receiver's store. It starts another receiver, unless `?store=` names the one that runs."""
        if not _DEVICE.fullmatch(device := request.query.get("device", "")):
            raise invalid("device", f"device must be the UUID of the trainer's GPU, or cpu; got {quote(device)}.")
        async with self._turn:
            if not (self._child and self._child[1].poll() is None and request.query.get("store") == self._store):
                self.close()
                self._child = link, _ = start_child(_RECEIVER)
                link.sendall(f"{local_address(request)} {device}".encode())
                link.setblocking(False)
                self._store = (await asyncio.get_running_loop().sock_recv(link, 4096)).decode()
            if not self._store:
                self.close()
                cause = "It needs a GPU on the router's host besides the trainer's"
                raise ApiError(409, "conflict", f"No receiver could start. {cause}. Send a stream instead.")
            return json_response({"store": self._store})

    def close(self) -> None:
        if self._child:
            link, process = self._child
            link.close()
            asyncio.get_running_loop().run_in_executor(None, process.wait)
        self._child, self._store = None, ""
