"""Finds the form that a chat template needs by rendering small conversations, since its source may say it any way."""

import re
from collections.abc import Callable
from typing import Any

from msgspec.structs import replace

from shardline_core.tokenizer.conversation import Conversation, Message, Tool, ToolCall, image_mark
from shardline_core.tokenizer.turns import SYSTEM_ROLES, Form

Write = Callable[[Conversation, Form], str]  # it raises whatever the template raises

_MARK = "9081726{:06}"  # digits, which no template changes
_MARKS = re.compile(r"9081726\d{6}")
_SCHEMA = {"type": "object", "properties": {"a": {"type": "string", "description": "a"}}, "required": ["a"]}
_CALL, _OTHER_CALL = ToolCall("123456789", "probe", "{}"), ToolCall("987654321", "probe", "{}")
TOOLS = (Tool("probe", "a", _SCHEMA),)
_MESSAGES = {
    **{role: Message(role, "a") for role in ("user", "assistant", *SYSTEM_ROLES)},
    "empty": Message("assistant", ""),
    "call": Message("assistant", "", tool_calls=(_CALL,)),
    "calls": Message("assistant", "", tool_calls=(_CALL, _OTHER_CALL)),
    "cut": Message("assistant", "", tool_calls=(replace(_CALL, arguments='{"a": "'),)),
    "prefaced": Message("assistant", "a", tool_calls=(_CALL,)),
    "reasoned": Message("assistant", "", reasoning="a", tool_calls=(_CALL,)),
    "silence": Message("tool", "", tool_call_id=_CALL.id),
    "result": Message("tool", "a", tool_call_id=_CALL.id),
    "other_result": Message("tool", "a", tool_call_id=_OTHER_CALL.id),
}


def chat(names: str, tools: tuple[Tool, ...] = ()) -> Conversation:
    """Makes a conversation from the names of its messages, such as "system user"."""
    return Conversation(tuple(_MESSAGES[name] for name in names.split()), tools=tools)


class Outline:
    """Holds a conversation with a mark in place of each text, which shows what a template does with one of its shape.

    The texts themselves cannot show that: templates trim and escape them, and a short one is in any prompt.
    """

    def __init__(self, conversation: Conversation) -> None:
        self._marks: dict[str, str] = {}  # what each stands for
        messages = []
        for number, message in enumerate(conversation.messages, 1):
            what = f"message {number}, whose role is {message.role}"
            content = self._mark(what) if message.content.strip() or message.tools else message.content
            calls = tuple(self._call(call, f"a tool call in {what}") for call in message.tool_calls)
            reasoning = message.reasoning and "a"  # templates are meant to drop old thoughts
            messages.append(replace(message, content=content, reasoning=reasoning, tool_calls=calls, tools=()))
        tools = tuple(replace(TOOLS[0], name=self._mark("the tools")) for _ in conversation.tools[:2])
        self.conversation = replace(conversation, messages=tuple(messages), tools=tools)

    def lost(self, prompt: str) -> str | None:
        """Names the first thing that is missing from this outline's prompt."""
        found = set(_MARKS.findall(prompt))
        return next((what for mark, what in self._marks.items() if mark not in found), None)

    def in_order(self, prompt: str) -> bool:
        """Says whether the turns are where they stood. An opening system message may be anywhere."""
        first, *rest = self.conversation.messages
        turns = rest if first.role in SYSTEM_ROLES else [first, *rest]
        places = [prompt.find(turn.content) for turn in turns if turn.content and not turn.tool_calls]
        return places == sorted(places)

    def _mark(self, what: str) -> str:
        self._marks[mark := _MARK.format(len(self._marks))] = what
        return mark

    def _call(self, call: ToolCall, what: str) -> ToolCall:
        end = '"}' if call.arguments.rstrip().endswith("}") else ""
        return replace(call, arguments=f'{{"a": "{self._mark(what)}{end}')


