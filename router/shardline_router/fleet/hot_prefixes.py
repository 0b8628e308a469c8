"""Remembers which prefixes have lately been reused most, so that a new replica can start with them. It does no I/O."""

from collections.abc import Iterator, Sequence
from heapq import nlargest
from typing import NamedTuple

_MOST_PREFIXES = 256
_MOST_BLOCKS = 1 << 17  # in all of them, since each keeps its hashes
_HALF_LIFE = 1024  # in prompts
_UNPROVEN = 0.1  # the heat of a prompt that nobody has reused yet, where a reuse is 1


class _Prefix(NamedTuple):
    heat: float
    when: int  # the number of the prompt at which it had that heat
    epoch: int
    hashes: Sequence[bytes]


class HotPrefixes:
    """Keeps a bounded number of prefixes, each with a count of its uses in which older uses weigh less."""

    def __init__(self) -> None:
        self._prefixes: dict[bytes, _Prefix] = {}  # by the hash of the last block
        self._blocks = self._prompts = 0

    def __len__(self) -> int:
        return len(self._prefixes)

    def note(self, epoch: int, hashes: Sequence[bytes], reused: int) -> None:
        """Records a prompt, of which some tier held the first `reused` blocks."""
        self._prompts += 1
        for depth, heat in (reused, 1.0), (len(hashes), _UNPROVEN):
            if not depth:
                continue
            if known := self._prefixes.get(last := hashes[depth - 1]):
                self._prefixes[last] = _Prefix(self._heat(known) + heat, self._prompts, epoch, known.hashes)
            else:
                self._prefixes[last] = _Prefix(heat, self._prompts, epoch, hashes[:depth])
                self._blocks += depth
        while len(self) > _MOST_PREFIXES or self._blocks > _MOST_BLOCKS:
            kept = nlargest(len(self) // 2, self._prefixes.values(), self._heat)
            self._prefixes = {each.hashes[-1]: each for each in kept}
            self._blocks = sum(len(each.hashes) for each in kept)

    def hottest(self, epoch: int) -> Iterator[Sequence[bytes]]:
        """Yields the hashes of each of an epoch's prefixes, the hottest first."""
        ranked = sorted(self._prefixes.values(), key=self._heat, reverse=True)
        return (each.hashes for each in ranked if each.epoch == epoch)

    def _heat(self, prefix: _Prefix) -> float:
        return float(prefix.heat * 0.5 ** ((self._prompts - prefix.when) / _HALF_LIFE))
