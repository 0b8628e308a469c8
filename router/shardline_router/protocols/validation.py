"""Validates a JSON object against a body type. An error names the parameter, the limit and the value."""

import re
from difflib import get_close_matches
from functools import cache
from typing import Annotated, Any, TypeVar

import msgspec
from msgspec import Meta, inspect

from shardline_core.body import Shape
from shardline_core.errors import ApiError, invalid, missing, quote, shorten
from shardline_core.typos import Names
from shardline_router import limits
from shardline_router.metrics.trace import ignore

S = TypeVar("S", bound=Shape)
# The types of the fields that several protocols have.
Count = Annotated[int, Meta(ge=0)]
Positive = Annotated[int, Meta(ge=1)]
StopString = Annotated[str, Meta(max_length=limits.MAX_STOP_CHARACTERS)]
Priority = Annotated[int, Meta(ge=-(2**63), le=2**63 - 1)]
Bias = Annotated[float, Meta(ge=-100, le=100)]
Json = dict[str, Any]

MAX_FIELDS = 256  # of a body, or of one of its messages
_INDEX = re.compile(r"\[\d+\]")
_SEEDS = range(-(1 << 63), 1 << 64)
_LOCATED = re.compile(r"(?P<problem>.*?)(?: - at `\$\.?(?P<path>[^`]*)`)?", re.DOTALL)
_MISSING = re.compile(r"Object missing required field `(\w+)`")
_PATH_STEP = re.compile(r"(\w+)|\[(\d+)\]")


def about(description: str) -> Meta:
    return Meta(description=description)


def validate(value: dict[str, Any], shape: type[S], lenient: bool = False) -> S:
    """Converts a JSON object to the given body type, or raises ApiError naming the parameter at fault.

    With `lenient`, an unknown field is reported as ignored, unless it looks like a slip for one that was not sent.
    """
    fields = _set_fields(value, shape, "", lenient)
    for name, inner in shape.nested.items():
        if isinstance(given := fields.get(name), dict) and not inner.most_in_list:
            fields[name] = _set_fields(given, inner, f"{name}.", lenient)
        elif isinstance(given, list) and len(given) <= inner.most_in_list:
            fields[name] = [
                _set_fields(item, inner, f"{name}[{i}].", lenient) if isinstance(item, dict) else item
                for i, item in enumerate(given)
            ]
    shape.check_fields(fields)
    try:
        return msgspec.convert(fields, shape)
    except msgspec.ValidationError as error:
        raise _refusal(str(error), fields, shape) from None


def check_seed(seed: int | None, param: str) -> None:
    if seed is not None and seed not in _SEEDS:
        raise invalid(param, f"{param} must be from {_SEEDS[0]} to {_SEEDS[-1]}; got {quote(seed)}.")


def unsupported(param: str, message: str) -> ApiError:
    return invalid(param, message, "unsupported_parameter")


def _set_fields(value: dict[str, Any], shape: type[Shape], prefix: str, lenient: bool) -> dict[str, Any]:
    """Returns the fields that are set and have an effect. Raises ApiError for an unknown or unsupported one."""
    if len(value) > MAX_FIELDS:
        where = prefix.removesuffix(".")
        raise invalid(where or None, f"{where or 'The body'} has {len(value)} fields; the limit is {MAX_FIELDS}.")
    fields = {}
    for name, item in value.items():
        if item is None:
            continue
        param = prefix + shorten(name)
        if name in shape.__struct_fields__:
            # JSON has one kind of number, and some languages write every one with a point.
            fields[name] = int(item) if type(item) is float and item.is_integer() and abs(item) <= 2**53 else item
        elif name not in shape.unsupported:
            if name not in shape.ignored:
                _check_unknown(name, param, value, shape, lenient)
            ignore(_INDEX.sub("", prefix) + shorten(name))
        elif item not in shape.unsupported[name]:
            allowed = "".join(f", or send {msgspec.json.encode(idle).decode()}" for idle in shape.unsupported[name][:1])
            raise unsupported(param, f"{param} is not supported; got {quote(item)}. Leave it out{allowed}.")
    return fields


def _check_unknown(name: str, param: str, value: Json, shape: type[Shape], lenient: bool) -> None:
    """Refuses an unknown field if to ignore it would lose what the client meant, as with `toolCalls`."""
    holds_notes = not shape.__struct_config__.forbid_unknown_fields
    meant = _names(shape).respelled(name) if holds_notes else shape.synonyms.get(name) or _names(shape).mistyped(name)
    if not (lenient or holds_notes):
        raise unknown(param, [meant] if meant else get_close_matches(shorten(name), shape.__struct_fields__, 1, 0.75))
    if meant and (meant not in (*value, "function_call") if holds_notes else value.get(meant) is None):
        raise unknown(param, [meant])


def unknown(param: str, meant: list[str]) -> ApiError:
    hint = f" Did you mean {meant[0]}?" if meant else ""
    return invalid(param, f"Unknown parameter {quote(param)}.{hint}", "unknown_parameter")


@cache
def _names(shape: type[Shape]) -> Names:
    return Names(shape.__struct_fields__)


def _refusal(report: str, fields: dict[str, Any], shape: type[Shape]) -> ApiError:
    """Rewords msgspec's report, such as "Expected `float` <= 2.0 - at `$.temperature`"."""
    located = _LOCATED.fullmatch(report)
    assert located, "the pattern matches any text"
    problem, path = located["problem"], located["path"] or ""
    if absent := _MISSING.fullmatch(problem):
        return missing(f"{path}.{absent[1]}".lstrip("."))
    value: Any = fields
    for name, index in _PATH_STEP.findall(path):
        value = value[name or int(index)]
    param = path.removesuffix("[...]")
    if problem.startswith("Invalid enum value"):
        return invalid(param, f"Invalid {param}: expected one of {_options(shape, path)}; got {quote(value)}.")
    expected, wrong_type, _ = problem.replace("`", "").replace(" | null", "").partition(", got ")
    got = f"length {len(value)}" if "of length" in expected else quote(value)
    message = f"Invalid {param}: {expected[0].lower()}{expected[1:]}; got {got}."
    return invalid(param, message, "invalid_type" if wrong_type else "invalid_value")


def _options(shape: type[Shape], path: str) -> str:
    """Lists the values of the Literal at that path, which msgspec's report leaves out."""

    def members(kind: Any) -> list[Any]:
        kind = kind.type if isinstance(kind, inspect.Metadata) else kind
        return (
            [each for part in kind.types for each in members(part)] if isinstance(kind, inspect.UnionType) else [kind]
        )

    kinds = members(inspect.type_info(shape))
    for name, _ in _PATH_STEP.findall(path):
        if name:
            inner = [each.type for kind in kinds for each in getattr(kind, "fields", ()) if each.name == name]
        else:
            inner = [kind.item_type for kind in kinds if hasattr(kind, "item_type")]
        kinds = [each for kind in inner for each in members(kind)]
    return ", ".join(value for kind in kinds for value in getattr(kind, "values", ()))
