"""Builds llguidance's matchers, so that the router checks a grammar with the code that a rank runs it with."""

from functools import cached_property
from typing import Any, cast

import msgspec
from llguidance import LLExecutor, LLMatcher, LLParserLimits, LLTokenizer

from shardline_core.messages import Lexicon

_MOST_FORCED = 16  # more tokens than this are seldom all starts of one


class GrammarError(Exception):
    """A grammar cannot be compiled, or cannot go on. The message is for the client."""


class _Spellings:
    """Gives LLTokenizer the tokens' bytes. It never encodes text, because our grammars force no tokens."""

    is_tokenizer_wrapper = True
    bos_token_id = None

    def __init__(self, lexicon: Lexicon) -> None:
        # Which tokens end a reply differs by request, so the grammar's own end is a token past the model's.
        self.tokens = [*msgspec.msgpack.decode(lexicon.tokens, type=list[bytes]), b"<[end]>"]
        self.eos_token_id = len(self.tokens) - 1
        self.special_token_ids = [*lexicon.special, self.eos_token_id]


class Matchers:
    """Compiles grammars for one vocabulary. Building it holds the GIL for about 3 microseconds a token."""

    def __init__(self, lexicon: Lexicon) -> None:
        spellings = _Spellings(lexicon)
        self._tokenizer = LLTokenizer(cast(Any, spellings))
        self.end = spellings.eos_token_id
        self.special = frozenset(lexicon.special)
        spellings.tokens.clear()

    def compile(self, grammar: str) -> LLMatcher:
        matcher = LLMatcher(self._tokenizer, grammar, log_level=0, limits=LLParserLimits(verbose_errors=False))
        self.allowed(matcher)
        return matcher

    def consume(self, matcher: LLMatcher, token: int, release_gil: bool) -> None:
        """Feeds a matcher a token. Releasing the GIL meanwhile costs a trip to another thread."""
        if release_gil:  # llguidance does so only for a batch, so a matcher that has failed goes along
            executor, failed = self._batching
            executor.consume_token_par([(matcher, token), (failed.deep_copy(), token)])
        else:
            matcher.consume_token(token)

    def forced_token(self, mask: bytearray) -> int | None:
        """Returns the longest token that a mask allows, if the others all start it, so that its bytes are forced."""
        bits, tokens = int.from_bytes(mask, "little"), list[int]()
        if not 0 < bits.bit_count() <= _MOST_FORCED:
            return None
        while bits:
            tokens.append(bits.bit_length() - 1)
            bits ^= 1 << tokens[-1]
        spellings = {self._tokenizer.decode_bytes([token]): token for token in tokens}
        longest = max(spellings, key=len)
        return spellings[longest] if all(map(longest.startswith, spellings)) else None

    @cached_property
    def _batching(self) -> tuple[LLExecutor, LLMatcher]:
        return LLExecutor(3), LLMatcher(self._tokenizer, "", log_level=0)

    def allowed(self, matcher: LLMatcher) -> tuple[bytearray, bool]:
        """Returns a bitmask of the tokens that may come next, lowest first, and whether the text may end here."""
        mask = bytearray(matcher.compute_bitmask())
        if matcher.is_error():
            reason = matcher.get_error().replace("<non-verbose/>", "").strip()
            raise GrammarError("no text can complete it" if reason.startswith("NoExtension") else reason)
        may_end = mask[self.end // 8] >> self.end % 8 & 1
        mask[self.end // 8] ^= may_end << self.end % 8
        return mask, bool(may_end)
