"""Lets one of several routers have its coordinator answer the requests that need the coordinator's node.

Those are a trainer's weights, which the controller reads from that node's memory, and on another node whatever uses the
state folder, since SQLite cannot be shared over a network.
"""

import contextlib
import hmac
from collections.abc import AsyncIterator
from contextvars import ContextVar

import aiohttp
import msgspec
from aiohttp import web
from aiohttp.typedefs import Handler, Middleware
from yarl import URL

from shardline_core.errors import ApiError
from shardline_core.wire import DEAD_SECONDS, Address
from shardline_router.api_keys.keyring import Keyring
from shardline_router.limits import BODY_SECONDS
from shardline_router.metrics.trace import Trace, current

SECRET_HEADER, ORIGIN_HEADER = "X-Shardline-Secret", "X-Shardline-Origin"
_WEIGHTS, _STATE = ("/admin/weights/",), ("/v1/files/", "/v1/batches/")
_UNFORWARDED = (
    *("Host", "Connection", "Transfer-Encoding", "Expect", "Keep-Alive", "Date", "Server"),
    *("Authorization", "X-Api-Key", SECRET_HEADER, ORIGIN_HEADER),
)


class Origin(msgspec.Struct, frozen=True):
    """Says what the router that took a request knows of it. That router has checked its key, and will log it."""

    request_id: str = ""
    key: str = ""  # its name
    remote: str = ""
    local: str = ""  # the address that the client has reached, if that is of the coordinator's node


_local = ContextVar("local", default="")


class CoordinatorPort:
    """Calls the coordinator's private HTTP port, whose `address` changes when the coordinator restarts."""

    def __init__(self, address: Address, on_other_node: bool) -> None:
        self.address, self.on_other_node = address, on_other_node
        self._session: aiohttp.ClientSession | None = None

    @contextlib.asynccontextmanager
    async def call(
        self, method: str, path: str, data: object, headers: dict[str, str]
    ) -> AsyncIterator[aiohttp.ClientResponse]:
        """Sends one request, or raises a 503. Only an operation may take long to answer."""
        connector = None if self._session else aiohttp.TCPConnector(limit=0)
        self._session = self._session or aiohttp.ClientSession(connector=connector, auto_decompress=False)
        origin = URL.build(scheme="http", host=self.address.host, port=self.address.port)
        url, headers = f"{origin}{path}", headers | {SECRET_HEADER: self.address.secret.hex()}
        timeout = aiohttp.ClientTimeout(None, DEAD_SECONDS, None if path.startswith("/admin/") else BODY_SECONDS)
        try:
            async with self._session.request(method, url, data=data, headers=headers, timeout=timeout) as reply:
                yield reply
        except (aiohttp.ClientError, TimeoutError):
            message = "This request needs the routers' coordinator, which does not answer. Try again shortly."
            raise ApiError(503, "store_unavailable", message) from None

    def middleware(self) -> Middleware:
        roots = _WEIGHTS + (_STATE if self.on_other_node else ())

        @web.middleware
        async def forward(request: web.Request, handler: Handler) -> web.StreamResponse:
            if f"{request.path}/".startswith(roots) and not request.match_info.http_exception:
                return await self._forward(request)
            return await handler(request)

        return forward

    async def close(self) -> None:
        if self._session:
            await self._session.close()

    async def _forward(self, request: web.Request) -> web.StreamResponse:
        trace = current.get() or Trace.begin("")
        local = "" if self.on_other_node else request.get_extra_info("sockname", [""])[0]
        origin = msgspec.json.encode(Origin(trace.id, trace.key, request.remote or "", local))
        headers = _forwarded(request) | {ORIGIN_HEADER: origin.hex()}
        body, response = request.content if request.body_exists else None, web.StreamResponse()
        try:
            async with self.call(request.method, request.rel_url.raw_path_qs, body, headers) as reply:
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


def trust_routers(secret: bytes, keyring: Keyring) -> Middleware:
    """Guards the private port, and makes each request look as it did to the router that took it."""

    @web.middleware
    async def trust(request: web.Request, handler: Handler) -> web.StreamResponse:
        given = request.headers.get(SECRET_HEADER, "").encode(errors="replace")
        if not hmac.compare_digest(given, secret.hex().encode()):
            raise ApiError(403, "forbidden", "This port is for the server's own routers.")
        origin = msgspec.json.decode(bytes.fromhex(request.headers.get(ORIGIN_HEADER, "")) or b"{}", type=Origin)
        if origin.key not in keyring.accounts:
            raise ApiError(401, "invalid_api_key", "The key is not in the keys file of the coordinator's node.")
        current.set(trace := Trace.begin("", origin.request_id))
        trace.key = origin.key
        _local.set(origin.local)
        response = await handler(request.clone(remote=origin.remote))
        response.headers.update(trace.headers)
        return response

    return trust


def local_address(request: web.Request) -> str:
    """Returns an address of this node that the request's client can reach."""
    return _local.get() or str(request.get_extra_info("sockname")[0])


def _forwarded(message: web.Request | aiohttp.ClientResponse) -> dict[str, str]:
    headers = message.headers.copy()
    for name in _UNFORWARDED:
        headers.popall(name, None)
    return {name: value for name, value in headers.items() if value.isascii()}
