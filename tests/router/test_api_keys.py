"""Named API keys: their file, their limits, their caches, and how they share a full server."""

import asyncio
import json
import random
from pathlib import Path

import grpc
import openai
import pytest
from tritonclient.grpc import service_pb2, service_pb2_grpc

from rig import OPTIONS, answer, status
from shardline_core.errors import SetupError
from shardline_core.messages import Output
from shardline_router import frontend
from shardline_router.api_keys import keyring
from shardline_router.api_keys.account import Account, RateLimited
from shardline_router.api_keys.file import ApiKey, parse_keys, read_keys_file
from shardline_router.fleet.shares import QueuePlaces

PINNED = Path(__file__).with_name("api_keys_v1.yaml")


def listing(**entries):
    """Each key's secret is sk-NAME."""
    return json.dumps({"keys": [{"name": name, "key": f"sk-{name}"} | fields for name, fields in entries.items()]})


@pytest.fixture
def file(tmp_path):
    return tmp_path / "keys.yaml"


@pytest.fixture
def with_keys(run, file, monkeypatch):
    def with_keys(scenario, text, **options):
        file.write_text(text)
        run(scenario, api_keys_file=str(file), **options)

    monkeypatch.setattr(keyring, "POLL_SECONDS", 0.01)
    return with_keys


def ask(rig, key, **fields):
    client = rig.client.with_options(api_key=key)
    return asyncio.create_task(client.completions.create(model="org/model", prompt="Hello", **fields))


async def served_for(rig, key, tokens=1, **fields):
    pending = ask(rig, key, **fields)
    submit = await answer(rig, *[260] * tokens)
    await pending
    return submit


async def opens(rig, key):
    async with rig.http.get("/v1/models", headers={"x-api-key": key} if key else {}) as response:
        return response.status == 200


async def until(condition):
    while not await condition():  # noqa: ASYNC110
        await asyncio.sleep(0.005)


@pytest.mark.parametrize("encoding", ["utf-8", "utf-8-sig", "utf-16"])
def test_version_1_of_the_file_reads_as_it_always_has(file, encoding):
    file.write_text(PINNED.read_text(), encoding, newline="\r\n")
    limits = {"max_open_requests": 8, "max_sequences": 64, "requests_per_minute": 600, "tokens_per_minute": 100_000}
    nightly = ApiKey(name="nightly", min_priority=10, cache="search")
    assert parse_keys(read_keys_file(file), file) == {
        "sk-search-0123": ApiKey(name="search", min_priority=0, **limits),
        "sk-nightly-old": nightly,
        "sk-nightly-new": nightly,
        "0123": ApiKey(name="digits"),
    }


@pytest.mark.parametrize(
    ("text", "words"),
    [
        ("", "it is empty"),
        ("keys:", "must be a list"),
        ("version: 2\nkeys: []", "only version 1"),
        ("keys:\n- name: a\n  key: 'SECRET", "line 3: it is not valid YAML"),
        ("keys:\n- name: a\n  key: *SECRET", "line 3: it is not valid YAML"),
        ("keys:\n- name: a\n  key: #SECRET", "line 3: key has no value"),
        ("keys:\n- name: a\n  key: null", "has no key"),
        ("keys:\n- name: a\n  key: ${SECRET}", "not expanded"),
        ("keys:\n- SECRET: a", "line 2: the field is unknown"),
        ("keys:\n- {name: a, key: SECRET, token_per_minute: 5}", "like tokens_per_minute"),
        ("keys:\n- {name: a, key: b, max_sequences: SECRET}", "whole number above 0"),
        ("keys:\n- {name: a, key: SECRET}\n- {name: b, key: SECRET}", "line 3: an earlier entry has this key"),
        ("keys:\n- {name: a, key: SECRET}\n- {name: a, key: b}", "has this name"),
        ("keys:\n- name: a\n  key: SECRET\n  name: b", "line 4: name is there twice"),
        ("[" * 5000, "nested too deeply"),
    ],
    ids=lambda value: value[:30],
)
def test_a_mistake_in_the_file_is_named_without_any_of_its_text(file, text, words):
    with pytest.raises(SetupError, match=words) as caught:
        parse_keys(text, file)
    assert "SECRET" not in str(caught.value)


