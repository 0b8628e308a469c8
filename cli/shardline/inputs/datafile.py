"""Reads the text and JSON Lines files that users write, however they were saved. An error names the line."""

import json
import os
import re
from collections.abc import Collection, Iterator, Mapping
from pathlib import Path
from typing import Any

from shardline_core.errors import SetupError

MAX_BYTES = 256 << 20
LINE_END = re.compile("\r\n?|\n")


class LineError(SetupError):
    def __init__(self, path: Path, line: int, problem: object) -> None:
        super().__init__(f"{path}, line {line}: {problem}" + "." * (not str(problem).endswith((".", "?"))))


def read_text(path: Path, max_bytes: int = MAX_BYTES) -> str:
    """Returns the text of a UTF-8 or UTF-16 file, with no byte order marks and with LF line endings."""
    try:
        with path.open("rb") as file:
            data = file.read(max_bytes + 1)
    except OSError as error:
        raise SetupError(f"{path} cannot be read: {error.strerror}.") from error
    if len(data) > max_bytes:
        limit = f"{max_bytes >> 20} MiB" if max_bytes >> 20 else f"{max_bytes >> 10} KiB"
        raise SetupError(f"{path} has more than {limit}, which is the limit. Use a smaller file.")
    try:
        text = data.decode(json.detect_encoding(data))
    except UnicodeDecodeError as error:
        raise _not_text(path, error.object[: error.start].decode(error.encoding)) from None
    if "\0" in text:
        raise _not_text(path, text.partition("\0")[0])
    return re.sub("(?m)^\ufeff+", "", LINE_END.sub("\n", text))  # concatenated files keep a mark each


def _not_text(path: Path, before: str) -> LineError:
    return LineError(path, len(LINE_END.split(before)), "it is not UTF-8 text. Save the file as UTF-8")


def json_lines(path: Path, text: str, advice: str = "") -> Iterator[tuple[int, Any]]:
    """Yields the number and value of each line that is not blank. `advice` follows an error's message."""
    for number, line in enumerate(map(str.strip, text.split("\n")), 1):  # splitlines would also split inside strings
        try:
            if line:
                yield number, json.loads(line)
        except json.JSONDecodeError as error:
            problem = f"it is not one whole JSON value ({error.msg}, column {error.colno})"
            raise LineError(path, number, f"{problem}.{advice}") from error
        except (RecursionError, ValueError) as error:
            raise LineError(path, number, f"it is nested too deeply, or has too long a number.{advice}") from error


def check_writable(flag: str, path: Path) -> None:
    """Refuses an output path that cannot be written, so that no work is spent first."""
    nearest = next(each for each in (path, *path.absolute().parents) if each.exists())
    if nearest.is_dir() == (nearest == path) or not os.access(nearest, os.W_OK):
        raise SetupError(f"{flag} {path} cannot be written.")


def normalize_key(key: str) -> str:
    return re.sub(r"[\s_-]", "", key).lower()


def field(record: Mapping[str, Any], names: Collection[str]) -> Any:
    """Returns the value of the first of the normalized `names` present, ignoring keys' case and separators."""
    for name in names:
        keys = [key for key in record if normalize_key(key) == name]
        if len(keys) > 1:
            raise ValueError(f"it has both {keys[0]!r} and {keys[1]!r}")
        if keys:
            return record[keys[0]]
    return None
