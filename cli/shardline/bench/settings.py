"""The settings of `shardline bench`, beside the model's own."""

from typing import Annotated, Literal

from msgspec import Meta, Struct

from shardline_core.settings import Count, Positive, about

Milliseconds = Annotated[float, Meta(gt=0, le=86_400_000)]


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


class CapacitySettings(Struct, frozen=True, kw_only=True):
    find_capacity: Annotated[bool, about("Find the most users that the server holds within the two limits.")] = False
    max_ttft_ms: Annotated[Milliseconds | None, about("The limit on a request's wait for its first token.")] = None
    max_tpot_ms: Annotated[
        Milliseconds | None, about("The limit on a request's mean time for each later token.", alias="--max-itl-ms")
    ] = None
    percentile: Annotated[
        Annotated[float, Meta(ge=1, le=100)], about("The percentage of requests that must meet each limit.")
    ] = 95.0
    max_users: Annotated[Count, about("Where the search stops.")] = 1024
