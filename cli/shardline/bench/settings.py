"""The settings of `shardline bench`, beside the model's own."""

from typing import Annotated, Literal

from msgspec import Meta, Struct

from shardline.settings import Positive, about


class RunSettings(Struct, frozen=True, kw_only=True):
    runs: Annotated[Annotated[int, Meta(ge=1, le=10_000)], about("How often each workload is measured.")] = 3
    label: Annotated[str, about("Names these results in the CSV file and the plot.")] = ""
    csv: Annotated[str | None, about("A CSV file to append the results to.")] = None
    plot: Annotated[str | None, about("A PNG file to draw the results in.")] = None
    json: Annotated[bool, about("Print JSON in place of the table.")] = False


class RemoteSettings(Struct, frozen=True, kw_only=True):
    url: Annotated[str, about("Measure this OpenAI-style server. MODEL is then its name for the model.")] = ""
    api_key: Annotated[str | None, about("The server's API key.", env="SHARDLINE_API_KEY")] = None
    requests: Annotated[
        Annotated[int, Meta(ge=1, le=1_000_000)] | None,
        about("Requests in each run.", default="one for each user or line of --prompts; 32 at a --rate"),
    ] = None
    prompts: Annotated[str | None, about('A JSON Lines file of {"prompt": ..., "max_tokens": ...}.')] = None
    prompt_format: Annotated[
        Literal["tokens", "text"], about("How random prompts are sent. Only tokens give exact lengths.")
    ] = "tokens"
    vocab_size: Annotated[Positive, about("Random token ids stay below this.")] = 10_000
    timeout: Annotated[
        Annotated[float, Meta(gt=0, le=86_400)], about("Seconds of silence after which a request is an error.")
    ] = 600.0
