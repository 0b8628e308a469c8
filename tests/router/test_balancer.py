from collections import Counter
from itertools import takewhile

import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

from shardline_core.hashing import BLOCK_TOKENS, block_hashes
from shardline_core.messages import CacheStats, TierStats
from shardline_core.window import SNAPSHOT
from shardline_router.fleet.balancer import Balancer
from shardline_router.fleet.prefix_index import PrefixIndex


def fleet(routing="prefix", replicas=3, max_running=64, max_queue=64, cache_tokens=1 << 20):
    balancer = Balancer(routing, max_running=max_running, max_queue=max_queue, cache_tokens=cache_tokens)
    for i in range(replicas):
        balancer.add(f"r{i}")
    return balancer


def measure(balancer, **speeds):
    """Tells it each tier's tokens a second, where prefill does 1,000."""
    balancer.prices.observe(CacheStats({tier: TierStats(tokens_per_second=n) for tier, n in speeds.items()}, 1000))


def document(number, blocks=32):
    return [number] * (blocks * BLOCK_TOKENS)


def hashes(prompt):
    return block_hashes(b"root", prompt)


def place(balancer, prompt, count=1):
    return balancer.place(hashes(prompt), len(prompt), count)


def serve(balancer, prompt):
    """One request from start to end, which leaves its blocks cached."""
    [ticket] = place(balancer, prompt)
    balancer.observe(ticket.replica, hashes(prompt), [])
    balancer.release(ticket)
    return ticket.replica


@pytest.mark.parametrize("question", [4, 44])
def test_a_hybrids_second_request_follows_a_system_prompt_that_has_no_snapshot_yet(question):
    balancer = fleet()
    balancer.window = SNAPSHOT
    first, second = (serve(balancer, document(0, 12) + document(number, question)) for number in (1, 2))
    assert first == second


def test_a_prompt_follows_the_longest_cached_prefix():
    balancer = fleet()
    balancer.observe("r1", hashes(document(1))[:8], [])
    balancer.observe("r2", hashes(document(1))[:20], [])
    assert serve(balancer, document(1)) == "r2"


def test_blocks_after_an_evicted_one_do_not_count():
    balancer, blocks = fleet(), hashes(document(1))
    balancer.observe("r1", blocks[:8], [])
    balancer.observe("r2", blocks, [])
    balancer.observe("r2", [], [blocks[2]])
    assert serve(balancer, document(1)) == "r1"


def test_a_prompt_in_flight_attracts_its_prefix_before_any_report():
    balancer = fleet()
    assert len({place(balancer, document(1) + [question] * 8)[0].replica for question in range(4)}) == 1


def test_a_cancelled_prompt_attracts_nothing():
    balancer = fleet()
    [ticket] = place(balancer, document(1))
    balancer.release(ticket)
    assert serve(balancer, document(1)) != ticket.replica


def test_a_hot_prefix_that_is_slow_to_fetch_spreads_only_once_its_replica_is_busy():
    balancer = fleet()
    measure(balancer, peer=1000)
    home = serve(balancer, document(1))
    chosen = [place(balancer, document(1))[0].replica for _ in range(90)]
    assert set(chosen[:12]) == {home}
    assert len(set(chosen)) == 3


def test_a_long_prefill_repels_others_until_it_is_done():
    balancer = fleet(replicas=2)
    [long], _, _ = place(balancer, document(1, 200)), place(balancer, [2]), place(balancer, [3])
    assert serve(balancer, [4]) != long.replica
    balancer.prefilled(long)
    assert serve(balancer, [5]) == long.replica


@pytest.mark.parametrize("preamble", [[], document(0, 1)], ids=["bare", "templated"])
@pytest.mark.parametrize("blocks", [0, 8])
def test_unrelated_prompts_spread_evenly_one_at_a_time(preamble, blocks):
    balancer = fleet()
    counts = Counter(serve(balancer, [*preamble, *document(number, blocks), 7]) for number in range(1, 31))
    assert sorted(counts.values()) == [10, 10, 10]


def test_a_document_goes_to_the_cache_with_the_least_churn():
    balancer = fleet(cache_tokens=100 * BLOCK_TOKENS)
    balancer.observe("r0", hashes(document(1)), [])
    balancer.observe("r2", hashes(document(2)), [])
    assert serve(balancer, document(3)) == "r1"


def test_full_caches_take_turns_though_one_holds_a_block_less():
    balancer = fleet(replicas=2, cache_tokens=100 * BLOCK_TOKENS)
    balancer.observe("r0", hashes(document(1, 100)), [])
    balancer.observe("r1", hashes(document(2, 99)), [])
    assert Counter(serve(balancer, document(number, 8)) for number in range(3, 13)) == {"r0": 5, "r1": 5}


