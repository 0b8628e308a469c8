"""A fleet of any size in one process: the real balancer, schedulers and block pools, over a model of steps and fetches.

`make simulate` prints its tables. Its figures are simulated, and say nothing of any machine's speed.
"""

import heapq
import math
from collections import OrderedDict
from dataclasses import dataclass, field
from functools import partial
from itertools import count, takewhile
from random import Random

import click

from benchmarks import prefixes
from shardline.bench.report.table import Table
from shardline.bench.summary import percentile
from shardline_core.hashing import BLOCK_TOKENS, block_hashes, root_hash
from shardline_core.messages import CacheStats, Sampling, Submit, TierStats
from shardline_core.settings import ModelSettings
from shardline_router.fleet.balancer import Balancer
from shardline_router.peers.channel import NEWS_SECONDS
from shardline_router.tallies import Sums, Tallies
from shardline_workers.engine.budgets import PrefillBudget
from shardline_workers.engine.scheduler import Scheduler
from shardline_workers.engine.sequence import Sequence
from shardline_workers.kv_cache.block_pool import BlockPool

# A step reads the weights once, and computes each of its tokens.
STEP_SECONDS, TOKEN_SECONDS = 0.008, 0.00008
# A fetch waits for a round trip, and then brings so many tokens a second. A replica makes one at a time.
FETCH_SECONDS, SPEEDS = 0.001, {"host": 400_000, "peer": 100_000, "store": 50_000}
# A router's news waits for its turn on each of two links, unless it is urgent, and then takes this long to arrive.
TRANSIT_SECONDS = 0.001
STEP_TOKENS, MAX_RUNNING, ANSWER_TOKENS = 2048, 64, 8
STALL_SECONDS = 0.1
ROUTINGS = ("prefix", "least-loaded", "round-robin")


@dataclass
class Result:
    hit_rate: float  # of any tier
    requests_per_second: float
    first_token_seconds: list
    longest_gaps: list  # between two tokens of each answer
    mean_request_seconds: float


class Tier:
    """Host memory or the store: a set of blocks that drops the least recently used."""

    def __init__(self, tokens):
        self._room, self.blocks = tokens // BLOCK_TOKENS, OrderedDict()

    def keep(self, blocks):
        """Returns those that entered it, and those that left."""
        new = [block for block in blocks if block not in self.blocks] if self._room else []
        for block in blocks if self._room else ():
            self.blocks[block] = self.blocks.pop(block, None)
        return new, [self.blocks.popitem(last=False)[0] for _ in range(len(self.blocks) - self._room)]


