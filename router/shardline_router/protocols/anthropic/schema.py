"""Declares the bodies that Anthropic's clients send."""

from types import MappingProxyType
from typing import Annotated, Literal

from msgspec import Meta, Struct, field

from shardline_core.body import Shape
from shardline_core.errors import invalid
from shardline_router import limits
from shardline_router.protocols.chats import SampledBody, Stops, ToolName
from shardline_router.protocols.validation import Count, Json

NO_THREADS = "thread_unsupported_request"  # on this code, Anthropic's clients send the whole history instead
_SOURCE = "An image's has the type base64 and its data, or the type url and its url."
_SOURCE_EXAMPLE = {"type": "url", "url": "https://images.example.com/cat.jpg"}


class ToolDefinition(Shape, frozen=True, kw_only=True, forbid_unknown_fields=False):
    """Offers a tool. One with a type other than `custom` is Anthropic's own, and is left out."""

    most_in_list = limits.MAX_TOOLS

    type: str | None = None
    name: ToolName | None = None
    description: str | None = None
    input_schema: Json | None = None
    strict: bool | None = None
    defer_loading: bool | None = None


class ToolChange(Struct, frozen=True):
    """Names or defines a tool that a system message adds or removes."""

    name: str | None = None
    definition: ToolDefinition | None = None


class ResultBlock(Struct, frozen=True):
    """Represents a block that a tool's result may hold. Its type says which fields it has."""

    type: str
    text: str | None = None
    title: str | None = None
    context: str | None = None
    source: Annotated[str | Json | None, Meta(description=_SOURCE, examples=[_SOURCE_EXAMPLE])] = None
    content: "str | list[ResultBlock] | Json | None" = None
    tool_name: str | None = None


class ContentBlock(ResultBlock, frozen=True):
    """Represents a block of a message. Its type says which fields it has."""

    id: str | None = None
    name: str | None = None
    input: Json | None = None
    tool_use_id: str | None = None
    is_error: bool | None = None
    thinking: str | None = None
    signature: str | None = None
    tool: ToolChange | None = None


class InputMessage(Shape, frozen=True, kw_only=True, forbid_unknown_fields=False):
    """Represents one turn of the conversation."""

    unsupported = MappingProxyType({"tool_calls": ([],)})
    most_in_list = limits.MAX_MESSAGES

    role: Literal["user", "assistant", "system"]
    content: str | list[ContentBlock] | None = None


class MessagesToolChoice(Shape, frozen=True, kw_only=True):
    """Says which calls the reply may make."""

    type: Literal["auto", "any", "tool", "none"]
    name: str | None = None
    disable_parallel_tool_use: bool = False


class Thinking(Shape, frozen=True, kw_only=True):
    """Turns the model's reasoning on or off, if its chat template can."""

    ignored = ("budget_tokens",)

    type: Literal["enabled", "adaptive", "between_tools", "disabled"]
    display: Annotated[str | None, Meta(description="omitted leaves the reasoning in the signature alone.")] = None


class OutputFormat(Struct, frozen=True):
    """Asks for JSON that follows a schema."""

    type: Literal["json_schema"]
    schema: Json


class OutputConfig(Shape, frozen=True, kw_only=True):
    """Shapes the reply."""

    ignored = ("task_budget",)

    effort: str | None = None
    format: OutputFormat | None = None


class CountTokensBody(SampledBody, frozen=True, kw_only=True):
    """Asks how many tokens a conversation's prompt has."""

    unsupported = MappingProxyType({"container": (), "mcp_servers": ([],), "compaction": ()})
    ignored = (
        "metadata",
        "cache_control",
        "context_management",
        "service_tier",
        "speed",
        "inference_geo",
        "diagnostics",
        "betas",
    )
    synonyms = MappingProxyType(
        {"stop": "stop_sequences", "response_format": "output_config", "max_completion_tokens": "max_tokens"}
    )
    nested = MappingProxyType(
        {
            "messages": InputMessage,
            "tools": ToolDefinition,
            "tool_choice": MessagesToolChoice,
            "thinking": Thinking,
            "output_config": OutputConfig,
        }
    )

    messages: Annotated[list[InputMessage], Meta(min_length=1, max_length=limits.MAX_MESSAGES)]
    system: str | list[ResultBlock] = ""
    tools: Annotated[list[ToolDefinition], Meta(max_length=limits.MAX_TOOLS)] = field(default_factory=list)
    tool_choice: MessagesToolChoice = MessagesToolChoice(type="auto")
    thinking: Thinking | None = None
    output_config: OutputConfig = OutputConfig()
    output_format: Annotated[OutputFormat | None, Meta(description="The older name of output_config.format.")] = None
    stop_sequences: Stops = ()
    thread: Annotated[Json | None, Meta(description="Refused in a way that has clients go on without it.")] = None

    @classmethod
    def check_fields(cls, fields: Json) -> None:
        if "thread" in fields:
            raise invalid("thread", "thread is not supported. Leave it out, and send all the messages.", NO_THREADS)


class MessagesBody(CountTokensBody, frozen=True, kw_only=True):
    """Asks for the assistant's next message."""

    max_tokens: Annotated[Count, Meta(description="Cut to what the context leaves. 0 only fills the cache.")]
