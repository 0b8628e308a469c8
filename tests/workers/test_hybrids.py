"""The families with recurrent layers: how they are sharded, and the forms in which their makers release them."""

import json
import re
from collections import Counter
from functools import cache

import pytest
import torch
from safetensors.torch import load_file
from transformers import AutoConfig, AutoModelForImageTextToText

from adapters import PeftOracle, pin, write_adapter
from quantizing import random_bytes, with_tensors, write_gptq
from replicas import LocalReplica
from saving import Shards, resolve
from shardline_core.errors import SetupError
from shardline_workers.checkpoints.sensitivity import measure_sensitivity
from shardline_workers.models.config import read_config
from tiny import Oracle, randomize, tiny_config, write_model

PROMPT = [(7 * i * i + 3) % 290 for i in range(40)]
ONE_OF_EACH = ["qwen3_next", "nemotron_h", "lfm2"]  # a family for each recurrent mixer
# Quantized formats need whole groups.
EVEN = {"hidden_size": 128, "intermediate_size": 128, "moe_intermediate_size": 128, "head_dim": 64}
EVEN |= {"initializer_range": 0.05}
EVEN_DELTA = EVEN | {"linear_key_head_dim": 48, "linear_value_head_dim": 64, "shared_expert_intermediate_size": 128}
EVEN_MAMBA = EVEN | {"mamba_head_dim": 64, "moe_latent_size": 128, "moe_shared_expert_intermediate_size": 128}
E2M1 = torch.tensor([0, 0.5, 1, 1.5, 2, 3, 4, 6, 0, -0.5, -1, -1.5, -2, -3, -4, -6])


@pytest.fixture(scope="module")
def written(tmp_path_factory):
    return cache(lambda family, **config: write_model(tmp_path_factory.mktemp(family), family=family, **config))


def assert_scores(model, oracle, **flags):
    assert LocalReplica(model, **flags).score(PROMPT) == pytest.approx(oracle.logprobs(PROMPT), abs=2e-4)


def architecture(config):
    return read_config(config, "config.json", {}, "", {}).architecture


@pytest.mark.parametrize(
    ("family", "config", "tp"),
    [
        ("qwen3_5_text", {}, 8),  # each key head is copied four times, and two ranks have no head
        ("qwen3_5_text", {"linear_num_key_heads": 3, "linear_conv_kernel_dim": 1}, 2),
        ("nemotron_h", {"n_groups": 3, "moe_latent_size": None, "use_bias": True, "use_conv_bias": False}, 7),
        ("granitemoehybrid", {"mamba_n_groups": 4, "num_local_experts": 0, "position_embedding_type": "rope"}, 3),
        ("lfm2_moe", {"use_expert_bias": False, "norm_topk_prob": False}, 4),
    ],
    ids=str,
)
def test_heads_may_be_shared_unevenly_or_among_more_ranks(written, family, config, tp):
    model = written(family, **config)
    assert_scores(model, Oracle(model), tp=tp, step_tokens=17)


@pytest.mark.parametrize("family", ONE_OF_EACH)
def test_a_quantized_save_loads_at_another_tp(written, tmp_path, family):
    shards = Shards(written(family), tp=7, quantize="int4-32")
    saved, fresh = shards.save(tmp_path / "save"), LocalReplica(written(family), tp=2, quantize="int4-32")
    assert Shards(saved, tp=2).checksum == shards.checksum
    assert LocalReplica(saved, tp=2).score(PROMPT) == fresh.score(PROMPT)


@pytest.mark.parametrize("family", ONE_OF_EACH)
def test_quantizing_spares_only_the_routers_and_the_gates_of_the_state(written, family):
    weights = (shards := Shards(written(family), "reference", quantize="int8")).weights
    names = {linear.name: hasattr(linear.matrix.weight, "scales") for linear in shards.ranks[0][0].linears}
    assert names == {name: not re.search(r"(\.gate|_b|_dt)(\+|$)", name) for name in names}
    measured = measure_sensitivity(weights, PROMPT[:20], 1)
    assert [matrix.name for matrix in measured] == [name for name in names if names[name]]
    assert all(0 < matrix.divergence < 10 for matrix in measured if ".experts." not in matrix.name)


