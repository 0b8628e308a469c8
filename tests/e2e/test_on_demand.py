"""Several models that share one machine's memory and cores, and start on demand."""

import contextlib
import json
import threading
import urllib.error
import urllib.request
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

import openai
import psutil
import pytest

from adapters import write_adapter
from serving import Server, alive, command_of, has_torch, wait_until
from tiny import write_model, write_servable_model

# Ray offers room for three ranks of a tiny model, with their default KV caches.
LITTLE_MEMORY = {"RAY_OVERRIDE_RESOURCES": json.dumps({"memory": 1_300_000_000})}
LARGE = {"replicas": "0:1", "kv_cache_tokens": 1 << 18}  # which leaves no room for a third model


@pytest.fixture(scope="module")
def host(long_model, tmp_path_factory):
    """`always` has a replica, and a, b and c start on demand."""
    models = [{"name": name, "model": str(long_model), "replicas": "0:1"} for name in "abc"]
    config = tmp_path_factory.mktemp("config") / "models.yaml"
    config.write_text(json.dumps({"models": [{"name": "always", "model": str(long_model)}, *models]}))
    flags = ["--scale-down-seconds", 3600, "--start-cache", config.with_name("cache")]
    with Server(f"--config={config}", *flags, env=LITTLE_MEMORY) as server:
        server.folder = config.parent
        yield server


def admin(server, route, method="POST", wait=True, **body):
    """Returns the HTTP status and the body of the answer."""
    headers = {"Authorization": f"Bearer {server.admin_key}"}
    url = f"{server.url}/admin/{route}?wait={wait}"
    try:
        with urllib.request.urlopen(
            urllib.request.Request(url, json.dumps(body).encode(), headers, method=method)
        ) as reply:
            return reply.status, json.load(reply)
    except urllib.error.HTTPError as error:
        return error.code, json.load(error)


@contextlib.contextmanager
def added(server, name, source, **settings):
    code, operation = admin(server, "models", name=name, source=str(source), **settings)
    assert code == 200, operation
    try:
        yield
    finally:
        admin(server, f"models/{name}", "DELETE", force=True, drain_seconds=0)


def models(server):
    return {each["name"]: each for each in server.status()["models"]}


def running(server):
    return {name for name, each in models(server).items() if each["replicas"]}


def rank(server, model):
    return models(server)[model]["replicas"][0]["ranks"][0]


def answer(server, model):
    options = {"max_tokens": 8, "temperature": 0, "logprobs": 0, "extra_body": {"ignore_eos": True}}
    reply = server.client.completions.create(model=model, prompt=list(range(100, 140)), **options)
    return reply.choices[0].logprobs.token_logprobs


@contextlib.contextmanager
def busy(server, model):
    """Keeps one request open, and raises at the end if it was cut off."""
    options = {"max_tokens": 8000, "stream": True, "extra_body": {"ignore_eos": True}}
    ended, began = threading.Event(), threading.Event()

    def read():
        while not ended.is_set():
            with server.client.completions.create(model=model, prompt=[1] * 40, n=16, **options) as stream:
                for _ in stream:
                    began.set()
                    if ended.is_set():
                        return

    with ThreadPoolExecutor(1) as pool:
        reading = pool.submit(read)
        try:
            wait_until(lambda: began.is_set() or reading.done())
            yield
        finally:
            ended.set()
        reading.result()


def spares(server):
    used = {each["pid"] for model in models(server).values() for one in model["replicas"] for each in one["ranks"]}
    ranks = [each for each in server.family() if "ray::RankActor" in command_of(each.pid)]
    return [each for each in ranks if alive(each) and each.pid not in used]


def test_a_first_request_starts_its_model_in_a_spare_and_the_least_recently_used_idle_one_makes_room(host):
    assert (running(host), host.health()) == ({"always"}, 200)
    waiting = spares(host)
    assert list(map(has_torch, waiting)) == [True] * 3
    expected = answer(host, "always")
    assert answer(host, "a") == expected
    assert rank(host, "a")["pid"] in [each.pid for each in waiting]
    assert answer(host, "b") == expected
    stopped = psutil.Process(rank(host, "b")["pid"])
    with busy(host, "a"):  # which started first
        assert answer(host, "c") == expected
        assert running(host) == {"always", "a", "c"}
    wait_until(lambda: not alive(stopped) and len(spares(host)) == 1)


def test_two_models_that_do_not_fit_together_take_turns_and_neither_starves(host, long_model):
    expected, served = answer(host, "always"), {"x": 0, "y": 0}

    def starts(name):
        return host.log.count(f"Starting {name} for")

    def use(name):
        while starts("x") + starts("y") < 3 or not all(served.values()):
            assert answer(host, name) == expected
            served[name] += 1

    with added(host, "x", long_model, **LARGE), added(host, "y", long_model, **LARGE), ThreadPoolExecutor(4) as pool:
        list(pool.map(use, "xxyy"))
        assert len(running(host) & {"x", "y"}) == 1
    assert sum(served.values()) > 3 * (starts("x") + starts("y"))


