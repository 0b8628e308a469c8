"""What becomes of fields that OpenAI's routes do not serve, and of those that other servers added."""

import asyncio
import json

import pytest

from rig import OPTIONS, answer
from shardline_core.errors import SetupError
from shardline_core.messages import Logprobs
from shardline_core.settings import ServeSettings
from shardline_router.processing.defaults import RequestDefaults
from shardline_router.protocols.openai.schema import ChatBody
from shardline_router.protocols.openai.translation import to_request
from shardline_router.protocols.validation import validate

CHAT = {"messages": [{"role": "user", "content": "Hi"}]}
WEATHER = {"name": "weather", "parameters": {"type": "object", "properties": {"city": {"type": "string"}}}}


async def post(rig, body, *tokens, **output):
    """Gives the reply, its headers and what the replica was sent. With no tokens it must be refused."""
    path = "/v1/chat/completions" if "messages" in body else "/v1/completions"
    replica = asyncio.create_task(answer(rig, *tokens, **output)) if tokens else None
    async with rig.http.post(path, json=body, headers={"Authorization": f"Bearer {OPTIONS.api_key}"}) as response:
        text = await response.text()
    assert response.status == (200 if tokens else 400), text
    if body.get("stream"):
        reply = [json.loads(line[6:]) for line in text.splitlines() if line.startswith("data: {")]
    else:
        reply = json.loads(text)
    return reply, response.headers, replica and await replica


def test_unknown_fields_and_hints_are_ignored_and_named(run):
    async def scenario(rig):
        hints = {"store": True, "verbosity": "low", "service_tier": "flex", "prompt_cache_options": {"mode": "x"}}
        body = {"messages": [{"role": "user", "content": "Hi", "cache_control": {}}], "cache_prompt": True} | hints
        body |= {"chat_id": 3, "top_a": 0, "usage": {}, "max_tokens": 4, "n_predict": 4, "stream_options": {"x": 1}}
        _, headers, _ = await post(rig, body, 260)
        others = {"cache_prompt", "chat_id", "usage", "n_predict", "stream_options.x", "messages.cache_control"}
        assert set(headers["X-Shardline-Ignored"].split(", ")) == {*hints, *others}
        assert "X-Shardline-Ignored" not in (await post(rig, CHAT, 260))[1]

    run(scenario)


def test_a_near_miss_or_an_effect_that_cannot_be_given_is_refused(run):
    slips = {"temprature": "temperature", "maxTokens": "max_tokens", "max_token": "max_tokens", "stpo": "stop"}
    slips |= {"top-p": "top_p", "Seed": "seed", "max_new_tokens": "max_tokens", "repeat_penalty": "repetition_penalty"}

    async def scenario(rig):
        for name, meant in slips.items():
            error = (await post(rig, CHAT | {name: 1}))[0]["error"]
            assert (error["code"], error["param"]) == ("unknown_parameter", name)
            assert error["message"].endswith(f"Did you mean {meant}?")
        for name, value in {"mirostat": 2, "top_a": 0.5, "use_beam_search": True, "grammar": "root ::= x"}.items():
            error = (await post(rig, CHAT | {name: value}))[0]["error"]
            assert (error["code"], error["param"]) == ("unsupported_parameter", name)
        error = (await post(rig, CHAT | {f"field{i}": 1 for i in range(300)}))[0]["error"]
        assert error["message"] == "The body has 301 fields; the limit is 256."

    run(scenario)


@pytest.mark.parametrize("strict", [False, True])
def test_strict_requests_refuses_unknown_fields_and_takes_minus_one_as_a_seed(run, strict):
    async def scenario(rig):
        seeds = {(await post(rig, CHAT | {"seed": -1}, 260))[2].sampling.seed for _ in range(2)}
        assert seeds == {2**64 - 1} if strict else len(seeds) == 2
        reply, _, _ = await post(rig, CHAT | {"chat_id": 3}, *([] if strict else [260]))
        assert reply["error"]["code"] == "unknown_parameter" if strict else reply["choices"]

    run(scenario, strict_requests=strict)


def test_minus_one_tokens_is_all_that_the_context_leaves(run):
    async def scenario(rig):
        for body in (
            CHAT | {"max_tokens": -1},
            CHAT | {"max_completion_tokens": -1},
            {"prompt": "Hi", "max_tokens": -1},
        ):
            submit = (await post(rig, body, 260))[2]
            assert len(submit.prompt) + submit.sampling.max_tokens == 256
        assert (await post(rig, CHAT | {"max_tokens": 0}))[0]["error"]["param"] == "max_tokens"

    run(scenario)


def test_priority_and_allowed_tokens_reach_the_replica(run):
    async def scenario(rig):
        submit = (await post(rig, CHAT | {"priority": -3, "allowed_token_ids": [5, 260]}, 260))[2]
        assert (submit.priority, submit.sampling.allowed_tokens) == (-3, (5, 260))
        for ids in ([], [49152], [-1]):
            assert (await post(rig, CHAT | {"allowed_token_ids": ids}))[0]["error"]["param"] == "allowed_token_ids"

    run(scenario)


@pytest.mark.parametrize("stream", [False, True])
def test_token_ids_are_returned_on_request(run, stream):
    async def scenario(rig):
        asked = {"return_token_ids": True, "return_tokens_as_token_ids": True, "stream": stream}
        scores = [Logprobs(-0.5, [(5, -0.25)])] * 2
        reply, _, submit = await post(rig, {"prompt": "Hi", "logprobs": 1} | asked, 260, 2, logprobs=scores)
        [choice] = (reply[0] if stream else reply)["choices"]
        assert (choice["prompt_token_ids"], choice["token_ids"]) == (submit.prompt, [260, 2])
        assert choice["logprobs"]["tokens"] == ["token_id:260", "token_id:2"]
        assert choice["logprobs"]["top_logprobs"][0] == {"token_id:5": -0.25, "token_id:260": -0.5}
        reply, _, submit = await post(rig, CHAT | {"logprobs": True} | asked, 260, 2, logprobs=scores)
        first, last = (reply[0], reply[-1]) if stream else (reply, reply)
        assert (first["prompt_token_ids"], last["choices"][0]["token_ids"]) == (submit.prompt, [260, 2])
        assert last["choices"][0]["logprobs"]["content"][0]["token"] == "token_id:260"

    run(scenario)


