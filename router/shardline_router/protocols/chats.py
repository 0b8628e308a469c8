"""Holds what the chat APIs share on the way in: sampling, tools, images, reasoning and token counts."""

import base64
from collections.abc import Collection, Iterable
from contextlib import ExitStack
from typing import TYPE_CHECKING, Annotated, Any

from msgspec import Meta, field
from msgspec.structs import replace

from shardline_core.errors import ApiError, invalid, missing, quote
from shardline_core.messages import Sampling
from shardline_core.sampling import Tuning
from shardline_core.served import ServedModel
from shardline_core.tokenizer.conversation import IMAGE_MARKS, ChatImage, Conversation, Tool, ToolUse, image_mark
from shardline_router import limits
from shardline_router.metrics.trace import ignore
from shardline_router.processing.defaults import RequestDefaults
from shardline_router.processing.input import InputProcessor
from shardline_router.processing.request import Request
from shardline_router.protocols.validation import Json, Priority, StopString, check_seed, unsupported

if TYPE_CHECKING:  # `LLM` does without it, and without the aiohttp that it imports
    from shardline_router.frontend import Frontend

ToolName = Annotated[str, Meta(pattern=r"\A[a-zA-Z0-9_.:-]{1,128}\Z")]
Stops = Annotated[tuple[StopString, ...], Meta(max_length=limits.MAX_STOP_STRINGS)]
NO_PARAMETERS: Json = {"type": "object", "properties": {}}
_PACKED = "shardline1."  # clients keep packed reasoning in their saved sessions, so its form has a version


class SampledBody(Tuning, frozen=True, kw_only=True):
    """Holds the parameters that both APIs take, with the names and meanings that they have in a chat completion."""

    model: str | None = None
    stream: bool = False
    seed: int | None = None
    ignore_eos: bool = False
    cache_salt: Annotated[str, Meta(max_length=limits.MAX_SALT_CHARACTERS)] = ""
    priority: Priority = 0
    chat_template_kwargs: Json = field(default_factory=dict)

    def request(self, chat: Conversation, kind: type[Request] = Request, logprobs: int | None = None) -> Request:
        """Returns the request for a conversation, with these parameters."""
        check_seed(self.seed, "seed")
        return kind(
            prompts=(chat,),
            sampling=Sampling(max_tokens=0, logprobs=logprobs),
            seed=self.seed,
            ignore_eos=self.ignore_eos,
            cache_salt=self.cache_salt,
            priority=self.priority,
        ).tuned(self)


class Toolbox:
    """Gathers a conversation's tools.

    A template lists tools at the head of the prompt, where one more would spoil the cached prefix. So a tool that an
    agent loads later is described in the message that loads it.
    """

    def __init__(self) -> None:
        self.known: dict[str, Tool] = {}  # every tool that may be called
        self.listed: list[Tool] = []  # at the head of the prompt, whatever the tool_choice
        self._described: dict[str, Tool] = {}

    def declare(self, tool: Tool, deferred: bool) -> None:
        """Adds a tool to the head of the prompt, or if it is deferred, keeps it for `load`."""
        if tool.name in self.known:
            raise invalid(f"{tool.param.rpartition('.')[0]}.name", f"Two tools are named {quote(tool.name)}.")
        self._add(tool)
        if not deferred:
            self.listed.append(tool)
            self._described[tool.name] = tool

    def load(self, tools: Iterable[Tool]) -> tuple[Tool, ...]:
        """Returns those of the tools that the prompt has yet to describe."""
        new = []
        for tool in tools:
            self._add(tool)
            seen, self._described[tool.name] = self._described.get(tool.name), tool
            if seen is None or (seen.description, seen.parameters) != (tool.description, tool.parameters):
                new.append(tool)
        return tuple(new)

    def remove(self, name: str) -> None:
        self.known.pop(name, None)

    def use(self, required: bool, single: bool, names: Collection[str] = ()) -> ToolUse | None:
        """Returns the calls that the reply may make: of those named, or else of any."""
        if unknown := set(names) - self.known.keys():
            raise invalid("tool_choice", f"tool_choice names {quote(min(unknown))}, which is not among the tools.")
        if required and not self.known:
            raise invalid("tool_choice", "tool_choice asks for a tool, but tools has none that the model can call.")
        tools = tuple(tool for tool in self.known.values() if not names or tool.name in names)
        return ToolUse(tools, required, single) if tools else None

    def _add(self, tool: Tool) -> None:
        self.known[tool.name] = tool
        if len(self.known) > limits.MAX_TOOLS:
            raise invalid("tools", f"There are more than {limits.MAX_TOOLS} tools, which is the limit.")


class ImageList:
    """Gathers a conversation's images, and gives the marks that stand for them in its messages."""

    def __init__(self) -> None:
        self.images: tuple[ChatImage, ...] = ()

    def add(self, param: str, field: str, url: str | None, detail: str | None = None) -> str:
        """Adds the image of the part at `param`, whose URL is in that field."""
        if url is None:
            raise missing(f"{param}.{field}")
        if len(self.images) == limits.MAX_IMAGES:
            raise invalid(param, f"There are more than {limits.MAX_IMAGES} images, which is the limit. Send fewer.")
        if detail not in (None, "auto"):
            ignore("detail")
        self.images += (ChatImage(param, url),)
        return image_mark(len(self.images) - 1)


def joined(parts: Iterable[str]) -> str:
    """Joins a message's parts. A line break goes between two texts; what goes around an image is up to the template."""
    pieces: list[str] = []
    for part in parts:
        between_texts = pieces and not (IMAGE_MARKS.fullmatch(pieces[-1]) or IMAGE_MARKS.fullmatch(part))
        pieces += ["\n", part] if between_texts else [part]
    return "".join(pieces)


def no_files(param: str) -> ApiError:
    return unsupported(param, f"{param} is not supported, since no files are kept here. Send the image itself.")


def effort_variables(effort: str | None) -> dict[str, Any]:
    """Returns the chat template's variables for a reasoning effort."""
    return {"reasoning_effort": effort, "enable_thinking": effort != "none"} if effort else {}


def pack_reasoning(text: str) -> str:
    """Encodes reasoning as the opaque string that a client sends back. It is neither secret nor signed."""
    return _PACKED + base64.b64encode(text.encode()).decode()


def unpack_reasoning(packed: str | None) -> str:
    """Returns the reasoning in such a string, or nothing if another server made it."""
    try:
        return base64.b64decode(packed[len(_PACKED) :]).decode() if packed and packed.startswith(_PACKED) else ""
    except ValueError:
        return ""


async def count_tokens(frontend: "Frontend", request: Request, name: str, small: bool) -> int:
    """Counts the tokens of a chat request's prompt, which need not fit the context."""
    [chat] = request.prompts
    assert isinstance(chat, Conversation)
    defaults = frontend.deployments.for_request(name).defaults
    with ExitStack() as held:
        request = replace(request, prompts=(await frontend.load_images(chat, name, held),))
        return await frontend.run(small and not chat.images, _count, request, frontend.pick(name), defaults)


def _count(request: Request, model: ServedModel, defaults: RequestDefaults) -> int:
    [chat] = request.for_model(model).prompts
    assert isinstance(chat, Conversation)
    return len(InputProcessor(model).tokenize(defaults.conversation(chat), request.prompt_param, False))
