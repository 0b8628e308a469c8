"""Remembers how far a client has read a stream, and decides whether to resume it. It has no I/O."""

import time
from collections.abc import Iterable, Iterator
from typing import Any

FIRST_PAUSE_SECONDS, LONGEST_PAUSE_SECONDS = 0.02, 1.0
BLIND_TRIES = 3  # for a request that breaks its connection before any event, which may be its own doing


class StreamProgress:
    """Keeps the last event's id and each choice's tokens, with which any router can go on after that event."""

    def __init__(self, body: dict[str, Any], resume_seconds: float) -> None:
        self._body, self._resume_seconds = body, resume_seconds
        self._last_id = self._next_id = ""
        self._tokens: dict[int, list[int]] = {}
        self._begun, self._breaks = False, 0
        self._deadline: float | None = None  # from a break until the next event
        self._pause = FIRST_PAUSE_SECONDS

    @property
    def headers(self) -> dict[str, str]:
        return {"Last-Event-ID": self._last_id} if self._last_id else {}

    @property
    def body(self) -> dict[str, Any]:
        tokens = [self._tokens.get(index, []) for index in range(max(self._tokens, default=-1) + 1)]
        return (
            self._body | {"stream": True, "return_token_ids": True} | ({"resume_token_ids": tokens} if tokens else {})
        )

    def events(self, lines: Iterable[bytes]) -> Iterator[bytes]:
        """Yields the data of each whole event. One that the connection's end has cut is dropped."""
        data, self._next_id = b"", ""
        for line in lines:
            if line.startswith(b"data:"):
                data = line.removeprefix(b"data:").strip()
            elif line.startswith(b"id:"):
                self._next_id = line.removeprefix(b"id:").strip().decode(errors="replace")
            elif data and line in (b"\n", b"\r\n"):
                yield data
                data, self._next_id = b"", ""

    def note(self, chunk: dict[str, Any]) -> None:
        """Records the event that `events` has just yielded, and takes out any token ids that were not asked for."""
        self._last_id, self._begun, self._deadline = self._next_id, True, None
        for choice in chunk["choices"]:
            self._tokens.setdefault(choice["index"], []).extend(choice.get("token_ids", ()))
        for fields in () if self._body.get("return_token_ids") else (chunk, *chunk["choices"]):
            fields.pop("token_ids", None)
            fields.pop("prompt_token_ids", None)

    def pause(self, broke: bool, passing: bool) -> float | None:
        """Returns how long to wait after a failure before the next try, or None to give up.

        Only a connection that `broke` begins the tries. Refusals that may be `passing` then prolong them.
        """
        self._breaks += broke
        if not self._last_id and (self._begun or self._breaks > BLIND_TRIES):
            return None
        if self._deadline is None and broke:
            self._deadline, self._pause = time.monotonic() + self._resume_seconds, FIRST_PAUSE_SECONDS / 2
        if self._deadline is None or not (broke or passing) or time.monotonic() >= self._deadline:
            return None
        self._pause = min(2 * self._pause, LONGEST_PAUSE_SECONDS)
        return self._pause
