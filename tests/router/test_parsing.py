"""From a body's bytes to what a rank would be sent."""

import json

import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

from shardline_core import wire
from shardline_core.errors import ApiError
from shardline_core.messages import Command, Submit
from shardline_router.processing.input import InputProcessor
from shardline_router.protocols.body import parse_object
from shardline_router.protocols.openai.schema import ChatBody, CompletionBody
from shardline_router.protocols.openai.translation import to_request
from shardline_router.protocols.validation import validate

HELLO = [{"role": "user", "content": "Hello"}]


@pytest.fixture(scope="module")
def processor(served):
    return InputProcessor(served())


def complete(processor, **fields):
    body = parse_object(json.dumps({"prompt": "Hello"} | fields).encode())
    return processor.process(to_request(validate(body, CompletionBody)))


def chat(processor, **fields):
    body = parse_object(json.dumps({"messages": HELLO} | fields).encode())
    return processor.process(to_request(validate(body, ChatBody)))


def sampling(tokenized):
    return tokenized.prompts[0].sampling


def refusal(call, *args, **fields):
    with pytest.raises(ApiError) as caught:
        call(*args, **fields)
    assert caught.value.status == 400
    return caught.value


@pytest.mark.parametrize("encoding", ["utf-8", "utf-8-sig", "utf-16", "utf-16-le", "utf-16-be", "utf-32"])
def test_a_body_reads_the_same_in_any_unicode_encoding(encoding):
    assert parse_object('{"prompt": "é🙂"}\r\n'.encode(encoding)) == {"prompt": "é🙂"}


@pytest.mark.parametrize(
    ("body", "words"),
    [
        (b"", "not valid JSON"),
        (b'{"prompt": "a",}', "line 1 column 16"),
        (b"[1]", "must be a JSON object"),
        (b'{"prompt": "\xe9"}', "not valid UTF-8 at byte 12"),
        (rb'{"prompt": "\ud83d"}', "lone surrogate"),
        (rb'{"\udc00": 1}', "lone surrogate"),
        (b'{"seed": ' + b"9" * 5000 + b"}", "digits"),
        (b'{"metadata": ' + b"[" * 64 + b"]" * 64 + b"}", "limit of 64"),
        (b"[" * 100_000, "limit of 64"),
        (rb'{"user": "\"\\", "prompt": [' + b"[]," * 200_000 + b"[]]}", "200003 arrays and objects"),
    ],
    ids=lambda value: value if isinstance(value, str) else "",
)
def test_a_malformed_body_is_refused_with_its_cause(body, words):
    assert words in refusal(parse_object, body).message


def test_nesting_up_to_the_limit_and_brackets_in_strings_pass():
    parse_object(b'{"prompt": "' + b"[" * 200_000 + b'", "metadata": ' + b"[" * 63 + b"]" * 63 + b"}")


@pytest.mark.parametrize(
    ("name", "value", "words"),
    [
        ("temperature", 2.5, "<= 2.0; got 2.5"),
        ("temperature", float("nan"), "got nan"),
        ("temperature", "hot", "expected float; got 'hot'"),
        ("temperature", 10**400, "got 1000"),
        ("top_p", float("inf"), "got inf"),
        ("top_k", -2, ">= -1; got -2"),
        ("n", True, "expected int; got True"),
        ("n", 129, "<= 128; got 129"),
        ("max_tokens", 1.5, "got 1.5"),
        ("max_tokens", 256, "at most 255; got 256"),
        ("max_tokens", 10**30, "at most 255"),
        ("min_tokens", 17, "which is 16; got 17"),
        ("repetition_penalty", 0, ">= 0.01; got 0"),
        ("seed", 2**64, "got 18446744073709551616"),
        ("logprobs", 21, "<= 20; got 21"),
        ("logit_bias", {"cat": 1}, "got 'cat'"),
        ("logit_bias", {"49152": 1}, "0 to 49151"),
        ("logit_bias", {"5": 101}, "<= 100"),
        ("stop", ["a"] * 65, "<= 64; got length 65"),
        ("stop", "a" * 1025, "<= 1024; got length 1025"),
        ("stop_token_ids", [-1], "token id -1"),
        ("prompt", "", "at least 1"),
        ("prompt", [], "length >= 1"),
        ("prompt", [[1], []], "at least 1"),
        ("prompt", [1, "a"], "only strings"),
        ("prompt", [49152], "token id 49152"),
        ("prompt", [1] * 256, "256 tokens, and the prompt has 256"),
        ("prompt", "a" * 9000, "9000 characters"),
        ("prompt", ["a"] * 1025, "the limit is 1024"),
        ("prompt", None, "required"),
        ("best_of", 2, "equals n"),
        ("truncate_prompt_tokens", 0, "-1, or 1 or more"),
        ("suffix", "x", "not supported"),
        ("temprature", 1, "Did you mean temperature?"),
    ],
    ids=lambda value: str(value)[:20],
)
def test_a_refusal_names_the_parameter_the_limit_and_the_value(processor, name, value, words):
    error = refusal(complete, processor, **{name: value})
    assert error.param == name
    assert words in error.message


