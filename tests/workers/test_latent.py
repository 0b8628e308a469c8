"""The families with latent attention: their answers' bits, their makers' checkpoints, and what they refuse."""

import json
import re
from functools import cache, partial

import pytest
import torch
from msgspec.structs import replace
from safetensors.torch import load_file

from adapters import PeftOracle, pin, write_adapter
from quantizing import check_held, pack, random_bytes, with_tensors
from replicas import LocalReplica, make_spec
from saving import Shards
from shardline_core.errors import SetupError
from shardline_workers.checkpoints.sensitivity import measure_sensitivity
from shardline_workers.models.config import read_config
from tiny import Oracle, tiny_config, write_model

PROMPT = [(7 * i * i + 3) % 301 for i in range(300)]
SHORT = PROMPT[:60]  # longer than an indexer's 37 picks
# Whole groups of every format, and more than one of FP8's blocks, which a rank's heads cut through.
EVEN = {"hidden_size": 160, "intermediate_size": 96, "moe_intermediate_size": 96, "n_shared_experts": 1}
EVEN |= {"kv_lora_rank": 160, "q_lora_rank": 64, "qk_nope_head_dim": 32, "v_head_dim": 48, "attention_bias": False}
EVEN |= {"n_routed_experts": 6, "initializer_range": 0.05, "num_hidden_layers": 2}
E2M1 = torch.tensor([0, 0.5, 1, 1.5, 2, 3, 4, 6, 0, -0.5, -1, -1.5, -2, -3, -4, -6])
FP8 = torch.float8_e4m3fn
PREDICTOR = ("embed_tokens", "enorm", "eh_proj", "shared_head.head", "self_attn.kv_b_proj", "mlp.experts.0.up_proj")


@pytest.fixture(scope="module")
def written(tmp_path_factory):
    return cache(lambda family, **config: write_model(tmp_path_factory.mktemp(family), family=family, **config))


def architecture_of(family, **changes):
    config = json.loads(json.dumps(tiny_config(family).to_dict())) | changes
    return read_config(config, "config.json", {}, "", {}).architecture


@pytest.mark.parametrize(("family", "quantize"), [("deepseek_v2", "int4-32"), ("glm_moe_dsa", "none")])
def test_an_answer_is_the_same_in_a_batch_from_the_cache_and_after_preemption(written, family, quantize):
    asked = {"max_tokens": 40, "logprobs": 2, "seed": 1}
    replica = LocalReplica(written(family), threads=2, quantize=quantize, dtype="bfloat16")
    alone, cached = (replica.answer(PROMPT[:270], **asked) for _ in range(2))
    replica.restart(replace(replica.spec, step_tokens=31, kv_cache_tokens=400, max_model_len=400))
    for start in range(1, 4):
        replica.submit(PROMPT[start : 9 * start], max_tokens=90)
    assert replica.answer(PROMPT[:270], **asked) == alone == cached
    assert cached.cached_tokens == 256 and replica.report.load.preemptions > 0


def test_a_rank_may_hold_no_head_and_an_indexer_may_pick_every_position(written):
    model = written("deepseek_v32", index_topk=4096)
    assert LocalReplica(model, tp=7).score(SHORT) == pytest.approx(Oracle(model).logprobs(SHORT), abs=2e-4)


def test_equal_scores_go_to_the_earlier_position(written, monkeypatch):
    """With two heads, a quarter of the scores are zero. transformers breaks ties in this way only if it is asked."""
    from transformers.models.deepseek_v32 import modeling_deepseek_v32 as theirs

    monkeypatch.setattr(theirs, "select_topk_indices", partial(theirs.select_topk_indices, deterministic=True))
    model = written("deepseek_v32", index_n_heads=2)
    expected = Oracle(model).logprobs(PROMPT)
    assert LocalReplica(model, tp=2, step_tokens=53).score(PROMPT) == pytest.approx(expected, abs=2e-4)


