"""A format that cannot be served is refused by name, with what would work, before any weights are fetched."""

import shutil

import pytest
import torch
from safetensors.torch import save_file

from quantizing import edit_config
from saving import Shards, resolve
from shardline_core.errors import SetupError

GPTQ, AWQ = ({"quant_method": method, "bits": 4, "group_size": 128} for method in ("gptq", "awq"))


def compressed(weights=(), inputs=None, **settings):
    group = {"targets": ["Linear"], "weights": {"num_bits": 4, "group_size": 128} | dict(weights)}
    groups = {"group_0": group | {"input_activations": inputs}}
    return {"quant_method": "compressed-tensors", "format": "pack-quantized", "config_groups": groups} | settings


@pytest.mark.parametrize(
    ("settings", "message"),
    [
        ({"quant_method": "exl3", "bits": 4.25}, "the EXL3 format, which is not supported. Use the original .* GGUF"),
        ({"quant_method": "bitsandbytes"}, "the bitsandbytes format"),
        ({"load_in_8bit": True}, "the bitsandbytes format"),
        ({"quant_method": "hqq"}, "the hqq format"),
        ({"bits": 4}, "an unnamed format"),
        ("gptq", "must be a JSON object"),
        (GPTQ | {"bits": 3}, "gptq setting bits is 3, which is not supported. Supported: 4, 8"),
        (GPTQ | {"dynamic": {"+:.*gate.*": {"bits": 2}}}, "bits is 2"),
        (GPTQ | {"group_size": 24}, "group_size is 24"),
        (GPTQ | {"checkpoint_format": "marlin"}, 'checkpoint_format is "marlin".*Supported: gptq, gptq_v2'),
        (GPTQ | {"rotation": "hadamard"}, 'rotation is "hadamard"'),
        (GPTQ | {"dynamic": 7}, "not valid for gptq"),
        (AWQ | {"version": "GEMV"}, 'version is "gemv".*Supported: gemm'),
        (compressed(format="mxfp6-pack-quantized"), 'format is "mxfp6-pack-quantized"'),
        ({"quant_method": "modelopt", "quant_algo": "W4A8_AWQ"}, 'quant_algo is "w4a8_awq".*Supported: fp8, .*nvfp4'),
        ({"quant_algo": "NVFP4", "group_size": 32}, "modelopt setting group_size is 32"),
        (compressed({"type": "float"}), "group_size is 128.*Supported: 32, 16"),
        (compressed({"num_bits": 8}, {"num_bits": 8}), 'input_activations is "int8".*Supported: W4A16, W8A16, FP8'),
        (compressed(transform_config={"config_groups": {}}), "transform_config is"),
        (compressed(sparsity_config={"format": "sparse-24-bitmask"}), "sparse-24-bitmask"),
    ],
    ids=lambda value: value[:30] if isinstance(value, str) else "",
)
def test_a_quantization_config_is_refused_from_the_config_alone(plain, hub, settings, message):
    edit_config(shutil.copytree(plain, hub.folder), quantization_config=settings)
    with pytest.raises(SetupError, match=message) as raised:
        resolve("team/model")
    assert "\n" not in str(raised.value)
    assert all(name.endswith(".json") for name in hub.fetched)


@pytest.mark.parametrize(
    ("file", "config", "message"),
    [
        ("rank0.engine", {"build_config": {}}, "the TensorRT engine format"),
        ("rank0.engine", None, "the TensorRT engine format"),
        ("model.safetensors", {"quantization": {"bits": 4}}, "the MLX format"),
        ("pytorch_model-00001-of-00002.bin", {}, "Pickled .bin .* Convert them to safetensors"),
        ("consolidated.00.pth", None, "Pickled"),
        ("model.onnx", {}, "the ONNX format"),
        ("adapter_config.json", None, "is a LoRA adapter. Serve its base model"),
    ],
)
def test_other_formats_are_known_by_their_files(plain, hub, file, config, message):
    hub.folder.mkdir()
    (hub.folder / file).write_bytes(b"weights")
    if config is not None:
        shutil.copy(plain / "config.json", hub.folder)
        edit_config(hub.folder, **config)
    for name in ["team/model", hub.folder, *[hub.folder / file] * (not file.endswith(".safetensors"))]:
        with pytest.raises(SetupError, match=message):
            resolve(name)
    assert file not in hub.fetched


@pytest.mark.parametrize(
    ("tensor", "message"),
    [("trellis", "the EXL3 format"), ("SCB", "the bitsandbytes format"), ("qweight", "needs its quantization_config")],
)
def test_a_config_that_says_nothing_is_caught_by_the_tensors(plain, tmp_path, tensor, message):
    shutil.copy(plain / "config.json", tmp_path)
    save_file({f"lm_head.{tensor}": torch.ones(1).int()}, tmp_path / "model.safetensors")
    with pytest.raises(SetupError, match=message):
        Shards(tmp_path)


def test_a_stale_quantization_config_can_be_overridden(plain, tmp_path):
    folder = edit_config(shutil.copytree(plain, tmp_path / "model"), quantization_config=AWQ)
    with pytest.raises(SetupError, match="says that it is awq-int4-128, and none of its tensors is"):
        Shards(folder)
    assert Shards(folder, hf_overrides={"quantization_config": None}).checksum == Shards(plain).checksum
