"""Reads and writes OpenAI's batch lines. Memory does not grow with the number of lines."""

import contextlib
import io
import json
import sqlite3
from collections.abc import Iterator
from hashlib import blake2b
from typing import IO, Any, NamedTuple, get_args

import msgspec
from msgspec import Struct

from shardline_core.errors import ApiError, invalid, missing, quote
from shardline_router.limits import MAX_CUSTOM_ID_CHARACTERS, MAX_IMAGE_BODY_BYTES
from shardline_router.pacing import rest
from shardline_router.protocols.batches.schema import Endpoint
from shardline_router.protocols.json_reader import WHOLE_BYTES, read_json

CHAT, COMPLETIONS, RESPONSES = "/v1/chat/completions", "/v1/completions", "/v1/responses"
GENERATING = (CHAT, COMPLETIONS, RESPONSES)
ENDPOINTS = get_args(Endpoint)
ID_PREFIX = "batch_req_"
MAX_LINE_CHARACTERS = MAX_IMAGE_BODY_BYTES
_FORM = 'Each line must be one object, such as {"custom_id": "1", "method": "POST", "url": "/v1/...", "body": {...}}.'


class Line(Struct):
    """Holds one line of the input: a request, or the reason why it is none."""

    number: int  # counted from 1, with blank lines
    size: int  # in characters
    id: str = ""  # of its result. It is a hash of the request, so it stays the same if other lines are edited
    custom_id: str | int | None = None
    url: str = ""
    body: dict[str, Any] = {}
    error: ApiError | None = None


class Answer(NamedTuple):
    """Holds what a route answered, or would have."""

    status: int
    body: bytes  # JSON on one line
    request_id: str = ""
    retry_seconds: float = 0


class Result(NamedTuple):
    """Holds one line of the output."""

    number: int  # of the input line
    failed: bool
    data: bytes


def read_lines(stream: IO[bytes], endpoint: str = "") -> Iterator[Line]:
    """Yields every line that is not blank. With an `endpoint`, each must be for that one."""
    with contextlib.closing(scratch_database()) as seen:
        seen.execute("CREATE TABLE ids (id TEXT PRIMARY KEY, number INTEGER) WITHOUT ROWID")
        for number, text in enumerate(_texts(stream), 1):
            rest()
            if text is not None and not (text := text.lstrip("\ufeff").strip()):  # joined files keep a mark each
                continue
            line = Line(number, len(text or ""))
            try:
                _parse(line, text, endpoint)
                if not seen.execute("INSERT OR IGNORE INTO ids VALUES (?, ?)", (str(line.custom_id), number)).rowcount:
                    [first] = seen.execute("SELECT number FROM ids WHERE id = ?", (str(line.custom_id),)).fetchone()
                    message = f"The custom_id {quote(line.custom_id)} is already that of line {first}."
                    raise invalid("custom_id", message, "duplicate_custom_id")
                line.id = _id_of(msgspec.json.encode([line.custom_id, line.url, line.body]))
            except ApiError as error:
                line.custom_id = _custom_id_in(text or "") if error.code == "invalid_json" else line.custom_id
                line.error = ApiError(error.status, error.code, error.message, error.param)  # without its frames
                line.id, line.body = _id_of(f"{number} {error.message}".encode()), {}
            yield line


def scratch_database() -> sqlite3.Connection:
    """Opens a private database, which spills to an unnamed file once it outgrows a small cache."""
    connection = sqlite3.connect("", check_same_thread=False)
    connection.execute("PRAGMA journal_mode = OFF")
    return connection


def result_of(line: Line, outcome: Answer | ApiError) -> Result:
    """Writes the output line for a route's answer, or for the reason why no route was asked."""
    response = error = None
    if isinstance(outcome, Answer):
        response = {"status_code": outcome.status, "request_id": outcome.request_id, "body": msgspec.Raw(outcome.body)}
    if isinstance(outcome, ApiError) or outcome.status != 200:
        error = describe_error(line.number, outcome if isinstance(outcome, ApiError) else error_in(outcome))
    data = msgspec.json.encode({"id": line.id, "custom_id": line.custom_id, "response": response, "error": error})
    for mark in () if data.isascii() else "\x85\u2028\u2029":  # str.splitlines would take them for ends of lines
        data = data.replace(mark.encode(), b"\\u%04x" % ord(mark))
    return Result(line.number, error is not None, data + b"\n")


