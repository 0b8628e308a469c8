"""Restates the keywords that llguidance lacks in those that it has, as further schemas that a value must meet."""

import itertools
import math
from collections.abc import Callable
from typing import Any

from shardline_router.processing.grammar import formats
from shardline_router.processing.grammar.drafts import KEYWORDS, Schema
from shardline_router.processing.grammar.logic import Logic, Shape, as_schema
from shardline_router.processing.grammar.patterns import ANY, UnenforceableError, matching, one_of, plain

MAX_WAYS = 256  # the alternatives that one value's rewritten keywords may multiply out to
_CONTAINS_WITHIN = 8  # the first items of an array, among which `contains` is met
_MAX_PATTERNS = 4  # that overlap in one patternProperties


def _one_of(logic: Logic, node: Schema, known: Shape) -> list[Any]:
    """Lets a value meet any option, provided that it fails each other option that it could meet too."""
    options = node["oneOf"]
    shapes = [logic.shape(*known.nodes, option) for option in options]
    lists = [logic.shape(option).values for option in options]
    if None not in lists and sum(len(each or ()) for each in lists) == len(logic.union(options)[1] or ()):
        return [{"anyOf": options}]
    extras: list[list[Any]] = [[] for _ in options]
    for pair in itertools.combinations(range(len(options)), 2):
        if not logic.disjoint(shapes[pair[0]], shapes[pair[1]]):
            for own, other in (pair, pair[::-1]):
                extras[own].append(_unlike(logic, options[other], shapes[own]))
    return [{"anyOf": [{"allOf": [a, *more]} if more else a for a, more in zip(options, extras, strict=True)]}]


def _unlike(logic: Logic, other: Any, own: Shape) -> Schema:
    if own.keys and own.kinds == {"object"}:
        for key in sorted(logic.shape(other).required - own.required - own.keys.keys()):
            return {"properties": {key: False}}  # the simplest way, which only rules out a key that it does not list
    return {"anyOf": logic.failing(other, own, rough=True)}


def _not(logic: Logic, node: Schema, known: Shape) -> list[Any]:
    return [{"anyOf": logic.failing(node["not"], known)}]


def _if(logic: Logic, node: Schema, known: Shape) -> list[Any]:
    if not node.keys() & {"then", "else"}:
        return []
    otherwise = {"allOf": [{"anyOf": logic.failing(node["if"], known)}, node.get("else", True)]}
    return [{"anyOf": [{"allOf": [node["if"], node.get("then", True)]}, otherwise]}]


def _dependencies(keyword: str) -> "Rule":
    def rule(logic: Logic, node: Schema, known: Shape) -> list[Any]:
        return [
            {"anyOf": [{"properties": {key: False}}, {"type": "object", "required": [key], "allOf": [as_schema(need)]}]}
            for key, need in node[keyword].items()
        ]

    return rule


def _property_names(logic: Logic, node: Schema, known: Shape) -> list[Any]:
    names = logic.shape(node["propertyNames"], {"type": "string"})
    if (values := _listed(names)) is None:
        return [{"patternProperties": {_as_pattern(logic, names): True}, "additionalProperties": False}]
    if known.keys or known.required or "minProperties" in node or not values:
        return [{"properties": dict.fromkeys(values, True), "additionalProperties": False}]
    # Unlike listed keys, these may come in any order.
    return [{"patternProperties": {one_of(values): True}, "additionalProperties": False, "maxProperties": len(values)}]


def _listed(shape: Shape) -> list[Any] | None:
    return None if shape.values is None else list(shape.values.values()) if _only_lists(shape) else None


def _only_lists(shape: Shape) -> bool:
    return all(node.keys() & KEYWORDS <= {"type", "enum", "const", "$ref", "allOf"} for node in shape.nodes)


def _as_pattern(logic: Logic, shape: Shape) -> str:
    """Returns one pattern for the strings of a shape."""
    logic.spend(20)
    wanted = [] if "string" in shape.kinds else [r"[^\s\S]"]
    if shape.values:
        wanted.append(one_of(each for each in shape.values.values() if isinstance(each, str)))
    for node in shape.nodes:
        if node.keys() & {"oneOf", "if", "$dynamicRef", "$recursiveRef"} or str(node.get("format")) in formats.BUILT_IN:
            raise UnenforceableError
        wanted += plain(node["pattern"]) if "pattern" in node else ()
        if str(node.get("format")) in formats.PATTERNS:
            wanted.append(f"^{formats.PATTERNS[node['format']]}$")
        if node.keys() & {"minLength", "maxLength"}:
            wanted.append(f"^{ANY}{{{node.get('minLength', 0)},{node.get('maxLength', '')}}}$")
        choices = [node["anyOf"]] if "anyOf" in node else []
        choices += [logic.failing(node["not"], logic.shape({"type": "string"}))] if "not" in node else []
        for options in choices:
            wanted.append("|".join(_as_pattern(logic, logic.shape(each)) for each in options) or r"[^\s\S]")
    return wanted[0] if len(wanted) == 1 else matching(wanted)


def _pattern_properties(logic: Logic, node: Schema, known: Shape) -> list[Any]:
    """Splits patterns that overlap, or that llguidance cannot read, into ones that do not."""
    patterns = node["patternProperties"]
    if len(patterns) > _MAX_PATTERNS:
        raise UnenforceableError
    split = {}
    for count in range(1, len(patterns) + 1):
        for met in itertools.combinations(patterns, count):
            pattern = matching(met, [each for each in patterns if each not in met])
            split[pattern] = {"allOf": [patterns[each] for each in met]}
    split.pop(matching([], [""]), None)  # which no key matches
    listed = dict.fromkeys(node.get("properties", ()), True)
    return [
        {
            "properties": listed,
            "patternProperties": split,
            "additionalProperties": node.get("additionalProperties", True),
        }
    ]


