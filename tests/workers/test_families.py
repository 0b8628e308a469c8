"""Each family's small random model against transformers, and the configs that are refused."""

import json
import pickle
import re
import shutil
import textwrap
from functools import cache
from hashlib import sha256
from pathlib import Path

import msgspec
import pytest
import torch
from msgspec.structs import replace
from safetensors.torch import load_file, save_file
from tensorizer import TensorSerializer
from transformers import AutoModelForCausalLM

from adapters import PeftOracle, pin, write_adapter
from replicas import LocalReplica, make_spec
from saving import Shards, travelled
from shardline_core.errors import SetupError
from shardline_kernels.backends import available_backends
from shardline_workers.checkpoints.sensitivity import measure_sensitivity
from shardline_workers.models import families
from shardline_workers.models.config import read_config
from shardline_workers.models.families import attention_only
from shardline_workers.models.families.family import Family
from shardline_workers.models.identity import identity
from tiny import FAMILIES, HYBRIDS, SIZES, WRAPPED, Oracle, tiny_config, write_model

PROMPT = [(7 * i * i + 3) % 301 for i in range(300)]  # past the window, and past one of the kernel's spans
LONG_PROMPT = PROMPT + PROMPT[::-1]
MIXTURES = ["mixtral", "qwen2_moe", "qwen3_moe", "granitemoe"]
# Between them, these have every block that Llama lacks.
VARIED = ["gemma2", "gemma4_text", "gpt_oss", "glm4_moe", "llama4_text"]
RELEASED = {"llama": "f9ebb138", "mistral": "6eaafa57", "qwen2": "fadb8a63", "qwen3": "44796fa4", "granite": "719a8f96"}
RELEASED |= {"phi3": "27cdc723", "mixtral": "801d92a3", "qwen2_moe": "4a12fddf", "qwen3_moe": "7436fee1"}
RELEASED |= {"granitemoe": "05a7fcec"}
LONGROPE = {"rope_type": "longrope", "rope_theta": 1e4, "partial_rotary_factor": 0.5}
LONGROPE |= {"short_factor": [1.0, 1.3, 1.7], "long_factor": [1.5, 4.0, 9.0]}


@pytest.fixture(scope="module")
def written(tmp_path_factory):
    return cache(lambda family: write_model(tmp_path_factory.mktemp(family), family=family))


def assert_matches(replica, oracle, prompt=PROMPT):
    """Decoding too: the tokens that it draws are scored by transformers."""
    answer = replica.answer(prompt, max_tokens=6, score_prompt=True, logprobs=0)
    ours = [entry.chosen for entry in answer.prompt_logprobs + answer.logprobs]
    assert ours == pytest.approx(oracle.logprobs(prompt + answer.tokens), abs=2e-4)


def edit_config(folder, drop=(), **changes):
    config = json.loads((folder / "config.json").read_text())
    (folder / "config.json").write_text(json.dumps({k: v for k, v in (config | changes).items() if k not in drop}))


DECODERS = [name for name, family in families.FAMILIES.items() if not family.encoder]  # test_pooling.py has the rest


def test_every_family_is_tested():
    assert (FAMILIES | WRAPPED).keys() == set(DECODERS)


def architecture_of(family, **changes):
    config = tiny_config(family, **changes).to_dict()
    return read_config(json.loads(json.dumps(config)), "config.json", {}, "", {}).architecture


@pytest.mark.parametrize("family", DECODERS)
def test_a_familys_test_model_holds_every_kind_of_layer(family):
    def kind(spec):
        shares = getattr(spec.mixer, "kv_source", None) is not None
        return replace(spec, mixer=replace(spec.mixer, kv_source=0)) if shares else spec

    def kinds(**changes):
        return set(map(kind, architecture_of(family, **changes).layer_specs))

    options = (FAMILIES | WRAPPED)[family]
    listed = {key: (options[key] * 64)[:64] for key in ("layer_types", "layers_block_type") if key in options}
    assert kinds() == kinds(num_hidden_layers=64, **listed)


@pytest.mark.parametrize("family", DECODERS)
def test_a_family_accounts_for_each_of_its_own_keys(monkeypatch, family):
    monkeypatch.setitem(families.FAMILIES, family, families.FAMILIES[family]._replace(first_release=False))
    assert architecture_of(family).family == family


