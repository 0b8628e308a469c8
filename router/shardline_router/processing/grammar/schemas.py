"""Prepares a client's JSON schema for llguidance.

What it then allows is always valid under the original, but for the keywords that it reports as ignored.
"""

import math
from typing import Any, Literal

from shardline_core.errors import quote
from shardline_core.grammars import GrammarError
from shardline_router.processing.grammar import formats
from shardline_router.processing.grammar.drafts import CHILDREN, CONDITIONS, KEYWORDS, MAPS, Schema, read
from shardline_router.processing.grammar.logic import Logic
from shardline_router.processing.grammar.lowering import MAX_WAYS, RULES
from shardline_router.processing.grammar.patterns import ANY, UnenforceableError, compiles, is_plain, without_nul

# What becomes of a keyword that llguidance lacks. `strict` restates it or refuses the schema, `lenient` restates it or
# ignores it, and `basic` ignores it.
Effort = Literal["strict", "lenient", "basic"]

_SHAPING = {*MAPS, "required", "minProperties", *CHILDREN, "$ref", "const", "enum"}
_COUNTING = {"patternProperties", "minProperties", "maxProperties", "const", "enum"}
_PLAIN = {"type", "properties", "required", "title", "description"}
_COPIED = KEYWORDS - {*CONDITIONS, "minContains", "maxContains", "format", "$ref"}
_DEPENDENCIES = ("dependencies", "dependentRequired", "dependentSchemas")
_EXACT = 2**53 - 1  # the largest integer that every reader of JSON holds exactly
_WIDEST = 2**63 - 1024  # the largest bound that llguidance takes
_ADVICE = {
    "uniqueItems": "uniqueItems is not supported but for a few listed values. Remove it",
    "pattern": "the pattern {} is not supported: it is malformed, too large, or has a look-behind or back-reference. "
    "Simplify it",
}


