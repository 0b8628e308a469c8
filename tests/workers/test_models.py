"""Small random models against transformers."""

import json

import pytest

from replicas import LocalReplica
from shardline_kernels.backends import available_backends
from tiny import Oracle, write_model

PROMPT = [(7 * i * i + 3) % 301 for i in range(90)]
LLAMA3 = {"rope_type": "llama3", "factor": 8.0, "low_freq_factor": 1.0, "high_freq_factor": 4.0}
LLAMA3 |= {"original_max_position_embeddings": 32}


def assert_matches(replica, oracle):
    assert replica.score(PROMPT) == pytest.approx(oracle.logprobs(PROMPT), abs=1e-4)
    assert replica.answer(PROMPT, max_tokens=8, temperature=0).tokens == oracle.greedy(PROMPT, 8)


@pytest.mark.parametrize("backend", available_backends())
@pytest.mark.parametrize("tp", [1, 2, 3, 4, 7, 11])  # at 7 a rank has no head, and at 11 no MLP or vocabulary
def test_every_back_end_matches_at_any_tp(model, backend, tp):
    assert_matches(LocalReplica(model, backend=backend, tp=tp, step_tokens=37), Oracle(model))


@pytest.mark.parametrize(
    "config",
    [
        {"tie_word_embeddings": True},
        {"num_key_value_heads": 6},
        {"num_key_value_heads": 1, "head_dim": None},
        {"shard_size": "50KB"},
        {"rope_parameters": LLAMA3 | {"rope_theta": 5e5}},
        {"rope_parameters": {"rope_type": "linear", "factor": 4.0, "rope_theta": 1e4}},
        {"rope_parameters": {"rope_type": "dynamic", "factor": 4.0, "rope_theta": 1e4}},
        {"rope_parameters": {"rope_type": "yarn", "factor": 4.0, "original_max_position_embeddings": 256}},
    ],
    ids=str,
)
def test_variants_of_the_family_match(tmp_path, config):
    assert_matches(LocalReplica(write_model(tmp_path, **config), tp=2), Oracle(tmp_path))


def test_the_spellings_of_transformers_4_load_and_override(tmp_path):
    oracle = Oracle(write_model(tmp_path, rope_parameters=LLAMA3 | {"rope_theta": 777.0}))
    path, old = tmp_path / "config.json", {"rope_scaling": LLAMA3, "rope_theta": 777.0, "torch_dtype": "float32"}
    config = json.loads(path.read_text())

    path.write_text(json.dumps(config | {"rope_parameters": {"rope_type": "default", "rope_theta": 1e4}}))
    assert_matches(LocalReplica(tmp_path, hf_overrides=old), oracle)

    del config["rope_parameters"], config["dtype"]
    path.write_text(json.dumps(config | old, indent=2), encoding="utf-8-sig", newline="\r\n")
    assert_matches(LocalReplica(tmp_path), oracle)


@pytest.mark.parametrize(
    ("flags", "error"),
    [
        ({"dtype": "float16"}, 0.002),
        ({"dtype": "bfloat16"}, 0.02),
        ({"quantize": "int8"}, 0.03),
        ({"quantize": "int4-32"}, 0.25),
        ({"quantize": "int4wo-128"}, 0.3),
    ],
    ids=str,
)
@pytest.mark.parametrize("tp", [1, 4])
def test_narrower_weights_stay_close(model, flags, error, tp):
    pairs = list(zip(LocalReplica(model, tp=tp, **flags).score(PROMPT), Oracle(model).logprobs(PROMPT), strict=True))
    assert 0 < sum(abs(ours - exact) for ours, exact in pairs) / len(pairs) < error


@pytest.mark.parametrize("flags", [{"quantize": "int8"}, {"quantize": "int4-64"}, {"load_format": "dummy"}], ids=str)
def test_every_tp_size_holds_the_same_weights(model, flags):
    whole, *cut = (LocalReplica(model, backend="reference", tp=tp, **flags).score(PROMPT) for tp in (1, 2, 5))
    assert cut == [pytest.approx(whole, abs=1e-4)] * 2
