"""Parses a client's JSON without ever holding the GIL for long, or building more than the limits allow.

One call of `json.loads` holds the GIL until it returns, so on a large body it would stop the event loop even from a
thread. Such a body is walked here, and `json.loads` gets only short runs of its strings and numbers.
"""

import codecs
import json
import re
from typing import Any

import msgspec

from shardline_core.errors import ApiError, invalid
from shardline_router import limits
from shardline_router.pacing import rest

WHOLE_BYTES = 128 << 10  # a body up to this size takes milliseconds, and can pass no limit but that on nesting
RUN_BYTES = 32 << 10
_NOT_PLAIN = bytes([*range(0x20), *b'"\\', *range(0x80, 0x100)])  # in a string, any other byte stands for itself

# These only find where a run ends. `json.loads` then checks all that is in it.
_SPACE = rb"[ \t\r\n]*"
_STRING = rb'"[^"\\]*(?:\\.[^"\\]*)*"'
_WORD = rb'[^ \t\r\n"\[\]{},:]+'  # a number, true, false or null
_ITEM = rb"%b(?:%b|%b)" % (_SPACE, _STRING, _WORD)
_MEMBER = rb"%b%b%b:%b" % (_SPACE, _STRING, _SPACE, _ITEM)
_END = rb"(?=%b[,\]}])" % _SPACE
_INTEGERS = re.compile(rb"[-0-9, \t\r\n]*[0-9]" + _END)
_ITEMS = re.compile(rb"%b(?:%b,%b)*%b" % (_ITEM, _SPACE, _ITEM, _END))
_MEMBERS = re.compile(rb"%b(?:%b,%b)*%b" % (_MEMBER, _SPACE, _MEMBER, _END))
# Part of a string, which ends within no character, escape or surrogate pair.
_TEXT = re.compile(rb'(?:[^"\\]{1,256}[\x80-\xbf]{0,3}|\\u[dD][89abAB]\w\w\\u\w{4}|\\u\w{4}|\\.){1,512}', re.DOTALL)
_WHOLE_STRINGS = re.compile(rb'(?:[^"]+|%b)+' % _STRING)  # any text that ends outside a string
_SPACES, _ONE_WORD, _ONE_STRING = re.compile(_SPACE), re.compile(_WORD), re.compile(_STRING)


def read_json(body: bytes) -> Any:
    """Reads UTF-8, UTF-16 or UTF-32, with or without a byte order mark, or raises ApiError."""
    encoding = json.detect_encoding(body)
    if len(body) <= WHOLE_BYTES:
        value = _loads(_decode(body, encoding))
        if body.count(b"[") + body.count(b"{") >= limits.MAX_NESTING:
            _check_nesting(value)
        return value
    if not encoding.startswith("utf-8"):
        body = _decode(body, encoding).encode()
    return _Reader(body).document()


def malformed(problem: str) -> ApiError:
    return invalid(None, f"The request's body {problem}.", "invalid_json")