@pytest.mark.filterwarnings("ignore::UserWarning")  # PEFT's advice
@pytest.mark.parametrize(
    ("family", "modules"),
    [
        ("qwen3_5_text", "all-linear"),
        ("qwen3_next", ["in_proj_qkvz", "in_proj_ba", "out_proj", "q_proj"]),
        ("granitemoehybrid", ["in_proj", "shared_mlp.input_linear", "shared_mlp.output_linear"]),
        ("nemotron_h", ["in_proj", "q_proj", "fc1_latent_proj", "fc2_latent_proj", "shared_experts.up_proj"]),
        ("lfm2", "all-linear"),
    ],
    ids=str,
)
def test_an_adapter_of_fused_matrices_matches_peft(written, tmp_path, family, modules):
    adapter = pin(write_adapter(tmp_path, written(family), target_modules=modules), written(family))
    (replica := LocalReplica(written(family), tp=3)).hold(adapter)
    answer = replica.answer(PROMPT, adapter=adapter, max_tokens=0, score_prompt=True)
    expected = PeftOracle(written(family), tmp_path).logprobs(PROMPT)
    assert [entry.chosen for entry in answer.prompt_logprobs] == pytest.approx(expected, abs=2e-4)


@pytest.mark.filterwarnings("ignore::UserWarning")
def test_an_adapter_of_a_convolution_is_refused(written, tmp_path):
    write_adapter(tmp_path, written("lfm2"), target_modules=["conv.conv"], r=72)
    with pytest.raises(SetupError, match=r"conv\.conv, and a convolution takes no adapter"):
        pin(tmp_path, written("lfm2"))


