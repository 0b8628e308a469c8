"""Translates OpenAI's bodies into the router's `Request`."""

import re
from typing import Any, cast

import msgspec
from msgspec.structs import replace

from shardline_core.errors import invalid, missing, quote
from shardline_core.messages import Sampling
from shardline_core.tokenizer.conversation import Conversation, Message, Tool, ToolCall, ToolUse
from shardline_router.processing.request import ANY_OBJECT, Prompt, Request, Shown, Structure
from shardline_router.protocols.chats import NO_PARAMETERS, ImageList, effort_variables, joined
from shardline_router.protocols.openai.schema import (
    ChatBody,
    ChatMessage,
    CompletionBody,
    ContentPart,
    Function,
    GenerationBody,
    ImageUrl,
    MessageToolCall,
    ResponseFormat,
    TokenizeBody,
    ToolChoice,
)
from shardline_router.protocols.validation import check_seed, unsupported

_COMPLETION_TOKENS = 16  # OpenAI's default
_TOKEN_ID = re.compile(r"-?[0-9]{1,18}")
_ROLES = ("system", "developer", "user", "assistant", "tool", "function")
_TEXT_TYPES = ("text", "input_text", "output_text")
_IMAGE_TYPES = ("image_url", "input_image", "image", "image_pil")


def to_request(body: CompletionBody | ChatBody, lenient: bool = True) -> Request:
    """Translates a validated completion or chat body. Raises ApiError if its fields contradict each other."""
    if isinstance(body, CompletionBody):
        request = replace(_request(body, _prompts(body.prompt), lenient), echo=body.echo)
        if body.max_tokens == -1:
            return request
        return replace(request, max_tokens=body.max_tokens, default_max_tokens=_COMPLETION_TOKENS)
    if body.top_logprobs and not body.logprobs:
        raise invalid("top_logprobs", f"top_logprobs is {body.top_logprobs}, which needs logprobs to be true.")
    limits = {"max_completion_tokens": body.max_completion_tokens, "max_tokens": body.max_tokens}
    for param, limit in limits.items():
        if limit == 0:
            raise invalid(param, f"{param} must be -1, or 1 or more; got 0.")
    param = "max_completion_tokens" if body.max_completion_tokens else "max_tokens"
    request = _request(body, (_chat_conversation(body),), lenient)
    return replace(
        request,
        shown=replace(request.shown, reasoning=body.include_reasoning),
        max_tokens=None if limits[param] == -1 else limits[param],
        prompt_param="messages",
        max_tokens_param=param,
    )


def _request(body: CompletionBody | ChatBody, prompts: tuple[Prompt, ...], lenient: bool) -> Request:
    if body.best_of not in (None, body.n):
        message = f"best_of is supported only when it equals n, {body.n}; got {quote(body.best_of)}."
        raise unsupported("best_of", message)
    check_seed(body.seed, "seed")
    if body.truncate_prompt_tokens == 0:
        raise invalid("truncate_prompt_tokens", "truncate_prompt_tokens must be -1, or 1 or more; got 0.")
    stop = (body.stop,) if isinstance(body.stop, str) else body.stop
    return Request(
        prompts=prompts,
        choices=body.n,
        sampling=Sampling(
            max_tokens=0,
            min_tokens=body.min_tokens,
            logit_bias=_logit_bias(body.logit_bias),
            stop_tokens=body.stop_token_ids,
            allowed_tokens=body.allowed_token_ids or (),
            logprobs=body.top_tokens
            if body.prompt_logprobs is None
            else max(body.top_tokens or 0, body.prompt_logprobs),
            score_prompt=body.prompt_logprobs is not None,
        ),
        logprobs_mode=body.logprobs_mode,
        seed=body.seed,
        stop=tuple(text for text in stop if text),
        bad_words=tuple(word for word in body.bad_words if word),
        structure=_structure(body, lenient),
        prediction=_predicted(body.prediction.content) if body.prediction else "",
        ignore_eos=body.ignore_eos,
        cache_salt=body.cache_salt,
        priority=body.priority,
        add_special_tokens=body.add_special_tokens,
        truncation=body.truncate_prompt_tokens,
        shown=Shown(stop=body.include_stop_str_in_output, special_tokens=not body.skip_special_tokens),
    ).tuned(body)


