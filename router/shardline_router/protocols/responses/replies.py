"""Translates deltas into a response's items and events."""

import time

import msgspec

from shardline_core.errors import ApiError
from shardline_router.fleet.request_state import RequestState
from shardline_router.metrics.trace import ignore
from shardline_router.processing.scores import ScoredToken
from shardline_router.protocols.blocks import Block, BlockReply
from shardline_router.protocols.chats import pack_reasoning
from shardline_router.protocols.pieces import LazyArray, in_runs
from shardline_router.protocols.replies import openai_error, token_logprobs
from shardline_router.protocols.responses.remote_store import RemoteResponseStore
from shardline_router.protocols.responses.schema import Item, ResponsesBody
from shardline_router.protocols.responses.store import ResponseStore
from shardline_router.protocols.responses.tools import Callee, FreeText, is_hosted
from shardline_router.protocols.responses.translation import ENCRYPTED_REASONING
from shardline_router.protocols.validation import Json

_RUN_TOKENS = 64
# For each kind of item, the prefix of its id, the events that carry its text, and the text's name in the last of them.
_FORMS = {
    "reasoning": ("rs", "reasoning_text", "text"),
    "text": ("msg", "output_text", "text"),
    "function": ("fc", "function_call_arguments", "arguments"),
    "custom": ("ctc", "custom_tool_call_input", "input"),
    "tool_search": ("tsc", None, None),
}


class ResponsesReply(BlockReply):
    """Writes a response, whole or as a stream of events. It is stored before its end is sent."""

    numbers_events = True

    def __init__(
        self,
        state: RequestState,
        body: ResponsesBody,
        name: str,
        callees: dict[str, Callee],
        store: ResponseStore | RemoteResponseStore,
        owner: str,
        inputs: list[Item],
    ) -> None:
        super().__init__(state, body.stream)
        self._callees, self._store, self._owner = callees, store, owner
        self._inputs = inputs if body.store else []
        self._packs_reasoning = ENCRYPTED_REASONING in body.include
        self._free_text = FreeText()
        self._head = _head(body, name, self)

    def on_begin(self) -> None:
        self._emit("created", response=self._head)
        self._emit("in_progress", response=self._head)

    def on_open(self, block: Block) -> None:
        self._free_text = FreeText()
        item = self._item(block) | {"status": "in_progress"}
        item.pop("encrypted_content", None)
        parts = item.get("content", [])
        self._emit("output_item.added", output_index=block.index, item=item | ({"content": []} if parts else {}))
        for part in parts:
            self._emit_about(block, "content_part.added", part=part)

    def on_piece(self, block: Block, text: str, scored: list[ScoredToken]) -> None:
        entries = token_logprobs(scored, self.state.tokenized.model.tokenizer.vocabulary)
        block.logprobs += (logprobs := [msgspec.Raw(msgspec.json.encode(each)) for each in entries])
        self._emit_delta(block, self._free_text.feed(text) if self._kind(block) == "custom" else text, logprobs)

    def on_close(self, block: Block) -> None:
        kind, item = self._kind(block), self._item(block)
        if kind == "custom":
            self._emit_delta(block, self._free_text.feed("", last=True), [])
        _, events, key = _FORMS[kind]
        if events and key:
            fields = {key: item.get(key, block.text)}
            if kind == "text":
                fields["logprobs"] = item["content"][0]["logprobs"]
            elif kind == "function":
                fields["name"] = item["name"]
            self._emit_about(block, f"{events}.done", **fields)
        for part in item.get("content", ()):
            self._emit_about(block, "content_part.done", part=part)
        self._emit("output_item.done", output_index=block.index, item=item)

    async def on_end(self) -> Json:
        if self.last.finish == "length":
            response = self._response("incomplete") | {"incomplete_details": {"reason": "max_output_tokens"}}
        else:
            response = self._response("completed") | {"completed_at": int(time.time())}
        stored = response | {"output": [self._item(block, lazy=False) for block in self.blocks]}
        if response["store"] and not await self._store.save(self._owner, stored, self._inputs):
            response = response | {"store": False}
            ignore("store")
        self._emit(str(response["status"]), response=response)
        return response

    def on_ping(self) -> None:
        """Repeats an event that changes nothing, since Codex does not count a comment as a sign of life."""
        self._emit("in_progress", response=self._head)

    def failure(self, error: ApiError) -> bytes:
        # Clients know few codes, and retry the first.
        described = {"code": "server_error" if error.status >= 500 else "invalid_prompt", "message": error.message}
        self._emit("failed", response=self._response("failed") | {"error": described, "store": False})
        return self.take_extra_events()

    @staticmethod
    def error_json(error: ApiError) -> Json:
        return openai_error(error)

    def _emit(self, kind: str, **fields: object) -> None:
        self.emit(f"response.{kind}", **fields)

    def _emit_about(self, block: Block, kind: str, **fields: object) -> None:
        part = {} if block.kind == "call" else {"content_index": 0}
        self._emit(kind, item_id=self._id(block), output_index=block.index, **part, **fields)

    def _emit_delta(self, block: Block, text: str, logprobs: list[msgspec.Raw]) -> None:
        if (events := _FORMS[self._kind(block)][1]) and (text or logprobs):
            extra = {"logprobs": logprobs} if block.kind == "text" else {}
            self._emit_about(block, f"{events}.delta", delta=text, **extra)

    def _kind(self, block: Block) -> str:
        return self._callees[block.name].kind if block.kind == "call" else block.kind

    def _id(self, block: Block) -> str:
        return f"{_FORMS[self._kind(block)][0]}_{block.id}"

    def _item(self, block: Block, lazy: bool = True) -> Json:
        item: Json = {"id": self._id(block), "status": "completed" if block.complete else "incomplete"}
        text = block.text
        if block.kind == "text":
            logprobs = LazyArray(list(in_runs(block.logprobs, _RUN_TOKENS))) if lazy else block.logprobs
            part = {"type": "output_text", "text": text, "annotations": [], "logprobs": logprobs}
            return item | {"type": "message", "role": "assistant", "content": [part]}
        if block.kind == "reasoning":
            item |= {"type": "reasoning", "summary": [], "content": [{"type": "reasoning_text", "text": text}]}
            return item | ({"encrypted_content": pack_reasoning(text)} if self._packs_reasoning else {})
        callee = self._callees[block.name]
        item["call_id"] = block.call_id
        if callee.kind == "tool_search":
            return item | {"type": "tool_search_call", "execution": "client", "arguments": block.arguments}
        item |= {"name": callee.name} | ({"namespace": callee.namespace} if callee.namespace else {})
        if callee.kind == "custom":
            return item | {"type": "custom_tool_call", "input": FreeText().feed(text, last=True)}
        return item | {"type": "function_call", "arguments": text}

    def _response(self, status: str) -> Json:
        [prompt], [output] = self.state.tokenized.prompts, self.state.outputs
        usage = {
            "input_tokens": len(prompt.tokens),
            "input_tokens_details": {"cached_tokens": output.cached_tokens, "cache_write_tokens": 0},
            "output_tokens": len(output.tokens),
            "output_tokens_details": {"reasoning_tokens": output.reasoning_tokens},
            "total_tokens": len(prompt.tokens) + len(output.tokens),
        }
        return self._head | {"status": status, "output": list(map(self._item, self.blocks)), "usage": usage}


