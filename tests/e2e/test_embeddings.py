"""One server with a chat model, two embedders and a reranker, against sentence-transformers and LangChain."""

import json
import re
import shlex
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path
from urllib.request import urlopen

import numpy as np
import pytest
from sentence_transformers import CrossEncoder, SentenceTransformer

from benchmarks.embeddings import mixed_texts
from serving import Server, wait_until
from shardline import LLM, ApiError

PAGE = (Path(__file__).parents[2] / "docs/embeddings.md").read_text()
[SHELL, *_], [EXAMPLE] = (re.findall(rf"(?ms)^```{language}\n(.*?)^```", PAGE) for language in ("sh", "python"))
SERVE, *CURLS = map(shlex.split, SHELL.replace("\\\n", "").splitlines())
MODELS = dict(each.split("=") for each in SERVE[2:]) | {"e5": "intfloat/e5-small-v2"}
TEXTS = [*mixed_texts(12), "", "  Ünïcode, 日本語 and 🦫\n", "Far too long. " * 200]
QUERY = "How are names bound?"
CUT = {"truncate_prompt_tokens": -1}


@pytest.fixture(scope="module")
def server():
    models = (f"{name}={source}" for name, source in MODELS.items())
    with Server(*models, "--dtype", "float32", "--kv-cache-tokens", 2048) as running:
        yield running


def post(server, path, **body):
    with urlopen(server.url + path, json.dumps(body).encode()) as response:
        return json.load(response)


def embed(server, name, texts, **fields):
    return [each.embedding for each in server.client.embeddings.create(model=name, input=texts, extra_body=fields).data]


def score(server, documents):
    return [each["score"] for each in post(server, "/v1/score", text_1=QUERY, text_2=documents, **CUT)["data"]]


def test_the_pages_pipeline_retrieves_reranks_and_answers(server, monkeypatch, capsys):
    monkeypatch.setenv("LANGSMITH_TRACING", "false")
    exec(EXAMPLE.replace("http://127.0.0.1:8000", server.url), {})
    note, answer = capsys.readouterr().out.split("\n", 1)
    assert note == "The night ferry to Skarvik leaves from pier 7." and "7" in answer
    embedded, ranked = (post(server, url.partition(":8000")[2], **json.loads(body)) for _, url, _, body in CURLS)
    assert (len(embedded["data"]), ranked["results"][0]["index"]) == (2, 1)


@pytest.mark.parametrize(("name", "prompt"), [("embedder", ""), ("e5", "passage: ")])
def test_embeddings_match_sentence_transformers_and_are_the_same_in_any_batch(server, name, prompt):
    model, fields = SentenceTransformer(MODELS[name], device="cpu"), CUT | {"instruction": prompt}
    together = embed(server, name, TEXTS, **fields)
    np.testing.assert_allclose(together, model.encode(TEXTS, prompt=prompt, batch_size=1), rtol=0, atol=1e-4)
    with ThreadPoolExecutor(4) as pool:
        assert list(pool.map(lambda text: embed(server, name, text, **fields)[0], TEXTS)) == together
    assert embed(server, name, model.tokenizer(prompt + TEXTS[0])["input_ids"]) == together[:1]
    short = model.encode(TEXTS[:2], truncate_dim=64, normalize_embeddings=True)
    np.testing.assert_allclose(embed(server, name, TEXTS[:2], dimensions=64), short, rtol=0, atol=1e-4)


def test_scores_match_sentence_transformers_and_are_the_same_in_any_batch(server):
    expected = CrossEncoder(MODELS["reranker"], device="cpu").predict([(QUERY, text) for text in TEXTS], batch_size=2)
    np.testing.assert_allclose(together := score(server, TEXTS), expected, rtol=0, atol=1e-4)
    assert [score(server, text)[0] for text in TEXTS[:4]] == together[:4]
    ranked = post(server, "/v2/rerank", query=QUERY, documents=TEXTS[:4], top_n=2)["results"]
    assert [each["relevance_score"] for each in ranked] == sorted(together[:4])[:1:-1]


def test_an_llm_gives_the_servers_bits_for_any_number_of_texts(server):
    many = [*map(str, range(130)), *TEXTS[:3]]
    with LLM(MODELS["embedder"], dtype="float32", threads=1) as llm:
        found = llm.embed(iter(many))
        assert found == embed(server, "embedder", many) and np.array(found).shape == (len(many), 384)
        assert llm.embed(np.array(found[0].prompt_token_ids))[0].embedding == found[0]
        assert llm.score(many[0], many[:2]) == pytest.approx([1, np.dot(found[0], found[1])], abs=1e-6)
        with pytest.raises(ApiError, match=r"(?s)input\[5\] has at least.*Add 128"):
            llm.embed([*many, TEXTS[-1]])
        with pytest.raises(ApiError, match="is an embedding model"):
            llm.generate("Hello")
    with LLM(MODELS["reranker"], dtype="float32", threads=1) as llm:
        scores = score(server, many)
        assert llm.score([QUERY] * len(many), many) == scores
        [best] = llm.rerank(QUERY, many, top_n=1)
        assert (best.relevance_score, best.document) == (max(scores), many[scores.index(max(scores))])


def test_a_request_outlives_its_rank_with_the_same_bits(server):
    def model():
        return next(each for each in server.status()["models"] if each["name"] == "embedder")

    expected, [rank] = embed(server, "embedder", TEXTS, **CUT), model()["replicas"][0]["ranks"]
    [process] = (each for each in server.family() if each.pid == rank["pid"])
    process.suspend()
    with ThreadPoolExecutor() as pool:
        pending = pool.submit(embed, server, "embedder", TEXTS, **CUT)
        wait_until(lambda: model()["open_requests"])
        process.kill()
        assert pending.result() == expected
