"""Writes the grammar of a call's arguments in a notation other than JSON, which is all that llguidance knows.

The rules spell out the keys and the strings. Any other value is JSON, which llguidance holds to its own schema. If a
schema says more than such rules can enforce, the model is made to write all the arguments as JSON, which is read too.
"""

import json
import re
from contextlib import suppress
from typing import Any

import msgspec

from shardline_core.tokenizer.conversation import Tool
from shardline_router import limits
from shardline_router.processing.grammar.frame import Frame, pattern
from shardline_router.processing.request import ANY_OBJECT, Structure
from shardline_router.processing.tools.parameters import ParameterTypes, Schema

_NOTES = {"title", "description", "default", "examples", "deprecated", "$comment", "$schema", "$defs", "definitions"}
_OBJECT = {"type", "properties", "required", "additionalProperties"}
_KEY = re.compile(r"[\w.-]+")
_REFERENCE = re.compile(r'"\$ref":"(#/(?:\$defs|definitions)/)?')
_SINGLE_QUOTED = r"""/'([^'\\\x00-\x1f]|\\['"\\nrt])*'/"""
_PYTHON_WORDS = {"boolean": '"True" | "False"', "null": '"None"'}
_NO_LIST = '{"type": ["object", "string", "number", "boolean", "null"], "additionalProperties": true}'
_MAX_DEPTH, _MAX_KEYS = 8, 100
_MAX_LENGTH = 1 << 16  # of a string whose length is counted


class _Unwritable(Exception):
    """The notation's rules cannot enforce a schema."""


def arguments(frame: Frame, tool: Tool, checked: bool) -> str:
    """Returns what matches a tool's arguments, which with `checked` must fit its schema.

    In Python's notation, it starts after the opening parenthesis.
    """
    source = msgspec.json.encode(tool.parameters).decode() if checked else ANY_OBJECT
    whole, notation = Structure("arguments", source, tool.param, tool.strict), frame.style.notation
    if notation in ("object", "json"):
        return frame.part(whole)
    if not checked:
        return _any_arguments(frame)
    rules, parts = dict(frame.rules), dict(frame.parts)
    try:
        return _Writer(frame, tool, source).object(tool.parameters, 0)
    except _Unwritable:
        frame.rules, frame.parts = rules, parts
        return f'"**" {frame.part(whole)} ")"' if notation == "python" else f"GAP? {frame.part(whole)}"


def _any_arguments(frame: Frame) -> str:
    style, key = frame.style, r"/[\w.$-]+/"
    if style.notation == "tags" and style.tags:
        (before, after), (literal, _) = style.tags.around("\0"), style.tags.around("\0", is_string=False)
        opener = before.partition("\0")[0]
        key_ends = " | ".join(
            frame.tags(end) for end in sorted({each.partition("\0")[2] for each in (before, literal)})
        )
        # The reader, and not the grammar, decides whether a tag in a value is markup.
        return f"(GAP? {frame.spelled(opener)} {key} ({key_ends}) {frame.up_to(after.strip())})*"
    if style.notation == "python":
        values = (frame.part(Structure("schema", _NO_LIST, "tools", False)), _SINGLE_QUOTED, *_PYTHON_WORDS.values())
        frame.rules["any_value"] = " | ".join([*values, '"[" (any_value ("," GAP? any_value)*)? "]"'])
        member = f'{key} "=" any_value'
        return f'({member} ("," GAP? {member})*)? ")"'
    string = f"{frame.spelled(style.quote)} {frame.up_to(style.quote)}"
    frame.rules["any_object"] = f'"{{" ({key} ":" any_value ("," {key} ":" any_value)*)? "}}"'
    scalar = r"/true|false|null|-?(0|[1-9][0-9]*)(\.[0-9]+)?([eE][+-]?[0-9]+)?/"
    frame.rules["any_value"] = f'{string} | {scalar} | any_object | "[" (any_value ("," any_value)*)? "]"'
    return "any_object"


