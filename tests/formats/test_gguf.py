"""GGUF files that the gguf package wrote, against its own dequantized weights."""

import random

import numpy as np
import pytest
import torch
from gguf import GGMLQuantizationType
from huggingface_hub import constants
from transformers import AutoConfig
from transformers.modeling_rope_utils import ROPE_INIT_FUNCTIONS

from ggufs import write_gguf
from quantizing import PROMPT, SIZES, check_everywhere, check_held, check_scores, with_tensors
from replicas import LocalReplica, make_spec
from saving import Shards, resolve
from shardline_core.errors import SetupError
from shardline_workers.checkpoints.gguf.header import TYPES
from shardline_workers.checkpoints.sources.places import choose
from shardline_workers.models.families import FAMILIES
from stores import http_server
from tiny import Oracle, write_model

PLAIN_QWEN = {"use_sliding_window": False, "mlp_only_layers": []}  # llama.cpp writes neither
SHORT, LONG = [1 + i / 9 for i in range(3)], [2.0 + i for i in range(3)]


def q4_k_m(name):
    return "Q6_K" if "v_proj" in name or "lm_head" in name or "down" in name or "w2" in name else "Q4_K"


@pytest.mark.parametrize("kind", [kind for kind in TYPES if kind != "F32"])
def test_each_type_is_held_exactly(plain, tmp_path, kind):
    weights = write_gguf(plain, file := tmp_path / "model.gguf", kind)
    assert check_everywhere(file, weights, tmp_path) == ("none" if kind.endswith("F16") else f"gguf-{kind}")
    assert make_spec(file).weights.dtype == ("bfloat16" if kind == "BF16" else "float16")


def test_a_mixture_of_types_answers_as_its_weights_and_stays_near_its_size(plain, tmp_path):
    weights = write_gguf(plain, file := tmp_path / "sha256-0a1b", q4_k_m, {"general.file_type": 15})
    assert check_everywhere(file, weights, tmp_path) == "gguf-Q4_K_M"
    check_scores(file, Oracle(with_tensors(plain, tmp_path / "plain", weights)).logprobs(PROMPT))
    replica = LocalReplica(file)
    assert replica.runners[0].weight_bytes < 1.03 * file.stat().st_size
    assert replica.spec.weights.estimated_bytes == pytest.approx(file.stat().st_size, rel=0.03)
    with pytest.raises(SetupError, match="already quantized to gguf-Q4_K_M, so it cannot be quantized to int4-32"):
        make_spec(file, quantize="int4-32")


def test_a_float_file_can_be_quantized(plain, tmp_path):
    write_gguf(plain, file := tmp_path / "model.gguf")
    assert Shards(file, quantize="int4-64", tp=2).checksum == Shards(plain, quantize="int4-64").checksum


@pytest.mark.parametrize("family", [name for name, family in FAMILIES.items() if family.first_release])
def test_each_family_answers_as_transformers(tmp_path, family):
    plain = PLAIN_QWEN if "qwen" in family else {}
    source = write_model(tmp_path / "source", family=family, **plain)
    write_gguf(source, file := tmp_path / "model.gguf")
    assert LocalReplica(file, tp=2).score(PROMPT) == pytest.approx(Oracle(source).logprobs(PROMPT), abs=1e-3)


def test_quantized_experts_answer_as_their_weights(tmp_path):
    source = write_model(tmp_path / "source", family="mixtral", **SIZES | {"intermediate_size": 256})
    weights = write_gguf(source, file := tmp_path / "model.gguf", lambda name: "Q5_K" if "w3" in name else q4_k_m(name))
    check_everywhere(file, weights, tmp_path)
    check_scores(file, Oracle(with_tensors(source, tmp_path / "plain", weights)).logprobs(PROMPT))