@pytest.mark.parametrize(
    ("fields", "param"),
    [
        ({"tools": [{"type": "function"}]}, "tools[0].function"),
        ({"tools": [{"function": {"name": "a b"}}]}, "tools[0].function.name"),
        ({"tools": [{"function": {"name": "a"}}] * 2}, "tools[1].function.name"),
        ({"tools": [{"type": "custom", "function": {"name": "a"}}]}, "tools[0].type"),
        ({"tool_choice": "required"}, "tool_choice"),
        ({"tool_choice": "always"}, "tool_choice"),
        ({"tools": [{"function": {"name": "a"}}], "tool_choice": {"function": {"name": "b"}}}, "tool_choice"),
        ({"tools": [{"function": {"name": "a"}}], "tool_choice": {"type": "function"}}, "tool_choice.function"),
        ({"response_format": {"type": "xml"}}, "response_format.type"),
        ({"response_format": {"type": "json_schema"}}, "response_format.json_schema"),
        ({"response_format": {"type": "json_object"}, "guided_regex": "a"}, "guided_regex"),
        ({"structured_outputs": {"choice": []}}, "structured_outputs.choice"),
        ({"structured_outputs": {"regexp": "a"}}, "structured_outputs.regexp"),
        ({"structured_outputs": {"regex": "a" * 600_000}}, "structured_outputs.regex"),
        ({"structured_outputs": {"regex": "a" * 300_000}, "n": 128}, "structured_outputs.regex"),
        ({"bad_words": ["a"] * 1025}, "bad_words"),
        ({"chat_template_kwargs": {"chat_template": "{{ 1 }}"}}, "chat_template_kwargs"),
        ({"continue_final_message": True, "add_generation_prompt": True}, "continue_final_message"),
        ({"top_logprobs": 2}, "top_logprobs"),
        ({"max_completion_tokens": 999}, "max_completion_tokens"),
        ({"stream_options": {"verbose": True}}, "stream_options.verbose"),
        ({"messages": []}, "messages"),
        ({"messages": [{"role": "user"}]}, "messages[0].content"),
        ({"messages": [{"content": "a"}]}, "messages[0].role"),
        ({"messages": [{"role": "robot", "content": "a"}]}, "messages[0].role"),
        ({"messages": [*HELLO, {"role": "assistant", "toolCalls": []}]}, "messages[1].toolCalls"),
        ({"messages": [*HELLO, {"role": "assistant", "tool_calls": [{}]}]}, "messages[1].tool_calls[0].function"),
        ({"messages": [{"role": "user", "content": [{"type": "input_audio"}]}]}, "messages[0].content[0].type"),
    ],
)
def test_a_chat_refusal_points_into_the_body(processor, fields, param):
    assert refusal(chat, processor, **fields).param == param


def test_null_and_values_that_ask_for_nothing_change_nothing(processor):
    nulls = dict.fromkeys({*ChatBody.__struct_fields__, *ChatBody.unsupported} - {"messages", "seed"})
    idle = {"tools": [], "tool_choice": "none", "response_format": {"type": "text"}, "store": False, "best_of": 1}
    idle |= {"user": "u", "metadata": {"a": "b"}, "stop": [""], "top_k": -1, "n": 1.0}
    idle |= {"request_id": "a", "guided_decoding_backend": "outlines", "structured_outputs": {"disable_fallback": True}}
    assert chat(processor, seed=1, **nulls) == chat(processor, seed=1, **idle) == chat(processor, seed=1)


def test_text_parts_and_echoed_messages_read_like_plain_ones(processor):
    plain = [{"role": "user", "content": "a\nb"}, {"role": "assistant", "content": "c"}]
    parts = [{"type": "text", "text": "a"}, "b"]
    echoed = {"tool_calls": None, "function_call": None, "refusal": None, "audio": None, "annotations": []}
    echoed |= {"provider_specific_fields": {}, "id": 1, "content": [{"type": "output_text", "text": "c"}]}
    dressed = [{"role": "user", "content": parts}, plain[1] | echoed]
    assert chat(processor, seed=1, messages=dressed) == chat(processor, seed=1, messages=plain)


def test_default_lengths_give_way_to_the_context(processor):
    assert sampling(complete(processor)).max_tokens == 16
    assert sampling(complete(processor, prompt=[1] * 250)).max_tokens == 6
    assert sampling(complete(processor, prompt=[1] * 256, max_tokens=0)).max_tokens == 0
    [prompt] = chat(processor).prompts
    assert prompt.sampling.max_tokens == 256 - len(prompt.tokens)


