"""Defines a chat as the chat template takes it, whichever protocol brought it."""

import re
import secrets
from typing import Any

from msgspec import Struct

# An image is a mark in its message's content, so it keeps its place however messages are joined, moved or dropped. No
# client can spell a mark.
_IMAGE = secrets.token_hex(12)
IMAGE_MARKS = re.compile(rf"{_IMAGE}(\d{{0,9}})_")


def image_mark(number: int | None = None) -> str:
    """Returns the text that stands for one of a conversation's images, or for one that has yet to be numbered."""
    return f"{_IMAGE}{'' if number is None else number}_"


class ChatImage(Struct, frozen=True):
    """Represents an image of a chat. It comes with a URL, which loading replaces with the other fields."""

    param: str  # where the client put it, for errors
    url: str = ""
    data: bytes = b""  # the file
    hash: bytes = b""
    width: int = 0  # when it is upright
    height: int = 0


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
    images: tuple[ChatImage, ...] = ()  # by the numbers in their marks
