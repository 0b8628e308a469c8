"""Translates the inputs of TensorRT-LLM's `ensemble` model into the router's `Request`."""

from collections import Counter
from collections.abc import Mapping
from types import MappingProxyType
from typing import Annotated, Any, Literal

from msgspec import Meta
from msgspec.structs import replace

from shardline_core.body import Shape
from shardline_core.errors import invalid, quote
from shardline_core.messages import Sampling
from shardline_core.sampling import Penalty, Share
from shardline_core.served import ServedModel
from shardline_router import limits
from shardline_router.processing.request import ANY_OBJECT, Request, Structure
from shardline_router.protocols.kserve.tensors import Tensor, as_written, bad_input
from shardline_router.protocols.validation import (
    Bias,
    Count,
    Positive,
    StopString,
    check_seed,
    validate,
)

_DEFAULT_TOKENS = 16
_LISTS = ("stop_words", "bad_words", "embedding_bias_words", "embedding_bias_weights")
_GUIDES: dict[str, Literal["schema", "regex", "grammar"]] = {
    "json_schema": "schema",
    "regex": "regex",
    "ebnf_grammar": "grammar",
}

Words = StopString | Annotated[tuple[StopString, ...], Meta(max_length=limits.MAX_STOP_STRINGS)]


class Inputs(Shape, frozen=True, kw_only=True):
    """These are the model's inputs. Sampling is greedy unless temperature, top_k, top_p or min_p is set."""

    unsupported = MappingProxyType(
        dict.fromkeys(("return_context_logits", "return_generation_logits", "return_perf_metrics"), (False,))
        | dict.fromkeys(("return_kv_cache_reuse_stats", "use_draft_logits"), (False,))
        | dict.fromkeys(("num_draft_tokens", "prompt_vocab_size"), (0,))
        | dict.fromkeys(("prompt_embedding_table", "prompt_table_extra_id", "image_input"), ())
        | dict.fromkeys(("lora_task_id", "lora_weights", "lora_config"), ())
        | {"beam_width": (1,), "decoder_text_input": ("",)}
    )

    text_input: str | Annotated[tuple[str, ...], Meta(min_length=1, max_length=limits.MAX_SEQUENCES)]
    max_tokens: Positive | None = None
    stop_words: Words = ()
    bad_words: str | tuple[str, ...] = ()
    stream: bool | None = None
    temperature: Annotated[float, Meta(ge=0, le=2)] | None = None
    top_k: Annotated[int, Meta(ge=-1)] | None = None
    top_p: Share | None = None
    min_p: Share = 0.0
    seed: int | None = None
    min_tokens: Count = 0
    presence_penalty: Penalty = 0.0
    frequency_penalty: Penalty = 0.0
    repetition_penalty: Annotated[float, Meta(ge=0.01, le=100)] = 1.0
    num_return_sequences: Annotated[int, Meta(ge=1, le=limits.MAX_CHOICES)] = 1
    end_id: Annotated[int, Meta(ge=-1)] | None = None
    embedding_bias_words: Words = ()
    embedding_bias_weights: Bias | Annotated[tuple[Bias, ...], Meta(max_length=limits.MAX_STOP_STRINGS)] = ()
    guided_decoding_guide_type: Literal["", "json", "json_schema", "regex", "ebnf_grammar"] = ""
    guided_decoding_guide: str = ""
    cache_salt: Annotated[str, Meta(max_length=limits.MAX_SALT_CHARACTERS)] = ""
    return_log_probs: bool = False
    return_num_input_tokens: bool = False
    return_num_output_tokens: bool = False
    # The older names of seed and min_tokens.
    random_seed: int | None = None
    min_length: Count = 0
    # These change no answer: nothing is padded, there are no beams, and the prompt is never repeated.
    pad_id: int | None = None
    length_penalty: float | None = None
    exclude_input_in_output: bool = True


def gather(fields: Mapping[str, Any], parameters: Mapping[str, Any]) -> dict[str, Any]:
    """Merges a request's inputs with those among its parameters, where Triton ignores any other name."""
    given = {name: parameters[name] for name in (*Inputs.__struct_fields__, *Inputs.unsupported) if name in parameters}
    given |= {name: value for name, value in fields.items() if value is not None}
    for name, value in given.items():
        if isinstance(value, list) and len(value) == 1 and name not in (*_LISTS, "parameters"):
            given[name] = value[0]
    return given


def from_tensors(tensors: list[Tensor], parameters: Mapping[str, Any]) -> Inputs:
    """Reads the inputs. Each element of text_input is a prompt, and any other input is the same for all."""
    batch = next((len(tensor.data) for tensor in tensors if tensor.name == "text_input"), 1)
    fields: dict[str, Any] = {}
    for tensor in tensors:
        if tensor.name in fields:
            raise bad_input(tensor.name, "is given twice")
        row = tensor.data if tensor.name == "text_input" else _row(tensor, batch)
        if tensor.datatype == "FP32" and len(row) <= limits.MAX_STOP_STRINGS:  # no input takes more numbers
            row = list(map(as_written, row))
        fields[tensor.name] = row or None
    return validate(gather(fields, parameters), Inputs)


