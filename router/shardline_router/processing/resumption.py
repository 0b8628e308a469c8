"""Tokenizes a request whose stream can be resumed, and checks one that resumes against its event's id."""

from array import array
from hashlib import sha256
from typing import Literal

import msgspec
from msgspec.structs import asdict, replace

from shardline_core.errors import ApiError, invalid, quote
from shardline_core.messages import Logprobs, Output
from shardline_core.served import ServedModel
from shardline_router.metrics.trace import current_key
from shardline_router.pacing import rest
from shardline_router.processing.event_ids import DIGEST_BYTES, HEADER, EventId, Stream, StreamHead, bad_id
from shardline_router.processing.input import InputProcessor, TokenizedRequest
from shardline_router.processing.output import Delta, OutputProcessor
from shardline_router.processing.request import Request

TOKENS_FIELD = "resume_token_ids"
_UNKNOWN = Logprobs(0.0, [])  # for tokens whose events the client has, and that are never sent again


class ResumedRequest(TokenizedRequest, kw_only=True):
    """Represents a request that goes on after an event, with the tokens that its client kept already read."""

    after: EventId
    outputs: list[OutputProcessor]
    deltas: list[Delta]


def process(model: ServedModel, request: Request) -> TokenizedRequest:
    """Tokenizes a request, and gives a stream its head. Raises ApiError if it cannot go on after the event it names."""
    stream, weights = request.stream, sha256(f"{model.version} {model.adapter}".encode()).digest()[:DIGEST_BYTES]
    if stream and stream.after and stream.after.head.weights != weights:
        message = (
            f"The stream began on other weights than those that serve this request now, version {model.version}, "
            f"so it cannot be resumed. Send the request without {HEADER} to start again."
        )
        raise ApiError(409, "weights_changed", message, HEADER)
    tokenized = InputProcessor(model).process(request)
    if stream is None:
        return tokenized
    head = replace(stream.after.head if stream.after else StreamHead(), seed=tokenized.prompts[0].sampling.seed)
    tokenized.head = replace(head, request=_digest(tokenized, stream, head), weights=weights)
    if stream.after is None:
        return tokenized
    if tokenized.head != stream.after.head or len(stream.after.marks) != tokenized.places:
        raise bad_id(f"{HEADER} is an event of another request. Send the same body, route and API key as at first.")
    return _resumed(tokenized, stream.after, stream.tokens)


def diverged() -> ApiError:
    message = (
        f"The reply came out differently up to the event that {HEADER} names, so it cannot be resumed. Either the id "
        f"or {TOKENS_FIELD} was altered, or these replicas do not repeat their answers, as on a GPU without "
        f"--deterministic. Send the request without {HEADER} to start again."
    )
    return ApiError(409, "stream_diverged", message, HEADER)


def _digest(tokenized: TokenizedRequest, stream: Stream, head: StreamHead) -> bytes:
    """Hashes what a request means, so that it is the same however its JSON is written."""
    first, grammar = tokenized.prompts[0], [part.structure for part in tokenized.spec.parts] if tokenized.spec else []
    origin = head.nonce, head.created, stream.api, current_key()
    asked = first.sampling, first.shown, bool(first.echo), tokenized.choices, tokenized.stop, grammar
    digest = sha256(msgspec.msgpack.encode([origin, asked, [image.hash for image in first.images]]))
    for prompt in tokenized.prompts:
        digest.update(array("i", [len(prompt.tokens), *prompt.tokens]))
    return digest.digest()[:DIGEST_BYTES]


def _resumed(tokenized: TokenizedRequest, after: EventId, kept: tuple[list[int], ...]) -> ResumedRequest:
    """Reads the kept tokens as if a replica had just sent them. A replica then goes on from them, as in a failover."""
    if len(kept) > len(after.marks):
        raise invalid(
            TOKENS_FIELD, f"{TOKENS_FIELD} has {len(kept)} lists, and the request {len(after.marks)} choices."
        )
    model, outputs, deltas = tokenized.model, [], []
    for index, mark in enumerate(after.marks):
        prompt, tokens = tokenized.prompts[index // tokenized.choices], kept[index] if index < len(kept) else []
        outputs.append(output := OutputProcessor(index, prompt, tokenized.stop, model.tokenizer.vocabulary))
        if not tokens or prompt.scores:  # a replica scores a prompt only before its first token
            continue
        rest()
        most, finished = prompt.sampling.max_tokens, mark == 2 * len(tokens) + 1
        if len(tokens) > min(mark // 2, most if finished else most - 1):
            message = (
                f"{TOKENS_FIELD}[{index}] has {len(tokens)} tokens, which is more than had been sent by that event."
            )
            raise invalid(TOKENS_FIELD, message)
        for token in (each for each in (min(tokens), max(tokens)) if not 0 <= each < model.vocab_size):
            message = (
                f"{TOKENS_FIELD} has the token id {quote(token)}; the model's ids are 0 to {model.vocab_size - 1}."
            )
            raise invalid(TOKENS_FIELD, message)
        stopped = tokens[-1] in prompt.sampling.stop_tokens or len(tokens) < most
        finish: Literal["stop", "length"] | None = ("stop" if stopped else "length") if finished else None
        # The last token comes alone, so that its delta has the events that it had at first.
        for run, ending in (tokens[:-1], None), (tokens[-1:], finish):
            logprobs = [] if prompt.sampling.logprobs is None else [_UNKNOWN] * len(run)
            if not output.finished and (delta := output.advance(Output(0, run, logprobs, finish=ending))):
                deltas.append(delta)
    return ResumedRequest(**asdict(tokenized), after=after, outputs=outputs, deltas=deltas)
