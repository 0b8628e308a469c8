"""The KV store under real servers: what it keeps outlives them, and none of its faults changes an answer."""

import os
import random
import secrets
import signal
from concurrent.futures import ThreadPoolExecutor
from contextlib import suppress

import psutil
import pytest
import requests
from prometheus_client.parser import text_string_to_metric_families

from disks import fill, small_disk
from saving import flip
from serving import Server, alive, command_of, wait_until
from shardline import LLM
from shardline_core.storage.keys import write_new_key
from stores import use_s3

BLOCKS = 24
TOKENS = 16 * BLOCKS
SAMPLING = {"max_tokens": 6, "seed": 1, "logprobs": 0}
FLAGS = ["--kv-cache-tokens", 512, "--max-model-len", 512]  # so each prompt evicts most of the one before


def prompt(seed):
    return random.Random(seed).choices(range(100, 10_000), k=TOKENS + 3)


def ask(server, seed, **fields):
    """The answer's logprobs, and how many of the prompt's tokens were cached."""
    reply = server.client.completions.create(
        model=server.model, prompt=prompt(seed), extra_body={"ignore_eos": True, **fields}, **SAMPLING
    )
    return reply.choices[0].logprobs.token_logprobs, reply.usage.prompt_tokens_details.cached_tokens


def generate(llm, seed):
    [result] = llm.generate([prompt(seed)], ignore_eos=True, **SAMPLING)
    return result.logprobs, result.cached_tokens


def blocks_in(folder):
    return set(folder.glob("shardline-kv/*.kv"))


def store_metric(server, name, **labels):
    families = text_string_to_metric_families(requests.get(f"{server.url}/metrics", timeout=60).text)
    return sum(
        sample.value
        for family in families
        for sample in family.samples
        if sample.name == f"shardline_kv_tier_{name}" and sample.labels.items() >= {"tier": "store", **labels}.items()
    )


@pytest.fixture(scope="module")
def served(long_model):
    """A tiny model, or the one that SHARDLINE_TEST_MODEL names."""
    return os.environ.get("SHARDLINE_TEST_MODEL", long_model)


@pytest.fixture(scope="module")
def expected(served):
    """Each prompt's answer from a model that has no store."""
    with LLM(served, kv_cache_tokens=512, max_model_len=512) as llm:
        return [generate(llm, seed)[0] for seed in range(8)]


def test_a_kill_while_writing_and_flipped_bits_change_no_answer(served, expected, tmp_path):
    write_new_key(key_file := tmp_path / "kv.key")
    flags = [*FLAGS, "--kv-store", tmp_path, "--kv-key-file", key_file]
    with Server(served, *flags) as server, ThreadPoolExecutor(6) as pool:
        assert ask(server, 0) == (expected[0], 0)
        wait_until(lambda: len(blocks_in(tmp_path)) == BLOCKS)
        first, family = blocks_in(tmp_path), server.ranks() + server.family()
        for seed in range(1, 7):
            pool.submit(ask, server, seed)
        while len(blocks_in(tmp_path)) == BLOCKS:  # with no pause, so that the kill comes amid a prompt's blocks
            assert alive(family[0])
        for process in family:
            with suppress(psutil.NoSuchProcess):
                process.send_signal(signal.SIGKILL)
        wait_until(lambda: not any(map(alive, family)))
    cut = min(blocks_in(tmp_path) - first)
    os.truncate(cut, cut.stat().st_size // 2)  # as a power failure would leave it

    with Server(served, *flags) as server:
        assert ask(server, 0) == (expected[0], TOKENS)
        wait_until(lambda: store_metric(server, "read_tokens_total") == TOKENS)
        assert ask(server, 0, cache_salt="another tenant") == (expected[0], 0)
        assert [ask(server, seed)[0] for seed in range(1, 7)] == expected[1:7]

        before, damaged = store_metric(server, "faults_total", kind="damaged"), {}
        for file in first:
            flip(file, random.Random(file.name).randrange(file.stat().st_size))
            damaged[file] = file.read_bytes()
        assert ask(server, 0) == (expected[0], 0)
        wait_until(lambda: store_metric(server, "faults_total", kind="damaged") > before)
        wait_until(lambda: first <= blocks_in(tmp_path) and all(file.read_bytes() != damaged[file] for file in first))

        def is_healed():  # on a busy machine a tiny model may rightly find it quicker to recompute, for a while
            answers = [ask(server, seed) for seed in (1, 2, 0)]
            assert [answer for answer, _ in answers] == [expected[seed] for seed in (1, 2, 0)]
            return answers[-1][1] == TOKENS

        wait_until(is_healed)

        [lost], waiting = server.ranks(), [each for each in server.family() if "ray::RankActor" in command_of(each.pid)]
        lost.kill()
        wait_until(lambda: server.status()["replicas"][0]["restarts"])
        assert ask(server, 0) == (expected[0], TOKENS)
        assert server.ranks()[0] in waiting  # a lone replica restarts in a spare

        server.admin.flush_cache()
        assert not list(tmp_path.glob("shardline-kv/*"))
        assert ask(server, 0) == (expected[0], 0)
        assert key_file.read_text().strip() not in server.log


def test_a_full_disk_changes_no_answer_and_a_model_with_no_replica_is_flushed(served, expected, tmp_path):
    with small_disk(tmp_path / "disk", 32 << 20) as disk:
        filler = fill(disk)
        with Server(served, *FLAGS, "--kv-store", disk, "--replicas", "0:1") as server:
            assert [ask(server, seed) for seed in (0, 1, 2, 0)] == [(expected[seed], 0) for seed in (0, 1, 2, 0)]
            wait_until(lambda: store_metric(server, "faults_total", kind="full"))
            filler.unlink()
            assert ask(server, 3) == (expected[3], 0)
            wait_until(lambda: len(blocks_in(disk)) >= BLOCKS)
            server.admin.sleep()
            server.admin.flush_cache()
            assert not blocks_in(disk)


def test_an_llm_at_tp_2_finds_its_blocks_on_s3(served, monkeypatch):
    s3, prefix = use_s3(monkeypatch), f"kv-{secrets.token_hex(4)}"
    settings = {"tp": 2, "kv_cache_tokens": 512, "max_model_len": 512, "kv_store": f"{s3.uri}/{prefix}"}
    with LLM(served, **settings) as llm:
        answer, cached = generate(llm, 0)
        wait_until(lambda: len(s3.keys(prefix)) == BLOCKS)
    with LLM(served, **settings) as llm:
        assert (cached, generate(llm, 0)) == (0, (answer, TOKENS))


def test_an_llm_that_closes_at_once_keeps_its_blocks_but_not_for_other_weights(served, expected, tmp_path):
    settings = {"kv_cache_tokens": 512, "max_model_len": 512, "kv_store": tmp_path}
    for changes, cached in [({}, 0), ({"quantize": "int8"}, 0), ({"kv_dtype": "int8"}, 0), ({}, TOKENS)]:
        with LLM(served, **settings, **changes) as llm:
            answer = generate(llm, 0)
        assert (answer[0] == expected[0], answer[1]) == (not changes, cached)
