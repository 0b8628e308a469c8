"""Whole models with an 8-bit KV cache on the GPU, against transformers with none."""

import pytest
import torch

from replicas import LocalReplica, make_spec
from tests.gpu.test_families import LIMITS, ON_GPU, PROMPT, write_family
from tiny import Oracle

MOST_ERROR = {"int8": 0.03, "fp8": 0.15}  # the mean, of a logprob
CASES = [("llama", {}), ("llama", {"backend": "reference"}), ("starcoder2", {})]
if ON_GPU:
    CASES += [("gemma4_text", {}), ("deepseek_v3", {}), ("qwen3_5_text", {})]

pytestmark = pytest.mark.filterwarnings("ignore::RuntimeWarning")  # the interpreter's numpy, on infinities


@pytest.mark.parametrize("kv_dtype", MOST_ERROR if ON_GPU else ["fp8"])
@pytest.mark.parametrize(("family", "flags"), CASES, ids=str)
def test_logprobs_change_a_little_in_prefill_and_in_graphs(tmp_path, gpu, family, flags, kv_dtype, record_property):
    model = write_family(tmp_path, family)
    with LocalReplica(None, make_spec(model, gpu=gpu, kv_dtype=kv_dtype, **LIMITS | flags)) as replica:
        answer = replica.answer(PROMPT, max_tokens=30 if ON_GPU else 2, score_prompt=True, logprobs=0)
        assert replica.runners[0].kv_bytes <= replica.runners[
            0
        ].budget.kv_bytes + replica.spec.weights.least_cache_bytes(0)
    ours = torch.tensor([entry.chosen for entry in answer.prompt_logprobs + answer.logprobs])
    errors = (ours - torch.tensor(Oracle(model).logprobs(PROMPT + answer.tokens))).abs()
    record_property("mean_error", float(errors.mean()))
    assert 1e-4 < errors.mean() < MOST_ERROR[kv_dtype]
    assert errors[len(PROMPT) :].mean() < 2 * MOST_ERROR[kv_dtype]
