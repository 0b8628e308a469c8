"""Logprobs after temperature, against transformers' own logits processors."""

import pytest
import torch
import transformers

from shardline import LLM
from tiny import write_servable_model

PROMPT = [300, 301, 302] * 6  # which repeats, so that there are drafts


@pytest.fixture(scope="module")
def folder(tmp_path_factory):
    return write_servable_model(tmp_path_factory.mktemp("tiny"))


@pytest.fixture(scope="module")
def llm(folder):
    with LLM(folder, dtype="float32", logprobs_mode="processed_logprobs") as loaded:
        yield loaded


@pytest.mark.parametrize(
    ("fields", "processors"),
    [
        ({"temperature": 0.6}, [transformers.TemperatureLogitsWarper(0.6)]),
        ({"temperature": 0.6, "logprobs_mode": "raw_logprobs"}, []),
        (
            {"temperature": 0, "top_k": 3, "repetition_penalty": 0.5},
            [transformers.RepetitionPenaltyLogitsProcessor(0.5)],
        ),
        (
            {"temperature": 0.1, "min_p": 0.01, "top_k": 40, "top_p": 0.8},
            [
                transformers.TemperatureLogitsWarper(0.1),
                transformers.MinPLogitsWarper(0.01),
                transformers.TopKLogitsWarper(40),
                transformers.TopPLogitsWarper(0.8),
            ],
        ),
        (
            {"allowed_token_ids": [300, 301, 302]},
            [transformers.PrefixConstrainedLogitsProcessor(lambda *_: PROMPT[:3], 1)],
        ),
    ],
)
def test_logprobs_are_those_that_each_token_was_drawn_with(llm, folder, fields, processors):
    asked = {"max_tokens": 12, "logprobs": 5, "prompt_logprobs": 0, "seed": 1, "ignore_eos": True} | fields
    [result] = llm.generate(PROMPT, **asked)
    ids = torch.tensor([PROMPT + result.token_ids])
    logits = transformers.AutoModelForCausalLM.from_pretrained(folder, dtype=torch.float32)(ids).logits.detach()
    for end, (token, logprob, top) in enumerate(
        zip(result.token_ids, result.logprobs, result.top_logprobs, strict=True), len(PROMPT)
    ):
        [table] = transformers.LogitsProcessorList(processors)(ids[:, :end], logits[:, end - 1].clone()).log_softmax(-1)
        likeliest = {id: table[id].item() for id in table.topk(5).indices.tolist() if table[id].isfinite()}
        assert (logprob, top) == (pytest.approx(table[token].item(), abs=1e-4), pytest.approx(likeliest, abs=1e-4))

    [raw] = llm.generate(PROMPT, **asked | {"logprobs_mode": "raw_logprobs"})
    assert (raw.token_ids, raw.prompt_logprobs) == (result.token_ids, result.prompt_logprobs)
    assert llm.generate([[5, 6], PROMPT, [7] * 40], **asked)[1].logprobs == result.logprobs
