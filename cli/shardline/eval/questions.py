"""Reads multiple-choice questions from files in the layouts of the common data sets."""

import ast
import contextlib
import dataclasses
import json
import logging
import re
import unicodedata
from collections.abc import Callable, Mapping, Sequence
from pathlib import Path
from string import ascii_uppercase as LETTERS
from typing import Any

from msgspec import Struct

from shardline.eval.records import ANSWER, QUESTION, SUFFIXES, TABLES, read_records
from shardline.eval.runs import is_saved_run
from shardline.eval.settings import AnswerForm
from shardline.inputs.datafile import LineError, field, normalize_key
from shardline_core.errors import SetupError

log = logging.getLogger("shardline")

PASSAGE = ("passage", "context", "article")
CHOICES = ("choices", "options")
SUBJECT = ("subject", "category", "topic")
CHOICE_COLUMN = re.compile(r"(?:choice|option|answer|opt)?([a-z])|(?:choice|option|answer|opt)([0-9]{1,2})")
NUMPY_ITEM = r"""'(?:[^'\\]|\\.)*+'|"(?:[^"\\]|\\.)*+"|-?[0-9.]++"""
MMLU_NAME = re.compile(r"(?i)(.+)_(test|val|dev)")


@dataclasses.dataclass(frozen=True)
class Question:
    text: str
    choices: tuple[str, ...]
    answer: int
    subject: str = ""
    place: str = dataclasses.field(default="", compare=False)  # its file and line


class _RawQuestion(Struct, frozen=True):
    line: int
    text: str
    choices: tuple[str, ...]
    answer: str
    is_number: bool  # in JSON
    subject: str


def holds_questions(path: Path) -> bool:
    return path.is_dir() or path.suffix.lower() in SUFFIXES


def read_questions(path: Path, form: AnswerForm = "auto") -> list[Question]:
    """Reads the questions of a file, or of all the files in a folder."""
    if path.is_dir():
        files = [each for each in sorted(path.iterdir()) if each.suffix.lower() in SUFFIXES and each.name[0] != "."]
        if not (files := [file for file in files if not is_saved_run(file)]):
            raise SetupError(f"{path} has no file that ends in {', '.join(SUFFIXES)}.")
        return [question for file in files for question in read_questions(file, form)]

    named, written = MMLU_NAME.fullmatch(path.stem), []
    for line, record in read_records(path):
        try:
            written.append(_parse(line, record, named[1] if named else ""))
        except ValueError as error:
            raise LineError(path, line, error) from error
    if not written:
        raise SetupError(f"{path} has no questions.")
    return [
        Question(each.text, each.choices, answer, each.subject, f"{path}, line {each.line}")
        for each, answer in zip(written, _answers(path, written, form), strict=True)
    ]


def _parse(line: int, record: Any, subject: str) -> _RawQuestion:
    if not isinstance(record, dict):
        raise ValueError('it is not like {"question": "2 + 2?", "choices": ["3", "4"], "answer": "B"}')
    answer, choices = _answer(record), [_text(each, "choice") for each in _choices(record)]
    question, written = _question(record), _text(answer, "answer")
    while choices and not choices[-1]:
        choices.pop()
    if not (question and written):
        raise ValueError(f"it has no {'answer' if question else 'question'}")
    if not 2 <= len(choices) <= len(LETTERS):
        raise ValueError(f"it has {len(choices)} choice(s), and needs 2 to 26: a list named choices, or A, B and so on")
    if "" in choices:
        raise ValueError(f"its choice {LETTERS[choices.index('')]} is empty")
    subject = " ".join((_text(field(record, SUBJECT), "subject") or subject).replace("_", " ").lower().split())
    return _RawQuestion(line, question, tuple(choices), written, type(answer) is int, subject)


def _question(record: Mapping[str, Any]) -> str:
    """Returns the question's text, preceded by its passage if it has one."""
    if not (question := _text(field(record, QUESTION[:1]), "question")):
        texts = {text: name for name in QUESTION[1:] if (text := _text(field(record, [name]), "question"))}
        if len(texts) > 1:
            raise ValueError(f"its question may be in {' or '.join(texts.values())}. Name the right one question")
        question = next(iter(texts), "")
    passage = _text(field(record, PASSAGE), "passage")
    return f"{passage}\n\n{question}" if question and passage not in question else question


def _answer(record: Mapping[str, Any]) -> Any:
    """Returns the answer, converted to a letter if the choices have their own labels, as ARC's do."""
    answer, choices = field(record, ANSWER), field(record, CHOICES)
    labels = field(choices, ["label"]) if isinstance(choices, dict) else None
    if isinstance(labels, list) and answer in labels[: len(LETTERS)]:
        return LETTERS[labels.index(answer)]
    return answer


