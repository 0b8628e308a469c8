"""Replies that are too large to hold as objects, or to encode at once."""

import asyncio
import json
import tracemalloc

import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

from rig import OPTIONS
from shardline_core.messages import Logprobs, Output
from shardline_router.protocols.pieces import LazyArray, json_pieces

KEY = {"Authorization": f"Bearer {OPTIONS.api_key}"}
VALUES = st.recursive(st.none() | st.text("\0[],a", max_size=3), lambda inner: st.lists(inner, max_size=4))


@settings(max_examples=100, derandomize=True)
@given(VALUES, st.randoms(use_true_random=False))
def test_lazy_arrays_give_the_json_of_plain_ones(value, random):
    def lazy(value):
        if not isinstance(value, list):
            return value
        items, cut = list(map(lazy, value)), random.randint(0, len(value))
        return random.choice([items, LazyArray([items[:cut], [], items[cut:]])])

    assert json.loads(b"".join(json_pieces({"a": lazy(value)}))) == {"a": value}


def scores(count):
    return [Logprobs(-float(i), [(300 + (i + rank) % 9000, -0.5 - rank) for rank in range(20)]) for i in range(count)]


@pytest.mark.parametrize("stream", [False, True])
def test_a_prompt_is_scored_once_for_all_its_choices_whichever_answers_first(run, stream):
    async def scenario(rig):
        body = {"prompt": list(range(300, 500)), "n": 3, "echo": True, "logprobs": 20, "stream": stream}
        pending = asyncio.ensure_future(rig.http.post("/v1/completions", json=body, headers=KEY))
        first, *others = await rig.replica.take(3)
        assert [each.sampling.score_prompt for each in (first, *others)] == [True, False, False]
        ending = {"tokens": [260], "logprobs": scores(1), "finish": "length"}
        rig.replica.send(Output(others[0].id, **ending), Output(first.id, prompt_logprobs=scores(199)[:70]))
        rig.replica.send(Output(first.id, prompt_logprobs=scores(199)[70:], **ending), Output(others[1].id, **ending))
        async with await pending as response:
            text = await response.text()
        replies = [line[6:] for line in text.splitlines() if line.startswith("data: {")] if stream else [text]
        choices = [choice for reply in replies for choice in json.loads(reply)["choices"]]
        assert sorted(choice["index"] for choice in choices) == [0, 1, 2]
        for choice in choices:
            logprobs = choice["logprobs"]
            assert logprobs["token_logprobs"] == [None, *(-float(i) for i in range(199)), 0]
            assert len(logprobs["tokens"]) == len(logprobs["top_logprobs"]) == len(logprobs["text_offset"]) == 201
            assert logprobs == choices[0]["logprobs"] and len(logprobs["top_logprobs"][150]) >= 20

    run(scenario)


def test_the_router_holds_a_small_part_of_a_large_reply(run):
    async def scenario(rig):
        body = {"prompt": list(range(300, 550)), "n": 128, "max_tokens": 0, "echo": True, "logprobs": 20}
        pending = asyncio.ensure_future(rig.http.post("/v1/completions", json=body, headers=KEY))
        first, *others = await rig.replica.take(128)
        scored = Output(first.id, prompt_logprobs=scores(249), finish="length")
        tracemalloc.start()
        try:
            rig.replica.send(scored, *(Output(each.id, finish="length") for each in others))
            async with await pending as response:
                size = sum([len(data) async for data in response.content.iter_any()])
            assert size > 7 << 20 and tracemalloc.get_traced_memory()[1] < size / 3
        finally:
            tracemalloc.stop()

    run(scenario, max_queue=128)
