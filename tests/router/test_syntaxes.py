"""Each family's own syntax for calls and thoughts: its replies, its grammar, and its past turns in the prompt."""

import itertools
import json
import logging
import re
import sys
from random import Random

import jsonschema
import pytest

from benchmarks.schemas import Tree, record
from chatting import ARGUMENTS, END, NAME, calls_of, families, refuse, template
from reciting import MODEL, load_reciter, post
from shardline_router.processing.tools.parser import ReplyParser
from shardline_router.processing.tools.round_trip import check_tool_calls, find_fault
from shardline_router.processing.tools.stops import StopFilter

TEXT = {"type": "string"}
SCHEMAS = {"get": record(city=TEXT, days={"type": "array", "items": {"type": "integer"}}, unit=TEXT), "ls": record()}
GET, LS = ("get", {"city": "Oslo", "days": [1, 2], "unit": "C"}), ("ls", {})
JSON = json.dumps(GET[1])
BEGIN, CLOSE, CALL, CALL_END, SEP = (
    f"<\uff5ctool\u2581{name}\uff5c>".replace(" ", "\u2581")
    for name in ("calls begin", "calls end", "call begin", "call end", "sep")
)
Q, NEXT = '<|"|>', "<|end|><|start|>assistant"
SPECIAL = [f"<|{name}|>" for name in ["start", "channel", "constrain", "message", "end", "call", "return", "assistant"]]
SPECIAL += [Q, "<|tool_call>", "<tool_call|>", "<|channel>", "<channel|>", "<|tool_response>", "<|observation|>"]
SPECIAL += ["<|tool_call_start|>", "<|tool_call_end|>", "<|tool_call_begin|>", "<|tool_call_argument_begin|>"]
SPECIAL += ["[TOOL_CALLS]", "[ARGS]", "[THINK]", "[/THINK]", "<|python_start|>"]


def each(member, separator=""):
    value = "{{ v if v is string else v | tojson }}"
    body = member.replace("KEY", "{{ k }}").replace("VALUE", value).replace("JSON", "{{ v | tojson }}")
    return (
        f"{{% for k, v in c.function.arguments | items %}}{body}{{{{ '{separator}' if not loop.last }}}}{{% endfor %}}"
    )


def listed(opener, call, closer):
    return f"{{{{ '{opener}' if loop.first }}}}{call}{{{{ '{closer}' if loop.last }}}}"


THINKS = "{% if m.reasoning_content %}<think>{{ m.reasoning_content }}</think>{% endif %}"
PYTHON = f"{{{{ ', ' if not loop.first }}}}{NAME}({each('KEY=JSON', ', ')})"
OBJECT = '{"name": "' + NAME + '", "arguments": ' + ARGUMENTS + "}"
HARMONY = (
    "<|start|>system<|message|>Reasoning: {{ reasoning_effort or 'medium' }}"
    "{% for t in tools or [] %} {{ t.function.name }}{% endfor %}<|end|>{% set last = namespace(name='') %}"
    "{% for m in messages %}{% if m.tool_calls %}{% set c = m.tool_calls[0] %}{% set last.name = c.function.name %}"
    + refuse("m.content and m.thinking")
    + "{% if m.content or m.thinking %}<|start|>assistant<|channel|>analysis<|message|>{{ m.content or m.thinking }}"
    f"<|end|>{{% endif %}}<|start|>assistant to=functions.{NAME}<|channel|>commentary json<|message|>"
    f"{ARGUMENTS}<|call|>"
    "{% else %}<|start|>{{ last.name if m.role == 'tool' else m.role }}"
    "{{ '<|channel|>final' if m.role == 'assistant' }}"
    "<|message|>{{ m.content }}<|end|>{% endif %}{% endfor %}{{ '<|start|>assistant' if add_generation_prompt }}"
)
GEMMA = (
    "{{ tools | tojson }}{% for m in messages %}({{ m.role }})"
    "{% if m.reasoning %}<|channel>thought\n{{ m.reasoning }}\n<channel|>{% endif %}"
    f"{{% for c in m.tool_calls or [] %}}<|tool_call>call:{NAME}{{{{ '{{' }}}}"
    f"{each(f'KEY:{Q}VALUE{Q}', ',')}}}<tool_call|>"
    "{% endfor %}{{ m.content }}{% endfor %}"
)
GLM_0414 = (
    "{{ tools | tojson }}{% for m in messages %}{% if m.role == 'observation' %}<|observation|>\n{{ m.content }}"
    "{% elif m.role == 'assistant' %}<|assistant|>{{ m.metadata }}\n{{ m.content }}"
    "{% elif m.role != 'tool' %}({{ m.role }}){{ m.content }}{% endif %}{% endfor %}"
)
MINISTRAL = template(f"[TOOL_CALLS]{NAME}[ARGS]{ARGUMENTS}").replace(
    "{{ m.content }}",
    "{% if m.content is string %}{{ m.content }}{% else %}{% for p in m.content %}"
    "{{ '[THINK]' + p.thinking + '[/THINK]' if p.type == 'thinking' else p.text }}{% endfor %}{% endif %}",
)
KIMI_CALL = f"<|tool_call_begin|>{{{{ c.id }}}}<|tool_call_argument_begin|>{ARGUMENTS}<|tool_call_end|>"
SECTION = "<|tool_calls_section_begin|>", "<|tool_calls_section_end|>"
INVOKE = f'<invoke name="{NAME}">' + each('<parameter name="KEY">VALUE</parameter>') + "</invoke>"
XML = f"<function={NAME}>" + each("<parameter=KEY>\nVALUE\n</parameter>") + "</function>"
DSML = "\uff5cDSML\uff5c"
SPECIAL += [DSML]
STATED = '<parameter name="KEY" string="{{ (v is string) | tojson }}">VALUE</parameter>'


