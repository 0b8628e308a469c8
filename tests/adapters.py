"""Small random adapters written by PEFT, and PEFT's own answers."""

import warnings

import torch
from peft import LoraConfig, PeftModel, get_peft_model
from transformers import AutoModelForCausalLM

from shardline_cluster.model.adapters import AdapterFitter
from shardline_cluster.model.resolve import resolve_model
from shardline_core.settings import ModelSettings
from tiny import Oracle


def load_base(model, vocab_size):
    base = AutoModelForCausalLM.from_pretrained(model, dtype=torch.float32, experts_implementation="eager")
    if vocab_size:
        base.resize_token_embeddings(vocab_size, mean_resizing=False)
    return base


def write_adapter(folder, model, seed=1, vocab_size=None, **config):
    torch.manual_seed(seed)
    config = {"r": 5, "lora_alpha": 9, "target_modules": "all-linear", "task_type": "CAUSAL_LM"} | config
    adapted = get_peft_model(load_base(model, vocab_size), LoraConfig(**config))
    for parameter in adapted.parameters():
        if parameter.requires_grad:  # as training would
            parameter.data += torch.randn_like(parameter) * 0.05
    with warnings.catch_warnings(action="ignore"):
        adapted.save_pretrained(folder)
    return folder


def pin(folder, model, key_file=None):
    """As the server does, but for the tokenizer."""
    base = AdapterFitter(resolve_model(ModelSettings(model=str(model))), None, lambda *_: None)
    return base.add(str(folder), None, key_file, ()).adapter


class PeftOracle(Oracle):
    def __init__(self, model, adapter, vocab_size=None):
        with warnings.catch_warnings(action="ignore"):
            self._model = PeftModel.from_pretrained(load_base(model, vocab_size), adapter).eval()
