"""Puts a multiple-choice question to a server, in MMLU's layout, and finds the letter that it favours."""

import contextlib
import logging
import re
from collections import defaultdict
from collections.abc import Sequence
from itertools import chain, zip_longest
from string import ascii_uppercase as LETTERS

from msgspec import Struct

from shardline.eval.questions import Question
from shardline.eval.runs import Answer, Top, key_of
from shardline.eval.scorer import Scorer, TooLongError, UnsupportedError
from shardline.eval.settings import Method
from shardline_core.errors import SetupError

log = logging.getLogger("shardline")

SPACES = (" ", "\u0120", "\u2581")  # as text, and as the two kinds of vocabulary write it
CHAT_INSTRUCTION = "Reply with the letter of the right choice for the last question, and nothing else.\n\n"


class PromptedQuestion(Struct, frozen=True):
    question: Question
    prompt: str
    top: int
    chat: bool

    @property
    def key(self) -> str:
        return key_of(self.prompt, self.question.answer)

    async def score(self, server: Scorer) -> Answer:
        """Finds the letter that the model favours. One request is enough if any letter is in the top logprobs."""
        letters = LETTERS[: len(self.question.choices)]
        try:
            reply = await server.next_token(self.prompt, self.top, self.chat)
        except TooLongError as error:
            raise SetupError(f"{self.question.place}: {error} Its --shots count too.") from error
        chosen = _likeliest(reply.top, letters, ("", *SPACES) if self.chat else SPACES)
        if chosen is None and reply.top and not self.chat:
            with contextlib.suppress(UnsupportedError):
                chosen = await self._by_echo(server, letters)
        if chosen is None:
            chosen = _likeliest(reply.top, letters, ("",))
        if chosen is None:
            chosen = _named(reply.text, letters)
        if chosen is None:
            chosen = _written_out(reply.text, self.question.choices)
        return Answer(self.key, self.question.subject, self.question.answer, chosen, reply.top, reply.prompt_tokens)

    async def _by_echo(self, server: Scorer, letters: str) -> int:
        """Picks a letter by the logprobs of the prompt with each one appended. A letter may be several tokens."""
        echoes = [await server.echo(f"{self.prompt} {letter}", 0) for letter in letters]
        columns = zip(*(echo.tokens for echo in echoes), strict=False)
        shared = next((place for place, tokens in enumerate(columns) if len(set(tokens)) > 1), 0)
        scores = [sum(each or 0 for each in echo.logprobs[shared:]) for echo in echoes]
        return scores.index(max(scores))


def ask(questions: Sequence[Question], examples: Sequence[Question], method: Method) -> list[PromptedQuestion]:
    """Builds the few-shot prompts. --limit takes questions from the subjects in turn."""
    if method.limit:
        in_turn = chain.from_iterable(zip_longest(*_by_subject(questions).values()))
        questions = [each for each in in_turn if each][: method.limit]
    pools, shots, asked = _by_subject(examples), method.shots or 0, []
    if shots and any(pools) and (lacking := sorted({each.subject for each in questions} - {"", *pools})):
        log.warning(
            "--examples has nothing on %d subject(s), such as %r, so they get others'", len(lacking), lacking[0]
        )
    for question in questions:
        pool = pools.get(question.subject, examples)
        others = (each for each in pool if (each.text, each.choices) != (question.text, question.choices))
        if len(chosen := [each for _, each in zip(range(shots), others, strict=False)]) < shots:
            about = f" about {question.subject}" if question.subject else ""
            raise SetupError(f"--examples has {len(chosen)} other question(s){about}. Use --shots {len(chosen)}.")
        prompt = CHAT_INSTRUCTION * method.chat + layout(question, chosen)
        asked.append(PromptedQuestion(question, prompt, method.top_logprobs, method.chat))
    return asked


def layout(question: Question, examples: Sequence[Question] = ()) -> str:
    def block(each: Question) -> str:
        choices = (f"{letter}. {choice}" for letter, choice in zip(LETTERS, each.choices, strict=False))
        return "\n".join([each.text, *choices, "Answer:"])

    about = f" about {question.subject}" if question.subject else ""
    answered = (f"{block(each)} {LETTERS[each.answer]}" for each in examples)
    return "\n\n".join(
        [f"The following are multiple choice questions (with answers){about}.", *answered, block(question)]
    )


def _by_subject(questions: Sequence[Question]) -> dict[str, list[Question]]:
    groups = defaultdict(list)
    for question in questions:
        groups[question.subject].append(question)
    return groups


def _named(reply: str, letters: str) -> int | None:
    """Finds a choice's letter in a reply. An "A" or "I" that reads as a word counts only if no other does."""
    named = re.search(rf"\b(?![AI] (?!is\b)[a-z])[{letters}]\b", reply) or re.search(rf"\b[{letters}]\b", reply)
    return letters.index(named[0]) if named else None


def _written_out(reply: str, choices: Sequence[str]) -> int | None:
    """Returns the index of the longest choice that the reply begins with."""
    found = [each for each in choices if re.match(rf"(?i)\s*{re.escape(each)}(?!\w|[.,][0-9])", reply)]
    return choices.index(max(found, key=len)) if found else None


def _likeliest(top: Top, letters: str, prefixes: Sequence[str]) -> int | None:
    found = [
        (-top[prefix + letter], place)
        for place, letter in enumerate(letters)
        for prefix in prefixes
        if prefix + letter in top
    ]
    return min(found)[1] if found else None
