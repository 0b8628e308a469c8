"""The official client against a real server."""

import http.client
import json
import urllib.request
from collections import Counter, defaultdict
from urllib.parse import urlsplit

import openai
import pytest

from serving import wait_until

QUESTION = [{"role": "user", "content": "What is the capital of France? Answer in one sentence."}]
COUNTING = "1, 2, 3, 4,"
COLUMNS = ("tokens", "token_logprobs", "top_logprobs", "text_offset")
END = 2  # <|im_end|>


def complete(server, prompt, *, extra=None, **fields):
    return server.client.completions.create(model=server.model, prompt=prompt, extra_body=extra, **fields)


def chat(server, messages=QUESTION, *, extra=None, **fields):
    return server.client.chat.completions.create(model=server.model, messages=messages, extra_body=extra, **fields)


def post(server, path, **body):
    headers = {"Authorization": f"Bearer {server.api_key}"}
    with urllib.request.urlopen(urllib.request.Request(server.url + path, json.dumps(body).encode(), headers)) as reply:
        return json.load(reply)


def sequences(server):
    return sum(replica["running"] + replica["waiting"] for replica in server.status()["replicas"])


def counts(usage):
    return usage.prompt_tokens, usage.completion_tokens, usage.total_tokens


def by_choice(chunks):
    parts = defaultdict(list)
    for chunk in chunks:
        for choice in chunk.choices:
            parts[choice.index].append(choice)
    return parts


def test_chat_answers_and_ends_at_the_models_end_token(server):
    reply = chat(server, temperature=0, max_completion_tokens=60)
    [choice] = reply.choices
    assert "Paris" in choice.message.content
    assert "<|im_end|>" not in choice.message.content
    assert (choice.message.role, choice.finish_reason) == ("assistant", "stop")
    assert (reply.model, reply.system_fingerprint) == (server.model, server.status()["version"])
    assert reply.usage.prompt_tokens == post(server, "/tokenize", messages=QUESTION)["count"]


def test_a_reply_can_be_sent_back_with_developer_messages_and_text_parts(server):
    history = [{"role": "developer", "content": [{"type": "text", "text": "Be brief."}]}, *QUESTION]
    with server.client.chat.completions.stream(model=server.model, messages=history, max_tokens=4) as stream:
        streamed = [event.snapshot for event in stream if event.type == "chunk"][-1].choices[0].message
    plain = chat(server, history, max_tokens=4).choices[0].message
    history += [plain, *QUESTION, plain.model_dump(), *QUESTION, streamed.model_dump(), *QUESTION]
    assert chat(server, history, max_tokens=1, temperature=None, stop=None, tools=[]).usage.completion_tokens == 1


def test_text_token_ids_and_lists_of_either_give_the_same_completion(server):
    tokens = post(server, "/tokenize", prompt=COUNTING)["tokens"]
    assert post(server, "/detokenize", tokens=tokens) == {"prompt": COUNTING}
    for prompt, choices in ((COUNTING, 1), (tokens, 1), ([COUNTING] * 2, 2), ([tokens] * 2, 2)):
        reply = complete(server, prompt, temperature=0, max_tokens=6)
        assert [(choice.index, choice.text) for choice in reply.choices] == [(i, " 5, 6,") for i in range(choices)]
        assert reply.usage.prompt_tokens == len(tokens) * choices


def test_a_stop_string_that_spans_tokens_ends_the_reply_before_it(server):
    reply = complete(server, COUNTING, temperature=0, max_tokens=50, stop=["never", ", 7"])
    assert (reply.choices[0].text, reply.choices[0].finish_reason) == (" 5, 6", "stop")
    assert reply.usage.completion_tokens == 8
    late = complete(server, COUNTING, temperature=0, stop=",", extra={"min_tokens": 3})
    assert late.choices[0].text == " 5, 6"


