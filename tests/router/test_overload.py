"""What the router holds is bounded, and a shutdown lets it end."""

import asyncio
import gzip
import json
import socket
import threading

import openai
import pytest

from rig import OPTIONS, ask, open_stream, status, status_of
from shardline_core.messages import Cancel, Output
from shardline_router import frontend, limits
from shardline_router.fleet import request_state
from shardline_router.lanes import Lanes
from shardline_router.protocols import body


async def begin_request(rig, length, data=b""):
    """Its socket holds little, so that a reply which is not read soon backs up."""
    connection = socket.socket()
    connection.setsockopt(socket.SOL_SOCKET, socket.SO_RCVBUF, 4096)
    connection.connect(rig.address)
    reader, writer = await asyncio.open_connection(sock=connection)
    head = f"POST /v1/completions HTTP/1.1\r\nHost: a\r\nAuthorization: Bearer {OPTIONS.api_key}\r\n"
    writer.write(f"{head}Content-Length: {length}\r\n\r\n".encode() + data)
    return reader, writer


async def until_open(rig, count):
    while (await status(rig))["open_requests"] != count:
        pass


def test_a_full_server_refuses_before_it_reads_the_body(run):
    async def scenario(rig):
        _held = [await open_stream(rig) for _ in range(3)]
        reader, _writer = await begin_request(rig, 1 << 20)
        assert b" 429 " in await reader.readline()

    run(scenario)


def test_requests_that_hold_no_sequence_are_bounded_too(run, monkeypatch):
    async def scenario(rig):
        unfinished = [await begin_request(rig, 100) for _ in range(6)]
        await until_open(rig, 6)
        with pytest.raises(openai.RateLimitError, match="6 requests are open"):
            await ask(rig)
        unfinished[0][1].close()
        await until_open(rig, 5)
        await open_stream(rig)

    monkeypatch.setattr(frontend, "SPARE_REQUESTS", 0)
    run(scenario)


def test_large_bodies_share_a_budget_that_small_ones_do_not_need(run, monkeypatch):
    async def scenario(rig):
        large = [await begin_request(rig, 1 << 20, b" " * 200_000) for _ in range(2)]
        answers = [asyncio.create_task(reader.readline()) for reader, _ in large]
        assert b" 429 " in await next(asyncio.as_completed(answers))
        await open_stream(rig)

    monkeypatch.setattr(frontend, "MAX_HELD_BODY_BYTES", 300_000)
    run(scenario)


def test_a_body_that_never_comes_is_given_up_on(run, monkeypatch):
    async def scenario(rig):
        reader, _writer = await begin_request(rig, 100)
        assert b" 408 " in await reader.readline()

    monkeypatch.setattr(body, "BODY_SECONDS", 0.05)
    run(scenario)


def test_a_reader_that_falls_far_behind_is_cut_off_and_holds_up_no_other(run, monkeypatch):
    async def scenario(rig):
        stream, other = await open_stream(rig)
        data = json.dumps({"prompt": "a", "stream": True}).encode()
        reader, _writer = await begin_request(rig, len(data), data)
        slow = await rig.replica.commands.get()
        while rig.replica.commands.empty():
            rig.replica.send(*[Output(slow.id, [260])] * 500, Output(other.id, [260]))
            assert (await anext(stream)).choices[0].text == " the"
        assert await rig.replica.commands.get() == Cancel(slow.id)
        while b"slow_reader" not in (line := await reader.readline()):
            assert line

    monkeypatch.setattr(request_state, "MAX_UNREAD_TOKENS", 2000)
    run(scenario)


def test_a_drain_refuses_new_requests_and_ends_with_the_last_open_one(run):
    async def scenario(rig):
        stream, submit = await open_stream(rig)
        draining = asyncio.create_task(rig.router.drain(600))
        assert (await status_of(rig, "/health"), await status_of(rig, "/live")) == (503, 200)
        with pytest.raises(openai.InternalServerError, match="shutting down"):
            await ask(rig)
        assert not draining.done()
        rig.replica.send(Output(submit.id, [260], finish="length"))
        assert [chunk.choices[0].finish_reason async for chunk in stream] == ["length"]
        await draining

    run(scenario)


def test_a_drain_has_a_deadline(run):
    async def scenario(rig):
        _held = await open_stream(rig)
        await rig.router.drain(0.01)
        assert (await status(rig))["open_requests"] == 1

    run(scenario)


HEALTH = b"GET /health HTTP/1.1\r\nHost: a\r\n\r\n"


async def connect(rig, used=False):
    reader, writer = await asyncio.open_connection(*rig.address)
    if used:
        await check_health(reader, writer)
    return reader, writer


async def check_health(reader, writer):
    writer.write(HEALTH)
    assert b" 200 " in await reader.readuntil(b"}")


def test_headers_have_a_deadline_that_spares_streams_and_connections_kept_alive(run, monkeypatch):
    async def scenario(rig):
        stream, submit = await open_stream(rig)
        kept, reused = await connect(rig, used=True), await connect(rig, used=True)
        monkeypatch.setattr(limits, "HEADER_SECONDS", 0.05)
        silent, partial = await connect(rig), await connect(rig)
        for _, writer in partial, reused:
            writer.write(HEALTH[:-2])
        assert [await reader.read() for reader, _ in (silent, partial, reused)] == [b""] * 3
        monkeypatch.undo()
        await check_health(*kept)
        rig.replica.send(Output(submit.id, [260], finish="length"))
        assert (await anext(stream)).choices[0].finish_reason == "length"

    run(scenario)


def test_a_flood_of_silent_connections_closes_its_own_oldest(run, monkeypatch):
    async def scenario(rig):
        kept = await connect(rig, used=True)
        silent = [await connect(rig) for _ in range(10)]
        assert [await reader.read() for reader, _ in silent[:7]] == [b""] * 7
        await check_health(*kept)
        await check_health(*silent[-1])

    monkeypatch.setattr(limits, "MAX_IDLE_CONNECTIONS", 4)
    monkeypatch.setattr(limits, "HEADER_SECONDS", 600)
    run(scenario)


def test_a_compressed_body_is_read_whole_or_refused(run):
    async def scenario(rig):
        async def post(data):
            headers = {"Authorization": f"Bearer {OPTIONS.api_key}", "Content-Encoding": "gzip"}
            async with rig.http.post("/detokenize", data=data, headers=headers) as response:
                return response.status, await response.text()

        whole = gzip.compress(json.dumps({"tokens": [260] * 100_000}).encode())
        assert await post(whole) == (200, '{"prompt":"%s"}' % (" the" * 100_000))
        assert [(await post(data))[0] for data in (whole[:-1], whole + b"x")] == [400, 400]
        assert (await post(gzip.compress(b" " * (limits.MAX_BODY_BYTES + 1), 1)))[0] == 413

    run(scenario)


def test_large_bodies_hold_up_no_smaller_one_and_no_other_keys_even_if_their_clients_leave():
    async def scenario():
        lanes, release = Lanes(), threading.Event()
        stuck = []
        for _ in range(8):
            stuck.append(asyncio.create_task(lanes.run("a", 16 << 20, release.wait)))
            await asyncio.sleep(0)
            stuck[-1].cancel()
        try:
            async with asyncio.timeout(60):
                assert await lanes.run("a", 10_000, lambda: "small") == "small"
                assert await lanes.run("b", 16 << 20, lambda: "large") == "large"
        finally:
            release.set()
            lanes.close()

    asyncio.run(scenario())
