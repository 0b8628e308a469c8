"""`--config FILE`: reads a command's flags from a YAML file.

The file is composed into nodes, which keep their text and line, and each value goes through its flag's own parser.
`yaml.safe_load` would read `1:4` as 64, `0123` as 83 and `no` as false.
"""

import functools
import re
from collections.abc import Callable, Iterator, Sequence
from pathlib import Path
from typing import Any, cast

import click
import yaml
from click.core import ParameterSource
from yaml import MappingNode, Node, ScalarNode, SequenceNode

from shardline.inputs.datafile import LineError, normalize_key, read_text
from shardline.inputs.flags import JsonObject
from shardline.inputs.vllm_flags import SWITCHES, vllm_flags
from shardline_core.errors import SetupError
from shardline_core.typos import Names

MAX_BYTES = 64 << 10
MAX_DEPTH = 16
_FORM = "write each setting as `name: value`, with a space after the colon. A comment begins with #"
_NUMBER = re.compile(r"[-+]?(\d[\d_]*\.?\d*|\.\d+)([eE][-+]?\d+)?")
_BOOLEANS = {"true": True, "yes": True, "on": True, "false": False, "no": False, "off": False}
_ORIGINS = "shardline.config"  # in the context's `meta`: the file and line of each setting that was read


class _Mistake(Exception):
    def __init__(self, where: Node | yaml.Mark, problem: str) -> None:
        self.line, self.problem = (where.start_mark if isinstance(where, Node) else where).line + 1, problem


def config_flag(command: Callable[..., Any]) -> Callable[..., Any]:
    """Adds --config to a command. Its values become defaults, so flags and environment variables override them."""

    @functools.wraps(command)
    def naming_lines(**flags: Any) -> Any:
        try:
            return command(**flags)
        except SetupError as error:
            if origins := list(_origins_of(str(error), click.get_current_context())):
                raise SetupError(f"{error} ({'; '.join(origins)})") from error
            raise

    return click.option(
        "--config",
        metavar="FILE",
        type=click.Path(path_type=Path, readable=False),
        is_eager=True,
        expose_value=False,
        callback=_load,
        help="A YAML file of these settings, and MODEL. Flags override it.",
    )(naming_lines)


def _origins_of(message: str, context: click.Context) -> Iterator[str]:
    """Yields the file and line of each setting that a later error mentions, by its flag or as a path."""
    for flag, origin in context.meta.get(_ORIGINS, {}).items():
        value = context.params[flag.name]
        is_place = isinstance(value, str) and not flag.envvar and (flag.name == "model" or "/" in value)
        named = [*filter(lambda name: name.startswith("--"), flag.opts), *[str(value).removeprefix(".")] * is_place]
        from_file = context.get_parameter_source(flag.name) is ParameterSource.DEFAULT_MAP
        if from_file and any(re.search(rf"{re.escape(name)}(?![\w-])", message) for name in named):
            yield origin


def _load(context: click.Context, option: click.Parameter, path: Path | None) -> None:
    if path is None:
        return
    flags = {normalize_key(name): flag for flag in context.command.params if flag is not option for name in flag.opts}
    lines: dict[click.Parameter, int] = {}
    values = {}
    try:
        for key, node in _read_settings(path):
            if vllm_flags(context).settles(*_as_flag(key.value, node), f"{path}, line {key.start_mark.line + 1}: "):
                continue
            if (flag := flags.get(normalize_key(key.value))) is None:
                raise _Mistake(key, _unknown(key.value, flags))
            if flag in lines:
                raise _Mistake(key, f"{_name(flag)} is already set on line {lines[flag]}")
            lines[flag] = key.start_mark.line + 1
            if (value := _value(flag, node, context)) is not None:
                values[str(flag.name)] = value
    except _Mistake as mistake:
        raise LineError(path, mistake.line, mistake.problem) from None
    context.default_map = values
    context.meta[_ORIGINS] = {flag: f"{path}, line {line}, sets {_name(flag)}" for flag, line in lines.items()}


def _read_settings(path: Path) -> list[tuple[ScalarNode, Node]]:
    text = read_text(path, MAX_BYTES).expandtabs().replace("\N{NO-BREAK SPACE}", " ")
    try:
        _refuse_slips(text)
        root = yaml.compose(text, yaml.BaseLoader)
    except yaml.reader.ReaderError as error:
        raise LineError(path, text.count("\n", 0, error.position) + 1, "it holds a control character") from None
    except yaml.MarkedYAMLError as error:  # PyYAML's own message quotes the line, which may hold an API key
        reason = ", ".join(filter(None, [error.context, error.problem]))
        unclosed = reason.startswith("while scanning") or "<stream end>" in reason
        mark = (unclosed and error.context_mark) or error.problem_mark
        advice = "Check its indentation, and put a value with special characters in quotes"
        problem = _FORM if "simple key" in reason else f"it is not valid YAML ({reason}). {advice}"
        raise LineError(path, mark.line + 1 if mark else 1, problem) from None
    return [] if root is None or _is_null(root) else _pairs(root)


