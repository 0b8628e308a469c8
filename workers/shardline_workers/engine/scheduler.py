"""Decides what each step runs: continuous batching, chunked prefill, prefix caching and preemption."""

import math
from array import array
from collections.abc import Collection
from dataclasses import dataclass, field
from itertools import count
from typing import NamedTuple, Protocol

from shardline_core.hashing import BLOCK_TOKENS
from shardline_core.messages import Load
from shardline_workers.engine.budgets import PrefillBudget, Throttle
from shardline_workers.engine.sequence import Sequence
from shardline_workers.engine.shares import MAX_OVERTAKES, FairShares, RequestShare
from shardline_workers.engine.spec import ReplicaSpec
from shardline_workers.engine.tiers.cache_tiers import CacheTiers
from shardline_workers.kv_cache.block_pool import BlockPool, Claim
from shardline_workers.kv_cache.state_pool import StatePool, StateSlots
from shardline_workers.kv_cache.window_pool import WindowPool
from shardline_workers.vision.encoder import ImageEncoder

JOB_CACHE_TOKENS = 16 << 10  # of blocks that only one background sequence has used, on a CPU
# A job's own steps have only this share of the prefill budget, until it has been alone for that long.
JOB_PREFILL_SHARE, ALONE_SECONDS = 0.25, 60
LEAST_STAGE_CHUNK = 64  # tokens. Smaller chunks would lose more in each stage than the overlap gains


class Chunk(NamedTuple):
    """Covers the positions [start, end) of a sequence. Those from `first_logit` on need logits."""

    sequence: Sequence
    start: int
    end: int
    first_logit: int
    state: StateSlots | None = None  # if the model has recurrent layers


class Proposer(Protocol):
    """Gives draft tokens to a step that only decodes."""

    def propose(self, decoding: list[Sequence], most: int, /) -> list["array[int]"]:
        """Returns no list, or each sequence's drafts: at most its `draft_room`, and `most` in all."""


@dataclass
class StepPlan:
    """Holds a step while it is being scheduled, and counts what is left of its limits."""

    tokens: int
    logit_rows: int
    work: float = math.inf
    throttled_tokens: int = 0  # for the heavy request
    decoding: list[Sequence] = field(default_factory=list)
    prefilling: list[Sequence] = field(default_factory=list)  # those that have no chunk yet, oldest first
    chunks: dict[Sequence, Chunk] = field(default_factory=dict)
    requeued: set[Sequence] = field(default_factory=set)
    snapshots: set[bytes] = field(default_factory=set)  # those that its prompts write, and the next step can read
    background: bool = False  # the interactive sequences have had their turn

    @property
    def room(self) -> float:
        """Is positive while there is room for prefill beside the decodes."""
        return min(self.tokens - len(self.decoding), self.logit_rows - len(self.decoding), self.work)


