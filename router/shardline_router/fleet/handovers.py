"""Moves running sequences off a replica that still lives, so that they take their KV with them."""

import time
from collections import defaultdict
from collections.abc import Mapping

from msgspec import Struct

from shardline_router.fleet.link import Link
from shardline_router.fleet.placer import Placer
from shardline_router.fleet.prices import Prices
from shardline_router.fleet.request_state import count_tokens

# A leaving replica waits this long, plus twice the time that the fetches should take, for the sequences that it has
# handed over to begin. The wait starts once their new replicas, which read commands between steps, have heard of them.
FETCH_SECONDS = 2.0


class _Moved(Struct):
    """Says how many tokens a leaving replica has handed over, and when its wait for their fetches began."""

    tokens: int = 0
    at: float = 0.0


class Handovers:
    """Cancels sequences on one replica and resubmits them with that one as their peer. It is no failover."""

    def __init__(self, placer: Placer, prices: Prices, links: Mapping[str, Link]) -> None:
        self._placer, self._prices, self._links = placer, prices, links
        self._moved: dict[str, _Moved] = {}  # by leaving replica
        self.leaving: frozenset[str] = frozenset()  # the replicas that are being removed
        self.requests = 0  # so far

    def set_leaving(self, replicas: frozenset[str]) -> None:
        self.leaving, self._moved = replicas, {name: each for name, each in self._moved.items() if name in replicas}

    def empty(self, link: Link, running: Mapping[int, list[str]]) -> None:
        """Moves each of a link's requests that another replica can run. `running` lists the candidates by epoch."""
        by_request = defaultdict(list)
        for sequence in link.sequences.values():
            by_request[sequence.request].append(sequence)
        for request, sequences in by_request.items():
            among = self._placer.able(request, running.get(request.epoch, ()))
            if not among or link.replica in among:
                continue
            begun = any(not (each.queued or each.prefill) for each in sequences)
            for sequence in sequences:
                link.recall(sequence)
            self._placer.place(sequences, among, link if begun else None)
            self.requests += 1
            link.meter.handovers += 1
            if link.leaving:
                moved = self._moved.setdefault(link.replica, _Moved())
                moved.at, moved.tokens = time.monotonic(), moved.tokens + count_tokens(sequences)

    def unfinished(self) -> frozenset[str]:
        """Returns the leaving replicas that sequences still run on, or are fetching their KV from."""
        now, speed, links = time.monotonic(), self._prices.speed("peer"), self._links.values()
        used = {link.replica for link in links if link.sequences or link.prefills}
        for link in links if self._moved else ():
            for each in link.sequences.values():
                if each.queued and each.peer and (moved := self._moved.get(each.peer.replica)):
                    if link.reported < each.queued:
                        moved.at = now
                    if now <= moved.at + FETCH_SECONDS + 2 * moved.tokens / speed:
                        used.add(each.peer.replica)
        return self.leaving & used
