"""Triton's HTTP routes, driven by curl."""

import asyncio
import json

import pytest

from rig import OPTIONS, answer, status_of
from shardline_core.errors import ApiError
from shardline_core.messages import Cancel, Output
from shardline_router.protocols.kserve.http import JSON_LENGTH, read_infer
from shardline_router.protocols.kserve.translation import Inputs, translate

KEY = {"Authorization": f"Bearer {OPTIONS.api_key}"}
THE = 260


def curl(rig, path, body=None):
    """A task that gives the status and the text."""

    async def run():
        data = [] if body is None else ["-d", body if isinstance(body, str) else json.dumps(body)]
        flags = ["-sS", "--noproxy", "*", "-w", "%{http_code}", "-H", f"Authorization: {KEY['Authorization']}"]
        process = await asyncio.create_subprocess_exec("curl", *flags, *data, rig.url + path, stdout=-1)
        text = (await process.communicate())[0].decode()
        return int(text[-3:]), text[:-3]

    return asyncio.create_task(run())


def events(text):
    assert text.endswith("\n\n")
    return [json.loads(each.removeprefix("data: ")) for each in text[:-2].split("\n\n")]


def test_generate_under_every_name_of_the_model(run):
    async def scenario(rig):
        body = {"text_input": "Hello", "max_tokens": 20, "bad_words": "", "stop_words": "", "pad_id": 2, "end_id": 2}
        names = {"ensemble/versions/1": "ensemble", "org%2Fmodel": "org/model", "org/model/versions/1": "org/model"}
        for path, name in (names | {name: name for name in ("ensemble", "tensorrt_llm_bls", "org/model")}).items():
            pending = curl(rig, f"/v2/models/{path}/generate", body)
            assert (await answer(rig, THE, THE)).sampling.max_tokens == 20
            code, text = await pending
            assert code == 200
            assert json.loads(text) == {"model_name": name, "model_version": "1", "text_output": " the the"}
            assert json.loads((await curl(rig, f"/v2/models/{path}"))[1])["name"] == name
            assert json.loads((await curl(rig, f"/v2/models/{path}/config"))[1])["name"] == name
            assert (await curl(rig, f"/v2/models/{path}/ready"))[0] == 200

    run(scenario)


def test_inputs_may_be_among_the_parameters_where_other_names_are_ignored(run):
    async def scenario(rig):
        parameters = {"max_tokens": 7, "top_k": 3, "stop_words": ["", "e t"], "bad_words": [""], "max_retries": 2}
        body = {"id": "42", "text_input": ["Hello"], "top_k": [4], "stream": True, "parameters": parameters}
        pending = curl(rig, "/v2/models/ensemble/generate", body)
        sampling = (await answer(rig, THE, THE)).sampling
        assert (sampling.max_tokens, sampling.top_k) == (7, 4)
        reply = json.loads((await pending)[1])
        assert (reply["id"], reply["text_output"]) == ("42", " th")

    run(scenario)


@pytest.mark.parametrize(
    ("fields", "texts"), [({}, [" the", " the", ""]), ({"stream": False}, [" the the"])], ids=["stream", "whole"]
)
def test_generate_stream_has_an_event_for_each_piece_and_no_done(run, fields, texts):
    async def scenario(rig):
        pending = curl(rig, "/v2/models/ensemble/generate_stream", {"text_input": "Hello"} | fields)
        id = (await rig.replica.commands.get()).id
        rig.replica.send(Output(id, [THE], cached_tokens=0), Output(id, [THE]), Output(id, [2], finish="stop"))
        assert [each["text_output"] for each in events((await pending)[1])] == texts

    run(scenario)


def test_a_stream_ends_with_its_error_and_a_disconnect_cancels_it(run):
    async def scenario(rig):
        path, body = "/v2/models/ensemble/generate_stream", {"text_input": "Hello"}
        pending = asyncio.ensure_future(rig.http.post(path, json=body, headers=KEY))
        submit = await answer(rig, THE, finish=None)
        response = await pending
        assert (response.content_type, response.headers["X-Shardline-Replica"]) == ("text/event-stream", "r0")
        response.close()
        assert await rig.replica.commands.get() == Cancel(submit.id)
        pending = curl(rig, path, body)
        submit = await answer(rig, THE, finish=None)
        rig.replica.send(Output(submit.id, finish="error", error="no luck"))
        assert events((await pending)[1])[1:] == [{"error": "Generation failed: no luck"}]

    run(scenario)


