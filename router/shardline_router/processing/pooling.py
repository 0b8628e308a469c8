"""Tokenizes texts and pairs for a model that embeds or reranks, and cuts them as sentence-transformers does."""

import re
from collections.abc import Iterable, Iterator, Sequence
from functools import cached_property
from itertools import takewhile
from typing import cast

from msgspec.structs import replace

from shardline_core.errors import ApiError, invalid, quote
from shardline_core.messages import Sampling
from shardline_core.served import ServedModel
from shardline_core.tokenizer.template import TemplateError
from shardline_core.tokenizer.tokenizer import SpecialTokens
from shardline_router import limits
from shardline_router.pacing import rest
from shardline_router.processing.input import TokenizedPrompt, TokenizedRequest
from shardline_router.processing.long_texts import token_runs
from shardline_router.processing.request import Pair, PoolingRequest

_NO_TOKENS = Sampling(max_tokens=0)
_NO_SPECIAL_TOKENS = SpecialTokens([], [])
_BATCH_CHARACTERS = 16 << 10  # of the texts in one call to the tokenizer
_PLACEHOLDERS = re.compile(r"\{(instruction|query|document)\}")
_DOCUMENT = ("document", "passage", "corpus")
# The prompts that an input type stands for, if the model has none by that very name.
_INPUT_TYPES = {"search_query": ("query",), "search_document": _DOCUMENT} | dict.fromkeys(_DOCUMENT, _DOCUMENT)

Encoded = tuple[list[int], int]  # the tokens, and where those of type 1 begin


