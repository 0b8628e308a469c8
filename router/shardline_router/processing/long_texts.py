"""Tokenizes a long text in overlapping windows, since the tokenizer takes up to 400 bytes for each byte it is given.

A token depends on the text around it, so those near a window's ends may be wrong. Two windows are joined only where
they agree on every token of a stretch that is far from the ends of both. If they do not, the first one is doubled.
"""

import re
from bisect import bisect_left
from collections.abc import Iterator

from shardline_core.tokenizer.tokenizer import Tokenizer
from shardline_router.pacing import rest

WHOLE_BYTES = 128 << 10
WINDOW = 16 << 10  # characters
MARGIN = 512  # the length of that stretch, and its distance from the ends
_SHIFTS = 16  # a tokenizer that prepends a space cuts a run of one character out of step, unless it starts later
_SPACES = re.compile(r"\s*")


def token_runs(tokenizer: Tokenizer, text: str, add_special_tokens: bool) -> Iterator[list[int]]:
    """Yields the tokens that `tokenizer.encode` would return, a few thousand at a time."""
    if len(text) <= WHOLE_BYTES and len(text.encode()) <= WHOLE_BYTES:
        yield tokenizer.encode(text, add_special_tokens)
        return
    bare, framed = tokenizer.encode("a", False), tokenizer.encode("a", add_special_tokens)
    opening = framed.index(bare[0])
    yield framed[:opening]
    window, first, shift = _Window(tokenizer, text, 0, WINDOW), 0, 0
    while window.end < len(text):
        seam = window.end - 2 * MARGIN
        start, stretch = window.token_start(seam - MARGIN), window.stretch(seam)
        for tried in dict.fromkeys([shift, *range(_SHIFTS)]) if stretch else ():
            rest()
            following = _Window(tokenizer, text, start + tried, WINDOW)
            if following.end > window.end and stretch == following.stretch(seam):
                yield window.tokens[first : window.index(seam)]
                window, first, shift = following, following.index(seam), tried
                break
        else:
            window = _Window(tokenizer, text, window.start, 2 * (window.end - window.start))
    yield window.tokens[first:] + framed[opening + len(bare) :]


class _Window:
    """Holds the tokens of a part of a text. Its methods take positions in the whole text."""

    def __init__(self, tokenizer: Tokenizer, text: str, start: int, size: int) -> None:
        # How white space is split depends on what ends it, so the window takes that in too.
        spaces = _SPACES.match(text, start + size, start + size + WHOLE_BYTES)
        assert spaces, "the pattern matches any text"
        self.start, self.end = start, spaces.end() + MARGIN * bool(spaces[0])
        self.tokens, spelling = tokenizer.encode_with_offsets(text[start : self.end], False)
        self._offsets = spelling.offsets

    def index(self, position: int) -> int:
        """Counts the tokens that start before a position."""
        return bisect_left(self._offsets, position - self.start)

    def token_start(self, position: int) -> int:
        """Returns the last place before a position at which a token starts."""
        return self.start + (self._offsets[index - 1] if (index := self.index(position)) else 0)

    def stretch(self, position: int) -> list[tuple[int, int]]:
        """Lists the tokens that start within a margin after a position, each with its start."""
        indexes = range(self.index(position), self.index(position + MARGIN))
        return [(self.tokens[i], self.start + self._offsets[i]) for i in indexes]
