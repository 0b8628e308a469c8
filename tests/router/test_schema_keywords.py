"""The keywords that llguidance lacks are restated, ignored or refused, and no invalid value gets through."""

import asyncio
import itertools
import json
import re
from contextlib import closing
from random import Random

import jsonschema
import pytest

from benchmarks.schemas import INTEGER, record
from instances import BYTES, LEXICON, accepts, compiled, wander
from shardline_core.errors import ApiError
from shardline_router.processing.grammar import checker
from shardline_router.processing.grammar.patterns import plain
from shardline_router.processing.grammar.spec import Compiled, Fault, grammar_spec
from shardline_router.processing.request import Structure

STRING, COLORS = {"type": "string"}, {"enum": ["red", "green", "blue"]}
ABC = {"type": "object", "properties": {"a": INTEGER, "b": INTEGER, "c": STRING}}
PETS = {name: record(kind={"const": name}) for name in ("cat", "dog")}


def matcher_of(schema, strict=True):
    result = compiled(schema, strict)
    assert isinstance(result, Compiled), result
    return BYTES.compile(result.grammar)


@pytest.mark.parametrize(
    ("schema", "valid", "invalid"),
    [
        ({"oneOf": [{"$ref": f"#/$defs/{name}"} for name in PETS], "$defs": PETS}, [{"kind": "dog"}], [{"kind": "a"}]),
        (ABC | {"oneOf": [{"required": ["a"]}, {"required": ["b"]}]}, [{"a": 1}, {"b": 1}], [{}, {"a": 1, "b": 1}]),
        ({"oneOf": [STRING, COLORS]}, ["re", "redder"], ["red"]),
        ({"oneOf": [INTEGER | {"minimum": 3}, INTEGER | {"maximum": 5}]}, [2, 6], [3, 5]),
        (STRING | {"not": {"pattern": "ab"}}, ["ba", ""], ["cab"]),
        (INTEGER | {"not": {"enum": [0, 2]}}, [-1, 1, 3], [0, 2]),
        (
            ABC | {"if": record(a={"const": 1}), "then": {"required": ["b"]}, "else": {"required": ["c"]}},
            [{"a": 1, "b": 2}, {"a": 2, "c": ""}, {"c": ""}],
            [{"a": 1, "c": ""}, {"a": 2, "b": 2}, {"c": "", "d": 1}],
        ),
        (ABC | {"dependencies": {"b": ["a"]}}, [{}, {"a": 1}, {"a": 1, "b": 2}], [{"b": 1}]),
        (ABC | {"dependentSchemas": {"a": record(b={"const": 1})}}, [{"b": 2}, {"a": 1, "b": 1}], [{"a": 1, "b": 2}]),
        ({"propertyNames": COLORS, "additionalProperties": INTEGER}, [{"blue": 1, "red": 2}], [{"a": 1}, {"red": ""}]),
        ({"propertyNames": {"pattern": "^a", "maxLength": 2}}, [{"ab": 1}], [{"abc": 1}, {"b": 1}]),
        ({"patternProperties": {"^a": INTEGER, "b$": {"minimum": 2}}}, [{"ab": 2, "a": 1}], [{"ab": 1}, {"ab": ""}]),
        (ABC | {"minProperties": 2, "maxProperties": 2}, [{"a": 1, "c": ""}], [{"a": 1}, {"a": 1, "b": 1, "c": ""}]),
        ({"items": COLORS, "uniqueItems": True}, [[], ["blue", "red", "green"]], [["red", "blue", "red"]]),
        ({"items": INTEGER, "contains": {"const": 7}}, [[1, 7, 2]], [[], [1, 2]]),
        ({"allOf": [ABC], "unevaluatedProperties": False}, [{"a": 1}], [{"d": 1}]),
        (record(a=COLORS | {"nullable": True}), [{"a": None}, {"a": "red"}], [{"a": 1}, None]),
        ({"properties": {"a": {"type": "any", "required": True}}}, [{"a": 1}], [{}]),
        (STRING | {"pattern": r"^(?!^[-+.]*$)[+-]?0*\d*\.?\d*$"}, ["-1.5", ".5"], ["", "-."]),
        (STRING | {"pattern": r'^[^-"\\]*$'}, ["a\n"], ['"', "\\", "-"]),
        (STRING | {"not": {"pattern": '"'}}, ["a\\"], ['a"']),
        (STRING | {"contentEncoding": "base64"}, ["", "YQ==", "YWJj"], ["Y", "YQ", "a b="]),
        (STRING | {"format": "regex"}, [r"^(a|[0-9]+)\.$"], ["(", "*"]),
        (STRING | {"format": "uri-reference"}, ["../a?b#c", "https://a.b/c"], ["a b", "%"]),
        (record(a=INTEGER) | {"$defs": {"unused": {"uniqueItems": True}}}, [{"a": 1}], [{}]),
        ({"allOf": [record(a=INTEGER), record(b=INTEGER)]}, [{"a": 1, "b": 2}], [{"a": 1, "b": 2, "c": 3}]),
        ({"allOf": [record(a=INTEGER), record(a={"minimum": 1}, b=INTEGER)]}, [{"a": 1, "b": 2}], [{"a": 0, "b": 2}]),
    ],
)
def test_a_restated_keyword_is_enforced_whether_strict_or_not(schema, valid, invalid):
    for strict in (True, False):
        matcher = matcher_of(schema, strict)
        assert [value for value in valid + invalid if accepts(matcher, json.dumps(value))] == valid
    assert compiled(schema, False).ignored == ()


