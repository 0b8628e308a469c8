"""One server with a chat model, an on-demand one, an embedder and a reranker, used as an operator would use it."""

import json
import math
import urllib.request

import openai
import pytest

from other_models import EMBEDDER
from serving import Server, shardline
from shardline import ClientError, OperationError
from tiny import write_servable_model
from traffic import Traffic

RERANKER = "cross-encoder/ms-marco-MiniLM-L6-v2"
QUESTION = "What is the capital of France?"
PASSAGES = ["Bananas are yellow.", "Paris is the capital of France.", "Rust has no garbage collector."]
CONFIG = """\
kv-cache-tokens: 1024
models:
  - name: embedder
    source: {embedder}
  - name: chat
    source: {chat}
    served-model-name: gpt
  - name: org/spare
    source: {spare}
    replicas: 0:1
    quantize: int8
"""


@pytest.fixture(scope="module")
def several(tiny_model, tmp_path_factory):
    folder = tmp_path_factory.mktemp("several")
    spare = write_servable_model(folder / "spare", hidden_size=96)
    (folder / "models.yaml").write_text(CONFIG.format(embedder=EMBEDDER, chat=tiny_model, spare=spare))
    with Server(f"--config={folder}/models.yaml") as server:
        server.model = "chat"
        yield server


def run(server, *arguments, code=0, **options):
    result = shardline(*arguments, "--url", server.url, env=server.env, **options)
    assert result.returncode == code, result.stderr
    return result.stderr if code else result.stdout


def table(server):
    """The words of each row of `admin models`, by name."""
    return {name: rest for name, *rest in map(str.split, run(server, "admin", "models").splitlines()[1:])}


def test_each_model_has_its_own_settings_and_one_on_demand_starts_with_its_first_request(several):
    rows = table(several)
    assert list(rows) == ["embedder", "chat", "org/spare"]
    assert [row[:2] for row in rows.values()] == [["embed", "serving"], ["generate", "serving"], ["generate", "idle"]]
    assert rows["org/spare"][2:7] == ["0", "of", "0:1", "-", "int8"]

    said = ["chat", "Hello", "--temperature", 0, "--max-tokens", 8]
    assert run(several, *said) == run(several, *said, "--model", "gpt") != run(several, *said, "--model", "org/spare")
    assert table(several)["org/spare"][1:3] == ["serving", "1"]
    assert "org/spare" in run(several, *said, "--model", "nothing", code=1)


def test_a_change_is_for_one_model_and_leaves_the_others_alone(several):
    def versions():
        return {each["name"]: each["version"] for each in several.admin.models()}

    before = versions()
    with Traffic(several) as traffic:
        run(several, "admin", "--model", "embedder", "quantize", "int8")
        assert [name for name, version in versions().items() if version != before[name]] == ["embedder"]
        run(several, "admin", "rollback")  # the first model's
        run(several, "admin", "sleep", "--model", "org/spare")
        assert table(several)["org/spare"][1] == "asleep"
        several.admin.wake(model="org/spare")
    assert versions() == before and list(traffic.answers) == [before["chat"]]
    assert json.loads(run(several, "admin", "status", "--model", "gpt"))["model"] == "chat"
    listed = run(several, "admin", "operations", "--model", "org/spare")
    assert "org/spare  sleep" in listed and "quantize" not in listed
    assert "does not exist" in run(several, "admin", "flush-cache", "--model", "nothing", code=1)


def test_a_reranker_is_added_and_removed_while_the_others_serve(several):
    with Traffic(several):
        assert run(several, "admin", "add-model", f"reranker={RERANKER}").startswith("Added reranker")
        question, *passages = several.client.embeddings.create(model="embedder", input=[QUESTION, *PASSAGES]).data
        nearness = [math.dist(question.embedding, each.embedding) for each in passages]
        body = json.dumps({"model": "reranker", "query": QUESTION, "documents": PASSAGES, "top_n": 1}).encode()
        request = urllib.request.Request(f"{several.url}/v1/rerank", body, {"Content-Type": "application/json"})
        with urllib.request.urlopen(request) as response:
            assert [each["index"] for each in json.load(response)["results"]] == [nearness.index(min(nearness))] == [1]
        assert run(several, "admin", "remove-model", "reranker").startswith("Removed reranker")
    with pytest.raises(openai.NotFoundError):
        several.client.embeddings.create(model="reranker", input="a")


def test_an_added_model_takes_flags_and_paths_as_serve_does(several, tiny_model):
    flags = ["--replicas", "0:1", "--max-model-len", "128", "--served-model-name", "alias"]
    run(several, "admin", "add-model", "local", f"./{tiny_model.name}", *flags, cwd=tiny_model.parent)
    added = several.admin.status("alias")
    assert [added[name] for name in ("name", "status", "max_model_len", "kv_cache_tokens")] == [
        "local",
        "idle",
        128,
        1024,
    ]
    several.admin.remove_model("local")


def test_a_model_that_cannot_be_added_changes_nothing(several, tiny_model):
    before = list(table(several))
    with pytest.raises(ClientError, match="gpt"):
        several.admin.add_model("gpt", tiny_model)
    with pytest.raises(OperationError, match="nothing"):
        several.admin.add_model("new", tiny_model / "nothing")
    assert "Invalid replicas" in run(several, "admin", "add-model", "new", tiny_model, "--replicas", "2:1", code=1)
    assert "Name one model" in run(several, "admin", "remove-model", code=2)
    assert list(table(several)) == before


def test_bench_measures_the_named_model_or_the_first_that_generates(several):
    sizes = ["bench", "--input-len", 4, "--output-len", 2, "--runs", 1, "--json"]
    for flags, name in (([], "chat"), (["--model", "gpt"], "gpt")):
        assert json.loads(run(several, *sizes, *flags))["results"][0]["model"] == name
