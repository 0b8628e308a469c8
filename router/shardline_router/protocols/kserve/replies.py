"""Starts a Triton call, and translates its deltas into output tensors."""

import asyncio
from collections.abc import AsyncIterator, Mapping
from typing import Any

from msgspec import Struct
from msgspec.structs import replace

from shardline_core.errors import ApiError, invalid, quote
from shardline_router.fleet.request_state import RequestState
from shardline_router.frontend import Frontend
from shardline_router.pacing import rest
from shardline_router.processing.output import Delta
from shardline_router.protocols.kserve.model import OUTPUTS, VERSION, resolve
from shardline_router.protocols.kserve.tensors import Tensor
from shardline_router.protocols.kserve.translation import Inputs, from_tensors, translate
from shardline_router.protocols.replies import IMPOSSIBLE, Reply, event
from shardline_router.protocols.validation import Json

MAX_ID_CHARACTERS = 1024
_INLINE_LOGPROBS = 256
_TURN_RESPONSES = 32  # how many are written before other requests get the event loop
_TRITON_NAMES = {"n": "num_return_sequences"}
_ASKED_BY = {
    "cum_log_probs": "return_log_probs",
    "output_log_probs": "return_log_probs",
    "num_input_tokens": "return_num_input_tokens",
    "num_output_tokens": "return_num_output_tokens",
}


class Call(Struct, frozen=True):
    """Holds one inference request, whether it came over HTTP or gRPC."""

    model: str
    id: str
    inputs: Inputs
    outputs: tuple[str, ...] = ()  # if empty, all that the request produces

    @classmethod
    def of_tensors(
        cls, model: str, id: str, tensors: list[Tensor], parameters: Mapping[str, Any], outputs: tuple[str, ...]
    ) -> "Call":
        """Builds a call from input tensors. Naming an output also sets the flag that produces it."""
        asked = {flag: True for name, flag in _ASKED_BY.items() if name in outputs}
        return cls(model, id, replace(from_tensors(tensors, parameters), **asked), outputs)

    def __post_init__(self) -> None:
        if len(self.id) > MAX_ID_CHARACTERS:
            raise invalid("id", f"id has {len(self.id)} characters; the limit is {MAX_ID_CHARACTERS}.")
        for name in self.outputs:
            if name not in OUTPUTS:
                raise invalid("outputs", f"There is no output {quote(name)}. The outputs are {', '.join(OUTPUTS)}.")


async def submit(frontend: Frontend, call: Call, size: int) -> "TritonReply":
    """Starts a call that came in `size` bytes. The caller must enter the reply's `state` before it awaits anything."""
    state = await frontend.submit(translate(call.inputs), resolve(frontend, call.model), size)
    return TritonReply(call, state, frontend)


class TritonReply(Reply):
    """Writes a call's responses. It does not keep the call, whose text may be large."""

    def __init__(self, call: Call, state: RequestState, frontend: Frontend) -> None:
        super().__init__(state)
        self._frontend = frontend
        self.heading = {"model_name": call.model, "model_version": VERSION} | ({"id": call.id} if call.id else {})
        self.streams = call.inputs.stream
        self._choices = state.tokenized.choices
        self._prompt_tokens = [len(prompt.tokens) for prompt in state.tokenized.prompts]
        self._totals = [0.0] * (len(self._prompt_tokens) * self._choices)
        made = {name: getattr(call.inputs, flag) for name, flag in _ASKED_BY.items()}
        made |= {"batch_index": len(self._prompt_tokens) > 1, "sequence_index": self._choices > 1}
        self._outputs = list(dict.fromkeys(call.outputs)) or [name for name in OUTPUTS if made.get(name, True)]

    async def whole(self) -> list[Tensor]:
        """Returns one response, with a row for each sequence."""
        return await self._finished(await self.state.collect())

    async def responses(self, streams: bool) -> AsyncIterator[tuple[list[Tensor], bool]]:
        """Yields a response for each delta, or else for each whole sequence, and whether it is the last."""
        unfinished = len(self._totals)
        async for batch in self.state.batches() if streams else self._one_batch():
            for count, delta in enumerate(batch, 1):
                unfinished -= delta.finish is not None
                yield self._tensors([delta]) if streams else await self._finished([delta]), not unfinished
                if not count % _TURN_RESPONSES:
                    await asyncio.sleep(0)

    async def events(self) -> AsyncIterator[bytes]:
        async for tensors, _ in self.responses(self.streams is not False):
            yield event(self.as_json(tensors))

    def ping(self) -> bytes:
        """Triton sends no pings, so its clients take every line for data."""
        return b""

    def as_json(self, tensors: list[Tensor]) -> Json:
        """Returns a /generate reply. As in Triton, an output is flat, and a single element is not in an array."""
        return self.heading | {each.name: each.data[0] if len(each.data) == 1 else each.data for each in tensors}

    @staticmethod
    def error_json(error: ApiError) -> Json:
        return {"error": triton_message(error)}

    async def _one_batch(self) -> AsyncIterator[list[Delta]]:
        yield await self.state.collect()

    async def _finished(self, deltas: list[Delta]) -> list[Tensor]:
        """Builds the outputs of whole sequences. Nothing writes their logprobs any more, so a thread may read them."""
        small = sum(len(delta.scored) for delta in deltas) <= _INLINE_LOGPROBS
        return await self._frontend.run(small, self._tensors, deltas)

    def _tensors(self, deltas: list[Delta]) -> list[Tensor]:
        logprobs = list(map(_logprobs, deltas))
        return [self._tensor(name, deltas, logprobs) for name in self._outputs]

    def _tensor(self, name: str, deltas: list[Delta], logprobs: list[list[float]]) -> Tensor:
        shape = [len(deltas), 1]
        data: list[Any]
        match name:
            case "text_output":
                shape, data = [len(deltas)], [delta.text for delta in deltas]  # clients decode output[0]
            case "cum_log_probs":
                for delta, row in zip(deltas, logprobs, strict=True):
                    self._totals[delta.index] += sum(row)
                data = [self._totals[delta.index] for delta in deltas]
            case "output_log_probs":
                shape.append(width := max(len(delta.scored) for delta in deltas))
                data = [value for row in logprobs for value in (row + [0.0] * width)[:width]]
            case "batch_index":
                data = [delta.index // self._choices for delta in deltas]
            case "sequence_index":
                data = [delta.index % self._choices for delta in deltas]
            case "num_input_tokens":
                data = [self._prompt_tokens[delta.index // self._choices] for delta in deltas]
            case _:
                data = [len(delta.scored) for delta in deltas]
        return Tensor(name, OUTPUTS[name][0], shape, data)


def _logprobs(delta: Delta) -> list[float]:
    rest()
    return [max(each.logprobs.chosen, IMPOSSIBLE) for each in delta.scored if each.logprobs]


def triton_message(error: ApiError) -> str:
    """Words an error for Triton, whose errors are only text and so must name the input at fault."""
    param = _TRITON_NAMES.get(error.param or "", error.param)
    return error.message if not param or param in error.message else f"{param}: {error.message}"
