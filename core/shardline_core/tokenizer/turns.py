"""Rewrites a conversation as the messages that a chat template can take.

Agents resend long prompts, so a message is rewritten where it stands, and never in a way that depends on later turns.
"""

import json
import re
import secrets
from collections.abc import Iterable, Iterator
from hashlib import sha256
from itertools import count, groupby, takewhile
from typing import Any, Literal

import msgspec
from msgspec import Struct
from msgspec.structs import replace

from shardline_core.tokenizer.conversation import IMAGE_MARKS, Conversation, Message, Tool, ToolCall, image_mark
from shardline_core.tokenizer.styles import Style

Json = dict[str, Any]

SYSTEM_ROLES = ("system", "developer")
_SHORT_ID = re.compile(r"[a-zA-Z0-9]{9}")
_PLACE = secrets.token_hex(8)  # marks a call's name until its preface has been spliced in
_PLACES = re.compile(rf"{_PLACE}(\d+)_")
_TOOLS_PROMPT = (
    "You can call the functions below, each described in JSON.\n<tools>\n{tools}\n</tools>\n\n"
    "To call one, reply in this form:\n{example}"
)


class Form(Struct, frozen=True, kw_only=True):
    """Says what a template needs done for it. By default, messages reach it as the client sent them."""

    parts: frozenset[str] = frozenset()  # the roles whose content it reads only as a list of parts
    no_developer: bool = False  # that role becomes system
    system: Literal["own", "first_user", "last_user"] = "own"  # the turn that holds the opening system messages
    one_system: bool = False  # those are joined
    later_system: Literal["own", "user", "result"] = "own"  # "result" joins one to a result just before it, if any
    join_turns: bool = False  # neighbours of one role are joined
    user_first: bool = False  # an empty user turn goes before an opening assistant turn
    answer_results: bool = False  # an empty assistant turn goes between results and a user turn
    no_empty_reply: bool = False  # an empty assistant turn gets a space
    documents_as_text: bool = False
    tools_as_text: bool = False
    tool_list: bool = False  # `tools` is a list even when there are none
    calls_as_text: bool = False
    results_as_text: bool = False
    arguments: Literal["any", "object", "text"] = "any"  # "any" is an object, or text if they are not one
    single_calls: bool = False  # each call gets a turn of its own
    preface: Literal["beside", "apart", "spliced"] = "beside"  # where the text that comes with calls goes
    thought_part: bool = False  # it reads a past thought only as a part of the content
    image_roles: frozenset[str] = frozenset()  # those in whose turns it writes a part of the type "image"
    image_text: str = ""  # what it writes for one, around an unnumbered mark. Other roles get that as text