@pytest.mark.parametrize(
    ("keyword", "schema", "valid"),
    [
        ("uniqueItems", {"type": "array", "items": STRING, "uniqueItems": True}, ["a", "b"]),
        ("minProperties", {"type": "object", "minProperties": 2}, {"a": 1, "b": 2}),  # a key could come twice
        ("oneOf", {"oneOf": [INTEGER, {"type": "number"}]}, 1.5),
        ("pattern", STRING | {"pattern": r"(a)\1"}, "aa"),
        ("not", INTEGER | {"not": {"multipleOf": 2}}, 1),
    ],
)
def test_what_cannot_be_enforced_is_refused_if_strict_and_otherwise_reported(keyword, schema, valid):
    fault = compiled(schema := record(a=schema))
    assert isinstance(fault, Fault) and ("one_of" if keyword == "oneOf" else keyword) in fault.reason
    assert compiled(schema, False).ignored == (keyword,)
    matcher = matcher_of(schema, False)
    assert accepts(matcher, json.dumps({"a": valid})) and not accepts(matcher, '{"a": true}')


def test_the_checker_reports_a_cached_grammars_keywords_too_and_refuses_them_unless_lenient(monkeypatch):
    source, reported = json.dumps({"type": "array", "uniqueItems": True}), []
    spec = grammar_spec(Structure("schema", source, "response_format", strict=False), None)
    monkeypatch.setattr(checker, "ignore", reported.append)

    async def scenario():
        with closing(checker.GrammarChecker()) as lenient, closing(checker.GrammarChecker(lenient=False)) as strict:
            assert await lenient.compile(spec, LEXICON) == await lenient.compile(spec, LEXICON)
            with pytest.raises(ApiError, match="uniqueItems is not supported"):
                await strict.compile(spec, LEXICON)

    asyncio.run(scenario())
    assert reported == ["uniqueItems"] * 2


@pytest.mark.parametrize(
    ("schema", "text"),
    [
        (ABC | {"additionalProperties": True}, '{"KEY": ""}'),
        ({"patternProperties": {"^a": INTEGER}}, '{"KEY": ""}'),
        ({"allOf": [ABC, {"properties": {"a": {"minimum": 1}}}]}, '{"KEY": ""}'),
        ({"oneOf": [{"required": ["a"]}, {"required": ["b"]}]}, '{"b": 1, "KEY": 1}'),
        ({"required": ["a"], "minProperties": 2}, '{"a": 1, "KEY": 1}'),
    ],
)
def test_a_strict_schemas_key_cannot_be_spelled_with_an_escape_to_pass_as_another(schema, text):
    matcher = matcher_of(schema | {"type": "object"})
    assert accepts(matcher, text.replace("KEY", "d")) and not accepts(matcher, text.replace("KEY", r"\u0061"))


