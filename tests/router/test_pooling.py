"""The routes for embeddings, reranking and scores, in front of scripted replicas."""

import asyncio
import base64
import json
import re
from pathlib import Path

import cohere
import httpx
import numpy as np
import pytest

from rig import OPTIONS, join, serving, status
from shardline_core.messages import Cancel, Output, Pool
from shardline_core.served import Pooling
from shardline_router.protocols.pooling.schema import EmbeddingBody, RerankBody, ScoreBody

KEY = {"Authorization": f"Bearer {OPTIONS.api_key}"}
THE, CAT = 1195, 9786
EMBED, RERANK, SCORE = "/v1/embeddings", "/v1/rerank", "/v1/score"
PAIR = {"query": "the", "documents": ["cat"]}


@pytest.fixture
def pooling(served, cluster_state):
    """Runs a scenario against a router whose first model embeds. It also has "reranker", "chat" and "asleep"."""
    embedder = served(pooling=Pooling(task="embed", dimensions=2, prompts={"query": "ask "}))

    async def main(scenario, options):
        async with asyncio.timeout(60), serving(embedder, cluster_state, "ready", **options) as rig:
            reranker = served(pooling=Pooling(task="rerank", dimensions=1))
            rig.reranker = (await rig.add_model("reranker", reranker, max_queue=8)).replica
            await rig.add_model("chat", served())
            rig.asleep = await rig.add_model("asleep", embedder, on_demand=True)
            await scenario(rig)

    return lambda scenario, **options: asyncio.run(main(scenario, {"max_queue": 256} | options))


def post(rig, path, headers=KEY, **body):
    async def send():
        async with rig.http.post(path, json=body, headers=headers) as response:
            return response.status, await response.json()

    return asyncio.create_task(send())


def finish(replica, submits, vectors):
    """Answers in reverse, since a replica keeps no order."""
    pairs = list(zip(submits, vectors, strict=True))[::-1]
    replica.send(*(Output(each.id, finish="stop", vector=np.array(x, "<f4").tobytes()) for each, x in pairs))


async def answer(replica, *vectors):
    finish(replica, submits := await replica.take(len(vectors)), vectors)
    return submits


def test_every_form_of_input_is_embedded_in_order_as_floats_or_base64(pooling):
    async def scenario(rig):
        for given, prompts in [
            ("the", [[THE]]),
            (["the", "cat"], [[THE], [CAT]]),
            ([THE, CAT], [[THE, CAT]]),
            ([[THE], [CAT, CAT]], [[THE], [CAT, CAT]]),
        ]:
            vectors = [[0.5, -index] for index in range(len(prompts))]
            pending = asyncio.create_task(rig.client.embeddings.create(model="org/model", input=given, dimensions=2))
            submits, reply = await answer(rig.replica, *vectors), await pending
            assert [(each.prompt, each.pool) for each in submits] == [(each, Pool(dimensions=2)) for each in prompts]
            assert [(each.index, each.embedding) for each in reply.data] == list(enumerate(vectors))
            assert reply.usage.prompt_tokens == reply.usage.total_tokens == sum(map(len, prompts))
        tenth = np.array([0.1, 1], "<f4")
        for form, written in ("float", tenth.tolist()), ("base64", base64.b64encode(tenth).decode()):
            pending = post(rig, EMBED, input="the", encoding_format=form)
            await answer(rig.replica, tenth)
            _, reply = await pending
            assert reply["data"] == [{"object": "embedding", "index": 0, "embedding": written}]
            assert (reply["object"], reply["model"]) == ("list", "org/model")

    pooling(scenario)


@pytest.mark.parametrize("path", [RERANK, "/rerank", "/v2/rerank"])
def test_documents_are_ranked_best_first_and_come_back_as_they_were_sent(pooling, path):
    async def scenario(rig):
        documents = ["cat", {"text": "the", "id": 7}, "cat cat", "the the"]
        pending = post(rig, path, query="the", documents=documents, top_n=3)
        submits = await answer(rig.reranker, [0.25], [0.75], [0.25], [0.125])
        assert [each.prompt for each in submits[:2]] == [[THE, CAT], [THE, THE]]
        _, reply = await pending
        assert reply["results"] == [
            {"index": 1, "relevance_score": 0.75, "document": documents[1]},
            {"index": 0, "relevance_score": 0.25, "document": {"text": "cat"}},
            {"index": 2, "relevance_score": 0.25, "document": {"text": "cat cat"}},
        ]
        assert (reply["model"], reply["usage"]["total_tokens"]) == ("reranker", 10)
        pending = post(rig, path, **PAIR, top_n=99, return_documents=False, use_activation=False)
        assert (await answer(rig.reranker, [-3]))[0].pool == Pool(activation=False)
        assert (await pending)[1]["results"] == [{"index": 0, "relevance_score": -3}]
        assert (await post(rig, path, query="the"))[1]["error"]["param"] == "documents"

    pooling(scenario)


