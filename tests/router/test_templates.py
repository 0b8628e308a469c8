"""What a client says reaches the prompt, where it said it, whatever the chat template leaves out or refuses."""

import shutil
from itertools import pairwise

import pytest
from hypothesis import given, settings
from hypothesis import strategies as st
from msgspec.structs import replace

from shardline_core.errors import SetupError
from shardline_core.tokenizer.conversation import Conversation, Message, Tool, ToolCall
from shardline_core.tokenizer.template import ChatTemplate, TemplateError
from shardline_core.tokenizer.tokenizer import Tokenizer

TOOLS = (Tool("weather", "", {"type": "object", "properties": {}}),)
LISTED = "{% for t in tools or [] %}{{ t.function.name }};{% endfor %}"
CALL = "<tool_call>{{ c.function.arguments | tojson }}"
ITEMS = "{% for key, value in c.function.arguments | items %}<{{ key }}={{ value }}>{% endfor %}"
PARTS = "{% for p in m.content | selectattr('type', 'equalto', 'text') %}{{ p.text }}{% endfor %}"


def when(condition, then, otherwise=""):
    return f"{{% if {condition} %}}{then}{{% else %}}{otherwise}{{% endif %}}"


def refuse(condition):
    return when(condition, "{{ raise_exception('no') }}")


def calls(call=CALL, among="m.tool_calls or []"):
    return f"{{% for c in {among} %}}{call}{{% endfor %}}"


BODY = "{{ m.content }}" + calls()


def each(body=BODY, among="messages", before=LISTED):
    return f"{before}{{% for m in {among} %}}({{{{ m.role }}}}){body}{{% endfor %}}"


# As Mistral Nemo's: calls and results aside, turns alternate, and only a final user turn gets the system message.
NEMO = each(
    when(
        "m.role != 'tool' and not m.tool_calls",
        refuse("m.role != ['user', 'assistant'][seen.turns % 2]") + "{% set seen.turns = seen.turns + 1 %}",
    )
    + when("m.role == 'user' and loop.last and system", "{{ system }}\n\n")
    + when("m.tool_calls", "[TOOL_CALLS]" + calls("{{ c.function | tojson }}"), "{{ m.content }}"),
    "messages[1 if system else 0:]",
    LISTED
    + "{% set seen = namespace(turns=0) %}{% set system = messages[0].role == 'system' and messages[0].content %}",
)
# As Qwen3.5's: a system message must be first, and thoughts are kept only since the last user turn.
THINKER = each(
    refuse("m.role == 'system' and not loop.first")
    + when("'user' not in messages[loop.index:] | map(attribute='role')", "{{ m.reasoning_content }}")
    + BODY
)
TEMPLATES = {
    "whole": each(),
    "parts": each(PARTS, before=""),
    "first part": each("{{ m.content[0].text }}" + calls()),
    "parts but for system": each(when("m.role == 'system'", "{{ m.content + '' }}", PARTS) + calls()),
    "only users and replies": each("{{ m.content }}", "messages if m.role in ('user', 'assistant')", ""),
    "alternating": each(refuse("m.role != loop.cycle('user', 'assistant')") + "{{ m.content | trim }}", before=""),
    "hoisting": each(
        among="messages if m.role != 'system'",
        before="{{ messages | selectattr('role', '==', 'system') | join('', 'content') }}" + LISTED,
    ),
    "default system": each(before=when("'system' not in messages | map(attribute='role')", "Be kind.") + LISTED),
    "one system": each(among="messages if m.role != 'system' or m is sameas messages[0]"),
    "always tools": each(before=LISTED.replace(" or []", "")),
    "no developer": each(among="messages if m.role != 'developer'"),
    "no results": each(among="messages if m.role != 'tool'"),
    "first call": each("{{ m.content }}" + calls(among="(m.tool_calls or [])[:1]")),
    "calls or text": each(when("m.tool_calls", calls(), "{{ m.content }}")),
    "items": each("{{ m.content }}" + calls(ITEMS)),
    "items if any": each("{{ m.content }}" + calls(when("c.function.arguments is mapping", ITEMS))),
    "text arguments": each("{{ m.content }}" + calls("{{ '<' + c.function.arguments }}")),
    "printed arguments": each("{{ m.content }}" + calls("{{ c.function.arguments }}")),
    "no empty reply": each(refuse("m.role == 'assistant' and not m.content and not m.tool_calls") + BODY),
    "nemo": NEMO,
    "thinker": THINKER,
}
templates = {name: ChatTemplate(source, {}) for name, source in TEMPLATES.items()}