def test_rewriting_gives_up_before_it_multiplies_out():
    nested = INTEGER
    for _ in range(40):
        nested = {"type": "array", "contains": nested}
    needs = {"dependentRequired": {f"a{i}": [f"b{i}"] for i in range(40)}}
    for schema, keyword in (nested, "contains"), (needs, "dependentRequired"), ({"pattern": "(?=a).{30}$"}, "pattern"):
        result = compiled(schema, False)
        assert keyword in result.ignored and len(result.grammar) < 10_000


def random_regex(random, depth=3):
    if not depth:
        return random.choice(["a", "b", ".", "[^a]", r"\w", "-", "^", "$", r"\b"])
    form = random.choice(["{}{}", "{}{}", "(?:{}|{})", "(?:{})*{}", "(?:{}){{1,2}}{}", "(?={}){}", "(?!{}){}"])
    return form.format(random_regex(random, depth - 1), random_regex(random, random.randrange(depth)))


def test_a_pattern_with_look_aheads_matches_the_same_strings_once_it_is_plain():
    texts = ["".join(chars) for size in range(5) for chars in itertools.product("ab-", repeat=size)]
    for seed in range(150):
        pattern = random_regex(Random(seed))
        rewritten = [re.compile(each) for each in plain(pattern)]
        for text in texts:
            assert all(each.search(text) for each in rewritten) == bool(re.search(pattern, text)), (pattern, text)


def random_schema(random, depth=2):
    def part():
        return random_schema(random, depth - 1)

    def keys():
        return random.sample(["a", "b", "ab"], random.randint(1, 2))

    leaves = {
        "type": lambda: random.choice(["object", "object", "array", "string", "integer", ["number", "null"]]),
        "enum": lambda: random.sample(["a", "b", 0, 1, True, None], 3),
        "required": keys,
        "pattern": lambda: random.choice(["^a", "b$", "^(?!a)", r"^[^\\]*$"]),
        "dependentRequired": lambda: {"a": keys()},
        "uniqueItems": lambda: True,
        **dict.fromkeys(("minimum", "exclusiveMaximum", "minLength", "maxLength"), lambda: random.randint(0, 2)),
        **dict.fromkeys(("minItems", "maxItems", "maxProperties"), lambda: random.randint(0, 2)),
    }
    branches = {
        **dict.fromkeys(("not", "if", "then", "else", "items", "contains", "propertyNames"), part),
        **dict.fromkeys(("additionalProperties", "unevaluatedProperties"), lambda: random.choice([False, part()])),
        **dict.fromkeys(("oneOf", "anyOf", "allOf", "prefixItems"), lambda: [part(), part()]),
        **dict.fromkeys(("properties", "patternProperties", "dependentSchemas"), lambda: {k: part() for k in keys()}),
    }
    names = ["type"] * random.randint(0, 1) + random.sample(list(leaves), random.randint(0, 2))
    names += random.sample(list(branches), random.randint(1, 3)) if depth else []
    return {name: (leaves | branches)[name]() for name in names}


def test_no_invalid_value_of_a_random_strict_schema_can_be_written():
    atoms = [None, True, 0, 1, 2, 0.5, "", "a", "b", "ab", [], {}]
    values = (
        atoms + [[a, b] for a in atoms[2:8] for b in atoms[2:8]] + [{k: v} for k in ("a", "b", "ab") for v in atoms]
    )
    values += [{"a": a, "b": b} for a in atoms for b in atoms]
    checked = 0
    for seed in range(120):
        result = compiled(schema := random_schema(Random(seed)))
        if isinstance(result, Compiled):
            matcher, validator = BYTES.compile(result.grammar), jsonschema.Draft202012Validator(schema)
            texts = [text for text in map(json.dumps, values) if accepts(matcher, text)]
            for text in texts + [text for walk in range(4) if (text := wander(matcher, walk, 60))]:
                assert validator.is_valid(json.loads(text)), (seed, schema, text)
                checked += 1
    assert checked > 2000
