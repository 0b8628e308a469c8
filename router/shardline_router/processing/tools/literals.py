"""Copies a value that is written in JSON or Python as JSON, while it arrives.

Valid JSON is copied unchanged. Only slips with one possible meaning are mended: raw line breaks and unknown escapes in
a string, keys without quotes, a trailing comma, and brackets that are left open after a whole value. Gemma writes a
mark in place of each quote and escapes nothing, and one such mark may be missing.
"""

import itertools
import json
import re

from shardline_router.processing.tools.cursor import BLANK, BLANKS, Cursor, Marks, Sink, Step, marks_of

_GAP = re.compile(f"[{BLANK},:]+")
_WORD = re.compile(r"[\w.+-]+")
_COMMAS = re.compile(f"[{BLANK},]+")
_BARE, _BARE_VALUE = re.compile(r"[^,:{}\[\]<]+"), re.compile(r"[^,{}\[\]<]+")
_AFTER_WORD, _MEMBER_OR_END = re.compile(r"(?s:.)[^\w}\]]"), re.compile(r",\w+:|,<|[}\]]+<")
_AHEAD = 128  # the characters of a string that may wait until it is clear that they are a part of it
_HEX = re.compile("[0-9a-fA-F]+")
_NUMBER = re.compile(r"-?(0|[1-9][0-9]*)(\.[0-9]+)?([eE][+-]?[0-9]+)?")
_CONSTANTS = {"true": "true", "false": "false", "null": "null", "none": "null"}
_BRACKETS = {"{": "}", "[": "]", "(": ")"}
_IN_STRING = Marks('"', "'", "\\")


def quoted(text: str) -> str:
    return json.dumps(text, ensure_ascii=False)


def copy_value(cursor: Cursor, sink: Sink, ends: tuple[str, ...] = (), quote: str = "") -> Step[bool]:
    """Copies one value, which any of `ends` closes outside a string. Returns False where it breaks off or is wrong."""
    closers: list[str] = []
    counts: list[int] = []  # of the keys and values so far in each open bracket
    while True:
        gap = (yield from cursor.take(_GAP)) if closers else ""
        ended = (yield from cursor.sees(*ends)) or not (yield from cursor.peek())
        character, signs, is_key = (yield from cursor.peek()), gap.strip(BLANK), False
        if cursor.interrupted or (ended and not closers):
            return False
        if closers:
            after_key = closers[-1] == "}" and counts[-1] % 2 == 1
            if ended and counts[-1] and not after_key and not signs:
                sink("".join(reversed(closers)).replace(")", "]"))
                return True
            if character == closers[-1] and not after_key and signs in ("", ","):
                sink(("" if signs else gap) + cursor.read(1).replace(")", "]"))
                del closers[-1], counts[-1]
                if not closers:
                    return True
                continue
            sink(gap)
            if ended or signs != (":" if after_key else "," if counts[-1] else ""):
                return False
            counts[-1], is_key = counts[-1] + 1, closers[-1] == "}" and not after_key
        if character in _BRACKETS and not is_key:
            sink(cursor.read(1).replace("(", "["))
            closers.append(_BRACKETS[character])
            counts.append(0)
            continue
        if character in "\"'":
            whole = yield from _copy_string(cursor, sink)
        elif quote:
            whole = yield from _copy_marked(cursor, sink, is_key, ends, quote)
        else:
            whole = yield from _copy_word(cursor, sink, is_key)
        if not whole or not closers:
            return whole


