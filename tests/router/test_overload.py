"""What the router holds is bounded, and a shutdown lets it end."""

import asyncio
import json
import socket

import openai
import pytest

from rig import OPTIONS, ask, open_stream, status, status_of
from shardline_router import generation, server
from shardline_router.api import body, door
from shardline_workers.protocol import Cancel, Output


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

    monkeypatch.setattr(server, "SPARE_REQUESTS", 0)
    run(scenario)


def test_large_bodies_share_a_budget_that_small_ones_do_not_need(run, monkeypatch):
    async def scenario(rig):
        large = [await begin_request(rig, 1 << 20, b" " * 200_000) for _ in range(2)]
        answers = [asyncio.create_task(reader.readline()) for reader, _ in large]
        assert b" 429 " in await next(asyncio.as_completed(answers))
        await open_stream(rig)

    monkeypatch.setattr(door, "MAX_HELD_BODY_BYTES", 300_000)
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

    monkeypatch.setattr(generation, "MAX_UNREAD_TOKENS", 2000)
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
