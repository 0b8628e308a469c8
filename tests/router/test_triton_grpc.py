"""Triton's own client, and hand-written ones, against the router's gRPC port."""

import asyncio
import contextlib
import socket
import sys

import grpc
import numpy as np
import pytest
from tritonclient.grpc import InferRequestedOutput, service_pb2, service_pb2_grpc
from tritonclient.grpc.aio import InferenceServerClient
from tritonclient.utils import InferenceServerException

from rig import OPTIONS, answer, join, status
from shardline_core.errors import SetupError
from shardline_core.messages import Cancel, Logprobs, Output
from shardline_router.limits import MAX_BODY_BYTES
from shardline_router.server import load_grpc
from tensors import tensors, text_of

KEY = {"authorization": f"Bearer {OPTIONS.api_key}"}
THE = 260


@pytest.fixture
def call(run):
    """Runs a scenario with tritonclient as `rig.triton`, and the bare stubs as `rig.stub`."""

    def call(scenario, *state, **options):
        async def connected(rig):
            async with (
                InferenceServerClient(rig.grpc_address) as rig.triton,
                grpc.aio.insecure_channel(rig.grpc_address) as rig.channel,
            ):
                rig.stub = service_pb2_grpc.GRPCInferenceServiceStub(rig.channel)
                await scenario(rig)

        run(connected, *state, grpc=True, **options)

    return call


def infer(rig, model="ensemble", outputs=None, **values):
    inputs = tensors(**{"text_input": "Hello"} | values)
    outputs = outputs and list(map(InferRequestedOutput, outputs))
    return asyncio.create_task(rig.triton.infer(model, inputs, outputs=outputs, headers=KEY))


class Stream:
    def __init__(self, rig, **headers):
        self._requests = asyncio.Queue()
        self.responses = rig.triton.stream_infer(self._all(), headers=KEY | headers)

    async def _all(self):
        while request := await self._requests.get():
            yield request

    def send(self, id="", **values):
        inputs = tensors(**{"text_input": "Hello", "stream": True} | values)
        self._requests.put_nowait({"model_name": "ensemble", "inputs": inputs, "request_id": id})

    def close(self):
        self._requests.put_nowait(None)

    async def read(self):
        """An id, a text and whether it is final; or an error's message."""
        result, error = await anext(self.responses)
        if error:
            return error.message()
        response = result.get_response()
        text = text_of(result) if response.outputs else None
        return response.id, text, response.parameters["triton_final_response"].bool_param


def typed(name, datatype, shape=(-1, -1), **contents):
    return {"name": name, "datatype": datatype, "shape": shape, "contents": contents}


PROMPT = typed("text_input", "BYTES", bytes_contents=[b"Hello"])


def hand_written(rig, *inputs, **fields):
    request = service_pb2.ModelInferRequest(**{"model_name": "ensemble", "inputs": inputs} | fields)
    return rig.stub.ModelInfer(request, metadata=tuple(KEY.items()))


async def refusal(pending):
    with pytest.raises((InferenceServerException, grpc.RpcError)) as caught:
        await pending
    if isinstance(error := caught.value, grpc.RpcError):
        return error.code().name, error.details()
    return error.status().removeprefix("StatusCode."), error.message()


