"""Gives the tokens that `--calibrate` runs through a model: from the user's file, or written by the model itself."""

import json
import logging
import random
import re
from collections.abc import Iterator
from dataclasses import dataclass, field
from hashlib import sha256
from typing import Any

from msgspec import msgpack

from shardline_cluster.model.resolve import Model
from shardline_core.errors import SetupError, first_line
from shardline_core.storage.location import Location
from shardline_core.storage.stores import open_store
from shardline_core.tokenizer.conversation import Conversation, Message
from shardline_core.tokenizer.template import TemplateError
from shardline_core.tokenizer.tokenizer import Tokenizer
from shardline_workers.checkpoints.sources.side_files import TOKENIZER_FILES

log = logging.getLogger("shardline")

MAX_FILE_BYTES = 64 << 20
KEPT_CHARACTERS = 1 << 18  # of a file, which is more than any model's share of tokens needs
PIECE = re.compile(r".{1,1600}(?:\s|\Z)|.{1,1600}", re.DOTALL)  # about 400 tokens, and whole words if there are any
FEW_TOKENS = 1000
Chat = tuple[Message, ...]

# What the model goes on from. They are short and unlike each other, so that its own words make up the text.
OPENINGS: tuple[str | Chat, ...] = (
    "The history of the region begins",
    (Message("user", "Explain how a vaccine trains the immune system."),),
    "import os\nimport sys\n\n\ndef",
    "It was nearly midnight when she",
    "Abstract. We study",
    (Message("user", "Write a function that merges two sorted lists, and say how it works."),),
    "To install the software, first",
    "Officials said on Tuesday that",
    "Theorem 2. Let $f$ be",
    (Message("user", "A train covers 180 km in 2.5 hours. How far does it go in 40 minutes? Show your steps."),),
    "#include <stdio.h>\n",
    "Section 4. The parties agree that",
    "In economics, the term",
    (Message("user", "Draft an email that asks my landlord to repair the heating."),),
    '{"id": 1042, "name":',
    "La ville est connue pour",
    "This chapter describes",
    (Message("user", "请介绍一下长江。"),),
    "I have been trying to fix this for days, and",
    "Ingredients:\n- 2",
    "The main difference between",
    (Message("user", "Compare three ways to save for retirement, in a table."),),
    "export function",
    "Die Forscher haben",
)


@dataclass(frozen=True)
class CalibrationText:
    """Holds pieces from all over a file, in a fixed random order. With none, the model writes its own."""

    pieces: tuple[str | Chat, ...] = field(default=(), repr=False)

    def digest(self, files: dict[str, bytes]) -> bytes:
        """Hashes the text with the model's tokenizer files. Its tokens would not do: a template may write the date."""
        pieces = [piece if isinstance(piece, str) else _turns(piece) for piece in self.pieces]
        return sha256(msgpack.encode((pieces, [files.get(name) for name in TOKENIZER_FILES]))).digest()

    def sequences(self, tokenizer: Tokenizer, tokens: int, longest: int) -> list[list[int]]:
        """Encodes the first pieces, until there are so many tokens."""
        found, left = [], tokens
        for text in (text for piece in self.pieces for text in _texts(piece, tokenizer)):
            found.append(_encode(text, tokenizer)[: min(longest, left)])
            if not (left := left - len(found[-1])):
                break
        if tokens - left < min(FEW_TOKENS, tokens):
            log.warning("--calibrate's file has only %d tokens. It does best with %d", tokens - left, tokens)
        if left == tokens:
            raise SetupError("--calibrate's file has no text that the model's tokenizer can encode.")
        return list(filter(None, found))


def openings(tokenizer: Tokenizer) -> list[list[int]]:
    """Encodes the openings. A model with no chat template takes a question as plain text."""

    def text(opening: str | Chat) -> str:
        try:
            return opening if isinstance(opening, str) else tokenizer.render(Conversation(opening))
        except TemplateError:
            return opening if isinstance(opening, str) else opening[0].content

    return list(filter(None, (_encode(text(opening), tokenizer) for opening in OPENINGS)))


