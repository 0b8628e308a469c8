"""Checkpoints that also see or hear, of which the text is served."""

import json
import warnings
from functools import cache

import pytest
import torch
from peft import LoraConfig, get_peft_model
from safetensors.torch import save_model
from transformers import AutoConfig, AutoModelForImageTextToText

from adapters import pin
from replicas import LocalReplica
from saving import Shards, resolve
from shardline_core.errors import SetupError
from shardline_workers.models.config import read_config
from tiny import Oracle, randomize, tiny_config

PROMPT = [(7 * i * i + 3) % 290 for i in range(40)]
TOWER = {"hidden_size": 16, "intermediate_size": 16, "num_hidden_layers": 1, "num_attention_heads": 2}
PICTURES = TOWER | {"image_size": 28, "patch_size": 14}
LLAMA4_TOWER = PICTURES | {"vision_output_dim": 16, "projector_input_dim": 16, "projector_output_dim": 16}
GEMMA4_TOWER = TOWER | {"num_key_value_heads": 2, "head_dim": 8, "position_embedding_size": 4}
WRAPPERS = {
    "gemma3": ("gemma3_text", {"vision_config": PICTURES, "mm_tokens_per_image": 4}),
    "gemma4": ("gemma4_text", {"vision_config": GEMMA4_TOWER, "audio_config": TOWER | {"output_proj_dims": 16}}),
    "llama4": ("llama4_text", {"vision_config": LLAMA4_TOWER}),
    "mistral3": ("ministral3", {"vision_config": PICTURES | {"head_dim": 8}, "image_token_index": 300}),
}


@pytest.fixture(scope="module")
def written(tmp_path_factory):
    @cache
    def write(kind):
        family, settings = WRAPPERS[kind]
        uncapped = {"final_logit_softcapping": None} if kind == "gemma3" else {}  # as all of Google's are
        config = AutoConfig.for_model(kind, text_config=tiny_config(family, **uncapped).to_dict(), **settings)
        torch.manual_seed(0)
        randomize(AutoModelForImageTextToText.from_config(config)).save_pretrained(
            folder := tmp_path_factory.mktemp(kind)
        )
        return folder

    return write


@pytest.mark.parametrize("kind", WRAPPERS)
def test_the_text_matches_under_the_makers_names_and_under_those_in_memory(written, tmp_path, kind, caplog):
    oracle = Oracle(written(kind), AutoModelForImageTextToText)
    assert LocalReplica(written(kind), tp=2).score(PROMPT) == pytest.approx(oracle.logprobs(PROMPT), abs=2e-4)
    assert not [record for record in caplog.records if (record.name, record.levelname) == ("shardline", "WARNING")]
    save_model(oracle._model, tmp_path / "model.safetensors")
    assert Shards(tmp_path, model_config=str(written(kind))).checksum == Shards(written(kind)).checksum


def test_a_save_keeps_the_overrides_of_the_text_config(written, tmp_path):
    shards = Shards(written("gemma3"), hf_overrides={"sliding_window": 5, "text_config": {"rope_theta": 7.0}})
    saved = Shards(shards.save(tmp_path / "save"), tp=2)
    assert saved.checksum == shards.checksum
    assert saved.weights.architecture == shards.weights.architecture
    sliding, full = (spec.mixer for spec in saved.weights.architecture.layer_specs)
    assert (sliding.window, full.rope.frequencies[6]) == (5, pytest.approx(7**-0.5 / 8))


def test_an_adapter_that_also_changes_the_tower_serves_its_text(written, tmp_path):
    oracle = Oracle(written("gemma3"), AutoModelForImageTextToText)
    config = LoraConfig(r=3, target_modules=["q_proj", "down_proj"], init_lora_weights=False)
    with warnings.catch_warnings(action="ignore"):
        get_peft_model(oracle._model, config).save_pretrained(tmp_path)
    (replica := LocalReplica(written("gemma3"))).hold(adapter := pin(tmp_path, written("gemma3")))
    answer = replica.answer(PROMPT, adapter=adapter, max_tokens=0, score_prompt=True)
    assert [entry.chosen for entry in answer.prompt_logprobs] == pytest.approx(oracle.logprobs(PROMPT), abs=2e-4)


def test_the_outer_config_gives_end_tokens_and_the_dtype_and_warns_of_other_keys(caplog):
    outer = {"model_type": "gemma3", "eos_token_id": [1, 106], "torch_dtype": "bfloat16", "sliding_window": 9}
    config = read_config(outer | {"text_config": {}}, "config.json", {}, "", {})
    assert (config.end_tokens, config.dtype) == ((1, 106), "bfloat16")
    assert caplog.messages == ["The config's sliding_window is 9, which is not read outside text_config"]


@pytest.mark.parametrize(
    ("changes", "overrides", "message"),
    [
        ({"architectures": ["Gemma3ForSequenceClassification"]}, {}, "a classifier"),
        ({"text_config": None}, {}, "lacks its model_type or its text_config"),
        ({"text_config": {"novel_gate": 1}}, {}, "novel_gate is 1"),
        ({}, {"text_config": {"slidng_window": 1}}, "slidng_window"),
        ({}, {"text_config": 1}, "must be an object"),
    ],
    ids=str,
)
def test_a_bad_multimodal_config_is_refused(written, tmp_path, changes, overrides, message):
    config = json.loads((written("gemma3") / "config.json").read_text())
    (tmp_path / "config.json").write_text(json.dumps(config | changes))
    with pytest.raises(SetupError, match=message):
        resolve(tmp_path, load_format="dummy", hf_overrides=overrides)