def test_readiness_metadata_and_config(call):
    async def scenario(rig):
        triton, check = rig.triton, rig.channel.unary_unary("/grpc.health.v1.Health/Check")
        assert await triton.is_server_live()
        assert (await triton.is_server_ready(), await check(b"")) == (False, b"\x08\x02")
        assert not await triton.is_model_ready("ensemble", headers=KEY)
        assert (await refusal(infer(rig)))[0] == "UNAVAILABLE"
        rig.publish(rig.replica.state())
        await rig.router.ready()
        assert (await triton.is_server_ready(), await check(b"")) == (True, b"\x08\x01")
        names = [("ensemble", ""), ("org/model", "1"), ("ensemble", "2"), ("other", "")]
        assert [await triton.is_model_ready(*name, headers=KEY) for name in names] == [True, True, False, False]
        assert (await triton.get_server_metadata(KEY)).name == "shardline"
        assert "org/model" in [model.name for model in (await triton.get_model_repository_index(KEY)).models]
        metadata = await triton.get_model_metadata("ensemble", headers=KEY)
        inputs = {each.name: (each.datatype, each.shape) for each in metadata.inputs}
        assert inputs["text_input"] == inputs["stop_words"] == ("BYTES", [-1, -1])
        assert [inputs[name][0] for name in ("max_tokens", "top_p", "seed", "stream")] == [
            "INT32",
            "FP32",
            "UINT64",
            "BOOL",
        ]
        config = (await triton.get_model_config("ensemble", headers=KEY)).config
        assert config.model_transaction_policy.decoupled
        assert [each.name for each in config.input if not each.optional] == ["text_input"]
        assert metadata.outputs[0].name == config.output[0].name == "text_output"
        assert (await refusal(triton.get_model_config("other", headers=KEY)))[0] == "NOT_FOUND"

    call(scenario, "starting")


def test_everything_but_the_probes_needs_the_api_key(call):
    async def scenario(rig):
        for headers in {}, {"authorization": f"Bearer {OPTIONS.admin_key}"}:
            for pending in (
                rig.triton.infer("ensemble", tensors(text_input="Hello"), headers=headers),
                rig.triton.get_server_metadata(headers),
                rig.triton.get_model_repository_index(headers),
                rig.triton.get_model_metadata("ensemble", headers=headers),
                rig.triton.get_model_config("ensemble", headers=headers),
                rig.triton.is_model_ready("ensemble", headers=headers),
                rig.stub.ModelStreamInfer(metadata=tuple(headers.items())).read(),
            ):
                assert (await refusal(pending))[0] == "UNAUTHENTICATED"

    call(scenario)


def test_the_inputs_of_an_older_client_reach_the_replica(call):
    async def scenario(rig):
        unsigned = {
            name: np.array([[value]], np.uint32) for name, value in [("max_tokens", 9), ("top_k", 5), ("beam_width", 1)]
        }
        floats = {"temperature": 0.7, "top_p": 0.0, "length_penalty": 1.0, "repetition_penalty": 1.1}
        seed = np.array([[2**64 - 1]], np.uint64)
        rest = {"bad_words": "", "stop_words": "", "pad_id": 2, "end_id": 7, "exclude_input_in_output": False}
        pending = infer(rig, **unsigned, **floats, **rest, random_seed=seed, min_length=2)
        sampling = (await answer(rig, THE, THE)).sampling
        assert (await pending).as_numpy("text_output").tolist() == [b" the the"]
        assert (sampling.max_tokens, sampling.min_tokens, sampling.seed) == (9, 2, 2**64 - 1)
        assert (sampling.temperature, sampling.top_k, sampling.top_p, sampling.repetition_penalty) == (0.7, 5, 1, 1.1)
        assert sampling.stop_tokens == (2, 7)

    call(scenario)


def test_typed_and_mixed_contents_with_the_shapes_of_the_metadata(call):
    async def scenario(rig):
        rest = [
            typed("max_tokens", "INT32", int_contents=[5]),
            typed("stop_words", "BYTES", bytes_contents=[b"", b"e t"]),
            typed("bad_words", "BYTES"),
            typed("temperature", "FP32", [1], fp32_contents=[0.3]),
            typed("stream", "BOOL", [-1, 1], bool_contents=[True]),
        ]
        mixed = {"raw_input_contents": [b"\x05\0\0\0Hello", b""]}
        for prompt, fields in (PROMPT, {}), (typed("text_input", "BYTES"), mixed):
            pending = hand_written(rig, prompt, *rest, id="mine", **fields)
            submit = await answer(rig, THE, THE)
            assert (submit.prompt, submit.sampling.max_tokens, submit.sampling.temperature) == ([19556], 5, 0.3)
            reply = await pending
            assert (reply.id, reply.model_name, reply.raw_output_contents) == ("mine", "ensemble", [b"\x03\0\0\0 th"])
            assert dict(list(await pending.trailing_metadata()))["x-shardline-replica"] == "r0"

    call(scenario)


