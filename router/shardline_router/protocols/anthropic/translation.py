"""Translates Anthropic's bodies into the router's `Request`."""

import re
from collections.abc import Sequence
from itertools import groupby

import msgspec
from msgspec.structs import replace

from shardline_core.errors import invalid, missing, quote
from shardline_core.tokenizer.conversation import Conversation, Message, Tool, ToolCall
from shardline_router.metrics.trace import ignore
from shardline_router.processing.request import Request, Structure
from shardline_router.protocols.anthropic.schema import (
    ContentBlock,
    CountTokensBody,
    MessagesBody,
    ResultBlock,
    ToolDefinition,
)
from shardline_router.protocols.chats import (
    NO_PARAMETERS,
    ImageList,
    Toolbox,
    effort_variables,
    joined,
    no_files,
    unpack_reasoning,
)
from shardline_router.protocols.validation import unsupported

# Claude Code puts this line first and changes it between requests, so no prefix would ever be cached.
_BILLING_LINE = re.compile(r"\Ax-anthropic-billing-header.*\n*")
_SERVER_BLOCKS = ("redacted_thinking", "_tool_use", "_tool_result")  # the endings of types that only Anthropic can read
_ROLE_OF = {"tool_use": "assistant", "thinking": "assistant", "tool_result": "user"}


def to_request(body: CountTokensBody) -> Request:
    """Translates a validated body. Raises ApiError if it cannot be served."""
    form = body.output_config.format or body.output_format
    param = "output_config.format" if body.output_config.format else "output_format"
    limit = body.max_tokens if isinstance(body, MessagesBody) else None
    return replace(
        body.request(_conversation(body)),
        max_tokens=0 if limit == 0 else None,
        default_max_tokens=limit,  # agents ask for more than a small context has
        stop=tuple(filter(None, body.stop_sequences)),
        structure=Structure("schema", msgspec.json.encode(form.schema).decode(), param) if form else None,
        prompt_param="messages",
    )


def _conversation(body: CountTokensBody) -> Conversation:
    choice, history = body.tool_choice, _History(body)
    messages = history.messages
    if messages and messages[-1] == Message("assistant", ""):
        messages.pop()
    if not messages:
        raise invalid("messages", "messages has nothing for the model to read.")
    if choice.type == "tool" and not choice.name:
        raise missing("tool_choice.name")
    names = [choice.name] if choice.type == "tool" and choice.name else []
    single = choice.disable_parallel_tool_use or bool(names)
    use = None if choice.type == "none" else history.tools.use(choice.type != "auto", single, names)
    variables = effort_variables(body.output_config.effort)
    if body.thinking:
        variables["enable_thinking"] = body.thinking.type != "disabled"
    prefill = messages[-1].role == "assistant" and bool(messages[-1].content) and not messages[-1].tool_calls
    return Conversation(
        tuple(messages),
        add_generation_prompt=not prefill,
        continue_final_message=prefill,
        tools=tuple(history.tools.listed),
        use=use,
        variables=variables | body.chat_template_kwargs,
        images=history.images.images,
    )


