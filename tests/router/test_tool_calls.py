"""Tool calls and thoughts in each family's format: the prompt, the grammar and the reading of the reply."""

import json
import shutil
from pathlib import Path

import jsonschema
import pydantic
import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

from benchmarks.schemas import record
from chatting import CITY, END, GET, PING, SCHEMAS, SPECIAL, TEMPLATES, TOOLS, Family, calls_of, families
from shardline_core.errors import SetupError
from shardline_core.tokenizer.template import read_template
from shardline_core.tokenizer.tokenizer import Tokenizer

THINKING = {"chat_template_kwargs": {"thinking": True}}
BOTH = [("get", CITY), ("ping", "{}")]
CALLING = [
    ("hermes", f"Let me see.\n<tool_call>\n{GET}\n</tool_call>\n<tool_call>\n{PING}\n</tool_call>", "Let me see."),
    ("hermes", f'<tool_call>{{"arguments": {CITY}, "name": "get"}}</tool_call><tool_call>{{"name": "ping"}}', None),
    ("hermes", f'<tool_call>{{"name": "get", "arguments": {json.dumps(CITY)}}}</tool_call>{PING}', None),
    ("hermes", f"<tool_call>{GET[:-1]}</tool_call>[a] b <tool_call>{PING}</tool_call>\n", "[a] b"),
    ("llama", f"{GET}; {PING}".replace("arguments", "parameters"), None),
    ("llama", f'<|python_tag|>{{"type": "function", {GET[1:]}; {PING}', None),
    ("mistral", f'[TOOL_CALLS] [{GET[:-1]}, "id": "abcdefghi"}}, {PING}]', None),
    ("infix", f"Sure[TOOL_CALLS]get[CALL_ID]abcdefghi[ARGS]{CITY}[TOOL_CALLS]ping[ARGS]{{}}", "Sure"),
    ("granite", f"<|tool_call|>[{GET}, {PING}]", None),
    ("granite", f"<tool_call>[\n  {GET},\n  {PING}\n]", None),
    ("granite", f" [{GET},{PING}]", None),
    ("plain", f"<tool_call>[{GET}, {PING}]</tool_call>", None),
    ("thinker", f"<think>\nNo <tool_call>{PING}\n</think>\n\n<tool_call>{GET}</tool_call><tool_call>{PING}", None),
]


@pytest.fixture(scope="module")
def family(sentencepiece_folder, served):
    return families(sentencepiece_folder, served)


@pytest.mark.parametrize(("name", "reply", "content"), CALLING)
def test_calls_are_read_alike_streamed_and_plain_wherever_they_are_cut(family, name, reply, content):
    model = family(name)
    tokenized, tokens = model.process(), model.tokens(reply)
    message, finish = model.read(tokenized, [*tokens, END])
    assert (message["content"], calls_of(message), finish) == (content, BOTH, "tool_calls")
    assert {len(call["id"]) for call in message["tool_calls"]} == {9 if name in ("mistral", "infix") else 29}
    assert len({call["id"] for call in message["tool_calls"]}) == 2
    marked = tokens.index(model.tokens(">")[0]) if reply.startswith("<tool_call>") else 0
    for end in range(1, len(tokens)):
        cut, finish = model.read(tokenized, tokens[:end], "length")
        assert finish == "length"
        for (called, arguments), whole in zip(calls_of(cut), BOTH, strict=False):
            assert called == whole[0] and whole[1].startswith(arguments.rstrip("\ufffd"))
        if content is None and (calls_of(cut) or (marked and end > marked)):
            assert not cut["content"]

    message, finish = model.read(model.process(parallel_tool_calls=False), [*tokens, END])
    assert (calls_of(message), finish) == (BOTH[:1], "tool_calls")


