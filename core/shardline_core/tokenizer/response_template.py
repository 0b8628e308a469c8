"""Turns a checkpoint's `response_template`, which is transformers' description of its replies, into a Style.

That description is made of regular expressions, which can only read. So this takes the shortest text that each one
matches, and finds in it the marks that a style can also write and enforce.
"""

import re
from typing import Any

from msgspec.structs import replace

from shardline_core.tokenizer.styles import MARK, SIGNS, Style, Tags, enclosed

Field = dict[str, Any]

_THOUGHT_FIELDS = ("thinking", "reasoning_content", "reasoning")
_CAPTURE = "\0"  # stands for a named group
_ATOM = re.compile(r"(\((?:\?(?:P<\w+>|<?[=!]|:))?|\\.|\[(?:\\.|[^\]])+\]|.)([*+?]\??)?", re.DOTALL)
_ESCAPES = {r"\s": " ", r"\n": "\n", r"\t": "\t", "$": "", "^": "", r"\Z": "", r"\b": ""}
_EXAMPLE = [("get", {"key": "value"})] * 2


def described_style(described: Any, known: Style) -> Style:
    """Returns the style of a response template, given the chat template's. It raises ValueError if there is none."""
    if known.channels:
        return known
    try:
        fields = described["fields"]
        style = _calls(fields["tool_calls"], known) if "tool_calls" in fields else known
        for field in (fields[name] for name in _THOUGHT_FIELDS if name in fields):
            opener, closer = (_text(field, side).strip() for side in ("open", "close"))
            if opener and closer and not (style.thoughts and opener.startswith(style.thoughts[0])):
                style = replace(style, thoughts=(opener, closer), label="")
        opener, closer = (_text(fields.get("content", {}), side).strip() for side in ("open", "close"))
        return replace(style, wrapper=(opener, closer)) if opener and closer else style
    except (LookupError, TypeError, AttributeError) as error:
        raise ValueError(f"it is not in transformers' form ({error!r})") from None


def _calls(field: Field, known: Style) -> Style:
    options, start, end = field.get("content_args", {}), _text(field, "open"), _text(field, "close")
    tag = _shortest(options.get("tag_pattern", "")).split(_CAPTURE)
    quote = next((pair[0] for pair in options.get("string_delims", ())), "")
    pieces = MARK.sub(r" \g<0> ", " ".join([*start.split(_CAPTURE), *tag, quote])).split()
    in_python = field.get("content") == "python-call-list"
    for style in (known, *(style for _, style in SIGNS)):
        written = "".join(style.write(_EXAMPLE).split())
        named = (style.notation != "object" or style.bare) and not (in_python and style.notation == "python")
        closes = style.bare or all(mark in written for mark in MARK.findall(end)[:1])
        alike = named == (_CAPTURE in start) and (style.notation == "python" or not in_python)
        if alike and pieces and all(piece in written for piece in pieces) and closes:
            return style

    lead, named_in_opener, infix = start.strip().partition(_CAPTURE)
    opener = mark[0] if (mark := MARK.match(lead)) else lead.strip()
    closer = next(reversed(MARK.findall(end)), end.strip())
    if not opener or not closer or _CAPTURE in infix + end:
        raise ValueError("its tool calls are not between two marks")
    style = enclosed(opener, closer, prefix=lead.removeprefix(opener), infix=infix, suffix=end.partition(closer)[0])
    if in_python:
        return replace(style, notation="python", before=("[",), between=(", ",), after=("]", closer))
    if field.get("content") == "json" and named_in_opener:
        return replace(style, notation="quoted" if quote else "json", quote=quote)
    if field.get("content") == "json":
        function = field.get("transform", {}).get("function")
        keys = function if isinstance(function, dict) else {}
        name_key, arguments_key = (keys.get(key, key).strip("{}").split(".")[-1] for key in ("name", "arguments"))
        if field.get("transform_each"):
            style = replace(style, before=("[",), between=(",",), after=("]", closer))
        return replace(style, name_key=name_key, arguments_key=arguments_key)
    if named_in_opener and len(tag) == 3 and all(map(str.strip, tag)):
        tags = Tags(parameter=tag[0].strip().removesuffix('"'), key_end=tag[1], parameter_end=tag[2].strip())
        closers = (closer, *MARK.findall(style.suffix))
        return replace(style, notation="tags", tags=tags, closers=closers)
    raise ValueError("its tool calls' arguments are not JSON, Python or text between tags")


def _text(field: Field, side: str) -> str:
    """Returns what opens or closes a field."""
    literal = field.get(side) or _shortest(field.get(f"{side}_pattern", ""))
    return literal if isinstance(literal, str) else literal[0]


def _shortest(pattern: str) -> str:
    """Returns a text that a pattern matches: of each choice the first, and of what is optional only marks."""
    groups = [("", [""])]  # how each open group began, and the texts of its choices
    for atom, repeat in _ATOM.findall(pattern):
        if atom[0] == "(":
            groups.append((atom, [""]))
            continue
        if atom == "|":
            groups[-1][1].append("")
            continue
        if atom == ")":
            kind, choices = groups.pop()
            text = _CAPTURE if "P" in kind else "" if kind[-1] in "=!" else choices[0]
        else:
            text = _ESCAPES.get(atom, atom[-1])
        groups[-1][1][-1] += text if repeat[:1] in ("", "+") or MARK.fullmatch(text) else ""
    return groups[0][1][0]
