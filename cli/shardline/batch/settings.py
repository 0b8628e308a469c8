"""Declares the settings of `shardline batch`, apart from those of a model in its process."""

from typing import Annotated

from msgspec import Meta, Struct

from shardline_core.settings import Count, Positive, Seconds, about

URL_CONCURRENCY = 128


class BatchSettings(Struct, frozen=True, kw_only=True):
    model: Annotated[str | None, about("The model to load. With --url, the one for the lines that name none.")] = None
    url: Annotated[str | None, about("A running server, to which the lines are sent as background requests.")] = None
    api_key: Annotated[str | None, about("That server's API key.", env="SHARDLINE_API_KEY")] = None
    concurrency: Annotated[
        Count | None, about("Lines in progress at once.", default=f"twice --max-running; {URL_CONCURRENCY} with --url")
    ] = None
    window: Annotated[Positive, about("Lines that are sorted by prefix together. 1 keeps the file's order.")] = 8192
    seed: Annotated[int, Meta(ge=0), about("A line with no seed gets one that is made from this and the line.")] = 0
    retry_errors: Annotated[bool, about("Run again the lines for which OUT has an error.")] = False
    retry_seconds: Annotated[Seconds, about("How long the server may be full or away before the run stops.")] = 600.0