def test_tagged_arguments_become_json_of_the_types_in_the_schema(family):
    text, maybe = {"type": "string"}, {"anyOf": [{"type": "string"}, {"type": "null"}]}
    schema = record(code=text, zip=maybe, none=maybe, n={"type": "integer"}, on={"type": "boolean"}, list={})
    written = {"code": ' a <b>"é"\n', "zip": "150", "none": "None", "n": "150", "on": "True", "list": "[1]", "x": "y"}
    tags = "".join(f"<parameter={key}>\n{value}\n</parameter>\n" for key, value in written.items())
    reply = f"So.\n<tool_call>\n<function=put>\n{tags}</function>\n</tool_call>\n<tool_call><function=ping></function>"
    model = family("hermes")
    tokenized = model.process(tools=[*TOOLS, {"function": {"name": "put", "parameters": schema}}])
    message, finish = model.read(tokenized, tokens := model.tokens(reply))
    arguments = written | {"none": None, "n": 150, "on": True, "list": [1]}
    assert [(name, json.loads(text)) for name, text in calls_of(message)] == [("put", arguments), ("ping", {})]
    assert (message["content"], finish) == ("So.", "tool_calls")
    for end in range(len("So.\n<tool_call>"), len(tokens), 3):
        assert model.read(tokenized, tokens[:end], "length")[0]["content"].strip() == "So."


@pytest.mark.parametrize("name", ["hermes", "llama", "granite", "infix"])
@pytest.mark.parametrize(
    "reply",
    [
        " Two <tool_calls> a < b \n\n",
        '{"name": "get", "age": 3}',
        '{"name": "Ada", "arguments": {}}',
        "[1, 2] and <tool_call> alone",
    ],
)
def test_what_is_no_call_stays_content(family, name, reply):
    model = family(name)
    message, finish = model.read(model.process(), model.tokens(reply))
    assert (message["content"], calls_of(message), finish) == (reply, [], "stop")


PIECES = [*SPECIAL, "<tool_call>", "</tool_call>", "<think>", "</think>", GET, '{"name": "get"', '"arguments":', "get"]
PIECES += ["<function=get>", "<parameter=city>", "</parameter>", "</function>", "<response>", "</response>"]


@settings(derandomize=True, deadline=None, max_examples=200, database=None)
@given(
    st.sampled_from(list(TEMPLATES)), st.lists(st.sampled_from([*PIECES, *'{}[],:"\\ a']), min_size=1), st.booleans()
)
def test_any_reply_is_read_alike_streamed_and_plain(family, name, pieces, cut):
    model = family(name)
    message, _ = model.read(model.process(stop=["aa"]), model.tokens("".join(pieces)), "length" if cut else "stop")
    assert {called for called, _ in calls_of(message)} <= {"get"}
    assert not any(mark in (message["content"] or "") for mark in SPECIAL)


@pytest.mark.parametrize("name", TEMPLATES)
def test_required_and_named_calls_fit_their_schemas(family, name):
    model, seen = family(name), set()
    start = {"prompted": "hm</think>\n\n", "thinker": "<think>hm</think>", "wrapped": "<think>hm</think>"}.get(name, "")
    for seed in range(12):
        choice = {"type": "function", "function": {"name": "get_tree"}} if seed < 2 else "required"
        tokenized = model.process(tool_choice=choice, parallel_tool_calls=seed != 2)
        message, finish = model.read(tokenized, model.wander(tokenized, seed, start))
        calls = calls_of(message)
        assert (message["content"], message.get("reasoning"), finish) == (None, "hm" if start else None, "tool_calls")
        assert len(calls) == 1 or seed > 2
        for called, arguments in calls:
            assert called == "get_tree" or seed >= 2
            jsonschema.validate(json.loads(arguments), SCHEMAS[called] or {"const": {}})
        seen |= {called for called, _ in calls} | {len(calls) > 1}
    assert seen == {*SCHEMAS, False, True}


