"""Describes how each family of models writes its tool calls and thoughts.

The reply's parser, its grammar and the calls that we write into a prompt all follow these descriptions.
"""

import json
import re
from collections.abc import Sequence
from functools import cached_property
from typing import Any, Literal

from msgspec import Struct
from msgspec.structs import replace

MARK = re.compile(r"<[^<>\s]+>|\[/?[A-Z_]+\]")  # what a mark that is one token looks like

# How a call is written. Each but the first follows the function's name.
Notation = Literal[
    "object",  # {"name": "get", "arguments": {"city": "Oslo"}}
    "json",  # {"city": "Oslo"}
    "quoted",  # {city:<|"|>Oslo<|"|>}, with the style's `quote` around strings, which have no escapes
    "python",  # (city="Oslo")
    "tags",  # <parameter=city>Oslo</parameter>, with the style's `tags`
]


class Tags(Struct, frozen=True, kw_only=True):
    """Describes arguments as plain text between tags: `parameter`, a key, `key_end`, a value and `parameter_end`."""

    function: str = ""  # the tag that holds the function's name, if one does
    function_end: str = ""
    parameter: str
    key_end: str
    literal_key_end: str = ""  # takes the place of `key_end` before a value that is not a string, if anything does
    parameter_end: str

    @property
    def padding(self) -> str:
        """Returns the line break that stands on each side of a value, if one does."""
        return "\n" * self.key_end.endswith("\n")

    @property
    def key_marks(self) -> tuple[str, ...]:
        return tuple(MARK.findall(self.key_end))

    def around(self, key: str, is_string: bool = True) -> tuple[str, str]:
        """Returns what stands before a parameter's value, and what stands after it."""
        key_end = self.key_end if is_string else self.literal_key_end or self.key_end
        quote = '"' * key_end.startswith('"')
        return self.parameter + quote + key + key_end, self.padding + self.parameter_end


class Style(Struct, frozen=True, kw_only=True, dict=True):
    """Describes a run of calls: an opener, `before`, the calls with `between` between them, and `after`.

    Unless its notation is "object", a call is `prefix`, the function's name, `infix`, the arguments and `suffix`.
    """

    openers: tuple[str, ...]  # the marks that a call may follow, the usual one first
    before: tuple[str, ...] = ()
    between: tuple[str, ...] = ()
    after: tuple[str, ...] = ()
    gap: str = ""  # what the model writes between these
    closers: tuple[str, ...] = ()  # the marks that may follow a call
    bare: bool = False  # the model usually leaves the opener out

    notation: Notation = "object"
    name_key: str = "name"
    arguments_key: str = "arguments"
    prefix: str = ""
    infix: str = ""
    suffix: str = ""
    quote: str = ""
    tags: Tags | None = None  # these are read in any notation
    python: bool = False  # a list of Python calls is read too
    sorts_keys: bool = False  # its templates do, in schemas and calls, so the model writes arguments in that order
    token: str = ""  # a special token that is only a part of its marks

    id_mark: str = ""  # may follow the name, with an id of the model's own
    short_ids: bool = False  # its templates insist on ids of 9 letters and digits
    numbered: bool = False  # a call's id is its prefix, name and number in the chat, and stands in place of its name

    thoughts: tuple[str, str] | None = None  # the marks around them, if they are the family's own
    label: str = ""  # what follows a thought's opener
    late_thought: bool = False  # a line break comes before that opener
    wrapper: tuple[str, ...] = ()  # the marks around the content
    channels: bool = False  # a reply is Harmony's messages, each with a header
    ends: tuple[str, ...] = ()  # the tokens that end a reply, which not every checkpoint lists

    preface: str = ""  # how to write the text before calls, as a format, since its templates put it elsewhere
    metadata: bool = False  # its templates take a call as a turn whose `metadata` is the name
    switch: str = ""  # what its templates call enable_thinking
    silencer: str = ""  # the words in a message that turn thinking off, if its templates have no variable for that

    @cached_property
    def signs(self) -> tuple[str, ...]:
        """Lists the marks on either side of a function's name."""
        return tuple(MARK.findall(f"{self.prefix} {self.infix}"))

    @cached_property
    def marks(self) -> tuple[str, ...]:
        """Lists all the markup of its calls that is not JSON or Python."""
        marks = [*self.openers, *self.closers, *self.signs, self.id_mark, self.quote]
        if tags := self.tags:
            marks += [tags.function, tags.function_end, tags.parameter, *tags.key_marks, tags.parameter_end]
        return tuple(filter(None, marks))

    @cached_property
    def has_closer(self) -> bool:
        """Tells whether a well-formed call ends with a mark."""
        return any(mark in self.after for mark in self.closers)

    def head(self, name: str, number: int) -> str:
        """Returns a call's name as the model writes it."""
        return f"{self.prefix}{name}{f':{number}' * self.numbered}"

    def write(self, calls: Sequence[tuple[str, Any]], first: int = 0) -> str:
        """Writes calls, each a name and its arguments, for a chat template that cannot. `first` numbers the first."""
        pieces = [*self.openers[: not self.bare], *self.before]
        for number, (name, arguments) in enumerate(calls, first):
            pieces += self.between if number > first else ()
            if self.notation == "object":
                pieces.append(_json({self.name_key: name, self.arguments_key: arguments}))
            else:
                pieces.append(self.head(name, number) + self.infix + self._arguments(arguments) + self.suffix)
        return self.gap.join([*pieces, *self.after])

    def _arguments(self, arguments: Any) -> str:
        if self.notation == "json":
            return _json(arguments)
        members = arguments if isinstance(arguments, dict) else {"arguments": arguments}
        if self.notation == "python":
            return f"({', '.join(f'{key}={_json(value)}' for key, value in members.items())})"
        if not self.tags:
            return self._quoted(members)
        parameters = []
        for key, value in members.items():
            before, after = self.tags.around(key, isinstance(value, str))
            parameters.append(before + (value if isinstance(value, str) else _json(value)) + after)
        return self.gap.join(["", *parameters, ""])

    def _quoted(self, value: Any) -> str:
        if isinstance(value, dict):
            return "{" + ",".join(f"{key}:{self._quoted(each)}" for key, each in value.items()) + "}"
        if isinstance(value, list):
            return f"[{','.join(map(self._quoted, value))}]"
        return self.quote + value + self.quote if isinstance(value, str) else _json(value)


