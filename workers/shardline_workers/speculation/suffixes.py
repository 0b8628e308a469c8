"""Guesses with no model: what followed the longest suffix of a sequence, the last time that it was seen."""

from array import array
from bisect import bisect_right
from collections import OrderedDict
from collections.abc import Hashable, Mapping

import numpy as np

from shardline_workers.speculation.acceptance import MAX_DRAFT, Guess, Kind

END = -1  # follows each text in a history
LONGEST_MATCH = 32
LEAD_TOKENS = 4  # of a prompt are put before its prediction or its reply, so that their first tokens match too
HISTORY_TOKENS = 1 << 16  # for each key and cache salt
HISTORIES = 256
# The shortest match of each kind, and the prior chance that the token after it repeats as well.
MATCHES = {1: 0.15, 2: 0.35, 3: 0.5, 4: 0.6, 6: 0.7, 9: 0.8, 14: 0.9, 24: 0.95}
_LENGTHS, _PRIORS = list(MATCHES), list(MATCHES.values())
_KINDS = {
    source: [Kind(source, _PRIORS[bisect_right(_LENGTHS, n) - 1]) for n in range(LONGEST_MATCH + MAX_DRAFT)]
    for source in ("prediction", "own", "history")
}


def guess_from(texts: Mapping[str, "array[int]"], tokens: "array[int]") -> Guess:
    """Finds the longest suffix of `tokens` in texts that are named by their source. Ties go to the first text."""
    best, guess, suffix = 0, Guess(), tokens[-LONGEST_MATCH:]
    for source, text in texts.items():
        length, after = _longest_match(text, suffix) if len(text) > 1 and best < len(suffix) else (0, 0)
        if length > best:
            following = text[after : after + MAX_DRAFT].tolist()
            if text is tokens:  # a match that runs into the suffix itself is a loop
                following = (following * MAX_DRAFT)[:MAX_DRAFT]
            elif END in following:
                del following[following.index(END) :]
            best, guess = length, Guess(following, _KINDS[source][length : length + len(following)])
    return guess


def _longest_match(text: "array[int]", suffix: "array[int]") -> tuple[int, int]:
    """Returns the length of the latest of the longest matches, and the index of the token that follows it.

    One vectorized scan costs less than keeping a tree would: 100,000 tokens take about as long as 100 insertions.
    """
    view = np.frombuffer(text, np.int32)
    ends, length = np.flatnonzero(view[:-1] == suffix[-1]), 1
    if not len(ends):
        return 0, 0
    while len(ends) > 8 and length < len(suffix):
        if not len(longer := ends[(view[ends - length] == suffix[-1 - length]) & (ends >= length)]):
            break
        ends, length = longer, length + 1
    best = 0, 0
    for end in ends[-8:].tolist():
        own, most = length, min(len(suffix), end + 1)
        while own < most and text[end - own] == suffix[-1 - own]:
            own += 1
        best = max(best, (own, end + 1))
    return best


class Histories:
    """Keeps the latest replies of each scope. Speed would give one user's text away to another, so none is shared."""

    def __init__(self) -> None:
        self._texts: OrderedDict[Hashable, array[int]] = OrderedDict()  # least recently extended first

    def get(self, scope: Hashable) -> "array[int]":
        return self._texts.get(scope) or array("i")

    def add(self, scope: Hashable, reply: "array[int]") -> None:
        self._texts[scope] = (self.get(scope) + reply + array("i", [END]))[-HISTORY_TOKENS:]
        self._texts.move_to_end(scope)
        if len(self._texts) > HISTORIES:
            self._texts.popitem(last=False)

    def clear(self) -> None:
        self._texts.clear()
