"""Says whose turn it is: it shares places, prefill and KV between API keys, and then between each key's requests.

A *place* is one of the sequences that a replica runs at once. Keys are equals. Within a key, every request has a claim
to one place, in order of priority and then of arrival. Further places go to the best priority, and evenly among equals.

*Background* requests, such as a batch job's, are shared out in the same way among themselves. They owe their places and
their KV to any other request, which is *interactive*.
"""

from collections import OrderedDict, defaultdict
from collections.abc import Collection, Iterable, Iterator
from itertools import count
from operator import attrgetter

from shardline_core.hashing import BLOCK_TOKENS
from shardline_workers.engine.sequence import Sequence

MAX_OVERTAKES = 16  # how many later arrivals may start before the request that has waited longest
PREFILL_LEAD = 512  # how many tokens shorter prompts may take before their key's oldest prompt gets as many
_FIRST_TO_YIELD = attrgetter("background", "blocks")


def held_blocks(sequences: Iterable[Sequence]) -> int:
    """Counts the KV blocks of running sequences. The choices of one prompt hold its blocks once between them."""
    own, prompts = 0, {}
    for sequence in sequences:
        shared = (sequence.prompt_length - 1) // BLOCK_TOKENS
        own += len(sequence.blocks) - shared
        if shared:
            prompts[sequence.blocks[shared - 1]] = shared
    return own + sum(prompts.values())


class RequestShare:
    """Holds the sequences of one request. `prefill` is how many tokens of the first were not cached when it came."""

    def __init__(self, key: "KeyShare", first: Sequence, arrival: int, prefill: int) -> None:
        self.key, self.first, self.priority, self.arrival, self.prefill = key, first, first.priority, arrival, prefill
        self.running: dict[int, Sequence] = {}  # oldest first
        self.waiting: OrderedDict[int, Sequence] = OrderedDict()
        self.next_claim = self.claim(0)
        self.served = key.clock  # the tokens that an encoder has run for it, on its key's clock

    @property
    def head(self) -> Sequence:
        return next(iter(self.waiting.values()))

    @property
    def blocks(self) -> int:
        return held_blocks(self.running.values())

    def claim(self, place: int) -> tuple[bool, int, int, int]:
        """Ranks its claim to one more place when it has `place` of them. The lowest is the strongest."""
        return place > 0, self.priority, place, self.arrival


class KeyShare:
    """Holds one API key's interactive requests, or its background ones."""

    def __init__(self, turn: int, background: bool) -> None:
        self.background = background
        self.running: dict[Sequence, RequestShare] = {}  # oldest first
        self.queued: set[RequestShare] = set()  # those with a waiting sequence
        self.unplaced: set[RequestShare] = set()  # those of them with no running one
        self.turn = turn  # when it last got a place
        self.overtakes = 0  # places given since the oldest unplaced request was last the one to get one
        self.prefilled = 0.0  # its prefill tokens, on the clock of `FairShares`
        self.lead = 0  # how far its other prompts are ahead of its oldest, in tokens
        self.clock = 0  # what the request that an encoder last took a sequence from had been served by then

    @property
    def blocks(self) -> int:
        return held_blocks(self.running)

    @property
    def oldest(self) -> RequestShare | None:
        return min(self.unplaced, key=attrgetter("arrival"), default=None)

    @property
    def has_spare_places(self) -> bool:
        return len(set(self.running.values())) < len(self.running)

    def by_claim(self) -> list[Sequence]:
        """Returns its running sequences, ending with the one that has the weakest claim to its place."""
        claims = {
            sequence: request.claim(place)
            for request in set(self.running.values())
            for place, sequence in enumerate(request.running.values())
        }
        return sorted(claims, key=claims.__getitem__)

    def candidates(self, prefilling: Collection[Sequence], skip: RequestShare | None) -> Iterator[RequestShare]:
        """Yields the request that is next for a place, and then the one with the shortest prompt.

        A prompt starts beside the key's unfinished ones only if it is more urgent or much shorter. Like prompts thus go
        one by one, which answers them sooner on average, and lets each find the last one's prefix in the cache.
        """
        queued = self.queued - {skip} if skip else self.queued
        first = self.oldest if self.overtakes >= MAX_OVERTAKES else None
        if first not in queued:
            first = min(queued, key=attrgetter("next_claim"), default=None)
        if first and all(first.priority < each.priority for each in prefilling):
            yield first
        shortest = min(self.unplaced - {skip}, key=attrgetter("prefill", "next_claim"), default=None)
        if shortest and all(2 * shortest.prefill <= each.pending for each in prefilling):
            yield shortest


