"""The router over real sockets, in front of scripted replicas that fail on cue."""

import asyncio
import json
import logging
import os

import openai
import pytest

from rig import OPTIONS, ScriptedReplica, answer, ask, open_stream, status, status_of
from shardline_core import wire
from shardline_core.messages import Cancel, Logprobs, Output


def test_only_live_answers_until_every_replica_is_linked(run):
    async def scenario(rig):
        late = await ScriptedReplica("r1").listen()
        rig.publish(rig.replica.state(), late.state("starting"))
        assert (await status_of(rig, "/live"), await status_of(rig, "/health")) == (200, 503)
        with pytest.raises(openai.InternalServerError, match="still loading"):
            await ask(rig)
        rig.publish(rig.replica.state(), late.state())
        await rig.router.ready()
        rig.publish(rig.replica.state(), late.state("failed"))
        assert await status_of(rig, "/health") == 200
        rig.publish(rig.replica.state("failed"), late.state("failed"))
        assert await status_of(rig, "/health") == 503
        late.server.close()

    run(scenario, "starting")


@pytest.mark.parametrize("stream", [False, True])
def test_without_failover_a_replica_lost_before_the_first_byte_gives_a_503(run, stream):
    async def scenario(rig):
        pending = ask(rig, stream=stream)
        submit = await rig.replica.commands.get()
        rig.replica.send(Output(submit.id, cached_tokens=0))
        rig.replica.writer.close()
        with pytest.raises(openai.InternalServerError) as caught:
            await pending
        assert (caught.value.status_code, caught.value.code) == (503, "replica_lost")

    run(scenario, failover_seconds=0)


@pytest.mark.parametrize("cause", ["socket", "state", "address", "garbage", "shutdown"])
def test_without_failover_a_stream_that_loses_its_replica_raises_in_the_client(run, cause):
    async def scenario(rig):
        stream, _ = await open_stream(rig)
        match cause:
            case "socket":
                rig.replica.writer.close()
            case "state":
                rig.publish(rig.replica.state("failed"))
            case "address":
                rig.replica.address = wire.Address("127.0.0.1", rig.replica.address.port, os.urandom(wire.SECRET_BYTES))
                rig.publish(rig.replica.state())
            case "garbage":
                rig.replica.writer.write(wire.encode("not a report"))
            case "shutdown":
                await rig.router.close()
        with pytest.raises(openai.APIError, match="shutting down" if cause == "shutdown" else "r0 was lost"):
            await anext(stream)

    run(scenario, failover_seconds=0)


def test_a_dropped_link_is_made_again_with_its_load_forgotten(run):
    async def scenario(rig):
        pending = ask(rig, n=3)
        for _ in range(3):
            await rig.replica.commands.get()
        rig.replica.writer.close()
        with pytest.raises(openai.InternalServerError):
            await pending
        while await status_of(rig, "/health") != 200:
            pass
        stream, _ = await open_stream(rig, n=3)
        await stream.close()

    run(scenario, failover_seconds=0)


def test_a_stop_string_cancels_the_sequence_and_later_tokens_are_not_counted(run):
    async def scenario(rig):
        pending = ask(rig, stop="he t")
        submit = await rig.replica.commands.get()
        rig.replica.send(Output(submit.id, [260, 260, 260], cached_tokens=0), Output(submit.id, [260]))
        assert await rig.replica.commands.get() == Cancel(submit.id)
        reply = await pending
        assert (reply.choices[0].text, reply.choices[0].finish_reason, reply.usage.completion_tokens) == (
            " t",
            "stop",
            2,
        )

    run(scenario)


def test_a_disconnect_cancels_a_stream_and_a_plain_request(run):
    async def scenario(rig):
        stream, submit = await open_stream(rig)
        await stream.close()
        assert await rig.replica.commands.get() == Cancel(submit.id)
        pending = ask(rig)
        submit = await rig.replica.commands.get()
        pending.cancel()
        assert await rig.replica.commands.get() == Cancel(submit.id)

    run(scenario)


def test_a_failed_choice_ends_its_request_and_no_other(run):
    async def scenario(rig):
        stream, bystander = await open_stream(rig)
        pending = ask(rig, n=2, seed=5)
        first, second = await rig.replica.commands.get(), await rig.replica.commands.get()
        assert [(each.sampling.seed, each.sampling.choice) for each in (first, second)] == [(5, 0), (5, 1)]
        rig.replica.send(Output(first.id, finish="error", error="the logits are not finite"))
        with pytest.raises(openai.InternalServerError, match="not finite"):
            await pending
        assert await rig.replica.commands.get() == Cancel(second.id)
        rig.replica.send(Output(bystander.id, [260], finish="length"))
        assert [chunk.choices[0].finish_reason async for chunk in stream] == ["length"]

    run(scenario)


