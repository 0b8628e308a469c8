"""GPTQ, AWQ and compressed-tensors checkpoints are held exactly, at any TP size and through a save."""

import json

import msgspec
import pytest
import torch
from safetensors.torch import load_file, save_file

from adapters import PeftOracle, pin, write_adapter
from quantizing import (
    PROMPT,
    SIZES,
    check_everywhere,
    check_held,
    check_scores,
    edit_config,
    with_tensors,
    write_compressed,
    write_gptq,
)
from replicas import LocalReplica, make_spec
from saving import Shards
from shardline_core.errors import SetupError
from shardline_workers.checkpoints.formats import manifest as manifests
from tiny import Oracle, write_model

DOWN = "model.layers.0.mlp.down_proj"


@pytest.mark.parametrize(
    ("name", "settings"),
    [
        ("gptq-int4-128", {"sym": True}),
        ("gptq-int4-16", {"group_size": 16, "skip": "k_proj"}),
        ("gptq-int4-64", {"group_size": 64, "desc_act": True}),
        ("gptq-int4-128", {"meta": {"quantizer": ["gptqmodel:2.2.0"]}}),
        ("gptq_v2-int4", {"group_size": -1, "checkpoint_format": "gptq_v2"}),
        ("gptq_v2-int8-512", {"bits": 8, "group_size": 512, "desc_act": True, "checkpoint_format": "gptq_v2"}),
        ("gptq-int8-96", {"bits": 8, "group_size": 96}),
        ("awq-int4-128", {"method": "awq", "version": "GEMM"}),
    ],
    ids=str,
)
def test_gptq_and_awq_are_held_exactly(plain, tmp_path, name, settings):
    weights = write_gptq(plain, tmp_path / "model", **settings)
    assert check_everywhere(tmp_path / "model", weights, tmp_path) == name


@pytest.mark.parametrize(
    ("name", "preset", "changes"),
    [
        ("compressed-w4a16-128", "W4A16", {}),
        ("compressed-w4a16-32", "W4A16_ASYM", {"group_size": 32}),
        ("compressed-w8a16", "W8A16", {"strategy": "channel", "group_size": None}),
        ("compressed-fp8", "FP8", {}),
        ("compressed-fp8", "FP8_DYNAMIC", {}),
        ("compressed-fp8", "FP8", {"kv": {"type": "int", "strategy": "tensor", "symmetric": False}}),
        ("compressed-fp8", "FP8_BLOCK", {"block_structure": [64, 128]}),
    ],
    ids=str,
)
def test_what_compressed_tensors_writes_is_held_as_it_dequantizes(plain, tmp_path, name, preset, changes):
    weights = write_compressed(plain, tmp_path / "model", preset, **changes)
    assert check_everywhere(tmp_path / "model", weights, tmp_path) == name
    if preset == "FP8_BLOCK":  # the same numbers as Qwen publishes them
        tensors = load_file(tmp_path / "model" / "model.safetensors")
        renamed = {name.replace("weight_scale", "weight_scale_inv"): each for name, each in tensors.items()}
        settings = {"quant_method": "fp8", "activation_scheme": "dynamic", "weight_block_size": [64, 128]}
        theirs = with_tensors(plain, tmp_path / "theirs", renamed, quantization_config=settings)
        check_held(Shards(theirs, tp=2), weights)
        check_scores(theirs, Oracle(theirs).logprobs(PROMPT), 1e-4)  # with no GPU, transformers dequantizes it


def test_earlier_compressed_tensors_have_act_order_and_plain_int8(plain, tmp_path):
    tensors, random = load_file(plain / "model.safetensors"), torch.Generator().manual_seed(0)
    values = torch.randint(-128, 128, tensors[f"{DOWN}.weight"].shape, generator=random, dtype=torch.int8)
    scales, index = torch.rand(256, 6, generator=random).bfloat16(), torch.randperm(768, generator=random).int() // 128
    own = {f"{DOWN}.weight": values, f"{DOWN}.weight_scale": scales, f"{DOWN}.weight_g_idx": index}
    group = {"weights": {"num_bits": 8, "group_size": 128, "actorder": "group"}}
    settings = {"quant_method": "compressed-tensors", "format": "int-quantized", "config_groups": {"group_0": group}}
    model = with_tensors(plain, tmp_path / "model", tensors | own, compression_config=settings)
    check_everywhere(model, tensors | {f"{DOWN}.weight": values * scales.float()[:, index]}, tmp_path)