def called(*arguments, content="", reasoning=None):
    made = tuple(ToolCall(f"call{index}", "weather", text) for index, text in enumerate(arguments))
    return Message("assistant", content, reasoning=reasoning, tool_calls=made)


def result(content, index=0):
    return Message("tool", content, tool_call_id=f"call{index}")


def render(template, *messages, **fields):
    template = templates.get(template) or ChatTemplate(template, {})
    listed = (Message(*each.split(":")) if isinstance(each, str) else each for each in messages)
    return template.render(Conversation(tuple(listed), **fields))


def steps(kinds):
    """Each step of a conversation as its messages, with the words that they say."""
    for number, kind in enumerate(kinds):
        a, b, c, d, e = words = [f"w{number}{letter}." for letter in "abcde"]
        if kind == "calls":
            yield [called(f'{{"x": "{b}"}}', f'{{"x": "{c}', content=a), result(d), result(e, 1)], words
        elif kind == "call":
            yield [called(f'{{"x": "{a}"}}'), result(b)], [a, b]
        else:
            yield [Message(kind, a)], [a]


@pytest.mark.parametrize("name", TEMPLATES)
@settings(derandomize=True, deadline=None, max_examples=20, database=None)
@given(
    st.lists(st.sampled_from(["system", "developer"]), max_size=2),
    st.lists(st.sampled_from(["system", "developer", "user", "assistant", "call", "calls"]), max_size=7),
    st.sampled_from([(), TOOLS]),
)
def test_all_that_is_said_is_in_the_prompt_in_order_and_stays_there(name, opening, later, tools):
    moves = name == "nemo" and opening  # its maker puts them in the last user turn
    messages, said, starts = [], [], []
    for number, (more, words) in enumerate(steps([*opening, "user", *later])):
        messages += more
        said += words
        if number >= len(opening):
            prompt = render(name, *messages, tools=tools)
            assert [prompt.count(word) for word in said] == [1] * len(said)
            places = [prompt.index(word) for word in said[len(opening) if moves else 0 :]]
            assert places == sorted(places) and ("weather" in prompt or not tools) and "{'" not in prompt
            starts.append(prompt[: places[-1]])
    assert moves or all(after.startswith(before) for before, after in pairwise(starts))


def test_a_template_that_takes_everything_is_given_it_unchanged():
    messages = ["assistant:a", "system:b", "user:c", "user:d", called('{"z":1,"a":2}', content="e"), result("f")]
    written = '(assistant)a(system)b(user)c(user)d(assistant)e<tool_call>{"z": 1, "a": 2}(tool)f'
    assert render("whole", *messages) == written


def test_a_template_that_reads_only_parts_gets_parts():
    assert render("parts", "system:Judge.", "user:Hi") == "(system)Judge.(user)Hi"
    assert render(
        "parts", "user:Hi", "assistant:So", continue_final_message=True, add_generation_prompt=False
    ).endswith("So")


def test_nemo_keeps_its_system_prompt_through_a_tool_loop():
    asked = ["system:S", "user:a", "assistant:b", "user:c"]
    assert render("nemo", *asked) == "(user)a(assistant)b(user)S\n\nc"
    written = '(assistant)Wait.[TOOL_CALLS]{"name": "weather", "arguments": {}}(tool)d'
    assert render("nemo", *asked, called("{}", content="Wait."), result("d")) == render("nemo", *asked) + written


@pytest.mark.parametrize(
    ("arguments", "written"),
    [('{"city": "Os', '<arguments={"city": "Os>'), ("null", ""), (" ", ""), ("[1]", "<arguments=[1]>")],
)
def test_arguments_that_are_not_an_object_suit_a_template_that_lists_their_items(arguments, written):
    assert render("items", "user:a", called(arguments), result("b")) == f"(user)a(assistant){written}(tool)b"


def test_a_later_system_message_does_not_make_a_template_drop_earlier_thoughts():
    loop = ["user:a", called("{}", reasoning="Hm."), result("b")]
    assert "Hm." in render("thinker", *loop)
    assert render("thinker", *loop, "system:c") == render("thinker", *loop) + "\n\nc"
    assert render("thinker", "user:a", "system:c") == "(user)a(user)c"


