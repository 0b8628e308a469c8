"""The eager runner against transformers, and the models that it refuses."""

import json
import re
import shutil
from functools import cache

import pytest
import torch
from msgspec.structs import replace
from safetensors.torch import load_file, save_file
from transformers import AutoConfig, Starcoder2Config
from transformers.models.starcoder2.modeling_starcoder2 import Starcoder2MLP

from replicas import LocalReplica, make_spec
from saving import travelled
from shardline_core.errors import SetupError
from shardline_kernels.gpu import describe_gpu, local_gpu_ids
from shardline_workers.models.sharding import Shard
from tiny import OTHERS, Oracle, tiny_config, write_model

PROMPT = [(7 * i * i + 3) % 301 for i in range(70)]  # past the window
SCORED = {"max_tokens": 4, "score_prompt": True, "logprobs": 0}


@pytest.fixture(scope="module")
def written(tmp_path_factory):
    return cache(lambda family: write_model(tmp_path_factory.mktemp(family), family=family))


def assert_matches(replica, oracle, within=2e-4):
    """Three prompts share steps, in chunks. transformers scores them, and the tokens that were drawn."""
    prompts = [PROMPT, PROMPT[5:18], PROMPT[30:]]
    answers = [replica.submit(prompt, **SCORED) for prompt in prompts]
    replica.finish()
    for prompt, answer in zip(prompts, answers, strict=True):
        ours = [entry.chosen for entry in answer.prompt_logprobs + answer.logprobs]
        assert ours == pytest.approx(oracle.logprobs(prompt + answer.tokens), abs=within)


@pytest.mark.parametrize("family", OTHERS)
def test_another_architecture_matches_transformers_and_its_ranks_share_it(written, family):
    oracle, largest = Oracle(written(family)), []
    for tp in (1, 2, 3):
        with LocalReplica(written(family), tp=tp, step_tokens=48) as replica:
            assert_matches(replica, oracle)
            weights = replica.spec.weights
            assert replica.weight_bytes == pytest.approx(weights.estimated_bytes, rel=0.01)
            unpadded = replace(weights, device="cuda").kv_bytes_per_token
            assert sum(each.kv_bytes for each in replica.runners) == 1024 * unpadded
            largest.append(max(runner.weight_bytes for runner in replica.runners))
    assert largest[0] > largest[1] > largest[2]
    assert travelled(weights).version == weights.version


@pytest.mark.parametrize("family", ["gemma2", "gpt_oss"])  # softcap, and sinks
def test_model_impl_gives_a_native_family_to_the_eager_runner(written, family):
    with LocalReplica(written(family), model_impl="transformers", tp=2) as replica:
        assert replica.spec.weights.architecture.model_impl == "transformers"
        assert_matches(replica, Oracle(written(family)))


def test_auto_takes_the_eager_runner_only_for_what_no_family_has(written):
    assert make_spec(written("llama")).weights.architecture.model_impl == "shardline"
    relu = {"hf_overrides": {"hidden_act": "relu"}}
    assert make_spec(written("llama"), **relu).weights.architecture.model_impl == "transformers"
    with pytest.raises(SetupError, match="Without --model-impl shardline"):
        make_spec(written("llama"), model_impl="shardline", **relu)


def test_cached_and_preempted_sequences_keep_their_answers(written):
    oracle, greedy = Oracle(written("cohere2")), {"max_tokens": 30, "temperature": 0}
    with LocalReplica(written("cohere2"), kv_cache_tokens=128) as replica:
        first, again = replica.answer(PROMPT, **greedy), replica.answer(PROMPT, **greedy)
        assert (first.cached_tokens, again.cached_tokens) == (0, 64)
        assert first.tokens == again.tokens == oracle.greedy(PROMPT, 30)
        crowd = [replica.submit(PROMPT[start : start + 30], **greedy) for start in (1, 2, 3)]
        replica.finish()
        assert replica.report.load.preemptions
        assert [each.tokens for each in crowd] == [oracle.greedy(PROMPT[start : start + 30], 30) for start in (1, 2, 3)]


def test_bfloat16_is_close(written):
    with LocalReplica(written("starcoder2"), dtype="bfloat16", tp=2) as replica:
        assert_matches(replica, Oracle(written("starcoder2")), within=0.1)


def test_a_cpu_widens_a_float16_checkpoint_unless_told_not_to(written):
    halved = {"hf_overrides": {"dtype": "float16"}}
    dtypes = [make_spec(written("gpt_neox"), dtype=dtype, **halved).weights.dtype for dtype in ("auto", "float16")]
    assert dtypes == ["float32", "float16"]


def test_the_gpu_path_sizes_its_cache_and_offloads_its_weights(written, monkeypatch):
    monkeypatch.setenv("SHARDLINE_EMULATED_GPUS", "1")
    spec = make_spec(written("olmoe"), gpu=describe_gpu(local_gpu_ids()[0]), kv_cache_tokens=None, max_running=4)
    with LocalReplica(None, spec) as replica:
        [runner] = replica.runners
        runner.stop()
        assert runner.kv_bytes == 0
        runner.start()
        assert runner.kv_bytes == runner.budget.kv_bytes
        assert_matches(replica, Oracle(written("olmoe")))


def test_random_weights_need_only_a_config(tmp_path):
    tiny_config("olmoe").save_pretrained(tmp_path)
    with LocalReplica(tmp_path, load_format="dummy") as replica:
        assert len(replica.answer(PROMPT, max_tokens=2).tokens) == 2
        assert Shard(replica.spec.weights.architecture).expert_share == 3 / 7