def test_a_stop_token_ends_the_reply_unseen(server):
    comma = post(server, "/tokenize", prompt=",")["tokens"]
    reply = complete(server, COUNTING, temperature=0, extra={"stop_token_ids": comma, "ignore_eos": True})
    assert (reply.choices[0].text, reply.choices[0].finish_reason, reply.usage.completion_tokens) == (" 5", "stop", 3)


def test_echo_scores_a_prompt_as_generation_scored_it(server):
    generated = complete(server, COUNTING, temperature=0, max_tokens=5, logprobs=2).choices[0]
    text = COUNTING + generated.text
    reply = complete(server, text, echo=True, logprobs=2, max_tokens=0)
    [scored] = reply.choices
    assert (scored.text, scored.finish_reason, reply.usage.completion_tokens) == (text, "length", 0)
    assert scored.logprobs.token_logprobs[0] is scored.logprobs.top_logprobs[0] is None
    assert scored.logprobs.token_logprobs[-5:] == generated.logprobs.token_logprobs
    assert scored.logprobs.top_logprobs[-5:] == generated.logprobs.top_logprobs
    assert "".join(scored.logprobs.tokens) == text
    assert all(map(text.startswith, scored.logprobs.tokens, scored.logprobs.text_offset))


def test_a_prompt_of_one_token_can_be_scored(tiny_server):
    [choice] = complete(tiny_server, "a", echo=True, logprobs=0, max_tokens=0).choices
    assert (choice.text, choice.logprobs.token_logprobs) == ("a", [None])


