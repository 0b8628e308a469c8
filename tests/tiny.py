"""Small random models written by transformers, and transformers' own answers for any model."""

import shutil
from pathlib import Path

import torch
from huggingface_hub import hf_hub_download
from transformers import AutoModelForCausalLM, LlamaConfig, LlamaForCausalLM

SMOL = "HuggingFaceTB/SmolLM2-135M-Instruct"
SMOL_VOCABULARY = 49152

# No size is a multiple of a tile, a group or a TP size.
SIZES = {
    "vocab_size": 301,
    "hidden_size": 72,
    "intermediate_size": 200,
    "num_hidden_layers": 2,
    "num_attention_heads": 6,
    "num_key_value_heads": 3,
    "head_dim": 24,
    "max_position_embeddings": 1024,
    "initializer_range": 0.1,
}


def write_model(folder, shard_size="1GB", **config):
    torch.manual_seed(0)
    model = LlamaForCausalLM(LlamaConfig(**SIZES | config))
    for parameter in model.parameters():
        if parameter.ndim == 1:  # norms start as ones and biases as zeros, which would hide a mistake in either
            parameter.data += torch.randn_like(parameter) * 0.2
    model.save_pretrained(folder, max_shard_size=shard_size)
    return Path(folder)


def write_servable_model(folder, **config):
    """With SmolLM2's tokenizer and chat template."""
    write_model(folder, vocab_size=SMOL_VOCABULARY, **config)
    for name in ("tokenizer.json", "tokenizer_config.json"):
        shutil.copy(hf_hub_download(SMOL, name), folder)
    return Path(folder)


class Oracle:
    def __init__(self, model):
        self._model = AutoModelForCausalLM.from_pretrained(model, dtype=torch.float32)

    @torch.no_grad()
    def logprobs(self, tokens):
        """Of each token after the first."""
        table = self._model(torch.tensor([tokens])).logits[0].log_softmax(-1)
        return table[range(len(tokens) - 1), tokens[1:]].tolist()

    @torch.no_grad()
    def greedy(self, tokens, count):
        answer = []
        for _ in range(count):
            answer.append(int(self._model(torch.tensor([tokens + answer])).logits[0, -1].argmax()))
        return answer