def _prompts(prompt: str | list[int | str | list[int]]) -> tuple[Prompt, ...]:
    if isinstance(prompt, str):
        return (prompt,)
    kinds = set(map(type, prompt))
    if len(kinds) > 1:
        raise invalid(
            "prompt",
            f"prompt must be a string, or an array of only strings, only token ids or only arrays of token ids; "
            f"got {quote(prompt)}.",
            "invalid_type",
        )
    return (cast(list[int], prompt),) if kinds == {int} else tuple(cast(list[Prompt], prompt))


def _predicted(content: str | list[ContentPart]) -> str:
    return content if isinstance(content, str) else "".join(part.text or "" for part in content)


def _logit_bias(biases: dict[str, float]) -> tuple[tuple[int, float], ...]:
    for key in biases:
        if not _TOKEN_ID.fullmatch(key):
            raise invalid("logit_bias", f"The keys of logit_bias must be token ids; got {quote(key)}.")
    return tuple({int(key): bias for key, bias in biases.items()}.items())


def _schema(form: ResponseFormat | None) -> Any:
    if form is None or form.type == "text":
        return None
    schema = form.json_schema.schema if form.json_schema else form.schema
    if schema is None and form.type == "json_schema":
        raise missing("response_format.json_schema")
    return ANY_OBJECT if schema is None else schema


def _structure(body: GenerationBody, lenient: bool) -> Structure | None:
    """Returns the structured output that the body asks for, under any of its names."""
    outputs = body.structured_outputs
    ways: list[tuple[str, Any, Any]] = [
        ("response_format", "schema", _schema(body.response_format)),
        ("structured_outputs.json", "schema", outputs.json),
        ("structured_outputs.json_object", "schema", ANY_OBJECT if outputs.json_object else None),
        ("structured_outputs.regex", "regex", outputs.regex),
        ("structured_outputs.choice", "choice", outputs.choice),
        ("structured_outputs.grammar", "grammar", outputs.grammar),
        ("guided_json", "schema", body.guided_json),
        ("guided_regex", "regex", body.guided_regex),
        ("guided_choice", "choice", body.guided_choice),
        ("guided_grammar", "grammar", body.guided_grammar),
    ]
    named = body.response_format and body.response_format.json_schema
    strict = not lenient or bool(named and named.strict)
    asked = [
        Structure(kind, value if isinstance(value, str) else msgspec.json.encode(value).decode(), param, strict)
        for param, kind, value in ways
        if value is not None
    ]
    if len(asked) > 1:
        raise invalid(asked[1].param, f"A reply can follow one structure; got {asked[0].param} and {asked[1].param}.")
    return asked[0] if asked else None


def conversation(body: ChatBody | TokenizeBody) -> Conversation:
    """Translates a body's messages and tools into what the chat template takes."""
    if body.continue_final_message and body.add_generation_prompt:
        raise invalid("continue_final_message", "continue_final_message needs add_generation_prompt to be false.")
    images = ImageList()
    return Conversation(
        _messages(body.messages or [], images),
        add_generation_prompt=body.add_generation_prompt is not False and not body.continue_final_message,
        continue_final_message=body.continue_final_message,
        tools=_tools([tool.function for tool in body.tools], "tools[{}].function"),
        variables=body.chat_template_kwargs,
        images=images.images,
    )


def _chat_conversation(body: ChatBody) -> Conversation:
    chat = conversation(body)
    if body.functions:
        body, chat = _from_functions(body, chat)
    elif not isinstance(body.function_call, str):
        raise invalid("function_call", "function_call names a function, but functions is empty.")
    variables: dict[str, Any] = {"documents": body.documents} if body.documents else {}
    variables |= effort_variables(body.reasoning_effort)
    use = _use(body, chat.tools)
    tools = chat.tools if use else ()  # a model that is told of no tools calls none
    return replace(chat, use=use, tools=tools, variables=variables | chat.variables)


def _from_functions(body: ChatBody, chat: Conversation) -> tuple[ChatBody, Conversation]:
    """Rewrites the older `functions` and `function_call` as tools and a tool_choice."""
    if body.tools:
        raise invalid("functions", "Send either tools or functions.")
    tools, call = _tools(body.functions, "functions[{}]"), body.function_call
    if not isinstance(call, str) and all(tool.name != call.name for tool in tools):
        raise invalid("function_call", f"function_call names {quote(call.name)}, which is not among the functions.")
    choice = call if isinstance(call, str) else ToolChoice(function=call)
    return replace(body, tool_choice=choice, parallel_tool_calls=False), replace(chat, tools=tools)


