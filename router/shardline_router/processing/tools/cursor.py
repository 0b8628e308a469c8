"""Reads a text that is still arriving. A step is a generator, which yields while it needs more of it."""

import re
from collections.abc import Callable, Generator
from functools import lru_cache
from typing import TypeVar

T = TypeVar("T")
Step = Generator[None, None, T]
Sink = Callable[[str], object]

BLANK = " \t\r\n"
BLANKS = re.compile(f"[{BLANK}]+")


class Marks:
    """Finds any of several strings in a text, and the start of one at its end."""

    def __init__(self, *marks: str) -> None:
        marks = tuple(filter(None, marks))
        self.pattern = re.compile("|".join(map(re.escape, sorted(marks, key=len, reverse=True))) or "(?!)")
        self._first = re.compile("|".join(map(re.escape, {mark[0] for mark in marks})) or "(?!)")
        self._starts = {mark[:size] for mark in marks for size in range(1, len(mark))}
        self._longest = max(map(len, marks), default=0)

    def unfinished(self, text: str, start: int = 0) -> int:
        """Returns where a mark begins that the text's end cuts short, or else the text's length."""
        for first in self._first.finditer(text, max(start, len(text) - self._longest + 1)):
            if text[first.start() :] in self._starts:
                return first.start()
        return len(text)


marks_of = lru_cache(256)(Marks)


class Cursor:
    """Marks a position in the text. What it has read is set aside, so a piece's cost does not grow with the text."""

    def __init__(self) -> None:
        self._past: list[str] = []
        self._text = ""  # what follows `_past`
        self._start = self._at = 0  # where `_text` is in the whole, and where the cursor is in `_text`
        self.ended = False
        self.cut = False  # the text ended though the model had more to say
        self._starved = False
        self.reread = 0  # how many characters `rewind` has gone back in all

    @property
    def position(self) -> int:
        return self._start + self._at

    @property
    def interrupted(self) -> bool:
        """Tells whether a step since the last `rewind` wanted text that was cut off."""
        return self.cut and self._starved

    def feed(self, piece: str) -> None:
        if self._at:
            self._past.append(self._text[: self._at])
        self._text, self._start, self._at = self._text[self._at :] + piece, self.position, 0

    def rewind(self, position: int) -> str:
        """Goes back to an earlier position, and returns the text that is now unread again."""
        size, parts = self.position - position, [self._text]
        while self._start > position:
            parts.append(self._past.pop())
            self._start -= len(parts[-1])
        self._text, self._at = "".join(reversed(parts)), position - self._start
        self.reread, self._starved = self.reread + size, False
        return self._text[self._at : self._at + size]

    def read(self, size: int | None = None) -> str:
        """Reads that many of the characters that have arrived, or all of them."""
        text = self._text[self._at : None if size is None else self._at + size]
        self._at += len(text)
        return text

    def peek(self) -> Step[str]:
        """Returns the next character, or an empty string at the end."""
        while self._at == len(self._text):
            if self.ended:
                self._starved = True
                return ""
            yield
        return self._text[self._at]

    def take(self, run: re.Pattern[str]) -> Step[str]:
        """Reads the longest run of the characters in a pattern such as [a-z]+."""
        parts = []
        while (yield from self.peek()) and (match := run.match(self._text, self._at)):
            parts.append(match[0])
            self._at = match.end()
        return "".join(parts)

    def sees(self, *marks: str) -> Step[str]:
        """Returns the first of these that comes next, if any does, and leaves it unread."""
        for mark in filter(None, marks):
            while len(self._text) - self._at < len(mark) and mark.startswith(self._text[self._at :]):
                if self.ended:
                    self._starved = True
                    break
                yield
            if self._text.startswith(mark, self._at):
                return mark
        return ""

    def look(self, end: re.Pattern[str], limit: int) -> Step[str]:
        """Returns the next characters, unread, up to the end of a pattern that has a fixed length or else the limit."""
        while not (match := end.search(text := self._text[self._at : self._at + limit])) and len(text) < limit:
            if self.ended:
                self._starved = True
                break
            yield
        return text[: match.end()] if match else text

    def accept(self, *marks: str) -> Step[str]:
        """Reads the first of these that comes next, if any does."""
        return self.read(len((yield from self.sees(*marks))))

    def until(self, marks: Marks, sink: Sink) -> Step[str]:
        """Passes text on up to the first of the marks, and returns that, unread.

        If the text ends first, it returns an empty string, and leaves unread what may be the start of a mark.
        """
        while True:
            match, safe = marks.pattern.search(self._text, self._at), marks.unfinished(self._text, self._at)
            found = match if match and (match.start() < safe or self.ended) else None
            if text := self.read((found.start() if found else safe) - self._at):
                sink(text)
            if found:
                return found[0]
            if self.ended:
                self._starved = True
                return ""
            yield