def test_errors_have_tritons_shape_and_only_probes_are_open(run):
    async def scenario(rig):
        generate, hello = "/v2/models/ensemble/generate", {"text_input": "Hello"}
        for path, body, code, words in [
            (generate, {}, 400, "text_input is required"),
            (generate, "{", 400, "not valid JSON"),
            (generate + "_stream", hello | {"max_tokens": 0}, 400, "max_tokens"),
            (generate, hello | {"stop_words": [1]}, 400, "stop_words"),
            (generate, hello | {"parameters": {"beam_width": 2}}, 400, "beam_width"),
            (generate, hello | {"parameters": [{}]}, 400, "parameters"),
            (generate, hello | {"random_seed": 2**64}, 400, "random_seed"),
            (generate, hello | {"id": "a" * 2000}, 400, "id has 2000"),
            (generate, hello | {"embedding_bias_words": ["a"]}, 400, "embedding_bias_weights"),
            (generate, hello | {"bad_words": "a" * 300}, 400, "bad_words"),
            (generate, hello | {"guided_decoding_guide": "a+"}, 400, "guided_decoding_guide_type"),
            (generate, None, 405, "POST"),
            ("/v2/models/other/generate", hello, 404, "'org/model'"),
            ("/v2/models/ensemble/versions/2/generate", hello, 404, "only version 1"),
            ("/v2/models/other/ready", None, 404, "'other'"),
            ("/v2/logging", None, 404, "no route"),
        ]:
            status, text = await curl(rig, path, body)
            assert status == code and words in json.loads(text)["error"], text
        paths = ["/v2/health/live", "/v2/health/ready", "/v2", "/v2/models/ensemble", "/v2/models/ensemble/ready"]
        assert [await status_of(rig, path) for path in paths] == [200, 200, 401, 401, 401]
        rig.publish(rig.replica.state("failed"))
        assert [await status_of(rig, path, OPTIONS.api_key) for path in paths] == [200, 503, 200, 200, 503]

    run(scenario)


def test_infer_takes_and_gives_json_or_raw_tensors(run):
    async def scenario(rig):
        prompt = {"name": "text_input", "datatype": "BYTES", "shape": [1, 1]}
        length = {"name": "max_tokens", "datatype": "INT32", "shape": [1, 1], "data": [[3]]}
        pending = curl(rig, "/v2/models/ensemble/infer", {"inputs": [prompt | {"data": ["Hello"]}, length]})
        first = await answer(rig, THE)
        output = {"name": "text_output", "datatype": "BYTES", "shape": [1]}
        assert json.loads((await pending)[1])["outputs"] == [output | {"data": [" the"]}]

        inputs = [prompt | {"parameters": {"binary_data_size": 9}}, length]
        head = json.dumps({"inputs": inputs, "parameters": {"binary_data_output": True}}).encode()
        data, headers = head + b"\5\0\0\0Hello", KEY | {JSON_LENGTH: str(len(head))}
        pending = asyncio.ensure_future(rig.http.post("/v2/models/ensemble/infer", data=data, headers=headers))
        second = await answer(rig, THE)
        assert (first.prompt, first.sampling.max_tokens) == (second.prompt, second.sampling.max_tokens) == ([19556], 3)
        async with await pending as response:
            reply, end = await response.read(), int(response.headers[JSON_LENGTH])
        assert json.loads(reply[:end])["outputs"] == [output | {"parameters": {"binary_data_size": 8}}]
        assert reply[end:] == b"\4\0\0\0 the"
        for body, size, words in (
            (data[:-1], len(head), "text_input"),
            (data + b"!", len(head), "1 bytes"),
            (data, -1, "-1"),
        ):
            with pytest.raises(ApiError, match=words):
                read_infer("ensemble", body, str(size))

    run(scenario)


@pytest.mark.parametrize(
    ("inputs", "temperature", "top_p"),
    [
        ({}, 0, 1),
        ({"top_k": 0, "top_p": 0.0, "temperature": 1.0}, 0, 1),
        ({"top_k": 40, "top_p": 0.0}, 1, 1),
        ({"top_p": 0.9}, 1, 0.9),
        ({"top_p": 0.9, "temperature": 0.0}, 0, 0.9),
        ({"temperature": 0.5}, 0.5, 1),
    ],
)
def test_sampling_is_greedy_until_an_input_asks_for_more(inputs, temperature, top_p):
    sampling = translate(Inputs(text_input="Hello", **inputs)).sampling
    assert (sampling.temperature, sampling.top_p) == (temperature, top_p)


def test_words_that_need_the_tokenizer(served):
    inputs = Inputs(
        text_input="Hello",
        stop_words=("<|im_start|>", " the"),
        end_id=-1,
        embedding_bias_words=(" the the", " the"),
        embedding_bias_weights=(1.0, -0.5),
    )
    request = translate(inputs).for_model(served())
    assert (request.sampling.stop_tokens, request.ignore_eos, request.sampling.logit_bias) == (
        (1,),
        True,
        ((THE, 1.5),),
    )