class _Reader:
    """Reads one large body of UTF-8."""

    def __init__(self, data: bytes) -> None:
        self._data = data
        self._at = len(codecs.BOM_UTF8) if data.startswith(codecs.BOM_UTF8) else 0
        self._containers = self._values = self._integers = 0
        self._distinct: dict[int, int] = {}  # equal token ids share one object, which makes a prompt a fifth the size

    def document(self) -> Any:
        value = self._value(1)
        if self._peek():
            raise self._invalid("Extra data")
        return value

    def _value(self, depth: int) -> Any:
        self._values += 1
        if (first := self._peek()) == b'"':
            return self._string()
        if first not in (b"[", b"{"):
            if (word := self._match(_ONE_WORD)) is None:
                raise self._invalid("Expecting value")
            return self._load(b"%b", word)
        if depth > limits.MAX_NESTING:
            raise _too_deep()
        if self._containers == limits.MAX_CONTAINERS:
            raise self._too_many_containers()
        rest()
        self._containers += 1
        self._at += 1
        return self._array(depth) if first == b"[" else self._object(depth)

    def _array(self, depth: int) -> list[Any]:
        items: list[Any] = []
        while not self._closes(b"]", items):
            if found := self._match(_INTEGERS):
                run = self._load(b"[%b]", found)
                items += map(self._distinct.setdefault, run, run)
                self._integers += len(run)
            elif found := self._match(_ITEMS):
                items += (run := self._load(b"[%b]", found))
                self._values += len(run)
            else:
                items.append(self._value(depth + 1))
            _check_count(len(items), limits.MAX_ARRAY_ITEMS, "items in one array")
        return items

    def _object(self, depth: int) -> dict[str, Any]:
        members: dict[str, Any] = {}
        while not self._closes(b"}", members):
            if found := self._match(_MEMBERS):
                members |= (run := self._load(b"{%b}", found))
                self._values += len(run)
            elif self._peek() == b'"':
                name = self._string()
                self._expect(b":")
                members[name] = self._value(depth + 1)
            else:
                raise self._invalid("Expecting property name enclosed in double quotes")
            _check_count(len(members), limits.MAX_OBJECT_MEMBERS, "members in one object")
        return members

    def _closes(self, bracket: bytes, so_far: object) -> bool:
        """Checks the totals, and steps over the closing bracket, or else over the comma that must follow an item."""
        _check_count(self._integers, limits.MAX_INTEGERS, "integers")
        _check_count(self._values + len(self._distinct), limits.MAX_VALUES, "values, besides repeated integers")
        if self._peek() == bracket:
            self._at += 1
            return True
        if so_far:
            self._expect(b",")
        return False

    def _string(self) -> str:
        self._at += 1
        parts = []
        while found := _TEXT.match(self._data, self._at):
            parts.append(self._load(b'"%b"', found))
            while found.end() - found.start() >= RUN_BYTES and (run := self._plain_run()):
                parts.append(run)
        if not self._data.startswith(b'"', self._at):
            raise self._invalid("Unterminated string")
        self._at += 1
        return "".join(parts)

    def _plain_run(self) -> str:
        """Steps over a whole run of a long string if it needs no parsing, as an image's base64 does not."""
        run = self._data[self._at : self._at + RUN_BYTES]
        if len(run.translate(None, _NOT_PLAIN)) < RUN_BYTES:
            return ""
        rest()
        self._at += RUN_BYTES
        return run.decode()

    def _match(self, pattern: re.Pattern[bytes]) -> re.Match[bytes] | None:
        return pattern.match(self._data, self._at, self._at + RUN_BYTES)

    def _load(self, form: bytes, found: re.Match[bytes]) -> Any:
        """Parses a run inside the brackets or quotes of `form`, and steps over it."""
        rest()
        start, self._at = found.start() - form.index(b"%"), found.end()
        return _loads(_decode(form % found[0], "utf-8", start), start)

    def _peek(self) -> bytes:
        """Steps over white space, and returns the next byte, which is empty at the end."""
        while (byte := self._data[self._at : self._at + 1]) in (b" ", b"\t", b"\r", b"\n"):
            spaces = self._match(_SPACES)
            assert spaces, "the pattern matches any text"
            self._at = spaces.end()
        return byte

    def _expect(self, delimiter: bytes) -> None:
        if self._peek() != delimiter:
            raise self._invalid(f"Expecting {delimiter.decode()!r} delimiter")
        self._at += 1

    def _too_many_containers(self) -> ApiError:
        """Counts the rest without building them."""
        while self._peek():
            rest()
            if found := self._match(_WHOLE_STRINGS):
                self._containers += sum(map(_ONE_STRING.sub(b"", found[0]).count, (b"[", b"{")))
                self._at = found.end()
            else:
                self._string()
        return malformed(f"has {self._containers} arrays and objects; the limit is {limits.MAX_CONTAINERS}")

    def _invalid(self, problem: str) -> ApiError:
        return malformed(f"is not valid JSON: {problem}: byte {self._at}")


def _decode(data: bytes, encoding: str, start: int = 0) -> str:
    try:
        return data.decode(encoding)
    except UnicodeDecodeError as error:
        where = start + error.start
        raise malformed(f"is not valid {error.encoding.upper()} at byte {where}. Send it as UTF-8") from None


def _loads(text: str, start: int | None = None) -> Any:
    """Parses a whole body, or the run that begins at the byte `start`."""
    try:
        value = json.loads(text)
        msgspec.json.encode(value)  # JSON can spell a lone surrogate, but no tokenizer and no reply could hold one
    except json.JSONDecodeError as error:
        problem = error if start is None else f"{error.msg}: byte {start + len(text[: error.pos].encode())}"
        raise malformed(f"is not valid JSON: {problem}") from None
    except UnicodeEncodeError as error:
        half = ord(error.object[error.start])
        raise malformed(f"has a lone surrogate, \\u{half:04x}, which is half of a character") from None
    except ValueError:
        raise malformed("has an integer with thousands of digits") from None
    except RecursionError:
        raise _too_deep() from None
    return value


def _check_count(count: int, limit: int, what: str) -> None:
    if count > limit:
        raise malformed(f"has at least {count} {what}; the limit is {limit}. Split the request")


def _check_nesting(value: Any) -> None:
    level: list[Any] = [[value]]
    for _ in range(limits.MAX_NESTING + 1):
        level = [
            child
            for parent in level
            for child in (parent.values() if type(parent) is dict else parent)
            if type(child) in (dict, list)
        ]
        if not level:
            return
    raise _too_deep()


def _too_deep() -> ApiError:
    return malformed(f"nests arrays and objects deeper than the limit of {limits.MAX_NESTING} levels")
