"""GPT-2 through the eager runner, in a real server."""

from itertools import islice

import pytest

from serving import Server
from shardline.client import ClientError
from tiny import Oracle, write_servable_model
from traffic import PROMPTS, ask

GPT2 = "openai-community/gpt2"


def assert_matches(server, oracle):
    fields = {"max_tokens": 4, "echo": True, "logprobs": 0, "extra_body": {"return_token_ids": True}}
    [choice] = server.client.completions.create(model=GPT2, prompt=PROMPTS[0], **fields).choices
    expected = oracle.logprobs([*PROMPTS[0], *choice.token_ids])
    assert choice.logprobs.token_logprobs[1:] == pytest.approx(expected, abs=0.002)


def assert_fails_over(server, oracle):
    fields = {"max_tokens": 30_000, "logprobs": 0, "extra_body": {"return_token_ids": True, "ignore_eos": True}}
    [victim] = server.ranks()
    with server.client.completions.create(model=GPT2, prompt=PROMPTS[0], stream=True, **fields) as stream:
        chunks = [next(stream)]
        victim.kill()
        while (replica := server.status()["replicas"][0])["state"] != "ready" or not replica["restarts"]:
            chunks.append(next(stream))
        choices = [chunk.choices[0] for chunk in (*chunks, *islice(stream, 8))]
    ours = [each for choice in choices for each in choice.logprobs.token_logprobs]
    expected = oracle.logprobs(PROMPTS[0] + [token for each in choices for token in each.token_ids])
    assert ours == pytest.approx(expected[len(PROMPTS[0]) - 1 :], abs=0.002)
    assert server.status()["failovers"] == 1


def test_gpt2_serves_and_says_what_it_lacks_and_another_model_loads_and_fails_over(tmp_path):
    with Server(GPT2) as server:
        assert "The eager runner serves transformers' GPT2LMHeadModel" in server.log
        status = server.status()
        assert status["model_impl"] == "transformers"
        assert {"bit-identical answers", "a TP plan"} < set(status["lacks"])
        assert_matches(server, Oracle(GPT2))
        assert ask(server)[2] >= 16
        for lacking in (lambda: server.admin.quantize("int8"), lambda: server.admin.save(tmp_path / "save")):
            with pytest.raises(ClientError, match="under the eager runner"):
                lacking()
        assert not (tmp_path / "save").exists()

        other = write_servable_model(tmp_path / "other", family="starcoder2", max_position_embeddings=1 << 15)
        server.admin.load(other)
        assert_fails_over(server, Oracle(other))
