"""--kv-dtype with whole models, for every kind of cache."""

import pytest
import torch
from msgspec.structs import replace

from circumstances import SEEDED, check_every_circumstance, tokens
from drafting import draft_at_any_cost
from encoders import write_pooling_model
from mtp_heads import Head
from replicas import LocalReplica, make_spec
from shardline_core.errors import SetupError
from tests.workers.test_speculation import check_any_drafts
from tiny import write_model

PROMPT = tokens(70, 0)


def mean_error(replica, exact):
    return float((torch.tensor(replica.score(PROMPT)) - torch.tensor(exact.score(PROMPT))).abs().mean())


@pytest.mark.parametrize(
    ("family", "flags"),
    [
        ("llama", {"tp": 5}),  # more ranks than KV heads
        ("llama", {"backend": "reference"}),
        ("gemma4_text", {"tp": 2}),  # windows, keys as values, and layers that read another's cache
        ("glm_moe_dsa", {"tp": 2}),
        ("qwen3_5_text", {}),
        ("starcoder2", {"tp": 2}),  # these two take the eager runner
        ("youtu", {}),
    ],
    ids=str,
)
def test_int8_changes_logprobs_a_little_and_takes_the_memory_that_was_planned(tmp_path, family, flags):
    model = write_model(tmp_path, family=family)
    exact, replica = LocalReplica(model, **flags), LocalReplica(model, kv_dtype="int8", **flags)
    assert 1e-4 < mean_error(replica, exact) < (0.1 if family == "gemma4_text" else 0.03)  # it does not scale scores
    weights = replica.spec.weights
    assert weights.version != exact.spec.version
    if weights.architecture.eager or "backend" in flags:
        weights = replace(weights, device="cuda")  # only the CPU's kernels pad a head
    for rank, (runner, wider) in enumerate(zip(replica.runners, exact.runners, strict=True)):
        planned = 1024 * weights.rank_kv_bytes(rank) + weights.least_cache_bytes(rank)
        assert runner.kv_bytes <= planned < wider.kv_bytes
        assert runner.kv_bytes == planned or replica.spec.window  # two pools leave some of it unused


@pytest.mark.parametrize("family", ["llama", "deepseek_v3"])
def test_an_answer_has_the_same_bits_in_any_batch_chunk_or_cache_hit(tmp_path, family):
    replica, sampling = LocalReplica(write_model(tmp_path, family=family), kv_dtype="int8"), SEEDED | {"max_tokens": 30}
    expected = replica.answer(PROMPT, **sampling)
    check_every_circumstance(replica, PROMPT, sampling, expected)
    replica.restart(replace(replica.spec, step_tokens=7, max_running=4))
    assert replica.answer(PROMPT, **sampling) == expected


@pytest.mark.parametrize("family", ["mistral", "lfm2"])
def test_no_draft_changes_a_bit(tmp_path, monkeypatch, family):
    draft_at_any_cost(monkeypatch)
    check_any_drafts(LocalReplica(write_model(tmp_path, family=family), kv_dtype="int8"), monkeypatch, range(4))


@pytest.mark.parametrize("speculate", ["self", "twin", "mtp"])
def test_a_draft_models_cache_is_int8_too(tmp_path, monkeypatch, speculate):
    draft_at_any_cost(monkeypatch)
    model = Head("deepseek_v3").add_to(write_model(tmp_path, family="deepseek_v3"))
    replica = LocalReplica(model, kv_dtype="int8", speculate=str(model) if speculate == "twin" else speculate)
    drafted = replica.answer(PROMPT, **SEEDED, max_tokens=20)
    assert drafted.accepted + drafted.rejected > 0
    assert drafted == LocalReplica(model, kv_dtype="int8", speculate="off").answer(PROMPT, **SEEDED, max_tokens=20)
    floats = [layer for layer in replica.runners[0]._caches if layer.cache.data.dtype != torch.int8]
    assert len(floats) == (speculate == "mtp")  # its hidden states


def test_fp8_is_refused_on_a_cpu(model):
    with pytest.raises(SetupError, match=r"--kv-dtype fp8 needs a GPU.*Use --kv-dtype int8"):
        make_spec(model, kv_dtype="fp8")


def test_an_encoder_keeps_no_kv_and_so_its_version(tmp_path):
    write_pooling_model(tmp_path)
    assert make_spec(tmp_path, kv_dtype="int8").version == make_spec(tmp_path).version
