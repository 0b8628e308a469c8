"""The settings of `shardline plan`, beside those that it shares with `serve`."""

from typing import Annotated

from msgspec import Meta, Struct

from shardline_core.settings import Count, Positive, about

Figure = Annotated[float, Meta(ge=0.01, le=1e6)]


class PlanSettings(Struct, frozen=True, kw_only=True):
    gpu: Annotated[str | None, about("A GPU's name, such as V100-32GB, A100-80GB, L40S or H100.")] = None
    count: Annotated[Positive | None, about("How many of them there are.", default="1")] = None
    gpus_per_node: Annotated[
        Count, about("How many of them one node has. Pipeline stages are proposed between nodes.")
    ] = 8
    users: Annotated[Positive | None, about("In place of --count: find the GPUs for this many at once.")] = None
    context: Annotated[
        Positive | None, about("Each user's tokens.", alias="--max-model-len", default="4096, or the model's limit")
    ] = None
    input_len: Annotated[Positive | None, about("With --output-len, in place of --context.")] = None
    output_len: Annotated[Positive | None, about("Tokens in each answer.")] = None
    min_speed: Annotated[Figure | None, about("Count only users who could each get this many tokens a second.")] = None
    gpu_memory: Annotated[Figure | None, about("GiB, for a GPU that is not known by name.")] = None
    gpu_bandwidth: Annotated[Figure | None, about("Its memory bandwidth, in GB/s.")] = None
    gpu_capability: Annotated[str | None, about("Its compute capability.", default="8.0")] = None
    json: Annotated[bool, about("Print JSON in place of the table.")] = False