def test_documents_behind_one_long_system_prompt_come_to_use_every_cache():
    balancer = fleet(cache_tokens=8192)
    chosen = [serve(balancer, document(0, 64) + document(number, 16)) for number in range(1, 121)]
    assert min(Counter(chosen[-60:]).values()) >= 15 and len(set(chosen[-60:])) == 3


def test_a_templates_preamble_of_a_few_blocks_spreads_but_a_short_conversation_stays():
    balancer = fleet()
    assert set(Counter([serve(balancer, [*document(0, 3), number]) for number in range(60)][-30:]).values()) == {10}
    assert len({serve(balancer, document(1, turns)) for turns in range(2, 20)}) == 1


def test_questions_about_one_document_stay_with_it_while_the_caches_have_room():
    balancer = fleet(cache_tokens=100_000)
    assert len({serve(balancer, document(0, 16) + document(number, 2)) for number in range(1, 30)}) == 1


def test_sequences_that_fail_over_may_overfill_a_replica_which_then_has_no_room():
    balancer = fleet(replicas=1, max_running=1, max_queue=1)
    assert (len(place(balancer, document(1), 5)), balancer.room()) == (5, 0)


def test_choices_stay_together_where_they_fit_and_split_where_they_do_not():
    balancer = fleet(replicas=2, max_running=2, max_queue=4)
    home = serve(balancer, document(1))
    place(balancer, document(1), 2)
    assert {ticket.replica for ticket in place(balancer, document(1), 5)} == {"r0", "r1"} - {home}
    assert sorted(Counter(ticket.replica for ticket in place(balancer, document(1), 5)).values()) == [1, 4]
    assert balancer.room() == 0


def test_round_robin_ignores_the_cache():
    balancer = fleet("round-robin")
    assert [serve(balancer, document(1)) for _ in range(6)] == ["r0", "r1", "r2"] * 2


def test_least_loaded_picks_the_replica_with_fewest_sequences():
    balancer = fleet("least-loaded")
    tickets = [place(balancer, document(1))[0] for _ in range(6)]
    balancer.release(tickets[4])
    assert serve(balancer, document(1)) == tickets[4].replica


def test_a_replica_that_returns_has_an_empty_cache():
    balancer = fleet(replicas=2)
    balancer.observe("r0", hashes(document(1)), [])
    balancer.observe("r1", hashes(document(1))[:8], [])
    balancer.remove("r0")
    balancer.add("r0")
    assert serve(balancer, document(1)) == "r1"


@settings(derandomize=True, deadline=None, database=None)
@given(
    st.sampled_from(["prefix", "least-loaded", "round-robin"]),
    st.lists(st.tuples(st.integers(0, 3), st.integers(1, 7), st.integers(0, 4)), max_size=30),
)
def test_no_replica_passes_its_capacity_and_released_load_leaves_no_trace(routing, steps):
    balancer, held = fleet(routing, max_running=2, max_queue=3), []
    for number, count, releases in steps:
        if count <= balancer.room():
            held += place(balancer, document(number), count)
        assert balancer.room() == 15 - len(held)
        assert max(Counter(ticket.replica for ticket in held).values(), default=0) <= 5
        for _ in range(min(releases, len(held))):
            balancer.release(held.pop(number % len(held)))
    for ticket in held:
        balancer.release(ticket)
    assert place(balancer, document(0))[0].prefill_tokens == len(document(0))
    assert len(balancer.index) == len(hashes(document(0)))


@settings(derandomize=True, deadline=None, database=None)
@given(
    st.lists(
        st.tuples(
            st.sampled_from(["store", "evict", "expect", "cease", "clear"]), st.integers(0, 10), st.integers(0, 5)
        ),
        max_size=60,
    )
)
def test_the_index_is_exact_and_holds_only_what_the_replicas_do(steps):
    index, blocks = PrefixIndex(), hashes(document(1, 6))
    cached, expected = [set() for _ in range(11)], [[] for _ in range(11)]
    for action, slot, depth in steps:
        if action == "store":
            index.observe(slot, blocks[: depth + 1], [])
            cached[slot].update(blocks[: depth + 1])
        elif action == "evict":
            index.observe(slot, [], [blocks[depth]])
            cached[slot].discard(blocks[depth])
        elif action == "expect":
            index.expect(slot, blocks[:depth])
            expected[slot].append(blocks[:depth])
        elif action == "cease" and expected[slot]:
            index.cease_expecting(slot, expected[slot].pop(0))
        elif action == "clear":
            index.clear(slot)
            cached[slot], expected[slot] = set(), []
        held = [own.union(*prompts) for own, prompts in zip(cached, expected, strict=True)]
        assert index.matches(blocks, 11).tolist() == [len(list(takewhile(own.__contains__, blocks))) for own in held]
        assert len(index) == len(set().union(*held))