def _refuse_slips(text: str) -> None:
    """Refuses what is valid YAML but is almost surely a mistake in a settings file."""
    depth = 0
    for event in yaml.parse(text, yaml.BaseLoader):
        start, end = cast(tuple[yaml.Mark, yaml.Mark], (event.start_mark, event.end_mark))
        depth += isinstance(event, yaml.CollectionStartEvent) - isinstance(event, yaml.CollectionEndEvent)
        if depth > MAX_DEPTH + 1:
            raise _Mistake(start, f"it is nested more than {MAX_DEPTH} deep")
        if getattr(event, "anchor", None) or getattr(event, "tag", None):
            raise _Mistake(start, "anchors and tags are not read. Put a value that begins with &, * or ! in quotes")
        if isinstance(event, yaml.ScalarEvent) and not event.style:
            if start.line != end.line and start.column == 0:
                raise _Mistake(start, _FORM)
            if start.line != end.line:
                raise _Mistake(end, f"it runs on from line {start.line + 1}. Check its indentation, and any commas")
            if event.value.endswith((";", ",")):
                raise _Mistake(start, f"remove the {event.value[-1]!r} at the end of the value, or put it in quotes")


def _pairs(node: Node) -> list[tuple[ScalarNode, Node]]:
    if not isinstance(node, MappingNode):
        raise _Mistake(node, _FORM)
    for key, _ in node.value:
        if not isinstance(key, ScalarNode):
            raise _Mistake(key, _FORM)
    return list(node.value)


def _name(flag: click.Parameter) -> str:
    return flag.opts[0].removeprefix("--")


def _as_flag(key: str, node: Node) -> tuple[str, str]:
    """Spells a setting as vLLM's command line would, where a switch that is off has `no-` in front."""
    name, text = key.lower().replace("_", "-").lstrip("-"), node.value if isinstance(node, ScalarNode) else ""
    return f"--no-{name}" if _BOOLEANS.get(text.lower()) is False and f"--{name}" in SWITCHES else f"--{name}", text


def _unknown(key: str, flags: dict[str, click.Parameter]) -> str:
    meant = Names(flags).mistyped(key)
    advice = f"Did you mean {_name(flags[meant])}?" if meant else "The names are those of the flags in --help"
    return f"{key[:80]!r} is not a setting. {advice}"


def _value(flag: click.Parameter, node: Node, context: click.Context) -> Any:
    """Parses a value; None leaves the default. Flags with an environment variable are keys, and are never quoted."""
    name = _name(flag)
    if _is_null(node):
        if flag.envvar and not node.value:  # to go on with no key would leave the server open
            raise _Mistake(node, f"{name} is empty. Remove the line, or put a key that begins with # in quotes")
        return None
    if isinstance(node, MappingNode) and isinstance(flag.type, JsonObject):
        return _json_value(node)
    parts: Sequence[Node] = node.value if isinstance(node, SequenceNode) and flag.multiple else [node]
    if not all(isinstance(part, ScalarNode) for part in parts):
        raise _Mistake(node, f"{name} takes one value, as its flag does. Put one with brackets or braces in quotes")
    text = ",".join(part.value for part in parts).rstrip("\n")
    if re.search(r"\$\{\w+.*\}|^\$[A-Z_]+$", text):
        instead = f"Remove the line, and set {flag.envvar}" if flag.envvar else "Write the value, or pass the flag"
        raise _Mistake(node, f"variables are not expanded. {instead}")
    try:
        return [part.value.rstrip("\n") for part in parts] if flag.multiple else flag.type.convert(text, flag, context)
    except click.BadParameter as error:
        raise _Mistake(node, f"{name}: {error.message}") from None


def _is_null(node: Node) -> bool:
    return isinstance(node, ScalarNode) and not node.style and node.value.lower() in ("", "~", "null")


def _json_value(node: Node) -> Any:
    """Converts a node with JSON's types, so `1e6` is a number. PyYAML would leave it as text."""
    if isinstance(node, SequenceNode):
        return [_json_value(item) for item in node.value]
    if isinstance(node, MappingNode):
        values = {}
        for key, value in _pairs(node):
            if key.value in values:
                raise _Mistake(key, f"{key.value!r} is there twice")
            values[key.value] = _json_value(value)
        return values
    assert isinstance(node, ScalarNode)
    if node.style:
        return node.value
    if not _NUMBER.fullmatch(node.value):
        return None if _is_null(node) else _BOOLEANS.get(node.value.lower(), node.value)
    try:
        return float(node.value) if set(node.value) & set(".eE") else int(node.value)
    except ValueError:
        raise _Mistake(node, "the number cannot be read") from None
