"""Replies as models really write them: with marks left out, cut short, quoted, or begun by the prompt."""

import itertools
import json
import re
import sys
from enum import StrEnum
from random import Random

import pydantic
import pytest

from benchmarks.schemas import record
from chatting import END, calls_of, families
from reciter import CODER, write_reciter
from shardline import LLM
from shardline_core.errors import ApiError
from shardline_core.messages import Output
from shardline_router.processing.output import Delta, OutputProcessor
from shardline_router.processing.tools.parser import ReplyParser
from shardline_router.processing.tools.stops import StopFilter

TEXT = {"type": "string"}
SCHEMAS = {"get": record(city=TEXT, unit=TEXT), "ls": record(), "write": record(text=TEXT, lines={"type": "array"})}
TOOLS = [{"type": "function", "function": {"name": name, "parameters": each}} for name, each in SCHEMAS.items()]
OSLO, BOTH, LS = ("get", {"city": "Oslo"}), ("get", {"city": "Oslo", "unit": "C"}), ("ls", {})
JSON = '{"name": "get", "arguments": {"city": "Oslo"}}'
CALL = f"<tool_call>\n{JSON}\n</tool_call>"


def tagged(name, **values):
    tags = "".join(f"<parameter={key}>\n{value}\n</parameter>\n" for key, value in values.items())
    return f"<tool_call>\n<function={name}>\n{tags}</function>\n</tool_call>"


@pytest.fixture(scope="module")
def family(sentencepiece_folder, served):
    return families(sentencepiece_folder, served)


def read(model, reply, finish="stop", **fields):
    """The reasoning, content and calls, once the stream has been seen to agree with the plain reply."""
    tokens = model.tokens(reply) + [END] * (finish == "stop")
    message, reason = model.read(model.process(**{"tools": TOOLS} | fields), tokens, finish)
    calls = [(name, json.loads(arguments)) for name, arguments in calls_of(message)]
    assert reason == ("tool_calls" if calls and finish == "stop" else finish)
    return message.get("reasoning") or "", message["content"] or "", calls


@pytest.mark.parametrize(
    ("name", "reply", "content", "calls"),
    [
        ("hermes", "Let me look.\n\n<function=ls>\n</function>\n</tool_call>", "Let me look.", [LS]),
        ("hermes", "So. <function=ls></function>", "So.", [LS]),
        ("hermes", f"I will use {CALL} Done.", "I will use Done.", [OSLO]),
        ("hermes", "So. <function=ls></function></tool_call> Done.", "So. Done.", [LS]),
        ("hermes", "<function=get>\n<parameter=city>\nOslo\n<parameter=unit>\nC\n</parameter>", "", [BOTH]),
        ("hermes", "<function=get><parameter=city>Oslo<parameter=unit>C</function>", "", [BOTH]),
        ("hermes", "<tool_call>\n<function=get>\n<parameter=city>\nOslo</function>\n</tool_call>", "", [OSLO]),
        ("hermes", "<function=get>\n<parameter=city>\nOslo\n</function>\nDone.", "Done.", [OSLO]),
        ("hermes", "<function=get>\n<parameter=city>\nOslo\n</tool_call>\n<function=ls>\n</function>", "", [OSLO, LS]),
        ("hermes", '<function="get"><parameter="city">Oslo</parameter></function></function>', "", [OSLO]),
        ("hermes", "<tool_call>\n<function=ls\n</function>\n</tool_call>\n</tool_call>", "", [LS]),
        ("hermes", f"Let me look.\n{JSON}\n</tool_call>", "Let me look.", [OSLO]),
        ("hermes", f"Let me look.\n{JSON}", "Let me look.", [OSLO]),
        ("hermes", '{"name": "ls"}\n</tool_call>', "", [LS]),
        ("hermes", f"```json\n{JSON}\n```", "", [OSLO]),
        ("hermes", f"<tool_call>\n```json\n{JSON}\n```\n</tool_call>", "", [OSLO]),
        ("hermes", f"See:\n```py\nx = 1\n{CALL}", "See:\n```py\nx = 1", [OSLO]),
        ("hermes", f"Use `<tool_call>`.\n{CALL}\nDone.", "Use `<tool_call>`.\nDone.", [OSLO]),
        ("hermes", f"<tool_call>{{{JSON}}}</tool_call>", "", [OSLO]),
        ("hermes", f"<tool_call>{JSON[:-2]}\n</tool_call>", "", [OSLO]),
        ("hermes", f'<tool_call>{{"type": "function", "function": {JSON}}}</tool_call>', "", [OSLO]),
        ("hermes", '<tool_call>{"name": "functions.get", "city": "Oslo"}</tool_call>', "", [OSLO]),
        ("hermes", '<tool_call>{"name": "ls", "arguments": ""}</tool_call>', "", [LS]),
        ("hermes", "<tool_call>{'name': 'get', 'arguments': {city: 'Oslo',}}</tool_call>", "", [OSLO]),
        ("hermes", CALL.replace("Oslo", "a\n\\d\\'</tool_call>"), "", [("get", {"city": "a\n\\d'</tool_call>"})]),
        ("hermes", "Done.\n</parameter>\n</function>\n</tool_call>", "Done.", []),
        ("hermes", "Done.\n<tool_ca", "Done.", []),
        ("hermes", tagged("rm", path="a"), '{"name": "rm", "arguments": {"path": "a"}}', []),
        ("hermes", CALL.replace("get", "rm"), JSON.replace("get", "rm"), []),
        ("llama", f"Let me look. {JSON}", "Let me look.", [OSLO]),
        ("llama", '<function=get>{"city": "Oslo"}</function>', "", [OSLO]),
        ("mistral", f"Let me look.[{JSON}]", "Let me look.", [OSLO]),
        ("infix", 'So.get[ARGS]{"city": "Oslo"}ls[ARGS]{}', "So.", [OSLO, LS]),
        ("infix", '[TOOL_CALLS]ls[TOOL_CALLS]get{"city": "Oslo"}', "", [LS, OSLO]),
    ],
)
def test_a_call_that_a_person_would_recognize_is_read(family, name, reply, content, calls):
    assert read(family(name), reply) == ("", content, calls)