def _tools(functions: list[Function], place: str) -> tuple[Tool, ...]:
    named: dict[str, Tool] = {}
    for i, function in enumerate(functions):
        if function.name in named:
            raise invalid(f"{place.format(i)}.name", f"Two tools are named {quote(function.name)}.")
        parameters = function.parameters or NO_PARAMETERS
        param = f"{place.format(i)}.parameters"
        named[function.name] = Tool(function.name, function.description or "", parameters, bool(function.strict), param)
    return tuple(named.values())


def _use(body: ChatBody, tools: tuple[Tool, ...]) -> ToolUse | None:
    """Works out which calls the reply may make, from tool_choice and parallel_tool_calls."""
    choice, single = body.tool_choice, not body.parallel_tool_calls
    if choice == "none" or (choice == "auto" and not tools):
        return None
    if not tools:
        raise invalid("tool_choice", "tool_choice asks for a tool, but tools is empty.")
    if isinstance(choice, str):
        return ToolUse(tools, choice == "required", single)
    if choice.type == "function" and choice.function:
        names, required, single = {choice.function.name}, True, True
    elif choice.type == "allowed_tools" and (allowed := choice.allowed_tools):
        names, required = {tool.function.name for tool in allowed.tools}, allowed.mode == "required"
    else:
        raise missing(f"tool_choice.{choice.type}")
    if unknown := names - {tool.name for tool in tools}:
        raise invalid("tool_choice", f"tool_choice names {quote(min(unknown))}, which is not among the tools.")
    return ToolUse(tuple(tool for tool in tools if tool.name in names), required, single)


def _messages(messages: list[ChatMessage], images: ImageList) -> tuple[Message, ...]:
    """Translates a history. The older `function_call` has no id, which templates need, so its place gives it one."""
    translated, call_id = [], None
    for i, message in enumerate(messages):
        if message.function_call and not message.tool_calls:
            call_id = f"call{i:05}"
            message = replace(message, tool_calls=[MessageToolCall(message.function_call, call_id)])
        elif message.role == "function":
            message = replace(message, role="tool", tool_call_id=call_id)
        translated.append(_message(message, f"messages[{i}]", images))
    return tuple(translated)


def _message(message: ChatMessage, param: str, images: ImageList) -> Message:
    role, content = message.role, message.content
    if role not in _ROLES:
        raise invalid(f"{param}.role", f"{param}.role must be one of {', '.join(_ROLES)}; got {quote(role)}.")
    if message.tool_calls and role != "assistant":
        raise invalid(f"{param}.tool_calls", f"Only an assistant's message has tool_calls; {param} is a {role}'s.")
    if isinstance(content, list):
        content = joined(_part(part, f"{param}.content[{i}]", images) for i, part in enumerate(content))
    elif content is None:
        if role not in ("assistant", "tool"):
            raise missing(f"{param}.content")
        content = message.refusal or ""
    reasoning, calls = message.reasoning or message.reasoning_content, tuple(map(_call, message.tool_calls))
    return Message(role, content, message.name, reasoning, calls, message.tool_call_id)


def _call(call: MessageToolCall) -> ToolCall:
    arguments = call.function.arguments or "{}"
    text = arguments if isinstance(arguments, str) else msgspec.json.encode(arguments).decode()
    return ToolCall(call.id or "", call.function.name, text)


def _part(part: str | ContentPart, param: str, images: ImageList) -> str:
    """Returns a part's text, or the mark of its image."""
    if isinstance(part, str):
        return part
    if part.type == "refusal":
        return part.refusal or ""
    if part.type in _IMAGE_TYPES:
        if isinstance(given := part.image or part.url or part.image_pil or part.image_url, ImageUrl):
            return images.add(param, "image_url.url", given.url, given.detail)
        return images.add(param, "image_url", given)
    if part.type not in _TEXT_TYPES:
        message = f"Content of type {quote(part.type)} is not supported; only text and image_url are."
        raise unsupported(f"{param}.type", message)
    if part.text is None:
        raise missing(f"{param}.text")
    return part.text
