"""Turns arguments that are written between tags, such as <parameter=NAME>text</parameter>, into JSON."""

import re

from shardline_core.tokenizer.styles import Style
from shardline_router.processing.tools.cursor import BLANK, BLANKS, Cursor, Sink, Step, marks_of
from shardline_router.processing.tools.literals import copy_value, quoted
from shardline_router.processing.tools.parameters import ANY_TYPE, ParameterTypes

_NAME = re.compile(r"[^<>{\n]+")
STRING_ATTRIBUTE = " string="  # DeepSeek's, which says whether a value is one
_STATED_TYPES = {"true": frozenset({"string"}), "false": ANY_TYPE - {"string"}}
_AROUND_NAME = BLANK + "\"'"
_HELD = 256  # the characters of a value that may wait until its type is clear
_FIRSTS = {"{": "object", "[": "array", "t": "boolean", "f": "boolean", "n": "null", '"': "string"}
_ENDINGS = {"array": ("]",), "object": ("}",), "string": ('"',), "null": ("null", "None")}


def read_name(cursor: Cursor) -> Step[str]:
    """Reads the rest of an opening tag, and returns the name in it."""
    return (yield from _read_tag(cursor))[0]


def _read_tag(cursor: Cursor) -> Step[tuple[str, frozenset[str]]]:
    """Reads the rest of an opening tag. Returns the name in it, and the types that it allows the value."""
    name, _, is_string = (yield from cursor.take(_NAME)).partition(STRING_ATTRIBUTE)
    yield from cursor.accept(">")
    return name.strip(_AROUND_NAME), _STATED_TYPES.get(is_string.strip(_AROUND_NAME), ANY_TYPE)


class TaggedArguments:
    """Reads the parameters of one call. A closing tag may be missing, and a value may itself hold tags."""

    def __init__(self, cursor: Cursor, style: Style, types: ParameterTypes, sink: Sink) -> None:
        assert style.tags
        self._cursor, self._style, self._tags, self._types, self._sink = cursor, style, style.tags, types, sink
        self.seen: set[str] = set()  # the keys so far
        self._unseen = len(types.listed)

    def read(self) -> Step[bool]:
        """Returns False if the reply is cut before the parameters end."""
        cursor, tags, separator = self._cursor, self._tags, ""
        self._sink("{")
        marks = marks_of(*self._style.marks)
        skipped: list[str] = []
        inner = (tags.parameter, tags.parameter_end, *tags.key_marks)
        while (mark := (yield from cursor.until(marks, skipped.append))) in inner:
            cursor.read(len(mark))
            untagged = "".join(skipped).strip(BLANK), ANY_TYPE
            key, stated = (yield from _read_tag(cursor)) if mark == tags.parameter else untagged
            skipped.clear()
            if mark != tags.parameter_end:
                for each in tags.key_marks:
                    yield from cursor.take(BLANKS)
                    yield from cursor.accept(each)
                if cursor.interrupted:
                    return False
                self._unseen -= key in self._types.listed and key not in self.seen
                self.seen.add(key)
                value = _Value(key, self._types, stated, separator, self._sink)
                if not (yield from self._read_text(value.write)):
                    return False
                separator = ", " if value.close() else separator
        if not mark and cursor.cut:
            return False
        self._sink("}")
        return True

    def _read_text(self, sink: Sink) -> Step[bool]:
        """Passes on a value's text, without its padding. Returns False if it is cut."""
        cursor, tags = self._cursor, self._tags
        # Where the value's own closing tag is missing, the line break that would follow it is no part of the value.
        gaps = ("", "\n", "\n" + tags.padding)
        others = (gap + mark for mark in self._style.marks if mark != tags.parameter_end for gap in gaps)
        marks = marks_of(tags.parameter_end, tags.padding + tags.parameter_end, *others)
        empty, one_line, depth = True, True, 0

        def write(text: str) -> None:
            nonlocal empty, one_line
            empty, one_line = False, one_line and "\n" not in text
            sink(text)

        if tags.padding:
            yield from cursor.accept("\n", "\r\n")
        while found := (yield from cursor.until(marks, write)):
            start, mark = cursor.position, found.lstrip("\n")
            own_line = empty or mark != found
            cursor.read(len(found))
            apart = own_line or (not tags.padding and (yield from cursor.peek()) == "\n")
            ends = not depth and (yield from self._ends_value(mark, apart and one_line and not empty))
            cursor.rewind(start)
            if ends:
                return True
            if own_line:  # a value may quote a whole call
                depth = max(0, depth + (mark == tags.function) - (mark == tags.function_end))
            write(cursor.read(len(found)))
        cursor.read()
        return not cursor.cut

    def _ends_value(self, mark: str, short: bool) -> Step[bool]:
        """Tells from what follows whether a tag is markup. With `short`, a line break sets it apart."""
        cursor, tags, style = self._cursor, self._tags, self._style
        if mark == tags.parameter:
            key = yield from read_name(cursor)
            return cursor.interrupted or (key not in self.seen and (short or key in self._types.listed))
        if mark == tags.function or mark in style.openers or mark in tags.key_marks:
            return False
        yield from cursor.take(BLANKS)
        following = yield from cursor.sees(*style.marks)
        if not (yield from cursor.peek()) or cursor.interrupted:
            return True
        if following == tags.parameter_end:
            return short and mark == following
        if mark == tags.parameter_end:  # if a parameter is still to come, plain text may be its value
            if tags.key_marks and not following and (yield from read_name(cursor)):  # or its key
                return bool((yield from cursor.sees(*tags.key_marks))) or cursor.interrupted
            return bool(following) or (short and self._unseen > 0)
        return short or following not in ("", tags.parameter, tags.function_end)