def dsml(text):
    return re.sub("</?(?=function_calls|invoke|parameter)", rf"\g<0>{DSML}", text)


NAMED = {"type": "function", "function": {"name": "{name}", "arguments": "{content}"}}


def described(call, **field):
    thought = {"open": "<plan>", "close_pattern": r"</plan>\s*"}
    fields = {"thinking": thought, "tool_calls": {"content": "json", "transform": NAMED} | field, "content": {}}
    return template(call), {"start_anchor": "(assistant)", "fields": fields}


TEMPLATES = {
    "harmony": HARMONY,
    "gemma": GEMMA,
    "glm": template(
        f"<tool_call>{NAME}{each('<arg_key>KEY</arg_key><arg_value>VALUE</arg_value>')}</tool_call>", THINKS
    ),
    "glm-0414": GLM_0414,
    "minimax": template(listed("<minimax:tool_call>", INVOKE, "</minimax:tool_call>"), THINKS, "<think>\n"),
    "qwen": template(f"<tool_call>{XML}</tool_call>"),
    "deepseek": template(
        listed(BEGIN, f"{CALL}function{SEP}{NAME}\n```json\n{ARGUMENTS}\n```{CALL_END}", CLOSE), THINKS
    ),
    "deepseek-3.1": template(listed(BEGIN, f"{CALL}{NAME}{SEP}{ARGUMENTS}{CALL_END}", CLOSE), "", "{{ thinking }}"),
    "deepseek-3.2": template(
        dsml(listed("<function_calls>", f'<invoke name="{NAME}">{each(STATED)}</invoke>', "</function_calls>"))
    ),
    "kimi": template(listed(SECTION[0], KIMI_CALL, SECTION[1]), "{{ m.tool_call_id }}"),
    "lfm": template(listed("<|tool_call_start|>[", PYTHON, "]<|tool_call_end|>")),
    "nemotron": template(listed("<TOOLCALL>[", OBJECT + "{{ ', ' if not loop.last }}", "]</TOOLCALL>"), THINKS),
    "olmo": "<functions>" + template(listed("<function_calls>", PYTHON, "</function_calls>")),
    "llama-python": "{# [func_name1() #}" + template(listed("[", PYTHON, "]")),
    "llama-4": "{# <|python_start|> #}" + template('{"name": "' + NAME + '", "parameters": ' + ARGUMENTS + "}"),
    "ministral": MINISTRAL,
    "own-json": described(
        f'<do tool="{NAME}">{ARGUMENTS}</do>', open_pattern=r'\n?<do tool="(?P<name>[^"]+)">\s*', close="</do>"
    ),
    "own-list": described(
        listed("<act>[", '{"tool": "' + NAME + '", "input": ' + ARGUMENTS + "}", "]</act>"),
        open="<act>",
        close=["</act>"],
        transform_each=True,
        transform={"function": {"name": "{tool}", "arguments": "{input}"}},
    ),
    "own-python": described(
        listed("<py>[", PYTHON, "]</py>"), open="<py>", close="</py>", content="python-call-list", transform_each=True
    ),
    "own-tags": described(
        f"<use>{NAME}{each('<k>KEY</k><v>VALUE</v>')}</use>",
        open_pattern=r"<use>(?P<name>\w+)",
        close="</use>",
        content="xml-inline",
        content_args={"tag_pattern": r"<k>(?P<key>[^<]+)</k>\s*<v>(?P<value>.*?)</v>"},
    ),
}
UNREAD = {
    "strange": template(f"<invoke>{NAME} with {ARGUMENTS}</invoke>"),
    "silent": template(),
    "lines": described(f"<do>{NAME}</do>", open="<do>", close="</do>", content="kv-lines"),
    "toolless": "{% for m in messages %}{{ m.content }}{% endfor %}",
}