@pytest.mark.parametrize(
    ("name", "opening"),
    [("hermes", "Well <tool_call>"), ("granite", "<|tool_call|>"), ("infix", "So[TOOL_CALLS]"), ("llama", "{")],
)
def test_a_model_that_may_choose_is_held_to_strict_tools_and_to_the_response_format(family, name, opening):
    model = family(name)
    strict = model.process(tools=[{"function": TOOLS[0]["function"] | {"strict": True}}])
    message, _ = model.read(strict, model.wander(strict, 0, opening))
    jsonschema.validate(json.loads(calls_of(message)[0][1]), SCHEMAS["get"])
    assert model.read(strict, model.wander(strict, 1, "No need."))[0]["content"].startswith("No need.")

    either = model.process(
        response_format={"type": "json_schema", "json_schema": {"schema": record(name={"const": 1})}}
    )
    answer = model.read(either, model.wander(either, 0, '{"name":1'))[0]
    assert json.loads(answer["content"]) == {"name": 1}
    opening = '{"name":"' if name == "llama" else opening.removeprefix("Well ").removeprefix("So")
    assert model.read(either, model.wander(either, 0, opening))[1] == "tool_calls"


@pytest.mark.parametrize(("name", "opening"), [("hermes", '<tool_call>{"name":"'), ("infix", "[TOOL_CALLS]")])
def test_one_strict_tool_leaves_the_arguments_of_another_free(family, name, opening):
    model, unique = family(name), record(tags={"type": "array", "uniqueItems": True})
    tools = [{"function": TOOLS[0]["function"] | {"strict": True}}, {"function": {"name": "tag", "parameters": unique}}]
    tokenized = model.process(tools=tools, parallel_tool_calls=False)
    free = 'tag[ARGS]{"x":1}' if name == "infix" else 'tag","arguments":{"x":1}'
    assert calls_of(model.read(tokenized, model.wander(tokenized, 0, opening + free))[0]) == [("tag", '{"x":1}')]
    [(called, arguments)] = calls_of(model.read(tokenized, model.wander(tokenized, 0, opening + "g"))[0])
    assert called == "get"
    jsonschema.validate(json.loads(arguments), SCHEMAS["get"])


@pytest.mark.parametrize(
    ("name", "fields", "reply", "reasoning", "content"),
    [
        ("thinker", {}, "<think>\na\n\nb\n</think>\n\nthe <think> tag \n", "a\n\nb", "the <think> tag \n"),
        ("thinker", {}, " <thin air", None, " <thin air"),
        ("thinker", {}, "<think>a </thi", "a", ""),
        ("thinker", {"chat_template_kwargs": {"enable_thinking": False}}, "<think>a", "a", ""),
        ("thinker", {"reasoning_effort": "none"}, "</think>\n\na", None, "a"),
        ("prompted", {}, "a</think>b", "a", "b"),
        ("prompted", {"include_reasoning": False}, "a</think>b", None, "b"),
        ("wrapped", THINKING, "<think>a</think><response>b</response>", "a", "b"),
        ("wrapped", {}, "<response>b</response>", None, "<response>b</response>"),
        ("spoken", THINKING, "Here is my thought process:\na\n\nHere is my response:\n\nb", "a", "b"),
        ("spoken", {}, "Here is my thought process: a", None, "Here is my thought process: a"),
        ("hermes", {}, "<think>a</think>b", None, "<think>a</think>b"),
    ],
)
def test_thoughts_go_to_their_own_field(family, name, fields, reply, reasoning, content):
    model = family(name)
    message, _ = model.read(model.process(tools=[], **fields), model.tokens(reply), "length")
    assert (message.get("reasoning"), message["content"]) == (reasoning, content)


@pytest.mark.parametrize(("name", "start"), [("thinker", "<think>{a}</think>\n\n"), ("prompted", "{a}</think>")])
def test_a_structure_applies_after_the_thoughts(family, name, start):
    model = family(name)
    tokenized = model.process(tools=[], structured_outputs={"choice": [" yes"]})
    message, _ = model.read(tokenized, model.wander(tokenized, 0, start))
    assert (message["reasoning"], message["content"]) == ("{a}", " yes")