class _History:
    """Turns a body's system prompt, tools and turns into messages. Each message stays where the client put it."""

    def __init__(self, body: CountTokensBody) -> None:
        self.messages: list[Message] = []
        self.tools, self.images = Toolbox(), ImageList()
        # A search that Anthropic's server would run cannot load anything here, so then no tool is deferred.
        defers = not any((each.type or "").startswith("tool_search") for each in body.tools)
        for i, each in enumerate(body.tools):
            if tool := _tool(each, f"tools[{i}]"):
                self.tools.declare(tool, defers and bool(each.defer_loading))
        self._add_system(_blocks(body.system, "system"))
        for role, turns in groupby(enumerate(body.messages), lambda turn: turn[1].role):
            parts = [_blocks(turn.content, f"messages[{i}].content", role) for i, turn in turns]
            if role == "assistant":  # clients keep the blocks of one reply as several messages
                self._add_assistant([block for blocks in parts for block in blocks])
            for blocks in parts:
                if role == "user":
                    self._add_user(blocks)
                elif role == "system":
                    self._add_system(blocks)

    def _add_system(self, blocks: Sequence[tuple[ResultBlock, str]]) -> None:
        texts, added = [], list[Tool]()
        for block, param in blocks:
            change = block.tool if isinstance(block, ContentBlock) else None
            if block.type == "tool_addition" and change:
                defined = change.definition and _tool(change.definition, f"{param}.tool.definition")
                added += self.tools.load([defined]) if defined else self._load(change.name)
            elif block.type == "tool_removal" and change and change.name:
                self.tools.remove(change.name)
                texts.append(f"The tool {change.name} is no longer available.")
            else:
                texts.append(_BILLING_LINE.sub("", self._part(block, param)))
        if any(texts) or added:
            self.messages.append(Message("system", joined(filter(None, texts)), tools=tuple(added)))

    def _add_user(self, blocks: Sequence[tuple[ResultBlock, str]]) -> None:
        texts = []
        for block, param in blocks:
            if isinstance(block, ContentBlock) and block.type == "tool_result":
                self._add_result(block, param)
            else:
                texts.append(self._part(block, param))
        if texts:
            self.messages.append(Message("user", joined(texts)))

    def _add_result(self, result: ContentBlock, param: str) -> None:
        if result.tool_use_id is None:
            raise missing(f"{param}.tool_use_id")
        texts, loaded = [], list[Tool]()
        for block, place in _blocks(_content(result, param), f"{param}.content"):
            if block.type == "tool_reference":
                loaded += self._load(block.tool_name)
                texts.append(f"Found the tool {block.tool_name}.")
            else:
                texts.append(self._part(block, place))
        text = ("Error: " if result.is_error else "") + joined(texts)
        self.messages.append(Message("tool", text, tool_call_id=result.tool_use_id, tools=tuple(loaded)))

    def _add_assistant(self, blocks: Sequence[tuple[ResultBlock, str]]) -> None:
        texts, thoughts, calls = [], [], []
        for block, param in blocks:
            if isinstance(block, ContentBlock) and block.type == "thinking":
                thoughts.append(block.thinking or unpack_reasoning(block.signature))
            elif isinstance(block, ContentBlock) and block.type == "tool_use":
                if not block.name:
                    raise missing(f"{param}.name")
                calls.append(ToolCall(block.id or "", block.name, msgspec.json.encode(block.input or {}).decode()))
            elif block.type.endswith(_SERVER_BLOCKS):
                ignore(f"messages.content.{block.type}")
            else:
                texts.append(self._part(block, param))
        reasoning = "\n".join(filter(None, thoughts)) or None
        self.messages.append(Message("assistant", joined(texts), reasoning=reasoning, tool_calls=tuple(calls)))

    def _part(self, block: ResultBlock, param: str) -> str:
        """Returns a block's text, or the mark of its image."""
        if block.type != "image":
            return _text(block, param)
        source = block.source if isinstance(block.source, dict) else {}
        if (kind := source.get("type")) == "file":
            raise no_files(f"{param}.source.file_id")
        if kind not in ("base64", "url"):
            message = f"{param}.source must be an object of the type base64 or url; got {quote(kind or block.source)}."
            raise invalid(f"{param}.source", message)
        if not isinstance(url := source.get(field := "data" if kind == "base64" else "url"), str):
            url = None
        elif kind == "base64" and not url.startswith("data:"):
            url = f"data:;base64,{url}"
        return self.images.add(param, f"source.{field}", url)

    def _load(self, name: str | None) -> tuple[Tool, ...]:
        return self.tools.load([self.tools.known[name]]) if name and name in self.tools.known else ()


def _tool(tool: ToolDefinition, param: str) -> Tool | None:
    if tool.type == "function":
        raise invalid(f"{param}.type", f"{param} is in OpenAI's form. Give it a name and an input_schema, and no type.")
    if tool.type not in (None, "custom") and tool.input_schema is None:
        ignore(f"tools.{tool.type}")
        return None
    if tool.name is None or tool.input_schema is None:
        raise missing(f"{param}.input_schema" if tool.name else f"{param}.name")
    schema = tool.input_schema or NO_PARAMETERS
    return Tool(tool.name, tool.description or "", schema, bool(tool.strict), f"{param}.input_schema")


def _blocks(content: str | Sequence[ResultBlock] | None, param: str, role: str = "") -> list[tuple[ResultBlock, str]]:
    """Returns content as blocks, each with its place in the body."""
    if content is None and role == "user":
        raise missing(param)
    if isinstance(content, str):
        return [(ResultBlock("text", content), param)]
    placed = [(block, f"{param}[{i}]") for i, block in enumerate(content or ())]
    for block, place in placed:
        if (owner := _ROLE_OF.get(block.type, role)) != role:
            raise invalid(
                f"{place}.type", f"{place} is a {block.type} block, which needs a message of the role {owner}."
            )
    return placed


def _content(block: ResultBlock, param: str) -> str | list[ResultBlock] | None:
    if isinstance(block.content, dict):
        message = f"{param}.content must be a string or an array of blocks; got {quote(block.content)}."
        raise invalid(f"{param}.content", message, "invalid_type")
    return block.content


def _text(block: ResultBlock, param: str) -> str:
    source = block.source
    if block.type == "text":
        if block.text is None:
            raise missing(f"{param}.text")
        return block.text
    if block.type == "document" and isinstance(source, dict) and source.get("type") == "text":
        return "\n".join(filter(None, [block.title, block.context, str(source.get("data") or "")]))
    if block.type == "search_result":
        texts = [_text(*inner) for inner in _blocks(_content(block, param), f"{param}.content")]
        return "\n".join(filter(None, [block.title, str(source or ""), *texts]))
    raise unsupported(
        f"{param}.type", f"{param} has the type {quote(block.type)}, which is not supported; only text and images are."
    )