class Turns:
    """Holds the `messages` and `tools` that a template is given for one conversation."""

    def __init__(self, conversation: Conversation, form: Form, style: Style) -> None:
        self._form, self._style = form, style
        self._prefaces: list[str] = []
        self._images: list[int] = []  # the numbers of those that are given as parts, in order
        self._written = 0  # how many calls have been written as text
        introduced = list(_in_order_of_calls(self._introduced(conversation)))
        messages = self._placed([self._as_text(message) for message in self._linked(introduced)])
        if style.channels:
            messages = list(_interleaved(messages))
        self.messages = [entry for message in self._alternating(messages) for entry in self._entries(message)]
        tools = [] if form.tools_as_text else list(map(_described, conversation.tools))
        self.tools = tools if tools or form.tool_list else None

    def number_images(self, prompt: str) -> str:
        """Numbers the marks that the template has written for image parts, which it cannot tell apart."""
        if not self._images:
            return prompt
        first, *rest = prompt.split(image_mark())
        if len(rest) != len(self._images):
            raise ValueError(f"it wrote {len(rest)} of {len(self._images)} images")
        return first + "".join(image_mark(number) + text for number, text in zip(self._images, rest, strict=True))

    def splice(self, prompt: str) -> str:
        """Puts each preface that the template has no place for where the model wrote it, just before its calls."""
        if not self._prefaces:
            return prompt
        text, *rest = _PLACES.split(prompt)
        pieces, waiting = [text], dict(enumerate(self._prefaces))
        for number, text in zip(rest[::2], rest[1::2], strict=True):
            if preface := waiting.pop(int(number), ""):  # a template may repeat the name with the call's result
                before, opener, call = pieces[-1].rpartition(self._style.openers[0])
                pieces[-1] = before + (opener and preface + opener) + call
            pieces.append(text)
        return "".join(pieces)

    def _linked(self, messages: list[Message]) -> Iterator[Message]:
        """Gives each call an id in the model's own form, and each result the id and name of its call."""
        style, calls, numbers = self._style, dict[str | None, ToolCall](), count()
        for message in messages:
            linked = []
            for call, number in zip(message.tool_calls, numbers, strict=False):
                linked.append(replace(call, id=style.head(call.name, number) if style.numbered else self._id(call.id)))
                calls[call.id] = linked[-1]
            if message.role != "tool":
                yield replace(message, tool_calls=tuple(linked))
            elif answered := calls.get(message.tool_call_id):  # OpenAI's clients omit the name
                yield replace(message, tool_call_id=answered.id, name=message.name or answered.name)
            else:
                yield replace(message, tool_call_id=self._id(message.tool_call_id or ""))

    def _introduced(self, conversation: Conversation) -> list[Message]:
        """Adds the tools and documents to the first message, since not every template takes a system message."""
        texts = [self._explained(conversation.tools)] if self._form.tools_as_text else []
        if self._form.documents_as_text and (documents := conversation.variables.get("documents")):
            texts.append(f"<documents>\n{json.dumps(documents, ensure_ascii=False)}\n</documents>")
        if conversation.variables.get("enable_thinking") is False:
            texts.append(self._style.silencer)
        first, *rest = conversation.messages
        texts.insert(len(texts) if first.role == "user" else 0, first.content)
        return [replace(first, content=_joined(texts)), *rest]

    def _explained(self, tools: tuple[Tool, ...]) -> str:
        listed = "\n".join(json.dumps(_described(tool), ensure_ascii=False) for tool in tools)
        example = listed and self._style.write([("NAME", {"ARGUMENT": "VALUE"})])
        return listed and _TOOLS_PROMPT.format(tools=listed, example=example)

    def _as_text(self, message: Message) -> Message:
        """Writes into a message's content whatever else it has that the template would not write."""
        if message.tools:
            message = replace(message, content=_joined([message.content, self._explained(message.tools)]), tools=())
        if message.role == "developer" and self._form.no_developer:
            return replace(message, role="system")
        if message.role == "tool" and self._form.results_as_text:
            return replace(message, content=f"<tool_response>\n{message.content}\n</tool_response>")
        if message.tool_calls and self._form.calls_as_text:
            calls = self._style.write([(call.name, _decoded(call)) for call in message.tool_calls], self._written)
            self._written += len(message.tool_calls)
            return replace(message, content=_joined([message.content, calls], "\n"), tool_calls=())
        return message

    def _placed(self, messages: list[Message]) -> list[Message]:
        """Finds a turn for each system message and each result."""
        form, opening = self._form, list(takewhile(lambda message: message.role in SYSTEM_ROLES, messages))
        turns: list[Message] = []
        for is_result, run in groupby(messages[len(opening) :], lambda message: message.role == "tool"):
            if is_result and form.results_as_text:
                turns.append(Message("user", _joined((result.content for result in run), "\n")))
            else:
                turns += run
        if form.later_system == "result":
            runs: list[list[Message]] = []
            for turn in turns:
                if turn.role in SYSTEM_ROLES and runs and runs[-1][0].role == "tool":
                    runs[-1].append(turn)
                else:
                    runs.append([turn])
            turns = list(map(_merged, runs))
        if form.later_system != "own":
            turns = [Message("user", turn.content) if turn.role in SYSTEM_ROLES else turn for turn in turns]
        if not opening or form.system == "own":
            return ([_merged(opening)] if opening and form.one_system else opening) + turns
        users = [index for index, turn in enumerate(turns) if turn.role == "user"]
        index, text = users[-1] if users and form.system == "last_user" else 0, _merged(opening).content
        if index not in users:
            return [Message("user", text), *turns]
        turns[index] = replace(turns[index], content=_joined([text, turns[index].content]))
        return turns

    def _alternating(self, messages: list[Message]) -> Iterator[Message]:
        """Makes users and the assistant take turns, as far as the template insists."""
        form, last = self._form, None
        for role, group in groupby(messages, lambda message: message.role):
            run = list(group)
            if form.user_first and role == "assistant" and last is None:
                yield Message("user", "")
            if form.answer_results and role == "user" and last == "tool":
                yield Message("assistant", "")
            yield from [_merged(run)] if form.join_turns and role in ("user", "assistant") else run
            last = last if role in SYSTEM_ROLES else role

    def _entries(self, message: Message) -> list[Json]:
        form, content, calls = self._form, message.content, list(map(self._call, message.tool_calls))
        if form.image_text and message.role not in form.image_roles:
            content = IMAGE_MARKS.sub(lambda mark: form.image_text.replace(image_mark(), mark[0]), content)
        if self._style.metadata and (calls or message.role == "tool"):
            return _with_metadata(message)
        entries: list[Json] = []
        if not calls or (content and form.preface == "apart"):
            entries.append({"content": content or " " * (form.no_empty_reply and message.role == "assistant")})
        elif content and form.preface == "spliced":
            calls[0]["function"]["name"] = f"{_PLACE}{len(self._prefaces)}_{calls[0]['function']['name']}"
            self._prefaces.append((self._style.preface or "{}").format(content))
        for group in [[call] for call in calls] if form.single_calls or not calls else [calls]:
            entries.append(
                {"content": content if form.preface == "beside" and not entries else "", "tool_calls": group}
            )
        for entry in entries:
            if message.role in form.image_roles and IMAGE_MARKS.search(entry["content"]):
                entry["content"] = list(self._with_images(entry["content"]))
            elif message.role in form.parts:
                entry["content"] = [{"type": "text", "text": entry["content"]}]
        if message.reasoning and form.thought_part:
            text = entries[0]["content"]
            parts = [{"type": "text", "text": text}] if isinstance(text, str) else text
            entries[0]["content"] = [{"type": "thinking", "thinking": message.reasoning}, *parts]
        elif message.reasoning:
            entries[0] |= dict.fromkeys(("reasoning", "reasoning_content", "thinking"), message.reasoning)
        shared, name = {"role": message.role}, message.name
        if message.role == "tool":
            shared["tool_call_id"] = message.tool_call_id or ""
        return [shared | entry | ({"name": name} if name else {}) for entry in entries]

    def _with_images(self, content: str) -> Iterator[Json]:
        for index, piece in enumerate(IMAGE_MARKS.split(content)):
            if index % 2:
                self._images.append(int(piece))
                yield {"type": "image"}
            elif piece:
                yield {"type": "text", "text": piece}

    def _call(self, call: ToolCall) -> Json:
        arguments = call.arguments or "{}" if self._form.arguments == "text" else _decoded(call)
        if self._form.arguments == "object" and not isinstance(arguments, dict):
            arguments = {"arguments": call.arguments}
        return {"id": call.id, "type": "function", "function": {"name": call.name, "arguments": arguments}}

    def _id(self, call_id: str) -> str:
        fits = not self._style.short_ids or _SHORT_ID.fullmatch(call_id)
        return call_id if fits else sha256(call_id.encode()).hexdigest()[:9]