@pytest.mark.parametrize(
    ("family", "sizes", "settings"),
    [
        ("phi3", {"head_dim": 16}, {"desc_act": True, "group_size": 32}),
        ("mixtral", {"intermediate_size": 96, "num_local_experts": 8}, {"method": "awq", "group_size": 32}),
        (
            "qwen2_moe",
            {"num_experts": 8, "moe_intermediate_size": 96, "shared_expert_intermediate_size": 64},
            {"desc_act": True},
        ),
    ],
    ids=lambda value: value if isinstance(value, str) else "",
)
def test_fused_matrices_and_experts_answer_as_their_weights(tmp_path, family, sizes, settings):
    source = write_model(tmp_path / "source", family=family, **SIZES | sizes)
    weights = write_gptq(source, tmp_path / "model", **settings)
    check_scores(tmp_path / "model", Oracle(with_tensors(source, tmp_path / "plain", weights)).logprobs(PROMPT))


def test_a_checkpoint_stays_near_its_size_and_is_not_quantized_again(plain, tmp_path):
    write_gptq(plain, model := tmp_path / "model", desc_act=True)
    replica = LocalReplica(model)
    assert replica.runners[0].weight_bytes < 1.03 * (model / "model.safetensors").stat().st_size
    assert replica.spec.weights.estimated_bytes == pytest.approx(replica.runners[0].weight_bytes, rel=0.05)
    assert LocalReplica(model, load_format="dummy").spec.weights.scheme == replica.spec.weights.scheme
    save = Shards(model, tp=2).save(tmp_path / "save", "tensorizer")
    assert LocalReplica(save).score(PROMPT) == replica.score(PROMPT)
    for source in (model, save):
        with pytest.raises(SetupError, match="already quantized to gptq-int4-128, so it cannot be quantized to int8"):
            make_spec(source, quantize="int8")


def test_an_adapter_over_a_checkpoint_answers_as_peft(plain, tmp_path):
    dequantized = with_tensors(plain, tmp_path / "plain", write_gptq(plain, model := tmp_path / "model", desc_act=True))
    replica, adapter = (
        LocalReplica(model, backend="reference", tp=2),
        pin(write_adapter(tmp_path / "lora", plain), model),
    )
    replica.hold(adapter)
    scores = replica.answer(PROMPT, adapter=adapter, max_tokens=0, score_prompt=True).prompt_logprobs
    expected = PeftOracle(dequantized, tmp_path / "lora").logprobs(PROMPT)
    assert [each.chosen for each in scores] == pytest.approx(expected, abs=1e-3)


def test_an_early_repository_is_known_by_its_own_config_file(plain, hub):
    weights = write_gptq(plain, hub.folder, sym=True, checkpoint_format="gptq_v2")  # and its label is wrong
    edit_config(hub.folder, quantization_config=None)
    settings = json.dumps({"bits": 4, "group_size": 128, "sym": True}, indent=1).replace("\n", "\r\n")
    (hub.folder / "quantize_config.json").write_text(settings, encoding="utf-8-sig")
    (hub.folder / "model.safetensors").rename(hub.folder / "gptq_model-4bit-128g.safetensors")
    check_held(Shards("team/model"), weights)


@pytest.mark.parametrize(
    "edit",
    [
        lambda tensors: tensors[f"{DOWN}.weight"].update(group=48),
        lambda tensors: tensors[f"{DOWN}.weight.scales"].update(dtype="int8"),
        lambda tensors: tensors.pop(f"{DOWN}.weight.scales"),
        lambda tensors: tensors.update({f"{DOWN}.weight.zeros": tensors[f"{DOWN}.weight.index"]}),
    ],
)
def test_a_save_in_a_form_that_no_kernel_takes_is_refused(plain, tmp_path, edit):
    write_gptq(plain, tmp_path / "model", desc_act=True)
    file = Shards(tmp_path / "model").save(tmp_path / "save") / manifests.MANIFEST
    edit((document := json.loads(file.read_text()))["tensors"])
    file.write_bytes(manifests.encode(msgspec.convert(document, manifests.Manifest), None))
    with pytest.raises(SetupError, match=f"{DOWN}.weight and its scales are in no form that is known"):
        Shards(file.parent)


@pytest.mark.parametrize(
    ("changes", "message"),
    [
        ({"qzeros": None}, "down_proj.qzeros is missing"),
        ({"g_idx": torch.full((768,), 6).int()}, "g_idx names groups from 6 to 6, and there are 6"),
        ({"scales": torch.ones(5, 256)}, r"scales has the shape \[5, 256\]; the config calls for \[6, 256\]"),
        ({"qweight": torch.ones(96, 256)}, "qweight is float32; it must be int32"),
        ({"bias": torch.ones(256)}, "has the tensor .*down_proj.bias"),
        ({"weight": torch.ones(256, 768)}, "down_proj.weight twice"),
    ],
)
def test_a_wrong_tensor_is_named(plain, tmp_path, changes, message):
    write_gptq(plain, tmp_path / "model")
    tensors = load_file(file := tmp_path / "model" / "model.safetensors") | {
        f"{DOWN}.{k}": v for k, v in changes.items()
    }
    save_file({name: each.clone() for name, each in tensors.items() if each is not None}, file)
    with pytest.raises(SetupError, match=message):
        Shards(tmp_path / "model")
