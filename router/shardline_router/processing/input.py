"""Tokenizes a request for one served model, and checks it against that model's limits."""

import itertools
import secrets
from collections.abc import Collection
from math import ceil

from msgspec import Struct, field
from msgspec.structs import replace

from shardline_core.errors import ApiError, invalid, quote
from shardline_core.messages import Pool, PromptImage, Sampling
from shardline_core.served import ServedModel
from shardline_core.tokenizer.conversation import Conversation
from shardline_core.tokenizer.template import TemplateError
from shardline_core.tokenizer.vocabulary import Spelling
from shardline_router import limits
from shardline_router.pacing import rest
from shardline_router.processing.event_ids import StreamHead
from shardline_router.processing.grammar.spec import GrammarSpec, grammar_spec
from shardline_router.processing.long_texts import token_runs
from shardline_router.processing.prompt_images import Placed, PromptImages, check_takes_images, last_tokens
from shardline_router.processing.request import Prompt, Request, Shown
from shardline_router.processing.scores import PromptScores, Spool
from shardline_router.processing.tools.syntax import ReplySyntax, reply_syntax

_SEED_MASK = (1 << 64) - 1
_RUN_TOKENS = 4096
# Below these a rank's float32 arithmetic would overflow or vanish, and the likeliest token wins anyway.
_GREEDY_TEMPERATURE = 1e-5
_GREEDY_TOP_P = 1e-6


class PromptTooLong(ApiError):
    """Refuses a prompt that leaves no room for a reply. Some protocols word the two sizes in their own way."""

    def __init__(self, message: str, param: str, tokens: int, context: int) -> None:
        super().__init__(400, "context_length_exceeded", message, param)
        self.tokens, self.context = tokens, context


class TokenizedPrompt(Struct, frozen=True):
    """Holds one prompt's token ids, and all that is needed to sample and decode its choices."""

    tokens: list[int]
    sampling: Sampling  # that of its first choice
    echo: Spelling | None = None
    syntax: ReplySyntax | None = None
    shown: Shown = Shown()
    spool: Spool | None = None  # if any logprobs were asked for; a request's prompts share it
    scores: PromptScores | None = None  # if its own logprobs were asked for
    images: tuple[PromptImage, ...] = ()
    pool: Pool | None = None  # if it is embedded or scored, and not continued


class TokenizedRequest(Struct, kw_only=True):
    """Represents a request as token ids, which only a replica that serves `model` may run."""

    model: ServedModel
    prompts: tuple[TokenizedPrompt, ...]
    choices: int
    stop: tuple[str, ...]
    cache_salt: str
    priority: int = 0
    prediction: list[int] = field(default_factory=list)
    spec: GrammarSpec | None = None  # what the reply must look like
    grammar: str | None = None  # `spec` once it is compiled, which it must be before the request starts
    head: StreamHead | None = None  # of a stream whose events have ids

    @property
    def places(self) -> int:
        """Counts the queue places that it takes: one for each sequence, but fewer for texts that are pooled."""
        count = len(self.prompts) * self.choices
        if self.model.pooling is None:
            return count
        tokens = sum(len(prompt.tokens) for prompt in self.prompts)
        return min(count, max(ceil(count / limits.TEXTS_PER_PLACE), ceil(tokens / limits.TOKENS_PER_PLACE)))

    def sampling(self, prompt: TokenizedPrompt, choice: int) -> Sampling:
        """Gives the parameters with which a replica samples one choice of one prompt."""
        if prompt.pool:
            return prompt.sampling
        scores = prompt.sampling.score_prompt and not choice
        return replace(prompt.sampling, choice=choice, grammar=self.grammar, score_prompt=scores)


