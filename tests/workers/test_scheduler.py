"""The scheduler and block pool, against a model whose KV at a position is the whole prefix that produced it."""

from hypothesis import given, settings
from hypothesis import strategies as st

from shardline_workers.engine.blocks import BlockPool
from shardline_workers.engine.pace import Pace
from shardline_workers.engine.scheduler import Scheduler
from shardline_workers.engine.sequence import Sequence
from shardline_workers.hashing import BLOCK_TOKENS, block_hashes, root_hash
from shardline_workers.protocol import Sampling, Submit


class Simulation:
    def __init__(self, blocks, max_running=64, step_tokens=512, logit_rows=64, pace=None):
        self.blocks, self.limits = blocks, (max_running, step_tokens, logit_rows)
        self.pool = BlockPool(blocks)
        self.scheduler = Scheduler(self.pool, pace or Pace(0, 0), *self.limits)
        self.kv, self.index, self.live, self.logits = {}, set(), {}, {}

    def add(self, prompt, max_tokens, scored=False, salt=""):
        number = len(self.logits)
        sequence = Sequence(Submit(number, prompt, Sampling(max_tokens=max_tokens, score_prompt=scored), salt), "v")
        self.live[number], self.logits[number] = (sequence, salt), []
        self.scheduler.add(sequence)
        return sequence

    def end(self, number):
        self.live.pop(number, None)
        self.scheduler.remove(number)

    def step(self):
        chunks = self.scheduler.plan()
        max_running, step_tokens, logit_rows = self.limits
        assert bool(chunks) == bool(self.live)
        assert self.scheduler.load.running <= max_running
        assert sum(chunk.end - chunk.start for chunk in chunks) <= step_tokens
        assert sum(chunk.end - chunk.first_logit for chunk in chunks) <= logit_rows
        written = [entry for chunk in chunks for entry in self._entries(chunk.sequence, chunk.start, chunk.end)]
        assert len(dict(written)) == len(written)
        self.kv.update(written)
        for sequence, start, end, first_logit in chunks:
            assert all(self.kv[slot] == prefix for slot, prefix in self._entries(sequence, 0, end))
            assert start <= first_logit <= end
            self.logits[sequence.id] += range(first_logit, end)
        for sequence, _, end, _ in chunks:
            if end == len(sequence.tokens):
                self._draw(sequence)
        stored, evicted = self.pool.take_changes()
        self.index = (self.index | set(stored)) - set(evicted)
        return chunks

    def finish(self):
        while self.live:
            self.step()

    def _entries(self, sequence, start, end):
        for position in range(start, end):
            slot = sequence.blocks[position // BLOCK_TOKENS], position % BLOCK_TOKENS
            yield slot, (self.live[sequence.id][1], sequence.tokens[: position + 1])

    def _draw(self, sequence):
        sequence.tokens.append(sum(sequence.tokens) % 2)
        if sequence.generated >= sequence.sampling.max_tokens:
            first = 0 if sequence.sampling.score_prompt else sequence.prompt_length - 1
            assert self.logits[sequence.id] == list(range(first, len(sequence.tokens) - 1))  # each once, in order
            self.end(sequence.id)


prompts = st.lists(st.tuples(st.integers(0, 1), st.sampled_from([1, 5, 16, 23])), min_size=1, max_size=3).map(
    lambda runs: [token for token, count in runs for _ in range(count)]
)
arrivals = st.tuples(prompts, st.integers(0, 27), st.booleans(), st.sampled_from(["", "", "salt"]))


@settings(derandomize=True, database=None, deadline=None, max_examples=300)
@given(
    st.lists(st.tuples(arrivals, st.integers(0, 4), st.integers(0, 40)), min_size=2, max_size=14),
    st.integers(6, 14),
    st.tuples(st.integers(1, 8), st.sampled_from([1, 3, 16, 40, 200]), st.sampled_from([1, 4, 64])),
    st.sampled_from([0, 1]),
)
def test_every_sequence_ends_having_read_only_its_own_kv(script, blocks, limits, pace_seconds):
    pace = Pace(pace_seconds, 0.01)
    pace.observe(20, 20, 1)
    simulation = Simulation(blocks, *limits, pace)
    for arrival, steps, cancelled in script:
        simulation.add(*arrival)
        for _ in range(steps):
            simulation.step()
        simulation.end(cancelled)
    simulation.finish()
    assert simulation.scheduler.idle
    assert simulation.pool.free == blocks
    simulation.pool.report_all()
    assert simulation.index == set(simulation.pool.take_changes()[0])


def test_the_least_recently_used_prefix_is_evicted_from_its_tail():
    simulation = Simulation(blocks=6)
    old, reused, new = ([token] * 33 for token in (1, 2, 3))
    for prompt in (reused, old, reused, new):
        simulation.add(prompt, 1)
        simulation.finish()
    cached = [len(simulation.pool.match(block_hashes(root_hash("v", ""), prompt))) for prompt in (old, reused, new)]
    assert cached == [1, 2, 2]


def test_streams_get_a_token_in_every_step_of_a_long_prefill():
    simulation = Simulation(blocks=100, step_tokens=50)
    stream = simulation.add([1], 100)
    simulation.step()
    long = simulation.add([2] * 490, 1)
    for _ in range(10):
        assert [(chunk.sequence, chunk.end - chunk.start) for chunk in simulation.step()] == [(stream, 1), (long, 49)]


def test_the_newest_sequence_is_preempted_and_resumes_first():
    simulation = Simulation(blocks=2, max_running=2)
    older, newer, waiting = (simulation.add([token] * 16, 5) for token in (1, 2, 3))
    simulation.step()
    assert [chunk.sequence for chunk in simulation.step()] == [older]
    assert simulation.scheduler.load.preemptions == 1
    simulation.end(older.id)
    assert [chunk.sequence for chunk in simulation.step()] == [newer]
    assert waiting.computed == 0


def test_prefill_is_paced_only_while_a_stream_waits_and_shrinks_with_depth():
    pace = Pace(seconds=0.5, depth_cost=0.001)
    pace.observe(tokens=200, work=200, seconds=1)
    simulation = Simulation(blocks=200, pace=pace)
    stream = simulation.add([1], 100)
    simulation.step()
    simulation.add([2] * 2500, 1)
    chunks = [simulation.step()[1] for _ in range(15)]
    assert all(70 < pace.work(chunk.start, chunk.end - chunk.start) <= 100 for chunk in chunks)
    assert chunks[-1].end - chunks[-1].start < 0.7 * chunks[0].end
    simulation.end(stream.id)
    [alone] = simulation.step()
    assert alone.end - alone.start == 512


def test_a_hash_depends_on_the_version_the_salt_and_every_earlier_token():
    tokens = list(range(40))
    cases = [("v", "", tokens), ("w", "", tokens), ("v", "s", tokens), ("", "v", tokens), ("v", "", [9, *tokens[1:]])]
    hashes = [h for version, salt, prompt in cases for h in block_hashes(root_hash(version, salt), prompt)]
    assert len(set(hashes)) == len(hashes) == 10
