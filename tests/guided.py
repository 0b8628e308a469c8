"""Sequences with grammars and bad words, for any engine over the tiny model."""

import re
from itertools import pairwise

import msgspec

from shardline_core.messages import Lexicon, Sampling, Submit

SPELLINGS = [b"a", b"b", b"c", b"ab", b"-", b"<end>", b"", b"x"]  # fewer than the model has logits
END = 5
LEXICON = Lexicon(b"key", msgspec.msgpack.encode(SPELLINGS), (END,))
PATTERN = "(ab?c-){4,9}"
GRAMMAR = f'%llguidance {{"no_forcing": true}}\nstart: /{PATTERN}/'
BAD_WORDS = ((0,), (1, 1), (2, 1), (1, 2, 2))


def check_guided_answers(replica):
    """Runs them beside free ones, and gives all the answers."""
    guided, censored, free = [], [], []
    for seed in range(4):
        sampling = Sampling(max_tokens=40, seed=seed, stop_tokens=(END,), grammar=GRAMMAR, frequency_penalty=0.1)
        replica.engine.handle(Submit(1000 + seed, [seed] * 9, sampling, lexicon=LEXICON))
        guided.append(replica.answers[1000 + seed])
        options = {"max_tokens": 30, "seed": seed, "logit_bias": tuple((token, 30.0) for token in range(4))}
        censored.append(replica.submit([seed, 1], bad_words=BAD_WORDS, **options))
        free.append(replica.submit([seed, 1], **options))
    replica.finish()

    def says_a_bad_word(tokens):
        runs = {*zip(tokens), *pairwise(tokens), *zip(tokens, tokens[1:], tokens[2:], strict=False)}
        return bool(runs & set(BAD_WORDS))

    for answer in guided:
        assert answer.finish == "stop"
        assert re.fullmatch(PATTERN.encode(), b"".join(SPELLINGS[token] for token in answer.tokens if token != END))
    assert all(says_a_bad_word(answer.tokens) for answer in free)
    assert all(len(answer.tokens) == 30 and not says_a_bad_word(answer.tokens) for answer in censored)
    return guided, censored, free