def test_both_of_coheres_clients_rerank(pooling, byte_level):
    async def scenario(rig):
        async with httpx.AsyncClient() as http:
            options = {"api_key": OPTIONS.api_key, "base_url": rig.url, "httpx_client": http}
            asked = {"model": "reranker", "query": "the", "top_n": 1}
            new = cohere.AsyncClientV2(**options).rerank(
                **asked, documents=["cat", "cat " * 999], max_tokens_per_doc=4096
            )
            reply, submits = await asyncio.gather(new, answer(rig.reranker, [0.25], [0.5]))
            assert [(each.index, each.relevance_score) for each in reply.results] == [(1, 0.5)]
            assert len(submits[1].prompt) == 256
            documents = [{"text": "cat", "title": "Pets", "url": "x"}]
            old = cohere.AsyncClient(**options).rerank(**asked, documents=documents, rank_fields=["title", "text"])
            reply, [submit] = await asyncio.gather(old, answer(rig.reranker, [0.5]))
            assert byte_level.vocabulary.spell(submit.prompt[1:]).text == "title: Pets\ntext: cat"
            assert reply.results[0].document.text == "cat"

    pooling(scenario)


def test_a_score_is_a_rerankers_or_the_cosine_of_two_embeddings(pooling):
    async def scenario(rig):
        for body, prompts in [
            ({"text_1": "the", "text_2": ["cat", "the"]}, [[THE, CAT], [THE, THE]]),
            ({"queries": ["the", "cat"], "documents": ["cat", "the"]}, [[THE, CAT], [CAT, THE]]),
        ]:
            pending = post(rig, SCORE, **body)
            assert [each.prompt for each in await answer(rig.reranker, [0.25], [0.5])] == prompts
            assert [(each["index"], each["score"]) for each in (await pending)[1]["data"]] == [(0, 0.25), (1, 0.5)]
        pending = post(rig, "/score", model="org/model", text_1="the", text_2=["cat", "the"])
        assert all(each.pool.normalize for each in await answer(rig.replica, [1, 0], [0.5, 0.75], [1, 0]))
        assert [each["score"] for each in (await pending)[1]["data"]] == [0.5, 1]

    pooling(scenario)


BAD = [
    (EMBED, {}, "input", "required"),
    (EMBED, {"input": []}, "input", "length"),
    (EMBED, {"input": [[]]}, "input[0]", "no tokens"),
    (EMBED, {"input": ["a", 1]}, "input", "only strings"),
    (EMBED, {"input": [True]}, "input[0]", "expected"),
    (EMBED, {"input": ["a"] * 2049}, "input", "limit is 2048"),
    (EMBED, {"input": [[1], [99_999]]}, "input[1]", "check_embedding_ctx_length"),
    (EMBED, {"input": [-1]}, "input", "ids are 0 to 49151"),
    (EMBED, {"input": ["a", "a " * 999]}, "input[1]", "context length is 256"),
    (EMBED, {"input": "a", "dimensions": 3}, "dimensions", "at most 2"),
    (EMBED, {"input": "a", "dimensions": 0}, "dimensions", ">= 1"),
    (EMBED, {"input": "a", "output_dimension": 1}, "output_dimension", "mean dimensions"),
    (EMBED, {"input": "a", "encoding_format": "int8"}, "encoding_format", "base64, float"),
    (EMBED, {"input": "a", "embed_dtype": "float16"}, "embed_dtype", "not supported"),
    (EMBED, {"input": "a", "truncate_prompt_tokens": 0}, "truncate_prompt_tokens", "got 0"),
    (EMBED, {"input": "a", "truncate_prompt_tokens": 257}, "truncate_prompt_tokens", "at most 256"),
    (EMBED, {"input": "a", "prompt_name": "nope"}, "prompt_name", "its prompts are 'query'"),
    (EMBED, {"input": [1], "prompt_name": "query"}, "prompt_name", "needs text"),
    (EMBED, {"input": "a", "prompt_name": "query", "instruction": "b"}, "instruction", "either"),
    (EMBED, {"input": "a " * 999, "model": "asleep"}, "input", "context length is 256"),
    (EMBED, {"input": "a", "model": "chat"}, "model", "'chat' generates text.*/v1/chat/completions"),
    (EMBED, {"input": "a", "model": "reranker"}, "model", "/v1/rerank"),
    (RERANK, PAIR | {"model": "asleep"}, "model", "/v1/embeddings"),
    (RERANK, PAIR | {"documents": []}, "documents", "length"),
    (RERANK, PAIR | {"documents": [{"title": "a"}]}, "documents[0]", "rank_fields"),
    (RERANK, PAIR | {"documents": [{"title": "a"}], "rank_fields": ["b"]}, "documents[0]", "none of"),
    (RERANK, PAIR | {"documents": ["a", "a " * 999]}, "documents[1]", "and its query"),
    (RERANK, PAIR | {"top_n": -1}, "top_n", ">= 0"),
    (SCORE, {"text_1": "a"}, "text_2", "required"),
    (SCORE, {"text_1": ["a", "b"], "text_2": ["a"] * 3}, "text_1", "2 queries for 3"),
    (SCORE, {"text_1": "a", "queries": "a", "text_2": "a"}, "queries", "another name"),
    (SCORE, {"text_1": "a", "text_2": "a", "model": "chat"}, "model", "cannot rerank"),
    ("/v1/completions", {"prompt": "a", "model": "asleep"}, "model", "cannot generate.*/v1/embeddings"),
    ("/v1/responses", {"input": "a", "model": "reranker"}, "model", "cannot generate"),
]


