"""Keeps a request's logprobs until its reply is written. As Python objects they would take 3 kB for each token."""

import struct
import weakref
from collections.abc import Iterable, Iterator, Sequence
from functools import cached_property
from itertools import chain
from tempfile import SpooledTemporaryFile

import msgspec
from msgspec import Struct

from shardline_core.messages import Logprobs

_MEMORY_BYTES = 4 << 20  # a request's logprobs go to a temporary file beyond this
_RUN_TOKENS = 32  # few enough to be read and written out in about a millisecond
_SIZE = struct.Struct("I")


class ScoredToken(Struct, frozen=True, array_like=True):
    """Holds a token with its logprobs."""

    token: int
    offset: int  # of its first character in the choice's text
    logprobs: Logprobs | None  # None for a prompt's first token, which nothing predicts


_decode = msgspec.msgpack.Decoder(list[ScoredToken]).decode


class Spool:
    """Stores runs of scored tokens for one request, and names each by its position."""

    @cached_property
    def _file(self) -> "SpooledTemporaryFile[bytes]":
        file = SpooledTemporaryFile(_MEMORY_BYTES)  # noqa: SIM115
        weakref.finalize(self, file.close)
        return file

    def write(self, scored: list[ScoredToken]) -> "Scores":
        positions = []
        for start in range(0, len(scored), _RUN_TOKENS):
            data = msgspec.msgpack.encode(scored[start : start + _RUN_TOKENS])
            positions.append(self._file.seek(0, 2))
            self._file.write(_SIZE.pack(len(data)) + data)
        return Scores(self, tuple(positions), len(scored))

    def read(self, position: int) -> list[ScoredToken]:
        self._file.seek(position)
        return _decode(self._file.read(*_SIZE.unpack(self._file.read(_SIZE.size))))


class Scores(Struct, frozen=True):
    """Represents a list of scored tokens by the positions of its runs in a spool."""

    spool: Spool | None = None
    positions: tuple[int, ...] = ()
    count: int = 0

    @classmethod
    def joined(cls, parts: "Iterable[Scores]") -> "Scores":
        filled = [part for part in parts if part]
        positions = tuple(chain.from_iterable(part.positions for part in filled))
        return cls(filled[0].spool if filled else None, positions, sum(map(len, filled)))

    def runs(self) -> Iterator[list[ScoredToken]]:
        return map(self.spool.read, self.positions) if self.spool else iter(())

    def __iter__(self) -> Iterator[ScoredToken]:
        return chain.from_iterable(self.runs())

    def __len__(self) -> int:
        return self.count


class PromptScores:
    """Gathers a prompt's logprobs. Only its first choice has them computed, and all its choices share them."""

    def __init__(self, spool: Spool, tokens: list[int], offsets: Sequence[int] | None) -> None:
        self._spool, self._tokens, self._offsets = spool, tokens, offsets
        self._parts: list[Scores] = []
        self._count = 0
        self.add([None])

    @property
    def complete(self) -> bool:
        return self._count == len(self._tokens)

    @cached_property
    def scores(self) -> Scores:
        assert self.complete
        return Scores.joined(self._parts)

    def add(self, logprobs: Sequence[Logprobs | None]) -> None:
        tokens, offsets = self._tokens, self._offsets
        scored = [
            ScoredToken(tokens[i], offsets[i] if offsets else 0, each) for i, each in enumerate(logprobs, self._count)
        ]
        self._parts.append(self._spool.write(scored))
        self._count += len(scored)
