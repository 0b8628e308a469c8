"""Declares the sampling parameters that a request, a model's generation config and the server can each set."""

from typing import Annotated

from msgspec import Meta

from shardline_core.body import Shape

Share = Annotated[float, Meta(ge=0, le=1)]
Penalty = Annotated[float, Meta(ge=-2, le=2)]


class Tuning(Shape, frozen=True, kw_only=True):
    """Holds those parameters. One that is None has OpenAI's default, unless the server was started with another."""

    temperature: Annotated[Annotated[float, Meta(ge=0, le=2)] | None, Meta(description="0 is greedy.")] = None
    top_p: Share | None = None
    top_k: Annotated[Annotated[int, Meta(ge=-1)] | None, Meta(description="0 and -1 are no limit.")] = None
    min_p: Share | None = None
    presence_penalty: Penalty | None = None
    frequency_penalty: Penalty | None = None
    repetition_penalty: Annotated[float, Meta(ge=0.01, le=100)] | None = None

    def given(self) -> dict[str, float]:
        return {name: value for name in Tuning.__struct_fields__ if (value := getattr(self, name)) is not None}