def test_an_error_names_the_input_at_fault(call):
    async def scenario(rig):
        bare = typed("text_input", "BYTES")
        cases = [
            ("text_input is required", hand_written(rig)),
            ("text_input is required", hand_written(rig, bare)),
            ("text_input: The prompt has no tokens", infer(rig, text_input="")),
            ("text_input: The model's maximum context", infer(rig, text_input="a " * 300)),
            ("prompt has 300000 characters", infer(rig, text_input="*" * 300_000, top_p=0.5)),
            ("more fields", hand_written(rig, typed("stop_words", "BYTES", bytes_contents=[b""] * 140_000))),
            ("'text_input' is not valid UTF-8", infer(rig, text_input=b"\xff")),
            ("'text_input' is given twice", hand_written(rig, PROMPT, PROMPT)),
            ("'text_input' is cut short", hand_written(rig, bare, raw_input_contents=[b"Hello"])),
            ("'text_input' has both", hand_written(rig, PROMPT, raw_input_contents=[b"\1\0\0\0a"])),
            ("'text_input' has more elements", hand_written(rig, bare, raw_input_contents=[bytes(1 << 20)])),
            ("'text_input' has the shape [2, -1]", hand_written(rig, PROMPT | {"shape": [2, -1]})),
            ("'text_input' has the shape [-2]", hand_written(rig, PROMPT | {"shape": [-2]})),
            ("'text_input' has the datatype 'STRING'", hand_written(rig, typed("text_input", "STRING"))),
            ("Invalid text_input", infer(rig, text_input=3)),
            ("'top_k' has 3 bytes", hand_written(rig, PROMPT, typed("top_k", "INT32"), raw_input_contents=[b"abc"])),
            ("'top_k' has int_contents", hand_written(rig, PROMPT, typed("top_k", "UINT32", int_contents=[1]))),
            ("2 raw_input_contents, for 1", hand_written(rig, bare, raw_input_contents=[b"", b""])),
            ("65 inputs", hand_written(rig, *[PROMPT] * 65)),
            ("Invalid max_tokens", infer(rig, max_tokens="ten")),
            ("Invalid max_tokens", infer(rig, max_tokens=[1, 2])),
            ("max_tokens can be at most 255", infer(rig, max_tokens=256)),
            ("Invalid temperature", infer(rig, temperature=float("nan"))),
            ("Did you mean max_tokens?", infer(rig, max_token=1)),
            ("beam_width is not supported", infer(rig, beam_width=4)),
            ("end_id is 50000", infer(rig, end_id=50000)),
            ("num_return_sequences: The request needs 4", infer(rig, num_return_sequences=4)),
            ("'top_k' differs", infer(rig, text_input=["a", "b"], top_k=np.array([[1], [2]], np.int32))),
            ("no output 'text'", infer(rig, outputs=["text"])),
            ("'stop' works only in ModelStreamInfer", infer(rig, stop=True)),
        ]
        broken = rig.channel.unary_unary("/inference.GRPCInferenceService/ModelInfer")
        for words, data in (
            ("not a valid", b"\xff"),
            ("not a valid", b"\xff" * 300_000),
            ("more fields", b"*\0" * 140_000),
        ):
            cases.append((words, broken(data, metadata=tuple(KEY.items()))))
        for words, pending in cases:
            code, message = await refusal(pending)
            assert code == "INVALID_ARGUMENT" and words in message, message
        assert (await refusal(infer(rig, "other")))[0] == "NOT_FOUND"
        code, message = await refusal(infer(rig, text_input="a" * MAX_BODY_BYTES))
        assert code == "RESOURCE_EXHAUSTED" and str(MAX_BODY_BYTES) in message
        assert rig.replica.commands.empty()

    call(scenario)


