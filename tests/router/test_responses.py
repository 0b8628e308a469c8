"""The Responses API, on a real engine whose model recites its replies."""

import asyncio
import json
from itertools import groupby, pairwise

import aiohttp
import openai
import pydantic
import pytest
from hypothesis import given, settings
from hypothesis import strategies as st
from openai.types.responses import Response, ResponseItem, ResponseStreamEvent

from reciting import CITY, KEY, PATCH, REPORT, events_of, next_event, post, stream
from rig import OPTIONS
from shardline_core.messages import Output
from shardline_router.protocols import replies
from shardline_router.protocols.responses.tools import FreeText

PATH = "/v1/responses"
WEATHER = {"type": "function", "name": "get_weather", "parameters": CITY}
MAPS = {"type": "namespace", "name": "maps", "description": "About places.", "tools": [WEATHER | {"name": "find"}]}
EVENT = pydantic.TypeAdapter(ResponseStreamEvent)


def user(text):
    return {"role": "user", "content": text}


def result(item, output):
    return {"type": f"{item['type']}_output", "call_id": item["call_id"], "output": output}


def checked(events):
    """The kinds of the events, with runs merged, once the SDK's types and the deltas agree with them."""
    assert [event["sequence_number"] for event in events] == list(range(len(events)))
    sums = {}
    for event in events:
        EVENT.validate_python(event)
        if event["type"].endswith(".delta"):
            sums[event["item_id"]] = sums.get(event["item_id"], "") + event["delta"]
        elif whole := [event[key] for key in ("text", "arguments", "input") if key in event]:
            assert whole == [sums.get(event["item_id"], "")]
    if events[-1]["type"] != "response.failed":
        done = [event["item"] for event in events if event["type"] == "response.output_item.done"]
        assert done == events[-1]["response"]["output"]
    return [kind.removeprefix("response.") for kind, _ in groupby(event["type"] for event in events)]


def item_events(kind, parts=False):
    inner = [f"{kind}.delta", f"{kind}.done"]
    return [
        "output_item.added",
        *(["content_part.added", *inner, "content_part.done"] if parts else inner),
        "output_item.done",
    ]


def without_ids(output):
    return [{key: value for key, value in item.items() if key != "id"} for item in output]


def test_a_stream_has_every_event_in_order_and_adds_up_to_the_plain_response(recite):
    function, tools = item_events("function_call_arguments"), [WEATHER, MAPS, {"type": "custom", "name": "apply_patch"}]
    expected = {
        "Weather?": item_events("reasoning_text", True) + function,
        "Both?": item_events("output_text", True) + function + function,
        "By patch:": item_events("custom_tool_call_input"),
    }

    async def scenario(rig):
        outputs = []
        for cue, kinds in expected.items():
            events = await stream(rig, PATH, input=cue, tools=tools, seed=1)
            assert checked(events) == ["created", "in_progress", *kinds, "completed"]
            _, plain, _ = await post(rig, PATH, input=cue, tools=tools, seed=1)
            assert without_ids(plain["output"]) == without_ids(events[-1]["response"]["output"])
            usage = Response.model_validate(plain).usage
            assert 0 < usage.input_tokens - usage.input_tokens_details.cached_tokens <= 16
            assert (usage.output_tokens_details.reasoning_tokens > 0) == (cue == "Weather?")
            outputs.append(plain["output"][-1])
        assert [(each["name"], each.get("namespace")) for each in outputs[:2]] == [
            ("get_weather", None),
            ("find", "maps"),
        ]
        assert (outputs[2]["type"], outputs[2]["input"]) == ("custom_tool_call", PATCH)

    recite(scenario)


def test_a_reply_that_is_cut_short_is_incomplete_and_has_its_logprobs(recite):
    async def scenario(rig):
        events = await stream(rig, PATH, input="Hi", max_output_tokens=2, top_logprobs=1)
        assert checked(events)[-1] == "incomplete"
        response = events[-1]["response"]
        [item] = response["output"]
        assert (response["incomplete_details"], item["status"]) == ({"reason": "max_output_tokens"}, "incomplete")
        scored = [each["token"] for event in events if "delta" in event for each in event["logprobs"]]
        assert (
            scored
            == [each["top_logprobs"][0]["token"] for each in item["content"][0]["logprobs"]]
            == ["Hello", " there"]
        )

    recite(scenario)


