"""Writes a conversation with a model's chat template, so that all of it reaches the prompt or it is refused."""

import inspect
import json
import re
from contextlib import suppress
from datetime import time
from functools import cached_property
from pathlib import Path
from typing import Any

from jinja2 import Environment, TemplateSyntaxError, meta
from msgspec.structs import replace

from shardline_core.errors import SetupError, first_line, quote, shorten
from shardline_core.tokenizer.conversation import Conversation, image_mark
from shardline_core.tokenizer.probes import TOOLS, Outline, Prober, chat
from shardline_core.tokenizer.response_template import described_style
from shardline_core.tokenizer.styles import HERMES, style_of
from shardline_core.tokenizer.turns import Form, Turns

_CLOCK = re.compile(r"strftime_now\([^)]*\)")
_TIME_OF_DAY = re.compile(r"%-?[HIMSfpRrTX]")
_GENERATION_TAG = re.compile(r"\{%[-+]?\s*(end)?generation\s*[-+]?%\}")  # transformers' own
_EFFORTS = ("none", "minimal", "low", "medium", "high", "xhigh", "max")
# The ways to write a conversation that its template's usual form fails on, from the least change to the most.
_FALLBACKS: tuple[dict[str, Any], ...] = (
    {"image_roles": frozenset()},
    {"system": "last_user"},  # Mistral's older templates write it there, but only if that turn ends the conversation
    {"tools_as_text": True},  # many fail on a schema that they did not expect
    {"calls_as_text": True, "results_as_text": True, "join_turns": True},
    {"system": "first_user", "later_system": "user", "user_first": True}
    | dict.fromkeys(("tools_as_text", "calls_as_text", "results_as_text", "join_turns"), True),
)


class TemplateError(Exception):
    """A conversation cannot be turned into a prompt. The message is for the client."""

    def __init__(self, message: str, param: str | None = None) -> None:
        super().__init__(message)
        self.param = param  # if not the messages


