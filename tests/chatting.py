"""Chat templates in each style, and a way to put any reply through the router's processing under them."""

from functools import cache
from random import Random
from types import SimpleNamespace

import numpy as np
from transformers import AutoTokenizer

from benchmarks.schemas import Tree, record
from shardline_core.grammars import Matchers
from shardline_core.messages import Output
from shardline_core.tokenizer.tokenizer import Tokenizer
from shardline_router.metrics.trace import Trace
from shardline_router.processing.grammar.compiler import compile_grammar
from shardline_router.processing.grammar.spec import Fault
from shardline_router.processing.input import InputProcessor
from shardline_router.processing.output import Delta, OutputProcessor
from shardline_router.protocols.openai.replies import ChatReply
from shardline_router.protocols.openai.schema import ChatBody
from shardline_router.protocols.openai.translation import to_request
from shardline_router.protocols.validation import validate
from shardline_workers.engine.grammar_state import GrammarState

END = 2
LISTED = "{% for t in tools or [] %}{{ t.function.name }};{% endfor %}"
SPECIAL = ["<|tool_call|>", "<|python_tag|>", "[TOOL_CALLS]", "[ARGS]", "[CALL_ID]"]


def template(call="", check="", ending=""):
    calls = "{% for c in m.tool_calls or [] %}" + call + "{% endfor %}" if call else ""
    return f"{LISTED}{{% for m in messages %}}{check}({{{{ m.role }}}}){{{{ m.content }}}}{calls}{{% endfor %}}{ending}"


def refuse(condition):
    return "{% if " + condition + " %}{{ raise_exception('no') }}{% endif %}"


NAME, ARGUMENTS = "{{ c.function.name }}", "{{ c.function.arguments | tojson }}"
SHORT_IDS = refuse("m.tool_call_id is defined and m.tool_call_id | length != 9")
OFF = "{% if enable_thinking is false %}<think>\n\n</think>\n\n{% endif %}"
TEMPLATES = {
    "hermes": template(f"<tool_call>{NAME}{ARGUMENTS}</tool_call>"),
    "llama": template(f"{NAME}{ARGUMENTS}", refuse("(m.tool_calls or []) | length > 1") + "{# ipython #}"),
    "mistral": template(f"[TOOL_CALLS]{NAME}{ARGUMENTS}", SHORT_IDS),
    "infix": template(f"[TOOL_CALLS]{NAME}[ARGS]{ARGUMENTS}", SHORT_IDS),
    "granite": "{# <|tool_call|> #}" + template(),
    "plain": template().removeprefix(LISTED),
    "thinker": template(f"<tool_call>{NAME}{ARGUMENTS}</tool_call>", ending=OFF),
    "prompted": template(ending="<think>\n"),
    "wrapped": "{% if thinking %}<think></think><response></response>.{% endif %}" + template(),
    "spoken": "{% if thinking %}Here is my thought process:{% endif %}" + template(),
}
SCHEMAS = {"get": record(city={"enum": ["Oslo", 'a"}é']}), "get_tree": Tree.model_json_schema(), "ping": None}
TOOLS = [{"type": "function", "function": {"name": name, "parameters": each}} for name, each in SCHEMAS.items()]
CITY = '{"city": "a\\"}é"}'
GET, PING = f'{{"name": "get", "arguments": {CITY}}}', '{"name": "ping", "arguments": {}}'
HI = {"messages": [{"role": "user", "content": "hi"}]}
PLAIN, STREAMED = validate(HI, ChatBody), validate(HI | {"stream": True}, ChatBody)