def describe_error(number: int, error: ApiError) -> dict[str, Any]:
    return {"code": error.code, "message": f"Line {number}: {error.message}", "param": error.param, "line": number}


def error_in(answer: Answer) -> ApiError:
    """Reads a refusal, which another server than ours may have shaped in any way."""
    found = json.loads(answer.body)
    inner = found.get("error") if isinstance(found, dict) else None
    fields = inner if isinstance(inner, dict) else {}
    message = fields.get("message") or f"The server answered HTTP {answer.status}: {quote(found)}."
    return ApiError(answer.status, str(fields.get("code") or "request_failed"), str(message), fields.get("param"))


def _id_of(content: bytes) -> str:
    return ID_PREFIX + blake2b(content, digest_size=16).hexdigest()


def _texts(stream: IO[bytes]) -> Iterator[str | None]:
    """Yields each line of UTF-8, UTF-16 or UTF-32 with any line ending, and None for one that is too long."""
    encoding = json.detect_encoding(stream.read(4))
    stream.seek(0)
    with io.TextIOWrapper(stream, encoding, "surrogateescape" if encoding.startswith("utf-8") else "replace") as file:
        while text := file.readline(MAX_LINE_CHARACTERS + 1):
            fits = len(text) <= MAX_LINE_CHARACTERS
            while not fits and text and not text.endswith("\n"):
                text = file.readline(1 << 20)
            yield text if fits else None


def _parse(line: Line, text: str | None, endpoint: str) -> None:
    """Fills in a line's fields, beginning with the custom_id so that an error has it too."""
    fields = {name.lower(): value for name, value in _object(text).items()}
    if (custom_id := fields.get("custom_id")) in (None, ""):
        raise invalid("custom_id", f"custom_id is required. {_FORM}", "missing_required_parameter")
    if type(custom_id) not in (str, int) or len(str(custom_id)) > MAX_CUSTOM_ID_CHARACTERS:
        message = f"custom_id must be a string of up to {MAX_CUSTOM_ID_CHARACTERS} characters; got {quote(custom_id)}."
        raise invalid("custom_id", message)
    line.custom_id = custom_id
    if str(method := fields.get("method") or "POST").strip().upper() != "POST":
        raise invalid("method", f"method must be POST; got {quote(method)}.")
    if not (url := fields.get("url") or endpoint):
        raise missing("url")
    line.url = "/v1/" + str(url).strip().lower().strip("/").removeprefix("v1/")
    if endpoint and line.url != endpoint:
        raise invalid("url", f"url must be the batch's endpoint, {endpoint}; got {quote(url)}.", "mismatched_url")
    if line.url not in ENDPOINTS:
        raise invalid("url", f"url must be one of {', '.join(ENDPOINTS)}; got {quote(url)}.", "invalid_url")
    if not isinstance(body := fields.get("body"), dict):
        raise missing("body") if body is None else invalid("body", f"body must be an object; got {quote(body)}.")
    if body.get("stream"):
        raise invalid("body.stream", "A batch gives whole results. Leave out stream.", "unsupported_parameter")
    line.body = body


def _custom_id_in(text: str) -> str | None:
    """Finds the custom_id of a line that is JSON in form, but was refused for what it holds, such as half an emoji."""
    with contextlib.suppress(ValueError, RecursionError):
        match json.loads(text[:WHOLE_BYTES]):
            case {"custom_id": str(found)} if found.isprintable() and len(found) <= MAX_CUSTOM_ID_CHARACTERS:
                return found
    return None


def _object(text: str | None) -> dict[str, Any]:
    if text is None:
        raise ApiError(413, "line_too_long", f"The line has more than {MAX_LINE_CHARACTERS} characters.")
    try:
        value = read_json(text.encode())
    except UnicodeEncodeError:
        raise invalid(None, "The line is not UTF-8 text. Save the file as UTF-8.", "invalid_json") from None
    except ApiError as error:
        problem = error.message.replace("The request's body", "The line").replace("line 1 column", "column")
        raise invalid(None, f"{problem} {_FORM}", error.code) from None
    if not isinstance(value, dict):
        raise invalid(None, f"The line is {quote(value)}. {_FORM}", "invalid_json")
    return value
