"""Splits a reply into reasoning, content and tool calls as it arrives, whether or not it is streamed.

The parser first reads the part of the reply that the prompt holds, so it starts in the state that the prompt leaves.
A call that may be prose is held back until what follows it decides. If it is prose, its text is read again.
"""

import re
from typing import Literal

from shardline_router.processing.tools.calls import FENCE, Call
from shardline_router.processing.tools.cursor import BLANKS, Step, marks_of
from shardline_router.processing.tools.harmony import MessageReader
from shardline_router.processing.tools.reply import CallPart as CallPart
from shardline_router.processing.tools.reply import Reply
from shardline_router.processing.tools.stops import StopFilter
from shardline_router.processing.tools.syntax import ReplySyntax
from shardline_router.processing.tools.tags import STRING_ATTRIBUTE

_TICKS, _SPACES, _NEWLINES = re.compile("`+"), re.compile(" +"), re.compile("\n+")
_TAG_NAME = re.compile(r"""[\w.:"'-]+""")
_MID_SENTENCE = re.compile(r"[\w,] \(?\Z")
_SENTENCE_START = re.compile(r"(\A|[\n.!?])[ \t]*\Z")
_REREADS = 4  # how many times over a reply may be read again, which keeps its cost linear

# Why a call may be only an example: it has no opener, or it is inside a sentence, code or a thought.
Doubt = Literal["unopened", "sentence", "code", "thought"]


