"""Declares the bodies that OpenAI's clients send: each parameter's type, range and default."""

import re
from collections.abc import Mapping
from types import MappingProxyType
from typing import Annotated, Any, Literal

from msgspec import Meta, Struct, field

from shardline_core.body import Shape
from shardline_core.errors import shorten
from shardline_core.sampling import Tuning
from shardline_router import limits
from shardline_router.protocols.chats import ToolName
from shardline_router.protocols.validation import (
    Bias,
    Count,
    Json,
    Positive,
    Priority,
    StopString,
    about,
    unknown,
)

TopLogprobs = Annotated[int, Meta(ge=0, le=limits.MAX_TOP_LOGPROBS)]
Options = Annotated[list[str], Meta(min_length=1)]
TokenIds = Annotated[tuple[int, ...], Meta(min_length=1)]
TokenLimit = Annotated[int, Meta(ge=-1)]


class Function(Struct, frozen=True):
    """Describes a function that the model may call."""

    name: ToolName
    description: str | None = None
    parameters: Annotated[dict[str, Any] | None, Meta(description="A JSON schema of its arguments.")] = None
    strict: Annotated[bool | None, Meta(description="Enforce that schema even if the model may choose.")] = None


class FunctionTool(Struct, frozen=True):
    """Offers a function as a tool."""

    function: Function
    type: Literal["function"] = "function"


Tools = Annotated[list[FunctionTool], Meta(max_length=limits.MAX_TOOLS)]


class AllowedTools(Struct, frozen=True):
    """Limits the reply to some of the tools."""

    mode: Literal["auto", "required"]
    tools: Annotated[Tools, Meta(min_length=1)]


class ToolChoice(Struct, frozen=True):
    """Names the function that must be called, or the tools that may be."""

    type: Literal["function", "allowed_tools"] = "function"
    function: Function | None = None
    allowed_tools: AllowedTools | None = None


class CalledFunction(Struct, frozen=True):
    """Holds the name and the arguments of an earlier call."""

    name: str
    arguments: str | dict[str, Any] | None = None


class MessageToolCall(Struct, frozen=True):
    """Represents a tool call in an assistant's earlier message."""

    function: CalledFunction
    id: str | None = None


def _unsupported(**idle_values: tuple[object, ...]) -> Mapping[str, tuple[object, ...]]:
    return MappingProxyType(idle_values)


class ImageUrl(Struct, frozen=True):
    """Says where an image is."""

    url: Annotated[str, about("A data: URL, or an http or https URL at one of --allowed-media-domains.")]
    detail: Annotated[str | None, about("Has no effect. The model's own processor sizes an image.")] = None


class ContentPart(Struct, frozen=True):
    """Represents one part of a message's content, which is a text or an image."""

    type: Annotated[str, Meta(description="text, refusal or image_url.", examples=["text"])]
    text: str | None = None
    refusal: str | None = None
    image_url: ImageUrl | str | None = None
    # Other names for an image's URL, from transformers' type `image` and vLLM's `image_pil`.
    image: str | None = None
    url: str | None = None
    image_pil: str | None = None


class ChatMessage(Shape, frozen=True, kw_only=True, forbid_unknown_fields=False):
    """Represents one message of a chat. Other fields are ignored, since clients keep their own notes in a history."""

    unsupported = _unsupported(audio=())
    most_in_list = limits.MAX_MESSAGES

    role: Annotated[str, Meta(description="system, developer, user, assistant, tool or function.", examples=["user"])]
    content: str | list[str | ContentPart] | None = None
    name: str | None = None
    tool_calls: list[MessageToolCall] = field(default_factory=list)
    function_call: CalledFunction | None = None
    tool_call_id: Annotated[str | None, about("The call that a tool's message answers.")] = None
    # Clients send these back with an assistant's earlier message.
    reasoning: str | None = None
    reasoning_content: str | None = None
    refusal: str | None = None


Messages = Annotated[list[ChatMessage], Meta(min_length=1, max_length=limits.MAX_MESSAGES)]


class StreamOptions(Shape, frozen=True, kw_only=True):
    """Says whether a stream reports its usage."""

    ignored = ("include_obfuscation",)

    include_usage: Annotated[bool, about("Add a last event with the usage.")] = False
    continuous_usage_stats: Annotated[bool, about("With that, every event has the usage so far.")] = False


class NamedSchema(Struct, frozen=True):
    """Holds the schema of a response format."""

    schema: Annotated[Json | bool, about("A JSON schema.")]
    name: str | None = None
    description: str | None = None
    strict: Annotated[bool | None, about("Refuse a keyword that cannot be enforced, and do not ignore it.")] = None


class ResponseFormat(Shape, frozen=True, kw_only=True):
    """Asks for text, any JSON object, or JSON that follows a schema."""

    type: Literal["text", "json_object", "json_schema"]
    json_schema: NamedSchema | None = None
    schema: Annotated[Json | None, about("Short for json_schema.schema.")] = None


