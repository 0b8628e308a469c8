"""Presents every kind of Responses tool to the model as a function, since that is all that chat templates know."""

import json
import re
from collections.abc import Iterator
from typing import Literal

from msgspec import Struct

from shardline_core.errors import invalid, missing, quote
from shardline_core.tokenizer.conversation import Tool
from shardline_router.metrics.trace import ignore
from shardline_router.protocols.chats import NO_PARAMETERS
from shardline_router.protocols.responses.schema import ResponseTool
from shardline_router.protocols.validation import Json

SEARCH = "tool_search"
FREE_TEXT = "input"  # the one argument of a custom tool
_DEFAULT_NAMESPACE = "functions"

_HEX = "[0-9a-fA-F]"
_ESCAPE = re.compile(
    rf'\\["\\/bfnrt]|\\u[dD][89abAB]{_HEX}{{2}}\\u[dD][c-fC-F]{_HEX}{{2}}|\\u(?![dD][89a-fA-F]){_HEX}{{4}}'
)
_OPENING = re.compile(r'\s*\{\s*"\w+"\s*:\s*"')
_SETTLED = re.compile(rf'(?:[^"\\]+|{_ESCAPE.pattern}|\\[^u])*')  # up to an escape that may be unfinished
_STRING = re.compile(r'(?s)(?:[^"\\]+|\\.)*')


class Callee(Struct, frozen=True):
    """Holds a tool as the client knows it, and as the model does."""

    kind: Literal["function", "custom", "tool_search"]
    name: str
    namespace: str | None
    deferred: bool
    tool: Tool


def flat_name(name: str, namespace: str | None) -> str:
    """Returns the name by which the model calls a tool."""
    return f"{namespace.removesuffix('__')}__{name}" if namespace and namespace != _DEFAULT_NAMESPACE else name


def is_hosted(tool: ResponseTool) -> bool:
    """Tells whether only OpenAI's servers or models know the tool."""
    return tool.execution != "client" if tool.type == SEARCH else tool.type not in ("function", "custom", "namespace")


def flatten(tools: list[ResponseTool], param: str, group: ResponseTool | None = None) -> Iterator[Callee]:
    """Yields the tools that the model can call, and reports the hosted ones as ignored."""
    for i, tool in enumerate(tools):
        place = f"{param}[{i}]"
        if is_hosted(tool):
            if tool.parameters and tool.type != SEARCH:
                raise invalid(
                    f"{place}.type", f"{place} has parameters, so it must be a function; got {quote(tool.type)}."
                )
            ignore(f"tools.{tool.type}")
        elif not (name := SEARCH if tool.type == SEARCH else tool.name):
            raise missing(f"{place}.name")
        elif tool.type != "namespace":
            yield _callee(tool, name, place, group, first=i == 0)
        elif group:
            raise invalid(f"{place}.type", f"{place} is a namespace, which cannot be inside another.")
        else:
            yield from flatten(tool.tools or [], f"{place}.tools", tool)


def _callee(tool: ResponseTool, name: str, param: str, group: ResponseTool | None, first: bool) -> Callee:
    namespace = group.name if group else None
    # A namespace's description may be long, so only its first tool has it.
    description = "\n\n".join(filter(None, [group.description if group and first else "", tool.description]))
    flat, deferred = flat_name(name, namespace), bool(tool.defer_loading)
    if tool.type != "custom":
        function = Tool(flat, description, tool.parameters or NO_PARAMETERS, bool(tool.strict), f"{param}.parameters")
        return Callee("tool_search" if tool.type == SEARCH else "function", name, namespace, deferred, function)
    text: Json = {"type": "string", "description": "The tool's whole input, as plain text."}
    if (form := tool.format) and form.type == "grammar":
        if form.definition is None:
            raise missing(f"{param}.format.definition")
        if form.syntax == "regex":
            text["pattern"] = f"^(?:{form.definition})$"
        else:  # the model writes the text inside a JSON string, whose escapes the grammar does not allow for
            text["description"] += f" It follows this grammar:\n{form.definition}"
            ignore("tools.format.lark")
    schema = {"type": "object", "properties": {FREE_TEXT: text}, "required": [FREE_TEXT]}
    return Callee(
        "custom", name, namespace, deferred, Tool(flat, description, schema, "pattern" in text, f"{param}.format")
    )


class FreeText:
    """Decodes a custom tool's text from the JSON arguments around it, as they arrive."""

    def __init__(self) -> None:
        self._held, self._inside = "", False

    def feed(self, piece: str, last: bool = False) -> str:
        """Returns the text that the piece settles. Arguments of another form are the text as they are."""
        self._held += piece
        if not self._inside:
            if not (opening := _OPENING.match(self._held)):
                return self._held if last else ""
            self._held, self._inside = self._held[opening.end() :], True
        found = (_STRING if last else _SETTLED).match(self._held)
        assert found, "the patterns match an empty text"
        self._held = self._held[found.end() :]
        return _ESCAPE.sub(lambda escape: json.loads(f'"{escape[0]}"'), found[0])
