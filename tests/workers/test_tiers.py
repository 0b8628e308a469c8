"""Blocks that come back from host memory, the store or another replica give the bits of a cold run."""

import socket
import threading
from functools import cache

import pytest
from msgspec.structs import replace

import towers
from adapters import pin, write_adapter
from mtp_heads import Head, draft_with_the_head_alone
from replicas import LocalReplica
from shardline_core.hashing import block_hashes, root_hash
from shardline_core.messages import Cancel, Prefetch
from shardline_core.wire import Address
from shardline_kernels.backends import available_backends
from shardline_workers.engine.tiers import meter, transfer
from tiered import Tiered, until, wait_for_every_copy
from tiny import write_model

PROMPT = [(7 * i * i + 3) % 290 for i in range(200)]
ASKED = {"max_tokens": 20, "logprobs": 2, "seed": 1}
# Pages, a latent with an indexer, two pools, sliding layers alone, each recurrent mixer, and the eager runner.
KINDS = [("llama", 1, "auto"), ("llama", 4, "int8"), ("deepseek_v32", 2, "int8"), ("gemma4_text", 2, "auto")]
KINDS += [("mistral", 1, "auto"), ("llama4_text", 1, "int8"), ("qwen3_next", 3, "auto"), ("nemotron_h", 2, "auto")]
KINDS += [("lfm2", 1, "auto"), ("starcoder2", 1, "int8")]


@pytest.fixture(scope="module")
def written(tmp_path_factory):
    return cache(lambda family: write_model(tmp_path_factory.mktemp(family), family=family))


@pytest.fixture(autouse=True)
def patient(monkeypatch):
    wait_for_every_copy(monkeypatch)


def other(number, length=200):
    return [(number + 11 * i * i) % 290 for i in range(length)]


def hashes(replica, tokens):
    return block_hashes(root_hash(replica.spec.version, ""), tokens)


def serve_another_then_give_up(replica, waiting, monkeypatch):
    """Another request ends while `waiting` waits for its KV. That fetch is then made late."""
    beside = replica.submit(other(1), submitted={"request": 1}, **ASKED)
    while not beside.finish:
        replica.step()
    assert not waiting.tokens
    monkeypatch.setattr(transfer, "GRACE_SECONDS", 0)
    replica.finish()


def assert_all_free(replica):
    assert all(pool.usage == 0 for pool in replica.engine._scheduler.pools)