def test_arguments_that_cannot_be_mended_reach_the_client_as_they_are(family):
    model, arguments = family("hermes"), '{"text": "env["KEY"] = 1"}'
    reply = f'<tool_call>{{"name": "write", "arguments": {arguments}}}</tool_call>'
    message, _ = model.read(model.process(tools=TOOLS), model.tokens(reply))
    assert (message["content"], calls_of(message)) == (None, [("write", arguments + "}")])


@pytest.mark.parametrize(
    "reply",
    [
        "Write <function=ls> to list files.",
        "<tool_call> is the tag, and </tool_call> ends it.",
        'It opens with "<think>", and the </think> tag closes it.',
        "You would write <function=get><parameter=city>Oslo</parameter></function> for that.",
        f"You would write <tool_call>{JSON}</tool_call> for that.",
        'The form is <tool_call>{"name": "NAME", "arguments": {...}}</tool_call>.',
        f"Send {JSON} to get it.",
        f"The request would be:\n{JSON}",
        f"Like this: `<tool_call>{JSON}</tool_call>`",
        f"For example:\n```xml\n{tagged('get', city='Oslo')}\n```",
        f"```json\n{JSON}\n```\nThat is the format.",
        "A set {1, 2}, a list [{}] and a < b <",
    ],
)
def test_prose_about_a_call_stays_prose(family, reply):
    assert read(family("thinker"), reply) == ("", reply, [])


@pytest.mark.parametrize(
    "text",
    [
        "<a>\n  <parameter>1</parameter>\n  <function>\n  </function>\n</a>",
        "<function>\n</function>",
        "x = '</parameter>' + '<parameter=a>' + '</think>'",
        "Calls look like this:\n" + tagged("write", lines="a") + "\nThat is all.",
        "\n  indented\n\n",
        "",
    ],
)
def test_a_value_keeps_the_tags_and_blanks_in_it(family, text):
    assert read(family("thinker"), tagged("write", text=text)) == ("", "", [("write", {"text": text})])


class Level(StrEnum):
    LOW = "1"


class Job(pydantic.BaseModel):
    value: Level


