"""Holds the state of one open request: its sequences, and the output that its client has yet to read."""

import asyncio
import itertools
import time
from collections import defaultdict
from collections.abc import AsyncIterator, Iterator
from contextlib import ExitStack
from typing import TYPE_CHECKING

from msgspec import Struct, field
from msgspec.structs import replace

from shardline_core.errors import ApiError
from shardline_core.hashing import block_hashes, root_hash
from shardline_core.messages import Output, Pool, PromptImage, Sampling
from shardline_core.served import ServedModel
from shardline_router.api_keys.account import Account
from shardline_router.fleet.balancer import Ticket
from shardline_router.fleet.link import Link
from shardline_router.fleet.prefill import Prefill
from shardline_router.fleet.shares import QueuePlaces
from shardline_router.limits import MAX_UNREAD_TOKENS
from shardline_router.metrics.meters import Meter
from shardline_router.metrics.trace import Trace, current
from shardline_router.processing.input import TokenizedRequest
from shardline_router.processing.output import Delta, OutputProcessor
from shardline_router.processing.resumption import ResumedRequest

if TYPE_CHECKING:
    from shardline_router.fleet.dispatch import Dispatcher

# Routing sees this much of the starts of a request's prompts, in all, since hashing and indexing block the event loop.
_ROUTED_TOKENS = 1 << 17
_PLACEMENTS = 64  # a request with more prompts is routed in this many groups, each by its first prompt
_POOLED_GROUP = 16  # the fewest texts in such a group, since to place one costs about a tenth of embedding it
_JOINED_DELTAS = 64  # a delta for each token would take ten times the memory
_numbers = itertools.count(1)


class Sequence(Struct, eq=False):
    """Holds one choice of one prompt, with all that a replica needs to go on with it."""

    request: "RequestState"
    index: int  # its place in the request
    prompt: list[int]  # a prompt's choices share this list
    hashes: list[bytes]  # and the sequences that are routed together share this one
    sampling: Sampling
    images: tuple[PromptImage, ...] = ()
    pool: Pool | None = None
    generated: list[int] = field(default_factory=list)
    scored: int = 0  # how many of the prompt's logprobs have come
    started: bool = False
    link: Link | None = None  # None while it is parked, and once it has ended
    id: int = 0  # names it on that link
    ticket: Ticket = field(default_factory=lambda: Ticket("", (), 0))
    queued: float | None = None  # when it was sent over that link; None after its first output from there
    last_token: float = 0.0  # when the latest token came
    peer: Link | None = None  # the replica from which that link's was told to fetch its KV
    prefill: Prefill | None = None  # while it has a place on that link, and waits for a prefill replica to be sent
    cached_at_prefill: int | None = None  # how much of its prompt was cached there, once that replica has begun it

    def record(self, output: Output, meter: Meter, step_began: float, now: float) -> None:
        """Adds an output to the sequence and the metrics. A prompt counts once, however often it is computed."""
        trace, account = self.request.trace, self.request.account
        used = account.tokens[trace.model]
        timed = not trace.background  # its waits are by design, and would set off the alerts on latency
        if not self.started:
            if self.cached_at_prefill is not None:  # to the decoder, what the prefill replica computed is a hit too
                output.cached_tokens = min(output.cached_tokens or 0, self.cached_at_prefill)
            elif timed:
                meter.queue_wait.observe(max(0.0, step_began - self.request.admitted))
            if not self.sampling.choice:
                trace.prompt_tokens += len(self.prompt)
                meter.prompt_tokens += len(self.prompt)
                trace.cached_tokens += output.cached_tokens or 0
                meter.cached_tokens += output.cached_tokens or 0
                used.prompt_tokens += len(self.prompt)
                used.cached_tokens += output.cached_tokens or 0
        if count := len(output.tokens):
            if self.generated and timed:
                meter.token_gap.observe(now - self.last_token)
            elif timed and trace.first_token_seconds is None:
                trace.first_token_seconds = now - trace.began
                meter.first_token.observe(trace.first_token_seconds)
            self.last_token = now
            trace.completion_tokens += count
            meter.generated_tokens += count
            used.generated_tokens += count
            account.charge(count, now)
        meter.accepted_drafts += output.accepted
        meter.rejected_drafts += output.rejected
        self.generated += output.tokens
        self.scored += len(output.prompt_logprobs)
        if self.started:
            output.cached_tokens = None  # usage reports the first replica's cache hit
        self.started, self.queued = True, None