class ReplyParser(Reply):
    """Parses one reply."""

    def __init__(self, syntax: ReplySyntax, stops: StopFilter) -> None:
        super().__init__(syntax, stops)
        self._code = ""  # the backticks that opened the code in which the cursor is
        self._mentioned = False  # this line speaks of a mark
        self._steps = MessageReader(self).read() if syntax.style.channels else self._read()
        self.feed(syntax.prefix, False)
        self._resuming = False
        if reader := self.reader:  # a call that the prompt has only begun is returned whole
            reader.found[:] = [call for call in reader.found if not call.past]

    @property
    def place(self) -> Literal["start", "thought", "call", "answer"]:
        if self.thinking:
            return "thought"
        if self.reader and self.reader.inside and not self.reader.doubtful:
            return "call"
        return "answer" if self.syntax.prefix.strip() else "start"

    def feed(self, piece: str, may_stop: bool) -> None:
        self._may_stop = may_stop
        self.cursor.feed(piece)
        next(self._steps, None)
        if self.reader and self.reader.found and not self.reader.doubtful:
            self.publish(self.reader.found)

    def close(self, cut: bool) -> None:
        """Ends the reply. `cut` is true if the model had more to say."""
        self.cursor.ended, self.cursor.cut = True, cut
        self.feed("", self._may_stop)
        if not self._count:
            self._send(self._answer.flush())
        self.content.append(self._stops.flush())

    def _read(self) -> Step[None]:
        cursor, syntax, reader = self.cursor, self.syntax, self.reader
        yield from self._opening()
        if syntax.structured:
            if cursor.position < len(syntax.prefix):  # the grammar starts where the prompt ends
                cursor.read(len(syntax.prefix) - cursor.position)
                yield from self._opening()
            yield from cursor.until(marks_of(), self._send)
            return
        listed = syntax.style.python or "[" in syntax.style.before
        starts = ("{", "[" * listed, *reader.heads) if reader else ()
        marks = marks_of(*syntax.marks, *starts, "`")
        while mark := (yield from cursor.until(marks, self._say)):
            start = cursor.position
            if mark == "`":
                ticks = yield from cursor.take(_TICKS)
                self._say(ticks)
                self._code = ticks if not self._code else "" if len(ticks) >= len(self._code) else self._code
            elif (yield from self._calls_in_answer(mark)):
                yield from self._opening()
            elif cursor.position > start:
                continue
            elif mark not in syntax.marks:
                self._say(cursor.read(len(mark)))
            elif not (yield from self._mention(mark)) and syntax.thoughts and mark == syntax.thoughts[0]:
                yield from self._read_thought()
                yield from self._opening()
        rest = cursor.read()
        self._say(kept := rest if self._code else self.without_unfinished_mark(rest))
        if kept != rest:
            self._answer.flush()

    def _opening(self) -> Step[None]:
        """Reads the thoughts and calls that come before any prose, where models often leave a call's opener out."""
        cursor, syntax = self.cursor, self.syntax
        while True:
            start = cursor.position
            yield from cursor.take(BLANKS)
            label = syntax.style.label if syntax.thoughts and not start else ""  # it may have lost its opener
            if mark := (yield from cursor.accept(*(syntax.thoughts or ()), *syntax.wrapper[:1], label)):
                opens = syntax.thoughts and mark in (syntax.thoughts[0], label)
                yield from self._read_thought() if opens else self._skip_blank_lines()
                continue
            if cursor.interrupted and (yield from cursor.peek()):
                cursor.read()
                return
            fenced = yield from cursor.sees(FENCE)
            marked = yield from cursor.sees(*syntax.style.openers)
            cursor.rewind(start)
            if not self.reader or (syntax.structured and not marked and not syntax.style.bare):
                return
            if not (yield from self._try_calls("code" if fenced else None)):
                return

    def _read_thought(self) -> Step[None]:
        """Reads a thought, up to the answer. A call in it is a draft, unless the reply ends with that call."""
        cursor, syntax, style = self.cursor, self.syntax, self.syntax.style
        assert syntax.thoughts
        self.thinking = True
        self._thought.flush()
        while (yield from cursor.take(BLANKS)) or (yield from cursor.accept(syntax.thoughts[0], style.label)):
            pass
        free = not (syntax.enforced or syntax.structured)  # or else the grammar ends the thought at its first closer
        closers = (syntax.thoughts[1], *syntax.wrapper[:free])
        starts = (*style.openers, *((style.tags.function,) if style.tags else ())) if self.reader else ()
        drafts: list[Call] = []
        while mark := (yield from cursor.until(marks_of(*closers, *starts), self.think)):
            start = cursor.position
            if mark in starts and (yield from self._try_calls("thought", drafts)):
                break
            if cursor.position > start:
                continue
            cursor.read(len(mark))
            if mark in closers and not (free and self.tail.endswith("`") and (yield from cursor.sees("`"))):
                break
            self.think(mark)
        else:
            self.think(self.without_unfinished_mark(cursor.read()))
            if not cursor.cut:  # the thought never closed, so its calls were meant
                self.publish(drafts)
        self.thinking, self.tail = False, ""
        yield from self._skip_blank_lines()

    def _skip_blank_lines(self) -> Step[None]:
        cursor, start = self.cursor, self.cursor.position
        blanks = yield from cursor.take(_NEWLINES if self.syntax.structured else BLANKS)
        if (yield from cursor.peek()):
            cursor.rewind(start + blanks.rfind("\n") + 1)

    def _calls_in_answer(self, mark: str) -> Step[bool]:
        """Reads the calls that start at a mark in the midst of the answer, if any do."""
        style, reader = self.syntax.style, self.reader
        tagged = style.tags and mark == style.tags.function
        if not reader or (mark in self.syntax.marks and mark not in style.openers and not tagged):
            return False
        if mark in style.openers and mark in self.syntax.special:  # prose could not show it
            return (yield from self._try_calls(None))
        if self._code:
            return mark in self.syntax.marks and (yield from self._try_calls("code"))
        if mark in style.openers:
            in_sentence = _MID_SENTENCE.search(self.tail) and not self.syntax.enforced
            return (yield from self._try_calls("sentence" if in_sentence else None))
        marked = mark in reader.heads and any(each in mark for each in style.marks)
        sure = marked or (tagged and (self._at_line_start or not self.tail.endswith(" ")))
        return (yield from self._try_calls(None if sure else "unopened"))

    def _try_calls(self, doubt: Doubt | None, drafts: list[Call] | None = None) -> Step[bool]:
        """Reads a run of calls, and passes them on if they are meant.

        Returns False if there are none. It has then read an example, the start of a call that was cut, or nothing.
        """
        cursor, reader, syntax, start = self.cursor, self.reader, self.syntax, self.cursor.position
        assert reader and syntax.use
        if cursor.reread > _REREADS * (start + 1024):
            return False
        own_line = self._at_line_start
        reader.doubtful = doubt is not None
        run = yield from reader.read(syntax.use.required and not doubt, alone=doubt == "unopened")
        meant = bool(run) and (not doubt or (yield from self._meant(run, doubt, start)))
        reader.doubtful = False
        if meant:
            self.publish(reader.found)
            self.tail, self._code, self._mentioned = "", "", False
            return True
        if cursor.interrupted and doubt not in ("code", "thought"):
            cursor.read()
            self._answer.flush()
            return False
        reader.found.clear()
        text = cursor.rewind(start)
        if run and run[-1].whole and not (syntax.thoughts and syntax.thoughts[1] in text and doubt == "thought"):
            (self.think if doubt == "thought" else self._say)(cursor.read(len(text)))
            if drafts is not None and own_line:
                drafts += run
        return False

    def _meant(self, run: list[Call], doubt: Doubt, start: int) -> Step[bool]:
        """Tells whether the model meant to make these calls, from their marks and from what follows them."""
        cursor, thoughts, end = self.cursor, self.syntax.thoughts, self.cursor.position
        if cursor.interrupted and doubt in ("unopened", "sentence"):
            return True
        if not run[-1].whole:
            return False
        if doubt == "unopened" and not self._mentioned:
            style = self.syntax.style  # without a closer, the next call's opener ends this one
            if run[-1].closed or (not style.has_closer and (yield from cursor.sees(*style.openers))):
                return True
        text = cursor.read(len(cursor.rewind(start)))
        if doubt == "sentence":
            goes_on = text.endswith(" ") and (yield from cursor.peek()).islower()
            return run[0].offered and not goes_on
        if doubt == "thought" and thoughts:
            if thoughts[1] in text:  # a draft that broke off has run past the thought's end
                return False
            yield from cursor.accept(thoughts[1])
            yield from cursor.take(BLANKS)
        if (yield from cursor.peek()) or cursor.cut:
            cursor.rewind(end)
            return False
        if doubt == "unopened" and (self.syntax.style.has_closer or text.endswith(")")):  # no mark is at either end
            return bool(_SENTENCE_START.search(self.tail)) and not self.tail.rstrip().endswith(":")
        return True

    def _mention(self, mark: str) -> Step[bool]:
        """Reads a mark that starts no call. It stays in the content only if code, quotes or a sentence hold it."""
        cursor, syntax, tags = self.cursor, self.syntax, self.syntax.style.tags
        text, opens = cursor.read(len(mark)), mark in syntax.style.openers
        if tags and mark in (tags.function, tags.parameter):
            if not mark.endswith(">"):
                text += yield from cursor.take(_TAG_NAME)
                if (yield from cursor.accept(STRING_ATTRIBUTE)):
                    text += STRING_ATTRIBUTE + (yield from cursor.take(_TAG_NAME))
                text += yield from cursor.accept(">")
            opens = True
        end = cursor.position
        gap, following = (yield from cursor.take(_SPACES)), (yield from cursor.peek())
        cursor.rewind(end)
        words = (following.isalpha() if opens else following.islower()) if gap else following in (*".,:;!?)",)
        in_sentence = _MID_SENTENCE.search(self.tail) and (words or (opens and following.strip()))
        in_quotes = following in ('"', "'") and self.tail.endswith(following)
        if self._code or self._mentioned or in_quotes or in_sentence or (opens and words):
            self._say(text)
            self._mentioned = not self._code
            return True
        if not following:
            self._answer.flush()
        return False

    @property
    def _at_line_start(self) -> bool:
        return self.tail.rstrip(" \t")[-1:] in ("", "\n")

    def _say(self, text: str) -> None:
        """Adds what the cursor has just read to the content."""
        if "\n" in text:
            self._code, self._mentioned = self._code if len(self._code) >= len(FENCE) else "", False
        self.say(text)
