"""Turns one sequence's tokens into the deltas of one choice."""

from functools import cached_property
from hashlib import sha256
from itertools import chain, pairwise
from typing import Literal

import msgspec
from msgspec import Struct, field
from msgspec.structs import replace

from shardline_core.messages import Output
from shardline_core.tokenizer.vocabulary import Utf8Stream, Vocabulary
from shardline_router.processing.input import TokenizedPrompt
from shardline_router.processing.scores import ScoredToken, Scores, Spool
from shardline_router.processing.tools.parser import CallPart, ReplyParser
from shardline_router.processing.tools.stops import StopFilter


class Delta(Struct):
    """Holds the next part of a choice. A whole choice is its deltas joined."""

    index: int
    text: str
    scored: Scores = Scores()  # of the generated tokens, if logprobs were asked for
    finish: Literal["stop", "length", "tool_calls"] | None = None
    reasoning: str = ""
    calls: list[CallPart] = field(default_factory=list)
    tokens: list[int] = field(default_factory=list)  # those generated since the last delta
    stop: str | None = None  # the stop string that ended the choice
    version: str = ""  # of the weights that made its last token, once the request has moved from those it began on

    @classmethod
    def joined(cls, deltas: "list[Delta]") -> "Delta":
        calls: list[list[CallPart]] = []
        for part in (part for delta in deltas for part in delta.calls):
            calls += [[]] if part.name or not calls else []
            calls[-1].append(part)
        return cls(
            deltas[-1].index,
            "".join(delta.text for delta in deltas),
            Scores.joined(delta.scored for delta in deltas),
            deltas[-1].finish,
            "".join(delta.reasoning for delta in deltas),
            [replace(parts[0], arguments="".join(part.arguments for part in parts)) for parts in calls],
            list(chain.from_iterable(delta.tokens for delta in deltas)),
            deltas[-1].stop,
            deltas[-1].version,
        )


class VersionSpan(Struct, frozen=True):
    """Says that one weights version made a choice's tokens from `start` up to, but not including, `end`."""

    version: str
    start: int
    end: int


class OutputProcessor:
    """Detokenizes one sequence. Its result depends on the tokens alone, not on how they were grouped."""

    def __init__(self, index: int, prompt: TokenizedPrompt, stop: tuple[str, ...], vocabulary: Vocabulary) -> None:
        self._index = index
        self._prompt = prompt
        self._vocabulary = vocabulary
        self._stop_tokens = frozenset(prompt.sampling.stop_tokens)
        self._characters = Utf8Stream()
        self._stops = StopFilter(stop, prompt.shown.stop)
        self._marks = frozenset(prompt.syntax.special.values() if prompt.syntax else ())
        self._echo = prompt.echo.text if prompt.echo else ""  # until it is sent
        self._spool = prompt.spool or Spool()
        self._start = len(self._echo)
        self.tokens: list[int] = []
        self._sent_tokens = 0
        self._switches: list[tuple[int, str]] = []  # how many tokens were out when each later version took over
        self.reasoning_tokens = 0
        self.cached_tokens = 0
        self.accepted_drafts = self.rejected_drafts = 0
        self.vector = b""  # of a sequence that is pooled
        self.finished = False

    def advance(self, output: Output) -> Delta | None:
        """Returns what an output adds, if anything. A stop string may end the choice before the replica does."""
        if output.cached_tokens is not None:
            self.cached_tokens = output.cached_tokens
        if output.vector:
            self.vector, self.finished = output.vector, True
            return None
        self.accepted_drafts += output.accepted
        self.rejected_drafts += output.rejected
        if output.prompt_logprobs and self._prompt.scores:
            self._prompt.scores.add(output.prompt_logprobs)
        if not output.tokens and output.finish is None:
            return None
        delta, self._echo, scored = Delta(self._index, self._echo), "", []
        for i, token in enumerate(output.tokens):
            self.tokens.append(token)
            offset, piece = self._characters.feed(self._spell(token))
            thinking = self._thinking
            self._read(delta, piece)
            self.reasoning_tokens += thinking or self._thinking
            if output.logprobs:
                scored.append(ScoredToken(token, self._start + offset, output.logprobs[i]))
            if self._stopped:
                break
        if scored:
            delta.scored = self._spool.write(scored)
        if output.finish is not None and not self._stopped:
            self._read(delta, self._characters.flush())
            if self._parser:
                self._parser.close(cut=output.finish != "stop")
            else:
                delta.text += self._stops.flush()
        if output.finish is not None or self._stopped:
            self.finished = True
            delta.finish = "stop" if self._stopped or output.finish == "stop" else "length"
        if self._parser:
            self._collect(delta, self._parser)
        if not (delta.text or delta.scored or delta.finish or delta.reasoning or delta.calls):
            return None
        delta.tokens, self._sent_tokens = self.tokens[self._sent_tokens :], len(self.tokens)
        delta.stop, delta.version = self._stops.matched, self._switches[-1][1] if self._switches else ""
        return delta

    def switch(self, version: str) -> None:
        """Records that another weights version makes the tokens from here on."""
        self._switches.append((len(self.tokens), version))

    def versions(self, first: str) -> list[VersionSpan]:
        """Lists the versions that made the tokens so far, given the one that the request began with."""
        spans: list[VersionSpan] = []
        for (start, version), (end, _) in pairwise([(0, first), *self._switches, (len(self.tokens), "")]):
            if end > start:
                start = spans.pop().start if spans and spans[-1].version == version else start
                spans.append(VersionSpan(version, start, end))
        return spans

    @cached_property
    def _parser(self) -> ReplyParser | None:
        return ReplyParser(self._prompt.syntax, self._stops) if self._prompt.syntax else None

    @property
    def _thinking(self) -> bool:
        return self._parser is not None and self._parser.thinking

    @property
    def _stopped(self) -> bool:
        return self._stops.matched is not None or (self._parser is not None and self._parser.satisfied)

    def _spell(self, token: int) -> bytes:
        shown = self._prompt.shown
        if token in self._stop_tokens and not shown.stop:
            return b""
        if shown.special_tokens or token in self._marks:
            return self._vocabulary.bytes_of(token)
        return self._vocabulary.reply_bytes(token)

    def _read(self, delta: Delta, piece: str) -> None:
        may_stop = len(self.tokens) > self._prompt.sampling.min_tokens
        if parser := self._parser:
            parser.feed(piece, may_stop)
        else:
            delta.text += self._stops.feed(piece, may_stop)

    def _collect(self, delta: Delta, parser: ReplyParser) -> None:
        if delta.finish == "stop" and parser.called:
            delta.finish = "tool_calls"
        delta.text, delta.calls = "".join(parser.content), parser.calls
        for part in delta.calls:
            part.id = part.name and _call_id(self._prompt, self._index, part.index)
        delta.reasoning = "".join(parser.reasoning) if self._prompt.shown.reasoning else ""
        parser.content, parser.reasoning, parser.calls = [], [], []


def _call_id(prompt: TokenizedPrompt, choice: int, number: int) -> str:
    """Derives a tool call's id from the request, so that the same request gets the same answer."""
    digest = sha256(msgspec.msgpack.encode([prompt.sampling.seed, choice, number, prompt.tokens])).hexdigest()
    return digest[:9] if prompt.syntax and prompt.syntax.style.short_ids else f"call_{digest[:24]}"
