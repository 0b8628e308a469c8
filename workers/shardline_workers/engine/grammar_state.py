"""Tracks a sequence's position in its grammar. That state can be rebuilt from the tokens so far."""

import time
from collections.abc import Collection, Sequence

from llguidance import LLMatcher

from shardline_core.grammars import GrammarError, Matchers
from shardline_kernels.sampling import Mask
from shardline_workers.engine.token_rules import token_mask
from shardline_workers.speculation.acceptance import MAX_DRAFT, Guess, Kind

FORCED = Kind("grammar", 0.85)  # its bytes are certain, but the model may cut them into other tokens
DRAFT_SECONDS = 0.002  # of CPU, after which a grammar looks no further through a guess


class GrammarState:
    """Tracks one sequence's position in its grammar. A stop token is allowed exactly where the text may end."""

    def __init__(self, matchers: Matchers, matcher: LLMatcher, stop_tokens: Collection[int]) -> None:
        self._matchers = matchers
        self._matcher = matcher
        self._stop_tokens = stop_tokens
        self.advance([])

    def advance(self, tokens: Sequence[int], costly: bool = False) -> None:
        """Consumes tokens. It raises GrammarError if that exceeds llguidance's limits."""
        for token in tokens:
            self._matchers.consume(self._matcher, token, costly)
        bits, self.complete = self._allowed(self._matcher)  # complete: the grammar allows no further token
        self._masks, self.guess = [bits], Guess()  # there is a mask before the guess, and one after each of its tokens

    def look_through(self, guess: Guess) -> None:
        """Sets `guess` to what the grammar allows of that one, and then what it forces. Each token gets a mask."""
        matcher, tokens, kinds, following = None, list[int](), list[Kind](), True
        deadline = time.thread_time() + DRAFT_SECONDS
        while not self.complete and len(tokens) < MAX_DRAFT and time.thread_time() < deadline:
            index, bits = len(tokens), self._masks[-1]
            following = following and index < len(guess.tokens) and _has(bits, guess.tokens[index])
            token = guess.tokens[index] if following else self._matchers.forced_token(bits)
            if token is None or token in self._stop_tokens:
                break
            matcher = matcher or self._matcher.deep_copy()
            try:
                self._matchers.consume(matcher, token, False)
                bits, complete = self._allowed(matcher)
            except GrammarError:  # the sequence meets it by itself, if it ever gets there
                break
            if complete:  # the answer would end with this token, so no row has to follow it
                break
            self._masks.append(bits)
            tokens.append(token)
            kinds.append(guess.kinds[index] if following else FORCED)
        self.guess = Guess(tokens, kinds)

    def mask(self, width: int, drafts: int = 0) -> Mask:
        """Returns the bitmask of allowed tokens for `width` logits, after so many tokens of its guess."""
        return token_mask(self._masks[drafts], width)

    def _allowed(self, matcher: LLMatcher) -> tuple[bytearray, bool]:
        bits, may_end = self._matchers.allowed(matcher)
        complete = bits.count(0) == len(bits)
        for token in self._stop_tokens:
            if may_end:
                bits[token // 8] |= 1 << token % 8
            elif token not in self._matchers.special:  # a grammar that names a special token means it
                bits[token // 8] &= ~(1 << token % 8)
        return bits, complete


def _has(bits: bytearray, token: int) -> bool:
    return token // 8 < len(bits) and bool(bits[token // 8] >> token % 8 & 1)