def _subsets(items: list[Any], size: int) -> list[tuple[Any, ...]]:
    if math.comb(len(items), min(size, len(items), MAX_WAYS)) > MAX_WAYS:
        raise UnenforceableError
    return list(itertools.combinations(items, size)) if size <= len(items) else []


def _min_properties(logic: Logic, node: Schema, known: Shape) -> list[Any]:
    optional = [key for key in known.keys if key not in known.required]
    more = node["minProperties"] - len(known.required)
    if more > len(optional) and (node.get("additionalProperties") is not False or "patternProperties" in node):
        raise UnenforceableError
    return [{"anyOf": [{"required": list(keys)} for keys in _subsets(optional, more)]}] if more > 0 else []


def _max_properties(logic: Logic, node: Schema, known: Shape) -> list[Any]:
    optional = [key for key in known.keys if key not in known.required]
    if (more := node["maxProperties"] - len(known.required)) < 0:
        return [{"not": {"type": "object"}}]
    subsets = [(*sorted(known.required), *keys) for keys in _subsets(optional, min(more, len(optional)))]
    return [{"anyOf": [{"properties": dict.fromkeys(keys, True), "additionalProperties": False} for keys in subsets]}]


def _unique_items(logic: Logic, node: Schema, known: Shape) -> list[Any]:
    """Lists the orders in which an array can hold distinct values of a short list."""
    if node.get("maxItems", 2) < 2:
        return []
    listed = logic.shape(node.get("items", True)).values
    if listed is None or "prefixItems" in node:
        raise UnenforceableError
    values = list(listed.values())
    if (most := min(len(values), node.get("maxItems", len(values)))) < 2:
        return [{"maxItems": 1}]
    if most > MAX_WAYS or math.perm(len(values), most - 1) > MAX_WAYS:
        raise UnenforceableError
    ways = []
    for order in itertools.permutations(range(len(values)), most - 1):
        last = {"enum": [value for index, value in enumerate(values) if index not in order]}
        ways.append({"prefixItems": [*({"const": values[index]} for index in order), last], "items": False})
    return [{"anyOf": ways}]


def _contains(logic: Logic, node: Schema, known: Shape) -> list[Any]:
    if "maxContains" in node:
        raise UnenforceableError
    if not (least := node.get("minContains", 1)):
        return []
    if least > _CONTAINS_WITHIN:
        raise UnenforceableError
    ways = []
    for places in _subsets(list(range(min(node.get("maxItems", _CONTAINS_WITHIN), _CONTAINS_WITHIN))), least):
        items = [node["contains"] if index in places else True for index in range(places[-1] + 1)]
        ways.append({"prefixItems": items, "minItems": len(items)})
    return [{"anyOf": ways}]


def _evaluated(logic: Logic, node: Schema, keyword: str) -> Shape:
    """Returns the shape that says what `keyword` covers, if that does not depend on the value."""
    shape = logic.shape(node)
    varying = {"anyOf", "oneOf", "if", "dependentSchemas", "dependencies", "contains", "patternProperties"}
    if any(each.keys() & varying or (keyword in each and each is not node) for each in shape.nodes):
        raise UnenforceableError
    return shape


def _unevaluated_properties(logic: Logic, node: Schema, known: Shape) -> list[Any]:
    rest = node["unevaluatedProperties"]
    if rest is True or any("additionalProperties" in each for each in logic.shape(node).nodes):
        return []
    keys = _evaluated(logic, node, "unevaluatedProperties").keys
    return [{"properties": dict.fromkeys(keys, True), "additionalProperties": rest}]


def _unevaluated_items(logic: Logic, node: Schema, known: Shape) -> list[Any]:
    rest = node["unevaluatedItems"]
    if rest is True or any("items" in each for each in logic.shape(node).nodes):
        return []
    count = max(len(each.get("prefixItems", ())) for each in _evaluated(logic, node, "unevaluatedItems").nodes)
    return [{"prefixItems": [True] * count, "items": rest}]


def _pattern(logic: Logic, node: Schema, known: Shape) -> list[Any]:
    return [{"pattern": each} for each in plain(node["pattern"])]


def _impossible(logic: Logic, node: Schema, known: Shape) -> list[Any]:
    raise UnenforceableError


Rule = Callable[[Logic, Schema, Shape], list[Any]]
# Each keyword's rule, and the one kind of value that the keyword restricts.
RULES: dict[str, tuple[Rule, str | None]] = {
    "oneOf": (_one_of, None),
    "not": (_not, None),
    "if": (_if, None),
    **{key: (_dependencies(key), "object") for key in ("dependencies", "dependentRequired", "dependentSchemas")},
    "propertyNames": (_property_names, "object"),
    "patternProperties": (_pattern_properties, "object"),
    "minProperties": (_min_properties, "object"),
    "maxProperties": (_max_properties, "object"),
    "unevaluatedProperties": (_unevaluated_properties, "object"),
    "uniqueItems": (_unique_items, "array"),
    "contains": (_contains, "array"),
    "unevaluatedItems": (_unevaluated_items, "array"),
    "pattern": (_pattern, "string"),
    "multipleOf": (_impossible, None),  # one with more digits than llguidance takes
    "$dynamicRef": (_impossible, None),
    "$recursiveRef": (_impossible, None),
}