@pytest.mark.parametrize(("family", "tp", "kv_dtype"), KINDS)
def test_every_kind_of_cache_comes_back_from_every_tier_with_the_same_bits(written, tmp_path, family, tp, kv_dtype):
    flags = {"tp": tp, "kv_dtype": kv_dtype, "kv_cache_tokens": 320, "max_model_len": 320}
    with Tiered(written(family), 0.05, tmp_path, **flags) as first, Tiered(written(family), **flags) as second:
        cold = first.answer(PROMPT, **ASKED)
        warm = first.answer(PROMPT, **ASKED)  # an eager model's bits depend on its chunks
        assert (cold.cached_tokens, warm.cached_tokens) == (0, 192)
        assert warm == cold or family == "starcoder2"
        answers = [second.answer(PROMPT, submitted={"peer": first.address}, **ASKED)]

        for number in range(1, 1 + first.spec.blocks.full // 12 + 4):
            first.answer(other(number), max_tokens=1)
        assert not first.engine._scheduler.pools[0].match(hashes(first, PROMPT))
        answers.append(first.answer(PROMPT, **ASKED))
        assert (first.stats("host").read_tokens, first.stats("store").read_tokens) == (192, 0)

        first.restart()
        answers.append(first.answer(PROMPT, **ASKED))
        assert first.stats("store").read_tokens == second.stats("peer").read_tokens == 192
        assert [(answer, answer.cached_tokens) for answer in answers] == [(warm, 192)] * 3
        assert_all_free(first)


@pytest.mark.parametrize("family", ["llama", "gpt_oss", "qwen3_next"])
def test_a_stream_goes_on_from_its_old_replica_or_from_the_store_that_a_lost_one_was_writing(written, tmp_path, family):
    asked = ASKED | {"max_tokens": 110}
    with Tiered(written(family), store=tmp_path) as old, Tiered(written(family)) as new:
        expected = new.answer(PROMPT, cache_salt="elsewhere", **asked)
        answer = old.submit(PROMPT, **asked)
        while len(answer.tokens) < 80:
            old.step()
        until(lambda: not any(each._pending for each in old.backing.writers))
        generated = {"generated": list(answer.tokens)}
        with Tiered(written(family), store=tmp_path) as spare:
            lost = spare.answer(PROMPT, submitted=generated, **asked)
        old.engine.handle(Cancel(0))
        old.step()
        moved = new.answer(PROMPT, submitted=generated | {"peer": old.address}, **asked)
    assert lost.logprobs == moved.logprobs == expected.logprobs[80:]
    assert (lost.cached_tokens, moved.cached_tokens) == (256 if family == "qwen3_next" else 272, 272)


@pytest.mark.parametrize("family", ["llama", "gemma2", "lfm2"])
def test_a_prompts_blocks_stream_to_the_decoding_replica_while_another_reads_it(written, family):
    with Tiered(written(family), step_tokens=48) as prefiller, Tiered(written(family)) as decoder:
        expected, own = decoder.answer(PROMPT, cache_salt="elsewhere", **ASKED), hashes(decoder, PROMPT)
        prefiller.submit(PROMPT, max_tokens=0)
        while not prefiller.engine.idle:
            prefiller.step()
            made = [each for each in prefiller.report.stored if each in own]
            decoder.engine.handle(Prefetch(made, prefiller.address))
        split = decoder.answer(PROMPT, submitted={"peer": prefiller.address}, **ASKED)
        assert (split, split.cached_tokens) == (expected, 192)
        assert decoder.stats("peer").read_tokens == 192  # so no block came twice
        assert decoder.stats("peer").read_bytes == prefiller.stats("peer").written_bytes


def test_a_prefetch_skips_what_nobody_has_and_takes_no_block_from_a_sequence(model):
    with Tiered(model) as warm, Tiered(model, kv_cache_tokens=160) as new:
        warm.answer(PROMPT, max_tokens=1)
        stream = new.submit(other(1, 20), max_tokens=40)
        new.step()
        new.engine.handle(Prefetch([b"", b"w" * 33, b"?" * 32, *hashes(new, PROMPT)], warm.address))
        new.step()
        until(lambda: new.engine.tiers.collect() or not new.engine.tiers.busy)
        assert len(new.engine._scheduler.pools[0].match(hashes(new, PROMPT))) == 6
        new.finish()
        assert (stream.finish, new.engine.load.preemptions) == ("length", 0)
        assert_all_free(new)


def test_many_prefetches_run_a_few_at_a_time_and_all_arrive(model):
    with Tiered(model) as warm, Tiered(model) as new:
        for number in range(6):
            warm.answer(other(number, 40), max_tokens=1)
            new.engine.handle(Prefetch(hashes(new, other(number, 40)), warm.address))
        while not new.engine.idle:
            new.step()
            assert len(new.engine.tiers._transfers) <= 2
        assert [new.answer(other(number, 40), max_tokens=1).cached_tokens for number in range(6)] == [32] * 6


@pytest.mark.parametrize("family", ["llama", "gemma2", "lfm2"])
def test_a_stream_that_is_handed_to_a_full_replica_has_its_blocks_before_its_peer_goes(written, family):
    asked = ASKED | {"max_tokens": 60}
    with Tiered(written(family), max_running=1) as full:
        expected = full.answer(PROMPT, cache_salt="elsewhere", **asked)
        full.submit(other(1, 20), max_tokens=40)
        full.step()
        with Tiered(written(family)) as leaving:
            begun = leaving.answer(PROMPT, **ASKED)
            handed = {"generated": begun.tokens, "peer": leaving.address, "request": 1}
            moved = full.submit(PROMPT, submitted=handed, **asked)
            full.step()
            until(lambda: full.engine.tiers.collect() or not full.engine.tiers.busy)
        assert not moved.tokens
        full.finish()
    assert (moved.logprobs, moved.cached_tokens) == (expected.logprobs[20:], 208)


def test_an_mtp_head_drafts_from_fetched_hidden_states_as_from_its_own(tmp_path, monkeypatch):
    draft_with_the_head_alone(monkeypatch)
    model = Head("glm4_moe").add_to(write_model(tmp_path, family="glm4_moe"))
    asked = ASKED | {"logit_bias": tuple((token, 30.0) for token in range(3)), "temperature": 5, "top_k": 3}
    with Tiered(model, tp=2, speculate="mtp") as first, Tiered(model, tp=2, speculate="mtp") as second:
        own = first.answer(PROMPT, **asked)
        fetched = second.answer(PROMPT, submitted={"peer": first.address}, **asked)
    assert (fetched, fetched.cached_tokens) == (own, 192)
    assert (fetched.accepted, fetched.rejected) == (own.accepted, own.rejected) != (0, 0)


def test_blocks_are_never_shared_across_salts_adapters_tp_sizes_or_instruction_sets(model, tmp_path):
    store, adapter = tmp_path / "store", pin(write_adapter(tmp_path / "adapter", model), model)
    with Tiered(model, store=store) as replica:
        replica.hold(adapter)
        tuned = replica.answer(PROMPT, adapter=adapter, **ASKED)
        replica.restart()
        assert replica.answer(PROMPT, **ASKED).cached_tokens == 0
        replica.restart()
        assert replica.answer(PROMPT, cache_salt="another", **ASKED).cached_tokens == 0
        again = replica.answer(PROMPT, adapter=adapter, **ASKED)
        assert (again, again.cached_tokens) == (tuned, 192)
        for flags in {"tp": 2}, {"backend": available_backends()[1]}, {"quantize": "int8"}, {"kv_dtype": "int8"}:
            with Tiered(model, store=store, **flags) as different:
                assert different.answer(PROMPT, submitted={"peer": replica.address}, **ASKED).cached_tokens == 0


@pytest.mark.parametrize("family", ["qwen3_vl", "gemma3"])
def test_an_image_comes_back_with_its_blocks_and_another_of_its_size_does_not(tmp_path, family):
    class Seeing(towers.SeeingReplica, Tiered):
        pass

    with Seeing(towers.write_model(tmp_path / "model", family), store=tmp_path) as replica:
        own, another = (replica.prompt(20, towers.picture(64, 48, seed), 40) for seed in (0, 1))
        cold = replica.answer(own, **ASKED)
        replica.restart()
        fetched = replica.answer(own, **ASKED)
        assert (fetched, fetched.cached_tokens) == (cold, (len(own.tokens) - 1) // 16 * 16)
        replica.restart()
        assert replica.answer(another, **ASKED).cached_tokens == 16


def test_blocks_of_an_image_that_was_scaled_otherwise_are_misses(tmp_path):
    class Seeing(towers.SeeingReplica, Tiered):
        pass

    def ask(pixels, store):
        with Seeing(model, store=store, mm_processor_kwargs={"max_pixels": pixels}) as replica:
            prompt = replica.prompt(20, towers.picture(64, 64), 40)
            assert prompt.images[0].end > 48  # so that both prompts begin with the same blocks of tokens
            return replica.answer(prompt, **ASKED)

    model = towers.write_model(tmp_path / "model", "qwen3_vl")
    ask(64 * 64, tmp_path)
    assert ask(48 * 48, tmp_path) == ask(48 * 48, None)


@pytest.mark.parametrize("family", ["llama", "gemma2", "qwen3_next"])
def test_a_crowd_that_overflows_the_cache_keeps_its_bits_and_leaks_no_block(written, tmp_path, family):
    prompts = [other(number % 5, 70 + 16 * (number % 7)) for number in range(30)]
    alone = LocalReplica(written(family), kv_cache_tokens=4096)
    expected = [alone.answer(prompt, **ASKED) for prompt in prompts]
    with Tiered(written(family), 0.002, tmp_path, kv_cache_tokens=288, max_model_len=288, step_tokens=64) as replica:
        answers = [replica.submit(prompt, submitted={"request": at}, **ASKED) for at, prompt in enumerate(prompts)]
        while not replica.engine.idle:
            replica.step()
            for sequence in replica.engine._scheduler.sequences:
                if sequence.fetching and sequence.id % 4 == 3:
                    replica.engine.handle(Cancel(sequence.id))
        for at, (answer, own) in enumerate(zip(answers, expected, strict=True)):
            assert answer == own or (at % 4 == 3 and not answer.finish)
        assert replica.stats("host").read_tokens + replica.stats("store").read_tokens > 0
        assert replica.stats("host").used_bytes <= 2e6
        assert_all_free(replica)


def test_host_memory_smaller_than_the_cache_holds_what_the_cache_has_evicted(model):
    with Tiered(model, 0.00065) as replica:  # 26 blocks, behind 64
        for number in range(6):
            replica.answer(other(number, 193), max_tokens=1)
        assert replica.answer(other(0, 193), max_tokens=1).cached_tokens == 192
        assert replica.stats("host").read_tokens > 0
        assert replica.stats("host").used_bytes <= 650_000


def test_the_choices_of_a_request_fetch_their_prompt_once(model, tmp_path):
    with Tiered(model, store=tmp_path) as replica:
        replica.answer(PROMPT, max_tokens=1)
        replica.restart()
        answers = [replica.submit(PROMPT, choice=choice, **ASKED) for choice in range(4)]
        replica.finish()
        assert [each.cached_tokens for each in answers] == [192] * 4
        assert replica.stats("store").read_tokens == 192


def test_a_block_that_is_evicted_while_it_is_copied_is_not_exported(model, monkeypatch):
    with Tiered(model, kv_cache_tokens=208) as replica:
        replica.answer(PROMPT, max_tokens=1)
        copier = replica.runners[0].copier
        read = copier.read

        def overtaken(*asked):
            replica.answer(other(1, 60), max_tokens=1)  # evicts the last three
            return read(*asked)

        monkeypatch.setattr(copier, "read", overtaken)
        exported = replica.engine.tiers.own_sources[0].read(hashes(replica, PROMPT), 0)
        assert [each is not None for each in exported] == [True] * 9 + [False] * 3


def test_a_peer_that_is_gone_silent_or_has_another_secret_costs_only_a_recomputation(model, monkeypatch):
    with Tiered(model) as peer, Tiered(model) as replica, socket.create_server(("127.0.0.1", 0)) as silent:
        expected = peer.answer(PROMPT, **ASKED)
        with socket.socket() as unused:
            unused.bind(("127.0.0.1", 0))
            for address in replace(peer.address, port=unused.getsockname()[1]), replace(peer.address, secret=bytes(32)):
                replica.restart()
                answer = replica.answer(PROMPT, submitted={"peer": address}, **ASKED)
                assert (answer, answer.cached_tokens) == (expected, 0)
                assert replica.stats("peer").faults == {"unreachable": 1}

        replica.restart()
        waiting = replica.submit(PROMPT, submitted={"peer": Address(*silent.getsockname(), bytes(32))}, **ASKED)
        serve_another_then_give_up(replica, waiting, monkeypatch)
        assert (waiting, replica.stats("peer").faults) == (expected, {"slow": 1})
        assert_all_free(replica)


def test_a_store_that_hangs_or_is_lost_holds_up_no_other_request_and_is_counted(model, tmp_path, monkeypatch):
    with Tiered(model, store=tmp_path) as replica:
        expected, third = replica.answer(PROMPT, **ASKED), replica.answer(other(2), **ASKED)
        replica.restart()
        go_on, read = threading.Event(), replica.backing.store._read
        monkeypatch.setattr(replica.backing.store, "_read", lambda name: go_on.wait() and read(name))
        try:
            waiting = replica.submit(PROMPT, **ASKED)
            serve_another_then_give_up(replica, waiting, monkeypatch)
        finally:
            go_on.set()
        assert (waiting, waiting.cached_tokens, replica.stats("store").faults) == (expected, 0, {"slow": 1})

        replica.restart()
        assert replica.backing.store.wait_listed(60)
        (folder := tmp_path / "shardline-kv").rename(tmp_path / "moved")
        assert replica.answer(other(2), **ASKED) == third
        until(lambda: replica.stats("store").faults.get("unreachable") and folder.is_dir())
        assert_all_free(replica)


def test_a_tier_that_is_measured_to_be_slower_than_a_prefill_is_left_alone_for_a_while(model, tmp_path, monkeypatch):
    with Tiered(model, store=tmp_path) as replica:
        replica.answer(PROMPT, max_tokens=1)
        replica.restart()
        replica.answer(other(1), max_tokens=1)
        replica.backing.meters["store"].observe(1, 1000, 1, 1000, transfer.time.monotonic())
        assert replica.answer(PROMPT[:100], max_tokens=1).cached_tokens == 0
        monkeypatch.setattr(meter, "MEMORY_SECONDS", 0)
        assert replica.answer(PROMPT, max_tokens=1).cached_tokens == 192


def test_the_tiers_are_announced_and_a_flush_empties_them_even_of_a_write_under_way(model, tmp_path, monkeypatch):
    with Tiered(model, 0.05, tmp_path) as replica:
        replica.answer(PROMPT, max_tokens=1)
        held = {"host": set(), "store": set()}

        def hold(keys):
            replica.step()
            report = replica.announced()
            for tier, own in held.items():
                own.update(getattr(report, f"{tier}_stored"))
                own.difference_update(getattr(report, f"{tier}_evicted"))
            return held == {"host": keys, "store": keys}

        until(lambda: hold(set(hashes(replica, PROMPT))))
        writing, go_on, put = threading.Event(), threading.Event(), replica.backing.store.put

        def held_up(*given):
            writing.set()
            go_on.wait()
            put(*given)

        monkeypatch.setattr(replica.backing.store, "put", held_up)
        replica.answer(other(1), max_tokens=1)
        assert writing.wait(60)
        replica.engine.flush_cache()
        replica.backing.begin_flush()
        (flush := threading.Thread(target=replica.backing.end_flush)).start()
        assert replica.answer(PROMPT[:17], max_tokens=1).cached_tokens == 0
        replica.engine.flush_cache()
        go_on.set()
        flush.join()
        assert hold(set())
        replica.restart()
        assert [replica.answer(each, max_tokens=1).cached_tokens for each in (PROMPT, other(1))] == [0, 0]


def test_ranks_in_other_processes_copy_their_part_over_a_link_of_its_own(model, tmp_path):
    with Tiered(model, store=tmp_path, tp=2) as threads:
        expected = threads.answer(PROMPT, **ASKED)
    with Tiered(model, store=tmp_path, tp=2, processes=True) as processes:
        answers = [processes.answer(PROMPT, **ASKED), processes.answer(other(1), **ASKED)]
        processes.restart()
        again = processes.answer(other(1), **ASKED)
    assert (answers, answers[0].cached_tokens, again.cached_tokens) == ([expected, again], 192, 192)
