"""Reads a run of tool calls in a style's forms, with whichever marks the model has left out."""

import re
from collections.abc import Iterable

import msgspec
from msgspec import Struct

from shardline_core.tokenizer.conversation import ToolUse
from shardline_core.tokenizer.styles import Style
from shardline_router.processing.tools.cursor import BLANK, BLANKS, Cursor, Step, marks_of
from shardline_router.processing.tools.literals import copy_keywords, copy_value, quoted
from shardline_router.processing.tools.parameters import ParameterTypes
from shardline_router.processing.tools.tags import TaggedArguments, read_name

FENCE = "```"
_WORD = re.compile(r"[\w.:/-]+")
_AFFIXES = re.compile(r"\A(functions\.|call:)|(:\d+|\.call)\Z")  # what models put around a function's name
_OPENING, _BETWEEN, _TRAILING = (re.compile(f"[{BLANK}{signs}]+") for signs in ("{", ",", r",;}\]"))
_NAME_KEYS, _ARGUMENT_KEYS, _IDLE_KEYS = ("name", "function"), ("arguments", "parameters", "args"), ("type", "id")


class Call(Struct):
    """Holds a call that is being read."""

    name: str
    offered: bool  # it names a tool that the reply may call
    pieces: list[str] = []  # of its arguments, until they are taken
    whole: bool = False  # its arguments have ended
    closed: bool = False  # a closing mark has followed it
    past: bool = False  # the model has nothing more to write of it
    begun: bool = False  # its name has been passed on


