"""Lets pages from the given origins call the API. The admin routes stay closed to them."""

import re

from aiohttp import web
from aiohttp.typedefs import Handler

from shardline_core.errors import ApiError, SetupError, quote
from shardline_router.protocols.keys import key_for
from shardline_router.protocols.middleware import error_json
from shardline_router.protocols.replies import json_response

_ORIGIN = re.compile(r"(?P<scheme>[a-z][a-z0-9+.-]*)://(?P<host>[a-z0-9._-]+|\[[0-9a-f:.]+\])(?P<port>:[0-9]{1,5})?/?")
_DEFAULT_PORTS = {"http": ":80", "https": ":443"}
_HEADER_NAMES = re.compile(r"[\w!#$%&'*+.^`|~, -]*", re.ASCII)
_PREFLIGHT_SECONDS = 600
_EXPOSED = "Retry-After, X-Request-Id, X-Shardline-Replica, X-Shardline-Router, X-Shardline-Ignored"


def parse_origins(text: str | None) -> tuple[str, ...]:
    """Returns origins as browsers write them. It takes commas or spaces between them, or vLLM's JSON list."""
    origins = []
    for word in re.findall(r"""[^\s,"']+""", re.sub(r"(?s)^\s*\[(.*)\]\s*$", r"\1", text or "")):
        if match := _ORIGIN.fullmatch(word.lower()):
            port = "" if match["port"] in (None, _DEFAULT_PORTS.get(match["scheme"])) else match["port"]
            origins.append(f"{match['scheme']}://{match['host']}{port}")
        elif word in ("*", "null"):
            origins.append(word)
        else:
            raise SetupError(
                f"--allowed-origins has {quote(word)}, which is not an origin. Give a scheme, a host and maybe a port, "
                "as in https://app.example.com:8443, or * for any."
            )
    return tuple(origins)


def allow_origins(app: web.Application, origins: tuple[str, ...]) -> None:
    """Adds CORS to the application, ahead of the key check, since a browser sends no key with a preflight."""

    def allows(request: web.Request) -> bool:
        return ("*" in origins or request.headers.get("Origin") in origins) and key_for(request.path) != "admin key"

    @web.middleware
    async def preflight(request: web.Request, handler: Handler) -> web.StreamResponse:
        if request.method != "OPTIONS" or "Access-Control-Request-Method" not in request.headers:
            return await handler(request)
        names = request.headers.get("Access-Control-Request-Headers", "")
        if not allows(request) or not _HEADER_NAMES.fullmatch(names):
            origin = quote(request.headers.get("Origin", ""))
            error = ApiError(403, "origin_not_allowed", f"Pages from {origin} may not call {quote(request.path)}.")
            return json_response(error_json(error, request.path), error.status)
        headers = {"Allow-Methods": "GET, POST, DELETE", "Allow-Headers": names, "Max-Age": str(_PREFLIGHT_SECONDS)}
        return web.Response(status=204, headers={f"Access-Control-{name}": value for name, value in headers.items()})

    async def mark(request: web.Request, response: web.StreamResponse) -> None:
        """Adds the CORS headers as a response goes out, so that streams and errors have them too."""
        response.headers.add("Vary", "Origin")
        if allows(request):
            response.headers["Access-Control-Allow-Origin"] = "*" if "*" in origins else request.headers["Origin"]
            response.headers["Access-Control-Expose-Headers"] = _EXPOSED

    if origins:
        app.middlewares.insert(0, preflight)
        app.on_response_prepare.append(mark)
