"""Finds a client's stop strings in a text as it arrives."""

from bisect import bisect_left


class StopFilter:
    """Passes text on, but holds back an ending that may yet become a stop string.

    What it holds is shorter than the longest stop string, and each character is let go after one binary search.
    """

    def __init__(self, stops: tuple[str, ...], keep: bool = False) -> None:
        """With `keep`, the text ends after the stop string instead of before it."""
        self._stops = sorted(stops)
        self._firsts = {stop[:1] for stop in stops}
        self._keep = keep
        self._held = ""
        self.matched: str | None = None

    def feed(self, piece: str, may_stop: bool = True) -> str:
        """Returns the text that is now safe to send. Of the matches that end in `piece`, the earliest wins."""
        if not piece or (not self._held and self._firsts.isdisjoint(piece)):
            return piece
        text = self._held + piece
        if may_stop:
            starts = ((text.find(stop, max(0, len(self._held) - len(stop) + 1)), stop) for stop in self._stops)
            if found := [each for each in starts if each[0] >= 0]:
                (start, self.matched), self._held = min(found), ""
                return text[:start] + (self.matched if self._keep else "")
        safe = 0
        while safe < len(text) and not (text[safe] in self._firsts and self._may_begin_stop(text[safe:])):
            safe += 1
        self._held = text[safe:]
        return text[:safe]

    def flush(self) -> str:
        text, self._held = self._held, ""
        return text

    def _may_begin_stop(self, ending: str) -> bool:
        index = bisect_left(self._stops, ending)
        return index < len(self._stops) and self._stops[index].startswith(ending)
