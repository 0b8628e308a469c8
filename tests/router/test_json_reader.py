"""A large body, which is read in runs, means just what it would to json.loads."""

import json

import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

from shardline_core.errors import ApiError
from shardline_router import limits
from shardline_router.protocols import json_reader
from shardline_router.protocols.json_reader import read_json

TEXTS = st.text('a é中🙂"\\\n[]{},:1', max_size=40)
VALUES = st.recursive(
    st.none() | st.booleans() | st.integers(-(2**65), 2**65) | st.floats() | TEXTS | st.lists(st.integers(0, 300)),
    lambda inner: st.lists(inner, max_size=5) | st.dictionaries(TEXTS, inner, max_size=5),
    max_leaves=12,
)


def outcome(read, data):
    try:
        return repr(read(data))
    except (ApiError, ValueError):
        return "refused"


@settings(max_examples=300, derandomize=True, deadline=None, database=None)
@given(VALUES, st.booleans(), st.sampled_from([None, 1]), st.integers(0, 999), st.sampled_from(b'",:[]{} 1-\\\xff\n'))
def test_runs_cut_anywhere_give_the_same_value_or_the_same_refusal(value, escaped, indent, place, byte):
    def whole(data):
        value = json.loads(data.decode())
        json.dumps(value, ensure_ascii=False).encode()  # which fails for a lone surrogate
        return value

    data = json.dumps(value, ensure_ascii=escaped, indent=indent).encode()
    at = place % len(data)
    with pytest.MonkeyPatch.context() as patch:
        patch.setattr(json_reader, "WHOLE_BYTES", 0)
        patch.setattr(json_reader, "RUN_BYTES", 48 + place % 16)
        for each in data, data[:at], data[:at] + data[at + 1 :], data[:at] + bytes([byte]) + data[at:]:
            assert outcome(read_json, each) == outcome(whole, each)


@pytest.mark.parametrize("encoding", ["utf-8", "utf-8-sig", "utf-16"])
@pytest.mark.parametrize("escaped", [False, True])
def test_a_long_string_is_cut_within_no_character(encoding, escaped):
    value = {"prompt": "中🙂" * 50_000 + 'é\n"🙂' * 20_000}
    assert read_json(json.dumps(value, ensure_ascii=escaped).encode(encoding)) == value


def test_no_call_of_json_loads_gets_much_of_a_large_body(monkeypatch):
    sizes, loads = [], json.loads
    monkeypatch.setattr(json, "loads", lambda text: sizes.append(len(text)) or loads(text))
    value = {"ids": [[1000] * 4096] * 64, "text": "a" * (1 << 20), "notes": {str(i): None for i in range(60_000)}}
    read = read_json(json.dumps(value).encode())
    assert read == value and read["ids"][0][0] is read["ids"][-1][-1]
    assert max(sizes) < 140_000


@pytest.mark.parametrize(
    ("body", "words"),
    [
        (
            lambda: b"{%b}" % b",".join(b'"%d":0' % i for i in range(70_000)),
            "members in one object",
        ),
        (lambda: b"[%b1]" % (b"1," * (limits.MAX_ARRAY_ITEMS + 1)), "items in one array"),
        (lambda: b"[%b1]" % (b'"",' * (limits.MAX_VALUES + 1)), "values"),
        (lambda: b"[" * 200_000, "limit of 64"),
        (lambda: b'["%b\xe9"]' % (b"a" * 200_000), "not valid UTF-8 at byte 200002"),
        (lambda: b"[%b01]" % (b"1," * 100_000), "delimiter: byte 200002"),
    ],
    ids=lambda value: value if isinstance(value, str) else "",
)
def test_a_large_body_is_refused_with_its_cause(body, words):
    with pytest.raises(ApiError, match=words):
        read_json(body())


@pytest.mark.parametrize("odd", ["", "\\n", "\\/", '","', "é", "\\ud83d\\ude00", "\n", "\\x"])
@pytest.mark.parametrize("place", [0, 160 << 10, (160 << 10) - 1, 200_000])
def test_a_long_plain_string_may_have_anything_anywhere(odd, place):
    body = f'["{"a" * place}{odd}{"b" * 300_000}"]'.encode()
    if odd in ("\n", "\\x"):
        with pytest.raises(ApiError, match="not valid JSON"):
            read_json(body)
    else:
        assert read_json(body) == json.loads(body)
