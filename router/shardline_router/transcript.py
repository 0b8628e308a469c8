"""Turns one sequence's tokens into the text of one choice."""

from typing import Literal

from msgspec import Struct

from shardline_router.binding import BoundPrompt
from shardline_router.text.stops import StopFilter
from shardline_router.text.vocabulary import Utf8Stream, Vocabulary
from shardline_workers.protocol import Logprobs, Output


class ScoredToken(Struct, frozen=True):
    token: int
    offset: int  # of its first character in the choice's text
    logprobs: Logprobs | None  # None for a prompt's first token, which nothing predicts


class Delta(Struct):
    """The next part of a choice. A whole choice is its deltas joined."""

    index: int
    text: str
    scored: list[ScoredToken]  # empty unless logprobs were asked for
    finish: Literal["stop", "length"] | None = None


class Transcript:
    """Its result depends on the tokens alone, not on how they were grouped into outputs."""

    def __init__(self, index: int, prompt: BoundPrompt, stop: tuple[str, ...], vocabulary: Vocabulary) -> None:
        self._index = index
        self._prompt = prompt
        self._vocabulary = vocabulary
        self._stop_tokens = frozenset(prompt.sampling.stop_tokens)
        self._characters = Utf8Stream()
        self._stops = StopFilter(stop)
        self._echo = prompt.echo  # until it is sent
        self._start = len(prompt.echo.text) if prompt.echo else 0
        self._prompt_logprobs: list[Logprobs | None] = [None]
        self.tokens: list[int] = []
        self.cached_tokens = 0
        self.finished = False

    def advance(self, output: Output) -> Delta | None:
        """What an output adds, if anything. A stop string may finish the choice before the replica does."""
        if output.cached_tokens is not None:
            self.cached_tokens = output.cached_tokens
        self._prompt_logprobs += output.prompt_logprobs
        if not output.tokens and output.finish is None:
            return None
        delta = self._take_echo()
        for i, token in enumerate(output.tokens):
            self.tokens.append(token)
            data = b"" if token in self._stop_tokens else self._vocabulary.reply_bytes(token)
            offset, piece = self._characters.feed(data)
            delta.text += self._filter(piece)
            if output.logprobs:
                delta.scored.append(ScoredToken(token, self._start + offset, output.logprobs[i]))
            if self._stops.stopped:
                break
        if output.finish is not None and not self._stops.stopped:
            delta.text += self._filter(self._characters.flush()) + self._stops.flush()
        if output.finish is not None or self._stops.stopped:
            self.finished = True
            delta.finish = "stop" if self._stops.stopped or output.finish == "stop" else "length"
        return delta if delta.text or delta.scored or delta.finish else None

    def _filter(self, piece: str) -> str:
        return self._stops.feed(piece, len(self.tokens) > self._prompt.sampling.min_tokens)

    def _take_echo(self) -> Delta:
        echo, self._echo = self._echo, None
        if echo is None:
            return Delta(self._index, "", [])
        if not self._prompt.sampling.score_prompt:
            return Delta(self._index, echo.text, [])
        columns = zip(self._prompt.tokens, echo.offsets, self._prompt_logprobs, strict=True)
        return Delta(self._index, echo.text, [ScoredToken(*column) for column in columns])
