"""Translates vLLM's /inference/v1/generate, which is a completion that takes and gives only token ids."""

from collections.abc import Sequence
from types import MappingProxyType
from typing import Annotated

from msgspec import Meta, field
from msgspec.structs import asdict, replace

from shardline_core.body import Shape
from shardline_router.fleet.request_state import RequestState
from shardline_router.processing.output import Delta
from shardline_router.processing.scores import ScoredToken
from shardline_router.protocols.openai.replies import Envelope, OpenAIReply
from shardline_router.protocols.openai.schema import CompletionBody, ModelName
from shardline_router.protocols.pieces import LazyArray
from shardline_router.protocols.replies import finite
from shardline_router.protocols.validation import Json, validate

# These are among vLLM's sampling parameters, and say only how its engine hands results to its server.
_INTERNAL = ("output_kind", "detokenize", "skip_clone", "routed_experts_prompt_start")


class TokensBody(Shape, frozen=True, kw_only=True):
    """Asks for a continuation of token ids. `as_completion` checks the values."""

    unsupported = MappingProxyType(
        {"features": (), "content_parts": ([],), "kv_transfer_params": ({},), "output_mode": ("tokens",)}
    )

    token_ids: Annotated[list[int], Meta(min_length=1)]
    sampling_params: Json = field(default_factory=dict)
    model: ModelName = None
    request_id: str | None = None
    cache_salt: str | None = None
    priority: int | None = None
    stream: bool = False
    stream_options: Json | None = None
    return_token_ids: bool = False  # of the prompt; the reply's are always there


def as_completion(fields: Json, lenient: bool) -> CompletionBody:
    """Validates a body, and returns the completion that it stands for. By default it may fill the context."""
    outer = asdict(validate(fields, TokensBody, lenient))
    sampling = {name: value for name, value in outer.pop("sampling_params").items() if name not in _INTERNAL}
    sampling |= {"max_tokens": -1} if sampling.get("max_tokens") is None else {}
    own = {"prompt": outer.pop("token_ids"), "echo": False, "return_weight_versions": True}
    own |= {name: value for name, value in outer.items() if value is not None}
    return validate(sampling | own, CompletionBody, lenient)


class TokensEnvelope(Envelope, kw_only=True):
    """Adds vLLM's name for a reply's id."""

    request_id: str


class TokensReply(OpenAIReply):
    """Writes each choice's token ids and their logprobs, whole or as a stream."""

    id_prefix = "generate-"
    objects = ("tokens", "tokens")

    def __init__(self, state: RequestState, body: CompletionBody, name: str) -> None:
        super().__init__(state, body, name)
        self._top = body.logprobs or 0
        self._envelope = TokensEnvelope(**asdict(self._envelope), request_id=body.request_id or self.id_of("request"))

    async def whole(self) -> Envelope:
        return replace(await super().whole(), **self._about_prompt(0))

    def _chunks(self, delta: Delta, first: bool) -> list[Envelope]:
        about = self._about_prompt(0) if first and len(self._begun) == 1 else {}
        return [replace(chunk, **about) for chunk in super()._chunks(delta, first)]

    def _choice(self, delta: Delta, first: bool) -> Json:
        choice = super()._choice(delta, first) | {"token_ids": delta.tokens, "stop_reason": delta.stop}
        if self._scores_reply:
            choice["logprobs"] = {"content": LazyArray(map(self._entries, delta.scored.runs()))}
        return choice

    def _entries(self, run: Sequence[ScoredToken]) -> list[Json]:
        return [
            _entry(each.token, each.logprobs.chosen)
            | {"top_logprobs": [_entry(*pair) for pair in each.logprobs.top[: self._top]]}
            for each in run
            if each.logprobs
        ]


def _entry(token: int, logprob: float) -> Json:
    """Names the token twice, because clients that were written for vLLM before 0.32 read `token`."""
    return {"token_id": token, "token": f"token_id:{token}", "logprob": finite(logprob)}