class Family:
    def __init__(self, model, special=SPECIAL):
        self.model, self.tokenizer = model, model.tokenizer
        self.matchers, self.special = Matchers(model.lexicon), special

    def process(self, **fields):
        body = HI | {"tools": TOOLS, "seed": 1} | fields
        return InputProcessor(self.model).process(to_request(validate(body, ChatBody)))

    def prompt(self, **fields):
        return self.tokenizer.vocabulary.spell(self.process(**fields).prompts[0].tokens).text.replace("] ", "]")

    def tokens(self, text):
        """Byte by byte, but for the special ones."""
        for mark in self.special:
            before, found, after = text.partition(mark)
            if found:
                return [*self.tokens(before), self.tokenizer.vocabulary.added[mark], *self.tokens(after)]
        return [3 + byte for byte in text.encode()]

    def read(self, tokenized, tokens, finish="stop"):
        """The plain reply's message and finish reason, once a stream has been seen to agree."""
        plain, chunks = (
            self._choices(tokenized, [tokens], finish),
            self._choices(tokenized, [[t] for t in tokens], finish),
        )
        state = SimpleNamespace(tokenized=tokenized, trace=Trace("id", "route", 0.0))
        whole = ChatReply(state, PLAIN, "")._choice(Delta.joined(plain), True)
        events = [ChatReply(state, STREAMED, "")._choice(delta, False) for delta in chunks]
        message, parts = whole["message"], [part for event in events for part in event["delta"].get("tool_calls", [])]
        for key in ("content", "reasoning", "reasoning_content"):
            assert "".join(event["delta"].get(key, "") for event in events) == (message.get(key) or "")
        calls = [{key: value for key, value in part.items() if key != "index"} for part in parts if "id" in part]
        for index, call in enumerate(calls):
            arguments = "".join(part["function"]["arguments"] for part in parts if part["index"] == index)
            call["function"] = call["function"] | {"arguments": arguments}
        assert (calls, events[-1]["finish_reason"]) == (message.get("tool_calls", []), whole["finish_reason"])
        return message, whole["finish_reason"]

    def wander(self, tokenized, seed, start=""):
        """A random reply that the grammar allows, which begins with `start`."""
        random, tokens = Random(seed), self.tokens(start)
        guide = self._guide(tokenized, tokens)
        while not guide.complete:
            assert len(tokens) < 5000
            allowed = np.flatnonzero(np.unpackbits(guide.mask(self.model.vocab_size).view(np.uint8), bitorder="little"))
            tokens.append(END if END in allowed and random.random() < 0.5 else int(random.choice(allowed)))
            if tokens[-1] == END:
                break
            guide.advance(tokens[-1:])
        return tokens

    def allows(self, tokenized, reply):
        """Whether the grammar lets a reply end here. It raises if it does not allow the reply's text."""
        guide = self._guide(tokenized, self.tokens(reply))
        return bool(guide.mask(self.model.vocab_size).view(np.uint8)[0] >> END & 1)

    def _guide(self, tokenized, tokens):
        compiled = compile_grammar(tokenized.spec, self.matchers)
        assert not isinstance(compiled, Fault), compiled
        guide = GrammarState(self.matchers, self.matchers.compile(compiled.grammar), [END])
        for token in tokens:
            guide.advance([token])
        return guide

    def _choices(self, tokenized, groups, finish):
        processor, deltas = OutputProcessor(0, tokenized.prompts[0], tokenized.stop, self.tokenizer.vocabulary), []
        for index, group in enumerate(groups, 1):
            if not processor.finished:
                deltas.append(processor.advance(Output(1, group, finish=finish if index == len(groups) else None)))
        return list(filter(None, deltas))


def families(folder, served, templates=TEMPLATES, special=SPECIAL):
    """Gives a function that makes the Family of a template, with any ending. A pair has a response template too."""
    pretrained = AutoTokenizer.from_pretrained(folder)
    pretrained.add_tokens(special, special_tokens=True)

    @cache
    def make(name, ending=""):
        source, pretrained.response_template = (
            templates[name] if type(templates[name]) is tuple else (templates[name], None)
        )
        pretrained.chat_template = source + ending
        tokenizer = Tokenizer.wrap(pretrained, [])
        return Family(served(tokenizer=tokenizer, vocab_size=len(pretrained) + 9, max_model_len=4096), special)

    return make


def calls_of(message):
    return [(call["function"]["name"], call["function"]["arguments"]) for call in message.get("tool_calls", [])]