def block_fp8(weight):
    scales = (1 + torch.rand([-(-size // 128) for size in weight.shape])) / 1000
    spread = torch.kron(scales, torch.ones(128, 128))[: weight.shape[0], : weight.shape[1]]
    values = (weight / spread).to(FP8)
    return {"weight": values, "weight_scale_inv": scales}, values.float() * spread


def nvfp4(weight):
    (outputs, inputs), overall = weight.shape, torch.tensor(0.004)
    pairs, scales = random_bytes(0, 256, outputs, inputs // 2), random_bytes(60, 80, outputs, inputs // 16).view(FP8)
    held = E2M1[torch.stack([pairs & 15, pairs >> 4], -1).flatten(1).int()]
    own = {"weight": pairs, "weight_scale": scales, "weight_scale_2": overall, "input_scale": torch.tensor(1.0)}
    return own, held * (scales.float() * overall).repeat_interleave(16, 1)


def int4(weight):
    scales = (weight.unflatten(1, (-1, 32)).abs().amax(2) / 7).bfloat16()
    spread = scales.float().repeat_interleave(32, 1)
    values = (weight / spread).round().clamp(-8, 7)
    own = {"weight_packed": pack(values + 8, 4), "weight_scale": scales, "weight_shape": torch.tensor(weight.shape)}
    return own, values * spread


def quantized(source, modules, quantize):
    """Returns the tensors with those modules quantized, and the weights that they stand for."""
    weights, tensors = load_file(source / "model.safetensors"), {}
    for name in list(weights):
        module, own = name.removesuffix(".weight"), None
        if re.search(modules, module):
            own, weights[name] = quantize(weights[name])
        tensors |= {f"{module}.{last}": each.clone() for last, each in own.items()} if own else {name: weights[name]}
    return tensors, weights


def assert_served_exactly(model, source, weights, scratch):
    """The reference back end does not round activations."""
    expected = Oracle(with_tensors(source, scratch / "plain", weights)).logprobs(SHORT)
    shards = Shards(model, tp=4, dtype="float32")
    check_held(shards, weights)
    assert Shards(saved := shards.save(scratch / "save"), tp=2).checksum == shards.checksum
    assert LocalReplica(saved, tp=3, backend="reference").score(SHORT) == pytest.approx(expected, abs=1e-3)
    rounded = LocalReplica(model, tp=2, dtype="bfloat16").score(SHORT)
    assert (torch.tensor(rounded) - torch.tensor(expected)).abs().mean() < 0.1


def test_deepseek_loads_in_block_fp8_with_its_layer_for_multi_token_prediction(written, tmp_path):
    source = written("deepseek_v32", **EVEN)
    tensors, weights = quantized(source, r"(?<!weights)_proj(_with_mqa)?$|indexer\.w(k|q_b)$", block_fp8)
    tensors |= {f"model.layers.2.{name}.weight": torch.ones(2, 2) for name in PREDICTOR}
    tensors["model.layers.2.self_attn.kv_b_proj.weight_scale_inv"] = torch.ones(1, 1)
    settings = {"quant_method": "fp8", "fmt": "e4m3", "scale_fmt": "ue8m0", "weight_block_size": [128, 128]}
    makers = {"ep_size": 1, "moe_layer_freq": 1, "scoring_func": "sigmoid", "num_nextn_predict_layers": 1}
    model = with_tensors(source, tmp_path / "model", tensors, quantization_config=settings, **makers)
    assert_served_exactly(model, source, weights, tmp_path)


def test_glm_5_loads_in_nvfp4_with_its_attention_left_wide(written, tmp_path):
    source = written("glm_moe_dsa", **EVEN)
    tensors, weights = quantized(source, r"\.experts\.", nvfp4)
    tensors["model.layers.1.self_attn.k_scale"] = torch.tensor(1.0)
    settings = {"quant_algo": "NVFP4", "exclude_modules": ["model.layers.0*", "*.self_attn*", "*.shared_experts*"]}
    model = with_tensors(source, tmp_path / "model", tensors)
    (model / "hf_quant_config.json").write_text(json.dumps({"quantization": settings}))
    assert_served_exactly(model, source, weights, tmp_path)


def test_kimi_k2_5_loads_its_text_from_int4(written, tmp_path):
    source = written("deepseek_v3", **EVEN)
    tensors, weights = quantized(source, r"\.experts\.", int4)
    tensors = {f"language_model.{name}": each for name, each in tensors.items()}
    tensors |= {f"{name}.weight": torch.ones(2, 2) for name in ("vision_tower.patch_embed.proj", "mm_projector.proj.0")}
    settings = {
        "quant_method": "compressed-tensors",
        "format": "pack-quantized",
        "config_groups": {"0": {"targets": ["Linear"], "weights": {"num_bits": 4, "group_size": 32}}},
        "ignore": ["lm_head", "re:.*self_attn.*", "re:.*shared_experts.*", r"re:.*mlp\.(gate|up|down)_proj.*"],
    }
    text = json.loads((source / "config.json").read_text()) | {"model_type": "kimi_k2", "torchscript": False}
    config = {"architectures": ["KimiK25ForConditionalGeneration"], "model_type": "kimi_k25", "vision_config": {}}
    model = with_tensors(source, tmp_path / "model", tensors)
    (model / "config.json").write_text(json.dumps(config | {"text_config": text | {"quantization_config": settings}}))
    assert_served_exactly(model, source, weights, tmp_path)


@pytest.mark.parametrize("architectures", [None, ["DeepseekV3ForCausalLM"]])
def test_kimi_k2_is_deepseek_v3_under_another_name(architectures):
    kimi = architecture_of("deepseek_v3", model_type="kimi_k2", architectures=architectures, seq_aux=True)
    assert kimi == architecture_of("deepseek_v3")


@pytest.mark.parametrize("family", ["deepseek_v2", "glm_moe_dsa"])
def test_a_quantized_save_loads_at_another_tp(written, tmp_path, family):
    saved = Shards(written(family), tp=3, quantize="int4-32").save(tmp_path / "save")
    fresh = LocalReplica(written(family), tp=2, quantize="int4-32")
    assert LocalReplica(saved, tp=2).score(SHORT) == fresh.score(SHORT)


def test_the_harm_of_quantizing_is_measured_through_the_cache(written):
    matrices = measure_sensitivity(make_spec(written("deepseek_v32")).weights, SHORT[:45], 1)
    attention = [each for each in matrices if "self_attn" in each.name and "indexer" not in each.name]
    assert len(attention) == 6 and all(0 < each.divergence < 10 for each in attention)


@pytest.mark.filterwarnings("ignore::UserWarning")  # PEFT's advice
def test_an_adapter_may_change_any_of_attentions_matrices_but_the_absorbed_one(written, tmp_path):
    model, modules = written("deepseek_v32"), ["q_a_proj", "q_b_proj", "kv_a_proj_with_mqa", "o_proj", "wq_b", "wk"]
    adapter = pin(write_adapter(tmp_path / "taken", model, target_modules=modules), model)
    (replica := LocalReplica(model, tp=2)).hold(adapter)
    scores = replica.answer(SHORT, adapter=adapter, max_tokens=0, score_prompt=True).prompt_logprobs
    expected = PeftOracle(model, tmp_path / "taken").logprobs(SHORT)
    assert [each.chosen for each in scores] == pytest.approx(expected, abs=2e-4)
    with pytest.raises(SetupError, match="kv_b_proj, and latent attention takes no adapter there"):
        pin(write_adapter(tmp_path / "refused", model, target_modules=["kv_b_proj"]), model)


@pytest.mark.parametrize(
    ("family", "changes", "message"),
    [
        ("deepseek_v2", {"topk_method": "noaux_tc"}, "topk_method has 'noaux_tc'"),
        ("deepseek_v2", {"scoring_func": "sigmoid"}, "scoring_func"),
        ("deepseek_v2", {"n_group": None}, "n_group is None"),
        ("deepseek_v3", {"moe_layer_freq": 2}, "moe_layer_freq is 2"),
        ("deepseek_v3", {"kv_lora_rank": 2048}, "kv_lora_rank is 2048; it must be from 1 to 1024"),
        ("deepseek_v3", {"q_lora_rank": -1}, "q_lora_rank is -1"),
        ("deepseek_v3", {"qk_nope_head_dim": -24}, "qk_nope_head_dim is -24"),
        ("deepseek_v3", {"qk_rope_head_dim": 7}, "qk_rope_head_dim is 7"),
        ("deepseek_v3", {"v_head_dim": None}, "v_head_dim is None"),
        ("deepseek_v32", {"index_topk": 0}, "index_topk is 0"),
        ("deepseek_v32", {"index_head_dim": 8}, "index_head_dim is 8; it must be from 24"),
        ("deepseek_v32", {"rope_interleave": False}, "rope_interleave is false"),
        ("glm_moe_dsa", {"indexer_rope_interleave": False}, "indexer_rope_interleave is false"),
        ("glm_moe_dsa", {"indexer_types": ["shared"] * 4}, "begins with 'shared'"),
        ("glm_moe_dsa", {"indexer_types": ["full"]}, "indexer_types has 1 entries, for 4 layers"),
    ],
    ids=str,
)
def test_a_config_that_cannot_be_served_is_refused_by_its_key(family, changes, message):
    with pytest.raises(SetupError, match=message):
        architecture_of(family, **changes)