def _choices(record: Mapping[str, Any]) -> Sequence[Any]:
    found = field(record, CHOICES)
    if isinstance(found, str):  # a list in a CSV cell, as JSON or as Python or numpy prints it
        if re.fullmatch(rf"\[\s*+(?:(?:{NUMPY_ITEM})\s*+)++\]", found):
            found = f"[{','.join(re.findall(NUMPY_ITEM, found))}]"
        for parse in (ast.literal_eval, json.loads):
            with contextlib.suppress(ValueError, TypeError, SyntaxError, RecursionError, MemoryError):
                found = parse(found) if isinstance(found, str) else found
    if isinstance(found, dict):
        found = field(found, ["text"]) or _columns(found)
    return found if isinstance(found, list) else _columns(record)


def _columns(record: Mapping[str, Any]) -> list[Any]:
    """Returns the choices in consecutive columns named A, B and so on, or like choice_a or "Option 1"."""
    places: dict[int, Any] = {}
    for key, value in record.items():
        if match := CHOICE_COLUMN.fullmatch(normalize_key(key)):
            if (place := LETTERS.index(match[1].upper()) + 1 if match[1] else int(match[2])) in places:
                raise ValueError(f"it has {key!r} and another name for the same choice")
            places[place] = value
    first = 0 if 0 in places else 1
    end = next(place for place in range(first, first + len(places) + 1) if place not in places)
    if end + 1 in places:
        raise ValueError(f"it lacks choice number {end - first + 1}")
    return [places[place] for place in range(first, end)]


def _text(value: Any, what: str) -> str:
    if isinstance(value, list | dict):
        raise ValueError(f"its {what} is not text")
    text = "" if value is None else unicodedata.normalize("NFC", str(value).strip())
    try:
        text.encode()
    except UnicodeEncodeError:
        raise ValueError(f"its {what} holds half of a surrogate pair") from None
    return text


def _by_letter(question: _RawQuestion) -> int | None:
    match = re.fullmatch(r"\(?([A-Za-z])[).]?", question.answer)
    return LETTERS.index(match[1].upper()) if match else None


def _by_number(question: _RawQuestion, first: int) -> int | None:
    match = re.fullmatch(r"([0-9]{1,9})(\.0+)?", question.answer)
    return int(match[1]) - first if match else None


def _by_text(question: _RawQuestion) -> int | None:
    for spell in (str, str.casefold):
        if spell(question.answer) in (choices := list(map(spell, question.choices))):
            return choices.index(spell(question.answer))
    return None


FORMS: Mapping[str, Callable[[_RawQuestion], int | None]] = {
    "letter": _by_letter,
    "from-0": lambda question: _by_number(question, 0),
    "from-1": lambda question: _by_number(question, 1),
    "text": _by_text,
}


def _answers(path: Path, written: Sequence[_RawQuestion], form: str) -> list[int]:
    """Returns the answers' indices, read in one form for the whole file. Numbers count from 0 by default."""

    def read(name: str) -> list[int]:
        places = ((each, FORMS[name](each)) for each in written)
        return [at if at is not None and 0 <= at < len(each.choices) else -1 for each, at in places]

    forms: tuple[str, ...] = ("letter", "from-0", "text") if form == "auto" else (form,)
    if any(each.is_number for each in written) and form == "auto":
        forms = forms[:2]
    readings = {name: read(name) for name in forms}
    best = min(readings, key=lambda name: readings[name].count(-1))
    if -1 in (answers := readings[best]):
        bad = written[answers.index(-1)]
        count = len(bad.choices)
        reason = f"its answer {bad.answer[:80]!r} names none of its {count} choices"
        if form == "auto" and (bad.answer.isdecimal() or best == "from-0"):
            reason += f", which are 0 to {count - 1}. If the file counts from 1, use --answers from-1"
        elif bad is written[0] and path.suffix.lower() in TABLES:
            reason += ". If that line is a header, name its columns question, A, B and so on, and answer"
        raise LineError(path, bad.line, reason)
    if best == "from-0" and form == "auto":
        if -1 not in (texts := readings.get("text", [-1])) and texts != answers:
            bad = next(each for each, one, other in zip(written, texts, answers, strict=True) if one != other)
            reason = (
                f"its answer {bad.answer} may be a choice's text or its place. Use --answers text, from-0 or from-1"
            )
            raise LineError(path, bad.line, reason)
        if 0 not in answers:
            log.warning("%s: the answers are taken to count from 0, though none is 0. See --answers", path)
    return answers
