"""The openai client, tritonclient and curl, through a router, on the real Granite model."""

import asyncio
import json
from pathlib import Path
from typing import Literal

import openai
import pydantic
import pytest
from huggingface_hub import snapshot_download
from tritonclient.grpc.aio import InferenceServerClient

from live import running
from replicas import LocalReplica
from rig import serving
from shardline_core.tokenizer.tokenizer import Tokenizer
from tensors import tensors

GRANITE = "ibm-granite/granite-3.1-1b-a400m-instruct"


class Person(pydantic.BaseModel):
    name: str
    age: int
    pet: Literal["cat", "dog"]


class Weather(pydantic.BaseModel):
    """Get the current weather in a city."""

    city: str


@pytest.fixture(scope="module")
def ask(served, cluster_state):
    replica = LocalReplica(GRANITE, dtype="bfloat16")
    folder = Path(snapshot_download(GRANITE, allow_patterns=["*.json"]))
    sizes = {"vocab_size": replica.spec.weights.architecture.vocab_size, "max_model_len": 1024}
    model = served(tokenizer=Tokenizer.load(folder, []), **sizes)

    async def main(scenario):
        async with serving(model, cluster_state, "ready", grpc=True, api_key=None) as rig:
            with running(rig.replica, replica):
                await scenario(rig)

    return lambda scenario: asyncio.run(main(scenario))


def test_the_model_calls_a_tool_and_answers_from_its_result(ask):
    function = {"name": "get_weather", "description": Weather.__doc__, "parameters": Weather.model_json_schema()}
    options = {"model": "org/model", "temperature": 0, "max_tokens": 60}
    options["tools"] = [{"type": "function", "function": function}]
    messages = [{"role": "user", "content": "What is the weather in Oslo?"}]

    async def scenario(rig):
        chat = rig.client.chat.completions
        [first] = (await chat.create(messages=messages, **options)).choices
        [call] = first.message.tool_calls
        assert (first.finish_reason, first.message.content, call.function.name) == ("tool_calls", None, "get_weather")
        assert json.loads(call.function.arguments) == {"city": "Oslo"}

        strict = options | {"tools": [openai.pydantic_function_tool(Weather, name="get_weather")]}
        async with chat.stream(messages=messages, tool_choice="required", **strict) as stream:
            [streamed] = (await stream.get_final_completion()).choices[0].message.tool_calls
        assert streamed.function.parsed_arguments == Weather(city="Oslo")

        result = {"role": "tool", "tool_call_id": call.id, "content": '{"celsius": 17, "sky": "foggy"}'}
        [second] = (await chat.create(messages=[*messages, first.message, result], **options)).choices
        assert second.finish_reason == "stop" and not second.message.tool_calls
        assert "17" in second.message.content and "fog" in second.message.content

    ask(scenario)


def test_a_reply_is_parsed_into_a_pydantic_model(ask):
    async def scenario(rig):
        chat = rig.client.chat.completions
        messages = [{"role": "user", "content": "Ada is 36 and has a dog. Give her name, age and pet as JSON."}]
        reply = await chat.parse(model="org/model", messages=messages, response_format=Person, temperature=0)
        assert reply.choices[0].message.parsed == Person(name="Ada", age=36, pet="dog")

    ask(scenario)


def test_tritons_clients_get_the_continuation_alone_within_their_words(ask):
    inputs = {"text_input": "1, 2, 3,", "max_tokens": 12, "stop_words": " 6", "bad_words": ""}

    async def scenario(rig):
        async def requests():
            yield {"model_name": "ensemble", "inputs": tensors(**inputs, stream=True)}

        async with InferenceServerClient(rig.grpc_address) as triton:
            pieces = [result.as_numpy("text_output")[0] async for result, _ in triton.stream_infer(requests())]
            censored = await triton.infer("ensemble", tensors(**inputs | {"max_tokens": 2, "bad_words": "4"}))
        assert len(pieces) > 2 and b"".join(pieces) == b" 4, 5,"
        assert b"4" not in censored.as_numpy("text_output")[0]

        command = ["curl", "-sS", "--noproxy", "*", "-d", json.dumps(inputs), f"{rig.url}/v2/models/ensemble/generate"]
        curl = await asyncio.create_subprocess_exec(*command, stdout=asyncio.subprocess.PIPE)
        assert json.loads((await curl.communicate())[0])["text_output"] == " 4, 5,"

    ask(scenario)