@pytest.mark.parametrize("kind", ["linear", "yarn", "llama3", "longrope"])
def test_rope_scaling_answers_as_transformers(tmp_path, kind):
    family, rope = "phi3" if kind == "longrope" else "llama", {"rope_type": kind, "rope_theta": 500.0, "factor": 32.0}
    keys, tensors, config = {"scaling.type": kind, "scaling.factor": 32.0}, {}, {}
    if kind != "linear":
        rope["original_max_position_embeddings"] = keys["scaling.original_context_length"] = 32
    if kind == "yarn":
        rope["beta_fast"] = keys["scaling.yarn_beta_fast"] = 4.0
    if kind == "llama3":
        rope |= {"low_freq_factor": 1.0, "high_freq_factor": 4.0}
    if kind == "longrope":
        rope |= {"short_factor": SHORT, "long_factor": LONG, "partial_rotary_factor": 0.5}
        config = {"original_max_position_embeddings": 32}
        keys = {"scaling.original_context_length": 32, "scaling.attn_factor": 2**0.5, "dimension_count": 6}
        tensors = {"rope_factors_short.weight": np.float32(SHORT), "rope_factors_long.weight": np.float32(LONG)}
    source = write_model(tmp_path / "source", family=family, rope_parameters=rope, **config)
    if kind == "llama3":
        scaled, _ = ROPE_INIT_FUNCTIONS[kind](AutoConfig.from_pretrained(source))
        keys, tensors = {}, {"rope_freqs.weight": (500 ** (-torch.arange(12) / 12) / scaled).numpy()}
    write_gguf(source, file := tmp_path / "m.gguf", "F32", {f"{family}.rope.{k}": v for k, v in keys.items()}, tensors)
    replica, oracle = LocalReplica(file), Oracle(source)
    for prompt in (PROMPT[:20], PROMPT):
        assert replica.score(prompt) == pytest.approx(oracle.logprobs(prompt), abs=1e-3)


@pytest.mark.parametrize(
    ("key", "value", "gain"),
    [("yarn_attn_factor", 0.87825, 1), ("attn_factor", 0.87825, 1), ("yarn_attn_factor", 1.13863, 1.13863)],
)
def test_yarns_multiplier_is_not_its_whole_gain(plain, tmp_path, key, value, gain):
    keys = {"type": "yarn", "factor": 4.0, "original_context_length": 32, key: value}
    write_gguf(plain, file := tmp_path / "m.gguf", "F32", {f"llama.rope.scaling.{k}": v for k, v in keys.items()})
    rope = make_spec(file).weights.architecture.layer_specs[0].mixer.rope
    assert rope.gain == pytest.approx(gain, abs=1e-5)


def test_a_split_file_is_read_from_a_folder_a_part_or_a_url(plain, tmp_path):
    weights = write_gguf(plain, tmp_path / "Model-Q8_0.gguf", "Q8_0", split_max_tensors=6)
    (tmp_path / "mmproj-model-f16.gguf").write_bytes(b"not the model")
    _, second, last = sorted(tmp_path.glob("Model*"))
    with http_server(tmp_path) as server:
        for name in (tmp_path, f"{tmp_path}:q8_0", second, f"{server.url}/{second.name}"):
            check_held(Shards(name), weights)
    last.unlink()
    with pytest.raises(SetupError, match=f"{last.name} is missing"):
        resolve(second)