def _json(value: Any) -> str:
    return json.dumps(value, ensure_ascii=False)


def enclosed(opener: str, closer: str, **fields: Any) -> Style:
    """Makes a style in which each call stands between two marks."""
    return Style(openers=(opener,), between=(closer, opener), after=(closer,), closers=(closer,), **fields)


def _sectioned(opener: str, closer: str, call: str, call_end: str, **fields: Any) -> Style:
    """Makes a style that has marks around each call, and others around them all."""
    marks: dict[str, Any] = {"before": (call,), "between": (call_end, call), "after": (call_end, closer)}
    # A model that is distilled from such a family may keep to Hermes's marks.
    return Style(openers=(opener, call, _OPENER), closers=(call_end, closer, _CLOSER), **marks, **fields)


_OPENER, _CLOSER, _CALLS = "<tool_call>", "</tool_call>", "[TOOL_CALLS]"
_LIST: dict[str, Any] = {"before": ("[",), "between": (",",), "after": ("]",)}
_XML = Tags(
    function="<function=",
    function_end="</function>",
    parameter="<parameter=",
    key_end=">\n",
    parameter_end="</parameter>",
)
_IN_XML: dict[str, Any] = {
    "notation": "tags",
    "prefix": "<function=",
    "infix": ">",
    "suffix": "</function>",
    "gap": "\n",
}

HERMES = enclosed(_OPENER, _CLOSER, gap="\n", tags=_XML)
QWEN_XML = enclosed(_OPENER, _CLOSER, tags=_XML, **_IN_XML)
SEED = enclosed("<seed:tool_call>", "</seed:tool_call>", tags=replace(_XML, key_end=">"), **_IN_XML)
GRANITE = Style(openers=("<|tool_call|>", _OPENER), closers=(_CLOSER,), **_LIST)
NEMOTRON = Style(
    openers=("<TOOLCALL>",),
    before=("[",),
    between=(",",),
    after=("]", "</TOOLCALL>"),
    closers=("</TOOLCALL>",),
    silencer="/no_think",
)
MISTRAL = Style(openers=(_CALLS,), short_ids=True, **_LIST)
MISTRAL_INFIX = Style(
    openers=(_CALLS,), between=(_CALLS,), notation="json", infix="[ARGS]", id_mark="[CALL_ID]", short_ids=True
)
LLAMA = Style(
    openers=("<|python_tag|>",),
    between=(";",),
    bare=True,
    arguments_key="parameters",
    tags=_XML,  # with JSON in the function's
    python=True,
    ends=("<|eom_id|>", "<|eom|>"),
)
LLAMA_4 = replace(LLAMA, openers=("<|python_start|>",), between=(), closers=("<|python_end|>",))
LLAMA_PYTHON = replace(LLAMA_4, openers=(*LLAMA_4.openers, *LLAMA.openers), notation="python", **_LIST)
LFM = Style(
    openers=("<|tool_call_start|>",),
    before=("[",),
    between=(", ",),
    after=("]", "<|tool_call_end|>"),
    closers=("<|tool_call_end|>",),
    notation="python",
)
OLMO = replace(enclosed("<function_calls>", "</function_calls>", notation="python"), between=("\n",))
GLM = enclosed(
    _OPENER,
    _CLOSER,
    notation="tags",
    tags=Tags(parameter="<arg_key>", key_end="</arg_key><arg_value>", parameter_end="</arg_value>"),
    late_thought=True,
    ends=("<|observation|>", "<|user|>"),
)
GLM_0414 = Style(
    openers=("<|assistant|>",),
    between=("<|assistant|>",),
    bare=True,
    notation="json",
    infix="\n",
    ends=GLM.ends,
    metadata=True,
)
MINIMAX = Style(
    openers=("<minimax:tool_call>",),
    after=("</minimax:tool_call>",),
    gap="\n",
    closers=("</minimax:tool_call>",),
    notation="tags",
    prefix='<invoke name="',
    infix='">',
    suffix="</invoke>",
    tags=replace(_XML, function="<invoke name=", function_end="</invoke>", parameter="<parameter name=", key_end='">'),
)
_DEEPSEEK = "<\uff5ctool\u2581{}\uff5c>"  # its bars and its spaces are not ASCII's
_SEPARATOR = _DEEPSEEK.format("sep")
DEEPSEEK_3_1 = _sectioned(
    *(_DEEPSEEK.format(f"{what}\u2581{side}") for what in ("calls", "call") for side in ("begin", "end")),
    notation="json",
    infix=_SEPARATOR,
    preface="{}",
    switch="thinking",
)
DEEPSEEK = replace(DEEPSEEK_3_1, prefix=f"function{_SEPARATOR}", infix="\n```json\n", suffix="\n```")
_DSML = "\uff5cDSML\uff5c"


