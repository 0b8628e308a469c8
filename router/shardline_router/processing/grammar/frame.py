"""Gathers the rules of a grammar in Lark, in which a style's marks may be text or special tokens."""

import json
import re
from hashlib import sha256

from shardline_core.tokenizer.styles import HERMES
from shardline_router.processing.request import Structure
from shardline_router.processing.tools.syntax import ReplySyntax

Call = tuple[str, str]  # a function's name and the key of its arguments


class Frame:
    """Holds the rules, and the client's schemas that they refer to. Its methods return expressions in Lark."""

    def __init__(self, syntax: ReplySyntax | None) -> None:
        self.style, self._special = (syntax.style, syntax.special) if syntax else (HERMES, {})
        self._splitter = re.compile(f"({'|'.join(map(re.escape, self._special)) or '(?!)'})")
        self.rules: dict[str, str] = {}
        self.parts: dict[tuple[Structure, Call | None], int] = {}

    def part(self, structure: Structure, call: Call | None = None) -> str:
        return f"@part{self.parts.setdefault((structure, call), len(self.parts))}"

    def rule(self, expression: str, name: str = "rule", option: str = "") -> str:
        """Defines a rule, once for each expression. A name in capitals makes it a terminal."""
        name += str(int.from_bytes(sha256(expression.encode()).digest()[:6]))
        self.rules[name + option] = expression
        return name

    def spelled(self, text: str) -> str:
        """Matches exactly this text."""
        return " ".join(self._symbol(piece) for piece in self._splitter.split(text) if piece)

    def spaced(self, *texts: str) -> str:
        """Matches these texts, with any short gap before each, and in place of the blanks at its ends."""
        return " ".join(f"GAP? {self.spelled(text.strip())}" for text in texts if text.strip())

    def tags(self, text: str) -> str:
        """Matches this text, with any short gap between two tags in it."""
        return " GAP? ".join(map(self.spelled, re.split("(?<=>)(?=<)", text)))

    def up_to(self, mark: str) -> str:
        """Matches any text and then the mark."""
        first, *rest = filter(None, self._splitter.split(mark))
        if rest and first not in self._special:  # the text may hold `first`, so only the token after it ends the text
            return self.ended("ANY", mark)
        found = self.rule(f"ANY {self._symbol(first)}", option="" if first in self._special else "[lazy]")
        return f"{found} {self.spelled(''.join(rest))}"

    def ended(self, terminal: str, ending: str) -> str:
        """Matches a terminal and its ending as one lexeme, since the lexer never gives back what it has taken."""
        text, *rest = self._splitter.split(ending)
        return f"{self.rule(f'({terminal}) {self.spelled(text)}', 'TEXT')} {self.spelled(''.join(rest))}"

    def _symbol(self, text: str) -> str:
        return f"<[{self._special[text]}]>" if text in self._special else json.dumps(text, ensure_ascii=False)


def pattern(text: str) -> str:
    """Returns a regular expression, as Lark takes it between slashes, that matches this text."""
    return "".join(each if each.isalnum() else rf"\x{{{ord(each):x}}}" for each in text)