class StructuredOutputs(Shape, frozen=True, kw_only=True):
    """Constrains the reply, as in vLLM. Set at most one of these."""

    unsupported = _unsupported(structural_tag=())
    ignored = ("disable_any_whitespace", "disable_additional_properties", "disable_fallback", "whitespace_pattern")

    json: Annotated[Json | str | None, about("A JSON schema, or its text.")] = None
    json_object: Annotated[bool, about("Any JSON object.")] = False
    regex: Annotated[str | None, about("A pattern that the whole reply matches.")] = None
    choice: Annotated[Options | None, about("The reply is one of these.")] = None
    grammar: Annotated[str | None, about("A grammar in GBNF or Lark.")] = None


class Prediction(Struct, frozen=True):
    """Holds text that the reply is expected to repeat in large part. It may save steps, and changes no token."""

    content: str | list[ContentPart] = ""
    type: Literal["content"] = "content"


ModelName = Annotated[str | None, about("The served model or one of its adapters.")]


class Body(Shape, frozen=True, kw_only=True):
    """Serves as the base of the bodies, and says which of their fields are checked by name too."""

    nested = MappingProxyType(
        {
            "stream_options": StreamOptions,
            "response_format": ResponseFormat,
            "structured_outputs": StructuredOutputs,
            "messages": ChatMessage,
        }
    )

    @classmethod
    def check_fields(cls, fields: Json) -> None:
        if isinstance(tools := fields.get("tools"), list) and len(tools) <= limits.MAX_TOOLS:
            for index, tool in enumerate(tools):
                if isinstance(tool, dict) and isinstance(function := tool.get("function"), dict):
                    _check_no_stray_schema(function, f"tools[{index}].function.")


class GenerationBody(Body, Tuning, frozen=True, kw_only=True):
    """Holds the parameters that completions and chats share."""

    unsupported = _unsupported(
        # vLLM's and SGLang's
        use_beam_search=(False,),
        length_penalty=(1,),
        truncation_side=("left",),
        thinking_token_budget=(-1,),
        logprob_token_ids=([],),
        logits_processors=([],),
        prompt_embeds=(),
        repetition_detection=(),
        kv_transfer_params=({},),
        watermarking=(False,),
        return_prompt_text=(False,),
        return_token_offsets=(False,),
        return_hidden_states=(False,),
        lora_path=(),
        # llama.cpp's, and those of the front ends that are made for it
        mirostat=(0,),
        typical_p=(1,),
        top_a=(0,),
        top_n_sigma=(-1, 0),
        tfs_z=(1,),
        dry_multiplier=(0,),
        xtc_probability=(0,),
        dynatemp_range=(0,),
        no_repeat_ngram_size=(0,),
        n_probs=(0,),
        lora=([],),
        grammar=("",),
        json_schema=(),
        regex=(),
        ebnf=(),
    )
    ignored = (
        *("store", "service_tier", "verbosity", "prompt_cache_options", "cache_prompt"),
        *("guided_decoding_backend", "guided_whitespace_pattern", "spaces_between_special_tokens"),
    )
    synonyms = MappingProxyType(
        dict.fromkeys(("max_new_tokens", "max_output_tokens", "n_predict", "num_predict"), "max_tokens")
        | {"stop_sequences": "stop", "repeat_penalty": "repetition_penalty", "random_seed": "seed"}
    )

    model: ModelName = None
    n: Annotated[int, Meta(ge=1, le=limits.MAX_CHOICES), about("Choices for each prompt.")] = 1
    best_of: Annotated[Positive | None, about("Must equal n.")] = None
    min_tokens: Annotated[Count, about("No stop token or string ends the reply within this many tokens.")] = 0
    seed: Annotated[int | None, about("64 bits, signed or not. -1 is random.")] = None
    priority: Annotated[Priority, about("Lower goes sooner, among the requests of one key.")] = 0
    allowed_token_ids: Annotated[TokenIds | None, about("No other token is drawn.")] = None
    logit_bias: Annotated[dict[str, Bias], Meta(max_length=limits.MAX_LOGIT_BIASES), about("By token id.")] = field(
        default_factory=dict
    )
    stop: StopString | Annotated[tuple[StopString, ...], Meta(max_length=limits.MAX_STOP_STRINGS)] = ()
    stop_token_ids: Annotated[tuple[int, ...], Meta(max_length=limits.MAX_STOP_TOKENS)] = ()
    bad_words: Annotated[tuple[str, ...], about("Words whose usual tokens are never drawn.")] = ()
    ignore_eos: Annotated[bool, about("The model's end tokens do not end the reply.")] = False
    cache_salt: Annotated[
        str, Meta(max_length=limits.MAX_SALT_CHARACTERS), about("Only requests with the same salt share prefixes.")
    ] = ""
    include_stop_str_in_output: bool = False
    skip_special_tokens: bool = True
    add_special_tokens: Annotated[bool | None, about("True for a prompt, and false for messages.")] = None
    truncate_prompt_tokens: Annotated[
        Annotated[int, Meta(ge=-1)] | None, about("Keep only this many of the last; -1 is as many as fit.")
    ] = None
    prompt_logprobs: Annotated[TopLogprobs | None, about("Score the prompt, with this many top tokens.")] = None
    logprobs_mode: Annotated[
        Literal["raw_logprobs", "processed_logprobs"] | None,
        about("processed_logprobs are those that a token was drawn with, after temperature and every other field."),
    ] = None
    return_weight_versions: Annotated[bool, about("Say in each choice which weights made which tokens.")] = False
    return_token_ids: Annotated[bool, about("Add token_ids and prompt_token_ids to the reply.")] = False
    return_tokens_as_token_ids: Annotated[bool, about("In logprobs, name a token like token_id:123.")] = False
    stream: Annotated[bool, about("Answer with server-sent events.")] = False
    stream_options: StreamOptions = StreamOptions()
    resume_token_ids: Annotated[
        tuple[list[int], ...], about("With Last-Event-ID, each choice's token_ids so far, so that none is drawn again.")
    ] = ()
    response_format: ResponseFormat | None = None
    structured_outputs: StructuredOutputs = StructuredOutputs()
    # vLLM's older names for those.
    guided_json: Json | str | None = None
    guided_regex: str | None = None
    guided_choice: Options | None = None
    guided_grammar: str | None = None
    # Labels and hints, which change no answer.
    prediction: Prediction | None = None
    user: str | None = None
    metadata: Json | None = None
    safety_identifier: str | None = None
    prompt_cache_key: str | None = None
    prompt_cache_retention: str | None = None
    request_id: str | None = None