def members(form):
    return "".join(form.format(key, value) for key, value in GET[1].items())


GLM_KEYS = members("<arg_key>{}</arg_key>\n<arg_value>{}</arg_value>\n")
KEYWORDS = "get(city='Oslo', days=[1, 2], unit=\"C\")"
PARAMETERS = members('<parameter name="{}">{}</parameter>\n')
XML_KEYS = members("<parameter={}>\n{}\n</parameter>\n")
ANALYSIS, FINAL = f"<|channel|>analysis<|message|>Hm.{NEXT}", "<|channel|>final<|message|>"
# Each says "So." and then calls GET and LS, unless it is in SHORTER.
WHOLE = {
    "harmony": f"{ANALYSIS}<|channel|>commentary<|message|>So.{NEXT}<|channel|>commentary to=functions.get "
    f"<|constrain|>json<|message|>{JSON}{NEXT} to=functions.ls<|channel|>commentary json<|message|>{{}}",
    "harmony/final": f"{ANALYSIS}{FINAL}So.",
    "gemma": f"<|channel>thought\nHm.\n<channel|>So.<|tool_call>call:get{{city:{Q}Oslo{Q},days:[1,2],unit:{Q}C{Q}}}"
    "<tool_call|><|tool_call>call:ls{}<tool_call|>",
    "glm": f"\n<think>Hm.</think>\nSo.\n<tool_call>get\n{GLM_KEYS}</tool_call>\n<tool_call>ls\n</tool_call>",
    "glm/4.7": f"<think>Hm.</think>So.<tool_call>get{''.join(GLM_KEYS.splitlines())}</tool_call>"
    "<tool_call>ls</tool_call>",
    "glm-0414": f"So.<|assistant|>get\n{JSON}<|assistant|>ls\n{{}}",
    "minimax": f'Hm.\n</think>\n\nSo.\n<minimax:tool_call>\n<invoke name="get">\n{PARAMETERS}</invoke>\n'
    '<invoke name="ls">\n</invoke>\n</minimax:tool_call>',
    "qwen": f"So.\n<tool_call>\n<function=get>\n{XML_KEYS}</function>\n</tool_call>\n"
    "<tool_call>\n<function=ls>\n</function>",
    "deepseek": f"<think>Hm.</think>So.{BEGIN}{CALL}function{SEP}get\n```json\n{JSON}\n```{CALL_END}\n"
    f"{CALL}function{SEP}ls\n```json\n{{}}\n```{CALL_END}{CLOSE}",
    "deepseek-3.1": f"So.{BEGIN}{CALL}get{SEP}{JSON}{CALL_END}{CALL}ls{SEP}{{}}{CALL_END}{CLOSE}",
    "deepseek-3.2": dsml(
        'So.\n\n<function_calls>\n<invoke name="get">\n<parameter name="city" string="true">Oslo</parameter>\n'
        '<parameter name="days" string="false">[1, 2]</parameter>\n<parameter name="unit" string="true">C</parameter>\n'
        '</invoke>\n<invoke name="ls">\n</invoke>\n</function_calls>'
    ),
    "kimi": f"So.{SECTION[0]}<|tool_call_begin|>functions.get:0<|tool_call_argument_begin|>{JSON}<|tool_call_end|>"
    f"<|tool_call_begin|>functions.ls:1<|tool_call_argument_begin|>{{}}<|tool_call_end|>{SECTION[1]}",
    "lfm": f"So.<|tool_call_start|>[{KEYWORDS}, ls()]<|tool_call_end|>",
    "nemotron": f'<think>Hm.</think>So.\n<TOOLCALL>[{{"name": "get", "arguments": {JSON}}}, '
    '{"name": "ls", "arguments": {}}]</TOOLCALL>',
    "olmo": f"So.<function_calls>{KEYWORDS}\nls()</function_calls>",
    "llama-python": f"So.<|python_start|>[{KEYWORDS}, ls()]<|python_end|>",
    "llama-4": f"So.\n[{KEYWORDS}, ls()]",
    "ministral": f"[THINK]Hm.[/THINK]So.[TOOL_CALLS]get[ARGS]{JSON}[TOOL_CALLS]ls[ARGS]{{}}",
    "own-json": f'<plan>Hm.</plan>So.<do tool="get">{JSON}</do><do tool="ls">{{}}</do>',
    "own-list": f'So.<act>[{{"tool": "get", "input": {JSON}}}, {{"tool": "ls", "input": {{}}}}]</act>',
    "own-python": f"So.<py>[{KEYWORDS}, ls()]</py>",
    "own-tags": f"So.<use>get{members('<k>{}</k><v>{}</v>')}</use><use>ls</use>",
}
SHORTER = {"harmony/final": []}
MARK = re.compile(r"<[^<>]+>|\[/?[A-Z_]+\]")


