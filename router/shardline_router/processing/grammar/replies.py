"""Writes the rules for a whole reply in a model's own style: its thoughts, and then its answer or its calls."""

import json

import msgspec

from shardline_core.tokenizer.conversation import Tool
from shardline_core.tokenizer.styles import CHANNEL, CONSTRAIN, END, MESSAGE, START
from shardline_router.processing.grammar.arguments import arguments
from shardline_router.processing.grammar.frame import Frame, pattern
from shardline_router.processing.request import ANY_OBJECT, Structure
from shardline_router.processing.tools.syntax import ReplySyntax

_BLANKS = r"[ \t\n]{0,4}"
_SHORT_ID = "[a-zA-Z0-9]{9}"


class ReplyRules:
    """Writes them into a frame. `place` is where in the reply the prompt has left off."""

    def __init__(self, frame: Frame, syntax: ReplySyntax, answer: Structure | None, place: str) -> None:
        self._frame, self._syntax, self._style, self._answer, self._place = frame, syntax, syntax.style, answer, place
        use = syntax.use if syntax.enforced else None
        self._tools, self._required, self._single = (use.tools, use.required, use.single) if use else ((), False, False)

    def start(self) -> str:
        """Returns what matches the reply."""
        frame, syntax = self._frame, self._syntax
        if self._style.channels:
            return self._messages()
        reply = self._reply()
        if not syntax.thoughts or self._place == "answer":
            return reply
        thought = rf"{frame.up_to(syntax.thoughts[1])} /\n{{1,4}}/?"
        if self._place != "thought":
            thought = f"({'GAP?' * self._style.late_thought} {frame.spelled(syntax.thoughts[0])} {thought})?"
        return f"{thought} ({reply})"

    def _reply(self) -> str:
        frame, style, answer = self._frame, self._style, self._answer
        if not self._tools:
            assert answer
            return frame.part(answer)
        frame.rules["call"] = " | ".join(map(self._call, self._tools))
        # A gap may end the reply too, or else a model that wrote one would have to make another call.
        more = "" if self._single else f"({self._spaced(*style.between)} {self._gap} call)*"
        frame.rules["rest"] = f"{more} {self._spaced(*style.after)} {self._gap}"
        ways = {opener: self._opened(opener) for opener in style.openers}
        if not (self._required or answer):
            return self._text_or_calls(ways)
        calls = [f"{frame.spelled(opener)} {rest}" for opener, rest in ways.items()]
        calls += [ways[style.openers[0]]] * style.bare
        return " | ".join(calls if self._required or not answer else [*calls, frame.part(answer)])

    def _opened(self, opener: str) -> str:
        """Matches what follows an opener."""
        before = self._style.before
        return f"{self._spaced(*before[before.index(opener) + 1 if opener in before else 0 :])} {self._gap} call rest"

    def _text_or_calls(self, ways: dict[str, str]) -> str:
        """Matches any text, in which an opener leads to calls. So does a strict tool's call that has no opener."""
        frame, style, text = self._frame, self._style, "ANY"
        if style.bare and style.notation == "object":  # JSON at the start is a call, however its keys are ordered
            text = r"/[^\s{\[](?s:.*)/"
            options = [text, ways[style.openers[0]]]
            options += [f"({text})? {frame.spelled(opener)} {rest}" for opener, rest in ways.items()]
        else:
            options = [text, *(f"{frame.up_to(opener)} {rest}" for opener, rest in ways.items())]
        for tool in self._tools:
            if tool.strict and (head := self._unopened(tool)):
                lead = frame.rule(f"{'' if style.metadata else text} /{head}/", option="[lazy]")
                options.append(f"{lead} {self._tail(tool)} rest?")
        return " | ".join(options)

    def _unopened(self, tool: Tool) -> str | None:
        """Returns a pattern for a call up to its arguments, unless prose might hold that or no text can."""
        style = self._style
        if style.notation == "object":
            return self._object_head(tool, f"(arguments|parameters|{pattern(style.arguments_key)})")
        if style.notation == "python":
            return pattern(f"[{tool.name}(")
        head = style.prefix + tool.name + style.infix
        plain = style.infix and not any(mark in head for mark in self._syntax.special)
        return pattern(head) if plain and not style.numbered else None

    def _call(self, tool: Tool) -> str:
        frame, style = self._frame, self._style
        if style.notation == "object" and style.bare and self._answer:  # only another JSON schema can begin as it does
            source = msgspec.json.encode(tool.parameters).decode() if tool.strict or self._required else ANY_OBJECT
            return frame.part(Structure("arguments", source, tool.param, tool.strict), (tool.name, style.arguments_key))
        if style.notation == "object":
            return f"/{self._object_head(tool, pattern(style.arguments_key))}/ {self._tail(tool)}"
        call_id = f"({frame.spelled(style.id_mark)} /{_SHORT_ID}/)?" if style.id_mark else ""
        call_id += "/:[0-9]{1,5}/" * style.numbered
        infix = frame.spelled(style.infix + "(" * (style.notation == "python"))
        return f"{frame.spelled((style.prefix + tool.name).lstrip())} {call_id} {infix} {self._tail(tool)}"

    def _object_head(self, tool: Tool, key: str) -> str:
        name = pattern(json.dumps(tool.name, ensure_ascii=False))
        return _BLANKS.join((r"\{", f'"{pattern(self._style.name_key)}"', ":", name, ",", f'"{key}"', ":"))

    def _tail(self, tool: Tool) -> str:
        """Matches a call from its arguments on."""
        frame, name = self._frame, f"arguments{self._tools.index(tool)}"
        if name not in frame.rules:
            written = arguments(frame, tool, tool.strict or self._required)
            if self._style.notation == "object":
                call_id = f'("," GAP? /"id": ?"{_SHORT_ID}"/)?' * self._style.short_ids
                frame.rules[name] = f'GAP? {written} {call_id} GAP? "}}"'
            else:
                frame.rules[name] = f"{written} {frame.spaced(self._style.suffix)}"
        return name

    @property
    def _gap(self) -> str:
        return "" if self._style.id_mark else "GAP?"

    def _spaced(self, *texts: str) -> str:
        return self._frame.spelled("".join(texts)) if self._style.id_mark else self._frame.spaced(*texts)

    def _messages(self) -> str:
        """Matches a reply in Harmony, which ends with its first call."""
        frame = self._frame
        spelled, text = frame.spelled, f"{frame.up_to(END)} {frame.spelled(f'{START}assistant')}"
        kind = f'(" json" | " "? {spelled(CONSTRAIN)} / ?json/)? {spelled(MESSAGE)}'
        channel = f'{spelled(CHANNEL)} ("commentary" | "analysis")'
        answer, calls = frame.part(self._answer) if self._answer and not self._required else "ANY", []
        for tool in self._tools:
            recipient = spelled(f" to=functions.{tool.name}")
            calls.append(f"({recipient} {channel} | {channel} {recipient}) {kind} {self._tail(tool)}")
        if self._place == "answer":
            return f"{text} ({' | '.join(calls)})" if self._required else answer
        last = " | ".join(calls + [f'{spelled(CHANNEL)} "final" {kind} {answer}'] * (not self._required))
        if not (self._required or self._answer):  # a preamble may come first
            last = f"({spelled(f'{CHANNEL}commentary{MESSAGE}')} {text})? ({last})"
        thought = text if self._place == "thought" else f"({spelled(f'{CHANNEL}analysis{MESSAGE}')} {text})?"
        return f"{thought} ({last})"
