"""Checks when a model is loaded that a call, as its chat template writes it, would be read back as that call."""

import logging
import re
from weakref import WeakSet

import msgspec
from msgspec.structs import replace

from shardline_core.errors import quote
from shardline_core.tokenizer.conversation import Conversation, Message, Tool, ToolCall, ToolUse
from shardline_core.tokenizer.template import TemplateError
from shardline_core.tokenizer.tokenizer import Tokenizer
from shardline_router.processing.tools.parser import ReplyParser
from shardline_router.processing.tools.stops import StopFilter
from shardline_router.processing.tools.syntax import reply_syntax

log = logging.getLogger("shardline")

_CITY = {"type": "string", "description": "A city."}
_TOOL = Tool("get_weather", "Gets it.", {"type": "object", "properties": {"city": _CITY}, "required": ["city"]})
_CALL = ToolCall("123456789", _TOOL.name, '{"city": "Oslo"}')
_QUESTION, _RESULT = Message("user", "Is it cold?"), Message("tool", "Minus four.", tool_call_id=_CALL.id)
_HALF_MARK = re.compile(r"[<\[][^<>\[\]\s]*\Z")

_checked: WeakSet[Tokenizer] = WeakSet()


def check_tool_calls(tokenizer: Tokenizer) -> None:
    """Warns, once for each tokenizer, if its model's tool calls may be returned as text."""
    if tokenizer not in _checked:
        _checked.add(tokenizer)
        if fault := find_fault(tokenizer):
            log.warning(
                "This model's tool calls may be returned as text: %s. docs/tools.md lists the syntaxes that are read, "
                "and --chat-template can ask the model for one of them.",
                fault,
            )


def find_fault(tokenizer: Tokenizer) -> str | None:
    """Says why the model's calls may not be read, if there is a reason."""
    asked = Conversation((_QUESTION,), tools=(_TOOL,), use=ToolUse((_TOOL,)))
    try:
        template, prompt = tokenizer.template(asked), tokenizer.render(asked)
        written = _written_call(tokenizer, asked)
    except TemplateError:  # a request will say why
        return None
    if template.response_fault and template.guessed:
        return f"its response_template cannot be used, as {template.response_fault}"
    syntax = reply_syntax(tokenizer, asked, prompt, structured=False)
    assert syntax
    parser = ReplyParser(replace(syntax, prefix=""), StopFilter(()))
    for character in written:  # what follows the call belongs to the template's next turn
        if not parser.called:
            parser.feed(character, False)
    if not parser.called:
        parser.close(cut=False)
    calls = [(call.name, re.sub(r"\s", "", call.arguments)) for call in parser.calls]
    if calls != [(_CALL.name, msgspec.json.format(_CALL.arguments, indent=-1))] or "".join(parser.content).strip():
        return f"its chat template writes one as {quote(written.strip())}, which is not read back"
    if template.guessed and template.takes_tools and template.style.openers[0] in written:
        return "its chat template takes tools but does not show how they are called, so <tool_call> is assumed"
    return None


def _written_call(tokenizer: Tokenizer, asked: Conversation) -> str:
    """Returns a past turn with a call, from where it differs from one with an answer."""
    called = (_QUESTION, Message("assistant", "", tool_calls=(_CALL,)), _RESULT)
    answered = (_QUESTION, Message("assistant", "Yes."), Message("user", "Why?"))
    prompts = [tokenizer.render(replace(asked, messages=messages)) for messages in (called, answered)]
    turns = [prompt.partition(_QUESTION.content)[2] for prompt in prompts]
    same = next((i for i, (a, b) in enumerate(zip(*turns, strict=False)) if a != b), 0)
    start = len(_HALF_MARK.sub("", turns[0][:same]))
    return turns[0][start:].partition(_RESULT.content)[0]
