"""Writes random texts that a JSON schema's grammar allows, a byte at a time."""

import json
from random import Random

import msgspec

from shardline_core.grammars import Matchers
from shardline_core.messages import Lexicon
from shardline_router.processing.grammar.compiler import compile_grammar
from shardline_router.processing.grammar.spec import grammar_spec
from shardline_router.processing.request import Structure

LEXICON = Lexicon(key=b"bytes", tokens=msgspec.msgpack.encode([bytes([i]) for i in range(256)]), special=())
BYTES = Matchers(LEXICON)


def compiled(schema, strict=True, kind="schema"):
    return compile_grammar(grammar_spec(Structure(kind, json.dumps(schema), "schema", strict), None), BYTES)


def accepts(matcher, text):
    tokens = [*text.encode(), BYTES.end]
    return matcher.validate_tokens(tokens) == len(tokens)


def wander(matcher, seed, limit=300):
    """Returns a whole text, or None if it grows too long. It favours few letters, so that keys and items collide."""
    matcher, random, text = matcher.deep_copy(), Random(seed), bytearray()
    while len(text) < limit:
        mask, may_end = BYTES.allowed(matcher)
        allowed = [byte for byte in range(256) if mask[byte // 8] >> byte % 8 & 1]
        if may_end and (not allowed or random.random() < 0.5):
            return text.decode()
        weights = [
            400 if byte in b'"]}' else 100 if byte in b",:@.ab01[{" else 3 if 32 < byte < 127 else 0.1
            for byte in allowed
        ]
        text += bytes(random.choices(allowed, weights))
        matcher.consume_token(text[-1])
    return None
