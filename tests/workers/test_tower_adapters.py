"""Adapters that were trained on a model with a vision tower."""

import warnings

import pytest
from peft import LoraConfig, get_peft_model
from transformers import AutoConfig, AutoModelForImageTextToText

from adapters import pin
from tiny import tiny_config


@pytest.mark.parametrize("trained", [False, True])
def test_an_adapter_changes_the_tower_only_if_its_pairs_there_were_trained(tmp_path, trained):
    tower = {"depth": 1, "hidden_size": 16, "intermediate_size": 16, "num_heads": 2}
    config = AutoConfig.for_model("qwen3_5", text_config=tiny_config("qwen3_5_text").to_dict(), vision_config=tower)
    (model := AutoModelForImageTextToText.from_config(config)).save_pretrained(tmp_path / "model")
    lora = LoraConfig(r=3, target_modules=["qkv", "in_proj_qkv"], init_lora_weights=not trained)
    with warnings.catch_warnings(action="ignore"):
        get_peft_model(model, lora).save_pretrained(tmp_path / "adapter")
    assert pin(tmp_path / "adapter", tmp_path / "model").changes_tower == trained
