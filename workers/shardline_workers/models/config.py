"""Reads a model's config files. transformers supplies the defaults, the spellings and the RoPE scaling formulas."""

import json
from dataclasses import dataclass
from pathlib import Path
from typing import Any

import torch

from shardline_workers.errors import SetupError
from shardline_workers.models.architecture import Architecture
from shardline_workers.weights.source import read_json

ARCHITECTURES = {"LlamaForCausalLM": "llama"}
ROPE_TYPES = ("default", "linear", "dynamic", "llama3", "yarn")
DTYPES = ("bfloat16", "float16", "float32")
MAX_HEAD_DIM = 256
# Keys that transformers reads but does not keep under these names.
OTHER_SPELLINGS = {"rope_theta", "rope_scaling", "torch_dtype"}


@dataclass(frozen=True)
class ModelConfig:
    architecture: Architecture
    dtype: str | None  # that of the checkpoint, if the config says
    end_tokens: tuple[int, ...]


def read_config(path: Path, generation: Path, overrides: dict[str, Any]) -> ModelConfig:
    """`path` is a config.json. `generation`, if that file exists, adds end tokens unless they are overridden."""
    written = read_json(path)
    raw = apply_overrides(written, overrides)
    family = _family(raw)
    config = _parse(family, raw, path)
    if unknown := overrides.keys() - written.keys() - _parse(family, {}, path).to_dict().keys() - OTHER_SPELLINGS:
        raise SetupError(f"--hf-overrides names {min(unknown)!r}, which is not a setting of a {family} config.")
    _check_supported(config)
    frequencies, gain = _rope(config)
    architecture = Architecture(
        family=family,
        layers=config.num_hidden_layers,
        hidden=config.hidden_size,
        intermediate=config.intermediate_size,
        heads=config.num_attention_heads,
        kv_heads=config.num_key_value_heads,
        head_dim=config.head_dim,
        vocab_size=config.vocab_size,
        max_positions=config.max_position_embeddings,
        norm_eps=config.rms_norm_eps,
        tied_embeddings=config.tie_word_embeddings,
        attention_bias=config.attention_bias,
        mlp_bias=config.mlp_bias,
        rope_frequencies=frequencies,
        rope_gain=gain,
    )
    ends = _end_tokens(raw, path)
    if generation.exists() and "eos_token_id" not in overrides:
        ends |= _end_tokens(read_json(generation), generation)
    dtype = str(config.dtype).removeprefix("torch.")
    return ModelConfig(architecture, dtype if dtype in DTYPES else None, tuple(sorted(ends)))


def apply_overrides(written: dict[str, Any], overrides: dict[str, Any]) -> dict[str, Any]:
    """An override wins even when it and the file use the spellings of different versions of transformers."""
    raw = dict(written)
    if isinstance(rope := raw.pop("rope_scaling", None) or raw.pop("rope_parameters", None), dict):
        raw["rope_scaling"] = rope = dict(rope)
        raw["rope_theta"] = rope.pop("rope_theta", raw.get("rope_theta", 10000.0))
    raw.pop("rope_parameters", None)
    if "torch_dtype" in raw:
        raw.setdefault("dtype", raw.pop("torch_dtype"))
    renamed = {"rope_parameters": "rope_scaling", "torch_dtype": "dtype"}
    return raw | {renamed.get(key, key): value for key, value in overrides.items()}


def _family(raw: dict[str, Any]) -> str:
    names, model_type = raw.get("architectures"), raw.get("model_type")
    if raw.get("quantization_config"):
        raise SetupError(
            "The checkpoint is already quantized, which is not supported. Serve the original with --quantize."
        )
    if not names and model_type in ARCHITECTURES.values():
        return str(model_type)
    name = str(names[0] if names and isinstance(names, list) else names or model_type)
    if name not in ARCHITECTURES:
        raise SetupError(f"The architecture {name} is not supported. Supported: {', '.join(ARCHITECTURES)}.")
    return ARCHITECTURES[name]


def _parse(family: str, raw: dict[str, Any], path: Path) -> Any:
    from transformers import CONFIG_MAPPING

    try:
        return CONFIG_MAPPING[family](**json.loads(json.dumps(raw)))  # a copy, as it edits nested values
    except Exception as error:  # its validators raise many kinds
        raise SetupError(f"{path} is not a valid {family} config: {' '.join(str(error).split())}") from error


def _check_supported(config: Any) -> None:
    sizes = ("hidden_size", "intermediate_size", "num_hidden_layers", "num_attention_heads", "num_key_value_heads")
    for name in (*sizes, "head_dim", "vocab_size", "max_position_embeddings"):
        if not 1 <= getattr(config, name) < 2**31:
            raise SetupError(f"The config's {name} is {getattr(config, name)}; it must be from 1 to 2^31 - 1.")
    if not 0 <= config.rms_norm_eps < 1:
        raise SetupError(f"The config's rms_norm_eps is {config.rms_norm_eps}; it must be from 0 to 1.")
    heads, kv_heads = config.num_attention_heads, config.num_key_value_heads
    if heads % kv_heads:
        raise SetupError(f"The config's {heads} attention heads are not a multiple of its {kv_heads} KV heads.")
    if config.head_dim % 2 or config.head_dim > MAX_HEAD_DIM:
        raise SetupError(f"The config's head_dim is {config.head_dim}; it must be even and at most {MAX_HEAD_DIM}.")
    if config.hidden_act not in ("silu", "swish"):
        raise SetupError(f"The config's hidden_act {config.hidden_act!r} is not supported. Supported: silu.")
    if (kind := config.rope_parameters["rope_type"]) not in ROPE_TYPES:
        raise SetupError(f"The RoPE scaling {kind!r} is not supported. Supported: {', '.join(ROPE_TYPES)}.")
    if (part := config.rope_parameters.get("partial_rotary_factor", 1)) != 1:
        raise SetupError(f"The config's partial_rotary_factor is {part}; only 1 is supported.")


def _rope(config: Any) -> tuple[tuple[float, ...], float]:
    """Dynamic scaling starts past max_position_embeddings, where no sequence goes."""
    rope = config.rope_parameters
    try:
        frequencies, gain = 1.0 / rope["rope_theta"] ** (torch.arange(0, config.head_dim, 2) / config.head_dim), 1.0
        if rope["rope_type"] != "default":
            from transformers.modeling_rope_utils import ROPE_INIT_FUNCTIONS

            frequencies, gain = ROPE_INIT_FUNCTIONS[rope["rope_type"]](config)
        if not frequencies.isfinite().all():
            raise ValueError("they give frequencies that are not finite")
    except (ArithmeticError, KeyError, TypeError, ValueError) as error:
        raise SetupError(f"The config's RoPE settings {rope} are not valid: {error}") from error
    return tuple(frequencies.tolist()), float(gain)


def _end_tokens(settings: dict[str, Any], path: Path) -> set[int]:
    value = settings.get("eos_token_id")
    tokens = [] if value is None else value if isinstance(value, list) else [value]
    if not all(isinstance(token, int) for token in tokens):
        raise SetupError(f"eos_token_id in {path} is {value!r}; it must be a token id or a list of them.")
    return set(tokens)