def test_an_idle_model_stops_and_keeps_the_changes_that_were_made_to_it(host, tiny_model, tmp_path):
    with added(host, "brief", tiny_model, replicas="0:1", scale_down_seconds=0):
        assert "brief" not in running(host)
        version = admin(host, "quantize", model="brief", scheme="int8")[1]["version"]
        adapter = {"name": "tuned", "source": str(write_adapter(tmp_path, tiny_model))}
        assert admin(host, "adapters", model="brief", **adapter)[0] == 200
        assert admin(host, "adapters", model="always", **adapter)[0] == 400
        before = answer(host, "tuned")
        wait_until(lambda: "brief" not in running(host))
        assert admin(host, "sleep", model="brief")[0] == 200
        with pytest.raises(openai.InternalServerError, match="asleep"):
            answer(host, "brief")
        assert admin(host, "wake", model="brief")[0] == 200
        assert answer(host, "tuned") == before != answer(host, "brief")
        assert (models(host)["brief"]["version"], models(host)["always"]["quantize"]) == (version, "none")


def test_a_stopped_models_weights_are_packed_ahead_of_its_first_request(host, long_model):
    def entries():
        return {each for each in (host.folder / "cache").glob("weights-*") if not each.suffix}

    with added(host, "filler", long_model):  # which leaves its room free, as packing needs
        before = entries()
    with added(host, "cold", long_model, replicas="0:1", quantize="int4-32"):
        packed = wait_until(lambda: entries() - before)
        assert "cold" not in running(host)
        assert answer(host, "cold")
        assert str(packed.pop()) in Path(f"/proc/{rank(host, 'cold')['pid']}/maps").read_text()


def test_a_model_that_cannot_start_fails_only_its_own_requests_and_can_be_given_other_weights(
    host, tiny_model, tmp_path
):
    broken = write_servable_model(tmp_path, num_hidden_layers=1)
    with added(host, "broken", broken, replicas="0:1", hf_overrides={"intermediate_size": 32}), busy(host, "always"):
        with pytest.raises(openai.InternalServerError, match="'broken' could not start"):
            answer(host, "broken")
        assert admin(host, "load", model="broken", source=str(tiny_model))[0] == 200
        assert answer(host, "broken")


def test_busy_models_share_the_cores_and_give_the_same_bits(host):
    alone, expected = rank(host, "always")["threads"], answer(host, "always")
    with busy(host, "always"):
        with busy(host, "a"):
            shares = {max(1, alone // 2), max(1, alone - alone // 2)}
            wait_until(lambda: {rank(host, name)["threads"] for name in ("always", "a")} == shares)
            assert answer(host, "always") == expected
        wait_until(lambda: rank(host, "always")["threads"] == alone)


def test_a_removal_waits_for_open_requests_and_holds_up_no_other_model(host, long_model):
    with added(host, "leaving", long_model):
        process = psutil.Process(rank(host, "leaving")["pid"])
        with busy(host, "leaving"):
            assert admin(host, "models/leaving", "DELETE", drain_seconds=0)[0] == 409
            assert answer(host, "leaving")
            _, removal = admin(host, "models/leaving", "DELETE", wait=False)
            assert admin(host, "flush-cache", model="always")[0] == 200
            assert admin(host, "flush-cache", model="leaving")[0] == 409
        wait_until(lambda: admin(host, f"operations/{removal['id']}", "GET")[1]["state"] == "done")
        wait_until(lambda: not alive(process))
        with pytest.raises(openai.NotFoundError):
            answer(host, "leaving")
    assert [
        each["kind"] for each in admin(host, "operations", "GET")[1]["operations"] if each["model"] == "leaving"
    ] == [
        "models",
        "remove-model",
        "remove-model",
    ]


@pytest.mark.parametrize(
    ("body", "status", "message"),
    [
        ({"name": "a"}, 409, "is taken"),
        ({"source": "/no/such/folder"}, 400, "/no/such/folder"),
        ({"kv_cache_tokens": 600_000}, 400, "'always' takes 0."),
        ({"hf_overrides": {"intermediate_size": 32}}, 500, "could not start"),
    ],
)
def test_an_add_that_fails_leaves_nothing(host, long_model, body, status, message):
    code, reply = admin(host, "models", **{"name": "new", "source": str(long_model)} | body)
    assert (code, message in reply["error"]["message"]) == (status, True), reply
    assert list(models(host)) == ["always", "a", "b", "c"]


def test_a_new_controller_has_the_models_that_were_added_and_removed(host, long_model):
    expected = answer(host, "always")
    assert admin(host, "models/c", "DELETE")[0] == 200
    with added(host, "kept", long_model, quantize="int8"), busy(host, "a"):
        quantized, before = answer(host, "kept"), rank(host, "a")["pid"]
        host.controller().kill()
        host.wait_for_log("The supervisor was lost")
        assert [answer(host, name) for name in ("always", "kept", "a")] == [expected, quantized, expected]
        assert list(models(host)) == ["always", "a", "b", "kept"]
        assert rank(host, "a")["pid"] == before


def test_models_take_turns_on_a_gpu(tiny_model, tmp_path):
    model = write_model(tmp_path, num_hidden_layers=1)
    flags = ["--tokenizer", tiny_model, "--max-running", 2, "--step-tokens", 8, "--kv-cache-tokens", 64]
    sources, gpu = [f"{name}={model}" for name in "ab"], {"SHARDLINE_EMULATED_GPUS": "1"}
    with Server(*sources, *flags, "--replicas", "0:1", env=gpu) as server:
        for name in "ab":
            assert server.client.completions.create(model=name, prompt=[1], max_tokens=1).usage.total_tokens == 2
            assert (running(server), rank(server, name)["device"]) == ({name}, "cuda:0")
