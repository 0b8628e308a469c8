"""Wraps every HTTP route: it traces the request, checks its key, and shapes any error."""

from aiohttp import web
from aiohttp.typedefs import Handler, Middleware

from shardline_core.errors import ApiError, quote
from shardline_router.api_keys.account import retry_seconds
from shardline_router.api_keys.keyring import Keyring
from shardline_router.frontend import Frontend
from shardline_router.metrics.meters import ServerMeters
from shardline_router.metrics.trace import BACKGROUND_HEADER, REQUEST_ID_HEADER, current
from shardline_router.protocols.anthropic.replies import AnthropicReply
from shardline_router.protocols.keys import key_for
from shardline_router.protocols.kserve.replies import TritonReply
from shardline_router.protocols.openai.replies import OpenAIReply
from shardline_router.protocols.other_servers import route_advice
from shardline_router.protocols.replies import as_api_error, json_response
from shardline_router.protocols.validation import Json

ROUTER_HEADER = "X-Shardline-Router"
_READS = ("GET", "HEAD", "OPTIONS")


def trace_requests(app: web.Application, meters: ServerMeters) -> None:
    """Traces each request. Call it after the other middlewares are added, so that it sees what they refuse."""

    @web.middleware
    async def trace_request(request: web.Request, handler: Handler) -> web.StreamResponse:
        resource = request.match_info.route.resource
        route = resource.canonical if resource else "other"
        with meters.tracing(route, request.headers.get(REQUEST_ID_HEADER), request.method in _READS) as trace:
            trace.background = request.headers.get(BACKGROUND_HEADER, "").lower() in ("true", "1")
            response = await handler(request)
            if response.status != 200:
                trace.status = response.status
            if not response.prepared:
                response.headers.update(trace.headers)
            return response

    app.middlewares.insert(0, trace_request)
    app.on_response_prepare.append(_name_request)


async def _name_request(request: web.Request, response: web.StreamResponse) -> None:
    """Adds the trace's headers to a reply that its handler sends itself."""
    if trace := current.get():
        response.headers.update(trace.headers)
    if is_anthropic(request.path) and REQUEST_ID_HEADER in response.headers:
        response.headers["Request-Id"] = response.headers[REQUEST_ID_HEADER]  # where Anthropic's clients read it


def require_keys(api_keys: Keyring, admin_key: str) -> Middleware:
    admin_keys = Keyring(admin_key, what="admin key")

    @web.middleware
    async def check(request: web.Request, handler: Handler) -> web.StreamResponse:
        needed, authorization = key_for(request.path), request.headers.get("Authorization", "")
        if needed == "admin key":
            admin_keys.identify(authorization)
        elif needed:
            name = api_keys.identify(authorization, request.headers.get("x-api-key", ""))
            if trace := current.get():
                trace.key = name
        return await handler(request)

    return check


def take_turns(frontend: Frontend) -> Middleware:
    """Has a request that one of several routers might refuse wait for its turn. Its handler admits it at once."""

    @web.middleware
    async def take_turn(request: web.Request, handler: Handler) -> web.StreamResponse:
        if key_for(request.path) == "API key":
            await frontend.take_turn()
        return await handler(request)

    return take_turn


def name_router(app: web.Application, number: int) -> None:
    async def add_header(_: web.Request, response: web.StreamResponse) -> None:
        response.headers[ROUTER_HEADER] = str(number)

    app.on_response_prepare.append(add_header)


@web.middleware
async def shape_errors(request: web.Request, handler: Handler) -> web.StreamResponse:
    headers = {}
    try:
        return await handler(request)
    except web.HTTPNotFound:
        error = ApiError(404, "not_found", f"There is no route {quote(request.path)}. {route_advice(request.path)}")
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
        headers["Retry-After"] = str(retry_seconds(error))
    return json_response(error_json(error, request.path), error.status, headers)


def error_json(error: ApiError, path: str) -> Json:
    """Returns an error in the shape of the protocol that owns the path."""
    return (TritonReply if is_triton(path) else AnthropicReply if is_anthropic(path) else OpenAIReply).error_json(error)


def is_anthropic(path: str) -> bool:
    return path == "/v1/messages" or path.startswith("/v1/messages/")


def is_triton(path: str) -> bool:
    return (path == "/v2" or path.startswith("/v2/")) and path != "/v2/rerank"  # that one is Cohere's