def test_tools_that_come_later_are_described_where_they_come():
    before = render("whole", "user:a", "assistant:b")
    after = render("whole", "user:a", "assistant:b", Message("system", "", tools=TOOLS))
    assert after.startswith(before + "(system)You can call") and '"name": "weather"' in after


def test_tools_and_documents_that_a_template_cannot_write_are_written_for_it():
    fussy = each(before="{% for t in tools or [] %}{{ t.function.name + t.function.parameters.type }}{% endfor %}")
    assert render(fussy, "user:a", tools=TOOLS) == "weatherobject(user)a"
    assert '"name": "weather"' in render(fussy, "user:a", tools=(replace(TOOLS[0], parameters={}),))
    assert "Oslo" in render("whole", "user:a", variables={"documents": [{"text": "Oslo"}]})


def test_what_cannot_reach_the_prompt_is_refused_by_name():
    assert render("{{ messages[-1].content }}", "system:a", "user:b") == "a\n\nb"
    with pytest.raises(TemplateError, match="leaves out message 1, whose role is user"):
        render("{{ messages[-1].content }}", "user:a", "assistant:a", "user:a")


def test_a_template_that_needs_a_variable_is_probed_with_it():
    judge = "{{ policy.strip() }}" + TEMPLATES["parts"]
    assert render(judge, "user:a", variables={"policy": "Be kind."}) == "Be kind.(user)a"
    with pytest.raises(TemplateError, match="'policy' is undefined"):
        render(judge, "user:a")


def test_the_time_of_day_is_kept_out_of_the_prompt():
    prompt = render('{{ strftime_now("%Y %H:%M:%S") }}{{ messages[0].content }}', "user:a")
    assert prompt[:4].isdigit() and prompt[4:] == " 00:00:00a"


@pytest.fixture
def load(sentencepiece_folder, tmp_path):
    folder = shutil.copytree(sentencepiece_folder, tmp_path / "model")

    def load_with(source, name="chat_template.jinja", replacement=None):
        (folder / name).parent.mkdir(exist_ok=True)
        (folder / name).write_text(source, encoding="utf-8-sig")
        return Tokenizer.load(folder, [], replacement)

    return load_with


@pytest.mark.parametrize(
    ("source", "message"),
    [
        (NEMO[: len(NEMO) // 2], "is not valid Jinja, at line 1"),
        (LISTED + "{{ mood }}", "cannot render a chat, as it leaves out its text"),
        ("{{ mood }}{{ messages[0].a.b }}", "fails with .* has no attribute 'a'"),
        ("{{ unknown(messages) }}", "'unknown' is undefined"),
        (refuse("true") + each(), "fails with 'no'"),
    ],
)
def test_a_template_that_renders_no_chat_is_refused_at_load_unless_it_is_replaced(load, source, message):
    with pytest.raises(SetupError, match=f"The default chat template in .*{message}.*--chat-template"):
        load(source)
    assert load(source, replacement=each()).render(Conversation((Message("user", "a"),))) == "(user)a"


def test_a_template_for_tools_is_checked_too(load):
    name = "additional_chat_templates/tool_use.jinja"
    tokenizer = load(each(before="With " + LISTED), name)
    assert tokenizer.render(Conversation((Message("user", "a"),), tools=TOOLS)) == "With weather;(user)a"
    with pytest.raises(SetupError, match="The tool_use chat template"):
        load("{% for m in messages %}", name)


@pytest.mark.parametrize(
    ("check", "roles", "variables"),
    [
        (refuse("policy is undefined"), ["user"], {"policy": "a"}),
        (when("mode != 'fast'", "{{ raise_exception('Set mode.') }}"), ["user"], {"mode": "fast"}),
        (refuse("messages[0].role != 'system'"), ["system", "user"], {}),
        (refuse("messages[-1].role != 'assistant'"), ["user", "assistant"], {}),
    ],
)
def test_a_template_that_needs_more_than_a_plain_chat_loads(load, check, roles, variables):
    asked = Conversation(tuple(Message(role, "a") for role in roles), variables=variables)
    assert load(check + each()).render(asked) == "".join(f"({role})a" for role in roles)
