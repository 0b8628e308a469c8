"""Writes a transformers model as a GGUF file with the gguf package, named and ordered as llama.cpp's converter does."""

import json
import re
import subprocess
import sys
from collections import defaultdict

import gguf
import numpy as np
import torch
from gguf import GGMLQuantizationType as Type
from safetensors.torch import load_file
from transformers import AutoConfig

from programs import llama_cpp_source

KINDS = {"mistral": "llama", "mixtral": "llama", "qwen2_moe": "qwen2moe", "qwen3_moe": "qwen3moe"}
UNITS = {Type.Q4_K: ([0, 2], [2e-4, 1.5e-3]), Type.Q5_K: ([0, 2], [1e-4, 1.5e-3]), Type.Q6_K: ([208], [4e-5])}
UNITS |= {Type.Q2_K: ([80, 82], [4e-3, 6e-3]), Type.Q3_K: ([108], [1e-3])}
UNITS |= {Type.IQ4_NL: ([0], [7e-4]), Type.IQ4_XS: ([0], [4e-5])}
GAINS = {"attention_multiplier": "attention.scale", "embedding_multiplier": "embedding_scale"}
GAINS |= {"residual_multiplier": "residual_scale", "logits_scaling": "logit_scale"}
# Its converter knows only published tokenizers, so a small model goes without. One process converts them all.
CONVERT = """import json, runpy, sys
sys.path[:0] = [sys.argv[1], sys.argv[1] + "/gguf-py"]
import conversion.base
conversion.base.TextModel.prepare_metadata = conversion.base.ModelBase.prepare_metadata
for folder, flags in json.loads(sys.argv[2]).items():
    sys.argv = ["", folder, "--outtype", "f32", "--outfile", folder + ".gguf", *flags]
    runpy.run_path(sys.path[0] + "/convert_hf_to_gguf.py", run_name="__main__")
"""


def convert_with_llama_cpp(folders):
    """Writes FOLDER.gguf beside each folder, with that folder's flags."""
    named = json.dumps({str(folder): flags for folder, flags in folders.items()})
    subprocess.run([sys.executable, "-c", CONVERT, llama_cpp_source(), named], check=True)


def encode(weight, kind):
    """The package cannot round to K-quants or IQ4, so their blocks are random bytes around small units."""
    if kind not in UNITS:
        return gguf.quantize(weight.numpy(), kind)
    random, (count, size) = np.random.default_rng(int(weight.abs().sum() * 1000)), gguf.GGML_QUANT_SIZES[kind]
    blocks = random.integers(256, size=(weight.numel() // count, size), dtype=np.uint8)
    for at, unit in zip(*UNITS[kind], strict=True):
        blocks[:, at : at + 2] = (unit * random.uniform(0.8, 1.2, (len(blocks), 1))).astype(np.float16).view(np.uint8)
    return blocks.reshape(len(weight), -1)


def write_gguf(source, path, types="F32", keys=(), tensors=(), **split):
    """`types` is a type's name, or a function from a matrix's name to one. Returns the weights as gguf reads them."""
    config = AutoConfig.from_pretrained(source)
    kind = KINDS.get(config.model_type, config.model_type)
    head = getattr(config, "head_dim", None) or config.hidden_size // config.num_attention_heads
    writer = gguf.GGUFWriter(path, kind, **split)
    metadata = {f"{kind}.{key}": value for key, value in _keys(config, head).items()} | _tokenizer(source) | dict(keys)
    for key, value in metadata.items():
        if value is not None:
            writer.add_key_value(key, value, gguf.GGUFValueType.get_type(value))

    architecture = next(each for each, name in gguf.MODEL_ARCH_NAMES.items() if name == kind)
    names, weights, stacks = gguf.get_tensor_name_map(architecture, config.num_hidden_layers), {}, defaultdict(dict)
    for name, weight in load_file(source / "model.safetensors").items():
        plain = weight.ndim == 1 or re.search(r"\.(gate|shared_expert_gate|router.*)\.weight", name)
        own = Type["F32" if plain else types if isinstance(types, str) else types(name)]
        data = encode(weight.flatten(0, -2) if weight.ndim == 3 else weight, own)
        weights[name] = torch.from_numpy(gguf.dequantize(data, own).copy()).view(weight.shape)
        data = data.reshape(*weight.shape[:-1], -1)
        if kind in ("llama", "granite", "granitemoe") and re.search(r"\.[qk]_proj\.", name):
            data = data[np.arange(len(data)).reshape(-1, 2, head // 2).swapaxes(1, 2).ravel()]
        if expert := re.fullmatch(r"model\.layers\.(\d+)\..*\.experts\.(\d+)\.(\w+?)(_proj)?\.weight", name):
            part = {"w1": "gate", "w2": "down", "w3": "up"}.get(expert[3], expert[3])
            stacks[f"blk.{expert[1]}.ffn_{part}_exps.weight", own][int(expert[2])] = data
        elif "input_linear" in name:
            for part, half in zip(("gate", "up"), np.split(data, 2, 1), strict=True):
                stacks[f"blk.{name.split('.')[2]}.ffn_{part}_exps.weight", own] = dict(enumerate(half))
        else:
            writer.add_tensor(names.get_name(name, [".weight", ".bias"]), data, raw_dtype=own)
    for (name, own), experts in stacks.items():
        writer.add_tensor(name, np.stack([experts[index] for index in sorted(experts)]), raw_dtype=own)
    for name, data in dict(tensors).items():
        writer.add_tensor(name, data[0], raw_dtype=data[1]) if isinstance(data, tuple) else writer.add_tensor(
            name, data
        )
    writer.write_header_to_file()
    writer.write_kv_data_to_file()
    writer.write_tensors_to_file()
    writer.close()
    return weights


def _keys(config, head):
    values = config.to_dict()
    return {key: values.get(name) for name, key in GAINS.items()} | {
        "block_count": config.num_hidden_layers,
        "context_length": config.max_position_embeddings,
        "embedding_length": config.hidden_size,
        "feed_forward_length": config.intermediate_size,
        "attention.head_count": config.num_attention_heads,
        "attention.head_count_kv": config.num_key_value_heads,
        "attention.key_length": head,
        "attention.value_length": head,
        "attention.layer_norm_rms_epsilon": config.rms_norm_eps,
        "attention.sliding_window": values.get("sliding_window"),
        "rope.freq_base": float(config.rope_parameters["rope_theta"]),
        "expert_count": values.get("num_local_experts") or values.get("num_experts"),
        "expert_used_count": values.get("num_experts_per_tok"),
        "expert_feed_forward_length": values.get("moe_intermediate_size"),
    }


def _tokenizer(source):
    """SmolLM2's, if the folder has it."""
    if not (source / "tokenizer.json").exists():
        return {}
    tokenizer, settings = (
        json.loads((source / f"{name}.json").read_text()) for name in ("tokenizer", "tokenizer_config")
    )
    vocabulary, added = tokenizer["model"]["vocab"], {token["content"] for token in tokenizer["added_tokens"]}
    tokens = sorted(vocabulary, key=vocabulary.get)
    own = {"model": "gpt2", "pre": "smollm", "tokens": tokens, "merges": tokenizer["model"]["merges"]}
    own |= {"token_type": [3 if token in added else 1 for token in tokens], "bos_token_id": 1, "eos_token_id": 2}
    return {f"tokenizer.ggml.{key}": v for key, v in own.items()} | {
        "tokenizer.chat_template": settings["chat_template"]
    }