@pytest.mark.parametrize("family", RELEASED)
def test_the_weights_version_hashes_what_the_first_release_did(family):
    config = {"model_type": family} | SIZES | FAMILIES[family] | {"head_dim": 2}  # whose one frequency is exactly 1
    hashed = identity(read_config(config, "config.json", {}, "", {}).architecture)
    assert sha256(msgspec.msgpack.encode(hashed)).hexdigest()[:8] == RELEASED[family]


@pytest.mark.parametrize("family", ["llama", "smollm3", "olmo2", *VARIED, *HYBRIDS])
def test_every_process_finds_the_same_weights_version(written, family):
    weights = make_spec(written(family)).weights
    assert weights.version == travelled(weights).version == pickle.loads(pickle.dumps(weights)).version


def test_a_family_that_does_not_read_its_own_key_refuses_it_even_as_a_default(monkeypatch):
    careless = Family("SmolLM3ForCausalLM", families.FAMILIES["llama"].layer, ("no_rope_layer_interval",))
    monkeypatch.setitem(families.FAMILIES, "smollm3", careless)
    with pytest.raises(SetupError, match=r"no_rope_layers is \[1, 1, 1, 0"):
        read_config({"model_type": "smollm3"}, "config.json", {}, "", {})


def test_a_family_of_the_first_release_only_warns_of_an_unknown_key(caplog):
    assert architecture_of("llama", trained_by="us", unsloth_fixed=True) == architecture_of("llama")
    assert caplog.messages == ['The config\'s trained_by is "us", which the llama family does not read']


@pytest.mark.parametrize("backend", available_backends())
def test_a_norm_of_all_heads_counts_each_once_however_they_are_cut(written, backend):
    for tp in (4, 7):  # at 4 a KV head is copied, and at 7 a rank also has no head
        assert_matches(LocalReplica(written("olmo2"), tp=tp, backend=backend), Oracle(written("olmo2")), PROMPT[:40])


def test_a_norm_of_all_heads_is_saved_once_however_they_are_cut(written, tmp_path):
    saved = Shards(written("olmo2"), tp=7).save(tmp_path / "save")
    assert Shards(saved, tp=4).checksum == Shards(written("olmo2")).checksum


@pytest.mark.parametrize(("family", "name"), [("llama", "gelu_new"), ("qwen2_moe", "gelu_pytorch_tanh")])
def test_the_activation_is_the_configs(tmp_path, family, name):
    oracle = Oracle(write_model(tmp_path, family=family, hidden_act=name))
    for backend in available_backends():
        assert_matches(LocalReplica(tmp_path, backend=backend), oracle, PROMPT[:40])
    assert make_spec(tmp_path).version != make_spec(tmp_path, hf_overrides={"hidden_act": "silu"}).version


@pytest.mark.parametrize("family", ["smollm3", "olmo2"])
def test_the_harm_of_quantizing_is_measured_for_every_matrix(written, family):
    weights = make_spec(written(family)).weights
    matrices = measure_sensitivity(weights, PROMPT[:20], 1)
    assert len(matrices) == 4 * len(weights.architecture.layer_specs)
    assert all(0 < matrix.divergence < 1 for matrix in matrices)


@pytest.mark.parametrize("family", VARIED)
def test_the_harm_of_quantizing_is_measured_through_every_block(written, family):
    matrices = measure_sensitivity(make_spec(written(family)).weights, PROMPT[:30], 1)
    assert all(0 < matrix.divergence < 10 for matrix in matrices if ".experts." not in matrix.name)


@pytest.mark.parametrize("family", FAMILIES)
def test_a_family_matches_at_any_tp(written, family):
    oracle, prompt = Oracle(written(family)), PROMPT if family in attention_only.FAMILIES else LONG_PROMPT
    for tp in (1, 2, 3):
        assert_matches(LocalReplica(written(family), tp=tp, step_tokens=97), oracle, prompt)
    assert_matches(LocalReplica(written(family), tp=2, backend="reference"), oracle, PROMPT[:40])


@pytest.mark.parametrize("backend", available_backends())
def test_a_rank_may_hold_none_of_the_experts(written, backend):
    assert_matches(LocalReplica(written("qwen2_moe"), tp=4, backend=backend), Oracle(written("qwen2_moe")), PROMPT[:40])


@pytest.mark.parametrize("family", ["gemma4_text", "gpt_oss"])
def test_a_rank_may_hold_no_head_of_a_layer_with_sinks_or_shared_kv(written, family):
    assert_matches(LocalReplica(written(family), tp=8), Oracle(written(family)), PROMPT[:40])


