"""Compiles grammars in a process of its own, so that one that exhausts time, memory or stack ends only it.

Its standard input is a socket. It reads a Lexicon and then GrammarSpecs, and answers each with a grammar or a Fault.
"""

import contextlib
import json
import re
import resource
import signal
import socket
import threading
from typing import Any, NamedTuple

import msgspec
from llguidance import regex_to_lark
from llguidance.gbnf_to_lark import gbnf_to_lark

from shardline_core import wire
from shardline_core.grammars import GrammarError, Matchers
from shardline_core.messages import Lexicon
from shardline_router.limits import GRAMMAR_MEMORY_BYTES, GRAMMAR_SECONDS
from shardline_router.processing.grammar.schemas import Effort, Prepared
from shardline_router.processing.grammar.spec import WHITESPACE, Compiled, Fault, GrammarSpec, Part
from shardline_router.processing.request import Structure

_STACK_BYTES = 1 << 20  # less than any thread of a rank has
# By default only control characters may follow \u, so a model that began to write \u00e9 would be made to write a tab.
_JSON_OPTIONS = {"whitespace_pattern": WHITESPACE, "json_allow_general_unicode_escapes": True}
_NO_UNICODE_ESCAPES = {"whitespace_pattern": WHITESPACE, "json_allowed_escapes": 'nrbtf\\"'}
_GBNF_RULE = re.compile(r"^[ \t]*[\w-]+\s*::=", re.MULTILINE)


class _Translated(NamedTuple):
    grammar: dict[str, Any]
    ignored: tuple[str, ...] = ()


def compile_grammar(spec: GrammarSpec, matchers: Matchers) -> Compiled | Fault:
    """Returns the grammar in llguidance's JSON, or a fault that names the part to blame."""
    parts = []
    try:
        for index, part in enumerate(spec.parts):
            parts.append(_translate(part, index, "strict" if part.structure.strict else "lenient"))
    except GrammarError as error:
        return Fault(spec.parts[len(parts)].structure.param, str(error))
    with contextlib.suppress(GrammarError):
        return _tried(spec.frame, parts, matchers)
    for index, part in enumerate(spec.parts):
        alone = f"{spec.frame.splitlines()[0]}\nstart: @part{index}"
        try:
            try:
                _tried(alone, [parts[index]], matchers)
            except GrammarError:
                if part.structure.strict:
                    raise
                parts[index] = _translate(part, index, "basic")  # llguidance may have failed on a restated keyword
                _tried(alone, [parts[index]], matchers)
        except GrammarError as error:
            return Fault(part.structure.param, str(error))
    try:
        return _tried(spec.frame, parts, matchers)
    except GrammarError as error:
        return Fault(spec.param, str(error))


def _tried(frame: str, parts: list[_Translated], matchers: Matchers) -> Compiled:
    grammar = msgspec.json.encode({"grammars": [{"lark_grammar": frame}, *(part.grammar for part in parts)]}).decode()
    if not any(matchers.allowed(matchers.compile(grammar))[0]):
        raise GrammarError("it allows nothing but an empty reply")
    return Compiled(grammar, tuple(dict.fromkeys(keyword for part in parts for keyword in part.ignored)))


def _translate(part: Part, index: int, effort: Effort) -> _Translated:
    name = {"name": f"part{index}"}
    if part.structure.kind not in ("schema", "arguments"):
        return _Translated(name | {"lark_grammar": _as_lark(part.structure)})
    try:
        prepared = Prepared(_json(part.structure.source), part.structure.kind == "arguments", effort)
    except RecursionError:
        raise GrammarError("it is nested too deeply") from None
    schema = prepared.schema
    if part.call:
        function, key = part.call
        # With an id of its own, its references still start from itself.
        members = {"name": {"const": function}, key: {"$id": "arguments"} | schema}
        schema = {"type": "object", "properties": members, "required": [*members], "additionalProperties": False}
    options = _JSON_OPTIONS if prepared.allows_escapes else _NO_UNICODE_ESCAPES
    return _Translated(name | {"json_schema": schema | {"x-guidance": options}}, tuple(prepared.ignored))


def _as_lark(structure: Structure) -> str:
    source = structure.source
    if structure.kind == "regex":
        return f"start: /{regex_to_lark(source, 'dw')}/"
    if structure.kind == "choice":  # one terminal, however many there are
        options = (json.dumps(option, ensure_ascii=False).replace("\x7f", r"\u007f") for option in _json(source))
        return f"start: CHOICE\nCHOICE: {' | '.join(options)}"
    return _lark(source.removeprefix("\ufeff").replace("\r\n", "\n"))


def _json(source: str) -> Any:
    try:
        return msgspec.json.decode(source.removeprefix("\ufeff"))
    except msgspec.DecodeError as error:
        raise GrammarError(str(error)) from None


def _lark(source: str) -> str:
    try:
        return gbnf_to_lark(source) if _GBNF_RULE.search(source) else source
    except RecursionError:
        raise GrammarError("it is nested too deeply") from None
    except Exception as error:  # the converter raises plain Exceptions
        raise GrammarError(str(error)) from None


def _serve(connection: socket.socket) -> None:
    decoder, matchers = wire.Decoder[Any](Any), None
    while data := connection.recv(1 << 16):
        for message in decoder.feed(data):
            if matchers is None:
                matchers = Matchers(msgspec.convert(message, Lexicon))
                continue
            signal.setitimer(signal.ITIMER_PROF, GRAMMAR_SECONDS)  # counts CPU time, and its signal ends the process
            connection.sendall(wire.encode(compile_grammar(msgspec.convert(message, GrammarSpec), matchers)))


if __name__ == "__main__":
    resource.setrlimit(resource.RLIMIT_CORE, (0, 0))
    resource.setrlimit(resource.RLIMIT_DATA, (GRAMMAR_MEMORY_BYTES, GRAMMAR_MEMORY_BYTES))
    threading.stack_size(_STACK_BYTES)
    threading.Thread(target=_serve, args=[socket.socket(fileno=0)]).start()
