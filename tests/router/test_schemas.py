"""Which texts a JSON schema's grammar lets through."""

import calendar
import json
import random

import pytest

from shardline_core.errors import ApiError
from shardline_core.grammars import Matchers
from shardline_router.processing.grammar.compiler import compile_grammar
from shardline_router.processing.grammar.spec import Compiled, grammar_spec
from shardline_router.processing.request import Structure
from shardline_router.protocols.openai.schema import ChatBody
from shardline_router.protocols.validation import validate
from tiny import SMOL_VOCABULARY


@pytest.fixture(scope="module")
def allows(byte_level):
    matchers = Matchers(byte_level.vocabulary.lexicon(SMOL_VOCABULARY))

    def of(schema):
        grammar = compile_grammar(grammar_spec(Structure("schema", json.dumps(schema), ""), None), matchers)
        assert isinstance(grammar, Compiled), grammar
        start = matchers.compile(grammar.grammar)

        def check(text):
            tokens = [*byte_level.encode(text, False), matchers.end]
            return start.validate_tokens(tokens) == len(tokens)

        return check

    return of


@pytest.mark.parametrize("limits", [{}, {"maxLength": 6}])
def test_any_character_may_be_written_as_an_escape(allows, limits):
    check = allows({"type": "string"} | limits)
    assert check(json.dumps("José 🙂")) and check('"José 🙂"')
    assert not check(r'"\ud83d"')
    assert check(json.dumps("é" * 7)) == (not limits)


def test_only_days_that_exist_are_dates(allows):
    check, draw = allows({"type": "string", "format": "date"}), random.Random(0)
    days = [(year, 2, 29) for year in (0, 4, 400, 1900, 2000, 2023, 2024, 2100)] + [(0, 1, 1), (1000, 1, 1)]
    days += [(draw.randrange(10_000), draw.randrange(14), draw.choice([0, 1, 28, 29, 30, 31, 32])) for _ in range(500)]
    for year, month, day in days:
        exists = year > 0 and 1 <= month <= 12 and 1 <= day <= calendar.monthrange(year, month)[1]
        assert check(f'"{year:04}-{month:02}-{day:02}"') == exists, (year, month, day)


@pytest.mark.parametrize(("name", "day"), [("time", ""), ("date-time", "2024-02-29T")])
def test_a_time_has_a_zone_and_an_end(allows, name, day):
    check = allows({"type": "string", "format": name})
    assert all(check(f'"{day}{time}"') for time in ("00:00:00Z", "23:59:59.123456789-03:30"))
    assert not any(check(f'"{day}{time}"') for time in ("10:10:60Z", "24:00:00Z", "10:00:00", "10:00:00.0123456789Z"))


@pytest.mark.parametrize(("kind", "bound"), [("integer", 2**63), ("number", 3.4028235e38), ("number", 1.797e308)])
def test_the_bounds_of_a_languages_types_are_taken(allows, kind, bound):
    check = allows({"type": kind, "minimum": -bound, "maximum": bound - 1})
    assert check("1234567890123456789") and check("-12") and not check("9" * 400)


def test_a_tools_schema_under_another_name_is_refused():
    def body(**function):
        return {"messages": [{"role": "user", "content": "Hi"}], "tools": [{"function": {"name": "f"} | function}]}

    schema = {"type": "object", "properties": {"city": {"type": "string"}}}
    with pytest.raises(ApiError, match=r"tools.0..function.input_schema.*Did you mean parameters"):
        validate(body(input_schema=schema), ChatBody)
    assert validate(body(returns=schema, cache_control={"type": "ephemeral"}), ChatBody).tools[0].function.name == "f"