@pytest.mark.parametrize("stop", [None, ["e", "\ufffd\ufffd"]])
def test_streamed_and_plain_completions_agree_exactly(tiny_server, stop):
    single_bytes = {str(token): 5 for token in range(100, 240)}
    fields = {
        "n": 2,
        "seed": 3,
        "max_tokens": 40,
        "logprobs": 2,
        "echo": True,
        "stop": stop,
        "logit_bias": single_bytes,
    }
    prompts = ["Grüße 🙂", "日本"]
    plain = complete(tiny_server, prompts, **fields)
    *chunks, last = complete(tiny_server, prompts, stream=True, stream_options={"include_usage": True}, **fields)
    streamed = by_choice(chunks)
    assert stop or any("\ufffd" in choice.text for choice in plain.choices)
    for choice in plain.choices:
        parts = streamed[choice.index]
        assert choice.text.startswith(prompts[choice.index // 2])
        assert "".join(part.text for part in parts) == choice.text
        assert [part.finish_reason for part in parts] == [None] * (len(parts) - 1) + [choice.finish_reason]
        for name in COLUMNS:
            assert [item for part in parts for item in getattr(part.logprobs, name)] == getattr(choice.logprobs, name)
    assert (last.choices, counts(last.usage)) == ([], counts(plain.usage))


def test_streamed_and_plain_chats_agree_and_their_bytes_spell_the_text(tiny_server):
    single_bytes = {str(token): 5 for token in range(100, 240)}
    fields = {"n": 2, "seed": -4, "max_tokens": 40, "logprobs": True, "top_logprobs": 3, "logit_bias": single_bytes}
    plain, streamed = chat(tiny_server, **fields), by_choice(chat(tiny_server, stream=True, **fields))
    for choice in plain.choices:
        first, *parts = streamed[choice.index]
        entries = choice.logprobs.content
        assert first.delta.role == "assistant"
        assert "".join(part.delta.content for part in parts) == choice.message.content
        assert [entry for part in parts for entry in part.logprobs.content] == entries
        assert parts[-1].finish_reason == choice.finish_reason
        assert (
            bytes(byte for entry in entries for byte in entry.bytes).decode(errors="replace") == choice.message.content
        )
        assert {len(entry.top_logprobs) for entry in entries} == {3}


def test_a_seed_repeats_its_choices_which_differ_from_each_other(tiny_server):
    def texts(**fields):
        return [choice.text for choice in complete(tiny_server, "Once", **fields).choices]

    three = texts(n=3, seed=7)
    assert len(set(three)) == 3
    assert texts(n=3, seed=7) == three
    assert texts(seed=7) == three[:1] != texts(seed=8)
    assert texts() != texts()


@pytest.mark.parametrize("extra", [{"top_k": 1}, {"top_p": 0.000002}, {"min_p": 1}], ids=str)
def test_the_narrowest_filters_are_greedy(tiny_server, extra):
    greedy = complete(tiny_server, "Once", temperature=0)
    assert complete(tiny_server, "Once", extra=extra).choices[0].text == greedy.choices[0].text


@pytest.mark.parametrize(
    "penalty", [{"presence_penalty": 2}, {"frequency_penalty": 2}, {"repetition_penalty": 9}], ids=str
)
def test_a_penalty_changes_a_repetitive_reply(server, penalty):
    fields = {"temperature": 0, "max_tokens": 20}
    plain = complete(server, "red blue red", **fields)
    assert complete(server, "red blue red", extra=penalty, **fields).choices[0].text != plain.choices[0].text


def test_the_end_token_gives_way_to_min_tokens_and_ignore_eos(tiny_server):
    def outcome(**extra):
        reply = complete(tiny_server, "Once", logit_bias={str(END): 100}, extra=extra)
        return reply.usage.completion_tokens, reply.choices[0].finish_reason

    assert [outcome(), outcome(min_tokens=4), outcome(ignore_eos=True)] == [(1, "stop"), (5, "stop"), (16, "length")]


def test_chat_runs_to_the_end_of_the_context_by_default(tiny_server):
    reply = chat(tiny_server, extra={"ignore_eos": True})
    assert (reply.usage.total_tokens, reply.choices[0].finish_reason) == (512, "length")


def test_documents_spread_over_replicas_and_their_questions_follow_them(tiny_server):
    def ask(document, question, **extra):
        raw = tiny_server.client.completions.with_raw_response.create(
            model=tiny_server.model, prompt=[9000 + document] * 400 + [question], max_tokens=1, extra_body=extra
        )
        return raw.headers["X-Shardline-Replica"], raw.parse().usage.prompt_tokens_details.cached_tokens

    homes = [ask(document, 1) for document in range(10)]
    assert set(Counter(homes)) == {("r0", 0), ("r1", 0)}
    assert [ask(document, 2) for document in range(10)] == [(replica, 400) for replica, _ in homes]
    assert ask(0, 2, cache_salt="another tenant")[1] == 0


def test_a_full_server_answers_429_and_recovers(tiny_server):
    with complete(tiny_server, "Once", n=48, max_tokens=500, stream=True, extra={"ignore_eos": True}):
        with pytest.raises(openai.RateLimitError) as caught:
            complete(tiny_server, "Once", n=48, max_tokens=1)
        assert caught.value.response.headers["Retry-After"]
    wait_until(lambda: sequences(tiny_server) == 0)
    assert len(complete(tiny_server, "Once", n=48, max_tokens=1).choices) == 48


@pytest.mark.parametrize("stream", [False, True])
def test_a_disconnect_frees_the_request(server, stream):
    body = {"prompt": "Once", "n": 4, "max_tokens": 2000, "ignore_eos": True, "stream": stream}
    connection = http.client.HTTPConnection(urlsplit(server.url).netloc)
    connection.request("POST", "/v1/completions", json.dumps(body), {"Authorization": f"Bearer {server.api_key}"})
    wait_until(lambda: sequences(server) == 4)
    connection.close()
    wait_until(lambda: sequences(server) == 0, seconds=10)


def test_the_model_is_listed_and_found_by_its_id(server):
    assert [model.id for model in server.client.models.list()] == [server.model]
    assert server.client.models.retrieve(server.model).max_model_len == 2048
    assert post(server, "/v1/completions", prompt="a", max_tokens=1)["model"] == server.model
    with pytest.raises(openai.NotFoundError):
        server.client.models.retrieve("another/model")
