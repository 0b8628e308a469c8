"""Translates a Responses body, with the stored items that precede it, into the router's `Request`."""

import msgspec
from msgspec import Struct, field
from msgspec.structs import replace

from shardline_core.errors import invalid, missing, quote
from shardline_core.tokenizer.conversation import Conversation, Message, Tool, ToolCall, ToolUse
from shardline_router.metrics.trace import ignore
from shardline_router.processing.request import ANY_OBJECT, Request, Structure
from shardline_router.protocols.chats import ImageList, Toolbox, effort_variables, joined, no_files, unpack_reasoning
from shardline_router.protocols.responses.schema import ChosenTool, Item, ItemPart, ResponsesBody, TextFormat
from shardline_router.protocols.responses.tools import FREE_TEXT, SEARCH, Callee, flat_name, flatten, is_hosted
from shardline_router.protocols.responses.truncation import TruncatedRequest
from shardline_router.protocols.validation import Json, unsupported

ENCRYPTED_REASONING = "reasoning.encrypted_content"
_LOGPROBS = "message.output_text.logprobs"
_TEXT_TYPES = ("input_text", "output_text", "text", "summary_text", "reasoning_text")
_CALLS = ("function_call", "custom_tool_call", "tool_search_call")
_OUTPUTS = ("function_call_output", "custom_tool_call_output", "tool_search_output")


def to_request(body: ResponsesBody, items: list[Item], lenient: bool) -> tuple[Request, dict[str, Callee]]:
    """Returns the request, and its tools by the names that the model calls. `items` ends with the body's own."""
    history = _History(body)
    for i, item in enumerate(items, len(body.items) - len(items)):
        history.add(item, f"input[{i}]" if i >= 0 else "previous_response_id")
    history.close_reply()
    if not items or not history.messages:
        raise invalid("input", "input has nothing for the model to read.", "missing_required_parameter")
    for name in body.include:
        if name not in (ENCRYPTED_REASONING, _LOGPROBS):
            ignore(f"include.{name}")
    tools, use = tuple(history.tools.listed), _use(body, history.tools)
    variables = effort_variables(body.reasoning.effort) | body.chat_template_kwargs
    chat = Conversation(
        tuple(history.messages), tools=tools, use=use, variables=variables, images=history.images.images
    )
    logprobs = body.top_logprobs if body.top_logprobs or _LOGPROBS in body.include else None
    request = replace(
        body.request(chat, TruncatedRequest if body.truncation == "auto" else Request, logprobs),
        default_max_tokens=body.max_output_tokens,
        stop=tuple(filter(None, (body.stop,) if isinstance(body.stop, str) else body.stop)),
        structure=_structure(body.text.format, lenient),
        prompt_param="input",
        max_tokens_param="max_output_tokens",
    )
    return request, history.callees


def _structure(form: TextFormat, lenient: bool) -> Structure | None:
    if form.type == "text":
        return None
    if form.type == "json_schema" and form.schema is None:
        raise missing("text.format.schema")
    source = ANY_OBJECT if form.schema is None else msgspec.json.encode(form.schema).decode()
    return Structure("schema", source, "text.format", bool(form.strict) or not lenient)


def _use(body: ResponsesBody, tools: Toolbox) -> ToolUse | None:
    choice, single = body.tool_choice, not body.parallel_tool_calls
    if isinstance(choice, str):
        return None if choice == "none" else tools.use(choice == "required", single)
    if choice.type != "allowed_tools":
        return tools.use(True, True, [_chosen(choice, "tool_choice")])
    if choice.tools is None:
        raise missing("tool_choice.tools")
    names = [_chosen(each, f"tool_choice.tools[{i}]") for i, each in enumerate(choice.tools)]
    return tools.use(choice.mode == "required", single, names)


def _chosen(tool: ChosenTool, param: str) -> str:
    if tool.type == SEARCH:
        return SEARCH
    if tool.type not in ("function", "custom"):
        raise unsupported(f"{param}.type", f"{param} can name a function or a custom tool; got {quote(tool.type)}.")
    if not tool.name:
        raise missing(f"{param}.name")
    return flat_name(tool.name, tool.namespace)


class _Reply(Struct):
    """Gathers the items of one of the assistant's replies."""

    thoughts: list[str] = field(default_factory=list)
    texts: list[str] = field(default_factory=list)
    calls: list[ToolCall] = field(default_factory=list)


