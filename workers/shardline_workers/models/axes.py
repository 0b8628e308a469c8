"""Defines how a tensor's axis is sharded across TP ranks. A span is empty if ranks outnumber the things to share."""

from dataclasses import dataclass

UNIT = 32  # a split falls between groups of this many, so that no group of quantized activations is divided


@dataclass(frozen=True)
class Axis:
    """Describes an axis that is replicated: every rank holds the whole of it."""

    size: int

    @property
    def is_cut(self) -> bool:
        return type(self) is not Axis

    def span(self, rank: int, tp: int) -> range:
        return range(self.size)


class Split(Axis):
    """Describes an axis that the ranks share evenly, such as an MLP's width or the vocabulary."""

    def span(self, rank: int, tp: int) -> range:
        span = _scaled(_share(-(-self.size // UNIT), tp, rank), UNIT)
        return range(min(span.start, self.size), min(span.stop, self.size))


@dataclass(frozen=True)
class Units(Axis):
    """Describes an axis of `count` equal units. The ranks share them, or each holds all if there are too few."""

    count: int

    def span(self, rank: int, tp: int) -> range:
        return _scaled(_share(self.count, tp, rank), self.size // self.count) if tp <= self.count else range(self.size)


@dataclass(frozen=True)
class Heads(Axis):
    """Describes the rows of attention's query heads, or of its KV heads."""

    head_dim: int
    queries: int
    kv_heads: int
    is_kv: bool

    def span(self, rank: int, tp: int) -> range:
        return _scaled(self.heads(rank, tp), self.head_dim)

    def heads(self, rank: int, tp: int) -> range:
        """Queries stay with their KV head. Ranks that outnumber the KV heads each copy one, and split its queries."""
        per_kv = self.queries // self.kv_heads
        if tp <= self.kv_heads:
            return _scaled(_share(self.kv_heads, tp, rank), 1 if self.is_kv else per_kv)
        head = next(head for head in range(self.kv_heads) if rank in _share(tp, self.kv_heads, head))
        ranks = _share(tp, self.kv_heads, head)
        own = _share(per_kv, len(ranks), rank - ranks.start)
        return (
            range(head, head + bool(own)) if self.is_kv else range(head * per_kv + own.start, head * per_kv + own.stop)
        )


def _share(count: int, parts: int, index: int) -> range:
    """The earlier parts take one more when `count` does not divide."""
    each, extra = divmod(count, parts)
    start = index * each + min(index, extra)
    return range(start, start + each + (index < extra))


def _scaled(span: range, factor: int) -> range:
    return range(span.start * factor, span.stop * factor)
