"""Reasons about JSON schemas: which cannot both hold, and what a value must be in order to fail one."""

import itertools
import json
from collections.abc import Iterator, Sequence
from functools import cached_property
from typing import Any

from shardline_router.processing.grammar import formats
from shardline_router.processing.grammar.drafts import KEYWORDS, Schema
from shardline_router.processing.grammar.patterns import UnenforceableError, matching, one_of

_KINDS = {type(None): "null", bool: "boolean", int: "integer", float: "fraction", str: "string", list: "array"}
_ALL = frozenset((*_KINDS.values(), "object"))  # a number is an integer or a fraction
_NUMBERS = frozenset(("integer", "fraction"))
_OPPOSITES = {"minimum": "exclusiveMaximum", "maximum": "exclusiveMinimum"}
_OPPOSITES |= {after: before for before, after in _OPPOSITES.items()}
_SIZED = {"Length": "string", "Items": "array", "Properties": "object"}
_SUBJECTS = {  # the one kind of value that a keyword restricts
    **dict.fromkeys(("pattern", "format"), "string"),
    **dict.fromkeys(("items", "prefixItems", "contains", "uniqueItems", "unevaluatedItems"), "array"),
    **dict.fromkeys(("properties", "patternProperties", "additionalProperties", "required"), "object"),
    **dict.fromkeys(("propertyNames", "dependencies", "dependentRequired", "dependentSchemas"), "object"),
    **{end + size: kind for end in ("min", "max") for size, kind in _SIZED.items()},
}
_MAX_STEPS = 300_000
_MAX_DEPTH = 12


class Shape:
    """Sums up schemas that one value must all meet. It may admit values that they reject, but never the reverse."""

    def __init__(self, logic: "Logic", nodes: list[Schema]) -> None:
        self._logic, self.nodes = logic, nodes
        self.required = {key for node in nodes for key in node.get("required", ())}
        self.keys = dict.fromkeys(key for node in nodes for key in node.get("properties", ()))
        self.choices = {id(node[key]): node[key] for node in nodes for key in ("anyOf", "oneOf") if key in node}
        self._members: dict[str, Shape] = {}

    @cached_property
    def values(self) -> dict[str, Any] | None:
        """Gives the values that it may have, by their canonical text, or None if they are not listed."""
        lists = [node["enum"] for node in self.nodes if "enum" in node]
        lists += [[node["const"]] for node in self.nodes if "const" in node]
        sets = [{_canonical(value): value for value in each} for each in lists]
        sets += [each for options in self.choices.values() if (each := self._logic.union(options)[1]) is not None]
        if not sets:
            few = self._declared <= {"null", "boolean"}
            return (
                {_canonical(each): each for each in (None, True, False) if _kind(each) in self._declared}
                if few
                else None
            )
        kept = (key for key, value in sets[0].items() if _kind(value) in self._declared)
        return {key: sets[0][key] for key in kept if all(key in each for each in sets)}

    @cached_property
    def _declared(self) -> frozenset[str]:
        kinds = [_named(node["type"]) for node in self.nodes if "type" in node]
        return _ALL.intersection(*kinds, *(self._logic.union(options)[0] for options in self.choices.values()))

    @cached_property
    def kinds(self) -> frozenset[str]:
        return self._declared if self.values is None else frozenset(map(_kind, self.values.values()))

    def member(self, key: str) -> "Shape":
        if key not in self._members:
            self._members[key] = self._logic.shape(*(_member(node, key) for node in self.nodes))
        return self._members[key]


