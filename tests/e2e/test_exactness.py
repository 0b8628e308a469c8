"""A real model through HTTP, against transformers and against itself."""

from concurrent.futures import ThreadPoolExecutor

import pytest
from transformers import AutoTokenizer

from serving import Server, wait_until
from shardline import LLM
from tiny import SMOL, Oracle

TEXT = (
    "A lighthouse keeper wrote down the weather every morning for forty years. When the light was automated in 1987, "
    "her notebooks went to the county archive, where a student found that they"
)


@pytest.fixture(scope="module")
def expected():
    prompt, oracle = AutoTokenizer.from_pretrained(SMOL).encode(TEXT), Oracle(SMOL)
    tokens = prompt + oracle.greedy_with_cache(prompt, 24)
    return tokens, oracle.logprobs(tokens)


def check_against_transformers(server, expected):
    tokens, logprobs = expected
    [choice] = server.client.completions.create(
        model=SMOL, prompt=TEXT, max_tokens=24, temperature=0, echo=True, logprobs=0, extra_body={"ignore_eos": True}
    ).choices
    assert choice.logprobs.tokens == AutoTokenizer.from_pretrained(SMOL).batch_decode([[token] for token in tokens])
    assert choice.logprobs.token_logprobs[1:] == pytest.approx(logprobs, abs=0.002)


def weight_bytes(server):
    return [rank["weight_bytes"] for rank in server.status()["replicas"][0]["ranks"]]


def test_tp_1_matches_transformers(server, expected):
    check_against_transformers(server, expected)
    assert server.status()["replicas"][0]["backend"].startswith("cpu-")


def test_sharded_ranks_match_transformers_and_share_the_weights(server, expected):
    with Server(SMOL, "--dtype", "float32", "--tp", 2) as sharded:
        for tp in (2, 3, 4):
            if tp > 2:
                sharded.admin.reshard(tp)
            check_against_transformers(sharded, expected)
            assert len({rank["pid"] for rank in sharded.status()["replicas"][0]["ranks"]}) == tp
            assert max(weight_bytes(sharded)) <= 1.12 / tp * weight_bytes(server)[0]


def test_the_same_answer_alone_cached_and_in_a_crowd_that_overflows_the_cache():
    with Server(SMOL, "--quantize", "int8", "--tp", 2, "--kv-cache-tokens", 256, "--step-tokens", 24) as server:

        def ask(prompt, **sampling):
            reply = server.client.completions.create(
                model=SMOL, prompt=prompt, max_tokens=40, logprobs=2, extra_body={"ignore_eos": True}, **sampling
            )
            return reply.choices[0].logprobs, reply.usage.prompt_tokens_details.cached_tokens

        requests = [{"temperature": 0}, {"temperature": 1, "seed": 3}]
        alone = [ask(TEXT, **sampling) for sampling in requests]
        assert [cached for _, cached in alone] == [0, 32]
        assert ask(TEXT, **requests[0]) == (alone[0][0], 32)
        with ThreadPoolExecutor(14) as pool:
            crowd = [pool.submit(ask, f"Story number {i}:") for i in range(12)]
            wait_until(lambda: server.status()["replicas"][0]["running"])
            assert [logprobs for logprobs, _ in pool.map(lambda s: ask(TEXT, **s), requests)] == [a for a, _ in alone]
            assert all(len(other.result()[0].tokens) == 40 for other in crowd)
        assert server.status()["replicas"][0]["preemptions"] > 0


def test_an_llm_gives_the_bits_of_a_server(server):
    asked = {"max_tokens": 12, "n": 2, "seed": 3, "temperature": 0.8, "stop": ["."]}
    messages = [{"role": "user", "content": "What is the weather in Oslo?"}]
    city = {"type": "object", "properties": {"city": {"enum": ["Oslo", "Rome"]}}, "required": ["city"]}
    chatting = {"tools": [{"type": "function", "function": {"name": "weather", "parameters": city}}], "seed": 1}
    chatting |= {"tool_choice": "required", "parallel_tool_calls": False, "max_tokens": 48}
    with LLM(SMOL, dtype="float32", kv_cache_tokens=1024) as llm:
        results, [chat] = llm.generate([TEXT, "Hi"], logprobs=0, echo=True, **asked), llm.chat(messages, **chatting)

    choices = server.client.completions.create(model=SMOL, prompt=[TEXT, "Hi"], logprobs=0, echo=True, **asked).choices
    assert [(each.text, each.finish_reason, each.prompt_logprobs + each.logprobs) for each in results] == [
        (each.text, each.finish_reason, each.logprobs.token_logprobs) for each in choices
    ]
    [choice] = server.client.chat.completions.create(model=SMOL, messages=messages, **chatting).choices
    assert chat.finish_reason == choice.finish_reason == "tool_calls"
    assert chat.tool_calls == [call.model_dump() for call in choice.message.tool_calls]
