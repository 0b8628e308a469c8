"""Makes a command's flags from a settings struct, and checks their values."""

import json
import math
import re
from collections.abc import Callable
from decimal import Decimal
from difflib import get_close_matches
from typing import Annotated, Any, Literal, TypeVar

import click
import msgspec
from msgspec import inspect

from shardline_core.errors import SetupError, quote
from shardline_core.settings import SYNONYMS, about

Command = TypeVar("Command", bound=Callable[..., Any])
Settings = TypeVar("Settings", bound=msgspec.Struct)


class TaskFlags(msgspec.Struct, kw_only=True):
    """Declares vLLM's other ways to say --task."""

    runner: Annotated[Literal["auto", "generate", "pooling"], about("vLLM's flag, read as --task.")] = "auto"
    convert: Annotated[
        Literal["auto", "none", "embed", "classify"], about("vLLM's flag: embed is --task embed, and classify rerank.")
    ] = "auto"


def with_task(flags: dict[str, Any]) -> dict[str, Any]:
    """Returns the flags with those of `TaskFlags` turned into `task`. The most specific one decides."""
    rest = dict(flags)
    converted = {"embed": "embed", "classify": "rerank"}.get(rest.pop("convert", ""), "auto")
    chosen = [task for task in (rest.get("task", "auto"), converted, rest.pop("runner", "auto")) if task != "auto"]
    return rest | {"task": chosen[0]} if chosen else rest


class JsonObject(click.ParamType):  # type: ignore[type-arg]
    name = "json"

    def convert(self, value: Any, param: click.Parameter | None, ctx: click.Context | None) -> Any:
        try:
            parsed = json.loads(value) if isinstance(value, str) else value
        except (ValueError, RecursionError) as error:
            self.fail(f"it is not valid JSON: {error}.", param, ctx)
        if not isinstance(parsed, dict):
            self.fail("it must be a JSON object.", param, ctx)
        return parsed


class Quantity(click.IntRange):
    """An integer that may have vLLM's suffixes: 8k is 8,000, and 8K is 8,192."""

    def convert(self, value: Any, param: click.Parameter | None, ctx: click.Context | None) -> Any:
        if found := re.fullmatch(r"([0-9]{1,12}(?:\.[0-9]{1,6}(?=[km]))?)([kKmM])", str(value)):
            value = int(Decimal(found[1]) * {"k": 1000, "K": 1 << 10, "m": 1000**2, "M": 1 << 20}[found[2]])
        return super().convert(value, param, ctx)


class FiniteRange(click.FloatRange):
    def convert(self, value: Any, param: click.Parameter | None, ctx: click.Context | None) -> Any:
        if not math.isfinite(number := super().convert(value, param, ctx)):
            self.fail(f"{value} is not a number.", param, ctx)
        return number


class Choice(click.Choice):  # type: ignore[type-arg]
    """A choice that also takes torch's dtypes, and vLLM's names for dtypes and tasks."""

    def convert(self, value: Any, param: click.Parameter | None, ctx: click.Context | None) -> Any:
        name = str(value).lower().removeprefix("torch.")
        meant = SYNONYMS.get(name, name)
        return super().convert(meant if meant in self.choices else value, param, ctx)


def check_key(flag: str, key: str | None) -> None:
    if key is not None and not (key and key.isascii() and key.isprintable() and key == key.strip()):
        raise SetupError(f"{flag} must be printable ASCII, not empty, with no space at either end.")


def flags_of(settings: type[msgspec.Struct], only: tuple[str, ...] = ()) -> Callable[[Command], Command]:
    """Returns a decorator that adds a flag for each field with a description, or for those named in `only`."""
    struct = inspect.type_info(settings)
    assert isinstance(struct, inspect.StructType)

    def decorate(command: Command) -> Command:
        for field in reversed(struct.fields):
            if isinstance(field.type, inspect.Metadata) and (not only or field.name in only):
                command = _flag(field, field.type)(command)
        return command

    return decorate


def from_keywords(settings: type[Settings], keywords: dict[str, Any]) -> Settings:
    """Makes settings from Python keywords, which go through the same names, aliases and checks as the flags."""
    context = click.Context(command := flags_of(settings)(flags_of(TaskFlags)(click.Command(None))))
    flags = {name.lstrip("-").replace("-", "_"): flag for flag in command.params for name in flag.opts}
    values = {}
    for name, value in keywords.items():
        if not (flag := flags.get(name)):
            guesses = "".join(f" Did you mean {guess}?" for guess in get_close_matches(name, flags, n=1))
            raise SetupError(f"There is no setting {name}.{guesses}")
        if flag.multiple and isinstance(value, dict):
            value = [f"{key}={item}" for key, item in value.items()]
        try:
            if flag.multiple and value is not None:
                values[str(flag.name)] = flag.process_value(
                    context, value if isinstance(value, list | tuple) else [value]
                )
            elif value is not None:
                given = value if isinstance(flag.type, JsonObject) else str(value)
                values[str(flag.name)] = flag.type(given, flag, context)
        except click.BadParameter as error:
            raise SetupError(f"{name}={quote(value)} is not valid: {error.message}") from None
    return settings(**with_task(values))


def _flag(field: inspect.Field, described: inspect.Metadata) -> Callable[[Command], Command]:
    extra, kind = described.extra or {}, described.type
    if isinstance(kind, inspect.UnionType):  # X | None
        kind = kind.types[0]
    default = field.default_factory() if callable(field.default_factory) else field.default
    return click.option(
        "--" + field.name.replace("_", "-"),
        *extra["alias"].split(),
        field.name,
        type=_click_type(kind),
        is_flag=isinstance(kind, inspect.BoolType),
        multiple=extra["listed"] or isinstance(kind, inspect.VarTupleType),
        callback=(lambda _context, _flag, values: ",".join(values) or None) if extra["listed"] else None,
        default=default,
        show_default=extra["default"] or bool(default),
        envvar=extra["env"] or None,
        show_envvar=bool(extra["env"]),
        help=(described.extra_json_schema or {})["description"],
    )


def _click_type(kind: inspect.Type) -> Any:
    match kind:
        case inspect.IntType():
            return Quantity(kind.ge, kind.le)
        case inspect.FloatType():
            return FiniteRange(kind.ge if kind.gt is None else kind.gt, kind.le, min_open=kind.gt is not None)
        case inspect.LiteralType():
            return Choice(kind.values, case_sensitive=False)
        case inspect.DictType():
            return JsonObject()
        case inspect.BoolType():
            return bool
        case _:
            return str
