"""Translates the bodies into a PoolingRequest, and the vectors that come back into scores and rankings."""

from collections.abc import Sequence
from typing import Any, cast

import msgspec
import numpy as np
from msgspec.structs import replace
from numpy.typing import NDArray

from shardline_core.errors import invalid, missing, quote
from shardline_core.messages import Pool
from shardline_router.limits import MAX_TEXTS
from shardline_router.processing.request import PoolingRequest
from shardline_router.protocols.pooling.schema import EmbeddingBody, PairsBody, PoolingBody, RerankBody, ScoreBody
from shardline_router.protocols.validation import Json


def embedding_request(body: EmbeddingBody) -> PoolingRequest:
    given = body.input
    if len(kinds := set(map(type, given)) if isinstance(given, list) else set()) > 1:
        message = "input must be a string, or an array of only strings, only token ids or only arrays of token ids"
        raise invalid("input", f"{message}; got {quote(given)}.", "invalid_type")
    alone = isinstance(given, str) or kinds == {int}
    if not alone and len(given) > MAX_TEXTS:
        raise invalid("input", f"input has {len(given)} items; the limit is {MAX_TEXTS}. Split the request.")
    normalize = body.use_activation if body.normalize is None else body.normalize
    request = _request(body, [given] if alone else given, ["input"] if alone else _params("input", given))
    pool = Pool(dimensions=body.dimensions or 0, normalize=normalize)
    return replace(request, pool=pool, input_type=body.input_type, add_special_tokens=body.add_special_tokens)


def rerank_request(body: RerankBody) -> PoolingRequest:
    params = _params("documents", body.documents)
    texts = [_text_of(each, body.rank_fields, param) for each, param in zip(body.documents, params, strict=True)]
    return _pairs_request(body, [body.query] * len(texts), texts, params)


def score_request(body: ScoreBody, task: str) -> PoolingRequest:
    """Gives a reranker the pairs. An embedding model gets the queries and then the documents, to be compared."""
    (queries, first), (documents, second) = _sides(body)
    check_pairs(queries, documents, first[0].partition("[")[0])
    if task != "embed":
        return _pairs_request(body, queries * (len(documents) // len(queries)), documents, second)
    for param in "max_tokens_per_query", "max_tokens_per_doc":
        if getattr(body, param):
            raise invalid(param, f"{param} needs a reranker. With an embedding model, send truncate_prompt_tokens.")
    return replace(_request(body, queries + documents, first + second), pool=Pool(normalize=True))


def check_pairs(queries: list[str], documents: list[str], param: str) -> None:
    if len(queries) not in (1, len(documents)):
        message = f"There are {len(queries)} queries for {len(documents)} documents. Send one, or one for each."
        raise invalid(param, message)


def _sides(body: ScoreBody) -> list[tuple[list[str], list[str]]]:
    """Returns the queries and the documents, each with their parameters' names."""
    found = []
    for names in ("text_1", "queries", "data_1"), ("text_2", "documents", "items", "data_2"):
        given = [name for name in names if getattr(body, name) is not None]
        if not given:
            raise missing(names[0])
        if len(given) > 1:
            raise invalid(given[1], f"{given[1]} is another name for {given[0]}. Send only one.")
        texts = getattr(body, given[0])
        found.append(([texts], given) if isinstance(texts, str) else (texts, _params(given[0], texts)))
    return found


def floats(vector: bytes) -> NDArray[np.float32]:
    return np.frombuffer(vector, "<f4")


def scores(vectors: list[bytes]) -> list[float]:
    return cast(list[float], floats(b"".join(vectors)).tolist())


def pair_scores(body: ScoreBody, vectors: list[bytes], task: str) -> list[float]:
    """Returns a reranker's scores, or the cosines of an embedding model's vectors, which are normalized."""
    if task != "embed":
        return scores(vectors)
    [(queries, _), _] = _sides(body)
    rows = floats(b"".join(vectors)).reshape(len(vectors), -1)
    return cast(list[float], (rows[: len(queries)] * rows[len(queries) :]).sum(axis=1).tolist())


def ranking(relevance: list[float], top_n: int) -> list[int]:
    """Lists the indexes of the best documents. Those with equal scores keep their order."""
    return sorted(range(len(relevance)), key=lambda index: -relevance[index])[: top_n or None]


def _request(body: PoolingBody, prompts: Sequence[Any], params: list[str]) -> PoolingRequest:
    if body.truncate_prompt_tokens == 0:
        raise invalid("truncate_prompt_tokens", "truncate_prompt_tokens must be -1, or 1 or more; got 0.")
    if body.instruction is not None and body.prompt_name is not None:
        raise invalid("instruction", "Send either instruction or prompt_name.")
    return PoolingRequest(
        prompts=tuple(prompts),
        params=tuple(params),
        instruction=body.instruction,
        prompt_name=body.prompt_name,
        truncation=body.truncate_prompt_tokens,
        truncation_side=body.truncation_side,
        cache_salt=body.cache_salt,
        priority=body.priority,
    )


def _pairs_request(body: PairsBody, queries: list[str], documents: list[str], params: list[str]) -> PoolingRequest:
    return replace(
        _request(body, list(zip(queries, documents, strict=True)), params),
        pool=Pool(activation=body.use_activation),
        query_tokens=body.max_tokens_per_query or None,
        document_tokens=body.max_tokens_per_doc or None,
    )


def _params(name: str, items: Sequence[object]) -> list[str]:
    return [f"{name}[{index}]" for index in range(len(items))]


def _text_of(document: str | Json, fields: list[str] | None, param: str) -> str:
    """Returns what the model reads of a document. Several fields become a line each, as "name: value"."""
    if isinstance(document, str):
        return document
    if fields is None or fields == ["text"]:
        if not isinstance(text := document.get("text"), str):
            message = f"{param} needs a string in its field text, or rank_fields must name the fields to read"
            raise invalid(param, f"{message}; got {quote(document)}.")
        return text
    if not (values := {name: document[name] for name in fields if document.get(name) is not None}):
        raise invalid(param, f"{param} has none of the rank_fields {quote(fields)}.")
    return "\n".join(
        f"{name}: {value if isinstance(value, str) else msgspec.json.encode(value).decode()}"
        for name, value in values.items()
    )
