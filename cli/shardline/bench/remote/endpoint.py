"""Sends one streaming completion and notes when each part of the answer came."""

import time
from typing import Any, Literal

import aiohttp
import msgspec
from msgspec import Struct

from shardline.bench.prompts import Prompt
from shardline.bench.remote.connection import NETWORK_ERRORS, REFUSALS, Remote, message, refusal
from shardline_core.errors import first_line


class Reply(Struct):
    """One request's outcome and timings, from time.perf_counter."""

    sent: float = msgspec.field(default_factory=time.perf_counter)
    arrivals: list[float] = []  # of the chunks that carried tokens
    ended: float = 0.0
    outcome: Literal["completed", "refused", "error"] = "completed"
    reason: str = ""
    prompt_tokens: int = 0
    cached_tokens: int | None = None
    output_tokens: int = 0
    accepted: int = 0  # draft tokens
    rejected: int = 0


class _Choice(Struct):
    text: str | None = None
    finish_reason: str | None = None


class _Details(Struct):
    cached_tokens: int | None = None


class _Drafts(Struct):
    accepted_prediction_tokens: int | None = None
    rejected_prediction_tokens: int | None = None


class _Usage(Struct):
    prompt_tokens: int
    completion_tokens: int
    prompt_tokens_details: _Details | None = None
    completion_tokens_details: _Drafts | None = None


class _Event(Struct):
    choices: list[_Choice] | None = None
    usage: _Usage | None = None
    error: Any = None


class Endpoint(Remote):
    """A server's /v1/completions."""

    async def complete(self, prompt: Prompt, cache_salt: str = "", reply: Reply | None = None) -> Reply:
        """Streams one completion into `reply`, or a new one. A failure is recorded there, and is not raised."""
        body = {
            "model": self.model,
            "prompt": prompt.content,
            "max_tokens": prompt.max_tokens,
            "temperature": 0,
            "ignore_eos": True,
            "stream": True,
            "stream_options": {"include_usage": True},
        } | ({"cache_salt": cache_salt} if cache_salt else {})
        url, data, reply = f"{self.url}/v1/completions", msgspec.json.encode(body), reply or Reply()
        try:
            async with self._session.post(url, data=data, allow_redirects=False) as response:
                if response.status == 200:
                    await _read_stream(response, prompt, reply)
                else:
                    reply.outcome = "refused" if response.status in REFUSALS else "error"
                    reply.reason = await refusal(response)
        except TimeoutError:
            reply.outcome, reply.reason = "error", f"the server was silent for {self._timeout:g} s"
        except (*NETWORK_ERRORS, ValueError, msgspec.DecodeError) as error:
            reply.outcome, reply.reason = "error", first_line(error)
        reply.ended = time.perf_counter()
        return reply


async def _read_stream(response: aiohttp.ClientResponse, prompt: Prompt, reply: Reply) -> None:
    if response.content_type != "text/event-stream":
        raise ValueError(f"the answer is {response.content_type}, not a stream")
    usage, closing = None, None
    async for line in response.content:
        if not line.startswith(b"data:") or (data := line[5:].strip()) == b"[DONE]":
            continue
        now, event = time.perf_counter(), msgspec.json.decode(data, type=_Event)
        if event.error:
            raise ValueError(f"the stream ended with an error: {message(event.error)}")
        usage = event.usage or usage
        for choice in event.choices or ():
            if choice.finish_reason and not choice.text:
                closing = now
            else:
                reply.arrivals.append(now)

    if usage is None:
        raise ValueError("the stream ended with no usage, so its tokens cannot be counted")
    if usage.completion_tokens < prompt.max_tokens:
        raise ValueError(f"a short reply: {usage.completion_tokens} of {prompt.max_tokens} tokens")
    if isinstance(prompt.content, list) and usage.prompt_tokens < len(prompt.content):
        raise ValueError(f"the server read {usage.prompt_tokens} of the prompt's {len(prompt.content)} tokens")
    # An empty last chunk is a token with no text on some servers, and follows the last token on others.
    if closing is not None and len(reply.arrivals) < usage.completion_tokens:
        reply.arrivals.append(closing)
    if not reply.arrivals:
        raise ValueError("the stream had no tokens")
    reply.prompt_tokens, reply.output_tokens = usage.prompt_tokens, usage.completion_tokens
    reply.cached_tokens = usage.prompt_tokens_details.cached_tokens if usage.prompt_tokens_details else None
    drafts = usage.completion_tokens_details or _Drafts()
    reply.accepted, reply.rejected = drafts.accepted_prediction_tokens or 0, drafts.rejected_prediction_tokens or 0
