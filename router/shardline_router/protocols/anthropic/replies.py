"""Translates deltas into Anthropic's messages, events and errors."""

from shardline_core.errors import ApiError
from shardline_router.fleet.request_state import RequestState
from shardline_router.metrics.trace import current
from shardline_router.processing.input import PromptTooLong
from shardline_router.processing.scores import ScoredToken
from shardline_router.protocols.anthropic.schema import NO_THREADS, MessagesBody
from shardline_router.protocols.blocks import Block, BlockReply
from shardline_router.protocols.chats import pack_reasoning
from shardline_router.protocols.validation import Json

_ERROR_TYPES = {
    401: "authentication_error",
    403: "permission_error",
    404: "not_found_error",
    408: "timeout_error",
    413: "request_too_large",
    429: "rate_limit_error",
    500: "api_error",
    503: "overloaded_error",
}
_DELTAS = {
    "reasoning": ("thinking_delta", "thinking"),
    "text": ("text_delta", "text"),
    "call": ("input_json_delta", "partial_json"),
}


class AnthropicReply(BlockReply):
    """Writes a message, whole or as a stream of events."""

    def __init__(self, state: RequestState, body: MessagesBody, name: str) -> None:
        super().__init__(state, body.stream)
        self._head = {"id": f"msg_{self.id_of('reply')}", "type": "message", "role": "assistant", "model": name}
        self._max_tokens = body.max_tokens
        self._shows_thinking = not (body.thinking and body.thinking.display == "omitted")

    def on_begin(self) -> None:
        rest: Json = {"content": [], "stop_reason": None, "stop_sequence": None, "usage": self._usage(0, 0)}
        self.emit("message_start", message={**self._head, **rest})

    def on_open(self, block: Block) -> None:
        empty = self._content(block) | ({"signature": ""} if block.kind == "reasoning" else {})
        self.emit("content_block_start", index=block.index, content_block=empty)

    def on_piece(self, block: Block, text: str, scored: list[ScoredToken]) -> None:
        if block.kind != "reasoning" or self._shows_thinking:
            kind, key = _DELTAS[block.kind]
            self.emit("content_block_delta", index=block.index, delta={"type": kind, key: text})

    def on_close(self, block: Block) -> None:
        if block.kind == "reasoning":
            signature = {"type": "signature_delta", "signature": pack_reasoning(block.text)}
            self.emit("content_block_delta", index=block.index, delta=signature)
        self.emit("content_block_stop", index=block.index)

    async def on_end(self) -> Json:
        [output], reason = self.state.outputs, self._stop_reason()
        ending = {"stop_reason": reason, "stop_sequence": self.last.stop if reason == "stop_sequence" else None}
        usage = self._usage(len(output.tokens), output.reasoning_tokens)
        self.emit("message_delta", delta=ending, usage=usage)
        self.emit("message_stop")
        return {**self._head, "content": list(map(self._content, self.blocks)), **ending, "usage": usage}

    def on_ping(self) -> None:
        self.emit("ping")

    def failure(self, error: ApiError) -> bytes:
        self.emit("error", error=self.error_json(error)["error"])
        return self.take_extra_events()

    @staticmethod
    def error_json(error: ApiError) -> Json:
        message, trace = error.message, current.get()
        if isinstance(error, PromptTooLong):  # agents compact their history when they read these very words
            message = f"prompt is too long: {error.tokens} tokens > {error.context - 1} maximum"
        kind = _ERROR_TYPES.get(error.status, "api_error" if error.status >= 500 else "invalid_request_error")
        details = {"details": {"error_code": error.code}} if error.code == NO_THREADS else {}
        return {
            "type": "error",
            "error": {"type": kind, "message": message, **details},
            "request_id": trace and trace.id,
        }

    def _content(self, block: Block) -> Json:
        if block.kind == "text":
            return {"type": "text", "text": block.text}
        if block.kind == "reasoning":
            shown = block.text if self._shows_thinking else ""
            return {"type": "thinking", "thinking": shown, "signature": pack_reasoning(block.text)}
        return {"type": "tool_use", "id": block.call_id, "name": block.name, "input": block.arguments}

    def _stop_reason(self) -> str:
        if self.last.finish == "length":
            cut = self.state.tokenized.prompts[0].sampling.max_tokens < self._max_tokens
            return "model_context_window_exceeded" if cut else "max_tokens"
        if self.last.finish == "tool_calls":
            return "tool_use"
        return "stop_sequence" if self.last.stop else "end_turn"

    def _usage(self, output_tokens: int, thinking_tokens: int) -> Json:
        """Counts as Anthropic does, so that the three figures of the input add up to the prompt."""
        cached = self.state.outputs[0].cached_tokens
        return {
            "input_tokens": len(self.state.tokenized.prompts[0].tokens) - cached,
            "cache_creation_input_tokens": 0,
            "cache_read_input_tokens": cached,
            "output_tokens": output_tokens,
            "output_tokens_details": {"thinking_tokens": thinking_tokens},
        }
