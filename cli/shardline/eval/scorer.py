"""Asks a server for logprobs, and reads them in each of the shapes that servers give."""

import asyncio
import logging
from typing import Any, TypeVar

import msgspec
from msgspec import Struct

from shardline.bench.remote.connection import NETWORK_ERRORS, REFUSALS, Remote, refusal
from shardline.eval.runs import Top
from shardline_core.errors import SetupError, first_line

log = logging.getLogger("shardline")

T = TypeVar("T")
PAUSES = (0.25, 0.5, 1, 2, 4, 8, 15, 30)  # seconds before each further try
TRANSIENT = (*REFUSALS, 502, 504)
RETRIES_OF_500 = 2  # a 500 may be transient, or may mean that the server lacks a feature
REPLY_TOKENS = 8  # enough for "The answer is B"


class UnsupportedError(SetupError):
    """The server lacks what was asked of it."""


class TooLongError(UnsupportedError):
    """The prompt is longer than the server's context."""


class Tokenized(Struct):
    tokens: list[int]
    max_model_len: int | None = None


class Echo(Struct, frozen=True):
    """A prompt's tokens with their logprobs and top logprobs. The first token has none."""

    tokens: list[str]
    logprobs: list[float | None]
    tops: list[Top]


class NextToken(Struct, frozen=True):
    text: str
    top: Top
    prompt_tokens: int | None


class _Entry(Struct):
    token: str
    logprob: float | None = None
    top_logprobs: list["_Entry"] | None = None


class _Logprobs(Struct):
    tokens: list[str] | None = None
    token_logprobs: list[float | None] | None = None
    top_logprobs: list[dict[str, float | None] | None] | None = None
    content: list[_Entry] | None = None  # chat's shape, which llama-server gives completions too

    @property
    def tops(self) -> list[Top]:
        """The top logprobs at each position. Of two tokens with the same text, the likelier is kept."""
        if self.content:
            rows = [[(each.token, each.logprob) for each in entry.top_logprobs or [entry]] for entry in self.content]
        else:
            rows = [list((top or {}).items()) for top in self.top_logprobs or ()]
        known = ([(token, logprob) for token, logprob in row if logprob is not None] for row in rows)
        return [dict(sorted(row, key=lambda pair: pair[1])) for row in known]


class _Message(Struct):
    content: str | None = None


class _Choice(Struct):
    text: str | None = None
    message: _Message | None = None
    logprobs: _Logprobs | None = None


class _Usage(Struct):
    prompt_tokens: int | None = None
    completion_tokens: int = 1


class _Completion(Struct):
    choices: list[_Choice]
    usage: _Usage | None = None
    system_fingerprint: str | None = None


class Scorer(Remote):
    """Gets logprobs from one OpenAI-style server, with retries."""

    model_flag = "--model"
    version: str | None = None  # the weights', if the server says
    _reached = _changed = False

    async def tokenize(self, text: str, special: bool = False) -> Tokenized:
        return await self._post("/tokenize", {"prompt": text, "add_special_tokens": special}, Tokenized)

    async def echo(self, prompt: str | list[int], top: int) -> Echo:
        """Returns a prompt's logprobs. One token is generated and dropped, since some servers refuse max_tokens 0."""
        body = {"prompt": prompt, "max_tokens": 1, "echo": True, "logprobs": max(top, 1)}
        choice, usage = await self._complete("/v1/completions", body)
        found = choice.logprobs or _Logprobs()
        tokens, logprobs = found.tokens or [], found.token_logprobs or []
        count = len(logprobs) - usage.completion_tokens
        expected = len(prompt) if isinstance(prompt, list) else usage.prompt_tokens or count
        if count < max(expected - 1, 1) or len(tokens) != len(logprobs):  # some leave a BOS out
            raise UnsupportedError(
                f"{self.url} gave logprobs for {max(count, 0)} of a prompt's {expected} tokens. Perplexity needs a "
                "server that scores a whole prompt (echo with logprobs); multiple-choice questions do not."
            )
        if None in logprobs[1:count]:
            raise SetupError(f"{self.url} gave no logprob for token {logprobs.index(None, 1) + 1} of a prompt.")
        tops = found.tops if top else []
        return Echo(tokens[:count], logprobs[:count], tops[:count] if len(tops) >= count else [{}] * count)

    async def next_token(self, prompt: str, top: int, chat: bool) -> NextToken:
        body: dict[str, Any] = {"messages": [{"role": "user", "content": prompt}]} if chat else {"prompt": prompt}
        if top:
            body |= {"logprobs": True, "top_logprobs": top} if chat else {"logprobs": top}
        route = "/v1/chat/completions" if chat else "/v1/completions"
        choice, usage = await self._complete(route, body | {"max_tokens": 1 if top else REPLY_TOKENS})
        tops = choice.logprobs.tops if choice.logprobs else []
        text = choice.message.content if choice.message else choice.text
        return NextToken(text or "", tops[0] if tops else {}, usage.prompt_tokens)

    async def _complete(self, route: str, body: dict[str, Any]) -> tuple[_Choice, _Usage]:
        reply = await self._post(route, body | {"temperature": 0}, _Completion)
        if not reply.choices:
            raise SetupError(f"{self.url}{route} answered with no choices.")
        self.version = self.version or reply.system_fingerprint
        if reply.system_fingerprint not in (self.version, None) and not self._changed:
            self._changed = True
            log.warning("The system_fingerprint of %s has changed, so this run may mix two sets of weights", self.url)
        return reply.choices[0], reply.usage or _Usage()

    async def _post(self, route: str, body: dict[str, Any], shape: type[T]) -> T:
        """Posts a request, and retries while the server is busy, or is unreachable after it has answered once."""
        url, data = self.url + route, msgspec.json.encode(body | {"model": self.model})
        for retries, pause in enumerate((*PAUSES, None)):
            try:
                async with self._session.post(url, data=data, allow_redirects=False) as response:
                    self._reached = True
                    if response.status == 200:
                        return msgspec.json.decode(await response.read(), type=shape)
                    problem = f"{url} answered {(await refusal(response)).rstrip('.')}."
                    if response.status in (401, 403):
                        raise SetupError(f"{problem} Check {self.key_flag}.")
                    if response.status not in TRANSIENT and (response.status != 500 or retries >= RETRIES_OF_500):
                        if "context" in problem:
                            raise TooLongError(problem)
                        raise UnsupportedError(problem + _advice(route, response.status, problem))
            except msgspec.DecodeError as error:
                raise UnsupportedError(f"{url} did not answer in OpenAI's shape: {first_line(error)}.") from error
            except TimeoutError as error:
                raise SetupError(f"{url} was silent for {self._timeout:g} s. See --timeout.") from error
            except NETWORK_ERRORS as error:
                problem = f"No answer from {self.url} ({first_line(error)}). Is a server running there?"
                if not self._reached:
                    break
            if pause:
                await asyncio.sleep(pause)
        raise SetupError(problem)


class BaselineScorer(Scorer):
    url_flag, key_flag, model_flag = "--baseline", "--baseline-api-key", "--baseline-model"


def _advice(route: str, status: int, problem: str) -> str:
    if "logprobs" in problem:
        return " See --top-logprobs."
    if "model" in problem:
        return ""
    return " If it serves only chat, use --chat." if (route, status) == ("/v1/completions", 404) else ""