class Prober:
    """Changes a form step by step, each time in the first way that makes the template show all of some chats."""

    def __init__(self, write: Write, form: Form, tools: tuple[Tool, ...], variables: dict[str, Any]) -> None:
        self._write, self._form, self._tools, self._variables = write, form, tools, variables

    def run(self, with_images: bool) -> Form | None:
        """Returns the template's form, or None if it cannot write even one user turn."""
        self._form = replace(self._form, tools_as_text=True)
        ways = [{}, {"tool_list": True}, {"tools_as_text": False}]
        if not self._mend(["user"], *ways, *(way | self._parts("user") for way in ways)):
            return None
        self._mend(["user"], {"tools_as_text": False})
        self._mend(["user assistant user"], {}, self._parts("assistant"))
        self._mend(["user empty user"], {}, {"no_empty_reply": True})
        self._mend(["user user", "user assistant assistant user"], {}, {"join_turns": True})
        self._mend(["assistant user"], {}, {"user_first": True})
        self._probe_tools()
        self._probe_system()
        if not self._shows_thoughts(self._form) and self._shows_thoughts(
            parted := replace(self._form, thought_part=True)
        ):
            self._form = parted
        if with_images:
            self._probe_images()
        return self._form

    def _probe_tools(self) -> None:
        calls = [{}, {"arguments": "text"}]
        if not (self._mend(["user call silence"], *calls) or self._mend(["user call"], *calls)):
            self._form = replace(self._form, calls_as_text=True)
        # A template that knows nothing of tools writes any role, though its model has never seen that one.
        knows = not self._form.calls_as_text or self._prompt("user", replace(self._form, tools_as_text=False), TOOLS)
        text = {"calls_as_text": True, "results_as_text": True}
        results = [{}, self._parts("tool"), {"results_as_text": True}, text] if knows else []
        if not self._mend(["user call result assistant user"], *results):
            self._form = replace(self._form, **text)
        others = [{"calls_as_text": True}, text]
        self._mend(["user cut result"], {}, {"arguments": "object"}, *others)
        self._mend(["user calls result other_result"], {}, {"single_calls": True}, *others)
        prefaced = ["user prefaced result", "user prefaced result assistant user"]
        self._mend(prefaced, {}, {"preface": "apart"}, {"preface": "spliced"}, *others)
        self._mend(["user call result user"], {}, {"answer_results": True})

    def _probe_system(self) -> None:
        self._mend(["system user"], {}, self._parts("system"), {"system": "first_user"})
        self._mend(["developer user"], {}, self._parts("developer"), {"no_developer": True})
        self._mend(["system system user", "system developer user"], {}, {"one_system": True})
        later = ["system user system assistant developer user", "user call result system assistant user system"]
        if self._form.system == "own" and self._mend(later, {}, {"no_developer": True}) and self._stays("user"):
            return
        self._form = replace(self._form, later_system="user")
        # After a new user turn, many templates drop the thoughts before it or move the tools.
        if self._form.answer_results or not self._stays("user reasoned result"):
            self._form = replace(self._form, later_system="result")

    def _probe_images(self) -> None:
        chats = {"user": "user", "tool": "user call result"}
        texts = {role: self._image_text(role, names) for role, names in chats.items()}
        self._form = replace(self._form, image_roles=frozenset(filter(texts.get, texts)), image_text=texts["user"])

    def _image_text(self, role: str, names: str) -> str:
        """Returns what the template writes for an image part in a chat's last turn, or nothing if it loses a part."""
        *earlier, last = chat(names).messages
        before, image, after = _MARK.format(0), image_mark(0), _MARK.format(1)
        messages = (*earlier, replace(last, content=before + image + after))
        form = replace(self._form, image_roles=frozenset([role]))
        try:
            prompt = self._write(Conversation(messages, tools=self._tools, variables=self._variables), form)
        except Exception:  # a template is a program, and may raise anything
            return ""
        if not all(mark in prompt for mark in (before, image, after)):
            return ""
        between = prompt.partition(before)[2].partition(after)[0]
        return between.replace(image, image_mark()) if image in between else image_mark()

    def _shows_thoughts(self, form: Form) -> bool:
        user, call, result = chat("user call result").messages
        messages = (user, replace(call, reasoning=(mark := _MARK.format(0))), result)
        try:
            prompt = self._write(Conversation(messages, tools=self._tools, variables=self._variables), form)
        except Exception:  # a template is a program, and may raise anything
            return False
        return mark in prompt and not re.search(f"{mark}[\"']", prompt)  # or it has printed the parts themselves

    def _stays(self, names: str) -> bool:
        """Says whether a chat's prompt, up to its last message, is the same once a system message follows."""
        mark = Outline(chat(names)).conversation.messages[-1].content
        prompts = (self._prompt(each, self._form, self._tools) for each in (names, f"{names} system"))
        return len({_MARKS.sub("", prompt.partition(mark)[0]) for prompt in prompts}) == 1

    def _parts(self, role: str) -> dict[str, Any]:
        return {"parts": self._form.parts | {role}}

    def _mend(self, chats: list[str], *changes: Any) -> bool:
        for change in changes:
            form = replace(self._form, **change)
            if all(self._prompt(names, form, self._tools) for names in chats):
                self._form = form
                return True
        return False

    def _prompt(self, names: str, form: Form, tools: tuple[Tool, ...]) -> str:
        """Returns the prompt of a chat's outline, or nothing if it is not written whole and in order."""
        outline = Outline(replace(chat(names, tools), variables=self._variables))
        try:
            prompt = self._write(outline.conversation, form)
        except Exception:  # a template is a program, and may raise anything
            return ""
        as_python = "{'a': '" in prompt  # it wanted the arguments as text
        return "" if as_python or outline.lost(prompt) or not outline.in_order(prompt) else prompt