class FairShares:
    """Holds every running and waiting sequence, by key and request."""

    def __init__(self) -> None:
        self.sequences: dict[int, Sequence] = {}
        self.running: dict[int, Sequence] = {}  # oldest first
        self.requests: dict[tuple[str, int, int], RequestShare] = {}
        self._keys: dict[tuple[str, bool], KeyShare] = {}
        self._stopped: dict[RequestShare, None] = {}  # the requests that have lost their last place, oldest first
        self._ticks = count(1)
        self._clock = 0.0  # the prefill tokens that a key would have had if it had always wanted its share

    def request(self, sequence: Sequence) -> RequestShare:
        return self.requests[sequence.owner]

    def keys(self, background: bool) -> list[KeyShare]:
        return [key for key in self._keys.values() if key.background == background]

    def _yielding(self, request: RequestShare) -> list[KeyShare]:
        """Returns the keys whose running sequences give way to a request, whatever its share."""
        return [] if request.key.background else [key for key in self.keys(True) if key.running]

    def add(self, sequence: Sequence, prefill: int) -> None:
        """Queues a sequence. One that has failed over from another replica has queued before, so it goes first."""
        tick = next(self._ticks)
        if (request := self.requests.get(sequence.owner)) is None:
            key = self._keys.setdefault((sequence.key, sequence.background), KeyShare(tick, sequence.background))
            request = RequestShare(key, sequence, -tick if sequence.generated else tick, prefill)
            self.requests[sequence.owner] = request
        self.sequences[sequence.id] = request.waiting[sequence.id] = sequence
        request.waiting.move_to_end(sequence.id, last=not sequence.generated)
        self._file(request)

    def start(self, sequence: Sequence) -> None:
        request = self.request(sequence)
        key = request.key
        key.turn, key.overtakes = next(self._ticks), 0 if key.oldest in (request, None) else key.overtakes + 1
        self.running[sequence.id] = request.running[sequence.id] = request.waiting.pop(sequence.id)
        key.running[sequence] = request
        self._stopped.pop(request, None)
        self._file(request)

    def start_whole(self, background: bool) -> Sequence | None:
        """Starts an encoder's next sequence, if any waits. Keys take turns by tokens, and so do a key's requests."""
        if not (keys := [key for key in self.keys(background) if key.queued]):
            return None
        key = min(keys, key=lambda key: (max(key.prefilled, self._clock), key.turn))
        request = min(key.queued, key=attrgetter("priority", "served", "arrival"))
        self.start(sequence := request.head)
        self._clock, key.clock = max(key.prefilled, self._clock), max(request.served, key.clock)
        key.prefilled, request.served = self._clock + sequence.prompt_length, key.clock + sequence.prompt_length
        return sequence

    def stop(self, sequence: Sequence) -> None:
        """Takes a running sequence's place, and puts it at the head of its request's queue."""
        request = self.request(sequence)
        del self.running[sequence.id], request.running[sequence.id], request.key.running[sequence]
        if not request.running:
            self._stopped[request] = None
        request.waiting[sequence.id] = sequence
        request.waiting.move_to_end(sequence.id, last=False)
        self._file(request)

    def remove(self, sequence: Sequence) -> None:
        if sequence.id in self.running:
            self.stop(sequence)
        request = self.request(sequence)
        del self.sequences[sequence.id], request.waiting[sequence.id]
        self._stopped.pop(request, None)
        self._file(request)
        if not request.running and not request.waiting:
            del self.requests[sequence.owner]
        if not request.key.running and not request.key.queued:
            del self._keys[sequence.key, sequence.background]

    def candidates(
        self, prefilling: list[Sequence], skip: RequestShare | None, full: bool, background: bool
    ) -> Iterator[RequestShare]:
        """Yields the requests that may start a sequence, beginning with the key that has the fewest places.

        A free place is first offered to a request that was preempted, while the cache still has most of its KV. If the
        replica is `full`, only keys that may be owed a place, by another key or by a request of their own, are asked.
        """
        stopped = next((each for each in self._stopped if each.key.background == background), skip)
        if not full and stopped and stopped is not skip:
            yield stopped
        by_key, waiting = self._by_key(prefilling), [key for key in self.keys(background) if key.queued]
        if full and waiting and (background or not any(key.running for key in self.keys(True))):
            most = max(len(key.running) for key in self.keys(background))
            waiting = [key for key in waiting if len(key.running) + 1 < most or key.has_spare_places]
        for key in sorted(waiting, key=lambda key: (len(key.running), key.turn)):
            yield from key.candidates(by_key[key], skip)

    def place_for(self, request: RequestShare) -> Sequence | None:
        """Returns the sequence that owes `request` its place. Its owner keeps enough, so it never claims it back."""
        yielding = self._yielding(request)
        richest = max(yielding or self.keys(request.key.background), key=lambda key: len(key.running))
        if yielding or len(richest.running) > len(request.key.running) + 1:
            return richest.by_claim()[-1]
        rivals = [each for each in set(request.key.running.values()) if len(each.running) > 1]
        rival = max(rivals, key=lambda each: each.claim(len(each.running) - 1), default=None)
        if rival and request.next_claim[:3] < rival.claim(len(rival.running) - 1)[:3]:
            return next(reversed(rival.running.values()))
        return None

    def blocks_for(self, request: RequestShare, wanted: int) -> Iterator[Sequence]:
        """Yields the sequences that owe `request` their KV: those of owners that keep over twice what it has."""
        for key in sorted(self._yielding(request), key=attrgetter("blocks"), reverse=True):
            yield from reversed(key.by_claim())
        key = max(self.keys(request.key.background), key=attrgetter("blocks"))
        if key is not request.key:
            yield from _surplus(key.by_claim(), 2 * request.key.blocks + wanted)
        rivals = (each for each in dict.fromkeys(request.key.running.values()) if len(each.running) > 1)
        rival = max(rivals, key=attrgetter("blocks"), default=None)
        if rival and (not request.running or request.priority <= rival.priority):
            yield from _surplus(list(rival.running.values()), 2 * request.blocks + wanted)

    def weakest(self) -> Sequence:
        """Returns the sequence to preempt when blocks run out: the weakest claim of the key that holds the most."""
        return max((key for key in self._keys.values() if key.running), key=_FIRST_TO_YIELD).by_claim()[-1]

    def next_prefill(self, prefilling: Collection[Sequence]) -> Sequence:
        """Picks the key that has had the least prefill, and its most urgent and shortest prompt or else its oldest."""
        by_key = self._by_key(prefilling)
        key = min(by_key, key=lambda key: (max(key.prefilled, self._clock), min(each.pending for each in by_key[key])))
        return by_key[key][0] if key.lead >= PREFILL_LEAD else min(by_key[key], key=attrgetter("priority", "pending"))

    def charge(self, sequence: Sequence, tokens: int, prefilling: Collection[Sequence]) -> None:
        """Counts a chunk that `next_prefill` picked from `prefilling`."""
        by_key, key = self._by_key(prefilling), self.request(sequence).key
        key.prefilled = max(key.prefilled, self._clock) + tokens
        key.lead = max(0, key.lead + (-tokens if sequence is by_key[key][0] else tokens))
        self._clock += tokens / len(by_key)

    def _by_key(self, sequences: Iterable[Sequence]) -> dict[KeyShare, list[Sequence]]:
        by_key = defaultdict(list)
        for sequence in sequences:
            by_key[self._keys[sequence.key, sequence.background]].append(sequence)
        return by_key

    def _file(self, request: RequestShare) -> None:
        """Brings a request's claim, and its key's sets, up to date."""
        request.next_claim = request.claim(len(request.running))
        request.key.queued.discard(request)
        request.key.unplaced.discard(request)
        if request.waiting:
            request.key.queued.add(request)
            if not request.running:
                request.key.unplaced.add(request)


def _surplus(sequences: list[Sequence], kept_blocks: int) -> Iterator[Sequence]:
    """Yields sequences from the end, for as long as the rest hold `kept_blocks`."""
    while len(sequences) > 1 and held_blocks(sequences[:-1]) >= kept_blocks:
        yield sequences.pop()
