"""KV that moves between a real server's replicas, one of which only prefills. It never changes a bit of an answer."""

from concurrent.futures import ThreadPoolExecutor
from itertools import count, islice

import pytest
import requests

from adapters import write_adapter
from replicas import LocalReplica
from serving import Server, wait_until

TOKENS = 8


@pytest.fixture(scope="module")
def running(long_model):
    with Server(long_model, "--prefill-replicas", 1, "--kv-cache-tokens", 16384) as server:
        yield server


@pytest.fixture
def server(running):
    yield running
    running.wait_until_ready()
    assert "Traceback" not in running.log


@pytest.fixture(scope="module")
def unsplit(long_model):
    return LocalReplica(long_model, kv_cache_tokens=16384)


def prompt(seed, tokens=1000):
    return [100 + (seed * 7919 + index * index) % 9000 for index in range(tokens)]


def ask(server, prompt, model=None, tokens=TOKENS):
    """The answer's logprobs, and how many of the prompt's tokens were cached."""
    options = {"max_tokens": tokens, "seed": 1, "logprobs": 0, "extra_body": {"ignore_eos": True}}
    reply = server.client.completions.create(model=model or server.model, prompt=prompt, **options)
    return reply.choices[0].logprobs.token_logprobs, reply.usage.prompt_tokens_details.cached_tokens


def expected(replica, prompt, tokens=TOKENS):
    return [each.chosen for each in replica.answer(prompt, max_tokens=tokens, seed=1, logprobs=0).logprobs]


def replica(server, name):
    return next(each for each in server.status()["replicas"] if each["id"] == name)


def fetched(server, name="r0"):
    return replica(server, name)["kv_tiers"].get("peer", {}).get("read_tokens", 0)


def stream_on(server, name, seeds, choices=1):
    """A prompt too short to be split, and an endless stream of it that has begun on that replica."""
    while True:
        options = {"max_tokens": 10_000, "n": choices, "seed": 1, "logprobs": 0, "extra_body": {"ignore_eos": True}}
        own, create = prompt(next(seeds), 250), server.client.completions.with_raw_response.create
        reply = create(model=server.model, prompt=own, stream=True, **options)
        if reply.headers["X-Shardline-Replica"] == name:
            return own, reply.parse()
        reply.parse().close()


def test_kv_follows_a_request_that_leaves_a_busy_replica_and_a_stream_that_is_handed_over(server, unsplit):
    server.admin.scale(2)
    own, crowd = stream_on(server, "r0", seeds := count(100), choices=24)
    with crowd:
        next(crowd)
        before = fetched(server, "r1")
        assert ask(server, own) == (expected(unsplit, own), 240)
        wait_until(lambda: fetched(server, "r1") >= before + 240)

    own, stream = stream_on(server, "r1", seeds)
    with stream:
        chunks, before = [next(stream)], fetched(server)
        server.admin.scale(1)
        wait_until(lambda: fetched(server) >= before + 240)
        chunks += islice(stream, 40)
    logprobs = [each for chunk in chunks for each in chunk.choices[0].logprobs.token_logprobs]
    assert logprobs == expected(unsplit, own, len(logprobs))
    assert server.status()["handovers"]


def test_a_long_prompt_is_read_elsewhere_and_a_short_one_is_not(server, unsplit):
    assert [(each["id"], each["role"]) for each in server.status()["replicas"]] == [("r0", "decode"), ("p0", "prefill")]
    before = fetched(server)
    for own in prompt(1), prompt(2, 100):
        assert ask(server, own) == (expected(unsplit, own), 0)
    assert ask(server, prompt(1)) == (expected(unsplit, prompt(1)), 992)
    wait_until(lambda: fetched(server) == before + 992)
    assert 'shardline_split_prompts_total{replica="p0"} 1.0' in requests.get(f"{server.url}/metrics").text


@pytest.mark.parametrize(("victim", "seed"), [(1, 3), (0, 4)], ids=["prefill", "decode"])
def test_a_request_goes_on_if_either_side_dies(server, unsplit, victim, seed):
    [reader], [dying], failovers = server.ranks(1), server.ranks(victim), server.status()["failovers"]
    reader.suspend()  # so that the prompt is still being read, however fast the machine is
    with ThreadPoolExecutor(1) as pool:
        asking = pool.submit(ask, server, prompt(seed))
        wait_until(lambda: server.status()["open_requests"])
        dying.kill()
        wait_until(lambda: server.status()["failovers"] > failovers)
        if dying != reader:
            reader.resume()
        assert asking.result()[0] == expected(unsplit, prompt(seed))
    wait_until(lambda: server.status()["replicas"][victim]["restarts"])


def test_scaling_keeps_the_prefill_replica_and_a_new_replica_starts_with_the_hot_prefix(server, unsplit):
    for _ in range(3):
        ask(server, prompt(5))
    assert server.admin.scale(2).summary == {"replicas": 2}
    assert [each["id"] for each in server.status()["replicas"]] == ["r0", "r1", "p0"]
    wait_until(lambda: fetched(server, "r1") >= 992)
    server.admin.scale(1)
    assert [each["id"] for each in server.status()["replicas"]] == ["r0", "p0"]


def test_the_split_follows_an_adapter_and_a_change_of_weights(server, long_model, tmp_path):
    server.admin.add_adapter("tuned", write_adapter(tmp_path / "adapter", long_model))
    server.admin.quantize("int8")
    assert len({each["version"] for each in server.status()["replicas"]}) == 1
    before, plain = fetched(server), ask(server, prompt(6))
    assert plain == (expected(LocalReplica(long_model, quantize="int8", kv_cache_tokens=2048), prompt(6)), 0)
    tuned = ask(server, prompt(6), "tuned")
    wait_until(lambda: fetched(server) in (2 * 992, before + 2 * 992))  # its counts may start again with the weights
    server.admin.flush_cache()
    for end in range(200, 1000, 200):  # in pieces too short to be split
        ask(server, prompt(6)[:end], "tuned", 1)
    assert tuned[0] == ask(server, prompt(6), "tuned")[0] != plain[0]
