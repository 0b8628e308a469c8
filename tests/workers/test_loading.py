"""What is wrong with a model is refused by name."""

import json
import shutil

import pytest
import torch
from safetensors.torch import load_file, save_file

from replicas import LocalReplica, make_spec
from shardline_cluster.model.resolve import resolve_model
from shardline_core.errors import SetupError
from shardline_core.settings import ModelSettings
from tiny import Oracle, write_model

PROMPT = list(range(20))
UP = "model.layers.1.mlp.up_proj.weight"


@pytest.fixture
def folder(model, tmp_path):
    return shutil.copytree(model, tmp_path / "model")


def edit_tensors(folder, changes):
    tensors = load_file(folder / "model.safetensors") | changes
    kept = {name: tensor.clone() for name, tensor in tensors.items() if tensor is not None}
    save_file(kept, folder / "model.safetensors", {"format": "pt"})


@pytest.mark.parametrize(
    ("changes", "message"),
    [
        ({UP: None}, f"lacks the tensor {UP}"),
        ({"lm_head.weight": None}, "lacks the tensor lm_head.weight"),
        ({"extra.weight": torch.ones(1)}, "has the tensor extra.weight"),
        ({UP: torch.ones(200, 71)}, rf"{UP} has the shape \[200, 71\]; the config calls for \[200, 72\]"),
        ({UP: torch.ones(200, 72, dtype=torch.int8)}, f"{UP} is I8"),
    ],
)
def test_a_wrong_tensor_is_named(folder, changes, message):
    edit_tensors(folder, changes)
    with pytest.raises(SetupError, match=message):
        LocalReplica(folder)


def test_a_stored_rope_table_is_ignored(model, folder):
    edit_tensors(folder, {"model.layers.0.self_attn.rotary_emb.inv_freq": torch.ones(12)})
    assert LocalReplica(folder).score(PROMPT) == LocalReplica(model).score(PROMPT)


def test_a_tied_model_holds_its_embedding_once_unless_its_stored_head_differs(tmp_path):
    held = LocalReplica(write_model(tmp_path, tie_word_embeddings=True)).runners[0].weight_bytes
    table = load_file(tmp_path / "model.safetensors")["model.embed_tokens.weight"].clone()
    edit_tensors(tmp_path, {"lm_head.weight": table})
    assert LocalReplica(tmp_path).runners[0].weight_bytes == held
    scores = LocalReplica(tmp_path).score(PROMPT)
    edit_tensors(tmp_path, {"model.embed_tokens.weight": None})
    assert LocalReplica(tmp_path).score(PROMPT) == scores
    edit_tensors(tmp_path, {"model.embed_tokens.weight": table, "lm_head.weight": table.flip(0)})
    assert LocalReplica(tmp_path).score(PROMPT) == pytest.approx(Oracle(tmp_path).logprobs(PROMPT), abs=1e-4)


@pytest.mark.parametrize("keep", [0, 5, 200, -1])
def test_a_truncated_file_is_named(folder, keep):
    file = folder / "model.safetensors"
    file.write_bytes(file.read_bytes()[:keep])
    with pytest.raises(SetupError, match=r"model\.safetensors is not a whole safetensors file"):
        LocalReplica(folder)


def test_a_missing_file_is_named(tmp_path):
    [*_, last] = sorted(write_model(tmp_path, shard_size="50KB").glob("*.safetensors"))
    last.unlink()
    with pytest.raises(SetupError, match=f"{last.name} is missing"):
        make_spec(tmp_path)


def test_pickles_are_refused_but_dummy_weights_need_only_a_config(folder):
    (folder / "model.safetensors").rename(folder / "pytorch_model.bin")
    with pytest.raises(SetupError, match=r"no \.safetensors file\. Pickled"):
        make_spec(folder)
    replica = LocalReplica(folder, load_format="dummy", hf_overrides={"num_hidden_layers": 5, "vocab_size": 40})
    assert len(replica.spec.weights.architecture.layer_specs) == 5
    assert len(replica.answer(PROMPT, max_tokens=1, logprobs=50).logprobs[0].top) == 40


@pytest.mark.parametrize(
    ("overrides", "message"),
    [
        ({"architectures": ["GPT2LMHeadModel"]}, "GPT2LMHeadModel is not supported. Supported: LlamaForCausalLM"),
        ({"hidden_act": "gelu"}, "hidden_act 'gelu'"),
        ({"rope_scaling": {"rope_type": "novel"}}, "'novel' is not supported"),
        ({"rope_scaling": {"rope_type": "llama3"}}, "factor"),
        ({"rope_theta": 0}, "RoPE settings"),
        ({"num_key_value_heads": 4}, "6 attention heads are not a multiple of its 4 KV heads"),
        ({"num_hidden_layers": 0}, "num_hidden_layers is 0"),
        ({"num_hidden_layers": "two"}, "num_hidden_layers"),
        ({"max_position_embeddings": 2**70}, "max_position_embeddings is"),
        ({"rms_norm_eps": -1.0}, "rms_norm_eps is -1.0"),
        ({"head_dim": 514}, "head_dim is 514"),
        ({"num_layers": 2}, "'num_layers', which is not a setting"),
    ],
    ids=str,
)
def test_a_config_that_cannot_be_honoured_is_refused_in_one_line(model, overrides, message):
    with pytest.raises(SetupError, match=message) as raised:
        make_spec(model, hf_overrides=overrides, model_impl="shardline")
    assert "\n" not in str(raised.value)


@pytest.mark.parametrize("text", ["", "{", "[]"])
def test_a_broken_config_file_is_named(folder, text):
    (folder / "config.json").write_text(text)
    with pytest.raises(SetupError, match=r"config\.json"):
        make_spec(folder)


def test_end_tokens_come_from_both_config_files(folder):
    (folder / "generation_config.json").write_text(json.dumps({"eos_token_id": [9, 4]}))
    (other := folder.parent / "other.json").write_text((folder / "config.json").read_text())
    cases = [{}, {"model_config": str(other)}, {"hf_overrides": {"eos_token_id": 7}}]
    ends = [resolve_model(ModelSettings(model=str(folder), **flags)).end_tokens for flags in cases]
    assert ends == [(2, 4, 9), (2, 4, 9), (7,)]


def test_a_config_with_no_dtype_takes_that_of_the_files(folder):
    assert make_spec(folder, hf_overrides={"dtype": None}).weights.dtype == "float32"


@pytest.mark.parametrize("name", ["~nobody-here/x", "", "a/b/c", "ftp://127.0.0.1/model", "no-such.tensors"])
def test_a_name_that_is_no_model_is_refused(name):
    with pytest.raises(SetupError, match=r"does not exist|is not supported"):
        make_spec(name)


def test_the_version_follows_whatever_changes_the_answers(folder):
    same = {make_spec(folder, **flags).version for flags in ({}, {"threads": 2}, {"kv_cache_tokens": 64})}
    changes = [{"tp": 2}, {"dtype": "bfloat16"}, {"quantize": "int8"}, {"hf_overrides": {"rms_norm_eps": 0.1}}]
    others = {make_spec(folder, **flags).version for flags in changes}
    edit_tensors(folder, {UP: torch.ones(200, 72)})
    assert len(same) == 1
    assert len(same | others | {make_spec(folder).version}) == 6
