"""Reads prompts from a JSON Lines file."""

import codecs
import json
import re
from pathlib import Path
from typing import Annotated

import msgspec
from msgspec import Meta, Struct

from shardline_workers.errors import SetupError

Tokens = Annotated[list[Annotated[int, Meta(ge=0, lt=2**31)]], Meta(min_length=1)]


class Line(Struct, frozen=True):
    prompt: Annotated[str, Meta(min_length=1)] | Tokens
    max_tokens: Annotated[int, Meta(ge=1, lt=2**31)] | None = None


def read_prompts(path: Path) -> list[Line]:
    lines = []
    # Not str.splitlines, which also splits at characters that a JSON string may hold.
    for number, text in enumerate(re.split(r"\r\n|\r|\n", _read_text(path)), 1):
        if text := text.lstrip("\ufeff").strip():  # files that were joined keep a mark each
            try:
                lines.append(_parse(text))
            except (ValueError, msgspec.ValidationError, RecursionError) as error:
                raise SetupError(
                    f'{path}, line {number}: {error}. Each line must be like {{"prompt": "Hello", "max_tokens": 32}}.'
                ) from error
    if not lines:
        raise SetupError(f"{path} has no prompts.")
    return lines


def _read_text(path: Path) -> str:
    try:
        data = path.read_bytes()
    except OSError as error:
        raise SetupError(f"--prompts {path} cannot be read: {error.strerror}.") from error
    try:
        return data.decode("utf-16" if data.startswith((codecs.BOM_UTF16_LE, codecs.BOM_UTF16_BE)) else "utf-8")
    except UnicodeDecodeError as error:
        number = data.count(b"\n", 0, error.start) + 1
        raise SetupError(f"{path}, line {number}: it is not UTF-8. Save the file as UTF-8.") from error


def _parse(text: str) -> Line:
    """Keys are matched whatever their case and separators. Other keys are ignored."""
    try:
        value = json.loads(text)
    except json.JSONDecodeError as error:
        raise ValueError(f"it is not one whole JSON value ({error.msg}, column {error.colno})") from error
    if isinstance(value, str):
        value = {"prompt": value}
    if not isinstance(value, dict):
        raise ValueError("it is not a JSON object")
    fields = {}
    for field in Line.__struct_fields__:
        keys = [key for key in value if _plain(key) == _plain(field)]
        if len(keys) > 1:
            raise ValueError(f"it has both {keys[0]!r} and {keys[1]!r}")
        if keys:
            fields[field] = value[keys[0]]
    line = msgspec.convert(fields, Line, strict=False)
    msgspec.json.encode(line)  # refuses half of a surrogate pair
    return line


def _plain(key: str) -> str:
    return re.sub(r"[\s_-]", "", key).lower()