def test_a_repository_gives_the_file_that_is_picked_and_no_other(plain, hub, monkeypatch):
    (hub.folder / "Q8_0").mkdir(parents=True)
    eight = write_gguf(plain, hub.folder / "Q8_0" / "m-Q8_0.gguf", "Q8_0", split_max_tensors=10)
    four = write_gguf(plain, hub.folder / "m.Q4_K_M.gguf", q4_k_m)
    usual, picked, named = (resolve(f"team/model{end}").weights for end in ("", ":q8_0", "/m.Q4_K_M.gguf"))
    assert usual.version == named.version != picked.version
    assert not hub.fetched
    check_held(Shards("team/model:Q8_0"), eight)
    assert sorted(hub.fetched) == [f"Q8_0/m-Q8_0-0000{part}-of-00002.gguf" for part in (1, 2)]
    with pytest.raises(
        SetupError, match=r"no GGUF file for Q6_K.*from: Q8_0/m-Q8_0-00001-of-00002.gguf, m.Q4_K_M.gguf"
    ):
        resolve("team/model:Q6_K")
    (hub.folder / "config.json").write_text('{"model_type": "llama"}')
    assert resolve("team/model").weights.version == usual.version
    hub.gated = True
    with pytest.raises(SetupError, match=r"is gated.*HF_TOKEN"):
        resolve("team/model:Q4_K_M")
    hub.lists = hub.gated = False
    check_held(Shards("team/model:m.Q4_K_M.gguf"), four)
    monkeypatch.setattr(constants, "HF_HUB_OFFLINE", True)
    assert Shards("team/model:Q8_0").weights.version == picked.version


@pytest.mark.parametrize(
    ("wanted", "chosen"),
    [("q6_k", "m-Q6_K.gguf"), ("F16", "m-f16.gguf"), ("Q4_K_XL", "m-UD-Q4_K_XL.gguf"), ("Q4_K", None), ("", None)],
)
def test_a_type_picks_only_its_own_file(wanted, chosen):
    names = ["m-Q6_K.gguf", "m-Q6_K_L.gguf", "m-BF16.gguf", "m-f16.gguf", "mmproj-f16.gguf", "m-UD-Q4_K_XL.gguf"]
    if chosen:
        assert choose(names, wanted, "models") == chosen
    else:
        with pytest.raises(SetupError, match="Name one as models:TYPE"):
            choose(names, wanted, "models")


@pytest.mark.parametrize(
    ("keys", "tensors", "message"),
    [
        ({"general.architecture": "mamba"}, {}, "architecture 'mamba' of team/model/m.gguf is not supported"),
        ({"general.type": "adapter"}, {}, "is an adapter in GGUF"),
        ({"llama.attn_logit_softcapping": 30.0}, {}, "llama.attn_logit_softcapping = 30.0, which is not supported"),
        ({"llama.rope.dimension_count": 16}, {}, "rope.dimension_count = 16"),
        ({"llama.attention.head_count_kv": [4, 2]}, {}, r"head_count_kv = \[4, 2\]"),
        ({"llama.rope.scaling.type": "novel"}, {}, "rope.scaling.type = 'novel'"),
        ({"llama.block_count": None}, {}, "lacks the key llama.block_count"),
        ({}, {"x.weight": (np.zeros((1, 110), np.uint8), GGMLQuantizationType.IQ3_S)}, "is IQ3_S, .* Use a Q4_0"),
        ({"tokenizer.ggml.tokens": ["a"], "tokenizer.ggml.model": "t5"}, {}, "its kind is 't5'.*--tokenizer"),
    ],
)
def test_what_cannot_be_served_is_refused_before_the_download(plain, hub, keys, tensors, message):
    hub.folder.mkdir()
    write_gguf(plain, hub.folder / "m.gguf", "F16", keys, tensors)
    with pytest.raises(SetupError, match=message):
        resolve("team/model")
    assert not hub.fetched


def test_a_damaged_header_gives_a_plain_error(tmp_path):
    source = write_model(tmp_path / "source", **SIZES | {"hidden_size": 32, "intermediate_size": 32, "head_dim": 2})
    write_gguf(source, file := tmp_path / "model.gguf", "Q8_0")
    whole, draw, refused = file.read_bytes(), random.Random(0), 0
    for size in (0, 3, 30, 900, len(whole) - 40):
        file.write_bytes(whole[:size])
        with pytest.raises(SetupError, match=r"is not a (whole )?GGUF file"):
            resolve(file)
    for _ in range(60):
        at = draw.randrange(1200)
        file.write_bytes(whole[:at] + bytes([draw.choice([0, 1, 9, 255])]) + whole[at + 1 :])
        try:
            Shards(file)
        except SetupError:
            refused += 1
    assert refused > 30