class CompletionBody(GenerationBody, frozen=True, kw_only=True):
    """Asks for a continuation of each prompt."""

    unsupported = _unsupported(**GenerationBody.unsupported, suffix=("",))

    prompt: Annotated[
        str | Annotated[list[int | str | list[int]], Meta(min_length=1)], about("Text, token ids, or a list of either.")
    ]
    max_tokens: Annotated[
        TokenLimit | None, about("16, unless the context leaves fewer. -1 is all that it leaves.")
    ] = None
    logprobs: Annotated[TopLogprobs | None, about("The likeliest tokens to report beside each chosen one.")] = None
    echo: Annotated[bool, about("Put the prompt before the reply, and with logprobs, score it.")] = False

    @property
    def top_tokens(self) -> int | None:
        """Gives how many of the likeliest tokens go beside each generated one, or None for no logprobs."""
        return self.logprobs


TemplateVariables = Annotated[Json, about("Variables for the chat template, such as enable_thinking.")]


class ChatBody(GenerationBody, frozen=True, kw_only=True):
    """Asks for the assistant's next message."""

    unsupported = _unsupported(
        **GenerationBody.unsupported,
        modalities=(["text"],),
        audio=(),
        web_search_options=(),
        echo=(False,),
        chat_template=(),
    )

    messages: Messages
    max_tokens: Annotated[TokenLimit | None, about("All that the context leaves, if unset or -1.")] = None
    max_completion_tokens: Annotated[TokenLimit | None, about("Wins over max_tokens.")] = None
    logprobs: bool = False
    top_logprobs: TopLogprobs = 0
    tools: Tools = field(default_factory=list)
    tool_choice: Literal["auto", "none", "required"] | ToolChoice = "auto"
    parallel_tool_calls: bool = True
    # OpenAI's older form of tools and tool_choice. The reply then has one function_call.
    functions: Annotated[list[Function], Meta(max_length=limits.MAX_TOOLS)] = field(default_factory=list)
    function_call: Literal["auto", "none"] | Function = "auto"
    reasoning_effort: Annotated[str | None, about("Passed to the chat template. none turns thinking off.")] = None
    include_reasoning: bool = True
    documents: Annotated[list[Json] | None, about("Passed to the chat template.")] = None
    chat_template_kwargs: TemplateVariables = field(default_factory=dict)
    add_generation_prompt: Annotated[bool | None, about("True, unless the final message is continued.")] = None
    continue_final_message: bool = False

    @property
    def top_tokens(self) -> int | None:
        return self.top_logprobs if self.logprobs else None


class TokenizeBody(Body, frozen=True, kw_only=True):
    """Asks for the tokens of a prompt or of messages."""

    unsupported = _unsupported(chat_template=())

    model: ModelName = None
    prompt: str | None = None
    messages: Messages | None = None
    tools: Tools = field(default_factory=list)
    chat_template_kwargs: TemplateVariables = field(default_factory=dict)
    add_special_tokens: Annotated[bool | None, about("True for a prompt, and false for messages.")] = None
    add_generation_prompt: bool | None = None
    continue_final_message: bool = False
    return_token_strs: bool = False


class DetokenizeBody(Body, frozen=True, kw_only=True):
    """Asks for the text of tokens."""

    model: ModelName = None
    tokens: list[int]


def _check_no_stray_schema(function: dict[str, Any], prefix: str) -> None:
    """Refuses a schema under a key such as `input_schema`, since to ignore it would lose the arguments."""
    for name, item in function.items() if function.get("parameters") is None else ():
        if isinstance(item, dict) and item.get("properties") and not re.match("(?i)return|output|response", name):
            raise unknown(prefix + shorten(name), ["parameters"])