def test_a_batch_has_a_row_for_each_prompt(call):
    async def scenario(rig):
        pending = infer(
            rig,
            text_input=np.array([["Hello"], ["Hello there"]], object),
            max_tokens=np.array([[2], [2]], np.int32),
            stop_words=np.array([["x", "y"], ["x", "y"]], object),
            return_log_probs=True,
            return_num_input_tokens=True,
            return_num_output_tokens=True,
        )
        await answer(rig, THE, THE, logprobs=[Logprobs(-1.0, []), Logprobs(-0.5, [])])
        await answer(rig, THE, logprobs=[Logprobs(-2.0, [])])
        result = await pending
        assert {each.name: result.as_numpy(each.name).tolist() for each in result.get_response().outputs} == {
            "text_output": [b" the the", b" the"],
            "cum_log_probs": [[-1.5], [-2.0]],
            "output_log_probs": [[[-1.0, -0.5]], [[-2.0, 0.0]]],
            "batch_index": [[0], [1]],
            "num_input_tokens": [[1], [2]],
            "num_output_tokens": [[2], [1]],
        }

        pending = infer(rig, outputs=["cum_log_probs", "num_input_tokens"])  # with no return_ input
        await answer(rig, THE, logprobs=[Logprobs(-2.0, [])])
        result = await pending
        assert [result.as_numpy(each.name).tolist() for each in result.get_response().outputs] == [[[-2.0]], [[1]]]

    call(scenario)


def test_requests_share_a_stream_and_one_error_ends_no_other(call):
    async def scenario(rig):
        stream = Stream(rig)
        stream.send("a")
        stream.send("bad", top_p=2.0)
        stream.send("b")
        stream.send("whole", stream=False)
        stream.close()
        assert "top_p" in await stream.read()
        a, b, whole = await rig.replica.take(3)
        rig.replica.send(Output(whole.id, [THE], cached_tokens=0), Output(b.id, [THE], cached_tokens=0))
        assert await stream.read() == ("b", " the", False)
        rig.replica.send(Output(a.id, [THE, 2], cached_tokens=0, finish="stop"))
        assert await stream.read() == ("a", " the", True)
        rig.replica.send(Output(b.id, [THE], finish="length"))
        assert await stream.read() == ("b", " the", True)
        rig.replica.send(Output(whole.id, [THE], finish="length"))
        assert await stream.read() == ("whole", " the the", True)
        assert await anext(stream.responses, None) is None

    call(scenario)


def test_a_stream_is_whole_by_default_and_may_end_with_an_empty_response(call):
    async def scenario(rig):
        parameters = {"triton_enable_empty_final_response": service_pb2.InferParameter(bool_param=True)}
        requests = [
            service_pb2.ModelInferRequest(model_name=model, id=model, inputs=[PROMPT], parameters=parameters)
            for model in ("other", "ensemble")
        ]
        stream = rig.stub.ModelStreamInfer(iter(requests), metadata=tuple(KEY.items()))
        submit = await answer(rig, THE, finish=None)
        rig.replica.send(Output(submit.id, [THE], finish="length"))
        responses = [each.infer_response async for each in stream]
        assert [
            (each.id, each.raw_output_contents, each.parameters["triton_final_response"].bool_param)
            for each in responses
        ] == [("other", [], True), ("ensemble", [b"\x08\0\0\0 the the"], False), ("ensemble", [], True)]

    call(scenario)