@pytest.mark.parametrize(
    ("schema", "written", "value"),
    [
        (Job.model_json_schema(), "1", "1"),
        ({"$ref": "#/$defs/Job", "$defs": {"Job": record(value=TEXT)}}, "1", "1"),
        ({"allOf": [record(other=TEXT), record(value=TEXT)]}, "true", "true"),
        ({"additionalProperties": TEXT}, "1", "1"),
        (record(value={"enum": ["1", "2"]}), "1", "1"),
        (record(value={"enum": ["1", 2]}), "1", "1"),
        (record(value={"enum": ["1", 2]}), "2", 2),
        (record(value={"const": "1"}), "1", "1"),
        (record(value={"oneOf": [{"const": "1"}, TEXT]}), "1", "1"),
        (record(value={"allOf": [{"type": ["string", "integer"]}, TEXT]}), "1", "1"),
        (record(value={"type": ["string", "null"]}), "1", "1"),
        (record(value={"type": ["string", "null"]}), "None", None),
        (record(value={"type": ["string", "null"]}), "none", "none"),
        (record(value={"enum": ["None", None]}), "None", "None"),
        (record(value={"type": ["string", "integer"]}), "1.5", "1.5"),
        (record(value={"type": ["string", "number"]}), "1", 1),
        (record(value=TEXT), "null", "null"),
        (record(value={"type": "boolean"}), "False", False),
        (record(value={"type": "integer"}), "many", "many"),
        (record(value={"type": "array"}), "['x', 'y']", ["x", "y"]),
        (record(value={"type": "array"}), str(['it\'s "x"'] * 40), ['it\'s "x"'] * 40),
        (record(value={"type": "object"}), "{'a': (1, None), 'b': True}", {"a": [1, None], "b": True}),
        (record(value={"anyOf": [{"$ref": "#/properties/value"}, {"$ref": "#/x/0"}], "type": 3}), "[1]", [1]),
        (record(value={}), "(1)", "(1)"),
        (record(value={"type": "integer"}), "", ...),
    ],
)
def test_a_value_takes_the_type_in_the_schema(family, schema, written, value):
    tools = [{"function": {"name": "put", "parameters": schema}}]
    [(_, arguments)] = read(family("hermes"), tagged("put", value=written), tools=tools)[2]
    assert repr(arguments) == repr({} if value is ... else {"value": value})


@pytest.mark.parametrize(
    ("reply", "expected"),
    [
        (f"<think>\nHm.\n{CALL}", ("Hm.", "", [OSLO])),
        (f"<think>\nHm.\n{tagged('ls')}\n</think>\n", ("Hm.", "", [LS])),
        (f"<think>\nHm.\n{CALL}\nDone.", (f"Hm.\n{CALL}\nDone.", "", [OSLO])),
        (f"<think>{CALL}\nNo.</think>{tagged('ls')}", (f"{CALL}\nNo.", "", [LS])),
        (f"<think>{CALL}</think>No.", (CALL, "No.", [])),
        ("<think><function=get><parameter=city>a</think>b", ("<function=get><parameter=city>a", "b", [])),
        ("<think>Is `</think>` next?</think>Yes.", ("Is `</think>` next?", "Yes.", [])),
        ("<think>\n<think>a</think>b</think>", ("a", "b", [])),
        ("<think>a</think>b\n<think>c</think>\nd", ("ac", "b\nd", [])),
    ],
)
def test_a_call_in_a_thought_is_a_draft_unless_the_reply_ends_there(family, reply, expected):
    assert read(family("thinker"), reply) == expected


@pytest.mark.parametrize("stop", ["Question:", "\n\n", "Oslo", "<", "think"])
def test_stops_apply_to_the_answer_alone(family, stop):
    model, thought = family("thinker"), "<think>\nQuestion: what?\n</think>\n\n"
    assert read(model, f"{thought}It is 4.", stop=stop, tools=[]) == ("Question: what?", "It is 4.", [])
    assert read(model, f"{thought}So.\n\n{CALL}", stop=stop)[1:] == ("So.", [OSLO])
    assert read(model, f"{thought}So.{stop} No.{CALL}", stop=stop)[1:] == ("So.", [])


