"""KV blocks that leave the GPU on a side stream, and come back from host memory, the store or another replica."""

import pytest

from tests.gpu.test_families import LIMITS, ON_GPU, write_family
from tiered import Tiered, wait_for_every_copy

TOKENS = 192 if ON_GPU else 16
ASKED = {"max_tokens": 20 if ON_GPU else 1, "logprobs": 2, "seed": 1}
FLAGS = LIMITS | {"deterministic": True, "speculate": "off"}
FLAGS |= {"kv_cache_tokens": 2 * TOKENS, "max_model_len": 2 * TOKENS}
CASES = [("llama", "fp8"), ("llama", "auto"), ("llama", "int8"), ("gemma4_text", "auto"), ("deepseek_v3", "int8")]
CASES += [("glm_moe_dsa", "auto"), ("qwen3_5_text", "auto"), ("nemotron_h", "auto")]

pytestmark = pytest.mark.filterwarnings("ignore::RuntimeWarning")  # the interpreter's numpy, on infinities


@pytest.fixture(autouse=True)
def patient(monkeypatch):
    wait_for_every_copy(monkeypatch)


def prompt(number, length=TOKENS + 1):
    return [(number + 7 * i * i) % 67 for i in range(length)]


@pytest.mark.parametrize(("family", "kv_dtype"), CASES if ON_GPU else CASES[:1])
def test_blocks_come_back_from_every_tier_with_the_same_bits(tmp_path, gpu, family, kv_dtype):
    model, flags = write_family(tmp_path / "model", family), FLAGS | {"gpu": gpu, "kv_dtype": kv_dtype}
    with Tiered(model, 0.05, tmp_path, **flags) as first, Tiered(model, **flags) as second:
        cold = first.answer(prompt(0), **ASKED)
        answers = [second.answer(prompt(0), submitted={"peer": first.address}, **ASKED)]
        for number in range(1, 1 + first.spec.blocks.full * 16 // TOKENS):
            first.answer(prompt(number), max_tokens=1)
        answers.append(first.answer(prompt(0), **ASKED))
        assert first.stats("host").read_tokens == TOKENS
        first.restart()
        first.answer(prompt(60), max_tokens=1)  # writes over what the GPU's memory still had
        answers.append(first.answer(prompt(0), **ASKED))
        assert first.stats("store").read_tokens == TOKENS
    assert [(answer, answer.cached_tokens) for answer in answers] == [(cold, TOKENS)] * 3


@pytest.mark.skipif(not ON_GPU, reason="only a real GPU runs copies beside its steps")
@pytest.mark.parametrize("family", ["llama", "qwen3_5_text"])
def test_copies_beside_steps_in_flight_change_no_bit(tmp_path, gpu, family):
    prompts = [prompt(number % 6, 70 + 16 * (number % 7)) for number in range(60)]
    with Tiered(write_family(tmp_path / "model", family), 0.05, tmp_path, gpu=gpu, **FLAGS) as replica:
        expected = [replica.answer(each, cache_salt=str(at), **ASKED) for at, each in enumerate(prompts)]
        answers = [replica.submit(each, submitted={"request": at}, **ASKED) for at, each in enumerate(prompts)]
        replica.finish()
        assert answers == expected
        assert replica.stats("host").read_tokens + replica.stats("store").read_tokens > 0