def test_a_model_that_mixes_tokens_outside_attention_is_refused_as_it_loads(written, monkeypatch):
    forward = Starcoder2MLP.forward
    monkeypatch.setattr(Starcoder2MLP, "forward", lambda self, x: forward(self, x.cumsum(1)))
    with pytest.raises(SetupError, match="keeps state or reads positions outside its attention"):
        LocalReplica(written("starcoder2"))


def test_attention_stays_whole_if_the_plan_would_mismatch_its_heads(tmp_path, monkeypatch):
    plan = {
        name: style for name, style in Starcoder2Config.base_model_tp_plan.items() if not re.search("[kv]_proj", name)
    }
    monkeypatch.setattr(Starcoder2Config, "base_model_tp_plan", plan)
    folder = write_model(tmp_path, family="starcoder2", num_attention_heads=4, num_key_value_heads=2)
    with LocalReplica(folder, tp=2) as replica:
        assert_matches(replica, Oracle(folder))


def test_the_masks_that_older_checkpoints_store_are_passed_over(written, tmp_path):
    shutil.copy(written("gpt_neox") / "config.json", tmp_path)
    masks = {f"gpt_neox.layers.{i}.attention.bias": torch.ones(1, 1, 9, 9, dtype=torch.bool) for i in range(2)}
    save_file(load_file(written("gpt_neox") / "model.safetensors") | masks, tmp_path / "model.safetensors")
    with LocalReplica(tmp_path) as replica:
        assert_matches(replica, Oracle(written("gpt_neox")))


def test_a_checkpoints_code_is_never_run(written, tmp_path):
    folder = shutil.copytree(written("starcoder2"), tmp_path / "model")
    (folder / "own.py").write_text(f"open({str(tmp_path / 'ran')!r}, 'w')")
    config = json.loads((folder / "config.json").read_text())
    config |= {"auto_map": {"AutoConfig": "own.Config", "AutoModelForCausalLM": "own.Model"}}
    (folder / "config.json").write_text(json.dumps(config | {"attn_implementation": "someone/kernel"}))
    with LocalReplica(folder) as replica:
        assert_matches(replica, Oracle(written("starcoder2")))
    (folder / "config.json").write_text(json.dumps(config | {"model_type": "own", "architectures": ["OwnForCausalLM"]}))
    with pytest.raises(SetupError, match=r"OwnForCausalLM.*own code is never run"):
        make_spec(folder)
    assert not (tmp_path / "ran").exists()


@pytest.mark.parametrize(
    ("edit", "message"),
    [
        (lambda tensors: tensors.pop("model.norm.bias"), "lacks the tensor model.norm.bias"),
        (lambda tensors: tensors.pop("model.layers.1.mlp.c_fc.weight"), "lacks the tensor model.layers.1.mlp.c_fc"),
        (lambda tensors: tensors.update(gate=tensors["model.norm.bias"] + 1), "has the tensor gate"),
        (lambda tensors: tensors["model.norm.bias"].resize_(5), r"model.norm.bias has the shape \[5\]"),
        (lambda tensors: tensors.update({"model.norm.bias": tensors["model.norm.bias"].char()}), "is I8"),
    ],
)
def test_a_checkpoint_that_does_not_fit_its_config_is_refused(written, tmp_path, edit, message):
    shutil.copy(written("starcoder2") / "config.json", tmp_path)
    edit(tensors := {name: x.clone() for name, x in load_file(written("starcoder2") / "model.safetensors").items()})
    save_file(tensors, tmp_path / "model.safetensors")
    with pytest.raises(SetupError, match=message):
        LocalReplica(tmp_path, tp=2)


@pytest.mark.parametrize(
    ("model_type", "changes", "message"),
    [
        ("jamba", {}, "recurrent layers"),
        ("bamba", {}, "recurrent layers"),
        ("bloom", {}, "ALiBi"),
        ("xglm", {}, "attention interface"),
        ("roberta", {"num_hidden_layers": 1, "is_decoder": True}, "counts positions"),
        ("bert", {"num_hidden_layers": 1}, "not causal"),
        ("starcoder2", {"num_hidden_layers": 1, "attn_logit_softcapping": 5.0}, "ignores its attn_logit_softcapping"),
        ("starcoder2", {"num_hidden_layers": 10**6}, "the limit is 1024"),
        ("starcoder2", {"num_hidden_layers": 1, "quantization_config": {"quant_method": "fp8"}}, "only unquantized"),
        ("starcoder2", {"architectures": ["Starcoder2ForSequenceClassification"]}, "a classifier"),
    ],
    ids=str,
)
def test_what_would_be_served_wrongly_is_refused_from_its_config(tmp_path, model_type, changes, message):
    (tmp_path / "config.json").write_text(
        json.dumps(json.loads(AutoConfig.for_model(model_type).to_json_string()) | changes)
    )
    for model_impl in ("auto", "transformers"):
        with pytest.raises(SetupError, match=message):
            make_spec(tmp_path, load_format="dummy", model_impl=model_impl, task="generate")


@pytest.mark.parametrize("flags", [{"quantize": "int8"}, {"quantize": "auto"}, {"deterministic": True}], ids=str)
def test_what_the_eager_runner_lacks_is_refused(written, flags):
    with pytest.raises(SetupError, match="under the eager runner"):
        make_spec(written("gpt_neox"), **flags)
