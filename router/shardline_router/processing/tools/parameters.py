"""Finds the types that a tool's JSON schema gives its parameters. The schema may be malformed or recursive."""

from collections.abc import Iterator
from typing import Any
from urllib.parse import unquote

Schema = dict[str, Any]

_NAMES = {str: "string", bool: "boolean", int: "integer", float: "number", list: "array", dict: "object"}
ANY_TYPE = frozenset({*_NAMES.values(), "null"})
_MAX_DEPTH = 32


class ParameterTypes:
    """Answers for one tool, following $ref, allOf, anyOf and oneOf."""

    def __init__(self, root: Schema) -> None:
        self._root = root
        self._known: dict[int, frozenset[str]] = {}
        self._others: list[Any] = []  # the schemas of parameters that are not listed
        self.listed: dict[str, list[Any]] = {}
        for node in self._branches([root]):
            if isinstance(properties := node.get("properties"), dict):
                for key, schema in properties.items():
                    self.listed.setdefault(key, []).append(schema)
            if isinstance(others := node.get("additionalProperties"), dict):
                self._others.append(others)

    def types(self, key: str) -> frozenset[str]:
        found = [self._types(schema, 0) for schema in self.listed.get(key, self._others)]
        return frozenset().union(*(each for each in found if each != ANY_TYPE)) or ANY_TYPE

    def takes(self, keys: set[str]) -> bool:
        """Tells whether the schema lists all of these keys, and requires no other."""
        nodes = (self._root, self.target(self._root))
        required = [key for node in nodes if isinstance(node, dict) for key in _list(node.get("required"))]
        return keys <= self.listed.keys() and all(str(key) in keys for key in required)

    def names(self, key: str, text: str) -> bool:
        """Tells whether the text is one of the strings that the parameter's schema lists."""
        return any(text in _options(node) for node in self._branches(self.listed.get(key, self._others)))

    def _types(self, node: Any, depth: int) -> frozenset[str]:
        if not isinstance(node, dict) or depth > _MAX_DEPTH:
            return ANY_TYPE
        if id(node) not in self._known:
            self._known[id(node)] = types = ANY_TYPE  # which is what a cycle finds
            declared = {name for name in _list(node.get("type")) or [node.get("type")] if isinstance(name, str)}
            types &= (declared | {"integer"} if "number" in declared else declared) & ANY_TYPE or ANY_TYPE
            types &= {_NAMES.get(type(option), "null") for option in _options(node)} or ANY_TYPE
            for part in (self.target(node), *_list(node.get("allOf"))):
                types &= self._types(part, depth + 1)
            for parts in filter(None, (_list(node.get("anyOf")), _list(node.get("oneOf")))):
                types &= frozenset().union(*(self._types(part, depth + 1) for part in parts))
            self._known[id(node)] = types | {"null"} if node.get("nullable") is True else types
        return self._known[id(node)]

    def _branches(self, nodes: list[Any]) -> Iterator[Schema]:
        """Yields these schemas, and each one that they are made of, once."""
        waiting, seen = list(nodes), set()
        while waiting:
            if isinstance(node := waiting.pop(), dict) and id(node) not in seen:
                seen.add(id(node))
                yield node
                waiting += [part for key in ("allOf", "anyOf", "oneOf") for part in _list(node.get(key))]
                waiting.append(self.target(node))

    def target(self, node: Schema) -> Any:
        """Returns what a local $ref points to, if there is one."""
        if not isinstance(reference := node.get("$ref"), str) or reference.partition("/")[0] != "#":
            return None
        target: Any = self._root
        for step in unquote(reference).split("/")[1:]:
            try:
                target = target[int(step) if isinstance(target, list) else step.replace("~1", "/").replace("~0", "~")]
            except (LookupError, TypeError, ValueError):
                return None
        return target


def _list(value: Any) -> list[Any]:
    return value if isinstance(value, list) else []


def _options(node: Schema) -> list[Any]:
    return [node["const"]] if "const" in node else _list(node.get("enum"))