class _History:
    """Turns items into messages. The items of one reply become one message, as a chat completion has it."""

    def __init__(self, body: ResponsesBody) -> None:
        self.messages = [Message("system", body.instructions)] if body.instructions else []
        self.tools, self.images = Toolbox(), ImageList()
        self.callees: dict[str, Callee] = {}
        self._reply: _Reply | None = None
        self._begun = False  # whether any message is more than instructions
        self._searches = False  # whether the client can load a deferred tool
        self._declare(Item(tools=body.tools), "tools")

    def add(self, item: Item, param: str) -> None:
        kind = item.kind
        if kind == "message":
            self._add_message(item, param)
        elif kind == "agent_message":
            sender = f"Message from {item.author}:\n" if item.author else ""
            self._append(Message("user", sender + self._content(item.content, f"{param}.content")))
        elif kind == "reasoning":
            text = _text(item.content, f"{param}.content") or unpack_reasoning(item.encrypted_content)
            self._open_reply().thoughts.append(text or _text(item.summary, f"{param}.summary"))
        elif kind in _CALLS:
            self._open_reply(calling=True).calls.append(_call(item, param))
        elif kind in _OUTPUTS:
            self._add_output(item, param)
        elif kind == "additional_tools":
            if not self._begun:
                self._declare(item, f"{param}.tools")
            elif tools := self._load(item, param):
                self._append(Message("developer", "", tools=tools))
        elif kind.endswith(("_call", "_call_output")) and not kind.startswith(("function", "custom", "tool")):
            ignore(f"input.{kind}")  # what a hosted tool did
        else:
            raise unsupported(f"{param}.type", f"{param} has the type {quote(kind)}, which is not supported.")

    def _declare(self, item: Item, param: str) -> None:
        """Adds tools to the head of the prompt."""
        self._searches |= any(tool.type == SEARCH and not is_hosted(tool) for tool in item.tools or ())
        for callee in flatten(item.tools or [], param):
            self.tools.declare(callee.tool, callee.deferred and self._searches)
            self.callees[callee.tool.name] = callee

    def _load(self, item: Item, param: str) -> tuple[Tool, ...]:
        callees = list(flatten(item.tools or [], f"{param}.tools"))
        self.callees |= {callee.tool.name: callee for callee in callees}
        return self.tools.load(callee.tool for callee in callees)

    def _add_message(self, item: Item, param: str) -> None:
        if item.role is None or (item.content is None and item.role != "assistant"):
            raise missing(f"{param}.content" if item.role else f"{param}.role")
        text = self._content(item.content, f"{param}.content")
        if item.role == "assistant":
            self._open_reply().texts.append(text)
        else:
            self._append(Message(item.role, text))

    def _add_output(self, item: Item, param: str) -> None:
        if item.kind == "tool_search_output":
            text = f"Found: {', '.join(tool.name or tool.type for tool in item.tools or ()) or 'nothing'}."
        elif item.output is None:
            raise missing(f"{param}.output")
        elif isinstance(item.output, dict):
            text = _json(item.output)
        else:
            text = self._content(item.output, f"{param}.output")
        self._append(Message("tool", text, tool_call_id=item.call_id, tools=self._load(item, param)))

    def _content(self, content: str | list[ItemPart] | None, param: str) -> str:
        """Returns content as text, with a mark for each image."""
        if isinstance(content, str):
            return content
        parts = []
        for i, part in enumerate(content or ()):
            if part.type != "input_image":
                parts.append(_part(part, f"{param}[{i}]"))
            elif part.file_id and not part.image_url:
                raise no_files(f"{param}[{i}].file_id")
            else:
                parts.append(self.images.add(f"{param}[{i}]", "image_url", part.image_url, part.detail))
        return joined(parts)

    def _open_reply(self, calling: bool = False) -> _Reply:
        """Returns the assistant's reply so far. If that is a whole answer, anything but a call begins another."""
        if self._reply and self._reply.texts and not self._reply.calls and not calling:
            self.close_reply()
        self._reply, self._begun = self._reply or _Reply(), True
        return self._reply

    def close_reply(self) -> None:
        if reply := self._reply:
            text, reasoning = "\n".join(filter(None, reply.texts)), "\n".join(filter(None, reply.thoughts))
            self.messages.append(Message("assistant", text, reasoning=reasoning or None, tool_calls=tuple(reply.calls)))
        self._reply = None

    def _append(self, message: Message) -> None:
        self.close_reply()
        self.messages.append(message)
        self._begun |= message.role not in ("system", "developer")


def _call(item: Item, param: str) -> ToolCall:
    if not (name := SEARCH if item.kind == "tool_search_call" else item.name):
        raise missing(f"{param}.name")
    arguments = {FREE_TEXT: item.input or ""} if item.kind == "custom_tool_call" else item.arguments or "{}"
    text = arguments if isinstance(arguments, str) else _json(arguments)
    return ToolCall(item.call_id or "", flat_name(name, item.namespace), text)


def _json(value: Json) -> str:
    return msgspec.json.encode(value).decode()


def _text(content: str | list[ItemPart] | None, param: str) -> str:
    if isinstance(content, str):
        return content
    return "\n".join(_part(part, f"{param}[{i}]") for i, part in enumerate(content or ()))


def _part(part: ItemPart, param: str) -> str:
    if part.type == "refusal":
        return part.refusal or ""
    if part.type == "encrypted_content":  # what one agent wrote to another, which only OpenAI's server encrypts
        return part.encrypted_content or ""
    if part.type not in _TEXT_TYPES:
        message = f"Content of type {quote(part.type)} is not supported here; a message takes text and input_image."
        raise unsupported(f"{param}.type", message)
    if part.text is None:
        raise missing(f"{param}.text")
    return part.text