def test_a_structured_answer_is_never_searched_for_marks(family):
    answer = json.dumps({"a": f"</think>{tagged('ls')}"})
    assert read(family("thinker"), f"<think>a</think>{answer}", response_format={"type": "json_object"})[1] == answer


@pytest.mark.parametrize(
    ("name", "said", "reply", "expected"),
    [
        ("thinker", "<think>\nLet me", " see.\n</think>\n\nFour.", (" see.", "Four.", [])),
        ("thinker", "<think>a</think>It is", " 4.", ("", " 4.", [])),
        ("thinker", "a <", " b", ("", " b", [])),
        ("thinker", "So.\n<tool_call>", f"\n{JSON}\n</tool_call>", ("", "", [OSLO])),
        ("thinker", f"{tagged('ls')}\n{CALL[:-18]}", CALL[-18:], ("", "", [OSLO])),
        ("thinker", "<function=get>\n<parameter=city>\nOs", "lo\n</parameter>\n</function>", ("", "", [OSLO])),
        ("thinker", CALL, "\nDone.", ("", "Done.", [])),
        ("thinker", "Like so:\n```", f"\n{CALL}\n```", ("", f"\n{CALL}\n```", [])),
        ("infix", "[TOOL_CALLS]ls[ARGS]{}[TOOL_CALLS]", 'get[ARGS]{"city": "Oslo"}', ("", "", [OSLO])),
    ],
)
def test_a_continued_message_is_read_from_where_it_stands(family, name, said, reply, expected):
    messages = [{"role": "user", "content": "Use <think>"}, {"role": "assistant", "content": said}]
    fields = {"messages": messages, "continue_final_message": True, "add_generation_prompt": False}
    assert read(family(name), reply, **fields) == expected


def test_a_template_may_write_a_thoughts_first_words_but_a_user_may_not(family):
    assert read(family("thinker", "<think>\nOkay,"), " so.</think>Four.") == (" so.", "Four.", [])
    assert read(family("thinker", "(bot)"), "Four.", messages=[{"role": "user", "content": "<think>?"}])[1] == "Four."


MARK = re.compile(r"</?(think|tool_call|function|parameter|response)(=\w+)?>|<\|\w+\|>|\[[A-Z_]+\]")
WHOLE = [
    ("thinker", f"<think>\nHm.\n</think>\n\nSo.\n\n{tagged('get', city='Oslo', unit='C')}\n{tagged('ls')}"),
    ("thinker", f"<think>\nHm.\n</think>\n\nSo.\n{CALL}\n{CALL}"),
    ("wrapped", "<think>Hm.</think><response>So.</response>"),
    ("llama", f"<|python_tag|>{JSON}; {JSON}"),
    ("granite", f"So.<|tool_call|>[{JSON}, {JSON}]"),
    ("mistral", f"So.[TOOL_CALLS][{JSON}, {JSON}]"),
    ("infix", 'So.[TOOL_CALLS]get[ARGS]{"city": "Oslo"}[TOOL_CALLS]ls[ARGS]{}'),
]


def parse(syntax, pieces, cut):
    parser = ReplyParser(syntax, StopFilter(("Hm!", "\n\n\n\n\n\n")))
    for piece in pieces:
        parser.feed(piece, True)
    parser.close(cut)
    return "".join(parser.reasoning), "".join(parser.content), [(call.name, call.arguments) for call in parser.calls]