def tools(schemas=SCHEMAS, **fields):
    return [{"function": {"name": name, "parameters": each} | fields} for name, each in schemas.items()]


@pytest.fixture(scope="module")
def family(sentencepiece_folder, served):
    make = families(sentencepiece_folder, served, TEMPLATES | UNREAD, SPECIAL)
    return lambda name, *ending: make(name.partition("/")[0], *ending)


def read(model, reply, **fields):
    message, reason = model.read(model.process(**{"tools": tools()} | fields), [*model.tokens(reply), END])
    calls = [(name, json.loads(arguments)) for name, arguments in calls_of(message)]
    assert reason == ("tool_calls" if calls else "stop")
    return message.get("reasoning") or "", message["content"] or "", calls


def parse(syntax, pieces, cut):
    parser = ReplyParser(syntax, StopFilter(()))
    for piece in pieces:
        parser.feed(piece, True)
    parser.close(cut)
    return "".join(parser.reasoning), "".join(parser.content), [(call.name, call.arguments) for call in parser.calls]


@pytest.mark.parametrize("name", WHOLE)
def test_a_reply_is_read_in_its_familys_syntax_and_stops_apply_to_its_answer(family, name):
    model, reply = family(name), WHOLE[name]
    thought = "Hm." * ("Hm." in reply)
    assert read(model, reply, stop=["Hm", "Oslo", "<", "get"]) == (thought, "So.", SHORTER.get(name, [GET, LS]))
    assert read(model, reply, stop=["o."]) == (thought, "S", [])
    assert read(model, reply, parallel_tool_calls=False)[2] == SHORTER.get(name, [GET])


