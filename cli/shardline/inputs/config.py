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
from shardline.inputs.flags import JsonObject, TaskFlags
from shardline.inputs.models import parse_model
from shardline.inputs.vllm_flags import SWITCHES, vllm_flags
from shardline_core.errors import SetupError
from shardline_core.settings import DEPLOYMENT_FIELDS
from shardline_core.typos import Names

MAX_BYTES = 64 << 10
MAX_DEPTH = 16
MODEL_FLAGS = (*DEPLOYMENT_FIELDS, *TaskFlags.__struct_fields__)  # what each of `models:` may set
_FORM = "write each setting as `name: value`, with a space after the colon. A comment begins with #"
_NUMBER = re.compile(r"[-+]?(\d[\d_]*\.?\d*|\.\d+)([eE][-+]?\d+)?")
_BOOLEANS = {"true": True, "yes": True, "on": True, "false": False, "no": False, "off": False}
_SECTIONS = "shardline.config"  # in the context's `meta`: the shared settings that were read, then each model's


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
        help="A YAML file of these settings, with MODEL or a list of `models`. Flags override it.",
    )(naming_lines)


def listed_models(context: click.Context) -> list[dict[str, Any]]:
    """Returns the own settings of each of the file's `models:`."""
    return [own.values for own in context.meta.get(_SECTIONS, [])[1:]]


def _origins_of(message: str, context: click.Context) -> Iterator[str]:
    """Yields the file and line of each setting that a later error mentions, by its flag or as a path."""
    for index, section in enumerate(context.meta.get(_SECTIONS, [])):
        for flag, line in section.lines.items():
            value = (section.values if index else context.params).get(flag.name)
            is_place = isinstance(value, str) and not flag.envvar and (flag.name == "model" or "/" in value)
            named = [*filter(lambda name: name.startswith("--"), flag.opts), *[str(value).removeprefix(".")] * is_place]
            in_force = index or context.get_parameter_source(flag.name) is ParameterSource.DEFAULT_MAP
            if in_force and any(re.search(rf"{re.escape(name)}(?![\w-])", message) for name in named):
                yield f"{section.path}, line {line}, sets {_name(flag)}"


class _Section:
    """Collects the settings at the top of a file, or those of one of its models."""

    def __init__(self, path: Path, context: click.Context, flags: dict[str, click.Parameter]) -> None:
        self.path, self._context, self._flags = path, context, flags
        self.lines: dict[click.Parameter, int] = {}
        self.values: dict[str, Any] = {}

    def read(self, key: ScalarNode, node: Node) -> None:
        line, flag = key.start_mark.line + 1, self._flags.get(normalize_key(key.value))
        if vllm_flags(self._context).settles(*_as_flag(key.value, node), f"{self.path}, line {line}: "):
            if flag:  # such as `max-model-len: auto`, with which a model undoes a shared limit
                self.values.setdefault(str(flag.name), flag.default)
            return
        if flag is None:
            raise _Mistake(key, _unknown(key.value, self._flags))
        if flag in self.lines:
            raise _Mistake(key, f"{_name(flag)} is already set on line {self.lines[flag]}")
        self.lines[flag] = line
        if (value := _value(flag, node, self._context)) is not None:
            self.values[str(flag.name)] = value

    def read_model(self, entry: Node, names: list[Node]) -> None:
        """Reads a model, which is its settings or a MODEL argument. `names` has its key, if `models:` is a mapping."""
        pairs = (
            _pairs(entry) if not isinstance(entry, ScalarNode) else [(ScalarNode("", "model", entry.start_mark), entry)]
        )
        for key, node in pairs:
            name = normalize_key(key.value)
            if name == "name":
                names.append(node)
            elif (flag := self._flags.get(name)) and flag.name not in MODEL_FLAGS:
                raise _Mistake(key, f"{_name(flag)} is the whole server's setting. Put it outside `models:`")
            else:
                self.read(key, node)
        if not self.values.get("model"):
            raise _Mistake(entry, "this model has no source. Add `source:` with a hub id, a folder, a file or a URI")
        if len(names) > 1 or not all(isinstance(each, ScalarNode) and each.value.strip() for each in names):
            raise _Mistake(names[-1], "a model has one name. Put any others in served-model-name")
        try:
            own = {"model": self.values["model"]} if names else parse_model(self.values["model"])
        except SetupError as error:
            raise _Mistake(entry, str(error).rstrip(".")) from None
        for flag in self.lines:  # click joins a list, as it does when a flag is repeated
            if flag.multiple and flag.name in self.values:
                self.values[flag.name] = flag.process_value(self._context, self.values[flag.name])
        named = [
            *(_value(self._flags["model"], each, self._context) for each in names),
            *own.get("served_model_name", ()),
        ]
        if named := [*filter(None, named), *self.values.get("served_model_name", ())]:
            own["served_model_name"] = tuple(named)
        self.values |= own


def _load(context: click.Context, option: click.Parameter, path: Path | None) -> None:
    if path is None:
        return
    flags = {normalize_key(name): flag for flag in context.command.params if flag is not option for name in flag.opts}
    sections = [shared := _Section(path, context, flags)]
    try:
        lists = []
        for key, node in _read_settings(path):
            if normalize_key(key.value) != "models":
                shared.read(key, node)
            elif not _is_null(node):
                lists.append((key, node))
        for key, node in lists:
            if len(sections) > 1 or "model" in shared.values:
                raise _Mistake(key, "the file names its models twice. Put all of them under one `models:`")
            for entry, names in _entries(node):
                sections.append(_Section(path, context, flags | {"source": flags["model"]}))
                sections[-1].read_model(entry, names)
    except _Mistake as mistake:
        raise LineError(path, mistake.line, mistake.problem) from None
    context.default_map = {name: [value] if name == "model" else value for name, value in shared.values.items()}
    context.meta[_SECTIONS] = sections


def _entries(models: Node) -> list[tuple[Node, list[Node]]]:
    """Lists the entries of `models:`, each with its key if it has one."""
    if isinstance(models, ScalarNode) or not models.value:
        raise _Mistake(
            models, "models takes a list. Begin each model on a line of its own, as in `- source: org/model`"
        )
    if isinstance(models, SequenceNode):
        return [(entry, []) for entry in models.value]
    return [(entry, [name]) for name, entry in _pairs(models)]


def _read_settings(path: Path) -> list[tuple[ScalarNode, Node]]:
    text = read_text(path, MAX_BYTES).replace("\N{NO-BREAK SPACE}", " ")
    text = text.expandtabs(8 if "\n " in text else 2)  # if only tabs indent, one is as wide as a list's "- "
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
