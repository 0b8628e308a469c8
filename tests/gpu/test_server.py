"""`shardline serve` on a real GPU, changed and broken while it streams. tests/e2e runs it on stand-ins."""

import signal
from concurrent.futures import ThreadPoolExecutor

import pytest
import torch

from saving import write_byte_tokenizer
from tiny import Oracle, write_model

if not torch.cuda.is_available():
    pytest.skip("it needs a GPU", allow_module_level=True)
serving = pytest.importorskip("serving", reason="it needs Shardline installed, with its dev extra")

SIZES = {"hidden_size": 256, "intermediate_size": 512, "head_dim": 64, "max_position_embeddings": 8192}
SIZES |= {"num_attention_heads": 4, "num_key_value_heads": 2, "vocab_size": 256, "initializer_range": 0.05}
FLAGS = ["--dtype", "float16", "--deterministic", "--max-running", 8, "--step-tokens", 256, "--kv-cache-tokens", 65_536]
PROMPTS = [[(7 * i * i + user) % 256 for i in range(40 + 100 * user)] for user in range(6)]


@pytest.fixture(scope="module")
def model(tmp_path_factory):
    write_byte_tokenizer(folder := write_model(tmp_path_factory.mktemp("model"), **SIZES))
    return folder


def ask(server, prompt, tokens=30, halfway=lambda: None):
    """Returns the answer's tokens and their logprobs."""
    asked = {
        "max_tokens": tokens,
        "seed": 1,
        "logprobs": 0,
        "extra_body": {"ignore_eos": True, "return_token_ids": True},
    }
    ids, logprobs = [], []
    for chunk in server.client.completions.create(model=server.model, prompt=prompt, stream=True, **asked):
        ids += chunk.choices[0].token_ids
        logprobs += chunk.choices[0].logprobs.token_logprobs
        if len(ids) > 10 and halfway:
            halfway, _ = None, halfway()
    assert len(ids) == tokens
    return ids, logprobs


def test_it_keeps_its_bits_through_company_a_crash_a_quantize_and_a_sleep(model, gpu, record_property):
    oracle = Oracle(model)
    with serving.Server(model, *FLAGS, fresh=True, fork_ranks=False) as server, ThreadPoolExecutor(6) as pool:
        assert server.status()["replicas"][0]["backend"] == "cuda"
        alone = [ask(server, prompt) for prompt in PROMPTS]
        for prompt, (ids, logprobs) in zip(PROMPTS, alone, strict=True):
            assert logprobs == pytest.approx(oracle.logprobs(prompt + ids)[-len(ids) :], abs=0.02)
        assert list(pool.map(lambda prompt: ask(server, prompt), PROMPTS)) == alone

        [rank] = server.ranks()
        assert ask(server, PROMPTS[0], 6000, lambda: rank.send_signal(signal.SIGKILL)) == ask(server, PROMPTS[0], 6000)
        assert server.ranks() != [rank]

        server.admin.quantize("int8")
        ids, logprobs = ask(server, PROMPTS[1])
        assert logprobs != alone[1][1]
        assert logprobs == pytest.approx(oracle.logprobs(PROMPTS[1] + ids)[-len(ids) :], abs=0.1)
        server.admin.rollback()
        server.admin.sleep()
        server.admin.wake()
        assert ask(server, PROMPTS[1]) == alone[1]
        record_property("log", server.log)
