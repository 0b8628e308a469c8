"""Writes the replies that hold embeddings, rankings and scores. Large ones are made as they are sent."""

import secrets
import time

from shardline_router.protocols.pieces import LazyArray, in_runs
from shardline_router.protocols.pooling.schema import EmbeddingBody, RerankBody, ScoreBody
from shardline_router.protocols.pooling.translation import floats, pair_scores, ranking, scores
from shardline_router.protocols.validation import Json

_RUN_BYTES = 32 << 10  # of vectors, whose JSON takes under a millisecond


def embedding_reply(body: EmbeddingBody, vectors: list[bytes]) -> Json:
    def item(index: int) -> Json:
        vector = vectors[index]  # JSON holds bytes as base64
        embedding = vector if body.encoding_format == "base64" else floats(vector).tolist()
        return {"object": "embedding", "index": index, "embedding": embedding}

    runs = in_runs(range(len(vectors)), -(-_RUN_BYTES // len(vectors[0])))
    return _listing("embd") | {"data": LazyArray(list(map(item, run)) for run in runs)}


def rerank_reply(body: RerankBody, vectors: list[bytes]) -> Json:
    def result(index: int) -> Json:
        document = body.documents[index]
        shown = {"document": {"text": document} if isinstance(document, str) else document}
        return {"index": index, "relevance_score": relevance[index]} | (shown if body.return_documents else {})

    relevance = scores(vectors)
    runs = in_runs(ranking(relevance, body.top_n), 16)
    return _listing("rerank") | {"results": LazyArray(list(map(result, run)) for run in runs)}


def score_reply(body: ScoreBody, vectors: list[bytes], task: str) -> Json:
    found = pair_scores(body, vectors, task)
    return _listing("score") | {"data": [{"object": "score", "index": i, "score": x} for i, x in enumerate(found)]}


def _listing(prefix: str) -> Json:
    return {"id": f"{prefix}-{secrets.token_hex(12)}", "object": "list", "created": int(time.time())}