def test_the_file_is_followed_however_it_changes_and_a_broken_one_changes_nothing(with_keys, file, caplog):
    async def scenario(rig):
        async def fault():
            return (await status(rig))["keys_file_fault"]

        async def only(key):
            await until(lambda: opens(rig, key))
            assert [each for each in ("", "sk-a", "sk-b", "sk-c") if await opens(rig, each)] == [key]
            assert not await fault()

        await only("sk-a")
        other = file.with_name("other")
        other.write_text(listing(b={}))
        other.rename(file)
        await only("sk-b")
        other.write_text(listing(c={}))
        (link := file.with_name("link")).symlink_to(other)
        link.rename(file)
        await only("sk-c")
        whole = "keys:\n- name: d\n  key: sk-d-long\n"
        for damage in lambda: file.write_text(whole[:-5]), lambda: file.write_text("keys: [{key: sk-d"), file.unlink:
            file.write_text(whole)
            while await fault() or not await opens(rig, "sk-d-long"):
                pass
            damage()
            await until(fault)
            assert await opens(rig, "sk-d-long") and not await opens(rig, "sk-d-")
        file.write_text("keys: []")
        while await opens(rig, "sk-d-long"):
            pass
        assert not await opens(rig, "")

    with_keys(scenario, listing(a={}), api_key=None)
    assert "The keys stay as they were" in caplog.text and "sk-d" not in caplog.text


def test_no_salt_reaches_another_keys_cache(with_keys, run):
    async def scenario(rig):
        async def salt(key, asked=""):
            return (await served_for(rig, key, extra_body={"cache_salt": asked} if asked else {})).cache_salt

        own = await salt("sk-a")
        assert own == await salt("sk-friend") != await salt("sk-a", "x")
        assert own not in [await salt(key, asked) for key in ("sk-b", OPTIONS.api_key) for asked in ("", "a", own)]

    async def without_a_file(rig):
        assert (await served_for(rig, OPTIONS.api_key, extra_body={"cache_salt": "x"})).cache_salt == "x"

    with_keys(scenario, listing(a={}, b={}, friend={"cache": "a"}))
    run(without_a_file)


def test_a_keys_limits_bind_it_alone_and_its_use_is_counted_and_logged(with_keys, caplog):
    async def scenario(rig):
        submit = await served_for(rig, "sk-tokens", tokens=11, extra_body={"priority": -5})
        assert (submit.key, submit.priority) == ("tokens", 2)
        await served_for(rig, "sk-rate")
        held = [ask(rig, "sk-open"), ask(rig, "sk-wide")]
        submits = await rig.replica.take(2)
        for name, seconds in ("tokens", 720), ("rate", 60), ("open", 1), ("wide", 1):
            with pytest.raises(openai.RateLimitError, match=f"'{name}' has reached") as caught:
                await ask(rig, f"sk-{name}")
            assert seconds - 60 < int(caught.value.response.headers["Retry-After"]) <= seconds
        with pytest.raises(openai.BadRequestError, match="may hold 1"):
            await ask(rig, "sk-wide", n=2)
        assert (await served_for(rig, OPTIONS.api_key)).key == "default"
        rig.replica.send(*(Output(each.id, [260], finish="length") for each in submits))
        await asyncio.gather(*held)
        await served_for(rig, "sk-wide")
        async with rig.http.get("/metrics", headers={"x-api-key": "sk-rate"}) as response:
            lines = (await response.text()).splitlines()
        assert 'shardline_key_generated_tokens_total{key="tokens"} 11.0' in lines
        assert 'shardline_key_prompt_tokens_total{key="wide"} 2.0' in lines
        assert 'shardline_key_requests_total{key="rate",status="429"} 1.0' in lines
        assert 'shardline_key_sequences{key="wide"} 0.0' in lines

    tokens, rate = {"tokens_per_minute": 1, "min_priority": 2}, {"requests_per_minute": 1}
    with_keys(scenario, listing(tokens=tokens, rate=rate, open={"max_open_requests": 1}, wide={"max_sequences": 1}))
    assert "for the key rate" in caplog.text and "sk-" not in caplog.text