def test_items_that_are_sent_back_extend_the_prompt_in_whichever_form_they_come(recite):
    async def scenario(rig):
        asked = {"instructions": "Be brief.", "tools": [WEATHER], "include": ["reasoning.encrypted_content"]}
        _, first, _ = await post(rig, PATH, input="Weather?", **asked)
        thought, call = first["output"]
        answer, packed = result(call, "17 degrees"), thought | {"content": None}
        references = [{"type": "item_reference", "id": thought["id"]}, {"id": call["id"]}]
        for body in (
            {"input": [user("Weather?"), thought, call, answer]},
            {"input": [user([{"type": "input_text", "text": "Weather?"}]), packed, call, answer]},
            {"input": [user("Weather?"), *references, answer]},
            {"input": [answer], "previous_response_id": first["id"]},
        ):
            _, second, _ = await post(rig, PATH, **body, **asked)
            assert json.loads(second["output"][-1]["content"][0]["text"]) == REPORT
            _, counted, _ = await post(rig, f"{PATH}/input_tokens", **body, **asked)
            assert counted["input_tokens"] == second["usage"]["input_tokens"]
        before, *after = rig.prompts()
        assert len(set(after)) == 1
        assert after[0].startswith(before + "<think>\nI need a tool.")

    recite(scenario)


def test_tools_that_come_later_leave_the_earlier_prompt_as_it_was(recite):
    search = {"type": "tool_search", "execution": "client", "parameters": {"type": "object"}}
    tools = [WEATHER, search, WEATHER | {"name": "hidden_tool", "defer_loading": True}, {"type": "web_search"}]

    async def scenario(rig):
        items = [user("Search!")]
        _, first, ignored = await post(rig, PATH, input=items, tools=tools, client_metadata={}, novelty=1)
        assert set(ignored) == {"tools.web_search", "client_metadata", "novelty"}
        [call] = Response.model_validate(first).output
        assert (call.type, call.arguments) == ("tool_search_call", {"query": "maps"})
        items += [*first["output"], {"type": "tool_search_output", "call_id": call.call_id, "tools": [MAPS]}]
        items += [{"type": "additional_tools", "role": "developer", "tools": [WEATHER | {"name": "extra_tool"}]}]
        items += [{"type": "agent_message", "author": "/root", "content": [{"type": "input_text", "text": "Both?"}]}]
        _, second, _ = await post(rig, PATH, input=items, tools=tools)
        assert second["output"][-1]["namespace"] == "maps"
        before, after = rig.prompts()
        assert after.startswith(before)
        assert [word in after for word in ("maps__find", "extra_tool", "/root", "hidden_tool", "web_search")] == [
            True
        ] * 3 + [False] * 2

    recite(scenario)


def test_a_custom_tool_follows_its_regex_and_a_format_its_schema(recite):
    async def scenario(rig):
        tool = {
            "type": "custom",
            "name": "pin",
            "format": {"type": "grammar", "syntax": "regex", "definition": r"\d{4}"},
        }
        _, reply, _ = await post(
            rig, PATH, input="Hi", tools=[tool], tool_choice={"type": "custom", "name": "pin"}, seed=0
        )
        assert len(pin := reply["output"][-1]["input"]) == 4
        assert pin.isdigit()
        form = {"type": "json_schema", "name": "n", "schema": {"enum": ["yes", "no"]}}
        assert (
            await rig.client.responses.create(input="Hi", text={"format": form}, extra_body={"seed": 0})
        ).output_text.strip() in ('"yes"', '"no"')

    recite(scenario)


@settings(derandomize=True, database=None, deadline=None)
@given(st.text(), st.booleans(), st.integers(1, 7))
def test_a_custom_tools_text_is_decoded_however_it_is_split(text, escaped, size):
    arguments, decoder = json.dumps({"input": text}, ensure_ascii=escaped), FreeText()
    pieces = [decoder.feed(arguments[start : start + size]) for start in range(0, len(arguments), size)]
    assert ("".join(pieces), decoder.feed("", last=True)) == (text, "")