def _dsml(section: str, space: str = "") -> Style:
    """Makes the style of DeepSeek V3.2 or a later one. It is MiniMax's, with a special token in each tag."""
    opening, closing = f"<{_DSML}{space}", f"</{_DSML}{space}"
    tags = Tags(
        function=f"{opening}invoke name=",
        function_end=f"{closing}invoke>",
        parameter=f"{opening}parameter name=",
        key_end='" string="true">',
        literal_key_end='" string="false">',
        parameter_end=f"{closing}parameter>",
    )
    closers = (f"{closing}{section}>",)
    marks = {"openers": (f"{opening}{section}>",), "after": closers, "closers": closers}
    call = {"prefix": f'{tags.function}"', "suffix": tags.function_end}
    return replace(MINIMAX, **marks, **call, tags=tags, token=_DSML, switch="thinking")


KIMI = _sectioned(
    *(f"<|tool_{what}_{side}|>" for what in ("calls_section", "call") for side in ("begin", "end")),
    notation="json",
    prefix="functions.",
    infix="<|tool_call_argument_begin|>",
    numbered=True,
    switch="thinking",
)
GEMMA = enclosed(
    "<|tool_call>",
    "<tool_call|>",
    notation="quoted",
    prefix="call:",
    quote='<|"|>',
    sorts_keys=True,
    thoughts=("<|channel>", "<channel|>"),
    label="thought\n",
    ends=("<|tool_response>", "<turn|>"),
    preface="{}",
)

START, CHANNEL, CONSTRAIN, MESSAGE, END = (
    f"<|{name}|>" for name in ("start", "channel", "constrain", "message", "end")
)
HARMONY = Style(
    openers=(START,),
    between=("<|call|>", START),
    after=("<|call|>",),
    closers=(END, "<|call|>", "<|return|>"),
    notation="json",
    prefix="assistant to=functions.",
    infix=f"{CHANNEL}commentary {CONSTRAIN}json{MESSAGE}",
    channels=True,
    ends=("<|call|>", "<|return|>"),
    preface=f"{START}assistant{CHANNEL}commentary{MESSAGE}{{}}{END}",
)

# A template has the style of the first row whose texts it all holds.
SIGNS = (
    ((CHANNEL, MESSAGE), HARMONY),
    (("<|tool_call>",), GEMMA),
    (("<minimax:tool_call>",), MINIMAX),
    (("<|tool_call_begin|>",), KIMI),
    ((f"{_DSML} calls>",), _dsml("calls", " ")),
    ((_DSML, "function_calls>"), _dsml("function_calls")),
    ((_DSML,), _dsml("tool_calls")),
    ((_SEPARATOR, "```json"), DEEPSEEK),
    ((_SEPARATOR,), DEEPSEEK_3_1),
    ((_OPENER, "<arg_key>"), GLM),
    (("<|observation|>", "metadata"), GLM_0414),
    (("<|tool_call_start|>",), LFM),
    (("List of tools: ", "<|im_start|>"), LFM),  # its older templates write no calls
    (("<function_calls>", "<functions>"), OLMO),
    (("<seed:tool_call>",), SEED),
    (("<TOOLCALL>",), NEMOTRON),
    (("[ARGS]",), MISTRAL_INFIX),
    ((_CALLS,), MISTRAL),
    (("<|tool_call|>",), GRANITE),
    ((_OPENER, "<function=", "<parameter="), QWEN_XML),
    ((_OPENER,), HERMES),
    (("func_name1(",), LLAMA_PYTHON),  # from the instructions that Meta recommends
    (("<|python_start|>",), LLAMA_4),
    (("<|python_tag|>",), LLAMA),
    (("ipython",), LLAMA),
    (('"parameters":',), LLAMA),
)


def style_of(template: str) -> Style | None:
    """Tells a model's style from the marks in its chat template, if it has any that are known."""
    return next((style for signs, style in SIGNS if all(sign in template for sign in signs)), None)