@pytest.mark.parametrize("family", [*MIXTURES, "glm4_moe", "minimax_m2", "qwen3_5_moe_text", "nemotron_h", "lfm2_moe"])
def test_experts_may_be_stacked_as_transformers_holds_them(tmp_path, family):
    write_model(tmp_path, family=family, original_format=False)
    assert_matches(LocalReplica(tmp_path, tp=2), Oracle(tmp_path), PROMPT[:40])


@pytest.mark.parametrize("quantize", ["none", "int8", "int4-32"])
@pytest.mark.parametrize("family", ["qwen2_moe", "mistral", "olmo2"])
def test_an_answer_does_not_depend_on_the_batch(written, family, quantize):
    asked = {"max_tokens": 20, "logprobs": 2, "seed": 1}
    alone = LocalReplica(written(family), quantize=quantize).answer(PROMPT[:270], **asked)
    crowded = LocalReplica(written(family), quantize=quantize, threads=3, step_tokens=31)
    for start in range(5):
        crowded.submit(PROMPT[start : start + 17 * start + 1], max_tokens=40)
    assert crowded.answer(PROMPT[:270], **asked) == alone


@pytest.mark.parametrize("family", [*VARIED, "gemma3_text", "ministral3", "glm4", "minimax_m2", "olmo3"])
def test_an_answer_is_the_same_alone_in_a_batch_and_from_the_cache(written, family):
    asked, flags = {"max_tokens": 12, "logprobs": 2, "seed": 1}, {"quantize": "int8", "dtype": "bfloat16"}
    replica = LocalReplica(written(family), threads=2, **flags)
    alone, cached = (replica.answer(PROMPT[:270], **asked) for _ in range(2))
    replica.restart(replace(replica.spec, step_tokens=31))
    for start in range(1, 5):
        replica.submit(PROMPT[start : 18 * start], max_tokens=30)
    assert replica.answer(PROMPT[:270], **asked) == alone == cached
    assert (alone.cached_tokens, cached.cached_tokens) == (0, 256)


def test_gemmas_residual_may_pass_float16_on_a_cpu(written, tmp_path):
    shutil.copytree(written("gemma3_text"), tmp_path, dirs_exist_ok=True)
    tensors = load_file(tmp_path / "model.safetensors")
    tensors["model.layers.0.post_feedforward_layernorm.weight"][:3] = 60000
    save_file({name: each.half() for name, each in tensors.items()}, tmp_path / "model.safetensors")
    expected = Oracle(tmp_path).logprobs(PROMPT[:40])
    assert LocalReplica(tmp_path, dtype="float16").score(PROMPT[:40]) == pytest.approx(expected, abs=5e-3)


@pytest.mark.parametrize(
    ("family", "unused", "foreign"),
    [
        ("glm4_moe", "model.layers.2.eh_proj.weight", "model.layers.3.eh_proj.weight"),
        ("gemma4_text", "model.layers.3.self_attn.k_proj.weight", "model.layers.1.self_attn.v_proj.weight"),
    ],
)
def test_only_the_tensors_that_a_maker_ships_unused_are_passed_over(written, tmp_path, family, unused, foreign):
    shutil.copytree(written(family), tmp_path, dirs_exist_ok=True)
    tensors = load_file(file := tmp_path / "model.safetensors")
    save_file(tensors | {unused: torch.ones(2, 2)}, file)
    assert Shards(tmp_path).checksum == Shards(written(family)).checksum
    save_file(tensors | {foreign: torch.ones(2, 2)}, file)
    with pytest.raises(SetupError, match=f"{foreign}, which its config has no place for"):
        Shards(tmp_path)


@pytest.mark.parametrize(("family", "maker"), [("llama", "Xverse"), ("qwen2", "MiMo")])
def test_another_makers_name_for_a_family_serves_as_that_family(written, tmp_path, family, maker):
    shutil.copytree(written(family), tmp_path, dirs_exist_ok=True)
    edit_config(tmp_path, architectures=[f"{maker}ForCausalLM"], model_type=maker.lower())
    file = tmp_path / "model.safetensors"
    save_file(load_file(file) | {"model.mtp_layers.0.input_proj.weight": torch.ones(2, 2)}, file)
    assert LocalReplica(tmp_path).score(PROMPT[:20]) == LocalReplica(written(family)).score(PROMPT[:20])


