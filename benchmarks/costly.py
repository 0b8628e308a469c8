"""Builds valid and nearly valid requests that cost a server as much as its limits allow."""

import json
from collections.abc import Callable, Iterator
from random import Random
from typing import Any, NamedTuple

from shardline_router import limits

Json = dict[str, Any]
Fields = dict[str, Callable[[], Json]]  # by name, what to add to a body

COMPLETIONS, CHAT, RESPONSES, MESSAGES = "/v1/completions", "/v1/chat/completions", "/v1/responses", "/v1/messages"
TRITON, GRPC = "/v2/models/ensemble/generate", "ModelInfer"
AMBIGUOUS = "start: x+\nx: A | x x\nA: /[a-z ]/"
_HELLO = [{"role": "user", "content": "Hello"}]
_LARGE = limits.MAX_BODY_BYTES - (1 << 20)


class Case(NamedTuple):
    name: str
    path: str
    body: Callable[[], bytes]
    one_byte_chunks: bool = False


class Costly:
    """Knows each route's fields at their limits, for a model with that vocabulary and context."""

    def __init__(self, vocabulary: int, context: int) -> None:
        self._vocabulary, self._context = vocabulary, context
        self._random = Random(0)
        self._reply = min(context // 4, 1000)
        sampling: Fields = {
            "stream": lambda: {"stream": True},
            "wide top_k and top_p": lambda: {"top_k": vocabulary - 1, "top_p": 0.99, "temperature": 2},
            "penalties": lambda: {"repetition_penalty": 1.2, "frequency_penalty": 0.5},
            "unknown fields": lambda: _unknown(200),
        }
        openai: Fields = sampling | {
            "n 128": lambda: {"n": limits.MAX_CHOICES},
            "64 long stops": lambda: {"stop": _stops()},
            "1,024 biases": lambda: {"logit_bias": dict.fromkeys(range(300, 300 + limits.MAX_LOGIT_BIASES), 0.5)},
            "every token allowed": lambda: {"allowed_token_ids": list(range(vocabulary))},
            "1,024 bad words": lambda: {"bad_words": self._bad_words()},
            "stop ids": lambda: {"stop_token_ids": self._ids(limits.MAX_STOP_TOKENS), "min_tokens": self._reply},
            "prompt_logprobs": lambda: {"prompt_logprobs": limits.MAX_TOP_LOGPROBS, "return_token_ids": True},
            "an ambiguous grammar": lambda: {"guided_grammar": AMBIGUOUS},
            "a large schema": lambda: {"response_format": {"type": "json_object", "schema": _schema(4000)}},
            "running usage": lambda: {"stream_options": {"include_usage": True, "continuous_usage_stats": True}},
            "truncation": lambda: {"truncate_prompt_tokens": 16},
        }
        chat: Fields = {
            "8,192 messages": lambda: {"messages": _messages({})},
            "8,192 messages with notes": lambda: {"messages": _messages(_unknown(60))},
            "8,192 messages of 250 fields": lambda: {"messages": _messages(dict.fromkeys(map(str, range(250)), 0))},
            "a huge message": lambda: {"messages": [{"role": "user", "content": self._text(_LARGE) + "\U0001f600"}]},
            "many variables": lambda: {"chat_template_kwargs": _unknown(limits.MAX_OBJECT_MEMBERS)},
        }
        tools: Fields = {"512 tools": lambda: {"tools": [{"function": each} for each in _tools("parameters")]}}
        counted = limits.MAX_COUNTED_CHARACTERS
        longest = {"max_tokens": self._reply, "ignore_eos": True}
        self._routes: dict[str, tuple[Json, Fields]] = {
            COMPLETIONS: (
                {"prompt": "Hello"} | longest,
                openai
                | {
                    "logprobs 20": lambda: {"logprobs": limits.MAX_TOP_LOGPROBS},
                    "echo": lambda: {"echo": True},
                    "one token": lambda: {"max_tokens": 1, "min_tokens": 0},
                    "1,000 tokens": lambda: {"prompt": self._ids(min(1000, context // 2))},
                    "8 prompts": lambda: {"prompt": [self._ids(16) for _ in range(8)]},
                    "1,024 prompts of 4,000 ids": lambda: {"prompt": self._batch()},
                    "long texts": lambda: {"prompt": self._texts()},
                    "1.5 million keys": lambda: {"metadata": {f"{i:x}": 0 for i in range(1_500_000)}},
                    "8 million ids": lambda: {"prompt": [1] * 8_000_000},
                },
            ),
            CHAT: (
                {"messages": _HELLO} | longest,
                openai | chat | tools | {"logprobs 20": lambda: {"logprobs": True, "top_logprobs": 20}},
            ),
            RESPONSES: (
                {"input": "Hello", "max_output_tokens": self._reply, "ignore_eos": True},
                sampling
                | {
                    "logprobs 20": lambda: {"top_logprobs": 20, "include": ["message.output_text.logprobs"]},
                    "8,192 messages": lambda: {"input": _messages({})},
                    "truncation": lambda: {"truncation": "auto"},
                    "512 tools": lambda: {"tools": [each | {"type": "function"} for each in _tools("parameters")]},
                    "large metadata": lambda: {"metadata": {"note": self._text(_LARGE)}},
                    "64 long stops": lambda: {"stop": _stops()},
                },
            ),
            MESSAGES: (
                {"messages": _HELLO} | longest,
                sampling
                | chat
                | {
                    "512 tools": lambda: {"tools": _tools("input_schema")},
                    "64 long stops": lambda: {"stop_sequences": _stops()},
                },
            ),
            "/tokenize": (
                {"prompt": "Hello"},
                {
                    "a million characters": lambda: {"prompt": self._text(counted)},
                    "a million emoji": lambda: {"prompt": "\U0001f9ab" * counted},
                    "a million digits": lambda: {"prompt": "7" * counted},
                    "token_strs": lambda: {"return_token_strs": True},
                    "8,192 messages": lambda: {"prompt": None, "messages": _messages({})},
                    **tools,
                },
            ),
            "/detokenize": ({"tokens": [1]}, {"a million ids": lambda: {"tokens": self._ids(counted)}}),
            TRITON: (
                {"text_input": "Hello", "max_tokens": self._reply, "end_id": -1},
                {
                    "n 128": lambda: {"num_return_sequences": limits.MAX_CHOICES},
                    "logprobs": lambda: {"return_log_probs": True},
                    "1,024 prompts": lambda: {"text_input": [self._text(20) for _ in range(limits.MAX_SEQUENCES)]},
                    "64 long stops": lambda: {"stop_words": _stops()},
                    "1,024 bad words": lambda: {"bad_words": self._bad_words()},
                    "wide top_k and top_p": sampling["wide top_k and top_p"],
                },
            ),
        }

    def named(self) -> list[Case]:
        """Lists the requests that are known to be hard."""
        echo = "1,000 tokens", "echo", "logprobs 20", "n 128", "one token"
        return [
            self._case(COMPLETIONS, "an ambiguous grammar"),
            self._case(COMPLETIONS, "an ambiguous grammar", "n 128"),
            self._case(COMPLETIONS, *echo),
            self._case(COMPLETIONS, *echo, "stream"),
            self._case(COMPLETIONS, "1.5 million keys"),
            self._case(COMPLETIONS, "8 million ids"),
            Case("gRPC: 63 unknown inputs, twice", GRPC, _unknown_tensors),
            self._case(COMPLETIONS, "8 prompts", "n 128"),
            self._case(COMPLETIONS, "1,024 prompts of 4,000 ids"),
            self._case(COMPLETIONS, "1,000 tokens", "one token"),
            self._case(COMPLETIONS, "long texts", "truncation"),
            self._case(COMPLETIONS, "wide top_k and top_p"),
            self._case(COMPLETIONS, "1,024 biases", "every token allowed"),
            self._case(COMPLETIONS, "64 long stops", "n 128"),
            Case("completions: one-byte chunks", COMPLETIONS, lambda: b" " * (1 << 20) + b"{}", one_byte_chunks=True),
            self._case(CHAT, "8,192 messages with notes"),
            self._case(CHAT, "8,192 messages of 250 fields"),
            self._case(CHAT, "a huge message"),
            self._case(CHAT, "512 tools"),
            self._case(RESPONSES, "logprobs 20", "stream"),
            self._case(TRITON, "n 128", "logprobs"),
            self._case("/tokenize", "a million characters", "token_strs"),
            self._case("/tokenize", "a million emoji"),
            self._case("/detokenize", "a million ids"),
        ]

    def search(self, seed: int) -> Iterator[Case]:
        """Yields random combinations of one route's fields, without end. A route with more fields comes more often."""
        random, weights = Random(seed), [len(fields) for _, fields in self._routes.values()]
        while True:
            [path] = random.choices(list(self._routes), weights)
            fields = list(self._routes[path][1])
            yield self._case(path, *random.sample(fields, min(len(fields), random.randint(2, 4))))

    def _case(self, path: str, *names: str) -> Case:
        base, fields = self._routes[path]

        def body() -> bytes:
            whole = base | {key: value for name in names for key, value in fields[name]().items()}
            return json.dumps(whole, separators=(",", ":")).encode()

        route = "Triton" if path == TRITON else path.removeprefix("/v1").split("/")[1]
        return Case(f"{route}: {', '.join(names)}", path, body)

    def _ids(self, count: int) -> list[int]:
        return self._random.choices(range(300, self._vocabulary), k=count)

    def _text(self, characters: int) -> str:
        page = "".join(self._random.choices("etaoinshr   ", k=min(characters, 1 << 16)))
        return (page * -(-characters // len(page)))[:characters]

    def _texts(self) -> list[str]:
        longest = min(self._context * limits.MAX_CHARACTERS_PER_TOKEN, _LARGE)
        return [self._text(longest)] * min(_LARGE // longest, limits.MAX_SEQUENCES)

    def _batch(self) -> list[list[int]]:
        """Its ids have three digits, so that it fits in a body."""
        length = min(4000, self._context - self._reply)
        return [[self._random.randrange(300, 1000)] * length for _ in range(limits.MAX_SEQUENCES)]

    def _bad_words(self) -> list[str]:
        return [self._text(1 + i % limits.MAX_BAD_WORD_CHARACTERS) for i in range(limits.MAX_BAD_WORDS)]


def _stops() -> list[str]:
    """Each begins with a space, so most tokens may begin one."""
    return [f" {i}".ljust(limits.MAX_STOP_CHARACTERS, "e") for i in range(limits.MAX_STOP_STRINGS)]


def _unknown(count: int) -> Json:
    return {f"note{i}": 0 for i in range(count)}


def _messages(notes: Json) -> list[Json]:
    return [{"role": ("assistant", "user")[i % 2], "content": "Hello"} | notes for i in range(limits.MAX_MESSAGES)]


def _schema(properties: int) -> Json:
    described = {f"p{i}": {"type": "string", "description": "A word."} for i in range(properties)}
    return {"type": "object", "properties": described}


def _tools(key: str) -> list[Json]:
    return [{"name": f"tool{i}", key: _schema(200)} for i in range(limits.MAX_TOOLS)]


def _unknown_tensors() -> bytes:
    from tritonclient.grpc.service_pb2 import ModelInferRequest

    inputs = [{"name": f"x{i}", "datatype": "FP32", "shape": [65_000]} for i in range(63)]
    contents = [b"\x9a\x99\x99\x3e" * 65_000] * len(inputs)
    return bytes(
        ModelInferRequest(model_name="ensemble", inputs=inputs, raw_input_contents=contents).SerializeToString()
    )
