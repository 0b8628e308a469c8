"""Lets each of several routers count what all of them hold. It does no I/O.

An object that counts something, such as a key's open requests, *tells* its `Tally` of each change of its own, and
*hears* the other routers' changes. So its rules see the whole server, and a lone router's tallies go nowhere.
"""

from collections.abc import Callable, Iterable
from typing import Any, Protocol

Entry = tuple[str, str, Any]  # a topic, a name within it, and a detail: a string, a number or bytes
Change = tuple[Entry, int]
Recorder = Callable[[Change, bool], None]  # takes a change, and whether it is urgent


class Sums(dict[Entry, int]):
    """Adds up changes, and keeps no entry that comes to 0."""

    def add(self, changes: Iterable[Change]) -> None:
        for entry, amount in changes:
            if total := self.pop(entry, 0) + amount:
                self[entry] = total

    def undone(self) -> list[Change]:
        return [(entry, -amount) for entry, amount in self.items()]


class Tally:
    """Takes one object's changes. It drops them until it is shared."""

    def __init__(self) -> None:
        self._topic = ""
        self._record: Recorder | None = None

    @property
    def shared(self) -> bool:
        return self._record is not None

    def share(self, topic: str, record: Recorder) -> None:
        self._topic, self._record = topic, record

    def tell(self, name: str, detail: object, amount: int, urgent: bool = False) -> None:
        """Records a change. It waits a moment for others to travel with, unless it is `urgent`."""
        if self._record and amount:
            self._record(((self._topic, name, detail), amount), urgent)


class Counting(Protocol):
    """Counts something for the whole server."""

    tally: Tally

    def hear(self, name: str, detail: Any, amount: int, /) -> None:
        """Applies what the like object of another router has told its tally."""


class Tallies:
    """Holds one router's own counts and the sum of the others', so that either side can start again from them."""

    def __init__(self, on_change: Recorder) -> None:
        self._on_change = on_change
        self.own, self._others = Sums(), Sums()
        self._counting: dict[str, Counting] = {}

    def join(self, topic: str, counting: Counting) -> None:
        """Shares an object that has yet to count anything. It hears at once what the other routers hold."""
        self._counting[topic] = counting
        counting.tally.share(topic, self._record)
        for (each, name, detail), amount in self._others.items():
            if each == topic:
                counting.hear(name, detail, amount)

    def leave(self, topic: str) -> None:
        del self._counting[topic]

    def hear(self, changes: list[Change]) -> None:
        self._others.add(changes)
        for (topic, name, detail), amount in changes:
            if counting := self._counting.get(topic):
                counting.hear(name, detail, amount)

    def forget_others(self) -> None:
        self.hear(self._others.undone())

    def _record(self, change: Change, urgent: bool) -> None:
        self.own.add([change])
        self._on_change(change, urgent)
