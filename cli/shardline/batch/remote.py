"""Sends a batch's lines to a running server."""

import contextlib
import time
from collections.abc import AsyncIterator

import aiohttp
import msgspec

from shardline.batch.settings import URL_CONCURRENCY, BatchSettings
from shardline.client import Client
from shardline.inputs.flags import check_key
from shardline_core.errors import SetupError, first_line, shorten, without_secrets
from shardline_router.metrics.trace import BACKGROUND_HEADER, REQUEST_ID_HEADER
from shardline_router.protocols.batches.lines import Answer, error_in
from shardline_router.protocols.batches.runner import RETRIED

_CONNECT_SECONDS = 10
_AWAY = 503


class HttpBackend:
    """Posts each body. It raises SetupError once the fault is plainly the server's or the key's, and not a line's."""

    def __init__(self, session: aiohttp.ClientSession, url: str, settings: BatchSettings) -> None:
        self._session, self._url, self._patience = session, url, settings.retry_seconds
        self.concurrency = settings.concurrency or URL_CONCURRENCY
        self._refused_since: float | None = None

    async def send(self, url: str, body: bytes) -> Answer:
        answer = await self._request("POST", url, body)
        if answer.status not in RETRIED:
            self._refused_since = None
        elif self._refused_since is None:
            self._refused_since = time.monotonic()
        elif time.monotonic() - self._refused_since > self._patience:
            raise self._fault(f"has taken no line for {self._patience:g} s", answer)
        return answer

    async def check(self) -> None:
        """Refuses a wrong address or key at once."""
        if (answer := await self._request("GET", "/v1/models", None)).status != 200:
            raise self._fault("does not list its models", answer)

    async def _request(self, method: str, path: str, body: bytes | None) -> Answer:
        try:
            async with self._session.request(method, self._url + path, data=body, allow_redirects=False) as response:
                status, data, headers = response.status, await response.read(), response.headers
        except (aiohttp.ClientError, TimeoutError) as error:
            return _failure(_AWAY, without_secrets(first_line(error)))
        try:
            data = msgspec.json.format(data, indent=-1)
        except ValueError:
            message = f"The server answered HTTP {status}, and not with JSON: {shorten(data.decode(errors='replace'))}"
            return _failure(_AWAY if status == 200 else status, message)
        wait = int(after) if (after := headers.get("Retry-After", "")[:6]).isdecimal() else 0
        answer = Answer(status, data, headers.get(REQUEST_ID_HEADER, ""), min(wait, self._patience))
        if status == 401:
            raise self._fault("needs another --api-key", answer)
        return answer

    def _fault(self, what: str, answer: Answer) -> SetupError:
        cause = error_in(answer).message.removesuffix(".")
        return SetupError(f"{without_secrets(self._url)} {what}: {cause}. Run this again to go on.")


@contextlib.asynccontextmanager
async def http_backend(settings: BatchSettings) -> AsyncIterator[HttpBackend]:
    check_key("--api-key", settings.api_key)
    client = Client(str(settings.url))
    headers = {"Content-Type": "application/json", BACKGROUND_HEADER: "true"}
    async with aiohttp.ClientSession(
        connector=aiohttp.TCPConnector(limit=0),
        headers=headers | ({"Authorization": f"Bearer {settings.api_key}"} if settings.api_key else {}),
        timeout=aiohttp.ClientTimeout(sock_connect=_CONNECT_SECONDS),  # a background request may wait for long
        trust_env=not client.is_local,
    ) as session:
        await (backend := HttpBackend(session, client.url, settings)).check()
        yield backend


def _failure(status: int, message: str) -> Answer:
    return Answer(status, msgspec.json.encode({"error": {"message": message}}))