def block_fp8(weight):
    """Returns a matrix's values, the scales of its blocks, and what they stand for. It may be a stack of matrices."""
    scales = (1 + torch.rand(*weight.shape[:-2], *(-(-size // 128) for size in weight.shape[-2:]))) / 1000
    spread = scales.repeat_interleave(128, -2).repeat_interleave(128, -1)[..., : weight.shape[-2], : weight.shape[-1]]
    values = (weight / spread).to(torch.float8_e4m3fn)
    return values, scales, values.float() * spread


def assert_served_exactly(model, plain, scratch, kind=()):
    """The reference back end does not round activations."""
    oracle = Oracle(plain, *kind)
    assert_scores(model, oracle, tp=2, backend="reference", dtype="float32")
    saved = Shards(model, tp=3, dtype="float32").save(scratch / "save")
    rounded = torch.tensor(LocalReplica(saved, tp=2).score(PROMPT))
    assert (rounded - torch.tensor(oracle.logprobs(PROMPT))).abs().mean() < 0.1


@pytest.mark.parametrize("kind", ["qwen3_5_moe", "qwen3_vl_moe"])
def test_a_vision_model_in_block_fp8_loads_as_qwen_releases_it(tmp_path, kind):
    """Qwen3.5 has a head for multi-token prediction, and Qwen3-VL stores its experts transposed."""
    sizes = EVEN_DELTA if kind == "qwen3_5_moe" else EVEN | {"moe_intermediate_size": 256}
    tower = {"depth": 1, "hidden_size": 16, "intermediate_size": 16, "num_heads": 2, "deepstack_visual_indexes": []}
    config = AutoConfig.for_model(kind, text_config=tiny_config(f"{kind}_text", **sizes).to_dict(), vision_config=tower)
    torch.manual_seed(0)
    randomize(model := AutoModelForImageTextToText.from_config(config)).save_pretrained(source := tmp_path / "source")
    weights = load_file(source / "model.safetensors") if kind == "qwen3_5_moe" else dict(model.state_dict())
    tensors = weights | {"mtp.fc.weight": torch.ones(2, 2), "mtp.layers.0.mlp.gate.weight": torch.ones(2, 2)}
    for name in filter(re.compile(r".*language_model.*_proj(_qkv|_z)?(\.weight)?").fullmatch, list(weights)):
        values, scales, weights[name] = block_fp8(weights[name])
        stored = (values.mT, scales.mT) if values.ndim == 3 else (values, scales)
        tensors[name], tensors[f"{name}_scale_inv"] = stored
    settings = {"quant_method": "fp8", "activation_scheme": "dynamic", "weight_block_size": [128, 128]}
    released = with_tensors(source, tmp_path / "released", tensors, quantization_config=settings)
    plain = with_tensors(source, tmp_path / "plain", weights)
    assert_served_exactly(released, plain, tmp_path, [AutoModelForImageTextToText])
    stacks = {name: each.mT for name, each in weights.items() if name.endswith("_proj")}
    assert Shards(with_tensors(source, tmp_path / "bf16", weights | stacks)).checksum == Shards(plain).checksum


def test_nemotron_in_nvfp4_and_fp8_loads_as_nvidia_releases_it(written, tmp_path):
    source = written("nemotron_h", **EVEN_MAMBA)
    weights = load_file(source / "model.safetensors")
    tensors = weights | {"mtp.layers.0.eh_proj.weight": torch.ones(2, 2)}
    for name in filter(re.compile(r"backbone.*(up|down|in|out)_proj\.weight").fullmatch, list(weights)):
        (outputs, inputs), overall = weights[name].shape, torch.tensor(0.002)
        if "experts" in name:
            pairs = random_bytes(0, 256, outputs, inputs // 2)
            scales = random_bytes(60, 90, outputs, inputs // 16).view(torch.float8_e4m3fn)
            codes = torch.stack([pairs & 15, pairs >> 4], -1).flatten(1).int()
            weights[name] = E2M1[codes] * (scales.float() * overall).repeat_interleave(16, 1)
            tensors |= {name: pairs, f"{name}_scale": scales, f"{name}_scale_2": overall}
        else:
            tensors |= {name: (weights[name] / overall).to(torch.float8_e4m3fn), f"{name}_scale": overall}
            weights[name] = tensors[name].float() * overall
        tensors[name.replace("weight", "input_scale")] = torch.tensor(1.0)
    tensors |= {f"backbone.layers.2.mixer.{x}_proj.{x}_scale": torch.tensor(1.0) for x in "kv"}
    released = with_tensors(source, tmp_path / "released", tensors)
    layers = {"backbone.layers.0.mixer.in_proj": {"quant_algo": "FP8"}}
    layers["backbone.layers.4.mixer.experts.0.up_proj"] = {"quant_algo": "NVFP4", "group_size": 16}
    settings = {"quant_algo": "MIXED_PRECISION", "kv_cache_quant_algo": "FP8", "quantized_layers": layers}
    (released / "hf_quant_config.json").write_text(json.dumps({"quantization": settings}))
    assert_served_exactly(released, with_tensors(source, tmp_path / "plain", weights), tmp_path)


@pytest.mark.parametrize(
    ("family", "skipped"),
    [
        (
            "nemotron_h",
            ["backbone.layers.[012].mixer*", "backbone.layers.3.mixer.in_proj", "*.mixer.out_proj", "*.fc*"],
        ),
        ("qwen3_5_moe_text", ["*.in_proj_qkv", "*.in_proj_[zba]", "*.out_proj", "*.self_attn.[qkvo]_proj"]),
    ],
)
def test_memory_is_planned_by_the_makers_names_for_what_is_not_quantized(tmp_path, family, skipped):
    tiny_config(family, quantization_config={"quant_algo": "NVFP4", "ignore": skipped}).save_pretrained(tmp_path)
    weights, sizes = resolve(tmp_path, load_format="dummy").weights, Counter()
    for projection, count in weights.shard(0).projections:
        for name, rows in () if projection.precise else projection.outputs.items():
            sizes["expert" in name] += rows.size * projection.inputs.size * projection.copies * count
    assert weights.scheme.layers.average == pytest.approx((2 * sizes[False] + 4.625 / 8 * sizes[True]) / sizes.total())


def test_granites_stacked_experts_may_be_fp8(written, tmp_path):
    source = written("granitemoehybrid", hidden_size=128, intermediate_size=128)
    weights = load_file(source / "model.safetensors")
    tensors = dict(weights)
    for name in filter(re.compile(r".*(block_sparse_moe\.\w+_linear|in_proj)\.weight").fullmatch, list(weights)):
        scales = tensors[f"{name}_scale"] = weights[name].abs().amax(-1, keepdim=True) / 448
        tensors[name] = (weights[name] / scales).to(torch.float8_e4m3fn)
        weights[name] = tensors[name].float() * scales
    released = with_tensors(source, tmp_path / "released", tensors, quantization_config={"quant_method": "fbgemm_fp8"})
    assert_served_exactly(released, with_tensors(source, tmp_path / "plain", weights), tmp_path)


def test_rows_that_take_turns_are_parted_in_a_matrix_stored_by_columns(written, tmp_path):
    source = written("qwen3_next", **EVEN_DELTA)
    weights = write_gptq(source, released := tmp_path / "released", group_size=64, desc_act=True)
    assert_served_exactly(released, with_tensors(source, tmp_path / "plain", weights), tmp_path)


def test_a_fused_tensor_of_another_height_is_refused_by_its_own_name(written):
    with pytest.raises(SetupError, match=r"backbone.layers.0.mixer.conv1d.bias has the shape \[152\].* 160 rows"):
        Shards(written("nemotron_h"), hf_overrides={"ssm_state_size": 22})


def test_a_language_model_saved_alone_may_keep_the_vision_models_name():
    alone = tiny_config("qwen3_5_text").to_dict()
    assert architecture(alone | {"architectures": ["Qwen3_5ForConditionalGeneration"]}) == architecture(alone)


def test_nemotrons_first_spelling_reads_as_its_later_one():
    later = {"layers_block_type": ["mamba", "mlp", "attention", "moe"], "head_dim": 64}
    first = {"hybrid_override_pattern": "M-*E", "attention_head_dim": 64, "rms_norm_eps": 1e-5, "time_step_rank": 8}
    first |= {"time_step_limit": [0.0, float("inf")], "rope_theta": 10000, "mamba_num_groups": 8}
    assert architecture(first | {"model_type": "nemotron_h"}) == architecture(later | {"model_type": "nemotron_h"})


def test_lfm2s_first_spelling_reads_as_its_later_one():
    both = {"model_type": "lfm2", "num_hidden_layers": 2, "hidden_size": 64, "num_attention_heads": 8}
    later = {"layer_types": ["conv", "full_attention"], "intermediate_size": 512, "block_auto_adjust_ff_dim": False}
    first = {"full_attn_idxs": [1], "block_ff_dim": 600, "block_dim": 64, "conv_dim": 64, "num_heads": 8}
    first |= {"block_use_swiglu": True, "use_pos_enc": True, "block_use_xavier_init": True, "rope_theta": 1e6}
    assert architecture(both | first).layer_specs == architecture(both | later).layer_specs


@pytest.mark.parametrize(
    ("family", "axes"), [("qwen2_5_vl_text", (0, 0, 1, 2, 2, 2)), ("qwen3_vl_text", (0, 1, 2, 0, 0, 2))]
)
def test_m_ropes_axes_come_in_sections_or_take_turns(family, axes):
    assert architecture(tiny_config(family).to_dict()).attentions[0].rope.axes == axes