def _joined(texts: Iterable[str], separator: str = "\n\n") -> str:
    return separator.join(filter(None, texts))


def _merged(run: list[Message]) -> Message:
    """Makes one message of several, in the first one's role."""
    return replace(
        run[0],
        content=_joined(message.content for message in run),
        reasoning=_joined(message.reasoning or "" for message in run),
        tool_calls=tuple(call for message in run for call in message.tool_calls),
    )


def _in_order_of_calls(messages: list[Message]) -> Iterator[Message]:
    """Sorts each run of results as their calls were made, since most templates show no id to match them by."""
    places: dict[str | None, int] = {}
    for is_result, group in groupby(messages, lambda message: message.role == "tool"):
        run = list(group)
        if not is_result:
            places = {call.id: place for place, call in enumerate(call for each in run for call in each.tool_calls)}
        elif all(result.tool_call_id in places for result in run):
            run.sort(key=lambda result: places[result.tool_call_id])
        yield from run


def _interleaved(messages: list[Message]) -> Iterator[Message]:
    """Puts each call in a turn of its own just before its result, since Harmony has one call at a time."""
    waiting: list[Message] = []
    for message in messages:
        ids = [turn.tool_calls[0].id for turn in waiting]
        if message.role != "tool":
            yield from waiting
            bare = Message("assistant", "")  # the first turn has the thought and the preface
            waiting = [replace(bare if i else message, tool_calls=(call,)) for i, call in enumerate(message.tool_calls)]
        elif message.tool_call_id in ids:
            answered = ids.index(message.tool_call_id) + 1
            yield from waiting[:answered]
            del waiting[:answered]
        if not message.tool_calls:
            yield message
    yield from waiting


def _with_metadata(message: Message) -> list[Json]:
    """Writes a result, or a turn with calls, as GLM-4-0414's template takes them."""
    if message.role == "tool":
        return [{"role": "observation", "content": message.content}]
    calls = [{"metadata": call.name, "content": call.arguments or "{}"} for call in message.tool_calls]
    return [{"role": "assistant"} | entry for entry in [{"content": message.content}] * bool(message.content) + calls]


def _described(tool: Tool) -> Json:
    function = {"name": tool.name, "description": tool.description, "parameters": tool.parameters}
    return {"type": "function", "function": function}


def _decoded(call: ToolCall) -> Json | str:
    """Returns a call's arguments as an object, with their keys in order. Any that are not one stay text."""
    try:
        value = msgspec.json.decode(call.arguments.strip() or "{}")
    except (msgspec.DecodeError, RecursionError):
        return call.arguments
    return {} if value is None else value if isinstance(value, dict | str) else call.arguments