class ChatTemplate:
    """Renders conversations with one Jinja chat template.

    Given the `marker` that the template writes for an image, it writes the image's mark in its place. Any marker that
    is left in a prompt is then known to be a client's text.
    """

    def __init__(
        self, source: str, special_tokens: dict[str, str], response_template: Any = None, marker: str = ""
    ) -> None:
        # The base class renders templates for all of transformers' tokenizers, and imports no torch.
        from transformers.tokenization_utils_base import PreTrainedTokenizerBase

        self._renderer: Any = PreTrainedTokenizerBase()
        if marker:
            source = source.replace(marker, image_mark())
            special_tokens = {name: image_mark() if text == marker else text for name, text in special_tokens.items()}
        self._special_tokens, self._marker = special_tokens, marker
        # A prompt that told the time would never be found in the prefix cache, so it is always midnight.
        self.source = _CLOCK.sub(lambda call: _TIME_OF_DAY.sub(lambda code: f"{time():{code[0]}}", call[0]), source)
        self.style, self.guessed = (known := style_of(source)) or HERMES, known is None
        self.response_fault: str | None = None  # why the response template is not used
        if response_template:
            try:
                self.style, self.guessed = described_style(response_template, self.style), False
            except ValueError as error:
                self.response_fault = str(error)
        # These would steer transformers, and `chat_template` would run a client's own program.
        own = inspect.signature(self._renderer.apply_chat_template).parameters
        self._reserved = {*own, "self", "messages", "conversations"} - {"documents", "kwargs"}
        self._unprobed = Form(
            no_developer="developer" not in source,
            documents_as_text="documents" not in source,
            preface="spliced" if self.style.preface else "beside",
        )
        self._forms: dict[bool, Form | None] = {}  # with tools, and without

    def render(self, conversation: Conversation) -> str:
        if reserved := self._reserved & conversation.variables.keys():
            raise TemplateError(f"chat_template_kwargs cannot set {quote(min(reserved))}.", "chat_template_kwargs")
        if not conversation.messages:
            raise TemplateError("There are no messages; a chat needs at least 1.")
        conversation = replace(conversation, variables=self._translated(conversation.variables))
        form, outline = self._form(conversation), Outline(conversation)
        if conversation.images and not form.image_text:
            raise TemplateError(
                f"The model's chat template never writes {self._marker} for an image, so the model would never see "
                f"{conversation.images[0].param}. Remove it, or serve the model with another --chat-template."
            )
        try:
            return self._write_whole(conversation, outline, form)
        except TemplateError:
            for changes in _FALLBACKS:
                with suppress(TemplateError):
                    return self._write_whole(conversation, outline, replace(form, **changes))
            raise

    def render_turns(self, turns: dict[str, str]) -> str:
        """Gives the template one turn for each role, with none of a chat's rewriting and no generation prompt."""
        messages = [{"role": role, "content": text} for role, text in turns.items()]
        try:
            return str(
                self._renderer.apply_chat_template(
                    messages, chat_template=self.source, tokenize=False, **self._special_tokens
                )
            )
        except Exception as error:  # a template is a program, and may raise anything
            raise TemplateError(f"The model's chat template failed: {shorten(first_line(error), 300)}") from error

    @property
    def takes_tools(self) -> bool:
        """Tells whether the template itself describes tools, as one does whose model was trained to call them."""
        return not self._form(chat("user", TOOLS)).tools_as_text

    def find_fault(self, with_tools: bool) -> str | None:
        """Says why no chat can be rendered, unless one can, or might be with variables that a client sets."""
        plain = chat("user", TOOLS if with_tools else ())
        try:
            self._write(plain, self._unprobed)
        except TemplateSyntaxError as error:
            return f"is not valid Jinja, at line {error.lineno}: {error.message}"
        except Exception:  # it may want another form
            pass
        if not (reason := self._refusal(plain)) or self._writes_pairs():
            return None
        if not all(self._refusal(chat(names, plain.tools)) for names in ("system user", "user assistant")):
            return None
        variables = dict.fromkeys(self._variables(), "a")
        if any(re.search(rf"\b{name}\b", reason) for name in variables):
            return None
        if self._refusal(replace(plain, variables=variables)) != reason:
            return None
        return f"cannot render a chat, as it {reason}"

    def _writes_pairs(self) -> bool:
        """Tells whether this is a reranker's template, which has a query and a document in place of a chat."""
        turns = {"query": "The first text", "document": "The second text"}
        with suppress(TemplateError):
            return "query" in self.source and all(text in self.render_turns(turns) for text in turns.values())
        return False

    def _refusal(self, conversation: Conversation) -> str | None:
        try:
            self.render(conversation)
        except TemplateError as error:
            return f"fails with {quote(first_line(error.__cause__))}" if error.__cause__ else "leaves out its text"
        return None

    def _variables(self) -> set[str]:
        """Returns the names that the template reads, and that only a client could set."""
        tree = Environment(extensions=["jinja2.ext.loopcontrols"]).parse(_GENERATION_TAG.sub("", self.source))
        names = meta.find_undeclared_variables(tree) - self._reserved - self._special_tokens.keys()
        return {name for name in names if not re.search(rf"\b{name}\(", self.source)}

    def _form(self, conversation: Conversation) -> Form:
        """Probes the template once, or for each conversation if it renders nothing without a client's variables."""
        tools, images = TOOLS if conversation.tools else (), bool(self._marker)
        if bool(tools) not in self._forms:
            self._forms[bool(tools)] = Prober(self._write, self._unprobed, tools, {}).run(images)
        form = self._forms[bool(tools)]
        form = form or Prober(self._write, self._unprobed, tools, conversation.variables).run(images)
        return form or self._unprobed

    def _write_whole(self, conversation: Conversation, outline: Outline, form: Form) -> str:
        try:
            if not (lost := outline.lost(self._write(outline.conversation, form))):
                return self._write(conversation, form)
        except Exception as error:  # a template is a program, and may raise anything
            reason = shorten(first_line(error), 300)
            raise TemplateError(f"The model's chat template refused the messages: {reason}") from error
        raise TemplateError(
            f"The model's chat template leaves out {lost}, so the model would never see it. "
            "Remove it, or serve the model with another --chat-template."
        )

    def _write(self, conversation: Conversation, form: Form) -> str:
        turns = Turns(conversation, form, self.style)
        prompt = self._renderer.apply_chat_template(
            turns.messages,
            tools=turns.tools,
            chat_template=self.source,
            tokenize=False,
            add_generation_prompt=conversation.add_generation_prompt,
            continue_final_message=conversation.continue_final_message,
            **self._special_tokens | conversation.variables,
        )
        return turns.splice(turns.number_images(prompt))

    def _translated(self, variables: dict[str, Any]) -> dict[str, Any]:
        """Says how much to think in the words that this family's templates know."""
        thinks = variables.get("enable_thinking")
        if self.style.switch and thinks is not None:
            variables = {self.style.switch: thinks} | variables
        effort = variables.get("reasoning_effort", "none" if thinks is False and self.style.channels else None)
        if effort in _EFFORTS and self._efforts:
            asked = _EFFORTS.index(effort)
            known = [each for each in self._efforts if each != "none" or not asked] or self._efforts
            nearest = min(reversed(known), key=lambda each: abs(_EFFORTS.index(each) - asked))
            variables = variables | {"reasoning_effort": nearest}
        return variables

    @cached_property
    def _efforts(self) -> list[str]:
        """Lists the reasoning efforts that the template takes, from the least."""
        if self.style.channels:  # Harmony's writes any word, though its model knows only these
            return ["low", "medium", "high"]
        taken = []
        for effort in _EFFORTS if "reasoning_effort" in self.source else ():
            probe = replace(chat("user"), variables={"reasoning_effort": effort, "enable_thinking": effort != "none"})
            with suppress(Exception):  # a template is a program, and may raise anything
                self._write(probe, self._form(probe))
                taken.append(effort)
        return taken


def read_template(setting: str) -> str:
    """Returns the text of --chat-template, which is a file or the template itself."""
    if "{{" in setting or "{%" in setting:
        return setting
    try:
        data = Path(setting).expanduser().read_bytes()
        text = data.decode(json.detect_encoding(data))  # Jinja itself reads any line ending
    except (OSError, UnicodeError) as error:
        raise SetupError(f"Cannot read --chat-template {setting}: {first_line(error)}") from None
    if "messages" not in text:
        raise SetupError(f"--chat-template {setting} never uses `messages`. Is it a Jinja chat template?")
    return text