@pytest.mark.filterwarnings("ignore::UserWarning")  # PEFT's advice
@pytest.mark.parametrize(
    ("family", "config"),
    [
        ("gemma4_text", {"exclude_modules": ["proj"]}),
        ("gemma3_text", {"target_modules": ["q_proj", "embed_tokens", "lm_head"], "vocab_size": 310}),
        ("glm4", {}),
        ("gpt_oss", {"target_modules": ["q_proj", "v_proj", "o_proj"]}),
        ("llama4_text", {"exclude_modules": ["router"]}),
    ],
    ids=str,
)
def test_a_familys_adapter_matches_peft(written, tmp_path, family, config):
    adapter = pin(write_adapter(tmp_path, written(family), **config), written(family))
    (replica := LocalReplica(written(family), tp=2)).hold(adapter)
    oracles = PeftOracle(written(family), tmp_path, config.get("vocab_size")), Oracle(written(family))
    for own, oracle in zip((adapter, None), oracles, strict=True):
        answer = replica.answer(PROMPT[:40], adapter=own, max_tokens=0, score_prompt=True)
        ours = [entry.chosen for entry in answer.prompt_logprobs]
        assert ours == pytest.approx(oracle.logprobs(PROMPT[:40]), abs=2e-4)


@pytest.mark.parametrize("family", ["qwen2_moe", "granitemoe"])
def test_quantizing_covers_the_experts_and_spares_the_router(written, family):
    replica = LocalReplica(written(family), quantize="int8", backend="reference")
    for linear in replica.runners[0].layers.linears:
        assert hasattr(linear.matrix.weight, "scales") == (".mlp.gate+" not in linear.name + "+")
    pairs = zip(LocalReplica(written(family), quantize="int8", tp=2).score(PROMPT), replica.score(PROMPT), strict=True)
    assert sum(abs(native - plain) for native, plain in pairs) / len(PROMPT) < 0.03


def test_longrope_turns_all_of_a_sequence_anew_once_it_is_long(tmp_path):
    write_model(tmp_path, family="phi3", original_max_position_embeddings=48, rope_parameters=LONGROPE)
    oracle, replica = Oracle(tmp_path), LocalReplica(tmp_path, tp=2)
    for length in (48, 49, 100, 40):  # neither kind may take the other's cached blocks
        assert replica.score(PROMPT[:length]) == pytest.approx(oracle.logprobs(PROMPT[:length]), abs=2e-4)
    answer = replica.answer(PROMPT[:45], max_tokens=8, logprobs=0)
    expected = [oracle.logprobs(PROMPT[:45] + answer.tokens[: count + 1], unseen=1)[-1] for count in range(8)]
    assert [entry.chosen for entry in answer.logprobs] == pytest.approx(expected, abs=2e-4)
    assert (answer.cached_tokens, replica.report.load.preemptions) == (32, 0)


def test_longrope_loads_in_the_spelling_of_transformers_4(tmp_path):
    write_model(tmp_path, family="phi3", original_max_position_embeddings=48, rope_parameters=LONGROPE)
    expected = make_spec(tmp_path).weights.architecture
    scaling = {"type": "su", "short_factor": LONGROPE["short_factor"], "long_factor": LONGROPE["long_factor"]}
    edit_config(tmp_path, ["rope_parameters", "head_dim"], rope_scaling=scaling, partial_rotary_factor=0.5)
    assert make_spec(tmp_path).weights.architecture == expected


def test_ropes_by_layer_type_read_alike_in_either_spelling_and_take_overrides(written):
    new = json.loads((written("gemma3_text") / "config.json").read_text())
    older = {"rope_scaling": {"rope_type": "linear", "factor": 8.0}, "rope_local_base_freq": 100.0}
    old = {key: value for key, value in new.items() if key != "rope_parameters"} | older

    def ropes(config, **overrides):
        specs = read_config(config, "config.json", {}, "", overrides).architecture.layer_specs
        return [spec.mixer.rope for spec in specs]

    sliding, full = ropes(new)
    assert ropes(old) == [sliding, full]
    for change in (
        {"rope_theta": 5.0},
        {"rope_scaling": None},
        {"rope_scaling": {"rope_type": "linear", "factor": 2.0}},
    ):
        assert ropes(old, **change) == ropes(new, **change) == [sliding, ropes(new, **change)[1]] != [sliding, full]
    assert ropes(old, rope_local_base_freq=5.0) == ropes(new, rope_local_base_freq=5.0) != [sliding, full]


