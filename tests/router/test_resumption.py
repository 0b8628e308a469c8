"""A stream that is sent again with Last-Event-ID goes on after that event, on any router."""

import asyncio
import json
from collections import defaultdict
from contextlib import asynccontextmanager
from random import Random

import pytest
from msgspec.structs import replace

from reciting import CITY, KEY, MODEL
from replicas import LocalReplica
from rig import OPTIONS
from shardline import Client, ClientError
from shardline_core.messages import Output
from shardline_core.tokenizer.tokenizer import Tokenizer
from shardline_router.protocols import replies
from tiny import write_servable_model

CHAT, TEXT, RESPONSES, MESSAGES = "/v1/chat/completions", "/v1/completions", "/v1/responses", "/v1/messages"
FUNCTION = {"name": "get_weather", "parameters": CITY}
USAGE = {"stream_options": {"include_usage": True}}


def user(text):
    return [{"role": "user", "content": text}]


RECITED = {
    "a chat with reasoning and a call": (
        CHAT,
        {"messages": user("Weather?"), "tools": [{"type": "function", "function": FUNCTION}], **USAGE},
    ),
    "a chat with a stop string": (CHAT, {"messages": user("Hi"), "stop": ["my foe", "y friend"], "logprobs": True}),
    "a response": (RESPONSES, {"input": "Weather?", "tools": [{"type": "function", **FUNCTION}]}),
    "a response with logprobs": (RESPONSES, {"input": "Hi", "include": ["message.output_text.logprobs"]}),
    "a message": (
        MESSAGES,
        {"messages": user("Weather?"), "max_tokens": 99, "tools": [{"name": "get_weather", "input_schema": CITY}]},
    ),
}
SAMPLED = {
    "choices": (CHAT, {"messages": user("Hi"), "n": 3, "max_tokens": 6, "logprobs": True, "presence_penalty": 1}),
    "a grammar": (CHAT, {"messages": user("Hi"), "n": 2, "structured_outputs": {"regex": "[a-zé]{3,9} (yes|no)"}}),
    "equal prompts": (TEXT, {"prompt": ["Hi", "Hi"], "max_tokens": 8, "stop": ["e", "a t"], "echo": True, **USAGE}),
    "a scored prompt": (TEXT, {"prompt": "Hi there", "n": 2, "max_tokens": 3, "echo": True, "logprobs": 1}),
    "no tokens": (TEXT, {"prompt": "Hi", "n": 2, "max_tokens": 0, "echo": True}),
    "many choices": (TEXT, {"prompt": "Hi", "n": 17, "max_tokens": 2}),
}
VARYING = {"prompt_tokens_details", "input_tokens_details", "completion_tokens_details", "completed_at"}
VARYING |= {"input_tokens", "cache_read_input_tokens"}  # what was cached or drafted, and the clock


@pytest.fixture(scope="module")
def sampler(tmp_path_factory):
    """Options for a rig whose model is random."""
    folder = write_servable_model(tmp_path_factory.mktemp("random"))
    return {"reciter": (None, LocalReplica(folder), Tokenizer.load(folder, [])), "max_queue": 32, "context": 64}


def send(rig, path, body, last=None, headers=KEY):
    return rig.http.post(
        path, json={"stream": True} | body, headers=headers | ({"Last-Event-ID": last} if last else {})
    )


def parse(text):
    """Each event's id and data."""

    def steady(fields):
        return {name: value for name, value in fields.items() if name not in VARYING}

    blocks = [dict(line.split(": ", 1) for line in block.splitlines()) for block in text.split("\n\n")]
    return [(each["id"], json.loads(each["data"], object_hook=steady)) for each in blocks if "id" in each]


async def read(rig, path, body, last=None):
    async with send(rig, path, body, last) as response:
        text = await response.text()
        assert response.status == 200, text
    events = parse(text)
    assert text.count("data: {") == len(events)
    assert text.endswith("data: [DONE]\n\n") == (path in (CHAT, TEXT))
    return events


async def refusal(rig, path, body, last):
    async with send(rig, path, body, last) as response:
        return response.status, (await response.json())["error"]["code"]


def by_choice(events):
    """The choices of two runs may take turns differently."""
    choices = defaultdict(list)
    for _, data in events:
        choices[data["choices"][0]["index"] if data.get("choices") else None].append(data)
    return choices


def tokens_of(events):
    tokens = defaultdict(list)
    for choice in (choice for _, data in events for choice in data["choices"]):
        tokens[choice["index"]] += choice.get("token_ids", [])
    return [tokens[index] for index in range(max(tokens) + 1)]