class Prepared:
    """Holds a schema in llguidance's keywords. With `arguments`, it is a function's and must be an object."""

    def __init__(self, schema: Any, arguments: bool, effort: Effort = "strict") -> None:
        schema = {} if schema is True else schema
        if not isinstance(schema, dict):
            raise GrammarError(f"a schema must be a JSON object; got {quote(schema)}")
        if arguments:
            schema.pop("nullable", None)
        nodes = read(schema)
        if arguments:
            if schema.setdefault("type", "object") != "object":
                raise GrammarError(f"a function's parameters must have the type 'object'; got {quote(schema['type'])}")
            if schema.get("properties") == {} and not _SHAPING & {key for key, value in schema.items() if value}:
                schema.setdefault("additionalProperties", False)
        negates = any(node.keys() & {"not", "if", "oneOf"} for node in nodes)
        for node in nodes:
            _merge(node, negates)
        self.ignored: dict[str, None] = {}
        self.allows_escapes = True  # whether a string may have \u escapes
        self._effort, self._logic, self._restating = effort, Logic(), False
        # These are narrowed only as they are written, since a rule must negate the schema that the client sent.
        self._narrowed = set() if any(map(_intersects, nodes)) else {id(node) for node in nodes}
        self._narrowed -= {id(part) for node in nodes for part in _conditions(node)}
        self._names: dict[int, str] = {}
        self._targets: list[Any] = []
        self.schema: Schema = self._write(schema, ())
        definitions = {}
        for target in self._targets:  # which grows meanwhile
            definitions[self._names[id(target)]] = self._write(target, ())
        self.schema |= {"$defs": definitions} if definitions else {}

    def _write(self, node: Any, around: tuple[Schema, ...]) -> Any:
        """Returns a schema in llguidance's keywords. `around` has the others that the same value meets."""
        if isinstance(node, bool):
            return node
        if self._restating:  # a rule may repeat a part, and so may the rules within that part
            self._logic.spend(5)
        written: Schema = {}
        clauses: list[Any] = []
        for key, value in node.items():
            if key == "$ref":
                written[key] = self._reference(value)
            elif key in ("anyOf", "allOf"):
                written[key] = [self._write(each, (*around, node)) for each in value]
            elif key in RULES and not _is_built_in(node, key, self._effort):
                clauses += self._lower(node, key, around, MAX_WAYS // math.prod(map(_ways, clauses)))
            elif key == "pattern":
                written[key] = without_nul(value)
            elif key == "patternProperties":
                written[key] = {without_nul(name): self._write(each, ()) for name, each in value.items()}
            elif key == "properties":
                written[key] = {name: self._write(each, ()) for name, each in value.items()}
            elif key == "prefixItems":
                written[key] = [self._write(each, ()) for each in value]
            elif key in _COPIED:
                written[key] = self._write(value, ()) if key in CHILDREN else value
        if "minProperties" in written and _may_repeat_keys(node):
            self.ignored["minProperties"] = None
        if "patternProperties" in node and "patternProperties" not in written:
            written.pop("additionalProperties", None)  # it depends on the patterns, so their clause has it
        if (name := str(node.get("format"))) in formats.PATTERNS and not node.keys() & {"const", "enum"}:
            clauses.append({"pattern": without_nul(f"^{formats.PATTERNS[name]}$")})
        elif name in formats.BUILT_IN:
            written["format"] = formats.BUILT_IN[name]
        encoding = formats.ENCODINGS.get(str(node.get("contentEncoding")).lower())
        if encoding and not node.keys() & {"const", "enum", "pattern"}:
            clauses.append({"pattern": f"^{encoding}$"})
        _clamp(written)
        if id(node) in self._narrowed:
            if _lists_its_keys(node):
                written.setdefault("additionalProperties", False)  # or a model may invent keys until its limit
            if _is_open_multiple(node):
                written |= {"minimum": node.get("minimum", -_EXACT), "maximum": _EXACT}
        if self._effort == "strict" and _tells_keys_apart(written):
            # llguidance takes a listed key that is spelled with \u for another key, unless keys have a pattern.
            if id(node) in self._narrowed and not (clauses or node.keys() & _COUNTING):
                clauses.append({"patternProperties": {f"^{ANY}*$": True}, "additionalProperties": False})
            else:
                self.allows_escapes = False
        if clauses:
            written["allOf"] = [*written.pop("allOf", ()), *clauses]  # last, so that keys keep the schema's order
        return written

    def _reference(self, target: Any) -> str:
        """Names a copy of the target under $defs, since the place that it came from may be rewritten."""
        if id(target) not in self._names:
            self._names[id(target)] = str(len(self._targets))
            self._targets.append(target)
        return f"#/$defs/{self._names[id(target)]}"

    def _lower(self, node: Schema, key: str, around: tuple[Schema, ...], room: int) -> list[Any]:
        """Returns the written schemas that stand for one keyword, in at most `room` alternatives."""
        rule, kind = RULES[key]
        try:
            known = self._logic.shape(*around, node)
            if kind and kind not in known.kinds:
                return []
            clauses = rule(self._logic, node, known)
            if key == "oneOf" and all(a is b for a, b in zip(clauses[0]["anyOf"], node[key], strict=True)):
                return [self._write(clauses[0], (*around, node))]  # no larger than it was
            if self._effort != "basic":
                written = self._restate(clauses, (*around, node))
                if math.prod(map(_ways, written)) <= max(room, 1):
                    return written
        except UnenforceableError:
            pass
        options = [self._write(each, (*around, node)) for each in node[key]] if key == "oneOf" else []
        if self._effort == "strict":
            if options:
                return [{"oneOf": options}]  # llguidance refuses it, unless it can tell them apart
            advice = _ADVICE.get(key, f"{key} is not supported as it is used here. Remove it")
            raise GrammarError(f"{advice.format(quote(node[key]) if key == 'pattern' else '')}, or turn strict off.")
        self.ignored[key] = None
        return [{"anyOf": options}] if options else []

    def _restate(self, clauses: list[Any], around: tuple[Schema, ...]) -> list[Any]:
        outer, self._restating = self._restating, True
        try:
            return [self._write(clause, around) for clause in clauses]
        finally:
            self._restating = outer


def _is_built_in(node: Schema, key: str, effort: Effort) -> bool:
    """Tells whether llguidance enforces a keyword as it is used here."""
    if effort == "basic" and key not in (
        "pattern",
        "multipleOf",
    ):  # it may fail on the others where it has to intersect two schemas
        return False
    match key:
        case "pattern":
            return is_plain(node[key])
        case "multipleOf":
            return node[key] <= 0 or compiles({"type": "number", key: node[key]})
        case "patternProperties":
            return compiles({key: dict.fromkeys(node[key], True)})
        case "minProperties" | "maxProperties":
            outline = {name: dict.fromkeys(node[name], True) for name in ("properties",) if name in node}
            outline |= {name: node[name] for name in ("required", "minProperties", "maxProperties") if name in node}
            closed = node.get("additionalProperties") is False and "patternProperties" not in node
            if key == "minProperties" and effort == "strict" and _may_repeat_keys(node):
                return False
            return compiles(outline | {"type": "object", "additionalProperties": not closed})
    return False


def _tells_keys_apart(written: Schema) -> bool:
    """Tells whether an object allows keys besides those that it has rules for."""
    counted = "minProperties" in written and written.get("required")
    return bool(counted or any(map(written.get, MAPS))) and written.get("additionalProperties") is not False


def _ways(schema: Any) -> int:
    """Counts the alternatives that llguidance multiplies a written schema out to."""
    if isinstance(schema, bool):
        return 1
    options = max(1, sum(map(_ways, schema.get("anyOf", ()))))
    return options * math.prod(map(_ways, schema.get("allOf", ())))


def _clamp(node: Schema) -> None:
    """Clamps the bounds of an int64, a float or a double, which generated schemas have, to what llguidance takes."""
    for sign, keys in ((1, ("maximum", "exclusiveMaximum")), (-1, ("minimum", "exclusiveMinimum"))):
        for key in keys:
            if key in node and sign * node[key] > _WIDEST:
                node[key] = sign * _WIDEST


def _merge(node: Schema, negates: bool) -> None:
    """Merges an allOf of plain objects with different keys into one object, which can then be closed."""
    parts = node.get("allOf")
    if not parts or node.keys() & (_SHAPING - {"allOf"}):
        return
    if not all(isinstance(part, dict) and part.keys() <= _PLAIN and _lists_its_keys(part) for part in parts):
        return
    properties = {key: value for part in parts for key, value in part["properties"].items()}
    objects = all(each.get("type", "object") == "object" for each in (node, *parts))
    if negates and not any("type" in each for each in (node, *parts)):
        return  # it would come to reject other types
    if objects and len(properties) == sum(len(part["properties"]) for part in parts):
        del node["allOf"]
        required = [key for part in parts for key in part.get("required", [])]
        node |= {"type": "object", "properties": properties, "required": required}


def _conditions(node: Schema) -> list[Schema]:
    """Returns the parts that describe a node's own value a second time, with all the parts inside them."""
    found: list[Any] = [node.get(key) for key in (*CONDITIONS, "contains")]
    found += [each for key in _DEPENDENCIES for each in node.get(key, {}).values()]
    for part in found:  # which grows meanwhile
        if isinstance(part, list):
            found += part
        elif isinstance(part, dict):
            found += [*(part.get(key) for key in CHILDREN), *part.get("properties", {}).values()]
    return [part for part in found if isinstance(part, dict)]


def _intersects(node: Schema) -> bool:
    """Tells whether a value must meet or fail several schemas, in which case none of them may be closed."""
    if ("oneOf" in node and "discriminator" not in node) or len(node.get("allOf", ())) > 1:
        return True
    parts = _conditions(node)
    named = [key for part in parts for key in (*part.get("properties", ()), *part.get("required", ()))]
    for needs in (node.get(key, {}) for key in _DEPENDENCIES):
        named += [*needs, *(key for need in needs.values() if isinstance(need, list) for key in need)]
    if any("$ref" in part for part in parts) or any(key not in node.get("properties", ()) for key in named):
        return True
    return len(_SHAPING & node.keys()) > 1 and any(key in node for key in ("$ref", "anyOf", "oneOf", "allOf"))


def _may_repeat_keys(node: Schema) -> bool:
    """Tells whether an object could reach its minProperties by writing one key twice, which llguidance counts twice."""
    closed = node.get("additionalProperties") is False and "patternProperties" not in node
    return not closed and node.get("minProperties", 0) > len(set(node.get("required", ()))) + 1


def _is_open_multiple(node: Schema) -> bool:
    """Tells whether it is an unbounded multipleOf, where a model may write digits until max_tokens."""
    if node.get("type") != "integer" or node.keys() & {"maximum", "exclusiveMaximum", "const", "enum"}:
        return False
    least = (node.get("minimum", 0), node.get("exclusiveMinimum", 0))
    small = node.get("multipleOf") in range(2, 101)  # with bounds, a large one overflows llguidance's lexer
    return small and all(abs(bound) < _EXACT // 2 for bound in least)


def _lists_its_keys(node: Schema) -> bool:
    wants_more = {"patternProperties", "propertyNames", "unevaluatedProperties", "minProperties", "maxProperties"}
    if not node.get("properties") or node.keys() & {*wants_more, "const", "enum"}:
        return False
    return all(key in node["properties"] for key in node.get("required", ()))