class _Value:
    """Writes one parameter as a member of a JSON object. It holds the text back only while its type is in doubt."""

    def __init__(self, key: str, types: ParameterTypes, stated: frozenset[str], separator: str, sink: Sink) -> None:
        self._key, self._schema, self._sink = key, types, sink
        self._types = types.types(key) & stated or types.types(key)  # the schema outranks what the tag states
        self._head = f"{separator}{quoted(key)}: "
        self._held: list[str] = []
        self._size, self._first = 0, ""
        self._is_string = False
        self._literal: tuple[Cursor, Step[None]] | None = None  # copies a long array or object

    def write(self, text: str) -> None:
        if self._is_string:
            self._sink(quoted(text)[1:-1])
        elif self._literal:
            self._literal[0].feed(text)
            next(self._literal[1], None)
        else:
            self._held.append(text)
            self._size, self._first = self._size + len(text), self._first or text.lstrip(BLANK)[:1]
            if self._types == {"string"} or (self._size > _HELD and self._first):
                self._release()

    def close(self) -> bool:
        """Ends the value. Returns False if it is left out, as an empty one is where no string is allowed."""
        text = "".join(self._held)
        if self._is_string:
            self._sink('"')
        elif self._literal:
            self._literal[0].ended = True
            next(self._literal[1], None)
        elif self._first or "string" in self._types:
            self._sink(self._head + (self._as_literal(text) or quoted(text)))
        else:
            return False
        return True

    def _release(self) -> None:
        if self._first not in ("[", "{") or _FIRSTS[self._first] not in self._types:
            self._is_string = True
            self._sink(self._head + quoted("".join(self._held))[:-1])
        elif "string" not in self._types:
            self._literal = (cursor := Cursor()), self._copy(cursor)
            self._sink(self._head)
            self.write("".join(self._held).lstrip(BLANK))

    def _copy(self, cursor: Cursor) -> Step[None]:
        if not (yield from copy_value(cursor, self._sink)):
            yield from cursor.until(marks_of(), self._sink)

    def _as_literal(self, text: str) -> str | None:
        """Returns the text as JSON, if it is a literal that the schema prefers to a string."""
        cursor, text, parts = Cursor(), text.strip(BLANK), list[str]()
        cursor.feed(text)
        cursor.ended = True
        try:
            next(copy_value(cursor, parts.append))
        except StopIteration as result:
            if not result.value or cursor.read():
                return None
        literal = "".join(parts)
        if "string" not in self._types:
            return literal
        kind = _FIRSTS.get(literal[0], "integer" if literal.lstrip("-").isdigit() else "number")
        plain = text.endswith(_ENDINGS.get(kind, ("",)))  # or else only a lenient reading takes it for a literal
        allowed = self._types == ANY_TYPE or kind in self._types - {"string"}
        return literal if plain and allowed and not self._schema.names(self._key, text) else None
