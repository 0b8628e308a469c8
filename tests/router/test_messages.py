"""Anthropic's Messages API, on a real engine whose model recites its replies."""

import json
import re
from itertools import groupby, pairwise

import anthropic
import pydantic
import pytest
from anthropic.types import Message, ModelInfo, RawMessageStreamEvent

from reciting import CITY, MODEL, REPORT, post, stream

PATH = "/v1/messages"
WEATHER = {"name": "get_weather", "input_schema": CITY}
EVENT = pydantic.TypeAdapter(RawMessageStreamEvent)


def turn(role, content):
    return {"role": role, "content": content}


def text(words):
    return {"type": "text", "text": words, "cache_control": {"type": "ephemeral"}}


def asking(words, **fields):
    return {"model": MODEL, "max_tokens": 100, "messages": [turn("user", words)]} | fields


def test_a_stream_has_every_event_in_order_and_adds_up_to_the_plain_message(recite):
    start, stop, call = "content_block_start", "content_block_stop", "input_json_delta"
    expected = {
        "Weather?": [start, "thinking_delta", "signature_delta", stop, start, call, stop],
        "Both?": [start, "text_delta", stop, start, call, stop, start, call, stop],
    }

    async def scenario(rig):
        for cue, kinds in expected.items():
            body = asking(cue, tools=[WEATHER, WEATHER | {"name": "maps__find"}])
            events = list(map(EVENT.validate_python, await stream(rig, PATH, **body)))
            seen = groupby(each.delta.type if each.type == "content_block_delta" else each.type for each in events)
            assert [kind for kind, _ in seen] == ["message_start", *kinds, "message_delta", "message_stop"]
            async with rig.anthropic.messages.stream(**body, extra_body={"seed": 1}) as reading:
                streamed = await reading.get_final_message()
            plain = Message.model_validate((await post(rig, PATH, **body, seed=1))[1])
            assert [each.to_dict() for each in plain.content] == [
                each.to_dict(exclude_none=True) for each in streamed.content
            ]
            assert (plain.stop_reason, streamed.stop_reason, plain.usage) == ("tool_use", "tool_use", streamed.usage)
            del body["max_tokens"]
            counted = (await rig.anthropic.messages.count_tokens(**body)).input_tokens
            assert (
                plain.usage.input_tokens + plain.usage.cache_read_input_tokens == counted == len(rig.submits[-1].prompt)
            )
            assert plain.usage.input_tokens <= 16

    recite(scenario)


def test_each_way_to_end_has_its_stop_reason(recite):
    async def scenario(rig):
        async def ending(words="Hi", **fields):
            message = await rig.anthropic.messages.create(**asking(words, **fields))
            return [block.text for block in message.content], message.stop_reason, message.stop_sequence

        assert await ending(max_tokens=20_000) == (["Hello there, my friend."], "end_turn", None)
        assert await ending(stop_sequences=["x", "my f"]) == (["Hello there, "], "stop_sequence", "my f")
        assert await ending(max_tokens=2) == (["Hello there"], "max_tokens", None)
        assert await ending(max_tokens=0) == ([], "max_tokens", None)
        spare = 64 - len(rig.submits[0].prompt)
        assert await ending("Hi" + " a" * (spare - 1)) == (["Hello"], "model_context_window_exceeded", None)
        for words in " a" * spare, " a" * 64 * 32:
            with pytest.raises(anthropic.BadRequestError) as refusal:
                await ending("Hi" + words)
            assert re.fullmatch(r"prompt is too long: \d+ tokens > 63 maximum", refusal.value.body["error"]["message"])

    recite(scenario, context=64)


def test_a_final_assistant_message_is_continued_and_thinking_can_be_turned_off(recite):
    async def scenario(rig):
        await post(rig, PATH, **asking("", messages=[turn("user", "Hi"), turn("assistant", [text("Well,")])]))
        await post(rig, PATH, **asking("Hi", thinking={"type": "disabled"}))
        continued, thoughtless = rig.prompts()
        assert continued.endswith("assistant\nWell,")
        assert thoughtless.endswith("</think>\n\n")

    recite(scenario)


