"""Rewrites a command line from the forms that vLLM's parser takes into those that click takes."""

import json
import re
from collections import defaultdict, deque
from contextlib import suppress
from typing import Any, NamedTuple

import click

from shardline.inputs.flags import JsonObject
from shardline.inputs.vllm_flags import vllm_flags
from shardline_core.errors import shorten
from shardline_core.typos import Names

_FLAG = re.compile(
    r"(?P<name>-O(?=\d)|--?[A-Za-z][\w-]*)(?P<path>(?:\.[\w+-]+)*)(?:(?:=|(?<=-O))(?P<value>.*))?", re.DOTALL
)
_LISTS = ("--cudagraph-capture-sizes", "--cuda-graph-sizes", "--lora-target-modules", "--ignore-patterns")


class _Bare(NamedTuple):
    """Holds a word that is no flag's first value."""

    word: str
    after: str = ""  # the flag before it


def rewrite(arguments: list[str], context: click.Context) -> list[str]:
    """Returns the arguments that are the command's own. What it makes of the others is in `vllm_flags(context)`.

    It reads underscores for dashes, `--model MODEL`, `--json-flag.key VALUE`, and several values after one flag.
    """
    own = {name: each for each in context.command.get_params(context) for name in each.opts if name.startswith("-")}
    vllm, rest = vllm_flags(context), deque(arguments)
    kept: list[str | _Bare] = []
    objects: dict[str, dict[str, Any]] = defaultdict(dict)
    name = ""
    while rest:
        if (word := rest.popleft()) == "--":
            kept += map(_Bare, rest)
            break
        if not (found := _FLAG.fullmatch(word)):
            kept.append(_Bare(word, name))
            continue
        name, value = found["name"].replace("_", "-"), found["value"]
        flag = own.get(name)
        takes_value = not getattr(flag, "is_flag", False) if flag else name == "--model" or vllm.takes_value(name)
        if takes_value and value is None:
            if not rest:
                raise click.UsageError(f"Option {name!r} requires an argument.", context)
            value = rest.popleft()
        if name == "--model":
            kept.append(_Bare(value))
        elif vllm.settles(name, value or ""):
            continue
        elif flag and found["path"] and isinstance(flag.type, JsonObject):
            _put(objects[name], found["path"].split(".")[1:], value)
        elif flag and not found["path"]:
            kept.append(name if value is None else f"{name}={value}")
        else:
            meant = Names(own).mistyped(name)
            advice = f"Did you mean {meant}?" if meant else "--help lists the flags."
            vllm.problems.append(f"No such option: {shorten(name + found['path'])}. {advice}")
    kept += [f"{name}={json.dumps(value)}" for name, value in objects.items()]
    return _place(kept, own, context)


def _place(kept: list[str | _Bare], own: dict[str, click.Parameter], context: click.Context) -> list[str]:
    """Tells MODEL from the further values of a flag that takes several. If every word may be either, it is the last."""
    several = {*_LISTS, "--api-key", *(name for name, flag in own.items() if flag.multiple)}
    bare = [each for each in kept if isinstance(each, _Bare)]
    model = next((each for each in bare if each.after not in several), bare[-1] if bare else None)
    flags, models, problems = [], [], vllm_flags(context).problems
    for each in kept:
        if isinstance(each, str):
            flags.append(each)
        elif each is model or each.after not in several:
            models.append(each.word)
        elif each.after == "--api-key":
            problems.append("--api-key takes one key. Put several in --api-keys-file.")
        elif each.after in own:
            flags.append(f"{each.after}={each.word}")
    return [*map(_as_pair, flags), "--", *models[: 1 if problems else None]]  # the rest may be an unknown flag's values


def _as_pair(flag: str) -> str:
    """Rewrites vLLM's JSON form of an adapter as NAME=SOURCE."""
    name, _, value = flag.partition("=")
    if name == "--lora-modules":
        with suppress(ValueError, KeyError, TypeError):
            return "{}={name}={path}".format(name, **json.loads(value))
    return flag


def _put(into: dict[str, Any], path: list[str], text: str) -> None:
    for key in path[:-1]:
        if not isinstance(into.get(key), dict):
            into[key] = {}
        into = into[key]
    into[path[-1]] = text
    with suppress(ValueError):
        into[path[-1]] = json.loads(text)