@pytest.mark.parametrize("agent", [False, True])
def test_truncation_drops_old_turns_in_steps_so_that_most_prompts_extend_the_last(recite, agent):
    async def scenario(rig):
        items = [user("The task.")]
        for turn in range(40):
            if agent:
                call = {"type": "function_call", "call_id": str(turn), "name": "f", "arguments": "{}"}
                items += [call, result(call, f"Step {turn} is done.")]
            else:
                items += [{"role": "assistant", "content": "I see what you mean by it."}, user(f"Step {turn} is done.")]
            status, *_ = await post(
                rig, PATH, input=items, instructions="Rules.", truncation="auto", max_output_tokens=1
            )
            assert status == 200
        prompts = rig.prompts()
        assert 1 <= sum(not after.startswith(before) for before, after in pairwise(prompts)) <= 6
        assert all("Rules." in each and f"Step {turn} " in each for turn, each in enumerate(prompts))
        assert ("The task." in prompts[-1], "Step 0 " in prompts[-1]) == (agent, False)
        _, refusal, _ = await post(rig, PATH, input=items)
        assert refusal["error"]["code"] == "context_length_exceeded"

    recite(scenario, context=600)


def test_a_stored_response_outlives_its_server_until_it_is_deleted(recite):
    async def create(rig):
        first = await rig.client.responses.create(input="One", metadata={"a": "b"})
        unstored = await rig.client.responses.create(input="One", store=False)
        return first, await rig.client.responses.create(input="Two", previous_response_id=first.id), unstored

    first, second, unstored = recite(create)

    async def read(rig):
        responses = rig.client.responses
        assert await responses.retrieve(first.id) == first
        items = [item async for item in responses.input_items.list(second.id, limit=2, order="asc")]
        assert [item.content[0].text for item in items] == ["One", first.output_text, "Two"]
        pydantic.TypeAdapter(list[ResponseItem]).validate_python([item.to_dict() for item in items])
        await responses.delete(first.id)
        for gone in first, unstored:
            for call in responses.retrieve, responses.delete, responses.input_items.list:
                with pytest.raises(openai.NotFoundError):
                    await call(gone.id)
            with pytest.raises(openai.BadRequestError, match="previous response"):
                await responses.create(input="Three", previous_response_id=gone.id)
        await responses.create(input="Three", previous_response_id=second.id)
        assert "One" in rig.prompts()[-1]

    recite(read)


def test_a_key_cannot_reach_the_responses_of_another(recite):
    async def create(rig):
        return await rig.client.with_options(api_key="another").responses.create(input="One")

    async def scenario(rig):
        assert (await rig.http.get(f"{PATH}/{theirs.id}", headers=KEY)).status == 404
        assert (await post(rig, PATH, input=[{"id": theirs.output[0].id}]))[0] == 404
        assert (await post(rig, PATH, input="Two", previous_response_id=theirs.id))[0] == 400

    theirs = recite(create, api_key="another")
    recite(scenario)


def test_a_folder_that_cannot_be_written_harms_only_storing(recite, tmp_path, caplog):
    async def scenario(rig):
        for _ in range(2):
            status, reply, ignored = await post(rig, PATH, input="Hi")
            assert (status, reply["status"], reply["store"], ignored) == (200, "completed", False, ["store"])
        assert (await rig.http.get(f"{PATH}/{reply['id']}", headers=KEY)).status == 404

    (tmp_path / "file").touch()
    recite(scenario, state_dir=str(tmp_path / "file" / "state"))
    assert caplog.text.count("Responses cannot be stored in") == 1


