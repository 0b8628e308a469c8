"""Rewrites a JSON schema's regex that llguidance refuses, such as one with look-aheads, as an equivalent plain one.

The regex becomes an alternating automaton, in which a look-ahead is a second branch that must accept too (or must not).
That is made deterministic and minimal, and its states are then eliminated one by one until a regex is left.
"""

import contextlib
import itertools
import json
import re
from collections.abc import Iterable
from functools import lru_cache
from re import _parser  # type: ignore[attr-defined]
from typing import Any

from llguidance import LLMatcher

ANY = r"[\s\S]"
_MAX_STATES = 400
_MAX_STEPS = 200_000
_MAX_LENGTH = 20_000
_END = 0x110000

Ranges = list[tuple[int, int]]  # of code points, each without its end
_CATEGORIES: dict[str, Ranges] = {
    "DIGIT": [(48, 58)],
    "WORD": [(48, 58), (65, 91), (95, 96), (97, 123)],
    "SPACE": [
        (9, 14),
        (32, 33),
        (0xA0, 0xA1),
        (0x1680, 0x1681),
        (0x2000, 0x200B),
        (0x2028, 0x202A),
        (0x202F, 0x2030),
        (0x205F, 0x2060),
        (0x3000, 0x3001),
        (0xFEFF, 0xFF00),
    ],
}
_SURROGATES = (0xD800, 0xE000)
# An OR of ANDs. A term is a node that must accept the rest of the text, or another formula, which must not.
Formula = frozenset[frozenset[Any]]
_TRUE: Formula = frozenset([frozenset()])
_FALSE: Formula = frozenset()


class UnenforceableError(Exception):
    """No grammar of a reasonable size enforces a keyword."""


def compiles(schema: dict[str, Any]) -> bool:
    return not LLMatcher.validate_grammar(json.dumps({"grammars": [{"json_schema": schema}]}))


@lru_cache(maxsize=256)
def is_plain(pattern: str) -> bool:
    return compiles({"type": ["string", "null"], "pattern": pattern})


def matching(wanted: Iterable[str], unwanted: Iterable[str] = ()) -> str:
    """Returns a plain pattern for the strings that match all of some patterns and none of some others."""
    aheads = [f"(?{sign}{ANY}*(?:{each}))" for sign, group in (("=", wanted), ("!", unwanted)) for each in group]
    return _rewritten("^" + "".join(aheads))


def one_of(texts: Iterable[str]) -> str:
    """Returns a pattern for exactly these strings."""
    return f"^(?:{'|'.join(''.join(_escaped(ord(char)) for char in text) for text in texts)})$"


@lru_cache(maxsize=256)
def plain(pattern: str) -> tuple[str, ...]:
    """Returns patterns that llguidance takes, and that a string matches all of just if it matches this one."""
    if is_plain(pattern):
        return (pattern,)
    # Rules for passwords and lengths are many look-aheads at the start, whose product would be large.
    items = _parse(_PROPERTY.sub("a", pattern))
    if (ahead := _LEADING.match(pattern)) and len(items) > 1 and str(items[1][0]) == "ASSERT":
        return *plain(f"^(?:{ahead[1]})"), *plain(f"^{pattern[ahead.end() :]}")
    return (_rewritten(pattern),)


def without_nul(pattern: str) -> str:
    """Takes NUL out of each negated class that rules out a quote or a backslash.

    llguidance lets both through any class that has all the control characters, such as [^"].
    """

    def narrow(found: re.Match[str]) -> str:
        with contextlib.suppress(UnenforceableError):
            if found[0].startswith("[^") and len(items := _parse(_PROPERTY.sub("a", found[0]))) == 1:
                ranges = _ranges(str(items[0][0]), items[0][1])
                if _holds(ranges, 0) and not all(_holds(ranges, ord(char)) for char in '"\\'):
                    return r"[^\x00" + re.sub("^-", r"\\-", found[0][2:])
        return found[0]

    return re.sub(_FLAT, narrow, pattern)


_PROPERTY = re.compile(r"\\[pP]\{[^}]*\}")  # of Unicode, which llguidance reads and Python does not
_FLAT = r"\\.|\[(?:\\.|[^\]\\])*\]|[^()\[\\]"
_LEADING = re.compile(rf"\^\(\?=((?:{_FLAT}|\((?:{_FLAT})*\))*)\)")
# What JavaScript reads and Python does not, or reads otherwise. Any other escape is passed over whole.
_DIALECT = re.compile(r"\\[dws]-(?!\])|\[\^\]|\(\?<(?=\w)|\\.", re.DOTALL)


def _parse(pattern: str) -> Any:
    def translate(found: re.Match[str]) -> str:
        text = found[0]
        return {"[^]": ANY, "(?<": "(?P<"}.get(text) or (f"{text[:2]}\\-" if len(text) == 3 else text)

    try:
        parsed = _parser.parse(_DIALECT.sub(translate, pattern))
    except (re.error, OverflowError):
        raise UnenforceableError from None
    if parsed.state.flags != re.UNICODE:
        raise UnenforceableError
    return parsed


