"""Reads a JSON schema of any draft, or of OpenAPI, into one spelling, in which a `$ref` holds the schema it names."""

from collections.abc import Iterator
from typing import Any
from urllib.parse import unquote, urljoin

from shardline_core.errors import quote
from shardline_core.grammars import GrammarError

Schema = dict[str, Any]

MAPS = ("properties", "patternProperties")
CHILDREN = ("items", "prefixItems", "additionalProperties", "anyOf", "oneOf", "allOf")
CONDITIONS = ("not", "if", "then", "else")
_OTHERS = ("additionalItems", "extends", "contains", "propertyNames", "unevaluatedItems", "unevaluatedProperties")
_IDLE = {"uniqueItems": False, "propertyNames": {"type": "string"}, "minProperties": 0}  # these restrict nothing
_SCHEMA, _COUNT, _NUMBER = (dict, bool), (int,), (int, float)
_TYPES: dict[str, tuple[type, ...]] = {
    **dict.fromkeys((*CONDITIONS, *_OTHERS[2:], "additionalProperties", "items"), _SCHEMA),
    **dict.fromkeys((*MAPS, "dependentRequired", "dependentSchemas", "dependencies"), (dict,)),
    **dict.fromkeys(("prefixItems", "anyOf", "oneOf", "allOf", "enum", "required"), (list,)),
    **{f"{end}{of}": _COUNT for end in ("min", "max") for of in ("Length", "Items", "Properties", "Contains")},
    **dict.fromkeys(("minimum", "maximum", "exclusiveMinimum", "exclusiveMaximum", "multipleOf"), _NUMBER),
    "type": (str, list),
    "pattern": (str,),
    "uniqueItems": (bool,),
}
_NAMES = {dict: "an object", list: "an array", str: "a string", int: "a number", bool: "true or false"}
KEYWORDS = {*_TYPES, "const", "format", "$ref", "$dynamicRef", "$recursiveRef"}


def read(root: Schema) -> list[Schema]:
    """Rewrites a schema in place, and returns all of its parts that are in use."""
    places = {"": root}
    bases: dict[int, str] = {}
    _index(root, "", places, bases)
    nodes, seen = [root], {id(root)}
    for node in nodes:  # which grows meanwhile
        if isinstance(reference := node.get("$ref"), str):
            node["$ref"] = _resolve(reference, bases[id(node)], places, bases)
        elif reference is not None:
            raise GrammarError(f"$ref must be a string; got {quote(reference)}")
        for child in (*_children(node), node.get("$ref")):
            if isinstance(child, dict) and id(child) not in seen:
                seen.add(id(child))
                nodes.append(child)
    for node in nodes:  # a parent comes before its properties, and reads their `required`
        _modernize(node)
    for node in nodes:
        if isinstance(node.get("required"), bool):
            del node["required"]
        _check(node)
    return nodes + [inner for node in nodes if (inner := _allow_null(node))]


def _children(node: Schema, maps: tuple[str, ...] = ()) -> Iterator[Schema]:
    groups = [node.get(key) for key in (*CHILDREN, *CONDITIONS, *_OTHERS)]
    for key in (*MAPS, "dependencies", "dependentSchemas", *maps):
        if isinstance(node.get(key), dict):
            groups += node[key].values()
    for group in groups:
        yield from (each for each in (group if isinstance(group, list) else [group]) if isinstance(each, dict))


def _index(node: Schema, base: str, places: dict[str, Any], bases: dict[int, str]) -> None:
    """Records the URI that each part's references start from, and the parts that have a name."""
    if id(node) in bases:
        return
    # Files of the older drafts often give every part an `id` and still point from the root, so it only names a part.
    hidden = bases and "$ref" in node and "draft-0" in str(places[""].get("$schema"))  # as all beside a $ref was then
    for key in () if hidden else ("$id", "id"):
        if isinstance(name := node.get(key), str):
            places.setdefault(uri := _join(base, name).removesuffix("#"), node)
            if "#" not in uri and (key == "$id" or not bases):
                base = uri
                break
    if isinstance(anchor := node.get("$anchor", node.get("$dynamicAnchor")), str):
        places[f"{base}#{anchor}"] = node
    bases[id(node)] = base
    for child in _children(node, ("$defs", "definitions")):
        _index(child, base, places, bases)