def _head(body: ResponsesBody, name: str, reply: BlockReply) -> Json:
    """Returns the response as it is before any output. It repeats the parameters that took effect."""
    sampling = reply.state.tokenized.prompts[0].sampling
    return {
        "id": f"resp_{reply.id_of('reply')}",
        "object": "response",
        "created_at": reply.created,
        "completed_at": None,
        "model": name,
        "status": "in_progress",
        "error": None,
        "incomplete_details": None,
        "output": [],
        "usage": None,
        "background": False,
        "instructions": body.instructions,
        "previous_response_id": body.previous_response_id,
        "store": body.store,
        "max_output_tokens": body.max_output_tokens,
        "truncation": body.truncation,
        "temperature": sampling.temperature,
        "top_p": sampling.top_p if body.top_p is None else body.top_p,
        "top_logprobs": body.top_logprobs,
        "tools": [tool for tool in body.tools if not is_hosted(tool)],
        "tool_choice": body.tool_choice,
        "parallel_tool_calls": body.parallel_tool_calls,
        "text": body.text,
        "reasoning": {"effort": body.reasoning.effort, "summary": None},
        "metadata": body.metadata,
    }


def listed_item(item: Item) -> Json:
    """Writes an input item in the full form that a list of them has."""
    listed: Json = {"type": item.kind, "status": "completed"} | msgspec.to_builtins(item)
    if item.kind == "message":
        kind = "output_text" if item.role == "assistant" else "input_text"
        parts = [{"type": kind, "text": item.content}] if isinstance(item.content, str) else listed.get("content", [])
        listed["content"] = [part | {"annotations": []} if part["type"] == "output_text" else part for part in parts]
    return listed