class Replica:
    def __init__(self, name, cache_tokens, host_tokens, prefill_seconds):
        self.name, self.pool, self.host = name, BlockPool(cache_tokens // BLOCK_TOKENS), Tier(host_tokens)
        self.scheduler = Scheduler(self.pool, PrefillBudget(prefill_seconds, 0), MAX_RUNNING, STEP_TOKENS, STEP_TOKENS)
        self.stepping, self.fetching_until = False, 0.0

    def holds(self, block):
        return block in self.host.blocks or bool(self.pool.match([block]))

    def take_in(self, hashes):
        """Caches the blocks, as far as there are free ones."""
        cached = self.pool.match(hashes)
        new = min(len(hashes) - len(cached), -self.pool.lacking(cached, 0))
        blocks = self.pool.acquire(cached, new)
        for block, block_hash in zip(blocks[len(cached) :], hashes[len(cached) :], strict=False):
            self.pool.publish(block, block_hash)
        self.pool.release(blocks)


@dataclass
class Request:
    user: object
    balancer: Balancer  # its router's
    prompt: list
    ticket: object
    sent: float
    reading: object = None  # its ticket on a prefill replica, while that reads it
    forwarded: int = 0
    counted: bool = False
    tokens: list = field(default_factory=list)  # when each came


class Simulation:
    """`replicas` decode, and `prefill` more read the long prompts. The tiers' sizes are in tokens.

    Each request goes to one of the `routers` at random.
    """

    def __init__(
        self,
        routing,
        replicas,
        cache_tokens,
        *,
        host=0,
        store=0,
        peers=True,
        prefill=0,
        prefill_seconds=None,
        routers=1,
    ):
        sizes = {"max_running": MAX_RUNNING, "max_queue": 1024, "cache_tokens": cache_tokens}
        self.balancers = [Balancer(routing, **sizes) for _ in range(routers)]
        self._tallies = [Tallies(partial(self._tell, number)) for number in range(routers)]
        self._links, self._load_balancer = [Sums() for _ in range(2 * routers)], Random(1)
        self._speeds = SPEEDS if peers else SPEEDS | {"peer": 1}
        tiers = {tier: TierStats(tokens_per_second=speed) for tier, speed in self._speeds.items()}
        self._decoders, self._readers = [f"r{n}" for n in range(replicas)], [f"p{n}" for n in range(prefill)]
        prefill_seconds = ModelSettings().prefill_seconds if prefill_seconds is None else prefill_seconds
        self._replicas = {
            name: Replica(name, cache_tokens, host, prefill_seconds) for name in self._decoders + self._readers
        }
        for balancer, tallies in zip(self.balancers, self._tallies, strict=True):
            balancer.prices.observe(CacheStats(tiers, 1 / TOKEN_SECONDS))
            for name in self._replicas:
                balancer.add(name)
            if routers > 1:
                tallies.join("load", balancer)
        self._store, self._events, self._open, self._ids = Tier(store), [], {}, count()
        self._now, self._asked, self._cached, self._done = 0.0, 0, 0, []

    def run(self, users, answer_tokens=ANSWER_TOKENS, think_seconds=0.0):
        """Each user waits for a random time, of that mean, before each of its requests."""
        self._answer_tokens, self._think_seconds, self._random = answer_tokens, think_seconds, Random(0)
        for prompts in users:
            self._think(iter(prompts))
        while self._events:
            self._now, _, action, arguments = heapq.heappop(self._events)
            action(*arguments)
        waits = [each.tokens[0] - each.sent for each in self._done]
        gaps = [max(map(float.__sub__, each.tokens[1:], each.tokens)) for each in self._done]
        mean = sum(each.tokens[-1] - each.sent for each in self._done) / len(waits)
        return Result(self._cached / self._asked, len(waits) / self._now, waits, gaps, mean)

    def _at(self, time, action, *arguments):
        if time > self._now:
            heapq.heappush(self._events, (time, next(self._ids), action, arguments))
        else:
            action(*arguments)

    def _tell(self, router, change, urgent):
        """Sends a change to the coordinator, which passes it on."""
        self._send_news(self._links[router], [change], urgent, partial(self._relay, router))

    def _relay(self, source, changes, urgent):
        for router, tallies in enumerate(self._tallies):
            if router != source:
                link = self._links[len(self._tallies) + router]
                self._send_news(link, changes, urgent, lambda changes, _, tallies=tallies: tallies.hear(changes))

    def _send_news(self, unsent, changes, urgent, receive):
        def flush():
            if news := list(unsent.items()):
                unsent.clear()
                self._at(self._now + TRANSIT_SECONDS / 2, receive, news, urgent)

        waiting = bool(unsent)
        unsent.add(changes)
        if urgent or not waiting:
            self._at(self._now + (0 if urgent else NEWS_SECONDS), flush)

    def _think(self, user):
        if prompt := next(user, None):
            self._at(self._now + self._think_seconds * self._random.expovariate(1), self._send, user, prompt)

    def _send(self, user, prompt):
        balancer = self._load_balancer.choice(self.balancers)
        [ticket] = balancer.place(block_hashes(root_hash("v", ""), prompt), len(prompt), among=self._decoders)
        request, self._asked = Request(user, balancer, prompt, ticket, self._now), self._asked + len(prompt)
        request.reading = balancer.place_prefill(ticket, len(prompt), self._readers)
        first = request.reading or ticket
        self._submit(request, first.replica, first.peer)

    def _submit(self, request, name, peer):
        replica = self._replicas[name]
        self._at(self._fetch(replica, request.ticket.hashes, peer), self._start, request, replica)

    def _fetch(self, replica, hashes, peer, start=None):
        """Brings in what the tiers hold of a prompt, each block from the fastest, and returns when that ends."""
        holds = {"host": replica.host.blocks.__contains__, "store": self._store.blocks.__contains__}
        holds |= {"peer": self._replicas[peer].holds} if peer else {}
        speeds = sorted(((self._speeds[tier], has) for tier, has in holds.items()), key=lambda each: -each[0])
        start = len(replica.pool.match(hashes)) if start is None else start
        best = (next((speed for speed, has in speeds if has(block)), 0) for block in hashes[start:])
        if seconds := [BLOCK_TOKENS / speed for speed in takewhile(lambda speed: speed > 1 / TOKEN_SECONDS, best)]:
            replica.fetching_until = max(self._now, replica.fetching_until) + FETCH_SECONDS + sum(seconds)
            self._at(replica.fetching_until, replica.take_in, hashes[: start + len(seconds)])
            return replica.fetching_until
        return self._now

    def _start(self, request, replica):
        sampling = Sampling(max_tokens=0 if request.reading else self._answer_tokens)
        sequence = Sequence(Submit(next(self._ids), request.prompt, sampling), "v")
        self._open[sequence.id] = request
        replica.scheduler.add(sequence)
        self._step(replica)

    def _step(self, replica):
        if not replica.stepping and (chunks := replica.scheduler.schedule()):
            seconds = STEP_SECONDS + TOKEN_SECONDS * sum(chunk.end - chunk.start for chunk in chunks)
            replica.scheduler.observe(chunks, seconds)
            replica.stepping = True
            self._at(self._now + seconds, self._end_step, replica, chunks)

    def _end_step(self, replica, chunks):
        stored, evicted = replica.pool.take_changes()
        in_host, in_store = replica.host.keep(evicted), self._store.keep(stored[::-1])
        for balancer in self.balancers:
            balancer.observe(replica.name, stored, evicted)
            balancer.observe_host(replica.name, *in_host)
            balancer.observe_store(*in_store)
        for chunk in chunks:
            request = self._open[chunk.sequence.id]
            if not request.counted:
                request.counted, self._cached = True, self._cached + chunk.start
            (self._read if request.reading else self._decode)(replica, request, chunk)
        replica.stepping = False
        self._step(replica)

    def _read(self, reader, request, chunk):
        """Streams a step's blocks to the decoder, and after the last step sends it the request."""
        decoder, hashes, start = self._replicas[request.ticket.replica], request.ticket.hashes, request.forwarded
        request.forwarded, wanted = request.balancer.made(request.reading, start, decoder.name)
        self._fetch(decoder, hashes[: request.forwarded], reader.name, request.forwarded - len(wanted))
        if chunk.end == len(request.prompt):
            self._end(reader, chunk.sequence, request.reading)
            request.reading = None
            self._at(max(self._now, decoder.fetching_until), self._submit, request, decoder.name, reader.name)

    def _decode(self, replica, request, chunk):
        if chunk.end < len(chunk.sequence.tokens):
            return
        replica.scheduler.accept(chunk.sequence, [1])
        request.tokens.append(self._now)
        request.balancer.prefilled(request.ticket)
        if len(request.tokens) == self._answer_tokens:
            self._end(replica, chunk.sequence, request.ticket)
            self._done.append(request)
            self._think(request.user)

    def _end(self, replica, sequence, ticket):
        replica.scheduler.remove(sequence.id)
        in_store = self._store.keep(ticket.hashes[::-1])
        for balancer in self.balancers:
            balancer.observe_store(*in_store)
        self._open.pop(sequence.id).balancer.release(ticket)


def one_cache(users, replicas, cache_tokens):
    """The same traffic on a single LRU cache of the fleet's size."""
    return Simulation("round-robin", 1, replicas * cache_tokens).run(users)


def fresh_prompts(users, requests, tokens):
    """Prompts that share nothing. A quarter are that long, and the others have 64 tokens."""
    random, numbers = Random(0), count(100)
    return [[[next(numbers)] * random.choice([tokens, 64, 64, 64]) for _ in range(requests)] for _ in range(users)]


def _milliseconds(seconds):
    return " / ".join(f"{percentile(seconds, share) * 1e3:.0f}" for share in (50, 99))


def _cells(result):
    return [f"{result.hit_rate:.1%}", f"{result.requests_per_second:,.0f}", _milliseconds(result.first_token_seconds)]


def routing_table(sizes, cache_tokens, fill, skew, users, requests):
    rows = []
    for size in sizes:
        traffic = prefixes.documents(int(fill * size * cache_tokens / 1024), 1024, users * size, requests * size, skew)
        rows.append([str(size), "one cache", f"{one_cache(traffic, size, cache_tokens).hit_rate:.1%}", "", ""])
        for routing in ROUTINGS:
            rows.append([str(size), routing, *_cells(Simulation(routing, size, cache_tokens).run(traffic))])
    columns = ["replicas", "routing", "hit rate", "requests/s", "first token ms, p50 / p99"]
    return Table("Simulated, not measured: questions about documents of 1,024 tokens", columns, rows)


def routers_table(sizes, cache_tokens, fill, skew, users, requests):
    rows = []
    for size in sizes:
        documents = prefixes.documents(
            int(fill * size * cache_tokens / 1024), 1024, users * size, requests * size, skew
        )
        for name, traffic in ("documents", documents), ("chats", prefixes.chats(users * size, 1)):
            for routers in 1, 4:
                result = Simulation("prefix", size, cache_tokens, routers=routers).run(traffic)
                rows.append([str(size), name, str(routers), *_cells(result)])
    columns = ["replicas", "traffic", "routers", "hit rate", "requests/s", "first token ms, p50 / p99"]
    return Table("Simulated, not measured: each request goes to a router at random", columns, rows)


def tiers_table(size, cache_tokens):
    traffic = prefixes.chats(math.ceil(4 * size * cache_tokens / ((prefixes.TURNS + 1) * prefixes.TURN_TOKENS)), 1)
    tiers = {"none": {}, "host": {"host": 4 * cache_tokens}, "store": {"store": 5 * size * cache_tokens}}
    rows = []
    for name, sizes in tiers.items():
        rows.append([name, *_cells(Simulation("prefix", size, cache_tokens, **sizes).run(traffic, think_seconds=4))])
    title = f"Simulated, not measured: chats that total four times the caches of {size} replicas"
    return Table(title, ["tier", "hit rate", "requests/s", "first token ms, p50 / p99"], rows)


def split_table(size, cache_tokens):
    traffic, rows = fresh_prompts(4 * size, 8, cache_tokens // 4), []
    layouts = [(0, None), (0, 0.02), *((max(1, size * eighths // 8), None) for eighths in (1, 2, 3))]
    for prefill, seconds in dict.fromkeys(layouts):
        simulation = Simulation("prefix", size - prefill, 4 * cache_tokens, prefill=prefill, prefill_seconds=seconds)
        result = simulation.run(traffic, answer_tokens=64, think_seconds=0.5)
        layout = f"{size - prefill} + {prefill}" + f", --prefill-seconds {seconds}" * bool(seconds)
        times = map(_milliseconds, (result.longest_gaps, result.first_token_seconds))
        stalled = sum(gap > STALL_SECONDS for gap in result.longest_gaps) / len(result.longest_gaps)
        rows.append([layout, f"{stalled:.1%}", *times, f"{result.mean_request_seconds * 1e3:.0f}"])
    title = f"Simulated, not measured: answers of 64 tokens, a quarter of them to {cache_tokens // 4:,} new tokens"
    columns = ["decode + prefill replicas", f"gap over {STALL_SECONDS * 1e3:.0f} ms", "longest gap ms, p50 / p99"]
    columns += ["first token ms, p50 / p99", "mean request ms"]
    return Table(title, columns, rows)


@click.command(help=__doc__)
@click.option("--tables", default="routing,routers,tiers,split", show_default=True)
@click.option("--replicas", "sizes", default="8,64,512", show_default=True, help="For the first two tables.")
@click.option("--fleet", default=64, show_default=True, help="The replicas for the other tables, of both roles.")
@click.option("--cache-tokens", default=16384, show_default=True, help="For each replica.")
@click.option("--fill", default=0.7, show_default=True, help="The share of the caches that the documents would fill.")
@click.option("--skew", default=1.0, show_default=True, help="Of the documents' popularity; 0 is even.")
@click.option("--users", default=4, show_default=True, help="For each replica.")
@click.option("--requests", default=100, show_default=True, help="For each replica.")
def simulate(tables, sizes, fleet, cache_tokens, **traffic):
    if "routing" in tables:
        routing_table(map(int, sizes.split(",")), cache_tokens, **traffic).print()
    if "routers" in tables:
        routers_table(map(int, sizes.split(",")), cache_tokens, **traffic).print()
    if "tiers" in tables:
        tiers_table(fleet, cache_tokens // 4).print()
    if "split" in tables:
        split_table(fleet, cache_tokens).print()


if __name__ == "__main__":
    simulate()