def _join(base: str, reference: str) -> str:
    try:
        return base + reference if reference.startswith("#") else urljoin(base, reference)
    except ValueError:
        return reference


def _resolve(reference: str, base: str, places: dict[str, Any], bases: dict[int, str]) -> Any:
    document, _, pointer = (uri := _join(base, reference)).partition("#")
    if uri in places and not pointer.startswith("/"):
        return places[uri]
    if document not in places:
        raise GrammarError(f"it refers to {uri}, and remote references are never fetched. Put that schema under $defs.")
    anchor, *steps = unquote(pointer).split("/")
    target = None if anchor else places[document]
    for step in steps:
        if isinstance(target, list):
            target = {str(index): each for index, each in enumerate(target)}
        target = target.get(step.replace("~1", "/").replace("~0", "~")) if isinstance(target, dict) else None
    if isinstance(target, dict):
        _index(target, document, places, bases)
    elif not isinstance(target, bool):
        raise GrammarError(f"it refers to {quote(reference)}, which does not exist or is not a schema")
    return target


def _modernize(node: Schema) -> None:
    for key, value in list(node.items()):
        if key != "const" and value in (None, _IDLE.get(key)):
            del node[key]
        elif key.startswith(("min", "max")) and type(value) is float and value.is_integer() and abs(value) < 2**53:
            node[key] = int(value)  # some languages write every number with a point
    if node.get("type") == "any":
        del node["type"]
    if "divisibleBy" in node:
        node.setdefault("multipleOf", node.pop("divisibleBy"))
    if isinstance(bases := node.pop("extends", None), dict | list):
        node.setdefault("allOf", bases if isinstance(bases, list) else [bases])
    for bound, exclusive in (("minimum", "exclusiveMinimum"), ("maximum", "exclusiveMaximum")):
        if isinstance(node.get(exclusive), bool) and node.pop(exclusive) and bound in node:
            node[exclusive] = node.pop(bound)
    if isinstance(node.get("items"), list):
        node["prefixItems"], node["items"] = (
            node["items"],
            node.get("additionalItems") in (None, {}) or node["additionalItems"],
        )
    if isinstance(node.get("dependencies"), dict):
        for key, needs in node["dependencies"].items():
            node["dependencies"][key] = [needs] if isinstance(needs, str) else needs
    if isinstance(members := node.get("properties"), dict):
        marked = [key for key, each in members.items() if isinstance(each, dict) and each.get("required") is True]
        if marked:
            node["required"] = [*(listed if isinstance(listed := node.get("required"), list) else ()), *marked]
    if node.get("not") in ({}, True):  # zod's way to say that a value may be absent
        del node["not"]
        node["enum"] = []


def _check(node: Schema) -> None:
    for key in node.keys() & _TYPES.keys():
        if type(value := node[key]) not in _TYPES[key] or (_TYPES[key] is _COUNT and value < 0):
            wanted = "a whole number of 0 or more" if _TYPES[key] is _COUNT else _NAMES[_TYPES[key][0]]
            raise GrammarError(f"{key} must be {wanted}; got {quote(value)}")
    names = [*node.get("required", ()), *(node["type"] if isinstance(node.get("type"), list) else ())]
    parts = [each for key in ("prefixItems", "anyOf", "oneOf", "allOf") for each in node.get(key, ())]
    for key in (*MAPS, "dependentRequired", "dependentSchemas", "dependencies"):
        for each in node.get(key, {}).values():
            if isinstance(each, list) and key not in MAPS:
                names += each
            else:
                parts.append(each)
    for wanted, values, types in (
        ("a name must be a string", names, str),
        ("a schema must be an object", parts, _SCHEMA),
    ):
        for value in values:
            if not isinstance(value, types):
                raise GrammarError(f"{wanted}; got {quote(value)}")


def _allow_null(node: Schema) -> Schema | None:
    """Turns OpenAPI's `nullable` into a choice of null and the rest of the schema, which it returns."""
    if node.pop("nullable", None) is not True:
        return None
    inner = dict(node)
    node.clear()
    node["anyOf"] = [inner, {"type": "null"}]
    return inner
