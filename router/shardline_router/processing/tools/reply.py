"""Gathers a reply's reasoning, content and tool calls from whichever parser reads its text."""

from msgspec import Struct

from shardline_router.processing.tools.calls import Call, CallReader
from shardline_router.processing.tools.cursor import BLANK, Cursor, marks_of
from shardline_router.processing.tools.literals import quoted
from shardline_router.processing.tools.stops import StopFilter
from shardline_router.processing.tools.syntax import ReplySyntax


class CallPart(Struct):
    """Holds the next part of a tool call's arguments. A call's first part also has its id and name."""

    index: int
    arguments: str = ""
    id: str | None = None
    name: str | None = None


class _Trimmed:
    """Holds back the blanks at the end of a text, since a mark may follow them."""

    def __init__(self) -> None:
        self._blanks: list[str] = []
        self._begun, self._separator = False, ""

    def feed(self, text: str) -> str:
        shown = text.rstrip(BLANK)
        held = ""
        if shown:
            held, self._separator, self._begun = self._separator + self.flush(), "", True
        self._blanks.append(text[len(shown) :])
        return held + shown

    def separate(self) -> None:
        if self._begun:
            self._blanks, self._separator = [], "\n\n"

    def flush(self) -> str:
        blanks, self._blanks = self._blanks, []
        return "".join(blanks)


class Reply:
    """Holds a reply's text, and the parts of it that have been read. Stop strings apply to its content alone."""

    def __init__(self, syntax: ReplySyntax, stops: StopFilter) -> None:
        self.syntax, self._stops, self.cursor = syntax, stops, Cursor()
        self.reader = CallReader(self.cursor, syntax.style, syntax.use) if syntax.use else None
        self.content: list[str] = []  # these three gather until the caller empties them
        self.reasoning: list[str] = []
        self.calls: list[CallPart] = []
        self.thinking = False
        self.satisfied = False  # a stop string has come, or the only call that is allowed is whole
        self.called = False  # there is a call, and the last one is whole
        self.tail = ""  # the last characters of prose
        self._count = 0
        self._may_stop = False
        self._answer, self._thought = _Trimmed(), _Trimmed()
        self._resuming = True  # the text is still the prompt's

    def without_unfinished_mark(self, rest: str) -> str:
        """Drops the start of a mark from the reply's end. If the model itself ended there, it must look like one."""
        start = marks_of(*self.syntax.marks).unfinished(rest)
        return rest[:start] if self.cursor.cut or (len(rest) - start > 2 and rest[start] in "<[") else rest

    def say(self, text: str) -> None:
        """Adds what the cursor has just read to the content."""
        text = self._new(text)
        self._send(self._answer.feed(text) if self.reader else text)

    def new_paragraph(self) -> None:
        """Sets what comes next apart from the thought or content so far, if there is any."""
        (self._thought if self.thinking else self._answer).separate()

    def think(self, text: str) -> None:
        self.reasoning.append(self._thought.feed(self._new(text)))

    def _new(self, text: str) -> str:
        """Returns what the cursor has just read, without what the prompt holds and without special tokens."""
        self.tail = (self.tail + text)[-32:]
        text = text[max(0, len(self.syntax.prefix) + len(text) - self.cursor.position) :]
        for mark in self.syntax.special:
            text = text.replace(mark, "")
        return text

    def _send(self, text: str) -> None:
        if not self.satisfied:
            self.content.append(self._stops.feed(text, self._may_stop))
            self.satisfied = self._stops.matched is not None

    def publish(self, found: list[Call]) -> None:
        """Passes on what is new of these calls. A call of a tool that is not on offer becomes content, as JSON."""
        if self._resuming:
            return
        for call in found:
            arguments = "".join(call.pieces)
            if not call.offered:
                head = "" if call.begun else f'{{"name": {quoted(call.name)}, "arguments": '
                self._send(self._answer.feed(head + arguments + "}" * call.whole))
            elif not self.satisfied:
                self._add_call(None if call.begun else call.name, arguments)
                self.called = call.whole
                self.satisfied = call.whole and bool(self.syntax.use and self.syntax.use.single)
            call.begun = True
            call.pieces.clear()
        found[:] = [call for call in found[-1:] if not call.whole]

    def _add_call(self, name: str | None, arguments: str) -> None:
        if name:
            self.content.append(self._stops.flush())
            self._count += 1
        if name or (arguments and not self.calls):
            self.calls.append(CallPart(self._count - 1, name=name))
        if arguments:
            self.calls[-1].arguments += arguments
