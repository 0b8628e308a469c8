"""Defines the requests that every protocol translates its bodies into: one to generate, and one to pool."""

from contextlib import suppress
from typing import Any, Literal, Self

from msgspec import Struct
from msgspec.structs import replace

from shardline_core.errors import invalid, quote
from shardline_core.messages import Pool, Sampling
from shardline_core.sampling import Tuning
from shardline_core.served import ServedModel
from shardline_core.tokenizer.conversation import Conversation
from shardline_core.tokenizer.template import TemplateError
from shardline_router.processing.event_ids import Stream

ANY_OBJECT = '{"type": "object"}'
_TASKS = {
    "generate": ("generates text", "generate text", "/v1/chat/completions or /v1/completions"),
    "embed": ("is an embedding model", "embed texts", "/v1/embeddings"),
    "rerank": ("is a reranker", "rerank documents", "/v1/rerank or /v1/score"),
}


class Structure(Struct, frozen=True):
    """Describes what a structured output must look like."""

    kind: Literal["schema", "arguments", "regex", "choice", "grammar"]  # `arguments` is a function's schema
    source: str  # JSON, but for a regex or a grammar
    param: str
    strict: bool = True  # a schema keyword that cannot be enforced is refused, and not merely reported


class Shown(Struct, frozen=True, kw_only=True):
    """Says which optional parts a reply's text keeps."""

    stop: bool = False  # the string or token that ended it
    special_tokens: bool = False
    reasoning: bool = True


Prompt = str | list[int] | Conversation


class Request(Struct, frozen=True, kw_only=True):
    """Holds what a client asked for. Its values are in range, but not yet checked against a model."""

    prompts: tuple[Prompt, ...]
    add_special_tokens: bool | None = None  # by default to a text, since a chat template writes its own
    truncation: int | None = None  # keeps that many tokens of each prompt; -1 is as many as leave room for the reply
    choices: int = 1  # for each prompt
    max_tokens: int | None = None
    default_max_tokens: int | None = None  # gives way to the context; None is all that the context leaves
    sampling: Sampling  # InputProcessor fills in its max_tokens, seed and bad_words from the fields here
    unset: frozenset[str] = frozenset()  # the fields of `sampling` for which the server may have other defaults
    logprobs_mode: str | None = None  # by default the server's. RequestDefaults applies it to `sampling`
    seed: int | None = None
    stop: tuple[str, ...] = ()
    bad_words: tuple[str, ...] = ()  # none is empty
    structure: Structure | None = None
    prediction: str = ""  # what the client expects the reply to be
    ignore_eos: bool = False
    echo: bool = False
    shown: Shown = Shown()
    cache_salt: str = ""
    priority: int = 0  # lower goes sooner
    stream: Stream | None = None  # if the reply's events are to have ids
    prompt_param: str = "prompt"  # what the client's protocol calls these two, for errors
    max_tokens_param: str = "max_tokens"

    @property
    def task(self) -> str:
        return "generate"

    @property
    def earlier_seed(self) -> int | None:
        """Gives the seed that a stream which it resumes began with."""
        return self.stream.after.head.seed if self.stream and self.stream.after else None

    def tuned(self, tuning: Tuning) -> Self:
        """Sets the sampling parameters that the client sent, and leaves the others to the server's defaults."""
        given: dict[str, Any] = tuning.given()
        unset = frozenset(Tuning.__struct_fields__).difference(given)
        return replace(self, sampling=replace(self.sampling, **given), unset=unset)

    def kept_tokens(self, context: int) -> int | None:
        """Returns how many of a prompt's last tokens truncation keeps, or None for all."""
        if self.truncation != -1:
            return self.truncation
        reply = (self.default_max_tokens or 1) if self.max_tokens is None else self.max_tokens
        return max(context - reply, 1)

    def for_model(self, model: ServedModel) -> "Request":
        """Returns the request as that model should get it. A protocol extends this if it needs the tokenizer.

        A model that is told of tools, but may call none, is kept from the tokens that open a call.
        """
        chat = self.prompts[0]
        if isinstance(chat, Conversation) and chat.tools and not chat.use:
            with suppress(TemplateError):  # which rendering reports
                style, added = model.tokenizer.template(chat).style, model.tokenizer.vocabulary.added
                openers = (mark for mark in style.openers if mark in added and not style.channels)
                return replace(self, bad_words=(*self.bad_words, *openers))
        return self


Pair = tuple[str, str]  # a query and a document


class PoolingRequest(Struct, frozen=True, kw_only=True):
    """Holds texts to embed, or pairs to score. Its values are in range, but not yet checked against a model."""

    prompts: tuple[str, ...] | tuple[list[int], ...] | tuple[Pair, ...]
    params: tuple[str, ...]  # what the client's protocol calls each, for errors
    pool: Pool = Pool()
    instruction: str | None = None  # the first of these three that is set gives the text in front of each
    prompt_name: str | None = None
    input_type: str | None = None
    add_special_tokens: bool = True
    truncation: int | None = None  # cuts each to that many tokens; -1 is the model's limit
    truncation_side: Literal["left", "right"] | None = None  # by default the tokenizer's
    query_tokens: int | None = None  # these two cut one text of each pair
    document_tokens: int | None = None
    cache_salt: str = ""
    priority: int = 0

    @property
    def characters(self) -> int:
        """Counts what the tokenizer may have to read."""
        texts = (each if isinstance(each, tuple) else (each,) for each in self.prompts)
        return sum(len(self.instruction or "") + sum(map(len, each)) for each in texts)

    @property
    def task(self) -> str:
        return "rerank" if isinstance(self.prompts[0], tuple) else "embed"


def check_task(model: ServedModel, name: str, task: str) -> None:
    """Raises ApiError if the model of that name was served for another task."""
    if model.task != task:
        (kind, _, routes), (_, wanted, _) = _TASKS[model.task], _TASKS[task]
        message = f"The model {quote(name)} {kind}, so it cannot {wanted}. Name another model, or use {routes}."
        raise invalid("model", message, "model_not_supported")
