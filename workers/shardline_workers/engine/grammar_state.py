"""Tracks a sequence's position in its grammar. That state can be rebuilt from the tokens so far."""

from collections.abc import Collection

from llguidance import LLMatcher

from shardline_core.grammars import Matchers
from shardline_kernels.sampling import Mask
from shardline_workers.engine.token_rules import token_mask


class GrammarState:
    """Tracks one sequence's position in its grammar. A stop token is allowed exactly where the text may end."""

    def __init__(self, matchers: Matchers, matcher: LLMatcher, stop_tokens: Collection[int]) -> None:
        self._matchers = matchers
        self._matcher = matcher
        self._stop_tokens = stop_tokens
        self._look_ahead()

    def advance(self, token: int, costly: bool = False) -> None:
        """Consumes a token. It raises GrammarError if that exceeds llguidance's limits."""
        self._matchers.consume(self._matcher, token, costly)
        self._look_ahead()

    def mask(self, width: int) -> Mask:
        """Returns the bitmask of allowed tokens for `width` logits."""
        return token_mask(self._bits, width)

    def _look_ahead(self) -> None:
        self._bits, may_end = self._matchers.allowed(self._matcher)
        self.complete = self._bits.count(0) == len(self._bits)  # the grammar allows no further token
        for token in self._stop_tokens:
            if may_end:
                self._bits[token // 8] |= 1 << token % 8
            elif token not in self._matchers.special:  # a grammar that names a special token means it
                self._bits[token // 8] &= ~(1 << token % 8)