def test_retry_after_is_the_first_whole_second_at_which_a_request_passes():
    chance = random.Random(0)
    account, now = Account(ApiKey(name="a", requests_per_minute=7, tokens_per_minute=500)), 0.0
    for passed in range(1, 300):
        now += chance.random()
        try:
            account.open_request(0, now)
        except RateLimited as refusal:
            now += refusal.retry_seconds
            with pytest.raises(RateLimited):
                account.open_request(0, now - 1)
            account.open_request(0, now)
        account.charge(chance.randrange(120), now)
        assert passed <= 7 + now * 7 / 60


def test_grpc_knows_the_keys_and_a_stream_ends_once_its_key_is_removed(with_keys, file):
    async def scenario(rig):
        prompt = {"name": "text_input", "datatype": "BYTES", "shape": [1], "contents": {"bytes_contents": [b"Hello"]}}
        request, key = service_pb2.ModelInferRequest(inputs=[prompt]), (("x-api-key", "sk-a"),)
        async with grpc.aio.insecure_channel(rig.grpc_address) as channel:
            stub = service_pb2_grpc.GRPCInferenceServiceStub(channel)
            stream = stub.ModelStreamInfer(metadata=key)
            await stream.write(request)
            assert (await answer(rig, 260)).key == "a"
            assert not (await stream.read()).error_message
            with pytest.raises(grpc.RpcError, match="per minute") as caught:
                await stub.ModelInfer(request, metadata=key)
            assert 0 < int(caught.value.trailing_metadata()["retry-after"]) <= 60
            file.write_text(listing(b={}))
            await until(lambda: opens(rig, "sk-b"))
            await stream.write(request)
            assert await stream.code() == grpc.StatusCode.UNAUTHENTICATED

    with_keys(scenario, listing(a={"requests_per_minute": 1}), grpc=True)


def test_a_key_or_a_request_that_fills_the_queue_shuts_no_other_out(with_keys):
    async def scenario(rig):
        held = [ask(rig, "sk-a", n=10)]
        await rig.replica.take(10)
        with pytest.raises(openai.RateLimitError):
            await ask(rig, "sk-a", n=10)
        await served_for(rig, "sk-a")
        held += [ask(rig, "sk-b") for _ in range(5)]
        await rig.replica.take(5)
        with pytest.raises(openai.RateLimitError):
            await ask(rig, "sk-b")
        await served_for(rig, "sk-c")
        for each in held:
            each.cancel()
        while any(key["sequences"] for key in (await status(rig))["keys"]):
            pass

    with_keys(scenario, listing(a={}, b={}, c={}), max_queue=8)


def test_a_key_that_fills_the_open_requests_and_the_bodies_shuts_no_other_out(with_keys, monkeypatch):
    async def scenario(rig):
        held = [await asyncio.open_connection(*rig.address) for _ in range(6)]
        for _, writer in held:
            writer.write(b"POST /tokenize HTTP/1.1\r\nHost: a\r\nx-api-key: sk-a\r\nContent-Length: 999999\r\n\r\n")
            writer.write(b" " * 100_000)
        while rig.router._frontend.limiter.body_bytes.total < 600_000:
            await status(rig)
        with pytest.raises(openai.RateLimitError):
            await ask(rig, "sk-a")
        await served_for(rig, "sk-b", user="a" * 100_000)

    monkeypatch.setattr(frontend, "SPARE_REQUESTS", 0)
    monkeypatch.setattr(frontend, "MAX_HELD_BODY_BYTES", 600_000)
    with_keys(scenario, listing(a={}, b={}))


def test_places_are_bounded_and_keys_that_all_want_more_come_to_hold_the_same():
    chance, places, held = random.Random(0), QueuePlaces(64), []

    def fill(key, sizes):
        while places.allows(key, size := chance.choice(sizes), 1088):
            places.resize(key, 0, size)
            held.append((key, size))
            assert places.sequences.total < 2 * 1088

    fill("a", [1])
    assert places.sequences.total == 1088
    for _ in range(3000):
        key, size = held.pop(chance.randrange(len(held)))
        places.resize(key, size, 0)
        for key in chance.sample("abc", 3):
            fill(key, [1])
    assert all(abs(count - 544) < 10 for count in places.sequences.held.values())
    for key in "defg":
        fill(key, [1, 2, 8, 128])
    assert places.allows("newcomer", 1, 1088)