class PoolingProcessor:
    """Turns one request into the prompts of one served model. It may run on another thread."""

    def __init__(self, model: ServedModel, request: PoolingRequest) -> None:
        assert model.pooling, "the caller has checked the task"
        self._model, self._request, self._pooling = model, request, model.pooling
        self._tokenizer = model.tokenizer.lowering if model.pooling.lower_case else model.tokenizer
        self._cuts = request.truncation is not None or request.document_tokens is not None
        self._limit = model.max_model_len if request.truncation in (None, -1) else request.truncation or 0
        self._left = request.truncation_side == "left" if request.truncation_side else model.tokenizer.truncates_left
        self._most_characters = max(limits.MAX_COUNTED_CHARACTERS, self._limit * limits.MAX_CHARACTERS_PER_TOKEN)
        self._distinct: dict[int, int] = {}  # equal ids share one object, to save 32 bytes on each
        self._queries: dict[str, str] = {}  # each one cut

    def process(self) -> TokenizedRequest:
        request, prompts, total = self._request, [], 0
        self._check_request()
        skip = 0 if self._pooling.include_prompt else self._prompt_length()
        try:
            for param, (tokens, second) in zip(request.params, self._encoded(), strict=True):
                self._check_tokens(tokens, param)
                if (total := total + len(tokens)) > limits.MAX_REQUEST_TOKENS:
                    limit = f"the limit is {limits.MAX_REQUEST_TOKENS}. Split the request."
                    raise invalid(param, f"The texts up to {param} have {total} tokens; {limit}")
                pool = replace(request.pool, second=second, skip=min(skip, len(tokens) - 1))
                tokens = list(map(self._distinct.setdefault, tokens, tokens))
                prompts.append(TokenizedPrompt(tokens, _NO_TOKENS, pool=pool))
                rest()
        except TemplateError as error:
            raise invalid(request.params[len(prompts)], str(error), "chat_template_error") from None
        return TokenizedRequest(
            model=self._model,
            prompts=tuple(prompts),
            choices=1,
            stop=(),
            cache_salt=request.cache_salt,
            priority=request.priority,
        )

    def _check_request(self) -> None:
        request, size, context = self._request, self._pooling.dimensions, self._model.max_model_len
        if request.pool.dimensions > size:
            message = f"dimensions can be at most {size}, the size of the model's embeddings"
            raise invalid("dimensions", f"{message}; got {quote(request.pool.dimensions)}.")
        if self._limit > context:
            message = f"truncate_prompt_tokens can be at most {context}, the model's maximum context length"
            raise invalid("truncate_prompt_tokens", f"{message}; got {quote(self._limit)}. Send -1 for that length.")
        if not self._cuts:
            for param, prompt in zip(request.params, request.prompts, strict=True):
                size = sum(map(len, prompt)) if isinstance(prompt, tuple) else len(prompt)
                if size > self._most_characters and not isinstance(prompt, list):
                    raise self._too_long(param, f"{size} characters")

    def _check_tokens(self, tokens: list[int], param: str) -> None:
        if not tokens:
            raise invalid(param, f"{param} has no tokens; it needs at least 1.")
        if len(tokens) > self._limit:
            raise self._too_long(param, f"at least {len(tokens)} tokens")
        size = self._model.vocab_size
        for token in min(tokens), max(tokens):
            if not 0 <= token < size:
                raise invalid(
                    param,
                    f"{param} has the token id {quote(token)}; the model's ids are 0 to {size - 1}. Send text, or ids "
                    "from this model's tokenizer. LangChain needs check_embedding_ctx_length=False to send text.",
                )

    def _too_long(self, param: str, size: str) -> ApiError:
        what = f"{param} and its query have" if self._request.task == "rerank" else f"{param} has"
        return invalid(
            param,
            f"The model's maximum context length is {self._limit} tokens, and {what} {size}. "
            "Shorten it, or send truncate_prompt_tokens: -1 to have it cut.",
            "context_length_exceeded",
        )

    @cached_property
    def _prompt(self) -> str:
        """Gives the text that goes in front of each text, or of each query."""
        request, prompts = self._request, self._pooling.prompts
        if request.instruction is not None:
            return request.instruction
        if (name := request.prompt_name) is not None and name not in prompts:
            known = f"its prompts are {', '.join(map(quote, prompts))}" if prompts else "it has none"
            advice = "Send instruction to put a text of your own in front."
            raise invalid("prompt_name", f"The model has no prompt named {quote(name)}; {known}. {advice}")
        names = name, request.input_type, *_INPUT_TYPES.get(request.input_type or "", ())
        return next((prompts[each] for each in names if each in prompts), self._pooling.default_prompt)

    def _prompt_length(self) -> int:
        """Counts the prompt's tokens, and the special ones before them."""
        if self._pooling.chat or not isinstance(self._request.prompts[0], str) or not self._prompt:
            return 0
        tokens = self._tokenizer.encode(self._prompt, self._request.add_special_tokens)
        return len(tokens) - (bool(tokens) and self._tokenizer.vocabulary.is_special(tokens[-1]))

    def _encoded(self) -> Iterator[Encoded]:
        prompts = self._request.prompts
        if isinstance(prompts[0], list):
            return self._token_ids(cast(Sequence[list[int]], prompts))
        if self._pooling.chat or self._pooling.pair_template:
            return self._templated(cast(Sequence[str | Pair], prompts))
        if isinstance(prompts[0], tuple):
            return self._pairs(cast(Sequence[Pair], prompts))
        return self._texts(cast(Sequence[str], prompts))

    def _token_ids(self, prompts: Sequence[list[int]]) -> Iterator[Encoded]:
        """Adds nothing to a client's own ids. Cutting keeps those special tokens that they came with."""
        for param in "instruction", "prompt_name":
            if getattr(self._request, param):
                raise invalid(param, f"{param} needs text, and the input is token ids.")
        special = self._tokenizer.around_text
        for tokens in prompts:
            head = special.head if tokens[: len(special.head)] == special.head else []
            tail = special.tail if tokens[-len(special.tail) :] == special.tail else []
            yield self._cut_within(tokens, SpecialTokens(head, tail)), 0

    def _texts(self, texts: Sequence[str]) -> Iterator[Encoded]:
        special = self._tokenizer.around_text if self._request.add_special_tokens else _NO_SPECIAL_TOKENS
        for tokens in self._encode(self._prompt + text for text in texts):
            yield self._cut_within(special.head + tokens + special.tail, special), 0

    def _pairs(self, pairs: Sequence[Pair]) -> Iterator[Encoded]:
        request, special = self._request, self._tokenizer.around_pair
        last, whole_query = None, list[int]()
        for (text, _), document in zip(pairs, self._encode(text for _, text in pairs), strict=True):
            if text is not last:
                last, [whole_query] = text, self._encode([self._prompt + text])
            query, document = self._cut(whole_query, request.query_tokens), self._cut(document, request.document_tokens)
            if self._cuts and len(query) + len(document) + len(special) > self._limit:
                kept = longest_first(len(query), len(document), self._room(special))
                query, document = self._cut(query, kept[0]), self._cut(document, kept[1])
            second = 0 if special.second is None else len(special.head) + len(query) + special.second
            tokens = special.head + query + special.middle + document + special.tail
            yield tokens, second if second < len(tokens) else 0

    def _templated(self, prompts: Sequence[str | Pair]) -> Iterator[Encoded]:
        """Writes each as one text. Cutting keeps the template's two ends, since the model reads its last token."""
        fillers = [("a", "a"), ("7", "7")] if self._request.task == "rerank" else ["a", "7"]
        first, second = self._tokenizer.encode_each(list(map(self._render, fillers)))
        ends = SpecialTokens(_common_start(first, second), _common_start(first[::-1], second[::-1])[::-1])
        for tokens in self._encode(map(self._render, prompts)):
            yield self._cut_within(tokens, ends), 0

    def _render(self, prompt: str | Pair) -> str:
        system, request = {"system": self._prompt} if self._prompt else {}, self._request
        if isinstance(prompt, str):
            return self._tokenizer.render_turns(system | {"user": prompt})
        if prompt[0] not in self._queries:  # a huge one must not be read again for each document
            self._queries[prompt[0]] = self._cut_text(prompt[0], request.query_tokens or self._limit + 1)
        query, document = self._queries[prompt[0]], self._cut_text(prompt[1], request.document_tokens)
        if self._pooling.chat:
            return self._tokenizer.render_turns(system | {"query": query, "document": document})
        template = self._pooling.pair_template
        if (opening := _PLACEHOLDERS.split(template)[0]) and query.startswith(opening):
            return query + document  # vLLM's clients write the template themselves
        values = {"instruction": self._prompt, "query": query, "document": document}
        return _PLACEHOLDERS.sub(lambda name: values[name[1]], template)

    def _encode(self, texts: Iterable[str]) -> Iterator[list[int]]:
        """Yields each text's tokens, with no special ones. It reads a huge one only until it is clearly too long."""
        batch, size = list[str](), 0
        for text in texts:
            if size + len(text) > _BATCH_CHARACTERS:
                yield from self._tokenizer.encode_each(batch)
                batch, size = [], 0
            if len(text) > _BATCH_CHARACTERS:
                yield self._encode_long(text)
            else:
                batch.append(text)
                size += len(text)
        yield from self._tokenizer.encode_each(batch)

    def _encode_long(self, text: str) -> list[int]:
        tokens: list[int] = []
        text = text[-self._most_characters :] if self._left else text[: self._most_characters]
        for run in token_runs(self._tokenizer, text, False):
            tokens += run
            if len(tokens) > self._limit and not self._left:
                break
            rest()
        return tokens

    def _cut(self, tokens: list[int], most: int | None) -> list[int]:
        if most is None or len(tokens) <= most:
            return tokens
        return tokens[len(tokens) - most :] if self._left else tokens[:most]

    def _cut_text(self, text: str, most: int | None) -> str:
        if most is None or len(tokens := self._encode_long(text)) <= (most := min(most, self._limit + 1)):
            return text
        return self._tokenizer.vocabulary.spell(self._cut(tokens, most)).text

    def _cut_within(self, tokens: list[int], ends: SpecialTokens) -> list[int]:
        """Cuts a prompt to the limit, if the request asks for that, and keeps the tokens at its two ends."""
        if not self._cuts or len(tokens) <= self._limit:
            return tokens
        room = self._room(ends)
        if self._left:
            return ends.head + tokens[-room - len(ends.tail) :]
        return tokens[: len(ends.head) + room] + ends.tail

    def _room(self, special: SpecialTokens) -> int:
        """Returns how many tokens the limit leaves for the client's text."""
        if self._limit <= len(special):
            raise invalid(
                "truncate_prompt_tokens",
                f"A limit of {self._limit} token(s) leaves no room for text, since the model adds {len(special)} of "
                "its own. Raise truncate_prompt_tokens, or shorten the instruction.",
            )
        return self._limit - len(special)


def longest_first(first: int, second: int, room: int) -> tuple[int, int]:
    """Returns how many tokens each text of a pair keeps. The longer one is cut first, and gets an odd token."""
    shorter = min(first, second, room // 2)
    return (room - shorter, shorter) if first > second else (shorter, room - shorter)


def _common_start(first: list[int], second: list[int]) -> list[int]:
    return [token for token, _ in takewhile(lambda pair: pair[0] == pair[1], zip(first, second, strict=False))]
