"""Translates deltas into OpenAI's replies. A whole choice is one delta, so plain and streamed share code."""

from collections.abc import AsyncIterator, Iterator
from typing import cast

from msgspec import UNSET, Struct, UnsetType
from msgspec.structs import replace

from shardline_core.errors import ApiError
from shardline_router.fleet.request_state import RequestState
from shardline_router.processing.input import TokenizedPrompt
from shardline_router.processing.output import Delta
from shardline_router.processing.scores import Scores
from shardline_router.processing.tools.parser import CallPart
from shardline_router.protocols.openai.logprobs import LogprobsWriter
from shardline_router.protocols.openai.schema import ChatBody, CompletionBody
from shardline_router.protocols.pieces import LazyArray, paced
from shardline_router.protocols.replies import Reply, event_pieces, openai_error
from shardline_router.protocols.validation import Json

_DONE = b"data: [DONE]\n\n"


class Envelope(Struct):
    """Represents a plain reply, or one event of a stream."""

    id: str
    object: str
    created: int
    model: str
    system_fingerprint: str
    choices: list[Json]  # this and the last may be LazyArrays
    usage: Json | UnsetType | None = UNSET
    # A chat has one prompt, so vLLM puts these here, where a completion has them in each choice.
    prompt_token_ids: list[int] | UnsetType = UNSET
    prompt_logprobs: list[Json | None] | UnsetType = UNSET


