from collections import Counter
from itertools import takewhile

import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

from shardline_core.hashing import BLOCK_TOKENS, block_hashes
from shardline_core.messages import CacheStats, TierStats
from shardline_core.window import SNAPSHOT, Window, window_key
from shardline_router.fleet.balancer import LONG_PROMPT_TOKENS, Balancer
from shardline_router.fleet.hot_prefixes import HotPrefixes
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


def test_a_prompt_leaves_a_busy_replica_with_its_prefix_if_the_fetch_is_quick():
    balancer = fleet()
    measure(balancer, peer=50_000)
    home = serve(balancer, document(1))
    tickets = [place(balancer, document(1))[0] for _ in range(12)]
    assert [(each.replica, each.peer) for each in tickets[:3]] == [(home, "")] * 3
    away = next(each for each in tickets if each.replica != home)
    assert (away.peer, away.prefill_tokens) == (home, BLOCK_TOKENS)


def test_a_replica_that_has_yet_to_compute_a_prefix_is_no_peer():
    balancer = fleet("round-robin")
    assert [place(balancer, document(1))[0].peer for _ in range(3)] == [""] * 3


@pytest.mark.parametrize(("host", "expected"), [(100_000, "r1"), (1500, "r2")])
def test_a_host_tier_counts_for_as_much_as_its_measured_speed_saves(host, expected):
    balancer, blocks = fleet(), hashes(document(1))
    measure(balancer, host=host, peer=1)
    balancer.observe("r1", blocks[:4], [])
    balancer.observe_host("r1", blocks[4:], [])
    balancer.observe("r2", blocks[:24], [])
    assert serve(balancer, document(1)) == expected


@pytest.mark.parametrize(("store", "peer"), [(5000, "r2"), (90_000, "")])
def test_a_peer_is_named_unless_a_faster_store_has_as_much(store, peer):
    balancer, blocks = fleet(), hashes(document(1))
    measure(balancer, peer=50_000, store=store)
    balancer.observe("r2", blocks, [])
    balancer.observe_store(blocks, [])
    assert balancer.place(blocks, len(document(1)), among=["r0"])[0].peer == peer


def test_the_store_is_forgotten_as_it_evicts_and_with_the_last_replica():
    balancer, blocks = fleet(replicas=1), hashes(document(1))
    balancer.observe_store(blocks, [])
    balancer.observe_store([], [blocks[20]])
    assert balancer.index.in_store(blocks) == 20
    balancer.remove("r0")
    assert balancer.index.in_store(blocks) == 0


def split(balancer, prompt):
    """The ticket on the prefill replica r2, if the prompt goes there."""
    [ticket] = balancer.place(hashes(prompt), len(prompt), among=["r0", "r1"])
    return balancer.place_prefill(ticket, len(prompt), ["r2"])


def test_only_what_no_tier_holds_makes_a_prompt_long():
    balancer = fleet()
    assert not split(balancer, [1] * (LONG_PROMPT_TOKENS - 1))
    assert split(balancer, [2] * LONG_PROMPT_TOKENS)
    assert split(balancer, [2] * LONG_PROMPT_TOKENS)  # its decoder only expects the first
    balancer.observe_store(hashes(document(3)), [])
    assert not split(balancer, document(3) + [4] * 100)


def test_long_prompts_fall_to_the_decoders_once_the_prefill_replicas_are_far_behind():
    balancer = fleet()
    assert [bool(split(balancer, document(number))) for number in range(6)] == [True] * 4 + [False] * 2


def test_a_warm_up_brings_the_last_window_and_stops_where_a_sequence_could_go_on():
    balancer, blocks = fleet(), hashes(document(1))
    balancer.window = Window(2 * BLOCK_TOKENS)
    balancer.observe("r0", [*blocks, *map(window_key, blocks[18:20])], [])
    assert list(balancer.warm_up("r1", [blocks])) == [([*blocks[:20], *map(window_key, blocks[18:20])], "r0")]


SPANS = st.lists(
    st.tuples(st.sampled_from(["device", "host", "store"]), st.integers(0, 2), st.integers(0, 3), st.integers(0, 24))
)


def holding(spans, **options):
    """A fleet whose tiers hold those starts of four documents, with what each replica and the store hold."""
    balancer, held = fleet(**options), {name: set() for name in ("r0", "r1", "r2", "")}
    for tier, replica, number, depth in spans:
        blocks, name = hashes(branch(number))[:depth], f"r{replica}"
        if tier == "store":
            balancer.observe_store(blocks, [])
        else:
            (balancer.observe if tier == "device" else balancer.observe_host)(name, blocks, [])
        held["" if tier == "store" else name].update(blocks)
    return balancer, held


def branch(number):
    return document(9, 8) + document(number, 16)


@settings(derandomize=True, deadline=None, database=None)
@given(SPANS, st.integers(1, 10**6), st.integers(1, 10**6), st.lists(st.integers(0, 3), max_size=8))
def test_a_peer_holds_the_most_of_the_prompt_and_no_fetch_is_priced_above_a_prefill(spans, peer, store, numbers):
    balancer, held = holding(spans)
    measure(balancer, peer=peer, store=store)
    for number in numbers:
        [ticket] = place(balancer, branch(number))
        depths = {name: len(own.intersection(ticket.hashes)) for name, own in held.items()}
        assert ticket.reused_blocks == max(depths.values())
        assert 0 <= ticket.prefill_tokens <= len(branch(number))
        if ticket.peer:
            assert depths[ticket.replica] < depths[ticket.peer] == max(depths[f"r{each}"] for each in range(3))


@settings(derandomize=True, deadline=None, database=None)
@given(SPANS, st.permutations(range(4)), st.integers(2, 200))
def test_a_warm_up_fetches_each_block_once_from_a_holder_after_its_parent_within_half_the_cache(spans, order, size):
    balancer, held = holding(spans, cache_tokens=size * BLOCK_TOKENS)
    balancer.add("new")
    hottest, fetched = [hashes(branch(number)) for number in order], []
    for keys, peer in balancer.warm_up("new", hottest):
        assert held[peer].issuperset(keys)
        fetched += keys
    assert len(set(fetched)) == len(fetched) <= size // 2
    for blocks in hottest:
        own = [block for block in fetched if block in blocks]
        assert own == blocks[: len(own)]
    if len(held[""].intersection(hottest[0])) == len(hottest[0]) <= size // 2 and not any(
        held[f"r{n}"] for n in range(3)
    ):
        assert fetched[: len(hottest[0])] == hottest[0]


def test_the_hottest_prefix_is_the_one_most_reused_of_late_and_a_flood_of_others_keeps_it():
    hot, (old, often, once) = HotPrefixes(), (hashes(document(number, 4)) for number in range(3))
    for _ in range(8):
        hot.note(1, old, 4)
    for number in range(4000):
        hot.note(1, hashes(document(10 + number, 1)), 0)
    for blocks in often, often, once:
        hot.note(1, blocks, 3)
    assert list(hot.hottest(1))[:3] == [often[:3], once[:3], old]
    assert (len(hot) <= 256, list(hot.hottest(2))) == (True, [])
