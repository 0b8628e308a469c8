"""Receives the multipart form of an upload, and writes its file to disk as it comes."""

import asyncio
import os
from collections.abc import Callable
from pathlib import Path
from typing import IO, NamedTuple

from aiohttp import BodyPartReader, web
from aiohttp.http import HttpProcessingError

from shardline_core.errors import ApiError, first_line, invalid, missing, quote, shorten
from shardline_router import limits
from shardline_router.protocols.batches.schema import UploadFields
from shardline_router.protocols.batches.store import open_private
from shardline_router.protocols.validation import Json, validate

_CHUNK_BYTES = 256 << 10
_MAX_PARTS, _MAX_FIELD_BYTES, _MAX_NAME_CHARACTERS = 16, 8192, 255


class Upload(NamedTuple):
    fields: UploadFields
    filename: str
    size: int


async def receive(request: web.Request, path: Path, on_bytes: Callable[[int], None], lenient: bool) -> Upload:
    """Writes the form's file to `path`, or raises ApiError. `on_bytes` hears of each chunk first, and may refuse it."""
    if request.content_type != "multipart/form-data":
        raise invalid(None, f"An upload must be multipart/form-data; got {quote(request.content_type)}.")
    if (request.content_length or 0) > limits.MAX_FILE_BYTES + _MAX_PARTS * _MAX_FIELD_BYTES:
        raise _too_large()
    fields, filename, size = dict[str, str](), "", 0
    try:
        async with asyncio.timeout(limits.BODY_SECONDS) as deadline:
            form = await request.multipart()
            for _ in range(_MAX_PARTS):
                if (part := await form.next()) is None:
                    break
                if not isinstance(part, BodyPartReader) or (part.name == "file" and filename):
                    raise invalid("file", "An upload takes one file.")
                if part.name == "file":
                    filename = shorten(_printable(part.filename or "file"), _MAX_NAME_CHARACTERS)
                    with os.fdopen(open_private(path), "wb") as file:
                        size = await _copy(part, file, on_bytes, deadline)
                else:
                    fields[_printable(part.name or "")] = await _field(part)
            else:
                raise invalid(None, f"The form must have fewer than {_MAX_PARTS} parts.")
    except TimeoutError:
        raise ApiError(408, "body_timeout", f"The upload stalled for {limits.BODY_SECONDS} s.") from None
    except (ValueError, AssertionError, RuntimeError, HttpProcessingError, web.RequestPayloadError) as error:
        raise invalid(None, f"The form is cut short or wrongly framed: {shorten(first_line(error))}.") from None
    if not filename:
        raise missing("file")
    if not size:
        raise invalid("file", "The file is empty.")
    return Upload(validate(_nested(fields), UploadFields, lenient), filename, size)


async def _copy(
    part: BodyPartReader, file: IO[bytes], on_bytes: Callable[[int], None], deadline: asyncio.Timeout
) -> int:
    """Copies a part. Each chunk's worth of bytes earns more time, so a large file may take long."""
    size = 0
    while not part.at_eof():
        before, size = size, size + len(chunk := await part.read_chunk(_CHUNK_BYTES))
        if size > limits.MAX_FILE_BYTES:
            raise _too_large()
        on_bytes(len(chunk))
        await asyncio.to_thread(file.write, chunk)
        if size // _CHUNK_BYTES > before // _CHUNK_BYTES:
            deadline.reschedule(asyncio.get_running_loop().time() + limits.BODY_SECONDS)
    file.flush()
    await asyncio.to_thread(os.fsync, file)
    return size


async def _field(part: BodyPartReader) -> str:
    data = b""
    while not part.at_eof():
        if len(data := data + await part.read_chunk()) > _MAX_FIELD_BYTES:
            raise invalid(
                None, f"The field {quote(part.name)} has over {_MAX_FIELD_BYTES} bytes. Name the file `file`."
            )
    return data.decode(errors="replace").strip()


def _nested(fields: dict[str, str]) -> Json:
    """Turns `expires_after[seconds]`, as a form spells it, into a field of an object."""
    inner = {name: fields.pop(f"expires_after[{name}]", None) for name in ("anchor", "seconds")}
    expiry = {name: int(x) if x.isdecimal() and len(x) < 20 else x for name, x in inner.items() if x is not None}
    return {"expires_after": expiry} | fields


def _printable(text: str) -> str:
    return text.encode(errors="replace").decode()  # a header may hold any bytes


def _too_large() -> ApiError:
    return ApiError(413, "body_too_large", f"The file is over the limit of {limits.MAX_FILE_BYTES} bytes. Split it.")