class OpenAIReply(Reply):
    """Holds what completions and chats share: the envelope, the usage, and vLLM's fields for ids and prompts."""

    id_prefix: str
    objects: tuple[str, str]  # of a plain reply, and of an event

    def __init__(self, state: RequestState, body: CompletionBody | ChatBody, name: str) -> None:
        super().__init__(state)
        model, top = state.tokenized.model, body.top_tokens
        self.streams, self._options, self._returns_ids = body.stream, body.stream_options, body.return_token_ids
        self._first_version, self._returns_versions = model.version, body.return_weight_versions
        self.names_replica = False  # whether a comment before each batch of events names the replica that made it
        self._scores_reply, self._scores_prompt = top is not None, body.prompt_logprobs is not None
        self._logprobs = LogprobsWriter(
            model.tokenizer.vocabulary, top or 0, body.prompt_logprobs or 0, body.return_tokens_as_token_ids, body.n > 1
        )
        self._begun: set[int] = set()
        self._envelope = Envelope(
            self.id_prefix + self.id_of("reply"), self.objects[body.stream], self.created, name, model.version, []
        )

    async def whole(self) -> Envelope:
        choices = LazyArray([self._choice(each, True)] for each in await self.state.collect())
        return replace(self._envelope, choices=cast(list[Json], choices), usage=self._usage())

    async def events(self) -> AsyncIterator[bytes]:
        async for batch in self.cursor.batches():
            async for data in paced(self._events(batch)):
                yield data
        ending = self.cursor.next_event() if self._options.include_usage else None
        yield b"".join([*(event_pieces(replace(self._envelope, usage=self._usage()), ending) if ending else ()), _DONE])

    @staticmethod
    def error_json(error: ApiError) -> Json:
        return openai_error(error)

    def _choice(self, delta: Delta, first: bool) -> Json:
        """Writes a whole choice, or its next part."""
        choice: Json = {"index": delta.index, "logprobs": None, "finish_reason": delta.finish}
        if delta.finish and (self._returns_versions or delta.version):
            spans = self.state.outputs[delta.index].versions(self._first_version)
            # Without them, system_fingerprint would claim tokens that other weights made.
            if self._returns_versions or any(span.version != self._first_version for span in spans):
                choice["weight_versions"] = spans
        return choice | {"token_ids": delta.tokens} if self._returns_ids else choice

    def _chunks(self, delta: Delta, first: bool) -> list[Envelope]:
        return [replace(self._envelope, choices=[self._choice(delta, first)])]

    def _events(self, batch: list[Delta]) -> Iterator[bytes]:
        if self._options.include_usage:
            self._envelope.usage = self._usage() if self._options.continuous_usage_stats else None
        if self.names_replica and batch:
            yield f": replica {self.state.trace.replica}\n\n".encode()
        for delta in batch:
            first = delta.index not in self._begun
            self._begun.add(delta.index)
            self._envelope.system_fingerprint = delta.version or self._envelope.system_fingerprint
            self.cursor.read(delta)
            for chunk in self._chunks(delta, first):
                if ending := self.cursor.next_event():
                    yield from event_pieces(chunk, ending)

    def _prompt(self, index: int) -> TokenizedPrompt:
        return self.state.tokenized.prompts[index // self.state.tokenized.choices]

    def _about_prompt(self, index: int) -> Json:
        prompt = self._prompt(index)
        fields: Json = {"prompt_token_ids": prompt.tokens} if self._returns_ids else {}
        if self._scores_prompt and prompt.scores:
            fields["prompt_logprobs"] = self._logprobs.of_prompt(prompt.scores.scores)
        return fields

    def _usage(self) -> Json:
        """Counts the tokens so far. Each prompt counts once, however many choices it has."""
        tokenized, outputs = self.state.tokenized, self.state.outputs
        prompt_tokens = sum(len(prompt.tokens) for prompt in tokenized.prompts)
        completion_tokens = sum(len(each.tokens) for each in outputs)
        return {
            "prompt_tokens": prompt_tokens,
            "completion_tokens": completion_tokens,
            "total_tokens": prompt_tokens + completion_tokens,
            "prompt_tokens_details": {
                "cached_tokens": sum(each.cached_tokens for each in outputs[:: tokenized.choices])
            },
            "completion_tokens_details": {
                "reasoning_tokens": sum(each.reasoning_tokens for each in outputs),
                "accepted_prediction_tokens": sum(each.accepted_drafts for each in outputs),
                "rejected_prediction_tokens": sum(each.rejected_drafts for each in outputs),
            },
        }


class CompletionReply(OpenAIReply):
    """Writes a completion, whole or as a stream of chunks."""

    id_prefix = "cmpl-"
    objects = ("text_completion", "text_completion")

    def _choice(self, delta: Delta, first: bool) -> Json:
        choice = super()._choice(delta, first) | {"text": delta.text}
        if self._scores_reply:
            prompt = self._prompt(delta.index)
            echoed = prompt.scores.scores if first and prompt.echo and prompt.scores else Scores()
            choice["logprobs"] = self._logprobs.of_completion(echoed, delta.scored)
        return choice | self._about_prompt(delta.index) if first else choice


class ChatReply(OpenAIReply):
    """Writes a chat completion. A streamed choice opens with a chunk that has only the role."""

    id_prefix = "chatcmpl-"
    objects = ("chat.completion", "chat.completion.chunk")

    def __init__(self, state: RequestState, body: ChatBody, name: str) -> None:
        super().__init__(state, body, name)
        self._functions = bool(body.functions)

    async def whole(self) -> Envelope:
        return replace(await super().whole(), **self._about_prompt(0))

    def _chunks(self, delta: Delta, first: bool) -> list[Envelope]:
        chunks = super()._chunks(delta, first)
        if not first:
            return chunks
        role = {
            "index": delta.index,
            "delta": {"role": "assistant", "content": ""},
            "logprobs": None,
            "finish_reason": None,
        }
        about = self._about_prompt(0) if len(self._begun) == 1 else {}
        return [replace(self._envelope, choices=[role], **about), *chunks]

    def _choice(self, delta: Delta, first: bool) -> Json:
        choice, calls = super()._choice(delta, first), list(map(tool_call, delta.calls))
        # The reasoning goes under both vLLM's name and DeepSeek's.
        message: Json = dict.fromkeys(("reasoning", "reasoning_content") if delta.reasoning else (), delta.reasoning)
        if not self.streams:
            content = delta.text or (None if calls else "")
            choice["message"] = message = {"role": "assistant", "content": content, "refusal": None} | message
        else:
            calls = [{"index": part.index} | call for part, call in zip(delta.calls, calls, strict=True)]
            choice["delta"] = message = (
                {"content": delta.text} | message if delta.text or not (message or calls) else message
            )
        if calls and self._functions:
            message["function_call"] = calls[0]["function"] | {
                "arguments": "".join(part.arguments for part in delta.calls)
            }
        elif calls:
            message["tool_calls"] = calls
        if self._functions and delta.finish == "tool_calls":
            choice["finish_reason"] = "function_call"
        if self._scores_reply:
            choice["logprobs"] = self._logprobs.of_chat(delta.scored)
        return choice


def tool_call(part: CallPart) -> Json:
    """Writes a call, or a further piece of its arguments."""
    if part.name is None:
        return {"function": {"arguments": part.arguments}}
    return {"id": part.id, "type": "function", "function": {"name": part.name, "arguments": part.arguments}}
