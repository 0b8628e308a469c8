"""Groups a reply's deltas into blocks of reasoning, text and tool calls, as the Responses and Messages APIs send it."""

from abc import abstractmethod
from collections.abc import AsyncIterator, Iterator
from typing import Literal

import msgspec
from aiohttp import web
from msgspec import Struct, field

from shardline_router.fleet.request_state import RequestState
from shardline_router.processing.output import Delta
from shardline_router.processing.scores import ScoredToken
from shardline_router.protocols.pieces import paced
from shardline_router.protocols.replies import Reply, event_pieces
from shardline_router.protocols.validation import Json

Kind = Literal["reasoning", "text", "call"]


class Block(Struct):
    """Holds a run of reasoning, a run of text, or the arguments of one call."""

    index: int
    kind: Kind
    id: str
    name: str = ""  # of the tool
    call_id: str = ""
    pieces: list[str] = field(default_factory=list)
    logprobs: list[msgspec.Raw] = field(default_factory=list)  # each token's as JSON, a tenth the size of objects
    complete: bool = False

    @property
    def text(self) -> str:
        return "".join(self.pieces)

    @property
    def arguments(self) -> Json:
        """Decodes a call's arguments. Those that were cut short, or are not JSON, count as none."""
        try:
            return msgspec.json.decode(self.text, type=Json)
        except (msgspec.DecodeError, RecursionError):
            return {}


class BlockReply(Reply):
    """Reads a request's one choice as blocks, of which only the last is open.

    A plain reply takes the same steps as a stream and drops the events, so the two cannot differ.
    """

    numbers_events = False  # whether each event has a sequence_number

    def __init__(self, state: RequestState, streams: bool) -> None:
        super().__init__(state)
        self.blocks: list[Block] = []
        self.last = Delta(0, "")  # the latest delta, which in the end says why the reply ended
        self._streams, self._begun = streams, False
        self._events: list[Json] = []
        self._writing = False  # some events have been taken, and not all are sent
        self._scored: list[ScoredToken] = []  # tokens whose text is held back

    @abstractmethod
    def on_begin(self) -> None:
        """Emits the events that open the stream."""

    @abstractmethod
    def on_open(self, block: Block) -> None: ...

    @abstractmethod
    def on_piece(self, block: Block, text: str, scored: list[ScoredToken]) -> None: ...

    @abstractmethod
    def on_close(self, block: Block) -> None: ...

    @abstractmethod
    def on_ping(self) -> None:
        """Emits an event that changes nothing."""

    @abstractmethod
    async def on_end(self) -> Json:
        """Emits the events that close the stream, and returns the whole reply."""

    async def respond(self, request: web.Request) -> web.StreamResponse:
        # aiohttp cancels the handler when the client disconnects, and leaving the block frees the sequence.
        with self.state:
            if self._streams:
                return await self.stream(request)
            return await self.send_json(request, await self.whole())

    async def whole(self) -> Json:
        async for batch in self.state.batches():
            for delta in batch:
                self._read(delta)
        return await self.on_end()

    async def events(self) -> AsyncIterator[bytes]:
        async for batch in self.cursor.batches():
            async for data in paced(self._pieces(batch)):
                yield data
            self._writing = False
        await self.on_end()
        async for data in paced(self._pieces([])):
            yield data

    def ping(self) -> bytes:
        if self._writing:  # it would pass events that come before it
            return b""
        self.begin()
        opening = b"".join(self._take_pieces())
        self.on_ping()
        return opening + self.take_extra_events()

    def begin(self) -> None:
        if not self._begun:
            self._begun = True
            self.on_begin()

    def emit(self, kind: str, **fields: object) -> None:
        if self._streams:
            self._events.append({"type": kind, **fields})

    def take_extra_events(self) -> bytes:
        """Returns the pings or errors that were emitted."""
        return b"".join(self._take_pieces(extra=True))

    def _take_pieces(self, extra: bool = False) -> Iterator[bytes]:
        events, self._events = self._events, []
        for each in events:
            number = {"type": each["type"], "sequence_number": self.cursor.sent} if self.numbers_events else None
            if ending := self.cursor.extra_event() if extra else self.cursor.next_event():
                yield b"event: %b\n" % each["type"].encode()
                yield from event_pieces(number | each if number else each, ending)

    def _pieces(self, batch: list[Delta]) -> Iterator[bytes]:
        self._writing = True
        self.begin()
        yield from self._take_pieces()
        for delta in batch:
            self.cursor.read(delta)
            self._read(delta)
            yield from self._take_pieces()

    def _read(self, delta: Delta) -> None:
        self.last = delta
        self._scored += delta.scored
        for part in delta.calls:
            if not part.name:  # the rest of the open call, which precedes any text
                self._extend("call", part.arguments)
        self._extend("reasoning", delta.reasoning)
        self._extend("text", delta.text)
        for part in delta.calls:
            if part.name:
                self._open("call", part.name, part.id or "")
                self._extend("call", part.arguments)
        if delta.finish:
            self._finish(delta)

    def _finish(self, delta: Delta) -> None:
        if not self.blocks and self.state.outputs[0].tokens:  # clients read the first block without looking
            self._open("text")
        if self.blocks:
            block = self.blocks[-1]
            if block.kind == "text" and self._scored:  # such as the end token, which has no text
                self._add(block, "")
            self._close(delta.finish == "tool_calls" if block.kind == "call" else delta.finish != "length")

    def _extend(self, kind: Kind, text: str) -> None:
        if text:
            if not self.blocks or self.blocks[-1].kind != kind:
                self._open(kind)
            self._add(self.blocks[-1], text)

    def _add(self, block: Block, text: str) -> None:
        scored, self._scored = self._scored if block.kind == "text" else [], []
        block.pieces.append(text)
        self.on_piece(block, text, scored)

    def _open(self, kind: Kind, name: str = "", call_id: str = "") -> None:
        if self.blocks:
            self._close(True)
        self.blocks.append(Block(index := len(self.blocks), kind, self.id_of(f"block {index}"), name, call_id))
        self.on_open(self.blocks[-1])

    def _close(self, complete: bool) -> None:
        self.blocks[-1].complete = complete
        self.on_close(self.blocks[-1])