class _Automaton:
    """Holds a regex as nodes, each of which accepts or rejects the rest of a text."""

    def __init__(self, pattern: str) -> None:
        self._nodes: list[tuple[Any, ...]] = [("accept",)]
        self._steps = 0
        self._sees_words = False
        self._start = self._sequence([*_parse(f"{ANY}*"), *_parse(pattern)], 0)

    def _spend(self, steps: int = 1) -> None:
        self._steps += steps
        if self._steps > _MAX_STEPS:
            raise UnenforceableError

    def _add(self, *node: Any) -> int:
        self._spend(20)
        self._nodes.append(node)
        return len(self._nodes) - 1

    def _sequence(self, items: Any, then: int) -> int:
        self._spend()
        for kind, value in reversed(list(items)):
            then = self._item(str(kind), value, then)
        return then

    def _item(self, kind: str, value: Any, then: int) -> int:
        match kind:
            case "LITERAL" | "NOT_LITERAL" | "ANY" | "IN":
                return self._add("char", _ranges(kind, value), then)
            case "BRANCH":
                return self._add("or", [self._sequence(option, then) for option in value[1]])
            case "SUBPATTERN" if not (value[1] or value[2]):
                return self._sequence(value[3], then)
            case "MAX_REPEAT" | "MIN_REPEAT":
                least, most, body = value
                if most == _parser.MAXREPEAT:
                    options = [then]
                    rest = self._add("or", options)
                    options.append(self._sequence(body, rest))
                else:
                    rest = then
                    for _ in range(most - least):
                        rest = self._add("or", [then, self._sequence(body, rest)])
                for _ in range(least):
                    rest = self._sequence(body, rest)
                return rest
            case "ASSERT" | "ASSERT_NOT" if value[0] > 0:
                return self._add("ahead", self._sequence(value[1], 0), kind == "ASSERT", then)
            case "AT":
                self._sees_words |= "BOUNDARY" in str(value)
                return self._add("at", str(value).removeprefix("AT_").removesuffix("_STRING"), then)
        raise UnenforceableError  # a look-behind, a back-reference or a flag

    def _step(self, formula: Formula, after_word: bool | None, char: int | None) -> Formula:
        """Returns what the text after a character must meet. None stands for the text's start, or for its end."""
        result = _FALSE
        for terms in formula:
            product = _TRUE
            for term in terms:
                if isinstance(term, int):
                    factor = self._follow(term, after_word, char, set())
                else:
                    factor = _not(self._step(term, after_word, char))
                product = self._and(product, factor)
            result |= product
        return _TRUE if result >= _TRUE else result

    def _follow(self, node: int, after_word: bool | None, char: int | None, seen: set[int]) -> Formula:
        self._spend()
        if node in seen:
            return _FALSE
        match self._nodes[node]:
            case "char", ranges, then:
                return frozenset([frozenset([then])]) if _holds(ranges, char) else _FALSE
            case "or", options:
                result = _FALSE.union(*(self._follow(each, after_word, char, seen | {node}) for each in options))
                return _TRUE if result >= _TRUE else result
            case "ahead", body, wanted, then:
                ahead = self._follow(body, after_word, char, set())
                return self._and(ahead if wanted else _not(ahead), self._follow(then, after_word, char, seen))
            case "at", place, then:
                edge = bool(after_word) != _holds(_CATEGORIES["WORD"], char)
                met = {"BEGINNING": after_word is None, "END": char is None, "BOUNDARY": edge, "NON_BOUNDARY": not edge}
                return self._follow(then, after_word, char, seen) if met[place] else _FALSE
        return _TRUE

    def _and(self, left: Formula, right: Formula) -> Formula:
        self._spend(len(left) * len(right))
        return frozenset(a | b for a in left for b in right)

    def determinize(self) -> tuple[list[Ranges], list[list[int]], list[bool]]:
        """Returns the classes of characters, each state's next state for each class, and which states accept."""
        sets = {tuple(node[1]) for node in self._nodes if node[0] == "char"}
        sets |= {tuple(_CATEGORIES["WORD"])} if self._sees_words else set()
        cuts = sorted({0, _END, *_SURROGATES, *(cut for ranges in sets for pair in ranges for cut in pair)})
        self._spend(len(cuts) * sum(map(len, sets)) // 10)
        classes: dict[tuple[bool, ...], Ranges] = {}
        for low, high in itertools.pairwise(cuts):
            if not _holds([_SURROGATES], low):
                classes.setdefault(tuple(_holds(ranges, low) for ranges in sets), []).append((low, high))
        states: list[tuple[Formula, bool | None]] = [(frozenset([frozenset([self._start])]), None)]
        numbers, moves = {states[0]: 0}, []
        for formula, after_word in states:  # which grows meanwhile
            row = []
            for (char, _), *_ in classes.values():
                state = self._step(formula, after_word, char), self._sees_words and _holds(_CATEGORIES["WORD"], char)
                if numbers.setdefault(state, len(states)) == len(states):
                    states.append(state)
                row.append(numbers[state])
            moves.append(row)
            if len(states) > _MAX_STATES:
                raise UnenforceableError
        return list(classes.values()), moves, [self._step(*state, None) == _TRUE for state in states]


def _not(formula: Formula) -> Formula:
    return _FALSE if formula >= _TRUE else frozenset([frozenset([formula])]) if formula else _TRUE


def _holds(ranges: Iterable[tuple[int, int]], char: int | None) -> bool:
    return char is not None and any(low <= char < high for low, high in ranges)


def _ranges(kind: str, value: Any) -> Ranges:
    match kind:
        case "LITERAL":
            return [(value, value + 1)]
        case "RANGE":
            return [(value[0], value[1] + 1)]
        case "NOT_LITERAL":
            return _others([(value, value + 1)])
        case "ANY":
            return _others([(10, 11)])
        case "CATEGORY":
            ranges = _CATEGORIES[str(value).rpartition("_")[2]]
            return _others(ranges) if "NOT" in str(value) else ranges
    negated = str(value[0][0]) == "NEGATE"
    ranges = [pair for kind, each in value[negated:] for pair in _ranges(str(kind), each)]
    return _others(ranges) if negated else ranges


def _others(ranges: Ranges) -> Ranges:
    gaps, start = [], 0
    for low, high in [*sorted(ranges), (_END, _END)]:
        if start < low:
            gaps.append((start, low))
        start = max(start, high)
    return gaps


def _escaped(char: int) -> str:
    text = chr(char)
    return text if text.isalnum() or char > 127 else f"\\x{char:02x}"


def _class(ranges: Ranges) -> str:
    others = _others([*ranges, _SURROGATES])
    sign, listed = ("^", others) if others and _holds(ranges, 0) else ("", _others(_others(ranges)))
    return f"[{sign}{''.join(f'{_escaped(low)}-{_escaped(high - 1)}' for low, high in listed)}]"


def _minimize(moves: list[list[int]], accepts: list[bool]) -> list[int]:
    """Gives the same number to states that accept the same texts. The first state gets 0."""
    groups = [int(each) for each in accepts]
    while True:
        numbers: dict[tuple[int, ...], int] = {}
        keys = [(groups[state], *(groups[each] for each in row)) for state, row in enumerate(moves)]
        finer = [numbers.setdefault(key, len(numbers)) for key in keys]
        if finer == groups:
            return groups
        groups = finer


@lru_cache(maxsize=256)
def _rewritten(pattern: str) -> str:
    classes, moves, accepts = _Automaton(pattern).determinize()
    groups, first, last = _minimize(moves, accepts), -1, -2
    leaving: dict[int, dict[int, str]] = {first: {0: ""}}
    for group, state in dict(zip(groups, itertools.count())).items():
        targets: dict[int, Ranges] = {}
        for ranges, target in zip(classes, moves[state], strict=True):
            targets.setdefault(groups[target], []).extend(ranges)
        leaving[group] = {target: _class(ranges) for target, ranges in targets.items()}
        leaving[group] |= {last: ""} if accepts[state] else {}
    dead = next((state for state, edges in leaving.items() if edges.keys() == {state}), None)
    leaving = {a: {b: text for b, text in edges.items() if b != dead} for a, edges in leaving.items() if a != dead}
    while len(leaving) > 1:
        _eliminate(_cheapest(leaving), leaving)
    return f"^{leaving[first][last]}$" if leaving[first] else r"^[^\s\S]$"


def _cheapest(leaving: dict[int, dict[int, str]]) -> int:
    """Picks the state whose elimination copies the least text."""
    entering: dict[int, list[int]] = {state: [] for state in leaving if state >= 0}
    for source, edges in leaving.items():
        for target in edges:
            if target >= 0 and target != source:
                entering[target].append(len(edges[target]))

    def cost(state: int) -> int:
        ins, outs = entering[state], [len(text) for target, text in leaving[state].items() if target != state]
        loop = len(leaving[state].get(state, ""))
        return sum(ins) * (len(outs) - 1) + sum(outs) * (len(ins) - 1) + loop * (len(ins) * len(outs) - 1)

    return min(entering, key=cost)


def _eliminate(state: int, leaving: dict[int, dict[int, str]]) -> None:
    outs = leaving.pop(state)
    loop = f"(?:{outs.pop(state)})*" if state in outs else ""
    for edges in leaving.values():
        if (into := edges.pop(state, None)) is not None:
            for target, out in outs.items():
                path = into + loop + out
                edges[target] = f"(?:{edges[target]}|{path})" if target in edges else path
    if sum(len(text) for edges in leaving.values() for text in edges.values()) > _MAX_LENGTH:
        raise UnenforceableError