@pytest.mark.parametrize("stream", [False, True])
def test_prompt_logprobs_have_vllms_shape_and_their_own_count(run, stream):
    async def scenario(rig):
        scores = [Logprobs(-3.0, [(5, -0.25), (6, -2.0)]), Logprobs(-0.25, [(260, -0.25), (5, -2.0)])]
        body = {"prompt": [7, 8, 260], "prompt_logprobs": 1, "logprobs": 2, "stream": stream}
        reply, _, _ = await post(rig, body, 260, prompt_logprobs=scores, logprobs=scores[1:])
        [choice] = (reply[0] if stream else reply)["choices"]
        assert choice["text"] == " the" and len(choice["logprobs"]["top_logprobs"][0]) == 2
        first, second, third = choice["prompt_logprobs"]
        assert first is None and third == {"260": {"logprob": -0.25, "rank": 1, "decoded_token": " the"}}
        assert [(id, each["logprob"], each["rank"]) for id, each in second.items()] == [
            ("8", -3, None),
            ("5", -0.25, 1),
        ]

    run(scenario)


@pytest.mark.parametrize("stream", [False, True])
def test_the_older_functions_get_a_function_call_that_can_be_sent_back(run, byte_level, stream):
    async def scenario(rig):
        call = byte_level.encode('<tool_call>\n{"name": "weather", "arguments": {"city": "Oslo"}}\n</tool_call>', False)
        reply, _, _ = await post(rig, CHAT | {"functions": [WEATHER], "stream": stream}, *call, finish="stop")
        choice = (reply[-1] if stream else reply)["choices"][0]
        message = choice["delta" if stream else "message"]
        assert choice["finish_reason"] == "function_call" and "tool_calls" not in message
        assert message["function_call"] == {"name": "weather", "arguments": '{"city": "Oslo"}'}
        history = [*CHAT["messages"], {"role": "assistant", "function_call": message["function_call"]}]
        history.append({"role": "function", "name": "weather", "content": "Sleet"})
        prompt = (await post(rig, {"messages": history, "functions": [WEATHER]}, 260))[2].prompt
        text = byte_level.vocabulary.spell(prompt).text
        assert text.index('"Oslo"') < text.index("Sleet")
        refused = await post(rig, CHAT | {"functions": [WEATHER], "function_call": {"name": "time"}})
        assert refused[0]["error"]["param"] == "function_call"

    run(scenario)


def test_the_model_answers_to_each_of_its_names(run):
    async def scenario(rig):
        assert [model.id async for model in rig.client.models.list()] == ["first", "second"]
        assert (await post(rig, CHAT | {"model": "second"}, 260))[0]["model"] == "second"

    run(scenario, served_model_name=("first", "second"))


def test_another_servers_route_gets_a_404_that_names_ours(run):
    async def scenario(rig):
        for path, ours in (
            ("/api/chat", "/v1/chat/completions"),
            ("/wake_up", "/admin/wake"),
            ("/v1/v1/messages", "URL"),
        ):
            async with rig.http.post(path, headers={"Authorization": f"Bearer {OPTIONS.api_key}"}) as response:
                assert response.status == 404 and f"{ours}." in await response.text()

    run(scenario)


def test_the_servers_defaults_fill_in_only_what_a_request_leaves_out(served):
    model = served(sampling_defaults={"temperature": 0.6, "top_k": 20})

    def sampled(body, **settings):
        defaults = RequestDefaults(ServeSettings(**settings))
        return defaults.apply(to_request(validate(CHAT | body, ChatBody)), model)

    assert (sampled({}).sampling.temperature, sampled({}).sampling.top_k, sampled({}).seed) == (1, 0, None)
    auto = sampled({"temperature": 1}, generation_config="auto").sampling
    assert (auto.temperature, auto.top_k) == (1, 20)
    own = sampled({}, generation_config="auto", override_generation_config={"top_k": 5}).sampling
    assert (own.temperature, own.top_k) == (0.6, 5)
    assert sampled({}, seed=1).seed == sampled({}, seed=1).seed != sampled({}, seed=2).seed
    assert sampled({"seed": 3}, seed=1).seed == 3
    [chat] = sampled({"chat_template_kwargs": {"a": 1}}, default_chat_template_kwargs={"a": 0, "b": 0}).prompts
    assert chat.variables == {"a": 1, "b": 0}
    for wrong in ({"temperature": 3}, {"max_new_tokens": 1}):
        with pytest.raises(SetupError, match=f"--override-generation-config .*{next(iter(wrong))}"):
            sampled({}, override_generation_config=wrong)


def test_start_up_says_when_the_model_ships_other_sampling_defaults(served, caplog):
    caplog.set_level("INFO", "shardline_router")
    RequestDefaults(ServeSettings()).announce(served(sampling_defaults={"temperature": 1.0}))
    assert not caplog.messages
    RequestDefaults(ServeSettings()).announce(served(sampling_defaults={"temperature": 0.6, "top_p": 1.0}))
    assert caplog.messages == [
        'The model ships the sampling defaults {"temperature": 0.6}. --generation-config auto uses them'
    ]
