"""Counts the pydantic field types whose schemas are refused, in the form in which each client sends them."""

import datetime
import enum
import ipaddress
import json
import re
import uuid
from collections import deque
from collections.abc import Callable
from decimal import Decimal
from pathlib import Path
from typing import Annotated, Any, Literal

import agents
import anthropic
import click
import msgspec
import openai
import pydantic
from pydantic import BaseModel, Field
from pydantic_ai.profiles.openai import OpenAIJsonSchemaTransformer

from benchmarks.schemas import Cat, Dog, Owner, Tree
from benchmarks.script import run_script
from shardline_core.grammars import Matchers
from shardline_core.messages import Lexicon
from shardline_router.processing.grammar.compiler import compile_grammar
from shardline_router.processing.grammar.spec import Fault, grammar_spec
from shardline_router.processing.request import Structure

Color = enum.StrEnum("Color", ["red", "green", "blue"])
Level = enum.IntEnum("Level", ["low", "high"])
_OWN_TYPES = (
    "AnyUrl AnyHttpUrl HttpUrl FileUrl AwareDatetime NaiveDatetime PastDate FutureDate PositiveInt NegativeFloat "
    "NonNegativeInt FiniteFloat StrictBool StrictStr SecretStr Base64Str Base64UrlBytes ByteSize UUID4 IPvAnyAddress "
    "IPvAnyNetwork Json JsonValue"
)
TYPES: list[Any] = [
    *(str, int, float, bool, bytes, None, Any, Decimal, Path, uuid.UUID, re.Pattern, Color, Level, Cat, Owner, Tree),
    *(datetime.date, datetime.time, datetime.datetime, datetime.timedelta),
    *(ipaddress.IPv4Address, ipaddress.IPv6Address, ipaddress.IPv4Network),
    *(Literal["a", "b"], Literal[1], int | None, int | str, Cat | Dog, list[Cat] | None),
    *(list[str], list[Cat], list[list[int]], deque[int], tuple[int, str], tuple[int, ...]),
    *(set[str], set[int], frozenset[str], set[Color]),
    *(dict[str, int], dict[str, Any], dict[int, str], dict[Color, int], dict[Literal["a", "b"], Cat]),
    dict[uuid.UUID, int],
    *(getattr(pydantic, name) for name in _OWN_TYPES.split()),
    Annotated[str, Field(min_length=1, max_length=9)],
    Annotated[str, Field(pattern=r"^\d{3}-\w+$")],
    Annotated[int, Field(gt=0, multiple_of=5)],
    Annotated[float, Field(ge=0, lt=1, multiple_of=0.01)],
    Annotated[Decimal, Field(max_digits=5, decimal_places=2)],
    Annotated[list[int], Field(min_length=1, max_length=3)],
    Annotated[dict[str, int], Field(min_length=1)],
    Annotated[dict[str, int], Field(min_length=2)],
    Annotated[Cat | Dog, Field(discriminator="kind")],
]


def _pydantic_ai(model: type[BaseModel]) -> tuple[Any, bool]:
    transformer = OpenAIJsonSchemaTransformer(model.model_json_schema())
    return transformer.walk(), transformer.is_strict_compatible


# Each gives a model's schema, and whether it is strict.
CLIENTS: dict[str, Callable[[type[BaseModel]], tuple[Any, bool]]] = {
    "pydantic's own, not strict": lambda model: (model.model_json_schema(), False),
    "pydantic's own, strict": lambda model: (model.model_json_schema(), True),
    "openai": lambda model: (openai.pydantic_function_tool(model)["function"]["parameters"], True),
    "anthropic": lambda model: (anthropic.transform_schema(model), True),
    "openai-agents": lambda model: (agents.AgentOutputSchema(model).json_schema(), True),
    "pydantic-ai": _pydantic_ai,
}


@click.command(help=__doc__)
def schema_coverage() -> None:
    tokens = msgspec.msgpack.encode([bytes([byte]) for byte in range(256)])
    matchers = Matchers(Lexicon(key=b"bytes", tokens=tokens, special=()))
    for client, convert in CLIENTS.items():
        sent, refused = 0, []
        for kind in TYPES:
            try:
                schema, strict = convert(pydantic.create_model("Reply", field=(kind, ...)))
            except (ValueError, agents.UserError):  # the client itself cannot send it
                continue
            sent += 1
            spec = grammar_spec(Structure("schema", json.dumps(schema), "schema", strict), None)
            assert spec
            if isinstance(verdict := compile_grammar(spec, matchers), Fault):
                refused.append(f"  {kind}: {verdict.reason}")
        click.echo("\n".join([f"{client}: {len(refused)} of {sent} refused", *refused]))


if __name__ == "__main__":
    run_script(schema_coverage)
