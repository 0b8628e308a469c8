"""A CSV file of one kind of row, which many runs append to."""

import contextlib
import csv
import fcntl
import io
from collections.abc import Iterator
from datetime import UTC, datetime
from pathlib import Path
from typing import Generic, TextIO, TypeVar

import msgspec

from shardline_core.errors import SetupError

Row = TypeVar("Row", bound=msgspec.Struct)

# A spreadsheet runs a cell that starts like a formula, unless a quote comes first.
QUOTED_STARTS = ("=", "+", "-", "@", "\t", "\r", "\n", "'")


def timestamp() -> str:
    return datetime.now(UTC).strftime("%Y-%m-%dT%H:%M:%SZ")


class Sheet(Generic[Row]):
    """A CSV file of results. One with other columns is refused at once, so that no measurement is wasted.

    A last field with a default is newer than the others. A file from before it keeps the columns that it has.
    """

    def __init__(self, path: Path, row_type: type[Row]) -> None:
        self._path = path
        self._type = row_type
        self._columns = list(row_type.__struct_fields__)
        if path.exists() and not path.is_file():
            raise SetupError(f"{path} is not a regular file. Name a CSV file.")
        with self._open() as file:
            self._checked_text(file)

    def append(self, row: Row) -> None:
        with self._open() as file:
            text, writer = self._checked_text(file), csv.writer(file)
            if text and not text.endswith(("\n", "\r")):
                writer.writerow([])
            if not text.strip():
                writer.writerow(self._columns)
            writer.writerow(map(_cell, msgspec.structs.astuple(row)[: len(self._columns)]))

    def read(self) -> list[Row]:
        """Reads all the rows. The row type must have no optional fields."""
        with self._open() as file:
            reader = csv.reader(io.StringIO(self._checked_text(file), newline=""))
            lines = (cells for cells in reader if any(map(str.strip, cells)))
            next(lines, None)
            try:
                return [self._parse(cells) for cells in lines]
            except (ValueError, msgspec.ValidationError) as error:
                raise SetupError(f"{self._path}, line {reader.line_num}: {error}.") from error

    def _parse(self, cells: list[str]) -> Row:
        if len(cells) != len(self._columns):
            raise ValueError(f"it has {len(cells)} cells, not {len(self._columns)}")
        values = {column: cell.removeprefix("'") for column, cell in zip(self._columns, cells, strict=True)}
        return msgspec.convert(values, self._type, strict=False)

    @contextlib.contextmanager
    def _open(self) -> Iterator[TextIO]:
        try:
            self._path.parent.mkdir(parents=True, exist_ok=True)
            with self._path.open("a+", encoding="utf-8", newline="") as file:
                fcntl.flock(file, fcntl.LOCK_EX)
                yield file
        except OSError as error:
            raise SetupError(f"{self._path} cannot be written: {error.strerror}.") from error
        except (UnicodeDecodeError, csv.Error) as error:
            raise SetupError(f"{self._path} is not a CSV file in UTF-8. Name a new file.") from error

    def _checked_text(self, file: TextIO) -> str:
        file.seek(0)
        text = file.read().removeprefix("\ufeff")
        header = next(csv.reader(io.StringIO(text.strip(), newline="")), self._columns)
        if self._type.__struct_defaults__ and header == list(self._type.__struct_fields__[:-1]):
            self._columns = header
        if header != self._columns:
            raise SetupError(f"{self._path} has other columns than these results. Name a new file.")
        return text


def _cell(value: object) -> object:
    if isinstance(value, float):
        return float(f"{value:.6g}")
    if isinstance(value, str) and (value.startswith(QUOTED_STARTS) or value.lstrip().startswith(QUOTED_STARTS)):
        return f"'{value}"
    return value
