"""A whole server on the GPU path, with stand-ins for the GPUs: Triton's interpreter, and gloo for NCCL."""

import openai
import pytest

from serving import Server, shardline
from shardline import OperationError
from tiny import Oracle, write_model
from updates import Trainer

PROMPT = list(range(20, 40))
EMULATED = {"SHARDLINE_EMULATED_GPUS": "2"}


@pytest.fixture(scope="module")
def model(tmp_path_factory):
    return write_model(tmp_path_factory.mktemp("small"), num_hidden_layers=1)


def test_a_server_on_gpus_answers_sleeps_and_reshards_with_none_to_spare(model, tiny_model, tmp_path):
    flags = ["--tokenizer", tiny_model, "--tp", 2, "--max-running", 2, "--step-tokens", 32, "--kv-cache-tokens", 256]
    oracle = Oracle(model)
    expected = oracle.logprobs(PROMPT + oracle.greedy(PROMPT, 3))[-3:]
    with Server(model, *flags, env=EMULATED) as server:

        def check(*devices):
            reply = server.client.completions.create(
                model=server.model, prompt=PROMPT, max_tokens=3, temperature=0, logprobs=0
            )
            assert reply.choices[0].logprobs.token_logprobs == pytest.approx(expected, abs=2e-3)
            [replica] = server.status()["replicas"]
            assert "cuda" in replica["backend"]
            assert sorted(rank["device"] for rank in replica["ranks"]) == list(devices)

        check("cuda:0", "cuda:1")
        server.wait_for_log(r"rank 1, cuda:\d on .*: weights [\d.]+, KV [\d.]+, workspace [\d.]+, of 2.00 GiB")
        with pytest.raises(OperationError, match=r"TP 3 needs 1 more GPUs.*The most that fits is TP 2"):
            server.admin.reshard(3)
        trainer = Trainer(model)
        server.admin.update_weights(trainer.step())  # in place, in the TP group that the wake then joins again
        oracle = Oracle(trainer.save(tmp_path))
        expected = oracle.logprobs(PROMPT + oracle.greedy(PROMPT, 3))[-3:]
        check("cuda:0", "cuda:1")
        server.admin.sleep()
        assert not server.admin.wake().results  # nothing was read again
        leader = server.status()["replicas"][0]["ranks"][0]["device"]
        server.admin.reshard(1)
        check(leader)
        server.admin.rollback()
        check("cuda:0", "cuda:1")


def test_a_default_context_shrinks_to_what_the_gpu_turns_out_to_hold(tmp_path, tiny_model):
    sizes = {"num_attention_heads": 3, "head_dim": 256, "max_position_embeddings": 1 << 17}
    flags = ["--tokenizer", tiny_model, "--max-running", 2, "--step-tokens", 8]
    with Server(write_model(tmp_path, num_hidden_layers=1, **sizes), *flags, env=EMULATED) as server:
        planned = int(server.wait_for_log(r"Context of (\d+) tokens")[1])
        context = int(server.wait_for_log(r"The context is (\d+) tokens, which is what replica r0 has room for")[1])
        assert planned > context == server.status()["replicas"][0]["kv_cache_tokens"]
        assert [model.max_model_len for model in server.client.models.list()] == [context]
        with pytest.raises(openai.BadRequestError, match=f"maximum context length is {context} tokens"):
            server.client.completions.create(model=server.model, prompt=[1] * (context + 1), max_tokens=1)
        assert server.client.completions.create(model=server.model, prompt=[1, 2], max_tokens=1).usage.total_tokens == 3


def test_too_few_gpus_are_refused_with_what_would_fit(tiny_model):
    result = shardline("serve", tiny_model, "--port", 0, "--tp", 4, env=EMULATED)
    assert "--tp 4 needs 4 GPUs; the cluster has 2 free. Use --tp 2." in result.stderr
