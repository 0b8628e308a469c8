"""Has the processes of decoder.py check image files, before a rank sees them."""

import json
import signal
import struct
import threading
from contextlib import suppress

from shardline_core.errors import ApiError
from shardline_core.tokenizer.conversation import ChatImage
from shardline_router.children import start_child
from shardline_router.limits import IMAGE_SECONDS
from shardline_router.processing.prompt_images import bad_image

REQUEST = struct.Struct("?I")  # whether to read more than the header, and the file's size

_KEPT_PROCESSES = 2
_SILENT_SECONDS = 30 * IMAGE_SECONDS  # a process that a signal has stopped uses no CPU time, so its own limit fails
_DEATHS = {
    -signal.SIGPROF: f"takes over {IMAGE_SECONDS} s to decode, which is the limit",
    **dict.fromkeys((-signal.SIGSEGV, -signal.SIGABRT, -signal.SIGBUS), "is damaged: it crashes the decoder"),
}


class _Decoder:
    """Runs one process of decoder.py."""

    def __init__(self) -> None:
        self._socket, self.process = start_child("shardline_router.images.decoder")
        self._socket.settimeout(_SILENT_SECONDS)

    def ask(self, whole: bool, data: bytes) -> list[int] | str | None:
        """Returns the process's answer, or None if it has ended."""
        with suppress(OSError, ValueError), self._socket.makefile("rb") as stream:
            self._socket.sendall(REQUEST.pack(whole, len(data)))
            self._socket.sendall(data)
            answer: list[int] | str = json.loads(stream.readline())
            return answer
        return None

    def close(self) -> int:
        """Ends the process, and returns its exit status."""
        self._socket.close()
        self.process.kill()
        return self.process.wait()


class ImageChecker:
    """Keeps a pool of decoder processes, which start when they are needed. Its calls block, and take any thread."""

    def __init__(self) -> None:
        self._idle: list[_Decoder] = []
        self._lock = threading.Lock()
        self._closed = False

    def count_pixels(self, image: ChatImage) -> int:
        """Reads the file's header. This and the next raise ApiError for a file that cannot be used."""
        return self._ask(False, image)[0]

    def check(self, image: ChatImage) -> tuple[int, int]:
        """Reads the whole file, and returns its upright width and height."""
        width, height = self._ask(True, image)
        return width, height

    def close(self) -> None:
        with self._lock:
            self._closed = True
            while self._idle:
                self._idle.pop().close()

    def _ask(self, whole: bool, image: ChatImage) -> list[int]:
        decoder = self._take()
        if (answer := decoder.ask(whole, image.data)) is None:
            if (status := decoder.close()) not in _DEATHS:
                raise ApiError(500, "internal_error", f"The process that decodes images ended with status {status}.")
            raise bad_image(image, _DEATHS[status])
        with self._lock:
            if kept := not self._closed and len(self._idle) < _KEPT_PROCESSES:
                self._idle.append(decoder)
        if not kept:
            decoder.close()
        if isinstance(answer, str):
            raise bad_image(image, answer)
        return answer

    def _take(self) -> _Decoder:
        with self._lock:
            while self._idle:
                if (decoder := self._idle.pop()).process.poll() is None:
                    return decoder
                decoder.close()
        return _Decoder()