def test_a_conversation_in_claude_codes_shape_only_ever_extends_its_prompt(recite):
    async def scenario(rig):
        tools = [{"name": "ToolSearch", "input_schema": CITY}, {"type": "web_search_20250305", "name": "web_search"}]
        tools += [WEATHER | {"defer_loading": True}]
        messages = [
            turn("user", [text("<system-reminder>Notes</system-reminder>"), text("Hi")]),
            turn("system", [text("Linux")]),
        ]
        replies = []

        async def send():
            billing = {"type": "text", "text": f"x-anthropic-billing-header: cc_version=2; cch={len(messages)};"}
            status, reply, ignored = await post(
                rig,
                f"{PATH}?beta=true",
                model=MODEL,
                max_tokens=64_000,
                system=[billing, text("You are an agent. " * 400)],
                messages=messages,
                tools=tools,
                metadata={"user_id": "a"},
                thinking={"type": "adaptive", "display": "omitted"},
                context_management={"edits": [{"type": "clear_thinking_20251015", "keep": "all"}]},
                output_config={"effort": "high"},
            )
            assert (status, set(ignored)) == (200, {"metadata", "context_management", "tools.web_search_20250305"})
            messages.append(turn("assistant", reply["content"]))
            replies.append(reply)
            return reply["content"]

        await send()
        tools.append(WEATHER | {"name": "found_later", "defer_loading": True})
        found = {
            "type": "tool_result",
            "tool_use_id": "a",
            "content": [{"type": "tool_reference", "tool_name": "get_weather"}],
        }
        messages.append(turn("assistant", [{"type": "tool_use", "id": "a", "name": "ToolSearch", "input": {}}]))
        messages += [turn("user", [found, text("Weather?")]), turn("system", "A reminder.")]
        thought, call = await send()
        assert (thought["thinking"], call["input"]) == ("", {"city": "Oslo"})
        messages.append(turn("user", [{"type": "tool_result", "tool_use_id": call["id"], "content": "17 degrees"}]))
        assert json.loads((await send())[-1]["text"]) == REPORT

        prompts = rig.prompts()
        assert all(after.startswith(before) for before, after in pairwise(prompts))
        assert ["get_weather" in prompts[0], '"get_weather"' in prompts[1], "found_later" in prompts[2]] == [
            False,
            True,
            False,
        ]
        assert "I need a tool." in prompts[2]
        for submit, reply in zip(rig.submits, replies[1:], strict=False):
            assert reply["usage"]["cache_read_input_tokens"] >= 0.9 * len(submit.prompt)

    recite(scenario)


IMAGE = {"type": "image", "source": {"type": "base64", "media_type": "image/png", "data": ""}}
REFUSED = [
    ({"max_tokens": None}, "max_tokens is required"),
    ({"stop": ["a"]}, "Did you mean stop_sequences"),
    ({"mcp_servers": [{}]}, "mcp_servers is not supported"),
    ({"messages": [turn("user", [IMAGE])]}, "messages[0].content[0] cannot be read: this model takes no images"),
    (
        {"messages": [turn("user", [{"type": "tool_result", "tool_use_id": "a", "content": [IMAGE]}])]},
        "content[0].content[0]",
    ),
    ({"messages": [turn("assistant", [{"type": "tool_result", "tool_use_id": "a"}])]}, "the role user"),
    ({"messages": [turn("tool", "a")]}, "messages[0].role"),
    ({"tools": [{"name": "f", "parameters": CITY}]}, "tools[0].input_schema is required"),
    ({"tools": [{"type": "function", "function": {"name": "f"}}]}, "OpenAI's form"),
    ({"tools": [WEATHER], "tool_choice": {"type": "tool", "name": "f"}}, "not among the tools"),
]


def test_errors_and_models_have_anthropics_shape(run):
    async def scenario(rig):
        for fields, words in REFUSED:
            status, reply, _ = await post(rig, PATH, **asking("Hi") | fields)
            assert (status, reply["type"], reply["error"]["type"]) == (400, "error", "invalid_request_error")
            assert words in reply["error"]["message"]
        for key, model, kind in (
            ("wrong", MODEL, "authentication_error"),
            (rig.client.api_key, "other", "not_found_error"),
        ):
            async with anthropic.AsyncAnthropic(base_url=rig.url, api_key=key) as client:
                with pytest.raises(anthropic.APIStatusError) as refusal:
                    await client.messages.create(**asking("Hi", model=model))
                assert refusal.value.body["error"]["type"] == kind
                assert refusal.value.request_id == refusal.value.body["request_id"]
        async with anthropic.AsyncAnthropic(base_url=rig.url, api_key=rig.client.api_key) as client:
            [model] = [ModelInfo.model_validate(each.to_dict()) async for each in client.models.list()]
        assert (model.id, model.max_input_tokens) == (MODEL, 256)

    run(scenario)
