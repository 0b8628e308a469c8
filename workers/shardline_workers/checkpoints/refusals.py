"""Refuses unsupported checkpoint formats by name, before any weights are downloaded."""

import re
from collections.abc import Iterable
from typing import Any

from shardline_core.errors import SetupError

WHAT_WORKS = (
    "Use the original safetensors, with --quantize if need be, or a GPTQ, AWQ, compressed-tensors or GGUF copy."
)
PICKLED = (
    "Pickled .bin and .pt files can run code when they are read, so a server never reads them. Convert them to "
    "safetensors with 'shardline convert --allow-pickle SOURCE TARGET'."
)
GENERATES = "Serve a model that generates text."
PICKLES = re.compile(r".*\.(bin|pt|pth|ckpt|pkl)", re.IGNORECASE)
# Formats that use safetensors files, under names of their own.
OTHER_SAFETENSORS = {
    "TensorRT-LLM checkpoint": re.compile(r"rank0\.safetensors"),
}
OTHER_FILES = {
    "TensorRT engine": re.compile(r".*\.(engine|plan|trt)", re.IGNORECASE),
    "ONNX": re.compile(r".*\.onnx", re.IGNORECASE),
    "GGML": re.compile(r".*\.ggml|.*ggml.*\.bin", re.IGNORECASE),
    "NeMo": re.compile(r".*\.nemo", re.IGNORECASE),
    "TensorFlow": re.compile(r".*\.h5", re.IGNORECASE),
    "Flax": re.compile(r".*\.msgpack", re.IGNORECASE),
}
OTHER_TENSORS = {
    "EXL3": re.compile(r".*\.trellis"),
    "bitsandbytes": re.compile(r".*\.(absmax|SCB|quant_state\..*)"),
}


def unsupported(what: str, format: str) -> SetupError:
    article = "" if format.startswith("an ") else "the "
    return SetupError(f"{what} is in {article}{format} format, which is not supported. {WHAT_WORKS}")


def refuse_config(config: dict[str, Any], what: str) -> None:
    """Refuses a config.json that TensorRT-LLM wrote."""
    if config.keys() & {"pretrained_config", "build_config", "builder_config"}:
        raise unsupported(what, "TensorRT engine")
    if {"architecture", "mapping"} <= config.keys():
        raise unsupported(what, "TensorRT-LLM checkpoint")


def refuse_files(names: Iterable[str], what: str) -> None:
    """Refuses a folder's listing, or one file's name, that shows an unsupported format. Unknown names pass."""
    names = list(names)
    if "adapter_config.json" in names and "config.json" not in names:
        raise SetupError(f"{what} is a LoRA adapter. Serve its base model, with --adapters NAME={what}.")
    if "model_index.json" in names and "config.json" not in names:
        raise SetupError(f"{what} is a diffusers pipeline, which is not supported. {GENERATES}")
    if any(name.split("/")[0] == "1_Pooling" for name in names) and "modules.json" not in names:
        raise SetupError(f"{what} is an embedding model of sentence-transformers that lacks its modules.json.")
    if not any(name.startswith("model") and name.endswith(".safetensors") for name in names):
        _refuse(OTHER_SAFETENSORS, names, what)
    if not any(name.lower().endswith((".safetensors", ".tensors", ".gguf")) for name in names):
        if any(PICKLES.fullmatch(name) and "ggml" not in name.lower() and "_args" not in name for name in names):
            raise SetupError(f"{what} has no .safetensors file. {PICKLED}")
        _refuse(OTHER_FILES, names, what)


def refuse_tensors(names: Iterable[str], what: str) -> None:
    _refuse(OTHER_TENSORS, list(names), what)


def _refuse(formats: dict[str, re.Pattern[str]], names: list[str], what: str) -> None:
    for format, pattern in formats.items():
        if any(map(pattern.fullmatch, names)):
            raise unsupported(what, format)
