"""Builds a request's grammar spec: the client's own parts, in a frame of reasoning and tool calls."""

from msgspec import Struct
from msgspec.structs import replace

from shardline_router.processing.grammar.frame import Frame
from shardline_router.processing.grammar.replies import ReplyRules
from shardline_router.processing.request import ANY_OBJECT, Structure
from shardline_router.processing.tools.parser import ReplyParser
from shardline_router.processing.tools.stops import StopFilter
from shardline_router.processing.tools.syntax import ReplySyntax

WHITESPACE = r"[ \t\n]{1,4}"  # at each place where JSON allows any
EMPTY = '""'


class Part(Struct, frozen=True):
    """Holds one schema, regex or grammar that the client sent."""

    structure: Structure
    call: tuple[str, str] | None = None  # a function's name and the key of its arguments, to be written around them


class GrammarSpec(Struct, frozen=True):
    """Describes a grammar that has yet to be compiled."""

    frame: str  # in Lark, where part i is @part{i}
    parts: tuple[Part, ...]

    @property
    def param(self) -> str:
        """Names the parameter to blame if no one part is at fault."""
        return self.parts[0].structure.param.partition("[")[0]

    def all_strict(self) -> "GrammarSpec":
        parts = (replace(part, structure=replace(part.structure, strict=True)) for part in self.parts)
        return replace(self, parts=tuple(parts))


class Compiled(Struct, frozen=True, tag=True):
    """Holds a grammar in llguidance's JSON, and the schema keywords that it does not enforce."""

    grammar: str
    ignored: tuple[str, ...]


class Fault(Struct, frozen=True, tag=True):
    """Says why a spec cannot be compiled."""

    param: str
    reason: str


def grammar_spec(answer: Structure | None, syntax: ReplySyntax | None) -> GrammarSpec | None:
    """Returns the spec that a reply must follow, or None if the reply is unconstrained."""
    if answer is None and not (syntax and syntax.enforced):
        return None
    place = ReplyParser(syntax, StopFilter(())).place if syntax else "start"
    if place == "call":  # a grammar cannot start in the middle of one
        return None
    frame = Frame(syntax)
    if syntax:
        start = ReplyRules(frame, syntax, answer, place).start()
    else:
        assert answer
        start = frame.part(answer)
    # Forced tokens would need the tokenizer itself on the ranks, and could be ones that the model seldom saw there.
    header = ['%llguidance {"no_forcing": true}', f"GAP: /{WHITESPACE}/", "ANY: /(?s:.*)/", f"start: {start}"]
    rules = (f"{name}: {expression.strip() or EMPTY}" for name, expression in frame.rules.items())
    # A spec names the parameter to blame through its first part, so it needs one.
    parts = [*frame.parts] or [(Structure("arguments", ANY_OBJECT, "tools"), None)]
    return GrammarSpec("\n".join([*header, *rules]), tuple(Part(*part) for part in parts))
