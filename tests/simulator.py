"""A fleet of any size in one process: the real balancer, schedulers and block pools, over a model of a step's time.

`make simulate` prints its table. Its figures are simulated, and say nothing of any machine's speed.
"""

import heapq
from dataclasses import dataclass
from itertools import count

import click

from benchmarks import prefixes
from shardline.bench.report.table import Table
from shardline.bench.summary import percentile
from shardline_core.hashing import BLOCK_TOKENS, block_hashes, root_hash
from shardline_core.messages import Sampling, Submit
from shardline_router.fleet.balancer import Balancer
from shardline_workers.engine.budgets import PrefillBudget
from shardline_workers.engine.scheduler import Scheduler
from shardline_workers.engine.sequence import Sequence
from shardline_workers.kv_cache.block_pool import BlockPool

# A step reads the weights once, and computes each of its tokens.
STEP_SECONDS, TOKEN_SECONDS = 0.008, 0.00008
STEP_TOKENS, MAX_RUNNING, ANSWER_TOKENS = 2048, 64, 8
ROUTINGS = ("prefix", "least-loaded", "round-robin")


@dataclass
class Result:
    hit_rate: float
    requests_per_second: float
    first_token_seconds: list


class Simulation:
    def __init__(self, routing, replicas, cache_tokens, max_running=MAX_RUNNING):
        self.balancer = Balancer(routing, max_running=max_running, max_queue=1024, cache_tokens=cache_tokens)
        self.pools = {f"r{index}": BlockPool(cache_tokens // BLOCK_TOKENS) for index in range(replicas)}
        self._schedulers = {
            name: Scheduler(pool, PrefillBudget(0, 0), max_running, STEP_TOKENS, STEP_TOKENS)
            for name, pool in self.pools.items()
        }
        for name in self.pools:
            self.balancer.add(name)
        self._steps, self._busy, self._open, self._ids = [], set(), {}, count()
        self._now, self._asked, self._cached, self._waits = 0.0, 0, 0, []

    def run(self, users):
        for prompts in users:
            self._send(iter(prompts))
        while self._steps:
            self._now, name, chunks = heapq.heappop(self._steps)
            self.balancer.observe(name, *self.pools[name].take_changes())
            for chunk in chunks:
                self._apply(name, chunk)
            self._busy.remove(name)
            self._step(name)
        return Result(self._cached / self._asked, len(self._waits) / self._now, self._waits)

    def _send(self, user):
        if prompt := next(user, None):
            [ticket] = self.balancer.place(block_hashes(root_hash("v", ""), prompt), len(prompt))
            sequence = Sequence(Submit(next(self._ids), prompt, Sampling(max_tokens=ANSWER_TOKENS)), "v")
            self._open[sequence.id], self._asked = (ticket, user, self._now), self._asked + len(prompt)
            self._schedulers[ticket.replica].add(sequence)
            self._step(ticket.replica)

    def _step(self, name):
        if name not in self._busy and (chunks := self._schedulers[name].schedule()):
            seconds = STEP_SECONDS + TOKEN_SECONDS * sum(chunk.end - chunk.start for chunk in chunks)
            heapq.heappush(self._steps, (self._now + seconds, name, chunks))
            self._busy.add(name)

    def _apply(self, name, chunk):
        sequence, scheduler = chunk.sequence, self._schedulers[name]
        ticket, user, sent = self._open[sequence.id]
        if not sequence.started:
            sequence.started, self._cached = True, self._cached + chunk.start
        if chunk.end < len(sequence.tokens):
            return
        scheduler.accept(sequence, [1])
        if sequence.generated == 1:
            self.balancer.prefilled(ticket)
            self._waits.append(self._now - sent)
        if sequence.generated == ANSWER_TOKENS:
            scheduler.remove(sequence.id)
            self.balancer.release(ticket)
            del self._open[sequence.id]
            self._send(user)


def one_cache(users, replicas, cache_tokens):
    """The same traffic on a single LRU cache of the fleet's size."""
    return Simulation("round-robin", 1, replicas * cache_tokens).run(users)


@click.command(help=__doc__)
@click.option("--replicas", "sizes", default="8,64,512", show_default=True)
@click.option("--cache-tokens", default=16384, show_default=True, help="For each replica.")
@click.option("--fill", default=0.7, show_default=True, help="The share of the caches that the documents would fill.")
@click.option("--skew", default=1.0, show_default=True, help="Of the documents' popularity; 0 is even.")
@click.option("--users", default=4, show_default=True, help="For each replica.")
@click.option("--requests", default=100, show_default=True, help="For each replica.")
def simulate(sizes, cache_tokens, fill, skew, users, requests):
    rows = []
    for size in map(int, sizes.split(",")):
        traffic = prefixes.documents(int(fill * size * cache_tokens / 1024), 1024, users * size, requests * size, skew)
        rows.append([str(size), "one cache", f"{one_cache(traffic, size, cache_tokens).hit_rate:.1%}", "", ""])
        for routing in ROUTINGS:
            result = Simulation(routing, size, cache_tokens).run(traffic)
            waits = " / ".join(f"{percentile(result.first_token_seconds, share) * 1e3:.0f}" for share in (50, 99))
            rows.append([str(size), routing, f"{result.hit_rate:.1%}", f"{result.requests_per_second:,.0f}", waits])
    columns = ["replicas", "routing", "hit rate", "requests/s", "first token ms, p50 / p99"]
    Table("Simulated, not measured: questions about documents of 1,024 tokens", columns, rows).print()


if __name__ == "__main__":
    simulate()
