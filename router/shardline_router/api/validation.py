"""Checks a JSON object against its schema, and words the refusal: the parameter, the limit and the value."""

import re
from difflib import get_close_matches
from typing import Any, TypeVar

import msgspec

from shardline_router.api.schema import ChatMessage, Shape, StreamOptions
from shardline_router.errors import ApiError, invalid, quote, shorten
from shardline_router.limits import MAX_MESSAGES

S = TypeVar("S", bound=Shape)

_LOCATED = re.compile(r"(?P<problem>.*?)(?: - at `\$\.?(?P<path>[^`]*)`)?", re.DOTALL)
_MISSING = re.compile(r"Object missing required field `(\w+)`")
_PATH_STEP = re.compile(r"(\w+)|\[(\d+)\]")


def validate(value: dict[str, Any], shape: type[S]) -> S:
    fields = _set_fields(value, shape, "")
    if isinstance(options := fields.get("stream_options"), dict):
        fields["stream_options"] = _set_fields(options, StreamOptions, "stream_options.")
    if isinstance(messages := fields.get("messages"), list) and len(messages) <= MAX_MESSAGES:
        fields["messages"] = [
            _set_fields(message, ChatMessage, f"messages[{i}].") if isinstance(message, dict) else message
            for i, message in enumerate(messages)
        ]
    try:
        return msgspec.convert(fields, shape)
    except msgspec.ValidationError as error:
        raise _refusal(str(error), fields) from None


def unsupported(param: str, message: str) -> ApiError:
    return invalid(param, message, "unsupported_parameter")


def _set_fields(value: dict[str, Any], shape: type[Shape], prefix: str) -> dict[str, Any]:
    """The fields that ask for something. Raises if one of them is not the shape's."""
    fields = {}
    for name, item in value.items():
        if item is None:
            continue
        param = prefix + shorten(name)
        if name in shape.__struct_fields__:
            # JSON has one kind of number, and some languages write every one with a point.
            fields[name] = int(item) if type(item) is float and item.is_integer() and abs(item) <= 2**53 else item
        elif name not in shape.unsupported:
            close = get_close_matches(shorten(name), shape.__struct_fields__, n=1, cutoff=0.75)
            hint = f" Did you mean {close[0]}?" if close else ""
            raise invalid(param, f"Unknown parameter {quote(param)}.{hint}", "unknown_parameter")
        elif item not in shape.unsupported[name]:
            allowed = "".join(f", or send {msgspec.json.encode(idle).decode()}" for idle in shape.unsupported[name][:1])
            raise unsupported(param, f"{param} is not supported; got {quote(item)}. Leave it out{allowed}.")
    return fields


def _refusal(report: str, fields: dict[str, Any]) -> ApiError:
    """Rewords msgspec's report, such as "Expected `float` <= 2.0 - at `$.temperature`"."""
    located = _LOCATED.fullmatch(report)
    assert located, "the pattern matches any text"
    problem, path = located["problem"], located["path"] or ""
    if missing := _MISSING.fullmatch(problem):
        param = f"{path}.{missing[1]}".lstrip(".")
        return invalid(param, f"{param} is required.", "missing_required_parameter")
    value: Any = fields
    for name, index in _PATH_STEP.findall(path):
        value = value[name or int(index)]
    param = path.removesuffix("[...]")
    expected, wrong_type, _ = problem.replace("`", "").replace(" | null", "").partition(", got ")
    got = f"length {len(value)}" if "of length" in expected else quote(value)
    message = f"Invalid {param}: {expected[0].lower()}{expected[1:]}; got {got}."
    return invalid(param, message, "invalid_type" if wrong_type else "invalid_value")
