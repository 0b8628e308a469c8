"""`LLM` as a class for Ray Data's `map_batches`, and the example that uses it."""

import json
import os
import secrets
import subprocess
import sys
from pathlib import Path

import numpy as np
import pytest

from shardline import LLM, ApiError
from shardline_cluster.connection import private_environment, temporary_folder
from tiny import write_servable_model

EXAMPLE = Path(__file__).parents[2] / "examples/ray_data.py"
GREEDY = {"max_tokens": 4, "temperature": 0}


@pytest.fixture(scope="module")
def model(tmp_path_factory):
    return write_servable_model(tmp_path_factory.mktemp("model"))


@pytest.fixture(scope="module")
def llm(model):
    with LLM(model, threads=1, max_model_len=128) as llm:
        yield llm


def test_a_bad_row_gets_an_error_and_a_bad_field_raises(llm):
    prompts = np.array(["b", "far too long " * 99, "a", None, "c"], object)
    got = llm({"id": np.arange(5), "prompt": prompts}, n=2, **GREEDY)
    assert got["id"].tolist() == [0, 0, 1, 2, 2, 3, 4, 4]
    assert [bool(each) for each in got["error"]] == [each in (1, 3) for each in got["id"]]
    expected = llm.generate(["b", "a", "c"], n=2, **GREEDY)
    assert [each.tolist() for each in got["generated_tokens"] if len(each)] == [each.token_ids for each in expected]
    assert (
        llm({"ids": np.array([[5, 6, 7]])}, "ids", **GREEDY)["generated_text"]
        == llm.generate([5, 6, 7], **GREEDY)[0].text
    )
    with pytest.raises(ApiError, match="temperature"):
        llm({"prompt": prompts}, temperature=-1)
    with pytest.raises(ApiError, match="no column named messages or prompt"):
        llm({"question": prompts})


def test_an_embedder_adds_a_column_of_vectors(model):
    with LLM(model, task="embed", threads=1) as llm:
        got = llm({"text": np.array(["dog", "cat"])}, dimensions=8)
        assert np.stack(got["embedding"]).tolist() == llm.embed(["dog", "cat"], dimensions=8)


def test_the_example_answers_every_row_on_two_actors(llm, model, tmp_path):
    questions = [f"What is {n} + {n}?" for n in range(24)]
    (source := tmp_path / "in.jsonl").write_text("".join(json.dumps({"question": x}) + "\n" for x in questions))
    flags = [source, tmp_path / "out", "--model", model, "--replicas", "2", "--batch-size", "5"]
    with temporary_folder() as folder:
        env = os.environ | private_environment(Path(folder)) | {"RAY_ADDRESS": "local"}
        env |= {"RAY_AUTH_MODE": "token", "RAY_AUTH_TOKEN": secrets.token_hex(32)}
        env |= {"RAY_OVERRIDE_RESOURCES": '{"CPU": 2}'}  # the two actors take every core
        done = subprocess.run([sys.executable, EXAMPLE, *flags], env=env, capture_output=True, text=True, timeout=400)
    assert done.returncode == 0, done.stderr
    rows = [json.loads(each) for file in (tmp_path / "out").iterdir() for each in file.read_text().splitlines()]
    expected = llm.chat([[{"role": "user", "content": each}] for each in questions], max_tokens=32, temperature=0)
    assert sorted((each["question"], each["generated_text"], each["error"]) for each in rows) == sorted(
        (question, result.text, "") for question, result in zip(questions, expected, strict=True)
    )