def count_tokens(sequences: list[Sequence]) -> int:
    """Counts their tokens so far. A prompt that several share counts once."""
    prompts = {id(sequence.prompt): len(sequence.prompt) for sequence in sequences}
    return sum(prompts.values()) + sum(len(sequence.generated) for sequence in sequences)


class RequestState:
    """Collects the output of one running request. Leaving its `with` block frees whatever still runs."""

    def __init__(self, tokenized: TokenizedRequest, dispatcher: "Dispatcher") -> None:
        self.tokenized, self._dispatcher = tokenized, dispatcher
        self.number = next(_numbers)
        model = tokenized.model
        self.epoch, self.adapter = model.epoch, model.adapter
        self.lexicon = None if model.pooling else model.lexicon
        self.trace = current.get() or Trace.begin("")
        self.admitted = time.monotonic()
        self.crashes = 0  # how many replica crashes it has been present at
        self.replica = ""  # the one that began its first choice
        self.sequences: list[Sequence] = []
        self.outputs: list[OutputProcessor] = []  # one for each sequence; they outlive the `with` block
        for prompt, hashes in zip(tokenized.prompts, self._routing_hashes(model), strict=True):
            for choice in range(tokenized.choices):
                index, sampling = len(self.sequences), tokenized.sampling(prompt, choice)
                self.sequences.append(
                    Sequence(self, index, prompt.tokens, hashes, sampling, prompt.images, prompt.pool)
                )
                self.outputs.append(OutputProcessor(index, prompt, tokenized.stop, model.tokenizer.vocabulary))
        self.unfinished = dict(enumerate(self.sequences))
        self._open_choices = len(self.sequences)
        self._held_places = 0
        self.held = ExitStack()  # its place among its model's requests, and its images' bytes in their budget
        self._deltas: list[Delta] = []
        self._early: dict[int, list[Delta]] = defaultdict(list)  # by prompt, those that wait for its logprobs
        self._error: ApiError | None = None
        self._changed = asyncio.Event()
        if isinstance(tokenized, ResumedRequest):
            self._go_on_from(tokenized)

    def _go_on_from(self, resumed: ResumedRequest) -> None:
        """Begins each sequence after the tokens that its client kept."""
        self.outputs, self._deltas, resumed.deltas = resumed.outputs, resumed.deltas, []
        for sequence, output in zip(self.sequences, self.outputs, strict=True):
            sequence.generated, sequence.last_token = list(output.tokens), self.admitted
            if output.finished:
                del self.unfinished[sequence.index]
        self._open_choices = len(self.unfinished)

    def _routing_hashes(self, model: ServedModel) -> Iterator[list[bytes]]:
        """Yields the block hashes by which each prompt is placed. The prompts of a group share one list."""
        prompts = self.tokenized.prompts
        group = max(-(-len(prompts) // _PLACEMENTS), _POOLED_GROUP if model.pooling else 1)
        for number, prompt in enumerate(prompts):
            if not number % group:
                long = 0 < model.short_tokens < len(prompt.tokens)
                root = root_hash(model.version, self.tokenized.cache_salt, self.adapter, long)
                # A prompt that is scored is computed whole, so no replica's cache is better than another's.
                tokens = [] if prompt.sampling.score_prompt else prompt.tokens[: _ROUTED_TOKENS // len(prompts)]
                hashes = block_hashes(root, tokens, prompt.images)
            yield hashes

    def fits(self, model: ServedModel) -> bool:
        """Says whether that model's context has room for every unfinished sequence to go on."""
        return all(len(each.prompt) + len(each.generated) < model.max_model_len for each in self.unfinished.values())

    def switch(self, model: ServedModel) -> None:
        """Binds it to other weights, which make its tokens from here on. None of its sequences may be on a link."""
        self.epoch, hashes = model.epoch, list(self._routing_hashes(model))
        for index, each in self.unfinished.items():
            most = min(each.sampling.max_tokens, model.max_model_len - len(each.prompt))
            each.sampling, each.hashes = (
                replace(each.sampling, max_tokens=most),
                hashes[index // self.tokenized.choices],
            )
            self.outputs[index].switch(model.version)

    def charge_to(self, account: Account, places: QueuePlaces) -> None:
        """Charges its key for its prompts and its queue places. Call it before any output can come."""
        self.account, self._places, self._first_held = account, places, self.tokenized.places
        account.charge(sum(len(prompt.tokens) for prompt in self.tokenized.prompts), self.admitted)
        self._hold(self._open_choices)

    def _hold(self, sequences: int) -> None:
        """Keeps the share of its places that goes with that many unfinished sequences."""
        if (places := -(-sequences * self._first_held // len(self.outputs))) != self._held_places:
            self._places.resize(self.trace.key, self._held_places, places)
            self._held_places = places

    def __enter__(self) -> "RequestState":
        return self

    def __exit__(self, *_: object) -> None:
        self._dispatcher.end(self)
        self._hold(0)
        self.held.close()

    async def batches(self) -> AsyncIterator[list[Delta]]:
        """Yields all the deltas that are ready, each time that some are. Raises ApiError if any sequence fails."""
        while self._open_choices or self._deltas:
            if self._deltas:
                deltas, self._deltas = self._deltas, []
                yield deltas
            elif self._error:
                raise self._error
            else:
                self._changed.clear()
                await self._changed.wait()

    async def collect(self) -> list[Delta]:
        """Waits for the request to end, and returns each choice as one delta."""
        parts: list[list[Delta]] = [[] for _ in self.outputs]
        recent: list[list[Delta]] = [[] for _ in self.outputs]
        async for batch in self.batches():
            for delta in batch:
                (deltas := recent[delta.index]).append(delta)
                if delta.finish or len(deltas) == _JOINED_DELTAS:
                    parts[delta.index].append(Delta.joined(deltas))
                    deltas.clear()
        return list(map(Delta.joined, parts))

    async def vectors(self) -> list[bytes]:
        """Waits for a request that is pooled to end, and returns each prompt's embedding or scores."""
        async for _ in self.batches():
            pass
        return [output.vector for output in self.outputs]

    def receive(self, index: int, output: Output) -> None:
        """Turns an output into a delta at once, so that a stop string frees its sequence even for a slow client."""
        if output.finish == "error":
            status, code = (400, "constraint_failed") if output.stuck else (500, "generation_failed")
            what = f"Input {index}" if self.tokenized.model.pooling else "Generation"
            self.fail(ApiError(status, code, f"{what} failed: {output.error}"))
            return
        processor = self.outputs[index]
        delta, prompt = processor.advance(output), index // self.tokenized.choices
        if (scores := self.tokenized.prompts[prompt].scores) and not scores.complete:
            self._early[prompt] += filter(None, [delta])
        elif ready := [*self._early.pop(prompt, ()), *filter(None, [delta])]:
            self._deltas += ready
            self._changed.set()
        if processor.finished:
            self._open_choices -= 1
            self._hold(self._open_choices)
            self._dispatcher.end(self, index)
            if not self._open_choices:
                self._changed.set()
        if len(self._deltas) > MAX_UNREAD_TOKENS:
            message = f"The client fell {MAX_UNREAD_TOKENS} tokens behind the stream. Read faster, or do not stream."
            self.fail(ApiError(408, "slow_reader", message))

    def fail(self, error: ApiError) -> None:
        """Frees every sequence. `batches` raises the first such error after the deltas that are already queued."""
        self._error = self._error or error
        self._dispatcher.end(self)
        self._hold(0)
        self._changed.set()
