"""Reads the file of API keys. Any word of it may be a key, so an error gives a line's number and never its text.

The file is composed into nodes, which keep their text and line. `yaml.safe_load` would read the key 0123 as 83.
"""

import json
import re
import unicodedata
from difflib import get_close_matches
from pathlib import Path
from typing import Annotated, Any

import msgspec
import yaml
from msgspec import Meta, Struct
from yaml import MappingNode, Node, ScalarNode, SequenceNode

from shardline_core.errors import SetupError

VERSION = 1
MAX_BYTES = 1 << 20

Name = Annotated[str, Meta(pattern=r"\A\w[\w.@+ -]{0,63}\Z")]
Limit = Annotated[int, Meta(ge=1, le=1 << 53)]
_NAME = "up to 64 letters, digits, spaces and any of _.@+-"
_EXPECTED = {"name": _NAME, "cache": _NAME, "min_priority": "a whole number"}
_GROUPED_DIGITS = re.compile(r"\d{1,3}([,_]\d{3})+")
_VARIABLE = re.compile(r"\$\{.*\}|^\$[A-Z_]+$|^\{\{.*\}\}$")


class ApiKey(Struct, frozen=True, kw_only=True):
    """Says what one named key may use. It does not hold the key."""

    name: Name
    max_open_requests: Limit | None = None
    max_sequences: Limit | None = None
    requests_per_minute: Limit | None = None
    tokens_per_minute: Limit | None = None
    min_priority: int | None = None  # lower goes sooner
    cache: Name | None = None  # keys that name the same prefix cache share it. By default it is the key's name


_TYPES = {field.name: field.type for field in msgspec.structs.fields(ApiKey)}


class _Mistake(Exception):
    def __init__(self, node: Node, problem: str) -> None:
        super().__init__(f"line {node.start_mark.line + 1}: {problem}")


def read_keys_file(path: Path) -> str:
    """Returns the file's text, or raises SetupError."""
    try:
        if path.exists() and not path.is_file():  # to open a pipe could block for ever
            raise SetupError(f"--api-keys-file {path} is not a regular file.")
        with path.open("rb") as file:
            data = file.read(MAX_BYTES + 1)
        if len(data) > MAX_BYTES:
            raise SetupError(f"--api-keys-file {path} is larger than the limit of {MAX_BYTES} bytes.")
        return data.decode(json.detect_encoding(data), "replace")  # a comment may be in any encoding
    except OSError as error:
        raise SetupError(f"--api-keys-file {path} cannot be read: {error.strerror}.") from None


def parse_keys(text: str, path: Path) -> dict[str, ApiKey]:
    """Maps each secret to its entry, or raises SetupError."""
    text = unicodedata.normalize("NFKC", text).expandtabs()  # which also makes a no-break space a plain one
    try:
        if (root := yaml.compose(text, yaml.BaseLoader)) is not None:
            return _keys(root)
        problem = "line 1: it is empty. To have no keys, write `keys: []`"
    except _Mistake as mistake:
        problem = str(mistake)
    except yaml.MarkedYAMLError as error:
        mark = (str(error.context).startswith("while scanning") and error.context_mark) or error.problem_mark
        advice = "Indent with spaces, and put a value with special characters in quotes"
        problem = f"line {mark.line + 1 if mark else 1}: it is not valid YAML. {advice}"
    except yaml.reader.ReaderError as error:
        line = text.count("\n", 0, error.position) + 1
        problem = f"line {line}: it holds a control character"
    except (RecursionError, ValueError, OverflowError):
        problem = "line 1: it is nested too deeply, or has an escape that is no character"
    raise SetupError(f"--api-keys-file {path}, {problem}.")


def _keys(root: Node) -> dict[str, ApiKey]:
    top = _fields(root, ("version", "keys"))
    if "version" in top and top["version"].value not in (f"{VERSION}", f"{VERSION}.0"):
        raise _Mistake(top["version"], f"this Shardline reads only version {VERSION} of the file")
    if not isinstance(listed := top.get("keys", root), SequenceNode):
        raise _Mistake(listed, "`keys` must be a list, with `- name:` and `key:` for each. For none, write `keys: []`")
    keys: dict[str, ApiKey] = {}
    names = set()
    for node in listed.value:
        fields = _fields(node, ("key", *ApiKey.__struct_fields__))
        for required in ("name", "key"):
            if required not in fields:
                raise _Mistake(node, f"the entry has no {required}")
        secrets = fields.pop("key")
        entry = ApiKey(**{name: _value(name, value) for name, value in fields.items()})
        if entry.name in names:
            raise _Mistake(node, "an earlier entry has this name. To give one name several keys, write `key: [A, B]`")
        names.add(entry.name)
        for each in secrets.value if isinstance(secrets, SequenceNode) else [secrets]:
            if keys.setdefault(_secret(each), entry) is not entry:
                raise _Mistake(each, "an earlier entry has this key")
    return keys


def _fields(node: Node, known: tuple[str, ...]) -> dict[str, Node]:
    """Returns a mapping's values by name, without those that are null."""
    if not isinstance(node, MappingNode):
        raise _Mistake(node, f"write `{known[0]}: VALUE` and its like here, with a space after each colon")
    fields = {}
    for label, value in node.value:
        name = re.sub("[ -]", "_", label.value.lower()) if isinstance(label, ScalarNode) else ""
        if name not in known:
            close = get_close_matches(name[:80], known, n=1)
            advice = f"It is like {close[0]}" if close else f"The fields are {', '.join(known)}"
            raise _Mistake(label, f"the field is unknown. {advice}")
        if name in fields:
            raise _Mistake(label, f"{name} is there twice. Each entry of the list begins with a dash")
        if isinstance(value, ScalarNode) and not value.style and not value.value and name != "keys":
            raise _Mistake(label, f"{name} has no value. Put one that begins with #, & or ! in quotes")
        fields[name] = value
    return {name: value for name, value in fields.items() if not _is_null(value)}


def _is_null(node: Node) -> bool:
    return isinstance(node, ScalarNode) and not node.style and node.value.lower() in ("", "~", "null")


def _value(name: str, node: Node) -> Any:
    text = node.value
    if isinstance(text, str) and name not in ("name", "cache") and _GROUPED_DIGITS.fullmatch(text):
        text = re.sub("[,_]", "", text)
    try:
        if isinstance(text, str) and (value := msgspec.convert(text, _TYPES[name], strict=False)) is not None:
            return value
    except msgspec.ValidationError:
        pass
    expected = _EXPECTED.get(name, "a whole number above 0. For no limit, leave it out")
    raise _Mistake(node, f"{name} must be {expected}")


def _secret(node: Node) -> str:
    text = node.value.strip() if isinstance(node, ScalarNode) else ""
    if not re.fullmatch("[!-~]+", text):
        raise _Mistake(node, "a key must be printable ASCII, with no spaces")
    if _VARIABLE.search(text):
        raise _Mistake(node, "variables are not expanded. Write the key itself")
    if text.endswith((",", ";")) and isinstance(node, ScalarNode) and not node.style:
        raise _Mistake(node, "remove the comma or semicolon after the key, or put the key in quotes")
    return text