def read_calibration_text(name: str | None, model: Model) -> CalibrationText | None:
    """Reads what --calibrate names: off, auto, or a file's path or URI. It refuses a model that cannot take it."""
    if name is None or name == "off":
        return None
    if model.pooling:
        log.warning("--calibrate is for models that generate, so the weights of this one are only rounded")
        return None
    scheme = model.weights.scheme
    if model.quantized:
        raise SetupError(
            f"{model.weights.source.describe()} is already quantized to {scheme.describe()}, so it cannot be "
            "calibrated. Leave --calibrate out, or load an unquantized source."
        )
    if not scheme.layers or scheme.layers.bits != 4:
        raise SetupError(
            f"--calibrate is for four-bit weights, and the scheme is {scheme.name}. Use int4-32, int4-64, int4-128 or "
            "auto, or leave --calibrate out."
        )
    return CalibrationText() if name == "auto" else _read_file(name)


def _read_file(name: str) -> CalibrationText:
    try:
        folder, file = Location.parse(name).split()
        with open_store(folder) as store:
            data, what = store.read(file, MAX_FILE_BYTES), store.describe(file)
    except SetupError as error:
        raise SetupError(f"--calibrate takes auto, or a text or JSONL file. {error}") from None
    try:
        text = data.decode(json.detect_encoding(data))
    except UnicodeDecodeError:
        text = "\0"
    if "\0" in text:
        raise SetupError(f"{what} is not UTF-8 text. --calibrate takes a text or JSONL file.")
    text = text.replace("\r\n", "\n")
    records = _records(text, what) if file.lower().endswith((".jsonl", ".ndjson")) else [text]
    pieces = [each for record in records for each in (PIECE.findall(record) if isinstance(record, str) else [record])]
    if not (pieces := [piece for piece in pieces if _size(piece)]):
        raise SetupError(f"{what} has no text to calibrate on.")
    random.Random(0).shuffle(pieces)
    left = KEPT_CHARACTERS
    return CalibrationText(tuple(piece for piece in pieces if (left := left - _size(piece)) + _size(piece) > 0))


def _records(text: str, what: str) -> Iterator[str | Chat]:
    for number, line in enumerate(text.split("\n"), 1):  # splitlines would also split inside strings
        try:
            if line.strip():
                yield _record(json.loads(line))
        except (ValueError, RecursionError, LookupError, TypeError):
            raise SetupError(
                f"{what}, line {number}: it must be a JSON string, or an object with text, prompt or messages. "
                "Each message needs a role and a content."
            ) from None


def _record(value: Any) -> str | Chat:
    """Reads one line's value, or raises one of Python's own errors."""
    if isinstance(value, dict) and "messages" in value:
        return tuple(Message(_string(each["role"]), _content(each["content"])) for each in value["messages"])
    if isinstance(value, dict):
        return _string(value["text"] if "text" in value else value["prompt"] + value.get("completion", ""))
    return _string(value)


def _content(content: Any) -> str:
    if isinstance(content, list):
        return "".join(_string(part["text"]) for part in content if part["type"] == "text")
    return _string(content or "")


def _string(value: Any) -> str:
    return str.encode(value).decode()  # which fails for another type, and for half of a surrogate pair


def _size(piece: str | Chat) -> int:
    return len(piece.strip()) if isinstance(piece, str) else sum(len(message.content) for message in piece)


def _turns(chat: Chat) -> list[tuple[str, str]]:
    return [(message.role, message.content) for message in chat]


def _texts(piece: str | Chat, tokenizer: Tokenizer) -> list[str]:
    if isinstance(piece, str):
        return [piece]
    try:
        return PIECE.findall(tokenizer.render(Conversation(piece, add_generation_prompt=piece[-1].role != "assistant")))
    except TemplateError as error:
        raise SetupError(f"A chat in --calibrate's file cannot be rendered: {first_line(error)}") from error


def _encode(text: str, tokenizer: Tokenizer) -> list[int]:
    """Begins with the BOS token if the model takes one, whether or not a template has written it."""
    first, tokens = tokenizer.encode("", True)[:1], tokenizer.encode(text, False)
    return tokens if tokens[:1] == first else first + tokens