@pytest.mark.parametrize("name", WHOLE)
def test_no_call_is_lost_and_no_markup_is_content_whichever_mark_is_dropped_and_wherever_it_is_cut(family, name):
    model, whole, random = family(name), WHOLE[name], Random(0)
    syntax = model.process(tools=tools()).prompts[0].syntax
    expected = SHORTER.get(name, [GET, LS])
    for mark in (re.match("", whole), *MARK.finditer(whole)):
        reply = whole[: mark.start()] + whole[mark.end() :]
        calls = [(called, json.loads(arguments)) for called, arguments in parse(syntax, [reply], False)[2]]
        if re.search(r"=.?(get|ls)\b", mark[0]):  # the name has gone with it, and only parameters can stand for one
            assert calls == ([GET] if "ls" in mark[0] else [GET, LS]) or name == "own-json", reply
        elif re.search("=.*(city|days|unit)", mark[0]):  # so has the key
            assert [each for each, _ in calls] == ["get", "ls"], reply
        else:
            assert calls == expected, reply
        assert not MARK.search(str(calls)), reply
        if name == "own-json" and "=" in mark[0]:  # what is left is JSON in a text
            continue
        pieces = re.findall(f"{'|'.join(map(re.escape, SPECIAL))}|(?s:.)", reply)
        for end in range(1, len(pieces) + 1):
            cuts = [0, *sorted(random.sample(range(end), end // 2)), end]
            stream = ["".join(pieces[start:stop]) for start, stop in itertools.pairwise(cuts)]
            plain = parse(syntax, ["".join(stream)], end < len(pieces))
            assert parse(syntax, stream, end < len(pieces)) == plain, stream
            assert not re.search(r'[<>\[\]{}"=|`]', plain[1]), "".join(stream)
            assert mark[0] or "So.".startswith(plain[1].strip()), "".join(stream)


@pytest.mark.parametrize(
    ("name", "reply", "expected"),
    [
        ("harmony", f"{FINAL}a\n\n```\nb\n```", ("", "a\n\n```\nb\n```", [])),
        ("harmony", "It is final.", ("", "It is final.", [])),
        (
            "harmony",
            f"{ANALYSIS}{ANALYSIS}<|channel|>commentary<|message|>a{NEXT}{FINAL}b",
            ("Hm.\n\nHm.", "a\n\nb", []),
        ),
        ("harmony", f"<|channel|>analysis to=functions.get code<|message|>{JSON}<|call|>", ("", "", [GET])),
        ("harmony", "<|channel|>commentary to=functions.ls<|channel|>commentary<|message|>", ("", "", [LS])),
        ("harmony", "<|channel|>commentary to=assistant<|channel|>ls<|message|>{}", ("", "", [LS])),
        ("harmony", f"<|channel|>We wait.{NEXT}{FINAL}b", ("We wait.", "b", [])),
        ("harmony", "<|channel|>final <|constrain|>json<|message|>{}<|return|>", ("", "{}", [])),
        ("harmony", f" to=rm<|message|>{{}}{NEXT}{FINAL}b", ("", '{"name": "rm", "arguments": {}}\n\nb', [])),
        ("harmony", " to=browser.open<|message|>{}", ("", '{"name": "browser.open", "arguments": {}}', [])),
        (
            "gemma",
            f'<|tool_call>call:get{{city:{Q}a,b:"\\n}}\n{Q}}}<tool_call|>',
            ("", "", [("get", {"city": 'a,b:"\\n}\n'})]),
        ),
        (
            "gemma",
            f"<|tool_call>call:get{{a:[{{b:{Q}c,{Q}}},null,-1.5]}}",
            ("", "", [("get", {"a": [{"b": "c,"}, None, -1.5]})]),
        ),
        ("gemma", "<|channel>thought\nHm.<|tool_call>call:ls{}<tool_call|><|tool_response>", ("Hm.", "", [LS])),
        ("gemma", "I thought\nof call:ls{} too.", ("", "I thought\nof call:ls{} too.", [])),
        (
            "glm",
            "<tool_call>get<arg_key>city</arg_key><arg_value>\n1\n</arg_value>",
            ("", "", [("get", {"city": "\n1\n"})]),
        ),
        ("glm", "<tool_call>rm</tool_call>", ("", '{"name": "rm", "arguments": {}}', [])),
        ("glm", "Write `<arg_key>` to get\none.", ("", "Write `<arg_key>` to get\none.", [])),
        ("glm-0414", f"get\n{JSON}<|observation|>", ("", "", [GET])),
        ("glm-0414", "\nUse ls\n{} is empty.", ("", "\nUse ls\n{} is empty.", [])),
        (
            "deepseek-3.2",
            dsml(
                '<invoke name="ls"><parameter name="a" string="true">1</parameter><parameter name="b" string="false">1'
            ),
            ("", "", [("ls", {"a": "1", "b": 1})]),
        ),
        ("deepseek", f'<tool_call>{{"name": "get", "arguments": {JSON}}}</tool_call>', ("", "", [GET])),
        ("deepseek-3.1", f"{BEGIN}{CALL}function{SEP}ls\n```json\n{{}}\n```{CALL_END}", ("", "", [LS])),
        (
            "lfm",
            "<|tool_call_start|>[get('it's', (1,), unit=None)]<|tool_call_end|>Wait.",
            ("", "Wait.", [("get", {"city": "it's", "days": [1], "unit": None})]),
        ),
        (
            "olmo",
            '<function_calls>get(city="""a "b", c\n""")</function_calls>',
            ("", "", [("get", {"city": 'a "b", c\n'})]),
        ),
        ("olmo", "ls() lists files, as does ls()", ("", "ls() lists files, as does ls()", [])),
        ("llama-python", f"Use [{KEYWORDS}] for it.", ("", f"Use [{KEYWORDS}] for it.", [])),
        ("llama-python", "[print(1)]", ("", "[print(1)]", [])),
        ("llama-4", f'<|python_start|>So.<|python_end|>{{"name": "get", "parameters": {JSON}}}', ("", "So.", [GET])),
    ],
)
def test_what_models_also_write_is_read_as_a_person_would(family, name, reply, expected):
    assert read(family(name), reply) == expected


def test_a_call_without_a_name_goes_only_to_the_one_tool_that_takes_its_parameters(family):
    model, reply = family("qwen"), "<tool_call>\n<parameter=path>\n1\n</parameter>\n</function>\n</tool_call>"
    offered = {"cat": record(path=TEXT), "cp": record(path=TEXT, to=TEXT), "ls": record()}
    assert read(model, reply, tools=tools(offered)) == ("", "", [("cat", {"path": "1"})])
    for schemas in offered | {"rm": record(path=TEXT)}, {"cp": offered["cp"]}:
        assert read(model, reply, tools=tools(schemas)) == ("", '{"name": "", "arguments": {"path": 1}}', [])


def test_marks_are_not_content_when_a_request_has_no_tools(family):
    assert read(family("harmony"), WHOLE["harmony/final"], tools=[]) == ("Hm.", "So.", [])
    call = {"id": "1", "function": {"name": "ls", "arguments": "{}"}}
    messages = [{"role": "assistant", "tool_calls": [call]}, {"role": "tool", "tool_call_id": "1", "content": "a"}]
    content = read(family("glm"), "<tool_call>ls</tool_call>", messages=messages, tool_choice="none")[1]
    assert content == '{"name": "ls", "arguments": {}}'


def test_a_reply_starts_where_the_prompt_leaves_it(family):
    assert read(family("gemma", "<|channel>thought\n\n"), "Hm.<channel|>So.") == ("Hm.", "So.", [])
    assert read(family("gemma", "<|channel>thought\n<channel|>"), "thought\nis it") == ("", "thought\nis it", [])
    messages = [{"role": "user", "content": "hi"}, {"role": "assistant", "content": "It is"}]
    fields = {"messages": messages, "continue_final_message": True, "add_generation_prompt": False}
    assert read(family("harmony"), " final.", **fields) == ("", " final.", [])


@pytest.mark.parametrize(
    ("name", "start", "repeated"),
    [
        ("harmony", "", "<|channel|>x"),
        ("harmony", FINAL, "a "),
        ("gemma", f"<|tool_call>call:get{{city:{Q}", ",a:}"),
        ("gemma", "So ", "call:get{a:"),
        ("glm", "<tool_call>get<arg_key>city</arg_key><arg_value>", "</arg_value> a"),
        ("olmo", "So ", "get(a="),
        ("lfm", "<|tool_call_start|>[get('", "' a"),
    ],
)
def test_the_work_for_a_token_does_not_grow_with_the_reply(family, name, start, repeated):
    syntax = family(name).process(tools=tools()).prompts[0].syntax

    def count_calls(size):
        counter = itertools.count()
        sys.setprofile(lambda *_: next(counter))
        try:
            parse(syntax, [start, *[repeated] * (size // len(repeated))], False)
        finally:
            sys.setprofile(None)
        return next(counter)

    assert count_calls(4500) < 4 * count_calls(1500)


SHORT = {"type": "string", "minLength": 1, "maxLength": 3}
PLAIN = record(unit={"enum": ["1", "é", None]}, note={"anyOf": [SHORT, {"type": "null"}]}, at={"$ref": "#/$defs/At"})
PLAIN["properties"] |= {"n": {"type": "integer", "minimum": 3, "maximum": 5}, "on": {"type": "boolean"}}
PLAIN |= {"required": ["note", "at"], "$defs": {"At": record(names={"type": "array", "items": SHORT})}}
CHECKED = {"put": PLAIN, "put_code": record(code={"type": "string", "pattern": "^[0-9]{2}$"}), "ls": record()}
CHECKED["grow"] = Tree.model_json_schema()


@pytest.mark.parametrize("name", TEMPLATES)
def test_required_and_named_calls_fit_their_schemas(family, name):
    model, seen = family(name), []
    thoughts = model.process().prompts[0].syntax.thoughts or ()
    start = "Hm.".join(thoughts).removeprefix("<think>" * (name == "minimax"))
    for seed, called in enumerate([*CHECKED, "put", "put", None, None]):
        choice = {"type": "function", "function": {"name": called}} if called else "required"
        tokenized = model.process(tools=tools(CHECKED), tool_choice=choice)
        message, finish = model.read(tokenized, tokens := model.wander(tokenized, seed, start))
        assert (message["content"], finish) == (None, "tool_calls"), model.tokenizer.vocabulary.spell(tokens).text
        for each, arguments in calls_of(message):
            jsonschema.validate(json.loads(arguments), CHECKED[each])
            seen.append(each)
    assert seen[:4] == [*CHECKED]


@pytest.mark.parametrize("strict", [["get"], ["ls"]])
@pytest.mark.parametrize("name", [name for name in WHOLE if name not in ("harmony", "llama-4", "qwen")])
def test_the_grammar_allows_what_the_model_would_write(family, name, strict):
    model, reply = family(name), WHOLE[name].removesuffix("<|python_end|>").lstrip()
    offered = [each for tool in SCHEMAS for each in tools({tool: SCHEMAS[tool]}, strict=tool in strict)]
    assert model.allows(model.process(tools=offered), reply)


@pytest.mark.parametrize("strict", [True, False])
@pytest.mark.parametrize(
    ("name", "reply"),
    [
        ("qwen", "<tool_call>\n<function=put>\n<parameter=on>\nTrue\n</parameter>\n</function>\n</tool_call>\n"),
        ("lfm", "<|tool_call_start|>[put(on=True, b=None, a=['it\\'s', \"x\"])]<|tool_call_end|>"),
        ("gemma", f"<|tool_call>call:put{{a:[],b:{Q}x{Q},on:true}}<tool_call|>"),  # its template sorts them
        (
            "deepseek-3.2",
            dsml(
                '<function_calls><invoke name="put"><parameter name="on" string="false">true</parameter>'
                '<parameter name="b" string="true"><b>x</b></parameter></invoke></function_calls>'
            ),
        ),
    ],
)
def test_the_grammar_allows_values_as_a_familys_template_writes_them(family, name, reply, strict):
    schema = record(on={"type": "boolean"}, b={"type": ["string", "null"]}, a={"type": "array", "items": TEXT})
    offered = [*tools({"put": schema | {"required": ["on"]}}, strict=strict), *tools({"ls": record()}, strict=True)]
    assert family(name).allows(family(name).process(tools=offered), reply)
    assert read(family(name), reply, tools=offered)[2][0][1]["on"] is True


@pytest.mark.parametrize(
    ("name", "start"),
    [
        ("qwen", "So.\n<function=put>"),
        ("minimax", '</think>So.<invoke name="put">'),
        ("kimi", "So.<|tool_call_begin|>"),
        ("own-list", 'So.\n{"tool": "put", "input":'),
        ("llama-python", "[put("),
        ("glm-0414", "put\n"),
        ("harmony", f"{ANALYSIS}<|channel|>commentary<|message|>So.{NEXT}<|channel|>commentary to=functions.put"),
    ],
)
def test_a_strict_tool_is_held_to_its_schema_when_its_call_has_no_opener(family, name, start):
    model = family(name)
    tokenized = model.process(tools=tools({"put": PLAIN}, strict=True))
    message, _ = model.read(tokenized, model.wander(tokenized, 0, start))
    jsonschema.validate(json.loads(calls_of(message)[0][1]), PLAIN)


@pytest.mark.parametrize(
    ("name", "start"), [("harmony", f"{ANALYSIS}{FINAL}"), ("gemma", "<|channel>thought\nHm.<channel|>")]
)
def test_a_structure_applies_to_the_answer_after_the_thought(family, name, start):
    model = family(name)
    tokenized = model.process(tools=[], structured_outputs={"choice": ["yes"]})
    message, _ = model.read(tokenized, model.wander(tokenized, 0, start))
    assert (message["reasoning"], message["content"]) == ("Hm.", "yes")


@pytest.mark.parametrize(
    ("name", "written"),
    [
        (
            "harmony",
            f"{ANALYSIS}<|channel|>commentary<|message|>So.{NEXT} to=functions.get<|channel|>commentary json"
            '<|message|>{"city": "Oslo"}<|call|><|start|>get<|message|>a<|end|><|start|>assistant to=functions.ls'
            "<|channel|>commentary json<|message|>{}<|call|><|start|>ls<|message|>b<|end|>",
        ),
        ("gemma", f"thought\nHm.\n<channel|>So.<|tool_call>call:get{{city:{Q}Oslo{Q}}}<tool_call|><|tool_call>call:ls"),
        ("glm-0414", 'So.<|assistant|>get\n{"city": "Oslo"}<|assistant|>ls\n{}<|observation|>\na<|observation|>\nb'),
        ("kimi", f"functions.ls:1<|tool_call_argument_begin|>{{}}<|tool_call_end|>{SECTION[1]}functions.get:0(tool)a"),
        ("ministral", "[THINK]Hm.[/THINK]So.[TOOL_CALLS]get"),
    ],
)
def test_past_thoughts_calls_and_results_reach_the_fields_that_a_template_reads(family, name, written):
    calls = [("get", '{"city": "Oslo"}'), ("ls", "{}")]
    calls = [{"id": f"call_{each}", "function": {"name": each, "arguments": text}} for each, text in calls]
    messages = [{"role": "user", "content": "hi"}]
    messages += [{"role": "assistant", "content": "So.", "reasoning": "Hm.", "tool_calls": calls}]
    messages += [
        {"role": "tool", "tool_call_id": f"call_{each}", "content": x} for each, x in [("ls", "b"), ("get", "a")]
    ]
    prompt = family(name).prompt(messages=messages)
    assert "".join(written.split()) in "".join(prompt.split()), prompt


def test_each_api_returns_a_harmony_call_and_takes_it_back_with_its_thought(recite):
    call = f"<|channel|>commentary to=functions.get <|constrain|>json<|message|>{JSON}<|call|>"
    replies = {"": f"{ANALYSIS}<|channel|>commentary<|message|>So.{NEXT}{call}", "Cold.": f"{FINAL}Brr.<|return|>"}
    reciter = load_reciter(replies, HARMONY, marks=(), special=SPECIAL[:7])
    asked, function = {"role": "user", "content": "hi"}, {"name": "get", "parameters": SCHEMAS["get"], "strict": True}

    async def scenario(rig):
        async def send(path, **body):
            status, reply, _ = await post(rig, f"/v1/{path}", model=MODEL, **body)
            assert status == 200, reply
            return reply

        offer = {"tools": [{"type": "function", "function": function}]}
        said = (await send("chat/completions", messages=[asked], **offer))["choices"][0]["message"]
        result = {"role": "tool", "tool_call_id": said["tool_calls"][0]["id"], "content": "Cold."}
        reply = await send("chat/completions", messages=[asked, said, result], **offer)
        assert reply["choices"][0]["message"]["content"] == "Brr."

        offer = {"tools": [{"type": "function"} | function], "store": False}
        said = (await send("responses", input=[asked], **offer))["output"]
        result = {"type": "function_call_output", "call_id": said[-1]["call_id"], "output": "Cold."}
        reply = await send("responses", input=[asked, *said, result], **offer)
        assert reply["output"][0]["content"][0]["text"] == "Brr."

        offer = {"tools": [{"name": "get", "input_schema": SCHEMAS["get"]}], "max_tokens": 99}
        said = (await send("messages", messages=[asked], **offer))["content"]
        result = {
            "role": "user",
            "content": [{"type": "tool_result", "tool_use_id": said[-1]["id"], "content": "Cold."}],
        }
        reply = await send("messages", messages=[asked, {"role": "assistant", "content": said}, result], **offer)
        assert reply["content"] == [{"type": "text", "text": "Brr."}]

        [prompt] = set(rig.prompts()[1::2])
        assert f"{ANALYSIS}<|channel|>commentary<|message|>So.{NEXT} to=functions.get" in prompt
        assert f"{JSON}<|call|><|start|>get<|message|>Cold." in prompt

    recite(scenario, reciter=reciter)


def test_reasoning_effort_reaches_a_template_in_its_own_words(family):
    for effort, word in [(None, "medium"), ("none", "low"), ("high", "high"), ("xhigh", "high")]:
        assert f"Reasoning: {word}" in family("harmony").prompt(reasoning_effort=effort)
    assert family("deepseek-3.1").prompt(reasoning_effort="high").endswith("True")
    assert ["/no_think" in family("nemotron").prompt(reasoning_effort=each) for each in ("none", "low")] == [
        True,
        False,
    ]
    model = family(
        "qwen", refuse("reasoning_effort not in ('none', 'medium', 'xhigh', 'odd')") + "{{ reasoning_effort }}"
    )
    for effort, word in [("none", "none"), ("minimal", "medium"), ("high", "xhigh"), ("odd", "odd")]:
        assert model.prompt(reasoning_effort=effort).endswith(word)


def test_a_reply_ends_at_the_tokens_that_its_syntax_ends_with(family):
    for name, ends in [("harmony", ["<|call|>", "<|return|>"]), ("gemma", ["<|tool_response>"])]:
        tokenizer = family(name).tokenizer
        assert tokenizer.end_tokens == {END, *map(tokenizer.vocabulary.added.get, ends)}


def test_a_model_whose_calls_cannot_be_read_back_is_warned_of_once(family, caplog):
    for name in (*TEMPLATES, "toolless"):
        assert find_fault(family(name).tokenizer) is None, name
    assert "<tool_call> is assumed" in find_fault(family("silent").tokenizer)
    assert "response_template cannot be used" in find_fault(family("lines").tokenizer)
    with caplog.at_level(logging.WARNING):
        check_tool_calls(family("strange").tokenizer)
        check_tool_calls(family("strange").tokenizer)
    assert ["<invoke>get_weather with" in message for message in caplog.messages] == [True]