class _Writer:
    """Writes the rules for one tool's schema."""

    def __init__(self, frame: Frame, tool: Tool, source: str) -> None:
        self._frame, self._style, self._tool = frame, frame.style, tool
        self._types = ParameterTypes(tool.parameters)
        self._written: dict[int, str] = {}
        # A value's own schema takes the definitions along, so it can refer to nothing else.
        references = _REFERENCE.findall(source)
        if not all(references) or len(references) * len(source) > limits.MAX_GRAMMAR_BYTES // 8:
            self._definitions = None
        else:
            self._definitions = {
                key: value for key, value in tool.parameters.items() if key in ("$defs", "definitions")
            }

    def object(self, schema: Any, depth: int) -> str:
        """Returns what matches an object's members, in the order that the prompt has them in, and its brackets."""
        frame, node = self._frame, self._resolved(schema)
        properties, required = node.get("properties"), node.get("required", [])
        if node.keys() - _OBJECT or node.get("type", "object") != "object":
            raise _Unwritable
        if not (isinstance(properties, dict) and isinstance(required, list)) or len(properties) > _MAX_KEYS:
            raise _Unwritable
        if node.get("additionalProperties") not in (None, False):  # the model is meant to add keys
            raise _Unwritable
        if not all(map(_KEY.fullmatch, properties)) or not all(str(key) in properties for key in required):
            raise _Unwritable
        separator = "" if self._style.notation == "tags" else '"," GAP?'
        first = later = '""'  # these match the members from some key on, without and with one before them
        keys = sorted(properties, key=str.lower) if self._style.sorts_keys else list(properties)
        for key in reversed(keys):
            member, optional = frame.rule(self._member(key, properties[key], depth)), key not in required
            first = frame.rule(f"{member} {later}" + f" | {first}" * optional)
            later = frame.rule(f"({separator} {member}){'?' * optional} {later}")
        opener, closer = {"python": ("", ")"), "quoted": ("{", "}")}.get(self._style.notation, ("", ""))
        return f"{frame.spelled(opener)} {first} {frame.spelled(closer)}"

    def _member(self, key: str, schema: Any, depth: int) -> str:
        frame, tags = self._frame, self._style.tags
        if self._style.notation == "python":
            return f"{json.dumps(key + '=')} {self._python(schema, depth)}"
        if not tags:
            return f"{json.dumps(key + ':')} {self._quoted(schema, depth)}"
        is_string = "string" in self._types.types(key)
        before, after = tags.around(key, is_string)
        literal_before = frame.tags(tags.around(key, is_string=False)[0].rstrip())
        if not is_string:  # Qwen's templates write True, as Python does
            value = " | ".join([self._json(schema), *self._python_scalars(schema, 0)])
            return f"GAP? {literal_before} GAP? ({value}) GAP? {frame.spelled(after.strip())}"
        texts, nullable = self._texts(schema, 0)
        nulls = ['"null"', '"None"'] * nullable
        if not tags.literal_key_end:
            return f"GAP? {frame.tags(before)} {frame.ended(' | '.join(texts + nulls), after)}"
        null = f" | {literal_before} {frame.ended(' | '.join(nulls), after)}" if nulls else ""
        return f"GAP? ({frame.tags(before)} {frame.ended(' | '.join(texts), after)}{null})"

    def _python(self, schema: Any, depth: int) -> str:
        """Returns what matches a value in JSON, or as Python spells it where rules can enforce its schema."""
        with suppress(_Unwritable):
            node = self._resolved(schema)
            if node.get("type") == "array" and node.keys() == {"type", "items"} and depth < _MAX_DEPTH:
                item = self._python(node["items"], depth + 1)
                return self._frame.rule(f'"[" ({item} ("," GAP? {item})*)? "]"')
        return self._frame.rule(" | ".join([self._json(schema), *self._python_scalars(schema, 0)]))

    def _python_scalars(self, schema: Any, depth: int) -> list[str]:
        """Returns terminals for values that a schema surely allows, and that Python spells unlike JSON."""
        try:
            node = self._resolved(schema)
        except _Unwritable:
            return []
        kinds = kind if isinstance(kind := node.get("type"), list) else [kind]
        if node.keys() == {"anyOf"} and isinstance(node["anyOf"], list) and depth < 2:
            return [each for part in node["anyOf"] for each in self._python_scalars(part, depth + 1)]
        if node.keys() == {"type"}:
            return [each for name, each in (_PYTHON_WORDS | {"string": _SINGLE_QUOTED}).items() if name in kinds]
        if (
            node.keys() - {"type"} == {"enum"}
            and isinstance(node["enum"], list)
            and (kind is None or "string" in kinds)
        ):
            plain = (each for each in node["enum"] if isinstance(each, str) and repr(each) == f"'{each}'")
            return [json.dumps(repr(each), ensure_ascii=False) for each in plain]
        return []

    def _quoted(self, schema: Any, depth: int) -> str:
        """Returns what matches a value in Gemma's notation, or in JSON if that cannot enforce its schema."""
        frame, quote = self._frame, self._style.quote
        if id(schema) not in self._written:
            try:
                node = self._resolved(schema)
                if depth > _MAX_DEPTH:
                    raise _Unwritable
                if node.get("type") == "array" and node.keys() == {"type", "items"}:
                    item = self._quoted(node["items"], depth + 1)
                    value = f'"[" ({item} ("," GAP? {item})*)? "]"'
                elif node.get("type") == "object":
                    value = self.object(node, depth + 1)
                else:
                    texts, nullable = self._texts(node, 0)
                    value = f"{frame.spelled(quote)} {frame.ended(' | '.join(texts), quote)}" + ' | "null"' * nullable
                    value += f" | {self._json(schema)}" * (not node)
            except _Unwritable:
                value = self._json(schema)
            self._written[id(schema)] = frame.rule(value)
        return self._written[id(schema)]

    def _texts(self, schema: Any, depth: int) -> tuple[list[str], bool]:
        """Returns terminals for the strings that a schema allows, and whether it allows null, if that is all."""
        node = self._resolved(schema)
        kinds = kind if isinstance(kind := node.get("type", "string"), list) else [kind]
        texts, nullable = list[str](), "null" in kinds
        options = [node["const"]] if "const" in node else node.get("enum")
        if node.keys() == {"anyOf"} and isinstance(node["anyOf"], list) and depth < 2:
            found = [self._texts(part, depth + 1) for part in node["anyOf"]]
            texts, nullable = [text for each, _ in found for text in each], any(null for _, null in found)
        elif any(kind not in ("string", "null") for kind in kinds):
            raise _Unwritable
        elif isinstance(options, list) and len(node.keys() - {"type"}) == 1:
            if not all(option is None or (isinstance(option, str) and option.isprintable()) for option in options):
                raise _Unwritable
            texts = [json.dumps(each, ensure_ascii=False) for each in options if each is not None and "string" in kinds]
            nullable = None in options and (nullable or "type" not in node)
        elif node.keys() <= {"type", "minLength", "maxLength"}:
            least, most = node.get("minLength", 0), node.get("maxLength", "")
            if not all(type(bound) is int and least <= bound < _MAX_LENGTH for bound in (least, most) if bound != ""):
                raise _Unwritable
            marks = "|".join(map(pattern, self._style.marks))
            texts = [f"(/(?s:.{{{least},{most}}})/ & ~/(?s:.*)({marks})(?s:.*)/)"] * ("string" in kinds)
        else:
            raise _Unwritable
        if not texts and not depth:
            raise _Unwritable
        return texts, nullable

    def _json(self, schema: Any) -> str:
        if not isinstance(schema, dict):
            raise _Unwritable
        source = msgspec.json.encode({key: value for key, value in schema.items() if key not in _NOTES}).decode()
        if _REFERENCE.search(source):
            if self._definitions is None:
                raise _Unwritable
            source = msgspec.json.encode(schema | self._definitions).decode()
        return self._frame.part(Structure("schema", source, self._tool.param, self._tool.strict))

    def _resolved(self, node: Any) -> Schema:
        """Returns what a schema refers to, or else the schema itself, without the keywords that are only notes."""
        for _ in range(_MAX_DEPTH):
            if not isinstance(node, dict):
                break
            plain = {key: value for key, value in node.items() if key not in _NOTES}
            if plain.keys() != {"$ref"}:
                return plain
            node = self._types.target(plain)
        raise _Unwritable
