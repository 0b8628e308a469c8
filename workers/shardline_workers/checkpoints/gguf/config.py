"""Writes a GGUF file's metadata as the config.json that transformers would have, so that one reader checks both."""

import math
from collections import Counter
from typing import Any

import numpy as np

from shardline_core.errors import SetupError
from shardline_workers.checkpoints.gguf.families import GGUF_FAMILIES
from shardline_workers.checkpoints.gguf.families.attention_only import LAYER_TABLE
from shardline_workers.checkpoints.gguf.header import FLOATS, Header, TensorInfo
from shardline_workers.checkpoints.gguf.metadata import MetadataKeys
from shardline_workers.checkpoints.schemes import Precision, Scheme

ROPE_TENSORS = ("rope_freqs.weight", "rope_factors_short.weight", "rope_factors_long.weight")
VOCABULARY = ("token_embd.weight", "output.weight")
GROWTH = {"Q2_K": 100 / 84, "Q3_K": 114 / 110}  # in memory, where each of their narrow scales takes a byte
ORIGINAL = "original_max_position_embeddings"
# Keys that no family reads, and the value of each that changes nothing. Any other is refused unless it is 0 or empty.
NEUTRAL = {
    **dict.fromkeys(("attention.causal", "expert_gating_func", "expert_weights_scale", "expert_group_count"), 1),
    **dict.fromkeys(("expert_group_used_count", "rope.scaling.attn_factor", "rope.scaling.yarn_ext_factor"), 1),
    **dict.fromkeys(("embedding_scale", "residual_scale", "logit_scale"), 1),
    "tensor_data_layout": "Meta AI original pth",
}
IGNORED = ("vocab_size", "rope.scaling.finetuned", "use_parallel_residual")


