"""Reads a request's body as a JSON object, whatever its content type says."""

import asyncio
import zlib
from io import BytesIO
from typing import Any

from aiohttp import web
from aiohttp.http import HttpProcessingError

from shardline_core.errors import ApiError, quote
from shardline_router.frontend import HeldBody
from shardline_router.limits import BODY_SECONDS, MAX_BODY_BYTES
from shardline_router.protocols.json_reader import malformed, read_json

_STEP_BYTES = 128 << 10
_CHUNKED_REST_SECONDS = 0.004


async def read_body(request: web.Request, held: HeldBody | None = None, limit: int = MAX_BODY_BYTES) -> bytes:
    """Returns the body, decompressed. The size limit holds both before and after decompression."""
    if (request.content_length or 0) > limit:
        raise too_large(f"has {request.content_length} bytes", limit)
    body = BytesIO()  # unlike a bytearray, it becomes bytes without a copy
    try:
        async with asyncio.timeout(BODY_SECONDS):
            async for chunk in request.content.iter_any():
                _append(body, chunk, held, limit, "")
                if request.content_length is None and not request.content.is_eof():
                    await asyncio.sleep(_CHUNKED_REST_SECONDS)  # aiohttp would parse tiny chunks on and on
    except (web.RequestPayloadError, HttpProcessingError):
        raise malformed("was cut short or wrongly framed") from None
    except TimeoutError:
        raise ApiError(408, "body_timeout", f"The request's body did not arrive within {BODY_SECONDS} s.") from None
    encoding = request.headers.get("Content-Encoding", "").strip().lower()
    return (
        body.getvalue() if encoding in ("", "identity") else await _decompress(body.getvalue(), encoding, held, limit)
    )


def parse_object(body: bytes) -> dict[str, Any]:
    """Reads UTF-8, UTF-16 or UTF-32, with or without a byte order mark.

    NaN and infinities pass, so that the check of ranges can refuse them by their parameter's name.
    """
    if not isinstance(value := read_json(body), dict):
        raise malformed(f"must be a JSON object; got {quote(value)}")
    return value


async def _decompress(body: bytes, encoding: str, held: HeldBody | None, limit: int) -> bytes:
    """Decompresses in steps, between which the event loop serves others."""
    if encoding not in ("gzip", "deflate"):
        raise ApiError(415, "unsupported_encoding", f"Content-Encoding can be gzip or deflate; got {quote(encoding)}.")
    decompressor, data = zlib.decompressobj(zlib.MAX_WBITS | 32), BytesIO()  # accepts either header
    for start in range(0, len(body), _STEP_BYTES):
        rest = body[start : start + _STEP_BYTES]
        while rest and not decompressor.unused_data:
            try:
                _append(data, decompressor.decompress(rest, _STEP_BYTES), held, limit, " once decompressed")
            except zlib.error:
                raise malformed(f"is not valid {encoding}") from None
            rest = decompressor.unconsumed_tail
            await asyncio.sleep(0)
    if not decompressor.eof or decompressor.unused_data:
        raise malformed(f"is not one whole {encoding} stream")
    return data.getvalue()


def _append(body: BytesIO, piece: bytes, held: HeldBody | None, limit: int, when: str) -> None:
    body.write(piece)
    if body.tell() > limit:
        raise too_large(f"has at least {body.tell()} bytes{when}", limit)
    if held:
        held.grow(body.tell())


def too_large(size: str, limit: int) -> ApiError:
    return ApiError(413, "body_too_large", f"The request's body {size}; the limit is {limit} bytes.")
