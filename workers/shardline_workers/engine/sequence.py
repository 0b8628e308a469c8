"""Holds the state of one sequence while it is generated."""

from array import array

import numpy as np
from msgspec.structs import replace
from numpy.typing import NDArray

from shardline_core.hashing import BLOCK_TOKENS, block_hashes, root_hash
from shardline_core.messages import Submit
from shardline_workers.engine.grammar_state import GrammarState
from shardline_workers.engine.token_rules import allowed_mask, bad_words
from shardline_workers.kv_cache.state_pool import StateTable
from shardline_workers.kv_cache.window_pool import WindowTable
from shardline_workers.speculation.acceptance import Guess
from shardline_workers.speculation.suffixes import LEAD_TOKENS
from shardline_workers.vision.layout import ImageLayout


class Sequence:
    """Holds one answer in progress. Its next token depends only on `sampling` and `tokens`, so its KV may be lost."""

    def __init__(self, request: Submit, version: str, short_tokens: int = 0, state: GrammarState | None = None) -> None:
        self.id = request.id
        self.key, self.priority, self.background = request.key, request.priority, request.background
        self.owner = request.key, request.request, request.priority  # names its request
        self.sampling = replace(request.sampling, allowed_tokens=(), bad_words=())  # they are large, and kept below
        self.adapter, self.images = request.adapter, request.images
        self.layout: ImageLayout | None = None  # if it has images
        self.grammar_state = state  # it has consumed every generated token, unless `awaits_mask`
        self.awaits_mask = False
        self.bad_words = bad_words(request.sampling.bad_words) if request.sampling.bad_words else None
        self.allowed = allowed_mask(request.sampling.allowed_tokens) if request.sampling.allowed_tokens else None
        self.tokens = array("i", request.prompt + request.generated)
        self.prompt_length = len(request.prompt)
        self.placeholders = array("i")  # for the next tokens, which steps in flight are sampling
        self.drafts = array("i")  # the tokens that a step is running after `tokens`, to see whether they are right
        self.guess = Guess()  # from which the next drafts are taken
        self.prediction = array("i", request.prompt[-LEAD_TOKENS:] + request.prediction if request.prediction else ())
        self.scope = request.key, request.cache_salt  # whose earlier replies it may draft from
        self.blocks = array("i")
        self.published = 0  # how many of the blocks are in the prefix cache
        self.computed = 0  # tokens whose KV is in `blocks`, or is scheduled to be
        self.started = False
        self.in_stages = 0  # how many of its chunks a pipeline's stages are running
        self.pool = request.pool
        self.pooled: dict[str, NDArray[np.float32]] = {}  # by pooling mode, over the rows so far
        self.first_pooled = 0  # the first position that is pooled
        self.cached = 0  # the tokens that its first chunk found in the prefix cache
        self.passed = 0  # how many sequences have started while it waited for blocks
        # The first position whose logits are still wanted. The logits at a position score the token after it.
        scoring = self.sampling.score_prompt and not request.generated
        self.next_logit = request.scored if scoring else len(self.tokens) - 1
        self.peer = request.peer  # a replica that may have its KV, until it has been asked
        self.fetching = False  # it has its blocks, and sits out steps while a transfer fills them
        self.may_fetch = True  # is false from a transfer's start until it has gone on from what that brought
        self._short_tokens = short_tokens
        self._version, self._cache_salt = version, request.cache_salt
        self.restart()

    @property
    def generated(self) -> int:
        return len(self.tokens) - self.prompt_length

    @property
    def length(self) -> int:
        """The number of tokens to run. It counts drafts, and a placeholder unless that is the answer's last token."""
        length = len(self.tokens) + len(self.placeholders) + len(self.drafts)
        return length - 1 if self.placeholders and length == self.prompt_length + self.sampling.max_tokens else length

    @property
    def pending(self) -> int:
        return self.length - self.computed

    @property
    def cacheable(self) -> list[bytes]:
        """The hashes of the blocks that it can skip. The cache holds no logits, so they end before any are wanted."""
        return self.hashes(0, self.next_logit // BLOCK_TOKENS)

    @property
    def is_prefilling(self) -> bool:
        """Whether its next chunk needs more than a decode does: it has several tokens, or may be part of an image."""
        return self.pending > 1 or bool(self.images and self.pending and self.computed < self.images[-1].end)

    @property
    def settled(self) -> int:
        """The earliest position that it may have to go back to, once it has run all of its tokens."""
        return len(self.tokens) if self.drafts or (self.placeholders and self.grammar_state) else self.length

    @property
    def draft_room(self) -> int:
        """The most draft tokens that it can take: none may be its answer's last, or cross LongRoPE's threshold."""
        if self.placeholders or self.in_stages or not self.generated:
            return 0
        room = self.sampling.max_tokens - self.generated - 1
        room = min(room, len(self.grammar_state.guess.tokens)) if self.grammar_state else room
        return room if self.long or not self._short_tokens else min(room, self._short_tokens - len(self.tokens))

    @property
    def unscored(self) -> int:
        """The number of its prompt's logprobs that are still to be computed."""
        return max(0, self.prompt_length - 1 - self.next_logit)

    @property
    def needs_last_token(self) -> bool:
        """Whether its token mask depends on a token that is still a placeholder."""
        return bool(self.placeholders and (self.grammar_state or (self.bad_words and self.bad_words.reach)))

    @property
    def needs_long_rope(self) -> bool:
        """Whether it has just crossed LongRoPE's threshold, which changes every position's rotation and so its KV."""
        return not self.long and 0 < self._short_tokens < self.length

    def restart(self) -> None:
        """Forgets the sequence's KV, so that it is computed again from the first token."""
        del self.blocks[:]
        self.window = WindowTable()  # its blocks in the sliding layers, if those have a pool of their own
        self.state = StateTable()  # its slots in the recurrent layers
        self.computed = self.published = 0
        self.mtp_rows = 0  # the positions for which an MTP head has KV in its blocks
        self.long = 0 < self._short_tokens < self.length
        self._root = root_hash(self._version, self._cache_salt, self.adapter, self.long)
        self._hashes: list[bytes] = []

    def rewind(self) -> None:
        """Has its last position computed again, because no token could be sampled from those logits."""
        self.computed = self.next_logit = self.computed - 1

    def chunk_end(self, end: int) -> int:
        """Moves the end of its next chunk out of an image whose rows must share a step."""
        return self.layout.chunk_end(self.computed, end) if self.layout else end

    def keep_drafts(self, count: int) -> None:
        """Drops its drafts, and what was computed from all but the first `count` of them."""
        self.computed = self.next_logit = min(self.computed, len(self.tokens) + count)
        del self.drafts[:]

    def inputs(self, start: int, end: int) -> "array[int]":
        """Returns the token ids at positions [start, end), including placeholders and drafts."""
        known, beyond = self.tokens[start:end], end - len(self.tokens)
        if beyond <= 0:
            return known
        return known + (self.placeholders or self.drafts)[max(start - len(self.tokens), 0) : beyond]

    def hashes(self, first: int, end: int) -> list[bytes]:
        """Returns the prefix cache's hashes of the full blocks [first, end)."""
        if (known := len(self._hashes)) < end:
            parent = self._hashes[-1] if known else self._root
            start = known * BLOCK_TOKENS
            self._hashes += block_hashes(parent, self.tokens[start : end * BLOCK_TOKENS], self.images, start)
        return self._hashes[first:end]
