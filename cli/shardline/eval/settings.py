"""The settings of `shardline eval`."""

from typing import Annotated, Literal

from msgspec import Meta, Struct

from shardline.client import DEFAULT_URL
from shardline_core.settings import Count, Positive, about

AnswerForm = Literal["auto", "letter", "from-0", "from-1", "text"]


class Method(Struct, frozen=True, kw_only=True):
    """How items are prompted and scored. A saved run records it, and a comparison with that run inherits it."""

    limit: Annotated[Positive | None, about("Score only this many questions, or windows of text.")] = None
    window: Annotated[
        Annotated[int, Meta(ge=8, le=1 << 20)] | None,
        about("The size of the pieces that a text is cut into.", default="2048, or what the context holds"),
    ] = None
    cut: Annotated[
        Literal["auto", "tokens", "bytes"], about("The unit of --window. auto is tokens if the server has /tokenize.")
    ] = "auto"
    shots: Annotated[
        Annotated[int, Meta(ge=0, le=256)] | None,
        about("Answered questions to put before each one.", default="5 with --examples"),
    ] = None
    chat: Annotated[bool, about("Ask the questions through /v1/chat/completions.")] = False
    top_logprobs: Annotated[
        Annotated[int, Meta(ge=0, le=1024)],
        about("Likeliest tokens to ask for. 0 reads a letter from the reply's text."),
    ] = 20


class EvalSettings(Struct, frozen=True, kw_only=True):
    url: Annotated[str, about("An OpenAI-style server.")] = DEFAULT_URL
    model: Annotated[str | None, about("The server's name for the model.", default="the first that generates")] = None
    api_key: Annotated[str | None, about("The server's API key.", env="SHARDLINE_API_KEY")] = None
    baseline: Annotated[str | None, about("Compare with this: another server's URL, or a file from --save.")] = None
    baseline_model: Annotated[str | None, about("The baseline server's name for its model.")] = None
    baseline_api_key: Annotated[
        str | None, about("The baseline server's API key.", env="SHARDLINE_BASELINE_API_KEY")
    ] = None
    save: Annotated[str | None, about("Write the run to this JSON file, for a later --baseline.")] = None
    json: Annotated[bool, about("Print JSON in place of the table.")] = False
    examples: Annotated[str | None, about("A file or folder of answered questions, for --shots.")] = None
    answers: Annotated[AnswerForm, about("How the files name the right choice.")] = "auto"
    concurrency: Annotated[Count, about("Requests in flight on each server.")] = 8
    timeout: Annotated[
        Annotated[float, Meta(gt=0, le=86_400)], about("Seconds of silence after which a request is an error.")
    ] = 600.0
