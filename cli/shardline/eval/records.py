"""Reads a CSV, JSON Lines or JSON file as records, each with the line on which it starts."""

import contextlib
import csv
import io
import json
import logging
import re
from collections import Counter
from collections.abc import Iterator
from itertools import islice
from pathlib import Path
from string import ascii_uppercase
from typing import Any

from shardline.inputs.datafile import LineError, json_lines, normalize_key, read_text

log = logging.getLogger("shardline")

TABLES = (".csv", ".tsv")
SUFFIXES = (*TABLES, ".jsonl", ".ndjson", ".json")
QUESTION = ("question", "prompt", "input", "query")  # the names that a column or field may have
ANSWER = ("answer", "answerkey", "correctanswer", "correct", "target", "label", "gold", "answerindex")
DELIMITERS = ",;\t|"
SAMPLED_ROWS = 50
LEAST_CELLS = 4  # a question, two choices and an answer
MAX_CELL_CHARACTERS = 1 << 24

Record = tuple[int, Any]
Row = tuple[int, list[str]]


def read_records(path: Path) -> list[Record]:
    """Reads a file's records. A CSV file with no header has MMLU's columns: question, choices and answer."""
    text, suffix = read_text(path), path.suffix.lower()
    if suffix in TABLES:
        return _table(path, text)
    if suffix == ".json" or text.lstrip().startswith("["):
        return list(_document(path, text))
    return list(json_lines(path, text))


def _document(path: Path, text: str) -> Iterator[Record]:
    """Yields the items of a JSON array, or consecutive JSON values, each with its line."""
    decoder, between = json.JSONDecoder(), re.compile(r"[\s,]*")
    text = text.rstrip()
    start, stop = (text.index("[") + 1, len(text) - text.endswith("]")) if re.match(r"\s*\[", text) else (0, len(text))
    line, counted = 1, 0
    while (gap := between.match(text, start)) and (start := gap.end()) < stop:
        line, counted = line + text.count("\n", counted, start), start
        try:
            value, start = decoder.raw_decode(text, start)
        except json.JSONDecodeError as error:
            raise LineError(path, error.lineno, f"it is not JSON ({error.msg}, column {error.colno})") from error
        except (RecursionError, ValueError) as error:
            raise LineError(path, line, "its value is too large, or nested too deeply") from error
        yield line, value


def _table(path: Path, text: str) -> list[Record]:
    csv.field_size_limit(MAX_CELL_CHARACTERS)
    if named := re.match(r'(?i)"?sep=(.)"?(?=\n)', text):  # Excel's hint
        text, delimiter = text[named.end() :], named[1]
    else:
        # csv.Sniffer picks the comma in a semicolon file whose cells hold decimal commas.
        delimiter = max(DELIMITERS, key=lambda each: _likelihood(path, text, each))
    rows = list(_rows(path, text, delimiter))
    if not rows:
        return []
    first = next((index for index, (_, cells) in enumerate(rows[:SAMPLED_ROWS]) if _is_header(cells)), None)
    if first is None:
        return _without_header(path, rows)
    line, header = rows[first]
    if twice := [name for name, count in Counter(filter(None, header)).items() if count > 1]:
        raise LineError(path, line, f"it has two columns named {twice[0]!r}")
    records = []
    for line, cells in rows[first + 1 :]:
        if len(cells) > len(header):
            raise LineError(path, line, _miscount(cells, len(header), "the header"))
        # Concatenated files keep a header each.
        if list(map(normalize_key, cells)) != list(map(normalize_key, header)):
            records.append((line, dict(zip(header, cells, strict=False))))
    return records


def _is_header(cells: list[str]) -> bool:
    names = set(map(normalize_key, cells))
    return not names.isdisjoint(QUESTION) and not names.isdisjoint(ANSWER)


def _without_header(path: Path, rows: list[Row]) -> list[Record]:
    margin = min(next(index for index, cell in enumerate(cells) if cell) for _, cells in rows)
    width, records = Counter(len(cells) for _, cells in rows).most_common(1)[0][0], []
    if width - margin > LEAST_CELLS and _lead_with_ids([cells[margin:] for _, cells in rows if len(cells) == width]):
        log.warning("%s: the first column is taken to hold ids, and the second the questions", path)
        margin += 1
    for line, cells in rows:
        if not LEAST_CELLS <= width - margin <= len(ascii_uppercase) + 2:
            raise LineError(path, line, "it is neither a header nor a question, its choices and the answer")
        if len(cells) != width:
            raise LineError(path, line, _miscount(cells, width, "the usual row"))
        question, *choices, answer = cells[margin:]
        records.append((line, {"question": question, "choices": choices, "answer": answer}))
    return records


def _lead_with_ids(rows: list[list[str]]) -> bool:
    """Returns whether the first column holds ids: numbers, or names such as q7 that a question follows."""
    if all(cells[0].isdecimal() for cells in rows):
        return True
    asking = sum(" " in cells[1] and len(cells[1]) > max(map(len, cells[2:])) for cells in rows)
    return 2 * asking > len(rows) and all(re.fullmatch(r"[\w.:/-]*[0-9]", cells[0]) for cells in rows)


def _miscount(cells: list[str], width: int, model: str) -> str:
    advice = ". A cell that holds the separator needs quotes around it" * (len(cells) > width)
    return f"it has {len(cells)} cell(s), and {model} has {width}{advice}"


def _rows(path: Path, text: str, delimiter: str) -> Iterator[Row]:
    """Yields the rows that are not empty, without trailing empty cells."""
    reader, line = csv.reader(io.StringIO(text), delimiter=delimiter, skipinitialspace=True, strict=True), 1
    try:
        for row in reader:
            cells = [cell.strip() for cell in row]
            while cells and not cells[-1]:
                cells.pop()
            if cells:
                yield line, cells
            line = reader.line_num + 1
    except csv.Error as error:
        raise LineError(path, line, f"its quotes do not pair up ({error})") from error


def _likelihood(path: Path, text: str, delimiter: str) -> tuple[bool, int, int]:
    """Scores a delimiter: by whether it gives a header, then by the rows that end in a short answer."""
    rows: list[Row] = []
    with contextlib.suppress(LineError):  # the rows before a bad one still count
        rows.extend(islice(_rows(path, text, delimiter), SAMPLED_ROWS))
    wide = [cells for _, cells in rows if len(cells) >= LEAST_CELLS]
    return any(_is_header(cells) for _, cells in rows), sum(len(cells[-1]) <= 3 for cells in wide), len(wide)
