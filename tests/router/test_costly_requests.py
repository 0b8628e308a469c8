"""Large requests are worked on in parts, and get the answers that they would get whole."""

import asyncio
from random import Random

import pytest

from rig import OPTIONS, ask
from shardline_core.messages import PAUSED, Cancel, Logprobs, Output, Paused, Submit
from shardline_core.tokenizer.tokenizer import Tokenizer
from shardline_router.fleet import link
from shardline_router.processing import long_texts

KEY = {"Authorization": f"Bearer {OPTIONS.api_key}"}
WORDS = ["the", " cat", " ", "\n", " \n", "é", "e\u0301", "日本", "🦫", "7", "...", "a", "'s", "<|im_end|>", "</s>"]
BATCH = [[300 + i] * 200 for i in range(1024)]


@pytest.mark.parametrize("special", [False, True])
def test_a_text_has_the_same_tokens_in_windows_as_whole(tokenizer, monkeypatch, special):
    monkeypatch.setattr(long_texts, "WHOLE_BYTES", 4000)
    monkeypatch.setattr(long_texts, "WINDOW", 700)
    monkeypatch.setattr(long_texts, "MARGIN", 100)
    for random in map(Random, range(10)):
        text = "".join(random.choice(WORDS) * random.choices([1, 7, 501], [90, 10, 1])[0] for _ in range(800))
        runs = list(long_texts.token_runs(tokenizer, text, special))
        assert len(runs) > 2 and [token for run in runs for token in run] == tokenizer.encode(text, special)


def test_the_tokenizer_is_given_only_small_parts_of_a_long_text(run, monkeypatch):
    text, sizes, encode = "The 7 cats é 🦫.\n" * 9000, [], Tokenizer.encode_with_offsets

    def noted(self, text, special):
        sizes.append(len(text))
        return encode(self, text, special)

    async def scenario(rig):
        async with rig.http.post("/tokenize", json={"prompt": text, "return_token_strs": True}, headers=KEY) as reply:
            counted = await reply.json()
        assert counted["count"] == len(counted["tokens"]) == len(counted["token_strs"])
        assert sum(sizes) > len(text) > 8 * max(sizes)
        async with rig.http.post("/detokenize", json={"tokens": counted["tokens"]}, headers=KEY) as reply:
            assert await reply.json() == {"prompt": text}

    monkeypatch.setattr(Tokenizer, "encode_with_offsets", noted)
    run(scenario)


@pytest.mark.parametrize("path", ["/v1/chat/completions", "/tokenize"])
def test_a_huge_chat_is_refused_before_its_template_copies_it(run, monkeypatch, path):
    async def scenario(rig):
        monkeypatch.delattr(Tokenizer, "render")
        body = {"messages": [{"role": "user", "content": "a" * 1_000_000}] * 3}
        async with rig.http.post(path, json=body, headers=KEY) as reply:
            assert reply.status == 400 and "has 3000000 characters" in (await reply.json())["error"]["message"]

    run(scenario)


def test_a_small_request_passes_a_large_one_on_the_link_and_a_pause_comes_after_both(run, monkeypatch):
    async def scenario(rig):
        large = asyncio.ensure_future(rig.http.post("/v1/completions", json={"prompt": BATCH}, headers=KEY))
        commands = await rig.replica.take(1)
        small = ask(rig)
        while commands[-1].prompt in BATCH:
            commands += await rig.replica.take(1)
        assert len(commands) < 200
        rig.replica.announce(PAUSED)
        *rest, last = await rig.replica.take(len(BATCH) + 2 - len(commands))
        assert last == Paused() and [each.prompt for each in commands[:-1] + rest] == BATCH
        rig.replica.send(*(Output(each.id, [260], finish="length") for each in commands + rest))
        async with await large as reply:
            assert len((await reply.json())["choices"]) == len(BATCH)
        assert (await small).choices[0].text == " the"

    monkeypatch.setattr(link, "_BURST_SECONDS", 3600)
    run(scenario, max_queue=2048)


def test_a_client_that_leaves_takes_its_unsent_sequences_with_it(run, monkeypatch):
    async def scenario(rig):
        large = asyncio.ensure_future(rig.http.post("/v1/completions", json={"prompt": BATCH}, headers=KEY))
        commands = await rig.replica.take(1)
        large.cancel()
        while not isinstance(commands[-1], Cancel):
            commands += await rig.replica.take(1)
        rig.replica.announce(PAUSED)
        while commands[-1] != Paused():
            commands += await rig.replica.take(1)
        sent, cancelled = ([each.id for each in commands if isinstance(each, kind)] for kind in (Submit, Cancel))
        assert sent == cancelled and len(sent) < 200

    monkeypatch.setattr(link, "_BURST_SECONDS", 3600)
    run(scenario, max_queue=2048)


def test_a_long_responses_logprobs_are_whole_in_its_reply_and_in_the_store(run):
    async def scenario(rig):
        pending = asyncio.ensure_future(
            rig.http.post("/v1/responses", json={"input": "Hi", "top_logprobs": 1}, headers=KEY)
        )
        [submit] = await rig.replica.take(1)
        outputs = [Output(submit.id, [260], [Logprobs(-float(i), [(260, -float(i))])]) for i in range(150)]
        rig.replica.send(*outputs, Output(submit.id, finish="length"))
        async with await pending as reply:
            response = await reply.json()
        assert [-each["logprob"] for each in response["output"][0]["content"][0]["logprobs"]] == list(range(150))
        async with rig.http.get(f"/v1/responses/{response['id']}", headers=KEY) as reply:
            assert await reply.json() == response

    run(scenario)


def test_triton_gives_many_logprobs_in_the_order_of_their_sequences(run):
    async def scenario(rig):
        body = {"text_input": "Hi", "max_tokens": 200, "num_return_sequences": 2, "return_log_probs": True}
        pending = asyncio.ensure_future(rig.http.post("/v2/models/ensemble/generate", json=body, headers=KEY))
        for submit, count in zip(await rig.replica.take(2), (200, 100), strict=True):
            rig.replica.send(Output(submit.id, [260] * count, [Logprobs(-1.0, [])] * count, finish="length"))
        async with await pending as reply:
            answer = await reply.json()
        assert (answer["cum_log_probs"], answer["output_log_probs"]) == ([-200, -100], [-1] * 300 + [0] * 100)

    run(scenario)


def test_metadata_that_every_ping_would_repeat_is_limited(run):
    async def scenario(rig):
        body = {"input": "Hi", "metadata": {"note": "a" * 70_000}}
        async with rig.http.post("/v1/responses", json=body, headers=KEY) as reply:
            assert (reply.status, (await reply.json())["error"]["param"]) == (400, "metadata")

    run(scenario)
