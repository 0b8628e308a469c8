"""The scheduler and block pool, against a model whose KV at a position is the whole prefix that produced it."""

import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

from shardline_core.hashing import BLOCK_TOKENS, block_hashes, root_hash
from shardline_core.messages import Sampling, Submit
from shardline_core.window import Window
from shardline_kernels.ops import first_seen
from shardline_router.fleet.balancer import PrefixIndex
from shardline_workers.engine.budgets import PrefillBudget
from shardline_workers.engine.scheduler import Scheduler
from shardline_workers.engine.sequence import Sequence
from shardline_workers.kv_cache.block_pool import BlockPool
from shardline_workers.kv_cache.state_pool import StatePool
from shardline_workers.kv_cache.window_pool import WindowPool


class Simulation:
    def __init__(self, blocks, max_running=64, step_tokens=512, logit_rows=64, budget=None, windows=None, states=None):
        self.blocks, self.limits = blocks, (max_running, step_tokens, logit_rows)
        self.pool, self.windows, self.router = BlockPool(blocks), windows, PrefixIndex()
        self.scheduler = Scheduler(self.pool, budget or PrefillBudget(0, 0), *self.limits, windows, states)
        self.states, self.second = states, windows or states
        self.kv, self.index, self.live, self.logits = {}, set(), {}, {}

    def add(self, prompt, max_tokens, scored=False, salt="", key=""):
        number = len(self.logits)
        sampling = Sampling(max_tokens=max_tokens, score_prompt=scored)
        sequence = Sequence(Submit(number, prompt, sampling, salt, key=key), "v")
        self.live[number], self.logits[number] = (sequence, salt), []
        self.scheduler.add(sequence)
        return sequence

    def end(self, number):
        self.live.pop(number, None)
        self.scheduler.remove(number)

    def step(self):
        chunks = self.scheduler.schedule()
        max_running, step_tokens, logit_rows = self.limits
        assert bool(chunks) == bool(self.live)
        assert self.scheduler.load.running <= max_running
        assert sum(chunk.end - chunk.start for chunk in chunks) <= step_tokens
        assert sum(chunk.end - chunk.first_logit for chunk in chunks) <= logit_rows
        written = [entry for chunk in chunks for entry in self._entries(chunk.sequence, chunk.start, chunk.end)]
        assert len(dict(written)) == len(written)
        self.kv.update(written)
        self._run_recurrent_layer(chunks if self.states else [])
        for sequence, start, end, first_logit, _ in chunks:
            assert all(self.kv[slot] == prefix for slot, prefix in self._entries(sequence, start, end, reads=True))
            assert start <= first_logit <= end
            self.logits[sequence.id] += range(first_logit, end)
        for sequence, _, end, *_ in chunks:
            if end == len(sequence.tokens):
                self._draw(sequence)
        stored, evicted = self.pool.take_changes()
        self.index = (self.index | set(stored)) - set(evicted)
        self.router.observe(0, stored, evicted)
        if self.second:
            self.router.observe(0, *self.second.take_changes())
        return chunks

    def finish(self):
        while self.live:
            self.step()

    def hit(self, prompt, max_tokens=1):
        """Runs a prompt, and returns its cached tokens, which the router must have foreseen."""
        hashes = block_hashes(root_hash("v", ""), prompt[:-1])
        [foreseen] = self.router.matches(hashes, 1, self.second and self.second.window)
        self.last = self.add(prompt, max_tokens)
        [chunk] = self.step()
        self.finish()
        assert chunk.start == foreseen * BLOCK_TOKENS
        return chunk.start

    def _run_recurrent_layer(self, chunks):
        """Its sequences may run in any order, so none may write a slot that another reads or writes."""
        written = {}
        for sequence, start, end, _, (source, targets) in chunks:
            salt = self.live[sequence.id][1]
            assert source is None if start == 0 else self.kv["state", source] == (salt, sequence.inputs(0, start))
            assert end in targets
            for position, slot in targets.items():
                readers = [chunk.sequence for chunk in chunks if chunk.state.source == slot]
                assert start < position <= end
                assert ("state", slot) not in written
                assert not readers or (readers == [sequence] and position == end)
                written["state", slot] = salt, sequence.inputs(0, position)
        self.kv.update(written)

    def _entries(self, sequence, start, end, reads=False):
        """Yields the slots that a chunk writes or reads, in each pool, with what they should hold."""
        tables = [("full", sequence.blocks, 0)]
        if window := self.windows and self.windows.window:
            tables.append(("window", sequence.window.blocks, first_seen(start, window.size, window.chunked)))
        for pool, blocks, earliest in tables:
            for position in range(earliest if reads else start, end):
                slot = pool, blocks[position // BLOCK_TOKENS], position % BLOCK_TOKENS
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
def test_every_sequence_ends_having_read_only_its_own_kv(script, blocks, limits, prefill_seconds):
    budget = PrefillBudget(prefill_seconds, 0.01)
    budget.observe(20, 20, 1)
    simulation = Simulation(blocks, *limits, budget)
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


long_prompts = st.lists(st.tuples(st.integers(0, 1), st.sampled_from([1, 16, 37, 70])), min_size=1, max_size=3).map(
    lambda runs: [token for token, count in runs for _ in range(count)]
)
windows = st.builds(Window, st.sampled_from([1, 2, 16, 17, 32, 40]), st.booleans())
long_arrivals = st.tuples(long_prompts, st.integers(0, 40), st.booleans(), st.just(""), st.sampled_from(["a", "b"]))


@settings(derandomize=True, database=None, deadline=None, max_examples=150)
@given(
    st.lists(st.tuples(long_arrivals, st.integers(0, 6), st.integers(0, 40)), min_size=2, max_size=10),
    st.tuples(st.sampled_from([16, 24, 200]), windows, st.integers(0, 8)),
    st.tuples(st.integers(1, 8), st.sampled_from([7, 40, 200]), st.sampled_from([4, 64])),
)
def test_with_windows_every_sequence_reads_only_its_own_kv_and_the_router_knows_the_hits(script, cache, limits):
    blocks, window, spare = cache
    simulation = Simulation(blocks, *limits, windows=(pool := WindowPool(window.starting_blocks + spare, window)))
    for arrival, steps, cancelled in script:
        simulation.add(*arrival)
        for _ in range(steps):
            for sequence, start, end, *_ in simulation.step():
                if start >= sequence.prompt_length and end == start + 1 and not simulation.scheduler.load.preemptions:
                    assert len(sequence.window.held) <= window.blocks
        simulation.end(cancelled)
    simulation.finish()
    assert (simulation.pool.free, pool.free) == (blocks, window.starting_blocks + spare)
    for (prompt, *_), _, _ in script[-3:]:
        simulation.hit(prompt)
        assert simulation.hit(prompt) == (len(prompt) - 1) // BLOCK_TOKENS * BLOCK_TOKENS


@pytest.mark.parametrize("chunked", [False, True])
def test_an_agents_next_turn_hits_after_a_prompt_many_times_the_window_pool(chunked):
    simulation = Simulation(400, step_tokens=64, windows=WindowPool(40, Window(56, chunked)))
    prompt = [2] * 1000
    assert simulation.hit(prompt, max_tokens=200) == 0
    turn = list(simulation.last.tokens)
    simulation.hit([3] * 2000)
    assert simulation.hit([*turn, 4]) == 1184  # the whole reply
    assert simulation.hit(prompt[:-10] + [4] * 50) == 976  # a template that rewrites the reply and the prompt's end


def test_a_shared_system_prompt_hits_at_once_or_as_soon_as_a_second_request_has_shown_where_it_ends():
    system, simulation = [1] * 320, Simulation(900, step_tokens=64, windows=WindowPool(60, Window(48)))
    assert [simulation.hit(system + [token] * 200) for token in (2, 3)] == [0, 320]
    simulation = Simulation(900, step_tokens=64, windows=WindowPool(60, Window(48)))
    assert [simulation.hit(system + [token] * 1200) for token in (2, 3, 4, 5)] == [0, 0, 320, 320]


@settings(derandomize=True, database=None, deadline=None, max_examples=150)
@given(
    st.lists(st.tuples(long_arrivals, st.integers(0, 6), st.integers(0, 40)), min_size=2, max_size=10),
    st.tuples(st.sampled_from([16, 24, 200]), st.sampled_from([3, 4, 8, 30])),
    st.tuples(st.integers(1, 8), st.sampled_from([7, 40, 200]), st.sampled_from([4, 64])),
)
def test_every_sequence_goes_on_from_its_own_recurrent_state_and_the_router_knows_the_hits(script, cache, limits):
    blocks, slots = cache
    simulation = Simulation(blocks, *limits, states=(pool := StatePool(slots)))
    for arrival, steps, cancelled in script:
        simulation.add(*arrival)
        for _ in range(steps):
            simulation.step()
        simulation.end(cancelled)
        if cancelled % 13 == 12:
            pool.flush()
    simulation.finish()
    assert (simulation.pool.free, pool.free) == (blocks, slots)
    simulation.router.observe(0, *pool.take_changes())
    for (prompt, *_), _, _ in script[-3:]:
        simulation.hit(prompt)
        assert simulation.hit(prompt) >= len(prompt) - (48 if slots < 8 else 16)


@pytest.mark.parametrize("length", [1000, 1008, 1009])
def test_a_hybrids_next_turn_recomputes_few_old_tokens_even_if_the_template_drops_the_reply(length):
    simulation = Simulation(2000, states=StatePool(16))
    prompt = [2] * length
    assert simulation.hit(prompt, max_tokens=200) == 0
    turn = list(simulation.last.tokens)
    simulation.hit([3] * 20000)
    assert simulation.hit(prompt[:-30] + [4] * 50) >= length - 48
    assert simulation.hit([*turn, 4]) >= len(turn) - 16


def test_a_long_reply_leaves_only_its_last_snapshots():
    simulation = Simulation(200, states=(pool := StatePool(100)))
    simulation.hit([2] * 5, max_tokens=1000)
    pool.report_all()
    assert len(pool.take_changes()[0]) == 2


@pytest.mark.parametrize("together", [False, True])
def test_on_a_hybrid_the_third_request_behind_a_system_prompt_starts_at_its_end(together):
    simulation, starts = Simulation(900, step_tokens=2048, states=StatePool(16)), {}
    for token in (2, 3, 4, 5):
        simulation.add([1] * 325 + [token] * 200, 1)
        while simulation.live and (token == 5 or not together):
            starts = {chunk.sequence.id: chunk.start for chunk in simulation.step()} | starts
    assert starts == {0: 0, 1: 0, 2: 320, 3: 320}


def test_a_hybrids_choices_wait_a_step_for_their_prompts_snapshot():
    simulation = Simulation(900, step_tokens=2048, states=StatePool(16))
    for _ in range(4):
        simulation.add([1] * 200, 5)
    assert [chunk.start for chunk in simulation.step()] == [0]
    assert [chunk.start for chunk in simulation.step()] == [200, 192, 192, 192]


def test_a_key_that_fills_the_state_pool_yields_to_another():
    simulation = Simulation(200, states=StatePool(8))
    for token in range(12):
        simulation.add([token] * 3, 10, key="greedy")
    assert len(simulation.step()) == 6
    newcomer = simulation.add([20] * 20, 10, key="other")
    assert newcomer in [chunk.sequence for chunk in simulation.step()]
    simulation.finish()


def test_a_key_that_fills_the_window_pool_yields_to_another():
    simulation = Simulation(200, windows=WindowPool(12, Window(48)))
    for token in range(12):
        simulation.add([token] * 3, 10, key="greedy")
    simulation.step()
    assert simulation.scheduler.load.kv_use == 1
    newcomer = simulation.add([20] * 20, 10, key="other")
    assert newcomer in [chunk.sequence for chunk in simulation.step()]
    simulation.finish()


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


def test_the_prefill_budget_applies_only_while_a_stream_waits_and_shrinks_with_depth():
    budget = PrefillBudget(seconds=0.5, depth_cost=0.001)
    budget.observe(tokens=200, work=200, seconds=1)
    simulation = Simulation(blocks=200, budget=budget)
    stream = simulation.add([1], 100)
    simulation.step()
    simulation.add([2] * 2500, 1)
    chunks = [simulation.step()[1] for _ in range(15)]
    assert all(70 < budget.work(chunk.start, chunk.end - chunk.start) <= 100 for chunk in chunks)
    assert chunks[-1].end - chunks[-1].start < 0.7 * chunks[0].end
    simulation.end(stream.id)
    [alone] = simulation.step()
    assert alone.end - alone.start == 512


@pytest.mark.parametrize("step_tokens", [512, 40], ids=["by the prefill budget", "by the step's tokens"])
def test_a_prefill_that_was_cut_short_keeps_its_place_ahead_of_later_arrivals(step_tokens):
    budget = PrefillBudget(seconds=0.5, depth_cost=0.001)
    budget.observe(tokens=200, work=200, seconds=1)
    simulation = Simulation(blocks=100, step_tokens=step_tokens, budget=budget)
    stream = simulation.add([1], 100)
    simulation.step()
    long, short = simulation.add([2] * 600, 1), simulation.add([3] * 5, 1)
    order = []
    while short.id in simulation.live:
        order += [chunk.sequence for chunk in simulation.step() if chunk.sequence is not stream]
    assert len(order) > 5
    assert order == [long] * (len(order) - 1) + [short]
    assert long.generated == 1


def test_a_hash_depends_on_the_version_the_salt_and_every_earlier_token():
    tokens = list(range(40))
    cases = [("v", "", tokens), ("w", "", tokens), ("v", "s", tokens), ("", "v", tokens), ("v", "", [9, *tokens[1:]])]
    hashes = [h for version, salt, prompt in cases for h in block_hashes(root_hash(version, salt), prompt)]
    assert len(set(hashes)) == len(hashes) == 10
