"""Reads byte ranges of files on an HTTP server through `requests`, with only GET, as a signed URL allows no other.

obstore and fsspec are not used, because of servers that ignore Range: obstore fails, and fsspec returns the whole file
as the range.
"""

import contextlib
import os
import re
import tempfile
import threading
from collections.abc import Callable
from typing import IO
from urllib.parse import urljoin

import requests
import urllib3

from shardline_core.errors import SetupError
from shardline_core.storage.confinement import check_within
from shardline_core.storage.disk import writing
from shardline_core.storage.location import Location
from shardline_core.storage.store import (
    CHUNK_BYTES,
    TRANSIENT_STATUSES,
    MissingError,
    Result,
    Stat,
    Store,
    TransientError,
    network_reason,
)

CONTENT_RANGE = re.compile(r"bytes (?:(\d{1,19})-(\d{1,19})|\*)/(\d{1,19})")
SKIP_BYTES = 1 << 20  # from a server without ranges, a read that ends before this does not fetch the whole file
TRANSIENT_ERRORS = (
    requests.ConnectionError,
    requests.Timeout,
    requests.exceptions.ChunkedEncodingError,
    urllib3.exceptions.HTTPError,
)


class HttpStore(Store):
    """Reads over HTTP. If the server ignores Range, a file is downloaded once into an unnamed temporary file."""

    def __init__(self, location: Location, stop: threading.Event) -> None:
        super().__init__(location, stop)
        self._session = requests.Session()
        for scheme in ("http://", "https://"):
            self._session.mount(scheme, requests.adapters.HTTPAdapter(pool_maxsize=location.readers + 1))
        self._session.headers["Accept-Encoding"] = "identity"
        if location.authorization:
            self._session.headers["Authorization"] = location.authorization
        self._session.hooks["response"].append(self._check_redirect)
        self._downloads: dict[str, IO[bytes]] = {}
        self._downloading = threading.Lock()

    def close(self) -> None:
        self._session.close()
        for file in list(self._downloads.values()):
            file.close()

    def names(self) -> list[str]:
        return []

    def stat(self, name: str) -> Stat:
        def examine(response: requests.Response) -> Stat:
            if response.status_code != 200:
                size = self._range(name, response)[2]
                response.raw.read(2)  # to its end, so that the connection is kept
                return Stat(size, _tag(response), "ETag" in response.headers)
            length = response.headers.get("Content-Length", "")
            size = int(length) if length.isdecimal() else self._download(name, response)
            return Stat(size, _tag(response), True)  # trusted, because sampling would download the whole file

        return self._get(name, range(1), examine)

    def _read_start(self, name: str, most: int) -> bytes:
        def take(response: requests.Response) -> bytes:
            data = bytearray()
            for chunk in response.iter_content(CHUNK_BYTES):
                self._check_stop()
                data += chunk
                if len(data) >= most:
                    break
            return bytes(data)

        return self._get(name, None, take)

    def _read_into(self, name: str, offset: int, buffer: memoryview, tag: str) -> None:
        end = offset + len(buffer)

        def take(response: requests.Response) -> bool:
            self._check_tag(name, tag, _tag(response))
            if response.status_code != 200:
                start, stop, size = self._range(name, response)
                if size < end:
                    raise self._too_short(name, end)
                if (start, stop) != (offset, end):
                    raise SetupError(f"The server of {self.describe(name)} sent other bytes than were asked for.")
            elif end <= SKIP_BYTES:
                self._fill(response.raw, memoryview(bytearray(offset)))
            else:
                return False
            self._fill(response.raw, buffer)
            return True

        def download(response: requests.Response) -> None:
            self._check_tag(name, tag, _tag(response))
            self._download(name, response)

        if name not in self._downloads and self._get(name, range(offset, end), take):
            return
        with self._downloading:
            if name not in self._downloads:
                self._get(name, None, download)
        if os.preadv(self._downloads[name].fileno(), [buffer], offset) < len(buffer):
            raise self._too_short(name, end)

    def _download(self, name: str, response: requests.Response) -> int:
        copy = f"A copy of {self.describe(name)} in {tempfile.gettempdir()}"
        remedy = "Make room, set TMPDIR, or use a server that takes Range requests"
        with contextlib.ExitStack() as on_failure:
            with writing(copy, remedy):
                file = on_failure.enter_context(tempfile.TemporaryFile())
            while chunk := response.raw.read(CHUNK_BYTES):
                self._check_stop()
                with writing(copy, remedy):
                    file.write(chunk)
                    file.flush()
            on_failure.pop_all()
        if self._downloads.setdefault(name, file) is not file:
            file.close()
        return self._downloads[name].tell()

    def _check_redirect(self, response: requests.Response, **_: object) -> None:
        if response.is_redirect:
            check_within(urljoin(response.url, response.headers["Location"]).partition("?")[0], self.location.roots)

    def _range(self, name: str, response: requests.Response) -> tuple[int, int, int]:
        """Returns the start and end of the range that was sent, and the file's size."""
        if match := CONTENT_RANGE.fullmatch(response.headers.get("Content-Range", "")):
            return int(match[1] or 0), int(match[2] or -1) + 1, int(match[3])
        if response.status_code == 416:
            return 0, 0, 0
        raise SetupError(f"The server of {self.describe(name)} sent a part of it with no valid Content-Range.")

    def _get(self, name: str, span: range | None, use: Callable[[requests.Response], Result]) -> Result:
        headers = {"Range": f"bytes={span.start}-{span.stop - 1}"} if span else {}
        url, timeout, what = self.location.url(name), self.location.retry.timeout, self.describe(name)

        def attempt() -> Result:
            try:
                with self._session.get(url, headers=headers, timeout=timeout, stream=True) as response:
                    status = response.status_code
                    if status in TRANSIENT_STATUSES:
                        raise TransientError(f"the server answered HTTP {status}")
                    if status in (404, 410):
                        raise MissingError(f"{what} is missing (HTTP {status}).")
                    if status == 403:
                        raise MissingError(f"{what} is missing or forbidden (HTTP 403). Has a signed URL expired?")
                    if status == 401:
                        raise SetupError(f"{what} needs a login (HTTP 401). Check the USER:PASSWORD@ in its URL.")
                    if status not in ((200, 206, 416) if span else (200,)):
                        raise SetupError(f"{what} cannot be read: the server answered HTTP {status}.")
                    if span and response.headers.get("Content-Encoding", "identity") != "identity":
                        raise SetupError(f"{what} is sent compressed, so it cannot be read in parts. Turn that off.")
                    with self._stoppable(response.raw):
                        return use(response)
            except requests.exceptions.SSLError as error:
                raise SetupError(f"{what} cannot be read: TLS failed: {network_reason(error)}.") from None
            except TRANSIENT_ERRORS as error:
                raise TransientError(network_reason(error)) from None
            except (OSError, ValueError) as error:  # the rest of requests' errors are among these
                raise SetupError(f"{what} cannot be read: {type(error).__name__}.") from None

        return self._retry(name, "read", attempt)


def _tag(response: requests.Response) -> str:
    return response.headers.get("ETag") or response.headers.get("Last-Modified", "")
