"""MXFP4, NVFP4 and FP8 checkpoints, as each maker lays them out, are held exactly and near their size."""

import json
from collections import Counter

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
    random_bytes,
    with_tensors,
    write_compressed,
    write_gpt_oss,
)
from replicas import LocalReplica, make_spec
from saving import Shards, resolve
from shardline.bench.reads import Reads
from shardline_core.errors import SetupError
from shardline_workers.models.decoder import build_model
from shardline_workers.models.sharding import Shard
from tiny import Oracle, tiny_config, write_model

FP8 = torch.float8_e4m3fn
E2M1 = torch.tensor([0, 0.5, 1, 1.5, 2, 3, 4, 6, 0, -0.5, -1, -1.5, -2, -3, -4, -6])
DOWN = "model.layers.0.mlp.down_proj"


def modelopt_module(algorithm, outputs, inputs):
    """Returns a module's tensors by suffix, and its weight by ModelOpt's formula."""
    if algorithm == "NVFP4":
        pairs, scales = (
            random_bytes(0, 256, outputs, inputs // 2),
            random_bytes(0, 120, outputs, inputs // 16).view(FP8),
        )
        overall, codes = torch.tensor(0.6 / (inputs + outputs)), torch.stack([pairs & 15, pairs >> 4], -1).flatten(1)
        weight = E2M1[codes.int()] * (scales.float() * overall).repeat_interleave(16, 1)
        return {"weight": pairs, "weight_scale": scales, "weight_scale_2": overall}, weight
    values = (random_bytes(0, 127, outputs, inputs) | random_bytes(0, 2, outputs, inputs).flip(1) << 7).view(FP8)
    shape = {"FP8": (), "FP8_PB_WO": (-(-outputs // 128), 1, inputs // 128, 1)}.get(algorithm, (outputs,))
    scales = (torch.rand(shape, generator=torch.Generator().manual_seed(inputs)) + 1) / 3000
    spread = scales.expand(-1, 128, -1, 128).reshape(-1, inputs)[:outputs] if len(shape) == 4 else scales.view(-1, 1)
    return {"weight": values, "weight_scale": scales}, values.float() * spread


def write_modelopt(source, folder, algorithm_of, **settings):
    tensors = load_file(source / "model.safetensors")
    weights = dict(tensors)
    for name in [name for name in weights if name.endswith("_proj.weight") and algorithm_of(name)]:
        own, weights[name] = modelopt_module(algorithm_of(name), *tensors[name].shape)
        extra = ["input_scale", *(f"{x}_scale" for x in "kv" if f".{x}_proj" in name)]
        tensors |= {name.replace("weight", last): each for last, each in own.items()}
        tensors |= {name.replace("weight", last): torch.tensor(0.1) for last in extra}
    with_tensors(source, folder, tensors, quantization_config=settings or None)
    return weights


def check_size(model):
    replica = LocalReplica(model, dtype="bfloat16")
    stored = sum(each.numel() * min(each.itemsize, 2) for each in load_file(model / "model.safetensors").values())
    assert replica.runners[0].weight_bytes < 1.05 * stored
    assert replica.spec.weights.estimated_bytes == pytest.approx(replica.runners[0].weight_bytes, rel=0.05)


def test_gpt_oss_as_shipped_answers_as_transformers_dequantizes_it(tmp_path):
    sizes = SIZES | {"intermediate_size": 320, "num_hidden_layers": 2, "num_local_experts": 5}
    source = write_model(tmp_path / "source", family="gpt_oss", **sizes)
    dequantized = with_tensors(source, tmp_path / "plain", write_gpt_oss(source, model := tmp_path / "model"))
    expected = Oracle(dequantized).logprobs(PROMPT)
    check_scores(model, expected)
    shards = Shards(model, tp=3, dtype="float32")
    save = shards.save(tmp_path / "save")
    assert Shards(save, "reference", tp=2).checksum == shards.checksum
    assert LocalReplica(save, backend="reference").score(PROMPT) == pytest.approx(expected, abs=1e-3)
    check_size(model)
    runner = LocalReplica(model, dtype="bfloat16").runners[0]
    linears = Shards(model, dtype="bfloat16").ranks[0][0].linears
    read = sum(linear.matrix.nbytes * (4 / 5 if linear.routed else 1) for linear in linears)
    assert Reads(runner.spec.weights, runner.weight_bytes).layer_bytes(1) == pytest.approx(read, rel=0.01)
    with pytest.raises(SetupError, match="already quantized to mxfp4"):
        make_spec(model, quantize="int8")

    replica, adapter = LocalReplica(save, backend="reference", tp=2), tmp_path / "lora"
    replica.hold(pinned := pin(write_adapter(adapter, source, target_modules=["q_proj", "o_proj"]), model))
    scores = replica.answer(PROMPT, adapter=pinned, max_tokens=0, score_prompt=True).prompt_logprobs
    assert [each.chosen for each in scores] == pytest.approx(
        PeftOracle(dequantized, adapter).logprobs(PROMPT), abs=1e-3
    )


@pytest.mark.parametrize("preset", ["MXFP4", "NVFP4", "NVFP4A16"])
def test_fp4_from_compressed_tensors_is_held_as_it_dequantizes(plain, tmp_path, preset):
    """The library dequantizes to bfloat16, which holds MXFP4 exactly and rounds NVFP4."""
    weights = write_compressed(plain, model := tmp_path / "model", preset)
    name = check_everywhere(model, weights, tmp_path, rtol=2**-8 if "NV" in preset else 0)
    assert name == f"compressed-{preset[:5].lower()}"
    check_size(model)


@pytest.mark.parametrize("algorithm", ["FP8", "FP8_PER_CHANNEL_PER_TOKEN", "FP8_PB_WO", "NVFP4"])
def test_modelopt_is_held_exactly(plain, tmp_path, algorithm):
    settings = {"quant_algo": algorithm, "kv_cache_scheme": "FP8", "ignore": ["lm_head", "model.layers.0.self_attn.q*"]}
    weights = write_modelopt(plain, model := tmp_path / "model", lambda n: "q_proj" not in n and algorithm, **settings)
    assert check_everywhere(model, weights, tmp_path) == f"modelopt-{algorithm.partition('_')[0].lower()}"
    check_size(model)


@pytest.mark.parametrize(
    ("family", "dense"), [("gemma4_text", "model.language_model.layers.*.mlp*"), ("llama4_text", "*.feed_forward.sh*")]
)
def test_memory_is_planned_for_the_experts_alone_if_the_rest_is_skipped(tmp_path, family, dense):
    settings = {"quant_algo": "NVFP4", "ignore": ["*.self_attn*", "*.per_layer*", dense]}
    layers = {"interleave_moe_layer_step": 1} if family == "llama4_text" else {}
    tiny_config(family, quantization_config=settings, **layers).save_pretrained(tmp_path)
    weights = resolve(tmp_path, load_format="dummy").weights
    sizes = Counter()
    for linear in build_model(Shard(weights.architecture)).layers.linears:
        if ".layers." in linear.name and not linear.name.endswith("mlp.gate"):
            sizes[linear.routed] += sum(axis.size for axis in linear.outputs.values()) * linear.inputs.size
    assert weights.scheme.layers.average == pytest.approx((2 * sizes[False] + 4.625 / 8 * sizes[True]) / sizes.total())


def test_modelopts_own_config_file_and_a_mixture_are_read(plain, hub, tmp_path):
    weights = write_modelopt(plain, hub.folder, lambda name: "NVFP4" if "mlp" in name else "FP8")
    layers = {"model.layers.0.self_attn.q_proj": {"quant_algo": "FP8"}, DOWN: {"quant_algo": "NVFP4", "group_size": 16}}
    settings = {"producer": {}, "quantization": {"quant_algo": "MIXED_PRECISION", "quantized_layers": layers}}
    (hub.folder / "hf_quant_config.json").write_text(json.dumps(settings), encoding="utf-8-sig")
    check_held(Shards("team/model", tp=2), weights)
    check_scores(hub.folder, Oracle(with_tensors(plain, tmp_path / "plain", weights)).logprobs(PROMPT))


@pytest.mark.parametrize("algorithm", ["FP8", "NVFP4"])
def test_modelopts_stacks_of_llama_4s_experts_are_read(tmp_path, algorithm):
    sizes = SIZES | {"intermediate_size": 64, "num_hidden_layers": 2, "num_local_experts": 2}
    tensors = load_file(
        (source := write_model(tmp_path / "source", family="llama4_text", **sizes)) / "model.safetensors"
    )
    weights = dict(tensors)
    for name in [name for name in weights if name.endswith("_proj")]:
        own, weight = modelopt_module(algorithm, *tensors[name].shape[:0:-1])
        for last, each in [*own.items(), ("dequantized", weight)]:
            own[last] = torch.stack([each.T, each.view(torch.uint8).flip(0).view(each.dtype).T]) if each.ndim else each
        tensors[name], weights[name] = own.pop("weight"), own.pop("dequantized")
        tensors |= {f"{name}_{last}": each for last, each in (own | {"input_scale": torch.tensor(1.0)}).items()}
    model = with_tensors(source, tmp_path / "model", tensors, quantization_config={"quant_algo": algorithm})
    check_scores(model, Oracle(with_tensors(source, tmp_path / "plain", weights)).logprobs(PROMPT))


@pytest.mark.parametrize(
    ("settings", "scale", "beside"),
    [
        (
            {"quant_method": "fp8", "fmt": "float8_e4m3fn", "weight_block_size": None},
            "weight_scale_inv",
            "activation_scale",
        ),
        ({"quant_method": "fbgemm_fp8", "activation_scale_ub": 1200.0}, "weight_scale", "input_scale"),
    ],
)
def test_mistrals_and_metas_fp8_are_held_exactly(plain, tmp_path, settings, scale, beside):
    weights = load_file(plain / "model.safetensors")
    own, weight = modelopt_module("FP8" if "fmt" in settings else "by row", 256, 768)
    own = {"weight": own["weight"], scale: own["weight_scale"].view(-1, 1).squeeze(0), beside: torch.tensor(1.0)}
    tensors = weights | {f"{DOWN}.{last}": each for last, each in own.items()}
    model = with_tensors(plain, tmp_path / "model", tensors, quantization_config=settings)
    check_held(Shards(model, tp=2), weights | {f"{DOWN}.weight": weight})


@pytest.mark.parametrize(
    ("changes", "message"),
    [
        ({"weight_scale_2": None}, "down_proj.weight_scale_2 is missing"),
        ({"weight_scale_2": torch.tensor(torch.inf)}, "weight_scale_2 is inf"),
        ({"weight_scale": torch.full((256, 48), torch.nan).to(FP8)}, "weight_scale has values that are not numbers"),
        ({"weight_scale": torch.ones(256, 24).to(FP8)}, r"shape \[256, 24\]; the config calls for \[256, 48\]"),
        ({"pre_quant_scale": torch.ones(768)}, "has the tensor .*pre_quant_scale"),
    ],
)
def test_a_wrong_fp4_tensor_is_named(plain, tmp_path, changes, message):
    write_modelopt(plain, tmp_path / "model", lambda name: DOWN in name and "NVFP4", quant_algo="NVFP4")
    tensors = load_file(file := tmp_path / "model" / "model.safetensors")
    tensors |= {f"{DOWN}.{last}": each for last, each in changes.items()}
    save_file({name: each.clone() for name, each in tensors.items() if each is not None}, file)
    with pytest.raises(SetupError, match=message):
        Shards(tmp_path / "model")