def test_llama_4s_first_configs_give_a_switch_as_a_number():
    first, later = (
        read_config({"model_type": "llama4_text", "attn_temperature_tuning": on}, "config.json", {}, "", {})
        for on in (4, True)
    )
    assert first == later


def test_a_rope_base_that_is_not_written_is_the_familys_own(written, tmp_path):
    (tmp_path / "config.json").write_bytes((written("mixtral") / "config.json").read_bytes())
    edit_config(tmp_path, ["rope_parameters"], rope_scaling={"type": "linear", "factor": 1.0})
    ours = make_spec(tmp_path, load_format="dummy").weights.architecture
    assert ours.layer_specs == make_spec(written("mixtral")).weights.architecture.layer_specs


@pytest.mark.parametrize("family", ["mistral", "qwen2", "qwen3", "phi3", "mixtral", "qwen2_moe", "smollm3"])
def test_layer_types_count_where_they_do_in_transformers(written, tmp_path, family):
    shutil.copytree(written(family), tmp_path, dirs_exist_ok=True)
    layers = (SIZES | FAMILIES[family])["num_hidden_layers"]
    edit_config(tmp_path, layer_types=["sliding_attention", "full_attention"] * (layers // 2))
    assert_matches(LocalReplica(tmp_path), Oracle(tmp_path), PROMPT[:40])


def test_every_layer_of_qwen3_moe_has_the_window(tmp_path):
    write_model(tmp_path, family="qwen3_moe", use_sliding_window=True, sliding_window=21)
    edit_config(tmp_path, layer_types=["sliding_attention", "full_attention"])
    assert_matches(LocalReplica(tmp_path), Oracle(tmp_path), PROMPT[:40])


def test_yarn_added_to_a_config_lengthens_its_context(tmp_path):
    write_model(tmp_path, family="qwen2", max_position_embeddings=100)
    scaling = {"type": "yarn", "factor": 4.0, "original_max_position_embeddings": 100}
    edit_config(tmp_path, ["rope_parameters", "layer_types"], rope_scaling=scaling, rope_theta=1e6)
    replica = LocalReplica(tmp_path)
    assert replica.spec.max_model_len == 400
    assert_matches(replica, Oracle(tmp_path))


@pytest.mark.parametrize(
    ("settings", "gain"),
    [
        ({}, 1.13863),
        ({"attn_factor": 0.87825}, 1),  # DeepSeek-R1-0528-Qwen3-8B cancels the gain
        ({"attn_factor": 0.5, "extrapolation_factor": 1.0}, 0.56931),
        ({"attention_factor": 0.5}, 0.5),
    ],
)
def test_yarns_attn_factor_multiplies_its_gain(settings, gain):
    scaling = {"rope_type": "yarn", "factor": 4.0, "original_max_position_embeddings": 256} | settings
    rope = architecture_of("qwen3", rope_parameters=scaling).layer_specs[0].mixer.rope
    assert rope.gain == pytest.approx(gain, abs=1e-5)


@pytest.mark.parametrize(
    ("family", "keys"),
    [
        ("qwen3_moe", {"use_qk_norm": True, "qkv_bias": False, "shared_expert_intermediate_size": 0}),
        ("qwen3", {"use_qk_norm": True, "qk_layernorm": True}),
        ("olmo2", {"qk_norm": True, "query_pre_attn_scalar": 24}),
        ("qwen2", {"attention_bias": True, "qkv_bias": True}),
        ("mistral", {"use_sliding_window": True}),
        ("llama", {"use_sliding_window": False, "sliding_window": 16, "attention_chunk_size": 1024}),
        ("gemma2", {"hidden_act": "gelu_pytorch_tanh", "sliding_window_size": 21, "cache_implementation": "hybrid"}),
        ("gpt_oss", {"experts_per_token": 4, "initial_context_length": 32}),
        ("minimax_m2", {"rotary_dim": 12, "scoring_func": "sigmoid", "attn_type_list": [1, 1], "use_mtp": True}),
    ],
    ids=str,
)
def test_a_key_that_says_what_the_family_does_anyway_changes_nothing(family, keys):
    assert architecture_of(family, **keys) == architecture_of(family)


def test_sampling_defaults_are_those_that_a_request_could_give(caplog):
    shipped = {"temperature": 0.6, "top_k": 20.0, "top_p": 95, "min_p": None, "repetition_penalty": True, "other": 1}
    defaults = read_config({"model_type": "llama"}, "config.json", shipped, "g.json", {}).sampling_defaults
    assert repr(defaults) == "{'temperature': 0.6, 'top_k': 20}"
    assert caplog.messages[0] == "top_p in g.json is 95, and is ignored: a request could not ask for it"


def test_suppressed_tokens_are_those_that_the_vocabulary_has():
    config, shipped = {"model_type": "llama", "vocab_size": 100}, {"suppress_tokens": [9, 100, 7]}
    assert read_config(config, "config.json", shipped, "g.json", {}).suppressed_tokens == (7, 9)


@pytest.mark.parametrize(
    ("family", "changes", "message"),
    [
        ("llama", {"sliding_window": 16}, "sliding_window is 16, which is not supported in the llama family"),
        ("llama", {"rope_interleaved": True}, "rope_interleaved"),
        ("llama", {"logits_scaling": 4}, "logits_scaling"),
        ("mistral", {"attn_logit_softcapping": 50.0}, "attn_logit_softcapping"),
        ("mistral", {"sliding_window": -1}, "sliding_window"),
        ("qwen2", {"dual_chunk_attention_config": {"chunk_size": 8}}, "dual_chunk_attention_config"),
        ("qwen2", {"layer_types": ["full_attention", "linear_attention"]}, "linear_attention"),
        ("qwen3", {"rope_parameters": {"rope_type": "default", "mrope_section": [4, 4, 4]}}, "mrope_section"),
        ("qwen3", {"is_causal": False}, "an embedding model .*is_causal"),
        ("qwen2", {"architectures": ["Qwen2ForProcessRewardModel"]}, "describes a reward model"),
        ("llama", {"architectures": ["LlamaForSequenceClassification"]}, "describes a classifier"),
        ("llama", {"_diffusers_version": "0.30.0"}, "diffusers"),
        ("llama", {"architectures": ["ChatGLMModel"]}, "The architecture ChatGLMModel is not supported"),
        ("llama", {"use_qk_norm": True}, "use_qk_norm.*--hf-overrides.*would change its answers"),
        ("olmo2", {"novel_gate": 1}, "changes its answers if its maker's code reads it"),
        ("qwen3", {"rope_parameters": {"rope_type": "yarn", "factor": 2.0, "attn_factor": 0}}, "keys by 0"),
        ("olmo2", {"novel_gate": False}, "novel_gate is false, which is not supported in the olmo2 family"),
        ("olmo2", {"layer_types": ["sliding_attention", "full_attention"]}, "layer_types"),
        ("gemma2", {"final_logit_softcapping": -1.0}, "final_logit_softcapping must be"),
        ("gemma2", {"query_pre_attn_scalar": 0}, "not a valid gemma2 config"),
        ("gemma2", {"hidden_activation": "relu"}, "hidden_activation 'relu'"),
        ("gemma3_text", {"attn_logit_softcapping": 50.0}, "attn_logit_softcapping is 50.0"),
        ("gemma4_text", {"use_bidirectional_attention": "all"}, "in both directions"),
        ("gemma4_text", {"num_kv_shared_layers": 3}, "num_kv_shared_layers 3, layer 1 has no KV"),
        ("gemma4_text", {"per_layer_config": {"1": {"intermediate_size": 8}}}, "per_layer_config sets .intermediate"),
        ("gemma4_text", {"per_layer_config": {"1": {"head_dim": 8}}}, "layer 1 and one that shares its KV"),
        ("gemma4_text", {"per_layer_config": {"1": {"head_dim": 514}}}, "head_dim is 514"),
        ("gpt_oss", {"experts_per_token": 2}, "experts_per_token is 2"),
        ("glm4_moe", {"n_group": 2}, "not a multiple of its n_group"),
        ("glm4_moe", {"scoring_func": "softmax"}, "scoring_func"),
        ("minimax_m2", {"attn_type_list": [0, 1]}, "attn_type_list"),
        ("llama4_text", {"floor_scale": 0}, "floor_scale"),
        ("olmo3", {"layer_types": ["chunked_attention"] * 4}, "chunked_attention"),
        ("smollm3", {"no_rope_layers": [1, 0]}, "not a valid smollm3 config"),
        ("qwen3_5_text", {"linear_num_value_heads": 5}, "5, is not a multiple of its linear_num_key_heads"),
        ("qwen3_5_text", {"linear_key_head_dim": 0}, "linear_key_head_dim is 0"),
        ("qwen3_5_text", {"attn_output_gate": False}, "attn_output_gate is false"),
        ("qwen3_5_text", {"output_gate_type": "sigmoid"}, "output_gate_type"),
        ("qwen3_5_text", {"rope_parameters": {"rope_type": "default", "mrope_section": [3]}}, "three counts"),
        ("qwen3_5_moe_text", {"mlp_only_layers": [0]}, "mlp_only_layers"),
        ("qwen3_next", {"hidden_act": "gelu_new"}, "a recurrent layer takes only silu"),
        ("granitemoehybrid", {"position_embedding_type": "alibi"}, "position_embedding_type"),
        ("granitemoehybrid", {"time_step_limit": [2.0, 1.0]}, "time_step_limit"),
        ("nemotron_h", {"mlp_hidden_act": "silu"}, "mlp_hidden_act"),
        ("nemotron_h", {"layers_block_type": ["mlp", "moe"]}, "all feed-forwards"),
        ("nemotron_h", {"moe_latent_size": 0}, "moe_latent_size is 0"),
        ("lfm2", {"conv_L_cache": 17}, "conv_L_cache is 17; it must be from 1 to 16"),
        ("lfm2", {"use_pos_enc": False}, "use_pos_enc"),
        ("granite", {"logits_scaling": 0}, "not a valid granite config"),
        ("granite", {"residual_multiplier": -1}, "residual_multiplier"),
        ("mixtral", {"num_experts_per_tok": 6}, "num_experts_per_tok is 6; it must be from 1 to 5"),
        ("mixtral", {"num_local_experts": 10**6}, "number of experts"),
        ("qwen2_moe", {"decoder_sparse_step": 0}, "not a valid qwen2_moe config"),
        ("qwen2_moe", {"num_hidden_layers": 10**9}, "the limit is 1024"),
        (
            "phi3",
            {"architectures": ["Phi3SmallForCausalLM"]},
            "Phi3SmallForCausalLM is not supported. Supported: Llama",
        ),
    ],
    ids=str,
)
def test_an_option_that_would_be_ignored_is_refused(written, tmp_path, family, changes, message):
    (tmp_path / "config.json").write_bytes((written(family) / "config.json").read_bytes())
    edit_config(tmp_path, **changes)
    with pytest.raises(SetupError, match=message):
        make_spec(tmp_path, load_format="dummy", model_impl="shardline")


@pytest.mark.parametrize(
    "family", ["phi3", "qwen2_moe", "qwen3_moe", "granitemoe", "smollm3", "olmo2", "glm4", "minimax_m2", *VARIED]
)
def test_a_familys_save_loads_at_another_tp(written, tmp_path, family):
    shards = Shards(written(family), tp=3, quantize="int4-32")
    saved, fresh = shards.save(tmp_path / "save"), LocalReplica(written(family), tp=2, quantize="int4-32")
    assert Shards(saved, tp=2).checksum == shards.checksum
    assert LocalReplica(saved, tp=2).score(PROMPT[:40]) == fresh.score(PROMPT[:40])


@pytest.mark.parametrize("family", ["phi3", "qwen2_moe", "granitemoe", "gpt_oss"])
def test_a_family_loads_from_a_module_that_tensorizer_wrote(written, tmp_path, family):
    serializer = TensorSerializer(tmp_path / "model.tensors")
    serializer.write_module(AutoModelForCausalLM.from_pretrained(written(family)))
    serializer.close()
    assert Shards(tmp_path, tp=2, model_config=str(written(family))).checksum == Shards(written(family)).checksum


def test_the_family_that_the_docs_add_matches(tmp_path, monkeypatch):
    page = (Path(__file__).parents[2] / "docs/models.md").read_text()
    code, added = textwrap.dedent(re.search(r"```python\n(.*?) *```", page, re.DOTALL)[1]), {}
    exec(code, vars(attention_only) | {"FAMILIES": added})
    [(name, family)] = added.items()
    monkeypatch.setitem(families.FAMILIES, name, family)
    monkeypatch.setitem(FAMILIES, name, eval(re.search(rf'`"{name}": (.*)`', page)[1]))
    assert_matches(LocalReplica(write_model(tmp_path, family=name), tp=2), Oracle(tmp_path), PROMPT[:40])
    assert all(f"`{each.architecture}`" in page for each in families.FAMILIES.values() if each is not family)
