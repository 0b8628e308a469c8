"""A server with two routers on one port."""

import json
import signal
import socket
from concurrent.futures import ThreadPoolExecutor
from contextlib import ExitStack, closing
from itertools import islice
from urllib.parse import urlsplit

import httpx
import openai
import psutil
import pytest
from safetensors.torch import load_file
from tritonclient.grpc import InferenceServerClient

from balancing import OneRouter
from serving import Server, alive, shardline, wait_until
from shardline import Client
from traffic import Reader, ask

KEYS = """
keys:
  - {name: rated, key: the-rated-key-0123456789, requests_per_minute: 3}
  - {name: single, key: the-single-key-0123456789, max_open_requests: 1}
"""


@pytest.fixture(scope="module")
def server(long_model, tmp_path_factory):
    (keys := tmp_path_factory.mktemp("keys") / "keys.yaml").write_text(KEYS)
    flags = ["--routers", 2, "--replicas", 2, "--kv-cache-tokens", 1 << 17, "--seed", 0, "--grpc-port", 0]
    with Server(long_model, *flags, "--api-keys-file", keys, api_key="an-api-key") as running:
        yield running


@pytest.fixture
def both(server):
    wait_until(lambda: all(each["up"] for each in server.status()["routers"]) and not server.status()["open_requests"])
    return OneRouter(server, 1), OneRouter(server, 2)


def process_of(router):
    return psutil.Process(router.status()["routers"][router.number - 1]["pid"])


def total(metrics, name):
    return sum(value for sample, value in metrics.items() if sample.startswith(f"shardline_{name}_total"))


def test_a_prefix_that_one_router_has_placed_is_a_hit_through_the_other_and_both_count_both(server, both):
    first, second = both
    before = first.metrics()
    for index in range(4):
        assert ask(both[index % 2], index)[:2] == ask(both[1 - index % 2], index)[:2]
    for number in range(6):
        prompt = [300 + number] * 100
        usages = [each.client.completions.create(model="", prompt=prompt, max_tokens=1).usage for each in both]
        assert [each.prompt_tokens_details.cached_tokens for each in usages] == [0, 96]
    for metrics in first.metrics(), second.metrics():
        assert total(metrics, "requests") - total(before, "requests") == 20
        assert total(metrics, "generated_tokens") - total(before, "generated_tokens") == 8 * 12 + 12
    pages = [each.admin("dashboard") for each in both]
    assert (pages[0]["totals"], pages[0]["boot_id"]) == (pages[1]["totals"], pages[1]["boot_id"])
    for number in 1, 2:
        server.wait_for_log(rf"router {number}: /v1/completions 200")
    assert server.log.count("Replica r0 is ready") == 1


def test_with_one_seed_the_routers_draw_different_samples(both):
    texts = [each.client.completions.create(model="", prompt="Hi", max_tokens=16).choices[0].text for each in both]
    assert texts[0] != texts[1]


def test_a_keys_limits_hold_for_all_the_routers_together(server, both):
    def status_of(router):
        try:
            router.client.completions.create(model="", prompt="Hi", max_tokens=1)
        except openai.RateLimitError:
            return 429
        return 200

    burst = [OneRouter(server, 1 + index % 2, api_key="the-rated-key-0123456789") for index in range(12)]
    with ThreadPoolExecutor(len(burst)) as pool:
        assert sorted(pool.map(status_of, burst)) == [200] * 3 + [429] * 9

    single = [OneRouter(server, number, api_key="the-single-key-0123456789") for number in (1, 2)]
    assert [status_of(single[turn % 2]) for turn in range(20)] == [200] * 20
    with Reader(single[0], 0) as reader:
        reader.first(1)
        assert status_of(single[1]) == 429
        assert [key["open_requests"] for key in both[1].status()["keys"] if key["name"] == "single"] == [1]


def test_what_one_router_stores_the_other_has(both):
    first, second = both
    stored = first.client.responses.create(model=first.model, input="Hi", max_output_tokens=16)
    assert second.client.responses.retrieve(stored.id).output == stored.output
    line = {"custom_id": "a", "method": "POST", "url": "/v1/completions", "body": {"prompt": "Hi", "max_tokens": 2}}
    file = first.client.files.create(file=json.dumps(line).encode(), purpose="batch")
    batch = second.client.batches.create(input_file_id=file.id, endpoint="/v1/completions", completion_window="24h")
    output = wait_until(lambda: first.client.batches.retrieve(batch.id).output_file_id)
    assert json.loads(second.client.files.content(output).text)["response"]["status_code"] == 200


def test_a_pause_and_a_change_asked_of_one_router_hold_for_the_others_requests(server, both):
    first, second = both
    with Reader(OneRouter(server, 2), 0) as reader:
        reader.first(4)
        first.admin("pause?wait=true", "POST")
        assert (second.status()["paused"], first.status()["waiting_requests"]) == (True, 1)
        first.admin("resume?wait=true", "POST")
        done = first.admin("quantize?wait=true", "POST", json={"scheme": "int8"})
        assert ask(second)[0] == done["version"] == second.admin(f"operations/{done['id']}")["version"]
        [retired] = first.status()["retired"]
        assert {version for version, *_ in reader.first(len(reader) + 20)[0]} == {retired["version"]}
    wait_until(lambda: not first.status()["retired"])


def test_both_routers_requests_continue_under_a_trainers_update(server, both, long_model):
    tensors = load_file(long_model / "model.safetensors")
    with Reader(OneRouter(server, 1), 0) as one, Reader(OneRouter(server, 2), 1) as other:
        for transport in "auto", "stream":
            one.first(4), other.first(4)
            server.admin.pause()
            version = server.admin.update_weights(tensors, transport=transport, in_flight="continue").version
            server.admin.resume()
            for reader in one, other:
                while reader.first(len(reader) + 1)[0][-1][0] != version:
                    pass
            assert not server.status()["retired"]


