"""Declares the bodies that ask for embeddings, rankings and scores: each parameter's type, range and default."""

from types import MappingProxyType
from typing import Annotated, ClassVar, Literal

from msgspec import Meta

from shardline_core.body import Shape
from shardline_router import limits
from shardline_router.protocols.validation import Count, Json, Positive, Priority, about

Texts = str | Annotated[list[str], Meta(min_length=1, max_length=limits.MAX_TEXTS)]
Documents = Annotated[list[str | Json], Meta(min_length=1, max_length=limits.MAX_TEXTS)]
RankFields = Annotated[list[str], Meta(min_length=1, max_length=limits.MAX_RANK_FIELDS)]
Instruction = Annotated[str, Meta(max_length=limits.MAX_INSTRUCTION_CHARACTERS)]


class PoolingBody(Shape, frozen=True, kw_only=True):
    """Holds the parameters that the three bodies share."""

    ignored: ClassVar[tuple[str, ...]] = ("user", "request_id")
    synonyms = MappingProxyType({"truncation_direction": "truncation_side"})

    model: Annotated[str | None, about("By default, the first that can do this.")] = None
    truncate_prompt_tokens: Annotated[
        Annotated[int, Meta(ge=-1)] | None, about("Cut each input to this many tokens; -1 is as many as fit.")
    ] = None
    truncation_side: Annotated[Literal["left", "right"] | None, about("The end that is cut off.")] = None
    prompt_name: Annotated[str | None, about("One of the model's prompts, which goes in front of the text.")] = None
    instruction: Annotated[Instruction | None, about("A text to use in place of such a prompt.")] = None
    priority: Annotated[Priority, about("Lower goes sooner, among the requests of one key.")] = 0
    cache_salt: Annotated[
        str, Meta(max_length=limits.MAX_SALT_CHARACTERS), about("Only requests with the same salt share prefixes.")
    ] = ""


class EmbeddingBody(PoolingBody, frozen=True, kw_only=True):
    """Asks for an embedding of each input."""

    unsupported = MappingProxyType(
        {"messages": (), "embed_dtype": ("float32",), "endianness": ("little", "native"), "late_chunking": (False,)}
    )
    synonyms = MappingProxyType(
        {**PoolingBody.synonyms, "output_dimension": "dimensions", "truncate_dim": "dimensions"}
        | {"normalized": "normalize", "normalize_embeddings": "normalize", "embedding_type": "encoding_format"}
        | dict.fromkeys(("inputs", "texts", "prompt"), "input")
    )

    input: Annotated[
        str | Annotated[list[int | str | list[int]], Meta(min_length=1)], about("One or many, as text or token ids.")
    ]
    encoding_format: Annotated[Literal["float", "base64"], about("base64 holds little-endian float32.")] = "float"
    dimensions: Annotated[Positive | None, about("Keep only this many of the first, and then normalize.")] = None
    input_type: Annotated[str | None, about("query or document picks the model's prompt, if it has one.")] = None
    normalize: Annotated[bool | None, about("Scale to length 1. By default, as the model's files say.")] = None
    use_activation: Annotated[bool | None, about("vLLM's name for normalize.")] = None
    add_special_tokens: Annotated[bool, about("To a text. Token ids never get any.")] = True


class PairsBody(PoolingBody, frozen=True, kw_only=True):
    """Holds the parameters that reranking and scoring share."""

    use_activation: Annotated[bool, about("False gives logits, even if the model has a sigmoid.")] = True
    max_tokens_per_query: Annotated[Count, about("Cut each query to this many tokens. 0 is no limit.")] = 0
    max_tokens_per_doc: Annotated[Count, about("Cut each document to this many, or to as many as fit.")] = 0


class RerankBody(PairsBody, frozen=True, kw_only=True):
    """Asks for documents in the order of their relevance to a query."""

    ignored = (*PairsBody.ignored, "max_chunks_per_doc")
    synonyms = MappingProxyType({**PairsBody.synonyms, "top_k": "top_n", "texts": "documents"})

    query: str
    documents: Annotated[Documents, about("Each is a text, or an object that has one.")]
    top_n: Annotated[Count, about("Return only this many of the best. 0 is all.")] = 0
    return_documents: Annotated[bool, about("Each result repeats its document.")] = True
    rank_fields: Annotated[RankFields | None, about("The fields of an object to read, in place of text.")] = None


class ScoreBody(PairsBody, frozen=True, kw_only=True):
    """Asks for the score of one text with each of many, or of the texts of two lists pair by pair."""

    text_1: Annotated[Texts | None, about("One query, or as many as there are documents.")] = None
    text_2: Annotated[Texts | None, about("The documents.")] = None
    # vLLM's other names for those two.
    queries: Texts | None = None
    data_1: Texts | None = None
    documents: Texts | None = None
    items: Texts | None = None
    data_2: Texts | None = None