@pytest.mark.parametrize(
    ("name", "written"),
    [
        ("hermes", '(assistant)<tool_call>get{"a": 1}</tool_call><tool_call>ping"{\\""</tool_call>(tool)x(tool)y'),
        ("llama", '(assistant)get{"a": 1}(assistant)ping"{\\""(tool)x(tool)y'),
        ("mistral", '(assistant)[TOOL_CALLS]get{"a": 1}[TOOL_CALLS]ping"{\\""(tool)x(tool)y'),
        ("granite", '[{"name": "get", "arguments": {"a": 1}},{"name": "ping", "arguments": "{\\""}](tool)x(tool)y'),
        ("plain", "</tool_call>(user)<tool_response>\nx\n</tool_response>\n<tool_response>\ny\n</tool_response>"),
    ],
)
def test_calls_and_results_reach_the_prompt_whatever_the_template_knows(family, name, written):
    calls = [("get", '{"a":1}'), ("ping", '{"')]  # the second was cut short
    calls = [{"id": f"call_{each}", "function": {"name": each, "arguments": text}} for each, text in calls]
    results = [{"role": "tool", "tool_call_id": call["id"], "content": x} for call, x in zip(calls, "xy", strict=True)]
    history = [{"role": "user", "content": "hi"}, {"role": "assistant", "tool_calls": calls}, *results]
    assert family(name).prompt(messages=history).endswith(written)
    assert "get_tree" in family(name).prompt()
    assert family(name).prompt(tool_choice="none") == "(user)hi"


def test_a_template_is_given_documents_and_the_names_of_the_tools_that_answered(family):
    call = {"id": "1", "function": {"name": "get"}}
    history = [{"role": "assistant", "tool_calls": [call]}, {"role": "tool", "tool_call_id": "1", "content": None}]
    model = family("hermes", "{{ documents[0].text if documents }} {{ messages[-1].name }}")
    assert model.prompt(messages=history, documents=[{"text": "a"}]).endswith("(tool)a get")


def test_the_schemas_that_libraries_write_are_enforced(family):
    class Upload(pydantic.BaseModel):
        id: pydantic.UUID4
        path: Path

    absent = {"anyOf": [{"not": {}}, {"const": None}], "enum": None}
    schema = Upload.model_json_schema() | {"$schema": "http://json-schema.org/schema#"}
    schema["properties"]["path"]["maxLength"], schema["properties"]["note"] = 2.0, absent
    model = family("hermes")
    tokenized = model.process(tools=[], response_format={"type": "json_object", "schema": schema})
    for seed in range(4):
        reply = json.loads(model.read(tokenized, model.wander(tokenized, seed))[0]["content"])
        assert Upload.model_validate(reply) and reply.get("note") is None


@pytest.mark.parametrize("encoding", ["utf-8", "utf-8-sig", "utf-16"])
def test_a_template_file_replaces_the_models_own(sentencepiece_folder, served, tmp_path, encoding):
    (file := tmp_path / "chat.jinja").write_bytes("{{ messages[0].content }}\r\né{{ mood }}\r\n".encode(encoding))
    model = Family(served(tokenizer=Tokenizer.load(sentencepiece_folder, [], read_template(str(file)))))
    assert model.prompt(tools=[], chat_template_kwargs={"mood": "calm"}) == "hi\nécalm"


def test_a_bad_template_file_is_refused_at_the_start(sentencepiece_folder, tmp_path):
    with pytest.raises(SetupError, match="not valid Jinja, at line 2"):
        Tokenizer.load(sentencepiece_folder, [], read_template("a\n{% for m in %}"))
    with pytest.raises(SetupError, match="Cannot read"):
        read_template(str(tmp_path / "lost.jinja"))
    with pytest.raises(SetupError, match="never uses"):
        read_template(shutil.copy(sentencepiece_folder / "tokenizer.json", tmp_path))
