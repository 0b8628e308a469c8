"""Compiles grammars and computes their masks on background threads, within a budget of CPU time.

The sequences of a request share a lexer and its lock, so their work forms one `Lane`, which runs one job at a time. A
lane can therefore hold up only one thread. Lanes that prove costly move to a thread of their own, which leaves most of
its core to the model while other requests are running.
"""

import threading
import time
from collections import deque
from collections.abc import Iterable, Iterator
from concurrent.futures import ThreadPoolExecutor
from dataclasses import dataclass, field
from weakref import WeakKeyDictionary, WeakValueDictionary

from llguidance import LLMatcher

from shardline_core.grammars import GrammarError, Matchers
from shardline_core.messages import Lexicon, Submit
from shardline_workers.engine.grammar_state import GrammarState
from shardline_workers.speculation.acceptance import Guess

# These count CPU time, so a busy machine fails no request. A JSON schema's mask takes about 0.1 ms.
COSTLY_SECONDS = 0.004  # a lane whose recent masks average more is costly
MASK_SECONDS = 0.025  # what a mask may take for as long as the request likes
EXCESS_SECONDS = 1.0  # how far a request's masks may get beyond that between them
REST = 3  # while other requests run, the costly lanes' thread rests this many times as long as it works
GIL_SECONDS = 0.0002  # how long a replay may hold the GIL at a time
TOO_COSTLY = f"it takes over {MASK_SECONDS * 1000:g} ms of CPU for each token. Make it less ambiguous"

_matchers: WeakValueDictionary[bytes, Matchers] = WeakValueDictionary()  # a new engine takes over the last one's


@dataclass(eq=False)
class Job:
    """Asks for a request's first state, or for a state to take `tokens`."""

    id: int
    tokens: list[int]
    subject: Submit | GrammarState
    guess: Guess | None = None  # to look through afterwards, for drafts
    cancelled: bool = False


@dataclass(eq=False)
class Lane:
    """Holds one request's grammar, its jobs in order, and what its masks have cost."""

    matchers: Matchers
    compiled: LLMatcher | None = None
    failure: GrammarError | None = None  # it fails all later jobs too
    jobs: deque[Job] = field(default_factory=deque)  # the first is running, or is queued for a thread
    cost: float = 0.0  # a moving average of a mask's seconds
    excess: float = 0.0

    @property
    def costly(self) -> bool:
        return self.cost > COSTLY_SECONDS

    def run(self, job: Job) -> GrammarState:
        if isinstance(job.subject, Submit):
            return self._replay(job, job.subject)
        began = time.thread_time()
        job.subject.advance(job.tokens, self.costly)
        seconds = time.thread_time() - began
        self.cost += (seconds - self.cost) / 4
        self.excess = max(0.0, self.excess + seconds - MASK_SECONDS)
        if self.excess > EXCESS_SECONDS:
            raise GrammarError(TOO_COSTLY)
        if job.guess is not None and not self.costly:
            job.subject.look_through(job.guess)
        return job.subject

    def _replay(self, job: Job, request: Submit) -> GrammarState:
        """Compiles the grammar, unless a sibling has, and feeds it the tokens that were generated elsewhere."""
        assert request.sampling.grammar is not None
        self.compiled = self.compiled or self.matchers.compile(request.sampling.grammar)
        matcher, held, seconds = self.compiled.deep_copy(), 0.0, 0.0
        for token in job.tokens:
            if job.cancelled:
                break
            release, began = held + seconds > GIL_SECONDS, time.perf_counter()
            self.matchers.consume(matcher, token, release)
            seconds = time.perf_counter() - began
            held = 0.0 if release else held + seconds
        return GrammarState(self.matchers, matcher, request.sampling.stop_tokens)


