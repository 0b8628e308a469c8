"""Tells a mistyped name from a different name, so that advice never points to something with another meaning."""

import re
from collections.abc import Iterable

_SHORTEST = 4  # one slip in a shorter name makes another word
_LONGEST = 64


class Names:
    """Finds the name that was meant, among a fixed few."""

    def __init__(self, names: Iterable[str]) -> None:
        self._spellings = {_squeezed(name): name for name in names}
        self._slips = {slip: name for word, name in self._spellings.items() for slip in _slips(word)}

    def respelled(self, given: str) -> str | None:
        """Returns the name that differs only in case, separators or a plural, as `toolCall` does from `tool_calls`."""
        return self._spellings.get(_squeezed(given))

    def mistyped(self, given: str) -> str | None:
        """Also allows for one letter that is missing, extra, wrong or out of place."""
        found = (self._slips[slip] for slip in _slips(_squeezed(given)) if slip in self._slips)
        return self.respelled(given) or next(found, None)


def _squeezed(name: str) -> str:
    return re.sub(r"[\s_-]", "", name[:_LONGEST]).lower().removesuffix("s")


def _slips(word: str) -> list[str]:
    """Lists a word, and the word without each of its letters. The lists of two words one slip apart overlap."""
    return [word, *(word[:i] + word[i + 1 :] for i in range(len(word)))] if len(word) >= _SHORTEST else [word]
