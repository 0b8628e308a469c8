"""Shares the router's limits fairly between API keys, and its queue places between requests too.

A lone key may fill a limit, and what it holds cannot be taken back. So each limit has a reserve of the same size behind
it, and one rule decides: nobody may hold more than would then be left of the two. A lone key stops exactly at the
limit, a second key can take half of the reserve, and a third half of the rest. As requests end, keys that all want more
come to hold the same. Network switches share their buffers in this way, and call it a dynamic threshold.
"""

from collections import Counter, defaultdict

from shardline_router.tallies import Tally


def _is_fair(own: int, total: int, limit: int) -> bool:
    """Applies the rule to what one holder, and all of them together, would hold."""
    return own <= 2 * limit - total


class Shares:
    """Counts how much of one thing each key holds, such as open requests or bytes of bodies."""

    def __init__(self) -> None:
        self.held = Counter[str]()
        self.total = 0
        self.own = 0  # this router's part of the total
        self.tally = Tally()

    def allows(self, key: str, amount: int, limit: int) -> bool:
        return _is_fair(self.held[key] + amount, self.total + amount, limit)

    def add(self, key: str, amount: int) -> None:
        """Records that a key has taken that much, or given it back if it is negative."""
        self.own += amount
        self.tally.tell(key, None, amount)
        self.hear(key, None, amount)

    def hear(self, key: str, _: None, amount: int) -> None:
        self.held[key] += amount
        self.total += amount


class QueuePlaces:
    """Counts the unfinished sequences of each key's requests.

    One request can fill the queues too. So when a smaller one of the same key asks, the large one is counted as no
    larger than it, or than a replica's batch.
    """

    def __init__(self, max_running: int) -> None:
        self._max_running = max_running
        self._sizes = defaultdict[str, Counter[int]](Counter)  # by key, how many requests have each size
        self.sequences = Shares()
        self.tally = Tally()

    def allows(self, key: str, count: int, capacity: int) -> bool:
        most = max(count, self._max_running)
        own = sum(min(size, most) * requests for size, requests in self._sizes[key].items())
        return _is_fair(own + count, self.sequences.total + count, capacity)

    def resize(self, key: str, old: int, new: int) -> None:
        """Records that one request's unfinished sequences went from `old` to `new`. Either may be 0."""
        for size, change in (old, -1), (new, 1):
            if size:
                self.tally.tell(key, size, change)
                self.hear(key, size, change)

    def hear(self, key: str, size: int, requests: int) -> None:
        sizes = self._sizes[key]
        sizes[size] += requests
        if not sizes[size]:
            del sizes[size]
        self.sequences.hear(key, None, size * requests)