class Scheduler:
    """Schedules sequences in the order of `FairShares`, over a pool of KV blocks that each of them must fit alone.

    A sequence holds blocks of `pool` for all of its tokens. Sliding layers may have `windows`, a second pool, of which
    it holds only its window and the chunk that it is about to run. Recurrent layers have `states` instead.
    """

    def __init__(
        self,
        pool: BlockPool,
        prefill_budget: PrefillBudget,
        max_running: int,
        step_tokens: int,
        logit_rows: int,
        windows: WindowPool | None = None,
        states: StatePool | None = None,
        encoder: ImageEncoder | None = None,
        stages: int = 1,
    ) -> None:
        self._encoder, self._stages = encoder, stages
        self._left_over: dict[Sequence, int] = {}  # the decodes that a pipeline's last batch had no room for, in turn
        self._pool, self._windows, self._states = pool, windows, states
        self.pools = [each for each in (pool, windows, states) if each]
        self.tiers: CacheTiers | None = None  # where blocks go that `pools` evict, and come from that they lack
        self.prefill_budget = prefill_budget
        self._max_running = min(max_running, step_tokens, logit_rows, states.places if states else max_running)
        self._step_tokens = step_tokens
        self._logit_rows = logit_rows
        self._shares = FairShares()
        self._running = self._shares.running
        self._heavy: RequestShare | None = None  # the request that this step throttles
        self._throttles: dict[RequestShare, Throttle] = {}  # of the last such request
        self._background_throttle = Throttle()
        self._alone_seconds = 0.0  # that steps have taken since the last with an interactive sequence
        self.expecting = False  # an interactive request is about to be added, so background work must wait
        self._handed_over: list[Sequence] = []  # since the last step
        self._preemptions = 0  # for want of blocks. A sequence that only yields its place finds its blocks cached

    @classmethod
    def of(cls, spec: ReplicaSpec, encoder: ImageEncoder | None = None) -> "Scheduler":
        blocks, window = spec.blocks, spec.cache_split.window
        windows = WindowPool(blocks.window, window) if window and blocks.window else None
        states = StatePool(blocks.states) if blocks.states else None
        budget = PrefillBudget(spec.prefill_seconds, spec.depth_cost, spec.least_chunk)
        limits = spec.max_running, spec.step_tokens, spec.logit_rows
        # A CPU's cache takes memory only as it is used, so a job gets no more than it needs to find its prefixes.
        most_demoted = max(spec.max_model_len, JOB_CACHE_TOKENS) // BLOCK_TOKENS
        pool = BlockPool(blocks.full, most_demoted if spec.weights.device == "cpu" else math.inf)
        return cls(pool, budget, *limits, windows, states, encoder, spec.weights.pp)

    @property
    def load(self) -> Load:
        running, usage = len(self._running), max(pool.usage for pool in self.pools)
        return Load(running, len(self._shares.sequences) - running, self._preemptions, usage)

    @property
    def idle(self) -> bool:
        return not self._shares.sequences

    @property
    def sequences(self) -> list[Sequence]:
        return list(self._shares.sequences.values())

    @property
    def chunk_seconds(self) -> float:
        return self.prefill_budget.chunk_seconds(self._step_tokens)

    @property
    def running(self) -> Collection[Sequence]:
        return self._running.values()

    def add(self, sequence: Sequence) -> None:
        self.remove(sequence.id)
        cached = 0 if sequence.owner in self._shares.requests else self.cached_tokens(sequence)
        if self.tiers:
            self.tiers.look_up(sequence)
            self._handed_over += [sequence] if sequence.peer and sequence.generated else []
        self._shares.add(sequence, sequence.length - cached)

    def cached_tokens(self, sequence: Sequence) -> int:
        """Counts the tokens that a sequence is expected to skip."""
        shared, hit = self._match(sequence)
        plan = self.tiers.plan(sequence, len(shared), hit) if self.tiers else None
        return (plan.end if plan else hit) * BLOCK_TOKENS

    def remove(self, sequence_id: int) -> Sequence | None:
        """Ends a sequence, running or waiting, and returns it. Its full blocks stay cached."""
        if sequence := self._shares.sequences.get(sequence_id):
            self._shares.remove(sequence)
            self._release(sequence)
        return sequence

    def holds(self, sequence: Sequence) -> bool:
        """Returns whether this very sequence is still running or waiting, even if its id has been reused."""
        return self._shares.sequences.get(sequence.id) is sequence

    def accept(self, sequence: Sequence, tokens: list[int]) -> None:
        """Fills the oldest placeholder with the token that was sampled, or replaces drafts with those that were."""
        if sequence.drafts:
            sequence.keep_drafts(max(len(tokens) - 1, 0))
        sequence.tokens.extend(tokens)
        del sequence.placeholders[: len(tokens)]
        self._publish(sequence)

    def observe(self, chunks: list[Chunk], seconds: float) -> None:
        """Tells the budgets how long a step took."""
        sizes = [(chunk.sequence, chunk.start, chunk.end - chunk.start) for chunk in chunks]
        work = sum(self.prefill_budget.work(start, size) for _, start, size in sizes)
        self.prefill_budget.observe(sum(size for _, _, size in sizes), work, seconds)
        self._alone_seconds = self._alone_seconds + seconds if all(each.background for each, _, _ in sizes) else 0
        if self._heavy:
            throttle = self._throttles[self._heavy]
            if any(size > 1 and not self._throttled(sequence, start) for sequence, start, size in sizes):
                throttle.excuse()
            else:
                throttle.observe(sum(size for each, start, size in sizes if self._throttled(each, start)), seconds)
        elif self._shares.keys(True):
            interactive = [start >= each.prompt_length for each, start, _ in sizes if not each.background]
            if interactive and all(interactive):
                self._background_throttle.observe(sum(size for each, _, size in sizes if each.background), seconds)

    def schedule(self, proposer: Proposer | None = None) -> list[Chunk]:
        """Picks the next step's chunks. The caller must run them, as their blocks are already in the prefix cache.

        Prefill and decode are not separate phases. A sequence has `pending` tokens whose KV is not computed yet, and a
        step takes some of them from each sequence, until its tokens or its logit rows run out:

        1. Each running sequence frees the blocks behind its window, and gets a block for its next token. If none is
           free, the one with the weakest claim is preempted, and is recomputed later.
        2. Each decoding sequence is promised its one token, unless its grammar's mask is late or it is throttled.
        3. Prompts take turns at what is left. While any client is streaming, they share the prefill budget. One
           whose next image has no embeddings yet sits the step out.
        4. Before each turn, unless step 1 preempted, waiting sequences are admitted and skip their cached prefix. They
           may take the place or the blocks of a key or request that has more than its share. One whose prefix is
           in a tier or on a peer sits out steps until it has arrived.
        5. Background sequences have sat out steps 2 to 4, and now go through them with what is left.
        6. If there is no prefill, the `proposer` adds drafts to the decodes, as far as blocks are plentiful.

        This needs only counts of tokens, so it may run one step ahead of the sampled tokens, but no further. A
        pipeline has a batch in flight for each stage, and the decodes are shared evenly among those. All stages run
        the batches in one order, so a prompt's chunks may follow each other, and only a sampled token is waited for.
        """
        step = StepPlan(self._step_tokens, self._logit_rows)
        for each in self.tiers.collect() if self.tiers else ():
            self._go_on(each)
        self._make_room(step)
        admitting = all(each.background for each in step.requeued)
        self._list_running(step)
        decoding = step.decoding + self._in_stages(background=False)
        if streams := {each.owner for each in decoding if each.length > each.prompt_length}:
            step.work = self.prefill_budget.allowance or 1
        self._throttle(step, streams)
        self._share_decodes(step)
        self._share_prefill(step)
        self._take_turns(step, admitting)
        if self._shares.keys(True):
            self._add_background(step)
        if self.tiers:
            self._fetch_ahead(self.tiers)
        if proposer and step.decoding and not step.chunks and not self._heavy:
            self._draft(step, proposer)
        chunks = [
            *(self._take(sequence, sequence.pending) for sequence in step.decoding),
            *step.chunks.values(),
        ]
        return [chunk for chunk in chunks if chunk.end > chunk.start]

    def _fetch_ahead(self, tiers: CacheTiers) -> None:
        """Fills spare blocks for streams that have just been handed over and got no place, and then for prefetches."""
        for each in self._handed_over:
            if each.peer and self.holds(each) and each.id not in self._running:
                tiers.fetch_early(each, spared=len(self._running))
        self._handed_over.clear()
        tiers.start_prefetches(spared=len(self._running))

    def _list_running(self, step: StepPlan) -> None:
        for each in self._running.values():
            if each.background != step.background:
                continue
            if each.is_prefilling:
                step.prefilling += [] if self._sits_out(each) else [each]
            elif each.pending and not each.awaits_mask:
                step.decoding.append(each)

    def _in_stages(self, background: bool) -> list[Sequence]:
        """Lists the sequences whose next token a pipeline's batch in flight is to give."""
        running = self._running.values() if self._stages > 1 else ()
        return [each for each in running if each.in_stages and not each.pending and each.background == background]

    def _share_decodes(self, step: StepPlan, kept: int = 0) -> None:
        """Leaves a pipeline's batch its share of the decodes after the first `kept`. Those left over go first next."""
        if self._stages == 1:
            return
        waited = self._left_over
        ready = sorted(step.decoding[kept:], key=lambda each: waited.get(each, math.inf))
        share = -(-(len(ready) + len(self._in_stages(step.background))) // self._stages)
        others = [each for each in waited if each.background != step.background and self.holds(each)]
        step.decoding[kept:], self._left_over = ready[:share], dict(zip(others + ready[share:], count()))

    def _share_prefill(self, step: StepPlan) -> None:
        """Spreads a short backlog of prompts over two batches for each stage, so that the stages work on it at once."""
        if self._stages == 1:
            return
        backlog, batches = 0, 2 * self._stages
        for each in self._shares.sequences.values():
            if (backlog := backlog + each.pending * each.is_prefilling) >= batches * step.tokens:
                return
        if backlog:
            least = max(LEAST_STAGE_CHUNK, self.prefill_budget.least_tokens)
            step.tokens = min(step.tokens, len(step.decoding) + max(-(-backlog // batches), least))

    def _take_turns(self, step: StepPlan, admitting: bool) -> None:
        """Admits waiting sequences and gives prompts their chunks, until the step is full."""
        while True:
            while admitting and self._admit(step):
                pass
            ready = [each for each in step.prefilling if step.throttled_tokens or not self._throttled(each)]
            if not ready or step.room <= 0:
                break
            self._prefill(step, ready)
            if step.room <= 0:
                break

    def _add_background(self, step: StepPlan) -> None:
        """Gives background sequences a step of their own, or a throttled part of one in which clients only stream.

        They have no part in a step before an interactive request's first token, so they delay it only by the step
        during which it arrives. The prefill budget keeps that one short.
        """
        interactive, streams = self._shares.keys(False), len(step.decoding)
        only_streams = streams and all(each.length > each.prompt_length for each in step.decoding)
        if self.expecting or (interactive and (step.chunks or step.prefilling or self._heavy or not only_streams)):
            return
        if interactive:
            step.tokens = min(step.tokens, streams + self._background_throttle.allowance)
        share = JOB_PREFILL_SHARE if self._alone_seconds < ALONE_SECONDS else 1
        step.background, step.work = True, share * self.prefill_budget.allowance or 1
        self._list_running(step)
        self._share_decodes(step, kept=streams)
        del step.decoding[step.tokens :]
        self._take_turns(step, admitting=not step.requeued and not any(key.queued for key in interactive))

    def _make_room(self, step: StepPlan) -> None:
        """Gives each running sequence a KV slot for its next token."""
        if windows := self._windows:
            for each in self._running.values():
                windows.slide(each.window, min(each.published, each.computed // BLOCK_TOKENS))
        for each in list(self._running.values()) if self._states else ():
            if not each.fetching and not self._settle(each):
                self._preempt(each, step)
        for sequence in list(self._running.values()):
            if sequence.id in self._running and sequence.needs_long_rope:
                self._requeue(sequence, step)
            while sequence.id in self._running and len(sequence.blocks) * BLOCK_TOKENS < sequence.length:
                if self._pool.free:
                    sequence.blocks.extend(self._pool.acquire([], 1))
                else:
                    self._preempt(self._shares.weakest(), step)
            while windows and sequence.id in self._running and sequence.pending and not sequence.fetching:
                if windows.extend(sequence.window, end := sequence.chunk_end(sequence.computed + 1)) == end:
                    break
                self._preempt(self._shares.weakest(), step)

    def _settle(self, sequence: Sequence) -> bool:
        """Returns whether a sequence has the recurrent state to go on from, having dropped those that it has left."""
        assert self._states
        return self._states.settle(sequence.state, sequence.computed, sequence.settled, _snapshot_hashes(sequence))

    def _preempt(self, sequence: Sequence, step: StepPlan) -> None:
        self._requeue(sequence, step)
        self._preemptions += 1

    def _release(self, sequence: Sequence) -> None:
        self._pool.release(sequence.blocks)
        if sequence.background:  # what a job's lines have not shared must not push out the clients' conversations
            self._pool.demote(sequence.blocks[sequence.cached // BLOCK_TOKENS :])
        if self._encoder and sequence.layout:
            self._encoder.release(sequence.layout)
        if self._windows:
            self._windows.release(sequence.window.held)
        if self._states:
            self._states.finish(sequence.state, sequence.computed, _snapshot_hashes(sequence))
        if self.tiers:
            self.tiers.release(sequence)

    def _requeue(self, sequence: Sequence, step: StepPlan) -> None:
        """Frees a running sequence's place and blocks. What the cache has lost of them by its turn is recomputed."""
        self._shares.stop(sequence)
        self._release(sequence)
        if sequence.drafts:  # only a draft model's sequences have any between two steps
            sequence.keep_drafts(-1)
        sequence.restart()
        step.requeued.add(sequence)
        step.decoding = [each for each in step.decoding if each is not sequence]
        step.prefilling = [each for each in step.prefilling if each is not sequence]

    def _throttle(self, step: StepPlan, streams: set[tuple[str, int, int]]) -> None:
        """Limits a request that wants over twice the logits of all the others together, while one of those streams."""
        self._heavy, requests = None, [each for each in self._shares.requests.values() if not each.key.background]
        if not streams or self.prefill_budget.unlimited or not 1 < len(requests) <= self._max_running:
            return
        rows = {each: len(each.running) + len(each.waiting) + each.first.unscored for each in requests}
        heavy = max(rows, key=rows.__getitem__)
        if rows[heavy] <= 2 * (sum(rows.values()) - rows[heavy]) or streams == {heavy.first.owner}:
            return
        self._heavy, self._throttles = heavy, {heavy: self._throttles.get(heavy) or Throttle()}
        allowance = self._throttles[heavy].allowance
        own = sorted(filter(self._throttled, step.decoding), key=lambda each: each.length - each.prompt_length)
        step.decoding = [each for each in step.decoding if not self._throttled(each)] + own[:allowance]
        step.throttled_tokens = max(0, allowance - len(own))

    def _throttled(self, sequence: Sequence, position: int | None = None) -> bool:
        """Returns whether the throttle counts a sequence's token. Any request may prefill one prompt at full speed."""
        if self._heavy is None or sequence.owner != self._heavy.first.owner:
            return False
        in_prompt = (sequence.computed if position is None else position) < sequence.prompt_length
        return not (sequence is self._heavy.first and in_prompt and not sequence.sampling.score_prompt)

    def _admit(self, step: StepPlan) -> bool:
        """Starts the next waiting sequence that can get a place, and blocks for all of its tokens."""
        prefilling = [each for each in step.prefilling if not self._throttled(each)]
        skip = self._heavy if not step.throttled_tokens or len(prefilling) < len(step.prefilling) else None
        stuck: RequestShare | None = None  # it has no place yet, and is waiting for blocks to come free
        full = len(self._running) >= self._max_running
        for request in self._shares.candidates(prefilling, skip, full, step.background):
            sequence, owing = request.head, self._shares.place_for(request) if full else None
            if sequence in step.requeued or (full and (owing is None or owing in step.chunks)):
                continue
            if self._stages > 1 and (sequence.in_stages or sequence.awaits_mask):
                continue  # it was preempted, and what it must run is not known until that token is
            if sequence.layout and any(map(self._sits_out, request.running.values())):
                continue  # or each of its choices would prefill the image
            if stuck and not _may_pass(request, stuck):
                continue
            if not self._allocate(request, step):
                stuck = stuck or (None if request.running else request)
                continue
            if stuck:
                stuck.head.passed += 1
            if owing and len(self._running) >= self._max_running:
                self._requeue(owing, step)
            self._shares.start(sequence)
            step.prefilling += [] if self._sits_out(sequence) else [sequence]
            return True
        return False

    def _reach(self, sequence: Sequence) -> int:
        """Returns how far a running sequence has the embeddings of its images, and asks for the next."""
        if not (self._encoder and sequence.layout):
            return sequence.length
        return min(sequence.length, self._encoder.reach(sequence.layout, sequence.computed))

    def _sits_out(self, sequence: Sequence) -> bool:
        """Says whether a prompt is waiting for its blocks to arrive, or for its next image."""
        return sequence.fetching or sequence.computed == self._reach(sequence) < sequence.length

    def _allocate(self, request: RequestShare, step: StepPlan) -> bool:
        """Gives a request's next sequence its blocks. It preempts those who owe it some, if that makes enough."""
        sequence, tiers = request.head, self.tiers
        (shared, hit), end = self._match(sequence), -(-len(sequence.tokens) // BLOCK_TOKENS)
        if step.snapshots and not step.snapshots.isdisjoint(sequence.hashes(hit, len(shared))):
            return False  # it can start further on in the next step
        if tiers and tiers.holds_back(sequence, len(shared), hit):
            return False
        claims = self._claims(sequence, shared[:hit])
        if not all(claim.fits for claim in claims):
            owing = [each for each in self._shares.blocks_for(request, end) if each not in step.chunks]
            in_second = [each.state.held or list(each.window.held) for each in owing]
            held = [list(each.blocks) for each in owing], in_second
            needed = [claim.releases_needed(own) for claim, own in zip(claims, held, strict=False) if not claim.fits]
            if not all(needed):
                return False
            for each in owing[: max(needed)]:
                self._preempt(each, step)
        if tiers and (plan := tiers.plan(sequence, len(shared), hit)):
            wanted = [Claim(self._pool, shared[: plan.first], end - plan.first)]
            wanted += [Claim(pool, [], plan.second) for pool in self.pools[1:]]
            if all(claim.fits for claim in wanted):
                if tiers.keeper.is_saving(wanted):
                    return False
                sequence.blocks.extend(wanted[0].take())
                tiers.fetch(sequence, plan, [block for claim in wanted[1:] for block in claim.take()])
                return True
        if tiers and tiers.keeper.is_saving(claims):
            return False
        self._start(sequence, claims, shared, hit)
        return True

    def _go_on(self, sequence: Sequence) -> None:
        """Starts a sequence whose transfer has ended again, in its own place, from what the prefix cache now has."""
        self._release(sequence)
        sequence.restart()
        shared, hit = self._match(sequence)
        claims = self._claims(sequence, shared[:hit])
        if all(claim.fits for claim in claims):
            self._start(sequence, claims, shared, hit)
        else:
            self._shares.stop(sequence)

    def _claims(self, sequence: Sequence, cached: list[int]) -> list[Claim]:
        """Returns what a sequence needs of each pool in order to start after those blocks."""
        hashes, end = sequence.hashes(0, len(cached)), -(-len(sequence.tokens) // BLOCK_TOKENS)
        claims = [Claim(self._pool, cached, end - len(cached))]
        claims += [self._windows.claim(hashes, end)] if self._windows else []
        return claims + ([self._states.claim(hashes)] if self._states else [])

    def _start(self, sequence: Sequence, claims: list[Claim], shared: list[int], hit: int) -> None:
        windows, states = self._windows, self._states
        sequence.blocks.extend(claims[0].take())
        if windows:
            branches = len(shared), sequence.prompt_length // BLOCK_TOKENS  # where later requests may part from it
            windows.start(sequence.window, claims[1].take(), hit, branches)
        if states:
            states.start(sequence.state, claims[1].take(), hit, len(shared), sequence.prompt_length)
        sequence.computed, sequence.published = hit * BLOCK_TOKENS, hit
        sequence.may_fetch = True

    def _match(self, sequence: Sequence) -> tuple[list[int], int]:
        """Returns the blocks of a sequence's longest cached prefix, and how many of them every layer can go on from."""
        shared = self._pool.match(hashes := sequence.cacheable)
        second = self._windows or self._states
        return shared, second.longest_hit(hashes[: len(shared)]) if second else len(shared)

    def _prefill(self, step: StepPlan, ready: list[Sequence]) -> None:
        """Gives the prompt whose turn it is as many tokens as the step has room for."""
        sequence, promised = self._shares.next_prefill(ready), len(step.decoding)
        start, throttled = sequence.computed, self._throttled(sequence)
        wanted = min(self._reach(sequence) - start, step.throttled_tokens if throttled else sequence.pending)
        most = min(wanted, step.tokens - promised, sequence.next_logit - start + step.logit_rows - promised)
        size = self.prefill_budget.tokens_within(step.work, start, most) if most > 1 else most
        size = sequence.chunk_end(start + size) - start
        if self._windows and (end := self._windows.extend(sequence.window, start + size)) < start + size:
            size = fitted - start if (fitted := sequence.chunk_end(end)) <= end else 0
        self._shares.charge(sequence, size, ready)
        chunk = step.chunks[sequence] = self._take(sequence, size)
        step.prefilling.remove(sequence)
        hashes = _snapshot_hashes(sequence)
        step.snapshots.update(*(hashes[each // BLOCK_TOKENS - 1 :][:1] for each in sequence.state.snapshots))
        step.tokens -= size
        step.logit_rows -= chunk.end - chunk.first_logit
        step.throttled_tokens -= min(size, step.throttled_tokens) if throttled else 0
        # A prefill that was cut short uses up the budget, so that nothing starts that could have shared its blocks.
        step.work = step.work - self.prefill_budget.work(start, size) if size == wanted else 0

    def _draft(self, step: StepPlan, proposer: Proposer) -> None:
        """Gives decodes their drafts. They leave a free block for each running sequence, so that none is preempted."""
        most, spared = min(step.tokens, step.logit_rows) - len(step.decoding), len(self._running)
        if states := self._states:  # each draft needs a slot for the state before it
            most = min(most, states.reserve, states.free - spared)
        for sequence, drafts in zip(
            step.decoding, proposer.propose(step.decoding, most) if most > 0 else (), strict=False
        ):
            end = sequence.length + len(drafts)
            if len(sequence.blocks) * BLOCK_TOKENS < end and self._pool.free > spared:
                sequence.blocks.extend(self._pool.acquire([], 1))
            end = min(end, len(sequence.blocks) * BLOCK_TOKENS)
            if windows := self._windows:
                held = len(sequence.window.blocks) * BLOCK_TOKENS
                end = windows.extend(sequence.window, end if windows.free > spared else min(end, held))
            sequence.drafts = drafts[: end - sequence.length]

    def _take(self, sequence: Sequence, size: int) -> Chunk:
        """Takes a sequence's next `size` pending tokens."""
        start, end = sequence.computed, sequence.computed + size
        first_logit = min(sequence.next_logit, end)
        sequence.computed, sequence.next_logit = end, max(sequence.next_logit, end)
        # A layer stores the whole batch's KV before it attends, so these blocks serve this very step too.
        self._publish(sequence)
        if not (self._states and size):
            return Chunk(sequence, start, end, first_logit)
        slots = self._states.plan(sequence.state, start, end, len(sequence.tokens), sequence.settled)
        return Chunk(sequence, start, end, first_logit, slots)

    def _publish(self, sequence: Sequence) -> None:
        """Adds a sequence's full blocks to the prefix cache. A block that ends in a placeholder has no hash yet."""
        if (full := min(sequence.computed, len(sequence.tokens)) // BLOCK_TOKENS) > sequence.published:
            for index, block_hash in enumerate(sequence.hashes(sequence.published, full), sequence.published):
                self._pool.publish(sequence.blocks[index], block_hash)
                if self._windows:
                    self._windows.publish(sequence.window.blocks[index], block_hash)
            sequence.published = full


def _snapshot_hashes(sequence: Sequence) -> list[bytes]:
    """Returns the hashes of a sequence's known blocks, if it has snapshots that need them."""
    return sequence.hashes(0, sequence.published) if sequence.state.snapshots else []


def _may_pass(request: RequestShare, stuck: RequestShare) -> bool:
    """Says whether `request` may take blocks that `stuck` waits for: if its key has, or it needs, far fewer."""
    if request.key is not stuck.key and 2 * request.key.blocks < stuck.key.blocks:
        return True
    return stuck.head.passed < MAX_OVERTAKES and 4 * request.head.length <= stuck.head.length
