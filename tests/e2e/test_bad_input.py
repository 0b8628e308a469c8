"""Bad requests get a 4xx in OpenAI's shape, and untidy ones get the same answer as clean ones."""

import gzip
import http.client
import json
import zlib
from urllib.parse import urlsplit

import openai
import pytest

LIMIT = 16 << 20
CLEAN = json.dumps({"prompt": "Grüße", "seed": 1, "max_tokens": 4}, ensure_ascii=False)


def send(server, body=None, path="/v1/completions", method="POST", headers=None):
    connection = http.client.HTTPConnection(urlsplit(server.url).netloc, timeout=60)
    try:
        connection.request(method, path, body, headers or {})
        response = connection.getresponse()
        assert response.headers.get_content_type() == "application/json"
        return response.status, json.load(response)
    finally:
        connection.close()


def refusal(server, *args, **options):
    status, reply = send(server, *args, **options)
    assert set(reply["error"]) == {"message", "type", "param", "code"}
    assert len(reply["error"]["message"]) < 400
    return status, reply["error"]["code"]


@pytest.fixture(autouse=True)
def replicas_survive(tiny_server):
    yield
    assert send(tiny_server, CLEAN.encode())[0] == 200
    assert {(each["state"], each["restarts"]) for each in tiny_server.status()["replicas"]} == {("ready", 0)}


@pytest.mark.parametrize("stream", [False, True])
@pytest.mark.parametrize(
    "fields",
    [
        {"prompt": [49152]},
        {"prompt": [-1]},
        {"prompt": [2**70]},
        {"prompt": ["fine", ""]},
        {"prompt": "word " * 600},
        {"prompt": {"text": "a"}},
        {"max_tokens": 512},
        {"max_tokens": -2},
        {"max_tokens": "4"},
        {"temperature": -0.5},
        {"n": 0},
        {"n": 49},
        {"logit_bias": {"49152": 1}},
        {"stop_token_ids": [49152]},
        {"suffix": "end"},
        {"guided_regex": "(a"},
    ],
    ids=lambda fields: str(fields)[:30],
)
def test_a_bad_parameter_is_refused_by_name_before_any_stream(tiny_server, fields, stream):
    with pytest.raises(openai.BadRequestError) as caught:
        tiny_server.client.completions.create(model=tiny_server.model, prompt="a", stream=stream, extra_body=fields)
    assert [caught.value.param] == list(fields)


def test_an_image_is_refused_by_name(tiny_server):
    content = [{"type": "text", "text": "What is it?"}, {"type": "image_url", "image_url": {"url": "data:,"}}]
    with pytest.raises(
        openai.BadRequestError, match=r"messages\[0\].content\[1\] cannot be read: this model takes no images"
    ):
        tiny_server.client.chat.completions.create(
            model=tiny_server.model, messages=[{"role": "user", "content": content}]
        )


@pytest.mark.parametrize(
    ("body", "expected"),
    [
        pytest.param(lambda: b"", (400, "invalid_json"), id="empty"),
        pytest.param(lambda: b'{"prompt": "a"', (400, "invalid_json"), id="cut short"),
        pytest.param(lambda: rb'{"prompt": "\ud800"}', (400, "invalid_json"), id="lone surrogate"),
        pytest.param(lambda: b'{"prompt": "a", "top_p": NaN}', (400, "invalid_value"), id="NaN"),
        pytest.param(lambda: b'{"prompt": "a", "top_p": 1e999}', (400, "invalid_value"), id="infinite"),
        pytest.param(lambda: b'{"prompt": ' + b"[" * 4_000_000, (400, "invalid_json"), id="deep"),
        pytest.param(lambda: b'{"prompt": "%b"}' % (b"a " * 7_000_000), (400, "context_length_exceeded"), id="long"),
        pytest.param(lambda: b'{"%b": 1}' % (b"a" * 1_000_000), (400, "missing_required_parameter"), id="long name"),
        pytest.param(lambda: b" " * (LIMIT + 1), (413, "body_too_large"), id="huge"),
        pytest.param(lambda: iter([b" " * (1 << 20)] * 17), (413, "body_too_large"), id="huge in chunks"),
        pytest.param(lambda: b'{"prompt": "a", "model": "gpt-4"}', (404, "model_not_found"), id="another model"),
    ],
)
def test_a_bad_body_is_refused(tiny_server, body, expected):
    assert refusal(tiny_server, body()) == expected


def test_a_compressed_body_is_held_to_the_same_limit(tiny_server):
    gzipped = {"Content-Encoding": "gzip"}
    assert refusal(tiny_server, gzip.compress(b" " * (LIMIT + 1)), headers=gzipped) == (413, "body_too_large")
    assert refusal(tiny_server, b"not gzip", headers=gzipped) == (400, "invalid_json")
    assert refusal(tiny_server, b"{}", headers={"Content-Encoding": "br"}) == (415, "unsupported_encoding")


@pytest.mark.parametrize(
    ("body", "headers"),
    [
        pytest.param(CLEAN.encode("utf-8-sig"), {}, id="BOM"),
        pytest.param(CLEAN.encode("utf-16"), {}, id="UTF-16"),
        pytest.param(CLEAN.encode(), {"Content-Type": "application/x-www-form-urlencoded"}, id="curl -d"),
        pytest.param(gzip.compress(CLEAN.encode()), {"Content-Encoding": "gzip"}, id="gzip"),
        pytest.param(zlib.compress(CLEAN.encode()), {"Content-Encoding": "deflate"}, id="deflate"),
    ],
)
def test_an_untidy_body_reads_like_a_clean_one(tiny_server, body, headers):
    assert send(tiny_server, body, headers=headers)[1]["choices"] == send(tiny_server, CLEAN.encode())[1]["choices"]


@pytest.mark.parametrize(
    "fields",
    [
        {"temperature": 1e-300},
        {"temperature": 0.00001, "repetition_penalty": 0.01},
        {"top_k": 10**30, "seed": 2**64 - 1},
        {"top_p": 0, "seed": -(2**63)},
        {"repetition_penalty": 100, "logit_bias": {"0": -100, "49151": 100}, "logprobs": 20},
        {"prompt": [49151] * 511, "max_tokens": 1},
        {"prompt": [0] * 512, "max_tokens": 0},
    ],
    ids=lambda fields: str(fields)[:30],
)
def test_values_at_the_limits_are_served(tiny_server, fields):
    assert send(tiny_server, json.dumps({"prompt": "a"} | fields))[0] == 200


def test_the_token_routes_check_their_input(tiny_server):
    assert refusal(tiny_server, "{}", "/tokenize") == (400, "invalid_value")
    assert refusal(tiny_server, '{"tokens": [49152]}', "/detokenize") == (400, "invalid_value")


def test_unknown_routes_and_methods_get_openais_error_shape(tiny_server):
    assert refusal(tiny_server, "{}", "/v1/audio/speech") == (404, "not_found")
    assert refusal(tiny_server, method="GET") == (405, "method_not_allowed")


def test_a_wrong_or_missing_key_gets_a_401_except_from_probes(server):
    with pytest.raises(openai.AuthenticationError):
        server.client.with_options(api_key="wrong").models.list()
    assert refusal(server, CLEAN.encode()) == (401, "missing_api_key")
    assert refusal(server, "{}", headers={"Authorization": b"Bearer \xff\xfe"}) == (401, "invalid_api_key")
    api_key = {"Authorization": f"Bearer {server.api_key}"}
    assert refusal(server, None, "/admin/status", "GET", api_key) == (401, "invalid_api_key")
    assert [send(server, None, path, "GET")[0] for path in ("/live", "/health")] == [200, 200]