def test_a_full_server_answers_429_until_a_sequence_ends(run):
    async def scenario(rig):
        with pytest.raises(openai.BadRequestError, match="at most 3"):
            await ask(rig, n=4)
        held = [await open_stream(rig) for _ in range(3)]
        with pytest.raises(openai.RateLimitError) as caught:
            await ask(rig)
        assert caught.value.response.headers["Retry-After"] == "1"
        stream, submit = held[0]
        rig.replica.send(Output(submit.id, [260], finish="length"))
        await anext(stream)
        await open_stream(rig)

    run(scenario)


def test_logprobs_are_not_rounded_and_minus_infinity_stays_a_number(run):
    async def scenario(rig):
        pending = ask(rig, logprobs=2)
        submit = await rig.replica.commands.get()
        logprobs = Logprobs(-0.1234567890123, [(260, -0.1234567890123), (30, float("-inf"))])
        rig.replica.send(Output(submit.id, [260], [logprobs], cached_tokens=0, finish="length"))
        assert (await pending).choices[0].logprobs.top_logprobs == [{" the": -0.1234567890123, ".": -9999.0}]

    run(scenario)


def test_an_event_is_one_line_even_to_splitlines(run, byte_level):
    async def scenario(rig):
        text, headers = "a\u2028b\u2029c\x85d\n", {"Authorization": f"Bearer {OPTIONS.api_key}"}
        pending = asyncio.ensure_future(
            rig.http.post("/v1/completions", json={"prompt": "a", "stream": True}, headers=headers)
        )
        submit = await rig.replica.commands.get()
        rig.replica.send(Output(submit.id, byte_level.encode(text, False), cached_tokens=0, finish="length"))
        event, _id, _, done, _ = (await (await pending).text()).splitlines()
        assert (json.loads(event.removeprefix("data: "))["choices"][0]["text"], done) == (text, "data: [DONE]")

    run(scenario)


def test_status_shows_the_reported_load_and_no_address(run):
    async def scenario(rig):
        stream, submit = await open_stream(rig)
        rig.replica.send(Output(submit.id, [260]), running=1, waiting=2, preemptions=3)
        await anext(stream)
        [replica] = (await status(rig))["replicas"]
        assert (replica["running"], replica["waiting"], replica["preemptions"], replica["linked"]) == (1, 2, 3, True)
        assert "address" not in replica

    run(scenario)


def test_each_key_opens_only_its_own_routes(run):
    async def scenario(rig):
        keys = (None, "clé", OPTIONS.api_key, OPTIONS.admin_key)
        assert [await status_of(rig, "/v1/models", key) for key in keys] == [401, 401, 200, 401]
        assert [await status_of(rig, "/admin/status", key) for key in keys] == [401, 401, 401, 200]
        assert [await status_of(rig, "/admin/unknown", key) for key in keys] == [401, 401, 401, 404]

    run(scenario)


def test_keys_stay_out_of_reprs_and_of_the_log_of_a_malformed_request(run, caplog):
    async def scenario(rig):
        reader, writer = await asyncio.open_connection(*rig.address)
        writer.write(b"GET /v1/models HTTP/1.1\r\nHost: a\r\nAuthorization: Bearer api-secret\x01\r\n\r\n")
        assert b" 400 " in await reader.readline()
        writer.close()

    with caplog.at_level(logging.DEBUG):
        run(scenario)
    assert "secret" not in caplog.text + repr(OPTIONS)


def test_every_event_has_the_usage_so_far_on_request(run):
    async def scenario(rig):
        stream, submit = await open_stream(rig, stream_options={"include_usage": True, "continuous_usage_stats": True})
        rig.replica.send(Output(submit.id, [260], finish="length"))
        assert [(len(chunk.choices), chunk.usage.completion_tokens) async for chunk in stream] == [(1, 2), (0, 2)]

    run(scenario)


def test_ignored_fields_are_listed_in_a_safe_and_short_header_and_logged_once(run, caplog, monkeypatch):
    monkeypatch.setattr("shardline_router.metrics.trace._logged_ignored", set())  # as in a new process

    async def scenario(rig):
        fields = {"zebra_crossing": 1, "é\r\nSet-Cookie: a, b": 1} | {f"{i:060}": 1 for i in range(100)}
        for stream in False, True:
            create = rig.client.completions.with_raw_response.create
            pending = asyncio.create_task(create(model="org/model", prompt="Hi", stream=stream, extra_body=fields))
            await answer(rig, 260)
            header = (await pending).headers["X-Shardline-Ignored"]
            assert header.startswith("zebra_crossing, %C3%A9%0D%0ASet-Cookie:%20a%2C%20b, 000")
            assert header.endswith(", ...") and len(header) <= 1024

    run(scenario)
    assert caplog.text.count("zebra_crossing") == 1