class GrammarWorkers:
    """Runs grammar jobs, at most one for each sequence. Only the engine's thread calls its public methods."""

    def __init__(self) -> None:
        self._compilers = ThreadPoolExecutor(2, "grammar-compile")
        self._quick = ThreadPoolExecutor(2, "grammar-mask")
        self._slow = ThreadPoolExecutor(1, "grammar-costly")
        self._matchers: dict[bytes, Matchers] = {}
        self._lanes: WeakValueDictionary[tuple[object, ...], Lane] = WeakValueDictionary()
        self._lane_of: WeakKeyDictionary[GrammarState, Lane] = WeakKeyDictionary()
        self._jobs: dict[int, tuple[Job, Lane]] = {}  # by their sequence's id, until the engine takes their results
        self._fresh: list[tuple[Job, Lane]] = []  # those begun since the engine last waited for masks
        self._changed = threading.Condition()  # guards the lanes' jobs and the next two
        self._done: dict[Job, GrammarState | GrammarError] = {}
        self._awaited: set[Job] = set()
        self._others_ran = 0.0  # when a step last held a sequence with no costly grammar

    @property
    def busy(self) -> bool:
        return bool(self._jobs)

    def add_lexicon(self, lexicon: Lexicon) -> None:
        """Builds llguidance's tables for a vocabulary. It arrives with a link's first request, so no stream waits."""
        self._matchers[lexicon.key] = _matchers[lexicon.key] = _matchers.get(lexicon.key) or Matchers(lexicon)

    def start(self, request: Submit) -> None:
        """Starts to build the state that a request's grammar has after the tokens that it has already generated."""
        assert request.lexicon is not None
        key = request.lexicon.key if isinstance(request.lexicon, Lexicon) else request.lexicon
        name = key, request.sampling.grammar, request.request, request.sampling.seed
        lane = self._lanes.setdefault(name, Lane(self._matchers[key]))
        self._queue(Job(request.id, request.generated, request), lane)

    def advance(self, sequence_id: int, state: GrammarState, tokens: list[int], guess: Guess | None) -> None:
        """Starts to feed tokens to a state, which must not be read until `take_done` has yielded it."""
        job, lane = Job(sequence_id, tokens, state, guess), self._lane_of[state]
        self._fresh.append((job, lane))
        self._queue(job, lane)

    def cancel(self, sequence_id: int) -> None:
        if entry := self._jobs.pop(sequence_id, None):
            entry[0].cancelled = True

    def see_step(self, states: Iterable[GrammarState | None]) -> None:
        """Takes the grammar states of a step's sequences, to learn whether costly grammars are in anyone's way."""
        if any(state is None or not self._lane_of[state].costly for state in states):
            self._others_ran = time.monotonic()

    def wait_for_masks(self, seconds: float) -> None:
        """Waits up to `seconds` for the masks that were just asked for, but not for those that will take longer."""
        fresh, self._fresh = self._fresh, []
        with self._changed:
            self._awaited = {job for job, lane in fresh if lane.cost < seconds and job not in self._done}
            self._changed.wait_for(lambda: not self._awaited, seconds)
            self._awaited = set()

    def wait_for_any(self, seconds: float) -> None:
        with self._changed:
            self._changed.wait_for(lambda: self._done, seconds)

    def take_done(self) -> Iterator[tuple[int, GrammarState | GrammarError]]:
        """Yields the result of each job that has ended, with its sequence's id."""
        with self._changed:
            done, self._done = self._done, {}
        for job, result in done.items():
            if not job.cancelled:
                _, lane = self._jobs.pop(job.id)
                if isinstance(result, GrammarState):
                    self._lane_of[result] = lane
                yield job.id, result

    def _queue(self, job: Job, lane: Lane) -> None:
        self.cancel(job.id)
        self._jobs[job.id] = job, lane
        with self._changed:
            lane.jobs.append(job)
            if len(lane.jobs) == 1:
                self._threads_for(lane).submit(self._work, lane)

    def _threads_for(self, lane: Lane) -> ThreadPoolExecutor:
        if isinstance(lane.jobs[0].subject, Submit):
            return self._compilers
        return self._slow if lane.costly else self._quick

    def _work(self, lane: Lane) -> None:
        """Runs a lane's first job, and then sends the lane to the back of the threads' queue."""
        job, began, worked = lane.jobs[0], time.monotonic(), time.thread_time()
        rests = self._threads_for(lane) is self._slow
        result: GrammarState | GrammarError
        try:
            result = lane.failure or (GrammarError("it was cancelled") if job.cancelled else lane.run(job))
        except GrammarError as error:
            result = GrammarError(str(error))  # without the traceback, which would keep the lane alive
            if lane.compiled is None or lane.excess > EXCESS_SECONDS:
                lane.failure = result
        except BaseException as error:  # a panic in Rust is no Exception
            result = GrammarError(repr(error))
        with self._changed:
            self._done[job] = result
            self._awaited.discard(job)
            if not self._awaited:
                self._changed.notify()
            lane.jobs.popleft()
            if lane.jobs:
                self._threads_for(lane).submit(self._work, lane)
        if rests and self._others_ran > began - 1:
            time.sleep(REST * (time.thread_time() - worked))