def config_of(header: Header) -> dict[str, Any]:
    """Builds the config.json of a GGUF file, and refuses any key that it would otherwise ignore."""
    kind = header.metadata.get("general.architecture")
    if header.metadata.get("general.type") == "adapter":
        raise SetupError(f"{header.what} is an adapter in GGUF, which is not supported. Use its PEFT folder.")
    if not isinstance(kind, str) or kind not in GGUF_FAMILIES:
        raise SetupError(
            f"The architecture {kind!a:.60} of {header.what} is not supported. Supported: {', '.join(GGUF_FAMILIES)}."
        )
    if VOCABULARY[0] not in header.tensors:
        raise SetupError(f"{header.what} lacks the tensor {VOCABULARY[0]}.")
    keys = MetadataKeys(header, kind)
    hidden, heads = keys.take("embedding_length"), keys.take("attention.head_count")
    head_dim = GGUF_FAMILIES[kind].head_dim(keys, hidden // heads if heads else 0)
    epsilon = keys.take("attention.layer_norm_epsilon", None)  # Nemotron-H may have no other
    config = {
        "model_type": GGUF_FAMILIES[kind].model_type,
        "dtype": _dtype(header),
        "vocab_size": header.tensors[VOCABULARY[0]].shape[0],
        "tie_word_embeddings": VOCABULARY[1] not in header.tensors,
        "num_hidden_layers": keys.layers,
        "max_position_embeddings": keys.take("context_length"),
        "hidden_size": hidden,
        "intermediate_size": keys.first_layer("feed_forward_length", hidden),
        "num_attention_heads": heads,
        "num_key_value_heads": keys.first_layer("attention.head_count_kv", heads),
        "head_dim": head_dim,
        "rms_norm_eps": keys.take("attention.layer_norm_rms_epsilon", ... if epsilon is None else epsilon),
        "rope_theta": keys.take("rope.freq_base", 10000.0),
        **dict.fromkeys(("bos_token_id", "eos_token_id", "pad_token_id")),  # the tokenizer has them
    }
    config |= _rope(keys, config)
    config |= GGUF_FAMILIES[kind].own_keys(keys, config)
    for key, value in keys.unread.items():
        if value and key not in IGNORED and value != NEUTRAL.get(key):
            raise keys.refusal(key, value)
    return config


def _rope(keys: MetadataKeys, config: dict[str, Any]) -> dict[str, Any]:
    """Returns the config keys for RoPE and its scaling."""
    own, head_dim, context = dict[str, Any](), config["head_dim"], config["max_position_embeddings"]
    rotary_dim, partial = keys.take("rope.dimension_count", head_dim), GGUF_FAMILIES[keys.kind].partial_rope
    if rotary_dim != head_dim and not (partial and 0 < rotary_dim < head_dim):
        raise keys.refusal("rope.dimension_count", rotary_dim)
    if rotary_dim != head_dim:
        own["partial_rotary_factor"] = (rotary_dim + 1e-6) / head_dim  # transformers multiplies back and rounds down
    elif partial:
        own["partial_rotary_factor"] = 1.0  # GLM's default is a half
    kind = keys.take("rope.scaling.type", "linear")
    original = keys.take("rope.scaling.original_context_length", context)
    old_factor = keys.take("rope.scale_linear", 0)
    factor = float(keys.take("rope.scaling.factor", old_factor) or 1) if kind != "none" else 1.0
    keys.unread.pop("rope.scaling.factor", None)
    fixed, short, long = (_factors(keys, name, rotary_dim) for name in ROPE_TENSORS)
    if keys.kind == "phi3":
        own[ORIGINAL] = context if fixed else original
    if kind not in ("none", "linear", "yarn", "longrope") or ((fixed or short) and (kind == "yarn" or factor != 1)):
        raise keys.refusal("rope.scaling.type", kind)
    if fixed or (short and long):  # Llama 3's factors are precomputed, which is LongRoPE with one table
        scaling: dict[str, Any] = {
            "rope_type": "longrope",
            "short_factor": fixed or short,
            "long_factor": fixed or long,
        }
        scaling |= {ORIGINAL: context if fixed else original, "factor": 1.0 if fixed else context / (original or 1)}
        scaling["attention_factor"] = float(keys.take("rope.scaling.attn_factor", 1))
    elif kind == "longrope" or short or long:
        raise SetupError(f"{keys.what} has LongRoPE, and lacks {ROPE_TENSORS[1]} or {ROPE_TENSORS[2]}.")
    elif kind == "yarn":
        scaling = {"rope_type": "yarn", "factor": factor, ORIGINAL: original}
        for name in ("beta_fast", "beta_slow", "truncate"):
            if (value := keys.take(f"rope.scaling.yarn_{name}", None)) is not None:
                scaling[name] = value
        scaling |= _yarn_gain(keys, factor)
    elif factor != 1:
        scaling = {"rope_type": "linear", "factor": factor}
    else:
        return own
    return own | {"rope_scaling": scaling}


def _yarn_gain(keys: MetadataKeys, factor: float) -> dict[str, float]:
    """Returns YaRN's whole gain as `attention_factor`, if the file has a multiplier for it.

    llama.cpp's converter writes either of a config's attn_factor, a multiplier, and its attention_factor, the whole
    gain, to yarn_attn_factor. Makers who give the latter give YaRN's own gain, so that value is not applied twice.
    """
    own, written = 1 + 0.1 * math.log(max(factor, 1)), keys.take("rope.scaling.yarn_attn_factor", 1)
    whole = math.isclose(written, own, rel_tol=1e-4)
    gain = (written if whole else own * written) * keys.take("rope.scaling.attn_factor", 1)
    return {} if gain == own else {"attention_factor": gain}


def _factors(keys: MetadataKeys, name: str, rotary_dim: int) -> list[float]:
    if (entry := keys.tensors.get(name)) is None:
        return []
    if entry.type.name != "F32" or entry.shape != (rotary_dim // 2,) or entry.size > 1024:
        raise SetupError(f"{keys.what}: the tensor {name} must hold {rotary_dim // 2} numbers in F32.")
    factors: list[float] = entry.file.read(entry.offset, entry.nbytes).view(np.float32).tolist()
    return factors


def _commonest(entries: list[TensorInfo]) -> str:
    sizes: Counter[str] = Counter()
    for entry in entries:
        sizes[entry.type.name] += entry.size
    return sizes.most_common(1)[0][0]


def _dtype(header: Header) -> str:
    """Picks the model's dtype. A quantized file gets float16, the type of its scales and of llama.cpp's KV cache."""
    return FLOATS.get(_commonest(list(header.tensors.values())), "float16")


def scheme_of(header: Header) -> Scheme | None:
    """Describes how a file is quantized, for sizing and reports. Returns None if it is not quantized."""
    from gguf import LlamaFileType

    def precision(entries: list[TensorInfo]) -> Precision:
        held = sum(entry.nbytes * GROWTH.get(entry.type.name, 1) for entry in entries)
        average = held / sum(entry.size for entry in entries)
        mxfp4 = (entry.nbytes / entry.size for entry in entries if entry.type.name == "MXFP4" and len(entry.shape) == 3)
        return Precision(4 if average < 1 else 8, 32, average=average, experts=next(mxfp4, None))

    if not (quantized := [entry for entry in header.tensors.values() if entry.type.name not in FLOATS]):
        return None
    tables = (*VOCABULARY, LAYER_TABLE)
    vocabulary = [header.tensors[name] for name in tables if name in header.tensors]
    layers = [entry for name, entry in header.tensors.items() if name not in tables and len(entry.shape) > 1]
    labels = (each.name for each in LlamaFileType if each.value == header.metadata.get("general.file_type"))
    label = next(labels, "").removeprefix("MOSTLY_")
    name = f"gguf-{label if label.startswith(('Q', 'IQ', 'MX')) else _commonest(quantized)}"
    floats = all(entry.type.name in FLOATS for entry in vocabulary)
    return Scheme(name, precision(layers or quantized), None if floats else precision(vocabulary), imported=True)