def test_a_prompt_is_cut_from_its_start_on_request(processor):
    def kept(count, **fields):
        return complete(processor, prompt=list(range(300)), truncate_prompt_tokens=count, **fields).prompts[0].tokens

    assert kept(3) == [297, 298, 299]
    assert kept(-1, max_tokens=6) == list(range(50, 300)) and len(kept(-1)) == 240
    [prompt] = complete(processor, prompt="one two three", truncate_prompt_tokens=2, echo=True).prompts
    assert (prompt.echo.text, prompt.echo.offsets) == (" two three", [0, 4])
    assert refusal(kept, -1, max_tokens=256).code == "context_length_exceeded"


def test_every_request_has_an_unsigned_seed(processor):
    assert (
        sampling(complete(processor, seed=-2)).seed == sampling(complete(processor, seed=2**64 - 2)).seed == 2**64 - 2
    )
    assert sampling(complete(processor)).seed != sampling(complete(processor)).seed


def test_ignore_eos_keeps_the_clients_own_stop_tokens(processor):
    assert sampling(complete(processor, stop_token_ids=[9])).stop_tokens == (2, 9)
    assert sampling(complete(processor, stop_token_ids=[9], ignore_eos=True)).stop_tokens == (9,)


def test_a_bad_word_is_banned_with_and_without_a_space_before_it(served, tokenizer):
    runs = sampling(complete(InputProcessor(served(tokenizer=tokenizer)), bad_words=[" the cat", "", "\n"])).bad_words
    assert {b"".join(map(tokenizer.vocabulary.bytes_of, run)) for run in runs} == {b"the cat", b" the cat", b"\n"}


def test_values_too_small_for_float32_mean_greedy(processor):
    assert sampling(complete(processor, temperature=1e-60)).temperature == 0
    assert sampling(complete(processor, top_p=0)).temperature == 0


def test_a_prompt_has_one_bos_whether_or_not_a_template_wrote_it(sentencepiece, served):
    processor = InputProcessor(served(tokenizer=sentencepiece))
    assert chat(processor).prompts[0].tokens.count(1) == complete(processor).prompts[0].tokens.count(1) == 1
    assert complete(processor, prompt="").prompts[0].tokens == [1]
    assert chat(processor, add_special_tokens=True).prompts[0].tokens.count(1) == 2
    for echo in False, True:
        assert 1 not in complete(processor, add_special_tokens=False, echo=echo).prompts[0].tokens


def test_text_whose_tokens_the_model_lacks_is_refused(served):
    assert "0 to 99" in refusal(complete, InputProcessor(served(vocab_size=100))).message


scalars = st.none() | st.booleans() | st.integers(-3, 30) | st.integers() | st.floats() | st.text(max_size=4)
scalars |= st.sampled_from([2**63, 2**64, -(10**400), 10**400])
keys = st.sampled_from(["7", "07", "role", "content", "type", "text", "include_usage", "`$.a[0]`"])
values = st.recursive(scalars, lambda inner: st.lists(inner, max_size=3) | st.dictionaries(keys, inner), max_leaves=5)


@pytest.mark.parametrize(("send", "shape"), [(complete, CompletionBody), (chat, ChatBody)])
@settings(derandomize=True, deadline=None, max_examples=500, database=None)
@given(data=st.data())
def test_any_value_is_refused_or_fit_for_a_rank(processor, send, shape, data):
    fields = data.draw(st.dictionaries(st.sampled_from(shape.__struct_fields__), values, min_size=1, max_size=2))
    try:
        tokenized = send(processor, **fields)
    except ApiError as error:
        assert error.status == 400
        assert error.param
        return
    for prompt in tokenized.prompts:
        submit = Submit(1, prompt.tokens, prompt.sampling, tokenized.cache_salt)
        assert list(wire.Decoder(Command).feed(wire.encode(submit))) == [submit]
        assert 0 < len(prompt.tokens) <= 256 - prompt.sampling.max_tokens
        assert len(dict(prompt.sampling.logit_bias)) == len(prompt.sampling.logit_bias)


def test_no_request_draws_the_tokens_that_the_model_suppresses(served):
    processor = InputProcessor(served(suppressed_tokens=(7, 9)))
    assert {(7,), (9,)} == set(map(tuple, sampling(complete(processor)).bad_words))
    assert {(7,), (9,)} < set(map(tuple, sampling(chat(processor, bad_words=["cat"])).bad_words))


@pytest.mark.parametrize("notes", [{"functionCall": None}, {"tool_calls": None, "toolCalls": []}])
def test_the_notes_that_frameworks_leave_in_a_message_are_ignored(processor, notes):
    answer = {"role": "assistant", "content": "Hi"}
    plain, noted = (chat(processor, messages=[*HELLO, answer | each, *HELLO]) for each in ({}, notes))
    assert noted.prompts[0].tokens == plain.prompts[0].tokens