class Logic:
    """Holds the shapes of one schema's parts, and a budget for the work on them."""

    def __init__(self) -> None:
        self._shapes: dict[tuple[int, ...], tuple[Sequence[Any], Shape]] = {}  # keeps the schemas, so ids stay theirs
        self._unions: dict[int, tuple[frozenset[str], dict[str, Any] | None]] = {}
        self._steps = 0

    def spend(self, steps: int = 1) -> None:
        self._steps += steps
        if self._steps > _MAX_STEPS:
            raise UnenforceableError

    def shape(self, *schemas: Any) -> Shape:
        if (key := tuple(map(id, schemas))) not in self._shapes:
            nodes, stack = {}, list(reversed(schemas))
            while stack:
                self.spend(3)
                node = stack.pop()
                node = {"enum": []} if node is False else node
                if node is not True and id(node) not in nodes:
                    nodes[id(node)] = node
                    stack += [node.get("$ref", True), *reversed(node.get("allOf", ()))]
            self._shapes[key] = schemas, Shape(self, list(nodes.values()))
        return self._shapes[key][1]

    def union(self, options: list[Any]) -> tuple[frozenset[str], dict[str, Any] | None]:
        """Returns the kinds and the values that any of these schemas allows."""
        if id(options) not in self._unions:
            self._unions[id(options)] = _ALL, None  # the answer for an option that leads back here
            shapes = [self.shape(option) for option in options]
            lists = [shape.values for shape in shapes if shape.values is not None]
            values = {key: each[key] for each in lists for key in each} if len(lists) == len(shapes) else None
            self._unions[id(options)] = frozenset().union(*(shape.kinds for shape in shapes)), values
        return self._unions[id(options)]

    def disjoint(self, a: Shape, b: Shape, depth: int = 4) -> bool:
        """Tells whether it can show that no value has both shapes."""
        self.spend()
        if a.values is not None and b.values is not None:
            return a.values.keys().isdisjoint(b.values)
        if not (kinds := a.kinds & b.kinds) or not depth:
            return not kinds
        if kinds == {"object"}:
            keys = sorted(a.required | b.required, key=lambda key: a.member(key).values is None)  # tags come first
            if any(self.disjoint(a.member(key), b.member(key), depth - 1) for key in keys):
                return True
        return any(
            all(self.disjoint(self.shape(option), other, depth - 1) for option in options)
            for one, other in ((a, b), (b, a))
            for name, options in one.choices.items()
            if name not in other.choices
        )

    def failing(self, schema: Any, known: Shape, rough: bool = False, depth: int = 0) -> list[Any]:
        """Lists schemas, each of which makes a value of a known shape fail this schema.

        They cover every such value, unless `rough` lets them leave out the ways to fail that no schema can state.
        """
        self.spend(20)
        if isinstance(schema, bool):
            return [] if schema else [True]
        if depth > _MAX_DEPTH:
            raise UnenforceableError
        if any(schema is node for node in known.nodes):
            return []
        if self.disjoint(self.shape(schema), known):
            return [True]
        ways: list[Any] = []
        for key in schema:
            if key in KEYWORDS and (key not in _SUBJECTS or _SUBJECTS[key] in known.kinds):
                try:
                    found = list(self._failing(schema, key, known, rough, depth + 1))
                except UnenforceableError:
                    if not (rough and (depth or (key in _SUBJECTS and _SUBJECTS[key] != "string"))):
                        raise
                else:
                    ways += [{"type": _SUBJECTS[key]} | way for way in found] if key in _SUBJECTS else found
        return ways

    def _failing(self, schema: Schema, key: str, known: Shape, rough: bool, depth: int) -> Iterator[Any]:
        def fails(part: Any, shape: Shape = known) -> list[Any]:
            return self.failing(part, shape, rough, depth)

        match key, schema[key]:
            case "type", names:
                if kinds := known.kinds - _named(names):
                    yield _of_kinds(kinds, known)
            case ("const", value) | ("enum", value):
                yield from _other_values([value] if key == "const" else value, known)
            case "$ref", part:
                yield from fails(part)
            case "allOf", parts:
                yield from (way for part in parts for way in fails(part))
            case "anyOf", parts:
                yield {"allOf": [{"anyOf": fails(part)} for part in parts]}
            case "oneOf", parts:
                yield {"allOf": [{"anyOf": fails(part)} for part in parts]}
                for pair in itertools.combinations(parts, 2):
                    if not self.disjoint(self.shape(pair[0]), self.shape(pair[1])):
                        yield {"allOf": list(pair)}
            case "not", part:
                yield part
            case "if", part:
                yield {"allOf": [part, {"anyOf": fails(schema.get("then", True))}]}
                yield {"allOf": [{"anyOf": fails(part)}, {"anyOf": fails(schema.get("else", True))}]}
            case "required", names:
                yield from ({"properties": {name: False}} for name in names if name not in known.required)
            case "properties", members:
                for name, part in members.items():
                    if ways := fails(part, known.member(name)):
                        yield {"properties": {name: {"anyOf": ways}}, "required": [name]}
            case (("dependencies" | "dependentRequired" | "dependentSchemas"), needs):
                for name, need in needs.items():
                    yield {"required": [name], "anyOf": fails(as_schema(need))}
            case "additionalProperties", part if rough and "patternProperties" not in schema:
                for name in known.keys:
                    if name not in schema.get("properties", ()) and (ways := fails(part, known.member(name))):
                        yield {"properties": {name: {"anyOf": ways}}, "required": [name]}
            case ("items", part) if rough:
                before = [True] * len(schema.get("prefixItems", ()))
                yield {"prefixItems": [*before, {"anyOf": fails(part, self.shape())}], "minItems": len(before) + 1}
            case "prefixItems", parts:
                for index, part in enumerate(parts):
                    yield {
                        "prefixItems": [*[True] * index, {"anyOf": fails(part, self.shape())}],
                        "minItems": index + 1,
                    }
            case "contains", part if schema.get("minContains", 1) == 1 and "maxContains" not in schema:
                yield {"items": {"anyOf": fails(part, self.shape())}}
            case "pattern", pattern:
                yield {"pattern": matching([], [pattern])}
            case "format", name if str(name) not in formats.PATTERNS | formats.BUILT_IN:
                pass
            case (("then" | "else" | "minContains" | "maxContains"), _) | (("items" | "additionalProperties"), True):
                pass
            case _, bound if key in _OPPOSITES:
                yield {"type": "number", _OPPOSITES[key]: bound}
            case _, size if key[3:] in _SIZED and (key, size > 0) != ("maxProperties", True):  # a key may be repeated
                if key.startswith("max") or size:
                    yield {f"min{key[3:]}": size + 1} if key.startswith("max") else {f"max{key[3:]}": size - 1}
            case _:
                raise UnenforceableError


