"""What a server answered, item by item, and the file in which --save keeps it."""

import contextlib
import os
from hashlib import sha256
from pathlib import Path
from typing import Annotated, Literal

import msgspec
from msgspec import Meta, Struct

from shardline.eval.settings import Method
from shardline.inputs.datafile import check_writable
from shardline_core.errors import SetupError

Logprob = Annotated[float, Meta(le=1)]  # a server's rounding can pass 0
Top = dict[str, Logprob]  # the likeliest tokens, by their spelling


class Passage(Struct, frozen=True, tag=True):
    """One scored window of text. The lists have an entry for each token but the first."""

    key: str
    tokens: list[str]
    logprobs: list[Logprob]
    tops: list[Top]
    size: int | None  # the bytes of those tokens, if the text was cut by bytes

    def __post_init__(self) -> None:
        if not len(self.tokens) == len(self.logprobs) == len(self.tops):
            raise ValueError("its lists differ in length")


class Answer(Struct, frozen=True, tag=True):
    key: str
    subject: str
    right: int
    chosen: int | None  # None if the model named no choice
    top: Top
    prompt_tokens: int | None


class EvalRun(Struct, frozen=True, kw_only=True):
    """Holds one server's results, in the format that --save writes."""

    format: Literal["shardline-eval-1"]
    time: str
    url: str
    model: str
    version: str | None
    method: Method
    items: Annotated[list[Passage | Answer], Meta(min_length=1)]

    @property
    def passages(self) -> list[Passage]:
        return [item for item in self.items if isinstance(item, Passage)]

    @property
    def answers(self) -> list[Answer]:
        return [item for item in self.items if isinstance(item, Answer)]


def key_of(*asked: object) -> str:
    """Hashes an item's prompt. Two runs are compared on the items whose keys they share."""
    return sha256(msgspec.json.encode(asked)).hexdigest()[:20]


def load_run(path: Path) -> EvalRun:
    try:
        return msgspec.json.decode(path.read_text("utf-8-sig"), type=EvalRun)
    except OSError as error:
        raise SetupError(f"--baseline {path} cannot be read: {error.strerror}. Give a URL or a saved run.") from error
    except (msgspec.DecodeError, UnicodeDecodeError) as error:
        raise SetupError(f"--baseline {path} is not a run that --save wrote: {error}.") from error


def check_target(path: Path) -> None:
    """Refuses a --save path that cannot be written, or that holds anything but an earlier run."""
    check_writable("--save", path)
    if path.exists() and path.stat().st_size and not is_saved_run(path):
        raise SetupError(f"--save {path} exists, and is not a saved run. Name a new file.")


def is_saved_run(path: Path) -> bool:
    with contextlib.suppress(OSError), path.open("rb") as file:
        return b"shardline-eval-" in file.read(64)
    return False


def save_run(path: Path, run: EvalRun) -> None:
    path = path.resolve()
    partial = path.with_name(f".{path.name}.{os.getpid()}") if path.is_file() else path
    try:
        path.parent.mkdir(parents=True, exist_ok=True)
        partial.write_bytes(msgspec.json.encode(run) + b"\n")
        partial.replace(path)
    except OSError as error:
        if partial.is_file():
            partial.unlink()
        raise SetupError(f"--save {path} cannot be written: {error.strerror}.") from error
