"""A checkpoint's head for multi-token prediction on the GPU. The interpreter takes one small model."""

import pytest

from mtp_heads import HEADS, Head, HeadOracle, Watched, draft_with_the_head_alone
from tests.gpu.test_families import ON_GPU, PROMPT, skip_if_unknown, write_family

SMALL = {"num_attention_heads": 2, "num_key_value_heads": 1, "vocab_size": 70}
SMALL |= {"hidden_size": 24, "intermediate_size": 24}

pytestmark = pytest.mark.filterwarnings("ignore::RuntimeWarning")  # the interpreter's numpy, on infinities


@pytest.mark.parametrize("backend", ["auto", "reference"])
@pytest.mark.parametrize("family", HEADS if ON_GPU else ["qwen3_5_text"])
def test_the_drafts_are_the_heads_own(tmp_path, gpu, family, backend, monkeypatch):
    skip_if_unknown(family)
    draft_with_the_head_alone(monkeypatch)
    model, head = write_family(tmp_path, family), Head(family, **{} if ON_GPU else SMALL)
    oracle = HeadOracle(model, head)
    limits = {"max_running": 4, "step_tokens": 97 if ON_GPU else 8}
    with Watched(head.add_to(model), gpu=gpu, backend=backend, **limits) as replica:
        answer = replica.check(oracle, PROMPT, 20 if ON_GPU else 7)
    assert answer.tokens == oracle.greedy(PROMPT, len(answer.tokens))
