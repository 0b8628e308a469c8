"""Decides which key a path needs, and checks it."""

from hashlib import sha256
from hmac import compare_digest

from aiohttp import web
from aiohttp.typedefs import Handler, Middleware

from shardline_router.errors import ApiError

_OPEN_PATHS = ("/live", "/health")


def require_keys(api_key: str | None, admin_key: str) -> Middleware:
    """Goes by the path, not the route, so that no route can be added without a key."""

    @web.middleware
    async def check_key(request: web.Request, handler: Handler) -> web.StreamResponse:
        if request.path == "/admin" or request.path.startswith("/admin/"):
            _check(request, admin_key, "admin key")
        elif api_key is not None and request.path not in _OPEN_PATHS:
            _check(request, api_key, "API key")
        return await handler(request)

    return check_key


def _check(request: web.Request, key: str, name: str) -> None:
    scheme, _, given = request.headers.get("Authorization", "").partition(" ")
    given = given.strip(" \t")
    if scheme.lower() != "bearer" or not given:
        raise ApiError(401, "missing_api_key", f"This route needs the {name}, sent as 'Authorization: Bearer KEY'.")
    if not compare_digest(_digest(given), _digest(key)):
        raise ApiError(401, "invalid_api_key", f"The key that was sent is not the {name}.")


def _digest(key: str) -> bytes:
    """Digests are all one length, so comparing them does not give away the key's. A header may hold any bytes."""
    return sha256(key.encode(errors="surrogatepass")).digest()