@pytest.mark.parametrize(("path", "body"), RECITED.values(), ids=RECITED)
def test_another_router_sends_exactly_the_events_after_any_one(recite, path, body):
    events = recite(lambda rig: read(rig, path, body))

    async def resume(rig):
        for index, (last, _) in enumerate(events, 1):
            assert await read(rig, path, dict(reversed(body.items())), last) == events[index:]

    assert len({last for last, _ in events}) == len(events) > 4
    recite(resume)


@pytest.mark.parametrize("server_seed", [None, 7])
@pytest.mark.parametrize(("path", "body"), SAMPLED.values(), ids=SAMPLED)
def test_an_unseeded_stream_can_break_again_and_again_with_or_without_its_tokens(
    recite, sampler, path, body, server_seed
):
    body, random = body | {"return_token_ids": True}, Random(0)

    async def scenario(rig):
        whole = await read(rig, path, body)
        for keeps in False, True:
            events = whole[:1]
            while rest := await read(
                rig, path, body | ({"resume_token_ids": tokens_of(events)} if keeps else {}), events[-1][0]
            ):
                events += rest[: random.randint(1, 1 + len(whole) // 8)]
            assert by_choice(events) == by_choice(whole)

    recite(scenario, seed=server_seed, **sampler)


def test_kept_tokens_go_on_where_replicas_would_not_repeat_themselves(run):
    body = {"prompt": "Hi", "max_tokens": 3, "return_token_ids": True}

    async def answer(rig, pending, *tokens):
        task, submit = asyncio.ensure_future(pending), await rig.replica.commands.get()
        rig.replica.send(*(Output(submit.id, [each]) for each in tokens[:-1]))
        rig.replica.send(Output(submit.id, [tokens[-1]], finish="length"))
        return await task, submit

    async def scenario(rig):
        events, first = await answer(rig, read(rig, TEXT, body), 260, 261, 262)
        last = events[1][0]
        rest, again = await answer(rig, read(rig, TEXT, body | {"resume_token_ids": [[260, 261]]}, last), 262)
        assert (rest, again.generated, again.sampling) == (events[2:], [260, 261], first.sampling)
        assert (await answer(rig, refusal(rig, TEXT, body, last), 260, 263, 262))[0] == (409, "stream_diverged")
        assert (await answer(rig, refusal(rig, TEXT, body, last), 260))[0] == (409, "stream_diverged")

    run(scenario)


def test_a_bad_or_foreign_id_is_refused(recite, served, tmp_path):
    (keys := tmp_path / "keys.yaml").write_text("keys: [{name: other, key: another-secret-key}]")
    body = {"messages": user("Hi"), "max_tokens": 9}

    async def scenario(rig):
        last = (await read(rig, CHAT, body))[2][0]
        head, sent, _, part, marks, check = last.split(".")
        nonsense = ["1", "é" * 50, last[1:], f"B{last[1:]}", last + ".", f"{head}.{sent}.1.{part}.{marks}.{check}"]
        nonsense += [f"{head}.1.0.1.{each}.0" for each in ("4,4", "z", "zAAAA", "-", "9" * 5000)]
        for each in nonsense:
            assert await refusal(rig, CHAT, body, each) == (400, "invalid_event_id"), each
        for change in {"messages": user("Ho")}, {"n": 2}, {"seed": 1}, {"top_k": 5}, {"stop": "x"}, {"stream": False}:
            assert await refusal(rig, CHAT, body | change, last) == (400, "invalid_event_id"), change
        for path, other, headers in [
            (MESSAGES, body, KEY),
            (CHAT, body, {"Authorization": "Bearer another-secret-key"}),
            ("/v2/models/ensemble/generate_stream", {"text_input": "Hi"}, KEY),
        ]:
            async with send(rig, path, other, last, headers) as response:
                assert (response.status, "Last-Event-ID" in await response.text()) == (400, True)
        for place in f"{part}.2", f"{part}.400", f"5.{marks}":
            assert await refusal(rig, CHAT, body, f"{head}.{sent}.0.{place}.{check}") == (409, "stream_diverged")
        assert await refusal(rig, CHAT, body | {"resume_token_ids": [[5, 6]]}, last) == (409, "stream_diverged")
        for tokens, header in ([[5, 6, 7]], last), ([[5], [5]], last), ([[-1]], last), ([[10**9]], last), ([[5]], None):
            assert await refusal(rig, CHAT, body | {"resume_token_ids": tokens}, header) == (400, "invalid_value")
        await rig.controller.relist(replace(rig.fleet.model, version="v2"))
        assert await refusal(rig, CHAT, body, last) == (409, "weights_changed")
        assert not rig.fleet.dispatcher.requests

    recite(scenario, api_keys_file=str(keys))


def test_a_resumed_response_is_stored_once_under_its_first_id(recite):
    async def scenario(rig):
        events = await read(rig, RESPONSES, body := {"input": "Hi"})
        *_, (_, ended) = await read(rig, RESPONSES, body, events[0][0])
        assert ended["response"]["store"]
        stored = await rig.client.responses.retrieve(events[0][1]["response"]["id"])
        assert stored.output_text == "Hello there, my friend."

    recite(scenario)


def test_pings_are_not_repeated_and_keep_the_numbers_in_order(run, monkeypatch):
    monkeypatch.setattr(replies, "PING_SECONDS", 0.01)

    async def pinged(rig, last=None):
        """Some pings come before the first token, and some after it."""
        async with send(rig, RESPONSES, {"input": "Hi", "store": False}, last) as response:
            submit, text = await rig.replica.commands.get(), b""
            for output in Output(submit.id, [260]), Output(submit.id, [261], finish="stop"):
                for _ in range(3):
                    text += await response.content.readuntil(b"event: response.in_progress\n")
                rig.replica.send(output)
            return parse((text + await response.read()).decode())

    def gist(events):
        assert [data["sequence_number"] for _, data in events] == list(range(len(events)))
        return [data | {"sequence_number": 0} for _, data in events if data["type"] != "response.in_progress"]

    async def scenario(rig):
        whole = await pinged(rig)
        for index, (last, _) in enumerate(whole, 1):
            assert gist(whole[:index] + await pinged(rig, last)) == gist(whole)

        async with send(rig, TEXT, {"prompt": "Hi"}) as response:
            rig.replica.send(Output((await rig.replica.commands.get()).id, [260]))
            await response.content.readuntil(b"\nid: ")
            await response.content.readuntil(b"\n\n")
            assert [await response.content.readline() for _ in range(2)] == [b": ping\n"] * 2

    run(scenario)


def test_a_server_can_omit_the_ids(recite):
    async def scenario(rig):
        for path, body in RECITED.values():
            async with send(rig, path, body) as response:
                assert {line.partition(":")[0] for line in (await response.text()).splitlines()} <= {
                    "event",
                    "data",
                    "",
                }

    recite(scenario, omit_event_ids=True)


@asynccontextmanager
async def breaking(rig, *fates):
    """A proxy's URL. Its connections in turn get a reply's first so many bytes, or those bytes, and then all of it."""
    fates = iter(fates)

    async def relay(reader, writer):
        async def upload():
            while data := await reader.read(1 << 16):
                upstream.write(data)

        (replies, upstream), fate = await asyncio.open_connection(*rig.address), next(fates, None)
        uploading = asyncio.create_task(upload())
        reply = await replies.read()
        writer.write(fate if isinstance(fate, bytes) else reply[:fate])
        uploading.cancel(), writer.close(), upstream.close()

    async with await asyncio.start_server(relay, "127.0.0.1", 0) as server:
        yield f"http://127.0.0.1:{server.sockets[0].getsockname()[1]}"


def test_the_client_resumes_wherever_its_connection_breaks(recite, sampler):
    body = {"model": MODEL, "messages": user("Hi"), "n": 2, "seed": 1, "max_tokens": 20, "logprobs": True}
    unavailable = b"HTTP/1.1 502 Bad Gateway\r\nContent-Length: 0\r\n\r\n"

    async def chunks(rig, *fates, **options):
        async with breaking(rig, *fates) as url:
            got = await asyncio.to_thread(list, Client(url, OPTIONS.api_key, **options).stream(CHAT, **body))
        assert len({(each["id"], each["created"]) for each in got}) == 1
        return by_choice((None, {"choices": each["choices"]}) for each in got)

    async def scenario(rig):
        whole, random = await chunks(rig), Random(0)
        assert "token_ids" not in repr(whole)
        assert await chunks(rig, 0, 30, 2000, unavailable, *(random.randrange(2000) for _ in range(12))) == whole
        assert rig.submits[-1].generated
        for fates, options in ([0] * 4, {}), ([2000], {"resume_seconds": 0}), ([unavailable], {}):
            with pytest.raises(ClientError):
                await chunks(rig, *fates, **options)

    recite(scenario, **sampler)