class CallReader:
    """Reads calls into `found`. Without an opener, a call must have a whole form and, in JSON, name a tool on offer."""

    def __init__(self, cursor: Cursor, style: Style, use: ToolUse) -> None:
        self._cursor, self._style = cursor, style
        self._marks = tuple(mark for mark in style.marks if mark != style.quote)  # these end a call's arguments
        self._name_keys, self._argument_keys = (style.name_key, *_NAME_KEYS), (style.arguments_key, *_ARGUMENT_KEYS)
        self._keys = _in_quotes({*self._name_keys, *self._argument_keys, *_IDLE_KEYS})
        self._schemas = {tool.name: tool.parameters for tool in use.tools}
        self._types: dict[str, ParameterTypes] = {}
        self._quoted_names = _in_quotes(self._schemas)
        self._python = tuple(f"{name}(" for name in self._schemas if style.python or style.notation == "python")
        # A call that has no opener begins with one of these, or else with a brace or a tag.
        self.heads = tuple(style.prefix + name + ending for name in self._schemas for ending in _after_name(style))
        self.found: list[Call] = []
        self.doubtful = False  # what is being read may turn out to be prose
        self.inside = False  # the cursor is after a call's opener or name, and before its end

    def read(self, marked: bool = False, alone: bool = False) -> Step[list[Call]]:
        """Reads the calls that come next, if any do. With `alone`, the run ends at the first opener or closer."""
        cursor, style, run, fenced = self._cursor, self._style, list[Call](), False
        while True:
            start, opened = cursor.position, False
            yield from cursor.take(BLANKS)
            leads = (*style.openers, *style.closers * style.bare)  # Llama 4's enclose the text before a call
            while mark := (yield from cursor.accept(*leads if opened else style.openers, FENCE * (opened or not run))):
                if mark == FENCE:
                    fenced = True
                    yield from cursor.take(_WORD)
                else:
                    self.inside = opened = True
                yield from cursor.take(BLANKS)
            if bracket := (yield from cursor.accept("[")):
                yield from cursor.take(BLANKS)
            # Prose may well begin with a name and "(", so a Python call needs more than that to be sure of.
            listed = bool(bracket or (run and not run[-1].closed)) or (self.doubtful and style.notation == "python")
            call = None if alone and opened else (yield from self._call(marked or opened, listed))
            if call is None:
                self.inside = False
                if run and cursor.interrupted:
                    cursor.read()
                elif run:
                    cursor.rewind(start)
                return run
            run.append(call)
            if not call.whole:
                self.inside = False
                return run
            marked = yield from self._close(call, fenced or bool(style.signs))
            if alone and call.closed:
                return run

    def read_arguments(self, name: str) -> Step[None]:
        """Reads what a message to a function holds, up to the mark that ends it."""
        cursor, call = self._cursor, self._begin(name)
        yield from cursor.take(BLANKS)
        if (yield from cursor.sees(*self._marks)) or not (cursor.cut or (yield from cursor.peek())):
            _complete(call, "{}")
        elif (yield from cursor.peek()) == "{":
            yield from self._copy(call)
        yield from self._abandon(call)
        call.whole |= not cursor.cut
        call.past, self.inside = True, False

    def _close(self, call: Call, fenced: bool) -> Step[bool]:
        """Reads what may follow a call. Returns True if that promises another, as a separator does."""
        cursor, style = self._cursor, self._style
        tags = (style.tags.function_end, style.tags.parameter_end) if style.tags else (style.suffix.strip(),)
        call.past, self.inside = not style.has_closer, style.has_closer
        while True:
            signs = yield from cursor.take(_TRAILING)
            mark = yield from cursor.accept(*style.closers, *tags, *[FENCE] * fenced)
            if not mark or mark in style.closers:
                call.closed, call.past, self.inside = call.closed or bool(mark), True, False
            if not mark:
                open_list = style.notation in ("python", "tags") and self.inside
                return "," in signs or ";" in signs or open_list

    def _call(self, marked: bool, listed: bool) -> Step[Call | None]:
        cursor, style, tags = self._cursor, self._style, self._style.tags
        if (yield from cursor.peek()) == "{":
            return (yield from self._object(marked))
        if tags and (yield from cursor.accept(tags.function)):
            return (yield from self._named((yield from read_name(cursor)), marked, signed=True))
        if marked and tags and (yield from cursor.sees(tags.parameter)):
            return (yield from self._nameless())
        heads = (*self.heads * (style.notation != "python"), *self._python * listed)
        if not marked and not (yield from cursor.sees(*heads)):
            return None
        prefixed = yield from cursor.accept(style.prefix.strip(), *style.signs)
        name = yield from cursor.take(_WORD)
        if name == "function" and not self.offered(name) and (yield from cursor.accept(*style.signs)):
            name = yield from cursor.take(_WORD)
        if (yield from cursor.accept(style.id_mark)):
            yield from cursor.take(_WORD)
        if tags and not self.offered(name) and (yield from cursor.sees(*tags.key_marks)):  # the key has run into it
            whole, name = name, max((each for each in self._schemas if name.startswith(each)), key=len, default=name)
            cursor.rewind(cursor.position - len(whole) + len(name))
            return (yield from self._tagged(self._begin(name)))
        if self._python and (yield from cursor.accept("(")):
            return (yield from self._keywords(name, marked and style.notation == "python"))
        signed = yield from cursor.accept(style.infix.strip(), *style.signs, ">")
        if tags and not tags.function:
            signed = signed or (yield from cursor.sees(*_after_name(style)))
        return (yield from self._named(name, True, bool(signed or prefixed)))

    def _named(self, name: str, marked: bool, signed: bool) -> Step[Call | None]:
        """Reads the arguments that follow a name. With `signed`, a mark has shown that it is one."""
        cursor, style = self._cursor, self._style
        if not name or not (signed or self.offered(name)):
            return None
        gap = yield from cursor.take(BLANKS)
        if not style.tags and (yield from cursor.accept(FENCE + "json", FENCE)):
            yield from cursor.take(BLANKS)
        if (following := (yield from cursor.peek())) == "{":
            yield from self._copy(call := self._begin(name))
            return call
        at_mark = yield from cursor.sees(*self._marks)
        # The first parameter's tag may be missing.
        untagged = style.tags and (signed or not style.tags.function) and "\n" in gap
        if cursor.interrupted or not (at_mark or (marked and (untagged or not following))):
            return None
        if style.tags:
            return (yield from self._tagged(self._begin(name)))
        _complete(call := self._begin(name), "{}")
        return call

    def _nameless(self) -> Step[Call | None]:
        """Reads parameters that no name precedes. They call the tool that takes them, unless none or several do."""
        cursor, start = self._cursor, self._cursor.position
        any_tool = ParameterTypes(
            {"properties": {key: {} for name in self._schemas for key in self._typed(name).listed}}
        )
        arguments = TaggedArguments(cursor, self._style, any_tool, len)
        if not (yield from arguments.read()):
            return None
        names = [name for name in self._schemas if self._typed(name).takes(arguments.seen)]
        cursor.rewind(start)
        return (yield from self._tagged(self._begin(names[0] if len(names) == 1 else "")))

    def _tagged(self, call: Call) -> Step[Call]:
        arguments = TaggedArguments(self._cursor, self._style, self._typed(call.name), call.pieces.append)
        call.whole = yield from arguments.read()
        return call

    def _keywords(self, name: str, signed: bool) -> Step[Call | None]:
        if not name or not (signed or self.offered(name)):
            return None
        call = self._begin(name)
        keys = [*self._typed(call.name).listed]
        call.whole = yield from copy_keywords(self._cursor, call.pieces.append, self._marks, keys)
        yield from self._abandon(None if call.whole else call)
        return call

    def _typed(self, name: str) -> ParameterTypes:
        if name not in self._types:
            self._types[name] = ParameterTypes(self._schemas.get(name, {}))
        return self._types[name]

    def _object(self, marked: bool) -> Step[Call | None]:
        """Reads {"name": ..., "arguments": ...} in any order, also inside OpenAI's {"function": ...}."""
        cursor, call, name, arguments, others = self._cursor, None, "", "", []
        yield from cursor.take(_OPENING)
        while (yield from cursor.sees(*("\"'" if marked or call else self._keys))):
            key = _decoded((yield from self._value()))
            yield from cursor.take(BLANKS)
            if not (yield from cursor.accept(":")):
                return (yield from self._abandon(call))
            yield from cursor.take(BLANKS)
            nested, wanted = (yield from cursor.peek()) == "{", not arguments and not (call and call.whole)
            if key == "function" and nested:
                cursor.read(1)
            elif key in self._argument_keys and nested and name and wanted:
                yield from self._copy(call := call or self._begin(name))
                if not call.whole:
                    return call
            elif key in self._name_keys and not name:
                plausible = marked or (yield from cursor.sees(*self._quoted_names))
                if not plausible or not (name := _decoded((yield from self._value()))):
                    return None
            elif not (value := (yield from self._value())):
                return (yield from self._abandon(call))
            elif key in self._argument_keys and wanted:
                arguments = "{}" if value in ("null", '""') else _decoded(value) or value
            elif key not in _IDLE_KEYS:
                others.append(f"{quoted(key)}: {value}")  # arguments that the model has put beside the name
            if name and (marked or arguments):
                call = call or self._begin(name)
            if call and arguments and not call.whole:
                _complete(call, arguments)
            yield from cursor.take(_BETWEEN)
        if name and not call and (yield from cursor.accept("}")):
            yield from cursor.take(BLANKS)
            call = self._begin(name) if (yield from cursor.sees(*self._style.closers)) else None
        if call and not call.whole:
            if not ((yield from cursor.sees("}", *self._marks)) or not (cursor.cut or (yield from cursor.peek()))):
                return (yield from self._abandon(call))
            _complete(call, "{" + ", ".join(others) + "}")
        return call

    def _value(self) -> Step[str]:
        """Reads one value as JSON, which is empty if the value is wrong or breaks off."""
        pieces: list[str] = []
        return "".join(pieces) if (yield from copy_value(self._cursor, pieces.append, self._marks)) else ""

    def _copy(self, call: Call) -> Step[None]:
        call.whole = yield from copy_value(self._cursor, call.pieces.append, self._marks, self._style.quote)
        yield from self._abandon(None if call.whole else call)

    def _abandon(self, call: Call | None) -> Step[Call | None]:
        """Passes on the rest of a call that is not JSON as it is, so that the client can tell the model."""
        if call and not self.doubtful:
            ended = yield from self._cursor.until(marks_of(*self._marks), len if call.whole else call.pieces.append)
            call.whole |= bool(ended)
        return call

    def offered(self, name: str) -> str | None:
        """Returns the tool that a name stands for. A model may put a namespace before it, or a number after it."""
        forms = (name, _AFFIXES.sub("", name), name.removeprefix("function"))
        return next((form for form in forms if form in self._schemas), None)

    def _begin(self, name: str) -> Call:
        offered = self.offered(name)
        self.found.append(Call(offered or _AFFIXES.sub("", name), offered is not None))
        self.inside = True
        return self.found[-1]


def _after_name(style: Style) -> tuple[str, ...]:
    """Lists what may follow a function's name, and shows that it is one."""
    if style.notation == "object" or style.channels or (style.tags and style.tags.function and style.prefix):
        return ()
    if style.tags and style.notation == "tags" and not style.infix:
        return tuple(gap + mark for mark in (style.tags.parameter, *style.closers) for gap in ("", "\n"))
    if style.numbered:
        return (":",)
    if style.infix.strip():
        return tuple(filter(None, (style.infix, style.id_mark)))
    return ("(",) if style.notation == "python" else (style.infix + "{", " " + style.infix + "{")


def _in_quotes(words: Iterable[str]) -> tuple[str, ...]:
    return tuple(quote + word + quote for word in words for quote in "\"'")


def _complete(call: Call, arguments: str) -> None:
    call.pieces.append(arguments)
    call.whole = True


def _decoded(text: str) -> str:
    """Decodes a JSON string, and returns an empty one for anything else."""
    try:
        return msgspec.json.decode(text, type=str)
    except msgspec.DecodeError:
        return ""
