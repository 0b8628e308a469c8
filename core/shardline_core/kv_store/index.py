"""Remembers which files a KV store holds, in the order of their last use. It does no I/O, and takes no lock."""

from collections import OrderedDict
from collections.abc import Mapping

from shardline_core.storage.store import Listed


class StoreIndex:
    """Merges the store's listings, which show every process's work but are late, with this process's own changes."""

    def __init__(self) -> None:
        self.files: OrderedDict[str, Listed] = OrderedDict()  # the least recently used first
        self.bytes = 0
        self.changes = 0  # moves whenever the set of files does
        self.sound: set[str] = set()  # the files that this process has written or verified
        self._changed: set[str] = set()  # since the last listing began

    def use(self, name: str, size: int, now_ns: int) -> None:
        """Adds a file, or makes it the most recently used."""
        old = self.files.get(name)
        self.files[name] = Listed(size, now_ns)
        self.files.move_to_end(name)
        self.bytes += size - (old.size if old else 0)
        self.changes += old is None
        self._changed.add(name)

    def remove(self, name: str) -> None:
        if old := self.files.pop(name, None):
            self.bytes -= old.size
            self.changes += 1
            self.sound.discard(name)
            self._changed.add(name)

    def pop_oldest(self, most_bytes: int, most_files: int) -> list[str]:
        """Removes the least recently used files until the rest fit, and returns their names."""
        names = []
        while self.files and (self.bytes > most_bytes or len(self.files) > most_files):
            names.append(next(iter(self.files)))
            self.remove(names[-1])
        return names

    def begin_listing(self) -> None:
        self._changed.clear()

    def end_listing(self, listed: Mapping[str, Listed]) -> None:
        """Takes in a listing, except for the files that this process has changed since it began."""
        files = {name: self.files[name] for name in self._changed if name in self.files}
        for name, file in listed.items():
            if name not in self._changed:
                known = self.files.get(name)  # S3 may not have been told of its last use
                files[name] = Listed(file.size, known.touched_ns) if known and known[1] > file.touched_ns else file
        self.changes += files.keys() != self.files.keys()
        self.files = OrderedDict(sorted(files.items(), key=lambda each: each[1].touched_ns))
        self.bytes = sum(file.size for file in files.values())
        self.sound &= files.keys()