def test_a_header_makes_an_error_end_the_stream_with_its_status(call):
    async def scenario(rig):
        stream = Stream(rig, triton_grpc_error="true")
        stream.send("a")
        submit = await rig.replica.commands.get()
        stream.send("bad", top_p=2.0)
        assert (await refusal(stream.read()))[0] == "INVALID_ARGUMENT"
        assert await rig.replica.commands.get() == Cancel(submit.id)

    call(scenario)


def test_cancelling_and_the_stop_signal_free_the_sequences(call):
    async def scenario(rig):
        pending = hand_written(rig, PROMPT)
        submit = await rig.replica.commands.get()
        pending.cancel()
        assert await rig.replica.commands.get() == Cancel(submit.id)
        stream = Stream(rig)
        stream.send("a")
        stream.send("b")
        a, b = await rig.replica.take(2)
        stream.send("a", stop=True, input_ids=0)
        assert await rig.replica.commands.get() == Cancel(a.id)
        assert await stream.read() == ("a", None, True)
        stream.responses.cancel()
        assert await rig.replica.commands.get() == Cancel(b.id)
        assert (await status(rig))["open_requests"] == 0

    call(scenario)


def test_a_full_server_refuses_and_a_stream_fails_over(call):
    async def scenario(rig):
        stream = Stream(rig)
        for name in "abcd":
            stream.send(name)
        assert "The server is full" in await stream.read()
        assert (await refusal(infer(rig)))[0] == "RESOURCE_EXHAUSTED"
        first, *_ = await rig.replica.take(3)
        rig.replica.send(Output(first.id, [THE], cached_tokens=0))
        assert await stream.read() == ("a", " the", False)
        other = await join(rig)
        rig.publish(rig.replica.state("failed"), other.state())
        (resumed,) = [submit for submit in await other.take(3) if submit.generated]
        other.send(Output(resumed.id, [THE], finish="length"))
        assert await stream.read() == ("a", " the", True)
        other.server.close()

    call(scenario)


def test_a_shutdown_waits_for_requests_but_not_for_an_idle_stream(call):
    async def scenario(rig):
        stream, pending = Stream(rig), infer(rig)
        submit = await rig.replica.commands.get()
        draining = asyncio.create_task(rig.router.drain(60))
        while await rig.triton.is_server_ready():
            pass
        stream.send("late")
        assert "shutting down" in await stream.read()
        assert (await refusal(infer(rig)))[0] == "UNAVAILABLE"
        assert not draining.done()
        rig.replica.send(Output(submit.id, [THE], cached_tokens=0, finish="length"))
        await draining
        await rig.router.close()
        assert text_of(await pending) == " the"
        assert (await refusal(stream.read()))[0] == "UNAVAILABLE"

    call(scenario)


def test_the_port_is_not_shared(call):
    async def scenario(rig):
        with pytest.raises(OSError, match="in use"), contextlib.closing(socket.socket()) as other:
            other.setsockopt(socket.SOL_SOCKET, socket.SO_REUSEPORT, 1)
            other.bind(("127.0.0.1", int(rig.grpc_address.split(":")[1])))

    call(scenario)


def test_without_the_extra_the_error_says_what_to_install(monkeypatch):
    monkeypatch.delitem(sys.modules, "shardline_router.protocols.kserve.rpc", raising=False)
    monkeypatch.setitem(sys.modules, "grpc", None)
    with pytest.raises(SetupError, match=r"pip install 'shardline\[grpc\]'"):
        load_grpc()


def test_inputs_that_are_too_large_together_are_refused_before_they_are_all_read(call):
    async def scenario(rig):
        unknown = {f"input_{i}": np.zeros((1, 65_000), np.float32) for i in range(63)}
        assert await refusal(infer(rig, **unknown)) == (
            "INVALID_ARGUMENT",
            "The inputs have at least 390001 elements; the limit is 327680.",
        )
        packed = typed("seed", "INT64", int64_contents=[1] * 2_200_000)
        assert "more fields than the limit" in (await refusal(hand_written(rig, PROMPT, packed)))[1]

    call(scenario)