def copy_keywords(cursor: Cursor, sink: Sink, ends: tuple[str, ...], keys: list[str]) -> Step[bool]:
    """Copies a Python call's arguments, after its "(", as an object. `keys` name those that have no keyword."""
    yield from cursor.take(BLANKS)
    if (yield from cursor.accept("**")):
        whole = yield from copy_value(cursor, sink, ends)
        yield from cursor.take(BLANKS)
        yield from cursor.accept(")")
        return whole
    sink("{")
    for index in itertools.count():
        yield from cursor.take(_COMMAS)
        if (yield from cursor.accept(")")) or (yield from cursor.sees("]", *ends)) or not (yield from cursor.peek()):
            break
        start, key = cursor.position, (yield from cursor.take(_WORD))
        yield from cursor.take(BLANKS)
        if key and (yield from cursor.accept("=")):
            yield from cursor.take(BLANKS)
        elif cursor.interrupted:
            return False
        else:
            cursor.rewind(start)
            if index >= len(keys):
                return False
            key = keys[index]
        sink(f"{', ' * bool(index)}{quoted(key)}: ")
        is_string = yield from cursor.sees(*"\"'")
        if not (
            yield from _copy_string(cursor, sink, (*",)]", *ends)) if is_string else copy_value(cursor, sink, ends)
        ):
            return False
    if not cursor.interrupted:
        sink("}")
    return not cursor.interrupted


def _copy_marked(cursor: Cursor, sink: Sink, is_key: bool, ends: tuple[str, ...], quote: str) -> Step[bool]:
    """Copies a key or a plain value in Gemma's notation."""
    if not (yield from cursor.accept(quote)):
        text = (yield from cursor.take(_BARE if is_key else _BARE_VALUE)).strip(BLANK)
        is_string = (yield from cursor.accept(quote)) or is_key
        if not text or cursor.interrupted:
            return False
        sink(quoted(text) if is_string else _literal(text) or quoted(text))
        return True
    sink('"')
    marks = marks_of(quote, ",", "}", "]", *ends)
    while mark := (yield from cursor.until(marks, lambda text: sink(quoted(text)[1:-1]))):
        if (yield from cursor.accept(quote)) or mark in ends or (yield from _is_unclosed(cursor, ends, quote)):
            break
        if cursor.interrupted:
            return False
        sink(cursor.read(1))
    sink('"' * bool(mark))
    return bool(mark)


def _is_unclosed(cursor: Cursor, ends: tuple[str, ...], quote: str) -> Step[bool]:
    """Tells whether a string lacks its closing mark here, since other members or the call's end come before any."""
    if not _MEMBER_OR_END.match((yield from cursor.look(_AFTER_WORD, _AHEAD))):
        return False
    opener, end = re.escape(quote), "|".join(map(re.escape, ends))
    text = yield from cursor.look(re.compile(f"{opener}(?s:.)|{end}"), _AHEAD)
    return bool(re.search(rf"([:,\[]{opener}[^,:}}\]\s]|\}}({end}))\Z", text))


def _literal(word: str) -> str | None:
    return word if _NUMBER.fullmatch(word) else _CONSTANTS.get(word.lower())


def _copy_word(cursor: Cursor, sink: Sink, is_key: bool) -> Step[bool]:
    word = yield from cursor.take(_WORD)
    literal = quoted(word) if is_key and word else _literal(word)
    sink(literal or word)
    return bool(literal)


def _copy_string(cursor: Cursor, sink: Sink, follows: tuple[str, ...] = ()) -> Step[bool]:
    """Copies a string. If `follows` lists what may come after it, a quote before anything else is a part of it."""
    quote = yield from cursor.accept(*(mark * 3 for mark in "\"'" if follows), *"\"'")
    sink('"')
    while (yield from cursor.until(_IN_STRING, lambda text: sink(quoted(text)[1:-1]))):
        if (yield from cursor.accept(quote)):
            gap = (yield from cursor.take(BLANKS)) if follows else ""
            if not follows or (yield from cursor.sees(*follows)) or not (yield from cursor.peek()):
                sink('"')
                return True
            sink(quoted(quote + gap)[1:-1])
        elif (mark := cursor.read(1)) != "\\":
            sink(quoted(mark)[1:-1])
        elif escaped := (yield from cursor.accept(*"\"\\/bfnrt'")):
            sink(escaped if escaped == "'" else mark + escaped)
        else:
            code = (yield from cursor.accept("u")) and "u" + (yield from cursor.take(_HEX))
            sink((mark if len(code) > 4 or cursor.interrupted else 2 * mark) + code)
    return False
