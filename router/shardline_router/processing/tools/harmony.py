"""Reads a reply in Harmony, the format of gpt-oss, which is a series of messages that each have a header.

    <|channel|>analysis<|message|>A thought.<|end|>
    <|start|>assistant<|channel|>commentary to=functions.get <|constrain|>json<|message|>{"city": "Oslo"}<|call|>

A message with a recipient is a call, one in the analysis channel is a thought, and any other is content. Models often
garble a header, so its words count in any order.
"""

import re

from shardline_core.tokenizer.styles import CHANNEL, CONSTRAIN, END, HARMONY, MESSAGE, START
from shardline_router.processing.tools.cursor import Sink, Step, marks_of
from shardline_router.processing.tools.reply import Reply

_MAX_HEADER = 200  # characters
_MARKS = marks_of(*HARMONY.marks)
_STARTS = (START, CHANNEL, CONSTRAIN, "to=", f"assistant{CHANNEL}", "assistant to=")
_WORDS = (START, CHANNEL, CONSTRAIN, "assistant", "analysis", "commentary", "final", "json")
_HEADER = re.compile(rf"(?:\s*(?:{'|'.join(map(re.escape, _WORDS))}|to=[\w.:/-]+))*\s*")
_NAME = re.compile(r"(to=)?([\w.:/-]+)")
_RUN_ON = re.compile(r"(analysis|commentary|json)+\Z")


class MessageReader:
    """Reads the messages of one reply."""

    def __init__(self, reply: Reply) -> None:
        assert reply.reader
        self._reply, self._cursor, self._calls = reply, reply.cursor, reply.reader

    def read(self) -> Step[None]:
        reply, cursor = self._reply, self._cursor
        while (yield from cursor.peek()):
            header = yield from self._header()
            if name := self._recipient(header):
                yield from self._calls.read_arguments(name)
                reply.publish(self._calls.found)
            else:
                # Text that a model writes in place of a channel's name is not meant for the user either.
                reply.thinking = "analysis" in header or bool(header and not re.search("final|comment|<.mes", header))
                reply.new_paragraph()
                yield from self._body(reply.think if reply.thinking else reply.say)
                reply.thinking = False
            if not (yield from cursor.accept(*HARMONY.closers)) and not (yield from cursor.sees(*HARMONY.marks)):
                cursor.read()  # it can only be the start of a mark

    def _header(self) -> Step[str]:
        """Reads a message's header, which is empty if the message has none or it is cut."""
        cursor, start, text = self._cursor, self._cursor.position, ""
        while len(text) < _MAX_HEADER and (yield from cursor.peek()):
            text += cursor.read(1)
            if text.endswith(MESSAGE):
                return text
            if text.endswith((END, START)) and text.strip() != START:
                break
        marked = text.lstrip().startswith(_STARTS)
        if cursor.interrupted and (marked or any(word.startswith(text.strip()) for word in (*_STARTS, *_WORDS))):
            return ""
        cursor.rewind(start)
        match = _HEADER.match(text) if marked else None
        return cursor.read(match.end() if match else 0)

    def _recipient(self, header: str) -> str | None:
        for addressed, name in _NAME.findall(_MARKS.pattern.sub(" ", header)):
            if name not in _WORDS and (
                offered := self._calls.offered(name) or self._calls.offered(_RUN_ON.sub("", name))
            ):
                return offered
            if (addressed and name not in ("assistant", "user")) or name.startswith("functions."):
                return str(name)
        return None

    def _body(self, sink: Sink) -> Step[None]:
        """Reads a message's text, up to the mark that ends it."""
        reply, cursor = self._reply, self._cursor
        if reply.syntax.structured and not reply.thinking:  # the grammar ends the reply with it
            yield from cursor.until(marks_of(), sink)
        while mark := (yield from cursor.until(_MARKS, sink)):
            if reply.tail.endswith("`") and (yield from cursor.sees(mark + "`")):
                sink(cursor.read(len(mark)))
            elif mark in (MESSAGE, CONSTRAIN):
                cursor.read(len(mark))
            else:
                return
        sink(reply.without_unfinished_mark(cursor.read()))