class InputProcessor:
    """Applies the chat template and tokenizes. It serves one request, and may run on another thread."""

    def __init__(self, model: ServedModel) -> None:
        self._model = model
        self._tokenizer = model.tokenizer
        self._distinct: dict[int, int] = {}  # equal ids and offsets share one object, to save 32 bytes on each

    def process(self, request: Request) -> TokenizedRequest:
        request = request.for_model(self._model)
        # Without a seed, the prompts take consecutive ones, so that an event's id has to hold only the first.
        self._seeds = itertools.count(secrets.randbits(64) if request.earlier_seed is None else request.earlier_seed)
        sequences = len(request.prompts) * request.choices
        if sequences > limits.MAX_SEQUENCES:
            raise invalid(
                request.prompt_param,
                f"{len(request.prompts)} prompts with n = {request.choices} make {sequences} sequences; "
                f"the limit is {limits.MAX_SEQUENCES}. Split the request.",
            )
        self._check_tokens(request.sampling.stop_tokens, "stop_token_ids")
        self._check_tokens([token for token, _ in request.sampling.logit_bias], "logit_bias")
        self._check_tokens(request.sampling.allowed_tokens, "allowed_token_ids")
        _check_total("allowed_token_ids", 4 * len(request.sampling.allowed_tokens), sequences)
        bad_words = self._bad_words(request.bad_words)
        _check_total("bad_words", 4 * sum(map(len, bad_words)), sequences)
        prompts, total, spool = [], 0, Spool()
        for prompt in request.prompts:
            rest()
            prompts.append(self._process_prompt(request, prompt, bad_words, spool))
            total += len(prompts[-1].tokens) * request.choices
            if total > limits.MAX_REQUEST_TOKENS:
                raise invalid(
                    request.prompt_param,
                    f"The prompts, counted once for each choice, have at least {total} tokens; "
                    f"the limit is {limits.MAX_REQUEST_TOKENS}. Split the request.",
                )
        image_bytes = sum(len(image.data) for prompt in prompts for image in prompt.images)
        if request.choices > 1 and image_bytes * request.choices > limits.MAX_SENT_IMAGE_BYTES:
            raise invalid(
                "n",
                f"The images, counted once for each of {request.choices} choices, have {image_bytes * request.choices} "
                f"bytes; the limit is {limits.MAX_SENT_IMAGE_BYTES}. Split the request.",
            )
        if spec := grammar_spec(request.structure, prompts[0].syntax):
            if (size := sum(len(part.structure.source.encode()) for part in spec.parts)) > limits.MAX_GRAMMAR_BYTES:
                raise invalid(spec.param, f"{spec.param} has {size} bytes; the limit is {limits.MAX_GRAMMAR_BYTES}.")
            _check_total(spec.param, size, sequences)
        return TokenizedRequest(
            model=self._model,
            prompts=tuple(prompts),
            choices=request.choices,
            stop=request.stop,
            cache_salt=request.cache_salt,
            priority=request.priority,
            prediction=self._prediction(request.prediction, sequences),
            spec=spec,
        )

    def tokenize(self, prompt: str | Conversation, param: str, add_special_tokens: bool) -> list[int]:
        """Returns the tokens of a prompt that need not fit the context."""
        limit = max(limits.MAX_COUNTED_CHARACTERS, self._max_characters)

        def check(characters: int) -> None:
            if characters > limit:
                raise invalid(param, f"The text has {characters} characters; the limit is {limit}.")

        if isinstance(prompt, str):
            check(len(prompt))
            return self._encode(prompt, add_special_tokens)
        check(self._huge_size(prompt))
        check(len(text := self._render(prompt, param)))
        return self._encode_chat(text, prompt, param, add_special_tokens)[0]

    def detokenize(self, tokens: list[int], param: str) -> str:
        limit = max(limits.MAX_COUNTED_CHARACTERS, self._model.max_model_len)
        if len(tokens) > limit:
            raise invalid(param, f"There are {len(tokens)} tokens; the limit is {limit}.")
        self._check_tokens(tokens, param)
        vocabulary = self._tokenizer.vocabulary
        if (size := sum(map(len, map(vocabulary.bytes_of, tokens)))) > limits.MAX_BODY_BYTES:
            raise invalid(param, f"The tokens spell {size} bytes; the limit is {limits.MAX_BODY_BYTES}. Send fewer.")
        data = bytearray()
        for start in range(0, len(tokens), _RUN_TOKENS):
            rest()
            data += b"".join(map(vocabulary.bytes_of, tokens[start : start + _RUN_TOKENS]))
        if tokens and vocabulary.spell(tokens[:1]).text != vocabulary.bytes_of(tokens[0]).decode(errors="replace"):
            del data[0]  # SentencePiece's leading space
        return data.decode(errors="replace")

    @property
    def _max_characters(self) -> int:
        return self._model.max_model_len * limits.MAX_CHARACTERS_PER_TOKEN

    def _encode(self, text: str, add_special_tokens: bool) -> list[int]:
        tokens: list[int] = []
        for run in token_runs(self._tokenizer, text, add_special_tokens):
            tokens += map(self._distinct.setdefault, run, run)
            rest()
        return tokens

    def _encode_chat(self, text: str, chat: Conversation, param: str, add_special_tokens: bool) -> Placed:
        if self._model.images is None:
            return self._encode(text, add_special_tokens), ()
        images = PromptImages(text, chat, self._model.images, self._tokenizer)
        return images.place(self._encode(images.text, add_special_tokens), param)

    def _huge_size(self, conversation: Conversation) -> int:
        """Counts a conversation's characters if it is too large to be worth rendering, which copies it several times.

        Otherwise it returns 0. A template may drop old thoughts, so one that is merely over the limit may yet fit.
        """
        size = sum(len(tool.description) for tool in conversation.tools)
        for message in conversation.messages:
            size += len(message.content) + sum(len(call.arguments) for call in message.tool_calls)
        return size if size > 2 * max(limits.MAX_COUNTED_CHARACTERS, self._max_characters) else 0

    def _prediction(self, text: str, sequences: int) -> list[int]:
        """Tokenizes as much of a prediction as could be of use. It is only a hint, so it is cut and never refused."""
        most = min(self._model.max_model_len, limits.MAX_REQUEST_TOKENS // sequences)
        tokens = self._encode(text[: most * limits.MAX_CHARACTERS_PER_TOKEN], False)[:most] if text else []
        return [token for token in tokens if token < self._model.vocab_size]

    def _bad_words(self, words: tuple[str, ...]) -> tuple[tuple[int, ...], ...]:
        longest = max(map(len, words), default=0)
        if len(words) > limits.MAX_BAD_WORDS or longest > limits.MAX_BAD_WORD_CHARACTERS:
            raise invalid(
                "bad_words",
                f"bad_words has {len(words)} words, of up to {longest} characters; "
                f"the limit is {limits.MAX_BAD_WORDS} words of {limits.MAX_BAD_WORD_CHARACTERS}.",
            )
        runs: set[tuple[int, ...]] = {(token,) for token in self._model.suppressed_tokens}
        for word in words:
            rest()
            runs |= self._tokenizer.spellings(word)
        return tuple(sorted(run for run in runs if max(run) < self._model.vocab_size))

    def _process_prompt(
        self, request: Request, prompt: Prompt, bad_words: tuple[tuple[int, ...], ...], spool: Spool
    ) -> TokenizedPrompt:
        param, echo, syntax, special = request.prompt_param, None, None, request.add_special_tokens
        images: tuple[PromptImage, ...] = ()
        if isinstance(prompt, list):
            tokens = prompt
        elif isinstance(prompt, Conversation):
            self._check_length(self._huge_size(prompt), param)
            self._check_length(len(text := self._render(prompt, param)), param)
            tokens, images = self._encode_chat(text, prompt, param, special is True)  # templates write their own
            syntax = reply_syntax(self._tokenizer, prompt, text, request.structure is not None)
        else:
            self._check_length(len(prompt), param)
            tokens = self._encode(prompt, special is not False)
        if truncated := len(tokens) > (kept := request.kept_tokens(self._model.max_model_len) or len(tokens)):
            tokens, images = last_tokens(tokens, images, kept)
        if not tokens:
            raise invalid(param, "The prompt has no tokens; it needs at least 1.")
        sampling = self._sampling(request, self._max_tokens(request, len(tokens), images), bad_words)
        self._check_tokens(tokens, param)
        if request.echo and isinstance(prompt, str) and not truncated:
            _, echo = self._tokenizer.encode_with_offsets(prompt, special is not False)
        elif request.echo:
            echo = self._tokenizer.vocabulary.spell(tokens)
        if echo:
            echo = Spelling(echo.text, list(map(self._distinct.setdefault, echo.offsets, echo.offsets)))
        if sampling.logprobs is None:
            return TokenizedPrompt(tokens, sampling, echo, syntax, request.shown, images=images)
        scores = PromptScores(spool, tokens, echo.offsets if echo else None) if sampling.score_prompt else None
        return TokenizedPrompt(tokens, sampling, echo, syntax, request.shown, spool, scores, images)

    def _render(self, conversation: Conversation, param: str) -> str:
        check_takes_images(self._model, conversation)
        try:
            return self._tokenizer.render(conversation, self._model.images.marker if self._model.images else "")
        except TemplateError as error:
            raise invalid(error.param or param, str(error), "chat_template_error") from None

    def _check_length(self, characters: int, param: str) -> None:
        if characters > self._max_characters:
            raise PromptTooLong(
                f"The model's maximum context length is {self._model.max_model_len} tokens, and the prompt has "
                f"{characters} characters; the limit is {self._max_characters}. Shorten the prompt.",
                param,
                -(-characters // limits.MAX_CHARACTERS_PER_TOKEN),
                self._model.max_model_len,
            )

    def _check_tokens(self, tokens: Collection[int], param: str) -> None:
        size = self._model.vocab_size
        for token in (min(tokens), max(tokens)) if tokens else ():
            if not 0 <= token < size:
                raise invalid(param, f"{param} has the token id {quote(token)}; the model's ids are 0 to {size - 1}.")

    def _max_tokens(self, request: Request, prompt_tokens: int, images: tuple[PromptImage, ...]) -> int:
        """Returns how many tokens the reply may have, or raises ApiError if the context is too short."""
        context, asked = self._model.max_model_len, request.max_tokens
        room = context - prompt_tokens
        overflow = f"The model's maximum context length is {context} tokens, and the prompt has {prompt_tokens}"
        if images:
            overflow += f" ({sum(image.end - image.start for image in images)} of them for {len(images)} image(s))"
        if room < (0 if asked == 0 else 1):
            message = f"{overflow}, which leaves no room for a reply. Shorten the prompt."
            raise PromptTooLong(message, request.prompt_param, prompt_tokens, context)
        if asked is None:
            return min(room, request.default_max_tokens or room)
        if asked > room:
            param = request.max_tokens_param
            raise invalid(
                param,
                f"{overflow}, so {param} can be at most {room}; got {quote(asked)}.",
                "context_length_exceeded",
            )
        return asked

    def _sampling(self, request: Request, max_tokens: int, bad_words: tuple[tuple[int, ...], ...]) -> Sampling:
        asked, size = request.sampling, self._model.vocab_size
        if asked.min_tokens > max_tokens:
            raise invalid(
                "min_tokens",
                f"min_tokens can be at most {request.max_tokens_param}, which is {max_tokens}; "
                f"got {quote(asked.min_tokens)}.",
            )
        end_tokens = () if request.ignore_eos else self._tokenizer.end_tokens
        greedy = asked.temperature < _GREEDY_TEMPERATURE or asked.top_p < _GREEDY_TOP_P
        return replace(
            asked,
            max_tokens=max_tokens,
            temperature=0.0 if greedy else asked.temperature,
            top_k=asked.top_k if 0 < asked.top_k < size else 0,
            top_p=1.0 if greedy else asked.top_p,
            seed=(next(self._seeds) if request.seed is None else request.seed) & _SEED_MASK,
            stop_tokens=tuple(sorted(token for token in {*asked.stop_tokens, *end_tokens} if 0 <= token < size)),
            logprobs=None if asked.logprobs is None else min(asked.logprobs, size),
            score_prompt=asked.score_prompt or (request.echo and asked.logprobs is not None),
            bad_words=bad_words,
        )


def _check_total(param: str, size: int, sequences: int) -> None:
    """Limits the size of a constraint over all sequences, since each takes its own copy to a replica."""
    if size * sequences > limits.MAX_CONSTRAINT_BYTES:
        raise invalid(
            param,
            f"{param}, counted once for each of {sequences} sequences, has {size * sequences} bytes; "
            f"the limit is {limits.MAX_CONSTRAINT_BYTES}. Split the request.",
        )
