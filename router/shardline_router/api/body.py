"""Reads a request's body as a JSON object, whatever its content type says."""

import asyncio
import json
import zlib
from collections.abc import Callable
from typing import Any

import msgspec
from aiohttp import web
from aiohttp.http import HttpProcessingError

from shardline_router.errors import ApiError, invalid, quote
from shardline_router.limits import BODY_SECONDS, MAX_BODY_BYTES, MAX_CONTAINERS, MAX_NESTING


async def read_body(request: web.Request, on_size: Callable[[int], None] = lambda _: None) -> bytes:
    """The body's bytes, decompressed. No more than the limit is ever held, on either side of that."""
    if (request.content_length or 0) > MAX_BODY_BYTES:
        raise _too_large(f"has {request.content_length} bytes")
    body = bytearray()
    try:
        async with asyncio.timeout(BODY_SECONDS):
            async for chunk in request.content.iter_any():
                body += chunk
                if len(body) > MAX_BODY_BYTES:
                    raise _too_large(f"has at least {len(body)} bytes")
                on_size(len(body))
    except (web.RequestPayloadError, HttpProcessingError):
        raise _malformed("was cut short or wrongly framed") from None
    except TimeoutError:
        raise ApiError(408, "body_timeout", f"The request's body did not arrive within {BODY_SECONDS} s.") from None
    encoding = request.headers.get("Content-Encoding", "").strip().lower()
    data = bytes(body) if encoding in ("", "identity") else _decompress(body, encoding)
    on_size(len(data))
    return data


def parse_object(body: bytes) -> dict[str, Any]:
    """Reads UTF-8, UTF-16 or UTF-32, with or without a byte order mark.

    NaN and infinities pass, so that the check of ranges can refuse them by their parameter's name.
    """
    try:
        text = body.decode(json.detect_encoding(body))
        brackets = text.count("[") + text.count("{")
        if brackets > MAX_CONTAINERS:
            _check_containers(text)
        value = json.loads(text)
    except UnicodeDecodeError as error:
        raise _malformed(f"is not valid {error.encoding.upper()} at byte {error.start}. Send it as UTF-8") from None
    except json.JSONDecodeError as error:
        raise _malformed(f"is not valid JSON: {error}") from None
    except ValueError:
        raise _malformed("has an integer with thousands of digits") from None
    except RecursionError:
        raise _too_deep() from None
    if not isinstance(value, dict):
        raise _malformed(f"must be a JSON object; got {quote(value)}")
    if brackets >= MAX_NESTING:
        _check_nesting(value)
    _check_surrogates(value)
    return value


def _decompress(body: bytearray, encoding: str) -> bytes:
    if encoding not in ("gzip", "deflate"):
        raise ApiError(415, "unsupported_encoding", f"Content-Encoding can be gzip or deflate; got {quote(encoding)}.")
    decompressor = zlib.decompressobj(zlib.MAX_WBITS | 32)  # accepts either header
    try:
        data = decompressor.decompress(body, MAX_BODY_BYTES + 1)
    except zlib.error:
        raise _malformed(f"is not valid {encoding}") from None
    if len(data) > MAX_BODY_BYTES:
        raise _too_large(f"has at least {len(data)} bytes once decompressed")
    if not decompressor.eof or decompressor.unused_data:
        raise _malformed(f"is not one whole {encoding} stream")
    return data


def _check_containers(text: str) -> None:
    """Building millions of arrays would hold the GIL, and so every stream, for seconds."""
    outside_strings = "".join(text.replace("\\\\", "").replace('\\"', "").split('"')[::2])
    if (count := outside_strings.count("[") + outside_strings.count("{")) > MAX_CONTAINERS:
        raise _malformed(
            f"has {count} arrays and objects; the limit is {MAX_CONTAINERS}, nested at most {MAX_NESTING} levels deep"
        )


def _check_nesting(value: dict[str, Any]) -> None:
    level: list[Any] = [value]
    for _ in range(MAX_NESTING):
        level = [
            child
            for parent in level
            for child in (parent.values() if type(parent) is dict else parent)
            if type(child) in (dict, list)
        ]
        if not level:
            return
    raise _too_deep()


def _check_surrogates(value: dict[str, Any]) -> None:
    """JSON can spell half of a character, which no tokenizer and no reply could hold."""
    try:
        msgspec.json.encode(value)
    except UnicodeEncodeError as error:
        half = ord(error.object[error.start])
        raise _malformed(f"has a lone surrogate, \\u{half:04x}, which is half of a character") from None


def _malformed(problem: str) -> ApiError:
    return invalid(None, f"The request's body {problem}.", "invalid_json")


def _too_deep() -> ApiError:
    return _malformed(f"nests arrays and objects deeper than the limit of {MAX_NESTING} levels")


def _too_large(size: str) -> ApiError:
    return ApiError(413, "body_too_large", f"The request's body {size}; the limit is {MAX_BODY_BYTES} bytes.")