@pytest.mark.parametrize("harm", [signal.SIGKILL, signal.SIGSTOP])
def test_a_router_that_dies_or_hangs_is_replaced_and_the_other_loses_nothing(server, both, harm):
    first, second = both
    victim, expected, before = process_of(second), ask(second)[:2], first.metrics()
    with Reader(OneRouter(server, 1), 1) as spared, Reader(OneRouter(server, 2), 2) as lost:
        lost.first(4)
        victim.send_signal(harm)
        restarts = before['shardline_router_restarts_total{router="2"}']
        while first.status()["routers"][1]["restarts"] == restarts or not first.status()["routers"][1]["up"]:
            assert ask(first)[:2] == expected
        assert not alive(victim)
        wait_until(lambda: sum(each["running"] for each in first.status()["replicas"]) == 2)
        assert first.status()["open_requests"] == 1
        disturbed = spared.first(min(len(spared) + 8, 200))
    replaced = OneRouter(server, 2)
    with Reader(OneRouter(server, 2), 1) as again:
        assert again.first(len(disturbed[0])) == disturbed
    after = replaced.metrics()
    assert all(after[name] >= value for name, value in before.items() if "shardline" in name and "_total" in name)


def test_a_job_runs_in_one_router_and_another_finishes_it_when_that_one_dies(server, both):
    first, second = both
    bodies = [{"prompt": f"Say {n}", "max_tokens": 4, "seed": n} for n in range(600)]
    lines = [json.dumps({"custom_id": str(n), "body": body}) for n, body in enumerate(bodies)]
    file = first.client.files.create(file="\n".join(lines).encode(), purpose="batch")

    def paused_midway():
        """Starts a job, and gives its id if the second router has taken it, as it nearly always does."""
        job = second.client.batches.create(input_file_id=file.id, endpoint="/v1/completions", completion_window="24h")
        taker = server.wait_for_log(rf"(router \d: )?Running the batch {job.id}")[1]
        wait_until(lambda: first.client.batches.retrieve(job.id).request_counts.completed)
        first.admin("pause?wait=true", "POST")
        if taker == "router 2: " and first.status()["waiting_requests"]:
            return job.id
        first.admin("resume?wait=true", "POST")
        wait_until(lambda: first.client.batches.retrieve(job.id).output_file_id)
        return None

    job = wait_until(paused_midway)
    process_of(second).kill()
    first.admin("resume?wait=true", "POST")
    output = wait_until(lambda: first.client.batches.retrieve(job).output_file_id)
    results = [json.loads(each) for each in first.client.files.content(output).text.splitlines()]
    assert sorted(int(each["custom_id"]) for each in results) == list(range(len(bodies)))
    for each in results[::100]:
        expected = first.client.completions.create(model="", **bodies[int(each["custom_id"])])
        assert each["response"]["body"]["choices"][0]["text"] == expected.choices[0].text
    assert server.log.count(f"Running the batch {job}") == 2


def test_the_clients_streams_outlive_their_router_with_the_same_bits(server, both):
    def stream(seed):
        body = {"prompt": "Hi", "seed": seed, "logprobs": 1, "max_tokens": 30_000, "ignore_eos": True}
        return closing(
            chunk["choices"] for chunk in Client(server.url, server.api_key).stream("/v1/completions", **body)
        )

    def generated():
        return int(total(both[0].metrics(), "generated_tokens"))

    before, streams = generated(), []
    with ExitStack() as stack:
        while not both[0].status()["routers"][1]["open_requests"]:
            chunks = stack.enter_context(stream(len(streams)))
            streams.append((chunks, [next(chunks)]))
        server.admin.pause()  # so that it is known how far any stream had come
        most = generated() - before
        process_of(both[1]).kill()
        both[0].admin("resume?wait=true", "POST")
        chunks, read = streams[-1]
        read += islice(chunks, most + 20)
    with stream(len(streams) - 1) as again:
        assert read == list(islice(again, len(read)))


def test_a_router_that_is_told_to_end_finishes_its_requests_and_gives_new_ones_to_the_other(server, both):
    leaving = process_of(both[1])
    with Reader(OneRouter(server, 2), 0) as reader:
        reader.first(4)
        leaving.terminate()
        port = urlsplit(server.url).port
        wait_until(lambda: not any(each.laddr.port == port and not each.raddr for each in leaving.net_connections()))
        assert {httpx.get(f"{server.url}/health").headers["X-Shardline-Router"] for _ in range(8)} == {"1"}
        reader.first(len(reader) + 20)
    wait_until(lambda: not alive(leaving))


def test_the_ports_are_the_servers_alone_and_a_stop_lets_every_routers_requests_end(server, both):
    port = urlsplit(server.url).port
    assert "already in use" in shardline("serve", server.model, "--routers", 2, "--port", port).stderr
    with InferenceServerClient(server.wait_for_log(r"gRPC listens on (\S+)")[1]) as client:
        assert client.is_server_ready()
    family = server.family()
    with Reader(OneRouter(server, 2), 0) as reader:
        reader.first(4)
        server.process.terminate()
        server.wait_for_log("Waiting up to 120 s for 1 open request")
        reader.first(len(reader) + 20)
    assert server.process.wait(60) == 0
    wait_until(lambda: not any(map(alive, family)))
    with pytest.raises(ConnectionRefusedError):
        socket.create_connection(("127.0.0.1", port))