@pytest.mark.parametrize(("name", "whole"), WHOLE, ids=[name for name, _ in WHOLE])
def test_no_markup_is_content_whichever_mark_is_dropped_and_wherever_the_reply_is_cut(family, name, whole):
    model, random = family(name), Random(0)
    tokenized = model.process(tools=TOOLS, chat_template_kwargs={"thinking": True})
    syntax, marks = tokenized.prompts[0].syntax, list(MARK.finditer(whole))
    names = [called for called, _ in parse(syntax, [whole], False)[2]]
    for mark, reply in [("", whole), *((mark[0], whole[: mark.start()] + whole[mark.end() :]) for mark in marks)]:
        tokens = model.tokens(reply)
        calls = calls_of(model.read(tokenized, [*tokens, END])[0])
        assert [called for called, _ in calls] == names or mark.startswith("<function="), reply
        assert not any(MARK.search(str(json.loads(arguments))) for _, arguments in calls), reply
        pieces = [model.tokenizer.vocabulary.bytes_of(token).decode() for token in tokens]
        for end in range(1, len(pieces) + 1):
            cuts = [0, *sorted(random.sample(range(end), end // 3)), end]
            stream = ["".join(pieces[start:stop]) for start, stop in itertools.pairwise(cuts)]
            cut = end < len(pieces)
            plain = parse(syntax, ["".join(stream)], cut)
            assert parse(syntax, stream, cut) == plain, stream
            assert not re.search(r'[<>\[\]{}"=]', plain[1]), stream


def processor(model, **fields):
    tokenized = model.process(tools=TOOLS, **fields)
    return OutputProcessor(0, tokenized.prompts[0], tokenized.stop, model.tokenizer.vocabulary)


@pytest.mark.parametrize(
    "start",
    [
        '<tool_call>{"name": "write", "arguments": {"text": "',
        "<tool_call><function=write><parameter=text>\n",
        "<function=write><parameter=lines>\n['",
    ],
)
def test_arguments_stream_as_they_are_written(family, start):
    output = processor(model := family("hermes"))
    output.advance(Output(1, model.tokens(start + "a" * 300)))
    assert output.advance(Output(1, model.tokens("b"))).calls[0].arguments == "b"


@pytest.mark.parametrize(
    ("start", "repeated"),
    [
        ("", "a"),
        ("", " "),
        ("", "<tool_call>"),
        ("So ", '{"id": '),
        ("So ", '{"id": ['),
        ("<think>", "<function=get><parameter=city>"),
        ("<function=write><parameter=text>", "</parameter> a"),
        ('<tool_call>{"name": "write", "arguments": ', '{"a": ['),
    ],
)
def test_the_work_for_a_token_does_not_grow_with_the_reply(family, start, repeated):
    model, stops = family("thinker"), ["a" * 1022 + f"{index:02}" for index in range(64)]

    def count_calls(size):
        output, tokens, events = processor(model, stop=stops), model.tokens(start + repeated * size), []
        sys.setprofile(lambda *_: events.append(None))
        try:
            output.advance(Output(1, tokens, finish="stop"))
        finally:
            sys.setprofile(None)
        return len(events)

    size = 1500 // len(repeated)
    assert count_calls(3 * size) < 4 * count_calls(size)


def test_deltas_hold_every_token_and_the_stop_and_thoughts_are_counted(family):
    output = processor(model := family("prompted"), stop=["END"])
    tokens = model.tokens("ab</think>cEND")
    whole = Delta.joined([delta for token in tokens if (delta := output.advance(Output(1, [token])))])
    assert (whole.text, whole.tokens, whole.stop, output.reasoning_tokens) == ("c", tokens, "END", len("ab</think>"))


def test_a_real_engines_reply_is_read_with_its_special_tokens(tmp_path):
    call = "Let me look.\n\n<function=get>\n<parameter=city>\nOslo\n<parameter=unit>\nC\n</parameter>\n</function>"
    replies = {"": f"{call}\n</tool_call>", "<tool_response>": "<think>\nQuestion: what?\n</think>\n\nIt is 4."}
    messages = [{"role": "user", "content": "Is it cold?"}]
    with LLM(write_reciter(tmp_path, replies, CODER, special=["</tool_call>", "</think>"], context=1024)) as llm:
        [first] = llm.chat(messages, tools=TOOLS)
        assert (first.text, [json.loads(each["function"]["arguments"]) for each in first.tool_calls]) == (
            "Let me look.",
            [BOTH[1]],
        )
        messages += [{"role": "assistant", "content": first.text, "tool_calls": first.tool_calls}]
        messages += [{"role": "tool", "tool_call_id": first.tool_calls[0]["id"], "content": "4"}]
        [second] = llm.chat(messages, tools=TOOLS, stop=["Question:", "\n\n"])
        assert (second.reasoning, second.text) == ("Question: what?", "It is 4.")
        with pytest.raises(ApiError, match="allowed_token_ids has the token id 99999"):
            llm.chat(messages, allowed_token_ids=[1, 99999])
