"""Writes small GPTQ, AWQ, compressed-tensors and MXFP4 checkpoints. Each writer returns the weights that they hold."""

import json
import shutil
from pathlib import Path

import pytest
import torch
from safetensors.torch import load_file, save_file

from replicas import LocalReplica
from saving import Shards
from shardline_kernels.quantized import Quantized, Stack
from shardline_workers.checkpoints.formats.names import model_name
from shardline_workers.checkpoints.saves.local_weights import own_linears

# Heads of 48 put the cuts inside groups, and inside the kernels' runs of 32 columns.
SIZES = {"hidden_size": 256, "intermediate_size": 768, "num_attention_heads": 16, "num_key_value_heads": 4}
SIZES |= {"head_dim": 48, "num_hidden_layers": 1, "vocab_size": 320, "initializer_range": 0.05}
PROMPT = list(range(3, 43))


def edit_config(folder, **changes):
    path = Path(folder) / "config.json"
    path.write_text(json.dumps(json.loads(path.read_text()) | changes))
    return folder


def with_tensors(source, folder, tensors, **config):
    shutil.copytree(source, folder)
    save_file(
        {name: each.contiguous() for name, each in tensors.items()}, folder / "model.safetensors", {"format": "pt"}
    )
    return edit_config(folder, **config)


