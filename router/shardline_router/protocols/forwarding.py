"""Lets a router on another node use the state folder, which only the coordinator's node has.

SQLite cannot be shared over a network, so such a router sends those requests on to a private port of the coordinator.
"""

import contextlib
import hmac
from collections.abc import AsyncIterator
from urllib.parse import quote, unquote

import aiohttp
from aiohttp import web
from aiohttp.typedefs import Handler, Middleware

from shardline_core.errors import ApiError
from shardline_core.wire import DEAD_SECONDS, Address
from shardline_router.api_keys.keyring import Keyring
from shardline_router.limits import BODY_SECONDS
from shardline_router.metrics.trace import Trace, current, current_key

SECRET_HEADER, KEY_HEADER = "X-Shardline-Secret", "X-Shardline-Key"
_ROOTS = ("/v1/files/", "/v1/batches/")
_UNFORWARDED = (
    *("Host", "Connection", "Transfer-Encoding", "Expect", "Keep-Alive", "Date", "Server"),
    *("Authorization", "X-Api-Key", SECRET_HEADER, KEY_HEADER),
)


class StateNode:
    """Calls the coordinator's private port. Its `address` changes when the coordinator restarts."""

    def __init__(self, address: Address) -> None:
        self.address = address
        self._session: aiohttp.ClientSession | None = None

    @contextlib.asynccontextmanager
    async def call(
        self, method: str, path: str, data: object, headers: dict[str, str]
    ) -> AsyncIterator[aiohttp.ClientResponse]:
        """Sends one request, or raises a 503."""
        self._session = self._session or aiohttp.ClientSession(
            connector=aiohttp.TCPConnector(limit=0),
            timeout=aiohttp.ClientTimeout(connect=DEAD_SECONDS, sock_read=BODY_SECONDS),
            auto_decompress=False,
        )
        host = f"[{self.address.host}]" if ":" in self.address.host else self.address.host
        url = f"http://{host}:{self.address.port}{path}"
        headers = headers | {SECRET_HEADER: self.address.secret.hex(), KEY_HEADER: quote(current_key())}
        try:
            async with self._session.request(method, url, data=data, headers=headers) as reply:
                yield reply
        except (aiohttp.ClientError, TimeoutError):
            message = "The node that stores responses, files and batches does not answer. Try again shortly."
            raise ApiError(503, "store_unavailable", message) from None

    def forward_files(self) -> Middleware:
        """Returns a middleware that has the coordinator answer /v1/files and /v1/batches."""

        @web.middleware
        async def forward(request: web.Request, handler: Handler) -> web.StreamResponse:
            if not f"{request.path}/".startswith(_ROOTS) or request.match_info.http_exception:
                return await handler(request)
            body, response = request.content if request.body_exists else None, web.StreamResponse()
            try:
                async with self.call(request.method, request.raw_path, body, _forwarded(request)) as reply:
                    response.set_status(reply.status)
                    response.headers.update(_forwarded(reply))
                    await response.prepare(request)
                    async for chunk in reply.content.iter_any():
                        await response.write(chunk)
            except ApiError:
                if not response.prepared:
                    raise
                if request.transport:
                    request.transport.abort()  # so that the client cannot take a part for the whole
            return response

        return forward

    async def close(self) -> None:
        if self._session:
            await self._session.close()


def require_secret(secret: bytes) -> Middleware:
    @web.middleware
    async def check(request: web.Request, handler: Handler) -> web.StreamResponse:
        given = request.headers.get(SECRET_HEADER, "").encode(errors="replace")
        if not hmac.compare_digest(given, secret.hex().encode()):
            raise ApiError(403, "forbidden", "This port is for the server's own routers.")
        return await handler(request)

    return check


def trust_key(keyring: Keyring) -> Middleware:
    """Takes the name of a request's API key from the router that has checked it, and which also logs the request."""

    @web.middleware
    async def name_key(request: web.Request, handler: Handler) -> web.StreamResponse:
        current.set(trace := Trace.begin(""))
        trace.key = unquote(request.headers.get(KEY_HEADER, ""))
        if trace.key not in keyring.accounts:
            raise ApiError(401, "invalid_api_key", "The key is not in the keys file of the coordinator's node.")
        return await handler(request)

    return name_key


def _forwarded(message: web.Request | aiohttp.ClientResponse) -> dict[str, str]:
    headers = message.headers.copy()
    for name in _UNFORWARDED:
        headers.popall(name, None)
    return dict(headers)
