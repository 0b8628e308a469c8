"""Declares the body of a Responses request, and the items that it and the store hold."""

from types import MappingProxyType
from typing import Annotated, Any, Literal

from msgspec import Meta, Struct, field

from shardline_core.body import Shape
from shardline_router import limits
from shardline_router.protocols.chats import SampledBody, Stops, ToolName
from shardline_router.protocols.validation import Json, Positive, StopString


class CustomFormat(Struct, frozen=True, omit_defaults=True):
    """Describes the free text that a custom tool takes."""

    type: Literal["text", "grammar"]
    syntax: Literal["lark", "regex"] | None = None
    definition: str | None = None


class ResponseTool(Shape, frozen=True, kw_only=True, omit_defaults=True, forbid_unknown_fields=False):
    """Offers a function, a custom tool, a namespace of them, or a client's tool search. Any other type is left out."""

    unsupported = MappingProxyType({"input_schema": ()})
    most_in_list = limits.MAX_TOOLS

    type: str
    name: ToolName | None = None
    description: str | None = None
    parameters: Json | None = None
    strict: bool | None = None
    format: CustomFormat | None = None
    tools: "list[ResponseTool] | None" = None
    defer_loading: bool | None = None
    execution: str | None = None


class ItemPart(Struct, frozen=True, omit_defaults=True):
    """Represents one part of an item's content, which is a text or an image."""

    type: str
    text: str | None = None
    refusal: str | None = None
    encrypted_content: str | None = None
    image_url: Annotated[str | None, Meta(description="A data: URL, or a URL at one of --allowed-media-domains.")] = (
        None
    )
    file_id: Annotated[str | None, Meta(description="Refused.")] = None
    detail: Annotated[str | None, Meta(description="Has no effect.")] = None


class Item(Shape, frozen=True, kw_only=True, omit_defaults=True, forbid_unknown_fields=False):
    """Represents a message, reasoning, a call, a call's output, or more tools. Its type says which fields it has."""

    unsupported = MappingProxyType({"tool_calls": ([],)})
    most_in_list = limits.MAX_MESSAGES

    type: str | None = None
    id: str | None = None
    status: str | None = None
    role: Literal["user", "assistant", "system", "developer"] | None = None
    content: str | list[ItemPart] | None = None
    summary: list[ItemPart] | None = None
    encrypted_content: str | None = None
    call_id: str | None = None
    name: str | None = None
    namespace: str | None = None
    arguments: str | Json | None = None
    input: str | None = None
    output: str | list[ItemPart] | Json | None = None
    tools: list[ResponseTool] | None = None
    execution: str | None = None
    author: str | None = None
    recipient: str | None = None

    @property
    def kind(self) -> str:
        """Gives the type, which a message and a reference may leave out."""
        return self.type or ("item_reference" if self.id and self.role is None and self.content is None else "message")


class ChosenTool(Struct, frozen=True, omit_defaults=True):
    """Names one tool."""

    type: str
    name: str | None = None
    namespace: str | None = None


class ResponseToolChoice(ChosenTool, frozen=True):
    """Names the tool that must be called, or with the type allowed_tools, those that may be."""

    mode: Literal["auto", "required"] | None = None
    tools: Annotated[list[ChosenTool], Meta(min_length=1, max_length=limits.MAX_TOOLS)] | None = None


class TextFormat(Struct, frozen=True, omit_defaults=True):
    """Asks for text, any JSON object, or JSON that follows a schema."""

    type: Literal["text", "json_object", "json_schema"]
    name: str | None = None
    description: str | None = None
    schema: Json | None = None
    strict: bool | None = None


class TextOptions(Shape, frozen=True, kw_only=True):
    """Shapes the reply's text."""

    ignored = ("verbosity",)

    format: TextFormat = TextFormat("text")


class ReasoningOptions(Shape, frozen=True, kw_only=True):
    """Passes a reasoning effort to the chat template. `none` turns thinking off."""

    ignored = ("summary", "generate_summary", "context", "mode")

    effort: str | None = None


class ResponsesBody(SampledBody, frozen=True, kw_only=True):
    """Asks for the model's next items."""

    unsupported = MappingProxyType({"background": (False,), "conversation": (), "prompt": (), "moderation": ()})
    ignored = (
        "client_metadata",
        "context_management",
        "max_tool_calls",
        "prompt_cache_key",
        "prompt_cache_options",
        "prompt_cache_retention",
        "safety_identifier",
        "service_tier",
        "stream_options",
        "user",
    )
    synonyms = MappingProxyType(
        {
            "messages": "input",
            "system": "instructions",
            "max_tokens": "max_output_tokens",
            "max_completion_tokens": "max_output_tokens",
            "response_format": "text",
            "reasoning_effort": "reasoning",
        }
    )
    nested = MappingProxyType(
        {"input": Item, "tools": ResponseTool, "text": TextOptions, "reasoning": ReasoningOptions}
    )

    input: str | Annotated[list[Item], Meta(max_length=limits.MAX_MESSAGES)] = field(default_factory=list)
    instructions: str | None = None
    previous_response_id: str | None = None
    store: bool = True
    max_output_tokens: Annotated[Positive | None, Meta(description="Cut to what the context leaves.")] = None
    truncation: Literal["auto", "disabled"] = "disabled"
    tools: Annotated[list[ResponseTool], Meta(max_length=limits.MAX_TOOLS)] = field(default_factory=list)
    tool_choice: Literal["auto", "none", "required"] | ResponseToolChoice = "auto"
    parallel_tool_calls: bool = True
    text: TextOptions = TextOptions()
    reasoning: ReasoningOptions = ReasoningOptions()
    include: list[str] = field(default_factory=list)
    top_logprobs: Annotated[int, Meta(ge=0, le=limits.MAX_TOP_LOGPROBS)] = 0
    stop: StopString | Stops = ()
    metadata: dict[str, Any] = field(default_factory=dict)

    @property
    def items(self) -> list[Item]:
        return [Item(role="user", content=self.input)] if isinstance(self.input, str) else self.input
