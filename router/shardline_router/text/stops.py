"""Finds stop strings in a text that arrives in pieces."""


class StopFilter:
    """Passes text on, but holds back an ending that may yet become a stop string.

    What it holds is never longer than the longest stop string, so a piece's cost does not grow with the text.
    """

    def __init__(self, stops: tuple[str, ...]) -> None:
        self._stops = stops
        self._held = ""
        self.stopped = False

    def feed(self, piece: str, may_stop: bool = True) -> str:
        """The text that is now safe to send. Of the matches that end in `piece`, the earliest to start wins."""
        if not self._stops or not piece:
            return piece
        text = self._held + piece
        if may_stop:
            starts = (text.find(stop, max(0, len(self._held) - len(stop) + 1)) for stop in self._stops)
            if found := [start for start in starts if start >= 0]:
                self.stopped, self._held = True, ""
                return text[: min(found)]
        safe = 0
        while safe < len(text) and not self._may_begin_stop(text[safe:]):
            safe += 1
        self._held = text[safe:]
        return text[:safe]

    def flush(self) -> str:
        text, self._held = self._held, ""
        return text

    def _may_begin_stop(self, ending: str) -> bool:
        return any(stop.startswith(ending) for stop in self._stops)
