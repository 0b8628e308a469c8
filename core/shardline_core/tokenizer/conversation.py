"""Defines a chat as the chat template takes it, whichever protocol brought it."""

from typing import Any

from msgspec import Struct


class Tool(Struct, frozen=True):
    """Describes a function that the model may call."""

    name: str
    description: str
    parameters: dict[str, Any]  # a JSON schema
    strict: bool = False
    param: str = "tools"  # where the client put that schema, for errors


class ToolCall(Struct, frozen=True):
    """Represents a call that the assistant made earlier."""

    id: str
    name: str
    arguments: str  # JSON, unless it was cut short


class Message(Struct, frozen=True):
    """Represents one turn of a chat."""

    role: str
    content: str
    name: str | None = None
    reasoning: str | None = None
    tool_calls: tuple[ToolCall, ...] = ()
    tool_call_id: str | None = None  # that it answers
    tools: tuple[Tool, ...] = ()  # that become available here, and are described after the content


class ToolUse(Struct, frozen=True):
    """Says which calls a reply may make."""

    tools: tuple[Tool, ...]
    required: bool = False
    single: bool = False


class Conversation(Struct, frozen=True):
    """Holds all that the chat template renders."""

    messages: tuple[Message, ...]
    add_generation_prompt: bool = True
    continue_final_message: bool = False
    tools: tuple[Tool, ...] = ()  # that the model is told of
    use: ToolUse | None = None
    variables: dict[str, Any] = {}  # for the chat template
