"""JSON responses, and OpenAI's shape for every error."""

import logging
from collections.abc import Mapping

import msgspec
from aiohttp import web
from aiohttp.typedefs import Handler

from shardline_router.errors import ApiError, quote

logger = logging.getLogger(__name__)

_RETRY_SECONDS = 1


def json_response(value: object, status: int = 200, headers: Mapping[str, str] | None = None) -> web.Response:
    return web.Response(
        body=msgspec.json.encode(value), status=status, headers=headers, content_type="application/json"
    )


def error_json(error: ApiError) -> dict[str, object]:
    match error.status:
        case 401:
            kind = "authentication_error"
        case 429:
            kind = "rate_limit_error"
        case status:
            kind = "server_error" if status >= 500 else "invalid_request_error"
    return {"error": {"message": error.message, "type": kind, "param": error.param, "code": error.code}}


def as_api_error(error: Exception) -> ApiError:
    """An unexpected error goes to the log, and the client learns only that there was one."""
    if isinstance(error, ApiError):
        return error
    logger.error("A request failed unexpectedly", exc_info=error)
    return ApiError(500, "internal_error", "The router failed unexpectedly. Its log has the cause.")


@web.middleware
async def shape_errors(request: web.Request, handler: Handler) -> web.StreamResponse:
    headers = {}
    try:
        return await handler(request)
    except web.HTTPNotFound:
        error = ApiError(404, "not_found", f"There is no route {quote(request.path)}. OpenAI's routes are under /v1.")
    except web.HTTPMethodNotAllowed as refusal:
        allowed = headers["Allow"] = ", ".join(sorted(refusal.allowed_methods))
        error = ApiError(405, "method_not_allowed", f"{quote(request.path)} takes {allowed}; got {request.method}.")
    except ConnectionError:
        error = ApiError(400, "connection_lost", "The connection closed before the request was complete.")
    except Exception as failure:
        error = as_api_error(failure)
    if error.status == 401:
        headers["WWW-Authenticate"] = "Bearer"
    elif error.status in (429, 503):
        headers["Retry-After"] = str(_RETRY_SECONDS)
    return json_response(error_json(error), error.status, headers)
