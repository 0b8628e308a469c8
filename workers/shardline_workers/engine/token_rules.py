"""Prepares a request's `bad_words` and `allowed_token_ids` once for all of its sequences, so that steps are cheap."""

from collections import defaultdict
from collections.abc import Sequence
from functools import lru_cache

import numpy as np

from shardline_kernels.sampling import Mask


class BadWords:
    """Finds the tokens that would complete a request's `bad_words`."""

    def __init__(self, words: Sequence[tuple[int, ...]]) -> None:
        self._endings: dict[tuple[int, ...], list[int]] = defaultdict(list)
        self._lengths: dict[int, set[int]] = defaultdict(set)  # of the words' starts, by a start's last token
        for word in words:
            self._endings[word[:-1]].append(word[-1])
        for start in filter(None, self._endings):
            self._lengths[start[-1]].add(len(start))
        self.reach = max(map(len, self._endings), default=0)  # how many of the last tokens matter

    def banned(self, last: Sequence[int]) -> list[int]:
        """Returns the tokens that would complete a bad word if they followed `last`."""
        tail, lengths = tuple(last), self._lengths.get(last[-1], ()) if last else ()
        starts = [(), *(tail[-length:] for length in lengths if length <= len(tail))]
        return [token for start in starts for token in self._endings.get(start, ())]


bad_words = lru_cache(maxsize=4)(BadWords)


@lru_cache(maxsize=4)
def allowed_mask(tokens: tuple[int, ...]) -> bytes:
    """Returns a bitmask of those tokens, lowest first."""
    ids = np.array(tokens)
    flags = np.zeros(ids.max() + 1, np.bool_)
    flags[ids] = True
    return np.packbits(flags, bitorder="little").tobytes()


def token_mask(bits: bytes | bytearray, width: int) -> Mask:
    """Cuts or pads a bitmask for `width` logits. An adapter may have added to that width."""
    size = -(-width // 32) * 4
    return np.frombuffer(bits[:size].ljust(size, b"\0"), np.int32)
