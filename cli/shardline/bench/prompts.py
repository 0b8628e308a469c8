"""Benchmark prompts, from a file or random. Random ones are unseeded, so no prefix cache has seen them."""

import random
from collections.abc import Iterator
from itertools import islice
from pathlib import Path
from typing import Annotated, Any

import msgspec
from msgspec import Meta, Struct

from shardline.bench.workloads import Workload
from shardline.inputs.datafile import LineError, field, json_lines, normalize_key, read_text
from shardline_core.errors import SetupError

# Each is one token, with its space, in the common vocabularies.
WORDS = (
    *("the", "of", "and", "to", "in", "is", "that", "for", "it", "as", "was", "with", "be", "by", "on", "not"),
    *("he", "this", "are", "or", "his", "from", "at", "which", "but", "have", "an", "had", "they", "you", "were"),
    *("one", "all", "we", "can", "her", "has", "there", "been", "if", "more", "when", "will", "would", "who", "so"),
)
LINE_FORMAT = ' Each line must be like {"prompt": "Hello", "max_tokens": 32}.'

Tokens = Annotated[list[Annotated[int, Meta(ge=0, lt=2**31)]], Meta(min_length=1)]


class Prompt(Struct, frozen=True):
    content: str | list[int]
    max_tokens: int


class Line(Struct, frozen=True):
    prompt: Annotated[str, Meta(min_length=1)] | Tokens
    max_tokens: Annotated[int, Meta(ge=1, lt=2**31)] | None = None


def read_prompts(path: Path) -> list[Line]:
    """Reads a JSON Lines file of prompts. Unknown keys are ignored."""
    lines = []
    for number, value in json_lines(path, read_text(path), LINE_FORMAT):
        try:
            lines.append(_line({"prompt": value} if isinstance(value, str) else value))
        except (ValueError, msgspec.ValidationError) as error:
            raise LineError(path, number, f"{error}.{LINE_FORMAT}") from error
    if not lines:
        raise SetupError(f"{path} has no prompts.")
    return lines


def _line(record: Any) -> Line:
    if not isinstance(record, dict):
        raise ValueError("it is not a JSON object")
    fields = {name: field(record, [normalize_key(name)]) for name in Line.__struct_fields__}
    line = msgspec.convert({name: value for name, value in fields.items() if value is not None}, Line, strict=False)
    msgspec.json.encode(line)  # refuses half of a surrogate pair
    return line


def _token_lists(workload: Workload, vocab_size: int) -> Iterator[list[int]]:
    """Yields random token ids. The lowest ids are left out, since they are control tokens and single bytes."""
    ids, draw = range(vocab_size // 10, vocab_size), random.Random().choices
    shared = draw(ids, k=workload.shared_len)
    while True:
        yield shared + draw(ids, k=workload.input_len or 0)


def random_tokens(workload: Workload, count: int, vocab_size: int) -> list[list[int]]:
    return list(islice(_token_lists(workload, vocab_size), count))


def endless_prompts(workload: Workload, vocab_size: int, text: bool = False) -> Iterator[Prompt]:
    for tokens in _token_lists(workload, vocab_size):
        content = "".join(f" {WORDS[token % len(WORDS)]}" for token in tokens) if text else tokens
        yield Prompt(content, workload.output_len)


def random_prompts(workload: Workload, count: int, vocab_size: int, text: bool = False) -> list[Prompt]:
    return list(islice(endless_prompts(workload, vocab_size, text), count))
