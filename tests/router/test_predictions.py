"""A prediction reaches the replica, and drafts show only in the usage."""

import asyncio

from rig import answer, ask, open_stream
from shardline_core.messages import Logprobs, Output


def test_a_prediction_is_tokenized_and_cut_to_the_context(run, byte_level):
    async def scenario(rig):
        parts = [{"type": "text", "text": "one t"}, {"type": "text", "text": "wo"}]
        for content, expected in (parts, "one two"), (" the" * 9999, " the" * 256), ("", ""):
            asked = {"type": "content", "content": content}
            pending = asyncio.create_task(
                rig.client.chat.completions.create(
                    model="org/model", messages=[{"role": "user", "content": "hi"}], prediction=asked
                )
            )
            submit = await answer(rig, 260, 260, 260, accepted=2, rejected=5)
            assert submit.prediction == byte_level.encode(expected, False)
            details = (await pending).usage.completion_tokens_details
            assert (details.accepted_prediction_tokens, details.rejected_prediction_tokens) == (2, 5)

    run(scenario)


def test_accepted_drafts_stream_one_by_one_and_none_counts_after_a_stop_string(run, byte_level):
    async def scenario(rig):
        stream, submit = await open_stream(rig, stop=" dog", stream_options={"include_usage": True})
        rig.replica.send(Output(submit.id, byte_level.encode(" cat sat dog ran far", False), accepted=4))
        *chunks, last = [chunk async for chunk in stream]
        assert [chunk.choices[0].text for chunk in chunks] == [" cat", " sat", ""]
        assert (last.usage.completion_tokens, last.usage.completion_tokens_details.accepted_prediction_tokens) == (4, 3)
        meter = rig.fleet.meters.replicas["r0"]
        assert (meter.generated_tokens, meter.accepted_drafts) == (4, 3)

        await rig.replica.commands.get()  # its Cancel
        pending = ask(rig, logprobs=0)
        await answer(rig, 260, 261, logprobs=[Logprobs(-1, []), Logprobs(-2, [])], accepted=2)
        reply = await pending
        assert (reply.choices[0].logprobs.token_logprobs, reply.choices[0].finish_reason) == ([-1, -2], "length")
        assert reply.usage.completion_tokens_details.accepted_prediction_tokens == 2

    run(scenario)