def test_a_bad_request_names_its_fault_and_starts_nothing(pooling):
    async def scenario(rig):
        for path, body, param, words in BAD:
            code, reply = await post(rig, path, **body)
            assert (code, reply["error"]["param"]) == (400, param), reply
            assert re.search(words, reply["error"]["message"]), reply
        assert (await post(rig, EMBED, input="a", model="nope"))[0] == 404
        assert (await post(rig, EMBED, {}, input="a"))[0] == 401
        assert rig.replica.commands.empty() and rig.reranker.commands.empty() and rig.asleep.controller.demands.empty()

    pooling(scenario)


def test_the_most_texts_fit_a_smaller_queue_and_leave_room_until_it_is_full(pooling):
    async def scenario(rig):
        large, vectors = post(rig, EMBED, input=["cat"] * 2048), [[index, 0] for index in range(2048)]
        submits = await rig.replica.take(2048)
        small = post(rig, EMBED, input="the")
        await answer(rig.replica, [1, 2])
        assert (await small)[0] == 200
        assert (await post(rig, EMBED, input=["cat"] * 2048))[1]["error"]["code"] == "overloaded"
        finish(rig.replica, submits, vectors)
        assert [each["embedding"] for each in (await large)[1]["data"]] == vectors
        assert rig.fleet.places.sequences.total == 0

    pooling(scenario, max_queue=40)


def test_only_unfinished_texts_fail_over_and_each_token_is_counted_once(pooling, tmp_path):
    async def scenario(rig):
        pending = post(rig, EMBED, {"x-api-key": "sk-a"}, input=["the", "cat", "cat cat"])
        first = await rig.replica.take(3)
        other = await join(rig)
        finish(rig.replica, first[:1], [[0, 0]])
        await status(rig)
        rig.publish(rig.replica.state("failed"), other.state())
        second = await answer(other, [1, 1], [2, 2])
        assert [(each.prompt, each.pool, each.key) for each in second] == [(e.prompt, e.pool, "a") for e in first[1:]]
        assert [each["embedding"][0] for each in (await pending)[1]["data"]] == [0, 1, 2]
        async with rig.http.get("/metrics", headers=KEY) as response:
            metrics = await response.text()
        assert re.search(r'prompt_tokens_total\{[^}]*key="a"[^}]*\} 4\b', metrics), metrics
        assert re.search(r'requests_total\{[^}]*route="/v1/embeddings"[^}]*\} 1\b', metrics)
        assert (await post(rig, EMBED, {"x-api-key": "sk-a"}, input="the"))[1]["error"]["code"] == "rate_limit_exceeded"

    (file := tmp_path / "keys").write_text(json.dumps({"keys": [{"name": "a", "key": "sk-a", "tokens_per_minute": 2}]}))
    pooling(scenario, api_keys_file=str(file))


def test_a_failed_text_or_a_client_that_leaves_frees_the_other_texts(pooling):
    async def scenario(rig):
        pending = post(rig, EMBED, input=["the", "cat"])
        first, second = await rig.replica.take(2)
        rig.replica.send(Output(second.id, finish="error", error="it is NaN"))
        code, reply = await pending
        assert (code, reply["error"]["message"]) == (500, "Input 1 failed: it is NaN")
        assert await rig.replica.commands.get() == Cancel(first.id)
        pending = post(rig, EMBED, input=["the", "cat"])
        submits = await rig.replica.take(2)
        pending.cancel()
        assert await rig.replica.take(2) == [Cancel(each.id) for each in submits]
        assert rig.fleet.places.sequences.total == 0

    pooling(scenario)


def test_the_docs_name_every_parameter():
    text = (Path(__file__).parents[2] / "docs/embeddings.md").read_text()
    names = {
        name for each in (EmbeddingBody, RerankBody, ScoreBody) for name in (*each.__struct_fields__, *each.ignored)
    }
    assert {name for name in names if f"`{name}`" not in text} == set()
