"""`shardline eval` and lm-evaluation-harness's requests, through the router and a real engine, against transformers."""

import asyncio
import json
import math
from contextlib import asynccontextmanager

import pytest
import torch
from click.testing import CliRunner
from transformers import AutoModelForCausalLM

from replicas import LocalReplica
from rig import OPTIONS
from shardline.eval.command import evaluate
from shardline_core.errors import SetupError
from tiny import write_servable_model

TEXT = "The café by the river opens at seven.\nIts owner bakes the bread herself, and sells out by noon. " * 3


@pytest.fixture(scope="module")
def folder(tmp_path_factory):
    return write_servable_model(tmp_path_factory.mktemp("scored"), initializer_range=0.5)


@pytest.fixture(scope="module")
def exact(folder):
    """The logprobs of every token, after each of a prompt's."""
    model = AutoModelForCausalLM.from_pretrained(folder, dtype=torch.float32).requires_grad_(False)
    return lambda tokens: model(torch.tensor([tokens])).logits[0].log_softmax(-1)


@pytest.fixture(scope="module")
def replica(folder):
    return LocalReplica(folder, dtype="float32")


@asynccontextmanager
async def engine_behind(rig, replica):
    async def relay():
        while True:
            replica.engine.handle(await rig.replica.commands.get())
            while not replica.engine.idle:
                rig.replica.send(*replica.engine.step().outputs)

    task = asyncio.create_task(relay())
    yield
    task.cancel()


async def shardline_eval(rig, *arguments):
    flags = ["--url", rig.url, "--api-key", OPTIONS.api_key, "--concurrency", 2, "--json", *arguments]
    result = await asyncio.to_thread(CliRunner().invoke, evaluate, list(map(str, flags)), catch_exceptions=False)
    return json.loads(result.stdout)


def test_perplexity_is_that_of_transformers_and_a_saved_run_shows_what_quantizing_cost(
    run, folder, replica, exact, byte_level, tmp_path
):
    (text := tmp_path / "text.txt").write_bytes(TEXT.replace("\n", "\r\n").encode("utf-8-sig"))
    tokens, saved = byte_level.encode(TEXT, False), tmp_path / "run.json"
    windows = [tokens[start : start + 32] for start in range(0, len(tokens), 32)]
    losses = [-exact(window)[place, token] for window in windows for place, token in enumerate(window[1:])]

    async def scenario(rig):
        async with engine_behind(rig, replica):
            whole = await shardline_eval(rig, text, "--window", 32, "--save", saved)
            same = await shardline_eval(rig, text, "--baseline", saved, "--limit", 1)
            with pytest.raises(SetupError, match="made with --window 32"):
                await shardline_eval(rig, text, "--baseline", saved, "--window", 16)
        async with engine_behind(rig, LocalReplica(folder, dtype="float32", quantize="int4-32")):
            rounded = await shardline_eval(rig, text, "--baseline", saved)
        assert whole["perplexity"] == pytest.approx(math.exp(sum(losses) / len(losses)), rel=1e-3)
        assert (whole["tokens"], whole["windows"]) == (len(losses), len(windows))
        assert (same["tokens"], same["difference"], same["top1_agreement"], same["kl"]) == (31, 0, 1, 0)
        assert rounded["baseline"]["perplexity"] == whole["perplexity"]
        assert rounded["difference"] == pytest.approx(rounded["perplexity"] - whole["perplexity"])
        assert rounded["kl"] > 0.01 and 0 < rounded["top1_agreement"] < 1

    run(scenario)


def test_the_letter_is_the_one_that_transformers_favours_however_unlikely(run, replica, exact, byte_level, tmp_path):
    letters, rows = [byte_level.encode(f" {letter}", False)[0] for letter in "ABC"], []
    for number in range(4):
        prompt = f"The following are multiple choice questions (with answers) about odd jobs.\n\nWhy {number}?\n"
        favoured = exact(byte_level.encode(prompt + "A. x\nB. y\nC. z\nAnswer:", False))[-1, letters].argmax()
        rows.append(f"Why {number}?,x,y,z,{'ABC'[int(favoured) - (number == 0)]}\n")
    (path := tmp_path / "odd_jobs_test.csv").write_text("".join(rows))

    async def scenario(rig):
        async with engine_behind(rig, replica):
            found = await shardline_eval(rig, path)
            (long := path.with_name("long.csv")).write_text("Why?,x,y,A\n\n" + "so " * 9000 + ",x,y,B\n")
            with pytest.raises(SetupError, match=r"long.csv, line 3: .* context"):
                await shardline_eval(rig, long)
        assert (found["correct"], found["questions"], found["unanswered"]) == (3, 4, 0)

    run(scenario)


def test_the_requests_of_lm_evaluation_harness_are_answered_as_it_reads_them(run, replica, exact):
    """Those of its local-completions model, in version 0.4.13."""
    prompts, common = [[504, 3575, 282, 4649], [0, 314, 7042]], {"model": "org/model", "temperature": 0, "seed": 1234}

    async def scenario(rig):
        async with engine_behind(rig, replica):
            scored = await rig.client.completions.create(prompt=prompts, max_tokens=1, logprobs=1, echo=True, **common)
            stop = ["\n", "<|im_end|>"]
            written = await rig.client.completions.create(prompt=prompts, max_tokens=2, stop=stop, **common)
        for prompt, choice, reply in zip(prompts, scored.choices, written.choices, strict=True):
            table, found = exact(prompt)[:-1], choice.logprobs
            assert found.token_logprobs[1:-1] == pytest.approx(table[range(len(table)), prompt[1:]].tolist(), abs=2e-3)
            best = [max(top.values()) for top in found.top_logprobs[1:-1]]
            assert best == pytest.approx(table.amax(-1).tolist(), abs=2e-3)
            assert reply.text.startswith(found.tokens[-1]) and reply.index == choice.index

    run(scenario)