def pack(fields, bits, order=None):
    """Along the last dimension, into int32."""
    words = fields.long().unflatten(-1, (-1, 32 // bits))
    return ((words[..., order] if order else words) << torch.arange(0, 32, bits)).sum(-1).int()


def write_gptq(source, folder, method="gptq", bits=4, group_size=128, sym=False, desc_act=False, skip=(), **settings):
    """Rounds to nearest, about random zero points, so that the lowest and highest of those occur too."""
    tensors, weights, top = load_file(source / "model.safetensors"), {}, 2**bits - 1
    for name in [name for name in tensors if ".layers." in name and tensors[name].ndim == 2]:
        (outputs, inputs), module = tensors[name].shape, name.removesuffix(".weight")
        if outputs % 8 or module.endswith(skip):
            continue
        random = torch.Generator().manual_seed(inputs + ("v_proj" in name))
        columns = torch.randperm(inputs, generator=random) if desc_act else torch.arange(inputs)
        index = columns // (group_size if group_size > 0 else inputs)
        shape = (outputs, int(index.max()) + 1)
        zeros = torch.full(shape, 2 ** (bits - 1)) if sym else torch.randint(top + 1, shape, generator=random)
        scales = ((torch.rand(shape, generator=random) + 1) * 0.2 / top).half()
        values = (tensors.pop(name) / scales[:, index] + zeros[:, index]).round().clamp(0, top)
        weights[name] = (values - zeros[:, index]) * scales.float()[:, index]
        if method == "awq":
            order = [0, 2, 4, 6, 1, 3, 5, 7]
            own = {"qweight": pack(values.T, 4, order), "qzeros": pack(zeros.T, 4, order)}
        else:
            own = {"qweight": pack(values, bits).T, "qzeros": pack(zeros.T, bits), "g_idx": index.int()}
            if "meta" in settings:  # as GPTQModel long did
                own["qzeros"] -= pack(torch.ones(32 // bits), bits)
            elif settings.get("checkpoint_format") != "gptq_v2":
                own["qzeros"] = pack(zeros.T - 1 & top, bits)
            tensors.setdefault(f"{module}.bias", torch.zeros(outputs).half())  # as AutoGPTQ did
        tensors |= {f"{module}.{last}": each for last, each in (own | {"scales": scales.T}).items()}
    settings |= {"quant_method": method, "bits": bits, "group_size": group_size, "sym": sym, "desc_act": desc_act}
    with_tensors(source, folder, tensors, quantization_config=settings)
    return load_file(source / "model.safetensors") | weights


def write_compressed(source, folder, preset, kv=None, **changes):
    """The library quantizes, writes and dequantizes. `changes` are to the preset's weights."""
    from compressed_tensors import quantization
    from compressed_tensors.compressors import ModelCompressor
    from compressed_tensors.quantization.utils import calculate_qparams, generate_gparam
    from transformers import AutoModelForCausalLM

    model = AutoModelForCausalLM.from_pretrained(source, dtype=torch.float32)
    scheme = quantization.preset_name_to_scheme(preset, ["Linear"])
    scheme.weights = type(scheme.weights)(**scheme.weights.model_dump() | changes)
    config = quantization.QuantizationConfig(config_groups={"group_0": scheme}, ignore=["lm_head"], kv_cache_scheme=kv)
    quantization.apply_quantization_config(model, config)
    for module in model.modules():
        if hasattr(module, "weight_scale"):
            rows, groups = (*module.weight_scale.shape, 1)[:2]
            blocks = module.weight.detach().unflatten(1, (groups, -1)).unflatten(0, (rows, -1))
            overall = generate_gparam(blocks.min(), blocks.max()) if hasattr(module, "weight_global_scale") else None
            scale, zero = calculate_qparams(blocks.amin((1, 3)), blocks.amax((1, 3)), scheme.weights, overall)
            own = {"weight_scale": scale, "weight_zero_point": zero, "weight_global_scale": overall}
            for name, value in (own | dict.fromkeys(("input_scale", "input_global_scale"), torch.ones(1))).items():
                if hasattr(module, name):
                    getattr(module, name).data.copy_(value.view(getattr(module, name).shape))
    compressor = ModelCompressor.from_pretrained_model(model)
    compressor.compress_model(model)
    model.save_pretrained(folder)
    compressor.update_config(folder)
    compressor.decompress_model(model)
    return {name: model.state_dict()[name].detach().float() for name in load_file(source / "model.safetensors")}


def random_bytes(low, high, *shape):
    return torch.randint(low, high, shape, generator=torch.Generator().manual_seed(sum(shape)), dtype=torch.uint8)


def write_gpt_oss(source, folder):
    """Returns the tensors as transformers dequantizes them."""
    from transformers.integrations.mxfp4 import convert_moe_packed_tensors

    tensors = load_file(source / "model.safetensors")
    weights = dict(tensors)
    for name in [name for name in tensors if name.endswith(("experts.gate_up_proj", "experts.down_proj"))]:
        experts, inputs, outputs = tensors.pop(name).shape
        blocks = tensors[f"{name}_blocks"] = random_bytes(0, 256, experts, outputs, inputs // 32, 16)
        scales = tensors[f"{name}_scales"] = random_bytes(119, 123, experts, outputs, inputs // 32)
        weights[name] = convert_moe_packed_tensors(blocks, scales, dtype=torch.float32)
    with_tensors(source, folder, tensors, quantization_config={"quant_method": "mxfp4"})
    return weights


def check_held(shards, weights, rtol=0):
    """Every rank holds exactly its slices of these weights, which have the model's own names."""
    weights = {model_name(name): weight for name, weight in weights.items()}
    for layers, backend in shards.ranks:
        for linear in own_linears(layers):
            held, columns = backend.unpack(linear.matrix)[0], layers.shard.span(linear.inputs)
            rows = [weights[f"{name}.weight"][list(layers.shard.span(axis))] for name, axis in linear.outputs.items()]
            held = held.dequantize() if isinstance(held, Quantized | Stack) else held.float()
            expected = torch.cat(rows)[:, columns.start : columns.stop].float()
            assert held.shape == expected.shape and torch.allclose(held, expected, rtol, atol=0), linear.name


def check_everywhere(source, weights, scratch, rtol=0, **flags):
    """At several TP sizes, on two back ends, and through a save. Returns the scheme's name."""
    first = Shards(source, tp=3, dtype="float32", **flags)
    check_held(first, weights, rtol)
    saved = Shards(first.save(scratch / "save"), "reference", tp=5)
    check_held(saved, weights, rtol)
    assert saved.checksum == first.checksum
    assert saved.weights.scheme == first.weights.scheme
    return first.weights.scheme.name


def check_scores(source, expected, native=0.1):
    """The native back end rounds its activations, so it is held to a mean error."""
    exact = LocalReplica(source, backend="reference", dtype="float32", tp=2).score(PROMPT)
    assert exact == pytest.approx(expected, abs=1e-3)
    rounded = LocalReplica(source, dtype="float32", tp=3).score(PROMPT)
    assert (torch.tensor(rounded) - torch.tensor(expected)).abs().mean() < native