def as_schema(need: Any) -> Any:
    """Reads what a key depends on, which is a schema or a list of other keys."""
    return {"required": need} if isinstance(need, list) else need


def _member(node: Schema, key: str) -> Any:
    other = "patternProperties" in node or node.get("additionalProperties", True)
    return node.get("properties", {}).get(key, other)


def _kind(value: Any) -> str:
    return "integer" if isinstance(value, float) and value.is_integer() else _KINDS.get(type(value), "object")


def _canonical(value: Any) -> str:
    """Spells equal values alike, such as 1 and 1.0."""
    whole = json.loads(json.dumps(value), parse_float=lambda text: int(n) if (n := float(text)).is_integer() else n)
    return json.dumps(whole, sort_keys=True)


def _named(names: str | list[str]) -> frozenset[str]:
    kinds = frozenset([names] if isinstance(names, str) else names)
    return kinds - {"number"} | _NUMBERS if "number" in kinds else kinds


def _of_kinds(kinds: frozenset[str], known: Shape) -> Schema:
    if known.values is not None:
        return {"enum": [value for value in known.values.values() if _kind(value) in kinds]}
    if kinds & _NUMBERS == {"fraction"}:
        raise UnenforceableError
    return {"type": sorted("number" if kind == "fraction" else kind for kind in kinds)}


def _other_values(values: list[Any], known: Shape) -> Iterator[Schema]:
    listed = set(map(_canonical, values))
    if known.values is not None:
        if others := [value for key, value in known.values.items() if key not in listed]:
            yield {"enum": others}
        return
    kinds = known.kinds & {"integer" if kind in _NUMBERS else kind for kind in map(_kind, values)}
    if kinds & {"array", "object"}:
        raise UnenforceableError
    if rest := known.kinds - kinds - (_NUMBERS if "integer" in kinds else set()):
        yield _of_kinds(rest, known)
    if "boolean" in kinds:
        yield {"enum": [each for each in (True, False) if _canonical(each) not in listed]}
    if "string" in kinds:
        yield {"type": "string", "pattern": matching([], [one_of(each for each in values if isinstance(each, str))])}
    if "integer" in kinds:
        numbers = sorted({each for each in values if _kind(each) in _NUMBERS})
        for low, high in itertools.pairwise([None, *numbers, None]):
            bounds = {"exclusiveMinimum": low, "exclusiveMaximum": high}
            yield {"type": "number"} | {key: bound for key, bound in bounds.items() if bound is not None}