class TritonRequest(Request, frozen=True, kw_only=True):
    """Represents a request whose stop words and biases become token ids only once its model is known."""

    inputs: Inputs

    def for_model(self, model: ServedModel) -> Request:
        # A special token adds no text, so as a stop string it would never be found.
        spelled, end_id = (model.tokenizer.encode(word, False) for word in self.stop), self.inputs.end_id
        ends = [each[0] for each in spelled if len(each) == 1 and not model.tokenizer.vocabulary.reply_bytes(each[0])]
        if end_id not in (None, -1):
            if end_id >= model.vocab_size:
                raise invalid("end_id", f"end_id is {quote(end_id)}; the model's ids are 0 to {model.vocab_size - 1}.")
            ends.append(end_id)
        stop_tokens = tuple(token for token in ends if token < model.vocab_size)
        sampling = replace(self.sampling, stop_tokens=stop_tokens, logit_bias=_biases(self.inputs, model))
        return replace(self, sampling=sampling)


def translate(inputs: Inputs) -> Request:
    seed, name = (inputs.random_seed, "random_seed") if inputs.seed is None else (inputs.seed, "seed")
    check_seed(seed, name)
    top_k = max(inputs.top_k or 0, 0)
    # To TensorRT-LLM, a top_k or top_p of 0 is no limit, unless that leaves it with neither.
    samples = top_k or inputs.top_p or inputs.min_p or (inputs.top_p is None and inputs.temperature)
    return TritonRequest(
        inputs=inputs,
        prompts=_each(inputs.text_input),
        choices=inputs.num_return_sequences,
        max_tokens=inputs.max_tokens,
        default_max_tokens=_DEFAULT_TOKENS,
        sampling=Sampling(
            max_tokens=0,
            min_tokens=inputs.min_tokens or inputs.min_length,
            temperature=0.0 if not samples else 1.0 if inputs.temperature is None else inputs.temperature,
            top_k=top_k,
            top_p=inputs.top_p or 1.0,
            min_p=inputs.min_p,
            presence_penalty=inputs.presence_penalty,
            frequency_penalty=inputs.frequency_penalty,
            repetition_penalty=inputs.repetition_penalty,
            logprobs=0 if inputs.return_log_probs or inputs.return_num_output_tokens else None,  # one for each token
        ),
        seed=seed,
        stop=tuple(filter(None, _each(inputs.stop_words))),
        bad_words=tuple(filter(None, _each(inputs.bad_words))),
        structure=_structure(inputs.guided_decoding_guide_type, inputs.guided_decoding_guide),
        ignore_eos=inputs.end_id == -1,
        cache_salt=inputs.cache_salt,
        prompt_param="text_input",
    )


def _structure(kind: str, guide: str) -> Structure | None:
    if kind == "json":
        return Structure("schema", ANY_OBJECT, "guided_decoding_guide_type")
    if not kind and not guide:
        return None
    if not kind or not guide:
        raise invalid(None, "guided_decoding_guide and guided_decoding_guide_type must be sent together.")
    return Structure(_GUIDES[kind], guide, "guided_decoding_guide")


def _biases(inputs: Inputs, model: ServedModel) -> tuple[tuple[int, float], ...]:
    words, weights = _each(inputs.embedding_bias_words), _each(inputs.embedding_bias_weights)
    if any(words) and len(words) != len(weights):
        raise bad_input("embedding_bias_weights", f"has {len(weights)} weights, for {len(words)} embedding_bias_words")
    biases: dict[int, float] = {}
    for word, weight in zip(words, weights, strict=False):
        for token, count in Counter(model.tokenizer.encode(word, False)).items():
            biases[token] = biases.get(token, 0.0) + count * weight
    if len(biases) > limits.MAX_LOGIT_BIASES:
        raise bad_input("embedding_bias_words", f"has {len(biases)} tokens; the limit is {limits.MAX_LOGIT_BIASES}")
    return tuple(biases.items())


def _row(tensor: Tensor, batch: int) -> list[Any]:
    """Returns the one row of a tensor that may repeat it for each prompt of the batch."""
    data = tensor.data
    by_prompt = len(tensor.shape) > 1 and tensor.shape[0] == batch if tensor.name in _LISTS else len(data) == batch
    if batch < 2 or not by_prompt:
        return data
    row = data[: len(data) // batch]
    if data != row * batch:
        raise bad_input(tensor.name, "differs between the prompts of a batch. Send those as separate requests")
    return row


def _each(value: Any) -> tuple[Any, ...]:
    return value if isinstance(value, tuple) else (value,)