REFUSED = [
    ({"background": True}, "background"),
    ({"conversation": "c"}, "conversation"),
    ({"max_tokens": 5}, "max_tokens"),
    ({"input": []}, "input"),
    ({"input": [user([{"type": "input_image", "image_url": "data:,"}])]}, "input[0].content[0]"),
    ({"input": [user("a"), {"type": "compaction", "encrypted_content": "a"}]}, "input[1].type"),
    ({"input": [{"role": "tool", "content": "a"}]}, "input[0].role"),
    ({"input": [{"type": "function_call", "call_id": "a"}]}, "input[0].name"),
    ({"tools": [{"type": "function", "function": {"name": "f"}}]}, "tools[0].name"),
    ({"tools": [WEATHER | {"type": "fucntion"}]}, "tools[0].type"),
    ({"tools": [MAPS, WEATHER | {"name": "maps__find"}]}, "tools[1].name"),
    ({"tools": [{"type": "web_search"}], "tool_choice": "required"}, "tool_choice"),
    ({"tools": [WEATHER], "tool_choice": {"type": "web_search"}}, "tool_choice.type"),
    ({"tools": [WEATHER], "tool_choice": {"type": "function", "name": "f"}}, "tool_choice"),
    ({"text": {"format": {"type": "json_schema"}}}, "text.format.schema"),
]


def test_what_cannot_be_served_is_refused_by_name_and_a_websocket_is_turned_away(run):
    async def scenario(rig):
        for fields, param in REFUSED:
            status, reply, _ = await post(rig, PATH, **{"input": "Hi"} | fields)
            assert (status, reply["error"]["param"]) == (400, param)
        with pytest.raises(aiohttp.WSServerHandshakeError) as refusal:
            await rig.http.ws_connect(PATH, headers=KEY)
        assert refusal.value.status == 426

    run(scenario)


def test_a_failure_has_its_own_status_at_first_and_ends_the_stream_later(run):
    async def scenario(rig):
        for tokens in [], [260]:
            pending = asyncio.ensure_future(
                rig.http.post(PATH, json={"input": "Hi", "stream": True, "priority": 3}, headers=KEY)
            )
            submit = await rig.replica.commands.get()
            assert submit.priority == 3
            rig.replica.send(
                Output(submit.id, tokens, cached_tokens=0), Output(submit.id, [], finish="error", error="NaN")
            )
            response = await pending
            assert response.status == (200 if tokens else 500)
        events = await events_of(response)
        assert checked(events)[-2:] == ["output_text.delta", "failed"]
        assert "NaN" in events[-1]["response"]["error"]["message"]

    run(scenario)


def test_every_kind_of_stream_is_pinged_while_it_waits(run, monkeypatch):
    monkeypatch.setattr(replies, "PING_SECONDS", 0.01)
    chat = {"messages": [user("Hi")], "max_tokens": 1, "stream": True}

    async def scenario(rig):
        async def begin(path, body):
            response = await rig.http.post(path, json=body, headers=KEY)
            return response, Output((await rig.replica.commands.get()).id, [260], cached_tokens=0, finish="stop")

        response, output = await begin(PATH, {"input": "Hi", "stream": True})
        events = [await next_event(response) for _ in range(5)]
        rig.replica.send(output)
        events += await events_of(response)
        kinds = checked(events)
        assert (kinds[:3], kinds[-1]) == (["created", "in_progress", "output_item.added"], "completed")

        response, output = await begin("/v1/messages", chat)
        assert [(await next_event(response))["type"] for _ in range(3)] == ["message_start", "ping", "ping"]
        rig.replica.send(Output(output.id, [], finish="error", error="NaN"))
        assert (await events_of(response))[-1]["error"]["type"] == "api_error"

        body, key = {"text_input": "Hi", "max_tokens": 1}, {"Authorization": f"Bearer {OPTIONS.api_key}"}
        triton = asyncio.ensure_future(rig.http.post("/v2/models/ensemble/generate_stream", json=body, headers=key))
        [waiting] = await rig.replica.take(1)
        response, output = await begin("/v1/chat/completions", chat)
        assert [await response.content.readuntil(b"\n\n") for _ in range(2)] == [b": ping\n\n"] * 2
        rig.replica.send(output, Output(waiting.id, [260], finish="length"))
        assert '" the"' in await response.text()
        assert (await (await triton).text()).startswith("data: ")

    run(scenario)
